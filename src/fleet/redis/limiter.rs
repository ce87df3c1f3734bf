//! One shared limit for each key.

use std::fmt;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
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
use crate::limiter::{DirectLimiter, Limiter};
use crate::policy::Policy;
use crate::sync::unpoisoned;
use crate::table::WhenFull;

/// One limit for each key, shared by every instance that gives it the same server and name.
/// Clones are cheap and share their state.
///
/// ```no_run
/// use dripgate::fleet::{RedisLimiter, RedisStore};
///
/// # async fn run() -> Result<(), dripgate::Error> {
/// let store = RedisStore::connect("redis://127.0.0.1:6379").await?;
/// let limiter = RedisLimiter::<str>::builder(&store, "api", "100/min".parse()?)
///     .instances(4) // While the server is away, this one admits 25 a minute.
///     .build()?;
///
/// if limiter.check("alice").await.is_allowed() {
///     // Serve the request.
/// }
/// # Ok(())
/// # }
/// ```
///
/// A call takes one round trip, unless the limiter is [leased](RedisBuilder::leased), and is
/// decided as [`Limiter`] would decide it, on the server's clock and to the microsecond. A check
/// never fails: if the server is away, a [fallback](WhenAway) decides.
///
/// For one limit over all callers, use the key `()`.
pub struct RedisLimiter<K: ?Sized> {
    shared: Arc<Shared>,
    pub(super) local: Limiter<K>,
}

struct Shared {
    common: Arc<Common>,
    /// Holds the fleet's policy.
    whole: DirectLimiter,
    /// The policy's salt and burst, for the leased path. Relaxed: a call that races a change may
    /// spend the old policy's lease.
    salt: AtomicU64,
    burst: AtomicU64,
    /// Locked by changes only.
    instances: Mutex<u32>,
}

impl Shared {
    fn publish(&self, policy: Policy) {
        let salt = self.common.leases.as_ref().map_or(0, |leases| leases.salt(None, policy));
        self.salt.store(salt, Ordering::Relaxed);
        self.burst.store(policy.burst(), Ordering::Relaxed);
    }
}

impl<K: ?Sized> RedisBuilder<RedisLimiter<K>, Policy> {
    /// What happens to a new key when the local share has no room.
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.when_full = when_full;
        self
    }

    /// Makes the limiter, without a round trip. Fails on a bad setting, or a policy that the
    /// server's scripts cannot keep exactly.
    pub fn build(self) -> Result<RedisLimiter<K>, Error> {
        let when_full = self.when_full;
        let (common, policy, instances) = self.finish()?;
        let clock = &common.store.settings().clock;
        let max_keys = if common.when_away == WhenAway::LocalShare { common.max_keys } else { 1 };
        let local = Limiter::builder(local_share(policy, instances)?).max_keys(max_keys);
        let local = local.when_full(when_full).name(&common.name).clock(clock.clone()).build()?;
        let whole = DirectLimiter::builder(policy).clock(clock.clone()).build()?;
        let (salt, burst) = Default::default();
        let shared =
            Shared { common: common.into(), whole, salt, burst, instances: instances.into() };
        shared.publish(policy);
        Ok(RedisLimiter { shared: shared.into(), local })
    }
}

impl<K: ?Sized> RedisLimiter<K> {
    /// A limiter with the builder's defaults.
    pub fn new(store: &RedisStore, name: impl Into<String>, policy: Policy) -> Result<Self, Error> {
        Self::builder(store, name, policy).build()
    }

    /// Starts a limiter with other settings. Limiters share counts exactly when they share `name`.
    pub fn builder(
        store: &RedisStore,
        name: impl Into<String>,
        policy: Policy,
    ) -> RedisBuilder<Self, Policy> {
        RedisBuilder::new(store, name.into(), policy)
    }

    /// The name given to the builder.
    pub fn name(&self) -> &str {
        &self.shared.common.name
    }

    /// The policy in force in this instance.
    pub fn policy(&self) -> Policy {
        self.shared.whole.policy()
    }

    /// Changes the policy in this instance, as [`Limiter::set_policy`] does: what has been used
    /// carries over. Each instance makes its own change, and they may disagree meanwhile.
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        self.change(policy, DirectLimiter::set_policy)
    }

    /// Changes to any policy. Keys start afresh if their usage cannot carry over. If it can, they
    /// keep it, since other instances count on it too.
    pub fn replace_policy(&self, policy: Policy) -> Result<(), Error> {
        self.change(policy, DirectLimiter::replace_policy)
    }

    /// Changes [`instances`](RedisBuilder::instances). Fails on 0.
    pub fn set_instances(&self, instances: u32) -> Result<(), Error> {
        let mut current = unpoisoned(self.shared.instances.lock());
        self.local.set_policy(local_share(self.policy(), instances)?)?;
        *current = instances;
        Ok(())
    }

    fn change(
        &self,
        policy: Policy,
        apply: fn(&DirectLimiter, Policy) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Shared { common, whole, instances, .. } = &*self.shared;
        let instances = unpoisoned(instances.lock());
        let (share, before) = (local_share(policy, *instances)?, whole.policy());
        if policy == before {
            return Ok(());
        }
        apply(whole, policy)?;
        if let Err(error) =
            self.local.set_policy(share).or_else(|_| self.local.replace_policy(share))
        {
            whole.replace_policy(before)?;
            return Err(error);
        }
        common.mark_change();
        self.shared.publish(policy);
        Ok(())
    }

    pub(super) fn target_at(&self, local: &crate::Limit<'_>, tag: Tag) -> Target {
        Target::new(&self.shared.common, &self.shared.whole.limit(), local, tag)
    }
}

impl<K: StableKey + Hash + ?Sized> RedisLimiter<K> {
    operations!();

    /// This key's limit, to check together with others in [`check_all`](super::check_all).
    pub fn limit(&self, key: &K) -> RedisLimit<'_> {
        RedisLimit::new(self.name(), self.target(key))
    }

    pub(super) fn target(&self, key: &K) -> Target {
        self.target_at(&self.local.limit(key), Tag::of(key))
    }

    /// The decision, if the key's lease can give it: no lock, allocation or reference count.
    #[inline(always)]
    fn leased(&self, key: &K, cost: u64) -> Option<Decision> {
        let Shared { common, salt, burst, .. } = &*self.shared;
        let leases = common.leases.as_ref()?;
        if cost == 0 || cost > burst.load(Ordering::Relaxed) {
            return None;
        }
        let hash = self.local.limit(key).parts().1 ^ salt.load(Ordering::Relaxed);
        leases.stock.decide(hash, cost, true).map(|(decision, _)| decision)
    }
}

impl<K: ?Sized> Clone for RedisLimiter<K> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), local: self.local.clone() }
    }
}

impl<K: ?Sized> fmt::Debug for RedisLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limiter = f.debug_struct("RedisLimiter");
        limiter.field("name", &self.name()).field("policy", &self.policy()).finish_non_exhaustive()
    }
}
