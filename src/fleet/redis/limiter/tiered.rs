//! Shared limits that differ by key.

use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;

use super::builder::RedisBuilder;
use super::context::LimiterContext;
use super::group::RedisLimit;
use super::heartbeat;
use super::key_limit::KeyLimit;
use super::operations::operations;
use super::plan::{OWN_POLICY_TIER, Plan};
use super::receipt::RedisReceipt;
use super::under::RedisUnder;
use super::wait::RedisWait;
use crate::decision::Decision;
use crate::error::Error;
use crate::fleet::StableKey;
use crate::fleet::redis::connection::RedisStore;
use crate::fleet::redis::wire::ScriptPolicy;
use crate::limiter::tiers::routes::{Destination, IfIncompatible, Planner, Routes};
use crate::limiter::tiers::{StagedTiers, Tier, Tiers};
use crate::policy::Policy;
use crate::sync::unpoisoned;

impl Destination for Plan {
    fn named_tier(&self) -> Option<&str> {
        self.tier.as_deref().filter(|it| *it != OWN_POLICY_TIER)
    }
    fn policy(&self) -> Policy {
        self.policy
    }
}
struct Plans(IfIncompatible, bool);
impl Planner<Plan> for Plans {
    fn tier(
        &mut self,
        name: &str,
        tier: &Tier,
        old: Option<&Arc<Plan>>,
    ) -> Result<Arc<Plan>, Error> {
        ScriptPolicy::of(tier.policy())?;
        if let Some(old) = old {
            self.0.carries(old.policy, tier.policy())?;
        }
        Ok(Arc::new(Plan {
            policy: tier.policy(),
            tier: Some(name.into()),
            block_when_limited: tier.block_when_limited.map(crate::clock::nanos),
            is_per_tier: self.1,
        }))
    }
    fn own_policy(&mut self, policy: Policy, _: Option<&Arc<Plan>>) -> Result<Arc<Plan>, Error> {
        Ok(Arc::new(Plan {
            policy,
            tier: Some(OWN_POLICY_TIER.into()),
            block_when_limited: None,
            is_per_tier: self.1,
        }))
    }
}

/// [`TieredLimiter`] with its counts on a server. Clones are cheap and share their state.
///
/// ```no_run
/// use dripgate::fleet::{RedisStore, RedisTieredLimiter};
/// use dripgate::{Policy, Tiers};
///
/// # async fn run(store: RedisStore) -> Result<(), dripgate::Error> {
/// let mut tiers = Tiers::new("free", "60/min".parse::<Policy>()?);
/// tiers.set_tier_policy("paid", "100/s".parse()?).assign("alice", "paid");
/// let limiter = RedisTieredLimiter::<str>::new(&store, "api", tiers)?;
///
/// assert_eq!(limiter.check("alice").await.remaining(), 99);
/// assert_eq!(limiter.in_tier("paid").check("carol").await.remaining(), 99);
/// # Ok(())
/// # }
/// ```
///
/// Each instance holds its own copy of the tiers. A tier's table settings apply to its local
/// share. `blocked` never asks the server, and `unlimited` asks only about blocks.
pub struct RedisTieredLimiter<K: ToOwned + ?Sized> {
    pub(super) context: Arc<LimiterContext>,
    pub(super) routes: Arc<ArcSwap<FleetRoutes<K>>>,
    /// Whatever the tiers say.
    keep_usage: bool,
    /// Routes that a call was still reading when they were replaced, for a later update to free.
    /// Locked by updates only.
    retired: Arc<Mutex<Vec<Arc<FleetRoutes<K>>>>>,
}

type FleetRoutes<K> = Routes<<K as ToOwned>::Owned, Plan>;

impl<K> RedisBuilder<RedisTieredLimiter<K>, Tiers<K::Owned>>
where
    K: ToOwned<Owned: Hash + Eq + Clone> + Hash + Eq + ?Sized,
{
    /// Makes what a key has used follow it through every change of tiers, as
    /// [`TieredBuilder::keep_usage`](crate::TieredBuilder::keep_usage) does, and as
    /// `keep_usage = true` does in a file.
    ///
    /// The server then keeps no count for each tier. So usage also follows a restart with another
    /// file and a tier that the caller names, and instances need not agree on when a key moves.
    pub fn keep_usage(mut self) -> Self {
        self.keep_usage = true;
        self
    }

    /// Makes the limiter, without a round trip. Fails on a bad setting, a name that is no tier's,
    /// or a policy that the server's scripts cannot keep exactly.
    pub fn build(self) -> Result<RedisTieredLimiter<K>, Error> {
        let keep_usage = self.keep_usage;
        let (context, tiers) = self.finish()?;
        context.add_shapes(tiers.iter().map(|(name, tier)| (Some(name), tier.policy())));
        let mut plans = Plans(IfIncompatible::Fail, !(keep_usage || tiers.keep_usage));
        let routes = Routes::plan(tiers, &context.hasher, None, &mut plans)?;
        let (routes, retired) = (ArcSwap::from_pointee(routes).into(), Arc::default());
        Ok(RedisTieredLimiter { context: heartbeat::start(context), routes, keep_usage, retired })
    }
}

impl<K> RedisTieredLimiter<K>
where
    K: ToOwned<Owned: Hash + Eq + Clone> + StableKey + Hash + Eq + ?Sized,
{
    /// A limiter with the builder's defaults.
    pub fn new(
        store: &RedisStore,
        name: impl Into<String>,
        tiers: Tiers<K::Owned>,
    ) -> Result<Self, Error> {
        Self::builder(store, name, tiers).build()
    }

    /// Starts a limiter with other settings. Limiters share counts exactly when they share `name`.
    pub fn builder(
        store: &RedisStore,
        name: impl Into<String>,
        tiers: Tiers<K::Owned>,
    ) -> RedisBuilder<Self, Tiers<K::Owned>> {
        RedisBuilder::new(store, name.into(), tiers)
    }

    operations!();

    /// This key's limit, to check together with others in [`check_all`](crate::fleet::check_all).
    pub fn limit(&self, key: &K) -> RedisLimit<'_> {
        RedisLimit::new(self.name(), self.key_limit(key))
    }

    /// The same calls, in a tier that the caller chooses, as in [`TieredLimiter::in_tier`].
    pub fn in_tier<'t>(&self, tier: &'t str) -> RedisInTier<'_, 't, K> {
        RedisInTier { limiter: self, tier }
    }

    /// The same calls under `policy`, as in [`RedisLimiter::under`](super::RedisLimiter::under).
    pub fn under(&self, policy: Policy) -> RedisUnder<'_, K> {
        RedisUnder::new(&self.context, Plan { tier: Some(OWN_POLICY_TIER.into()), ..policy.into() })
    }

    /// A copy of the tiers in force.
    pub fn tiers(&self) -> Tiers<K::Owned> {
        self.routes.load_full().config()
    }

    /// Puts `tiers` in force in this instance, as
    /// [`TieredLimiter::set_tiers`](crate::TieredLimiter::set_tiers) does.
    pub fn set_tiers(&self, tiers: Tiers<K::Owned>) -> Result<(), Error> {
        self.prepare(IfIncompatible::Fail, |_| tiers).map(|commit| commit())
    }

    /// [`set_tiers`](Self::set_tiers) on an edited copy of the tiers in force, with no other
    /// update in between.
    pub fn update_tiers(&self, edit: impl FnOnce(&mut Tiers<K::Owned>)) -> Result<(), Error> {
        self.prepare(IfIncompatible::Fail, |it| {
            let mut t = it.config();
            edit(&mut t);
            t
        })
        .map(|commit| commit())
    }

    /// [`set_tiers`](Self::set_tiers), but a tier may change its shape. Its keys then start afresh.
    pub fn replace_tiers(&self, tiers: Tiers<K::Owned>) -> Result<(), Error> {
        self.prepare(IfIncompatible::Reset, |_| tiers).map(|commit| commit())
    }

    /// [`set_tiers`](Self::set_tiers), to be done together with other limiters' by
    /// [`set_all_tiers`](crate::set_all_tiers).
    pub fn stage_tiers(&self, tiers: Tiers<K::Owned>) -> StagedTiers<'_> {
        let address = Arc::as_ptr(&self.context).addr();
        StagedTiers::new(address, self.name(), || self.prepare(IfIncompatible::Fail, |_| tiers))
    }

    fn prepare(
        &self,
        i: IfIncompatible,
        next: impl FnOnce(&FleetRoutes<K>) -> Tiers<K::Owned>,
    ) -> Result<Box<dyn FnOnce() + '_>, Error> {
        let (lock, old) = (unpoisoned(self.retired.lock()), self.routes.load_full());
        let tiers = next(&old);
        self.context.add_shapes(tiers.iter().map(|(name, tier)| (Some(name), tier.policy())));
        let mut plans = Plans(i, !(self.keep_usage || tiers.keep_usage));
        let new = Routes::plan(tiers, &self.context.hasher, Some(&old), &mut plans)?;
        Ok(Box::new(move || {
            for key in old.listed_keys().chain(new.listed_keys()) {
                self.key_limit(std::borrow::Borrow::borrow(key)).take_over_from_tier();
            }
            self.routes.store(Arc::new(new));
            drop(lock)
        }))
    }

    /// See [`RedisLimiter::instances`](super::RedisLimiter::instances).
    pub fn instances(&self) -> u32 {
        self.context.instances() as u32
    }

    /// Changes [`instances`](RedisBuilder::instances). Fails on 0.
    pub fn set_instances(&self, instances: u32) -> Result<(), Error> {
        self.context.set_instances(instances)
    }

    /// Whether the key is assigned a tier or a policy, instead of falling to the default.
    pub fn is_assigned(&self, key: &K) -> bool {
        self.routes.load().listed(self.context.hasher.hash_one(key), key).is_some()
    }

    /// The policy in force for the key.
    pub fn policy(&self, key: &K) -> Policy {
        self.key_limit(key).policy()
    }

    /// The name given to the builder.
    pub fn name(&self) -> &str {
        &self.context.name
    }

    /// Moves what the key has used from one tier to another, as [`TieredLimiter::move_key`] does.
    /// Every instance may call it. Fails on a name that is no tier's, or if the server is away.
    pub async fn move_key(&self, key: &K, from: &str, to: &str) -> Result<(), Error> {
        [from, to].into_iter().try_for_each(|name| self.routes.load().tier(name).map(drop))?;
        let [old, new] = [from, to].map(|tier| self.key_limit_in(Some(tier), key));
        // A policy of its own takes the place of both.
        if old.plan == new.plan {
            return Ok(());
        }
        new.move_from(&old).await
    }

    #[cfg(feature = "tower")]
    pub(super) fn context(&self) -> &Arc<LimiterContext> {
        &self.context
    }

    fn key_limit(&self, key: &K) -> KeyLimit {
        self.key_limit_in(None, key)
    }

    pub(super) fn key_limit_in(&self, tier: Option<&str>, key: &K) -> KeyLimit {
        let (routes, hash) = (self.routes.load(), self.context.hasher.hash_one(key));
        KeyLimit::new(
            &self.context,
            Plan::clone(routes.choose(routes.listed(hash, key), tier)),
            key,
        )
    }

    /// A key's lease depends on its tier, so its `KeyLimit` looks for it.
    fn leased(&self, _: &K, _: u64) -> Option<Decision> {
        None
    }
}

/// A [`RedisTieredLimiter`] with the tier chosen by the caller, from
/// [`RedisTieredLimiter::in_tier`].
pub struct RedisInTier<'a, 't, K: ToOwned + ?Sized> {
    limiter: &'a RedisTieredLimiter<K>,
    tier: &'t str,
}

impl<'a, K> RedisInTier<'a, '_, K>
where
    K: ToOwned<Owned: Hash + Eq + Clone> + StableKey + Hash + Eq + ?Sized,
{
    operations!();

    /// This key's limit, to check together with others in [`check_all`](crate::fleet::check_all).
    pub fn limit(&self, key: &K) -> RedisLimit<'a> {
        RedisLimit::new(self.limiter.name(), self.key_limit(key))
    }

    pub(super) fn key_limit(&self, key: &K) -> KeyLimit {
        self.limiter.key_limit_in(Some(self.tier), key)
    }

    fn leased(&self, key: &K, cost: u64) -> Option<Decision> {
        self.limiter.leased(key, cost)
    }
}

impl<K: ToOwned + ?Sized> Clone for RedisTieredLimiter<K> {
    fn clone(&self) -> Self {
        Self {
            context: self.context.clone(),
            routes: self.routes.clone(),
            keep_usage: self.keep_usage,
            retired: self.retired.clone(),
        }
    }
}

impl<K: ToOwned + ?Sized> fmt::Debug for RedisTieredLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisTieredLimiter")
            .field("name", &self.context.name)
            .finish_non_exhaustive()
    }
}

impl<K: ToOwned + ?Sized> fmt::Debug for RedisInTier<'_, '_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisInTier").field("tier", &self.tier).finish_non_exhaustive()
    }
}
