//! From a request to its key, and from the key to a limiter's answer.

use std::borrow::Borrow;
use std::iter::once;
use std::marker::PhantomData;
use std::sync::Arc;

use http::HeaderName;

use super::backend::{Answer, Ask, KeyedLimiter, Located, StandIn, Subject};
use super::fields::Fields;
use super::judge::Judgement;
use super::layer::Config;
use super::refusal::Cause;
use super::{RequestHead, Rule, WhenNoKey};
use crate::{AddressKey, DirectLimiter};

/// `None` if the rule skips the request.
pub(super) type Answered<'a> = Result<Option<Answer<'a>>, Cause>;

/// A limiter with its key's type erased, so that one layer holds any mix of them.
pub(super) trait Source: Send + Sync + 'static {
    fn name(&self) -> &str;

    fn answer(&self, rule: &Rule, request: &RequestHead<'_>, ask: Ask<'_>) -> Answered<'_>;

    /// Judges a request by this rule alone. Here the limiter's type is known, so the path from
    /// the request to the limiter's check compiles as one function.
    fn judge_alone(
        &self,
        rule: &Rule,
        config: &Arc<Config>,
        request: &RequestHead<'_>,
        cost: u64,
        fields: &mut Fields,
    ) -> Judgement;

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {}
}

impl Source for DirectLimiter {
    fn name(&self) -> &str {
        self.name()
    }

    fn answer(&self, _: &Rule, _: &RequestHead<'_>, _: Ask<'_>) -> Answered<'_> {
        Ok(Some(Answer::Now(self.limit())))
    }

    fn judge_alone(
        &self,
        rule: &Rule,
        config: &Arc<Config>,
        request: &RequestHead<'_>,
        cost: u64,
        fields: &mut Fields,
    ) -> Judgement {
        let judged = self.route(|engine, hash| {
            let located = Located { engine, hash, tier_of: None };
            config.judge_one(request, located, rule.fixed_cost.unwrap_or(cost), fields)
        });
        judged.unwrap_or_else(|| {
            config.judge_all(request, cost, once(Ok(Some(Answer::Now(self.limit())))), fields)
        })
    }
}

pub(super) struct Keyed<L, F, K: ?Sized> {
    pub limiter: L,
    pub finder: F,
    pub keys: PhantomData<fn(&K)>,
}

impl<L: KeyedLimiter<K>, F: Finder<K>, K: ?Sized + 'static> Keyed<L, F, K> {
    /// Whom to charge, given the key that was found. `None` if the rule skips the request.
    #[inline(always)]
    fn subject<'k>(
        &self,
        rule: &Rule,
        request: &RequestHead<'_>,
        key: Option<&'k K>,
    ) -> Result<Option<Subject<'k, K>>, Cause> {
        match key.filter(|key| !rule.listed_keys_only || self.limiter.lists(key)) {
            Some(key) => Ok(Some(Subject::Key(key))),
            None => Ok(self.stand_in(rule, request)?.map(Subject::StandIn)),
        }
    }

    #[inline(never)]
    fn stand_in(&self, rule: &Rule, request: &RequestHead<'_>) -> Result<Option<StandIn>, Cause> {
        if let Some(fault) = self.finder.fault(request) {
            return Err(fault);
        }
        match rule.when_no_key {
            WhenNoKey::ByAddress => {
                Ok(Some(StandIn::Address(request.address_key().ok_or(Cause::NoPeer)?)))
            }
            WhenNoKey::Share => Ok(Some(StandIn::Shared)),
            WhenNoKey::Refuse => Err(Cause::NoKey),
            WhenNoKey::Skip => Ok(None),
        }
    }
}

impl<L: KeyedLimiter<K>, F: Finder<K>, K: ?Sized + 'static> Source for Keyed<L, F, K> {
    fn name(&self) -> &str {
        self.limiter.name()
    }

    fn answer(&self, rule: &Rule, request: &RequestHead<'_>, ask: Ask<'_>) -> Answered<'_> {
        self.finder.find(request, |key| {
            Ok(self.subject(rule, request, key)?.map(|subject| self.limiter.answer(subject, ask)))
        })
    }

    fn judge_alone(
        &self,
        rule: &Rule,
        config: &Arc<Config>,
        request: &RequestHead<'_>,
        cost: u64,
        fields: &mut Fields,
    ) -> Judgement {
        let ask = rule.ask(request, cost, false);
        self.finder.find(
            request,
            #[inline(always)]
            |key| {
                let subject = self.subject(rule, request, key);
                if let Ok(Some(subject)) = &subject
                    && let Some(judgement) = self.limiter.with_engine(
                        subject,
                        ask.tier,
                        #[inline(always)]
                        |located| config.judge_one(request, located, ask.cost, fields),
                    )
                {
                    return judgement;
                }
                let answered =
                    subject.map(|it| it.map(|subject| self.limiter.answer(subject, ask)));
                config.judge_all(request, cost, once(answered), fields)
            },
        )
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.limiter.publish_metrics();
    }
}

/// Lends a request's key, whether that is borrowed or made on the spot.
pub(super) trait Finder<K: ?Sized>: Send + Sync + 'static {
    fn find<R>(&self, request: &RequestHead<'_>, then: impl FnOnce(Option<&K>) -> R) -> R;

    /// Why there is no key, if that is a fault which no [`WhenNoKey`] may excuse.
    fn fault(&self, _: &RequestHead<'_>) -> Option<Cause> {
        None
    }
}

pub(super) struct ByAddress;

impl Finder<AddressKey> for ByAddress {
    #[inline(always)]
    fn find<R>(&self, request: &RequestHead<'_>, then: impl FnOnce(Option<&AddressKey>) -> R) -> R {
        then(request.address_key().as_ref())
    }

    fn fault(&self, request: &RequestHead<'_>) -> Option<Cause> {
        request.client_address().is_none().then_some(Cause::NoPeer)
    }
}

pub(super) struct ByHeader(pub HeaderName);

impl ByHeader {
    /// Roomy enough for a signed token.
    const LONGEST: usize = 8 * 1024;

    /// The application might accept a header that is unusable here, say by reading the first of
    /// two lines. Taking it for no key would free that key from its limit.
    #[inline]
    fn value<'a>(&self, request: &RequestHead<'a>) -> Result<Option<&'a str>, Cause> {
        let mut lines = request.headers().get_all(&self.0).iter();
        let Some(line) = lines.next() else { return Ok(None) };
        if lines.next().is_some() || line.len() > Self::LONGEST {
            return Err(Cause::MalformedKey);
        }
        let key = str::from_utf8(line.as_bytes()).map_err(|_| Cause::MalformedKey)?;
        Ok(Some(key).filter(|key| !key.is_empty()))
    }
}

impl Finder<str> for ByHeader {
    #[inline(always)]
    fn find<R>(&self, request: &RequestHead<'_>, then: impl FnOnce(Option<&str>) -> R) -> R {
        then(self.value(request).unwrap_or(None))
    }

    fn fault(&self, request: &RequestHead<'_>) -> Option<Cause> {
        self.value(request).err()
    }
}

pub(super) struct Made<F>(pub F);

impl<K: ?Sized, Q: Borrow<K>, F> Finder<K> for Made<F>
where
    F: Fn(&RequestHead<'_>) -> Option<Q> + Send + Sync + 'static,
{
    #[inline(always)]
    fn find<R>(&self, request: &RequestHead<'_>, then: impl FnOnce(Option<&K>) -> R) -> R {
        then(self.0(request).as_ref().map(Q::borrow))
    }
}

pub(super) struct Borrowed<F>(pub F);

impl<K: ?Sized + 'static, F> Finder<K> for Borrowed<F>
where
    F: for<'a> Fn(&RequestHead<'a>) -> Option<&'a K> + Send + Sync + 'static,
{
    #[inline(always)]
    fn find<R>(&self, request: &RequestHead<'_>, then: impl FnOnce(Option<&K>) -> R) -> R {
        then(self.0(request))
    }
}
