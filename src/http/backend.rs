//! The seam between the layer and a limiter.
//!
//! An implementor supplies [`Backend`], an empty `impl KeyedLimiter`, and `From<Itself> for Rule`
//! through [`Rule::by_address`](super::Rule::by_address). A limiter in this process answers with a
//! [`Limit`]. One that asks a server answers with a future of a [`Ruling`], whose receipt is a
//! [`RemoteReceipt`]. Keys, headers, refusals, shaping and metrics are the layer's work.

use std::borrow::Cow;
use std::hash::Hash;
use std::pin::Pin;
use std::sync::Arc;

use crate::engine::Engine;
use crate::{AddressKey, Decision, Limit, Limiter, Policy, TieredLimiter};

/// A limiter that a [`Rule`](super::Rule) can ask about keys of type `K`. Only this crate's
/// limiters implement it.
pub trait KeyedLimiter<K: ?Sized>: Backend<K> {}

/// Out of reach of other crates, which seals [`KeyedLimiter`].
pub trait Backend<K: ?Sized>: Send + Sync + 'static {
    /// The limiter's name, for metrics.
    fn name(&self) -> &str;

    /// Prepares the call. It must charge nothing yet: another limit may refuse first.
    fn answer(&self, subject: Subject<'_, K>, ask: Ask<'_>) -> Answer<'_>;

    /// A short cut for a limiter in this process: lends the key's engine, and returns what `then`
    /// does. On `None` the layer goes on to [`answer`](Self::answer).
    #[inline(always)]
    fn with_engine<R>(
        &self,
        _subject: &Subject<'_, K>,
        _tier: Option<&str>,
        _then: impl FnOnce(Located<'_>) -> Option<R>,
    ) -> Option<R> {
        None
    }

    /// Whether the key is assigned a tier or a policy.
    fn lists(&self, _key: &K) -> bool {
        false
    }

    /// Publishes the use of the limiter's tables, if it has any.
    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {}
}

/// Whom a request is charged to.
#[allow(missing_debug_implementations, reason = "keys may be secrets")]
pub enum Subject<'a, K: ?Sized> {
    Key(&'a K),
    /// A stand-in must never share a budget or a tier with any `K`, whatever text a client sends.
    StandIn(StandIn),
}

/// What is charged in place of a key.
#[derive(Clone, Copy, Debug, Hash)]
pub enum StandIn {
    Address(AddressKey),
    /// One budget for all requests without a key.
    Shared,
}

/// A key's place in an in-process limiter. Unlike a [`Limit`], it fits in registers and touches
/// no reference count.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "an engine has none")]
pub struct Located<'a> {
    pub(super) engine: &'a Engine,
    pub(super) hash: u64,
    /// The limiter's name, if the engine is one of its tiers.
    pub(super) tier_of: Option<&'a str>,
}

impl<'a> Located<'a> {
    #[inline(always)]
    pub(super) fn standing(self, decision: Decision) -> Standing<'a> {
        let own_name = &*self.engine.settings.name;
        let (name, tier) =
            (self.tier_of.unwrap_or(own_name), self.tier_of.map(|_| own_name.into()));
        Standing { name: name.into(), tier, policy: self.engine.policy(), decision }
    }
}

/// The terms of one call. An in-process limiter needs only the tier.
#[derive(Clone, Copy, Debug)]
pub struct Ask<'a> {
    /// The tier that the application chose, as for `in_tier`.
    pub tier: Option<&'a str>,
    pub cost: u64,
    /// If false, the ruling's receipt would only be dropped, unless the call has a delay.
    pub wants_receipt: bool,
    /// Whether the cost is the rule's own. The layer then never settles the receipt.
    pub is_fixed: bool,
}

#[allow(missing_debug_implementations, reason = "it holds a future")]
#[allow(clippy::large_enum_variant, reason = "the large one must not allocate")]
pub enum Answer<'a> {
    /// Charged at once, all or nothing with the layer's other in-process limits.
    Now(Limit<'a>),
    /// Polled only once those have admitted the request. A leaky bucket should join its queue:
    /// the layer waits out the decision's delay.
    Later(PendingRuling),
}

pub type PendingRuling = Pin<Box<dyn Future<Output = Ruling> + Send>>;

/// What a limiter said, over all its limits.
#[allow(missing_debug_implementations, reason = "it holds a trait object")]
pub struct Ruling {
    /// The limits' decisions as one, as in [`Verdict::decision`](crate::Verdict::decision).
    pub decision: Decision,
    pub standings: Vec<Standing<'static>>,
    pub receipt: Option<Box<dyn RemoteReceipt>>,
}

/// What one limit said: one member of the `RateLimit` fields.
#[derive(Clone, Debug)]
pub struct Standing<'a> {
    pub name: Cow<'a, str>,
    pub tier: Option<Cow<'a, str>>,
    pub policy: Policy,
    pub decision: Decision,
}

impl<'a> Standing<'a> {
    #[inline]
    pub(super) fn new(limit: &'a Limit<'_>, decision: Decision) -> Self {
        let (name, tier) = (limit.name().into(), limit.tier().map(Cow::from));
        Self { name, tier, policy: limit.policy(), decision }
    }

    pub(super) fn into_owned(self) -> Standing<'static> {
        let Self { name, tier, policy, decision } = self;
        let tier = tier.map(|tier| tier.into_owned().into());
        Standing { name: name.into_owned().into(), tier, policy, decision }
    }
}

/// [`Receipt`](crate::Receipt)'s calls on a charge that a server keeps. They may come from `Drop`
/// or from outside the runtime, so each starts the work and returns. Dropping keeps the charge.
pub trait RemoteReceipt: Send + 'static {
    fn settle(self: Box<Self>, actual: u64);
    fn refund(self: Box<Self>);
    fn cancel(self: Box<Self>);
}

/// Hashed before a stand-in, so that no `K` feeds the hasher the same words.
const STAND_IN: &str = "dripgate stand-in";

impl<K: Hash + ?Sized + 'static> KeyedLimiter<K> for Limiter<K> {}

impl<K: Hash + ?Sized + 'static> Backend<K> for Limiter<K> {
    fn name(&self) -> &str {
        self.name()
    }

    fn answer(&self, subject: Subject<'_, K>, _: Ask<'_>) -> Answer<'_> {
        let (engine, hash) = locate(self, &subject);
        Answer::Now(Limit::new(self.name(), Cow::Borrowed(engine), hash))
    }

    #[inline(always)]
    fn with_engine<R>(
        &self,
        subject: &Subject<'_, K>,
        _: Option<&str>,
        then: impl FnOnce(Located<'_>) -> Option<R>,
    ) -> Option<R> {
        let (engine, hash) = locate(self, subject);
        then(Located { engine, hash, tier_of: None })
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.publish_metrics();
    }
}

#[inline(always)]
fn locate<'a, K: Hash + ?Sized>(
    limiter: &'a Limiter<K>,
    subject: &Subject<'_, K>,
) -> (&'a Arc<Engine>, u64) {
    match subject {
        Subject::Key(key) => limiter.locate(key),
        Subject::StandIn(stand_in) => limiter.locate((STAND_IN, stand_in)),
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

    fn answer(&self, subject: Subject<'_, K>, ask: Ask<'_>) -> Answer<'_> {
        route(self, &subject, ask.tier, |engine, hash| {
            Answer::Now(Limit::new(self.name(), Cow::Owned(engine.clone()), hash))
        })
    }

    #[inline]
    fn with_engine<R>(
        &self,
        subject: &Subject<'_, K>,
        tier: Option<&str>,
        then: impl FnOnce(Located<'_>) -> Option<R>,
    ) -> Option<R> {
        let tier_of = Some(self.name());
        route(self, subject, tier, |engine, hash| then(Located { engine, hash, tier_of }))
    }

    fn lists(&self, key: &K) -> bool {
        self.is_assigned(key)
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.publish_metrics();
    }
}

#[inline]
fn route<K: ToOwned<Owned: Hash + Eq + Clone> + Hash + Eq + ?Sized, R>(
    limiter: &TieredLimiter<K>,
    subject: &Subject<'_, K>,
    tier: Option<&str>,
    call: impl FnOnce(&Arc<Engine>, u64) -> R,
) -> R {
    match subject {
        Subject::Key(key) => limiter.route_in(tier, key, call),
        Subject::StandIn(stand_in) => limiter.route_foreign(tier, (STAND_IN, stand_in), call),
    }
}
