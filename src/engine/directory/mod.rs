//! A tiered limiter's way from a key to its plan. It holds no usage, so nothing moves when it changes.
//!
//! - **D1.** A tier's plans are in force before a name, a key or the default leads to it.
//! - **D2.** A call looks its plan up at one instant, and is then decided under that plan on the count
//!   that every plan of the shape shares. So a change of tier has no moment with two limits.

mod change;

use std::sync::Mutex;

use hashbrown::HashMap;
use once_cell::race::OnceBox;

use super::key::Chosen;
use super::plan::{LivePlan, salt_of_text};
use super::registry::PlanSettings;
use super::word::Count;
use super::{Engine, Plan, Settings, Stats};
use crate::error::Error;
use crate::policy::Policy;
use crate::store::table::{Change, Size, Table};
use crate::store::{NO_TIER, Owner, PoolSettings};
use crate::sync::{AtomicU64, Ordering, Segments, unpoisoned};
pub(crate) use change::TierChange;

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
