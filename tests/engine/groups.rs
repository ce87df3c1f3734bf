//! Several limits on one call.

use std::thread;

use dripgate::{DirectLimiter, Outcome, acquire_all, check_all};

use crate::rig::{Expect, KEY, Rig, TEN_A_MINUTE, assert_wait, bursting, policy};

#[test]
fn a_refusal_by_one_limit_charges_no_other_in_either_order() {
    for is_reversed in [false, true] {
        for rig in Rig::aged("2/min") {
            let quick = rig.beside("quick", "1/s");
            let both = |time| {
                let mut limits = [rig.at(time).limit(KEY), quick.limit(KEY)];
                limits.rotate_left(is_reversed.into());
                check_all(limits, 1)
            };
            both(0.0).decision().passes();
            assert_eq!(both(0.0).refused_by(), Some("quick"));
            assert!(both(0.0).to_string().starts_with("limit \"quick\": over the rate limit"));
            both(1.0).decision().passes();
        }
    }
}

#[test]
fn a_refusal_gives_the_longest_wait_or_none() {
    let rig = Rig::new("2/s");
    let (hourly, single) = (rig.beside("hourly", "2/h"), rig.beside("single", "1/s"));
    check_all([rig.limiter.limit(KEY), hourly.limit(KEY)], 2).decision().passes();

    let verdict = check_all([rig.limiter.limit(KEY), hourly.limit(KEY), single.limit(KEY)], 1);
    assert_eq!((verdict.refused_by(), verdict.refused_at()), (Some("hourly"), Some(1)));
    verdict.decision().must_wait(1_800.0);

    let verdict = check_all([hourly.limit(KEY), single.limit(KEY)], 2);
    assert_eq!(verdict.refused_by(), Some("single"));
    verdict.decision().is(Outcome::Impossible);
    assert_eq!(single.stats().inserts, 0);
}

#[test]
fn a_limit_listed_twice_is_asked_for_both_costs_together() {
    for rig in TEN_A_MINUTE.map(Rig::new) {
        let twice = || [rig.limiter.limit(KEY), rig.limiter.limit(KEY)];
        check_all(twice(), 6).decision().is(Outcome::Impossible);
        acquire_all(twice(), 4).unwrap().settle(3);
        let refusal = check_all(twice(), 4).decision();
        refusal.gets_limited().leaving(4);
        rig.clock.advance(refusal.retry_after().unwrap());
        check_all(twice(), 4).decision().passes();
    }
}

#[test]
fn one_receipt_settles_every_limit_but_those_of_fixed_cost() {
    let rig = Rig::new("1000/min");
    let requests = rig.beside("requests", "10/min");
    let limits = [rig.limiter.limit(KEY), requests.limit(KEY).fixed_cost(1)];
    acquire_all(limits, 500).unwrap().settle(120);
    rig.limiter.peek(KEY).passes().leaving(880);
    requests.peek(KEY).passes().leaving(9);
}

#[test]
fn a_queued_limit_gives_its_delay_to_the_group() {
    let rig = Rig::new("leaky-bucket 2/s queue 2");
    let hourly = rig.beside("hourly", "100/h");
    let both = || check_all([hourly.limit(KEY), rig.limiter.limit(KEY).queued()], 1).decision();
    assert_wait(both().delay(), 0.0);
    assert_wait(both().delay(), 0.5);
    both().must_wait(0.5);
    hourly.peek(KEY).passes().leaving(98);
}

#[cfg(feature = "tokio")]
#[test]
fn calls_in_two_queues_go_at_the_later_of_their_turns() {
    let rig = Rig::new("leaky-bucket 10/s queue 50");
    let by_key = rig.beside("by key", "leaky-bucket 10/s queue 50");
    let wait = |key| {
        let limits = [rig.limiter.limit(KEY).queued(), by_key.limit(key).queued()];
        crate::task::Task::new(acquire_all(limits, 1).unwrap().wait())
    };
    let (mut waits, mut went) = (Vec::from(["a", "b", "b"].map(wait)), Vec::new());
    for tenth in 0..10 {
        rig.at(f64::from(tenth) / 10.0);
        waits.retain_mut(|wait| wait.result().map(|it| went.push(it.map(|_| tenth))).is_none());
    }
    assert_eq!(went, [0, 1, 2].map(Ok));
}

#[cfg(feature = "tokio")]
#[test]
fn a_queued_call_keeps_its_part_of_a_quota_that_others_overspend() {
    for text in ["10/d", "fixed-window 10/d", "fixed-window 10/d from-first"] {
        let rig = Rig::new("leaky-bucket 1/s queue 9");
        let quota = rig.beside("quota", text);
        rig.check(0.0, 1).passes();
        let earlier = quota.acquire(KEY, 5).unwrap();
        let receipt = acquire_all([quota.limit(KEY), rig.limiter.limit(KEY).queued()], 1).unwrap();
        let mut wait = crate::task::Task::queued(receipt.wait());
        rig.at(0.5);
        earlier.settle(20);
        rig.at(1.0);
        assert!(wait.result().is_some_and(|it| it.is_ok()), "{text}");
        assert_eq!(quota.peek(KEY).used(), 21, "{text}");
    }
}

#[test]
fn racing_groups_leave_only_admitted_calls_charged() {
    for text in bursting() {
        let rig = Rig::new(&text.replace("10", "1000"));
        let global = DirectLimiter::builder(policy("500/h")).clock(rig.clock.clone());
        let global = global.build().unwrap();
        let call = |_: &u32| check_all([rig.limiter.limit(KEY), global.limit()], 1).is_allowed();
        let admitted: usize = thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(|| (0..1_000).filter(call).count()));
            threads.map(|thread| thread.join().unwrap()).iter().sum()
        });
        assert_eq!(admitted, 500, "{text}");
        rig.limiter.peek(KEY).passes().leaving(500);
    }
}
