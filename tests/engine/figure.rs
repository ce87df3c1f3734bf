//! The figure in `docs/algorithms.md` is what the engine does.

use std::fmt::Write;
use std::time::Duration;

use dripgate::{Algorithm, DirectLimiter, ManualClock, Policy};

/// Calls in each second: a burst on either side of a window's end, then a steady overload.
const CALLS: &str = "1     9 9        1111111111111111111111111        ";
const POLICIES: [(&str, &str); 6] = [
    ("token bucket", "6/10s"),
    ("leaky bucket", "leaky-bucket 6/10s"),
    ("fixed window", "fixed-window 6/10s"),
    ("from-first", "fixed-window 6/10s from-first"),
    ("sliding counter", "sliding-counter 6/10s"),
    ("sliding log", "sliding-log 6/10s"),
];
/// So that a window from the first call does not fall on the calendar's.
const START: usize = 3;

fn let_through(policy: Policy, calls: &[u32]) -> Vec<u32> {
    let clock = ManualClock::new();
    let limiter = DirectLimiter::builder(policy).clock(clock.clone()).build().unwrap();
    let call = || match policy.algorithm() {
        Algorithm::LeakyBucket => limiter.reserve(1),
        _ => limiter.acquire(1),
    };
    let mut passed = vec![0; calls.len()];
    for (second, &count) in calls.iter().enumerate() {
        clock.set(Duration::from_secs(second as u64));
        for receipt in (0..count).filter_map(|_| call().ok()) {
            passed[second + receipt.delay().as_secs() as usize] += 1;
        }
    }
    passed
}

#[test]
fn the_docs_show_how_each_algorithm_treats_the_same_traffic() {
    let digits = CALLS.chars().map(|digit| digit.to_digit(10).unwrap_or(0));
    let calls: Vec<_> = std::iter::repeat_n(0, START).chain(digits).collect();
    let rows = POLICIES.map(|(name, policy)| (name, let_through(policy.parse().unwrap(), &calls)));

    let mut figure = String::new();
    for (name, counts) in [("calls", calls)].into_iter().chain(rows) {
        let cell = |&count| char::from_digit(count, 10).filter(|_| count > 0).unwrap_or('.');
        let cells: String = counts.iter().map(cell).collect();
        writeln!(figure, "{name:16}{cells} {:3}", counts.iter().sum::<u32>()).unwrap();
    }
    let page = include_str!("../../docs/algorithms.md").replace('\r', "");
    assert!(page.contains(&figure), "the figure should be:\n{figure}");
}
