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
use super::{Call, Choice, Engine, HAS_BLOCKS, HAS_LOCAL_ACCOUNTS, Key, ONE_EXPIRING};
use crate::algorithm::{
    Gauge, Outcome, Params, Request, WordGauge, grant, per_algorithm, with_gauge,
};
use crate::clock::SLACK;
use crate::decision::Decision;
use crate::policy::{Algorithm, Policy};
use crate::store::table::{Change, Entry, Id, Table};
use crate::sync::hint;

/// A check's plan, to be believed once `version` is found unchanged (P1).
#[derive(Clone, Copy)]
struct Target<'a> {
    cell: &'a PlanCell,
    table: &'a Table,
    algorithm: Algorithm,
    /// That of a policy that came with the call, which shares its cell with those of other bursts.
    burst: Option<u64>,
    id: Id,
    /// Whether a bucket under it is known to have no salt, as in a limiter without tiers.
    is_plain: bool,
    version: u64,
}

impl<'a> Target<'a> {
    /// For a token bucket that has no salt.
    #[inline]
    fn plain(cell: &'a PlanCell, table: &'a Table, version: u64) -> Self {
        let (algorithm, id) = (Algorithm::TokenBucket, cell.head().id());
        Self { cell, table, algorithm, burst: None, id, is_plain: true, version }
    }

    /// The same, with its algorithm given as a constant for the compiler to work from.
    #[inline]
    fn known_as(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    #[inline]
    fn if_token_bucket(self) -> Option<Self> {
        is_token_bucket(self.algorithm).then_some(self.known_as(Algorithm::TokenBucket))
    }

    /// What the table knows the key's count by. A plain bucket's search need not wait for the cell.
    #[inline]
    fn slot_key(&self, hash: u64) -> u64 {
        if self.is_plain && self.algorithm.is_bucket() { hash } else { hash ^ self.cell.salt() }
    }

    #[inline]
    fn params(&self) -> Params {
        let params = self.cell.params(self.algorithm);
        Params { capacity: self.burst.unwrap_or(params.capacity), ..params }
    }
}

#[inline]
fn is_token_bucket(algorithm: Algorithm) -> bool {
    matches!(algorithm, Algorithm::TokenBucket | Algorithm::Gcra)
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
    /// The first way is compiled into the caller, for its own choice and for a token bucket alone.
    #[inline(always)]
    pub(crate) fn check(&self, key: Key, cost: u64) -> Decision {
        match key.choice {
            Choice::Own => self.check_own(key.hash, cost, None),
            Choice::Policy(policy) => self.check_under(key.hash, cost, policy),
            #[cfg(feature = "tiers")]
            Choice::Tiered { listed_as: Some(listed_as), named: None } => {
                self.check_in_default_tier(key.hash, cost, listed_as)
            }
            #[cfg(feature = "tiers")]
            Choice::Tiered { .. } => self.check_any(&key, cost, None),
        }
    }

    #[inline(always)]
    pub(crate) fn check_at(&self, key: Key, cost: u64, now: Duration) -> Decision {
        let at = Some(self.clock.given(now));
        match key.choice {
            Choice::Own => self.check_own(key.hash, cost, at),
            _ => self.check_any(&key, cost, at),
        }
    }

    #[inline(always)]
    fn check_own(&self, hash: u64, cost: u64, at: Option<u64>) -> Decision {
        if self.may_take_fast_path(hash) {
            let (version, cell) = (self.version(), self.own.cell());
            if !is_token_bucket(cell.head().algorithm()) {
                hint::rarely();
                return match at {
                    None => self.check_own_otherwise(cell, version, hash, cost),
                    Some(_) => self.check_any(&Key::own(hash), cost, at),
                };
            } else if let Some(table) = self.store.first.table()
                && let Some(decision) =
                    self.attempt(&Target::plain(cell, table, version), hash, cost, Time::of(at))
            {
                return decision;
            }
        }
        self.check_own_anywhere(hash, cost, at)
    }

    /// Each algorithm has a function of its own, which then keeps its values in registers.
    #[inline(never)]
    fn check_own_otherwise(&self, cell: &PlanCell, version: u64, hash: u64, cost: u64) -> Decision {
        per_algorithm!(
            cell.head().algorithm(),
            |ALGORITHM| self.check_own_as::<{ ALGORITHM as u64 }>(cell, version, hash, cost),
            self.check_without_word(&Key::own(hash), cost, None)
        )
    }

    #[inline(never)]
    fn check_own_as<const CODE: u64>(
        &self,
        cell: &PlanCell,
        version: u64,
        hash: u64,
        cost: u64,
    ) -> Decision {
        if let Some(table) = self.store.first.table() {
            let target = Target::plain(cell, table, version).known_as(Algorithm::from_code(CODE));
            if let Some(decision) = self.attempt(&target, hash, cost, Time::Clock) {
                return decision;
            }
        }
        hint::rarely();
        self.check_anywhere(&Key::own(hash), cost, None)
    }

    #[inline(always)]
    fn check_under(&self, hash: u64, cost: u64, policy: Policy) -> Decision {
        let version = self.version();
        if is_token_bucket(policy.algorithm())
            && self.may_take_fast_path(hash)
            && let Some(cell) = self.registry.shortcuts.get(&policy)
            && let Some(table) = self.store.first.table()
        {
            let target =
                Target { burst: Some(policy.burst()), ..Target::plain(cell, table, version) };
            if let Some(decision) = self.attempt(&target, hash, cost, Time::Clock) {
                return decision;
            }
        }
        hint::rarely();
        self.check_any(&Key { hash, choice: Choice::Policy(policy) }, cost, None)
    }

    #[cfg(feature = "tiers")]
    #[inline(always)]
    fn check_in_default_tier(&self, hash: u64, cost: u64, listed_as: u64) -> Decision {
        let version = self.version();
        if let Some(directory) = &self.directory
            && let Some((cell, pool)) = directory.default_for(listed_as)
            && is_token_bucket(cell.head().algorithm())
            && cell.salt() == 0
            && self.may_take_fast_path(hash)
            && let Some(table) = self.store.pool(pool).table()
            && let Some(decision) =
                self.attempt(&Target::plain(cell, table, version), hash, cost, Time::Clock)
        {
            return decision;
        }
        hint::rarely();
        self.check_listable(hash, cost, listed_as)
    }

    #[cfg(feature = "tiers")]
    #[inline(never)]
    fn check_listable(&self, hash: u64, cost: u64, listed_as: u64) -> Decision {
        let key =
            || Key { hash, choice: Choice::Tiered { listed_as: Some(listed_as), named: None } };
        let version = self.version();
        match self.choose(&key().choice) {
            Chosen::Live(cell) if self.may_take_fast_path(hash) => {
                self.check_at_home(self.live_target(cell, version), key, cost, None)
            }
            _ => {
                hint::rarely();
                self.check_any(&key(), cost, None)
            }
        }
    }

    #[inline(never)]
    fn check_any(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        self.check_at_home(self.target(key), || *key, cost, at)
    }

    /// The first way, under any algorithm.
    #[inline(always)]
    fn check_at_home(
        &self,
        target: Option<Target<'_>>,
        key: impl Fn() -> Key,
        cost: u64,
        at: Option<u64>,
    ) -> Decision {
        macro_rules! return_if_decided {
            ($target:expr) => {
                if let Some(decision) = self.attempt(&$target, key().hash, cost, Time::of(at)) {
                    return decision;
                }
            };
        }
        if let Some(target) = target {
            match target.if_token_bucket() {
                Some(target) => return_if_decided!(target),
                None => per_algorithm!(
                    target.algorithm,
                    |ALGORITHM| return_if_decided!(target.known_as(ALGORITHM)),
                    ()
                ),
            }
        }
        hint::rarely();
        self.check_anywhere(&key(), cost, at)
    }

    /// What a check would be told, if the key is at home and in the caller's own plan.
    pub(super) fn peek_at_home(&self, key: &Key, cost: u64) -> Option<Decision> {
        let target = self.target(key).filter(|it| it.algorithm.fits_a_word())?;
        let seen = target.table.find_at_home(target.slot_key(key.hash), target.id)?;
        let (params, now) = (target.params(), self.clock.now());
        (seen.word < HAS_ACCOUNT && seen.is_unchanged() && self.is_current(target.version))
            .then_some(())?;
        let (outcome, _) = decide(&params, seen.word, now, cost);
        Some(Decision::deferred(outcome, params, seen.word, now, cost))
    }

    /// The key's plan, unless a block or an account may need looking at.
    #[inline(always)]
    fn target(&self, key: &Key) -> Option<Target<'_>> {
        self.may_take_fast_path(key.hash).then_some(())?;
        self.target_of(&key.choice)
    }

    #[inline(always)]
    fn may_take_fast_path(&self, hash: u64) -> bool {
        match (self.slow_path_flags(), &self.blocks) {
            (0, _) => true,
            (HAS_BLOCKS, blocks) => matches!(blocks.table(), Some(it) if it.surely_lacks(hash)),
            _ => false,
        }
    }

    #[inline(always)]
    fn target_of(&self, choice: &Choice) -> Option<Target<'_>> {
        let version = self.version();
        let (cell, algorithm, burst) = match self.choose(choice) {
            Chosen::Live(cell) if matches!(choice, Choice::Own) => {
                (cell, cell.head().algorithm(), None)
            }
            Chosen::Live(cell) => return self.live_target(cell, version),
            Chosen::Policy(policy) => {
                let cell = self.registry.find(&policy, self.owner_of_calls())?;
                (cell, policy.algorithm(), Some(policy.burst()))
            }
        };
        let (table, id) = (self.store.first.table()?, cell.head().id());
        Some(Target { cell, table, algorithm, burst, id, is_plain: cell.salt() == 0, version })
    }

    #[inline(always)]
    fn live_target<'a>(&'a self, cell: &'a PlanCell, version: u64) -> Option<Target<'a>> {
        let head = cell.head();
        let (table, algorithm, id) =
            (self.store.pool(head.pool()).table()?, head.algorithm(), head.id());
        Some(Target { cell, table, algorithm, burst: None, id, is_plain: false, version })
    }

    /// One look at the key's home bucket, and one CAS.
    #[inline(always)]
    fn attempt(&self, target: &Target<'_>, hash: u64, cost: u64, time: Time) -> Option<Decision> {
        let seen = target.table.find_at_home(target.slot_key(hash), target.id)?;
        let (state, now) = (seen.word, self.read(time));
        let params = target.params();
        (state < HAS_ACCOUNT && self.is_current(target.version)).then_some(())?;
        match decide(&params, state, now, cost) {
            (_, Some(charged)) if seen.replace_word(charged) => {
                Some(Decision::deferred(Outcome::Allowed, params, charged, now, cost))
            }
            // A refusal has no CAS to prove its word.
            (Outcome::Limited, _)
                if time.confirms_refusal(&params, state, now, cost)
                    && self.starts_no_block(target)
                    && seen.is_unchanged() =>
            {
                Some(Decision::deferred(Outcome::Limited, params, state, now, cost))
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn read(&self, time: Time) -> u64 {
        match time {
            Time::Clock => self.clock.now_unfenced(),
            Time::Given(now) | Time::Shared(now) => now,
        }
    }

    #[inline(always)]
    fn starts_no_block(&self, target: &Target<'_>) -> bool {
        target.cell.block_when_limited() == 0 && self.is_current(target.version)
    }

    #[cold]
    #[inline(never)]
    fn check_own_anywhere(&self, hash: u64, cost: u64, at: Option<u64>) -> Decision {
        let key = Key { hash, choice: Choice::Own };
        let Some(target) = self.target(&key).and_then(Target::if_token_bucket) else {
            return self.check_anywhere(&key, cost, at);
        };
        match self.search_and_check(&target, hash, cost, at) {
            Some(decision) => decision,
            None => self.check_generally(&Key::own(hash), cost, at),
        }
    }

    /// The second way, under any plan.
    #[inline(never)]
    fn check_anywhere(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        let slow_path_flags = self.slow_path_flags();
        if slow_path_flags & HAS_BLOCKS != 0 && self.is_blocked_at(key.hash, at)
            || slow_path_flags & HAS_LOCAL_ACCOUNTS != 0 && self.has_local_account(key.hash)
        {
            return self.check_generally(key, cost, at);
        } else if slow_path_flags >= ONE_EXPIRING {
            self.close_expired_accounts();
        }
        let Some(target) = self.target_of(&key.choice).filter(|it| it.algorithm.fits_a_word())
        else {
            return self.check_without_word(key, cost, at);
        };
        let decided = match target.if_token_bucket() {
            Some(target) => self.search_and_check(&target, key.hash, cost, at),
            None => self.search_and_check(&target, key.hash, cost, at),
        };
        decided.unwrap_or_else(|| self.check_generally(key, cost, at))
    }

    /// Decides for a key that is new or not at home, or that has lost a race. `None` if it has an
    /// account or another plan, or there is no room.
    #[inline(always)]
    fn search_and_check(
        &self,
        target: &Target<'_>,
        hash: u64,
        cost: u64,
        at: Option<u64>,
    ) -> Option<Decision> {
        let Target { cell, table, id, version, .. } = *target;
        (id != NO_ID).then_some(())?;
        let (params, evicts, time) = (target.params(), cell.head().evicts(), Time::of(at));
        let now = Cell::new(0);
        let updater = Updater { engine: self, table, id, params, evicts, version, cost, now };
        let updated = table.update(
            target.slot_key(hash),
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
        );
        let (outcome, state) = updated.ok().flatten()?;
        Some(Decision::deferred(outcome, params, state, updater.now.get(), cost))
    }

    /// For a key that has been found not to be blocked.
    #[inline(never)]
    fn check_without_word(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        let (plan, call) = (self.plan(*key), Call { at, ..Call::new(Request::check(cost)) });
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
        let target = self.target_of(&Choice::Own).filter(|it| it.algorithm.fits_a_word());
        match target.and_then(Target::if_token_bucket) {
            Some(bucket) => self.check_each_under(Some(bucket), calls, &mut decided),
            None => self.check_each_under(target, calls, &mut decided),
        }
    }

    #[inline(always)]
    fn check_each_under(
        &self,
        target: Option<Target<'_>>,
        calls: &[(u64, u64)],
        decided: &mut impl FnMut(Decision),
    ) {
        let mut now = self.clock.now_unfenced();
        for (hash, cost) in calls.iter().map(|(hash, cost)| (Key::own(*hash).hash, *cost)) {
            if let Some(target) = &target
                && self.may_take_fast_path(hash)
                && let Some(decision) = self.attempt(target, hash, cost, Time::Shared(now))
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
