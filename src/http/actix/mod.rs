//! The layer as actix-web middleware.

mod body;
mod convert;

use std::future::{Ready, ready};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use actix_web::body::MessageBody;
use actix_web::dev::{Extensions, Service, ServiceRequest, ServiceResponse, Transform};
use actix_web::error::ErrorBadRequest;
use actix_web::{Error, HttpMessage, HttpResponse};

use super::{Admission, Admitted, RateLimit, RateLimitLayer};
use body::SizedBody;

/// Copies one type of value from actix-web's extensions to those that rules read.
pub(super) type CopyExtension = fn(&Extensions, &mut http::Extensions);

fn copy_extension<T: Clone + Send + Sync + 'static>(from: &Extensions, to: &mut http::Extensions) {
    if let Some(value) = from.get::<T>() {
        to.insert(value.clone());
    }
}

impl RateLimitLayer {
    /// Shows the `T` that earlier actix-web middleware has attached to a request, such as its
    /// user, in [`RequestHead::extensions`](super::RequestHead::extensions). actix-web's
    /// extensions cannot be listed, so name each type that a rule reads.
    pub fn actix_extension<T: Clone + Send + Sync + 'static>(self) -> Self {
        self.with(|config| config.actix_extensions.push(copy_extension::<T>))
    }
}

/// Build the layer outside the closure of `HttpServer::new`, and `wrap` a clone inside it. A
/// limiter that is built inside would give each worker a limit of its own.
impl<S, B> Transform<S, ServiceRequest> for RateLimitLayer
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Transform = RateLimit<Rc<S>>;
    type InitError = ();
    type Future = Ready<Result<Self::Transform, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        ready(Ok(RateLimit { inner: Rc::new(inner), rules: self.rules.clone() }))
    }
}

impl<S, B> Service<ServiceRequest> for RateLimit<Rc<S>>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<ServiceResponse, Error>>>>;

    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let (layer, inner) =
            (RateLimitLayer { rules: Arc::clone(&self.rules) }, self.inner.clone());
        Box::pin(async move {
            let mut head = head_of(&request, &layer.rules.config.actix_extensions)?;
            let mut admitted = match layer.admit(&mut head).await {
                Ok(admitted) => admitted,
                Err(refusal) => return Ok(request.into_response(convert::response(refusal))),
            };
            if let Some(admission) = head.extensions_mut().remove::<Admission>() {
                request.extensions_mut().insert(admission);
            }
            match inner.call(request).await {
                Ok(mut response) => {
                    let headers = finish(&mut admitted, response.response());
                    convert::copy_rate_limit_headers(&headers, response.headers_mut());
                    Ok(response.map_body(|_, body| SizedBody::holding(body, admitted.permits)))
                }
                // In actix-web an error is a response too, such as the 401 of inner middleware.
                Err(mut error) => {
                    let headers = finish(&mut admitted, &error.error_response());
                    error.add_response_mapper(move |mut response| {
                        convert::copy_rate_limit_headers(&headers, response.headers_mut());
                        response
                    });
                    Err(error)
                }
            }
        })
    }
}

fn head_of(request: &ServiceRequest, copies: &[CopyExtension]) -> Result<http::Request<()>, Error> {
    let mut head = convert::request(request.head()).map_err(ErrorBadRequest)?;
    copy_extension::<Admission>(&request.extensions(), head.extensions_mut());
    for copy in copies {
        copy(&request.extensions(), head.extensions_mut());
    }
    Ok(head)
}

/// Settles by the response, and returns its headers with the layer's among them.
fn finish<B>(admitted: &mut Admitted, response: &HttpResponse<B>) -> http::HeaderMap {
    let mut headers = convert::headers(response.headers());
    admitted.finish(convert::status(response.status()), &mut headers);
    headers
}
