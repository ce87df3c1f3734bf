//! Whether another process may have lowered a count. An account cannot see that in the word, since
//! later charges can hide it, and its receipts would then give back what others have used.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::store::file::{STRIPES, SharedFile};
use crate::sync::unpoisoned;

const STRIPES_PER_LOCK: usize = 256;

/// Counts refunds in its low half, and credits and resets in its high half. Both wrap.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::engine) struct DecrementCount(u64);

impl DecrementCount {
    pub(in crate::engine) const REFUND: Self = Self(1);
    pub(in crate::engine) const CREDIT: Self = Self(1 << 32);

    pub(in crate::engine) fn has_credits_since(self, earlier: Self) -> bool {
        self.0.wrapping_sub(earlier.0) >= Self::CREDIT.0
    }
}

/// The file counts all decrements, in stripes that many keys share. This counts our own.
pub(in crate::engine) struct DecrementCounters {
    file: Arc<SharedFile>,
    ours: Box<[Mutex<[u64; STRIPES_PER_LOCK]>]>,
}

impl DecrementCounters {
    pub(super) fn new(file: Arc<SharedFile>) -> Self {
        let ours = (0..STRIPES / STRIPES_PER_LOCK).map(|_| Mutex::new([0; STRIPES_PER_LOCK]));
        Self { file, ours: ours.collect() }
    }

    /// The stripe of a count, and the lock that keeps our share of it in step with the file.
    fn lock(&self, count: u64) -> (usize, MutexGuard<'_, [u64; STRIPES_PER_LOCK]>) {
        let stripe = count as usize % STRIPES;
        (stripe, unpoisoned(self.ours[stripe / STRIPES_PER_LOCK].lock()))
    }

    /// Read it after the word that it is to vouch for.
    pub(in crate::engine) fn by_others(&self, count: u64) -> DecrementCount {
        let (stripe, ours) = self.lock(count);
        // SeqCst, here and below: whoever has seen a lowered word sees it counted.
        let all = self.file.decrements()[stripe].load(SeqCst);
        DecrementCount(all.wrapping_sub(ours[stripe % STRIPES_PER_LOCK]))
    }

    fn count(&self, count: u64, DecrementCount(step): DecrementCount) {
        let (stripe, mut ours) = self.lock(count);
        self.file.decrements()[stripe].fetch_add(step, SeqCst);
        ours[stripe % STRIPES_PER_LOCK] = ours[stripe % STRIPES_PER_LOCK].wrapping_add(step);
    }

    /// Counts a decrement now, for the receipts that are open, and again when the result is dropped,
    /// for those that open meanwhile.
    pub(in crate::engine) fn begin(&self, count: u64, step: DecrementCount) -> impl Drop {
        struct UnderWay<'a>(&'a DecrementCounters, u64, DecrementCount);
        impl Drop for UnderWay<'_> {
            fn drop(&mut self) {
                self.0.count(self.1, self.2);
            }
        }
        self.count(count, step);
        UnderWay(self, count, step)
    }
}
