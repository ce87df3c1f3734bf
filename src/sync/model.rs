//! For the loom models: loom's atomics, with a switch that hides stale values.
//!
//! A load that may return any older value multiplies the executions of a long race beyond reach.
//! With stale values hidden, the same race can be searched for its interleavings alone.

use std::cell::Cell;

use loom::sync::atomic::{self, Ordering};

thread_local! {
    /// std's, which all threads of one model share.
    static IS_HIDING: Cell<bool> = const { Cell::new(false) };
}

/// Whether every load returns the latest value, in the models that this thread runs.
pub fn hide_stale_values(is_hiding: bool) {
    IS_HIDING.set(is_hiding);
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

    pub(crate) fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        self.0.fetch_add(value, strongest_or(order))
    }

    pub(crate) fn store(&self, value: u64, order: Ordering) {
        // SeqCst: as in `load`.
        if IS_HIDING.get() {
            self.0.swap(value, Ordering::SeqCst);
        } else {
            self.0.store(value, order);
        }
    }
}

fn strongest_or(order: Ordering) -> Ordering {
    if IS_HIDING.get() { Ordering::SeqCst } else { order }
}
