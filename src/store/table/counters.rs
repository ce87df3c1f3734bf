//! What a table counts, on a cache line for each few threads.

use crate::store::array::Atomics;
use crate::sync::{AtomicU64, Ordering, fence_after_write};

/// The low bits of `writes` count those under way, and the rest those begun.
const UNDER_WAY_BITS: u32 = 16;

/// All but `writes` are Relaxed: they publish nothing.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Counters {
    /// The writes that give a slot an id which it did not have.
    writes: AtomicU64,
    /// Those of them that inserted no key. Counting these spares an insert one step.
    other_writes: AtomicU64,
    evictions: AtomicU64,
    refusals: AtomicU64,
}

#[allow(unsafe_code)]
// SAFETY: it is atomic integers and padding.
unsafe impl Atomics for Counters {}

/// The sums of some counters.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub inserts: u64,
    pub evictions: u64,
    pub refusals: u64,
}

impl Counters {
    /// `index` is that of these counters in their table.
    #[inline]
    pub(super) fn begin_write(&self, index: usize) -> Write<'_> {
        // SeqCst, with the fence: either a change of policy sees this write under way, or the
        // writer sees that change (P3).
        let before = self.writes.fetch_add(1 << UNDER_WAY_BITS | 1, Ordering::SeqCst);
        fence_after_write();
        let nonce = Nonce(before >> UNDER_WAY_BITS << u8::BITS | index as u64);
        Write { counters: self, nonce, has_inserted: false }
    }

    /// Whether no write is under way.
    pub(super) fn is_idle(&self) -> bool {
        // Acquire: shows what the writes that have ended wrote.
        self.writes.load(Ordering::Acquire).is_multiple_of(1 << UNDER_WAY_BITS)
    }

    pub(crate) fn count_eviction(&self) {
        self.evictions.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn count_refusal(&self) {
        self.refusals.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn add_to(&self, totals: &mut Totals) {
        let read = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        let inserts =
            (read(&self.writes) >> UNDER_WAY_BITS).saturating_sub(read(&self.other_writes));
        totals.inserts = totals.inserts.saturating_add(inserts);
        totals.evictions = totals.evictions.saturating_add(read(&self.evictions));
        totals.refusals = totals.refusals.saturating_add(read(&self.refusals));
    }
}

/// What no other write in the table has: its number on its counters, above their index.
#[derive(Clone, Copy)]
pub(super) struct Nonce(pub u64);

impl Nonce {
    #[inline]
    pub(super) fn number(self) -> u64 {
        self.0 >> u8::BITS
    }

    pub(super) fn index(self) -> usize {
        usize::from(self.0 as u8)
    }
}

/// A write that is under way until this is dropped.
pub(super) struct Write<'a> {
    counters: &'a Counters,
    pub nonce: Nonce,
    pub has_inserted: bool,
}

impl Drop for Write<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_inserted {
            self.counters.other_writes.fetch_add(1, Ordering::Relaxed);
        }
        // Release: pairs with `is_idle`.
        self.counters.writes.fetch_sub(1, Ordering::Release);
    }
}
