//! Limits kept on a Redis or Valkey server.
//!
//! A limiter turns a key into a `Target`, which asks its lease, the server or its fallback. The
//! store routes each call to a `Node`, which sends calls in batches over a `Link`. The algorithms
//! are in `lua/`.

mod address;
mod batch;
mod builder;
mod group;
mod lease;
mod limiter;
mod link;
mod names;
mod node;
mod operations;
mod receipt;
mod script;
mod stock;
mod store;
mod target;
mod tiered;
mod topology;
#[cfg(feature = "tower")]
mod tower;

pub use address::RedisAddress;
pub use builder::{RedisBuilder, WhenAway};
pub use group::{RedisLimit, acquire_all, check_all};
pub use limiter::RedisLimiter;
pub use receipt::RedisReceipt;
pub use store::{RedisStore, RedisStoreBuilder};
pub use tiered::{RedisInTier, RedisTieredLimiter};
