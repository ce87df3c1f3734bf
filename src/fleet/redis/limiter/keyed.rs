//! One shared limit for each key.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;

use super::builder::RedisBuilder;
use super::context::LimiterContext;
use super::group::RedisLimit;
use super::heartbeat;
use super::key_limit::KeyLimit;
use super::operations::operations;
use super::receipt::RedisReceipt;
use super::under::RedisUnder;
use super::wait::RedisWait;
use crate::decision::Decision;
use crate::error::Error;
use crate::fleet::StableKey;
use crate::fleet::redis::connection::RedisStore;
use crate::fleet::redis::wire::ScriptPolicy;
use crate::policy::Policy;
use crate::sync::unpoisoned;

/// One limit for each key, shared by every instance that gives it the same server and name.
/// Clones are cheap and share their state.
///
/// ```no_run
/// use dripgate::fleet::{RedisLimiter, RedisStore};
///
/// # async fn run() -> Result<(), dripgate::Error> {
/// let store = RedisStore::connect("redis://127.0.0.1:6379").await?;
/// let limiter = RedisLimiter::<str>::new(&store, "api", "100/min".parse()?)?;
///
/// if limiter.check("alice").await.is_allowed() {
///     // Serve the request.
/// }
/// # Ok(())
/// # }
/// ```
///
/// A call takes one round trip, unless the limiter is [leased](RedisBuilder::leased), and is
/// decided as [`Limiter`](crate::Limiter) would decide it, on the server's clock and to the microsecond. A check
/// never fails: if the server is away, a [fallback](super::WhenAway) decides.
///
/// For one limit over all callers, use the key `()`.
pub struct RedisLimiter<K: ?Sized> {
    state: Arc<KeyedState>,
    key: PhantomData<fn() -> K>,
}

struct KeyedState {
    context: Arc<LimiterContext>,
    policy: ArcSwap<Policy>,
    /// The policy's salt and burst, for the leased path. Relaxed: a call that races a change may
    /// spend the old policy's lease.
    salt: AtomicU64,
    burst: AtomicU64,
    /// Locked by changes only.
    changing: Mutex<()>,
}

impl KeyedState {
    fn publish(&self, policy: Policy) {
        let salt = self.context.leases.as_ref().map_or(0, |leases| leases.salt(&policy.into()));
        self.context.add_shapes([(None, policy)].into_iter());
        self.policy.store(policy.into());
        self.salt.store(salt, Ordering::Relaxed);
        self.burst.store(policy.burst(), Ordering::Relaxed);
    }
}

impl<K: ?Sized> RedisBuilder<RedisLimiter<K>, Policy> {
    /// Makes the limiter, without a round trip. Fails on a bad setting, or a policy that the
    /// server's scripts cannot keep exactly.
    pub fn build(self) -> Result<RedisLimiter<K>, Error> {
        let (context, policy) = self.finish()?;
        ScriptPolicy::of(policy)?;
        let (context, (salt, burst, changing)) = (heartbeat::start(context), Default::default());
        let state =
            KeyedState { context, policy: ArcSwap::from_pointee(policy), salt, burst, changing };
        state.publish(policy);
        Ok(RedisLimiter { state: state.into(), key: PhantomData })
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
        &self.state.context.name
    }

    /// The policy in force in this instance.
    pub fn policy(&self) -> Policy {
        **self.state.policy.load()
    }

    /// Changes the policy in this instance, as [`Limiter::set_policy`](crate::Limiter::set_policy) does: what has been used
    /// carries over. Each instance makes its own change, and they may disagree meanwhile.
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        self.change(policy, |old| old.must_carry_over_to(&policy))
    }

    /// Changes to any policy. Keys start afresh if their usage cannot carry over. If it can, they
    /// keep it, since other instances count on it too.
    pub fn replace_policy(&self, policy: Policy) -> Result<(), Error> {
        self.change(policy, |_| Ok(()))
    }

    /// The same calls under `policy`, as in [`Limiter::under`](crate::Limiter::under): for a plan
    /// that comes with the request.
    ///
    /// ```no_run
    /// # async fn run(limiter: dripgate::fleet::RedisLimiter<str>) -> Result<(), dripgate::Error> {
    /// limiter.under("100k/day".parse()?).check_n("alice", 90_000).await;
    /// assert!(limiter.under("105k/day".parse()?).peek("alice").await.remaining() >= 15_000);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// A key has one count for each shape of policy, so two buckets on one key share a debt. For
    /// separate budgets, use two limiters or two keys.
    ///
    /// If the server's scripts cannot keep `policy` exactly, the [fallback](super::WhenAway) decides,
    /// and [`RedisStore::last_error`] says why.
    pub fn under(&self, policy: Policy) -> RedisUnder<'_, K> {
        RedisUnder::new(&self.state.context, policy.into())
    }

    /// The number of instances that share the limit: the one that was [given](RedisBuilder::instances),
    /// or else the one last learned from the server.
    pub fn instances(&self) -> u32 {
        self.state.context.instances() as u32
    }

    /// Changes [`instances`](RedisBuilder::instances). Fails on 0.
    pub fn set_instances(&self, instances: u32) -> Result<(), Error> {
        self.state.context.set_instances(instances)
    }

    fn change(
        &self,
        policy: Policy,
        allow: impl FnOnce(Policy) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _changing = unpoisoned(self.state.changing.lock());
        allow(self.policy())?;
        if let Some((from, to)) = ScriptPolicy::of(self.policy())?.zip(ScriptPolicy::of(policy)?) {
            self.state.context.note_rate_change(from, to);
        }
        self.state.publish(policy);
        Ok(())
    }

    #[cfg(feature = "tower")]
    pub(super) fn context(&self) -> &Arc<LimiterContext> {
        &self.state.context
    }
}

impl<K: StableKey + Hash + ?Sized> RedisLimiter<K> {
    operations!();

    /// This key's limit, to check together with others in [`check_all`](super::check_all).
    pub fn limit(&self, key: &K) -> RedisLimit<'_> {
        RedisLimit::new(self.name(), self.key_limit(key))
    }

    pub(super) fn key_limit(&self, key: &K) -> KeyLimit {
        KeyLimit::new(&self.state.context, self.policy().into(), key)
    }

    #[inline(always)]
    fn leased(&self, key: &K, cost: u64) -> Option<Decision> {
        let KeyedState { context, salt, burst, .. } = &*self.state;
        context.spend_lease(key, salt.load(Ordering::Relaxed), burst.load(Ordering::Relaxed), cost)
    }
}

impl<K: ?Sized> Clone for RedisLimiter<K> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), key: PhantomData }
    }
}

impl<K: ?Sized> fmt::Debug for RedisLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limiter = f.debug_struct("RedisLimiter");
        limiter.field("name", &self.name()).field("policy", &self.policy()).finish_non_exhaustive()
    }
}
