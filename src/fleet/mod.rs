//! One limit across many instances.
//!
//! A limit kept in one process multiplies by the number of instances. There are three cures, all
//! with the same [`Policy`](crate::Policy) and [`Decision`](crate::Decision):
//!
//! | cure | suits | start at |
//! |---|---|---|
//! | each instance enforces a part | traffic that is spread evenly | [`Share`] |
//! | each key goes to one instance | a balancer or client that can route by key | [`StickyRouter`] |
//! | Redis or Valkey keeps the counts | any traffic | `RedisLimiter`, with the `redis` feature |

#[cfg(feature = "redis")]
mod redis;
mod share;
mod sticky;

#[cfg(feature = "redis")]
pub use self::redis::{
    RedisAddress, RedisBuilder, RedisInTier, RedisLimit, RedisLimiter, RedisReceipt, RedisStore,
    RedisStoreBuilder, RedisTieredLimiter, RedisWait, WhenAway, acquire_all, check_all,
};
pub use crate::stable_key::StableKey;
pub use share::Share;
pub use sticky::StickyRouter;
