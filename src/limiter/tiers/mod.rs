//! Different limits for different keys.

mod builder;
mod config;
mod in_tier;
mod limiter;
#[cfg(feature = "serde")]
mod serde;
mod staged;
pub(crate) mod state;

pub use builder::TieredBuilder;
#[cfg(feature = "redis")]
pub(crate) use config::Assignment;
pub use config::{Tier, Tiers};
pub use in_tier::InTier;
pub use limiter::TieredLimiter;
pub use staged::{StagedTiers, set_all_tiers};
