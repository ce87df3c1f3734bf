//! Waiters under timeouts, in long queues, and beside waiters that nobody polls.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use dripgate::{DirectLimiter, Limiter, TokioClock, Wait};
use tokio::time::{Instant, sleep, timeout};

use crate::rig::{Expect, KEY, Rig, TEN_A_MINUTE, assert_wait, policy, seconds};
use crate::task::Task;

fn limiter(text: &str) -> DirectLimiter {
    DirectLimiter::builder(policy(text)).clock(TokioClock::new()).build().unwrap()
}

/// The wait, once it has joined its queue.
fn queued(mut wait: Wait) -> Wait {
    assert!(poll(&mut wait).is_pending());
    wait
}

/// Whether the wait was admitted, if it has ended.
pub fn poll(wait: &mut Wait) -> Poll<bool> {
    Pin::new(wait).poll(&mut Context::from_waker(Waker::noop())).map(|result| result.is_ok())
}

#[tokio::test(start_paused = true)]
async fn timeouts_under_overload_leave_the_whole_rate() {
    for text in ["100/s burst 10", "leaky-bucket 100/s", "sliding-log 100/s", "fixed-window 100/s"]
    {
        let (limiter, start, mut calls) = (limiter(text), Instant::now(), Vec::new());
        for _ in 0..7_500 {
            let wait = timeout(seconds(1.0), limiter.wait(1));
            calls.push(tokio::spawn(async move { wait.await.map(|_| start.elapsed().as_secs()) }));
            sleep(seconds(0.008)).await;
        }
        let mut served = [0; 7];
        for call in calls {
            call.await.unwrap().into_iter().for_each(|time| served[time as usize / 10] += 1);
        }
        assert!(
            served[..6].iter().all(|count| (1_000..=1_010).contains(count)),
            "{text}: {served:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_afresh_in_a_select_loop_builds_up_no_debt() {
    let (limiter, start, served) = (limiter("1/s"), Instant::now(), Cell::new(0));
    let impatient = async || {
        while start.elapsed() < seconds(60.0) {
            tokio::select! {
                biased;
                _ = limiter.wait(1) => served.set(served.get() + 1),
                () = sleep(seconds(0.1)) => {}
            }
        }
    };
    tokio::join!(impatient(), impatient());
    assert!((60..=61).contains(&served.get()), "{served:?}");
    assert!(limiter.peek().reset_after() <= seconds(1.0));
}

#[tokio::test(start_paused = true)]
async fn the_waiter_behind_a_huge_one_takes_the_next_turn() {
    let (limiter, start) = (limiter("10/s"), Instant::now());
    limiter.check_n(10).passes();
    let huge = queued(limiter.wait(1_000_000));
    let behind = tokio::spawn(limiter.wait(1));
    sleep(seconds(0.05)).await;
    drop(huge);
    behind.await.unwrap().unwrap();
    assert_eq!(start.elapsed(), seconds(0.1));
}

#[tokio::test(start_paused = true)]
async fn thousands_of_waiters_leave_in_order_after_a_few_polls_each() {
    for text in TEN_A_MINUTE.map(|text| text.replace("/min", "/s")) {
        let (limiter, start) = (limiter(&text), Instant::now());
        let waiters = (0..4_000).map(|_| limiter.wait(1)).map(|mut wait| {
            let mut polls = 0;
            tokio::spawn(poll_fn(move |context| {
                polls += 1;
                Pin::new(&mut wait).poll(context).map(|_| (start.elapsed(), polls))
            }))
        });
        let mut last = Duration::ZERO;
        for waiter in waiters.collect::<Vec<_>>() {
            let (time, polls) = waiter.await.unwrap();
            assert!(time >= last && polls <= 4, "{text}: {polls} polls by {time:?}");
            last = time;
        }
        // A saturated sliding counter admits one fewer in each window.
        assert!(last < seconds(445.0), "{text}: {last:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_or_a_refund_lets_a_waiter_go() {
    for (text, refunds) in TEN_A_MINUTE.into_iter().flat_map(|text| [(text, false), (text, true)]) {
        let limiter = Limiter::<str>::builder(policy(text)).max_keys(8).clock(TokioClock::new());
        let (limiter, start) = (limiter.build().unwrap(), Instant::now());
        let receipt = limiter.acquire(KEY, 10).unwrap();
        let waiter = tokio::spawn(limiter.wait(KEY, 7));
        sleep(seconds(1.0)).await;
        if refunds {
            receipt.refund()
        } else {
            limiter.reset(KEY)
        }
        waiter.await.unwrap().unwrap();
        assert_eq!(start.elapsed(), seconds(1.0), "{text}");
        assert_eq!(limiter.peek(KEY).remaining(), 3, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_head_that_nobody_polls_holds_up_nobody() {
    for text in ["1/s", "leaky-bucket 1/s", "fixed-window 1/s", "sliding-log 1/s"] {
        for leaving in [0, 1, 100] {
            let (limiter, start) = (limiter(text), Instant::now());
            limiter.check().passes();
            let ahead: Vec<_> = (0..leaving).map(|_| queued(limiter.wait(1))).collect();
            let _neglected = queued(limiter.wait(1));
            let behind = [(); 3].map(|()| tokio::spawn(queued(limiter.wait(1))));
            sleep(seconds(0.5)).await;
            drop(ahead);
            for (turn, waiter) in (2..).zip(behind) {
                waiter.await.unwrap().unwrap();
                assert_eq!(start.elapsed(), seconds(turn.into()), "{text}, {leaving}");
            }
        }
    }
}

#[test]
fn a_deadline_that_is_just_missed_fails_promptly_in_a_long_queue_that_others_leave() {
    for text in ["fixed-window 1/s", "sliding-log 1/s"] {
        let rig = Rig::new(text);
        rig.check(0.0, 1).passes();
        let mut ahead: Vec<_> = (0..500).map(|_| Task::queued(rig.limiter.wait(KEY, 1))).collect();
        for round in 1..=5 {
            let within = |patience| Task::new(rig.limiter.wait(KEY, 1).within(seconds(patience)));
            // These use up what the arrivals have paid for.
            (0..50).for_each(|_| assert!(within(1.0).result().is_some()));
            drop(ahead.remove(250));
            ahead.push(Task::queued(rig.limiter.wait(KEY, 1)));
            let mut late = within(500.5);
            let at_once = late.result();
            rig.at(f64::from(round) * 0.01);
            assert!(ahead.iter_mut().all(|task| task.result().is_none()));
            assert!(at_once.or_else(|| late.result()).is_some_and(|it| it.is_err()), "{text}");
        }
    }
}

#[test]
fn a_block_or_a_charge_promptly_fails_the_deadlines_that_it_breaks_in_a_long_queue() {
    for (text, blocks) in [("1/s", true), ("sliding-log 1/s", true), ("1/s", false)] {
        let rig = Rig::new(text);
        rig.check(0.0, 1).passes();
        let mut ahead: Vec<_> = (0..500).map(|_| Task::queued(rig.limiter.wait(KEY, 1))).collect();
        let mut last = Task::queued(rig.limiter.wait(KEY, 1).within(seconds(600.0)));
        // Enough small ones to use up what the arrivals have paid for.
        (1..50).for_each(|it| rig.limiter.block_for(KEY, seconds(f64::from(it) / 100.0)).unwrap());
        match blocks {
            true => rig.limiter.block_for(KEY, seconds(200.0)).unwrap(),
            false => _ = rig.limiter.charge(KEY, 200),
        }
        rig.at(0.01);
        assert!(ahead.iter_mut().all(|task| task.result().is_none()));
        assert!(last.result().is_some_and(|it| it.is_err()), "{text}");
    }
}

#[test]
fn a_deadline_allows_for_the_waiters_ahead_and_for_those_that_left() {
    for (text, turn, sooner) in [
        ("2/10s", 25.0, 20.0),
        ("fixed-window 2/10s", 30.0, 20.0),
        ("sliding-log 2/10s", 30.0, 20.0),
        ("sliding-counter 2/10s", 50.0, 40.0),
    ] {
        let rig = Rig::new(text);
        rig.check(0.0, 2).passes();
        let mut ahead: Vec<_> = (0..4).map(|_| queued(rig.limiter.wait(KEY, 1))).collect();
        let within = |patience| rig.limiter.wait(KEY, 1).within(seconds(patience));
        assert_wait(within(sooner).blocking().unwrap_err().retry_after().unwrap(), turn);
        drop(ahead.remove(1));
        drop(queued(within(sooner)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_cost_settled_higher_holds_back_the_waiters() {
    let (limiter, start) = (limiter("1/s"), Instant::now());
    let receipt = limiter.acquire(1).unwrap();
    let [patient, hurried] =
        [60.0, 5.0].map(|limit| queued(limiter.wait(1).within(seconds(limit))));
    receipt.settle(10);
    hurried.await.unwrap_err().gets_limited();
    patient.await.unwrap();
    assert_eq!(start.elapsed(), seconds(10.0));
}

#[test]
fn reservations_cannot_pass_a_waiter_for_ever() {
    for text in ["1/s burst 1", "leaky-bucket 1/s queue 100"] {
        let rig = Rig::new(text);
        let reserve =
            |now: f64| rig.at(now).reserve(KEY, 1).map(|it| (now + it.delay().as_secs_f64(), it));
        let mut turns: Vec<_> = (0..4).map(|_| reserve(0.0).unwrap()).collect();
        turns.remove(2).1.cancel();
        let mut waiter = queued(rig.limiter.wait(KEY, 2));
        let left_at = (0..100).map(f64::from).find(|&now| {
            turns
                .iter_mut()
                .filter(|(turn, _)| *turn <= now)
                .for_each(|it| *it = reserve(now).unwrap());
            poll(&mut waiter).is_ready()
        });
        assert!(left_at.is_some_and(|time| time <= 6.0), "{text}: {left_at:?}");
    }
}

#[test]
fn a_reservation_that_took_a_gap_keeps_its_turn_as_a_waiter() {
    let rig = Rig::new("leaky-bucket 1/s queue 100");
    let mut turns: Vec<_> = (0..20).map(|_| rig.limiter.reserve(KEY, 1).unwrap()).collect();
    turns.remove(1).cancel();
    turns.push(rig.limiter.reserve(KEY, 1).unwrap());
    let mut waits: Vec<_> = turns.into_iter().map(|turn| turn.wait()).collect();
    rig.at(1.0);
    assert_eq!([19, 1].map(|index| poll(&mut waits[index])), [Poll::Ready(true), Poll::Pending]);
}

#[test]
fn a_reservation_that_lets_the_head_go_wakes_the_next() {
    let rig = Rig::new("leaky-bucket 1/s queue 1000");
    rig.check(0.0, 1).passes();
    let [large, mut first, mut second] =
        [500, 1, 1].map(|cost| queued(rig.limiter.wait(KEY, cost)));
    drop(large);
    assert!(poll(&mut first).is_pending());
    let woken = std::sync::Arc::new(Woken::default());
    assert!(
        Pin::new(&mut second).poll(&mut Context::from_waker(&woken.clone().into())).is_pending()
    );
    let _turn = rig.at(1.0).reserve(KEY, 1).unwrap();
    assert!(woken.0.get().is_some());
}

#[derive(Default)]
struct Woken(std::sync::OnceLock<()>);

impl std::task::Wake for Woken {
    fn wake(self: std::sync::Arc<Self>) {
        self.0.get_or_init(|| ());
    }
}

#[test]
fn a_hopeless_deadline_fails_at_once_in_a_long_queue_that_others_leave() {
    let rig = Rig::new("fixed-window 10/s");
    rig.check(0.0, 10).passes();
    let mut waits: Vec<_> = (0..2_000).map(|_| queued(rig.limiter.wait(KEY, 1))).collect();
    for wait in &mut waits[..200] {
        *wait = queued(rig.limiter.wait(KEY, 1));
        assert_eq!(poll(&mut rig.limiter.wait(KEY, 1).within(seconds(5.0))), Poll::Ready(false));
    }
}

#[cfg(feature = "tiers")]
#[test]
fn a_waiting_receipt_follows_its_key_to_another_tier() {
    for (next, is_admitted) in [("blocked", false), ("1000/s", true)] {
        let tiers = dripgate::Tiers::new("free", policy("leaky-bucket 1/h queue 9"));
        let limiter =
            dripgate::TieredLimiter::<str>::builder(tiers).clock(dripgate::ManualClock::new());
        let limiter = limiter.build().unwrap();
        limiter.check(KEY).passes();
        let group = || dripgate::acquire_all([limiter.limit(KEY).queued()], 1).unwrap();
        let mut waits = [(); 3].map(|()| queued(group().wait()));
        limiter.update_tiers(|tiers| _ = tiers.assign_policy(KEY, policy(next))).unwrap();
        assert_eq!(waits.each_mut().map(poll), [Poll::Ready(is_admitted); 3]);
    }
}
