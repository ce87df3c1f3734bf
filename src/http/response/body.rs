//! The body of a response that may be a refusal, or hold permits.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use smallvec::SmallVec;

use crate::Permit;

/// A request's permits. An `Arc` is one word and drops out of line, so other bodies pay nothing for
/// them. They are only ever dropped, which a panic cannot leave half done.
#[derive(Debug)]
pub(in crate::http) struct Permits {
    held: AssertUnwindSafe<Arc<SmallVec<[Permit; 2]>>>,
}

impl Permits {
    pub(in crate::http) fn new(permits: SmallVec<[Permit; 2]>) -> Self {
        Self { held: AssertUnwindSafe(Arc::new(permits)) }
    }

    pub(in crate::http) fn join(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        match (one, other) {
            (Some(one), Some(other)) => {
                // Neither `Arc` is ever cloned.
                let both = [one, other].into_iter().filter_map(|it| Arc::into_inner(it.held.0));
                Some(Self::new(both.flatten().collect()))
            }
            (one, other) => one.or(other),
        }
    }
}

pin_project! {
    /// The inner service's body, or a refusal's. It lets the layer wrap a service whose own body
    /// cannot be made from text. Under an [`InFlight`](crate::InFlight) rule, it holds the
    /// request's permits until it ends, fails or is dropped.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    #[derive(Debug)]
    enum Kind<B> {
        Inner { #[pin] body: B, permits: Option<Permits> },
        Refusal { unsent: Bytes },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(in crate::http) fn inner(body: B) -> Self {
        Self { kind: Kind::Inner { body, permits: None } }
    }

    pub(in crate::http) fn hold(&mut self, held: Option<Permits>) {
        if let Kind::Inner { permits, .. } = &mut self.kind {
            *permits = held;
        }
    }

    pub(in crate::http) fn refusal(unsent: Bytes) -> Self {
        Self { kind: Kind::Refusal { unsent } }
    }
}

/// An empty body, which outer layers such as CORS need for answers of their own.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::refusal(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().kind.project() {
            KindProjection::Inner { body, permits: None } => body.poll_frame(context),
            KindProjection::Inner { mut body, permits } => {
                let frame = ready!(body.as_mut().poll_frame(context));
                // Before the client can see the end, so its next request finds the permit free.
                if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) || body.is_end_stream() {
                    *permits = None;
                }
                Poll::Ready(frame)
            }
            KindProjection::Refusal { unsent } => {
                Poll::Ready((!unsent.is_empty()).then(|| Ok(Frame::data(std::mem::take(unsent)))))
            }
        }
    }

    // A gRPC refusal must end the stream with its headers, which hyper does on seeing this.
    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Refusal { unsent } => unsent.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Refusal { unsent } => SizeHint::with_exact(unsent.len() as u64),
        }
    }
}
