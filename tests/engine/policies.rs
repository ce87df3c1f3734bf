//! Policies as text and as constructors, and errors that name their cause.

use std::net::IpAddr;
use std::time::Duration;

use dripgate::{AddressKey, ErrorKind, Limiter, Policy};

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
        ("10/fortnight", "fortnight"),
        ("1.5/s", "1.5"),
        ("-1/s", "-1"),
        ("99999999999999999999/s", "count"),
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
