//! The figures of the summary, as JSON and as text.

use std::time::Duration;

use dripgate::{Limiter, ManualClock};
use serde_json::json;

use crate::run::{assert_has, file, replay, table};

const POLICIES: [&str; 4] = ["-p", "1/s burst 2", "-p", "leaky-bucket 1/s queue 3"];
const LOG: &str = "time,key\n10,a\n10,a\n10,a\n10,a\n12,b\n12,b\n12,b\n13,c\nbroken\n";

#[test]
fn json_has_the_documented_shape() {
    let mut report = replay(&[&POLICIES[..], &["--json"]].concat(), LOG).json();
    assert!(report["skipped"]["first"][0]["reason"].take().is_string());
    let expected = json!({
        "requests": 8,
        "clients": 3,
        "first_time": "1970-01-01T00:00:10Z",
        "last_time": "1970-01-01T00:00:13Z",
        "skipped": {"count": 1, "first": [{"file": "standard input", "line": 10, "reason": null}]},
        "late": {"count": 0, "first": []},
        "timeline": {"start": "1970-01-01T00:00:10Z", "interval_seconds": 1, "requests": [4, 0, 3, 1]},
        "policies": [{
            "policy": "token-bucket 1/s burst 2",
            "requests_allowed": 5,
            "requests_refused": 3,
            "requests_impossible": 0,
            "clients_refused": 2,
            "max_keys": 5_000_000,
            "max_keys_needed": 2,
            "early_evictions": 0,
            "delay": null,
            "most_refused": [
                {"key": "a", "requests": 4, "requests_refused": 2},
                {"key": "b", "requests": 3, "requests_refused": 1},
            ],
            "refused_over_time": [2, 0, 1, 0],
        }, {
            "policy": "leaky-bucket 1/s queue 3",
            "requests_allowed": 7,
            "requests_refused": 1,
            "requests_impossible": 0,
            "clients_refused": 1,
            "max_keys": 5_000_000,
            "max_keys_needed": 2,
            "early_evictions": 0,
            "delay": {
                "requests_delayed": 4,
                "p50_ns": 1_000_000_000,
                "p90_ns": 2_000_000_000,
                "p99_ns": 2_000_000_000,
                "max_ns": 2_000_000_000,
            },
            "most_refused": [{"key": "a", "requests": 4, "requests_refused": 1}],
            "refused_over_time": [1, 0, 0, 0],
        }],
    });
    assert_eq!(report, expected);
}

#[test]
fn text_sets_policies_side_by_side() {
    let expected = "\
8 requests from 3 clients, 1970-01-01T00:00:10Z to 1970-01-01T00:00:13Z
1 line skipped, 0 late

policy                       requests refused  clients refused  max_keys needed
#1 token-bucket 1/s burst 2         3 (37.5%)        2 (66.7%)                2
#2 leaky-bucket 1/s queue 3         1 (12.5%)        1 (33.3%)                2

Delay of admitted requests
      delayed   p50   p90   p99   max
#2  4 (57.1%)  1.0s  2.0s  2.0s  2.0s

Most refused clients
requests  #1  #2  client
       4   2   1  a
       3   1   0  b

Refusals over time, 1 s per column from 1970-01-01T00:00:10Z
requests █·▆▂ peak 4
#1       █·▄· peak 2
#2       ▄··· peak 1
";
    assert_eq!(replay(&POLICIES, LOG).stdout, expected);
}

#[test]
fn top_breaks_ties_by_key() {
    let log = table([(1, "c"), (1, "b"), (1, "d"), (1, "d"), (1, "a")]);
    let report = replay(&["-p", "blocked", "--top", "2", "--json"], log).json();
    let listed = report["policies"][0]["most_refused"].as_array().unwrap();
    assert_eq!(listed.iter().map(|client| &client["key"]).collect::<Vec<_>>(), ["d", "a"]);
}

#[test]
fn max_keys_needed_is_the_peak_that_the_limiter_reports() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut time = 1_700_000_000;
    let rows: Vec<_> = (0..2000)
        .map(|_| {
            time += u64::from(random.u8(..4) == 0);
            (time, random.u8(..100))
        })
        .collect();
    for policy in [
        "2/min",
        "gcra 1/3s burst 4",
        "fixed-window 2/10s",
        "fixed-window 2/10s from-first",
        "sliding-counter 2/10s",
        "sliding-log 2/10s",
    ] {
        let clock = ManualClock::new();
        clock.set(Duration::from_secs(rows[0].0));
        let builder = Limiter::<u8>::builder(policy.parse().unwrap()).max_keys(400);
        let limiter = builder.clock(clock.clone()).build().unwrap();
        let (mut refused, mut peak) = (0, 0);
        for (time, key) in &rows {
            clock.set(Duration::from_secs(*time));
            refused += u64::from(!limiter.check(key).is_allowed());
            peak = peak.max(limiter.stats().keys_in_debt);
        }
        let report = replay(&["-p", policy, "--json"], table(rows.clone())).json();
        assert_eq!(report["policies"][0]["max_keys_needed"], peak, "{policy}");
        assert_eq!(report["policies"][0]["requests_refused"], refused, "{policy}");
    }
}

#[test]
fn a_full_table_is_never_silent() {
    let log = table((0..500).map(|key| (1, key)));
    let evicting = "default = 'all'\ntiers.all = { policy = '1/h', max_keys = 8, when_full = 'evict-least-used' }";
    let evicting = file("evicting.toml", evicting);
    for (limits, words) in [
        (&["-p", "1/h", "--max-keys", "8"][..], ["lack of room", "--max-keys 500"]),
        (&["-p", "sliding-log 1/h", "--max-keys", "8"], ["lack of room", "--max-keys 500"]),
        (&["--tiers", &evicting], ["early evictions", "max_keys"]),
    ] {
        for mode in [&[][..], &["--json"], &["--decisions"]] {
            assert_has(&replay(&[limits, mode].concat(), &log).stderr, &words);
        }
    }
    assert_has(&replay(&["--tiers", &evicting], &log).stdout, &["early evictions"]);
    let report = replay(&["--tiers", &evicting, "--json"], &log).json();
    assert!(report["policies"][0]["early_evictions"].as_u64().unwrap() >= 244);
}

#[test]
fn with_no_size_every_client_is_remembered() {
    let log = table([1, 2].into_iter().flat_map(|time| (0..110_000).map(move |key| (time, key))));
    let report = &replay(&["-p", "1/h", "--json"], log).json()["policies"][0];
    assert_eq!([&report["requests_allowed"], &report["max_keys_needed"]], [110_000, 110_000]);
}

#[test]
fn delay_percentiles_are_at_most_one_percent_high() {
    let args = ["-p", "leaky-bucket 1000/s queue 10000", "--json"];
    let report = replay(&args, table([(1, "a"); 10_000])).json();
    let delay = |name: &str| report["policies"][0]["delay"][name].as_u64().unwrap();
    for (name, exact_ms) in [("p50_ns", 4999), ("p90_ns", 8999), ("p99_ns", 9899)] {
        assert!((exact_ms * 1_000_000..exact_ms * 1_010_000).contains(&delay(name)), "{name}");
    }
    assert_eq!((delay("max_ns"), delay("requests_delayed")), (9_999_000_000, 9999));
}

#[test]
fn the_timeline_widens_and_loses_nothing() {
    let times = (0..3000).map(|step| 1_700_000_123 + step * step / 10);
    let report = replay(&["-p", "blocked", "--json"], table(times.clone().zip(0..))).json();
    let mut expected = vec![0; 43];
    times.for_each(|time| expected[(time - 1_699_984_800) / 21_600] += 1);
    let timeline =
        json!({"start": "2023-11-14T18:00:00Z", "interval_seconds": 21_600, "requests": expected});
    assert_eq!(report["timeline"], timeline);
    assert_eq!(report["policies"][0]["refused_over_time"], timeline["requests"]);
}
