//! Batches and caller-supplied times decide as ordinary checks do.

use crate::rig::{Expect, KEY, Rig, TEN_A_MINUTE, policy, seconds};

#[test]
fn a_batch_decides_as_the_same_calls_in_order() {
    let mut random = fastrand::Rng::with_seed(2);
    for text in TEN_A_MINUTE.into_iter().chain(["unlimited", "blocked"]) {
        let (batched, single) = (Rig::new(text), Rig::new(text));
        for (round, length) in (0..).zip([0, 1, 15, 16, 17, 63, 64, 65, 500, 3]) {
            let time = f64::from(round) * 13.0;
            let call = |_| (random.u8(..40).to_string(), random.u64(..12));
            let calls: Vec<_> = (0..length).map(call).collect();
            let calls = || calls.iter().map(|(key, cost)| (key.as_str(), *cost));

            let mut decisions = Vec::new();
            batched
                .at(time)
                .check_batch(calls(), |index, decision| decisions.push((index, decision)));
            let one_by_one = calls().map(|(key, cost)| single.at(time).check_n(key, cost));
            assert_eq!(decisions, one_by_one.enumerate().collect::<Vec<_>>(), "{text}");
        }
    }
}

#[test]
fn a_batch_refuses_only_on_a_fresh_reading() {
    let rig = Rig::new("1/s");
    rig.check(0.0, 1).passes();
    rig.at(1.0).check_batch([(KEY, 1); 5], |_, decision| {
        decision.passes();
        rig.clock.advance(seconds(1.0));
    });
}

#[test]
fn a_batch_follows_a_change_of_policy_made_midway() {
    let rig = Rig::new("10/min");
    let mut admitted = 0;
    rig.limiter.check_batch([(KEY, 1); 10], |index, decision| {
        admitted += u32::from(decision.is_allowed());
        if index == 2 {
            rig.limiter.set_policy(policy("5/min")).unwrap();
        }
    });
    assert_eq!(admitted, 5);
}

#[test]
fn a_supplied_time_stands_for_the_clock() {
    let mut random = fastrand::Rng::with_seed(4);
    for text in TEN_A_MINUTE {
        let (frozen, moving) = (Rig::new(text), Rig::new(text));
        for step in 0..1_000 {
            let (key, cost) = (random.u8(..5).to_string(), random.u64(..12));
            let expected = moving.at(f64::from(step) * 0.9).check_n(&key, cost);
            assert_eq!(
                frozen.limiter.check_at(&key, cost, moving.limiter.now()),
                expected,
                "{text}"
            );
        }
    }
}

#[test]
fn a_block_that_is_set_during_a_batch_holds_for_the_rest_of_it() {
    let policy = "100/min".parse().unwrap();
    let limiter = dripgate::Limiter::<u32>::builder(policy)
        .clock(dripgate::ManualClock::new())
        .build()
        .unwrap();
    let mut admitted = Vec::new();
    limiter.check_batch([(&7, 1); 4], |position, decision| {
        admitted.push(decision.is_allowed());
        if position == 1 {
            limiter.block_for(&7, std::time::Duration::from_secs(1)).unwrap();
        }
    });
    assert_eq!(admitted, [true, true, false, false]);
}
