//! Shared limits that differ by key.

use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use super::builder::{Common, local_share};
use super::names::Tag;
use super::operations::operations;
use super::script::Ask;
use super::target::Target;
use super::{RedisBuilder, RedisLimit, RedisReceipt, RedisStore, WhenAway};
use crate::decision::Decision;
use crate::error::Error;
use crate::fleet::StableKey;
use crate::policy::Policy;
use crate::sync::unpoisoned;
use crate::tiers::{Tier, TieredLimiter, Tiers};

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
/// share. `unlimited` and `blocked` never ask the server.
pub struct RedisTieredLimiter<K: ToOwned + ?Sized> {
    pub(super) common: Arc<Common>,
    /// Finds each key's tier and policy. It is never charged, so its tables are tiny.
    pub(super) whole: TieredLimiter<K>,
    pub(super) local: TieredLimiter<K>,
    /// Locked by updates only.
    config: Arc<Mutex<Config<K::Owned>>>,
}

struct Config<O> {
    tiers: Tiers<O>,
    instances: u32,
}

fn without_tables<O: Hash + Eq + Clone>(tiers: &Tiers<O>) -> Tiers<O> {
    let mut bare = tiers.clone();
    for (name, tier) in tiers.iter() {
        bare.set_tier(name, Tier::new(tier.policy()).max_keys(1));
    }
    bare
}

impl<O: Hash + Eq + Clone> Config<O> {
    fn local_tiers(&self, when_away: WhenAway) -> Result<Tiers<O>, Error> {
        let shares = self.tiers.map_policies(|policy| local_share(policy, self.instances))?;
        Ok(if when_away == WhenAway::LocalShare { shares } else { without_tables(&shares) })
    }
}

impl<K> RedisBuilder<RedisTieredLimiter<K>, Tiers<K::Owned>>
where
    K: ToOwned<Owned: Hash + Eq + Clone> + Hash + Eq + ?Sized,
{
    /// Makes the limiter, without a round trip. Fails on a bad setting, a name that is no tier's,
    /// or a policy that the server's scripts cannot keep exactly.
    pub fn build(self) -> Result<RedisTieredLimiter<K>, Error> {
        let (common, tiers, instances) = self.finish()?;
        let config = Config { tiers, instances };
        let build = |tiers| {
            let clock = common.store.settings().clock.clone();
            TieredLimiter::builder(tiers).name(&common.name).clock(clock).build()
        };
        let whole = build(without_tables(&config.tiers))?;
        let local = build(config.local_tiers(common.when_away)?)?;
        Ok(RedisTieredLimiter {
            common: common.into(),
            whole,
            local,
            config: Arc::new(config.into()),
        })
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

    /// This key's limit, to check together with others in [`check_all`](super::check_all).
    pub fn limit(&self, key: &K) -> RedisLimit<'_> {
        RedisLimit::new(self.name(), self.target(key))
    }

    /// The same calls, in a tier that the caller chooses, as in [`TieredLimiter::in_tier`].
    pub fn in_tier<'t>(&self, tier: &'t str) -> RedisInTier<'_, 't, K> {
        RedisInTier { limiter: self, tier }
    }

    /// Whether the key is assigned a tier or a policy, instead of falling to the default.
    pub fn is_assigned(&self, key: &K) -> bool {
        self.whole.is_assigned(key)
    }

    /// The policy in force for the key.
    pub fn policy(&self, key: &K) -> Policy {
        self.whole.policy(key)
    }

    /// The name given to the builder.
    pub fn name(&self) -> &str {
        &self.common.name
    }

    /// A copy of the tiers in force.
    pub fn tiers(&self) -> Tiers<K::Owned> {
        unpoisoned(self.config.lock()).tiers.clone()
    }

    /// Puts `tiers` in force in this instance, as [`TieredLimiter::set_tiers`] does. A key's usage
    /// stays in the tier where it was charged, until it has recovered.
    pub fn set_tiers(&self, tiers: Tiers<K::Owned>) -> Result<(), Error> {
        self.update(TieredLimiter::set_tiers, |_| tiers)
    }

    /// [`set_tiers`](Self::set_tiers) on an edited copy of the tiers in force, with no other
    /// update in between.
    pub fn update_tiers(&self, edit: impl FnOnce(&mut Tiers<K::Owned>)) -> Result<(), Error> {
        self.update(TieredLimiter::set_tiers, |current| {
            let mut tiers = current.clone();
            edit(&mut tiers);
            tiers
        })
    }

    /// [`set_tiers`](Self::set_tiers), but the tiers and keys whose usage cannot carry over start
    /// afresh instead of failing it.
    pub fn replace_tiers(&self, tiers: Tiers<K::Owned>) -> Result<(), Error> {
        self.update(TieredLimiter::replace_tiers, |_| tiers)
    }

    /// Changes [`instances`](RedisBuilder::instances). Fails on 0.
    pub fn set_instances(&self, instances: u32) -> Result<(), Error> {
        let mut config = unpoisoned(self.config.lock());
        let next = Config { tiers: config.tiers.clone(), instances };
        self.local.set_tiers(next.local_tiers(self.common.when_away)?)?;
        *config = next;
        Ok(())
    }

    fn update(
        &self,
        apply: impl FnOnce(&TieredLimiter<K>, Tiers<K::Owned>) -> Result<(), Error>,
        next: impl FnOnce(&Tiers<K::Owned>) -> Tiers<K::Owned>,
    ) -> Result<(), Error> {
        let mut config = unpoisoned(self.config.lock());
        let next = Config { tiers: next(&config.tiers), instances: config.instances };
        let shares = next.local_tiers(self.common.when_away)?;
        apply(&self.whole, without_tables(&next.tiers))?;
        if let Err(error) = self.local.replace_tiers(shares) {
            self.whole.replace_tiers(without_tables(&config.tiers))?;
            return Err(error);
        }
        self.common.mark_change();
        *config = next;
        Ok(())
    }

    pub(super) fn target(&self, key: &K) -> Target {
        Target::new(&self.common, &self.whole.limit(key), &self.local.limit(key), Tag::of(key))
    }

    /// A key's lease depends on its tier, so its target looks for it.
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

    /// This key's limit, to check together with others in [`check_all`](super::check_all).
    pub fn limit(&self, key: &K) -> RedisLimit<'a> {
        RedisLimit::new(self.limiter.name(), self.target(key))
    }

    pub(super) fn target(&self, key: &K) -> Target {
        let RedisTieredLimiter { common, whole, local, .. } = self.limiter;
        let [whole, local] = [whole, local].map(|limiter| limiter.in_tier(self.tier).limit(key));
        Target::new(common, &whole, &local, Tag::of(key))
    }

    fn leased(&self, key: &K, cost: u64) -> Option<Decision> {
        self.limiter.leased(key, cost)
    }
}

impl<K: ToOwned + ?Sized> Clone for RedisTieredLimiter<K> {
    fn clone(&self) -> Self {
        Self {
            common: self.common.clone(),
            whole: self.whole.clone(),
            local: self.local.clone(),
            config: self.config.clone(),
        }
    }
}

impl<K: ToOwned + ?Sized> fmt::Debug for RedisTieredLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisTieredLimiter")
            .field("name", &self.common.name)
            .finish_non_exhaustive()
    }
}

impl<K: ToOwned + ?Sized> fmt::Debug for RedisInTier<'_, '_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisInTier").field("tier", &self.tier).finish_non_exhaustive()
    }
}
