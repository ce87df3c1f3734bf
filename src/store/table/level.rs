//! One array of a table: where in it a key can be, and the search for it.

use super::size::Size;
use super::slot::{Id, LINE_SLOTS, Line, Slot, Snapshot, TAG_KEY_BITS, Tag};
use crate::store::array::Array;
use crate::store::memory::Memory;
use crate::sync::{AtomicU64, Ordering, hint};

/// The buckets on a key's path. At 63% load, all are full for under one newcomer in 10^12.
const PATH_LENGTH: usize = 16;

/// Each bucket has a mark: whether it has been moved, above a count of the keys that lie past it.
const MARK_BITS: usize = 16;
const MOVED: u64 = 1 << (MARK_BITS - 1);
/// In a model, marks that share a word would multiply the executions.
const MARKS_PER_WORD: usize = if cfg!(dripgate_loom) { 1 } else { 64 / MARK_BITS };

#[inline]
fn scale(fraction: u64, range: usize) -> usize {
    ((u128::from(fraction) * range as u128) >> 64) as usize
}

pub(super) struct Level {
    /// Lines `2n` and `2n + 1` are bucket `n`.
    lines: Array<Line>,
    /// Brings the highest bit of a key that counts to the top of a word.
    shift: u32,
    /// Whether this process has seen that the level before has been moved whole. A stale zero only
    /// costs time.
    is_migrated: AtomicU64,
    marks: Array<AtomicU64>,
    /// The buckets in each shard.
    rows: usize,
    pub number: usize,
}

/// A slot as it was seen, and the index of its line.
#[derive(Clone, Copy)]
pub(super) struct Found<'a> {
    pub seen: Snapshot<'a>,
    pub line: usize,
}

pub(super) enum Search<'a> {
    Live(Found<'a>),
    Absent {
        /// An unfinished insert of the key.
        pending: Option<Found<'a>>,
        /// The first slot of the key's home bucket that has never been used.
        unused: Option<Found<'a>>,
    },
    /// The key's slot is being moved to the next level.
    Frozen,
}

impl Level {
    pub(super) fn new(size: &Size, number: usize, memory: &Memory) -> Option<Self> {
        let rows = size.rows(number).filter(|rows| *rows > 0)?;
        let buckets = rows << size.shard_bits;
        Some(Self {
            lines: memory.array(2 * number + 2, 2 * buckets)?,
            shift: u64::BITS - TAG_KEY_BITS - size.shard_bits,
            is_migrated: AtomicU64::new((number == 0).into()),
            marks: memory.array(2 * number + 3, buckets.div_ceil(MARKS_PER_WORD))?,
            rows,
            number,
        })
    }

    /// Takes all of its memory now, so that no later call meets a page fault.
    pub(super) fn touch(&self) {
        for line in self.lines.pages() {
            line.0[0].touch();
        }
        for marks in self.marks.pages() {
            // Relaxed: it changes nothing.
            marks.fetch_add(std::hint::black_box(0), Ordering::Relaxed);
        }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.lines) + size_of_val(&*self.marks)
    }

    #[inline]
    pub(super) fn is_migrated(&self) -> bool {
        // Acquire: shows the keys that were copied here.
        self.is_migrated.load(Ordering::Acquire) != 0
    }

    pub(super) fn set_migrated(&self) {
        // Release: pairs with `is_migrated`.
        self.is_migrated.store(1, Ordering::Release);
    }

    #[inline]
    pub(super) fn buckets(&self) -> usize {
        self.lines.len() / 2
    }

    #[inline]
    pub(super) fn lines(&self) -> &[Line] {
        &self.lines
    }

    /// The index of the line in which the key is looked for first.
    #[inline]
    pub(super) fn home(&self, key: u64) -> usize {
        scale(key << self.shift, self.lines.len())
    }

    /// The two lines of the key's home bucket, its home line first.
    #[inline]
    #[allow(unsafe_code)]
    pub(super) fn home_lines(&self, key: u64) -> [&Line; 2] {
        let home = self.home(key);
        // SAFETY: `home` is a fraction of the number of lines, which `new` made even and not zero.
        unsafe { [self.lines.get_unchecked(home), self.lines.get_unchecked(home ^ 1)] }
    }

    /// The first line to look in of each bucket on the key's path, which stays within its shard.
    #[inline]
    pub(super) fn path(&self, key: u64) -> impl Iterator<Item = usize> {
        let home = self.home(key);
        let further = move |depth| self.line_at(key, home, depth);
        (0..self.rows.min(PATH_LENGTH))
            .map(move |depth| if depth == 0 { home } else { further(depth) })
    }

    #[inline]
    fn line_at(&self, key: u64, home: usize, depth: usize) -> usize {
        let in_shard = key << (u64::BITS - TAG_KEY_BITS);
        // Short enough that the path cannot come round to a bucket twice.
        let step = 1 + scale(in_shard.wrapping_mul(0x9E37_79B9_7F4A_7C15), self.rows / PATH_LENGTH);
        let (row, distance) = (scale(in_shard, self.rows), depth * step);
        home + 2 * distance - if row + distance < self.rows { 0 } else { 2 * self.rows }
    }

    /// The key in a slot, with the bits that its shard stands for.
    #[inline]
    pub(super) fn key_of(&self, Found { seen, line }: &Found<'_>) -> u64 {
        // A level has under 2^32 lines, and this division is the quicker one.
        let shard = *line as u32 / (2 * self.rows as u32).max(1);
        u64::from(shard) << TAG_KEY_BITS | seen.key_bits()
    }

    /// See [`Table::find_at_home`](super::Table::find_at_home).
    #[inline(always)]
    pub(super) fn find_at_home(&self, key: u64, id: Id) -> Option<Snapshot<'_>> {
        let ([line, other], tag) = (self.home_lines(key), Tag::new(key, id));
        // A limiter without keys has only this one, and the compiler knows it.
        if key == 0 && line.0[0].tag() == tag {
            return Some(Snapshot { tag, ..line.0[0].read_halves() });
        }
        // The same address as `other` if the array is aligned as it should be, in fewer steps.
        hint::prefetch(std::ptr::from_ref(line).map_addr(|it| it ^ size_of::<Line>()));
        let mut seen = line.select(|it| it == tag).read_halves();
        if seen.tag != tag {
            hint::rarely();
            (!seen.tag.is_unused()).then_some(())?;
            seen = other.select(|it| it == tag).read_halves();
        }
        (seen.tag == tag).then_some(Snapshot { tag, ..seen })
    }

    /// Looks along the key's path, past the slot `skipped`. A slot never moves within a level, so a
    /// miss means that the key had none at some instant.
    #[inline(always)]
    pub(super) fn search(&self, key: u64, skipped: Option<&Slot>) -> Search<'_> {
        let mut pending = None;
        let home = self.home(key);
        if let Some(ended) = self.search_bucket(key, (home, true), skipped, &mut pending) {
            return ended;
        } else if !self.has_overflowed(home / 2) {
            return Search::Absent { pending, unused: None };
        }
        self.search_past_home(key, skipped, pending)
    }

    #[inline(never)]
    fn search_past_home<'a>(
        &'a self,
        key: u64,
        skipped: Option<&Slot>,
        mut pending: Option<Found<'a>>,
    ) -> Search<'a> {
        for first in self.path(key).skip(1) {
            if let Some(ended) = self.search_bucket(key, (first, false), skipped, &mut pending) {
                return ended;
            } else if !self.has_overflowed(first / 2) {
                break;
            }
        }
        Search::Absent { pending, unused: None }
    }

    /// `None` if the key can still lie past the bucket that has the line `first`.
    #[inline(always)]
    fn search_bucket<'a>(
        &'a self,
        key: u64,
        (first, is_home): (usize, bool),
        skipped: Option<&Slot>,
        pending: &mut Option<Found<'a>>,
    ) -> Option<Search<'a>> {
        if let ended @ Some(_) = self.search_line(key, (first, is_home), skipped, pending) {
            return ended;
        }
        self.search_line(key, (first ^ 1, is_home), skipped, pending)
    }

    #[inline(always)]
    fn search_line<'a>(
        &'a self,
        key: u64,
        (line, is_home): (usize, bool),
        skipped: Option<&Slot>,
        pending: &mut Option<Found<'a>>,
    ) -> Option<Search<'a>> {
        let slots = self.lines.get(line)?;
        // Each is loaded once, so that no slot is both missed as the key's and passed as used.
        let (tags, skipped) = (slots.tags(), skipped.map_or(std::ptr::null(), std::ptr::from_ref));
        let is_ours =
            |index: usize| tags[index].is_for(key) && !std::ptr::eq(skipped, &slots.0[index]);
        // The compiler unrolls this test, and not the loop.
        if (0..LINE_SLOTS).any(is_ours) {
            for index in (0..LINE_SLOTS).filter(|index| is_ours(*index)) {
                let found = Found { seen: slots.0[index].read(), line };
                if found.seen.is_frozen() {
                    return Some(Search::Frozen);
                } else if found.seen.tag.is_for(key) && found.seen.is_live() {
                    return Some(Search::Live(found));
                } else if found.seen.tag.is_for(key) {
                    *pending = pending.or(Some(found));
                }
            }
        }
        // No key lies past a slot that has never been used (T2).
        let unused = Found { seen: slots.first_unused(tags)?.as_unused(), line };
        Some(Search::Absent { pending: *pending, unused: is_home.then_some(unused) })
    }

    #[inline]
    fn mark(&self, bucket: usize) -> Option<(&AtomicU64, usize)> {
        Some((self.marks.get(bucket / MARKS_PER_WORD)?, bucket % MARKS_PER_WORD * MARK_BITS))
    }

    #[inline]
    fn read_mark(&self, bucket: usize) -> u64 {
        // Acquire: a bucket that has been moved has its keys in the next level.
        self.mark(bucket).map_or(0, |(word, shift)| word.load(Ordering::Acquire) >> shift)
    }

    /// Whether any key whose path has this bucket lies further on (T3).
    #[inline]
    pub(super) fn has_overflowed(&self, bucket: usize) -> bool {
        !self.read_mark(bucket).is_multiple_of(MOVED)
    }

    #[inline]
    pub(super) fn is_moved(&self, bucket: usize) -> bool {
        self.read_mark(bucket) & MOVED != 0
    }

    #[inline]
    pub(super) fn set_moved(&self, bucket: usize) {
        if let Some((word, shift)) = self.mark(bucket) {
            // Release: pairs with `read_mark`.
            word.fetch_or(MOVED << shift, Ordering::Release);
        }
    }

    #[inline]
    pub(super) fn is_at_home(&self, key: u64, line: usize) -> bool {
        line / 2 == self.home(key) / 2
    }

    /// Counts the key in each bucket that its path passes before `line`, or with -1 takes it out.
    #[inline(never)]
    pub(super) fn count_overflow(&self, key: u64, line: usize, change: i64) {
        let passed = self.path(key).map(|first| first / 2).take_while(|bucket| *bucket != line / 2);
        for (word, shift) in passed.filter_map(|bucket| self.mark(bucket)) {
            // Relaxed: the CAS that follows a rise publishes it, and a late fall only costs time.
            word.fetch_add((change << shift) as u64, Ordering::Relaxed);
        }
    }

    /// Takes the key out of a slot. False if the slot has changed.
    pub(super) fn vacate(&self, key: u64, found: &Found<'_>) -> bool {
        let is_vacated = found.seen.vacate();
        if is_vacated {
            self.count_overflow(key, found.line, -1);
        }
        is_vacated
    }
}
