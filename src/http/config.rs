//! All that a layer has been told.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;

use super::decide::settling::Settle;
use super::key::head::{Addressing, RequestHead};
use super::response::headers::Dialect;
use super::response::refusal::Refusal;
use super::rule::Rule;

type OfRequest<T> = dyn Fn(&RequestHead<'_>) -> T + Send + Sync;
type OfRefusal<T> = dyn Fn(&RequestHead<'_>, &Refusal<'_>) -> T + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct LayerConfig {
    /// Enforced or not, in the order in which they were added.
    pub all_rules: Vec<Rule>,
    pub addressing: Addressing,
    pub dialect: Dialect,
    pub is_dry_run: bool,
    pub shares_admission: bool,
    pub cost: Option<Arc<OfRequest<u64>>>,
    pub exemptions: Vec<Arc<OfRequest<bool>>>,
    pub on_refusal: Option<Arc<OfRefusal<()>>>,
    pub respond: Option<Arc<OfRefusal<Response<Bytes>>>>,
    pub settle: Option<Arc<Settle>>,
    #[cfg(feature = "actix-web")]
    pub actix_extensions: Vec<super::actix::CopyExtension>,
}
