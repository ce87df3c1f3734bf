//! The right to correct an admitted call's cost, once.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::group_rules::Correction;
use crate::algorithm::{Figures, Request};
use crate::decision::Decision;
use crate::engine::{Admitted, ChargeRecord, Engine, Key};

/// One limit's part of a receipt. Dropping it keeps the charge.
pub(crate) struct Charge {
    pub engine: Arc<Engine>,
    pub record: ChargeRecord,
    /// How many times the call's cost is in it.
    pub weight: u64,
}

impl Charge {
    /// Gives back up to `tokens`, and nothing ever after.
    pub(crate) fn refund(&mut self, tokens: u64) {
        self.engine.refund(&self.record.take(), tokens);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.refund(0);
    }
}

/// Proof of an admitted call, by which its cost is corrected once. Dropping it keeps the charge.
///
/// Charging first and refunding afterwards is what holds under concurrency: ten parallel wrong
/// passwords against a limit of three failures let three through.
///
/// ```
/// use dripgate::Limiter;
///
/// let failures = Limiter::<str>::new("sliding-log 3/15min".parse()?);
/// let attempt = failures.acquire("alice", 1)?;
/// let password_was_right = true;
/// if password_was_right {
///     attempt.refund();
/// }
/// assert_eq!(failures.peek("alice").remaining(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A refund leaves a key as if the call had cost less from the start. What has refilled or expired
/// meanwhile does not come back a second time, and nothing does after a reset. It
/// settles on the count that was charged, whatever policy the key has by then. While it is open, calls
/// on its key take a short lock.
///
/// Refunding twice does not compile:
///
/// ```compile_fail,E0382
/// # let limiter = dripgate::DirectLimiter::new("1/s".parse().unwrap());
/// let receipt = limiter.acquire(1).unwrap();
/// receipt.refund();
/// receipt.refund();
/// ```
pub struct Receipt {
    decision: Decision,
    cost: u64,
    /// Apart from the rest, so that a receipt for one limit allocates nothing.
    first: Option<Charge>,
    rest: Vec<Charge>,
}

impl Receipt {
    pub(crate) fn request(
        engine: &Arc<Engine>,
        key: Key,
        request: Request,
    ) -> Result<Self, Decision> {
        let admitted = engine
            .admit(key, request)
            .map_err(|no| crate::limiter::report::decided(engine, key, no));
        admitted.map(|admitted| Self::single(engine.clone(), admitted))
    }

    pub(crate) fn single(engine: Arc<Engine>, Admitted { decision, record }: Admitted) -> Self {
        let first = Some(Charge { engine, record, weight: 1 });
        Self { decision, cost: record.cost, first, rest: Vec::new() }
    }

    pub(crate) fn new(
        decision: Decision,
        cost: u64,
        charges: impl IntoIterator<Item = Charge>,
    ) -> Self {
        let mut charges = charges.into_iter();
        Self { decision, cost, first: charges.next(), rest: charges.collect() }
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
    pub fn settle(mut self, actual: u64) {
        let estimate = self.cost;
        for charge in self.charges_mut() {
            match Correction::of(estimate, actual, charge.weight) {
                Correction::Refund(tokens) => charge.refund(tokens),
                Correction::Charge(cost) => charge.engine.charge_more(&charge.record, cost),
            }
        }
    }

    /// Gives the whole charge back.
    pub fn refund(mut self) {
        self.charges_mut().for_each(|charge| charge.refund(u64::MAX));
    }

    /// Gives up a reserved turn, which is the same as a [`refund`](Self::refund). Waiters move up.
    /// Reservations behind it keep their turns, and the next one that fits takes this turn.
    pub fn cancel(self) {
        self.refund();
    }

    pub(crate) fn charges(&self) -> impl Iterator<Item = &Charge> {
        self.first.iter().chain(&self.rest)
    }

    pub(crate) fn charges_mut(&mut self) -> impl Iterator<Item = &mut Charge> {
        self.first.iter_mut().chain(&mut self.rest)
    }

    /// Marks the turn as reached. One limit's receipt takes on the decision that `admitted` it.
    pub(crate) fn due(self, admitted: Option<Decision>) -> Self {
        let undelayed = || Figures { delay: 0, ..self.decision.figures() };
        let decision = admitted.filter(|_| self.rest.is_empty());
        let decision =
            decision.unwrap_or_else(|| Decision::new(self.decision.outcome(), undelayed()));
        Self { decision, ..self }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut receipt = f.debug_struct("Receipt");
        receipt.field("cost", &self.cost).field("decision", &self.decision).finish_non_exhaustive()
    }
}
