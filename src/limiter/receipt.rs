//! The right to correct an admitted call's cost, once.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::algorithm::{Figures, Patience, Request};
use crate::clock::nanos;
use crate::decision::Decision;
use crate::engine::{Call, Engine, Return, Stub};
use crate::wait::Wait;

/// One limit's part of a receipt.
pub(crate) struct Charge {
    pub engine: Arc<Engine>,
    pub stub: Stub,
    /// Whether the cost is this limit's own, so that settling leaves it alone.
    pub is_fixed: bool,
}

impl Charge {
    /// Asks again for a charge that a replaced policy has voided, and returns the nanoseconds
    /// until it may go or should be asked for once more.
    pub(crate) fn renew(&mut self, deadline: u64) -> Result<u64, Decision> {
        let request =
            Request::Reserve { cost: self.stub.cost, patience: Patience::Until(deadline) };
        let mut stub = Stub::default();
        let decision = self.engine.decide(Call::new(self.stub.hash, request), Some(&mut stub));
        if decision.is_allowed() {
            self.stub = stub;
            return Ok(nanos(decision.delay()));
        }
        decision.retry_after().map(nanos).ok_or(decision)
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
/// A refund never leaves a key better off than if the call had not happened. What has refilled or
/// expired meanwhile does not come back a second time, and nothing does after a reset.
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
        hash: u64,
        request: Request,
    ) -> Result<Self, Decision> {
        let mut stub = Stub::default();
        let decision = engine.decide(Call::new(hash, request), Some(&mut stub));
        if !decision.is_allowed() {
            return Err(decision);
        }
        let charge = Charge { engine: engine.clone(), stub, is_fixed: false };
        Ok(Self::new(decision, stub.cost, [charge]))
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
    pub fn settle(self, actual: u64) {
        for Charge { engine, stub, .. } in self.charges().filter(|charge| !charge.is_fixed) {
            if actual > self.cost {
                // A full table counts its refusal; the call has happened either way.
                let _ =
                    engine.decide(Call::new(stub.hash, Request::Charge(actual - self.cost)), None);
            } else {
                engine.refund(stub, Return::Tokens(self.cost - actual));
            }
        }
    }

    /// Gives the whole charge back. Reservations behind it keep their turns, so a later call can
    /// get the same turn as one of them; [`cancel`](Self::cancel) allows for those.
    pub fn refund(self) {
        self.charges()
            .for_each(|charge| charge.engine.refund(&charge.stub, Return::Tokens(u64::MAX)));
    }

    /// Gives up a reserved turn. The cost comes back less whatever was reserved behind it, since
    /// those calls keep their turns.
    pub fn cancel(self) {
        // Where the call had no turn to wait for, nothing can be queued behind it.
        let has_turn = !self.delay().is_zero();
        for Charge { engine, stub, .. } in self.charges() {
            // Among several limits, only a leaky bucket gives turns.
            let is_queued = has_turn && (self.rest.is_empty() || engine.may_queue());
            engine.refund(stub, if is_queued { Return::Turn } else { Return::Tokens(u64::MAX) });
        }
    }

    /// Waits for a reserved turn. Dropping the wait before then [cancels](Self::cancel) it.
    pub fn wait(self) -> Wait {
        Wait::for_turn(self)
    }

    pub(crate) fn charges(&self) -> impl Iterator<Item = &Charge> {
        self.first.iter().chain(&self.rest)
    }

    pub(crate) fn charges_mut(&mut self) -> impl Iterator<Item = &mut Charge> {
        self.first.iter_mut().chain(&mut self.rest)
    }

    /// Marks a reservation's turn as reached.
    pub(crate) fn due(self) -> Self {
        let figures = Figures { delay: 0, ..self.decision.figures() };
        Self { decision: Decision::new(self.decision.outcome(), figures), ..self }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut receipt = f.debug_struct("Receipt");
        receipt.field("cost", &self.cost).field("decision", &self.decision).finish_non_exhaustive()
    }
}
