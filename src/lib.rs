//! A rate limiter that is exact and lock-free, and needs no sizing or cleaning up.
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
//! A [`Policy`] says how much is allowed. A [`Limiter`] enforces it for each key, and a
//! [`DirectLimiter`] for all callers together. Each call returns a [`Decision`].
//!
//! [The tutorial](guide::tutorial) grows this example into a gateway with plans, and
//! [the manual](guide) has a page for each job.
//!
//! # Features
//!
//! No feature is on by default.
//!
//! | feature | adds |
//! |---|---|
//! | `axum`, `actix-web`, `tonic`, `tower` | [middleware for servers](guide::http) |
//! | `reqwest`, `client` | [middleware for clients](guide::clients) |
//! | `tokio`, `any-runtime` | `.await` on a [`Wait`] |
//! | `tokio`, `futures` | [pacing](guide::streams) of async streams |
//! | `calendar` | [months, billing days and time zones](guide::policy_text#calendar-windows) |
//! | `tiers`, `serde` | [named plans](guide::plans), and [files of them](guide::tier_files) |
//! | `shared` | [one limit for the processes of a host](guide::shared) |
//! | `redis`, `redis-tls` | [one limit for many hosts](guide::fleet) |
//! | `save` | [saving and restoring usage](guide::saving) |
//! | `metrics`, `tracing` | [counters and events](guide::monitoring) |
//! | `cli` | the `dripgate` command, for [logs](guide::replay) and [shared files](guide::shared#from-the-shell) |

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
mod stable_key;
mod store;
mod sync;
mod trace;

#[cfg(feature = "client")]
pub mod client;
pub mod fleet;
// Its examples need servers and clients, so `integration-tests` runs them.
#[cfg(all(doc, not(doctest)))]
pub mod guide;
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
#[cfg(feature = "shared")]
pub use stable_key::SharedKey;
pub use store::table::WhenFull;
#[cfg(dripgate_loom)]
pub use sync::model::{racing, search};

/// Runs the README's example.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
