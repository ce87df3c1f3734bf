//! For the loom models: loom's atomics, with a switch that hides stale values.
//!
//! A load that may return any older value multiplies the executions of a long race beyond reach.
//! With stale values hidden, the same race can be searched for its interleavings alone.

use std::cell::Cell;
use std::sync::Mutex;

use loom::sync::atomic::{self, Ordering};

thread_local! {
    /// std's, which all threads of one model share.
    static IS_HIDING: Cell<bool> = const { Cell::new(false) };
}

/// Whether every load returns the latest value, in the models that this thread runs.
pub fn hide_stale_values(is_hiding: bool) {
    IS_HIDING.set(is_hiding);
}

macro_rules! read_modify_writes {
    ($($name:ident),*) => {$(
        pub(crate) fn $name(&self, value: u64, order: Ordering) -> u64 {
            self.0.$name(value, strongest_or(order))
        }
    )*};
}

#[derive(Debug, Default)]
pub(crate) struct AtomicU64(atomic::AtomicU64);

impl AtomicU64 {
    pub(crate) fn new(value: u64) -> Self {
        Self(atomic::AtomicU64::new(value))
    }

    pub(crate) fn load(&self, order: Ordering) -> u64 {
        // SeqCst: a read-modify-write that has no choice of value.
        if IS_HIDING.get() { self.0.fetch_add(0, Ordering::SeqCst) } else { self.0.load(order) }
    }

    pub(crate) fn compare_exchange(
        &self,
        current: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        self.0.compare_exchange(current, new, strongest_or(success), strongest_or(failure))
    }

    read_modify_writes!(fetch_add, fetch_sub, fetch_or, fetch_max);

    pub(crate) fn store(&self, value: u64, order: Ordering) {
        // SeqCst: as in `load`.
        if IS_HIDING.get() {
            self.0.swap(value, Ordering::SeqCst);
        } else {
            self.0.store(value, order);
        }
    }
}

/// loom has no atomic of 16 bytes, so one word holds the pair's place in a list of those seen.
/// Equal pairs have one place, so a compare-and-swap succeeds exactly when the real one would.
pub(crate) struct AtomicPair {
    place: AtomicU64,
    /// std's lock, which loom does not see and which is never held across one of its steps.
    pairs: Mutex<Vec<[u64; 2]>>,
}

impl Default for AtomicPair {
    fn default() -> Self {
        Self { place: AtomicU64::new(0), pairs: Mutex::new(vec![[0; 2]]) }
    }
}

impl AtomicPair {
    fn pair_at(&self, place: u64) -> [u64; 2] {
        super::unpoisoned(self.pairs.lock())[place as usize]
    }

    fn place_of(&self, pair: [u64; 2]) -> u64 {
        let mut pairs = super::unpoisoned(self.pairs.lock());
        let known = pairs.iter().position(|known| *known == pair);
        known.unwrap_or_else(|| {
            pairs.push(pair);
            pairs.len() - 1
        }) as u64
    }

    pub(crate) fn load_half(&self, half: usize, order: Ordering) -> u64 {
        self.pair_at(self.place.load(order))[half]
    }

    pub(crate) fn load(&self) -> [u64; 2] {
        self.pair_at(self.place.load(Ordering::Acquire))
    }

    pub(crate) fn compare_exchange(&self, current: [u64; 2], new: [u64; 2]) -> bool {
        let (current, new) = (self.place_of(current), self.place_of(new));
        self.place.compare_exchange(current, new, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }

    pub(crate) fn set_bits(&self, bits: u64) {
        // A read-modify-write, so that it starts from the latest pair and seldom repeats.
        let latest = || self.pair_at(self.place.fetch_add(0, Ordering::SeqCst));
        let mut seen = latest();
        while !self.compare_exchange(seen, [seen[0] | bits, seen[1]]) {
            seen = latest();
        }
    }
}

fn strongest_or(order: Ordering) -> Ordering {
    if IS_HIDING.get() { Ordering::SeqCst } else { order }
}
