//! The general path's way to the tables: reading a count's word, and changing it.

use std::cell::Cell;

use super::plan::NO_ID;
use super::{Engine, Plan};
use crate::algorithm::bucket::BucketGauge;
use crate::algorithm::{Gauge, Params, WordGauge, with_gauge};
use crate::policy::Algorithm;
use crate::store::table::{Caller, Change, Denied, Entry, Id, PINNED, Table};

/// The bit of a word, above its state, that says that the count has an account (P4).
pub(super) const HAS_ACCOUNT: u64 = 1 << 63;

/// Why a count was left alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// The key is new, and there is no room for it.
    Full,
    /// The plan has to be read again.
    Outdated,
    /// The caller has to take the account's lock.
    HasAccount,
}

impl From<Denied> for Stop {
    fn from(denied: Denied) -> Self {
        match denied {
            Denied::Full => Self::Full,
            Denied::Outdated => Self::Outdated,
        }
    }
}

/// One key's count under one plan, and the right to use it.
#[derive(Clone, Copy)]
pub(super) struct Count<'a> {
    pub plan: &'a Plan,
    pub hash: u64,
    /// If the caller has the lock of the count's account, the plan that the account keeps.
    pub account: Option<&'a Plan>,
}

impl<'a> Count<'a> {
    pub(super) fn unlocked(plan: &'a Plan, hash: u64) -> Self {
        Self { plan, hash, account: None }
    }
}

/// A count at one instant.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// The plan that `state` is in, under the caller's limit.
    pub plan: Plan,
    /// For a log, the cost that counts.
    pub state: u64,
    pub now: u64,
    pub is_stored: bool,
}

impl Reading {
    pub(super) fn bucket(&self) -> BucketGauge {
        BucketGauge::new(&self.plan.params, self.state, self.now)
    }

    pub(super) fn used(&self) -> u64 {
        with_gauge!(&self.plan.params, self.state, self.now, |gauge| gauge.used())
    }

    pub(super) fn has_recovered(&self) -> bool {
        with_gauge!(&self.plan.params, self.state, self.now, |gauge| gauge.weight()) == 0
    }

    pub(super) fn recovers_at(&self) -> u64 {
        let at = with_gauge!(&self.plan.params, self.state, self.now, |gauge| gauge.recovered_at());
        at.unwrap_or(u64::MAX - 1)
    }

    /// Under a window or a log, the cost that has yet to expire.
    pub(super) fn total(&self) -> i128 {
        let of_window = || self.plan.params.window_total(self.state, self.now);
        if self.plan.is_log() { self.state } else { of_window() }.into()
    }

    /// The same usage under another plan of this shape.
    pub(super) fn converted(&self, plan: &Plan) -> Self {
        let state = self.plan.params.convert(self.state, self.now, &plan.params);
        Self { plan: *plan, state, ..*self }
    }

    /// Stores another state under the same plan.
    pub(super) fn put(&self, state: u64) -> Change {
        Change::Put(Entry { id: self.plan.id, word: state })
    }
}

/// What a table has to know of the call that updates it. Token buckets have code of their own.
pub(super) struct Updater<'a, const IS_TOKEN_BUCKET: bool = false> {
    pub engine: &'a Engine,
    pub table: &'a Table,
    pub id: Id,
    pub params: Params,
    pub evicts: bool,
    pub version: u64,
    pub cost: u64,
    /// An early time only makes other keys look more indebted than they are.
    pub now: Cell<u64>,
}

impl<const IS_TOKEN_BUCKET: bool> Updater<'_, IS_TOKEN_BUCKET> {
    #[inline]
    fn known(params: Params) -> Params {
        if IS_TOKEN_BUCKET {
            Params { algorithm: Algorithm::TokenBucket, ..params }
        } else {
            params
        }
    }

    #[inline(always)]
    fn weight_of_cost(&self, cost: u64) -> u64 {
        let (params, now) = (&Self::known(self.params), self.now.get());
        let state = with_gauge!(params, 0, now, |gauge| gauge.charged(cost));
        with_gauge!(params, state, now, |gauge| gauge.weight())
    }

    fn params_of(&self, id: Id) -> Option<(Params, bool)> {
        let record = self.engine.registry.record(id)?;
        let head = record.head();
        Some((record.params(head.algorithm()), head.evicts())).filter(|_| self.is_current())
    }

    #[inline(never)]
    fn weight_under_another_plan(&self, entry: Entry) -> u64 {
        let known = self.params_of(entry.id).filter(|_| entry.word < HAS_ACCOUNT);
        let Some((params, evicts)) = known else { return PINNED };
        match with_gauge!(&params, entry.word, self.now.get(), |gauge| gauge.used()) {
            0 => 0,
            used if evicts => self.weight_of_cost(used),
            _ => PINNED,
        }
    }
}

impl<const IS_TOKEN_BUCKET: bool> Caller for Updater<'_, IS_TOKEN_BUCKET> {
    #[inline(always)]
    fn weigher(&self) -> impl Fn(Entry) -> u64 {
        // Copies, so that the compiler works out once what all slots share.
        let (id, params, now) = (self.id, self.params, self.now.get());
        #[inline(always)]
        move |entry: Entry| {
            if entry.id != id || entry.word >= HAS_ACCOUNT {
                return self.weight_under_another_plan(entry);
            }
            with_gauge!(&Self::known(params), entry.word, now, |gauge| gauge.weight())
        }
    }

    #[inline]
    fn evicts_for(&self) -> Option<u64> {
        self.evicts.then(|| self.weight_of_cost(self.cost))
    }

    #[inline(always)]
    fn forget(&self, entry: Entry) {
        if cfg!(feature = "calendar")
            && (entry.id != self.id || Self::known(self.params).algorithm.is_calendar())
            && let Some((params, _)) = self.params_of(entry.id)
        {
            self.engine.watermark.raise_above(entry.word, &params, self.now.get());
        }
    }

    #[inline]
    fn is_current(&self) -> bool {
        self.engine.is_current(self.version)
    }

    #[inline(always)]
    fn other_tables(&self) -> Option<impl Iterator<Item = &Table>> {
        let store = &self.engine.store;
        store
            .has_several_pools()
            .then(|| store.tables().filter(|it| !std::ptr::eq(*it, self.table)))
    }
}

impl Engine {
    fn updater<'a>(&'a self, plan: &Plan, cost: u64) -> Result<Updater<'a>, Stop> {
        let table = self.store.pool(plan.pool).table_or_allocate().map_err(|_| Stop::Full)?;
        let Plan { id, params, version, owner, .. } = *plan;
        let (evicts, now) = (owner.evicts, Cell::new(0));
        Ok(Updater { engine: self, table, id, params, evicts, version, cost, now })
    }

    /// Has `decide` choose what becomes of the count, and makes that change as one step. It is
    /// called again whenever another thread got in first. Under the account's lock, a word that it
    /// stores gets the account flag.
    pub(super) fn update_word(
        &self,
        count: Count<'_>,
        (cost, at): (u64, Option<u64>),
        decide: &mut dyn FnMut(&Reading) -> Change,
    ) -> Result<(), Stop> {
        let flag = if count.account.is_some() && !self.is_shared() { HAS_ACCOUNT } else { 0 };
        self.update_with_flag(count, (cost, at), flag, decide)
    }

    pub(super) fn update_with_flag(
        &self,
        count: Count<'_>,
        (cost, at): (u64, Option<u64>),
        flag: u64,
        decide: &mut dyn FnMut(&Reading) -> Change,
    ) -> Result<(), Stop> {
        let updater = self.updater(count.plan, cost)?;
        updater.table.update(count.plan.slot_key(count.hash), &updater, |entry| {
            let reading = match self.reading_of(entry, count, at) {
                Ok(reading) => reading,
                Err(stop) => return (Change::None, Err(stop)),
            };
            updater.now.set(reading.now);
            match decide(&reading) {
                Change::Put(entry) => {
                    (Change::Put(Entry { word: entry.word | flag, ..entry }), Ok(()))
                }
                change => (change, Ok(())),
            }
        })?
    }

    fn reading_of(
        &self,
        entry: Option<Entry>,
        Count { plan, account, hash }: Count<'_>,
        at: Option<u64>,
    ) -> Result<Reading, Stop> {
        let held = match entry {
            _ if account.is_none() && self.has_local_account(hash) => return Err(Stop::HasAccount),
            Some(entry) if entry.word >= HAS_ACCOUNT && account.is_none() => {
                return Err(Stop::HasAccount);
            }
            Some(Entry { id: NO_ID, .. }) => account.copied(),
            Some(Entry { id, .. }) if id == plan.id => Some(*plan),
            Some(Entry { id, .. }) => self.registry.record(id).map(|it| it.load(plan.version)),
            None => None,
        };
        self.is_current(plan.version).then_some(()).ok_or(Stop::Outdated)?;
        let (now, is_stored) = (at.unwrap_or_else(|| self.clock.now()), entry.is_some());
        // Another shape means that two counts' hashes have collided.
        Ok(match held.filter(|held| held.has_shape_of(plan)).zip(entry) {
            Some((held, entry)) => Reading {
                plan: held.limited_as(plan),
                state: entry.word % HAS_ACCOUNT,
                now,
                is_stored,
            },
            None => Reading {
                plan: *plan,
                state: self.watermark.new_state(&plan.params, now),
                now,
                is_stored,
            },
        })
    }

    pub(super) fn read_word(&self, count: Count<'_>) -> Result<Reading, Stop> {
        let mut read = None;
        self.update_word(count, (0, None), &mut |reading| {
            read = Some(*reading);
            Change::None
        })?;
        read.ok_or(Stop::Outdated)
    }

    /// Sets or clears the account flag. The caller has the account's lock.
    pub(super) fn flag_word(&self, count: Count<'_>, has_account: bool) -> Result<(), Stop> {
        let flag = if has_account { HAS_ACCOUNT } else { 0 };
        self.update_with_flag(count, (1, None), flag, &mut |reading| match has_account {
            false if !reading.is_stored || reading.plan.id == NO_ID => Change::Remove,
            _ => reading.put(reading.state),
        })
    }

    /// Whether a key that has no word would get one.
    pub(super) fn has_room(
        &self,
        Count { plan, hash, .. }: Count<'_>,
        cost: u64,
        now: u64,
    ) -> bool {
        self.updater(plan, cost).is_ok_and(|updater| {
            updater.now.set(now);
            updater.table.has_room(plan.slot_key(hash), &updater)
        })
    }
}
