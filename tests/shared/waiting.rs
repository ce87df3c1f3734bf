//! Waiters and reserved turns in processes that share a bucket or a window.

use std::collections::VecDeque;
use std::time::Duration;

use dripgate::{Limiter, Outcome, Wait};

use crate::host::{Host, KEY};
use crate::task::Task;

fn queue(worker: &Limiter<str>, waiters: usize, cost: u64) -> VecDeque<Task<Wait>> {
    (0..waiters).map(|_| Task::queued(worker.wait(KEY, cost))).collect()
}

/// Polls them all, and takes out those that have gone. They must go in order.
fn gone(waiters: &mut VecDeque<Task<Wait>>) -> usize {
    let results: Vec<_> =
        waiters.iter_mut().map(|it| it.result().map(Result::unwrap).is_some()).collect();
    let count = results.iter().take_while(|is_gone| **is_gone).count();
    assert!(!results[count..].contains(&true), "{results:?}");
    waiters.drain(..count).count()
}

#[test]
fn two_processes_take_turns_and_together_get_the_whole_rate() {
    for text in ["10/s burst 1", "leaky-bucket 10/s", "fixed-window 1/100ms"] {
        let host = Host::new();
        let workers = [host.worker(text), host.worker(text)];
        assert!(workers[0].check(KEY).is_allowed());
        let (mut queues, mut served) = (workers.each_ref().map(|it| queue(it, 30, 1)), [0; 2]);
        for _ in 0..40 {
            host.pass(100);
            let now = queues.each_mut().map(gone);
            assert_eq!(now[0] + now[1], 1, "{text}");
            served = [served[0] + now[0], served[1] + now[1]];
        }
        assert!(text.starts_with("fixed") || served == [20, 20], "{text}: {served:?}");
    }
}

#[test]
fn waiters_that_are_polled_late_lose_no_turn() {
    let host = Host::new();
    let worker = host.worker("10000/s burst 1");
    assert!(worker.check(KEY).is_allowed());
    let mut waiters = queue(&worker, 100, 1);
    host.pass(5);
    assert_eq!(gone(&mut waiters), 50);
}

#[test]
fn a_dead_process_leaves_one_turn() {
    let host = Host::new();
    let [dead, alive] = [host.worker("10/s"), host.worker("10/s")];
    assert!(dead.check_n(KEY, 10).is_allowed());
    std::mem::forget(queue(&dead, 50, 2));
    assert_eq!(alive.peek(KEY).used(), 12);
}

#[test]
fn no_check_in_any_process_delays_a_buckets_first_waiter() {
    let host = Host::new();
    let [waits, checks] = [host.worker("10/s"), host.worker("10/s")];
    assert!(checks.check_n(KEY, 10).is_allowed());
    let mut large = queue(&waits, 1, 30);
    for tenth in 1..=30 {
        host.pass(100);
        assert!(!checks.check(KEY).is_allowed());
        assert_eq!(gone(&mut large), usize::from(tenth == 30));
    }
}

#[test]
fn timeouts_in_two_processes_do_not_drive_the_turns_ahead() {
    let host = Host::new();
    let workers = [host.worker("10/s"), host.worker("10/s")];
    assert!(workers[0].check_n(KEY, 10).is_allowed());
    let (mut queues, mut random) =
        (workers.each_ref().map(|it| queue(it, 1, 5)), fastrand::Rng::with_seed(1));
    for round in 0..1_000 {
        queues[round % 2].clear();
        queues[round % 2] = queue(&workers[round % 2], 1, random.u64(1..=5));
        assert!(workers[0].peek(KEY).used() <= 10 + 2 * 9, "round {round}");
    }
}

#[test]
fn cancelled_turns_come_back_in_any_order() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let host = Host::new();
        let worker = host.worker("10/s");
        assert!(worker.check_n(KEY, 10).is_allowed());
        let mut turns = [3, 4, 5].map(|cost| worker.reserve(KEY, cost).ok());
        host.pass(200);
        order.into_iter().for_each(|index| turns[index].take().unwrap().cancel());
        assert_eq!(worker.peek(KEY).used(), 8, "{order:?}");
    }
}

#[test]
fn a_leaky_buckets_queue_is_one_for_all_processes() {
    let host = Host::new();
    let workers = [0; 2].map(|_| host.worker("leaky-bucket 10/s queue 4"));
    let alone = host.in_memory("leaky-bucket 10/s queue 4");
    let turns = |worker: &dyn Fn(usize) -> Limiter<str>| {
        (0..8).filter_map(|it| worker(it).reserve(KEY, 1).ok()).collect::<Vec<_>>()
    };
    let (shared, due) = (turns(&|it| workers[it % 2].clone()), turns(&|_| alone.clone()));
    assert!(shared.iter().map(|it| it.delay()).eq(due.iter().map(|it| it.delay())));

    let mut waiters: VecDeque<_> =
        shared.into_iter().skip(1).map(|it| Task::queued(it.wait())).collect();
    assert!(workers[0].reserve(KEY, 1).is_err());
    while !waiters.is_empty() {
        host.pass(100);
        assert_eq!(gone(&mut waiters), 1);
    }
}

#[test]
fn waiters_follow_another_processs_block_reset_and_unblock() {
    for text in ["1/h", "fixed-window 1/h"] {
        let host = Host::new();
        let [server, operator] = [host.worker(text), host.worker(text)];
        assert!(server.check(KEY).is_allowed());
        let mut waiters = queue(&server, 3, 1);
        operator.reset(KEY);
        host.pass(1_000);
        assert_eq!(gone(&mut waiters), 1, "{text}");

        operator.block_for(KEY, Duration::from_secs(86_400)).unwrap();
        host.pass(10 * 3_600_000);
        assert_eq!(gone(&mut waiters), 0, "{text}");
        operator.unblock(KEY);
        host.pass(1_000);
        assert_eq!(gone(&mut waiters), 1, "{text}");
    }
}

#[test]
fn a_wait_that_cannot_be_in_time_fails_at_once_and_charges_nothing() {
    let host = Host::new();
    let worker = host.worker("10/s");
    assert!(worker.check_n(KEY, 10).is_allowed());
    let _ahead = queue(&worker, 10, 1);
    let refusal = worker.wait(KEY, 1).within(Duration::from_secs(1)).blocking().unwrap_err();
    assert_eq!(
        (refusal.outcome(), refusal.retry_after()),
        (Outcome::Limited, Some(Duration::from_millis(1_100)))
    );
    assert_eq!(worker.peek(KEY).used(), 11);
}

#[test]
fn a_queue_that_never_empties_follows_a_change_of_rate() {
    for (text, due) in [("2/s burst 1", 20), ("50/s burst 1", 500)] {
        let host = Host::new();
        let worker = host.worker("10/s burst 1");
        assert!(worker.check(KEY).is_allowed());
        let mut waiters = queue(&worker, 600, 1);
        worker.set_policy(text.parse().unwrap()).unwrap();
        let served: usize = (0..100).map(|_| (host.pass(100), gone(&mut waiters)).1).sum();
        assert!(served.abs_diff(due) <= 1, "{text}: {served}");
    }
}

#[test]
fn a_lower_rate_holds_back_the_waiter_that_has_its_turn() {
    let host = Host::new();
    let worker = host.worker("100/s");
    assert!(worker.check_n(KEY, 100).is_allowed());
    let mut waiters = queue(&worker, 1, 100);
    worker.set_policy("1/s burst 100".parse().unwrap()).unwrap();
    host.pass(99_000);
    assert_eq!(gone(&mut waiters), 0);
    host.pass(1_000);
    assert_eq!(gone(&mut waiters), 1);
}

#[test]
fn dropped_waits_come_back_in_any_order_though_their_processes_are_gone() {
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    for (order, cost) in orders.into_iter().zip([50, 7, (1 << 30) + 1].into_iter().cycle()) {
        let host = Host::new();
        let observer = host.worker("100/min");
        assert!(observer.check_n(KEY, 100).is_allowed());
        let mut queues = [0; 3].map(|_| queue(&host.worker("100/min"), 2, cost));
        host.pass(600);
        order.into_iter().for_each(|index| queues[index].clear());
        assert_eq!(observer.peek(KEY).used(), 99, "{order:?}");
        assert_eq!(observer.stats().keys_in_debt, 1);
    }
}

#[test]
fn a_waiter_moves_up_when_another_process_drops_the_wait_ahead() {
    for (text, second) in [("1/s burst 10", 5), ("leaky-bucket 1/s queue 10", 10)] {
        let host = Host::new();
        let workers = [host.worker(text), host.worker(text)];
        assert!(workers[0].check_n(KEY, 10).is_allowed());
        let (ahead, mut behind) = (queue(&workers[0], 1, 1_000), queue(&workers[1], 1, 5));
        drop(ahead);
        let went = (1..2_000).find(|_| (host.pass(1_000), gone(&mut behind)).1 == 1);
        assert_eq!((went, workers[0].peek(KEY).used()), (Some(second), 15 - second), "{text}");
    }
}

#[test]
fn a_turn_that_was_cancelled_before_a_reset_does_not_come_back_after_it() {
    let host = Host::new();
    let workers = [host.worker("10/s"), host.worker("10/s")];
    assert!(workers[0].check_n(KEY, 10).is_allowed());
    let [ahead, _behind] = workers.each_ref().map(|it| it.reserve(KEY, 5).unwrap());
    ahead.cancel();
    workers[1].reset(KEY);
    assert!(workers[1].charge(KEY, 15).is_allowed());
    workers[1].reserve(KEY, 5).unwrap().cancel();
    assert_eq!(workers[1].peek(KEY).used(), 15);
}

#[test]
fn waits_that_are_dropped_at_random_never_let_too_much_go_and_leave_nothing_charged() {
    let texts = [("10/s burst 5", 5), ("leaky-bucket 10/s", 0)];
    for ((text, burst), seed) in texts.into_iter().cycle().zip(0..40) {
        let (host, mut random) = (Host::new(), fastrand::Rng::with_seed(seed));
        let workers = [0; 3].map(|_| host.worker(text));
        let (mut waits, mut debt) = (Vec::<(Task<Wait>, u64)>::new(), 0u64);
        for step in 0..300 {
            let (worker, cost) = (&workers[random.usize(..3)], random.u64(1..=5));
            match random.u32(..7) {
                0..2 if worker.peek_n(KEY, cost).is_allowed() => {
                    debt += worker.check_n(KEY, cost).into_result().map_or(0, |_| cost);
                }
                0..2 if waits.len() < 6 => {
                    let mut wait = Task::new(worker.wait(KEY, cost));
                    match wait.result() {
                        Some(_) => debt += cost,
                        None => waits.push((wait, cost)),
                    }
                }
                2 if !waits.is_empty() => drop(waits.remove(random.usize(..waits.len()))),
                _ => (_, debt) = (host.pass(100), debt.saturating_sub(1)),
            }
            waits.retain_mut(|(wait, cost)| {
                let goes = wait.result().is_some();
                debt += if goes { *cost } else { 0 };
                let most = if burst == 0 { *cost } else { burst };
                assert!(!goes || debt <= most, "{text}, seed {seed}, step {step}: {debt}");
                !goes
            });
            let used = workers[0].peek(KEY).used();
            assert!(used >= debt && used <= debt + 30, "{text}, seed {seed}: {used}, {debt}");
        }
    }
}

#[test]
fn a_refused_check_is_told_to_come_back_after_all_of_its_processs_waiters() {
    let host = Host::new();
    let worker = host.worker("10/s");
    assert!(worker.check_n(KEY, 10).is_allowed());
    let _waiters = queue(&worker, 10, 1);
    assert_eq!(worker.check(KEY).retry_after(), Some(Duration::from_millis(1_100)));
    host.pass(1_099);
    assert!(!worker.check(KEY).is_allowed());
    host.pass(1);
    assert!(worker.check(KEY).is_allowed());
}

#[test]
fn waits_that_race_to_give_up_leave_no_key_overcharged() {
    let host = Host::new();
    let workers = [0; 3].map(|_| host.worker("100/min"));
    let keys: Vec<_> = crate::host::keys(500).collect();
    keys.iter().for_each(|key| assert!(workers[0].check_n(key, 100).is_allowed()));
    let together = std::sync::Barrier::new(workers.len());
    std::thread::scope(|scope| {
        for worker in &workers {
            scope.spawn(|| {
                for key in &keys {
                    let wait = Task::queued(worker.wait(key, 50));
                    together.wait();
                    drop(wait);
                }
            });
        }
    });
    keys.iter().for_each(|key| assert_eq!(workers[0].peek(key).used(), 100, "{key}"));
}

#[test]
fn a_waiter_that_a_refund_has_moved_up_does_not_fall_back_on_the_next_turn() {
    let host = Host::new();
    let [ours, theirs] = [0; 2].map(|_| host.worker("leaky-bucket 1/s queue 100"));
    let receipt = ours.acquire(KEY, 4).unwrap();
    let mut waiter = queue(&ours, 1, 4);
    receipt.settle(1);
    assert_eq!(theirs.reserve(KEY, 4).unwrap().delay(), Duration::from_secs(5));
    host.pass(1_000);
    assert_eq!(gone(&mut waiter), 1);
}
