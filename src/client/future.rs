//! One request, from its wait to its response.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::BoxError;
use super::config::{Config, Sent};
use super::waiter::{Transport, Waiter};

pin_project! {
    /// The future of a [`Throttle`](super::Throttle) service. Its request joins the queue when it
    /// is first polled.
    ///
    /// # Cancel safety
    ///
    /// Dropping it before its request is sent refunds every limit, and those behind move up. Once
    /// the inner service has been called, the charge stands, and the response goes unread.
    ///
    /// # Panics
    ///
    /// If it is polled again after it has finished, or has to sleep where a [`Wait`](crate::Wait)
    /// cannot.
    pub struct ResponseFuture<S, B> where S: Service<Request<B>> {
        config: Arc<Config<B>>,
        #[pin]
        state: State<S, B, S::Future>,
    }
}

pin_project! {
    #[project = StateRef]
    #[project_replace = StateOwned]
    enum State<S, B, F> {
        Waiting { inner: S, request: Request<B>, waiter: Box<Waiter> },
        Sent { #[pin] response: F, sent: Option<Box<Sent>> },
        Finished,
    }
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    pub(super) fn new(inner: S, request: Request<B>, config: Arc<Config<B>>) -> Self {
        let waiter = Box::new(config.waiter_for(&request));
        Self { config, state: State::Waiting { inner, request, waiter } }
    }
}

impl<S, B, R> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>> + Clone,
{
    type Output = Result<Response<R>, BoxError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (config, mut state) = (this.config, this.state);
        if let StateRef::Waiting { inner, waiter, .. } = state.as_mut().project() {
            let receipts = ready!(waiter.poll(&mut InnerService(inner, PhantomData), context));
            if let StateOwned::Waiting { mut inner, request, waiter } =
                state.as_mut().project_replace(State::Finished)
            {
                let sent = Some(Box::new(config.sent(&waiter, receipts?)));
                state.set(State::Sent { response: inner.call(request), sent });
            }
        }
        let StateRef::Sent { response, sent } = state.as_mut().project() else {
            panic!("a finished `ResponseFuture` was polled again")
        };
        let response = ready!(response.poll(context)).map(|response| {
            let (head, body) = response.into_parts();
            // Before the inner future is dropped, which may free a permit and let others go.
            if let Some(sent) = sent.take() {
                config.finish(*sent, &head);
            }
            Response::from_parts(head, body)
        });
        state.set(State::Finished);
        Poll::Ready(response.map_err(Into::into))
    }
}

struct InnerService<'a, S, R>(&'a mut S, PhantomData<R>);

impl<S: Service<R, Error: Into<BoxError>> + Clone, R> Transport for InnerService<'_, S, R> {
    type Error = BoxError;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(context).map_err(Into::into)
    }

    /// A fresh clone holds no permit and waits for none.
    fn release(&mut self) {
        *self.0 = self.0.clone();
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
