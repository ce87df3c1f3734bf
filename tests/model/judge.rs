//! Runs a script on the real limiter and holds every answer against the exact model.
//!
//! For windows the model is one exact figure. For buckets it is a narrow range: the engine may be
//! a little early, and a refund may fall short of rewriting history but never exceed it.

use std::time::Duration;

use dripgate::{Algorithm, Decision, ManualClock, Outcome, Policy};

use super::exact::{Amount, Exact, is_bucket};
use super::script::{KEYS, Op, Script, Step};
use super::subject::{self, Limiter, Receipt, TICK};

/// Debts and waits stay far inside the engine's range, and window counts inside their fields.
const LONGEST_DEBT: u64 = 1 << 55;
const LARGEST_WINDOW_DEBT: u64 = 4_000;

struct Key {
    exact: Exact,
    /// How much less than the model the engine may count, beyond its microsecond.
    under: Amount,
    /// How much more it may count, from refunds that fell short.
    over: Amount,
    /// Whether a reserved turn may be still to come.
    has_turns: bool,
}

struct Open {
    receipt: Receipt,
    key: u64,
    charge: usize,
    time: u64,
}

impl Key {
    /// The worth of a few of the engine's rounding steps.
    fn grain(&self, now: u64) -> Amount {
        self.exact.refill(now, now + 3).min(self.exact.amount(1))
    }

    /// The least and the most that the engine may count beyond the model.
    fn leeway(&self, now: u64) -> [Amount; 2] {
        if !is_bucket(&self.exact.policy()) {
            return [0, 0];
        }
        let promised = self.exact.refill(now, now + 1_000).min(self.exact.amount(1) - 1);
        [-promised - self.under, self.over]
    }

    /// The range of waits until at most `level` is used.
    fn waits(&self, now: u64, level: Amount) -> [u64; 2] {
        let waits = self.leeway(now).map(|extra| match level - extra {
            level @ 0.. => self.exact.wait_until_used(now, level),
            short => {
                let refill = self.exact.refill(now, now + 1);
                self.exact.wait_until_used(now, 0) + (-short / refill) as u64 + 1
            }
        });
        waits.map(|wait| wait.next_multiple_of(TICK))
    }

    fn remaining(&self, now: u64) -> [u64; 2] {
        let (burst, used) = (self.exact.policy().burst(), self.exact.used(now));
        let [least, most] = self.leeway(now);
        [most, least].map(|extra| {
            let room = self.exact.amount(burst) - (used + extra).max(0);
            (room.max(0) / self.exact.amount(1)) as u64
        })
    }

    /// The most that may be used for `cost` to fit.
    fn level_for(&self, cost: u64) -> Amount {
        self.exact.amount(self.exact.policy().burst()) - self.exact.amount(cost)
    }

    fn can_owe(&self, now: u64, cost: u64) -> bool {
        let debt = self.exact.used(now) + self.over + self.exact.amount(cost);
        match is_bucket(&self.exact.policy()) {
            true => debt < self.exact.refill(now, now + LONGEST_DEBT),
            false => debt < self.exact.amount(LARGEST_WINDOW_DEBT),
        }
    }

    /// Checks the outcome of a call that needs at most `level` to be used.
    fn judge_outcome(&self, now: u64, cost: u64, level: Amount, decision: &Decision) {
        if cost == 0 {
            return assert!(decision.is_allowed() && decision.delay().is_zero());
        } else if cost > self.exact.policy().burst() {
            return assert_eq!(
                (decision.outcome(), decision.retry_after()),
                (Outcome::Impossible, None)
            );
        }
        let waits = self.waits(now, level);
        assert!(matches!(decision.outcome(), Outcome::Allowed | Outcome::Limited));
        assert_eq!(decision.is_allowed(), decision.retry_after().is_none());
        within("retry_after", decision.retry_after().map_or(0, nanos), waits);
    }

    fn judge_check(&self, now: u64, cost: u64, decision: &Decision) {
        let level = if is_paced(&self.exact.policy()) { 0 } else { self.level_for(cost) };
        self.judge_outcome(now, cost, level, decision);
        assert!(decision.delay().is_zero());
    }

    fn judge_reservation(&self, now: u64, cost: u64, decision: &Decision) {
        let policy = self.exact.policy();
        if !is_bucket(&policy) || cost == 0 {
            return self.judge_check(now, cost, decision);
        } else if is_paced(&policy) {
            self.judge_outcome(now, cost, self.level_for(cost), decision);
            if decision.is_allowed() {
                within("delay", nanos(decision.delay()), self.waits(now, 0));
            }
            return;
        }
        // The turn comes when the debt, this cost included, is down to the burst.
        let mut after = Key { exact: self.exact.clone(), ..*self };
        after.exact.charge(now, cost);
        assert!(decision.is_allowed());
        within("delay", nanos(decision.delay()), after.waits(now, after.level_for(0)));
    }

    fn judge_standing(&self, now: u64, decision: &Decision) {
        within("remaining", decision.remaining(), self.remaining(now));
        within("reset_after", nanos(decision.reset_after()), self.waits(now, 0));
        if decision.remaining() < self.exact.policy().burst() {
            let waits = self.waits(now, self.level_for(decision.remaining() + 1));
            within("refill_after", nanos(decision.refill_after()), waits);
        }
    }
}

fn is_paced(policy: &Policy) -> bool {
    policy.algorithm() == Algorithm::LeakyBucket
}

fn nanos(span: Duration) -> u64 {
    span.as_nanos() as u64
}

#[track_caller]
fn within(what: &str, actual: u64, [least, most]: [u64; 2]) {
    assert!((least..=most).contains(&actual), "{what} is {actual}, outside {least}..={most}");
}

struct Judge {
    limiter: Limiter,
    clock: ManualClock,
    keys: Vec<Key>,
    open: Vec<Open>,
}

impl Judge {
    /// The same call passes at `now + retry_after`, and fails a nanosecond earlier.
    fn judge_retry_promise(&self, now: u64, key: u64, cost: u64, refusal: &Decision) {
        // A peek lets reserved turns go that are due, and setting the clock back does not undo that.
        let wait = refusal.retry_after().filter(|_| !self.keys[key as usize].has_turns);
        let Some(wait) = wait.map(nanos) else { return };
        for (time, passes) in [(now + wait - 1, false), (now + wait, true)] {
            self.clock.set(Duration::from_nanos(time));
            assert_eq!(self.limiter.peek_n(&key, cost).is_allowed(), passes, "at {time}");
        }
        self.clock.set(Duration::from_nanos(now));
    }

    fn step(&mut self, Step { time: now, key, op }: Step) {
        self.clock.set(Duration::from_nanos(now));
        let (limiter, model) = (&self.limiter, &mut self.keys[key as usize]);
        let decision = match op {
            Op::Check(cost) | Op::Peek(cost) => {
                let charges = matches!(op, Op::Check(_));
                let decision =
                    if charges { limiter.check_n(&key, cost) } else { limiter.peek_n(&key, cost) };
                model.judge_check(now, cost, &decision);
                if charges && decision.is_allowed() {
                    model.exact.charge(now, cost);
                }
                self.judge_retry_promise(now, key, cost, &decision);
                decision
            }
            Op::TakeUpTo(most) => {
                let [least_room, most_room] = model.remaining(now);
                let [least_wait, most_wait] = model.waits(now, 0);
                let paced = is_paced(&model.exact.policy());
                let room = |room: u64, wait| if paced && wait > 0 { 0 } else { room.min(most) };
                let taken = limiter.take_up_to(&key, most);
                within("taken", taken, [room(least_room, most_wait), room(most_room, least_wait)]);
                model.exact.charge(now, taken);
                limiter.peek(&key)
            }
            Op::Charge(cost) | Op::Reserve(cost) if !model.can_owe(now, cost) => return,
            Op::Charge(cost) => {
                model.exact.charge(now, cost);
                let decision = limiter.charge(&key, cost);
                assert!(decision.is_allowed());
                decision
            }
            Op::Acquire(cost) | Op::Reserve(cost) => {
                let reserves = matches!(op, Op::Reserve(_));
                let result = if reserves {
                    limiter.reserve(&key, cost)
                } else {
                    limiter.acquire(&key, cost)
                };
                let decision = result.as_ref().map_or_else(|refusal| *refusal, Receipt::decision);
                let judge = if reserves { Key::judge_reservation } else { Key::judge_check };
                judge(model, now, cost, &decision);
                if let Ok(receipt) = result {
                    model.has_turns |= !receipt.delay().is_zero();
                    let charge = model.exact.charge(now, cost);
                    self.open.push(Open { receipt, key, charge, time: now });
                }
                decision
            }
            Op::Settle { pick, quarters } => return self.settle(now, pick, quarters),
            Op::Reset => {
                limiter.reset(&key);
                model.exact.reset();
                (model.under, model.over) = (0, 0);
                limiter.peek(&key)
            }
            Op::SetPolicy(policy) => return self.set_policy(now, policy),
        };
        self.keys[key as usize].judge_standing(now, &decision);
    }

    fn settle(&mut self, now: u64, pick: usize, quarters: u64) {
        let Some(index) = self.open.len().checked_sub(1 + pick % self.open.len().max(1)) else {
            return;
        };
        let Open { receipt, key, charge, time } = self.open.remove(index);
        let (model, cost) = (&mut self.keys[key as usize], receipt.cost());
        let actual = cost * quarters / 4;
        let level = if is_paced(&model.exact.policy()) { 0 } else { model.exact.amount(1) };
        model.has_turns &= model.exact.used(now) + model.over > level;
        if model.has_turns && actual < cost {
            // Reserved turns stay where they are, which this model does not know. The simulation does.
            return;
        }
        if actual <= cost {
            let before = model.exact.used(now);
            model.exact.lower(charge, cost - actual);
            if actual == 0 {
                model.exact.reopen_without(now, charge);
            }
            if is_bucket(&model.exact.policy()) {
                // At the least, what the call's own cost has not yet refilled comes back.
                let unrefilled =
                    model.exact.amount(cost).saturating_sub(model.exact.refill(time, now));
                let certain = unrefilled.clamp(0, model.exact.amount(cost - actual));
                let rounding = model.grain(now) + model.under;
                model.over += (before - model.exact.used(now) - certain).max(0) + rounding;
                model.under += model.grain(now);
            }
        } else if model.can_owe(now, actual - cost) {
            model.exact.charge(now, actual - cost);
        } else {
            return;
        }
        receipt.settle(actual);
        model.judge_standing(now, &self.limiter.peek(&key));
    }

    fn set_policy(&mut self, now: u64, policy: Policy) {
        let changed = self.keys.iter().map(|key| {
            let mut next = Key { exact: key.exact.clone(), ..*key };
            next.exact.set_policy(now, policy);
            next.under += key.grain(now) + next.grain(now);
            // A part of a token is never rounded away, so it can be rounded up by one step.
            next.over += if key.exact.used(now) > 0 { next.grain(now) } else { 0 };
            next
        });
        let changed: Vec<_> = changed.collect();
        // Such a debt keeps its rate until a call is admitted, which this model does not know.
        let keeps_its_rate = |key: &Key| {
            let (old, burst) = (key.exact.policy(), key.exact.amount(policy.burst()));
            let rate =
                |it: &Policy, other: &Policy| u128::from(it.count()) * other.period().as_nanos();
            is_bucket(&old)
                && rate(&old, &policy) > rate(&policy, &old)
                && key.exact.used(now) + key.over > burst
        };
        if changed.iter().all(|key| key.can_owe(now, 0)) && !self.keys.iter().any(keeps_its_rate) {
            self.keys = changed;
            self.limiter.set_policy(policy).unwrap();
        }
        for (key, model) in (0..).zip(&self.keys) {
            model.judge_standing(now, &self.limiter.peek(&key));
        }
    }
}

/// Panics at the first answer that the model does not allow.
pub fn judge(script: &Script) {
    let clock = ManualClock::new();
    clock.set(Duration::from_nanos(script.start));
    let limiter = subject::limiter(script.policy, &clock);
    let key = |_| Key {
        exact: Exact::new(script.policy, script.denominator),
        under: 0,
        over: 0,
        has_turns: false,
    };
    let mut judge = Judge { limiter, clock, keys: (0..KEYS).map(key).collect(), open: Vec::new() };
    script.steps.iter().for_each(|step| judge.step(*step));
}
