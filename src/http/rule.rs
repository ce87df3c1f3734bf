//! One limiter, and how it finds a request's key.

use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use http::HeaderName;

use super::RequestHead;
use super::decide::backend::{KeyedLimiter, LimitQuery};
use super::decide::rule_limiter::{KeyedRule, RuleLimiter};
use super::key::extractor::{ByAddress, ByHeader, ByKey, ByKeyRef, KeyExtractor};
use crate::sync::hint;
use crate::{AddressKey, DirectLimiter, InFlight, Limiter, Policy, TieredLimiter};

/// What a [`Rule`] does with a request in which it finds no key.
///
/// A CORS preflight cannot carry one. So under `Share` and `Refuse` it is limited by its address,
/// and reaches the inner service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenNoKey {
    /// Limits it by the client's address, apart from every real key. If the server supplies no
    /// address, the answer is a 500 that says how to.
    #[default]
    ByAddress,
    /// Charges all such requests to one budget.
    Share,
    /// Answers 400.
    Refuse,
    /// Leaves it to the layer's other rules. If there are none, it is not limited.
    Skip,
}

type ChooseTier = dyn for<'a> Fn(&RequestHead<'a>) -> Option<&'a str> + Send + Sync;
type Choose<T> = dyn Fn(&RequestHead<'_>) -> Option<T> + Send + Sync;

/// One limiter, and how it finds a request's key.
///
/// A limiter keyed by [`AddressKey`] converts into a rule by the client's address, and a
/// [`DirectLimiter`] or an `InFlight<()>` into one for all requests together.
///
/// Under an [`InFlight`] limit, a request holds one permit from its arrival until its response's
/// body ends or its client leaves.
///
/// ```
/// use dripgate::http::{RateLimitLayer, Rule, WhenNoKey};
/// use dripgate::{DirectLimiter, Limiter};
/// use http::HeaderName;
///
/// #[derive(Clone)]
/// struct UserId(u64);
///
/// let tokens = Limiter::<str>::builder("10/s".parse()?).name("token").build()?;
/// let users = Limiter::<u64>::builder("1000/h".parse()?).name("user").build()?;
/// let global = DirectLimiter::builder("5000/s".parse()?).name("global").build()?;
///
/// let layer = RateLimitLayer::new(Rule::by_header(tokens, HeaderName::from_static("x-api-key")))
///     .and(
///         Rule::by_key(users, |request| request.extensions().get::<UserId>().map(|id| id.0))
///             .when_no_key(WhenNoKey::Refuse),
///     )
///     .and(global);
/// # Ok::<(), dripgate::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "a rule does nothing until a layer has it"]
pub struct Rule {
    pub(super) limiter: Arc<dyn RuleLimiter>,
    /// What its layer calls it, if an earlier rule has its limiter's name.
    pub(super) alias: Option<Box<str>>,
    pub(super) when_no_key: WhenNoKey,
    pub(super) listed_keys_only: bool,
    pub(super) is_dry_run: bool,
    is_in_flight: bool,
    choose_tier: Option<Arc<ChooseTier>>,
    choose_policy: Option<Arc<Choose<Policy>>>,
    choose_limit: Option<Arc<Choose<u64>>>,
    pub(super) fixed_cost: Option<u64>,
    #[cfg(feature = "metrics")]
    pub(super) counters: Arc<crate::metrics::RequestCounters>,
}

impl Rule {
    /// Keys by the client's [address](RequestHead::address_key). If the server supplies none, the
    /// answer is a 500 that says how to, whatever [`when_no_key`](Self::when_no_key) says.
    pub fn by_address(limiter: impl KeyedLimiter<AddressKey>) -> Self {
        Self::keyed(limiter, ByAddress)
    }

    /// Keys by a header's value. An empty one is no key. One that is repeated, not UTF-8 or over
    /// 8 KiB is answered with 400, whatever [`when_no_key`](Self::when_no_key) says.
    ///
    /// Spellings that mean the same are one key: `Host` and `Origin` in small letters, and
    /// `Authorization` with one space after a scheme in its usual case, as in `Bearer k`, `Token k`
    /// or `ApiKey k`. Use that spelling in your own calls to the limiter.
    ///
    /// A client can invent a value, and each gets a budget of its own. So authenticate first, use
    /// [`listed_keys_only`](Self::listed_keys_only), or add a rule by address.
    pub fn by_header(limiter: impl KeyedLimiter<str>, name: HeaderName) -> Self {
        Self::keyed(limiter, ByHeader::new(name))
    }

    /// Keys by what `find` makes of the request.
    pub fn by_key<K: ?Sized + 'static, Q: Borrow<K>>(
        limiter: impl KeyedLimiter<K>,
        find: impl Fn(&RequestHead<'_>) -> Option<Q> + Send + Sync + 'static,
    ) -> Self {
        Self::keyed(limiter, ByKey(find))
    }

    /// Keys by a part of the request, without copying it.
    pub fn by_key_ref<K: ?Sized + 'static>(
        limiter: impl KeyedLimiter<K>,
        find: impl for<'a> Fn(&RequestHead<'a>) -> Option<&'a K> + Send + Sync + 'static,
    ) -> Self {
        Self::keyed(limiter, ByKeyRef(find))
    }

    /// What to do with a request that has no key. The default is [`WhenNoKey::ByAddress`].
    pub fn when_no_key(self, when_no_key: WhenNoKey) -> Self {
        Self { when_no_key, ..self }
    }

    /// Treats a key as no key unless the limiter's [`Tiers`](crate::Tiers) list it, so that
    /// inventing keys gains nothing. A limiter without tiers lists none.
    pub fn listed_keys_only(self) -> Self {
        Self { listed_keys_only: true, ..self }
    }

    /// Takes the tier from the request, as in [`TieredLimiter::in_tier`]. Read it from what
    /// authentication has attached, never from the client's own words.
    pub fn in_tier(
        self,
        choose: impl for<'a> Fn(&RequestHead<'a>) -> Option<&'a str> + Send + Sync + 'static,
    ) -> Self {
        Self { choose_tier: Some(Arc::new(choose)), ..self }
    }

    /// Takes the policy from the request, as in [`Limiter::under`], and shows it in the headers.
    /// Read it from what authentication has attached, never from the client's own words. On `None`
    /// the limiter's own policy or tiers apply.
    ///
    /// ```
    /// use dripgate::{Limiter, Policy, http::Rule};
    ///
    /// #[derive(Clone)]
    /// struct Customer {
    ///     id: u64,
    ///     plan: Policy,
    /// }
    ///
    /// let limiter = Limiter::<u64>::new("10/min".parse()?);
    /// let rule = Rule::by_key(limiter, |request| Some(request.extensions().get::<Customer>()?.id))
    ///     .under(|request| Some(request.extensions().get::<Customer>()?.plan));
    /// # Ok::<(), dripgate::Error>(())
    /// ```
    ///
    /// This names a key's one plan, and what the key has used follows it from plan to plan. Separate
    /// budgets, as for two routes, need two limiters or two keys.
    ///
    /// On a [`TieredLimiter`] the policy takes the place of any tier, and is shown as the tier
    /// `custom`. A key's own policy still wins, so that a blocked key stays blocked.
    ///
    /// # Panics
    ///
    /// On an [`InFlight`] rule, which has no policy. Use [`under_limit`](Self::under_limit).
    #[track_caller]
    pub fn under(
        self,
        choose: impl Fn(&RequestHead<'_>) -> Option<Policy> + Send + Sync + 'static,
    ) -> Self {
        assert!(!self.is_in_flight, "an `InFlight` rule has no policy; use `Rule::under_limit`");
        Self { choose_policy: Some(Arc::new(choose)), ..self }
    }

    /// Takes an [`InFlight`] rule's limit from the request, as in [`InFlight::under`], and shows it
    /// in the headers. On `None` its own limit applies.
    ///
    /// # Panics
    ///
    /// On any other rule. Use [`under`](Self::under).
    #[track_caller]
    pub fn under_limit(
        self,
        choose: impl Fn(&RequestHead<'_>) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        assert!(self.is_in_flight, "a rate limiter needs a whole policy; use `Rule::under`");
        Self { choose_limit: Some(Arc::new(choose)), ..self }
    }

    /// Charges `cost` whatever the request's cost, and is left out when that is settled: requests
    /// per minute beside tokens per minute. An [`InFlight`] rule takes that many permits.
    pub fn fixed_cost(self, cost: u64) -> Self {
        Self { fixed_cost: Some(cost), ..self }
    }

    /// Under an [`InFlight`] limit, takes as many permits as the request
    /// [costs](super::RateLimitLayer::cost). Settling does not change them.
    pub fn weighted(self) -> Self {
        Self { fixed_cost: None, ..self }
    }

    /// Tries this rule without enforcing it. It is charged, settled and reported as usual, but it
    /// refuses nothing, holds nothing for its turn, and appears in no response.
    ///
    /// It sees only the requests that the layer's enforced rules have admitted, and changes nothing
    /// about them. Give it a limiter of its own, since it does charge that.
    pub fn dry_run(self, is_dry_run: bool) -> Self {
        Self { is_dry_run, ..self }
    }

    fn keyed<K: ?Sized + 'static, L: KeyedLimiter<K>>(
        limiter: L,
        extractor: impl KeyExtractor<K>,
    ) -> Self {
        let rule = Self::on(KeyedRule { limiter, extractor, keys: PhantomData });
        Self { is_in_flight: L::IS_IN_FLIGHT, fixed_cost: L::IS_IN_FLIGHT.then_some(1), ..rule }
    }

    fn on(limiter: impl RuleLimiter) -> Self {
        Self {
            limiter: Arc::new(limiter),
            alias: None,
            when_no_key: WhenNoKey::default(),
            listed_keys_only: false,
            is_dry_run: false,
            is_in_flight: false,
            choose_tier: None,
            choose_policy: None,
            choose_limit: None,
            fixed_cost: None,
            #[cfg(feature = "metrics")]
            counters: Arc::default(),
        }
    }

    pub(super) fn name(&self) -> &str {
        self.alias.as_deref().unwrap_or_else(|| self.limiter.name())
    }

    /// What this rule's limiter is asked about a request of `cost`.
    #[inline(always)]
    pub(super) fn query<'a>(&self, request: &RequestHead<'a>, cost: u64) -> LimitQuery<'a> {
        LimitQuery {
            tier: self.choose_tier.as_ref().and_then(|choose| choose(request)),
            policy: self.choose_policy.as_ref().and_then(|choose| hint::apart(choose(request))),
            in_flight_limit: self.choose_limit.as_ref().and_then(|choose| choose(request)),
            cost,
            fixed_cost: self.fixed_cost,
        }
    }

    /// Stops sharing counts with clones, which may be published under other labels.
    pub(super) fn reset_counters(&mut self) {
        #[cfg(feature = "metrics")]
        drop(std::mem::take(&mut self.counters));
    }

    #[cfg(feature = "metrics")]
    pub(super) fn publish_metrics(&self, is_dry_run: bool, counts_headers: bool) {
        self.counters.publish(&self.limiter.metrics_label(), is_dry_run, counts_headers);
        self.limiter.publish_metrics();
    }
}

/// A [`Rule`], or a limiter by address or for all requests. This is `Into<Rule>`, with a compile
/// error that says what to do about any other limiter.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a rule: the layer does not know where a request has its key",
    label = "wrap this in `Rule::by_header` or `Rule::by_key`",
    note = "for a key in a header, write `Rule::by_header(limiter, HeaderName::from_static(\"x-api-key\"))`",
    note = "for any other key, write `Rule::by_key(limiter, |request| ...)`",
    note = "to limit each client address, give the limiter the key type `AddressKey`"
)]
pub trait IntoRule {
    /// The rule.
    fn into_rule(self) -> Rule;
}

#[diagnostic::do_not_recommend]
impl<T: Into<Rule>> IntoRule for T {
    fn into_rule(self) -> Rule {
        self.into()
    }
}

impl From<Limiter<AddressKey>> for Rule {
    fn from(limiter: Limiter<AddressKey>) -> Self {
        Self::by_address(limiter)
    }
}

impl From<TieredLimiter<AddressKey>> for Rule {
    fn from(limiter: TieredLimiter<AddressKey>) -> Self {
        Self::by_address(limiter)
    }
}

impl From<DirectLimiter> for Rule {
    fn from(limiter: DirectLimiter) -> Self {
        Self::on(limiter)
    }
}

impl From<InFlight<AddressKey>> for Rule {
    fn from(limit: InFlight<AddressKey>) -> Self {
        Self::by_address(limit)
    }
}

impl From<InFlight<()>> for Rule {
    fn from(limit: InFlight<()>) -> Self {
        Self::by_key(limit, |_| Some(()))
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rule")
            .field("limiter", &self.limiter.name())
            .field("when_no_key", &self.when_no_key)
            .field("dry_run", &self.is_dry_run)
            .finish_non_exhaustive()
    }
}
