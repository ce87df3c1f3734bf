//! The general path: any request, on any key, under any plan.

use super::account::Account;
use super::record::ChargeLocation;
use super::wait_queue::Wakeups;
use super::word::{Count, Reading, Stop};
use super::{Admitted, ChargeRecord, Engine, Key, Plan};
use crate::algorithm::{ConstantGauge, Figures, Grant, MaxDelay, Outcome, Request, WordGauge};
use crate::algorithm::{grant, with_gauge};
use crate::decision::Decision;
use crate::policy::Algorithm;
use crate::store::table::Change;

/// What a call may change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    /// Nothing.
    Peek,
    /// Only what a refusal does: it converts a bucket to a faster rate.
    Convert,
    Charge,
    /// A charge with an account, so that its refund is exact.
    Receipt,
    /// A further charge for an earlier call, which converts no bucket.
    Settle,
}

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub request: Request,
    /// The time, if the caller supplies it.
    pub at: Option<u64>,
    pub(super) effect: Effect,
}

impl Call {
    #[inline]
    pub(crate) fn new(request: Request) -> Self {
        Self::with(Effect::Charge, request)
    }

    #[inline]
    pub(super) fn with(effect: Effect, request: Request) -> Self {
        Self { request, at: None, effect }
    }

    pub(super) fn charges(&self) -> bool {
        !matches!(self.effect, Effect::Peek | Effect::Convert)
    }
}

/// What a call did to its count.
#[derive(Clone, Copy)]
pub(super) struct Decided {
    pub decision: Decision,
    /// What it charged, or would have.
    pub cost: u64,
    /// See [`ChargeLocation`].
    pub time: u64,
    pub found: Reading,
    /// The same after any conversion, but before the charge.
    pub before: Reading,
    /// The state that it stored, if any.
    pub after: Option<u64>,
}

impl Engine {
    /// Decides `call`. Its record allows only a prompt refund.
    pub(crate) fn decide(&self, key: Key, call: Call) -> Admitted {
        self.help_close_accounts();
        let generally = || self.decide_by_policy(key, call, || self.plan(key));
        let decide = || self.open_only_receipt(key, call).unwrap_or_else(generally);
        if self.has_blocks() { self.unless_blocked(key, call, decide) } else { decide() }
    }

    /// Decides `request`, and keeps what an exact refund needs.
    pub(crate) fn admit(&self, key: Key, request: Request) -> Result<Admitted, Decision> {
        self.decide(key, Call::with(Effect::Receipt, request)).or_refusal()
    }

    /// [`admit`](Self::admit) without an account. A bucket can then give back only what cannot have
    /// refilled.
    pub(crate) fn admit_without_account(
        &self,
        key: Key,
        request: Request,
    ) -> Result<Admitted, Decision> {
        self.decide(key, Call::new(request)).or_refusal()
    }

    /// What `request` would be told. Nothing is charged or stored.
    pub(crate) fn peek(&self, key: Key, request: Request) -> Decision {
        self.decide(key, Call::with(Effect::Peek, request)).decision
    }

    pub(crate) fn peek_n(&self, key: Key, cost: u64) -> Decision {
        self.peek_at_home(&key, cost).unwrap_or_else(|| self.peek(key, Request::check(cost)))
    }

    /// Does what a refusal of `request` does, for a caller that has found it `refused` by a peek.
    pub(crate) fn follow_refusal(&self, key: Key, request: Request, refused: Decision) -> Decision {
        match refused.outcome() {
            Outcome::TableFull => {
                self.count_table_full(&self.plan(key));
                refused
            }
            Outcome::Limited => {
                let again = self.decide(key, Call::with(Effect::Convert, request)).decision;
                self.block_if_limited(key, if again.is_allowed() { refused } else { again }, None)
            }
            _ => refused,
        }
    }

    pub(crate) fn charge(&self, key: Key, cost: u64) -> Decision {
        self.decide(key, Call::new(Request::Charge(cost))).decision
    }

    /// Charges as much of `most` as fits now, and returns how much that was.
    pub(crate) fn take_up_to(&self, key: Key, most: u64) -> u64 {
        self.decide(key, Call::new(Request::up_to(most))).record.cost
    }

    /// Runs `unlocked` on the key's count, or `locked` if that needs the count's account. Either
    /// runs again if its plan has changed. The error is the plan under which the table is full.
    pub(super) fn on_count<R>(
        &self,
        (hash, plan): (u64, impl Fn() -> Plan),
        unlocked: impl Fn(Count<'_>) -> Result<R, Stop>,
        mut locked: impl FnMut(&Plan, &mut Account, &mut Wakeups) -> Result<R, Stop>,
    ) -> Result<R, Plan> {
        loop {
            let plan = plan();
            if plan.lacks_id() && self.is_shared() {
                // No other process could read its words.
                return Err(plan);
            }
            let result = match (!plan.lacks_id()).then(|| unlocked(Count::unlocked(&plan, hash))) {
                None | Some(Err(Stop::HasAccount)) => {
                    self.with_account(&plan, hash, |account, wakeups| {
                        locked(&plan, account, wakeups)
                    })
                }
                Some(result) => result,
            };
            match result {
                Ok(result) => return Ok(result),
                Err(Stop::Full) => return Err(plan),
                Err(Stop::Outdated | Stop::HasAccount) => {}
            }
        }
    }

    /// [`decide`](Self::decide), whether or not the key is blocked.
    #[allow(clippy::result_large_err, reason = "the error is no larger than the result")]
    pub(super) fn decide_by_policy(
        &self,
        key: Key,
        call: Call,
        plan: impl Fn() -> Plan,
    ) -> Admitted {
        let unlocked = |count: Count<'_>| {
            let stores = !count.plan.params.algorithm.stores_nothing();
            let opens_account =
                call.effect == Effect::Receipt && call.request.least() > 0 && stores;
            // A key over its limit must not be able to hold a lock that other keys need.
            let effect = if opens_account { Effect::Convert } else { call.effect };
            let Decided { decision, cost, time, .. } =
                self.decide_stored(count, Call { effect, ..call })?;
            let reserves = matches!(call.request, Request::Reserve { .. });
            if opens_account && (reserves || decision.outcome() != Outcome::Limited) {
                return Err(Stop::HasAccount);
            }
            let location = if stores && cost > 0 {
                ChargeLocation::Count { time }
            } else {
                ChargeLocation::Nowhere
            };
            Ok(Admitted { decision, record: ChargeRecord::new(key, count.plan, cost, location) })
        };
        let locked = |plan: &Plan, account: &mut Account, wakeups: &mut Wakeups| {
            self.decide_in_account(account, (key, plan), call, wakeups)
        };
        self.on_count((key.hash, plan), unlocked, locked).unwrap_or_else(|plan| {
            Admitted::uncharged(key, &plan, self.refuse_without_room(&plan, call.charges()))
        })
    }

    /// The answer to a call whose count there is nowhere to keep.
    pub(super) fn refuse_without_room(&self, plan: &Plan, is_counted: bool) -> Decision {
        if self.is_shared() && plan.policy.algorithm() == Algorithm::SlidingLog {
            return Decision::bare(Outcome::Unsupported);
        } else if is_counted {
            self.count_table_full(plan);
        }
        Decision::table_full(plan.params.capacity)
    }

    /// Decides on the count alone, as if the key had neither a block nor waiters.
    pub(super) fn decide_stored(&self, count: Count<'_>, call: Call) -> Result<Decided, Stop> {
        let plan = count.plan;
        if plan.is_log() {
            return self.decide_in_log(count, call);
        } else if plan.params.algorithm.stores_nothing() {
            let Grant { outcome, cost, .. } =
                grant(&ConstantGauge(plan.params.capacity), call.request);
            let found = Reading { plan: *plan, state: 0, now: 0, is_stored: false };
            let decision = Decision::deferred(outcome, plan.params, 0, 0, cost);
            return Ok(Decided { decision, cost, time: 0, found, before: found, after: None });
        }
        let mut decided = None;
        self.update_word(count, (call.request.least(), call.at), &mut |found| {
            let Decided { before, after, .. } = decided.insert(self.evaluate(plan, found, call));
            after.map_or(Change::None, |state| before.put(state))
        })?;
        let decided = decided.ok_or(Stop::Outdated)?;
        let is_untried = decided.cost > 0 && !call.charges() && !decided.found.is_stored;
        if is_untried && !self.has_room(count, decided.cost, decided.found.now) {
            return Err(Stop::Full);
        }
        Ok(decided)
    }

    /// Works a call out against one reading. Nothing is stored yet.
    fn evaluate(&self, plan: &Plan, found: &Reading, call: Call) -> Decided {
        let before = self.as_converted(plan, found, call);
        let (Reading { plan: Plan { params, .. }, state, now, .. }, request) =
            (before, call.request);
        let (grant, charged) = with_gauge!(&params, state, now, |gauge| {
            let grant = grant(&gauge, request);
            (grant, (call.charges() && grant.cost > 0).then(|| gauge.charged(grant.cost)))
        });
        let stays_converted = call.effect != Effect::Peek
            && !before.plan.reads_as(&found.plan)
            && !found.has_recovered()
            && (plan.is_bucket() || found.plan.owner.evicts && !before.plan.owner.evicts);
        let shown = charged.unwrap_or(state);
        let decision = match request {
            Request::Reserve { .. } => {
                let read =
                    with_gauge!(&params, shown, now, |it| Figures::read(&it, now, request, grant));
                Decision::new(grant.outcome, read)
            }
            _ => Decision::deferred(grant.outcome, params, shown, now, request.least()),
        };
        let time = params.charge_time(state, now);
        let after = charged.or(stays_converted.then_some(state));
        Decided { decision, cost: grant.cost, time, found: *found, before, after }
    }

    /// The count as `call` has it: under the call's plan, or still under the one that it was in (P2).
    fn as_converted(&self, plan: &Plan, found: &Reading, call: Call) -> Reading {
        if found.plan.reads_as(plan) {
            return *found;
        }
        // Fewer bits could lose a count.
        let is_wide_enough = !plan.is_bucket() && plan.params.unit >= found.plan.params.unit;
        if is_wide_enough || found.has_recovered() {
            return found.converted(plan);
        } else if matches!(call.effect, Effect::Peek | Effect::Settle) {
            return *found;
        } else if plan.is_bucket() && plan.is_faster_than(&found.plan) {
            return found.converted(plan);
        } else if plan.is_bucket() && call.charges() && self.slows_down(found, call.request) {
            // A reservation can be admitted deep in debt. That part takes no longer than it would have.
            let converted = found.converted(plan);
            let state = converted.state.min(found.bucket().empty_as_long(&plan.params));
            return Reading { state, ..converted };
        }
        let needs_protection = found.plan.owner.evicts && !plan.owner.evicts;
        let protected = needs_protection.then(|| self.protected(&found.plan)).flatten();
        protected.map_or(*found, |protected| found.converted(&protected.limited_as(plan)))
    }

    /// Whether `request` converts a bucket to a rate that is no faster. A debt that only the faster
    /// rate allowed is first paid at that rate.
    fn slows_down(&self, found: &Reading, request: Request) -> bool {
        let granted = grant(&found.bucket(), request);
        granted.cost > 0
            && match request {
                Request::Charge(_) => found.used() <= found.plan.params.capacity,
                // A ledger's waiter converts it when its turn comes.
                Request::Reserve { max_delay: MaxDelay::Until(_), .. } if !self.is_shared() => {
                    granted.at <= Some(found.now)
                }
                _ => true,
            }
    }
}
