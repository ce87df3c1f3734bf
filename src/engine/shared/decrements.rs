//! By how much other processes may have lowered a count. An account cannot see that in the word, since
//! later charges can hide it, and its receipts would then give back what others have used.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::store::file::{STRIPES, SharedFile};
use crate::sync::unpoisoned;

const STRIPES_PER_LOCK: usize = 256;

const TOKENS_SHIFT: u32 = 10;
const CREDITS_SHIFT: u32 = 46;
/// A larger refund counts as this, so that few carry into the credits.
const MOST_TOKENS: u64 = 1 << 24;

/// From the lowest bits up: the refunds under way, the tokens refunded, and twice the number of
/// credits and resets. The last two wrap.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::engine) struct DecrementCount(u64);

impl DecrementCount {
    /// The tokens refunded since `earlier`, if that is known and nothing else has lowered the count.
    pub(in crate::engine) fn refunded_since(self, earlier: Self) -> Option<u64> {
        let was_idle = earlier.0.is_multiple_of(1 << TOKENS_SHIFT);
        Some(self.since(earlier) >> TOKENS_SHIFT).filter(|tokens| was_idle && *tokens < MOST_TOKENS)
    }

    pub(in crate::engine) fn has_credits_since(self, earlier: Self) -> bool {
        self.since(earlier) >> CREDITS_SHIFT > 0
    }

    fn since(self, earlier: Self) -> u64 {
        (self.0 >> TOKENS_SHIFT).wrapping_sub(earlier.0 >> TOKENS_SHIFT) << TOKENS_SHIFT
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

    /// The same in every process, until any of them credits or resets the count.
    pub(in crate::engine) fn epoch(&self, count: u64) -> u64 {
        self.file.decrements()[count as usize % STRIPES].load(SeqCst) >> CREDITS_SHIFT
    }

    fn add(&self, count: u64, step: u64) {
        let (stripe, mut ours) = self.lock(count);
        self.file.decrements()[stripe].fetch_add(step, SeqCst);
        ours[stripe % STRIPES_PER_LOCK] = ours[stripe % STRIPES_PER_LOCK].wrapping_add(step);
    }

    /// Counts a refund of some tokens, or with `None` a credit or a reset. It counts now, for the
    /// receipts that are open, and again when the result is dropped, for those that open meanwhile.
    pub(in crate::engine) fn begin(&self, count: u64, refund: Option<u64>) -> impl Drop {
        struct UnderWay<'a>(&'a DecrementCounters, u64, u64);
        impl Drop for UnderWay<'_> {
            fn drop(&mut self) {
                self.0.add(self.1, self.2);
            }
        }
        let [first, last] = match refund {
            Some(tokens) => [tokens.min(MOST_TOKENS) << TOKENS_SHIFT | 1, 1u64.wrapping_neg()],
            None => [1 << CREDITS_SHIFT; 2],
        };
        self.add(count, first);
        UnderWay(self, count, last)
    }
}
