//! What a browser needs from a limited server.

use axum::body::Body;
use axum::{Router, routing::get};
use dripgate::http::{RateLimitLayer, Rule, WhenNoKey};
use http::header::{AUTHORIZATION, HeaderName, RETRY_AFTER};
use http::{Method, Request};
use tower_http::cors::{Any, CorsLayer};

use crate::support::*;

on_each_framework! {
    only_a_preflight_goes_without_a_key,
}

const ORIGIN: (&str, &[u8]) = ("origin", b"https://app.example");

fn preflight(peer: &str) -> Request<Body> {
    let mut request = from(peer, &[ORIGIN, ("access-control-request-method", b"GET")]);
    *request.method_mut() = Method::OPTIONS;
    request
}

fn by_token(when_no_key: WhenNoKey) -> RateLimitLayer {
    RateLimitLayer::new(Rule::by_header(frozen("1/h"), AUTHORIZATION).when_no_key(when_no_key))
}

fn cors() -> CorsLayer {
    let exposed = [RETRY_AFTER, HeaderName::from_static("ratelimit")];
    CorsLayer::new().allow_origin(Any).allow_headers([AUTHORIZATION]).expose_headers(exposed)
}

#[tokio::test]
async fn a_preflight_is_limited_by_its_address() {
    let app = Router::new().route("/", get(async || "")).layer(cors());
    let server = Server::of(app.layer(by_token(WhenNoKey::Refuse))).await;
    let allowed = server.send(preflight("192.0.2.1")).await;
    assert_eq!(allowed.status, 200);
    assert_eq!(allowed.header("access-control-allow-headers").unwrap(), "authorization");
    assert_eq!(server.send(preflight("192.0.2.1")).await.status, 429);

    for when_no_key in [WhenNoKey::Refuse, WhenNoKey::Share] {
        let layer = by_token(when_no_key);
        for (peer, status) in [("192.0.2.1", 200), ("192.0.2.1", 429), ("192.0.2.2", 200)] {
            assert_eq!(through(&layer, preflight(peer)).await.status, status);
        }
    }
}

async fn only_a_preflight_goes_without_a_key() {
    let layer = by_token(WhenNoKey::Refuse);
    let (mut get, mut options) = (preflight("192.0.2.1"), preflight("192.0.2.1"));
    *get.method_mut() = Method::GET;
    options.headers_mut().remove("access-control-request-method");
    for request in [get, options] {
        assert_eq!(through(&layer, request).await.status, 400);
    }
}

#[tokio::test]
async fn with_cors_outermost_a_script_can_read_a_refusal() {
    let app = Router::new().route("/", get(async || "")).layer(by_token(WhenNoKey::Refuse));
    let server = Server::of(app.layer(cors())).await;
    for status in [200, 429] {
        assert_eq!(server.send(preflight("192.0.2.1")).await.status, 200);
        let reply = server.send(request("/", &[ORIGIN, ("authorization", b"Bearer k")])).await;
        assert_eq!(reply.status, status);
        assert_eq!(reply.header("access-control-allow-origin").unwrap(), "*");
        assert!(reply.header("access-control-expose-headers").unwrap().contains("retry-after"));
    }
}
