//! What a refused client is told.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::{Router, routing::get};
use dripgate::http::{RateLimitLayer, Rule, WhenNoKey};
use dripgate::{AddressKey, DirectLimiter, Limiter, ManualClock, WhenFull};
use futures_util::FutureExt;
use http::header::AUTHORIZATION;
use http::{Request, Response, StatusCode};
use tower::{Service, ServiceBuilder, ServiceExt, service_fn};

use crate::support::*;

on_each_framework! {
    retry_after_is_rounded_up_and_no_further,
    a_client_that_obeys_retry_after_is_admitted,
    a_refusal_is_a_problem_document,
    retry_after_is_left_out_when_waiting_cannot_help,
    a_full_table_is_a_503,
    a_replaced_response_keeps_the_headers,
    a_dry_run_reports_and_refuses_nothing,
    the_hook_gets_the_key_of_the_rule_that_refused,
    a_key_in_a_log_cannot_be_used_and_still_tells_clients_apart,
}

const PROBLEM_TYPES: &str = "https://iana.org/assignments/http-problem-types";

async fn retry_after_is_rounded_up_and_no_further() {
    const YEAR: u64 = 365 * 86_400;
    for offset in [0, 1, 86_400, YEAR, 5 * YEAR + 7, 10 * YEAR].map(Duration::from_secs) {
        for offset in [offset, offset + Duration::from_nanos(123_456_789)] {
            let clock = ManualClock::new();
            let layer = RateLimitLayer::new(limiter("default", "gcra 2/3s burst 1", &clock));
            let server = Server::behind(layer).await;
            clock.set(offset);
            assert_eq!(server.get("/").await.status, 200);
            for (millis, seconds) in [(100, "2"), (500, "1"), (1200, "1")] {
                clock.set(offset + Duration::from_millis(millis));
                let reply = server.get("/").await;
                assert_eq!(reply.status, 429);
                assert_eq!(reply.header("retry-after").unwrap(), seconds, "{offset:?} {millis}");
            }
        }
    }
}

async fn a_client_that_obeys_retry_after_is_admitted() {
    let mut random = fastrand::Rng::with_seed(7);
    for algorithm in ["token-bucket", "gcra", "fixed-window", "sliding-counter", "sliding-log"] {
        let clock = ManualClock::new();
        let layer = RateLimitLayer::new(limiter("short", &format!("{algorithm} 3/7s"), &clock))
            .and(Rule::by_address(limiter("long", &format!("{algorithm} 11/min"), &clock)));
        let server = Server::behind(layer).await;
        let mut refusals = 0;
        while refusals < 20 {
            clock.advance(Duration::from_millis(random.u64(..700)));
            let Some(wait) = server.get("/").await.header("retry-after") else { continue };
            clock.advance(Duration::from_secs(wait.parse::<u64>().unwrap() - 1));
            assert_eq!(server.get("/").await.status, 429, "{algorithm}, a second early");
            clock.advance(Duration::from_secs(1));
            assert_eq!(server.get("/").await.status, 200, "{algorithm}");
            refusals += 1;
        }
    }
}

async fn a_refusal_is_a_problem_document() {
    let server = Server::behind(RateLimitLayer::new(frozen("1/min"))).await;
    server.get("/").await;
    let refused = server.get("/").await;
    let expected = serde_json::json!({
        "type": format!("{PROBLEM_TYPES}#quota-exceeded"),
        "title": "Quota Exceeded",
        "status": 429,
        "detail": "over the rate limit",
        "violated-policies": ["default"],
    });
    assert_eq!((refused.status, refused.json()), (429, expected));
    assert_eq!(refused.header("content-length").unwrap(), refused.text.len().to_string());
}

async fn retry_after_is_left_out_when_waiting_cannot_help() {
    for (policy, detail) in [("5/s", "costs more"), ("blocked", "blocked")] {
        let refused = through(&RateLimitLayer::new(frozen(policy)).cost(|_| 6), anyone()).await;
        assert_eq!((refused.status, refused.header("retry-after")), (429, None));
        assert!(refused.json()["detail"].as_str().unwrap().contains(detail));
    }
}

async fn a_full_table_is_a_503() {
    let limiter = Limiter::builder("1/h".parse().unwrap()).clock(ManualClock::new()).max_keys(1);
    let layer = RateLimitLayer::new(limiter.when_full(WhenFull::Refuse).build().unwrap());
    for client in 0..=255 {
        let reply = through(&layer, from(&format!("192.0.2.{client}"), &[])).await;
        if reply.status != 200 {
            assert_eq!((reply.status, reply.header("retry-after")), (503, None));
            assert_eq!(reply.json()["type"], format!("{PROBLEM_TYPES}#temporary-reduced-capacity"));
            assert_eq!(reply.json()["title"], "Temporary Reduced Capacity");
            return;
        }
    }
    panic!("the table never filled");
}

#[tokio::test]
async fn a_server_without_peer_addresses_is_told_so() {
    let by_header = Rule::by_header(frozen("9/s"), AUTHORIZATION);
    let strict = Rule::by_address(frozen("9/s")).when_no_key(WhenNoKey::Refuse);
    let lenient = Rule::by_address(frozen("9/s")).when_no_key(WhenNoKey::Skip);
    for rule in [Rule::by_address(frozen("9/s")), by_header, strict, lenient] {
        let app = Router::new().route("/", get(async || "hello")).layer(RateLimitLayer::new(rule));
        let (listener, server) = listen().await;
        tokio::spawn(axum::serve(listener, app).into_future());
        let reply = server.get("/").await;
        assert_eq!(reply.status, 500);
        let detail = reply.json()["detail"].to_string();
        assert!(detail.contains("into_make_service_with_connect_info"), "{detail}");
    }
}

async fn a_replaced_response_keeps_the_headers() {
    let layer = RateLimitLayer::new(frozen("1/min")).respond_with(|request, refusal| {
        let mut response = Response::new(format!("{}: {refusal}", request.uri()));
        *response.status_mut() = StatusCode::FORBIDDEN;
        response
    });
    let server = Server::behind(layer).await;
    server.get("/").await;
    let refused = server.get("/page").await;
    assert_eq!((refused.status, refused.text.as_str()), (403, "/page: over the rate limit"));
    assert_eq!(refused.header("retry-after").unwrap(), "60");
    assert_eq!(refused.header("ratelimit").unwrap(), r#""default";r=0;t=60"#);
}

async fn a_dry_run_reports_and_refuses_nothing() {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let log = reports.clone();
    let layer = RateLimitLayer::new(frozen("1/min")).dry_run(true).on_refusal(move |_, refusal| {
        let names: String = refusal.refused_by().collect();
        log.lock().unwrap().push((refusal.status().as_u16(), names));
    });
    for _ in 0..2 {
        let reply = through(&layer, anyone()).await;
        assert_eq!((reply.status, reply.header("retry-after")), (200, None));
        assert_eq!(reply.header("ratelimit"), None);
    }
    assert_eq!(through(&layer, request("/", &[])).await.status, 200);
    assert_eq!(*reports.lock().unwrap(), [(429, "default".into()), (500, String::new())]);
}

#[tokio::test]
async fn a_refused_head_has_no_body() {
    let plain = RateLimitLayer::new(frozen("blocked"));
    let replaced = plain.clone().respond_with(|_, refusal| {
        Response::builder().status(refusal.status()).body("go away").unwrap()
    });
    for layer in [plain, replaced] {
        let length = through(&layer, anyone()).await.text.len().to_string();
        let head = |uri| Request::head(uri).body(axum::body::Body::empty()).unwrap();
        let mut client =
            Server::http2(layer.clone(), service_fn(hello)).await.connect_http2().await;
        let http2 =
            Reply::read(client.send_request(head("http://localhost/")).await.unwrap()).await;
        for reply in [http2, Server::behind(layer).await.send(head("/")).await] {
            assert_eq!((reply.status, reply.text.as_str()), (429, ""));
            assert_eq!(reply.header("content-length").unwrap(), length);
        }
    }
}

#[tokio::test]
async fn a_refusal_frees_the_inner_services_permit() {
    let stack = ServiceBuilder::new().layer(RateLimitLayer::new(frozen("blocked")));
    let mut service = stack.concurrency_limit(1).service(service_fn(hello));
    for (request, status) in [(anyone(), 429), (request("/", &[]), 500)] {
        assert_eq!(service.ready().await.unwrap().call(request).await.unwrap().status(), status);
        let mut other = service.clone();
        let ready = ServiceExt::<Request<axum::body::Body>>::ready(&mut other);
        assert!(ready.now_or_never().is_some());
    }
}

async fn the_hook_gets_the_key_of_the_rule_that_refused() {
    let by_token = || Rule::by_header(frozen("blocked"), AUTHORIZATION);
    let everyone = || DirectLimiter::new("blocked".parse().unwrap());
    let open = || RateLimitLayer::new(frozen::<AddressKey>("9/h"));
    for (layer, token, expected) in [
        (RateLimitLayer::new(frozen("blocked")).ipv4_prefix(24), "k", Some("192.0.2.0/24")),
        (RateLimitLayer::new(by_token()), "bearer k", Some(r#""...""#)),
        (RateLimitLayer::new(by_token()), "", Some("192.0.2.1")),
        (open().and(by_token()), "0123456789abc#1\u{9b}", Some(r#""...c#1\u{9b}""#)),
        (open().and(everyone()).and(by_token()).dry_run(true), "k", Some(r#""...""#)),
        (open().and(Rule::by_key(frozen::<u64>("blocked"), |_| Some(7))), "k", Some("7")),
        (open().and(everyone()), "k", None),
        (open().and(by_token().when_no_key(WhenNoKey::Share)), "", None),
        (open().and(by_token().when_no_key(WhenNoKey::Refuse)), "", None),
    ] {
        let (report, reports) = std::sync::mpsc::channel();
        let layer = layer.on_refusal(move |_, refusal| report.send(refusal.key_text()).unwrap());
        through(&layer, from("192.0.2.1", &[("authorization", token.as_bytes())])).await;
        let text = reports.try_recv().unwrap();
        let without_hash = text.as_deref().map(|it| it.rsplit_once('#').map_or(it, |it| it.0));
        assert_eq!(without_hash, expected);
    }
}

async fn a_key_in_a_log_cannot_be_used_and_still_tells_clients_apart() {
    let copied = Rule::by_key(frozen::<String>("blocked"), |request| {
        Some(request.headers()[AUTHORIZATION].to_str().unwrap().to_owned())
    });
    for rule in [Rule::by_header(frozen("blocked"), AUTHORIZATION), copied] {
        let (report, reports) = std::sync::mpsc::channel();
        let layer = RateLimitLayer::new(rule).on_refusal(move |request, refusal| {
            let whole = refusal.key::<str>().or(refusal.key::<String>()).unwrap();
            assert!(!format!("{request:?} {refusal:?} {refusal}").contains(&whole));
            report.send((whole, refusal.key_text().unwrap())).unwrap();
        });
        let mut seen = std::collections::HashSet::new();
        for (key, shown) in [
            ("Bearer key-0123456789f00d", "f00d"),
            ("Bearer key-9876543210f00d", "f00d"),
            ("Bearer fifteen-letters", ""),
            ("Basic YWxpY2U6b3BlbiBzZXNhbWU=", ""),
        ] {
            for is_first in [true, false] {
                through(&layer, from("192.0.2.1", &[("authorization", key.as_bytes())])).await;
                let (whole, text) = reports.try_recv().unwrap();
                let hash = text.strip_prefix(&format!("\"...{shown}\"#")).unwrap();
                assert_eq!((whole.as_str(), hash.len()), (key, 8));
                assert_eq!(seen.insert(text), is_first);
            }
        }
    }
}

#[tokio::test]
async fn the_hook_gets_a_key_of_any_type_also_after_a_wait() {
    #[derive(Clone, Debug, Hash, PartialEq)]
    struct User(u8);
    let queue = frozen::<User>("leaky-bucket 1/h queue 5");
    let (report, reports) = std::sync::mpsc::channel();
    let layer = RateLimitLayer::new(frozen("9/h"))
        .and(Rule::by_key(queue.clone(), |_| Some(User(7))))
        .on_refusal(move |_, it| report.send((it.key::<User>(), it.key::<AddressKey>())).unwrap());
    through(&layer, anyone()).await;
    let waiting = ServiceBuilder::new().layer(layer).service(service_fn(hello)).call(anyone());
    queue.replace_policy(dripgate::Policy::blocked()).unwrap();
    assert_eq!(waiting.await.unwrap().status(), 429);
    assert_eq!(reports.try_recv().unwrap(), (Some(User(7)), None));
}
