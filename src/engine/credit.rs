//! Giving usage back without a receipt.

use super::Engine;
use crate::algorithm::{WordGauge, with_gauge};
use crate::policy::Algorithm;
use crate::store::Lookup;
use crate::sync::until_done;

impl Engine {
    /// Lowers what the key has used by `cost`, down to nothing.
    pub(crate) fn credit(&self, hash: u64, cost: u64) {
        if cost > 0 {
            until_done(|| self.try_credit(hash, cost));
        }
        self.serve_key(hash);
    }

    /// `None` if it lost a race.
    fn try_credit(&self, hash: u64, cost: u64) -> Option<()> {
        let view = self.view();
        let params = &view.terms.params;
        if let (Algorithm::SlidingLog, Some(logs)) = (params.algorithm, self.store.logs_in_use()) {
            logs.lock(hash).credit(hash, cost, &logs.budget);
        }
        let word = self.store.find(hash, Lookup::Either).filter(|_| params.algorithm.fits_a_word());
        let Some(word) = word else { return Some(()) };
        let (state, now) = (view.open(word.payload()), self.time_under(&view, None)?);
        // Asked after the word was read: if a ledger is opened later, the CAS fails.
        if params.algorithm.is_bucket() && self.accounts.get().is_some() {
            self.credit_in_ledger(hash, cost);
            return Some(());
        }
        let credited = with_gauge!(params, state, now, |gauge| gauge.credited(cost));
        word.replace(credited ^ view.version.seal()).then_some(())
    }
}
