//! For unit tests: atomics that can freeze their thread before any one step.

use std::cell::RefCell;
use std::sync::atomic::{self, Ordering};

type Interruption = (usize, Box<dyn FnOnce()>);

thread_local! {
    static PLANNED: RefCell<Option<Interruption>> = const { RefCell::new(None) };
}

/// Runs `work`, stopping before its atomic step number `step` until `meanwhile` returns. The flag
/// is false if `work` had fewer steps.
pub(crate) fn frozen_at<R>(
    step: usize,
    meanwhile: impl FnOnce() + 'static,
    work: impl FnOnce() -> R,
) -> (R, bool) {
    PLANNED.set(Some((step, Box::new(meanwhile))));
    let result = work();
    (result, PLANNED.take().is_none())
}

fn step() {
    match PLANNED.take() {
        Some((0, meanwhile)) => meanwhile(),
        Some((left, meanwhile)) => PLANNED.set(Some((left - 1, meanwhile))),
        None => {}
    }
}

#[derive(Debug, Default)]
pub(crate) struct AtomicU64(atomic::AtomicU64);

impl AtomicU64 {
    pub(crate) fn new(value: u64) -> Self {
        Self(atomic::AtomicU64::new(value))
    }

    pub(crate) fn load(&self, order: Ordering) -> u64 {
        step();
        self.0.load(order)
    }

    pub(crate) fn store(&self, value: u64, order: Ordering) {
        step();
        self.0.store(value, order);
    }

    pub(crate) fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        step();
        self.0.fetch_add(value, order)
    }

    pub(crate) fn compare_exchange(
        &self,
        current: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        step();
        self.0.compare_exchange(current, new, success, failure)
    }
}
