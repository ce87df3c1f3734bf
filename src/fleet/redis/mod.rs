//! Limits kept on a Redis or Valkey server.
//!
//! `wire` is what the server is told, with the algorithms in `wire/lua`. `connection` carries that
//! to the right server, and `limiter` has the public types.

mod connection;
mod limiter;
mod wire;

pub use connection::{RedisAddress, RedisStore, RedisStoreBuilder};
pub use limiter::{
    RedisBuilder, RedisInTier, RedisLimit, RedisLimiter, RedisReceipt, RedisTieredLimiter,
    RedisWait, WhenAway, acquire_all, check_all,
};
