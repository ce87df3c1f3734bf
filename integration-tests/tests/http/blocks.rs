//! Keys that are blocked for a time, and the manual's lockout for logins.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::Redirect;
use axum::{Router, routing::get};
use dripgate::http::{Dialect, RateLimitLayer, Rule};
use dripgate::{AddressKey, Limiter, ManualClock, Policy, TieredLimiter, Tiers, WhenFull};
use http::{Request, Response, StatusCode};
use tower::{Layer, Service, service_fn};

use crate::support::*;

on_each_framework! {
    a_timed_block_says_when_it_ends,
    the_refusal_that_starts_a_block_names_its_end,
    a_refusal_hook_can_change_the_tiers_of_the_limiter_that_refused,
}

const MINUTE: Duration = Duration::from_secs(60);

async fn a_timed_block_says_when_it_ends() {
    for (policy, quota, burst) in [
        ("9/s", "q=9;w=1", "9"),
        ("sliding-log 9/s", "q=9;w=1", "9"),
        ("leaky-bucket 9/s", "q=9;w=1", "9"),
        ("unlimited", "q=0", "0"),
    ] {
        let clock = ManualClock::new();
        let tiers = Tiers::new("tier", policy.parse::<Policy>().unwrap());
        let banning = TieredLimiter::<AddressKey>::builder(tiers).clock(clock.clone());
        let banning = banning.build().unwrap();
        banning.block_for(&ip("127.0.0.1").into(), MINUTE * 10).unwrap();
        let alone = RateLimitLayer::new(banning);
        let among = alone.clone().and(Rule::by_address(limiter("other", "99/s", &clock)));
        let (ietf, x) = (Server::behind(alone), Server::behind(among.headers(Dialect::XRateLimit)));
        let (ietf, x) = (ietf.await, x.await);

        clock.advance(Duration::from_millis(100_500));
        let refused = ietf.get("/").await;
        assert_eq!((refused.status, refused.header("retry-after").unwrap()), (429, "500".into()));
        assert_eq!(refused.header("ratelimit").unwrap(), r#""tier";r=0;t=500"#, "{policy}");
        assert_eq!(refused.header("ratelimit-policy").unwrap(), format!(r#""tier";{quota}"#));
        assert_eq!(refused.json()["violated-policies"], serde_json::json!(["tier"]));
        let refused = x.get("/").await;
        let figures = ["limit", "remaining", "reset"]
            .map(|it| refused.header(&format!("x-ratelimit-{it}")).unwrap());
        assert_eq!(figures, [burst, "0", "500"], "{policy}");

        clock.advance(Duration::from_secs(499));
        assert_eq!(ietf.get("/").await.status, 429);
        clock.advance(Duration::from_secs(1));
        assert_eq!(ietf.get("/").await.status, 200, "{policy}");
    }
}

async fn the_refusal_that_starts_a_block_names_its_end() {
    let limiter = Limiter::builder("1/s".parse().unwrap()).clock(ManualClock::new());
    let layer = RateLimitLayer::new(limiter.block_when_limited(MINUTE).build().unwrap());
    assert_eq!(
        through(&layer, anyone()).await.header("ratelimit").unwrap(),
        r#""default";r=0;t=1"#
    );
    for _ in 0..2 {
        let refused = through(&layer, anyone()).await;
        assert_eq!(refused.header("retry-after").unwrap(), "60");
        assert_eq!(refused.header("ratelimit").unwrap(), r#""default";r=0;t=60"#);
    }
}

/// As in `docs/http.md`.
pub fn lockout(clock: &ManualClock) -> RateLimitLayer {
    let failures = Limiter::builder("sliding-log 5/15min".parse().unwrap())
        .when_full(WhenFull::Refuse)
        .block_when_limited(MINUTE * 15)
        .name("login")
        .clock(clock.clone());
    RateLimitLayer::new(failures.build().unwrap())
        .and(crate::in_flight::permits::<AddressKey>(1))
        .count_only(|status| status.is_client_error())
}

fn logins() -> Router {
    Router::new()
        .route("/right", get(async || Redirect::to("/home")))
        .route("/wrong", get(async || StatusCode::UNAUTHORIZED))
        .route("/down", get(async || StatusCode::SERVICE_UNAVAILABLE))
}

#[tokio::test]
async fn a_backend_that_is_down_locks_nobody_out() {
    let server = Server::of(logins().layer(lockout(&ManualClock::new()))).await;
    for _ in 0..10 {
        assert_eq!(server.get("/down").await.status, 503);
    }
    assert_eq!(server.get("/right").await.status, 303);
}

#[tokio::test]
async fn five_failures_lock_for_fifteen_minutes_however_they_are_paced() {
    for gap in [Duration::ZERO, MINUTE, MINUTE * 3] {
        for knocks in [false, true] {
            let clock = ManualClock::new();
            let server = Server::of(logins().layer(lockout(&clock))).await;
            for _ in 0..2 {
                for _ in 0..5 {
                    clock.advance(gap);
                    assert_eq!(server.get("/right").await.status, 303);
                    assert_eq!(server.get("/wrong").await.status, 401);
                }
                for minute in 0..15 {
                    if knocks {
                        let wait = server.get("/wrong").await.header("retry-after").unwrap();
                        assert_eq!(wait, (900 - minute * 60).to_string());
                    }
                    clock.advance(if minute < 14 {
                        MINUTE
                    } else {
                        MINUTE - Duration::from_nanos(1)
                    });
                }
                assert_eq!(server.get("/right").await.status, 429, "{gap:?}");
                clock.advance(Duration::from_nanos(1));
            }
        }
    }
}

#[tokio::test]
async fn a_logins_headers_count_only_failures() {
    let clock = ManualClock::new();
    let server = Server::of(logins().layer(lockout(&clock))).await;
    for _ in 0..4 {
        server.get("/wrong").await;
    }
    clock.advance(MINUTE * 10);
    // With `r=0`, an obedient client would wait before it followed the redirect.
    assert_eq!(
        server.get("/right").await.header("ratelimit").unwrap(),
        r#""login";r=1;t=300, "permits";r=0"#
    );
    assert_eq!(
        server.get("/wrong").await.header("ratelimit").unwrap(),
        r#""login";r=0;t=900, "permits";r=0"#
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn parallel_guesses_get_five_answers() {
    let clock = ManualClock::new();
    let server = Server::of(logins().layer(lockout(&clock))).await;
    let guess_until_locked = || async move {
        let mut answered = 0;
        for _ in 0..2_000 {
            let reply = server.get("/wrong").await;
            answered += u32::from(reply.status == 401);
            if reply.status == 429 && reply.json()["detail"] == "this client is blocked" {
                return answered;
            }
        }
        panic!("it was never locked");
    };
    for _ in 0..2 {
        let guessers = (0..16).map(|_| tokio::spawn(guess_until_locked()));
        let answers = futures_util::future::try_join_all(guessers).await.unwrap();
        assert_eq!(answers.iter().sum::<u32>(), 5);
        assert_eq!(server.get("/right").await.header("retry-after").unwrap(), "900");
        clock.advance(MINUTE * 15);
    }
}

#[tokio::test]
async fn good_logins_that_overlap_start_no_lock() {
    let mut service = lockout(&ManualClock::new()).layer(service_fn(async |it: Request<u16>| {
        Ok::<_, Infallible>(Response::builder().status(*it.body()).body(()).unwrap())
    }));
    let mut attempt = |status| service.call(anyone().map(|_| status));
    for _ in 0..4 {
        assert_eq!(attempt(401).await.unwrap().status(), 401);
    }
    let [running, other] = [303; 2].map(&mut attempt);
    assert_eq!(other.await.unwrap().status(), 429);
    assert_eq!(running.await.unwrap().status(), 303);
    assert_eq!(attempt(303).await.unwrap().status(), 303);
}

async fn a_refusal_hook_can_change_the_tiers_of_the_limiter_that_refused() {
    let tiers = Tiers::new("free", "1/h".parse::<Policy>().unwrap());
    let limiter = TieredLimiter::<AddressKey>::builder(tiers).clock(ManualClock::new());
    let limiter = limiter.keep_usage().build().unwrap();
    let banning = limiter.clone();
    let layer = RateLimitLayer::new(limiter.clone()).on_refusal(move |_, refusal| {
        let key = refusal.key::<AddressKey>().unwrap();
        banning.update_tiers(|tiers| _ = tiers.assign_policy(key, Policy::blocked())).unwrap();
    });
    let server = Server::behind(layer).await;
    assert_eq!([server.get("/").await.status, server.get("/").await.status], [200, 429]);
    assert_eq!(limiter.policy(&ip("127.0.0.1").into()), Policy::blocked());
}
