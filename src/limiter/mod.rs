//! The public types that bring keys to an engine.

mod builder;
mod direct;
mod group;
pub(crate) mod group_rules;
pub(crate) mod hasher;
pub(crate) mod in_flight;
mod keyed;
mod lease;
mod meter;
mod operations;
#[cfg(feature = "save")]
pub(crate) mod portable;
mod receipt;
pub(crate) mod report;
mod route;
#[cfg(feature = "shared")]
mod shared;
#[cfg(feature = "shared")]
mod stable_hash;
#[cfg(feature = "tiers")]
pub(crate) mod tiers;
mod under;
pub(crate) mod wait;

pub use builder::Builder;
pub use direct::DirectLimiter;
pub use group::{Limit, Verdict, acquire_all, check_all};
#[cfg(feature = "tower")]
pub(crate) use group::{acquire_all_untraced, check_all_untraced, peek_all};
pub use keyed::Limiter;
pub use lease::Lease;
pub use meter::{Meter, MeterState};
use receipt::Charge;
pub use receipt::Receipt;
pub(crate) use route::Route;
pub use under::Under;
