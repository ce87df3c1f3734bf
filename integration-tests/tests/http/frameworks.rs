//! Runs one test under both tower and actix-web.
//!
//! Within such a test, `through` and `Server::behind` use the framework whose turn it is.

use std::cell::Cell;

use actix_web::dev::{Service, ServiceRequest, Transform, fn_service};
use actix_web::test::TestRequest;
use actix_web::web::{self, ServiceConfig};
use actix_web::{App, HttpResponse, HttpServer};
use axum::body::Body;
use dripgate::http::RateLimitLayer;
use http::{HeaderValue, Request};

use crate::support::{Reply, Server};

thread_local! {
    /// Each test has a thread of its own.
    pub static IS_ACTIX: Cell<bool> = const { Cell::new(false) };
}

/// Makes two tests of each of these `async fn`s.
macro_rules! on_each_framework {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn tower() {
                super::$test().await;
            }

            #[tokio::test]
            async fn actix() {
                $crate::frameworks::IS_ACTIX.set(true);
                super::$test().await;
                $crate::frameworks::IS_ACTIX.set(false);
            }
        }
    )*};
}

pub async fn through_actix(layer: &RateLimitLayer, request: Request<Body>) -> Reply {
    let method = request.method().as_str().parse().unwrap();
    let mut converted = TestRequest::with_uri(&request.uri().to_string()).method(method);
    for (name, value) in request.headers() {
        converted = converted.append_header((name.as_str(), value.as_bytes()));
    }
    if let Some(peer) = request.extensions().get() {
        converted = converted.peer_addr(*peer);
    }
    let hello = fn_service(async |request: ServiceRequest| {
        Ok(request.into_response(HttpResponse::Ok().body("hello")))
    });
    let service = layer.new_transform(hello).await.unwrap();
    let response = service.call(converted.to_srv_request()).await.unwrap();
    let headers = response.headers().iter().map(|(name, value)| {
        (name.as_str().parse().unwrap(), HeaderValue::from_bytes(value.as_bytes()).unwrap())
    });
    let (status, headers) = (response.status().as_u16(), headers.collect());
    let body = actix_web::test::read_body(response).await;
    Reply { status, headers, text: String::from_utf8(body.into()).unwrap() }
}

impl Server {
    pub fn actix(routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static) -> Self {
        let server = HttpServer::new(move || App::new().configure(routes.clone()));
        let server = server.workers(2).disable_signals().h1_allow_half_closed(false);
        let server = server.bind("127.0.0.1:0").unwrap();
        let address = server.addrs()[0];
        tokio::spawn(server.run());
        Self(address)
    }

    pub fn behind_actix(layer: RateLimitLayer) -> Self {
        Self::actix(move |routes| {
            let hello = web::to(async || "hello");
            routes.service(web::scope("").wrap(layer.clone()).default_service(hello));
        })
    }
}
