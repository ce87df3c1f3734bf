//! How many tokens refunds have taken off a key, which one word has no room to say.
//!
//! A refund moves every later charge forward in a bucket's debt, so that it refills sooner and
//! less of it may be refunded. The ledger bounds that movement from above. Keys that share a
//! ledger can only make one another's late refunds smaller.

use crate::sync::{AtomicU64, Ordering};

/// Both totals wrap; only their difference means anything.
#[derive(Default)]
pub(crate) struct Ledger {
    begun: AtomicU64,
    finished: AtomicU64,
}

impl Ledger {
    /// Read before a charge: refunds counted here are already out of the state that it meets.
    #[inline]
    pub(crate) fn mark(&self) -> u64 {
        // Acquire: pairs with the last step of `record`.
        self.finished.load(Ordering::Acquire)
    }

    /// At least the tokens refunded since `mark`. Read it after the state.
    pub(crate) fn since(&self, mark: u64) -> u64 {
        // Relaxed: a refund seen in the state was counted before the CAS that released it.
        self.begun.load(Ordering::Relaxed).wrapping_sub(mark)
    }

    /// Runs one attempt at a refund of at most `tokens`.
    pub(crate) fn record<R>(&self, tokens: u64, attempt: impl FnOnce() -> R) -> R {
        // Relaxed: see `since`.
        self.begun.fetch_add(tokens, Ordering::Relaxed);
        let result = attempt();
        // Release: see `mark`.
        self.finished.fetch_add(tokens, Ordering::Release);
        result
    }
}
