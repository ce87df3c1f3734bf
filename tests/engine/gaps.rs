//! The gaps that cancelled reservations leave between other turns.

use std::collections::BTreeMap;
use std::time::Duration;

use dripgate::Outcome;

use crate::polling::at_once;
use crate::rig::{Expect, KEY, Rig, assert_wait, policy, seconds};
use crate::task::Task;

#[test]
fn a_reservation_takes_the_first_gap_that_it_fits() {
    for seed in 0..20 {
        let rig = Rig::new("leaky-bucket 1/s queue 1000");
        let (mut random, mut turns) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
        rig.check(0.0, 1).passes();
        for _ in 0..60 {
            if turns.len() > random.usize(4..14) {
                let start = *turns.keys().nth(random.usize(..turns.len())).unwrap();
                dripgate::Receipt::cancel(turns.remove(&start).unwrap());
                continue;
            }
            let (cost, mut start) = (random.u64(1..5), 1);
            for (&taken, receipt) in &turns {
                if start + cost > taken {
                    start = taken + receipt.cost();
                }
            }
            let receipt = rig.limiter.reserve(KEY, cost).unwrap();
            assert_eq!(receipt.delay(), Duration::from_secs(start), "seed {seed}");
            turns.insert(start, receipt);
        }
    }
}

#[test]
fn reservations_that_took_gaps_wait_in_the_order_of_their_turns() {
    let rig = Rig::new("leaky-bucket 1/s queue 100");
    rig.check(0.0, 1).passes();
    let reserve = |cost| rig.limiter.reserve(KEY, cost).unwrap();
    let [first, cancelled, last] = [1, 4, 1].map(reserve);
    cancelled.cancel();
    let receipts = [first, reserve(1), reserve(1), reserve(1), reserve(1), last];
    let mut waiters: Vec<_> =
        receipts.into_iter().rev().map(|it| Task::queued(it.wait())).collect();
    for turn in 1..=6 {
        rig.at(turn.into());
        assert!(waiters.pop().unwrap().result().unwrap().is_ok(), "{turn}");
        assert!(waiters.iter_mut().all(|waiter| waiter.result().is_none()), "{turn}");
    }
}

#[test]
fn waiters_fill_a_gap_one_after_another_and_the_next_is_told_so() {
    let rig = Rig::new("leaky-bucket 1/s queue 100");
    rig.check(0.0, 1).passes();
    let [cancelled, _kept] = [5, 1].map(|cost| rig.limiter.reserve(KEY, cost).unwrap());
    cancelled.cancel();
    let mut waiters = Vec::new();
    for turn in [1.0, 3.0] {
        let refusal = at_once(&mut rig.limiter.wait(KEY, 2).within(Duration::ZERO)).unwrap();
        assert_wait(refusal.unwrap_err().retry_after().unwrap(), turn);
        waiters.push((turn, Task::queued(rig.limiter.wait(KEY, 2).within(seconds(turn)))));
    }
    for (turn, mut waiter) in waiters {
        rig.at(turn);
        assert!(waiter.result().unwrap().is_ok());
    }
}

#[test]
fn checks_use_a_token_buckets_gap_but_not_what_the_turn_behind_it_needs() {
    let rig = Rig::new("10/10s");
    rig.check(0.0, 10).passes();
    let [first, second, last] = [(); 3].map(|()| rig.limiter.reserve(KEY, 4).unwrap());
    assert_wait(last.delay(), 12.0);
    first.cancel();
    second.cancel();
    drop(last);
    let taken = rig.at(11.0).take_up_to(KEY, 10);
    assert!((5..=7).contains(&taken), "{taken}");
}

#[test]
fn a_gap_outlasts_the_receipts_around_it() {
    let rig = Rig::new("leaky-bucket 1/s queue 100");
    rig.at(100.0).check(KEY).passes();
    let [cancelled, kept] = [2, 1].map(|cost| rig.limiter.reserve(KEY, cost).unwrap());
    drop(kept);
    cancelled.cancel();
    rig.limiter.peek(KEY).must_wait(4.0);
    for delay in [1.0, 2.0, 4.0] {
        assert_wait(rig.limiter.reserve(KEY, 1).unwrap().delay(), delay);
    }
}

#[test]
fn a_wait_in_a_gap_is_told_of_those_ahead_and_of_a_block() {
    let rig = Rig::new("leaky-bucket 1/s queue 100");
    rig.check(0.0, 1).passes();
    let [cancelled, _kept] = [50, 1].map(|cost| rig.limiter.reserve(KEY, cost).unwrap());
    cancelled.cancel();
    rig.limiter.block_for(KEY, seconds(10.0)).unwrap();
    let _ahead = Task::queued(rig.limiter.wait(KEY, 3));
    let refusal = at_once(&mut rig.limiter.wait(KEY, 2).within(seconds(12.0))).unwrap();
    assert_wait(refusal.unwrap_err().retry_after().unwrap(), 13.0);
}

#[test]
fn a_gap_is_found_behind_any_number_of_turns() {
    let rig = Rig::new("leaky-bucket 1/s queue 100");
    rig.check(0.0, 1).passes();
    let reserve = || rig.limiter.reserve(KEY, 1).unwrap();
    let mut turns: Vec<_> = (0..40).map(|_| reserve()).collect();
    turns.remove(29).cancel();
    assert_wait(reserve().delay(), 30.0);
}

#[test]
fn a_gap_admits_no_reservation_that_is_larger_than_the_callers_queue() {
    let rig = Rig::new("leaky-bucket 1/s queue 100");
    rig.check(0.0, 1).passes();
    let [cancelled, _kept] = [4, 1].map(|cost| rig.limiter.reserve(KEY, cost).unwrap());
    cancelled.cancel();
    let short = rig.limiter.under(policy("leaky-bucket 1/s queue 3"));
    short.reserve(KEY, 4).unwrap_err().is(Outcome::Impossible);
    assert_wait(short.reserve(KEY, 2).unwrap().delay(), 1.0);
}

#[test]
fn waits_go_behind_a_reserved_turn_that_outlasts_a_block() {
    let rig = Rig::new("leaky-bucket 1/s queue 100");
    rig.check(0.0, 1).passes();
    let [cancelled, _kept] = [10, 2].map(|cost| rig.limiter.reserve(KEY, cost).unwrap());
    cancelled.cancel();
    rig.limiter.block_for(KEY, seconds(12.0)).unwrap();
    let _ahead = Task::queued(rig.limiter.wait(KEY, 3));
    let refusal = at_once(&mut rig.limiter.wait(KEY, 1).within(Duration::ZERO)).unwrap();
    assert_wait(refusal.unwrap_err().retry_after().unwrap(), 16.0);
}
