//! Different limits for different keys.

mod config;
mod limiter;
mod routes;
#[cfg(feature = "serde")]
mod serde;

pub use config::{Tier, Tiers};
pub use limiter::{InTier, TieredBuilder, TieredLimiter};
