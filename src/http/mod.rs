//! Middleware for axum, actix-web, hyper, tonic and any other tower service of `http` requests.
//!
//! Start at [`RateLimitLayer`]. A [`Rule`] says how one limiter finds a request's key. Other
//! frameworks call [`RateLimitLayer::admit`].

#[cfg(feature = "actix-web")]
mod actix;
mod adapter;
mod config;
pub(crate) mod decide;
pub(crate) mod key;
mod layer;
pub(crate) mod response;
mod rule;
mod service;

pub use adapter::Admitted;
pub use decide::admission::{Admission, RequestReceipt};
pub use decide::backend::KeyedLimiter;
pub use key::forwarded::ProxyHeader;
pub use key::head::RequestHead;
pub use key::proxies::TrustedProxies;
pub use layer::RateLimitLayer;
pub use response::body::ResponseBody;
pub use response::headers::Dialect;
pub use response::refusal::Refusal;
pub use rule::{IntoRule, Rule, WhenNoKey};
pub use service::{RateLimit, ResponseFuture};
