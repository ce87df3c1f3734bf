//! Answers at the edges of each algorithm's arithmetic.

use std::time::Duration;

use dripgate::Outcome;

use crate::rig::{Expect, KEY, Rig, assert_wait, policy};

#[test]
fn a_charge_under_blocked_is_refused_and_leaves_nothing_to_recover() {
    let rig = Rig::new("blocked");
    rig.limiter.charge(KEY, 1).is(Outcome::Blocked);
    rig.limiter.under(policy("unlimited")).charge(KEY, 1).passes().recovering_in(0.0);
}

#[test]
fn the_last_nanosecond_of_a_debt_is_not_lost_at_a_faster_rate() {
    let rig = Rig::new("1/h");
    rig.check(0.0, 1).passes();
    rig.clock.set(Duration::from_secs(3_600) - Duration::from_nanos(1));
    rig.limiter.set_policy(policy("1/ms")).unwrap();
    assert_eq!(rig.limiter.check(KEY).retry_after(), Some(Duration::from_nanos(1)));
}

#[test]
fn a_charge_slows_a_debt_down_only_if_that_is_within_the_burst() {
    for (debt, recovers) in [(100, 10.1), (200, 2.01)] {
        let rig = Rig::new("100/s");
        rig.limiter.charge(KEY, debt).passes();
        rig.limiter.under(policy("10/s burst 100")).charge(KEY, 1).passes().recovering_in(recovers);
    }
}

#[test]
fn a_reservation_under_a_slower_rate_does_not_stretch_a_debt_above_the_burst() {
    let rig = Rig::new("100/s");
    rig.limiter.charge(KEY, 300).passes();
    let receipt = rig.limiter.under(policy("10/s burst 100")).reserve(KEY, 10).unwrap();
    assert_wait(receipt.delay(), 3.0);
    let next = rig.limiter.under(policy("10/s burst 100")).reserve(KEY, 10).unwrap();
    assert_wait(next.delay(), 4.0);
}

#[test]
fn a_counter_fades_from_the_first_minutes_of_a_window_at_any_age() {
    for rig in Rig::aged("sliding-counter 1440/d") {
        rig.check(0.0, 1_440).passes();
        rig.check(86_400.0 + 120.0, 3).must_wait(60.0).leaving(2);
    }
}

#[test]
fn a_window_that_never_ends_promises_no_time() {
    for text in ["fixed-window 1000000000/s", "fixed-window 100000/s from-first"] {
        let rig = Rig::new(text);
        let limiter = rig.at(9e9);
        _ = limiter.take_up_to(KEY, u64::MAX);
        assert_eq!(limiter.check(KEY).retry_after(), None, "{text}");
    }
}

#[test]
fn a_log_adds_up_huge_costs_and_never_wraps() {
    let rig = Rig::new("sliding-log 1000000000000000000/min");
    for left in [6, 2] {
        rig.check(0.0, 4 * 10u64.pow(17)).passes().leaving(left * 10u64.pow(17));
    }
    let rig = Rig::new("sliding-log 10/min");
    rig.check(0.0, 1).passes();
    for second in 1..10 {
        rig.at(second.into()).charge(KEY, u64::MAX).passes();
        rig.limiter.check(KEY).must_wait(60.0);
    }
    rig.at(10.0).charge(KEY, 5).passes();
    rig.limiter.check(KEY).must_wait(59.0);
}

#[test]
fn a_log_of_very_few_entries_never_admits_too_much() {
    for entries in 1..6 {
        let rig = Rig::tuned("sliding-log 8/100s", |builder| builder.max_log_entries(entries));
        let (mut random, mut time) = (fastrand::Rng::with_seed(entries as u64), 0);
        let mut admitted = Vec::new();
        for _ in 0..300 {
            time += random.u32(..25);
            admitted.extend(rig.check(time.into(), 1).is_allowed().then_some(time));
            let counting = admitted.iter().filter(|call| *call + 100 > time).count();
            assert!((counting as u64..=8).contains(&rig.limiter.peek(KEY).used()), "{entries}");
        }
        assert!(admitted.len() > 150, "{entries}: {}", admitted.len());
    }
}

#[cfg(feature = "calendar")]
#[test]
fn a_window_is_the_work_of_a_wrong_clock_only_past_400_days_ahead() {
    use crate::calendar::instant;

    for (text, shown) in [
        ("5/month", "2029-03-01T00:00Z"),
        ("5/year in UTC", "2029-01-01T00:00Z"),
        ("5/day in UTC", "2029-03-01T00:00Z"),
    ] {
        for (seconds_past, remaining) in [(0, 0), (1, 5)] {
            let rig = Rig::new(text);
            rig.clock.set(instant(shown));
            rig.limiter.check_n(KEY, 5).passes();
            rig.clock.set(instant(shown) - Duration::from_secs(400 * 86_400 + seconds_past));
            assert_eq!(rig.limiter.peek(KEY).remaining(), remaining, "{text}");
        }
    }
}

#[cfg(feature = "calendar")]
#[test]
fn a_forgotten_month_is_not_granted_again_until_the_policy_is_replaced() {
    use crate::calendar::instant;

    for crowd in ["5/month", "5/h"] {
        let rig = Rig::tuned("5/month", |builder| builder.max_keys(8));
        rig.clock.set(instant("2027-01-31T00:00Z"));
        rig.limiter.check_n(KEY, 5).passes();
        rig.clock.set(instant("2027-02-01T00:00Z"));
        let others = || (0..1_200).map(|other| other.to_string());
        others().for_each(|other| _ = rig.limiter.under(policy(crowd)).check(&other));
        others().for_each(|other| rig.limiter.reset(&other));
        rig.clock.set(instant("2027-01-31T00:00Z"));
        rig.limiter.check(KEY).passes().recovering_in(29.0 * 86_400.0);
        rig.limiter.replace_policy(policy("5/month")).unwrap();
        rig.limiter.check(KEY).passes().recovering_in(86_400.0);
    }
}

#[cfg(feature = "calendar")]
#[test]
fn a_change_of_policy_does_not_forget_a_month_that_has_ended() {
    use crate::calendar::instant;

    let rig = Rig::new("5/month");
    rig.clock.set(instant("2027-01-31T00:00Z"));
    rig.limiter.check_n(KEY, 5).passes();
    rig.clock.set(instant("2027-02-01T00:00Z"));
    rig.limiter.set_policy(policy("6/month")).unwrap();
    rig.clock.set(instant("2027-01-31T00:00Z"));
    rig.limiter.check(KEY).passes().leaving(0);
}

#[test]
fn a_call_in_a_log_of_16_entries_counts_for_at_most_a_quarter_too_long() {
    let rig = Rig::tuned("sliding-log 1000/100s", |builder| builder.max_log_entries(16));
    for second in 0..400 {
        assert!(rig.check(second.into(), 1).used() <= 125, "{second}");
    }
}

#[test]
fn no_rate_that_comes_with_a_call_is_taken_for_another() {
    let rig = Rig::new("1/s");
    for count in 2..1_000 {
        rig.limiter.under(policy("1/h burst 2")).check(KEY).passes();
        let faster = rig.limiter.under(policy(&format!("{count}/h")));
        assert!(faster.check(KEY).reset_after() <= Duration::from_secs(7_200 / count + 1));
        rig.limiter.reset(KEY);
    }
}

#[test]
fn a_log_files_a_call_under_the_time_that_its_caller_gives() {
    let rig = Rig::new("sliding-log 10/min");
    rig.at(100.0).check("other").passes();
    rig.limiter.check_at(KEY, 10, Duration::from_secs(70)).passes();
    rig.limiter.check(KEY).must_wait(30.0);
}
