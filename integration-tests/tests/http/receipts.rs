//! Correcting a request's cost afterwards.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::body::Body;
use axum::extract::Path;
use axum::{Extension, Router, routing::get};
use dripgate::http::{Admission, RateLimitLayer, Rule};
use dripgate::{AddressKey, Limiter};
use http::{HeaderMap, StatusCode, Uri};
use tokio::sync::Semaphore;

use crate::support::*;

fn remaining(limiter: &Limiter<AddressKey>) -> u64 {
    limiter.peek(&ip("127.0.0.1").into()).remaining()
}

#[tokio::test]
async fn a_handler_settles_or_refunds() {
    let (tokens, calls) = (frozen("100/h"), frozen("100/h"));
    let layer = RateLimitLayer::new(tokens.clone())
        .and(Rule::by_address(calls.clone()).fixed_cost(1))
        .cost(|_| 10)
        .with_admission();
    let handler = async |Path(what): Path<String>, Extension(admission): Extension<Admission>| {
        let receipt = admission.take_receipt().unwrap();
        assert!(admission.take_receipt().is_none());
        assert_eq!(receipt.cost(), 10);
        match what.as_str() {
            "keep" => drop(receipt),
            "refund" => receipt.refund(),
            actual => receipt.settle(actual.parse().unwrap()),
        }
        admission.decision().remaining().to_string()
    };
    let server = Server::of(Router::new().route("/{what}", get(handler)).layer(layer)).await;
    for (path, seen, after) in [
        ("/keep", "90", [90, 99]),
        ("/refund", "80", [90, 99]),
        ("/3", "80", [87, 98]),
        ("/500", "77", [0, 97]),
    ] {
        assert_eq!(server.get(path).await.text, seen);
        assert_eq!([&tokens, &calls].map(remaining), after, "{path}");
    }
    assert_eq!(server.get("/0").await.status, 429);
}

#[tokio::test]
async fn a_response_stream_settles_and_the_hook_leaves_its_receipt_alone() {
    let tokens = frozen("100/h");
    let layer = RateLimitLayer::new(tokens.clone()).with_admission().count_only(|_| false);
    let handler = async |Extension(admission): Extension<Admission>| {
        let receipt = admission.take_receipt().unwrap();
        Body::from_stream(futures_util::stream::once(async move {
            tokio::task::yield_now().await;
            receipt.settle(42);
            Ok::<_, Infallible>("done")
        }))
    };
    let server = Server::of(Router::new().route("/", get(handler)).layer(layer)).await;
    assert_eq!(server.get("/").await.text, "done");
    assert_eq!(remaining(&tokens), 58);
}

#[tokio::test]
async fn every_request_that_reaches_a_handler_has_an_admission() {
    let layer = RateLimitLayer::new(frozen("1/h")).with_admission().dry_run(true);
    let layer = layer.exempt(|request| request.uri() == "/exempt");
    let handler = async |Extension(it): Extension<Admission>| {
        format!("{:?} {}", it.decision().outcome(), it.take_receipt().is_some())
    };
    let server = Server::of(Router::new().fallback(handler).layer(layer)).await;
    assert_eq!(server.get("/").await.text, "Allowed true");
    assert_eq!(server.get("/").await.text, "Limited false");
    assert_eq!(server.get("/exempt").await.text, "Allowed false");
}

#[tokio::test]
async fn a_response_header_settles() {
    let tokens = frozen("100/h");
    let layer = RateLimitLayer::new(tokens.clone())
        .settle_by_response(|_, headers| headers.get("x-cost")?.to_str().ok()?.parse().ok());
    let handler = async |Path(cost): Path<String>| [("x-cost", cost)];
    let server = Server::of(Router::new().route("/{cost}", get(handler)).layer(layer)).await;
    assert_eq!(server.get("/30").await.header("ratelimit").unwrap(), r#""default";r=70;t=2520"#);
    server.get("/unknown").await;
    assert_eq!(remaining(&tokens), 69);
}

/// Answers with the status in the path, and reports the cost in the query, if any.
async fn upstream(Path(status): Path<u16>, uri: Uri) -> (StatusCode, HeaderMap) {
    let reported = uri.query().and_then(|query| query.split_once('='));
    let headers = reported.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    (StatusCode::from_u16(status).unwrap(), headers.into_iter().collect())
}

#[tokio::test]
async fn an_error_that_reports_no_cost_is_not_billed_and_still_counts_as_a_request() {
    let (tokens, requests) = (frozen("10k/month"), frozen("7/h"));
    let layer = RateLimitLayer::new(tokens.clone())
        .and(Rule::by_address(requests).fixed_cost(1))
        .cost(|_| 4_000)
        .settle_by_response(|_, headers| headers.get("x-tokens")?.to_str().ok()?.parse().ok());
    let server = Server::of(Router::new().route("/{status}", get(upstream)).layer(layer)).await;
    for (path, status, left) in [
        ("/404", 404, 10_000),
        ("/502", 502, 10_000),
        ("/200?grpc-status=14", 200, 10_000),
        ("/500?x-tokens=30", 500, 9_970),
        ("/200?x-tokens=70", 200, 9_900),
        ("/200?grpc-status=0", 200, 5_900),
        ("/404", 404, 5_900),
        ("/404", 429, 5_900),
    ] {
        assert_eq!((server.get(path).await.status, remaining(&tokens)), (status, left), "{path}");
    }
}

#[tokio::test]
async fn an_error_keeps_its_charge_in_a_layer_that_does_not_settle_by_response() {
    let plain = || RateLimitLayer::new(frozen("2/h"));
    for layer in [plain(), plain().with_admission(), plain().count_only(|it| it.is_client_error())]
    {
        let server = Server::of(Router::new().route("/{status}", get(upstream)).layer(layer)).await;
        for status in [401, 401, 429] {
            assert_eq!(server.get("/401").await.status, status);
        }
    }
}

#[tokio::test]
async fn a_login_route_counts_only_failures_even_in_parallel() {
    let layer = RateLimitLayer::new(frozen("sliding-log 3/15min"));
    let (verifier, guesses) = (Arc::new(Semaphore::new(0)), Arc::new(AtomicUsize::new(0)));
    let wrong = {
        let (verifier, guesses) = (verifier.clone(), guesses.clone());
        async move || {
            guesses.fetch_add(1, SeqCst);
            let _permit = verifier.acquire().await;
            StatusCode::UNAUTHORIZED
        }
    };
    let app = Router::new().route("/right", get(async || "")).route("/wrong", get(wrong));
    let server = Server::of(app.layer(layer.count_only(|status| !status.is_success()))).await;
    for _ in 0..10 {
        assert_eq!(server.get("/right").await.status, 200);
    }

    let attempts = [(); 10].map(|()| tokio::spawn(server.get("/wrong")));
    let refused = || attempts.iter().filter(|attempt| attempt.is_finished()).count();
    until(|| refused() + guesses.load(SeqCst) == 10).await;
    assert_eq!(guesses.load(SeqCst), 3);
    verifier.add_permits(1);
    until(|| refused() == 10).await;
    assert_eq!(server.get("/right").await.status, 429);
}

#[tokio::test]
async fn a_handler_settles_each_of_stacked_layers() {
    let limiters = [(); 3].map(|()| frozen("100/h"));
    let [inner, between, outer] = limiters.clone().map(RateLimitLayer::new);
    let handler = async |Extension(inner): Extension<Admission>| {
        let outer = inner.outer().unwrap();
        assert!(outer.outer().is_none());
        inner.take_receipt().unwrap().settle(20);
        outer.take_receipt().unwrap().settle(7);
    };
    let app = Router::new().route("/", get(handler)).layer(inner.with_admission());
    let server = Server::of(app.layer(between).layer(outer.with_admission())).await;
    assert_eq!(server.get("/").await.status, 200);
    assert_eq!(limiters.each_ref().map(remaining), [80, 99, 93]);
}
