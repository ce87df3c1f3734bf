//! The right to correct the cost of a call that a Redis limiter admitted.

use std::fmt;
use std::time::Duration;

use super::key_limit::{Decided, KeyLimit, RefundRoute};
use super::lease::Stock;
use crate::algorithm::Figures;
use crate::decision::Decision;
use crate::fleet::redis::wire::{Operation, ScriptAction};
use crate::limiter::group_rules::Correction;
use crate::policy::Algorithm;

/// One limit's part of a receipt.
pub(super) struct RemoteCharge {
    pub key_limit: KeyLimit,
    pub decided: Decided,
    /// How many times the call's cost is in it.
    pub weight: u64,
}

impl RemoteCharge {
    pub(super) fn refund(self, tokens: u64, keeps_later_turns: bool) {
        let Self { key_limit, decided: Decided { charged, refund_route, .. }, .. } = self;
        let tokens = tokens.min(charged);
        match refund_route {
            _ if tokens == 0 => {}
            RefundRoute::Nowhere => {}
            RefundRoute::Server(token) => {
                key_limit.send_refund(ScriptAction::Refund {
                    token,
                    tokens,
                    charged,
                    keeps_later_turns,
                });
            }
            RefundRoute::Stock { until, fetched } => {
                let Some(lease) = key_limit.lease() else { return };
                let mut amount = tokens;
                if let Some((token, charged)) = fetched {
                    let tokens = tokens.min(charged);
                    key_limit.send_refund(ScriptAction::Refund {
                        token,
                        tokens,
                        charged,
                        keeps_later_turns,
                    });
                    lease.forget_refusal();
                    amount -= tokens;
                }
                lease.deposit(Stock { amount, until });
            }
            RefundRoute::Fallback { receipt, weight, unsent } => {
                let counted = receipt.cost() / weight;
                let kept = counted.min(charged - tokens);
                let refund = unsent.and_then(|unsent| unsent.lower(counted - kept));
                if keeps_later_turns {
                    receipt.cancel()
                } else {
                    receipt.settle(kept * weight)
                }
                if let Some(refund) = refund {
                    key_limit.send_refund(refund);
                }
            }
        }
    }
}

/// [`Receipt`](crate::Receipt) for a Redis limiter: proof of an admitted call, by which its cost
/// is corrected once. Dropping it keeps the charge.
///
/// ```no_run
/// # async fn run(tokens: dripgate::fleet::RedisLimiter<str>) -> Result<(), dripgate::Decision> {
/// let estimate = tokens.acquire("alice", 500).await?;
/// let actual = 320;
/// estimate.settle(actual);
/// # Ok(())
/// # }
/// ```
///
/// Settling returns at once and works from any thread. The correction is queued ahead of this
/// store's later calls, and [`RedisStore::flush`](crate::fleet::RedisStore::flush) waits for it.
/// While the server is away, the correction is kept for it.
pub struct RedisReceipt {
    decision: Decision,
    cost: u64,
    pub(super) charges: Vec<RemoteCharge>,
}

impl RedisReceipt {
    pub(super) fn new(decision: Decision, cost: u64, charges: Vec<RemoteCharge>) -> Self {
        Self { decision, cost, charges }
    }

    /// `weight` is how many times the call's `cost` is in the operation's.
    pub(super) async fn request(
        key_limit: KeyLimit,
        operation: Operation,
        (cost, weight): (u64, u64),
    ) -> Result<Self, Decision> {
        let decided = key_limit.decide(operation, true).await;
        match decided.decision {
            refusal if !refusal.is_allowed() => Err(refusal),
            decision => {
                Ok(Self::new(decision, cost, vec![RemoteCharge { key_limit, decided, weight }]))
            }
        }
    }

    pub(super) async fn acquire(key_limit: KeyLimit, cost: u64) -> Result<Self, Decision> {
        let result = Self::request(key_limit.clone(), Operation::check(cost), (cost, 1)).await;
        result.map_err(|refusal| key_limit.traced(refusal))
    }

    pub(super) async fn reserve(key_limit: KeyLimit, cost: u64) -> Result<Self, Decision> {
        let result = Self::request(key_limit.clone(), Operation::Reserve(cost), (cost, 1)).await;
        result.map_err(|refusal| key_limit.traced(refusal))
    }

    /// The same once its turn has come.
    pub(super) fn due(self) -> Self {
        let figures = Figures { delay: 0, ..self.decision.figures() };
        let due = Decision::new(self.decision.outcome(), figures);
        Self { decision: if self.decision.is_degraded() { due.degraded() } else { due }, ..self }
    }

    /// The decision that admitted the call.
    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// The cost that was charged.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// How long after it was made a reservation may go. Zero for any other call.
    pub fn delay(&self) -> Duration {
        self.decision.delay()
    }

    /// Corrects the cost to `actual`: refunds the difference, or charges it even into debt.
    pub fn settle(self, actual: u64) {
        for charge in self.charges {
            match Correction::of(self.cost, actual, charge.weight) {
                Correction::Refund(tokens) => charge.refund(tokens, false),
                Correction::Charge(cost) => charge.key_limit.charge_extra(cost),
            }
        }
    }

    /// Gives the whole charge back.
    pub fn refund(self) {
        self.charges.into_iter().for_each(|charge| charge.refund(u64::MAX, false));
    }

    /// Gives up a reserved turn. Those behind it keep theirs, and a later reservation takes the
    /// gap.
    pub fn cancel(self) {
        // Where the call had no turn to wait for, nothing can be queued behind it.
        let (has_turn, is_alone) = (!self.delay().is_zero(), self.charges.len() == 1);
        for charge in self.charges {
            // Among several limits, only a leaky bucket gives turns.
            let queues =
                is_alone || charge.key_limit.policy().algorithm() == Algorithm::LeakyBucket;
            charge.refund(u64::MAX, has_turn && queues);
        }
    }
}

impl fmt::Debug for RedisReceipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut receipt = f.debug_struct("RedisReceipt");
        receipt.field("cost", &self.cost).field("decision", &self.decision).finish_non_exhaustive()
    }
}
