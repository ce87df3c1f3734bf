//! Plain checks on a key that has waiters, and waiters under different policies.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dripgate::{Clock, Limiter, Wait};

use crate::rig::{Expect, KEY, KINDS, Rig, TEN_A_MINUTE, of, policy, seconds};
use crate::task::Task;

#[test]
fn steady_checks_do_not_keep_a_waiter_out() {
    for text in ["sliding-log 100/s", "sliding-counter 100/s", "fixed-window 100/s from-first"] {
        let (rig, time) = (Rig::new(text), |call: u32| f64::from(call) / 83.0);
        (0..240).for_each(|call| _ = rig.check(time(call), 1).passes());
        let mut waiter = Task::queued(rig.limiter.wait(KEY, 30));
        let is_served = |call: &u32| {
            _ = rig.check(time(*call), 1);
            waiter.result().is_some_and(|result| result.is_ok())
        };
        assert!((240..240 + 2 * 83).find(is_served).is_some(), "{text}");
    }
}

#[test]
fn a_check_that_delays_nobody_passes() {
    let month = ["1000/month"].into_iter().filter(|_| cfg!(feature = "calendar"));
    for text in month.chain(["fixed-window 1000/30d", "sliding-log 1000/30d"]) {
        let rig = Rig::new(text);
        rig.check(0.0, 600).passes();
        let mut waiter = Task::queued(rig.limiter.wait(KEY, 500));
        (0..400).for_each(|call| _ = rig.check(call.into(), 1).passes());
        rig.at(31.0 * 86_400.0);
        assert!(waiter.result().unwrap().is_ok(), "{text}");
    }
}

#[test]
fn a_check_beside_waiters_passes_after_its_retry_after_and_no_sooner() {
    let texts = ["10/s", "leaky-bucket 10/s", "fixed-window 10/s", "fixed-window 10/s from-first"];
    for (text, seed) in texts.into_iter().cycle().zip(0..200) {
        let (rig, mut random) = (Rig::new(text), fastrand::Rng::with_seed(seed));
        rig.check(0.0, 10).passes();
        let mut waiters: Vec<_> =
            (0..6).map(|_| Task::queued(rig.limiter.wait(KEY, random.u64(1..=10)))).collect();
        let cost = random.u64(1..=6);
        let wait = rig.check(0.0, cost).retry_after().unwrap();
        let passes = |tenth: &u32| {
            rig.at(f64::from(*tenth) / 10.0);
            waiters.retain_mut(|waiter| waiter.result().is_none());
            rig.limiter.check_n(KEY, cost).is_allowed()
        };
        let first = (1..100).find(passes).unwrap();
        assert_eq!(wait, seconds(f64::from(first) / 10.0), "{text}, seed {seed}");
    }
}

#[test]
fn waiters_queue_by_shape() {
    let rig = Rig::new("1/h");
    let log = rig.limiter.under(policy("sliding-log 1/s"));
    rig.check(0.0, 1).passes();
    log.check(KEY).passes();
    let [mut slow, mut quick] = [rig.limiter.wait(KEY, 1), log.wait(KEY, 1)].map(Task::queued);
    rig.at(1.0);
    assert!(quick.result().unwrap().is_ok() && slow.result().is_none());
}

#[test]
fn each_waiter_of_a_queue_is_under_its_own_policy() {
    for kind in KINDS {
        let rig = Rig::new(&of(kind, 10).to_string());
        rig.check(0.0, 10).passes();
        let waits = [(10, 10), (20, 10), (10, 10)]
            .map(|(count, cost)| rig.limiter.under(of(kind, count)).wait(KEY, cost));
        let due = match kind {
            // As a refused call does, the second brings the debt to its faster rate.
            "N/h" => [30, 30, 90],
            "sliding-counter N/h" => [120, 120, 240],
            _ => [60, 60, 120],
        };
        assert_eq!(minutes_gone(&rig, waits), due, "{kind}");
    }
}

#[test]
fn a_call_under_a_larger_burst_delays_no_waiter() {
    for text in ["1/min", "leaky-bucket 1/min"] {
        let rig = Rig::new(text);
        let larger = rig.limiter.under(policy("1/min burst 50"));
        rig.check(0.0, 1).passes();
        let mut waiters = [(); 2].map(|()| Task::queued(rig.limiter.wait(KEY, 1)));
        let wait = larger.check(KEY).retry_after().unwrap();
        assert_eq!(larger.take_up_to(KEY, 9), 0, "{text}");
        assert_eq!(larger.reserve(KEY, 5).unwrap().delay(), Duration::ZERO, "{text}");
        for (time, waiter) in [60.0, 120.0].into_iter().zip(&mut waiters) {
            rig.at(time);
            assert!(waiter.result().unwrap().is_ok(), "{text}");
        }
        assert_eq!(
            rig.at(wait.as_secs_f64()).peek(KEY).used(),
            if text == "1/min" { 6 } else { 5 }
        );
        larger.check(KEY).passes();
    }
}

#[cfg(feature = "tiers")]
#[test]
fn what_a_waiter_has_saved_up_is_no_burst_for_others_when_its_own_burst_rises() {
    let (clock, mut tiers) =
        (dripgate::ManualClock::new(), dripgate::Tiers::new("free", policy("1/s")));
    tiers.assign_policy(KEY, policy("1/s burst 1"));
    let limiter =
        dripgate::TieredLimiter::<str>::builder(tiers).clock(clock.clone()).build().unwrap();
    let mut waiter = Task::queued(limiter.wait(KEY, 10));
    clock.advance(seconds(8.0));
    limiter.update_tiers(|tiers| _ = tiers.assign_policy(KEY, policy("1/s burst 10"))).unwrap();
    assert!(waiter.result().unwrap().is_ok());
    limiter.check(KEY).must_wait(1.0);
}

#[test]
fn a_reservation_under_a_new_rate_is_not_later_for_what_a_waiter_has_saved_up() {
    let rig = Rig::new("1/s");
    let _waiter = Task::queued(rig.limiter.wait(KEY, 100));
    let receipt = rig.at(50.0).under(policy("2/s burst 1")).reserve(KEY, 1).unwrap();
    assert_eq!((rig.limiter.peek(KEY).used(), receipt.delay()), (51, seconds(25.0)));
}

fn minutes_gone<const N: usize>(rig: &Rig, waits: [Wait; N]) -> [u32; N] {
    let mut tasks = waits.map(|wait| (Task::queued(wait), 0));
    for minute in 1..300 {
        rig.at(f64::from(minute) * 60.0);
        for (task, went) in tasks.iter_mut().filter(|(_, went)| *went == 0) {
            *went = task.result().map_or(0, |result| result.map(|_| minute).unwrap());
        }
    }
    tasks.map(|(_, went)| went)
}

#[test]
fn a_long_queue_that_has_lost_a_waiter_turns_none_away_that_is_in_time() {
    for text in ["fixed-window 1/s", "sliding-log 1/s"] {
        let rig = Rig::new(text);
        rig.check(0.0, 1).passes();
        let just_in_time = |place: u32| {
            Task::queued(rig.at(0.9).wait(KEY, 1).within(seconds(f64::from(place) - 0.9)))
        };
        let mut tasks: Vec<_> = (1..=200).map(just_in_time).collect();
        for _ in 0..20 {
            drop(tasks.remove(100));
            tasks.push(just_in_time(200));
        }
        for (second, task) in (1..).zip(&mut tasks) {
            rig.at(second.into());
            assert!(task.result().unwrap().is_ok(), "{text}");
        }
    }
}

/// Each look at a waiter reads the clock or is part of a pass that does, so readings measure work.
#[test]
fn eight_times_the_waiters_among_blocks_are_about_eight_times_the_work() {
    for text in TEN_A_MINUTE {
        let [few, many] = [200, 1_600].map(|waiters| {
            let readings = Arc::new(AtomicU64::new(0));
            let counted = readings.clone();
            // Relaxed: one thread counts.
            let clock = Clock::from_fn(move || {
                counted.fetch_add(1, Relaxed);
                Duration::ZERO
            });
            let limiter = Limiter::<str>::builder(policy(text)).clock(clock).build().unwrap();
            limiter.check_n(KEY, 10).passes();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            let runtime = runtime.unwrap();
            let _timers = runtime.enter();
            let join = |number| {
                limiter.block_for(KEY, Duration::from_secs(number)).unwrap();
                Task::queued(limiter.wait(KEY, 1).within(Duration::from_secs(1 << 20)))
            };
            drop((1..=waiters).map(join).collect::<Vec<_>>());
            readings.load(Relaxed)
        });
        assert!(many <= 10 * few, "{text}: {few} and {many}");
    }
}
