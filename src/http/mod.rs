//! Middleware for axum, hyper, tonic and any other tower service of `http` requests.
//!
//! Start at [`RateLimitLayer`]. A [`Rule`] says how one limiter finds a request's key.

mod admission;
pub(crate) mod backend;
mod body;
mod fields;
mod forwarded;
mod head;
mod ietf;
mod judge;
mod layer;
mod proxies;
mod refusal;
mod rule;
mod service;
mod shaping;
mod source;

pub use admission::{Admission, RequestReceipt};
pub use backend::KeyedLimiter;
pub use body::ResponseBody;
pub use fields::Dialect;
pub use forwarded::ProxyHeader;
pub use head::RequestHead;
pub use layer::RateLimitLayer;
pub use proxies::TrustedProxies;
pub use refusal::Refusal;
pub use rule::{Rule, WhenNoKey};
pub use service::{RateLimit, ResponseFuture};
