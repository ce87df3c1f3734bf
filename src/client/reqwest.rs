//! The layer as middleware for reqwest.

use std::future::poll_fn;
use std::mem::{swap, take};
use std::task::{Context, Poll};

use http::Extensions;
use reqwest_middleware::reqwest::{Body, Request, Response};
use reqwest_middleware::{Error, Middleware, Next, Result};

use super::ThrottleLayer;
use super::waiter::Transport;
use crate::Decision;

/// The layer's closures see an `http::Request<reqwest::Body>`, whose extensions are those of
/// `with_extension`. A request that is not sent fails with an `Error::Middleware` that downcasts to
/// a [`Decision`].
#[async_trait::async_trait]
impl Middleware for ThrottleLayer<Body> {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let mut waiter = lend_request(&mut request, extensions, |it| self.config.waiter_for(it))?;
        let receipts = poll_fn(|context| waiter.poll(&mut AlwaysReady, context)).await;
        let sent = self.config.sent(&waiter, receipts.map_err(Error::middleware)?);
        // This lets the next request of the queue go.
        drop(waiter);
        let mut response = next.run(request, extensions).await?;
        lend_head(&mut response, |head| self.config.finish(sent, head));
        Ok(response)
    }
}

/// reqwest has no backpressure to wait for.
struct AlwaysReady;

impl Transport for AlwaysReady {
    type Error = Decision;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<std::result::Result<(), Decision>> {
        Poll::Ready(Ok(()))
    }

    fn release(&mut self) {}
}

/// reqwest's own conversion and its inverse would give a request without a body an empty one.
fn lend_request<T>(
    request: &mut Request,
    extensions: &mut Extensions,
    read: impl FnOnce(&http::Request<Body>) -> T,
) -> Result<T> {
    let builder = http::Request::builder().method(request.method()).version(request.version());
    let builder = builder.uri(request.url().as_str());
    let mut lent = builder.body(Body::default()).map_err(Error::middleware)?;
    let mut exchange = |lent: &mut http::Request<Body>| {
        swap(lent.headers_mut(), request.headers_mut());
        swap(lent.extensions_mut(), extensions);
        if let Some(body) = request.body_mut() {
            swap(lent.body_mut(), body);
        }
    };
    exchange(&mut lent);
    let result = read(&lent);
    exchange(&mut lent);
    Ok(result)
}

fn lend_head(response: &mut Response, read: impl FnOnce(&http::response::Parts)) {
    let (mut head, ()) = http::Response::new(()).into_parts();
    (head.status, head.version) = (response.status(), response.version());
    head.headers = take(response.headers_mut());
    head.extensions = take(response.extensions_mut());
    read(&head);
    *response.headers_mut() = head.headers;
    *response.extensions_mut() = head.extensions;
}
