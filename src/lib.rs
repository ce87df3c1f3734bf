#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod address;
mod algorithm;
mod clock;
mod decision;
mod engine;
mod error;
mod limiter;
mod log_store;
#[cfg(feature = "metrics")]
mod metrics;
mod policy;
mod sync;
mod table;
#[cfg(feature = "tiers")]
mod tiers;
mod wait;

pub mod fleet;
#[cfg(feature = "tower")]
pub mod http;

pub use address::AddressKey;
pub use algorithm::Outcome;
#[cfg(feature = "tokio")]
pub use clock::TokioClock;
pub use clock::{Clock, ManualClock};
pub use decision::Decision;
pub use engine::Stats;
pub use error::{Error, ErrorKind};
pub use limiter::{
    Builder, DirectLimiter, Lease, Limit, Limiter, Receipt, Verdict, acquire_all, check_all,
};
pub use policy::{Algorithm, Policy};
#[cfg(dripgate_loom)]
pub use sync::model::hide_stale_values;
pub use table::WhenFull;
#[cfg(feature = "tiers")]
pub use tiers::{InTier, Tier, TieredBuilder, TieredLimiter, Tiers};
pub use wait::Wait;

/// Runs the examples in `docs/`.
#[cfg(all(doctest, feature = "axum", feature = "redis", feature = "serde"))]
mod pages {
    #[doc = include_str!("../docs/algorithms.md")]
    mod algorithms {}
    #[doc = include_str!("../docs/fleet.md")]
    mod fleet {}
    #[doc = include_str!("../docs/http.md")]
    mod http {}
}
