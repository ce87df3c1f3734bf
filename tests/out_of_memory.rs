//! A failed allocation is a full table. This is a test binary of its own, because it replaces the
//! allocator.

#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use dripgate::{ErrorKind, InFlight, Limiter, ManualClock, Outcome};

thread_local!(static IS_OUT: Cell<bool> = const { Cell::new(false) });

/// While its thread is out of memory, it has only scraps, which are enough for an error's message.
struct Scarce;

// SAFETY: it fails, or does as the system's allocator does.
unsafe impl GlobalAlloc for Scarce {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IS_OUT.get() && layout.size() > 512 {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller makes the same promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller makes the same promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Scarce = Scarce;

fn without_memory<R>(work: impl FnOnce() -> R) -> R {
    IS_OUT.set(true);
    let result = work();
    IS_OUT.set(false);
    result
}

#[test]
fn a_table_that_cannot_grow_refuses_newcomers_and_forgets_nothing() {
    for text in ["2/h", "fixed-window 2/h", "sliding-log 2/h"] {
        let limiter = Limiter::<u64>::builder(text.parse().unwrap()).clock(ManualClock::new());
        let limiter = limiter.build().unwrap();
        assert!((0..1_000).all(|key| limiter.check(&key).is_allowed()));
        let refused = |key: &u64| limiter.check(key).outcome() == Outcome::TableFull;
        let keys = without_memory(|| (1_000..100_000).find(refused)).unwrap();
        assert!(without_memory(|| (0..keys).all(|key| limiter.check(&key).used() == 2)), "{text}");
        assert!((keys..20_000).all(|key| limiter.check(&key).used() == 1), "{text}");
    }
}

#[test]
fn a_log_that_cannot_grow_admits_no_more_than_its_limit() {
    let clock = ManualClock::new();
    let limiter = Limiter::<u64>::builder("sliding-log 500/h".parse().unwrap());
    let limiter = limiter.clock(clock.clone()).build().unwrap();
    let is_admitted = |_: &u32| {
        clock.advance(Duration::from_secs(1));
        limiter.check(&1).is_allowed()
    };
    assert!(is_admitted(&0));
    assert_eq!(without_memory(|| (0..1_000).filter(is_admitted).count()), 499);
}

#[test]
fn blocks_and_permits_that_find_no_memory_are_refused() {
    let (limiter, seats) = (Limiter::<u64>::new("1/h".parse().unwrap()), InFlight::<u64>::new(1));
    let block = |key| limiter.block_for(&key, Duration::from_secs(3_600)).err();
    assert_eq!(without_memory(|| block(0)).unwrap().kind(), ErrorKind::OutOfMemory);
    assert_eq!(block(0), None);
    assert_eq!(
        without_memory(|| (1..100_000).find_map(block)).unwrap().kind(),
        ErrorKind::TableFull
    );

    let mut held = Vec::with_capacity(100_000);
    let enter = |key| seats.try_enter(&key).map(|permit| held.push(permit)).err();
    assert_eq!(
        without_memory(|| (0..100_000).find_map(enter)).unwrap().outcome(),
        Outcome::TableFull
    );
}
