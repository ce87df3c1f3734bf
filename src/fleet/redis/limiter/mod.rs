//! The public limiters. Each turns a key into a `KeyLimit`, which asks its lease, the server or its
//! fallback. Only `local` uses the in-process engine.

mod builder;
mod context;
mod group;
mod heartbeat;
mod key_limit;
mod keyed;
mod known_blocks;
mod lease;
mod local;
mod operations;
mod per_key;
mod plan;
mod queue;
mod receipt;
mod tiered;
#[cfg(feature = "tower")]
mod tower;
mod uncancellable;
mod under;
mod unsent;
mod unsent_cost;
mod wait;

pub use builder::RedisBuilder;
pub use context::WhenAway;
pub use group::{RedisLimit, acquire_all, check_all};
pub use keyed::RedisLimiter;
pub use receipt::RedisReceipt;
pub use tiered::{RedisInTier, RedisTieredLimiter};
pub use wait::RedisWait;
