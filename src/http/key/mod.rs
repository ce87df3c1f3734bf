//! Who sent a request: its address behind proxies, and its key.

mod canonical;
pub(super) mod extractor;
pub(super) mod forwarded;
pub(super) mod head;
pub(crate) mod proxies;
mod redact;
pub(super) mod refused;
