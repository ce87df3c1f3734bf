//! The two calls by which a framework that is not built on tower uses a layer.

use std::fmt;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode};

use super::decide::extras::Extras;
use super::decide::request::Disposition;
use super::response::body::Permits;
use super::response::headers::RateLimitHeaders;
use super::{RateLimitLayer, RequestHead};

impl RateLimitLayer {
    /// Decides one request, for a framework that has no middleware here. The error is the whole
    /// response to a refused request. An admitted one has waited for its turn, if it had to.
    ///
    /// Put the peer's `SocketAddr` in the request's extensions first. The body is not read, so a
    /// `Request<()>` will do.
    ///
    /// ```
    /// use bytes::Bytes;
    /// use dripgate::http::RateLimitLayer;
    /// use http::{Request, Response};
    /// use std::net::SocketAddr;
    ///
    /// async fn serve(
    ///     limits: &RateLimitLayer,
    ///     peer: SocketAddr,
    ///     mut request: Request<()>,
    /// ) -> Response<Bytes> {
    ///     request.extensions_mut().insert(peer);
    ///     let mut admitted = match limits.admit(&mut request).await {
    ///         Ok(admitted) => admitted,
    ///         Err(refusal) => return refusal,
    ///     };
    ///     let mut response = Response::new(Bytes::from("hello"));
    ///     admitted.finish(response.status(), response.headers_mut());
    ///     response
    /// }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future while the request waits for its turn refunds every limit.
    pub async fn admit<B>(&self, request: &mut Request<B>) -> Result<Admitted, Response<Bytes>> {
        let mut fields = RateLimitHeaders::None;
        let addressing = &self.rules.config.addressing;
        let mut disposition =
            self.rules.decide(&mut RequestHead::new(request, addressing), &mut fields);
        loop {
            disposition = match disposition {
                Disposition::Pass(mut extras) => {
                    if let Some(extras) = &mut extras {
                        extras.share_admission(request.extensions_mut());
                    }
                    return Ok(Admitted { fields, extras, permits: None });
                }
                Disposition::Refuse(response) => return Err(*response),
                Disposition::Hold(pending) => pending.wait().await.conclude(request, &mut fields),
            }
        }
    }
}

/// A request that [`RateLimitLayer::admit`] has let through. It counts as in flight until this is
/// dropped, so keep it until the response's body has been sent.
#[must_use = "the response gets its headers from `finish`"]
pub struct Admitted {
    fields: RateLimitHeaders,
    extras: Option<Box<Extras>>,
    pub(super) permits: Option<Permits>,
}

impl Admitted {
    /// Settles the request by its response, if the layer does that, and adds the rate-limit
    /// headers. Without this call the charge stands. A second call does nothing.
    pub fn finish(&mut self, status: StatusCode, headers: &mut HeaderMap) {
        if let Some(mut extras) = self.extras.take() {
            self.permits = extras.finish(status, headers, &mut self.fields);
        }
        self.fields.add_to_response(status, headers);
    }
}

impl fmt::Debug for Admitted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admitted").finish_non_exhaustive()
    }
}
