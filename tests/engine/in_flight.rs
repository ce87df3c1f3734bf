//! Limits on calls in flight.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use dripgate::{Decision, ErrorKind, InFlight, ManualClock, Outcome, Permit};

use crate::rig::KEY;

fn small(limit: u64) -> InFlight<str> {
    InFlight::builder(limit).max_keys(100).build().unwrap()
}

#[track_caller]
fn refused(result: Result<Permit, Decision>) -> Outcome {
    let refusal = result.unwrap_err();
    assert_eq!(refusal.retry_after(), None);
    refusal.outcome()
}

#[test]
fn each_key_has_its_own_seats_and_a_drop_frees_one() {
    let limit = InFlight::<str>::new(3);
    let mut permits: Vec<_> = (0..3).map(|_| limit.try_enter(KEY).unwrap()).collect();
    assert_eq!(refused(limit.clone().try_enter(KEY)), Outcome::Limited);
    let _other = limit.try_enter("other").unwrap();
    assert_eq!((limit.in_flight(KEY), limit.stats().keys_in_debt), (3, 2));

    permits.pop();
    permits.push(limit.try_enter(KEY).unwrap());
    assert_eq!(refused(limit.try_enter(KEY)), Outcome::Limited);
    permits.clear();
    assert_eq!((limit.in_flight(KEY), limit.stats().keys_in_debt), (0, 1));
}

#[test]
fn weights_enter_whole_or_not_at_all() {
    let limit = small(10);
    let _seven = limit.try_enter_n(KEY, 7).unwrap();
    assert_eq!(limit.try_enter_n(KEY, 4).unwrap_err().remaining(), 3);
    assert_eq!(refused(limit.try_enter_n(KEY, 11)), Outcome::Impossible);
    assert_eq!(refused(limit.try_enter_n(KEY, u64::MAX)), Outcome::Impossible);
    let _rest = [3, 0].map(|weight| limit.try_enter_n(KEY, weight).unwrap());
    assert_eq!(limit.in_flight(KEY), 10);
}

#[test]
fn every_refusal_tells_the_limit_and_what_is_in_flight() {
    let told =
        |result: Result<Permit, Decision>| result.map_err(|it| (it.limit(), it.used())).err();
    let limit = InFlight::<u32>::builder(10).max_keys(1).build().unwrap();
    let _seven = limit.try_enter_n(&0, 7).unwrap();
    assert_eq!(told(limit.try_enter_n(&0, 4)), Some((10, 7)));
    assert_eq!(told(limit.try_enter_n(&0, 11)), Some((10, 7)));
    assert_eq!(told(limit.wait(&0, 4).within(Duration::from_nanos(1)).blocking()), Some((10, 7)));
    let _crowd: Vec<_> = (1..1_000).map(|key| limit.try_enter(&key)).collect();
    assert_eq!(told(limit.try_enter(&1_000)), Some((10, 0)));
    #[cfg(feature = "tokio")]
    {
        let mut waiter = crate::task::Task::queued(limit.wait(&0, 6));
        limit.set_limit(5);
        assert_eq!(told(waiter.result().unwrap()), Some((5, 7)));
    }
}

#[test]
fn the_largest_limit_does_not_overflow() {
    let limit = small(u64::MAX);
    let _all = limit.try_enter_n(KEY, (1 << 62) - 1).unwrap();
    assert_eq!(refused(limit.try_enter(KEY)), Outcome::Limited);
    assert_eq!(limit.in_flight(KEY), (1 << 62) - 1);
}

#[test]
fn a_permit_is_freed_by_a_panic_on_another_thread_and_outlives_its_limit() {
    let limit = small(1);
    let permit = limit.try_enter(KEY).unwrap();
    let panicked = thread::spawn(move || {
        let _permit = permit;
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(panicked.join().is_err());
    let last = limit.try_enter(KEY).unwrap();
    drop(limit);
    drop(last);
}

#[test]
fn the_limit_changes_under_permits_that_are_out() {
    let limit = small(3);
    let mut permits: Vec<_> = (0..3).map(|_| limit.try_enter(KEY).unwrap()).collect();
    limit.set_limit(2);
    permits.pop();
    assert_eq!(refused(limit.try_enter(KEY)), Outcome::Limited);
    limit.set_limit(0);
    assert_eq!(refused(limit.try_enter("other")), Outcome::Blocked);
    limit.set_limit(5);
    let _three = limit.try_enter_n(KEY, 3).unwrap();
    assert_eq!((limit.limit(), limit.in_flight(KEY)), (5, 5));
}

#[test]
fn a_full_table_refuses_newcomers_and_forgets_no_permit() {
    let limit = InFlight::<u32>::builder(1).max_keys(1_000).build().unwrap();
    let bytes = limit.stats().bytes;
    let held: Vec<_> = (0..1_000).map(|key| limit.try_enter(&key).unwrap()).collect();
    let flood: Vec<_> = (1_000..50_000).map(|key| limit.try_enter(&key)).collect();
    let refusals: Vec<_> = flood.iter().filter_map(|it| it.as_ref().err()).collect();
    assert!(refusals.len() > 47_000);
    assert!(refusals.iter().all(|refusal| refusal.outcome() == Outcome::TableFull));
    assert!((0..1_000).all(|key| refused(limit.try_enter(&key)) == Outcome::Limited));
    let stats = limit.stats();
    assert_eq!((stats.table_full_refusals, stats.bytes), (refusals.len() as u64, bytes));

    drop((held, flood));
    assert!((50_000..150_000).all(|key| limit.try_enter(&key).is_ok()));
}

#[test]
fn a_table_of_no_keys_is_an_error() {
    let error = InFlight::<str>::builder(1).max_keys(0).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidConfig);
}

#[test]
fn threads_that_try_and_wait_never_exceed_the_limit_and_all_finish() {
    let limit = InFlight::<usize>::builder(3).max_keys(16).build().unwrap();
    let inside = [const { AtomicU64::new(0) }; 2];
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..3_000 {
            let (key, weight) = (random.usize(..2), random.u64(1..=3));
            let permit = match random.u8(..3) {
                0 => limit.try_enter_n(&key, weight).ok(),
                1 => limit.wait(&key, weight).within(Duration::from_micros(20)).blocking().ok(),
                _ => Some(limit.wait(&key, weight).blocking().unwrap()),
            };
            if permit.is_some() {
                assert!(inside[key].fetch_add(weight, SeqCst) + weight <= 3);
                drop(limit.try_enter(&random.usize(2..)));
                inside[key].fetch_sub(weight, SeqCst);
            }
        }
    };
    thread::scope(|scope| (0..6).for_each(|seed| _ = scope.spawn(move || work(seed))));
    assert_eq!(limit.stats().keys_in_debt, 0);
}

#[test]
fn a_blocked_thread_gives_up_at_its_deadline() {
    let clock = ManualClock::new();
    let limit = InFlight::<str>::builder(1).max_keys(10).clock(clock.clone()).build().unwrap();
    let _held = limit.try_enter(KEY).unwrap();
    assert_eq!(refused(limit.wait(KEY, 1).within(Duration::ZERO).blocking()), Outcome::Limited);
    let wait = limit.wait(KEY, 1).within(Duration::from_secs(5));
    let waiter = thread::spawn(|| wait.blocking());
    while clock.waiters() == 0 {
        thread::yield_now();
    }
    clock.advance(Duration::from_secs(5));
    assert_eq!(refused(waiter.join().unwrap()), Outcome::Limited);
}

#[cfg(feature = "tokio")]
mod futures {
    use dripgate::TokioClock;

    use super::*;
    use crate::task::Task;

    #[test]
    fn waiters_enter_in_order_and_nobody_passes_a_heavy_one() {
        let limit = small(3);
        let held = limit.try_enter_n(KEY, 2).unwrap();
        let [mut heavy, mut light] = [3, 1].map(|weight| Task::queued(limit.wait(KEY, weight)));
        assert_eq!(limit.try_enter(KEY).unwrap_err().remaining(), 0);
        assert!(limit.try_enter("other").is_ok());

        drop(held);
        assert!(light.result().is_none());
        drop(heavy.result().unwrap().unwrap());
        let _light = light.result().unwrap().unwrap();
        assert!(limit.try_enter_n(KEY, 2).is_ok());
    }

    #[test]
    fn a_dropped_wait_passes_on_its_place_or_its_seat() {
        let limit = small(2);
        let held = limit.try_enter(KEY).unwrap();
        // The first waiter allocates the place for all queues.
        drop(Task::queued(limit.wait(KEY, 2)));
        let bytes = limit.stats().bytes;
        let [heavy, seated, mut next, last] =
            [2, 1, 1, 2].map(|it| Task::queued(limit.wait(KEY, it)));
        drop(heavy);
        assert_eq!(limit.in_flight(KEY), 2);
        drop(seated);
        drop((next.result().unwrap().unwrap(), last));
        assert!(limit.try_enter(KEY).is_ok());
        drop(held);
        assert_eq!((limit.stats().keys_in_debt, limit.stats().bytes), (0, bytes));
    }

    #[test]
    fn waiters_follow_the_limit() {
        let limit = small(3);
        let _held = limit.try_enter_n(KEY, 3).unwrap();
        let mut tasks = [1, 3, 1, 2].map(|weight| Task::queued(limit.wait(KEY, weight)));
        limit.set_limit(2);
        assert_eq!(refused(tasks[1].result().unwrap()), Outcome::Impossible);
        limit.set_limit(6);
        let _entered = [0, 2].map(|index| tasks[index].result().unwrap().unwrap());
        assert!(tasks[3].result().is_none());
        limit.set_limit(0);
        assert_eq!(refused(tasks[3].result().unwrap()), Outcome::Blocked);
        limit.set_limit(6);
        assert!(limit.try_enter(KEY).is_ok());
    }

    #[test]
    fn a_queue_is_bounded_for_each_key() {
        for max_waiters in [0, 1, 50] {
            let limit = InFlight::builder(1).max_keys(10).max_waiters(max_waiters).build().unwrap();
            let held = [KEY, "other"].map(|key| {
                let permit = limit.try_enter(key).unwrap();
                let tasks: Vec<_> =
                    (0..max_waiters).map(|_| Task::queued(limit.wait(key, 1))).collect();
                assert_eq!(refused(limit.wait(key, 1).blocking()), Outcome::Limited);
                (permit, tasks)
            });
            drop(held);
            assert_eq!(limit.stats().keys_in_debt, 0);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn ten_thousand_tasks_keep_every_seat_busy_while_some_time_out() {
        let limit = InFlight::<str>::builder(10).clock(TokioClock::new()).build().unwrap();
        let start = tokio::time::Instant::now();
        let tasks = (0..10_000u64).map(|number| {
            let wait = limit.wait(KEY, 1);
            tokio::spawn(async move {
                let patience = Duration::from_millis(if number % 2 == 0 { u64::MAX } else { 500 });
                let _permit = wait.within(patience).await.ok()?;
                tokio::time::sleep(Duration::from_secs(1)).await;
                Some(())
            })
        });
        let mut served = 0;
        for task in tasks.collect::<Vec<_>>() {
            served += task.await.unwrap().iter().count();
        }
        assert_eq!((served, start.elapsed().as_secs()), (5_005, 501));
    }
}
