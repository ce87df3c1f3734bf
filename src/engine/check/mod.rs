//! The fast path: a plain check of a key whose word is in the caller's own plan, or that is new.
//!
//! A check tries three ways in turn, and all decide with the same [`grant`]. The first is one look at
//! the key's home bucket and one CAS. The second searches the table, inserts and retries. The third
//! is the general path. Each starts again from the key, which leaves the first its registers.

mod batch;
mod search;
mod target;

use std::time::Duration;

use super::plan::NO_ID;
use super::word::{Count, HAS_ACCOUNT};
use super::{Call, Choice, Engine, HAS_BLOCKS, Key, ONE_EXPIRING, ONE_LOCAL_ACCOUNT};
use crate::algorithm::{
    Gauge, Outcome, Params, Request, WordGauge, grant, per_algorithm, with_gauge,
};
use crate::clock::SLACK;
use crate::decision::Decision;
use crate::policy::Algorithm;
use crate::store::table::Level;
use crate::sync::hint;
use target::Target;

/// About as long as a cache line takes to reach another core.
const PAUSES_AFTER_A_RACE: u32 = 4;

/// Where a check gets its time.
#[derive(Clone, Copy)]
enum Time {
    Clock,
    /// The caller's.
    Given(u64),
    /// A batch's reading of the clock, which can be of any age.
    Shared(u64),
}

impl Time {
    #[inline]
    fn of(at: Option<u64>) -> Self {
        at.map_or(Self::Clock, Self::Given)
    }

    /// Whether a refusal of `state` at `now` also holds at the latest time that `now` can stand for.
    #[inline(always)]
    fn confirms_refusal(self, params: &Params, state: u64, now: u64, cost: u64) -> bool {
        match self {
            Self::Clock => with_gauge!(params, state, now + SLACK, |gauge| !gauge.fits(cost)),
            Self::Given(_) => true,
            Self::Shared(_) => false,
        }
    }
}

enum Step {
    Store(u64),
    Refuse,
}

/// The outcome, and the state to store if the call is charged.
#[inline(always)]
fn decide(params: &Params, state: u64, now: u64, cost: u64) -> (Outcome, Option<u64>) {
    with_gauge!(params, state, now, |gauge| {
        let grant = grant(&gauge, Request::check(cost));
        (grant.outcome, (grant.cost > 0).then(|| gauge.admitted(cost)))
    })
}

impl Engine {
    #[inline(always)]
    pub(crate) fn check(&self, key: Key, cost: u64) -> Decision {
        self.check_inline(key, cost, None)
    }

    #[inline(always)]
    pub(crate) fn check_at(&self, key: Key, cost: u64, now: Duration) -> Decision {
        self.check_inline(key, cost, Some(self.clock.given(now)))
    }

    /// All that is compiled into the caller: the first way, under the default plan or a token bucket
    /// that came with the call. The other ways take copies, so that the key can stay in registers.
    /// A debug build has one copy, since each would be compiled whole, with all its branches.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check_inline(&self, key: Key, cost: u64, at: Option<u64>) -> Decision {
        let (cell, version) = (&self.default_plan.cell, self.default_plan.version());
        macro_rules! attempt {
            ($level:expr, $target:expr) => {
                match self.attempt($level, &$target, key.hash, cost, Time::of(at)) {
                    Some(decision) => return decision,
                    None => return hint::apart(self.check_anywhere(&{ key }, cost, at)),
                }
            };
        }
        if let Some(level) = self.default_plan.level()
            && self.may_take_fast_path(key.hash)
        {
            if let Choice::Policy(policy) = &key.choice
                && policy.algorithm().is_token_bucket()
                && let Some(cell) = self.registry.shortcuts.get(policy)
            {
                let target = Target::plain(cell, cell.head().id(), version);
                attempt!(level, Target { burst: Some(policy.burst()), ..target });
            } else if self.plainly_has_default_plan(&key.choice) {
                let head = cell.head();
                if head.is_plain() {
                    attempt!(level, Target::plain(cell, head.id(), version));
                }
                hint::rarely();
                if head.id() != NO_ID {
                    attempt!(level, Target::new(cell, head.id(), version));
                }
            }
        }
        hint::rarely();
        hint::apart(self.check_any(&{ key }, cost, at))
    }

    /// The first way, under any plan.
    #[inline(never)]
    fn check_any(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        let slow_path_flags = self.slow_path_flags();
        if slow_path_flags & HAS_BLOCKS != 0 && self.is_blocked_at(key.hash, at)
            || slow_path_flags % ONE_EXPIRING >= ONE_LOCAL_ACCOUNT
                && self.has_local_account(key.hash)
        {
            return self.check_generally(key, cost, at);
        } else if slow_path_flags >= ONE_EXPIRING {
            self.close_expired_accounts();
        }
        let Some((table, target)) = self.target_of(&key.choice) else {
            return self.check_without_word(key, cost, at);
        };
        self.follow_growth(table);
        self.attempt(table.latest(), &target, key.hash, cost, Time::of(at))
            .unwrap_or_else(|| self.check_anywhere(key, cost, at))
    }

    /// What a check would be told, if the key is at home and in the caller's own plan.
    pub(super) fn peek_at_home(&self, key: &Key, cost: u64) -> Option<Decision> {
        self.may_take_fast_path(key.hash).then_some(())?;
        let (table, target) = self.target_of(&key.choice)?;
        let seen = table.latest().find_at_home(key.hash ^ target.salt, target.id)?;
        let (params, now) = (target.params(target.algorithm()), self.clock.now());
        (seen.word < HAS_ACCOUNT && seen.is_unchanged() && self.is_current(target.version))
            .then_some(())?;
        let (outcome, _) = decide(&params, seen.word, now, cost);
        Some(Decision::deferred(outcome, params, seen.word, now, cost))
    }

    /// False if a block or an account may need looking at.
    #[inline(always)]
    fn may_take_fast_path(&self, hash: u64) -> bool {
        let slow_path_flags = self.slow_path_flags();
        if slow_path_flags == 0 {
            return true;
        }
        hint::rarely();
        slow_path_flags == HAS_BLOCKS && self.blocks.table().is_some_and(|it| it.surely_lacks(hash))
    }

    /// One look at the key's home bucket, and one CAS.
    #[inline(always)]
    fn attempt(
        &self,
        level: &Level,
        target: &Target<'_>,
        hash: u64,
        cost: u64,
        time: Time,
    ) -> Option<Decision> {
        let key = hash ^ target.salt;
        // A limiter without keys has only this one, and the compiler knows it.
        let first = if hash == 0 { level.find_in_first_slot(key, target.id) } else { None };
        let seen = match first {
            Some(seen) => seen,
            None => level.find_at_home(key, target.id)?,
        };
        let (now, algorithm) = (self.read(time), target.algorithm());
        let (params, step) = if algorithm.is_token_bucket() {
            self.next_step(seen.word, (target, Algorithm::TokenBucket), (now, time), cost)?
        } else {
            hint::rarely();
            per_algorithm!(
                algorithm,
                |ALGORITHM| self.next_step(seen.word, (target, ALGORITHM), (now, time), cost)?,
                return None
            )
        };
        if let Step::Store(charged) = step {
            if seen.replace_word(charged) {
                return Some(Decision::deferred(Outcome::Allowed, params, charged, now, cost));
            }
            // Threads that race on one key all gain if the winner has a run.
            hint::rarely();
            (0..PAUSES_AFTER_A_RACE).for_each(|_| std::hint::spin_loop());
            return None;
        }
        hint::rarely();
        // A refusal has no CAS to prove its word.
        (self.starts_no_block(target) && seen.is_unchanged()).then_some(Decision::deferred(
            Outcome::Limited,
            params,
            seen.word,
            now,
            cost,
        ))
    }

    /// `None` if the check has to go another way.
    #[inline(always)]
    fn next_step(
        &self,
        state: u64,
        (target, algorithm): (&Target<'_>, Algorithm),
        (now, time): (u64, Time),
        cost: u64,
    ) -> Option<(Params, Step)> {
        let params = target.params(algorithm);
        (state < HAS_ACCOUNT && self.is_current(target.version)).then_some(())?;
        let (outcome, charged) = decide(&params, state, now, cost);
        if let Some(charged) = charged {
            return Some((params, Step::Store(charged)));
        }
        hint::rarely();
        (outcome == Outcome::Limited && time.confirms_refusal(&params, state, now, cost))
            .then_some((params, Step::Refuse))
    }

    #[inline(always)]
    fn read(&self, time: Time) -> u64 {
        match time {
            Time::Clock => self.clock.now_unfenced(),
            Time::Given(now) | Time::Shared(now) => now,
        }
    }

    #[inline]
    fn starts_no_block(&self, target: &Target<'_>) -> bool {
        target.cell.block_when_limited() == 0 && self.is_current(target.version)
    }

    #[inline(never)]
    fn check_without_word(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        let (plan, call) = (self.read_plan(key), Call { at, ..Call::new(Request::check(cost)) });
        if plan.params.algorithm.stores_nothing() {
            return Decision::deferred(decide(&plan.params, 0, 0, cost).0, plan.params, 0, 0, cost);
        }
        match plan.is_log().then(|| self.log_call(Count::unlocked(&plan, key.hash), call)) {
            Some(Ok(logged)) if plan.block_when_limited == 0 => logged.decision,
            Some(Ok(logged)) => self.block_if_limited(*key, logged.decision, at),
            _ => self.check_generally(key, cost, at),
        }
    }

    #[cold]
    #[inline(never)]
    fn check_generally(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        self.decide(*key, Call { at, ..Call::new(Request::check(cost)) }).decision
    }
}
