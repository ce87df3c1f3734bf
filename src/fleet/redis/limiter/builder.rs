//! The settings that plain and tiered Redis limiters share.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::context::{LimiterContext, WhenAway};
use super::heartbeat;
use super::known_blocks::KnownBlocks;
use super::lease::{Leases, MOST_STOCK};
use super::local::Local;
use super::unsent::Unsent;
use crate::WhenFull;
use crate::error::{Error, ErrorKind};
use crate::fleet::redis::connection::RedisStore;
use crate::fleet::redis::wire::names::limiter_name;

const LONGEST_NAME: usize = 200;

/// Builds an `L` from its policy or tiers `P`: a [`RedisLimiter`](super::RedisLimiter) or a
/// [`RedisTieredLimiter`](super::RedisTieredLimiter).
#[must_use = "a builder does nothing until `build`"]
pub struct RedisBuilder<L, P> {
    pub(super) store: RedisStore,
    pub(super) name: String,
    pub(super) limits: P,
    pub(super) when_away: WhenAway,
    instances: Option<u32>,
    lease_size: Option<u64>,
    pub(super) block_when_limited: Duration,
    pub(super) max_keys: Option<usize>,
    /// For a plain limiter. A tier has its own.
    pub(super) when_full: WhenFull,
    /// For a tiered limiter.
    pub(super) keep_usage: bool,
    builds: PhantomData<fn() -> L>,
}

impl<L, P> RedisBuilder<L, P> {
    pub(super) fn new(store: &RedisStore, name: String, limits: P) -> Self {
        Self {
            store: store.clone(),
            name,
            limits,
            when_away: WhenAway::default(),
            instances: None,
            lease_size: None,
            block_when_limited: Duration::ZERO,
            max_keys: None,
            when_full: WhenFull::default(),
            keep_usage: false,
            builds: PhantomData,
        }
    }

    /// What decides a call while the server is away.
    pub fn when_away(self, when_away: WhenAway) -> Self {
        Self { when_away, ..self }
    }

    /// How many instances share the limit, in place of the number that the limiter learns from the
    /// server. It sizes the local share and caps a lease.
    ///
    /// Set it if an instance may start while the server is away, since until the server has
    /// answered, an instance takes itself to be the only one.
    pub fn instances(self, instances: u32) -> Self {
        Self { instances: Some(instances), ..self }
    }

    /// Takes up to `size` tokens from the server at a time and spends them in this process, and
    /// remembers a refusal until its retry time. A busy key then seldom waits for the network.
    ///
    /// Every token spent was first admitted by the server, so the long-run rate holds. But with
    /// `n` instances, any span of time can see up to `n * (size - 1)` more than the policy alone
    /// allows, and as many can sit idle while other instances are refused. A refund of tokens that
    /// came from a lease returns to the stock, and adds to that bound until it is spent again.
    ///
    /// An admitted decision's `remaining` is this instance's stock, its `used` is what the server
    /// last said less that stock, and its times are zero. A
    /// leaky bucket is never leased, since a lease would undo its pacing.
    pub fn leased(self, size: u64) -> Self {
        Self { lease_size: Some(size), ..self }
    }

    /// [Blocks](super::RedisLimiter::block_for) a key for `length` when a call is refused for being
    /// over the limit, as [`Builder::block_when_limited`](crate::Builder::block_when_limited) does.
    /// A tier's [own setting](crate::Tier::block_when_limited) takes its place.
    pub fn block_when_limited(self, length: Duration) -> Self {
        Self { block_when_limited: length, ..self }
    }

    /// Fixes how many keys this process keeps leases, blocks and a local share for. By default
    /// those tables grow as needed. A tier sizes its own share.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys: Some(max_keys), ..self }
    }

    pub(super) fn finish(&self, local: Local) -> Result<Arc<LimiterContext>, Error> {
        let Self { ref store, ref name, when_away, lease_size, max_keys, .. } = *self;
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidConfig, message));
        if name.is_empty() || name.len() > LONGEST_NAME {
            return invalid(format!(
                "a Redis limiter's name must be 1 to {LONGEST_NAME} bytes, such as `api`"
            ));
        } else if lease_size.is_some_and(|size| !(1..=MOST_STOCK).contains(&size)) {
            return invalid(format!(
                "a leased block of tokens must be 1 to {MOST_STOCK}, such as 100"
            ));
        } else if max_keys == Some(0) {
            return invalid("max_keys must be at least 1, such as 100000".into());
        }
        let (clock, prefix) = (&store.context().clock, &store.context().prefix);
        let context = LimiterContext {
            local,
            leases: lease_size
                .map(|size| Leases::new(size, max_keys, clock.clone()))
                .transpose()?,
            blocks: KnownBlocks::new(max_keys, clock.clone(), limiter_name(prefix, name, "block")),
            unsent: Unsent::new(max_keys),
            queues: Default::default(),
            server_lead: 0.into(),
            given_instances: 0.into(),
            learned_instances: 1.into(),
            known_shapes: Default::default(),
            rate_changes: Default::default(),
            store: store.clone(),
            name: name.clone(),
            when_away,
        };
        if let Some(instances) = self.instances {
            context.set_instances(instances)?;
        }
        Ok(heartbeat::start(context))
    }
}

impl<L, P: fmt::Debug> fmt::Debug for RedisBuilder<L, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBuilder")
            .field("name", &self.name)
            .field("limits", &self.limits)
            .field("when_away", &self.when_away)
            .field("instances", &self.instances)
            .field("lease_size", &self.lease_size)
            .finish_non_exhaustive()
    }
}
