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

#[test]
fn a_refund_is_the_same_alone_and_among_many_keys() {
    let rig = Rig::tuned("1000/h", |builder| builder.max_keys(50_000));
    let keys: Vec<_> = (0..50_000).map(|key| key.to_string()).collect();
    let idle = rig.limiter.stats().bytes;
    assert!(idle <= 34 * 50_000);
    let acquire = |key: &String| {
        rig.limiter.check_n(key, 500).passes();
        rig.limiter.acquire(key, 400).unwrap()
    };
    let receipts: Vec<_> = keys.iter().map(acquire).collect();
    rig.at(600.0);
    receipts.into_iter().for_each(Receipt::refund);
    keys.iter().for_each(|key| _ = rig.limiter.peek(key).passes().leaving(666));
    assert!(rig.limiter.stats().bytes < idle * 3 / 2, "the receipts' records are given back");
}

#[test]
fn calls_that_are_all_refunded_leave_nothing_in_any_order() {
    for (seed, rig) in (0..).zip(Rig::aged("10/h")) {
        for calls in 1..=10 {
            let mut receipts: Vec<_> =
                (0..calls).map(|_| rig.limiter.acquire(KEY, 1).unwrap()).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut receipts);
            rig.at(f64::from(calls) / 2.0);
            receipts.into_iter().for_each(Receipt::refund);
            rig.limiter.peek(KEY).passes().leaving(10);
        }
    }
}

#[test]
fn estimating_high_and_settling_late_gives_all_that_the_estimates_leave_room_for() {
    let (rig, mut open) = (Rig::new("90000/min"), std::collections::VecDeque::new());
    let mut spent = 0;
    for tenth in 0..36_000 {
        let limiter = rig.at(f64::from(tenth) / 10.0);
        while open.front().is_some_and(|(since, _)| since + 200 == tenth) {
            open.pop_front().map(|(_, receipt)| Receipt::settle(receipt, 1_000)).unwrap();
            spent += 1_000;
        }
        open.extend(std::iter::from_fn(|| Some((tenth, limiter.acquire(KEY, 4_000).ok()?))));
    }
    assert!((86_000..=91_500).contains(&(spent / 60)), "{} a minute", spent / 60);
}

#[test]
fn a_lease_of_a_leaky_bucket_keeps_its_calls_apart() {
    let rig = Rig::new("leaky-bucket 10/s queue 100");
    let mut lease = rig.limiter.lease(KEY, 50);
    for time in [0.0, 0.1, 0.2] {
        rig.at(time);
        lease.check().passes();
        lease.check().must_wait(0.1);
    }
}

#[test]
fn settling_one_receipt_higher_leaves_anothers_refund_whole() {
    let rig = Rig::new("1000/h");
    let first = rig.limiter.acquire(KEY, 400).unwrap();
    rig.limiter.acquire(KEY, 1).unwrap().settle(500);
    rig.at(1_800.0);
    first.refund();
    rig.limiter.peek(KEY).passes().leaving(1_000);
}

#[test]
fn a_hot_lease_returns_its_last_block_too() {
    for rig in bursting().map(|text| Rig::new(&text.replace("10", "1000"))) {
        let mut lease = rig.limiter.lease(KEY, 10);
        (0..503).for_each(|_| _ = lease.check().passes());
        drop(lease);
        rig.limiter.peek(KEY).passes().leaving(497);
    }
}

#[test]
fn a_refund_after_plain_checks_is_exact() {
    let rig = Rig::new("100/min");
    let receipt = rig.limiter.acquire(KEY, 50).unwrap();
    rig.check(0.0, 50).passes();
    rig.at(30.0);
    receipt.refund();
    rig.limiter.peek(KEY).passes().leaving(100);
}

#[test]
fn a_refund_takes_nothing_that_a_credit_has_given_back() {
    for text in crate::rig::bursting() {
        let rig = Rig::new(text);
        let receipt = rig.limiter.acquire(KEY, 6).unwrap();
        rig.limiter.credit(KEY, 4);
        rig.check(0.0, 5).passes();
        receipt.refund();
        assert_eq!(rig.limiter.peek(KEY).used(), 5, "{text}");
    }
}

#[test]
fn what_a_credit_took_from_a_refunded_call_comes_off_older_calls() {
    // The 40 become 10, and the 50 stay.
    for (text, time, later, used) in
        [("sliding-counter 100/s", 1.0, 1.6, 54), ("sliding-log 100/s", 0.65, 1.25, 50)]
    {
        let rig = Rig::new(text);
        rig.check(0.0, 40).passes();
        let receipt = rig.at(time).acquire(KEY, 30).unwrap();
        rig.limiter.credit(KEY, 30);
        rig.check(time, 50).passes();
        receipt.refund();
        assert_eq!(rig.limiter.peek(KEY).used(), 60, "{text}");
        assert_eq!(rig.at(later).peek(KEY).used(), used, "{text}");
    }
}

#[test]
fn a_from_first_window_opens_at_the_first_call_that_is_not_refunded() {
    // What three calls come to, in the order in which they settle, and when the window then ends.
    for (settled, end) in [
        ([(0, 0), (1, 1), (2, 1)], 70.0),
        ([(0, 0), (1, 0), (2, 1)], 80.0),
        ([(1, 0), (2, 1), (0, 0)], 80.0),
        ([(2, 1), (1, 1), (0, 0)], 70.0),
        ([(2, 0), (0, 0), (1, 0)], 90.0),
        ([(0, 1), (1, 0), (2, 0)], 60.0),
    ] {
        let rig = Rig::new("fixed-window 10/min from-first");
        let mut receipts = [0.0, 10.0, 20.0].map(|time| rig.at(time).acquire(KEY, 2).ok());
        rig.check(30.0, 1).passes();
        settled.iter().for_each(|(call, cost)| receipts[*call].take().unwrap().settle(*cost));
        let used = 1 + settled.iter().map(|(_, cost)| cost).sum::<u64>();
        rig.check(30.0, 10).must_wait(end - 30.0).leaving(10 - used);
    }
}

/// Each look at a word reads the clock, so readings measure work.
#[test]
fn a_receipt_that_is_alone_takes_a_look_and_two_updates() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    for text in ["10/min", "fixed-window 10/min", "sliding-counter 10/min"] {
        let readings = Arc::new(AtomicU64::new(0));
        let counted = readings.clone();
        // Relaxed: one thread counts.
        let clock = dripgate::Clock::from_fn(move || {
            counted.fetch_add(1, Relaxed);
            std::time::Duration::ZERO
        });
        let limiter = dripgate::Limiter::<str>::builder(text.parse().unwrap()).clock(clock);
        let limiter = limiter.build().unwrap();
        limiter.check(KEY).passes();
        readings.store(0, Relaxed);
        limiter.acquire(KEY, 5).unwrap().settle(2);
        assert_eq!((readings.load(Relaxed), limiter.peek(KEY).used()), (3, 3), "{text}");
    }
}
