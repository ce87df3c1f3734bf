//! The sliding log's memory: capped, and given back during ordinary calls.

use dripgate::{Outcome, WhenFull};

use crate::rig::{Expect, KEY, Rig};

#[test]
fn a_log_of_70_000_entries_answers_exactly() {
    let rig = Rig::new("sliding-log 70000/100s");
    for call in 0..70_000 {
        rig.check(f64::from(call) / 1e3, 1).passes();
    }
    for cost in [1, 2, 5, 35_000, 69_999, 70_000] {
        rig.check(70.0, cost).must_wait(30.0 + (cost - 1) as f64 / 1e3);
    }
    rig.check(150.0, 50_002).gets_limited().leaving(50_001);
    rig.check(150.0, 50_001).passes().leaving(0);
}

#[test]
fn at_the_cap_no_key_exceeds_its_limit_or_is_turned_away() {
    for when_full in [WhenFull::Refuse, WhenFull::EvictLeastUsed] {
        let rig = Rig::tuned("sliding-log 100/100s", |builder| {
            builder.max_log_entries(3_200).when_full(when_full)
        });
        let mut admitted = vec![Vec::new(); 100];
        for step in 0..2_000 {
            // Later keys start when the earlier ones hold all the memory.
            for (key, times) in admitted.iter_mut().enumerate().take(40 + step / 5) {
                let (limiter, key) = (rig.at(step as f64 / 2.0), key.to_string());
                let (peeked, checked) = (limiter.peek(&key), limiter.check(&key));
                assert_eq!(peeked.outcome(), checked.outcome());
                assert_ne!(checked.outcome(), Outcome::TableFull);
                times.extend(checked.is_allowed().then_some(step));
            }
        }
        for times in &admitted {
            assert!(times.windows(101).all(|calls| calls[100] - calls[0] >= 200));
            let due = (2_000 - times[0]) / 2;
            assert!(times.len() * 10 >= due * 8, "{} of {due}", times.len());
        }
        let stats = rig.limiter.stats();
        assert_eq!((stats.max_log_entries, stats.early_evictions), (3_200, 0));
        assert!(stats.log_entries <= 3_200 && stats.log_merges > 0, "{stats:?}");
    }
}

#[test]
fn a_coarse_log_admits_a_key_that_stays_well_under_its_limit() {
    for entries in [1, 2, 3, 16] {
        let rig = Rig::tuned("sliding-log 400/100s", |builder| builder.max_log_entries(entries));
        (0..5_000).for_each(|second| _ = rig.check(second.into(), 1).passes());
    }
}

#[test]
fn receipts_are_refunded_exactly_in_any_order_even_after_merges() {
    for (entries, seed) in [(1 << 20, 1), (64, 2)] {
        let rig = Rig::tuned("sliding-log 1000000/d", |builder| builder.max_log_entries(entries));
        let (mut random, mut open, mut used) = (fastrand::Rng::with_seed(seed), Vec::new(), 0);
        for call in 0..60_000 {
            let receipt = rig.at(call.into()).acquire(KEY, 3).unwrap();
            open.push(receipt);
            used += 3;
            while open.len() > 20_000 - call as usize / 3 {
                let actual = random.u64(..3);
                open.swap_remove(random.usize(..open.len())).settle(actual);
                used -= 3 - actual;
            }
            rig.limiter.peek(KEY).passes().leaving(1_000_000 - used);
        }
    }
}

#[test]
fn refunds_far_back_in_a_log_that_wraps_leave_its_waits_exact() {
    let rig = Rig::new("sliding-log 1000/200s");
    let mut open = std::collections::VecDeque::new();
    for second in 0..2_000 {
        open.push_back(rig.at(second.into()).acquire(KEY, 5).unwrap());
        if second >= 100 {
            open.pop_front().unwrap().settle(2);
        }
        if second >= 300 {
            rig.check(second.into(), 321).must_wait(11.0).leaving(300);
        }
    }
}

#[test]
fn a_peek_and_a_check_agree_on_whether_there_is_a_place() {
    let rig =
        Rig::tuned("sliding-log 9/min", |builder| builder.max_keys(1).when_full(WhenFull::Refuse));
    [0.0, 30.0].into_iter().for_each(|time| _ = rig.check(time, 1).passes());
    for (time, outcome) in [(60.0, Outcome::TableFull), (90.0, Outcome::Allowed)] {
        rig.at(time).peek("newcomer").is(outcome);
        rig.at(time).check("newcomer").is(outcome);
    }
}

#[test]
fn the_index_is_given_back_after_a_flood() {
    let rig = Rig::tuned("sliding-log 10/min", |builder| builder.max_keys(50_000));
    rig.others_call(0, 50_000);
    let flooded = rig.limiter.stats().bytes;
    rig.check(61.0, 1).passes();
    assert!(rig.limiter.stats().bytes < flooded / 20);
}

#[test]
fn ordinary_calls_give_back_idle_keys_memory() {
    let rig = Rig::new("sliding-log 100/min");
    for call in 0..100 {
        rig.at(f64::from(call) / 10.0);
        rig.others_call(0, 500);
    }
    let busy = rig.limiter.stats().bytes;
    assert!(busy > 500 * 100 * 16);

    for call in 0..1_000 {
        rig.check(100.0 + f64::from(call), 1).passes();
    }
    let idle = rig.limiter.stats();
    assert!(idle.bytes < busy / 5, "{idle:?} against {busy}");
    assert_eq!(idle.early_evictions, 0);
}

#[test]
fn at_the_cap_a_call_counts_for_at_most_four_entries_share_of_the_period_too_long() {
    let rig = Rig::tuned("sliding-log 9000/1000s", |builder| builder.max_log_entries(64));
    for second in 0..2_000 {
        let used = rig.check(second as f64, 1).used();
        assert!(((second + 1).min(1_000)..=1_000 + 4_000 / 64).contains(&used), "{second}: {used}");
    }
}

#[test]
fn a_call_that_shares_one_of_two_entries_counts_as_a_merge() {
    let rig = Rig::tuned("sliding-log 9/h", |builder| builder.max_log_entries(2));
    [30.0, 40.0, 50.0].into_iter().for_each(|time| _ = rig.check(time, 1).passes());
    assert_eq!(rig.limiter.stats().log_merges, 1);
    let used = [3_630.0, 3_649.0, 3_650.0].map(|time| rig.at(time).peek(KEY).used());
    assert_eq!(used, [2, 2, 0]);
}
