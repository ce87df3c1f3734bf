//! The Redis limiters under the tower layer.

use std::hash::Hash;
use std::sync::Arc;

use super::context::LimiterContext;
use super::key_limit::KeyLimit;
use super::keyed::RedisLimiter;
use super::receipt::RedisReceipt;
use super::tiered::RedisTieredLimiter;
use super::uncancellable::to_the_end;
use crate::address::AddressKey;
use crate::algorithm::Request;
use crate::decision::Decision;
use crate::fleet::StableKey;
use crate::fleet::redis::wire::Operation;
use crate::fleet::redis::wire::names::Tag;
use crate::http::decide::backend::{
    Backend, FallbackKey, LimitQuery, PreparedLimit, RemoteDecision, RemoteReceipt, RequestKey,
};
use crate::http::response::status::{LimitStatus, shown};
use crate::http::{KeyedLimiter, Rule};
use crate::limiter::group_rules::{LimitCost, Listing};
use crate::policy::Algorithm;

fn key_limit<K: StableKey + Hash + ?Sized>(
    context: &Arc<LimiterContext>,
    query: LimitQuery<'_>,
    key: &RequestKey<'_, K>,
) -> KeyLimit {
    let plan = |hash| match query.policy {
        Some(policy) => context.local.plan_under(hash, policy),
        None => context.local.plan(hash, query.tier),
    };
    let tag = match key {
        RequestKey::Key(key) => return KeyLimit::new(context, *key, plan),
        RequestKey::Fallback(FallbackKey::Address(address)) => Tag::of_fallback_key(address),
        RequestKey::Fallback(FallbackKey::Shared) => Tag::of_fallback_key(&()),
    };
    let hash = context.local.hasher.hash_one(key);
    KeyLimit { context: context.clone(), plan: plan(hash), hash, tag }
}

/// If the client leaves before the answer, the turn is given back.
async fn reserve(
    key_limit: KeyLimit,
    operation: Operation,
    cost_and_weight: (u64, u64),
) -> Result<RedisReceipt, Decision> {
    let runtime = key_limit.context.store.context().runtime.clone();
    let reserving = RedisReceipt::request(key_limit, operation, cost_and_weight);
    to_the_end(runtime, reserving, |reserved| _ = reserved.map(RedisReceipt::cancel)).await
}

fn prepare(
    key_limit: KeyLimit,
    LimitQuery { cost, fixed_cost, .. }: LimitQuery<'_>,
) -> PreparedLimit<'static> {
    let part = LimitCost::of(cost, [(0, Listing { fixed_cost, queues: true })].into_iter());
    PreparedLimit::Remote(Box::pin(async move {
        let (name, policy) = (key_limit.context.name.clone().into(), key_limit.policy());
        let tier = key_limit.tier().map(|tier| tier.to_owned().into());
        let request = part.request(|| policy.algorithm() == Algorithm::LeakyBucket);
        let policy = shown(policy, &key_limit.context.store.context().clock);
        let (operation, cost_and_weight) = (Operation::of(request), (cost, part.weight));
        let result = match request {
            Request::Reserve { .. } => reserve(key_limit, operation, cost_and_weight).await,
            _ => RedisReceipt::request(key_limit, operation, cost_and_weight).await,
        };
        let (decision, receipt) = match result {
            Ok(receipt) => (receipt.decision(), Some(Box::new(receipt) as Box<dyn RemoteReceipt>)),
            Err(refusal) => (refusal, None),
        };
        RemoteDecision {
            decision,
            statuses: vec![LimitStatus { name, tier, policy, decision }],
            receipt,
        }
    }))
}

impl RemoteReceipt for RedisReceipt {
    fn settle(self: Box<Self>, actual: u64) {
        RedisReceipt::settle(*self, actual);
    }

    fn refund(self: Box<Self>) {
        RedisReceipt::refund(*self);
    }

    fn cancel(self: Box<Self>) {
        RedisReceipt::cancel(*self);
    }

    fn weight(&self) -> u64 {
        self.charges.iter().map(|charge| charge.weight).sum()
    }

    fn block_if_spent(&self) -> Option<u64> {
        let charge = self.charges.first()?;
        let (key_limit, cost) = (charge.key_limit.clone(), charge.decided.charged);
        let length = key_limit.block_when_limited(Operation::check(cost));
        // A lease's `remaining` is only what this instance holds.
        let is_spent = key_limit.context.leases.is_none() && self.decision().remaining() < cost;
        (is_spent && length > 0).then(|| {
            let runtime = key_limit.context.store.context().runtime.clone();
            // If this fails, the next refusal starts the block.
            runtime.spawn(async move { key_limit.block_for(length).await });
            length
        })
    }
}

impl<K: StableKey + Hash + ?Sized + 'static> KeyedLimiter<K> for RedisLimiter<K> {}

impl<K: StableKey + Hash + ?Sized + 'static> Backend<K> for RedisLimiter<K> {
    fn name(&self) -> &str {
        self.name()
    }

    fn prepare(&self, key: RequestKey<'_, K>, query: LimitQuery<'_>) -> PreparedLimit<'_> {
        prepare(key_limit(self.context(), query, &key), query)
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.local.publish_metrics();
    }
}

impl<K> KeyedLimiter<K> for RedisTieredLimiter<K> where
    K: ToOwned<Owned: Hash + Eq + Clone + Send + Sync> + StableKey + Hash + Eq + ?Sized + 'static
{
}

impl<K> Backend<K> for RedisTieredLimiter<K>
where
    K: ToOwned<Owned: Hash + Eq + Clone + Send + Sync> + StableKey + Hash + Eq + ?Sized + 'static,
{
    fn name(&self) -> &str {
        self.name()
    }

    fn prepare(&self, key: RequestKey<'_, K>, query: LimitQuery<'_>) -> PreparedLimit<'_> {
        prepare(key_limit(self.context(), query, &key), query)
    }

    fn trace_tier(&self, tier: &str) {
        crate::limiter::report::named_tier(&self.local, tier);
    }

    fn lists(&self, key: &K) -> bool {
        self.is_assigned(key)
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.local.publish_metrics();
    }
}

impl From<RedisLimiter<AddressKey>> for Rule {
    fn from(limiter: RedisLimiter<AddressKey>) -> Self {
        Self::by_address(limiter)
    }
}

impl From<RedisTieredLimiter<AddressKey>> for Rule {
    fn from(limiter: RedisTieredLimiter<AddressKey>) -> Self {
        Self::by_address(limiter)
    }
}

/// One limit for all requests together.
impl From<RedisLimiter<()>> for Rule {
    fn from(limiter: RedisLimiter<()>) -> Self {
        Self::by_key(limiter, |_| Some(()))
    }
}
