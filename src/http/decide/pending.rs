//! A request that waits: for a server's answer, then for its turn.

use std::sync::Arc;

use smallvec::SmallVec;
use tokio::time::{Instant, sleep_until};

use super::admission::RequestReceipt;
use super::backend::PendingDecision;
use super::extras::Extras;
use super::in_flight::InFlightCheck;
use super::rule_set::RuleSet;
use super::settling::LocalCharge;
use crate::http::response::status::{LimitStatus, shown_by};
use crate::{Decision, Receipt, Wait};

/// What each rule said, by the rule's position in the layer.
pub(in crate::http) type Outcomes = SmallVec<[(usize, crate::Outcome); 4]>;

/// A request that the in-process limits have admitted. Dropping it gives back what was charged,
/// so a client that disconnects leaks nothing.
pub(in crate::http) struct PendingRequest {
    pub set: Arc<RuleSet>,
    /// What the enforced rules gave the request, if it now waits for a dry run's server.
    pub enforced: Option<Box<Extras>>,
    pub decision: Decision,
    /// Like `outcomes`, the in-process limits' come first, in the order of the receipt's charges.
    pub statuses: Vec<LimitStatus<'static>>,
    pub outcomes: Outcomes,
    pub receipt: RequestReceipt,
    /// With each one's position in the layer.
    pub remote: Vec<(usize, PendingDecision)>,
    /// Holds the in-process limits' receipt until their turn.
    pub turn: Option<Wait>,
    pub local: Vec<LocalCharge>,
    /// A request that waits is in flight.
    pub(super) in_flight: Option<InFlightCheck>,
}

impl PendingRequest {
    /// Takes its place among the waiters at once, so that it moves up even before it is polled.
    pub(in crate::http) fn enqueued(mut self) -> Self {
        self.local = LocalCharge::all_of(&self.receipt).collect();
        let has_turn = |receipt: &mut Receipt| !self.set.is_dry_run && !receipt.delay().is_zero();
        self.turn = self.receipt.local.take_if(has_turn).map(|it| it.wait().untraced());
        self
    }

    /// Resolves once the request may go or is refused.
    pub(in crate::http) async fn wait(mut self: Box<Self>) -> Box<Self> {
        let local = std::mem::take(&mut self.local);
        let remote_turn = self.ask_servers(local.len()).await;
        let mut refusal = None;
        if self.decision.is_allowed() && !self.set.is_dry_run {
            refusal = self.wait_for_local_turn().await.err();
            if let Some(turn) = remote_turn.filter(|_| refusal.is_none()) {
                sleep_until(turn).await;
            }
        }
        if let Some(refusal) = refusal {
            self.decision = refusal;
            // The servers' statuses include a charge that is about to be given back.
            self.statuses.truncate(local.len());
        }
        if !self.decision.is_allowed() {
            self.turn = None;
            self.receipt.cancel();
        }
        self.refresh_statuses(&local, refusal);
        self
    }

    /// Brings the in-process limits' statuses up to date, and finds whose the `refusal` is.
    /// Time has passed, and a policy may have changed or the charge been given back.
    fn refresh_statuses(&mut self, local: &[LocalCharge], refusal: Option<Decision>) {
        let results = self.statuses.iter_mut().zip(&mut self.outcomes);
        for (LocalCharge { engine, key, cost }, (status, (_, outcome))) in local.iter().zip(results)
        {
            let peek = |cost| engine.peek_n(*key, cost);
            let own_refusal = refusal.filter(|it| peek(*cost).outcome() == it.outcome());
            status.decision = own_refusal.unwrap_or_else(|| peek(0));
            status.policy = shown_by(engine, *key);
            *outcome = status.decision.outcome();
        }
    }

    /// Returns the latest turn that a server gave.
    async fn ask_servers(&mut self, local_limits: usize) -> Option<Instant> {
        let mut turn = None;
        for (position, remote_decision) in std::mem::take(&mut self.remote) {
            let mut remote_decision = remote_decision.await;
            if let Some(alias) = &self.set.rules[position].alias {
                for status in &mut remote_decision.statuses {
                    status.name = alias.to_string().into();
                }
            }
            self.outcomes.push((position, remote_decision.decision.outcome()));
            if !remote_decision.decision.is_allowed() {
                // Other servers' statuses include a charge that is about to be given back.
                self.statuses.truncate(local_limits);
                self.statuses.extend(remote_decision.statuses);
                self.decision = remote_decision.decision;
                break;
            }
            self.receipt.remote.extend(remote_decision.receipt);
            if !remote_decision.decision.delay().is_zero() {
                turn = turn.max(Some(Instant::now() + remote_decision.decision.delay()));
            }
            // The first, or the tightest so far.
            if self.statuses.is_empty()
                || remote_decision.decision.remaining() < self.decision.remaining()
            {
                self.decision = remote_decision.decision;
            }
            self.statuses.extend(remote_decision.statuses);
        }
        turn
    }

    /// Fails if a policy is replaced meanwhile by one that can never admit the request.
    async fn wait_for_local_turn(&mut self) -> Result<(), Decision> {
        if let Some(turn) = self.turn.take() {
            self.receipt.local = Some(turn.await?);
        }
        Ok(())
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.receipt.cancel();
    }
}
