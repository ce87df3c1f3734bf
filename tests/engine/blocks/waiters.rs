//! Waiters and reservations during a block, and after it.

use dripgate::Wait;

use super::*;
use crate::task::Task;

fn queue(rig: &Rig, count: usize) -> Vec<Task<Wait>> {
    (0..count).map(|_| Task::queued(rig.limiter.wait(KEY, 1))).collect()
}

/// The whole second at which each waiter goes, as the clock runs on from `start`.
fn departures(rig: &Rig, start: u32, tasks: Vec<Task<Wait>>) -> Vec<u32> {
    let mut tasks: Vec<_> = tasks.into_iter().map(|task| (task, None)).collect();
    for time in start..start + 1_000 {
        rig.at(time.into());
        for (task, went) in tasks.iter_mut().filter(|(_, went)| went.is_none()) {
            *went = task.result().map(|result| result.map(|_| time).unwrap());
        }
    }
    tasks.into_iter().map(|(_, went)| went.unwrap()).collect()
}

/// When 25 calls go that all arrive at `start`, for a key that has used nothing.
fn at_the_policys_pace(text: &str, start: u32) -> Vec<u32> {
    let rig = Rig::new(text);
    let at_once = (0..25).filter(|_| rig.check(start.into(), 1).is_allowed()).count();
    [vec![start; at_once], departures(&rig, start, queue(&rig, 25 - at_once))].concat()
}

#[test]
fn waiters_are_held_and_then_go_at_the_policys_pace() {
    for text in every_policy() {
        let rig = Rig::new(text);
        block(&rig, 0.0, 200.0);
        assert_eq!(departures(&rig, 0, queue(&rig, 25)), at_the_policys_pace(text, 200), "{text}");
    }
}

#[test]
fn waiters_that_were_there_first_are_held() {
    for text in TEN_A_MINUTE {
        let rig = Rig::new(text);
        rig.check(0.0, 10).passes();
        let tasks = queue(&rig, 25);
        block(&rig, 0.0, 200.0);
        assert_eq!(departures(&rig, 0, tasks), at_the_policys_pace(text, 200), "{text}");
    }
}

#[test]
fn a_check_among_waiters_starts_no_block() {
    for text in TEN_A_MINUTE {
        let [plain, banning] = [Rig::new(text), banning(text, 600.0)].map(|rig| {
            rig.check(0.0, 10).passes();
            let tasks = queue(&rig, 20);
            rig.check(0.0, 1).gets_limited();
            departures(&rig, 0, tasks)
        });
        assert_eq!(banning, plain, "{text}");
    }
    let rig = banning("10/s", 600.0);
    rig.check(0.0, 10).passes();
    let tasks = queue(&rig, 10);
    rig.check(0.0, 1).must_wait(1.1);
    assert_eq!(departures(&rig, 0, tasks), [1; 10]);
}

#[test]
fn a_turn_that_was_cancelled_before_a_block_costs_nothing_after_it() {
    let rig = Rig::new("100/s");
    rig.check(0.0, 100).passes();
    let [first, _second] = [100, 40].map(|cost| rig.limiter.reserve(KEY, cost).unwrap());
    first.cancel();
    block(&rig, 0.0, 1.8);
    let mut waiter = Task::queued(rig.limiter.wait(KEY, 1));
    rig.at(1.8);
    waiter.result().unwrap().unwrap();
    assert_eq!(rig.limiter.peek(KEY).remaining(), 99);
}

#[test]
fn waiters_follow_a_block_that_is_extended_or_lifted() {
    for text in every_policy() {
        for length in [seconds(500.0), Duration::MAX] {
            let rig = Rig::new(text);
            block(&rig, 0.0, 10.0);
            let mut tasks = queue(&rig, 15);
            rig.at(5.0).block_for(KEY, length).unwrap();
            tasks.extend(queue(&rig, 10));
            rig.at(100.0);
            assert!(tasks.iter_mut().all(|task| task.result().is_none()), "{text}");
            rig.limiter.unblock(KEY);
            assert_eq!(departures(&rig, 100, tasks), at_the_policys_pace(text, 100), "{text}");
        }
    }
}

#[test]
fn a_reset_or_a_new_policy_lets_no_waiter_through() {
    for (text, next) in every_policy().flat_map(|it| every_policy().map(move |next| (it, next))) {
        let rig = Rig::new(text);
        block(&rig, 0.0, 200.0);
        let tasks = queue(&rig, 25);
        rig.at(10.0).reset(KEY);
        rig.limiter.replace_policy(policy(next)).unwrap();
        assert_eq!(departures(&rig, 10, tasks), at_the_policys_pace(next, 200), "{text}, {next}");
    }
}

#[test]
fn a_change_of_rate_moves_neither_the_end_of_a_block_nor_the_usage() {
    for text in ["1/h burst 10", "1000000/s burst 10"] {
        let rig = Rig::new(text);
        block(&rig, 0.0, 200.0);
        let tasks = queue(&rig, 25);
        rig.at(10.0).set_policy(policy("10/min")).unwrap();
        assert_eq!(departures(&rig, 10, tasks), at_the_policys_pace("10/min", 200), "{text}");
    }
}

#[test]
fn a_waiter_whose_turn_had_come_unnoticed_is_held_and_charged_once() {
    for text in TEN_A_MINUTE {
        let rig = Rig::new(text);
        rig.check(0.0, 10).passes();
        let tasks = queue(&rig, 25);
        // A charge serves the queue, so the first waiters have their turns.
        rig.at(70.0).charge(KEY, 0).passes();
        block(&rig, 70.0, 130.0);
        assert_eq!(departures(&rig, 70, tasks), at_the_policys_pace(text, 200), "{text}");
    }
}

#[test]
fn a_deadline_inside_a_block_fails_as_soon_as_it_is_set() {
    for rig in TEN_A_MINUTE.map(Rig::new) {
        rig.check(0.0, 10).passes();
        let [mut early, late] =
            [100.0, 300.0].map(|it| Task::queued(rig.limiter.wait(KEY, 1).within(seconds(it))));
        block(&rig, 0.0, 200.0);
        assert_blocked(early.result().unwrap().unwrap_err(), 200.0);
        assert_eq!(departures(&rig, 0, vec![late]), [200]);
    }
}

#[test]
fn waiters_that_give_up_during_a_block_leave_no_debt() {
    for rig in TEN_A_MINUTE.map(Rig::new) {
        block(&rig, 0.0, 200.0);
        drop(queue(&rig, 25));
        assert_blocked(rig.check(10.0, 10), 190.0);
        rig.limiter.unblock(KEY);
        rig.check(10.0, 10).passes();
    }
}

#[test]
fn retry_after_counts_a_buckets_waiters() {
    let rig = Rig::new("1/s burst 2");
    block(&rig, 0.0, 100.0);
    let _tasks = queue(&rig, 5);
    assert_blocked(rig.check(0.0, 1), 104.0);
    rig.check(100.0, 1).must_wait(4.0);
    rig.check(104.0, 1).passes();
}

#[test]
fn a_cost_above_the_burst_keeps_what_it_has_saved_up() {
    for (length, lifted_at, turn) in [(1.0, None, 90), (70.0, None, 150), (900.0, Some(120), 120)] {
        let rig = Rig::new("1/s burst 10");
        let mut tasks = vec![Task::queued(rig.limiter.wait(KEY, 100))];
        tasks.extend(queue(&rig, 2));
        block(&rig, 80.0, length);
        if let Some(time) = lifted_at {
            rig.at(f64::from(time) - 1.0).charge(KEY, 0).passes();
            rig.at(time.into()).unblock(KEY);
        }
        assert_eq!(departures(&rig, lifted_at.unwrap_or(80), tasks), [turn, turn + 1, turn + 2]);
    }
}

#[test]
fn a_reservation_that_waits_is_held_and_so_is_its_group() {
    let rig = Rig::new("leaky-bucket 1/s queue 10");
    let quota = rig.beside("quota", "fixed-window 10/d");
    let reserve = || acquire_all([quota.limit(KEY), rig.limiter.limit(KEY).queued()], 1).unwrap();
    rig.check(0.0, 1).passes();
    let receipts = [(); 3].map(|()| reserve());
    block(&rig, 0.0, 20.0);
    let tasks = receipts.map(|receipt| Task::queued(receipt.wait()));
    assert_eq!(departures(&rig, 0, tasks.into()), [20, 21, 22]);

    let receipt = reserve();
    quota.block_for(KEY, seconds(50.0)).unwrap();
    assert_eq!(departures(&rig, 999, vec![Task::queued(receipt.wait())]), [1_049]);
    assert_eq!(quota.peek(KEY).remaining(), 6);
}

#[test]
fn turns_that_fall_inside_a_block_do_not_delay_those_after_it() {
    let rig = Rig::new("1/s burst 1");
    let _reserved = [(); 10].map(|()| rig.limiter.reserve(KEY, 1).unwrap());
    block(&rig, 0.0, 100.0);
    let wait = |patience| Task::queued(rig.limiter.wait(KEY, 1).within(seconds(patience)));
    let tasks = vec![wait(100.0), wait(101.0)];
    assert_blocked(rig.check(0.0, 1), 102.0);
    assert_eq!(departures(&rig, 0, tasks), [100, 101]);
}
