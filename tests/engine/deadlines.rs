//! A wait with a deadline fails if it would be late, and only then.

use std::time::Duration;

use dripgate::{Decision, Limiter, ManualClock, Outcome, Wait};

use crate::polling::at_once;
use crate::rig::{Expect, KEY, Rig, TEN_A_MINUTE, assert_wait, bursting, policy, seconds};
use crate::task::Task;

#[track_caller]
fn refusal(mut wait: Wait) -> Decision {
    at_once(&mut wait).expect("it waited").unwrap_err()
}

/// The seconds from one call that takes all ten to the next.
fn spacing(text: &str) -> f64 {
    if text.starts_with("sliding-counter") { 120.0 } else { 60.0 }
}

#[test]
fn a_deadline_at_the_very_turn_is_met_and_an_earlier_one_fails_at_once() {
    for (text, ahead) in TEN_A_MINUTE.into_iter().flat_map(|it| [0, 1, 3, 40].map(|n| (it, n))) {
        let rig = Rig::new(text);
        rig.check(0.0, 10).passes();
        let wait = || rig.limiter.wait(KEY, 10);
        rig.at(59.0);
        let mut waiters: Vec<_> = (0..ahead).map(|_| Task::queued(wait())).collect();
        let left = spacing(text) * f64::from(ahead + 1) - 59.0;
        refusal(wait().within(seconds(left - 0.001))).must_wait(left);
        waiters.push(Task::queued(wait().within(seconds(left))));
        for (turn, waiter) in (1..).zip(&mut waiters) {
            rig.at(spacing(text) * f64::from(turn));
            assert!(waiter.result().unwrap().is_ok(), "{text}: {turn} of {ahead}");
        }
    }
}

#[test]
fn a_long_queue_that_others_keep_leaving_tells_a_timely_wait_from_a_hopeless_one() {
    for text in ["fixed-window 10/min", "sliding-log 10/min"] {
        let rig = Rig::new(text);
        rig.check(0.0, 10).passes();
        let wait = |patience| rig.at(59.0).wait(KEY, 10).within(seconds(patience));
        let _ahead: Vec<_> = (0..70).map(|_| Task::queued(wait(1e6))).collect();
        for _ in 0..20 {
            drop(Task::queued(wait(70.0 * 60.0 + 1.0)));
            refusal(wait(69.0 * 60.0 - 1.0)).gets_limited();
        }
    }
}

/// Among waiters, blocks and earlier calls, a refused wait names the second at which it would go.
pub fn assert_forecasts_hold(
    texts: &[&str],
    has_blocks: bool,
    build: impl Fn(&str, &ManualClock) -> Limiter<str>,
) {
    for (text, seed) in texts.iter().flat_map(|text| (0..40).map(move |seed| (text, seed))) {
        let (clock, mut random) = (ManualClock::new(), fastrand::Rng::with_seed(seed));
        let (limiter, mut waiters) = (build(text, &clock), Vec::new());
        let most = if text.contains("bucket") { 15 } else { 10 };
        let pass_a_second = |waiters: &mut Vec<Task<Wait>>| {
            clock.advance(seconds(1.0));
            waiters.retain_mut(|waiter| waiter.result().map(Result::unwrap).is_none());
        };
        for _ in 0..12 {
            match random.u8(..10) {
                0..2 => _ = limiter.check_n(KEY, random.u64(1..5)),
                2..5 => {
                    let mut wait = limiter.wait(KEY, random.u64(1..=most));
                    waiters.extend(at_once(&mut wait).is_none().then(|| Task::queued(wait)));
                }
                5 if has_blocks => {
                    limiter.block_for(KEY, Duration::from_secs(random.u64(1..20))).unwrap()
                }
                6 if !waiters.is_empty() => drop(waiters.remove(random.usize(..waiters.len()))),
                _ => pass_a_second(&mut waiters),
            }
        }
        let cost = random.u64(1..=most);
        let Err(told) = at_once(&mut limiter.wait(KEY, cost).within(Duration::ZERO)).unwrap()
        else {
            continue;
        };
        let (mut last, mut waited) = (Task::queued(limiter.wait(KEY, cost)), Duration::ZERO);
        while last.result().is_none() {
            assert!(waited < seconds(500.0), "{text}, seed {seed}");
            pass_a_second(&mut waiters);
            waited += seconds(1.0);
        }
        assert_eq!(told.retry_after(), Some(waited), "{text}, seed {seed}");
    }
}

#[test]
fn a_refused_wait_is_told_how_long_it_would_have_taken() {
    let texts =
        ["token-bucket 10/10s", "leaky-bucket 10/10s", "fixed-window 10/10s", "sliding-log 10/10s"];
    assert_forecasts_hold(&texts, true, |text, clock| {
        Limiter::builder(policy(text)).max_keys(8).clock(clock.clone()).build().unwrap()
    });
}

#[test]
fn a_lower_limit_ends_the_waits_that_it_makes_late_and_no_others() {
    for text in ["token-bucket 10/min burst 5", "fixed-window 10/min", "sliding-log 10/min"] {
        let rig = Rig::new(text);
        _ = rig.limiter.take_up_to(KEY, 10);
        let wait = |patience| Task::queued(rig.limiter.wait(KEY, 5).within(seconds(patience)));
        let mut waiters = [60.0, 120.0, 179.0, 180.0].map(wait);
        rig.limiter.set_policy(policy(&text.replace("10/", "5/"))).unwrap();
        waiters[2].result().unwrap().unwrap_err().must_wait(180.0);
        for (index, turn) in [(0, 60.0), (1, 120.0), (3, 180.0)] {
            rig.at(turn);
            assert!(waiters[index].result().unwrap().is_ok(), "{text}: {index}");
        }
    }
}

#[test]
fn a_charge_that_makes_a_waiter_late_ends_its_wait_at_once() {
    for text in ["token-bucket 10/min", "sliding-log 10/min"] {
        let rig = Rig::new(text);
        rig.check(0.0, 10).passes();
        let mut waiter = Task::queued(rig.limiter.wait(KEY, 10).within(seconds(70.0)));
        rig.at(30.0).charge(KEY, 5).passes();
        waiter.result().unwrap().unwrap_err().must_wait(60.0);
    }
}

#[test]
fn a_reservation_that_waits_behind_another_is_held_to_its_deadline() {
    let rig = Rig::new("leaky-bucket 1/s queue 10");
    rig.check(0.0, 1).passes();
    let [first, timely, early, late] = [(); 4].map(|()| rig.limiter.reserve(KEY, 1).unwrap());
    let mut waiters = [first.wait(), timely.wait().within(seconds(2.0))].map(Task::queued);
    let _early = Task::queued(early.wait().within(seconds(9.0)));
    assert_wait(refusal(late.wait().within(seconds(3.9))).retry_after().unwrap(), 4.0);
    rig.at(2.0);
    assert!(waiters.iter_mut().all(|waiter| waiter.result().unwrap().is_ok()));
}

#[test]
fn a_waiter_that_is_dropped_after_its_turn_gives_its_cost_back() {
    for text in TEN_A_MINUTE {
        for is_served in [false, true] {
            let rig = Rig::new(text);
            rig.check(0.0, 10).passes();
            let [dropped, mut next] = [(); 2].map(|()| Task::queued(rig.limiter.wait(KEY, 10)));
            let limiter = rig.at(spacing(text));
            if is_served {
                limiter.check(KEY).gets_limited();
            }
            drop(dropped);
            next.result().unwrap().unwrap().refund();
            limiter.check_n(KEY, 10).passes().leaving(0);
        }
    }
}

#[test]
fn a_turn_that_has_come_is_not_taken_back_by_a_lower_limit() {
    for text in bursting() {
        let rig = Rig::new(text);
        rig.check(0.0, 10).passes();
        let mut waiter = Task::queued(rig.limiter.wait(KEY, 10));
        rig.at(spacing(text)).set_policy(policy(&text.replace("10/", "1/"))).unwrap();
        assert!(waiter.result().unwrap().is_ok(), "{text}");
    }
}

#[test]
fn a_log_admits_beside_a_waiter_just_what_leaves_it_its_turn() {
    let rig = Rig::new("sliding-log 10/min");
    rig.check(0.0, 5).passes();
    let mut waiter = Task::queued(rig.limiter.wait(KEY, 8));
    // This one has expired by the waiter's turn, and later ones have not.
    rig.check(0.0, 3).passes();
    rig.limiter.credit(KEY, 3);
    rig.check(1.0, 3).must_wait(119.0).leaving(2);
    assert_eq!(rig.limiter.take_up_to(KEY, 5), 2);
    rig.at(60.0);
    assert!(waiter.result().unwrap().is_ok());
}

#[test]
fn a_peek_under_a_larger_plan_neither_passes_a_waiter_nor_speeds_it_up() {
    let rig = Rig::new("10/min");
    rig.check(0.0, 10).passes();
    let mut waiter = Task::queued(rig.limiter.wait(KEY, 5));
    let larger = rig.limiter.under(policy("100/min"));
    larger.peek(KEY).is(Outcome::Limited).leaving(0);
    rig.at(4.0).peek(KEY).gets_limited();
    assert!(waiter.result().is_none());

    // A refused call does bring the debt to its rate.
    larger.check(KEY).gets_limited().leaving(0);
    assert!(rig.limiter.peek(KEY).reset_after() < seconds(9.0));
}

#[test]
fn a_wait_under_a_larger_burst_does_not_pass_an_earlier_one() {
    let rig = Rig::new("10/min");
    rig.check(0.0, 10).passes();
    let larger = rig.limiter.under(policy("10/min burst 100"));
    let mut waiters = [rig.limiter.wait(KEY, 5), larger.wait(KEY, 1)].map(Task::queued);
    rig.at(30.0);
    assert!(waiters.iter_mut().all(|waiter| waiter.result().unwrap().is_ok()));
}

#[test]
fn waiters_that_move_to_another_shape_of_policy_queue_there_too() {
    let rig = Rig::new("10/min");
    rig.check(0.0, 10).passes();
    let [mut first, mut second] = [(); 2].map(|()| Task::queued(rig.limiter.wait(KEY, 10)));
    rig.limiter.replace_policy(policy("fixed-window 10/min")).unwrap();
    assert!(first.result().unwrap().is_ok() && second.result().is_none());
    rig.at(60.0);
    assert!(second.result().unwrap().is_ok());
}

#[test]
fn a_wait_is_forecast_under_its_own_count_and_not_a_like_one_that_came_first() {
    let rig = Rig::new("1/s");
    rig.limiter.under(policy("fixed-window 10/min")).peek(KEY).passes();
    let larger = rig.limiter.under(policy("fixed-window 15/min"));
    larger.check_n(KEY, 15).passes();
    let _ahead = Task::queued(larger.wait(KEY, 3));
    refusal(larger.wait(KEY, 12).within(seconds(59.0))).must_wait(60.0);
}

#[test]
fn a_logs_waiters_go_as_enough_of_its_calls_have_expired_for_all_of_them() {
    let rig = Rig::new("sliding-log 10/min");
    [0.0, 10.0, 20.0, 30.0, 40.0].into_iter().for_each(|time| _ = rig.check(time, 2).passes());
    let wait = |patience| rig.limiter.wait(KEY, 3).within(seconds(patience));
    let _first = Task::queued(wait(30.0));
    refusal(wait(39.0)).must_wait(40.0);
    let mut second = Task::queued(wait(45.0));
    rig.limiter.set_policy(policy("sliding-log 9/min")).unwrap();
    second.result().unwrap().unwrap_err().must_wait(50.0);
}

#[test]
fn the_first_waiter_saves_up_a_cost_above_the_burst_during_a_block() {
    let rig = Rig::new("1/s burst 4");
    rig.limiter.block_for(KEY, seconds(20.0)).unwrap();
    let told = |cost| refusal(rig.limiter.wait(KEY, cost).within(Duration::ZERO)).retry_after();
    assert_wait(told(10).unwrap(), 20.0);
    let _first = Task::queued(rig.limiter.wait(KEY, 10).within(seconds(20.0)));
    assert_wait(told(1).unwrap(), 21.0);
    Task::queued(rig.limiter.wait(KEY, 1).within(seconds(21.0)));
}

#[test]
fn a_refused_wait_is_told_of_waiters_that_went_late_or_missed_their_deadlines() {
    for has_deadline in [false, true] {
        let rig = Rig::new("sliding-log 10/min");
        rig.check(0.0, 10).passes();
        let wait = |patience| rig.limiter.wait(KEY, 10).within(seconds(patience));
        let patience = [1e3, if has_deadline { 120.0 } else { 1e3 }, 1e3];
        let _ahead = patience.map(|it| Task::queued(wait(it)));
        rig.at(70.0);
        let left = if has_deadline { 120.0 } else { 180.0 };
        refusal(wait(0.0)).must_wait(left).recovering_in(left);
    }
}

#[test]
fn a_waiter_keeps_what_it_has_saved_up_when_the_rate_changes() {
    let rig = Rig::new("1/s burst 2");
    rig.check(0.0, 2).passes();
    let mut waiter = Task::queued(rig.limiter.wait(KEY, 10));
    rig.at(8.0).set_policy(policy("2/s burst 2")).unwrap();
    assert!(waiter.result().is_none());
    rig.at(9.0);
    assert!(waiter.result().unwrap().is_ok());
}

#[test]
fn a_check_that_yields_to_a_waiter_is_not_shown_as_charged() {
    let rig = Rig::new("10/10s");
    rig.check(0.0, 10).passes();
    let _waiter = Task::queued(rig.limiter.wait(KEY, 1));
    let refusal = rig.limiter.under(policy("10/10s burst 30")).check_n(KEY, 5);
    assert_eq!((refusal.outcome(), refusal.used()), (Outcome::Limited, 11));
}

#[test]
fn a_waiter_converts_the_debt_at_its_turn_also_after_thousands_of_rates() {
    let rig = Rig::new("1/s").out_of_ids();
    let [fast, slow] = ["10/100s", "10/200s"].map(|text| rig.limiter.under(policy(text)));
    fast.check_n(KEY, 10).passes();
    let mut waiter = Task::queued(slow.wait(KEY, 1));
    rig.at(10.0);
    assert!(waiter.result().unwrap().is_ok());
    slow.peek(KEY).must_wait(20.0).recovering_in(200.0);
}

#[test]
fn a_long_queue_that_moves_on_after_one_has_left_refuses_no_timely_wait() {
    let rig = Rig::new("fixed-window 10/min");
    rig.check(0.0, 10).passes();
    let wait = |patience| Task::queued(rig.limiter.wait(KEY, 10).within(seconds(patience)));
    let mut waiters: Vec<_> = (0..100).map(|_| wait(1e6)).collect();
    for minute in 1..20 {
        waiters.pop();
        rig.at(f64::from(minute) * 60.0);
        assert!(waiters.remove(0).result().unwrap().is_ok());
        waiters.push(wait((waiters.len() + 1) as f64 * 60.0));
    }
}

#[test]
fn a_long_queue_still_knows_its_turns_after_one_has_gone() {
    // One goes in each window, though the count alone would suggest one and a half.
    let rig = Rig::new("fixed-window 3/s");
    rig.check(0.0, 3).passes();
    let mut waits: Vec<_> = (0..500).map(|_| Task::queued(rig.limiter.wait(KEY, 2))).collect();
    for second in 1..=5 {
        rig.at(second.into());
        assert!(waits.remove(0).result().is_some_and(|it| it.is_ok()));
        for _ in 0..40 {
            let mut late = Task::new(rig.limiter.wait(KEY, 2).within(seconds(450.0)));
            let refusal = late.result().expect("an answer at once").unwrap_err();
            assert_eq!(refusal.retry_after(), Some(seconds(501.0 - f64::from(second))));
        }
    }
}

#[test]
fn what_a_large_waiter_has_saved_up_is_no_burst_under_a_new_rate() {
    let rig = Rig::new("1/s burst 2");
    let [mut first, mut second] = [10, 12].map(|cost| Task::queued(rig.limiter.wait(KEY, cost)));
    rig.at(5.0).set_policy(crate::rig::policy("2/s burst 20")).unwrap();
    assert!(first.result().is_some_and(|it| it.is_ok()));
    rig.at(5.999);
    assert!(second.result().is_none());
    rig.at(6.001);
    assert!(second.result().is_some_and(|it| it.is_ok()));
}
