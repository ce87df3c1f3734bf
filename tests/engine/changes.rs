//! Changing the policy while running.

use dripgate::{ErrorKind, Outcome};

use crate::rig::{Expect, KEY, Rig, TEN_A_MINUTE, of, policy};

#[test]
fn setting_the_same_policy_refills_nothing() {
    for rig in Rig::aged("token-bucket 10/s") {
        rig.check(0.0, 10).passes();
        rig.at(0.1).set_policy(policy("token-bucket 10/s")).unwrap();
        rig.check(0.1, 2).gets_limited();
        rig.check(0.1, 1).passes();
    }
}

#[test]
fn an_upgrade_applies_at_once() {
    for rig in Rig::aged("token-bucket 10/h") {
        rig.check(0.0, 10).passes();
        rig.limiter.set_policy(policy("1000/h")).unwrap();
        rig.check(0.0, 990).passes();
        rig.check(0.0, 1).must_wait(3.6);
    }
}

#[test]
fn a_downgrade_reaches_a_live_key() {
    for rig in Rig::aged("fixed-window 100/min") {
        rig.check(0.0, 20).passes();
        rig.at(1.0).set_policy(policy("fixed-window 10/min")).unwrap();
        rig.check(1.0, 1).gets_limited().leaving(0);
        rig.check(60.0, 10).passes();
    }
}

#[test]
fn a_rate_rises_and_falls_by_any_factor() {
    for rig in Rig::aged("1/d burst 10") {
        rig.check(0.0, 10).passes();
        rig.limiter.set_policy(policy("1000000000/s")).unwrap();
        rig.check(0.0, 999_999_990).passes().leaving(0);
        rig.check(2.0, 10).passes();
        rig.limiter.set_policy(policy("1/d burst 10")).unwrap();
        let wait = rig.check(2.0, 1).retry_after().unwrap();
        assert_eq!(wait.as_secs_f64().round(), 86_400.0);
    }
}

#[test]
fn every_key_carries_its_usage_and_its_receipts() {
    for text in TEN_A_MINUTE {
        let rig = Rig::new(text);
        let keys = || (1..=500).map(|number: u64| (number.to_string(), number % 10 + 1));
        let receipt = rig.limiter.acquire(KEY, 10).unwrap();
        keys().for_each(|(key, cost)| _ = rig.limiter.check_n(&key, cost).passes());

        rig.limiter.set_policy(policy(&text.replace("10", "30"))).unwrap();
        receipt.settle(4);
        for (key, cost) in keys().chain([(KEY.into(), 4)]) {
            assert_eq!(rig.limiter.peek(&key).remaining(), 30 - cost, "{text}");
        }
    }
}

#[test]
fn a_change_that_cannot_carry_over_points_to_replace() {
    for (from, to) in [
        ("10/min", "fixed-window 10/min"),
        ("fixed-window 10/min", "fixed-window 10/h"),
        ("sliding-log 10/min", "sliding-counter 10/min"),
    ] {
        let rig = Rig::new(from);
        rig.check(0.0, 10).passes();
        let error = rig.limiter.set_policy(policy(to)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::CannotCarryOver);
        assert!(error.to_string().contains("replace_policy"), "{error}");
        assert_eq!(rig.limiter.policy(), policy(from));
        rig.check(0.0, 1).gets_limited();
    }
}

#[test]
fn replacing_goes_between_any_two_policies_and_resets() {
    let all = || TEN_A_MINUTE.into_iter().chain(["unlimited"]);
    for (from, to) in all().flat_map(|from| TEN_A_MINUTE.map(|to| (from, to))) {
        let rig = Rig::new(from);
        let receipt = rig.limiter.acquire(KEY, 10).unwrap();
        rig.limiter.replace_policy(policy(to)).unwrap();
        rig.check(0.0, 10).passes();
        receipt.refund();
        rig.check(0.0, 1).gets_limited();

        rig.limiter.replace_policy(policy("blocked")).unwrap();
        rig.check(0.0, 1).is(Outcome::Blocked);
    }
}

#[test]
fn a_refilled_charge_refunds_nothing_however_far_the_rate_has_fallen() {
    for slow in ["1/s burst 20", "1/d burst 20", "1/y burst 20"] {
        for cost in [1, 1_000_000, 1_000_000_000_000] {
            let rig = Rig::new("2000000000/s burst 1000000000000");
            let refilled = rig.limiter.acquire(KEY, cost).unwrap();
            rig.check(50_000.0, 14).passes();
            rig.limiter.set_policy(policy(slow)).unwrap();
            refilled.refund();
            assert_eq!(rig.limiter.peek(KEY).remaining(), 6, "{cost} under {slow}");
        }
    }
}

#[test]
fn a_refund_from_a_debt_that_was_cut_short_spares_other_calls() {
    const FAST: &str = "1000000/s";
    // At one a day, the large charge is more debt than a word holds.
    for later in [&["1/d burst 20"][..], &["1/d burst 20", "1/s burst 20"]] {
        let rig = Rig::new(FAST);
        rig.check(0.0, 14).passes();
        let large = rig.limiter.acquire(KEY, 900_000).unwrap();
        for text in later {
            rig.limiter.set_policy(policy(text)).unwrap();
        }
        large.refund();
        assert!(rig.limiter.peek(KEY).remaining() <= 6, "{later:?}");
    }

    let rig = Rig::new(FAST);
    let large = rig.limiter.acquire(KEY, 900_000).unwrap();
    rig.check(0.0, 14).passes();
    rig.limiter.set_policy(policy("1/d burst 20")).unwrap();
    large.refund();
    assert!(rig.limiter.peek(KEY).remaining() <= 6);
}

#[test]
fn a_window_keeps_its_count_through_a_much_lower_limit() {
    for (text, count, used) in [
        ("fixed-window N/h from-first", 16_000_000, 3_000_000),
        ("sliding-counter N/h", 8_000_000, 7_000_000),
        ("fixed-window N/s", 16_000_000_000, 15_000_000_000),
    ] {
        let limit = |count: u64| text.replace('N', &count.to_string());
        let rig = Rig::new(&limit(count));
        rig.check(0.0, used).passes();
        for count in [10, 11, count] {
            rig.limiter.set_policy(policy(&limit(count))).unwrap();
        }
        rig.limiter.peek(KEY).passes().leaving(count - used);
    }
}

#[cfg(feature = "calendar")]
#[test]
fn changes_between_two_quotas_admit_the_larger_once() {
    let limiter = Rig::new("1000/month").limiter;
    let admitted = ["5000/month", "1000/month"].repeat(5).into_iter().map(|text| {
        limiter.set_policy(policy(text)).unwrap();
        (0..6_000).filter(|_| limiter.check(KEY).is_allowed()).count()
    });
    assert_eq!(admitted.sum::<usize>(), 5_000);
}

/// There are more changes than a slot has ids for.
#[test]
fn ten_thousand_changes_lose_nothing_and_take_no_more_memory() {
    for kind in ["N/h", "sliding-counter N/h"] {
        let limiter = Rig::tuned(&of(kind, 20_000).to_string(), |it| it.max_keys(1)).limiter;
        let (receipt, mut bytes) = (limiter.acquire("open", 9).unwrap(), 0);
        limiter.check_n("idle", 7).passes();
        for change in 1..=10_000 {
            limiter.set_policy(of(kind, 20_000 + change)).unwrap();
            assert_eq!(limiter.check(KEY).used(), change, "{kind}");
            if change == 1_000 {
                bytes = limiter.stats().bytes;
            }
        }
        assert_eq!(limiter.stats().bytes, bytes, "{kind}");
        receipt.settle(2);
        assert_eq!(["open", "idle"].map(|key| limiter.peek(key).used()), [2, 7], "{kind}");
    }
}

#[test]
fn a_debt_that_only_the_old_rate_allowed_is_paid_at_that() {
    for rig in Rig::aged("1M/d") {
        rig.check(0.0, 1_000_000).passes();
        rig.limiter.check_n("light", 100).passes();
        rig.limiter.set_policy(policy("100/d")).unwrap();
        rig.limiter.check("light").must_wait(864.0);
        rig.check(0.0, 1).must_wait(86_391.446_4);
        rig.check(86_391.446_4, 1).passes();
        rig.check(86_391.446_4, 1).must_wait(864.0);
    }
}

#[test]
fn a_limit_can_be_lifted_or_closed_and_finds_its_usage_again() {
    for text in TEN_A_MINUTE {
        for (pause, outcome) in [("unlimited", Outcome::Allowed), ("blocked", Outcome::Blocked)] {
            let rig = Rig::new(text);
            rig.limiter.check_n("idle", 7).passes();
            let receipt = rig.limiter.acquire(KEY, 9).unwrap();
            rig.limiter.set_policy(policy(pause)).unwrap();
            rig.check(0.0, 1_000).is(outcome);
            receipt.settle(6);
            rig.limiter.set_policy(policy(text)).unwrap();
            assert_eq!([KEY, "idle"].map(|key| rig.limiter.peek(key).used()), [6, 7], "{text}");
            rig.check(0.0, 5).gets_limited();
        }
    }
}

#[test]
fn a_debt_above_both_bursts_is_paid_at_the_old_rate() {
    for has_receipt in [false, true] {
        let rig = Rig::new("100/s");
        let _open = has_receipt.then(|| rig.limiter.acquire(KEY, 1).unwrap());
        rig.limiter.charge(KEY, 1_000 - u64::from(has_receipt)).passes();
        rig.limiter.set_policy(policy("100/d")).unwrap();
        rig.check(0.0, 1).must_wait(9.01);
    }
}

#[test]
fn a_change_leaves_the_rate_of_a_receipt_under_another_policy() {
    let rig = Rig::new("10/20s");
    let slow = rig.limiter.under(policy("10/100s"));
    let _open = slow.acquire(KEY, 10).unwrap();
    rig.limiter.set_policy(policy("10/10s")).unwrap();
    rig.at(5.0);
    slow.peek(KEY).must_wait(5.0);
}

#[test]
fn a_count_with_an_open_receipt_stays_right_through_hundreds_of_changes() {
    let rig = Rig::new("fixed-window 1000/s");
    let _open = rig.at(100.0).acquire(KEY, 1_000).unwrap();
    for change in 1..=600 {
        rig.limiter.set_policy(of("fixed-window N/s", 4_000_000_000 - change)).unwrap();
        rig.limiter.credit(KEY, 1);
        assert_eq!(rig.limiter.peek(KEY).used(), 1_000 - change);
    }
}

#[test]
fn a_debt_keeps_its_old_rate_through_hundreds_of_changes_after_thousands_of_rates() {
    let rig = Rig::new("1000/s").out_of_ids();
    rig.check(0.0, 1_000).passes();
    for change in 0..600 {
        rig.limiter.set_policy(of("N/h", 1 + change % 2)).unwrap();
        assert_eq!(rig.limiter.peek(KEY).used(), 1_000, "{change}");
    }
    rig.check(1.0, 1).passes();
}

#[test]
fn replacing_a_policy_by_itself_moves_its_horizon() {
    let rig = Rig::new("3999999999/s");
    for years in (0..200).step_by(9) {
        let time = f64::from(years) * 365.0 * 86_400.0;
        rig.at(time).replace_policy(policy("3999999999/s")).unwrap();
        rig.check(time, 3_999_999_999).passes();
        rig.check(time + 2.0, 3_999_999_999).passes();
    }
}
