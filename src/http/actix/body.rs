//! A response body that holds its request's permits, or only states a length.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use actix_web::body::{BodySize, BoxBody, MessageBody};
use bytes::Bytes;

use crate::http::response::body::Permits;

pub(super) struct SizedBody {
    inner: BoxBody,
    unsent: BodySize,
    permits: Option<Permits>,
}

impl SizedBody {
    /// Holds `permits` until `body` ends, fails or is dropped.
    pub(super) fn holding(body: impl MessageBody + 'static, permits: Option<Permits>) -> BoxBody {
        let inner = body.boxed();
        if permits.is_none() {
            return inner;
        }
        Self { unsent: inner.size(), inner, permits }.boxed()
    }

    /// The body of `length` bytes that an answer to `HEAD` leaves out.
    pub(super) fn omitted(length: u64) -> BoxBody {
        Self { inner: ().boxed(), unsent: BodySize::Sized(length), permits: None }.boxed()
    }
}

impl MessageBody for SizedBody {
    type Error = <BoxBody as MessageBody>::Error;

    fn size(&self) -> BodySize {
        self.unsent
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        let chunk = ready!(Pin::new(&mut self.inner).poll_next(context));
        if let (Some(Ok(bytes)), BodySize::Sized(unsent)) = (&chunk, &mut self.unsent) {
            *unsent = unsent.saturating_sub(bytes.len() as u64);
        }
        // Before the client can see the end, so that its next request finds the permit free.
        if !matches!(chunk, Some(Ok(_))) || self.unsent == BodySize::Sized(0) {
            self.permits = None;
        }
        Poll::Ready(chunk)
    }
}
