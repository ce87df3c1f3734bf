//! One array of a table: where in it a key can be, and the search for it.

use std::sync::atomic::AtomicUsize;

use super::size::Size;
use super::slot::{Id, LINE_SLOTS, Line, Slot, Snapshot, TAG_KEY_BITS, Tag};
use crate::store::array::Array;
use crate::store::memory::Memory;
use crate::sync::{AtomicU64, Ordering, hint};

/// The buckets on a key's path. At 63% load, all are full for under one newcomer in 10^12.
const PATH_LENGTH: usize = 16;

/// A level of this size, 512 KiB, stays in the cache. Fetching ahead would there only take lines
/// away from other cores.
const CACHED_BUCKETS: usize = 4096;

/// Each bucket has a mark: whether it has been moved, above a count of the keys that lie past it.
const MARK_BITS: usize = 16;
const MOVED: u64 = 1 << (MARK_BITS - 1);
/// In a model, marks that share a word would multiply the executions.
const MARKS_PER_WORD: usize = if cfg!(dripgate_loom) { 1 } else { 64 / MARK_BITS };

#[inline]
fn scale(fraction: u64, range: usize) -> usize {
    ((u128::from(fraction) * range as u128) >> 64) as usize
}

pub(crate) struct Level {
    /// Lines `2n` and `2n + 1` are bucket `n`.
    lines: Array<Line>,
    /// Brings the highest bit of a key that counts to the top of a word.
    shift: u32,
    /// The bit of an address that leads to a bucket's other line, if it is worth fetching ahead.
    prefetched: usize,
    /// Whether this process has seen that the level before has been moved whole. A stale zero only
    /// costs time.
    is_migrated: AtomicU64,
    marks: Array<AtomicU64>,
    /// The buckets that this process's threads have set out to move to the next level.
    pub(super) handed_out: AtomicUsize,
    /// The buckets in each shard.
    rows: usize,
    pub(super) number: usize,
}

/// What a level holds of a key.
#[derive(Clone, Copy)]
pub(super) enum Search<'a> {
    Live(Snapshot<'a>),
    /// Only an unfinished insert.
    Pending(Snapshot<'a>),
    /// Nothing. This is the first slot of its home bucket that has never been used, if there is one.
    Absent(Option<&'a Slot>),
    /// A slot that is being moved to the next level.
    Frozen,
}

impl Level {
    pub(super) fn new(size: &Size, number: usize, memory: &Memory) -> Option<Self> {
        let rows = size.rows(number).filter(|rows| *rows > 0)?;
        let buckets = rows << size.shard_bits;
        Some(Self {
            lines: memory.array(2 * number + 2, 2 * buckets)?,
            shift: u64::BITS - TAG_KEY_BITS - size.shard_bits,
            prefetched: if buckets > CACHED_BUCKETS { size_of::<Line>() } else { 0 },
            is_migrated: AtomicU64::new((number == 0).into()),
            marks: memory.array(2 * number + 3, buckets.div_ceil(MARKS_PER_WORD))?,
            handed_out: AtomicUsize::new(0),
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
        (0..self.path_length()).map(move |depth| self.line_at(key, depth))
    }

    #[inline]
    fn path_length(&self) -> usize {
        self.rows.min(PATH_LENGTH)
    }

    #[inline]
    fn line_at(&self, key: u64, depth: usize) -> usize {
        let (home, in_shard) = (self.home(key), key << (u64::BITS - TAG_KEY_BITS));
        if depth == 0 {
            return home;
        }
        // Short enough that the path cannot come round to a bucket twice.
        let step = 1 + scale(in_shard.wrapping_mul(0x9E37_79B9_7F4A_7C15), self.rows / PATH_LENGTH);
        let (row, distance) = (scale(in_shard, self.rows), depth * step);
        home + 2 * distance - if row + distance < self.rows { 0 } else { 2 * self.rows }
    }

    #[inline]
    fn bucket_of(&self, slot: &Slot) -> usize {
        (std::ptr::from_ref(slot).addr() - self.lines.as_ptr().addr()) / size_of::<[Line; 2]>()
    }

    /// The key in a slot, with the bits that its shard stands for.
    #[inline]
    pub(super) fn key_of(&self, seen: &Snapshot<'_>) -> u64 {
        // A level has under 2^32 buckets, and this division is the quicker one.
        let shard = self.bucket_of(seen.slot) as u32 / (self.rows as u32).max(1);
        seen.key_beside(u64::from(shard) << TAG_KEY_BITS)
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.lines.iter().flat_map(|line| &line.0)
    }

    /// The two lines of a bucket, in the order of a search.
    #[inline]
    pub(super) fn lines_from(&self, first: usize) -> impl Iterator<Item = &Line> {
        (0..2).filter_map(move |second| self.lines.get(first ^ second))
    }

    pub(super) fn slots_on_path(&self, key: u64) -> impl Iterator<Item = &Slot> {
        self.path(key).flat_map(|first| self.lines_from(first)).flat_map(|line| &line.0)
    }

    /// The key's slot, if it is in its home bucket and has this id. A miss proves nothing, and a hit
    /// has to be proved by a change or by [`Snapshot::is_unchanged`]. Only charge through it (G3).
    #[inline(always)]
    pub(crate) fn find_at_home(&self, key: u64, id: Id) -> Option<Snapshot<'_>> {
        let ([line, other], tag) = (self.home_lines(key), Tag::new(key, id));
        // The same address as `other` if the array is aligned as it should be, in fewer steps.
        hint::prefetch(std::ptr::from_ref(line).map_addr(|it| it ^ self.prefetched));
        let mut seen = line.select(|it| it == tag).read_halves();
        if seen.tag != tag {
            hint::rarely();
            (!seen.tag.is_unused()).then_some(())?;
            seen = other.select(|it| it == tag).read_halves();
        }
        (seen.tag == tag).then_some(Snapshot { tag, ..seen })
    }

    /// The same, if it is in the very first slot.
    #[inline]
    pub(crate) fn find_in_first_slot(&self, key: u64, id: Id) -> Option<Snapshot<'_>> {
        hint::rarely();
        let (seen, tag) = (self.home_lines(0)[0].0[0].read_halves(), Tag::new(key, id));
        (seen.tag == tag).then_some(Snapshot { tag, ..seen })
    }

    /// Whether the key is neither in its home bucket nor past it, nor in a later level.
    #[inline(always)]
    pub(super) fn lacks_at_home(&self, key: u64) -> bool {
        let [home, other] = self.home_lines(key);
        // No key lies past a slot that has never been used (T2), and a frozen one does not look so.
        if home.has_unused() {
            return !home.has(key, LINE_SLOTS - 1);
        }
        // A table whose keys come and go ends up without such slots. A key can be further on, or in
        // the next level, only if the mark says so (T3, G3).
        !home.has(key, LINE_SLOTS)
            && !other.has(key, LINE_SLOTS)
            && self.read_mark(self.home(key) / 2).is_multiple_of(1 << MARK_BITS)
    }

    /// Looks along the key's path, past the slot `skipped`. A slot never moves within a level, so a
    /// miss means that the key had none at some instant.
    #[inline(always)]
    pub(super) fn search(&self, key: u64, skipped: Option<&Slot>) -> Search<'_> {
        let [home, other] = self.home_lines(key);
        hint::prefetch(self.marks.as_ptr().wrapping_add(self.home(key) / 2 / MARKS_PER_WORD));
        let in_bucket = match home.lacks(key, skipped) {
            Some(None) => other.lacks(key, skipped),
            in_line => in_line,
        };
        match in_bucket {
            None => hint::apart(self.search_from(0, key, skipped)),
            Some(None) if self.has_overflowed(self.home(key) / 2) => {
                hint::apart(self.search_from(1, key, skipped))
            }
            Some(unused) => Search::Absent(unused),
        }
    }

    /// The same, past the first `depth` buckets.
    #[inline(never)]
    fn search_from(&self, depth: usize, key: u64, skipped: Option<&Slot>) -> Search<'_> {
        let mut pending = None;
        for depth in depth..self.path_length() {
            let first = self.line_at(key, depth);
            for line in self.lines_from(first) {
                let tags = line.tags();
                for (slot, tag) in line.0.iter().zip(tags) {
                    if !tag.is_for(key) || skipped.is_some_and(|it| std::ptr::eq(it, slot)) {
                        continue;
                    }
                    let seen = slot.read();
                    if seen.is_frozen() {
                        return Search::Frozen;
                    } else if seen.tag.is_for(key) && seen.is_live() {
                        return Search::Live(seen);
                    } else if seen.tag.is_for(key) {
                        pending = pending.or(Some(seen));
                    }
                }
                // No key lies past a slot that has never been used (T2).
                if let unused @ Some(_) = line.first_unused(tags) {
                    let absent = Search::Absent(unused.filter(|_| depth == 0));
                    return pending.map_or(absent, Search::Pending);
                }
            }
            if !self.has_overflowed(first / 2) {
                break;
            }
        }
        pending.map_or(Search::Absent(None), Search::Pending)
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
    pub(super) fn is_at_home(&self, key: u64, slot: &Slot) -> bool {
        self.bucket_of(slot) == self.home(key) / 2
    }

    /// Counts the key in each bucket that its path passes before `slot`, or with -1 takes it out.
    #[inline(always)]
    pub(super) fn count_overflow(&self, key: u64, slot: &Slot, change: i64) {
        if !self.is_at_home(key, slot) {
            self.change_marks(key, self.bucket_of(slot), change);
        }
    }

    #[inline(never)]
    fn change_marks(&self, key: u64, end: usize, change: i64) {
        let passed = self.path(key).map(|first| first / 2).take_while(|bucket| *bucket != end);
        for (word, shift) in passed.filter_map(|bucket| self.mark(bucket)) {
            // Relaxed: the CAS that follows a rise publishes it, and a late fall only costs time.
            word.fetch_add((change << shift) as u64, Ordering::Relaxed);
        }
    }

    /// Takes the key out of a slot. False if the slot has changed.
    pub(super) fn vacate(&self, key: u64, seen: Snapshot<'_>) -> bool {
        let is_vacated = seen.vacate();
        if is_vacated {
            self.count_overflow(key, seen.slot, -1);
        }
        is_vacated
    }
}
