//! Judges one key by the times at which its calls really went, against the exact model.

use dripgate::{Algorithm, Policy};

use super::exact::{Amount, Exact, is_bucket};

pub const TICK: u64 = 50_000_000;
const SECOND: u64 = 1_000_000_000;

/// A cost, and the policy that it is asked for under.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub cost: u64,
    pub plan: Policy,
}

/// A call that waits, and its deadline.
pub type Waiter = (Call, u64);

#[derive(Clone)]
pub struct Referee {
    /// The two differ while a bucket's debt may have the rate of any of several plans.
    fastest: Exact,
    slowest: Exact,
    /// How much less than the model the limiter may count. A change of rate can put a turn between
    /// two ticks, and its caller then goes late.
    under: Amount,
    /// How much more it may count, since a check that comes before a reserved turn goes behind it.
    over: Amount,
}

fn is_paced(plan: &Policy) -> bool {
    plan.algorithm() == Algorithm::LeakyBucket
}

impl Referee {
    pub fn new(policy: Policy) -> Self {
        let exact = Exact::new(policy, SECOND);
        Self { fastest: exact.clone(), slowest: exact, under: 0, over: 0 }
    }

    fn both(&mut self) -> [&mut Exact; 2] {
        [&mut self.fastest, &mut self.slowest]
    }

    pub fn is_bucket(&self) -> bool {
        is_bucket(&self.fastest.policy())
    }

    pub fn knows_the_rate(&self) -> bool {
        !self.is_bucket() || self.fastest.policy().count() == self.slowest.policy().count()
    }

    /// The most that may be used for the call to go.
    fn level_for(&self, Call { cost, plan }: Call) -> Amount {
        if is_paced(&plan) { 0 } else { self.fastest.amount(plan.burst().saturating_sub(cost)) }
    }

    /// Asserts the bound, and returns the charge's number.
    pub fn admit(&mut self, now: u64, call @ Call { cost, plan }: Call) -> usize {
        let rounding = if self.is_bucket() { self.fastest.refill(now, now + 1_000) } else { 0 };
        let excess = self.fastest.used(now) - self.level_for(call);
        assert!(excess <= self.under + rounding, "bound: {cost} went at {now}, {excess} over");
        // A token bucket has saved up for whatever lay above its burst.
        let cost = if is_paced(&plan) { cost } else { cost.min(plan.burst()) };
        self.both().map(|exact| exact.charge(now, cost))[0]
    }

    pub fn saw_check_before_a_turn(&mut self, cost: u64) {
        self.over += self.fastest.amount(cost);
    }

    pub fn settle(&mut self, now: u64, charge: usize, [estimate, actual]: [u64; 2]) {
        for exact in self.both() {
            exact.lower(charge, estimate - actual);
            if actual == 0 {
                exact.reopen_without(now, charge);
            }
        }
    }

    pub fn credit(&mut self, now: u64, cost: u64) {
        self.both().into_iter().for_each(|exact| exact.credit(now, cost));
    }

    /// Asserts that a call which is being held back does not fit.
    pub fn assert_no_waste(&self, now: u64, call @ Call { cost, plan }: Call) {
        let rounding = if self.is_bucket() && self.under > 0 { 1_000 } else { 0 };
        let spare = self.level_for(call) - self.slowest.used(now) - self.over - rounding;
        let could_fit = cost <= plan.burst();
        assert!(spare < 0 || !could_fit, "waste: {cost} is held back at {now}, {spare} to spare");
    }

    /// Under a window or a log, when each waiter goes if nothing else happens from `start` on. `None`
    /// for one that cannot meet its deadline.
    pub fn turns(&self, mut start: u64, waiters: &[Waiter]) -> Vec<Option<u64>> {
        let mut exact = self.fastest.clone();
        let turn = |&(call, deadline): &Waiter| {
            (call.cost <= call.plan.burst()).then_some(())?;
            let turn = start + exact.wait_until_used(start, self.level_for(call));
            start = Some(turn).filter(|turn| *turn <= deadline)?;
            exact.charge(turn, call.cost);
            Some(turn)
        };
        waiters.iter().map(turn).collect()
    }

    /// Under a window or a log, whether the call fits now and delays none of the waiters.
    pub fn has_room_beside(&self, now: u64, call: Call, waiters: &[Waiter]) -> bool {
        let with_it = self.turns(now, &[&[(call, now)], waiters].concat());
        with_it[0].is_some() && with_it[1..] == self.turns(now, waiters)
    }

    /// The limiter counts nothing against the key, so whatever it had counted too much is gone.
    pub fn saw_recovery(&mut self) {
        self.over = 0;
    }

    pub fn reset(&mut self) {
        self.both().into_iter().for_each(Exact::reset);
        self.saw_recovery();
    }

    /// The count is under `policy` from now on.
    pub fn convert(&mut self, now: u64, policy: Policy) {
        self.may_convert(now, policy);
        self.both().into_iter().for_each(|exact| exact.set_policy(now, policy));
    }

    /// The count can come under `policy` at any time from now on.
    pub fn may_convert(&mut self, now: u64, policy: Policy) {
        if policy.count() > self.fastest.policy().count() {
            self.fastest.set_policy(now, policy);
        } else if policy.count() < self.slowest.policy().count() {
            self.slowest.set_policy(now, policy);
        }
        if self.is_bucket() {
            self.under = self.under.max(self.fastest.refill(now, now + TICK));
        }
    }
}
