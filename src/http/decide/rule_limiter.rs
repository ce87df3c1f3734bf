//! A rule's limiter and key extractor together, behind one interface.

use std::any::Any;
#[cfg(feature = "metrics")]
use std::borrow::Cow;
use std::iter::once;
use std::marker::PhantomData;
use std::sync::Arc;

use super::backend::{FallbackKey, KeyedLimiter, LimitQuery, LocalKey, PreparedLimit, RequestKey};
use super::request::Disposition;
use super::rule_set::RuleSet;
use crate::engine::Key;
use crate::http::key::extractor::{KeyError, KeyExtractor};
use crate::http::key::refused::offer;
use crate::http::response::headers::RateLimitHeaders;
use crate::http::{RequestHead, Rule, WhenNoKey};
use crate::sync::hint;
use crate::{DirectLimiter, Limit};

/// `None` if the rule skips the request.
pub(in crate::http) type Prepared<'a> = Result<Option<PreparedLimit<'a>>, KeyError>;

/// A limiter with its key's type erased, so that one layer holds any mix of them.
pub(in crate::http) trait RuleLimiter: Send + Sync + 'static {
    fn name(&self) -> &str;

    fn prepare(
        &self,
        rule: &Rule,
        request: &RequestHead<'_>,
        query: LimitQuery<'_>,
    ) -> Prepared<'_>;

    /// Decides a request by this rule alone. Here the limiter's type is known, so the path from
    /// the request to the limiter's check compiles as one function.
    fn decide_alone(
        &self,
        rule: &Rule,
        set: &Arc<RuleSet>,
        request: &RequestHead<'_>,
        cost: u64,
        fields: &mut RateLimitHeaders,
    ) -> Disposition;

    /// [Offers](offer) whom the request is charged to, unless that is everyone.
    fn offer_key(&self, _: &Rule, _: &RequestHead<'_>, _slot: &mut dyn Any) {}

    #[cfg(feature = "metrics")]
    fn metrics_label(&self) -> Cow<'_, str>;

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {}
}

impl RuleLimiter for DirectLimiter {
    fn name(&self) -> &str {
        self.name()
    }

    fn prepare(&self, _: &Rule, _: &RequestHead<'_>, query: LimitQuery<'_>) -> Prepared<'_> {
        Ok(Some(PreparedLimit::Local(Limit::new(&self.engine, query.apply_to(Key::own(0))))))
    }

    fn decide_alone(
        &self,
        rule: &Rule,
        set: &Arc<RuleSet>,
        request: &RequestHead<'_>,
        cost: u64,
        fields: &mut RateLimitHeaders,
    ) -> Disposition {
        let query = rule.query(request, cost);
        let local_key = LocalKey { engine: &self.engine, key: query.apply_to(Key::own(0)) };
        let decided = set.decide_one(local_key, rule.fixed_cost.unwrap_or(cost), fields);
        match decided {
            Some(decided) => set.conclude_one(request, decided, fields),
            None => set.decide_all(request, cost, once(self.prepare(rule, request, query)), fields),
        }
    }

    #[cfg(feature = "metrics")]
    fn metrics_label(&self) -> Cow<'_, str> {
        crate::metrics::label(self.name(), &self.engine)
    }
}

pub(in crate::http) struct KeyedRule<L, F, K: ?Sized> {
    pub limiter: L,
    pub extractor: F,
    pub keys: PhantomData<fn(&K)>,
}

impl<L: KeyedLimiter<K>, F: KeyExtractor<K>, K: ?Sized + 'static> KeyedRule<L, F, K> {
    #[inline(always)]
    fn extract<R>(&self, request: &RequestHead<'_>, then: impl FnOnce(Option<&K>) -> R) -> R {
        self.extractor.extract(request, |key| self.limiter.lists(key), then)
    }

    /// Whom to charge, given the key that was found. `None` if the rule skips the request.
    #[inline(always)]
    fn request_key<'k>(
        &self,
        rule: &Rule,
        request: &RequestHead<'_>,
        key: Option<&'k K>,
    ) -> Result<Option<RequestKey<'k, K>>, KeyError> {
        match key.filter(|key| !rule.listed_keys_only || self.limiter.lists(key)) {
            Some(key) => Ok(Some(RequestKey::Key(key))),
            None => Ok(self.fallback_key(rule, request)?.map(RequestKey::Fallback)),
        }
    }

    #[inline(never)]
    fn fallback_key(
        &self,
        rule: &Rule,
        request: &RequestHead<'_>,
    ) -> Result<Option<FallbackKey>, KeyError> {
        if let Some(fault) = self.extractor.fault(request) {
            return Err(fault);
        }
        match rule.when_no_key {
            // No browser can add a key to it, and its failure fails the request that would follow.
            WhenNoKey::Share | WhenNoKey::Refuse if request.is_preflight() => {
                Ok(Some(request.address_key().map_or(FallbackKey::Shared, FallbackKey::Address)))
            }
            WhenNoKey::ByAddress => {
                Ok(Some(FallbackKey::Address(request.address_key().ok_or(KeyError::NoPeer)?)))
            }
            WhenNoKey::Share => Ok(Some(FallbackKey::Shared)),
            WhenNoKey::Refuse => Err(KeyError::Missing),
            WhenNoKey::Skip => Ok(None),
        }
    }
}

impl<L: KeyedLimiter<K>, F: KeyExtractor<K>, K: ?Sized + 'static> RuleLimiter
    for KeyedRule<L, F, K>
{
    fn name(&self) -> &str {
        self.limiter.name()
    }

    fn prepare(
        &self,
        rule: &Rule,
        request: &RequestHead<'_>,
        query: LimitQuery<'_>,
    ) -> Prepared<'_> {
        query.tier.inspect(|tier| self.limiter.trace_tier(tier));
        self.extract(request, |key| {
            Ok(self
                .request_key(rule, request, key)?
                .map(|request_key| self.limiter.prepare(request_key, query)))
        })
    }

    fn decide_alone(
        &self,
        rule: &Rule,
        set: &Arc<RuleSet>,
        request: &RequestHead<'_>,
        cost: u64,
        fields: &mut RateLimitHeaders,
    ) -> Disposition {
        let query = rule.query(request, cost);
        query.tier.inspect(|tier| self.limiter.trace_tier(tier));
        self.extract(
            request,
            #[inline(always)]
            |key| {
                let request_key = self.request_key(rule, request, key);
                if let Ok(Some(request_key)) = &request_key
                    && let Some(decided) = self.limiter.with_engine(
                        request_key,
                        &query,
                        #[inline(always)]
                        |local_key| {
                            set.decide_one(local_key, rule.fixed_cost.unwrap_or(cost), fields)
                        },
                    )
                {
                    return set.conclude_one(request, decided, fields);
                }
                let query = hint::apart(query);
                let prepared = request_key
                    .map(|it| it.map(|request_key| self.limiter.prepare(request_key, query)));
                set.decide_all(request, cost, once(prepared), fields)
            },
        )
    }

    fn offer_key(&self, rule: &Rule, request: &RequestHead<'_>, slot: &mut dyn Any) {
        self.extract(request, |key| match self.request_key(rule, request, key) {
            Ok(Some(RequestKey::Key(key))) => offer(key, slot),
            Ok(Some(RequestKey::Fallback(FallbackKey::Address(address)))) => offer(&address, slot),
            _ => {}
        });
    }

    #[cfg(feature = "metrics")]
    fn metrics_label(&self) -> Cow<'_, str> {
        self.limiter.metrics_label()
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.limiter.publish_metrics();
    }
}
