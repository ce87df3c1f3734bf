//! Fixed windows, sliding counters and logs, where limiters commonly go wrong.

use dripgate::Outcome::Impossible;

use crate::rig::{Expect, KEY, Rig, bursting};

#[test]
fn a_sliding_counter_of_one_admits() {
    for rig in Rig::aged("sliding-counter 1/10s") {
        rig.check(0.0, 1).passes();
        rig.check(1.0, 1).must_wait(19.0);
        rig.check(20.0, 1).passes();
    }
}

#[test]
fn a_sliding_counter_weighs_the_window_just_before() {
    for rig in Rig::aged("sliding-counter 100/min") {
        rig.check(30.0, 50).passes();
        rig.check(66.0, 10).passes().leaving(45);
        rig.check(66.0, 46).gets_limited();
    }
}

#[test]
fn window_numbers_do_not_wrap() {
    for (text, power) in bursting().flat_map(|text| (1..=22).map(move |power| (text, power))) {
        for rig in Rig::aged(text) {
            rig.check(0.0, 10).passes();
            rig.check(f64::from(60 << power), 10).passes();
        }
    }
}

#[test]
fn retry_is_the_rest_of_the_window() {
    for rig in Rig::aged("fixed-window 2/20s") {
        rig.check(0.0, 2).passes();
        rig.check(19.0, 2).must_wait(1.0);
    }
}

#[test]
fn only_calendar_windows_double_up_at_a_boundary() {
    for rig in Rig::aged("fixed-window 100/min") {
        rig.check(59.0, 100).passes();
        rig.check(60.0, 100).passes();
    }
    for rig in
        ["fixed-window 100/min from-first", "sliding-log 100/min"].into_iter().flat_map(Rig::aged)
    {
        rig.check(59.0, 100).passes();
        rig.check(60.0, 100).must_wait(59.0);
    }
}

#[test]
fn a_log_waits_for_the_entry_that_makes_room() {
    for rig in Rig::aged("sliding-log 3/10s") {
        for time in [0.0, 4.0, 8.0] {
            rig.check(time, 1).passes();
        }
        rig.check(9.0, 1).must_wait(1.0);
        rig.check(9.0, 2).must_wait(5.0);
    }
}

#[test]
fn an_oversized_cost_leaves_a_log_alone() {
    for rig in Rig::aged("sliding-log 10/min") {
        rig.check(0.0, 5).passes();
        rig.check(0.0, 100).is(Impossible);
        rig.check(0.0, 5).passes();
    }
}

#[test]
fn an_old_reading_does_not_expire_a_later_window() {
    for rig in bursting().flat_map(Rig::aged) {
        rig.check(600.0, 10).passes();
        rig.check(1.0, 1).gets_limited();
        rig.limiter.charge(KEY, 1).passes();
        rig.check(601.0, 1).gets_limited();
    }
}

#[test]
fn the_promised_counts_fit_for_ten_years() {
    for (text, count) in [
        ("sliding-counter 100000/s", 100_000),
        ("sliding-counter 1000000/min", 1_000_000),
        ("sliding-counter 8000000/h", 8_000_000),
        ("sliding-counter 30000000/d", 30_000_000),
        ("fixed-window 16000000/h from-first", 16_000_000),
    ] {
        for rig in Rig::aged(text) {
            rig.check(0.0, count - 1).passes().leaving(1);
            rig.check(0.0, 2).gets_limited();
            rig.check(200_000.0, count).passes();
        }
    }
}
