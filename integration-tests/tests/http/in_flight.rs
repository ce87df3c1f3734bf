//! `InFlight` as a rule: how long a permit is held, and all or nothing with the rate rules.

use std::convert::Infallible;
use std::future::pending;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::{Router, routing::get};
use dripgate::http::{Dialect, RateLimitLayer, ResponseBody, Rule};
use dripgate::{AddressKey, InFlight, Limiter, ManualClock};
use futures_util::{FutureExt, StreamExt, stream};
use http::{Request, Response, header::AUTHORIZATION};
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::grpc::{client_at, client_of, pushback};
use crate::support::*;

pub fn permits<K: ?Sized>(limit: u64) -> InFlight<K> {
    InFlight::builder(limit).max_keys(100).name("permits").build().unwrap()
}

pub fn loopback() -> AddressKey {
    ip("127.0.0.1").into()
}

pub fn someone() -> AddressKey {
    ip("192.0.2.1").into()
}

/// A body that starts at once, and ends when `ends` has a permit for it.
fn streaming(ends: Arc<Semaphore>) -> Body {
    let end = async move {
        ends.acquire().await.unwrap().forget();
        "end"
    };
    Body::from_stream(stream::iter(["start "]).chain(stream::once(end)).map(Ok::<_, Infallible>))
}

/// A response whose body is still unread.
pub async fn open(layer: &RateLimitLayer, request: Request<Body>) -> Response<ResponseBody<Body>> {
    layer.layer(service_fn(hello)).oneshot(request).await.unwrap()
}

pub async fn start(server: Server, path: &str) -> TcpStream {
    let mut client = TcpStream::connect(server.0).await.unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n");
    client.write_all(request.as_bytes()).await.unwrap();
    client
}

pub async fn read_until(client: &mut TcpStream, end: &str) {
    let mut text = Vec::new();
    while !text.ends_with(end.as_bytes()) {
        text.push(client.read_u8().await.unwrap());
    }
}

#[tokio::test]
async fn on_axum_a_permit_lasts_until_the_body_ends_or_the_client_leaves() {
    let (permits, ends) = (permits(1), Arc::new(Semaphore::new(0)));
    let shared = ends.clone();
    let app = Router::new()
        .route("/", get(async || "hello"))
        .route("/stream", get(async move || streaming(shared)))
        .route("/stuck", get(pending::<()>))
        .route("/panic", get(async || -> () { std::panic::resume_unwind(Box::new(())) }));
    let server = Server::of(app.layer(RateLimitLayer::new(permits.clone()))).await;

    let mut reader = start(server, "/stream").await;
    read_until(&mut reader, "start ").await;
    let refused = server.get("/").await;
    assert_eq!((refused.status, refused.header("retry-after")), (429, None));
    assert_eq!(refused.json()["detail"], "too many requests are in flight");
    assert_eq!(refused.json()["violated-policies"], serde_json::json!(["permits"]));
    // The connection stays open.
    ends.add_permits(1);
    read_until(&mut reader, "0\r\n\r\n").await;
    for _ in 0..20 {
        assert_eq!(server.get("/").await.status, 200);
    }

    for path in ["/stream", "/stuck"] {
        let leaver = start(server, path).await;
        until(|| permits.in_flight(&loopback()) == 1).await;
        assert_eq!(server.get("/").await.status, 429);
        drop(leaver);
        until(|| permits.in_flight(&loopback()) == 0).await;
    }
    let _ = start(server, "/panic").await.read_to_end(&mut Vec::new()).await;
    assert_eq!(server.get("/").await.status, 200);
}

#[tokio::test]
async fn on_plain_hyper_each_http2_stream_has_a_permit() {
    let (permits, ends) = (permits(2), Arc::new(Semaphore::new(0)));
    let shared = ends.clone();
    let inner =
        service_fn(move |_| std::future::ready(Ok(Response::new(streaming(shared.clone())))));
    let server = Server::http2(RateLimitLayer::new(permits.clone()), inner).await;
    let mut client = server.connect_http2().await;
    let mut send = async || client.send_request(request("http://localhost/", &[])).await.unwrap();

    let (first, second) = (send().await, send().await);
    assert_eq!([first.status(), second.status(), send().await.status()], [200, 200, 429]);
    drop(first);
    until(|| permits.in_flight(&loopback()) == 1).await;
    ends.add_permits(1);
    assert_eq!(Reply::read(second).await.text, "start end");
    assert_eq!(permits.in_flight(&loopback()), 0);
}

#[tokio::test]
async fn a_grpc_stream_holds_its_permit() {
    let permits = permits(1);
    let (listener, Server(address)) = listen().await;
    let (mut reporter, health) = tonic_health::server::health_reporter();
    let mut server =
        tonic::transport::Server::builder().layer(RateLimitLayer::new(permits.clone()));
    let incoming = tonic::transport::server::TcpIncoming::from(listener);
    tokio::spawn(server.add_service(health).serve_with_incoming(incoming));
    let mut client = client_at(address).await;
    let all = HealthCheckRequest::default;
    for _ in 0..20 {
        client.check(all()).await.unwrap();
    }

    let mut cancelled = client.watch(all()).await.unwrap().into_inner();
    cancelled.message().await.unwrap().unwrap();
    let refused = client.check(all()).await.unwrap_err();
    assert_eq!((refused.code(), pushback(&refused)), (Code::ResourceExhausted, None));
    drop(cancelled);
    until(|| permits.in_flight(&loopback()) == 0).await;

    let mut ended = client.watch(all()).await.unwrap().into_inner();
    assert_eq!(permits.in_flight(&loopback()), 1);
    reporter.clear_service_status("").await;
    while ended.message().await.unwrap().is_some() {}
    assert_eq!(permits.in_flight(&loopback()), 0);
}

#[tokio::test]
async fn a_body_that_ends_or_fails_frees_its_permit_before_it_is_dropped() {
    let permits = permits(1);
    let layer = RateLimitLayer::new(permits.clone());
    let failing = || Body::from_stream(stream::iter([Err::<Bytes, _>("broken")]));
    for body in [|| Body::from("whole"), Body::empty, failing] {
        let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(body())));
        let mut response = layer.layer(inner).oneshot(anyone()).await.unwrap();
        assert_eq!(permits.in_flight(&someone()), 1);
        response.body_mut().frame().await;
        assert_eq!(permits.in_flight(&someone()), 0);
    }
}

#[tokio::test]
async fn a_refusal_by_one_rule_takes_nothing_from_the_others() {
    let (own, all) = (permits::<AddressKey>(1), permits::<()>(2));
    let rate: Limiter<AddressKey> = frozen("2/h");
    let layer = RateLimitLayer::new(all.clone()).and(rate.clone()).and(own.clone());
    let state =
        || (rate.peek(&someone()).remaining(), own.in_flight(&someone()), all.in_flight(&()));

    let first = open(&layer, anyone()).await;
    let refused = through(&layer, anyone()).await;
    assert_eq!((refused.status, state()), (429, (1, 1, 1)));
    assert_eq!(
        refused.header("ratelimit-policy").unwrap(),
        r#""default";q=2;w=3600, "permits";q=2;qu="concurrent-requests", "permits-2";q=1;qu="concurrent-requests""#
    );
    let standing = r#""default";r=1;t=1800, "permits";r=1, "permits-2";r=0"#;
    assert_eq!(refused.header("ratelimit").unwrap(), standing);
    assert_eq!(first.headers()["ratelimit"], standing);
    drop(first);

    // When both refuse, the rate's wait is the one that is known.
    let second = open(&layer, anyone()).await;
    let refused = through(&layer, anyone()).await;
    assert_eq!(refused.header("retry-after").unwrap(), "1800");
    assert_eq!(refused.json()["violated-policies"], serde_json::json!(["default", "permits-2"]));
    drop(second);
    let refused = open(&layer, anyone()).await;
    assert_eq!((refused.status().as_u16(), state()), (429, (0, 0, 0)));
}

#[test]
fn a_flood_that_is_over_its_rate_never_holds_a_shared_permit() {
    let rate: Limiter<AddressKey> = frozen("100000/h");
    assert!(rate.check_n(&someone(), 100_000).is_allowed());
    let layer = RateLimitLayer::new(permits::<()>(1)).and(rate).headers(Dialect::None);
    let send = |peer, status: u16| {
        for _ in 0..5_000 {
            assert_eq!(open(&layer, from(peer, &[])).now_or_never().unwrap().status(), status);
        }
    };
    std::thread::scope(|threads| {
        threads.spawn(|| send("192.0.2.1", 429));
        send("192.0.2.2", 200);
    });
}

#[tokio::test]
async fn a_request_that_waits_for_its_turn_is_in_flight() {
    let (clock, permits) = (ManualClock::new(), permits::<AddressKey>(2));
    let queue = limiter::<AddressKey>("queue", "leaky-bucket 1/s queue 5", &clock);
    let layer = RateLimitLayer::new(queue.clone()).and(permits.clone());
    let state = || (queue.peek(&someone()).remaining(), permits.in_flight(&someone()));
    through(&layer, anyone()).await;

    let mut service = layer.layer(service_fn(hello));
    let [impatient, patient] = [(); 2].map(|()| service.call(anyone()));
    assert_eq!((through(&layer, anyone()).await.status, state()), (429, (2, 2)));
    drop(impatient);
    assert_eq!(state(), (3, 1));
    clock.advance(Duration::from_secs(1));
    let response = patient.await.unwrap();
    assert_eq!((response.status().as_u16(), state().1), (200, 1));
    drop(response);

    let doomed = service.call(anyone());
    queue.replace_policy(dripgate::Policy::blocked()).unwrap();
    let refused = doomed.await.unwrap();
    assert_eq!((refused.status().as_u16(), state().1), (429, 0));
    assert_eq!(refused.headers()["ratelimit"], r#""queue";r=0, "permits";r=2"#);
}

#[tokio::test]
async fn a_request_takes_one_permit_unless_it_is_weighted() {
    let permits = permits::<AddressKey>(10);
    let rule = Rule::by_address(permits.clone());
    for (rule, cost, status, taken) in [
        (rule.clone(), 500, 200, 1),
        (rule.clone().fixed_cost(3), 500, 200, 3),
        (rule.clone().weighted(), 7, 200, 7),
        (rule.clone().weighted(), 0, 200, 0),
        (rule.weighted(), 11, 429, 0),
    ] {
        let layer = RateLimitLayer::new(rule).cost(move |_| cost).count_only(|_| false);
        let response = open(&layer, anyone()).await;
        assert_eq!((response.status().as_u16(), permits.in_flight(&someone())), (status, taken));
    }
}

#[tokio::test]
async fn a_dry_run_tells_the_hook_whom_it_would_refuse() {
    let (permits, refused) = (permits::<str>(1), Arc::new(Mutex::new(Vec::new())));
    let log = refused.clone();
    let layer = RateLimitLayer::new(Rule::by_header(permits.clone(), AUTHORIZATION))
        .dry_run(true)
        .on_refusal(move |_, refusal| log.lock().unwrap().push(refusal.key::<str>().unwrap()));
    let alice = || from("192.0.2.1", &[("authorization", b"alice")]);
    let responses = [open(&layer, alice()).await, open(&layer, alice()).await];
    assert_eq!(responses.each_ref().map(Response::status), [200, 200]);
    assert_eq!(permits.in_flight("alice"), 1);
    assert_eq!(*refused.lock().unwrap(), ["alice"]);
}

#[tokio::test]
async fn the_limit_can_change_and_a_full_table_charges_no_rate() {
    let permits = InFlight::<AddressKey>::builder(1).max_keys(1).build().unwrap();
    let rate = dripgate::DirectLimiter::builder("1000/h".parse().unwrap());
    let rate = rate.clock(ManualClock::new()).build().unwrap();
    let layer = RateLimitLayer::new(permits.clone()).and(rate.clone()).headers(Dialect::XRateLimit);
    let mut held = vec![open(&layer, anyone()).await];
    assert_eq!(held[0].headers()["x-ratelimit-remaining"], "999");
    permits.set_limit(2);
    held.push(open(&layer, anyone()).await);
    // Even the smallest table has room for some hundreds.
    for host in 0..900 {
        held.push(open(&layer, from(&format!("10.0.{}.{}", host / 256, host % 256), &[])).await);
    }
    let admitted = held.iter().filter(|it| it.status() == 200).count();
    assert_eq!([held[1].status(), held[901].status()], [200, 503]);
    assert_eq!(rate.peek().remaining(), 1_000 - admitted as u64);

    permits.set_limit(0);
    let mut client = client_of(layer).await;
    let closed = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(pushback(&closed), Some("-1"));
}

#[test]
fn the_body_keeps_its_size_and_its_auto_traits() {
    fn size<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() -> usize {
        size_of::<T>()
    }
    assert_eq!(size::<ResponseBody<[usize; 2]>>(), size_of::<Bytes>());
}
