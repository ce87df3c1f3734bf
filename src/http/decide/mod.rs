//! Asking the limiters about a request, and holding it until it may go.

pub(super) mod admission;
pub(crate) mod backend;
mod counting;
pub(super) mod extras;
mod in_flight;
pub(super) mod pending;
pub(super) mod request;
pub(super) mod rule_limiter;
pub(super) mod rule_set;
pub(super) mod settling;
