//! The seam between the layer and a limiter.
//!
//! An implementor supplies [`Backend`], an empty `impl KeyedLimiter`, and `From<Itself> for Rule`
//! through [`Rule::by_address`](crate::http::Rule::by_address). A limiter in this process gives a
//! [`Limit`]. One that asks a server gives a future of a [`RemoteDecision`], whose receipt is a
//! [`RemoteReceipt`]. Keys, headers, refusals, shaping and metrics are the layer's work.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::pin::Pin;
use std::sync::Arc;

use super::in_flight::PermitRequest;
use crate::engine::{Choice, Engine, Key, PER_KEY_TIER};
use crate::http::response::status::{LimitStatus, shown_by};
use crate::limiter::hasher::Purpose;
use crate::{AddressKey, Decision, InFlight, Limit, Limiter, Policy, TieredLimiter};

/// A limiter that a [`Rule`](crate::http::Rule) can ask about keys of type `K`. Only this crate's
/// limiters implement it.
pub trait KeyedLimiter<K: ?Sized>: Backend<K> {}

/// Out of reach of other crates, which seals [`KeyedLimiter`].
pub trait Backend<K: ?Sized>: Send + Sync + 'static {
    /// Whether it caps the requests in flight, and so has a limit in place of a policy.
    const IS_IN_FLIGHT: bool = false;

    /// The limiter's name.
    fn name(&self) -> &str;

    /// Prepares the call. It must charge nothing yet: another limit may refuse first.
    fn prepare(&self, request_key: RequestKey<'_, K>, query: LimitQuery<'_>) -> PreparedLimit<'_>;

    /// A short cut for a limiter in this process: lends the key's engine, and returns what `then`
    /// does. On `None` the layer goes on to [`prepare`](Self::prepare).
    #[inline(always)]
    fn with_engine<R>(
        &self,
        _key: &RequestKey<'_, K>,
        _query: &LimitQuery<'_>,
        _then: impl FnOnce(LocalKey<'_>) -> Option<R>,
    ) -> Option<R> {
        None
    }

    /// Whether the key is assigned a tier or a policy.
    fn lists(&self, _key: &K) -> bool {
        false
    }

    /// Reports a tier that the request names and the limiter's tiers lack.
    #[inline(always)]
    fn trace_tier(&self, _tier: &str) {}

    /// What metrics call the limiter.
    #[cfg(feature = "metrics")]
    fn metrics_label(&self) -> Cow<'_, str> {
        self.name().into()
    }

    /// Publishes the use of the limiter's tables, if it has any.
    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {}
}

/// Whom a request is charged to.
#[allow(missing_debug_implementations, reason = "keys may be secrets")]
pub enum RequestKey<'a, K: ?Sized> {
    Key(&'a K),
    /// A fallback key must never share a budget or a tier with any `K`, whatever text a client sends.
    Fallback(FallbackKey),
}

impl<K: Hash + ?Sized> Hash for RequestKey<'_, K> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Key(key) => key.hash(hasher),
            // The text keeps any `K` from feeding the hasher the same words.
            Self::Fallback(key) => ("dripgate fallback key", key).hash(hasher),
        }
    }
}

/// What is charged in place of a key. Saves hold its hash, so the variants keep their order.
#[derive(Clone, Copy, Debug, Hash)]
pub enum FallbackKey {
    Address(AddressKey),
    /// One budget for all requests without a key.
    Shared,
}

/// A key's place in an in-process limiter. Unlike a [`Limit`], it fits in registers and touches
/// no reference count.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "an engine has none")]
pub struct LocalKey<'a> {
    pub(in crate::http) engine: &'a Engine,
    pub(in crate::http) key: Key,
}

impl<'a> LocalKey<'a> {
    #[inline(always)]
    pub(in crate::http) fn status(self, decision: Decision) -> LimitStatus<'a> {
        let (name, tier) = (self.engine.name().into(), self.engine.tier(self.key).map(Cow::from));
        LimitStatus { name, tier, policy: shown_by(self.engine, self.key), decision }
    }
}

/// What a rule asks of its limiter.
#[derive(Clone, Copy, Debug)]
pub struct LimitQuery<'a> {
    /// The tier that the application chose, as for `in_tier`.
    pub tier: Option<&'a str>,
    /// The policy that the application chose, as for `under`. With tiers, it wins over any tier
    /// but not over a key's own policy.
    pub policy: Option<Policy>,
    /// The same for an in-flight limit.
    pub in_flight_limit: Option<u64>,
    /// The request's.
    pub cost: u64,
    /// The rule's own, which is charged instead and never settled.
    pub fixed_cost: Option<u64>,
}

impl LimitQuery<'_> {
    /// `key`, under the query's policy if it has one.
    #[inline(always)]
    pub(super) fn apply_to(&self, key: Key) -> Key {
        self.policy.map_or(key, |policy| Key { choice: Choice::Policy(policy), ..key })
    }
}

#[allow(missing_debug_implementations, reason = "it holds a future")]
#[allow(clippy::large_enum_variant, reason = "the large one must not allocate")]
pub enum PreparedLimit<'a> {
    /// Charged at once, all or nothing with the layer's other in-process limits.
    Local(Limit<'a>),
    /// Polled only once those have admitted the request. A leaky bucket should join its queue:
    /// the layer waits out the decision's delay.
    Remote(PendingDecision),
    /// Taken before the others are charged, and held until the response ends.
    InFlight(PermitRequest<'a>),
}

pub type PendingDecision = Pin<Box<dyn Future<Output = RemoteDecision> + Send>>;

/// What a limiter said, over all its limits.
#[allow(missing_debug_implementations, reason = "it holds a trait object")]
pub struct RemoteDecision {
    /// The limits' decisions as one, as in [`Verdict::decision`](crate::Verdict::decision).
    pub decision: Decision,
    pub statuses: Vec<LimitStatus<'static>>,
    pub receipt: Option<Box<dyn RemoteReceipt>>,
}

/// [`Receipt`](crate::Receipt)'s calls on a charge that a server keeps. They may come from `Drop`
/// or from outside the runtime, so each starts the work and returns. Dropping keeps the charge.
pub trait RemoteReceipt: Send + 'static {
    fn settle(self: Box<Self>, actual: u64);
    fn refund(self: Box<Self>);
    fn cancel(self: Box<Self>);
    /// How many times the request's cost is in the charge.
    fn weight(&self) -> u64;
    /// Starts the automatic block, if there is one and the charge left no room for its like. Gives
    /// its length in nanoseconds.
    fn block_if_spent(&self) -> Option<u64>;
}

impl<K: Hash + ?Sized + 'static> KeyedLimiter<K> for Limiter<K> {}

impl<K: Hash + ?Sized + 'static> Backend<K> for Limiter<K> {
    fn name(&self) -> &str {
        self.name()
    }

    fn prepare(&self, request_key: RequestKey<'_, K>, query: LimitQuery<'_>) -> PreparedLimit<'_> {
        let (engine, key) = locate_untiered(self, &request_key);
        PreparedLimit::Local(Limit::new(engine, query.apply_to(key)))
    }

    #[inline(always)]
    fn with_engine<R>(
        &self,
        request_key: &RequestKey<'_, K>,
        query: &LimitQuery<'_>,
        then: impl FnOnce(LocalKey<'_>) -> Option<R>,
    ) -> Option<R> {
        let (engine, key) = locate_untiered(self, request_key);
        // Apart, so that the usual request copies no policy.
        match query.policy {
            None => then(LocalKey { engine, key }),
            Some(_) => then(LocalKey { engine, key: query.apply_to(key) }),
        }
    }

    #[cfg(feature = "metrics")]
    fn metrics_label(&self) -> Cow<'_, str> {
        self.metrics_label()
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.publish_metrics();
    }
}

impl<K> KeyedLimiter<K> for TieredLimiter<K> where
    K: ToOwned<Owned: Hash + Eq + Clone + Send + Sync> + Hash + Eq + ?Sized + 'static
{
}

impl<K> Backend<K> for TieredLimiter<K>
where
    K: ToOwned<Owned: Hash + Eq + Clone + Send + Sync> + Hash + Eq + ?Sized + 'static,
{
    fn name(&self) -> &str {
        self.name()
    }

    fn prepare(&self, request_key: RequestKey<'_, K>, query: LimitQuery<'_>) -> PreparedLimit<'_> {
        let (engine, key) = locate_under(self, &request_key, &query);
        PreparedLimit::Local(Limit::new(engine, key))
    }

    #[inline]
    fn with_engine<R>(
        &self,
        request_key: &RequestKey<'_, K>,
        query: &LimitQuery<'_>,
        then: impl FnOnce(LocalKey<'_>) -> Option<R>,
    ) -> Option<R> {
        let (engine, key) = locate_under(self, request_key, query);
        then(LocalKey { engine, key })
    }

    fn lists(&self, key: &K) -> bool {
        self.is_assigned(key)
    }

    #[inline(always)]
    fn trace_tier(&self, tier: &str) {
        crate::limiter::report::named_tier(self, tier);
    }

    #[cfg(feature = "metrics")]
    fn metrics_label(&self) -> Cow<'_, str> {
        self.metrics_label()
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.publish_metrics();
    }
}

impl<K: Hash + ?Sized + 'static> KeyedLimiter<K> for InFlight<K> {}

impl<K: Hash + ?Sized + 'static> Backend<K> for InFlight<K> {
    const IS_IN_FLIGHT: bool = true;

    fn name(&self) -> &str {
        self.name()
    }

    fn prepare(&self, request_key: RequestKey<'_, K>, query: LimitQuery<'_>) -> PreparedLimit<'_> {
        let weight = query.fixed_cost.unwrap_or(query.cost);
        let request = self.state.request(request_key, weight, query.in_flight_limit);
        PreparedLimit::InFlight(PermitRequest { state: &self.state, request })
    }

    #[cfg(feature = "metrics")]
    fn metrics_label(&self) -> Cow<'_, str> {
        self.metrics_label()
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.publish_metrics();
    }
}

#[inline(always)]
fn locate_untiered<'a, K: Hash + ?Sized>(
    limiter: &'a Limiter<K>,
    request_key: &RequestKey<'_, K>,
) -> (&'a Arc<Engine>, Key) {
    match request_key {
        RequestKey::Key(key) => limiter.locate(key, Purpose::Store),
        RequestKey::Fallback(_) => limiter.locate_other(request_key),
    }
}

/// A key's own policy wins over the query's, so that a blocked key stays blocked.
#[inline]
fn locate_under<'a, K: ToOwned + Hash + ?Sized>(
    limiter: &'a TieredLimiter<K>,
    request_key: &RequestKey<'_, K>,
    query: &LimitQuery<'_>,
) -> (&'a Arc<Engine>, Key) {
    let (engine, key) = locate(limiter, request_key, query.tier);
    let stays = query.policy.is_none() || engine.tier(key) == Some(PER_KEY_TIER);
    (engine, if stays { key } else { query.apply_to(key) })
}

#[inline]
pub(crate) fn locate<'a, K: ToOwned + Hash + ?Sized>(
    limiter: &'a TieredLimiter<K>,
    request_key: &RequestKey<'_, K>,
    tier: Option<&str>,
) -> (&'a Arc<Engine>, Key) {
    match request_key {
        RequestKey::Key(key) => limiter.locate_in(tier, key, Purpose::Store),
        RequestKey::Fallback(_) => limiter.locate_other(tier, request_key),
    }
}
