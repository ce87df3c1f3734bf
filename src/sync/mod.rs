//! The one place that picks the atomics: std's, loom's, or std's with a pause before each step.

#[allow(unsafe_code)]
pub(crate) mod hint;
#[cfg(dripgate_loom)]
pub(crate) mod model;
#[cfg(not(dripgate_loom))]
#[allow(unsafe_code)]
mod pair;
#[cfg(all(test, not(dripgate_loom)))]
pub(crate) mod pause;
mod segments;

/// For a `static`, which cannot hold loom's. The clock's model brings its own under this name.
pub(crate) use std::sync::atomic as statics;
use std::sync::atomic::AtomicUsize;
pub(crate) use std::sync::atomic::Ordering;
use std::sync::{LockResult, PoisonError};

use crossbeam_utils::Backoff;
#[cfg(dripgate_loom)]
pub(crate) use loom::sync::{Mutex, MutexGuard, atomic::fence};
#[cfg(dripgate_loom)]
pub(crate) use model::{AtomicPair, AtomicPtr, AtomicU64};
#[cfg(all(target_arch = "x86_64", not(dripgate_loom)))]
pub(crate) use pair::detect_processor;
#[cfg(all(test, not(dripgate_loom)))]
pub(crate) use pause::{AtomicPair, AtomicPtr, AtomicU64};
pub(crate) use segments::Segments;
#[cfg(not(dripgate_loom))]
pub(crate) use std::sync::{Mutex, MutexGuard, atomic::fence};
#[cfg(not(any(test, dripgate_loom)))]
pub(crate) use {pair::AtomicPair, std::sync::atomic::AtomicPtr, std::sync::atomic::AtomicU64};

/// A `SeqCst` fence after a read-modify-write. On x86 that instruction has been one already.
#[inline]
pub(crate) fn fence_after_write() {
    if cfg!(all(target_arch = "x86_64", not(dripgate_loom))) {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    } else {
        fence(Ordering::SeqCst);
    }
}

/// Takes a lock's guard whether or not a holder panicked: no holder leaves its data half-written.
pub(crate) fn unpoisoned<G>(result: LockResult<G>) -> G {
    result.unwrap_or_else(PoisonError::into_inner)
}

/// Repeats `attempt`, which gives `None` when it has lost a race, with a growing pause in between.
#[inline(always)]
pub(crate) fn until_done<R>(mut attempt: impl FnMut() -> Option<R>) -> R {
    let backoff = Backoff::new();
    loop {
        match attempt() {
            Some(done) => return done,
            None => backoff.spin(),
        }
    }
}

/// A small number that tells this thread from those started shortly before and after it.
#[inline]
pub(crate) fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        // Relaxed: the number orders nothing.
        static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed);
    }
    NUMBER.try_with(|number| *number).unwrap_or(0)
}

/// A hasher seeded by the operating system, so that clients cannot aim keys at one another.
#[cfg(not(any(dripgate_loom, fuzzing)))]
pub(crate) fn key_hasher() -> ahash::RandomState {
    ahash::RandomState::new()
}

/// Models and fuzzers must repeat exactly.
#[cfg(any(dripgate_loom, fuzzing))]
pub(crate) fn key_hasher() -> ahash::RandomState {
    ahash::RandomState::with_seeds(1, 2, 3, 4)
}
