//! Moving to a level twice as large, a few buckets at a time, by whichever threads come by.
//!
//! Freezing a slot so that anyone can finish copying it is from Cliff Click's hash table.
//!
//! - **G1.** A bucket's slots are all frozen before it is marked as moved, and a frozen slot never
//!   changes. So every thread that copies it copies the same.
//! - **G2.** A copy is stored only if its bucket was not yet marked after its new slot was chosen. So
//!   a late copy loses its CAS, and undoes nothing.
//! - **G3.** A key is searched for in the new level only once every bucket that could hold it in
//!   the old has been moved. Before that, its copy can only be charged, which no other copy undoes.
//! - **G4.** A pending slot goes live only if its level was still the latest after the claim. So
//!   whoever moves the key's buckets sees their marks count it.

use super::level::Level;
use super::{PROGRESS, Table};
use crate::sync::{Ordering, fence, fence_after_write};

/// The buckets that a search moves besides its own: a few microseconds' work. The new level gets a
/// key for each such step at most, so it is hardly fuller at the end than the move makes it.
const BUCKETS_PER_STEP: usize = if cfg!(any(dripgate_loom, fuzzing)) { 1 } else { 16 };

/// The latest level's number, above the count of buckets of the level before that have been moved.
/// It only rises.
#[derive(Clone, Copy)]
struct Progress(u64);

impl Progress {
    fn new(level: usize, moved: usize) -> Self {
        Self((level as u64) << 32 | moved as u64)
    }

    #[inline]
    fn level(self) -> usize {
        (self.0 >> 32) as usize
    }

    fn moved(self) -> usize {
        self.0 as u32 as usize
    }
}

impl Table {
    #[inline]
    fn progress(&self) -> Progress {
        // Acquire: shows the copies that it counts.
        Progress(self.status[PROGRESS].load(Ordering::Acquire))
    }

    /// The level that the table has last started to grow into.
    #[cfg(feature = "shared")]
    pub(crate) fn level_number(&self) -> usize {
        self.progress().level()
    }

    /// Returns the progress before.
    fn advance_to(&self, progress: Progress) -> Progress {
        // SeqCst: it publishes the copies, and takes its place in the order of G4.
        Progress(self.status[PROGRESS].fetch_max(progress.0, Ordering::SeqCst))
    }

    /// Whether what was just read in `level` is the truth, and not left behind by growth.
    #[inline(always)]
    pub(super) fn is_latest(&self, level: &Level) -> bool {
        // Acquire: if a slot was frozen, the load below sees why.
        fence(Ordering::Acquire);
        self.progress().level() == level.number
    }

    /// The latest level, with all the keys in it.
    pub(super) fn finish_growing(&self) -> Option<&Level> {
        loop {
            let level = self.help_grow(None)?;
            if level.is_migrated() {
                return Some(level);
            }
        }
    }

    /// Grows until `keys` fill at most half of the table, or it has reached its largest.
    #[cfg(feature = "tiers")]
    pub(crate) fn reserve(&self, keys: usize) -> Result<(), crate::Error> {
        self.is_reserved.store(true, Ordering::Relaxed);
        let slots = |level: &Level| level.lines().len() * super::slot::LINE_SLOTS;
        while slots(self.latest()) < 2 * keys
            && self.finish_growing().is_some_and(|it| self.grow(it))
        {
            self.help_grow(None);
        }
        let most = self.size.capacity().min(slots(self.latest()) * 2 / 3);
        let message = || format!("there is room to list {most} keys, and not {keys}");
        (keys <= most)
            .then_some(())
            .ok_or_else(|| crate::Error::new(crate::ErrorKind::TableFull, message()))
    }

    /// Starts the next level, or helps with the move that must end first. False if it cannot grow.
    #[cold]
    pub(super) fn grow(&self, level: &Level) -> bool {
        if !level.is_migrated() {
            return true;
        }
        let Some(next) = self.level(level.number + 1) else { return false };
        if self.advance_to(Progress::new(next.number, 0)).level() < next.number {
            self.label.grew(next.lines().len() * super::slot::LINE_SLOTS);
            self.memory.note_growth();
        }
        true
    }

    /// Moves the buckets that could hold `key`, and a few more. Returns the level that then has the
    /// key, if any has (G3).
    #[inline(never)]
    pub(super) fn help_grow(&self, key: Option<u64>) -> Option<&Level> {
        let progress = self.progress();
        let new = self.level(progress.level())?;
        if !std::ptr::eq(new, self.latest()) {
            self.set_latest(new);
        }
        let Some(before) = new.number.checked_sub(1) else { return Some(new) };
        let old = self.level(before)?;
        if progress.moved() < old.buckets() {
            // SeqCst: an insert that has not seen this level has its marks seen below (G4).
            fence(Ordering::SeqCst);
            for bucket in key.into_iter().flat_map(|key| old.path(key)).map(|line| line / 2) {
                self.move_bucket(old, new, bucket);
                if !old.has_overflowed(bucket) {
                    break;
                }
            }
            // Threads first take different steps, and so do not fight over slots. Then all go over
            // them in order, which finishes any that has stalled. Relaxed: it only says where to work.
            let first = old.handed_out.fetch_add(BUCKETS_PER_STEP, Ordering::Relaxed);
            let first =
                if first < old.buckets() { first.max(progress.moved()) } else { progress.moved() };
            let step = first..old.buckets().min(first + BUCKETS_PER_STEP);
            step.for_each(|bucket| self.move_bucket(old, new, bucket));
            let ahead = (progress.moved()..old.buckets()).take(4 * BUCKETS_PER_STEP);
            let moved = progress.moved() + ahead.take_while(|bucket| old.is_moved(*bucket)).count();
            self.advance_to(Progress::new(new.number, moved));
            if moved < old.buckets() {
                return Some(new);
            }
        }
        new.set_migrated();
        Some(new)
    }

    fn move_bucket(&self, old: &Level, new: &Level, bucket: usize) {
        if old.is_moved(bucket) {
            return;
        }
        for line in old.lines().iter().skip(2 * bucket).take(2) {
            for slot in &line.0 {
                slot.freeze();
                fence_after_write();
                let seen = slot.read_halves();
                // A pending insert can no longer go live, and its thread starts again.
                if seen.is_live() {
                    let copy = (old.key_of(&seen), seen.entry());
                    let is_wanted = || {
                        // Acquire: if the new slot was read as some later call left it, this sees
                        // the mark that came before that call.
                        fence(Ordering::Acquire);
                        !old.is_moved(bucket)
                    };
                    while !self.insert_copy(new, copy, is_wanted) {}
                }
            }
        }
        old.set_moved(bucket);
    }
}
