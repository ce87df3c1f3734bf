//! Charges that can be corrected: making them, and giving some of one back.

use super::record::Site;
use super::terms::View;
use super::{Admitted, Call, ChargeRecord, Engine};
use crate::algorithm::bucket::BucketGauge;
use crate::algorithm::{Outcome, Request};
use crate::decision::Decision;
use crate::sync::until_done;

impl Engine {
    /// Decides `request`, and keeps what an exact refund needs.
    pub(crate) fn admit(&self, hash: u64, request: Request) -> Result<Admitted, Decision> {
        if !self.has_blocks() {
            return self.admit_by_policy(hash, request);
        }
        let mut admitted = None;
        let decision = self.unless_blocked(Call::new(hash, request), || {
            let result = self.admit_by_policy(hash, request);
            result.map_or_else(|refusal| refusal, |it| admitted.insert(it).decision)
        });
        let record = admitted.map_or(ChargeRecord::nothing(hash), |it| it.record);
        if decision.is_allowed() { Ok(Admitted { decision, record }) } else { Err(decision) }
    }

    /// The same, whether or not the key is blocked.
    pub(super) fn admit_by_policy(
        &self,
        hash: u64,
        request: Request,
    ) -> Result<Admitted, Decision> {
        until_done(|| self.try_admit(hash, request))
    }

    /// [`admit`](Self::admit) without a lock. A bucket can then give back only what cannot have refilled.
    pub(crate) fn admit_without_ledger(
        &self,
        hash: u64,
        request: Request,
    ) -> Result<Admitted, Decision> {
        let mut record = ChargeRecord::default();
        let decision = self.decide(Call::new(hash, request), Some(&mut record));
        if decision.is_allowed() { Ok(Admitted { decision, record }) } else { Err(decision) }
    }

    /// One attempt at that. `None` if it lost a race, or `view` has passed.
    pub(super) fn admit_under(
        &self,
        view: &View,
        hash: u64,
        request: Request,
    ) -> Option<Result<Admitted, Decision>> {
        let mut record = ChargeRecord::default();
        let decision = self.decide_under(view, Call::new(hash, request), Some(&mut record))?;
        Some(if decision.is_allowed() { Ok(Admitted { decision, record }) } else { Err(decision) })
    }

    /// `None` if it lost a race.
    fn try_admit(&self, hash: u64, request: Request) -> Option<Result<Admitted, Decision>> {
        let view = self.view();
        if !view.terms.params.algorithm.is_bucket() || request.least() == 0 {
            return self.admit_under(&view, hash, request);
        }
        if let Request::Take { .. } = request {
            // A key over its limit must not be able to hold a lock that other keys need.
            let decision = self.decide_under(&view, Call::peek(hash, request), None)?;
            if decision.outcome() == Outcome::Limited {
                return Some(Err(decision));
            }
        }
        self.with_account(hash, |account, wakeups| {
            self.admit_to_ledger(&view, account, request, wakeups)
        })
    }

    /// Whether the policy has been replaced since the charge, which forgot it.
    pub(super) fn has_voided(&self, record: &ChargeRecord) -> bool {
        self.view().terms.era != record.era
    }

    /// Ends a charge's record, and gives back up to `tokens` of it. A waiter leaves its queue.
    #[inline]
    pub(crate) fn refund(&self, record: ChargeRecord, tokens: u64) {
        let is_open = matches!(record.site, Site::Layer(_) | Site::Reserved(_) | Site::Waiting(_));
        if is_open || tokens > 0 {
            self.refund_or_close(record, tokens);
        }
    }

    /// Refunds `cost` that another engine charged, and that arrived here in the window or log entry
    /// of `time`.
    #[cfg(feature = "tiers")]
    pub(super) fn refund_from(&self, hash: u64, time: u64, cost: u64) {
        let in_log = |logs: &crate::store::log::LogStore| {
            Some(Site::Log { id: logs.lock(hash).find(hash)?.id, time })
        };
        let word = self.store.find(hash, crate::store::Lookup::Either);
        let site = match self.policy().algorithm() {
            crate::policy::Algorithm::SlidingLog => self.store.logs_in_use().and_then(in_log),
            _ => word.map(|word| Site::Window { slot: word.id(), opened: time }),
        };
        let record = ChargeRecord::new(hash, cost, self.view().terms.era, site.unwrap_or_default());
        self.refund(record, cost);
    }

    fn refund_or_close(&self, record: ChargeRecord, tokens: u64) {
        let tokens = tokens.min(record.cost);
        match record.site {
            Site::Waiting(ticket) => {
                let charge = self.leave_queue(record.hash, ticket);
                charge.into_iter().for_each(|charge| self.refund(charge, tokens));
            }
            Site::Layer(_) | Site::Reserved(_) => self.refund_in_ledger(&record, tokens),
            _ if tokens == 0 => {}
            _ => {
                until_done(|| self.try_refund(&record, tokens));
                self.serve_key(record.hash);
            }
        }
    }

    /// `None` if it lost a race.
    fn try_refund(&self, record: &ChargeRecord, tokens: u64) -> Option<()> {
        let view = self.view();
        let (params, hash) = (&view.terms.params, record.hash);
        let slot = match record.site {
            _ if view.terms.era != record.era => None,
            Site::Window { slot, .. } => Some(slot),
            Site::Bucket { before, .. } => before.slot,
            Site::Log { id, time } => {
                let store = self.store.logs_in_use()?;
                store.lock(hash).refund(hash, (id, time), tokens, params, &store.budget);
                None
            }
            _ => None,
        };
        let Some(word) = slot.and_then(|slot| self.store.revisit(slot)) else { return Some(()) };
        let (state, now) = (view.open(word.payload()), self.time_under(&view, None)?);
        let refunded = match record.site {
            Site::Window { opened, .. } => params.refund_window(state, now, opened, tokens),
            // Asked after the word was read: if a ledger is opened later, the CAS fails.
            _ if self.accounts.get().is_some() => {
                self.refund_in_ledger(record, tokens);
                return Some(());
            }
            _ => {
                let bucket = BucketGauge::new(params, state, now);
                bucket.full_at - record.surely_owed(view.terms.axis(), tokens, &bucket)
            }
        };
        word.replace(refunded ^ view.version.seal()).then_some(())
    }
}
