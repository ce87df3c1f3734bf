//! The fast path: a plain check of a key whose word is in the caller's own plan, or that is new.
//!
//! It decides with the same [`grant`] as the general path, and hands over to that on anything else.

use std::cell::Cell;
use std::time::Duration;

use super::key::Chosen;
use super::plan::{NO_ID, PlanCell};
use super::word::{Count, HAS_ACCOUNT, Updater};
use super::{Call, Choice, Engine, HAS_BLOCKS, HAS_LOCAL_ACCOUNTS, Key, ONE_EXPIRING};
use crate::algorithm::{
    Gauge, Outcome, Params, Request, WordGauge, grant, per_algorithm, with_gauge,
};
use crate::clock::SLACK;
use crate::decision::Decision;
use crate::policy::Algorithm;
use crate::store::table::{Change, Entry, Id, Table};
use crate::sync::hint;

/// The part of a plan that a check needs, to be believed once `version` is found unchanged (P1).
#[derive(Clone, Copy)]
struct Target<'a> {
    table: &'a Table,
    params: Params,
    id: Id,
    evicts: bool,
    salt: u64,
    version: u64,
}

impl<'a> Target<'a> {
    #[inline(always)]
    fn new(cell: &PlanCell, algorithm: Algorithm, table: &'a Table, version: u64) -> Self {
        let (head, params) = (cell.head(), cell.params(algorithm));
        Self { table, params, id: head.id(), evicts: head.evicts(), salt: cell.salt(), version }
    }

    /// The same, with its algorithm given as a constant for the compiler to work from.
    #[inline(always)]
    fn known_as(self, algorithm: Algorithm) -> Self {
        Self { params: Params { algorithm, ..self.params }, ..self }
    }

    /// The outcome, and the state to store if the call is charged.
    #[inline(always)]
    fn decide(&self, state: u64, now: u64, cost: u64) -> (Outcome, Option<u64>) {
        with_gauge!(&self.params, state, now, |gauge| {
            let grant = grant(&gauge, Request::check(cost));
            (grant.outcome, (grant.cost > 0).then(|| gauge.admitted(cost)))
        })
    }
}

#[inline(always)]
fn is_token_bucket(algorithm: Algorithm) -> bool {
    matches!(algorithm, Algorithm::TokenBucket | Algorithm::Gcra)
}

impl Engine {
    #[inline(always)]
    pub(crate) fn check(&self, key: Key, cost: u64) -> Decision {
        match key.choice {
            Choice::Own => self.check_own(key.hash, cost),
            _ => self.check_chosen(&key, cost, None),
        }
    }

    #[inline(always)]
    pub(crate) fn check_at(&self, key: Key, cost: u64, now: Duration) -> Decision {
        self.check_chosen(&key, cost, Some(self.clock.given(now)))
    }

    /// The limiter's own plan, if a check has nothing else to look at.
    #[inline(always)]
    fn own_target(&self, wanted: impl Fn(Algorithm) -> Option<Algorithm>) -> Option<Target<'_>> {
        let (version, cell) = (self.version(), self.own.cell());
        let algorithm = wanted(cell.head().algorithm()).filter(|_| self.attention() == 0)?;
        Some(Target::new(cell, algorithm, self.store.first.table()?, version))
    }

    /// The commonest call: a token bucket that is the limiter's own.
    #[inline]
    fn check_own(&self, hash: u64, cost: u64) -> Decision {
        let only_token_bucket = |it| is_token_bucket(it).then_some(Algorithm::TokenBucket);
        let Some(target) = self.own_target(only_token_bucket) else {
            return self.check_chosen(&Key::own(hash), cost, None);
        };
        match self.attempt(&target, hash, cost, || self.clock.glance(), SLACK) {
            Ok(decision) => decision,
            Err(now) => self.check_own_anywhere(hash, cost, now),
        }
    }

    #[inline(never)]
    fn check_own_anywhere(&self, hash: u64, cost: u64, early: u64) -> Decision {
        let only_token_bucket = |it| is_token_bucket(it).then_some(Algorithm::TokenBucket);
        let target = self.own_target(only_token_bucket);
        match target.and_then(|target| self.check_anywhere(&target, hash, cost, early, None)) {
            Some(decision) => decision,
            None => self.check_generally(&Key::own(hash), cost, None),
        }
    }

    /// Any other plan, and any limiter that has blocks.
    #[inline(never)]
    fn check_chosen(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        let (version, attention) = (self.version(), self.attention());
        let (cell, limit) = match self.choose(&key.choice) {
            Chosen::Live(cell) => (Some(cell), None),
            Chosen::Policy(policy) => {
                (self.registry.find(&policy, self.owner_of_calls()), Some(policy))
            }
        };
        let may_be_blocked = attention & HAS_BLOCKS != 0 && self.blocks.end_of(key.hash).is_some();
        let Some(cell) = cell.filter(|_| !may_be_blocked || !self.is_blocked_at(key.hash, at))
        else {
            return self.check_generally(key, cost, at);
        };
        if attention & HAS_LOCAL_ACCOUNTS != 0 && self.has_local_account(key.hash) {
            return self.check_generally(key, cost, at);
        } else if attention >= ONE_EXPIRING {
            hint::rarely();
            self.close_expired_accounts();
        }
        let head = cell.head();
        let algorithm = limit.map_or(head.algorithm(), |policy| policy.algorithm());
        let Some(table) = self.store.pool(head.pool()).table().filter(|_| algorithm.fits_a_word())
        else {
            return self.check_without_word(key, cost, at);
        };
        let attempt = |algorithm| {
            let mut target = Target::new(cell, algorithm, table, version);
            target.params.capacity = limit.map_or(target.params.capacity, |policy| policy.burst());
            let now = || at.unwrap_or_else(|| self.clock.glance());
            self.attempt(&target, key.hash, cost, now, if at.is_some() { 0 } else { SLACK })
                .map_err(|now| self.check_target_anywhere(target, key.hash, cost, now, at))
        };
        let attempted = match is_token_bucket(algorithm) {
            true => attempt(Algorithm::TokenBucket),
            false => per_algorithm!(algorithm, |ALGORITHM| attempt(ALGORITHM), Err(None)),
        };
        match attempted {
            Ok(decision) | Err(Some(decision)) => {
                if !decision.is_allowed() && cell.block_when_limited() > 0 {
                    return self.block_if_limited(*key, decision, at);
                }
                decision
            }
            Err(None) => self.check_generally(key, cost, at),
        }
    }

    #[inline(never)]
    fn check_target_anywhere(
        &self,
        target: Target<'_>,
        hash: u64,
        cost: u64,
        early: u64,
        at: Option<u64>,
    ) -> Option<Decision> {
        self.check_anywhere(&target, hash, cost, early, at)
    }

    #[inline(never)]
    fn check_without_word(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        let (plan, call) = (self.plan(*key), Call { at, ..Call::new(Request::check(cost)) });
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

    /// One look at the key's home bucket, and one CAS. The time can be up to `lag` older than the
    /// word. The error is that time.
    #[inline(always)]
    fn attempt(
        &self,
        target: &Target<'_>,
        hash: u64,
        cost: u64,
        now: impl FnOnce() -> u64,
        lag: u64,
    ) -> Result<Decision, u64> {
        let (found, now) = (target.table.find_at_home(hash ^ target.salt, target.id), now());
        if let Some(seen) =
            found.filter(|it| it.word < HAS_ACCOUNT && self.is_current(target.version))
        {
            let (params, state) = (target.params, seen.word);
            match target.decide(state, now, cost) {
                (outcome, Some(charged)) if seen.replace_word(charged) => {
                    return Ok(Decision::deferred(outcome, params, charged, now, cost));
                }
                // A refusal has no CAS to prove its word. It must also hold at the latest time that
                // the reading could stand for.
                (outcome @ Outcome::Limited, _)
                    if with_gauge!(&params, state, now + lag, |gauge| !gauge.fits(cost))
                        && seen.is_unchanged() =>
                {
                    return Ok(Decision::deferred(outcome, params, state, now, cost));
                }
                _ => {}
            }
        }
        hint::rarely();
        Err(now)
    }

    /// Admits a key that is new or not at home, or that has lost a race. An `early` time does for
    /// that, since it can only refuse too much. `None` for anything else.
    #[inline(always)]
    fn check_anywhere(
        &self,
        target: &Target<'_>,
        hash: u64,
        cost: u64,
        early: u64,
        at: Option<u64>,
    ) -> Option<Decision> {
        let Target { table, params, id, evicts, salt, version } = *target;
        (id != NO_ID).then_some(())?;
        let updater = Updater {
            engine: self,
            table,
            id,
            params,
            evicts,
            version,
            cost,
            now: Cell::new(early),
        };
        let mut is_first = true;
        let updated = table.update(
            hash ^ salt,
            &updater,
            #[inline(always)]
            |entry| {
                if !std::mem::take(&mut is_first) && at.is_none() {
                    updater.now.set(self.clock.glance());
                }
                let state = match entry {
                    None => self.floor.new_state(&params, updater.now.get()),
                    Some(entry) if entry.id == id && entry.word < HAS_ACCOUNT => entry.word,
                    Some(_) => return (Change::None, None),
                };
                let charged = target.decide(state, updater.now.get(), cost).1;
                (charged.map_or(Change::None, |word| Change::Put(Entry { id, word })), charged)
            },
        );
        let charged = updated.ok().flatten()?;
        Some(Decision::deferred(Outcome::Allowed, params, charged, updater.now.get(), cost))
    }

    /// Starts loading the line that a check of the key under the limiter's own plan reads first.
    #[inline(always)]
    pub(crate) fn prefetcher(&self) -> impl Fn(u64) {
        let (table, salt) = (self.store.first.table(), self.own.cell().salt());
        move |hash| table.map_or((), |table| table.prefetch(hash ^ salt))
    }

    /// Checks each hash at its cost under the limiter's own plan. Admissions share a clock reading.
    #[inline(always)]
    pub(crate) fn check_each(&self, calls: &[(u64, u64)], mut decided: impl FnMut(Decision)) {
        match self.own_target(|it| it.fits_a_word().then_some(it)) {
            Some(target) if is_token_bucket(target.params.algorithm) => {
                self.check_each_under(&target.known_as(Algorithm::TokenBucket), calls, decided);
            }
            Some(target) => self.check_each_under(&target, calls, decided),
            None => {
                calls.iter().for_each(|(hash, cost)| decided(self.check(Key::own(*hash), *cost)))
            }
        }
    }

    #[inline(always)]
    fn check_each_under(
        &self,
        target: &Target<'_>,
        calls: &[(u64, u64)],
        mut decided: impl FnMut(Decision),
    ) {
        /// A shared reading can be of any age, so no refusal may rest on it.
        const ANY_LAG: u64 = 1 << 62;
        let mut now = self.clock.glance();
        for &(hash, cost) in calls {
            match self.attempt(target, hash, cost, || now, ANY_LAG) {
                Ok(decision) => decided(decision),
                Err(_) => {
                    let decision = self.check_own(hash, cost);
                    // The calls after this one must not use an earlier time than it did.
                    now = decision.time().unwrap_or_else(|| self.clock.glance());
                    decided(decision);
                }
            }
        }
    }
}
