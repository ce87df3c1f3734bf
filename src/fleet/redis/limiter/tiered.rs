//! Shared limits that differ by key.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use super::builder::RedisBuilder;
use super::context::LimiterContext;
use super::group::RedisLimit;
use super::key_limit::KeyLimit;
use super::local::{IfIncompatible, Local, TierUpdate};
use super::operations::operations;
use super::receipt::RedisReceipt;
use super::wait::RedisWait;
use crate::decision::Decision;
use crate::error::Error;
use crate::fleet::StableKey;
use crate::fleet::redis::connection::RedisStore;
use crate::fleet::redis::wire::ScriptPolicy;
use crate::policy::Policy;
use crate::{StagedTiers, TieredLimiter, Tiers, Under};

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
    context: Arc<LimiterContext>,
    pub(super) local: TieredLimiter<K>,
}

impl<K: ToOwned + ?Sized> RedisTieredLimiter<K> {
    pub(super) fn context(&self) -> &Arc<LimiterContext> {
        &self.context
    }
}

impl<K> RedisBuilder<RedisTieredLimiter<K>, Tiers<K::Owned>>
where
    K: ToOwned<Owned: Hash + Eq + Clone> + Hash + Eq + ?Sized,
{
    /// Makes what a key has used follow it to another tier even if the tiers say
    /// `keep_usage = false`. Otherwise it does so already.
    pub fn keep_usage(mut self) -> Self {
        self.keep_usage = true;
        self
    }

    /// Makes the limiter, without a round trip. Fails on a bad setting, a name that is no tier's,
    /// or a policy that the server's scripts cannot keep exactly.
    pub fn build(self) -> Result<RedisTieredLimiter<K>, Error> {
        self.limits.map_policies(|policy| ScriptPolicy::of(policy).map(|_| policy))?;
        let builder = TieredLimiter::builder(self.limits.clone()).name(&self.name);
        let builder = if self.keep_usage { builder.keep_usage() } else { builder };
        let builder = builder.clock(self.store.context().clock.clone());
        let (lookup, local) = Local::tiered(builder, self.block_when_limited)?;
        let context = self.finish(lookup)?;
        context.add_shapes(self.limits.iter().map(|(name, tier)| (Some(name), tier.policy())));
        Ok(RedisTieredLimiter { context, local })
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

    operations!(credit_any);

    /// This key's limit, to check together with others in [`check_all`](crate::fleet::check_all).
    pub fn limit(&self, key: &K) -> RedisLimit<'_> {
        RedisLimit::new(self.name(), self.key_limit(key))
    }

    /// The same calls, in a tier that the caller chooses, as in [`TieredLimiter::in_tier`].
    pub fn in_tier<'t>(&self, tier: &'t str) -> RedisInTier<'_, 't, K> {
        crate::limiter::report::named_tier(&self.local, tier);
        RedisInTier { limiter: self, tier }
    }

    /// The same calls under `policy`, as in [`RedisLimiter::under`](super::RedisLimiter::under).
    /// A key that has a policy of its own keeps that, so a blocked key stays blocked.
    pub fn under(&self, policy: Policy) -> Under<'_, Self> {
        Under { limiter: self, limit: policy }
    }

    /// A copy of the tiers in force.
    pub fn tiers(&self) -> Tiers<K::Owned> {
        self.local.tiers()
    }

    /// Puts `tiers` in force in this instance, as
    /// [`TieredLimiter::set_tiers`](crate::TieredLimiter::set_tiers) does.
    pub fn set_tiers(&self, tiers: Tiers<K::Owned>) -> Result<(), Error> {
        self.prepare(IfIncompatible::Fail, |_| tiers).map(|commit| commit())
    }

    /// [`set_tiers`](Self::set_tiers) on an edited copy of the tiers in force, with no other
    /// update in between. Assigning a key takes the same time however many are listed.
    pub fn update_tiers(&self, edit: impl FnOnce(&mut Tiers<K::Owned>)) -> Result<(), Error> {
        let prepared = self.prepare(IfIncompatible::Fail, |current| {
            let mut tiers = current.clone();
            edit(&mut tiers);
            tiers
        });
        prepared.map(|commit| commit())
    }

    /// [`set_tiers`](Self::set_tiers), but a tier may change its shape, and its keys then have
    /// another count. `keep_usage` may change too, and each key takes its count along at its next
    /// call.
    pub fn replace_tiers(&self, tiers: Tiers<K::Owned>) -> Result<(), Error> {
        self.prepare(IfIncompatible::Reset, |_| tiers).map(|commit| commit())
    }

    /// [`set_tiers`](Self::set_tiers), to be done together with other limiters' by
    /// [`set_all_tiers`](crate::set_all_tiers).
    pub fn stage_tiers(&self, tiers: Tiers<K::Owned>) -> StagedTiers<'_> {
        let address = Arc::as_ptr(&self.context).addr();
        StagedTiers::new(address, self.name(), || self.prepare(IfIncompatible::Fail, |_| tiers))
    }

    /// Does all that can fail, and returns the rest. No other update begins meanwhile.
    fn prepare(
        &self,
        if_incompatible: IfIncompatible,
        next: impl FnOnce(&Tiers<K::Owned>) -> Tiers<K::Owned>,
    ) -> Result<Box<dyn FnOnce() + '_>, Error> {
        let update = TierUpdate::prepare(&self.local, if_incompatible, next)?;
        let of_tiers = update.tiers().iter().map(|(_, tier)| tier.policy());
        for policy in of_tiers.chain(update.moved_keys().filter_map(|(_, own)| own)) {
            ScriptPolicy::of(policy)?;
        }
        Ok(Box::new(move || {
            self.context
                .add_shapes(update.tiers().iter().map(|(name, tier)| (Some(name), tier.policy())));
            let moved: Vec<_> =
                update.moved_keys().map(|(key, _)| self.key_limit(key.borrow())).collect();
            update.commit();
            moved.into_iter().for_each(KeyLimit::follow_assignment);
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
        self.local.is_assigned(key)
    }

    /// The policy in force for the key.
    pub fn policy(&self, key: &K) -> Policy {
        self.local.policy(key)
    }

    /// The name given to the builder.
    pub fn name(&self) -> &str {
        &self.context.name
    }

    /// Moves what the key has used from one tier to another, as [`TieredLimiter::move_key`] does.
    /// Every instance may call it. Fails on a name that is no tier's, or if the server is away.
    pub async fn move_key(&self, key: &K, from: &str, to: &str) -> Result<(), Error> {
        let tiers = self.tiers();
        [from, to].into_iter().try_for_each(|name| tiers.must_have(name, "the"))?;
        drop(tiers);
        let [old, new] = [from, to].map(|tier| self.key_limit_in(Some(tier), key));
        // A policy of its own takes the place of both.
        if old.plan == new.plan {
            return Ok(());
        }
        new.move_from(&old).await
    }

    fn key_limit(&self, key: &K) -> KeyLimit {
        self.key_limit_in(None, key)
    }

    fn key_limit_in(&self, tier: Option<&str>, key: &K) -> KeyLimit {
        KeyLimit::new(&self.context, key, |hash| self.context.local.plan(hash, tier))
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
        Self { context: self.context.clone(), local: self.local.clone() }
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
