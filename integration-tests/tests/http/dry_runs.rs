//! A dry run is charged like any limit, and changes nothing for clients or enforced limits.

use std::time::Duration;

use axum::{Extension, Router, routing::get};
use dripgate::http::{Admission, Dialect, RateLimitLayer, Rule, WhenNoKey};
use dripgate::{AddressKey, Limiter, ManualClock};
use http::header::AUTHORIZATION;
use tower::{Layer, Service, service_fn};

use crate::in_flight::{loopback, open, permits, someone};
use crate::support::*;

on_each_framework! {
    clients_cannot_see_a_dry_run,
    the_hook_tells_a_dry_runs_refusals_from_real_ones,
    a_response_settles_a_dry_run_too,
}

fn trial(limiter: &Limiter<AddressKey>) -> Rule {
    Rule::by_address(limiter.clone()).dry_run(true)
}

async fn settle_at_10(Extension(admission): Extension<Admission>) -> String {
    admission.take_receipt().unwrap().settle(10);
    format!("{} {}", admission.decision().limit(), admission.outer().is_some())
}

#[tokio::test]
async fn an_unchanged_handler_settles_the_real_quota_and_the_trial() {
    // The second trial refuses every call.
    for (policy, used_by_trial) in [("fixed-window 9000/d", 20), ("fixed-window 5/d", 0)] {
        for arrangement in ["inner", "outer", "first rule", "last rule"] {
            let (quota, tried) = (frozen("fixed-window 10000/d"), frozen(policy));
            let billed = |layer: RateLimitLayer| layer.cost(|_| 4_000).with_admission();
            let real = billed(RateLimitLayer::new(quota.clone()));
            let dry = billed(RateLimitLayer::new(tried.clone())).dry_run(true);
            let app = Router::new().route("/", get(settle_at_10));
            let app = match arrangement {
                "inner" => app.layer(dry).layer(real),
                "outer" => app.layer(real).layer(dry),
                "first rule" => {
                    app.layer(billed(RateLimitLayer::new(trial(&tried)).and(quota.clone())))
                }
                _ => app.layer(real.and(trial(&tried))),
            };
            let server = Server::of(app).await;
            for _ in 0..2 {
                assert_eq!(server.get("/").await.text, "10000 false", "{arrangement}");
            }
            let used = [quota, tried].map(|it| it.peek(&loopback()).used());
            assert_eq!(used, [20, used_by_trial], "{arrangement}");
        }
    }
}

#[tokio::test]
async fn a_dry_run_between_two_layers_is_not_the_outer_one() {
    let limiters = [(); 3].map(|()| frozen("100/h"));
    let [inner, between, outer] =
        limiters.clone().map(|it| RateLimitLayer::new(it).with_admission());
    let handler = async |Extension(admission): Extension<Admission>| {
        admission.take_receipt().unwrap().refund();
        admission.outer().unwrap().take_receipt().unwrap().settle(7);
    };
    let app = Router::new().route("/", get(handler)).layer(inner).layer(between.dry_run(true));
    assert_eq!(Server::of(app.layer(outer)).await.get("/").await.status, 200);
    assert_eq!(limiters.map(|it| it.peek(&loopback()).remaining()), [100, 100, 93]);
}

async fn clients_cannot_see_a_dry_run() {
    for dialect in [Dialect::Ietf, Dialect::IetfDraft12, Dialect::XRateLimit] {
        let keyless = Rule::by_header(frozen("9/h"), AUTHORIZATION).when_no_key(WhenNoKey::Refuse);
        for dry in [
            trial(&frozen("1/h")),
            trial(&frozen("blocked")),
            trial(&frozen("leaky-bucket 1/h queue 9")),
            Rule::by_address(permits::<AddressKey>(0)).dry_run(true),
            keyless.dry_run(true),
        ] {
            let plain = RateLimitLayer::new(frozen("3/h")).headers(dialect);
            let alone = RateLimitLayer::new(dry).headers(dialect);
            let beside = alone.clone().and(frozen::<AddressKey>("3/h"));
            for _ in 0..5 {
                assert_eq!(through(&beside, anyone()).await, through(&plain, anyone()).await);
                let reply = through(&alone, anyone()).await;
                assert_eq!((reply.status, reply.headers.len()), (200, 0));
            }
        }
    }
}

async fn the_hook_tells_a_dry_runs_refusals_from_real_ones() {
    let clock = ManualClock::new();
    let (report, reports) = std::sync::mpsc::channel();
    let layer = RateLimitLayer::new(limiter("real", "2/h", &clock))
        .and(trial(&limiter("tried", "1/h", &clock)))
        .on_refusal(move |_, refusal| {
            let (names, key) = (refusal.refused_by().collect::<String>(), refusal.key_text());
            report.send(format!("{names} {} {}", refusal.is_dry_run(), key.unwrap())).unwrap();
        });
    for status in [200, 200, 429] {
        assert_eq!(through(&layer, anyone()).await.status, status);
    }
    let expected = ["tried true 192.0.2.1", "real false 192.0.2.1"];
    assert_eq!(reports.try_iter().collect::<Vec<_>>(), expected);
}

async fn a_response_settles_a_dry_run_too() {
    let (quota, tried) = (frozen("100/h"), frozen("50/h"));
    let layer = RateLimitLayer::new(quota.clone()).and(trial(&tried));
    let reply = through(&layer.cost(|_| 40).settle_by_response(|_, _| Some(3)), anyone()).await;
    assert_eq!(reply.header("ratelimit").unwrap(), r#""default";r=97;t=3492"#);
    assert_eq!([quota, tried].map(|it| it.peek(&someone()).remaining()), [97, 47]);
}

#[tokio::test]
async fn a_dry_run_is_charged_only_for_requests_that_reach_their_turn() {
    let (clock, tried) = (ManualClock::new(), frozen("9/h"));
    let queue = limiter::<AddressKey>("queue", "leaky-bucket 1/s queue 3", &clock);
    let mut service = RateLimitLayer::new(queue).and(trial(&tried)).layer(service_fn(hello));
    let [first, impatient, patient, refused] = [(); 4].map(|()| service.call(anyone()));
    assert_eq!([first.await.unwrap().status(), refused.await.unwrap().status()], [200, 429]);
    drop(impatient);
    clock.advance(Duration::from_secs(1));
    assert_eq!(patient.await.unwrap().status(), 200);
    assert_eq!(tried.peek(&someone()).remaining(), 7);
}

#[tokio::test]
async fn a_response_holds_the_permits_of_both_kinds_of_rule() {
    let limits = [permits::<AddressKey>(2), permits(1)];
    let [real, tried] = limits.clone().map(Rule::by_address);
    let layer = RateLimitLayer::new(real).and(tried.dry_run(true));
    let in_flight = || limits.each_ref().map(|it| it.in_flight(&someone()));
    let responses = [open(&layer, anyone()).await, open(&layer, anyone()).await];
    assert_eq!((responses[1].status().as_u16(), in_flight()), (200, [2, 1]));
    drop(responses);
    assert_eq!(in_flight(), [0, 0]);
}
