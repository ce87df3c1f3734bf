//! A rate limiter for latency-critical servers: lock-free, exact, and fixed in memory.
//!
//! ```
//! use dripgate::Limiter;
//!
//! let limiter = Limiter::<str>::new("10/s burst 50".parse()?);
//! let decision = limiter.check("alice");
//! assert!(decision.is_allowed());
//! assert_eq!(decision.remaining(), 49);
//! # Ok::<(), dripgate::Error>(())
//! ```
//!
//! | to | start at | feature |
//! |---|---|---|
//! | choose an algorithm and a rate | [`Policy`] | |
//! | limit each key, or everything together | [`Limiter`], [`DirectLimiter`] | |
//! | keep a limit's state in your own struct | [`Meter`] | |
//! | correct a cost afterwards | [`Receipt`] | |
//! | wait for a turn | [`Wait`] | `tokio` or `any-runtime` to `.await` |
//! | combine limits | [`check_all`] | |
//! | cap calls in flight | [`InFlight`] | |
//! | ban a key for a time | [`Limiter::block_for`] | |
//! | test without sleeping | [`ManualClock`] | |
//! | give keys different limits | `TieredLimiter` | `tiers`; `serde` for a config file |
//! | count by calendar months or local days | [`Policy`] | `calendar` |
//! | keep usage across a restart | `Saveable` | `save` |
//! | pace bytes, streams and sinks | [`pace`] | `tokio` or `futures` if async |
//! | call an API that has limits | `client::ThrottleLayer` | `reqwest` or `client` |
//! | protect an HTTP or gRPC server | `http::RateLimitLayer` | `axum`, `actix-web`, `tonic` or `tower`; `metrics` |
//! | log refusals, blocks and outages | events with the target `dripgate` | `tracing` |
//! | share a limit among instances | [`fleet`] | `redis` or `redis-tls` for a server |
//!
//! No feature is on by default. The manual is the package's `README.md` and `docs/`.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod address;
mod algorithm;
mod clock;
mod decision;
mod engine;
mod error;
mod limiter;
#[cfg(feature = "metrics")]
mod metrics;
mod policy;
#[cfg(feature = "save")]
mod save;
mod store;
mod sync;
mod trace;

#[cfg(feature = "client")]
pub mod client;
pub mod fleet;
#[cfg(feature = "tower")]
pub mod http;
pub mod pace;

pub use address::AddressKey;
pub use algorithm::Outcome;
#[cfg(feature = "tokio")]
pub use clock::TokioClock;
pub use clock::{Clock, ManualClock};
pub use decision::Decision;
pub use engine::Stats;
pub use error::{Error, ErrorKind};
pub use limiter::in_flight::{InFlight, InFlightBuilder, Permit, PermitWait};
#[cfg(feature = "tiers")]
pub use limiter::tiers::{
    InTier, StagedTiers, Tier, TieredBuilder, TieredLimiter, Tiers, set_all_tiers,
};
pub use limiter::wait::Wait;
pub use limiter::{
    Builder, DirectLimiter, Lease, Limit, Limiter, Meter, MeterState, Receipt, Under, Verdict,
    acquire_all, check_all,
};
pub use policy::{Algorithm, Policy};
#[cfg(feature = "save")]
pub use save::{Restored, Saveable};
pub use store::table::WhenFull;
#[cfg(dripgate_loom)]
pub use sync::model::{racing, search};

/// Runs the README's example.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
