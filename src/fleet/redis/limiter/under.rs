//! A Redis limiter's calls under a policy that comes with them.

use std::hash::Hash;

use super::group::RedisLimit;
use super::key_limit::KeyLimit;
use super::keyed::RedisLimiter;
use super::operations::operations;
use super::receipt::RedisReceipt;
use super::tiered::RedisTieredLimiter;
use super::wait::RedisWait;
use crate::Under;
use crate::decision::Decision;
use crate::fleet::StableKey;

macro_rules! calls_under {
    ($limiter:ident, $($bound:tt)*) => {
        impl<'a, K: $($bound)* StableKey + Hash + ?Sized> Under<'a, $limiter<K>> {
            operations!();

            /// This key's limit, to check together with others in
            /// [`check_all`](crate::fleet::check_all).
            pub fn limit(&self, key: &K) -> RedisLimit<'a> {
                RedisLimit::new(&self.limiter.context().name, self.key_limit(key))
            }

            fn key_limit(&self, key: &K) -> KeyLimit {
                let context = self.limiter.context();
                KeyLimit::new(context, key, |hash| context.local.plan_under(hash, self.limit))
            }

            fn leased(&self, key: &K, cost: u64) -> Option<Decision> {
                let context = self.limiter.context();
                let leases = context.leases.as_ref()?;
                let plan = context.local.plan_under(context.local.hasher.hash_one(key), self.limit);
                let spent = context.spend_lease(key, leases.salt(&plan), plan.policy.burst(), cost);
                Some(context.traced(plan.tier.as_deref(), spent?))
            }
        }
    };
}
calls_under!(RedisLimiter,);
calls_under!(RedisTieredLimiter, ToOwned+);
