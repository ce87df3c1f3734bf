//! Runs a script's clients on virtual time, polling a waiter only when it has been woken.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use dripgate::{
    Algorithm, Decision, Lease, Limiter, ManualClock, Outcome, Policy, Receipt, TieredLimiter,
    Tiers, Wait, acquire_all,
};

use super::referee::{Call, Referee, TICK, Waiter};
use super::script::{KEYS, Op, Script, Source, Step};

const QUOTA: u64 = 1_000_000;
const TIERS: [&str; 2] = ["first", "second"];
const CROWD: u64 = 300;
/// Its first, one on reaching the head, one at its turn, and two for delays on the way.
const POLLS_PER_WAITER: usize = 5;

pub struct Woken(pub AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

enum Holding {
    Receipt { receipt: Receipt, charge: usize, actual: u64 },
    Lease { lease: Lease, charge: usize, stock: u64 },
    Reservation { receipt: Receipt, turn: u64 },
    Wait { wait: Wait, woken: Arc<Woken>, deadline: u64, is_new: bool },
}

struct Client {
    step: Step,
    plan: Policy,
    /// The tick at which it settles or gives up.
    until: u64,
    holding: Holding,
}

struct Key {
    referee: Referee,
    /// In order of arrival.
    clients: Vec<Client>,
    plan: Policy,
    /// Its place in `TIERS`, unless it has a policy of its own.
    tier: Option<usize>,
    /// When a waiter was last dropped that may have had its turn.
    dropped_at: Option<u64>,
    blocked_until: u64,
    quota_spent: u64,
    history: Vec<String>,
}

/// Evaluates `$body` with `$limits` as what the calls of a key under `$plan` go to.
macro_rules! with_limits {
    ($subject:expr, $plan:expr, |$limits:ident| $body:expr) => {
        match &$subject {
            Subject::Limiter($limits) => $body,
            Subject::Tiers($limits) => $body,
            Subject::Call(limiter) => {
                let $limits = limiter.under($plan);
                $body
            }
        }
    };
}

/// The limiter, by the [`Source`] of its policies.
enum Subject {
    Limiter(Limiter<u64>),
    Tiers(TieredLimiter<u64>),
    Call(Limiter<u64>),
}

struct World {
    clock: ManualClock,
    subject: Subject,
    /// That of the limiter, or of both tiers.
    policy: Policy,
    next_stranger: u64,
    quota: Limiter<u64>,
    keys: Vec<Key>,
    penalty: u64,
    tick: u64,
    polls: usize,
    polls_allowed: usize,
}

fn is_for_every_key(op: Op) -> bool {
    matches!(op, Op::SetPolicy(_) | Op::ReplacePolicy(_))
}

pub fn ticks(count: u64) -> Duration {
    Duration::from_nanos(count * TICK)
}

impl Client {
    fn call(&self) -> Call {
        Call { cost: self.step.cost, plan: self.plan }
    }

    fn as_waiter(&self) -> Option<Waiter> {
        let Holding::Wait { deadline, .. } = self.holding else { return None };
        Some((self.call(), deadline))
    }
}

impl Key {
    fn waiters(&self) -> impl Iterator<Item = &Client> {
        self.clients.iter().filter(|client| matches!(client.holding, Holding::Wait { .. }))
    }

    fn has_reservations(&self) -> bool {
        self.clients.iter().any(|client| matches!(client.holding, Holding::Reservation { .. }))
    }

    /// `None` under a bucket, or with no waiters.
    fn has_room_beside_waiters(&self, now: u64, cost: u64) -> Option<bool> {
        let waiters: Vec<_> = self.clients.iter().filter_map(Client::as_waiter).collect();
        (!self.referee.is_bucket() && !waiters.is_empty())
            .then(|| self.referee.has_room_beside(now, Call { cost, plan: self.plan }, &waiters))
    }

    fn admit_newcomer(&mut self, now: u64, cost: u64) -> usize {
        self.assert_unblocked(now);
        let has_room = self.has_room_beside_waiters(now, cost);
        let is_first = self.waiters().next().is_none();
        assert!(has_room.unwrap_or(is_first), "order: {cost} went at {now}, and delays a waiter");
        if is_first && !self.has_reservations() && !self.referee.knows_the_rate() {
            self.referee.convert(now, self.plan);
        }
        self.referee.admit(now, Call { cost, plan: self.plan })
    }

    /// Asserts that the waiter in this place, which has been refused, could not have gone in time.
    fn assert_was_late(&self, now: u64, index: usize) {
        if !self.referee.is_bucket() && self.dropped_at != Some(now) {
            let waiters: Vec<_> =
                self.clients[..=index].iter().filter_map(Client::as_waiter).collect();
            let turn = self.referee.turns(now.max(self.blocked_until), &waiters).pop().flatten();
            assert_eq!(turn, None, "waste: {:?} was refused at {now}", waiters.last());
        }
    }

    fn assert_unblocked(&self, now: u64) {
        assert!(now >= self.blocked_until, "block: a call went at {now}, during one");
    }

    /// Ends a client that `has_ended`, as it does when its time is up. False if there is none.
    fn end_one(&mut self, now: u64, has_ended: impl Fn(&Client) -> bool) -> bool {
        let Some(index) = self.clients.iter().position(has_ended) else { return false };
        let client = self.clients.remove(index);
        match client.holding {
            Holding::Receipt { receipt, charge, actual } => {
                receipt.settle(actual);
                self.referee.settle(now, charge, [client.step.cost, actual]);
            }
            Holding::Lease { lease, charge, stock } => {
                drop(lease);
                self.referee.settle(now, charge, [1 + stock, 1]);
            }
            Holding::Reservation { receipt, .. } => receipt.cancel(),
            Holding::Wait { wait, .. } => drop(wait),
        }
        true
    }
}

impl World {
    fn new(&Script { policy, source, penalty, .. }: &Script) -> Self {
        let (clock, mut tiers) = (ManualClock::new(), Tiers::new(TIERS[0], policy));
        tiers.set_tier_policy(TIERS[1], policy);
        let plain =
            Limiter::builder(policy).block_when_limited(ticks(penalty)).clock(clock.clone());
        let tiered = TieredLimiter::builder(tiers).block_when_limited(ticks(penalty));
        let quota = Limiter::builder(format!("fixed-window {QUOTA}/d").parse().unwrap());
        let key = |_| Key {
            referee: Referee::new(policy),
            clients: Vec::new(),
            plan: policy,
            tier: Some(0),
            dropped_at: None,
            blocked_until: 0,
            quota_spent: 0,
            history: Vec::new(),
        };
        Self {
            penalty,
            policy,
            next_stranger: KEYS,
            subject: match source {
                Source::Limiter => Subject::Limiter(plain.build().unwrap()),
                Source::Tiers => Subject::Tiers(tiered.clock(clock.clone()).build().unwrap()),
                Source::Call => Subject::Call(plain.build().unwrap()),
            },
            quota: quota.max_keys(16).clock(clock.clone()).build().unwrap(),
            keys: (0..KEYS).map(key).collect(),
            clock,
            tick: 0,
            polls: 0,
            polls_allowed: 0,
        }
    }

    fn now(&self) -> u64 {
        self.tick * TICK
    }

    fn start(&mut self, step: Step) {
        let (now, Step { key: id, cost, op, .. }) = (self.now(), step);
        let key = &mut self.keys[id as usize];
        let plan = key.plan;
        macro_rules! call {
            ($name:ident($($argument:expr),*)) => {
                with_limits!(self.subject, plan, |limits| limits.$name(&id $(, $argument)*))
            };
        }
        let waiting = |wait, within: Option<u64>| Holding::Wait {
            wait,
            woken: Arc::new(Woken(true.into())),
            deadline: within.map_or(u64::MAX, |ticks| now + ticks * TICK),
            is_new: true,
        };
        let (span, holding) = match op {
            Op::Check => {
                let decision = call!(check_n(cost));
                if !decision.is_allowed() {
                    return self.refused(id, cost, decision);
                }
                key.admit_newcomer(now, cost);
                return key
                    .referee
                    .saw_check_before_a_turn(cost * u64::from(key.has_reservations()));
            }
            Op::Acquire { hold, quarters } => {
                let receipt = match call!(acquire(cost)) {
                    Ok(receipt) => receipt,
                    Err(refusal) => return self.refused(id, cost, refusal),
                };
                let (charge, actual) = (key.admit_newcomer(now, cost), cost * quarters / 4);
                (hold, Holding::Receipt { receipt, charge, actual })
            }
            Op::Lease { block, hold } => {
                let mut lease = call!(lease(block));
                let decision = lease.check();
                if !decision.is_allowed() {
                    return self.refused(id, 1, decision);
                }
                let (stock, is_paced) =
                    (decision.remaining(), plan.algorithm() == Algorithm::LeakyBucket);
                assert!(stock == 0 || !is_paced, "bound: a lease holds {stock} turns at once");
                (hold, Holding::Lease { lease, charge: key.admit_newcomer(now, 1 + stock), stock })
            }
            // A bare reservation keeps its time, whatever becomes of the rate.
            Op::Reserve { .. } if !key.referee.knows_the_rate() => return,
            // It counts behind the waiters, though under a larger burst it can go before them.
            Op::Reserve { .. }
                if key.referee.is_bucket() && key.waiters().any(|it| it.plan != plan) =>
            {
                return;
            }
            Op::Reserve { timeout } => {
                let receipt = match call!(reserve(cost)) {
                    Ok(receipt) => receipt,
                    Err(refusal) => return self.refused(id, cost, refusal),
                };
                key.assert_unblocked(now);
                let has_room = key.has_room_beside_waiters(now, cost);
                assert_ne!(has_room, Some(false), "order: a reservation delays a waiter");
                let turn = now + receipt.delay().as_nanos() as u64;
                (timeout, Holding::Reservation { receipt, turn })
            }
            Op::Group { timeout } => {
                let limits = [self.quota.limit(&id), call!(limit()).queued()];
                let receipt = match acquire_all(limits, cost).map_err(Decision::from) {
                    Ok(receipt) => receipt,
                    Err(refusal) => return self.refused(id, cost, refusal),
                };
                key.assert_unblocked(now);
                if receipt.delay().is_zero() {
                    key.quota_spent += cost;
                    key.admit_newcomer(now, cost);
                    return;
                }
                (timeout, waiting(receipt.wait(), None))
            }
            Op::Wait { timeout, within, .. } => {
                let mut wait = call!(wait(cost));
                if let Some(patience) = within {
                    wait = wait.within(ticks(patience));
                }
                (timeout, waiting(wait, within))
            }
            Op::Block { length } => {
                call!(block_for(ticks(length))).unwrap();
                return self.block_until(
                    id,
                    (now + length * TICK).max(self.keys[id as usize].blocked_until),
                );
            }
            Op::Unblock => {
                call!(unblock());
                return self.block_until(id, 0);
            }
            Op::Credit => {
                let cost =
                    if plan.algorithm() == Algorithm::SlidingCounter { u64::MAX } else { cost };
                call!(credit(cost));
                self.polls_allowed += 1;
                return key.referee.credit(now, cost);
            }
            Op::Crowd => {
                self.next_stranger += CROWD;
                for id in self.next_stranger - CROWD..self.next_stranger {
                    // More than recovers during a script, under a bucket.
                    let charged =
                        with_limits!(self.subject, plan, |limits| limits.charge(&id, 1_000));
                    assert!(charged.is_allowed(), "growth: {charged:?}");
                }
                return;
            }
            _ => return self.change(step),
        };
        // Whatever a client gives back may also wake the head of the queue.
        let is_waiter = matches!(holding, Holding::Wait { .. });
        self.polls_allowed += if is_waiter { POLLS_PER_WAITER } else { 1 };
        key.clients.push(Client { step, plan, until: self.tick + span, holding });
    }

    /// A refusal for being over the limit starts the automatic block, unless the key has waiters.
    fn refused(&mut self, id: u64, cost: u64, refusal: Decision) {
        let (now, key) = (self.now(), &self.keys[id as usize]);
        if refusal.outcome() == Outcome::Limited {
            key.assert_unblocked(now);
            let has_room = key.has_room_beside_waiters(now, cost);
            assert_ne!(
                has_room,
                Some(true),
                "waste: {cost} delays nobody at {now}, and is refused"
            );
            if key.waiters().next().is_none() {
                self.block_until(id, now + self.penalty * TICK);
            }
        }
    }

    fn block_until(&mut self, id: u64, end: u64) {
        let (now, key) = (self.now(), &mut self.keys[id as usize]);
        if std::mem::replace(&mut key.blocked_until, end).max(now) != end.max(now) {
            self.polls_allowed += 2 * key.waiters().count();
        }
    }

    /// A bare reservation cannot follow a change, so it ends first.
    fn change(&mut self, Step { key: id, op, .. }: Step) {
        let (now, concerned) = (self.now(), |index: u64| index == id || is_for_every_key(op));
        let cannot_follow = |client: &Client| matches!(client.step.op, Op::Reserve { .. });
        for (_, key) in (0..).zip(&mut self.keys).filter(|(index, _)| concerned(*index)) {
            self.polls_allowed += 2 * key.waiters().count();
            while key.end_one(now, cannot_follow) {}
        }
        self.run_until_idle();
        if let Op::SetPolicy(policy) | Op::ReplacePolicy(policy) = op {
            self.policy = policy;
        }
        let key = &mut self.keys[id as usize];
        match op {
            Op::ChangePlan(plan) => (key.tier, key.plan) = (None, plan),
            Op::ChangeTier => key.tier = Some(usize::from(key.tier == Some(0))),
            _ => {}
        }
        match (&self.subject, op) {
            (_, Op::Reset) => {
                key.referee.reset();
                return with_limits!(self.subject, key.plan, |limits| limits.reset(&id));
            }
            (Subject::Limiter(limiter), Op::SetPolicy(policy)) => limiter.set_policy(policy),
            (Subject::Limiter(limiter), _) => limiter.replace_policy(self.policy),
            (Subject::Tiers(limiter), _) => limiter.update_tiers(|tiers| match (op, key.tier) {
                (Op::SetPolicy(policy), _) => {
                    TIERS.into_iter().for_each(|name| _ = tiers.set_tier_policy(name, policy));
                }
                (_, Some(tier)) => _ = tiers.assign(id, TIERS[tier]),
                (_, None) => _ = tiers.assign_policy(id, key.plan),
            }),
            (Subject::Call(_), _) => Ok(()),
        }
        .unwrap();
        for (id, key) in (0..).zip(&mut self.keys).filter(|(index, _)| concerned(*index)) {
            key.plan = key.tier.map_or(key.plan, |_| self.policy);
            if let Op::ReplacePolicy(_) = op {
                key.referee.reset();
            }
            match &self.subject {
                Subject::Limiter(limiter)
                    if key.referee.knows_the_rate()
                        && limiter.peek(&id).used() <= key.plan.burst() =>
                {
                    key.referee.convert(now, key.plan)
                }
                _ => key.referee.may_convert(now, key.plan),
            }
            if let Op::SetPolicy(policy) = op {
                // A debt is still its old tier's until a call converts it.
                key.referee.may_convert(now, policy);
            }
            if !matches!(self.subject, Subject::Call(_)) {
                key.clients.iter_mut().for_each(|client| client.plan = key.plan);
            }
        }
    }

    fn peek(&self, id: u64) -> Decision {
        with_limits!(self.subject, self.keys[id as usize].plan, |limits| limits.peek(&id))
    }

    /// Lets go every client that may, until none is woken.
    fn run_until_idle(&mut self) {
        while (0..self.keys.len()).any(|key| self.run_one(key)) {}
    }

    fn run_one(&mut self, key: usize) -> bool {
        let (now, key) = (self.now(), &mut self.keys[key]);
        let is_ready = |client: &Client| match &client.holding {
            Holding::Reservation { turn, .. } => *turn <= now,
            Holding::Wait { woken, .. } => woken.0.swap(false, Ordering::Relaxed),
            _ => false,
        };
        let Some(index) = key.clients.iter().position(is_ready) else { return false };
        let (call, Client { step, holding, .. }) =
            (key.clients[index].call(), &mut key.clients[index]);
        let (step, mut goes) = (*step, true);
        if let Holding::Wait { wait, woken, is_new, .. } = holding {
            if !std::mem::take(is_new) && matches!(step.op, Op::Wait { is_fickle: true, .. }) {
                key.clients.remove(index);
                key.dropped_at = Some(now);
                return true;
            }
            self.polls += 1;
            let waker = Waker::from(woken.clone());
            let Poll::Ready(result) = Pin::new(wait).poll(&mut Context::from_waker(&waker)) else {
                return true;
            };
            goes = result.is_ok();
            // An earlier one that has just been woken has missed its deadline.
            let sleeps = |client: &Client| match &client.holding {
                Holding::Wait { woken, .. } => !woken.0.load(Ordering::Relaxed),
                _ => false,
            };
            let is_first = !key.clients[..index].iter().any(sleeps);
            assert!(is_first || !goes, "order: {step:?} left before an earlier waiter");
            if !goes {
                key.assert_was_late(now, index);
            }
        }
        key.clients.remove(index);
        key.history.push(format!("{step:?} ends at {now}, going: {goes}"));
        if goes {
            // A bare reservation's caller sleeps alone, so nothing can hold it.
            if !matches!(step.op, Op::Reserve { .. }) {
                key.assert_unblocked(now);
            }
            key.referee.admit(now, call);
            key.quota_spent += if matches!(step.op, Op::Group { .. }) { step.cost } else { 0 };
        }
        true
    }

    fn settle_down(&mut self) {
        self.run_until_idle();
        let (now, tick) = (self.now(), self.tick);
        while self.keys.iter_mut().any(|key| key.end_one(now, |client| client.until <= tick)) {
            self.run_until_idle();
        }
        for id in 0..KEYS {
            let (standing, key) = (self.peek(id), &mut self.keys[id as usize]);
            let is_late = |it: &Client| matches!(it.holding, Holding::Wait { deadline, .. } if deadline <= now);
            assert!(!key.clients.iter().any(is_late), "a waiter outlasted its deadline at {now}");
            let is_blocked = now < key.blocked_until;
            assert_eq!(standing.outcome() == Outcome::Blocked, is_blocked, "block: at {now}");
            // A bare reservation keeps its turn, and may leave too little room before it.
            if !key.has_reservations() && !is_blocked {
                let cost = if standing.is_allowed() { standing.remaining() + 1 } else { 1 };
                let first =
                    key.waiters().next().map_or(Call { cost, plan: key.plan }, Client::call);
                key.referee.assert_no_waste(now, first);
            }
            if standing.reset_after().is_zero() {
                key.referee.saw_recovery();
            }
        }
    }

    fn run(mut self, steps: &[Step]) -> Vec<Vec<String>> {
        let mut steps = steps.iter().peekable();
        while steps.peek().is_some() || self.keys.iter().any(|key| !key.clients.is_empty()) {
            self.clock.set(Duration::from_nanos(self.now()));
            self.settle_down();
            while let Some(step) = steps.next_if(|step| step.tick == self.tick) {
                self.start(*step);
                self.settle_down();
                if !is_for_every_key(step.op) {
                    let standing = self.peek(step.key);
                    self.keys[step.key as usize].history.push(format!("{step:?}: {standing:?}"));
                }
            }
            self.tick += 1;
        }
        for (id, key) in (0..).zip(&self.keys) {
            let spent = QUOTA - self.quota.peek(&id).remaining();
            assert_eq!(spent, key.quota_spent, "waste: groups that gave up left a debt");
        }
        let Self { polls, polls_allowed, .. } = self;
        assert!(polls <= polls_allowed, "work: {polls} polls, where {polls_allowed} should do");
        self.keys.into_iter().map(|key| key.history).collect()
    }
}

/// Panics at the first broken promise: the bound, no waste, order, blocks, linear work or isolation.
pub fn simulate(script: &Script) {
    let among_others = World::new(script).run(&script.steps);
    let concerns_the_first = |step: &&Step| step.key == 0 || is_for_every_key(step.op);
    let steps: Vec<_> = script.steps.iter().filter(concerns_the_first).copied().collect();
    let alone = World::new(script).run(&steps);
    for (alone, among_others) in alone[0].iter().zip(&among_others[0]) {
        assert_eq!(alone, among_others, "isolation: other keys changed an answer");
    }
}
