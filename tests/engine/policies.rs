//! Policies as text and as constructors, and errors that name their cause.

use std::net::IpAddr;
use std::time::Duration;

use dripgate::{AddressKey, Algorithm, DirectLimiter, ErrorKind, Limiter, ManualClock, Policy};

use crate::rig::policy;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn each_spelling_is_its_constructor_and_prints_back() {
    for (text, typed) in [
        ("10/s", Policy::token_bucket(10, SECOND)),
        (
            "  Token-Bucket\t5 / 10S  BURST 1_000\r\n",
            Policy::token_bucket(5, 10 * SECOND).unwrap().with_burst(1_000),
        ),
        ("1000 per hour", Policy::token_bucket(1_000, 3_600 * SECOND)),
        ("gcra 6/30d", Policy::gcra(6, 30 * 86_400 * SECOND)),
        ("gcra 1/2s burst 4", Policy::gcra_with_tolerance(2 * SECOND, 6 * SECOND)),
        ("leaky-bucket 7/min queue 4", Policy::leaky_bucket(7, 60 * SECOND, 4)),
        ("fixed_window 10 per 2 minutes", Policy::fixed_window(10, 120 * SECOND)),
        ("fixed-window 3/250ms from-first", Policy::fixed_window_from_first(3, SECOND / 4)),
        ("sliding-counter 100/min", Policy::sliding_counter(100, 60 * SECOND)),
        ("sliding-log 1/1500us", Policy::sliding_log(1, Duration::from_micros(1_500))),
        ("unlimited", Ok(Policy::unlimited())),
        ("Blocked", Ok(Policy::blocked())),
    ] {
        let typed = typed.unwrap();
        assert_eq!(policy(text), typed);
        assert_eq!(policy(&typed.to_string()), typed);
    }
}

#[test]
fn what_people_type_is_read_exactly() {
    for (typed, plain) in [
        ("10r/s", "10/s"),
        ("120r/m", "120/min"),
        ("120/MIN", "120/min"),
        ("10/1H30M", "10/90min"),
        ("500 bytes/s", "500/s"),
        ("fixed-window 10/w", "fixed-window 10/7d"),
        ("fixed-window 10/week from-first", "fixed-window 10/7d from-first"),
        ("10/week", "10/7d"),
        ("10 req/s", "10/s"),
        ("10 requests per 2 seconds", "10/2s"),
        ("10/s burst=20", "10/s burst 20"),
        ("10/s, burst 20", "10/s burst 20"),
        ("leaky-bucket 10/s;queue=5", "leaky-bucket 10/s queue 5"),
        ("fixed-window 10/min, from-first", "fixed-window 10/min from-first"),
        ("10rps", "10/s"),
        ("10 QPS, burst 20", "10/s burst 20"),
        ("sliding-log 500 RPM", "sliding-log 500/min"),
        ("90k tpm", "90000/min"),
        ("1.5Mtpd", "1500000/d"),
        ("rate=10r/s;", "10/s burst 1"),
        ("10r/s burst=20 nodelay;", "10/s burst 21"),
        ("rate=10r/s nodelay burst=20", "10/s burst 21"),
        ("gcra 10r/s nodelay", "gcra 10/s burst 1"),
        ("rate=10r/s burst=20", "leaky-bucket 10/s queue 21"),
        ("0.5/s", "1/2s"),
        ("0.3/s", "3/10s burst 1"),
        ("2.5/s", "5/2s burst 2"),
        ("sliding-log 0.25/h", "sliding-log 1/4h"),
        ("1/1.5s", "1/1500ms"),
        ("10/1m30s", "10/90s"),
        ("10/1h 30 min burst 3", "10/90min burst 3"),
        ("10k/s", "10000/s"),
        ("1.5M tokens/day", "1500000/d"),
        ("10MB/s burst 1MiB", "10000000/s burst 1048576"),
        ("leaky-bucket 64 KiB/s queue=0.5mb", "leaky-bucket 65536/s queue 500000"),
        ("+1_0/+2 s", "10/2s"),
    ] {
        assert_eq!(policy(typed), policy(plain), "{typed}");
    }
}

#[test]
fn nginx_text_admits_what_nginx_admits() {
    for (text, delays_in_ms) in [
        ("rate=120r/m", &[0][..]),
        ("rate=2r/s burst=5 nodelay", &[0; 6]),
        ("rate=2r/s burst=5", &[0, 500, 1_000, 1_500, 2_000, 2_500]),
        ("10r/s", &[0; 10]),
    ] {
        let limiter = DirectLimiter::builder(policy(text)).clock(ManualClock::new());
        let limiter = limiter.build().unwrap();
        let queues = limiter.policy().algorithm() == Algorithm::LeakyBucket;
        let call = |_| if queues { limiter.reserve(1).ok() } else { limiter.acquire(1).ok() };
        let delays: Vec<_> = (0..30)
            .filter_map(call)
            .map(|receipt| receipt.decision().delay().as_millis())
            .collect();
        assert_eq!(delays, delays_in_ms, "{text}");
    }
}

#[test]
fn a_printed_float_is_the_fraction_that_it_came_from() {
    assert_eq!(policy("1.6666666666666667/s"), policy("5/3s burst 1"));
    assert_eq!(policy("0.30000000000000004/s"), policy("0.3/s"));
    assert_eq!(policy("2.9999999999999996/s"), policy("3/s"));
    assert_eq!(policy("1.666666666666666666666667/s"), policy("5/3s burst 1"));
    assert_eq!(policy("sliding-log 0.016666666666666666/s"), policy("sliding-log 1/min"));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2_000 {
        let rate = f64::from(random.u32(1..1_000_000)) / f64::from(random.u32(1..100_000));
        let read = policy(&format!("{rate}/s"));
        let error = read.count() as f64 / read.period().as_secs_f64() / rate - 1.0;
        assert!(error.abs() < 1.001e-9, "{rate} is not {read}");
    }
}

/// A save holds each policy as it prints, so no such text may ever change its meaning.
#[test]
fn the_text_in_released_saves_keeps_its_meaning() {
    const DAY: Duration = Duration::from_secs(86_400);
    for (saved, typed) in [
        ("token-bucket 120/min", Policy::token_bucket(120, 60 * SECOND)),
        ("token-bucket 2/s burst 5", Policy::token_bucket(2, SECOND).unwrap().with_burst(5)),
        ("leaky-bucket 2/s queue 5", Policy::leaky_bucket(2, SECOND, 5)),
        ("fixed-window 10/7d", Policy::fixed_window(10, 7 * DAY)),
        ("fixed-window 10/365d", Policy::fixed_window(10, 365 * DAY)),
    ] {
        let typed = typed.unwrap();
        assert_eq!((policy(saved), &*typed.to_string()), (typed, saved));
    }
}

#[test]
#[cfg(not(feature = "calendar"))]
fn a_calendar_without_its_feature_names_the_feature() {
    for text in ["1000/month", "fixed-window 10/day in UTC"] {
        let message = text.parse::<Policy>().unwrap_err().to_string();
        assert!(message.contains("\"calendar\" feature"), "{message}");
    }
}

#[test]
fn an_error_names_the_cause_and_an_example_that_parses() {
    for (text, cause) in [
        ("", "empty"),
        ("0/s", "count must be at least 1"),
        ("10/0s", "period must be longer than zero"),
        ("10/s burst 0", "burst must be at least 1"),
        ("leaky-bucket 10/s queue 0", "queue must be at least 1"),
        ("5000000000/s", "at most 4 billion per second"),
        ("1/2y", "at least 1 per year"),
        ("1/y burst 1000", "70 years"),
        ("100/11y", "at most 10 years"),
        ("sliding-counter 100000000/s", "counts at most"),
        ("fixed-window 1/1500us from-first", "whole number of milliseconds"),
        ("10", "needs `/` or `per`"),
        ("1B/month", "`1G` or `1 byte`"),
        ("2.5 b tokens/day", "`2.5G` or `2.5 bytes`"),
        ("1MB/s burst 1B", "`1G` or `1 byte`"),
        ("10k/M", "`min` or `month`"),
        ("10k per 3 M", "`min` or `month`"),
        ("fixed-window 10/week", "`fixed-window 10/week in UTC`"),
        ("fixed-window 10 per 1 Week", "`fixed-window 10/7d`"),
        ("fixed-window 10/year", "`fixed-window 10/year in UTC`"),
        ("fixed-window 10/years", "`fixed-window 10/365d`"),
        ("3.141592653589793/d", "too many digits"),
        ("rate=2r/s burst=5 delay=2", "unexpected \"delay\""),
        ("rate=2r/s burst=5 burst=6", "unexpected \"burst\""),
        ("zone=one:10m rate=1r/s", "nginx's directives, keys or zones"),
        ("rate=1r/s zone=one:10m", "nginx's directives, keys or zones"),
        ("zone=one burst=5 nodelay", "nginx's directives, keys or zones"),
        (
            "limit_req_zone $binary_remote_addr zone=one:10m rate=1r/s;",
            "the rate of limit_req_zone",
        ),
        ("burst=5 rate=1r/s", "and then the options"),
        ("100/day UTC", "`100/day in UTC`"),
        ("100/day CET", "a time zone comes after `in`"),
        ("100/day zone=UTC", "a time zone comes after `in`"),
        ("fixed-window 100/day, Europe/Paris", "a time zone comes after `in`"),
        ("1000/month from 15 Asia/Tokyo", "a time zone comes after `in`"),
        ("10/s queue 5", "`leaky-bucket 10/s queue 50`"),
        ("leaky-bucket 10/s burst 5", "only a token bucket has a burst"),
        ("10/min from-first", "`fixed-window 10/min from-first`"),
        ("10rps, 100rpm", "check_all"),
        ("10Mbps", "not bits"),
        ("blocked in UTC", "unexpected \"in\""),
        ("fixed-window 10/h from first", "from-first"),
        ("10/fortnight", "fortnight"),
        ("fixed-window 1.5/s", "count is whole"),
        ("10/s burst 1.5", "burst is whole"),
        ("1,000/s", "no commas"),
        ("1.000/h", "ambiguous"),
        ("10Mb/s", "not bits"),
        ("10 Mbit/s", "needs `/` or `per`"),
        ("10/0.5ns", "whole nanoseconds"),
        ("10/30s1m", "longest unit first"),
        ("10/1m30", "no unit"),
        ("10/minute;4/second", "check_all, or repeat --policy"),
        ("10 per minute, 4 per second", "check_all"),
        ("0.0/s", "count must be at least 1"),
        ("gcra 1000/month", "only a plain fixed window"),
        ("1000/3 months", "one month long"),
        ("-1/s", "-1"),
        ("99999999999999999999/s", "count"),
        ("leaky-bucket 10/s nodelay", "unexpected \"nodelay\""),
        ("bucket 10/s", "unknown algorithm"),
        ("fixed-window 10/s burst 5", "unexpected \"burst\""),
        (&"9".repeat(1_000_000), "at most 256 bytes"),
    ] {
        let error = text.parse::<Policy>().unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::InvalidPolicy);
        assert!(message.contains(cause), "{message}");
        let mut examples = message.split('`').skip(1).step_by(2);
        assert!(examples.any(|example| example.parse::<Policy>().is_ok()), "{message}");
    }
}

#[test]
fn an_error_passes_no_control_character_on() {
    let error = "\x1b[2J 10/s\u{9b}".parse::<Policy>().unwrap_err();
    assert!(!error.to_string().contains(char::is_control), "{error:?}");
}

#[test]
fn a_size_that_cannot_be_had_is_an_error() {
    let builder = || Limiter::<str>::builder(policy("10/s"));
    for (builder, kind, cause) in [
        (builder().max_keys(0), ErrorKind::InvalidConfig, "max_keys"),
        (builder().max_log_entries(0), ErrorKind::InvalidConfig, "max_log_entries"),
        (builder().max_keys(usize::MAX), ErrorKind::OutOfMemory, "max_keys"),
    ] {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), kind);
        assert!(error.to_string().contains(cause) && error.to_string().contains("such as"));
    }
}

#[test]
fn addresses_are_unmapped_and_then_grouped() {
    let address = |text: &str| text.parse::<IpAddr>().unwrap();
    let key = |text| AddressKey::new(address(text)).to_string();
    assert_eq!(key("::ffff:192.0.2.7"), "192.0.2.7");
    assert_eq!(key("2001:db8:1:2:aaaa::1"), "2001:db8:1:2::/64");
    for (prefix, grouped) in
        [(0, "::/0"), (56, "2001:db8:1:200::/56"), (200, "2001:db8:1:2ff::1/128")]
    {
        let key = AddressKey::with_ipv6_prefix(address("2001:db8:1:2ff::1"), prefix);
        assert_eq!(key.to_string(), grouped);
    }
}
