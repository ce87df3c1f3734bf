//! Token buckets, GCRA and queues, where limiters commonly go wrong.

use dripgate::Outcome::{Blocked, Impossible};
use dripgate::{DirectLimiter, ManualClock};

use crate::rig::{DAY, Expect, KEY, Rig, TEN_A_MINUTE, assert_wait, policy};

#[test]
fn idling_earns_the_burst_and_no_more() {
    for rig in Rig::aged("token-bucket 5/s") {
        rig.check(0.0, 5).passes();
        rig.check(0.0, 1).must_wait(0.2);
        rig.check(2.0, 5).passes();
        rig.check(2.0, 1).gets_limited();
    }
    for rig in Rig::aged("token-bucket 10/s") {
        rig.check(3600.0, 1000).is(Impossible);
        rig.check(3600.0, 10).passes();
        rig.check(3600.0, 1).must_wait(0.1);
    }
}

#[test]
fn a_short_interval_is_not_rounded() {
    for rig in Rig::aged("gcra 2000/s burst 1") {
        rig.check(0.0, 1).passes();
        rig.check(0.000_498, 1).gets_limited();
        rig.check(0.000_5, 1).passes();
    }
    for rig in Rig::aged("token-bucket 600000000/s") {
        rig.check(0.0, 600_000_000).passes();
        rig.check(0.5, 300_000_010).gets_limited();
        rig.check(0.5, 300_000_000).passes();
    }
}

#[test]
fn an_uneven_interval_loses_nothing_in_a_day() {
    for rig in Rig::aged("token-bucket 3/s") {
        for second in 0..=DAY {
            rig.check(second as f64, 3).passes().leaving(0);
        }
    }
}

#[test]
fn a_huge_cost_does_not_wrap() {
    for rig in Rig::aged("token-bucket 1/d burst 10") {
        rig.check(0.0, 200_000_000).is(Impossible);
        rig.check(0.0, u64::MAX).is(Impossible);
        rig.check(0.0, 10).passes();
    }
}

#[test]
fn remaining_keeps_fractions_between_calls() {
    for rig in Rig::aged("token-bucket 10/30s") {
        for (second, remaining) in (0..).zip([9, 8, 7, 7, 6, 5, 5]) {
            rig.check(f64::from(second), 1).passes().leaving(remaining);
        }
    }
}

#[test]
fn remaining_is_right_at_any_time_and_after_exhaustion() {
    for rig in Rig::aged("token-bucket 5/min") {
        rig.check(1234.5, 1).passes().leaving(4);
    }
    for rig in Rig::aged("token-bucket 5/min") {
        rig.check(0.0, 5).passes().leaving(0);
        rig.check(120.0, 1).passes().leaving(4);
    }
}

#[test]
fn retry_is_for_the_call_and_reset_for_the_bucket() {
    for rig in Rig::aged("token-bucket 1/s burst 5") {
        rig.check(0.0, 5).passes();
        rig.check(0.0, 1).must_wait(1.0).recovering_in(5.0);
    }
}

#[test]
fn an_old_reading_neither_credits_time_twice_nor_changes_a_refused_key() {
    for rig in Rig::aged("token-bucket 1/s burst 10") {
        rig.check(10.0, 9).passes();
        let _either = rig.check(1.0, 1);
        rig.check(10.0, 9).gets_limited();
    }
    for rig in Rig::aged("token-bucket 1/s burst 2") {
        rig.check(10.0, 2).passes();
        rig.check(5.0, 3).is(Impossible);
        rig.check(10.0, 1).must_wait(1.0);
    }
}

#[test]
fn a_queue_paces_its_output() {
    for rig in Rig::aged("leaky-bucket 5/s queue 4") {
        for delay in [0.0, 0.2, 0.4, 0.6] {
            assert_wait(rig.limiter.reserve(KEY, 1).unwrap().delay(), delay);
        }
        for _ in 0..3 {
            rig.limiter.reserve(KEY, 1).unwrap_err().must_wait(0.2);
        }
        rig.check(0.0, 1).must_wait(0.8);
    }
}

#[test]
fn taking_up_to_does_not_erase_a_debt() {
    for rig in Rig::aged("token-bucket 50/s") {
        rig.limiter.charge(KEY, 60).passes().leaving(0);
        assert_eq!(rig.limiter.take_up_to(KEY, 5), 0);
        rig.check(0.0, 1).must_wait(0.22);
        assert_eq!(rig.at(0.26).take_up_to(KEY, 5), 3);
    }
}

#[test]
fn only_a_charge_claims_a_slot() {
    for text in TEN_A_MINUTE {
        let rig = Rig::new(text);
        rig.limiter.peek(KEY).passes().leaving(10);
        rig.check(0.0, 0).passes();
        rig.check(0.0, 11).is(Impossible);
        assert_eq!(rig.limiter.stats().inserts, 0, "{text}");

        rig.check(0.0, 10).passes();
        rig.check(0.0, 0).passes();
        let stats = rig.limiter.stats();
        assert_eq!((stats.inserts, stats.keys_in_debt), (1, 1), "{text}");
        assert_eq!(rig.at(120.0).stats().keys_in_debt, 0, "{text}");
    }
}

#[test]
fn unlimited_and_blocked_store_nothing() {
    let (open, shut) = (Rig::new("unlimited"), Rig::new("blocked"));
    open.check(0.0, u64::MAX).passes().leaving(u64::MAX);
    shut.check(0.0, 1).is(Blocked).leaving(0);
    assert!([open, shut].iter().all(|rig| rig.limiter.stats().bytes < 4_000));
}

#[test]
fn a_direct_limiter_decides_as_one_key_does() {
    let mut random = fastrand::Rng::with_seed(1);
    for text in TEN_A_MINUTE.into_iter().chain(["unlimited", "blocked"]) {
        let (rig, clock) = (Rig::new(text), ManualClock::new());
        let direct = DirectLimiter::builder(policy(text)).clock(clock.clone()).build().unwrap();
        for step in 0..2_000 {
            let cost = random.u64(..12);
            let keyed = rig.check(f64::from(step) * 3.7, cost);
            clock.set(rig.clock.now());
            assert_eq!(direct.check_n(cost), keyed, "{text}");
            if step % 97 == 0 {
                direct.reset();
                rig.limiter.reset(KEY);
            }
        }
    }
}
