//! Deciding from a key's lease, and fetching more tokens.

use tokio::time::timeout;

use super::{Decided, KeyLimit, RefundRoute};
use crate::algorithm::Outcome;
use crate::clock::nanos;
use crate::decision::Decision;
use crate::fleet::redis::connection::Undecided;
use crate::fleet::redis::limiter::lease::{Lease, Stock};
use crate::fleet::redis::wire::{Operation, ScriptAction};
use crate::policy::Algorithm;

/// A fast bucket refills a lease in less time than a quiet instance takes to spend it.
const SHORTEST_LEASE: u64 = 1_000_000_000;

impl KeyLimit {
    /// The key's lease, if its policy is leased.
    pub(in crate::fleet::redis::limiter) fn lease(&self) -> Option<Lease<'_>> {
        let leases = self.context.leases.as_ref()?;
        (self.policy().algorithm() != Algorithm::LeakyBucket)
            .then(|| leases.lease(self.hash, leases.salt(&self.plan)))
    }

    /// The answer to a check, a peek or a trial, if it takes no round trip.
    pub(super) fn decide_from_stock(&self, operation: Operation) -> Option<Decided> {
        let (lease, policy, cost) = (self.lease()?, self.policy(), operation.least());
        if cost == 0 && matches!(operation, Operation::Peek(_)) {
            // It is how a caller asks what has been used, which only the server knows.
            return None;
        } else if cost > policy.burst() {
            let figures = lease.decide(policy.burst(), 0, false)?.0.figures();
            return Some(Decided::uncharged(Decision::new(Outcome::Impossible, figures)));
        } else if let Some(left) = self.known_block() {
            let decision = lease.decide_during_block(policy.burst(), cost)?;
            return Some(Decided::uncharged(decision).during_block(operation, left));
        }
        let charges = matches!(operation, Operation::Take { .. });
        let (decision, until) = lease.decide(policy.burst(), cost, charges)?;
        if !decision.is_allowed() && self.block_when_limited(operation) > 0 {
            // Only the server's own refusal starts the block.
            return None;
        }
        let charged = if charges && decision.is_allowed() { cost } else { 0 };
        Some(Decided {
            decision,
            charged,
            refund_route: RefundRoute::Stock { until, fetched: None },
        })
    }

    /// Spends `cost`, fetching more if need be.
    pub(super) async fn spend(&self, cost: u64) -> Result<Decided, Undecided> {
        let (check, store) = (Operation::check(cost), &self.context.store);
        if let Some(decided) = self.decide_from_stock(check) {
            return Ok(decided);
        }
        let lease = self.lease().filter(|_| store.is_up(self.slot())).ok_or(Undecided::Away)?;
        let lock = timeout(store.context().timeout, lease.fetch_lock().lock_owned()).await;
        if let Some(decided) = self.decide_from_stock(check) {
            return Ok(decided);
        }
        // Leases too small for the traffic must not keep a call waiting without end.
        let Ok(lock) = lock else { return self.ask_server(check, true).await };
        // A task of its own, so that a caller who leaves does not take the tokens with it.
        let key_limit = self.clone();
        let fetch = async move {
            let decided = key_limit.restock(cost).await;
            drop(lock);
            decided
        };
        store.context().runtime.spawn(fetch).await.unwrap_or(Err(Undecided::Away))
    }

    /// Takes a lease, or as much of one as there is, and spends `cost`.
    async fn restock(&self, cost: u64) -> Result<Decided, Undecided> {
        let (lease, policy) = (self.lease().ok_or(Undecided::Away)?, self.policy());
        let check = Operation::check(cost);
        if self.known_block().is_some() {
            // Another instance may have unblocked the key. Its stock is still there.
            let peeked = self.ask_server(Operation::Peek(cost), false).await;
            let peeked = peeked.map_err(|undecided| match undecided {
                Undecided::Shed => undecided,
                _ => Undecided::Away,
            })?;
            if peeked.decision.outcome() == Outcome::Blocked {
                lease.confirm_block(cost, peeked.decision, self.known_block());
                return Ok(peeked);
            } else if let Some(decided) = self.decide_from_stock(check) {
                return Ok(decided);
            }
        }
        let held = lease.withdraw(cost - 1);
        let least = cost - held.amount;
        let most = least.max((policy.burst() / self.context.instances()).min(lease.leases.size));
        let asked = lease.now();
        let decided = self.ask_server(Operation::Take { least, most }, true).await;
        let Ok(Decided { decision, charged: charged @ 1.., refund_route }) = decided else {
            lease.deposit(held);
            let refusal = decided?;
            if refusal.decision.outcome() != Outcome::Limited || self.block_when_limited(check) > 0
            {
                return Ok(refusal);
            }
            lease.remember_refusal(least, refusal.decision.retry_after().map_or(0, nanos));
            // The memory is rounded up, so its wait is the one that this instance will keep to.
            return Ok(self.decide_from_stock(check).unwrap_or(refusal));
        };
        // Tokens last while the server counts them, and never into another fixed window.
        let shortest = match policy.algorithm() {
            Algorithm::FixedWindow
            | Algorithm::FixedWindowFromFirst
            | Algorithm::CalendarWindow => 0,
            _ => SHORTEST_LEASE,
        };
        let until = asked.saturating_add(nanos(decision.reset_after()).max(shortest));
        let token = if let RefundRoute::Server(token) = refund_route { Some(token) } else { None };
        let stocked = lease.deposit(Stock { amount: charged - least, until });
        if let (None, Some(token)) = (stocked, token) {
            let tokens = charged - least;
            self.send_refund(ScriptAction::Refund {
                token,
                tokens,
                charged,
                keeps_later_turns: false,
            });
        } else if decision.remaining() == 0 {
            lease.remember_refusal(1, nanos(decision.refill_after()));
        }
        let decision =
            Decision::new(Outcome::Allowed, lease.figures(policy.burst(), stocked.unwrap_or(0)));
        // What was fetched for this call alone is refunded to the server, not to the stock.
        let fetched =
            token.filter(|_| least == most || stocked.is_none()).map(|token| (token, least));
        Ok(Decided { decision, charged: cost, refund_route: RefundRoute::Stock { until, fetched } })
    }
}
