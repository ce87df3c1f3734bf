//! The fields that tell a client where it stands, parsed back with `sfv`.

use std::time::Duration;

use axum::{Router, routing::get};
use dripgate::http::{Dialect, RateLimitLayer, Rule};
use dripgate::{AddressKey, DirectLimiter, ManualClock};

use crate::support::*;

on_each_framework! {
    every_response_lists_every_limit,
    quota_and_window_are_whole_numbers_of_at_most_15_digits,
    the_figures_are_those_of_the_limiter,
    a_change_of_policy_shows_at_once,
    a_name_stays_text,
    draft_12_names_the_same_figures_a_and_w,
    the_x_dialect_describes_the_tightest_limit,
    without_a_dialect_only_retry_after_is_sent,
    the_figures_invite_no_more_than_the_policys_rate,
    a_calendar_window_has_its_true_length_and_end,
}

type Member = (String, Option<i64>, Option<i64>);

/// Each member's name, and its two parameters of these names.
fn members(reply: &Reply, header: &str, parameters: [&str; 2]) -> Vec<Member> {
    let list: sfv::List = sfv::Parser::new(&reply.header(header).unwrap()).parse().unwrap();
    let member = |entry: &sfv::ListEntry| {
        let sfv::ListEntry::Item(item) = entry else { panic!("an inner list") };
        assert!(item.params.keys().all(|key| parameters.contains(&key.as_str())));
        let [first, second] = parameters.map(|name| {
            let found = item.params.iter().find(|(key, _)| key.as_str() == name);
            found.map(|(_, value)| value.as_integer().unwrap().into())
        });
        (item.bare_item.as_string().unwrap().as_str().to_owned(), first, second)
    };
    list.iter().map(member).collect()
}

fn policies(reply: &Reply) -> Vec<Member> {
    members(reply, "ratelimit-policy", ["q", "w"])
}

fn standings(reply: &Reply) -> Vec<Member> {
    members(reply, "ratelimit", ["r", "t"])
}

fn member(name: &str, first: i64, second: impl Into<Option<i64>>) -> Member {
    (name.to_owned(), Some(first), second.into())
}

async fn every_response_lists_every_limit() {
    let clock = ManualClock::new();
    let daily = DirectLimiter::builder("fixed-window 1000/d".parse().unwrap()).name("daily");
    let layer = RateLimitLayer::new(limiter("burst", "2/min", &clock))
        .and(daily.clock(clock.clone()).build().unwrap());
    let server = Server::behind(layer).await;

    let first = server.get("/").await;
    assert_eq!((first.status, first.text.as_str()), (200, "hello"));
    assert_eq!(policies(&first), [member("burst", 2, 60), member("daily", 1000, 86_400)]);
    assert_eq!(standings(&first), [member("burst", 1, 30), member("daily", 999, 86_400)]);
    assert_eq!(first.header("retry-after"), None);

    server.get("/").await;
    let refused = server.get("/").await;
    assert_eq!(refused.header("retry-after").unwrap(), "30");
    assert_eq!(policies(&refused), policies(&first));
    // The daily limit was not charged, and its `t` would be later than `Retry-After`.
    assert_eq!(standings(&refused), [member("burst", 0, 30), member("daily", 998, None)]);
    assert_eq!(refused.json()["violated-policies"], serde_json::json!(["burst"]));
}

async fn quota_and_window_are_whole_numbers_of_at_most_15_digits() {
    const LARGEST: i64 = 999_999_999_999_999;
    for (policy, quota, window) in [
        ("5/100ms", 50, Some(1)),
        ("2/1500ms", 4, Some(3)),
        ("1/300ms", 10, Some(3)),
        ("1/333333333ns", 3, Some(1)),
        ("4000000000/s", 4_000_000_000, Some(1)),
        ("100000000000000000/y", LARGEST, Some(31_536_000)),
        ("blocked", 0, None),
    ] {
        let reply = through(&RateLimitLayer::new(frozen(policy)), anyone()).await;
        assert_eq!(policies(&reply), [member("default", quota, window)], "{policy}");
        assert_eq!(standings(&reply).len(), 1, "{policy}");
    }
    let unlimited = through(&RateLimitLayer::new(frozen("unlimited")), anyone()).await;
    assert_eq!((unlimited.status, unlimited.headers.len()), (200, 0));
}

/// More policies than a thread remembers, and figures that repeat and that do not.
async fn the_figures_are_those_of_the_limiter() {
    let (clock, mut random) = (ManualClock::new(), fastrand::Rng::with_seed(5));
    let mut cases = Vec::new();
    for algorithm in ["token-bucket", "gcra", "fixed-window", "sliding-counter", "sliding-log"] {
        for rate in ["3/s", "3/3s", "3/4s", "200/min", "130/h"] {
            let policy = format!("{algorithm} {rate}");
            let layer = RateLimitLayer::new(limiter("default", &policy, &clock));
            cases.push((layer, limiter::<u8>("twin", &policy, &clock)));
        }
    }
    for _ in 0..400 {
        let (layer, twin) = &cases[random.usize(..cases.len())];
        for _ in 0..random.u32(1..80) {
            clock.advance(Duration::from_millis(random.u64(..3) * random.u64(..200)));
            let (reply, expected) = (through(layer, anyone()).await, twin.check(&0));
            let refill = expected.refill_after().as_nanos().div_ceil(1_000_000_000) as i64;
            let policy = twin.policy();
            let paced = (expected.remaining() * policy.period().as_secs()).div_ceil(policy.count());
            let is_fixed = policy.algorithm() == dripgate::Algorithm::FixedWindow;
            let refill = if is_fixed { refill } else { refill.max(paced as i64) };
            assert_eq!(reply.status == 200, expected.is_allowed());
            assert_eq!(standings(&reply), [member("default", expected.remaining() as i64, refill)]);
            assert_eq!(policies(&reply)[0].1, Some(twin.policy().count() as i64));
        }
    }
}

async fn a_change_of_policy_shows_at_once() {
    let limiter = frozen("10/min");
    let server = Server::behind(RateLimitLayer::new(limiter.clone())).await;
    assert_eq!(policies(&server.get("/").await), [member("default", 10, 60)]);
    limiter.set_policy("100/h".parse().unwrap()).unwrap();
    let reply = server.get("/").await;
    assert_eq!(policies(&reply), [member("default", 100, 3600)]);
    assert_eq!(standings(&reply), [member("default", 98, 98 * 36)]);
    assert_eq!(limiter.stats().keys_in_debt, 1);
    assert_eq!(limiter.peek(&AddressKey::new(ip("127.0.0.1"))).remaining(), 98);
}

async fn a_name_stays_text() {
    for (name, shown) in [
        (r#"a";q=9, "b\"#, r#"a";q=9, "b\"#),
        ("x\r\nset-cookie: y\0", "x%0D%0Aset-cookie: y%00"),
        ("café", "caf%C3%A9"),
        ("", ""),
    ] {
        let server = Server::behind(RateLimitLayer::new(limiter(name, "1/h", &ManualClock::new())));
        let server = server.await;
        assert_eq!(policies(&server.get("/").await), [member(shown, 1, 3600)]);
        let refused = server.get("/").await;
        assert_eq!(standings(&refused), [member(shown, 0, 3600)]);
        assert_eq!(refused.json()["violated-policies"], serde_json::json!([shown]));
        assert_eq!(refused.header("set-cookie"), None);
    }
}

async fn draft_12_names_the_same_figures_a_and_w() {
    let [old, new] = [Dialect::Ietf, Dialect::IetfDraft12].map(|dialect| {
        let alone = RateLimitLayer::new(frozen("4/min")).headers(dialect);
        [alone.clone().and(frozen::<AddressKey>("fixed-window 9/d")), alone]
    });
    for (old, new) in old.iter().zip(&new).cycle().take(6) {
        let (old, new) = (through(old, anyone()).await, through(new, anyone()).await);
        assert_eq!(members(&new, "ratelimit", ["a", "w"]), standings(&old));
        assert_eq!(policies(&new), policies(&old));
    }
    let refused = through(&new[0], anyone()).await;
    assert_eq!(refused.header("ratelimit").unwrap(), r#""default";a=0;w=15, "default-2";a=7"#);
}

fn x_figures(reply: &Reply) -> [String; 3] {
    ["limit", "remaining", "reset"].map(|it| reply.header(&format!("x-ratelimit-{it}")).unwrap())
}

async fn the_x_dialect_describes_the_tightest_limit() {
    let layer = RateLimitLayer::new(frozen("100/h")).and(frozen::<AddressKey>("1/min burst 2"));
    let layer = layer.headers(Dialect::XRateLimit);
    assert_eq!(x_figures(&through(&layer, anyone()).await), ["2", "1", "60"]);
    assert_eq!(x_figures(&through(&layer, anyone()).await), ["2", "0", "120"]);
    let refused = through(&layer, anyone()).await;
    assert_eq!(x_figures(&refused), ["2", "0", "120"]);
    assert_eq!(refused.header("retry-after").unwrap(), "60");
    assert_eq!(refused.header("ratelimit"), None);
}

async fn without_a_dialect_only_retry_after_is_sent() {
    let layer = RateLimitLayer::new(frozen("1/min")).headers(Dialect::None);
    assert!(through(&layer, anyone()).await.headers.is_empty());
    let refused = through(&layer, anyone()).await;
    let mut names: Vec<_> = refused.headers.keys().map(|name| name.as_str()).collect();
    names.sort();
    assert_eq!(names, ["content-type", "retry-after"]);
}

#[tokio::test]
async fn stacked_layers_add_to_each_other() {
    let stacked = async |dialect, [inner, outer]: [&str; 2]| {
        let layer = |policy| {
            RateLimitLayer::new(limiter(policy, policy, &ManualClock::new())).headers(dialect)
        };
        let app =
            Router::new().route("/", get(async || "")).layer(layer(inner)).layer(layer(outer));
        Server::of(app).await.get("/").await
    };
    let reply = stacked(Dialect::Ietf, ["2/s", "9/s"]).await;
    assert_eq!(standings(&reply), [member("2/s", 1, 1), member("9/s", 8, 1)]);
    for order in [["2/s", "9/s"], ["9/s", "2/s"]] {
        assert_eq!(x_figures(&stacked(Dialect::XRateLimit, order).await), ["2", "1", "1"]);
    }
}

#[tokio::test]
async fn no_t_is_later_than_a_retry_after_from_elsewhere() {
    let (clock, odd_name) = (ManualClock::new(), r#"a\";t=99, "#);
    let outer = RateLimitLayer::new(limiter(odd_name, "fixed-window 9/d", &clock))
        .and(Rule::by_address(limiter("second", "9/s", &clock)))
        .and(Rule::by_address(limiter("hour", "fixed-window 9/h", &clock)));
    let inner = RateLimitLayer::new(limiter("inner", "1/min", &clock));
    let server = Server::of(Router::new().route("/", get(async || "")).layer(inner).layer(outer));
    let server = server.await;
    assert_eq!(standings(&server.get("/").await)[1], member(odd_name, 8, 86_400));
    let refused = server.get("/").await;
    assert_eq!(refused.header("retry-after").unwrap(), "60");
    let expected = [
        member("inner", 0, 60),
        member(odd_name, 7, None),
        member("second", 7, 1),
        member("hour", 7, None),
    ];
    assert_eq!(standings(&refused), expected);

    let replaced = RateLimitLayer::new(frozen("1/min"))
        .respond_with(|_, _| http::Response::builder().header("retry-after", 5).body("").unwrap());
    through(&replaced, anyone()).await;
    assert_eq!(standings(&through(&replaced, anyone()).await), [member("default", 0, None)]);
}

async fn the_figures_invite_no_more_than_the_policys_rate() {
    for (policy, remaining, window) in [
        ("10000/d", 9_999, 86_392),
        ("10/s burst 50", 49, 5),
        ("5/100ms", 4, 1),
        ("1/h burst 1", 0, 3_600),
        ("sliding-log 10000/d", 9_999, 86_400),
        ("100000000000000/y", 99_999_999_999_999, 31_536_000),
    ] {
        let reply = through(&RateLimitLayer::new(frozen(policy)), anyone()).await;
        assert_eq!(standings(&reply), [member("default", remaining, window)], "{policy}");
    }
}

#[tokio::test]
async fn limits_with_one_name_are_told_apart() {
    let names = |members: Vec<Member>| members.into_iter().map(|it| it.0).collect::<Vec<_>>();
    let pair = |second| RateLimitLayer::new(frozen("9/h")).and(frozen::<AddressKey>(second));
    let server = Server::behind(pair("1/h")).await;
    assert_eq!(names(policies(&server.get("/").await)), ["default", "default-2"]);
    assert_eq!(server.get("/").await.json()["violated-policies"], serde_json::json!(["default-2"]));

    let odd = || RateLimitLayer::new(limiter(r#"a", "b\"#, "9/h", &ManualClock::new()));
    let app = Router::new().route("/", get(async || "")).layer(pair("8/h")).layer(pair("7/h"));
    let reply = Server::of(app.layer(odd()).layer(odd())).await.get("/").await;
    let expected =
        ["default", "default-2", "default-3", "default-2-2", r#"a", "b\"#, r#"a", "b\-2"#];
    assert_eq!(names(policies(&reply)), expected);
    assert_eq!(names(standings(&reply)), expected);
}

async fn a_calendar_window_has_its_true_length_and_end() {
    const HOUR: i64 = 3_600;
    for (window, start, hours) in [
        ("month", 1_769_904_000, 28 * 24), // February 2026
        ("month", 1_832_976_000, 29 * 24), // February 2028
        ("month in Europe/Paris", 1_772_319_600, 31 * 24 - 1), // March 2026
        ("day in Europe/Paris", 1_774_738_800, 23), // 29 March 2026
        ("day in Europe/Paris", 1_792_879_200, 25), // 25 October 2026
        ("year in UTC", 1_830_297_600, 366 * 24), // 2028
    ] {
        let (clock, length) = (ManualClock::new(), hours * HOUR);
        let set = |time: i64| clock.set(std::time::Duration::from_secs(time as u64));
        set(start - 1);
        let quota = limiter("quota", &format!("fixed-window 9/{window}"), &clock);
        let alone = RateLimitLayer::new(quota.clone());
        let among = alone.clone().and(frozen::<AddressKey>("unlimited"));
        assert_eq!(standings(&through(&alone, anyone()).await), [member("quota", 8, 1)]);

        set(start + 12 * HOUR);
        let left = length - 12 * HOUR;
        let settling = alone.clone().settle_by_response(|_, _| Some(1));
        for (layer, remaining) in [(&alone, 8), (&among, 7), (&settling, 6)] {
            let reply = through(layer, anyone()).await;
            assert_eq!(policies(&reply), [member("quota", 9, length)], "{window}");
            assert_eq!(standings(&reply), [member("quota", remaining, left)], "{window}");
        }
        let x = through(&among.headers(Dialect::XRateLimit), anyone()).await;
        assert_eq!(x_figures(&x), [9, 5, left].map(|it| it.to_string()));
        let refused = through(&alone.cost(|_| 6), anyone()).await;
        assert_eq!(refused.header("retry-after").unwrap(), left.to_string());
        assert_eq!(policies(&refused), [member("quota", 9, length)]);
    }
}
