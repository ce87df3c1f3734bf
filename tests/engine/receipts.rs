//! Settling and refunding admitted calls.

use std::thread;

use dripgate::Receipt;

use crate::rig::{Expect, KEY, Rig, TEN_A_MINUTE, bursting};

#[test]
fn a_prompt_refund_lets_the_next_call_pass() {
    for rig in Rig::aged("gcra 1/min burst 1") {
        let receipt = rig.limiter.acquire(KEY, 1).unwrap();
        rig.at(0.000_001);
        receipt.refund();
        rig.limiter.check(KEY).passes();
    }
}

#[test]
fn a_refund_does_not_land_in_a_later_window() {
    for rig in Rig::aged("fixed-window 100/min") {
        let first = rig.at(59.0).acquire(KEY, 80).unwrap();
        rig.check(61.0, 100).passes();
        rig.at(62.0);
        first.refund();
        rig.check(62.0, 1).gets_limited();
    }
}

#[test]
fn a_late_refund_mints_nothing() {
    for rig in Rig::aged("token-bucket 5/s") {
        let first = rig.limiter.acquire(KEY, 5).unwrap();
        rig.check(10.0, 5).passes();
        first.refund();
        rig.check(10.0, 1).gets_limited();
    }
}

#[test]
fn two_late_refunds_do_not_return_the_same_refill() {
    for rig in Rig::aged("token-bucket 1/s burst 10") {
        let receipts = [5, 5].map(|cost| rig.limiter.acquire(KEY, cost).unwrap());
        rig.check(4.0, 4).passes();
        receipts.into_iter().for_each(Receipt::refund);
        // Without those two calls, the bucket would have been full at 4 s.
        rig.limiter.peek(KEY).passes().leaving(6);
    }
}

#[test]
fn settling_corrects_the_cost_either_way_and_dropping_keeps_it() {
    for (text, rig) in TEN_A_MINUTE.map(|text| (text, Rig::new(text))) {
        for (actual, remaining) in
            [(Some(0), 10), (Some(2), 8), (None, 5), (Some(9), 1), (Some(99), 0)]
        {
            rig.limiter.reset(KEY);
            let receipt = rig.limiter.acquire(KEY, 5).unwrap();
            actual.into_iter().zip([receipt]).for_each(|(actual, receipt)| receipt.settle(actual));
            assert_eq!(rig.limiter.peek(KEY).remaining(), remaining, "{text} at {actual:?}");
        }
    }
}

#[test]
fn a_receipt_from_before_a_reset_refunds_nothing() {
    for rig in TEN_A_MINUTE.map(Rig::new) {
        let receipt = rig.limiter.acquire(KEY, 10).unwrap();
        rig.limiter.reset(KEY);
        rig.check(0.0, 10).passes();
        receipt.refund();
        rig.check(0.0, 1).gets_limited();
    }
}

#[test]
fn a_receipt_outlives_its_limiter_on_another_thread() {
    let rig = Rig::new("10/min");
    let (receipt, clone) = (rig.limiter.acquire(KEY, 10).unwrap(), rig.limiter.clone());
    drop(rig);
    thread::spawn(move || receipt.settle(4)).join().unwrap();
    clone.peek(KEY).passes().leaving(6);
}

#[test]
fn ten_parallel_wrong_passwords_let_three_through() {
    for text in bursting() {
        let rig = Rig::new(&text.replace("10", "3"));
        let tried = thread::scope(|scope| {
            let attempts = [(); 10].map(|()| scope.spawn(|| rig.limiter.acquire(KEY, 1).is_ok()));
            attempts.map(|attempt| attempt.join().unwrap())
        });
        assert_eq!(tried.iter().filter(|tried| **tried).count(), 3, "{text}");
    }
}

#[test]
fn a_lease_takes_blocks_and_returns_the_rest() {
    for rig in bursting().map(Rig::new) {
        let mut lease = rig.limiter.lease(KEY, 4);
        lease.check().passes().leaving(3);
        rig.limiter.peek(KEY).passes().leaving(6);
        lease.check_n(11).is(dripgate::Outcome::Impossible);
        lease.check_n(4).passes().leaving(3);
        drop(lease);
        rig.limiter.peek(KEY).passes().leaving(5);

        let mut lease = rig.limiter.lease(KEY, 4);
        assert_eq!((0..20).filter(|_| lease.check().is_allowed()).count(), 5);
        lease.check().gets_limited();
    }
}

#[test]
fn leases_never_exceed_the_long_run_rate() {
    let (rig, mut random) = (Rig::new("100/s"), fastrand::Rng::with_seed(3));
    let mut leases = [7, 20, 50].map(|block| rig.limiter.lease(KEY, block));
    let mut admitted = 0;
    for millisecond in 0..60_000 {
        rig.at(f64::from(millisecond) / 1e3);
        let lease = &mut leases[random.usize(..3)];
        admitted += u32::from(lease.check().is_allowed());
        assert!(admitted <= 100 + millisecond / 10);
        if random.u32(..500) == 0 {
            *lease = rig.limiter.lease(KEY, random.u64(..60));
        }
    }
    assert!(admitted > 6_000, "{admitted}");
}
