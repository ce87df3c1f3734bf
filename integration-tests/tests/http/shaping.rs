//! A leaky bucket delays requests to their turn.

use std::time::Duration;

use dripgate::http::{RateLimitLayer, Rule};
use dripgate::{Limiter, ManualClock, Policy, TokioClock};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::Instant;
use tower::{Service, ServiceBuilder, ServiceExt, service_fn};

use crate::support::*;

on_each_framework! {
    a_client_that_disconnects_while_waiting_leaks_nothing,
    a_waiting_request_follows_a_replaced_policy,
}

fn paced(policy: &str) -> RateLimitLayer {
    let limiter = Limiter::builder(policy.parse().unwrap()).clock(TokioClock::new());
    RateLimitLayer::new(limiter.build().unwrap())
}

/// Each status, and the second at which it came, of five requests sent at once.
async fn five_at_once(layer: RateLimitLayer) -> Vec<(u16, u64)> {
    let start = Instant::now();
    let send = async |_| (through(&layer, anyone()).await.status, start.elapsed().as_secs());
    futures_util::future::join_all((0..5).map(send)).await
}

#[tokio::test(start_paused = true)]
async fn requests_leave_evenly_and_a_full_queue_refuses() {
    let replies = five_at_once(paced("leaky-bucket 1/2s queue 4")).await;
    assert_eq!(replies, [(200, 0), (200, 2), (200, 4), (200, 6), (429, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_delays_nothing() {
    assert_eq!(five_at_once(paced("leaky-bucket 1/2s queue 4").dry_run(true)).await, [(200, 0); 5]);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_request_holds_no_permit_of_the_inner_service() {
    let stack = ServiceBuilder::new().layer(paced("leaky-bucket 1/h queue 2")).concurrency_limit(1);
    let mut service = stack.service(service_fn(hello));
    let start = Instant::now();
    service.ready().await.unwrap().call(anyone()).await.unwrap();
    let waiting = service.ready().await.unwrap().call(anyone());
    service.clone().oneshot(from("192.0.2.2", &[])).await.unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);
    assert_eq!(waiting.await.unwrap().status(), 200);
    assert_eq!(start.elapsed().as_secs(), 3600);
}

async fn a_client_that_disconnects_while_waiting_leaks_nothing() {
    let clock = ManualClock::new();
    let queue = limiter("queue", "leaky-bucket 1/s queue 5", &clock);
    let quota = limiter("quota", "fixed-window 10/h", &clock);
    let layer = RateLimitLayer::new(queue.clone()).and(Rule::by_address(quota.clone()));
    let server = Server::behind(layer).await;
    let remaining = || [&queue, &quota].map(|it| it.peek(&ip("127.0.0.1").into()).remaining());
    assert_eq!(server.get("/").await.status, 200);

    let mut impatient = TcpStream::connect(server.0).await.unwrap();
    impatient.write_all(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n").await.unwrap();
    until(|| clock.waiters() == 1).await;
    assert_eq!(remaining(), [3, 8]);
    drop(impatient);
    until(|| clock.waiters() == 0).await;
    assert_eq!(remaining(), [4, 9]);

    // The next client gets the turn that was given up.
    let patient = tokio::spawn(server.get("/"));
    until(|| clock.waiters() == 1).await;
    clock.advance(Duration::from_secs(1));
    until(|| patient.is_finished()).await;
    let standing = patient.await.unwrap().header("ratelimit").unwrap();
    assert_eq!(standing, r#""queue";r=4;t=4, "quota";r=8;t=3599"#);
}

#[tokio::test]
async fn a_request_that_is_dropped_unpolled_gives_its_turn_back() {
    let queue = frozen("leaky-bucket 1/s queue 5");
    let layer = RateLimitLayer::new(queue.clone());
    through(&layer, anyone()).await;
    drop(ServiceBuilder::new().layer(layer).service(service_fn(hello)).call(anyone()));
    assert_eq!(queue.peek(&ip("192.0.2.1").into()).remaining(), 4);
}

async fn a_waiting_request_follows_a_replaced_policy() {
    for (next, status, policies, standings) in [
        (Policy::unlimited(), 200, r#""quota";q=9;w=9"#, r#""quota";r=7;t=7"#),
        (
            Policy::blocked(),
            429,
            r#""quota";q=9;w=9, "queue";q=0"#,
            r#""quota";r=8;t=8, "queue";r=0"#,
        ),
    ] {
        let clock = ManualClock::new();
        let queue = limiter("queue", "leaky-bucket 1/h queue 5", &clock);
        let layer = RateLimitLayer::new(limiter("quota", "9/9s", &clock));
        let server = Server::behind(layer.and(Rule::by_address(queue.clone()))).await;
        server.get("/").await;
        let waiting = tokio::spawn(server.get("/"));
        until(|| clock.waiters() == 1).await;
        queue.replace_policy(next).unwrap();
        let reply = waiting.await.unwrap();
        assert_eq!(reply.status, status);
        assert_eq!(reply.header("ratelimit-policy").unwrap(), policies);
        assert_eq!(reply.header("ratelimit").unwrap(), standings);
        if status == 429 {
            assert_eq!(reply.json()["violated-policies"], serde_json::json!(["queue"]));
        }
    }
}

#[tokio::test]
async fn leaving_the_middle_of_a_queue_gives_every_limit_back() {
    for algorithm in ["token-bucket", "gcra", "fixed-window", "sliding-counter", "sliding-log"] {
        let queue = frozen("leaky-bucket 1/s queue 5");
        let quota = frozen(&format!("{algorithm} 10/h"));
        let layer = RateLimitLayer::new(queue.clone()).and(Rule::by_address(quota.clone()));
        through(&layer, anyone()).await;
        let mut service = ServiceBuilder::new().layer(layer).service(service_fn(hello));
        let [middle, _last] = [(); 2].map(|()| service.call(anyone()));
        drop(middle);
        let remaining = [&queue, &quota].map(|it| it.peek(&ip("192.0.2.1").into()).remaining());
        assert_eq!(remaining, [3, 8], "{algorithm}");
    }
}

#[tokio::test(start_paused = true)]
async fn clients_that_leave_take_no_turns_from_those_that_stay() {
    let (layer, mut requests) = (paced("leaky-bucket 50/s queue 200"), Vec::new());
    for _ in 0..2_000 {
        let layer = layer.clone();
        let request = async move { through_tower(&layer, anyone()).await.status };
        requests.push(tokio::spawn(tokio::time::timeout(Duration::from_secs(1), request)));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let replies = futures_util::future::join_all(requests).await;
    let served = replies.into_iter().filter(|reply| matches!(reply, Ok(Ok(200)))).count();
    assert!((1_000..=1_051).contains(&served), "{served}");
}
