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

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct AtomicPair(super::pair::AtomicPair);

impl AtomicPair {
    pub(crate) fn load_half(&self, half: usize, order: Ordering) -> u64 {
        step();
        self.0.load_half(half, order)
    }

    pub(crate) fn load(&self) -> [u64; 2] {
        step();
        self.0.load()
    }

    pub(crate) fn compare_exchange(&self, current: [u64; 2], new: [u64; 2]) -> bool {
        step();
        self.0.compare_exchange(current, new)
    }

    pub(crate) fn set_bits(&self, bits: u64) {
        step();
        self.0.set_bits(bits);
    }
}

pub(crate) struct AtomicPtr<T>(atomic::AtomicPtr<T>);

impl<T> Default for AtomicPtr<T> {
    fn default() -> Self {
        Self(atomic::AtomicPtr::default())
    }
}

impl<T> AtomicPtr<T> {
    pub(crate) fn load(&self, order: Ordering) -> *mut T {
        step();
        self.0.load(order)
    }

    pub(crate) fn store(&self, pointer: *mut T, order: Ordering) {
        step();
        self.0.store(pointer, order);
    }
}

macro_rules! read_modify_writes {
    ($($name:ident),*) => {$(
        pub(crate) fn $name(&self, value: u64, order: Ordering) -> u64 {
            step();
            self.0.$name(value, order)
        }
    )*};
}

#[derive(Debug, Default)]
#[repr(transparent)]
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

    read_modify_writes!(fetch_add, fetch_sub, fetch_or, fetch_max);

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
