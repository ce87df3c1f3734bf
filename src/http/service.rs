//! The service that the layer makes, and its future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::decide::extras::Extras;
use super::decide::pending::PendingRequest;
use super::decide::request::Disposition;
use super::decide::rule_set::RuleSet;
use super::response::headers::RateLimitHeaders;
use super::{RequestHead, ResponseBody};

/// A service behind a [`RateLimitLayer`](super::RateLimitLayer).
#[derive(Clone)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) rules: Arc<RuleSet>,
}

impl<S, B, R> Service<Request<B>> for RateLimit<S>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, B>;

    #[inline]
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut fields = RateLimitHeaders::None;
        let mut head = RequestHead::new(&request, &self.rules.config.addressing);
        match self.rules.decide(&mut head, &mut fields) {
            Disposition::Pass(None) => {
                ResponseFuture { called: Some(self.inner.call(request)), fields, rest: None }
            }
            disposition => self.act_on(disposition, request, fields),
        }
    }
}

impl<S: Clone> RateLimit<S> {
    #[inline(never)]
    fn act_on<B>(
        &mut self,
        disposition: Disposition,
        request: Request<B>,
        fields: RateLimitHeaders,
    ) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        if !matches!(disposition, Disposition::Pass(_)) {
            // Being ready may hold a permit that only a call would use. A fresh clone frees it.
            self.inner = self.inner.clone();
        }
        let (called, rest) = match disposition {
            Disposition::Pass(extras) => call(&mut self.inner, request, extras),
            Disposition::Refuse(response) => (None, Some(Rest::Refuse(response))),
            Disposition::Hold(pending) => hold(self.inner.clone(), request, pending),
        };
        ResponseFuture { called, fields, rest }
    }
}

/// The inner service's future, if it has been called, and what else is left to do.
type Progress<S, B> = (Option<<S as Service<Request<B>>>::Future>, Option<Rest<S, B>>);

fn call<S: Service<Request<B>>, B>(
    inner: &mut S,
    mut request: Request<B>,
    mut extras: Option<Box<Extras>>,
) -> Progress<S, B> {
    if let Some(extras) = &mut extras {
        extras.share_admission(request.extensions_mut());
    }
    (Some(inner.call(request)), extras.map(Rest::Finish))
}

fn hold<S: Service<Request<B>>, B>(
    inner: S,
    request: Request<B>,
    pending: Box<PendingRequest>,
) -> Progress<S, B> {
    let held = Held { inner, request, waiting: Box::pin(pending.wait()), waited: None };
    (None, Some(Rest::Hold(Box::new(held))))
}

pin_project! {
    /// The future of a [`RateLimit`] service.
    ///
    /// # Cancel safety
    ///
    /// Dropping it while its request waits for a turn refunds every limit, and those behind move up.
    /// Once the inner service has been called, the charge stands. Permits in flight are freed either way.
    ///
    /// # Panics
    ///
    /// If it is polled again after it has finished, or has to wait outside a tokio runtime.
    pub struct ResponseFuture<S, B> where S: Service<Request<B>> {
        #[pin]
        called: Option<S::Future>,
        fields: RateLimitHeaders,
        rest: Option<Rest<S, B>>,
    }
}

/// What is left to do besides the inner call. The large cases are boxed, so that an ordinary
/// request moves a small future.
enum Rest<S, B> {
    Finish(Box<Extras>),
    Refuse(Box<Response<Bytes>>),
    Hold(Box<Held<S, B>>),
}

struct Held<S, B> {
    inner: S,
    request: Request<B>,
    waiting: Pin<Box<dyn Future<Output = Box<PendingRequest>> + Send>>,
    waited: Option<Box<PendingRequest>>,
}

impl<S: Service<Request<B>>, B> Held<S, B> {
    /// Ready once the wait is over, and the inner service is ready too if it will be called.
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        let waited = match &mut self.waited {
            Some(waited) => waited,
            None => self.waited.insert(ready!(self.waiting.as_mut().poll(context))),
        };
        if waited.decision.is_allowed() || waited.set.is_dry_run {
            return self.inner.poll_ready(context);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S, B, R> ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>>,
{
    /// The path of a request that has not reached the inner service.
    #[inline(never)]
    fn poll_uncalled(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        let mut this = self.as_mut().project();
        if let Some(Rest::Hold(held)) = this.rest {
            ready!(held.poll_ready(context))?;
        }
        let refusal = match this.rest.take() {
            Some(Rest::Refuse(response)) => response,
            Some(Rest::Hold(held)) => {
                let Held { mut inner, request, waited, .. } = *held;
                let mut waited = waited.expect("the wait is over");
                let (called, rest) = match waited.conclude(&request, this.fields) {
                    Disposition::Pass(extras) => call(&mut inner, request, extras),
                    Disposition::Refuse(response) => (None, Some(Rest::Refuse(response))),
                    Disposition::Hold(pending) => hold(inner, request, pending),
                };
                this.called.set(called);
                *this.rest = rest;
                return self.poll(context);
            }
            _ => panic!("a finished `ResponseFuture` was polled again"),
        };
        Poll::Ready(Ok(refusal.map(ResponseBody::refusal)))
    }
}

impl<S, B, R> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>>,
{
    type Output = Result<Response<ResponseBody<R>>, S::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.as_mut().project();
        let Some(called) = this.called.as_pin_mut() else { return self.poll_uncalled(context) };
        called.poll(context).map_ok(|response| {
            let mut response = response.map(ResponseBody::inner);
            if let Some(Rest::Finish(extras)) = this.rest {
                let permits = extras.finish(response.status(), response.headers(), this.fields);
                response.body_mut().hold(permits);
            }
            this.fields.add_to_response(response.status(), response.headers_mut());
            response
        })
    }
}

/// So that one of a tonic server's services can be limited alone.
#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for RateLimit<S> {
    const NAME: &'static str = S::NAME;
}

impl<S: fmt::Debug> fmt::Debug for RateLimit<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut service = f.debug_struct("RateLimit");
        service.field("inner", &self.inner).field("rules", &self.rules.config.all_rules).finish()
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
