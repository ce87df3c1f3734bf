//! The tower layer over Redis limiters. Two services stand for two instances.

use std::convert::Infallible;
use std::time::Duration;

use dripgate::fleet::{RedisLimiter, RedisTieredLimiter, WhenAway};
use dripgate::http::{RateLimitLayer, Rule};
use dripgate::{AddressKey, InFlight, ManualClock, Tiers};
use futures_util::FutureExt;
use http::{HeaderName, Request, Response, StatusCode};
use tower::{Layer, ServiceExt, service_fn};

use crate::{Server, limiter, policy, store, store_on};

pub const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const CLIENT: &str = "192.0.2.1";

/// The status and the `RateLimit` field. The service answers 401 to the path `/wrong`.
pub async fn get(layer: &RateLimitLayer, path: &str, key: Option<&str>) -> (u16, String) {
    let service = service_fn(async |request: Request<()>| {
        let status = if request.uri() == "/wrong" { 401 } else { 200 };
        Ok::<_, Infallible>(Response::builder().status(status).body(String::new()).unwrap())
    });
    let mut request = Request::get(path).body(()).unwrap();
    request.headers_mut().extend(key.map(|key| (API_KEY, key.parse().unwrap())));
    let layer = layer.clone().peer_address(|_| CLIENT.parse().ok());
    let response = layer.layer(service).oneshot(request).await.unwrap();
    let field = response.headers().get("ratelimit").map(|field| field.to_str().unwrap().into());
    (response.status().as_u16(), field.unwrap_or_default())
}

#[tokio::test]
async fn two_instances_share_a_limit_by_address_and_a_global_one() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    let global = RedisLimiter::<()>::new(&store, "global", policy("10/min")).unwrap();
    let [one, two] = [(); 2].map(|()| {
        let clients = RedisLimiter::<AddressKey>::new(&store, "client", policy("2/min")).unwrap();
        RateLimitLayer::new(global.clone()).and(clients)
    });
    assert_eq!(get(&one, "/", None).await, (200, r#""global";r=9;t=54, "client";r=1;t=30"#.into()));
    assert_eq!(get(&two, "/", None).await.0, 200);
    assert_eq!(get(&one, "/", None).await, (429, r#""client";r=0;t=30"#.into()));
    assert_eq!(global.peek(&()).await.remaining(), 8);
}

#[tokio::test]
async fn tiers_apply_and_no_key_shares_an_addresss_budget() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    let mut tiers = Tiers::new("free", policy("1/min"));
    tiers.set_tier_policy("paid", policy("3/min")).assign("alice", "paid");
    let limiter = RedisTieredLimiter::<str>::new(&store, "api", tiers).unwrap();
    let rule = Rule::by_header(limiter.clone(), API_KEY);
    let listed = RateLimitLayer::new(rule.clone().listed_keys_only());
    for status in [200, 200, 200, 429] {
        assert_eq!(get(&listed, "/", Some("alice")).await.0, status);
    }
    assert_eq!(get(&listed, "/", Some("invented")).await.0, 200);
    assert_eq!(get(&listed, "/", Some("another")).await.0, 429);
    // Part of the stored format: the second half of the address's SHA-256.
    let stand_in = "dripgate:v1:{cd4fcffce57ab23518e3561ff0fe76b9}:api:b";
    assert!(server.keys().iter().any(|key| key == stand_in));
    assert!(limiter.check(CLIENT).await.is_allowed());

    let chosen = RateLimitLayer::new(rule.in_tier(|_| Some("paid")));
    assert!(get(&chosen, "/", Some("bob")).await.1.contains("r=2"));
}

#[tokio::test]
async fn only_failures_count_whether_central_or_leased() {
    let server = Server::start();
    let store = store(&server).await;
    let builder = |name| RedisLimiter::<str>::builder(&store, name, policy("sliding-log 2/h"));
    for builder in [builder("central"), builder("leased").leased(2)] {
        let layer = RateLimitLayer::new(Rule::by_header(builder.build().unwrap(), API_KEY))
            .count_only(|status| status == StatusCode::UNAUTHORIZED);
        let calls = [("/", 200), ("/wrong", 401), ("/", 200), ("/wrong", 401), ("/", 429)];
        for (path, status) in calls {
            assert_eq!(get(&layer, path, Some("alice")).await.0, status);
        }
    }
}

#[tokio::test]
async fn a_client_that_leaves_the_queue_gives_its_turn_back() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let queue = limiter(&store_on(&server, &clock).await, "api", "leaky-bucket 1/h queue 5");
    let layer = RateLimitLayer::new(Rule::by_header(queue.clone(), API_KEY));
    assert_eq!(get(&layer, "/", Some("alice")).await.0, 200);
    let is_queued = async {
        crate::eventually("it is queued", async || queue.peek("alice").await.remaining() == 3)
            .await;
        tokio::time::sleep(Duration::from_millis(1)).await;
    };
    tokio::select! {
        _ = get(&layer, "/", Some("alice")) => panic!("it did not wait for its turn"),
        () = is_queued => {}
    }
    assert_eq!(queue.peek("alice").await.remaining(), 4);
}

#[tokio::test]
async fn a_client_that_leaves_before_the_server_answers_gives_its_turn_back() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let queue = limiter(&store_on(&server, &clock).await, "api", "leaky-bucket 1/h queue 5");
    let layer = RateLimitLayer::new(Rule::by_header(queue.clone(), API_KEY));
    assert_eq!(get(&layer, "/", Some("alice")).await.0, 200);
    assert!(get(&layer, "/", Some("alice")).now_or_never().is_none());
    crate::eventually("it is back", async || queue.peek("alice").await.remaining() == 4).await;
}

#[tokio::test]
async fn a_server_that_is_away_means_the_local_share_or_a_503() {
    let mut server = Server::start();
    let store = store(&server).await;
    server.kill();
    for (when_away, statuses) in [(WhenAway::LocalShare, [200, 429]), (WhenAway::Refuse, [503; 2])]
    {
        let builder = RedisLimiter::<AddressKey>::builder(&store, "api", policy("4/h"));
        let layer = RateLimitLayer::new(builder.instances(4).when_away(when_away).build().unwrap());
        for status in statuses {
            assert_eq!(get(&layer, "/", None).await.0, status);
        }
    }
}

#[tokio::test]
async fn a_servers_refusal_lists_the_in_process_limit_uncharged() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let shared = limiter(&store_on(&server, &clock).await, "shared", "1/min");
    let local = dripgate::Limiter::builder(policy("10/min")).name("local").clock(clock).build();
    let layer = RateLimitLayer::new(local.unwrap()).and(Rule::by_header(shared, API_KEY));
    for status in [200, 429] {
        let standing = r#""local";r=9;t=54, "shared";r=0;t=60"#.into();
        assert_eq!(get(&layer, "/", Some("alice")).await, (status, standing));
    }
}

#[tokio::test]
async fn a_seat_and_a_servers_charge_are_all_or_nothing() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let shared = limiter(&store_on(&server, &clock).await, "shared", "1/min");
    let seats = InFlight::<()>::builder(1).max_keys(1).name("seats").build().unwrap();
    let layer = RateLimitLayer::new(Rule::by_header(shared, API_KEY)).and(seats.clone());

    let held = seats.try_enter(&()).unwrap();
    assert_eq!(get(&layer, "/", Some("alice")).await, (429, r#""seats";r=0"#.into()));
    drop(held);
    for (status, free) in [(200, 0), (429, 1)] {
        let standing = format!(r#""shared";r=0;t=60, "seats";r={free}"#);
        assert_eq!(get(&layer, "/", Some("alice")).await, (status, standing));
        assert_eq!(seats.in_flight(&()), 0);
    }

    let mut asking = Box::pin(get(&layer, "/", Some("bob")));
    assert!((&mut asking).now_or_never().is_none());
    assert_eq!(seats.in_flight(&()), 1);
    drop(asking);
    assert_eq!(seats.in_flight(&()), 0);
}

#[tokio::test]
async fn the_fifth_failure_locks_every_instance_for_fifteen_minutes() {
    const MINUTE: Duration = Duration::from_secs(60);
    let (server, clock) = (Server::start(), ManualClock::new());
    let failures = async || {
        let store = store_on(&server, &clock).await;
        let builder =
            RedisLimiter::<AddressKey>::builder(&store, "login", policy("sliding-log 5/15min"));
        builder.max_keys(64).block_when_limited(MINUTE * 15).build().unwrap()
    };
    let (here, there) = (failures().await, failures().await);
    let login = RateLimitLayer::new(here).count_only(|status| status.is_client_error());
    for _ in 0..4 {
        assert_eq!(get(&login, "/wrong", None).await.0, 401);
    }
    clock.advance(MINUTE * 10);
    assert_eq!(get(&login, "/", None).await, (200, r#""login";r=1;t=300"#.into()));
    assert_eq!(get(&login, "/wrong", None).await, (401, r#""login";r=0;t=900"#.into()));

    let client = CLIENT.parse().unwrap();
    let is_locked = async || there.peek(&client).await.retry_after() == Some(MINUTE * 15);
    crate::eventually("it is locked", is_locked).await;
    clock.advance(MINUTE * 14);
    assert_eq!(get(&login, "/", None).await, (429, r#""login";r=0;t=60"#.into()));
    clock.advance(MINUTE);
    assert_eq!(get(&login, "/", None).await.0, 200);
}

#[tokio::test]
async fn a_dry_run_on_the_server_follows_the_enforced_rules() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    let [real, tried] = [("real", "9/h"), ("tried", "6/h")]
        .map(|(name, text)| RedisLimiter::<AddressKey>::new(&store, name, policy(text)).unwrap());
    let layer = RateLimitLayer::new(Rule::by_address(tried.clone()).dry_run(true))
        .and(real.clone())
        .cost(|_| 4)
        .settle_by_response(|_, _| Some(3));
    let client = AddressKey::new(CLIENT.parse().unwrap());
    assert_eq!(get(&layer, "/", None).await, (200, r#""real";r=6;t=2400"#.into()));
    while (real.peek(&client).await.remaining(), tried.peek(&client).await.remaining()) != (6, 3) {
        tokio::task::yield_now().await;
    }
    assert_eq!(get(&layer, "/", None).await, (200, r#""real";r=3;t=1200"#.into()));
    assert_eq!(tried.peek(&client).await.remaining(), 3);
}

#[tokio::test]
async fn a_rule_takes_its_policy_from_the_request() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let limiter = crate::limiter(&store_on(&server, &clock).await, "api", "1/h");
    let rule = Rule::by_header(limiter.clone(), API_KEY).under(|_| Some(policy("3/h")));
    let layer = RateLimitLayer::new(rule);
    for status in [200, 200, 200, 429] {
        assert_eq!(get(&layer, "/", Some("alice")).await.0, status);
    }
    assert_eq!(limiter.peek("alice").await.used(), 3);
}
