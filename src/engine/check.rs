//! The fast path: a plain check of a key whose word is in the caller's own plan, or that is new.
//!
//! A check tries three ways in turn, and all decide with the same [`grant`]. The first is one look at
//! the key's home bucket and one CAS. The second searches the table, inserts and retries. The third
//! is the general path. Each starts again from the key, which leaves the first its registers.

use std::cell::Cell;
use std::time::Duration;

use super::key::Chosen;
use super::plan::{NO_ID, PlanCell};
use super::word::{Count, HAS_ACCOUNT, Updater};
use super::{Call, Choice, Engine, HAS_BLOCKS, Key, ONE_EXPIRING, ONE_LOCAL_ACCOUNT};
use crate::algorithm::{
    Gauge, Outcome, Params, Request, WordGauge, grant, per_algorithm, with_gauge,
};
use crate::clock::SLACK;
use crate::decision::Decision;
use crate::policy::Algorithm;
use crate::store::table::{Change, Entry, Id, Level, Snapshot, Table};
use crate::sync::{hint, until_done};

/// About as long as a cache line takes to reach another core.
const PAUSES_AFTER_A_RACE: u32 = 4;

/// A check's plan, to be believed once `version` is found unchanged (P1).
#[derive(Clone, Copy)]
struct Target<'a> {
    cell: &'a PlanCell,
    /// If it is not the cell's, or the compiler should know it.
    algorithm: Option<Algorithm>,
    /// That of a policy that came with the call, which shares its cell with those of other bursts.
    burst: Option<u64>,
    id: Id,
    salt: u64,
    version: u64,
}

impl<'a> Target<'a> {
    #[inline]
    fn new(cell: &'a PlanCell, id: Id, version: u64) -> Self {
        Self { cell, algorithm: None, burst: None, id, salt: cell.salt(), version }
    }

    /// For a token bucket that has no salt.
    #[inline]
    fn plain(cell: &'a PlanCell, id: Id, version: u64) -> Self {
        Self { cell, algorithm: Some(Algorithm::TokenBucket), burst: None, id, salt: 0, version }
    }

    #[inline]
    fn algorithm(&self) -> Algorithm {
        self.algorithm.unwrap_or_else(|| self.cell.head().algorithm())
    }

    /// `algorithm` decides as its own does. As a constant, it spares a check the others.
    #[inline]
    fn params(&self, algorithm: Algorithm) -> Params {
        let params = self.cell.params(algorithm);
        Params { capacity: self.burst.unwrap_or(params.capacity), ..params }
    }
}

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
    #[inline(always)]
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

    /// `None` if its counts are not words, or it has no id, no record or no table.
    #[inline(always)]
    fn target_of(&self, choice: &Choice) -> Option<(&Table, Target<'_>)> {
        let version = self.version();
        let (pool, target) = match self.choose(choice) {
            Chosen::Live(cell) => {
                let head = cell.head();
                (self.store.pool(head.pool()), Target::new(cell, head.id(), version))
            }
            Chosen::Policy(policy) => {
                let cell = self.registry.find(&policy, self.owner_of_calls())?;
                let (algorithm, burst) = (Some(policy.algorithm()), Some(policy.burst()));
                let target = Target::new(cell, cell.head().id(), version);
                (&self.store.first, Target { algorithm, burst, ..target })
            }
        };
        Some((pool.table()?, target))
            .filter(|_| target.id != NO_ID && target.algorithm().fits_a_word())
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
        if algorithm.is_token_bucket() {
            return self.charge_slot(seen, (target, Algorithm::TokenBucket), (now, time), cost);
        }
        hint::rarely();
        per_algorithm!(
            algorithm,
            |ALGORITHM| self.charge_slot(seen, (target, ALGORITHM), (now, time), cost),
            None
        )
    }

    #[inline(always)]
    fn charge_slot(
        &self,
        seen: Snapshot<'_>,
        (target, algorithm): (&Target<'_>, Algorithm),
        (now, time): (u64, Time),
        cost: u64,
    ) -> Option<Decision> {
        let (state, params) = (seen.word, target.params(algorithm));
        (state < HAS_ACCOUNT && self.is_current(target.version)).then_some(())?;
        let (outcome, charged) = decide(&params, state, now, cost);
        if let Some(charged) = charged {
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
        let stands = outcome == Outcome::Limited
            && time.confirms_refusal(&params, state, now, cost)
            && self.starts_no_block(target)
            && seen.is_unchanged();
        stands.then_some(Decision::deferred(Outcome::Limited, params, state, now, cost))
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

    /// The second way, for a key that has been found not to be blocked.
    #[inline(never)]
    fn check_anywhere(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        let Some((table, target)) = self.target_of(&key.choice) else {
            return self.check_without_word(key, cost, at);
        };
        self.follow_growth(table);
        if target.algorithm().is_token_bucket() {
            match self.search_and_check::<true>(table, &target, key.hash, cost, at) {
                Some(Some(decision)) => return decision,
                Some(None) => return self.check_generally(key, cost, at),
                None => {}
            }
        }
        self.check_until_done(table, &{ target }, key, cost, at)
    }

    #[inline(never)]
    fn check_until_done(
        &self,
        table: &Table,
        target: &Target<'_>,
        key: &Key,
        cost: u64,
        at: Option<u64>,
    ) -> Decision {
        until_done(|| self.search_and_check::<false>(table, target, key.hash, cost, at))
            .unwrap_or_else(|| self.check_generally(key, cost, at))
    }

    /// Decides for a key that is new or not at home. `None` if it loses a race. It has no decision if
    /// the key has an account or another plan, or there is no room.
    #[inline(always)]
    fn search_and_check<const IS_TOKEN_BUCKET: bool>(
        &self,
        table: &Table,
        target: &Target<'_>,
        hash: u64,
        cost: u64,
        at: Option<u64>,
    ) -> Option<Option<Decision>> {
        let Target { cell, id, version, .. } = *target;
        let algorithm = if IS_TOKEN_BUCKET { Algorithm::TokenBucket } else { target.algorithm() };
        let (params, evicts, time) = (target.params(algorithm), cell.head().evicts(), Time::of(at));
        let now = Cell::new(0);
        let updater = Updater::<IS_TOKEN_BUCKET> {
            engine: self,
            table,
            id,
            params,
            evicts,
            version,
            cost,
            now,
        };
        let updated = table
            .try_update(
                hash ^ target.salt,
                &updater,
                #[inline(always)]
                |entry| {
                    // After the search: a CAS proves nothing about the time before that.
                    let now = self.read(time);
                    updater.now.set(now);
                    let state = match entry {
                        None => self.watermark.new_state(&params, now),
                        Some(entry) if entry.id == id && entry.word < HAS_ACCOUNT => entry.word,
                        Some(_) => return (Change::None, None),
                    };
                    match decide(&params, state, now, cost) {
                        (outcome, Some(word)) => {
                            (Change::Put(Entry { id, word }), Some((outcome, word)))
                        }
                        (outcome, None) => {
                            let stands = outcome == Outcome::Limited
                                && time.confirms_refusal(&params, state, now, cost)
                                && self.starts_no_block(target);
                            (Change::None, stands.then_some((outcome, state)))
                        }
                    }
                },
            )
            .transpose()?;
        let now = updater.now.get();
        let decision = |(outcome, state)| Decision::deferred(outcome, params, state, now, cost);
        Some(updated.ok().flatten().map(decision))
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

    /// Starts loading the line that a check of the key under the limiter's own plan reads first.
    #[inline]
    pub(crate) fn prefetcher(&self) -> impl Fn(u64) {
        let (table, salt) = (self.store.first.table(), self.own.cell().salt());
        move |hash| table.map_or((), |table| table.prefetch(hash ^ salt))
    }

    /// Checks each hash at its cost under the limiter's own plan. Admissions share a clock reading.
    #[inline]
    pub(crate) fn check_each(&self, calls: &[(u64, u64)], mut decided: impl FnMut(Decision)) {
        let target = self.target_of(&Choice::Own);
        let mut now = self.clock.now_unfenced();
        for (hash, cost) in calls.iter().map(|(hash, cost)| (Key::own(*hash).hash, *cost)) {
            if let Some((table, target)) = &target
                && self.may_take_fast_path(hash)
                && let Some(decision) =
                    self.attempt(table.latest(), target, hash, cost, Time::Shared(now))
            {
                decided(decision);
                continue;
            }
            hint::rarely();
            let decision = self.check_any(&Key::own(hash), cost, None);
            // The calls after this one must not use an earlier time than it did.
            now = decision.time().unwrap_or_else(|| self.clock.now_unfenced());
            decided(decision);
        }
    }
}
