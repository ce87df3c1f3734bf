//! A Redis limiter's calls under a policy that the caller gives.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use super::context::LimiterContext;
use super::group::RedisLimit;
use super::key_limit::KeyLimit;
use super::operations::operations;
use super::plan::Plan;
use super::receipt::RedisReceipt;
use super::wait::RedisWait;
use crate::decision::Decision;
use crate::fleet::StableKey;

/// A Redis limiter with the policy given by the caller, from
/// [`RedisLimiter::under`](super::RedisLimiter::under).
pub struct RedisUnder<'a, K: ?Sized> {
    context: &'a Arc<LimiterContext>,
    plan: Plan,
    key: PhantomData<fn() -> K>,
}

impl<'a, K: ?Sized> RedisUnder<'a, K> {
    pub(super) fn new(context: &'a Arc<LimiterContext>, plan: Plan) -> Self {
        Self { context, plan, key: PhantomData }
    }
}

impl<'a, K: StableKey + Hash + ?Sized> RedisUnder<'a, K> {
    operations!();

    /// This key's limit, to check together with others in [`check_all`](super::check_all).
    pub fn limit(&self, key: &K) -> RedisLimit<'a> {
        RedisLimit::new(&self.context.name, self.key_limit(key))
    }

    fn key_limit(&self, key: &K) -> KeyLimit {
        KeyLimit::new(self.context, self.plan.clone(), key)
    }

    fn leased(&self, key: &K, cost: u64) -> Option<Decision> {
        let salt = self.context.leases.as_ref()?.salt(&self.plan);
        self.context.spend_lease(key, salt, self.plan.policy.burst(), cost)
    }
}

impl<K: ?Sized> Clone for RedisUnder<'_, K> {
    fn clone(&self) -> Self {
        Self::new(self.context, self.plan.clone())
    }
}

impl<K: ?Sized> fmt::Debug for RedisUnder<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisUnder").field("policy", &self.plan.policy).finish_non_exhaustive()
    }
}
