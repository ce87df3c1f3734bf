//! The block that each form of header causes.

use std::time::UNIX_EPOCH;

use axum::Router;
use dripgate::http::{Dialect, RateLimitLayer};

use crate::support::*;

type Headers<'a> = &'a [(&'a str, &'a str)];

/// Unix time 1,700,000,000, which is far from the client's clock.
const DATE: (&str, &str) = ("date", "Tue, 14 Nov 2023 22:13:20 GMT");

async fn block_under(
    set_up: impl FnOnce(ThrottleLayer<String>) -> ThrottleLayer<String>,
    code: u16,
    headers: Headers<'_>,
) -> Duration {
    let api = Api::start().await;
    let limiter = api.limiter("1000/s");
    let client = set_up(ThrottleLayer::new(limiter.clone())).layer(api.http());
    assert_eq!(status(send(&client, api.answered("a", code, headers)).await).await, code);
    limiter.peek().retry_after().unwrap_or_default()
}

async fn assert_blocks(cases: &[(u16, Headers<'_>, u64)]) {
    for &(status, headers, expected) in cases {
        let block = block_under(|layer| layer, status, headers).await;
        assert_eq!(block, millis(expected), "{status} {headers:?}");
    }
}

#[tokio::test]
async fn retry_after_in_each_form() {
    assert_blocks(&[
        (429, &[("retry-after", "30")], 30_000),
        (429, &[("retry-after", "2.5")], 2_500),
        (429, &[("retry-after", "0")], 0),
        (429, &[("retry-after", "5"), ("retry-after", "9")], 9_000),
        (429, &[("retry-after-ms", "250"), ("retry-after", "1")], 250),
        (429, &[("retry-after-ms", "soon"), ("retry-after", "7")], 7_000),
        (429, &[DATE, ("retry-after", "Tue, 14 Nov 2023 22:14:05 GMT")], 45_000),
        (429, &[DATE, ("retry-after", "Tuesday, 14-Nov-23 22:14:05 GMT")], 45_000),
        (429, &[DATE, ("retry-after", "Tue Nov 14 22:14:05 2023")], 45_000),
        (429, &[DATE, ("retry-after", "Tue, 14 Nov 2023 22:00:00 GMT")], 0),
        (429, &[("retry-after", "3"), ("ratelimit", r#""a";r=0;t=60"#)], 3_000),
        (403, &[("retry-after", "60")], 60_000),
        (503, &[("retry-after", "120")], 120_000),
    ])
    .await;
}

#[tokio::test]
async fn a_spent_quota_in_each_form() {
    let spent = ("x-ratelimit-remaining", "0");
    assert_blocks(&[
        (200, &[("ratelimit", r#""burst";r=0;t=30"#)], 30_000),
        (200, &[("ratelimit", "limit=100, remaining=0, reset=50")], 50_000),
        (200, &[("ratelimit", r#""a";r=0;t=5, "b";r=9;t=900, "c"; t=20; r=0"#)], 20_000),
        (200, &[("ratelimit", r#""a";r=0;t=5"#), ("ratelimit", r#""b";r=0;t=8"#)], 8_000),
        (200, &[("ratelimit", r#""a\";r=0;t=99,";r=0;t=4"#)], 4_000),
        (200, &[("ratelimit-remaining", "0"), ("ratelimit-reset", "12")], 12_000),
        (200, &[spent, ("x-ratelimit-reset", "17")], 17_000),
        (403, &[DATE, spent, ("x-ratelimit-reset", "1700000600")], 600_000),
        (200, &[DATE, spent, ("x-ratelimit-reset", "1700000002500")], 2_500),
        (200, &[DATE, spent, ("x-ratelimit-reset", "1699999999")], 0),
        (200, &[spent, ("x-ratelimit-reset", "9"), ("x-ratelimit-reset-after", "1.337")], 1_337),
        (
            200,
            &[("x-ratelimit-remaining-requests", "0"), ("x-ratelimit-reset-requests", "6m0s")],
            360_000,
        ),
        (200, &[("x-ratelimit-remaining-tokens", "0"), ("x-ratelimit-reset-tokens", "20ms")], 20),
        (
            429,
            &[
                ("x-ratelimit-remaining-requests", "4"),
                ("x-ratelimit-reset-requests", "1h"),
                ("x-ratelimit-remaining-tokens", "0"),
                ("x-ratelimit-reset-tokens", "2m59.56s"),
            ],
            179_560,
        ),
    ])
    .await;
    for quota in ["requests", "tokens", "input-tokens", "output-tokens"] {
        let [remaining, reset] =
            ["remaining", "reset"].map(|it| format!("anthropic-ratelimit-{quota}-{it}"));
        let headers = [DATE, (&remaining, "0"), (&reset, "2023-11-14T23:14:00+01:00")];
        assert_blocks(&[(200, &headers, 40_000)]).await;
    }
}

#[tokio::test]
async fn other_providers_spellings_of_a_quota() {
    let spent = ("x-ratelimit-remaining", "0");
    let in_rfc_3339 = [DATE, spent, ("x-ratelimit-reset", "2023-11-14T22:18:20.000Z")];
    let project = [
        ("x-ratelimit-remaining-project-tokens", "0"),
        ("x-ratelimit-reset-project-tokens", "6m0s"),
    ];
    assert_blocks(&[
        (
            429,
            &[DATE, ("x-rate-limit-remaining", "0"), ("x-rate-limit-reset", "1700000900")],
            900_000,
        ),
        (429, &in_rfc_3339, 300_000),
        (200, &in_rfc_3339, 300_000),
        (200, &[DATE, spent, ("x-ratelimit-reset", "Tue, 14 Nov 2023 22:14:05 GMT")], 45_000),
        (429, &project, 360_000),
        (429, &[("x-ratelimit-reset-project-tokens", "12.5s")], 12_500),
        (429, &[("x-rate-limit-reset-tokens", "45")], 45_000),
        (429, &[("x-ms-retry-after-ms", "7500")], 7_500),
        (200, &[("ratelimit", r#""default";a=0;w=30"#)], 30_000),
        (200, &[("acme-ratelimit-day-remaining", "0"), ("acme-ratelimit-day-reset", "70")], 70_000),
        (200, &[("acme-ratelimit-day-remaining", "0"), ("acme-ratelimit-hour-reset", "70")], 0),
        (200, &[("x-trial-remaining", "0"), ("x-trial-reset", "70")], 0),
    ])
    .await;
}

#[tokio::test]
async fn a_429_with_no_quota_at_zero_waits_for_the_shortest_reset_up_to_a_minute() {
    let some = ("x-ratelimit-remaining", "7");
    assert_blocks(&[
        (429, &[some, ("x-ratelimit-reset", "20")], 20_000),
        (429, &[some, ("x-ratelimit-reset", "900")], 60_000),
        (429, &[some, ("x-ratelimit-reset", "0")], 1_000),
        (
            429,
            &[("x-ratelimit-reset-requests", "50s"), ("x-ratelimit-reset-tokens", "20s")],
            20_000,
        ),
        (429, &[("ratelimit", r#""a";r=3;t=40, "b";r=1;t=20"#)], 20_000),
        (403, &[some, ("x-ratelimit-reset", "20")], 0),
        (503, &[some, ("x-ratelimit-reset", "20")], 0),
    ])
    .await;
}

#[tokio::test]
async fn lines_that_a_proxy_has_joined_read_as_they_did_apart() {
    let dates = "Tue, 14 Nov 2023 22:14:05 GMT, Tue, 14 Nov 2023 22:14:15 GMT";
    assert_blocks(&[
        (200, &[("x-ratelimit-remaining", "900, 0"), ("x-ratelimit-reset", "40, 40")], 40_000),
        (200, &[("x-ratelimit-remaining", "0,900"), ("x-ratelimit-reset", "5,40")], 5_000),
        (200, &[("x-ratelimit-remaining", "1,000"), ("x-ratelimit-reset", "40")], 0),
        (429, &[("retry-after", "5, 9")], 9_000),
        (429, &[DATE, ("retry-after", dates)], 55_000),
    ])
    .await;
}

#[tokio::test]
async fn only_a_quota_that_refills_evenly_is_not_waited_out_in_full() {
    for (pattern, limit, reset, expected) in [
        ("x-ratelimit-?-requests", "10000", "23h59m55s", millis(8_639) + millis(1) / 2),
        ("anthropic-ratelimit-requests-?", "50", "2023-11-14T22:14:20Z", millis(1_200)),
        ("x-ratelimit-?-requests", "0", "90s", secs(90)),
        ("x-ratelimit-?-tokens", "10000", "90s", secs(90)),
        ("x-ratelimit-?", "5000", "1700000600", secs(600)),
    ] {
        let names = ["limit", "remaining", "reset"].map(|word| pattern.replace('?', word));
        let headers = [DATE, (&names[0], limit), (&names[1], "0"), (&names[2], reset)];
        assert_eq!(block_under(|layer| layer, 200, &headers).await, expected, "{pattern}");
    }
}

#[tokio::test]
async fn a_closure_reads_any_other_form() {
    let with_closure = |layer: ThrottleLayer<String>| {
        layer.block_by_response(|head| {
            head.headers
                .get("pause-minutes")?
                .to_str()
                .ok()?
                .parse()
                .ok()
                .map(|it: u64| secs(it * 60))
        })
    };
    let cases: [(_, Headers<'_>, _); 4] = [
        (200, &[("pause-minutes", "2")], 120),
        (429, &[("pause-minutes", "2"), ("retry-after", "7")], 120),
        (429, &[("retry-after", "7")], 7),
        (429, &[("pause-minutes", "999")], 3_600),
    ];
    for (code, headers, expected) in cases {
        assert_eq!(block_under(with_closure, code, headers).await, secs(expected), "{headers:?}");
    }
}

#[tokio::test]
async fn what_asks_for_no_pause_causes_none() {
    assert_blocks(&[
        (200, &[], 0),
        (403, &[], 0),
        (503, &[], 0),
        (202, &[("retry-after", "30")], 0),
        (301, &[("retry-after", "30")], 0),
        (200, &[("ratelimit", r#""a";r=1;t=30"#)], 0),
        (200, &[("ratelimit", r#""a;r=0;t=30";r=5"#)], 0),
        (200, &[("x-ratelimit-remaining", "10"), ("x-ratelimit-reset", "30")], 0),
        (200, &[("x-ratelimit-reset", "30")], 0),
    ])
    .await;
}

#[tokio::test]
async fn a_cached_response_counts_only_for_the_rest_of_its_retry_after() {
    assert_blocks(&[
        (200, &[("age", "3"), ("ratelimit", r#""a";r=0;t=30"#)], 0),
        (200, &[("age", "0"), ("ratelimit", r#""a";r=0;t=30"#)], 30_000),
        (503, &[("age", "20"), ("retry-after", "30")], 10_000),
    ])
    .await;
}

#[tokio::test]
async fn malformed_values_are_ignored() {
    let junk = ["", "soon", "-5", "+5", "1e3", "NaN", "inf", "0x10", "5.", "1.2.3", "5 5", "３０"];
    for value in junk {
        let member = format!(r#""a";r=0;t={value}"#);
        let headers = [
            ("retry-after", value),
            ("retry-after-ms", value),
            ("ratelimit", &member),
            ("x-ratelimit-remaining", "0"),
            ("x-ratelimit-reset", value),
            ("x-ratelimit-reset-after", value),
            ("anthropic-ratelimit-tokens-remaining", "0"),
            ("anthropic-ratelimit-tokens-reset", value),
            ("ratelimit-remaining", value),
            ("ratelimit-reset", "30"),
        ];
        assert_blocks(&[(503, &headers, 0), (429, &headers, 1_000)]).await;
    }
    assert_blocks(&[
        (200, &[("ratelimit", r#""a;r=0;t=30"#)], 0),
        (200, &[("x-ratelimit-remaining-tokens", "0"), ("x-ratelimit-reset-tokens", "-5s")], 0),
        (503, &[("retry-after", "Tue, 31 Feb 2099 00:00:00 GMT")], 0),
        (429, &[("retry-after", "soon"), ("ratelimit", r#""a";r=0;t=30"#)], 30_000),
    ])
    .await;
}

#[tokio::test]
async fn without_a_usable_date_the_system_clock_stands_in() {
    let reset = (UNIX_EPOCH.elapsed().unwrap().as_secs() + 1_800).to_string();
    let headers =
        [("date", "today"), ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", &reset)];
    let block = block_under(|layer| layer, 200, &headers).await;
    assert!((secs(1_500)..=secs(1_800)).contains(&block), "{block:?}");
}

#[tokio::test]
async fn a_block_is_capped() {
    let huge = "9".repeat(400);
    for value in ["86400", "18446744073709551616", &huge, "Fri, 31 Dec 9999 23:59:59 GMT"] {
        let headers = [("retry-after", value)];
        assert_eq!(block_under(|layer| layer, 429, &headers).await, secs(3_600));
        for cap in [secs(0), secs(90)] {
            assert_eq!(block_under(|layer| layer.max_block(cap), 429, &headers).await, cap);
        }
        let uncapped = block_under(|layer| layer.max_block(Duration::MAX), 429, &headers).await;
        assert!(uncapped >= secs(86_400));
    }
}

#[tokio::test]
async fn a_bare_429_causes_the_default_block() {
    assert_eq!(block_under(|layer| layer, 429, &[]).await, secs(1));
    assert_eq!(block_under(|layer| layer.default_block(secs(60)), 429, &[]).await, secs(60));
}

#[tokio::test]
async fn a_client_with_no_limit_of_its_own_is_never_refused_by_a_dripgate_server() {
    for dialect in [Dialect::Ietf, Dialect::IetfDraft12, Dialect::XRateLimit] {
        let clock = ManualClock::new();
        let limit =
            DirectLimiter::builder("sliding-log 2/10s".parse().unwrap()).clock(clock.clone());
        let layer = RateLimitLayer::new(limit.build().unwrap()).headers(dialect);
        let api = Api::serving(Router::new().fallback(async || ()).layer(layer), clock).await;
        let client = ThrottleLayer::new(api.limiter("unlimited")).layer(api.http());
        for name in ["a", "b", "c", "d", "e"] {
            let sending = send(&client, api.call(name)).await;
            if matches!(name, "c" | "e") {
                api.pass(secs(10)).await;
            }
            assert_eq!(status(sending).await, 200);
        }
        assert_eq!(api.sent(), "a@0 b@0 c@10000 d@10000 e@20000");
    }
}
