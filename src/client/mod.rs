//! Middleware for HTTP clients, which keeps to a limit and obeys the server.
//!
//! Start at [`ThrottleLayer`], which is a tower layer and, with the `reqwest` feature, middleware
//! for reqwest.

mod backoff;
mod config;
mod future;
mod ietf;
mod layer;
mod queue;
mod quotas;
#[cfg(feature = "reqwest")]
mod reqwest;
mod reservation;
mod retry_after;
mod service;
mod values;
mod waiter;

pub use future::ResponseFuture;
pub use layer::ThrottleLayer;
pub use service::Throttle;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// One item for each of a layer's limits.
type PerLimit<T> = smallvec::SmallVec<[T; 2]>;
