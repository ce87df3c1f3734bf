//! Rules that take their policy or limit from the request.

use dripgate::http::{RateLimitLayer, RequestHead, Rule};
use dripgate::{AddressKey, DirectLimiter, InFlight, ManualClock, Policy, TieredLimiter, Tiers};
use http::HeaderName;

use crate::in_flight::{open, permits};
use crate::support::*;

on_each_framework!(
    usage_follows_a_key_from_plan_to_plan,
    a_direct_limiter_takes_the_policy,
    a_policy_wins_over_a_tier_but_not_over_a_keys_own,
    a_response_settles_under_the_requests_policy,
    an_in_flight_limit_is_shown_and_can_refuse,
);

/// A header stands in for what authentication attached.
fn plan<T: std::str::FromStr>(request: &RequestHead<'_>) -> Option<T> {
    request.headers().get("plan")?.to_str().ok()?.parse().ok()
}

async fn on_plan(layer: &RateLimitLayer, key: &str, plan: &str) -> Reply {
    through(layer, from("192.0.2.1", &[("key", key.as_bytes()), ("plan", plan.as_bytes())])).await
}

async fn usage_follows(rule: impl Fn() -> Rule) {
    // A lone rule has a path of its own.
    let roomy = Rule::by_address(limiter("other", "1000/h", &ManualClock::new()));
    for layer in [RateLimitLayer::new(rule()), RateLimitLayer::new(rule()).and(roomy)] {
        for (plan, status, quota, remaining) in [
            ("2/h", 200, 2, 1),
            ("2/h", 200, 2, 0),
            ("2/h", 429, 2, 0),
            ("5/h", 200, 5, 2),
            ("none", 200, 10, 6),
            ("2/h", 429, 2, 0),
        ] {
            let reply = on_plan(&layer, "alice", plan).await;
            assert_eq!(reply.status, status, "{plan}");
            let shown = ["ratelimit-policy", "ratelimit"].map(|name| reply.header(name).unwrap());
            assert!(shown[0].starts_with(&format!(r#""default";q={quota};w=3600"#)), "{shown:?}");
            assert!(shown[1].starts_with(&format!(r#""default";r={remaining}"#)), "{shown:?}");
        }
    }
}

async fn usage_follows_a_key_from_plan_to_plan() {
    usage_follows(|| Rule::by_address(frozen("10/h")).under(plan)).await;
}

async fn a_direct_limiter_takes_the_policy() {
    let direct = || DirectLimiter::builder("10/h".parse().unwrap()).clock(ManualClock::new());
    usage_follows(|| Rule::from(direct().build().unwrap()).under(plan)).await;
}

async fn a_policy_wins_over_a_tier_but_not_over_a_keys_own() {
    let mut tiers = Tiers::new("free", "2/h".parse::<Policy>().unwrap());
    tiers.set_tier_policy("paid", "20/h".parse().unwrap());
    tiers.assign("bob", "paid").assign_policy("mallory", Policy::blocked());
    let limiter = TieredLimiter::<str>::builder(tiers).name("api").clock(ManualClock::new());
    let rule = Rule::by_header(limiter.build().unwrap(), HeaderName::from_static("key"));
    let layer = RateLimitLayer::new(rule.under(plan));
    for (key, plan, shown) in [
        ("alice", "none", r#""api/free";r=1;"#),
        ("alice", "9/h", r#""api/custom";r=7;"#),
        ("bob", "9/h", r#""api/custom";r=8;"#),
        ("bob", "none", r#""api/paid";r=18;"#),
        ("carol", "9/h", r#""api/custom";r=8;"#),
        ("carol", "none", r#""api/free";r=0;"#),
    ] {
        let header = on_plan(&layer, key, plan).await.header("ratelimit").unwrap();
        assert!(header.starts_with(shown), "{key} on {plan}: {header}");
    }
    assert_eq!(on_plan(&layer, "mallory", "9/h").await.status, 429);
}

async fn a_response_settles_under_the_requests_policy() {
    let rule = Rule::by_address(frozen("1/h")).under(plan);
    let layer = RateLimitLayer::new(rule).cost(|_| 50).settle_by_response(|_, _| Some(7));
    for remaining in [93, 86] {
        let header = on_plan(&layer, "alice", "100/month").await.header("ratelimit").unwrap();
        assert_eq!(header, format!(r#""default";r={remaining};t={}"#, 31 * 86_400));
    }
}

async fn an_in_flight_limit_is_shown_and_can_refuse() {
    let running = permits::<()>(1);
    let layer = RateLimitLayer::new(Rule::from(running.clone()).under_limit(plan));
    let _held = running.try_enter(&()).unwrap();
    for (plan, status, quota) in [("none", 429, 1), ("3", 200, 3), ("1", 429, 1)] {
        let reply = on_plan(&layer, "alice", plan).await;
        assert_eq!(reply.status, status, "{plan}");
        assert!(reply.header("ratelimit-policy").unwrap().contains(&format!(";q={quota};")));
    }
}

#[tokio::test]
async fn a_request_gets_all_the_permits_of_its_plan() {
    let layer = RateLimitLayer::new(Rule::from(permits::<AddressKey>(1)).under_limit(plan));
    let mut held = Vec::new();
    for status in [200, 200, 200, 429] {
        held.push(open(&layer, from("192.0.2.1", &[("plan", b"3")])).await);
        assert_eq!(held.last().unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_from_the_request_delays_it() {
    let limiter = dripgate::Limiter::builder("1/h".parse().unwrap());
    let limiter = limiter.clock(dripgate::TokioClock::new()).build().unwrap();
    let layer = RateLimitLayer::new(Rule::by_address(limiter).under(plan));
    let start = tokio::time::Instant::now();
    for seconds in 0..3 {
        assert_eq!(on_plan(&layer, "alice", "leaky-bucket 1/s queue 5").await.status, 200);
        assert_eq!(start.elapsed().as_secs(), seconds);
    }
}

#[test]
#[should_panic = "use `Rule::under_limit`"]
fn an_in_flight_rule_takes_no_policy() {
    let _ = Rule::from(InFlight::<()>::new(1)).under(plan);
}

#[test]
#[should_panic = "use `Rule::under`"]
fn a_rate_takes_no_bare_limit() {
    let _ = Rule::by_address(frozen("1/h")).under_limit(plan);
}
