//! One shared limit for each key.

use std::fmt;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::builder::RedisBuilder;
use super::context::{LimiterContext, WhenAway};
use super::group::RedisLimit;
use super::key_limit::KeyLimit;
use super::local::Local;
use super::operations::operations;
use super::plan::Plan;
use super::receipt::RedisReceipt;
use super::wait::RedisWait;
use crate::decision::Decision;
use crate::error::Error;
use crate::fleet::StableKey;
use crate::fleet::redis::connection::RedisStore;
use crate::fleet::redis::wire::ScriptPolicy;
use crate::policy::Policy;
use crate::sync::unpoisoned;
use crate::{Limiter, Under, WhenFull};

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
/// decided as [`Limiter`] would decide it, on the server's clock and to the microsecond. A check
/// never fails: if the server is away, a [fallback](super::WhenAway) decides.
///
/// For one limit over all callers, use the key `()`.
pub struct RedisLimiter<K: ?Sized> {
    state: Arc<KeyedState>,
    pub(super) local: Limiter<K>,
}

struct KeyedState {
    context: Arc<LimiterContext>,
    /// The policy's salt and burst, for the leased path. Relaxed: a call that races a change may
    /// spend the old policy's lease.
    salt: AtomicU64,
    burst: AtomicU64,
    /// Locked by changes only.
    changing: Mutex<()>,
}

impl KeyedState {
    /// Follows a change of the local limiter's policy.
    fn publish(&self) {
        let plan @ Plan { policy, .. } = &self.context.local.plan(0, None);
        let salt = self.context.leases.as_ref().map_or(0, |leases| leases.salt(plan));
        self.context.add_shapes([(None, *policy)].into_iter());
        self.salt.store(salt, Ordering::Relaxed);
        self.burst.store(policy.burst(), Ordering::Relaxed);
    }
}

impl<K: ?Sized> RedisBuilder<RedisLimiter<K>, Policy> {
    /// What happens to a new key, while the server is away, when the local share has no room.
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.when_full = when_full;
        self
    }

    /// Makes the limiter, without a round trip. Fails on a bad setting, or a policy that the
    /// server's scripts cannot keep exactly.
    pub fn build(self) -> Result<RedisLimiter<K>, Error> {
        ScriptPolicy::of(self.limits)?;
        let mut local = Limiter::builder(self.limits).name(&self.name).when_full(self.when_full);
        if let Some(max_keys) = self.max_keys.filter(|_| self.when_away != WhenAway::Refuse) {
            local = local.max_keys(max_keys);
        }
        let local = local.clock(self.store.context().clock.clone()).build()?;
        let context = self.finish(Local::plain(&local, self.block_when_limited))?;
        let (salt, burst, changing) = Default::default();
        let state = KeyedState { context, salt, burst, changing };
        state.publish();
        Ok(RedisLimiter { state: state.into(), local })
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
        self.local.policy()
    }

    /// Changes the policy in this instance, as [`Limiter::set_policy`] does: what has been used
    /// carries over. Each instance makes its own change, and they may disagree meanwhile.
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        self.change(policy, || self.local.set_policy(policy))
    }

    /// Changes to any policy. Keys start afresh if their usage cannot carry over. If it can, they
    /// keep it, since other instances count on it too.
    pub fn replace_policy(&self, policy: Policy) -> Result<(), Error> {
        self.change(policy, || {
            self.local.set_policy(policy).or_else(|_| self.local.replace_policy(policy))
        })
    }

    /// The same calls under `policy`, as in [`Limiter::under`]: for a plan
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
    /// If the server's scripts cannot keep `policy` exactly, the [fallback](super::WhenAway)
    /// decides, and [`RedisStore::last_error`] says why.
    pub fn under(&self, policy: Policy) -> Under<'_, Self> {
        Under { limiter: self, limit: policy }
    }

    /// The number of instances that share the limit: the one that was
    /// [given](RedisBuilder::instances), or else the one last learned from the server.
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
        change_local: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _changing = unpoisoned(self.state.changing.lock());
        let (from, to) = (ScriptPolicy::of(self.policy())?, ScriptPolicy::of(policy)?);
        change_local()?;
        if let Some((from, to)) = from.zip(to) {
            self.state.context.note_rate_change(from, to);
        }
        self.state.publish();
        Ok(())
    }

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
        KeyLimit::new(self.context(), key, |hash| self.context().local.plan(hash, None))
    }

    #[inline(always)]
    fn leased(&self, key: &K, cost: u64) -> Option<Decision> {
        let KeyedState { context, salt, burst, .. } = &*self.state;
        let (salt, burst) = (salt.load(Ordering::Relaxed), burst.load(Ordering::Relaxed));
        Some(context.traced(None, context.spend_lease(key, salt, burst, cost)?))
    }
}

impl<K: ?Sized> Clone for RedisLimiter<K> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), local: self.local.clone() }
    }
}

impl<K: ?Sized> fmt::Debug for RedisLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limiter = f.debug_struct("RedisLimiter");
        limiter.field("name", &self.name()).field("policy", &self.policy()).finish_non_exhaustive()
    }
}
