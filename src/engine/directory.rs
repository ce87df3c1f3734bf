//! A tiered limiter's way from a key to its plan. It holds no usage, so nothing moves when it changes.
//!
//! - **D1.** A tier's plans are in force before a name, a key or the default leads to it.
//! - **D2.** A call looks its plan up at one instant, and is then decided under that plan on the count
//!   that every plan of the shape shares. So a change of tier has no moment with two limits.

use std::sync::Mutex;

use hashbrown::HashMap;
use once_cell::race::OnceBox;

use super::change::{Changer, Usage};
use super::decide::Effect;
use super::key::Chosen;
use super::plan::{LivePlan, salt_of_text};
use super::registry::PlanSettings;
use super::wait_queue::Wakeups;
use super::word::Count;
use super::{Call, Engine, Key, Plan, Settings, Stats};
use crate::algorithm::Request;
use crate::error::Error;
use crate::policy::Policy;
use crate::store::table::{Change, Size, Table};
use crate::store::{NO_TIER, Owner, PoolSettings};
use crate::sync::{AtomicU64, Ordering, Segments, unpoisoned};

/// What [`Limit::tier`](crate::Limit::tier) says of a per-key policy. Never the key, which may be
/// a secret.
pub(crate) const PER_KEY_TIER: &str = "custom";
/// Listed keys have this pool to themselves, so that no flood takes their room.
const LISTED_POOL: u32 = 0;

pub(crate) struct TierSettings<'a> {
    pub name: &'a str,
    /// Its hash, as calls that name it have it.
    pub named: u64,
    pub policy: Policy,
    pub pool: PoolSettings,
    pub evicts: bool,
    pub is_separate: bool,
    pub block_when_limited: u64,
}

impl TierSettings<'_> {
    /// For keys that are not listed, and for those that are.
    fn plans(&self, tier: u32, pool: u32) -> [PlanSettings; 2] {
        let Self { name, policy, evicts, is_separate, block_when_limited, .. } = *self;
        let namespace = if is_separate { salt_of_text(name) } else { 0 };
        [(pool, evicts), (LISTED_POOL, false)].map(|(pool, evicts)| {
            let owner = Owner { tier, is_separate, evicts };
            PlanSettings { policy, owner, namespace, pool, block_when_limited }
        })
    }
}

/// What a listed key gets.
#[derive(Clone, Copy)]
pub(crate) enum Listing<'a> {
    Tier(&'a str),
    Policy(Policy),
}

struct TierPlans {
    /// For keys that are not listed, and for those that are.
    plans: [LivePlan; 2],
    name: Box<str>,
}

/// What only a change reads.
#[derive(Default)]
struct Records {
    /// Every tier that there has been, with its pool while it is defined.
    tiers: HashMap<String, (u32, Option<u32>), ahash::RandomState>,
    policies_used: u32,
    free_policies: Vec<u32>,
}

pub(crate) struct Directory {
    default: AtomicU64,
    /// From a key's hash to twice its tier's index, or to an odd number for a policy of its own.
    listed: OnceBox<Table>,
    /// From a name's hash to its tier's index.
    names: Table,
    tiers: Segments<OnceBox<TierPlans>, 8>,
    /// Relaxed, as a plan's words are (P1).
    policies: Segments<[AtomicU64; 4]>,
    records: Mutex<Records>,
}

impl Directory {
    /// A key's own policy wins, then the tier that is named, then the one that it is listed in.
    #[inline(always)]
    pub(super) fn choose(&self, listed_as: Option<u64>, named: Option<u64>) -> Option<Chosen<'_>> {
        let listing = self.listing(listed_as);
        if let Some(number) = listing.filter(|number| number % 2 == 1) {
            let words = self.policies.get((number / 2) as u32)?;
            return Some(Chosen::Policy(Policy::from_words(
                words.each_ref().map(|it| it.load(Ordering::Relaxed)),
            )));
        }
        let tier = named.and_then(|named| self.names.number(named)).or(listing.map(|it| it / 2));
        // Acquire: shows the tier's plans (D1).
        let tier = self.tier(tier.unwrap_or_else(|| self.default.load(Ordering::Acquire)) as u32)?;
        Some(Chosen::Live(tier.plans[usize::from(listing.is_some())].cell()))
    }

    /// Whether one look shows that the key is not listed.
    #[inline(always)]
    pub(super) fn plainly_lacks(&self, listed_as: u64) -> bool {
        self.listed.get().is_none_or(|listed| listed.surely_lacks(listed_as))
    }

    /// The default tier's plan for keys that are not listed, for whoever keeps changes away.
    pub(super) fn default_plan(&self) -> Option<&LivePlan> {
        // Relaxed: the lock on changes orders it.
        Some(&self.tier(self.default.load(Ordering::Relaxed) as u32)?.plans[0])
    }

    #[inline(always)]
    fn listing(&self, listed_as: Option<u64>) -> Option<u64> {
        self.listed.get()?.number(listed_as?)
    }

    #[inline]
    fn tier(&self, index: u32) -> Option<&TierPlans> {
        self.tiers.get(index)?.get()
    }

    pub(super) fn name_of(&self, tier: u32) -> Option<&str> {
        self.tier(tier).map(|tier| &*tier.name)
    }

    pub(super) fn live_plan(&self, plan: &Plan) -> Option<&LivePlan> {
        Some(&self.tier(plan.owner.tier)?.plans[usize::from(plan.pool == LISTED_POOL)])
    }

    fn index_of(&self, name: &str) -> u32 {
        let mut records = unpoisoned(self.records.lock());
        self.entry(&mut records, name).0
    }

    /// The index of the tier of this name, which is made if there has been none, and its pool.
    fn entry<'r>(&self, records: &'r mut Records, name: &str) -> &'r mut (u32, Option<u32>) {
        self.entry_or(records, name, records.tiers.len() as u32)
    }

    fn entry_or<'r>(
        &self,
        records: &'r mut Records,
        name: &str,
        next: u32,
    ) -> &'r mut (u32, Option<u32>) {
        records.tiers.entry_ref(name).or_insert_with(|| {
            let tier = || TierPlans { plans: Default::default(), name: name.into() }.into();
            self.tiers.get_or_allocate(next).map(|place| place.get_or_init(tier));
            (next, None)
        })
    }
}

/// A change of tiers that is under way. Dropping it wakes the waiters that are due, so it must
/// outlive any lock that a waker could need.
pub(crate) struct TierChange<'a> {
    engine: &'a Engine,
    directory: &'a Directory,
    /// Before the wakers, so that it is released first.
    changer: Changer<'a>,
    wakeups: Vec<Wakeups>,
    /// The pool of each tier that has been prepared.
    pools: Vec<u32>,
}

impl Engine {
    /// An engine whose tiers are still to be [defined](TierChange::define).
    pub(crate) fn with_tiers(settings: Settings) -> Result<Self, Error> {
        let directory = Directory {
            default: AtomicU64::new(0),
            listed: OnceBox::new(),
            names: Table::new(Size::few_keys())?,
            tiers: Segments::default(),
            policies: Segments::default(),
            records: Mutex::default(),
        };
        let engine = Self::build(Policy::blocked(), settings, true)?;
        Ok(Self { directory: Some(directory.into()), ..engine })
    }

    /// `None` if it has no tiers.
    pub(crate) fn change_tiers(&self) -> Option<TierChange<'_>> {
        let (directory, changer) = (self.directory.as_deref()?, self.lock_changes());
        Some(TierChange {
            engine: self,
            directory,
            changer,
            wakeups: Vec::new(),
            pools: Vec::new(),
        })
    }

    pub(crate) fn is_listed(&self, listed_as: u64) -> bool {
        self.directory.as_ref().is_some_and(|it| it.listing(Some(listed_as)).is_some())
    }

    /// Whether a tier with a name of this hash is defined.
    #[cfg(feature = "tracing")]
    pub(crate) fn has_tier(&self, named: u64) -> bool {
        self.directory.as_ref().is_some_and(|it| it.names.number(named).is_some())
    }

    #[cfg(any(feature = "save", feature = "redis"))]
    pub(crate) fn name_of_tier(&self, plan: &Plan) -> Option<&str> {
        self.directory.as_ref()?.name_of(plan.owner.tier)
    }

    /// For keys that are not listed, and for those that are.
    #[cfg(feature = "save")]
    pub(crate) fn plans_of_tier(&self, name: &str) -> Option<[Plan; 2]> {
        let directory = self.directory.as_ref()?;
        let index = unpoisoned(directory.records.lock()).tiers.get(name)?.0;
        Some(directory.tier(index)?.plans.each_ref().map(|live| live.cell().load(self.version())))
    }

    /// The plan under which usage of `policy` is kept for a tier, whether or not that is defined, in
    /// the room that `host` has.
    #[cfg(feature = "save")]
    pub(crate) fn plan_to_keep(
        &self,
        policy: Policy,
        tier: Option<&str>,
        is_separate: bool,
        host: &Plan,
    ) -> Plan {
        let index = |(directory, name): (&Directory, _)| directory.index_of(name);
        let tier = self.directory.as_deref().zip(tier).map_or(NO_TIER, index);
        self.plan_of_owner(
            policy,
            Owner {
                tier,
                is_separate: is_separate && tier != NO_TIER,
                evicts: host.owner.evicts && host.owner.tier == tier,
            },
            host.pool,
        )
    }

    /// Keeps the key's counts from being evicted, as they could be in the tier that it has left.
    pub(crate) fn protect(&self, hash: u64) {
        for plan in self.plans_of_counts(hash).iter().filter(|plan| plan.owner.evicts) {
            if let Some(logs) = self.store.logs_in_use().filter(|_| plan.is_log()) {
                let key = plan.slot_key(hash);
                logs.lock(key).edit(key, &logs.budgets, |found| found.owner.evicts = false);
                continue;
            }
            let protect = |count: Count<'_>| {
                self.update_word(count, (0, None), &mut |found| {
                    let wanted = found.is_stored && found.plan.owner.evicts;
                    let next = wanted
                        .then(|| self.protected(&found.plan))
                        .flatten()
                        .map(|it| found.converted(&it));
                    next.map_or(Change::None, |next| next.put(next.state))
                })
            };
            // An account protects its count, and the key's next call does so for good.
            _ = self.on_count(
                (hash, || Plan { version: self.version(), ..*plan }),
                protect,
                |_, _, _| Ok(()),
            );
        }
    }

    /// The figures of each of these tiers. The default's include all that belongs to no other.
    pub(crate) fn tier_stats(&self, names: &[&str]) -> Vec<Stats> {
        let Some(directory) = &self.directory else { return Vec::new() };
        let mut stats = vec![Stats::default(); names.len()];
        let (of_limiter, mut in_debt) =
            (self.stats_of_limiter(), HashMap::<_, usize, ahash::RandomState>::default());
        self.each_in_debt(|tier| *in_debt.entry(tier).or_default() += 1);
        let records = unpoisoned(directory.records.lock());
        let tiers: Vec<_> =
            names.iter().map(|name| records.tiers.get(*name).map_or(NO_TIER, |it| it.0)).collect();
        // Relaxed: the caller keeps changes away.
        let default = directory.default.load(Ordering::Relaxed) as u32;
        let mut spare_pools: Vec<_> = self.store.pools().map(|(index, _)| index).collect();
        for (stats, &tier) in stats.iter_mut().zip(&tiers) {
            let Some(plan) = directory.tier(tier).map(|it| it.plans[0].cell().load(0)) else {
                continue;
            };
            *stats = if tier == default { of_limiter } else { Stats::default() };
            stats.keys_in_debt = in_debt.remove(&tier).unwrap_or(0);
            self.add_pool_to(stats, plan.pool);
            self.add_limits_to(stats, &plan);
            spare_pools.retain(|pool| *pool != plan.pool);
        }
        if let Some((stats, _)) = stats.iter_mut().zip(&tiers).find(|(_, tier)| **tier == default) {
            spare_pools.into_iter().for_each(|pool| self.add_pool_to(stats, pool));
            stats.keys_in_debt += in_debt.values().sum::<usize>();
            stats.bytes +=
                directory.listed.get().map_or(0, Table::bytes) + directory.policies.bytes();
        }
        stats
    }
}

impl TierChange<'_> {
    /// Allocates all that these tiers and `listed` keys need. It changes nothing that a call can see.
    pub(crate) fn prepare(
        &mut self,
        tiers: &[TierSettings<'_>],
        listed: usize,
    ) -> Result<(), Error> {
        let (engine, mut records) = (self.engine, unpoisoned(self.directory.records.lock()));
        let kept = |tier: &TierSettings<'_>| {
            let pool = records.tiers.get(tier.name).and_then(|(_, pool)| *pool);
            pool.filter(|pool| engine.store.pool(*pool).settings == tier.pool)
        };
        let kept: Vec<_> = tiers.iter().map(kept).collect();
        let mut taken: Vec<_> = records.tiers.values_mut().filter_map(|(_, pool)| *pool).collect();
        for (tier, kept) in tiers.iter().zip(kept) {
            let mut prepare = || {
                tier.pool.validate()?;
                let (index, pool) = self.place_tier(&mut records, tier, kept, &taken)?;
                tier.plans(index, pool)
                    .into_iter()
                    .take(1 + usize::from(engine.is_shared()))
                    .try_for_each(|plan| engine.prepare(plan))?;
                Ok(pool)
            };
            let pool =
                prepare().map_err(|error: Error| error.of(format!("tier {:?}", tier.name)))?;
            engine.store.pool(pool).label.set(engine.name(), Some(tier.name), "keys");
            taken.push(pool);
            self.pools.push(pool);
            if tier.block_when_limited > 0 {
                engine.enable_blocks()?;
            }
        }
        if listed > 0 {
            let allocate = || Table::new(Size::new(None)).map(Box::new);
            self.directory.listed.get_or_try_init(allocate)?.reserve(listed)?;
            let counts = engine.store.pool(LISTED_POOL).table_or_allocate()?;
            // Whoever sizes a tier wants no call to allocate.
            if tiers.iter().any(|tier| tier.pool.size.max_keys.is_some()) {
                counts.reserve(listed)?;
            }
        }
        Ok(())
    }

    /// The tier's index and its pool. In a shared file, both are the same for every process.
    fn place_tier(
        &self,
        records: &mut Records,
        tier: &TierSettings<'_>,
        kept: Option<u32>,
        taken: &[u32],
    ) -> Result<(u32, u32), Error> {
        let store = &self.engine.store;
        #[cfg(feature = "shared")]
        if let Some(file) = self.engine.shared_file() {
            let index = file.add_tier(salt_of_text(tier.name))?;
            self.directory.entry_or(records, tier.name, index);
            return Ok((index, store.shared_pool(file, index, tier.pool)?));
        }
        let pool = kept.unwrap_or_else(|| store.pool_for_tier(tier.pool, taken));
        Ok((self.directory.entry(records, tier.name).0, pool))
    }

    /// Lets go the waiters that are due, before a change of the tiers themselves.
    pub(crate) fn serve_waiters(&mut self) {
        self.wakeups.push(self.engine.serve_all());
    }

    /// Sends the waiters where they belong after such a change.
    pub(crate) fn reschedule_waiters(&mut self) {
        self.wakeups.push(self.engine.reschedule_all());
    }

    /// Puts the tiers that were [prepared](Self::prepare) in force.
    pub(crate) fn define(&mut self, tiers: &[TierSettings<'_>]) {
        let (directory, mut changes) = (self.directory, Vec::new());
        let mut records = unpoisoned(directory.records.lock());
        records.tiers.values_mut().for_each(|(_, pool)| *pool = None);
        for (tier, &pool) in tiers.iter().zip(&self.pools) {
            let entry = directory.entry(&mut records, tier.name);
            entry.1 = Some(pool);
            let plans = directory.tier(entry.0).into_iter().flat_map(|tier| &tier.plans);
            changes.extend(plans.zip(tier.plans(entry.0, pool)));
        }
        self.wakeups.push(self.engine.change_plans(&mut self.changer, &changes, Usage::Carry));
        for tier in tiers {
            directory
                .names
                .put_number(tier.named, directory.entry(&mut records, tier.name).0.into());
        }
        let refuses =
            |index| changes.iter().all(|(_, it)| it.owner.tier != index || !it.owner.evicts);
        for mut shard in
            self.engine.store.logs_in_use().into_iter().flat_map(|logs| logs.each_shard())
        {
            shard
                .iter_mut()
                .for_each(|log| log.owner.evicts = log.owner.evicts && !refuses(log.owner.tier));
        }
    }

    pub(crate) fn set_default(&mut self, name: &str) {
        let index = self.directory.index_of(name);
        // A call that found its key unlisted before this change must not take the new default (D2).
        self.engine.next_version();
        // Release: pairs with `choose`.
        self.directory.default.store(index.into(), Ordering::Release);
        if let Some(tier) = self.directory.tier(index) {
            self.engine.publish_own_policy(&tier.plans[0]);
        }
    }

    /// For a tier that no key is listed in any more. The usage that was charged under it stays.
    pub(crate) fn remove_name(&mut self, named: u64) {
        self.directory.names.remove(named);
    }

    /// Lists or unlists one key, in constant time. It has no `key` if none has been hashed yet.
    pub(crate) fn list(
        &mut self,
        listed_as: u64,
        key: Option<Key>,
        listing: Option<Listing<'_>>,
        protects: bool,
    ) {
        let (engine, directory) = (self.engine, self.directory);
        let Some(listed) = directory.listed.get() else { return };
        let mut records = unpoisoned(directory.records.lock());
        let number = listing.map(|listing| match listing {
            Listing::Tier(name) => 2 * u64::from(directory.entry(&mut records, name).0),
            Listing::Policy(policy) => {
                let index = records.free_policies.pop().inspect(|_| engine.next_version());
                let index = index.unwrap_or(records.policies_used);
                records.policies_used = records.policies_used.max(index + 1);
                for (cell, word) in directory
                    .policies
                    .get_or_allocate(index)
                    .into_iter()
                    .flatten()
                    .zip(policy.to_words())
                {
                    cell.store(word, Ordering::Relaxed);
                }
                // So that the key's first check finds it, and takes no lock.
                engine.plan(Key::new(0, super::Choice::Policy(policy)));
                2 * u64::from(index) + 1
            }
        });
        let old = listed.number(listed_as);
        let change = || match number {
            Some(number) => _ = listed.put_number(listed_as, number),
            None => listed.remove(listed_as),
        };
        match key {
            Some(key) => {
                let wakeups = engine.around_waiters(key.hash, change);
                self.wakeups.extend(wakeups.into_iter().filter(|it| !it.is_empty()));
                // As a refused call would: an upgrade need not wait for the key's next call.
                let convert = Call::with(Effect::Convert, Request::check(0));
                engine.decide_by_policy(key, convert, || engine.plan(key));
                if protects && !engine.plan(key).owner.evicts {
                    engine.protect(key.hash);
                }
            }
            None => change(),
        }
        records.free_policies.extend(old.filter(|old| old % 2 == 1).map(|old| (old / 2) as u32));
    }
}
