//! No cost or clock reading panics or opens the gate. Tests build with overflow checks on.

use std::time::Duration;

use crate::rig::{DAY, Expect, KEY, Rig, TEN_A_MINUTE};

const EDGES: [&str; 10] = [
    "1/y burst 70",
    "4000000000/s",
    "4000000000/s burst 1000000000000000000",
    "leaky-bucket 4/ns queue 1",
    "fixed-window 1/ns",
    "fixed-window 1000000000000/10y",
    "fixed-window 16000000/ms from-first",
    "sliding-counter 100000/s",
    "sliding-counter 1/10y",
    "sliding-log 1000000000000000000/10y",
];

#[test]
fn any_cost_at_any_time_gets_a_consistent_answer() {
    let mut random = fastrand::Rng::with_seed(5);
    for text in TEN_A_MINUTE.into_iter().chain(EDGES) {
        let rig = Rig::tuned(text, |builder| builder.max_keys(1));
        let (limiter, burst) = (&rig.limiter, rig.limiter.policy().burst());
        let mut receipts = Vec::new();
        for _ in 0..20_000 {
            let [cost, time] = [(); 2].map(|()| random.u64(..) >> random.u32(..64));
            let cost = random.choice([cost, 1, burst, u64::MAX]).unwrap();
            let time = random.choice([Duration::from_nanos(time), Duration::MAX]).unwrap();
            let key = &random.u8(..24).to_string();
            rig.clock.set(time);
            let decision = match random.u8(..8) {
                0 => limiter.charge(key, cost),
                1 => limiter.check_at(key, cost, time),
                2 => limiter.peek_n(key, limiter.take_up_to(key, cost)),
                3 | 4 => limiter.reserve(key, cost).map_or_else(
                    |refusal| refusal,
                    |receipt| {
                        receipts.push(receipt);
                        limiter.peek(key)
                    },
                ),
                5 => {
                    receipts.pop().into_iter().for_each(|receipt| receipt.settle(cost));
                    continue;
                }
                _ => {
                    let decision = limiter.check_n(key, cost);
                    assert!(cost <= burst || !decision.is_allowed(), "{text}");
                    decision
                }
            };
            // Printing works out every figure.
            let printed = format!("{text}: {decision:?}");
            assert!(decision.remaining() <= burst, "{printed}");
            assert!(decision.retry_after().is_none() || !decision.is_allowed(), "{printed}");
        }
    }
}

#[test]
fn a_saturated_debt_keeps_the_gate_shut() {
    for rig in TEN_A_MINUTE.map(Rig::new) {
        for _ in 0..5 {
            rig.limiter.charge(KEY, u64::MAX).passes();
            assert!(!rig.check(1.0, 1).is_allowed());
        }
    }
}

#[test]
fn at_the_end_of_time_a_key_gets_one_last_burst() {
    for text in TEN_A_MINUTE.into_iter().chain(EDGES) {
        let rig = Rig::new(text);
        let burst = rig.limiter.policy().burst();
        rig.clock.set(Duration::MAX);
        rig.limiter.check_n(KEY, burst).passes();
        assert!(!rig.limiter.check_n(KEY, burst).is_allowed(), "{text}");
    }
}

#[test]
fn the_slowest_and_fastest_rates_are_exact_after_ten_years() {
    let year = (365 * DAY) as f64;
    for rig in Rig::aged("1/y") {
        rig.check(0.0, 1).passes();
        rig.check(0.0, 1).must_wait(year);
        rig.check(year, 1).passes();
    }
    for rig in Rig::aged("4000000000/s") {
        rig.check(0.0, 4_000_000_000).passes();
        rig.check(0.25, 1_000_000_002).gets_limited();
        rig.check(0.25, 1_000_000_000).passes();
    }
}

#[test]
fn a_debt_refills_evenly_across_the_change_to_clamped_arithmetic() {
    // About 18 years in. The waits are those of exact fractions, rounded up.
    let boundary = Duration::from_nanos(1 << 59);
    for (text, wait) in [("1/s", 1_000_000_000), ("7/s", 142_857_143), ("3/ms", 333_334)] {
        let wait = Duration::from_nanos(wait);
        for before in [wait * 2, wait, wait / 2, Duration::from_nanos(1), Duration::ZERO] {
            let rig = Rig::new(&format!("{text} burst 1"));
            let passes_at = |time| {
                rig.clock.set(time);
                rig.limiter.check(KEY).is_allowed()
            };
            let start = boundary - before;
            assert!(passes_at(start), "{text}");
            let told = rig.limiter.check(KEY).retry_after().unwrap();
            assert!(told <= wait && wait - told < Duration::from_micros(1), "{text}: {told:?}");
            assert!(!passes_at(start + told - Duration::from_nanos(1)), "{text}");
            assert!(passes_at(start + told), "{text}");
        }
    }
}
