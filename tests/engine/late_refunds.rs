//! Refunds that come after the key's policy or debt has changed out of recognition.

use crate::rig::{Expect, KEY, KINDS, Rig, of, policy};

#[test]
fn a_receipt_from_before_a_policy_was_replaced_refunds_nothing() {
    for (old, between) in KINDS.into_iter().flat_map(|old| KINDS.map(|between| (old, between))) {
        for count in [10, 20] {
            let rig = Rig::new(&of(old, 10).to_string());
            let receipts = [rig.limiter.acquire(KEY, 6), rig.limiter.reserve(KEY, 4)];
            let reserved = rig.limiter.reserve(KEY, 5);
            rig.limiter.replace_policy(of(between, count)).unwrap();
            if between != old {
                rig.limiter.replace_policy(of(old, count)).unwrap();
            }
            rig.check(0.0, count - 1).passes();
            receipts.into_iter().for_each(|receipt| receipt.unwrap().refund());
            reserved.into_iter().for_each(|receipt| receipt.cancel());
            assert_eq!(rig.limiter.peek(KEY).remaining(), 1, "{old}, {between}");
        }
    }
}

#[test]
fn a_refund_does_not_lower_a_debt_that_is_too_large_to_count() {
    for kind in &KINDS[..4] {
        let rig = Rig::new(&of(kind, 10).to_string());
        let receipt = rig.limiter.acquire(KEY, 5).unwrap();
        let used = rig.limiter.charge(KEY, u64::MAX).used();
        receipt.refund();
        assert_eq!(rig.limiter.peek(KEY).used(), used, "{kind}");
    }
}

/// A lease with 9 left of its 18th block, for which it keeps no account.
fn hot_lease(rig: &Rig) -> dripgate::Lease {
    let mut lease = rig.limiter.lease(KEY, 10);
    (0..171).for_each(|_| _ = lease.check().passes());
    lease
}

#[test]
fn a_hot_lease_returns_nothing_that_refilled_before_the_rate_changed() {
    for next in ["1000/100s", "1000/100000s"] {
        let rig = Rig::new("1000/1000s");
        let lease = hot_lease(&rig);
        rig.check(200.0, 50).passes();
        rig.limiter.set_policy(policy(next)).unwrap();
        drop(lease);
        assert_eq!(rig.limiter.peek(KEY).used(), 50, "{next}");
    }
}

#[test]
fn a_hot_lease_returns_what_cannot_have_refilled_at_either_rate() {
    for (next, used) in [("1000/1000s", 169..=170), ("2000/1000s", 168..=171)] {
        let rig = Rig::new("1000/1000s");
        let lease = hot_lease(&rig);
        rig.at(1.0).set_policy(policy(next)).unwrap();
        rig.at(2.0);
        drop(lease);
        assert!(used.contains(&rig.limiter.peek(KEY).used()), "{next}");
    }
}

#[test]
fn a_coarse_log_refunds_a_call_from_its_own_entry_and_only_while_that_counts() {
    let rig = Rig::tuned("sliding-log 1000/1000s", |builder| builder.max_log_entries(16));
    let lease = hot_lease(&rig);
    (1..40).for_each(|second| _ = rig.check(second.into(), 1).passes());
    let receipt = rig.at(500.0).acquire(KEY, 5).unwrap();
    rig.check(700.0, 1).passes();
    receipt.refund();
    rig.limiter.peek(KEY).passes().recovering_in(1_000.0);
    rig.check(1_600.0, 20).passes();
    drop(lease);
    assert_eq!(rig.limiter.peek(KEY).used(), 21);
}

#[test]
fn a_window_refunds_what_is_left_after_older_calls_have_expired() {
    for text in ["sliding-log 100/min", "sliding-counter 100/30s"] {
        let rig = Rig::new(text);
        let old = rig.at(0.0).acquire(KEY, 20).unwrap();
        let recent = rig.at(61.0).acquire(KEY, 10).unwrap();
        rig.limiter.credit(KEY, 4);
        rig.check(61.0, 30).passes();
        recent.refund();
        old.refund();
        assert_eq!(rig.limiter.peek(KEY).used(), 30, "{text}");
    }
}

#[test]
fn a_credit_under_a_named_policy_reaches_no_other_count() {
    let rig = Rig::new("10/h");
    let window = rig.limiter.under(policy("fixed-window 10/h"));
    rig.check(0.0, 6).passes();
    window.credit(KEY, 2);
    window.check_n(KEY, 5).passes();
    rig.limiter.credit(KEY, 1);
    assert_eq!((rig.limiter.peek(KEY).used(), window.peek(KEY).used()), (5, 5));
}
