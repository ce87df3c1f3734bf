//! Usage that survives a restart.

mod bad_input;
mod files;
#[cfg(all(feature = "tiers", feature = "calendar"))]
mod pinned;
#[cfg(all(feature = "tiers", feature = "calendar"))]
mod receipts;
#[cfg(all(feature = "tiers", feature = "calendar"))]
mod tiers;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dripgate::{Builder, DirectLimiter, ErrorKind, Limiter, ManualClock, Outcome, Saveable};

use crate::rig::{KEY, KINDS, TEN_A_MINUTE, bursting, of, policy, seconds};

/// A whole hour, in January 2027.
const START: Duration = Duration::from_secs(1_800_000_000);
const SECRET: &[u8] = b"sixteen or more bytes";

fn clock_at(time: Duration) -> ManualClock {
    let clock = ManualClock::new();
    clock.set(time);
    clock
}

fn builder(text: &str, clock: &ManualClock) -> Builder<Limiter<str>> {
    Limiter::builder(policy(text)).max_keys(1_000).clock(clock.clone()).saveable("example")
}

fn build(text: &str, clock: &ManualClock) -> Limiter<str> {
    builder(text, clock).build().unwrap()
}

fn saved(limiters: &impl Saveable) -> Vec<u8> {
    let mut bytes = Vec::new();
    limiters.save(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_limiter_that_restarts_answers_as_one_that_never_stopped() {
    for (text, seed) in TEN_A_MINUTE.into_iter().flat_map(|text| (0..20).map(move |it| (text, it)))
    {
        let (clock, mut random) = (clock_at(START), fastrand::Rng::with_seed(seed));
        let (steady, mut restarted) = (build(text, &clock), build(text, &clock));
        for step in 0..100 {
            let (key, cost) = (random.u8(..5).to_string(), random.u64(1..6));
            let (pause, both) =
                (Duration::from_nanos(random.u64(..20_000_000_000)), [&steady, &restarted]);
            match random.u8(..8) {
                0 | 1 => clock.advance(pause),
                2 => both.iter().for_each(|it| _ = it.charge(&key, 3 * cost)),
                3 => both.iter().for_each(|it| it.block_for(&key, pause).unwrap()),
                4 => {
                    let bytes = saved(&restarted);
                    clock.advance(pause);
                    restarted =
                        builder(text, &clock).max_keys(random.usize(8..500)).build().unwrap();
                    restarted.restore(&bytes[..]).unwrap();
                }
                _ => both.iter().for_each(|it| _ = it.check_n(&key, cost)),
            }
            assert_eq!(restarted.peek_n(&key, 5), steady.peek_n(&key, 5), "{text}, {seed}, {step}");
        }
    }
}

#[test]
fn a_direct_limiter_and_its_block_come_back() {
    for text in TEN_A_MINUTE {
        let clock = clock_at(START);
        let build = || DirectLimiter::builder(policy(text)).clock(clock.clone()).build().unwrap();
        let (before, after) = (build(), build());
        assert!(before.check_n(7).is_allowed());
        before.block_for(seconds(5.0)).unwrap();
        let bytes = saved(&before);
        clock.advance(seconds(1.0));
        let restored = after.restore(&bytes[..]).unwrap();
        assert_eq!((restored.restored, restored.blocks), (1, 1));
        assert_eq!(
            (after.peek().outcome(), after.peek()),
            (Outcome::Blocked, before.peek()),
            "{text}"
        );
    }
}

#[test]
fn another_count_takes_usage_as_a_change_of_policy_does() {
    for (text, count) in TEN_A_MINUTE.into_iter().flat_map(|text| [(text, "5/"), (text, "6000/")]) {
        let (clock, next) = (clock_at(START), text.replace("10/", count));
        let before = build(text, &clock);
        assert!(before.check_n(KEY, 9).is_allowed());
        let bytes = saved(&before);
        clock.advance(seconds(6.0));
        let after = build(&next, &clock);
        after.restore(&bytes[..]).unwrap();
        before.set_policy(policy(&next)).unwrap();
        assert_eq!(after.peek(KEY), before.peek(KEY), "{next}");
    }
}

#[test]
fn a_clock_that_has_gone_back_grants_nothing_and_delays_little() {
    for (text, back) in bursting().flat_map(|text| [0.5, 45.0, 86_400.0].map(|back| (text, back))) {
        let before = build(text, &clock_at(START + seconds(10.0)));
        assert!(before.check_n(KEY, 10).is_allowed());
        before.block_for("blocked", seconds(30.0)).unwrap();
        let after = build(text, &clock_at(START + seconds(10.0) - seconds(back)));
        after.restore(&saved(&before)[..]).unwrap();
        let [then, now] = [&before, &after].map(|it| it.peek(KEY).retry_after().unwrap());
        assert!(then <= now && now < then + seconds(60.0), "{text}, {back} s back: {now:?}");
        assert_eq!(after.peek("blocked").retry_after(), Some(seconds(30.0)));
    }
}

#[test]
fn restoring_while_serving_lowers_nothing_and_counts_nothing_twice() {
    for text in bursting() {
        let clock = clock_at(START);
        let build =
            || builder(text, &clock).saveable_with_secret("example", SECRET).build().unwrap();
        let (before, after) = (build(), build());
        for (limiter, costs) in [(&before, [3, 8]), (&after, [6, 2])] {
            assert!(
                ["a", "b"]
                    .iter()
                    .zip(costs)
                    .all(|(key, cost)| limiter.check_n(key, cost).is_allowed())
            );
        }
        for _ in 0..2 {
            after.restore(&saved(&before)[..]).unwrap();
            assert_eq!([after.peek("a").used(), after.peek("b").used()], [6, 8], "{text}");
        }
    }
}

#[test]
fn the_report_accounts_for_every_key_and_no_key_is_evicted() {
    for text in ["fixed-window 10/min from-first", "sliding-log 10/min"] {
        let clock = clock_at(START);
        let before = build(text, &clock);
        for keys in [0..100, 100..300, 300..1_000] {
            clock.advance(seconds(35.0));
            keys.for_each(|key| _ = before.check(&key.to_string()));
        }
        let bytes = saved(&before);
        clock.advance(seconds(35.0));
        let after = builder(text, &clock).max_keys(20).build().unwrap();
        let report = after.restore(&bytes[..]).unwrap();
        assert_eq!((report.recovered, report.restored + report.left_out), (200, 700), "{text}");
        assert!((20..700).contains(&report.restored), "{text}: {report}");
        let stats = after.stats();
        assert_eq!((stats.keys_in_debt as u64, stats.early_evictions), (report.restored, 0));
    }
}

#[test]
fn a_smaller_table_takes_the_heaviest_keys() {
    for text in bursting() {
        let clock = clock_at(START);
        let (before, after) =
            (build(text, &clock), builder(text, &clock).max_keys(50).build().unwrap());
        (0..1_000)
            .for_each(|key| _ = before.charge(&key.to_string(), if key < 40 { 9 } else { 1 }));
        after.restore(&saved(&before)[..]).unwrap();
        assert!((0..40).all(|key| after.peek(&key.to_string()).used() == 9), "{text}");
    }
}

#[test]
fn a_key_takes_at_most_twenty_bytes() {
    let heaviest =
        ["1/y burst 70", "sliding-counter 30000000/d", "fixed-window 1000000/y from-first"];
    for text in TEN_A_MINUTE.into_iter().chain(heaviest) {
        let clock = clock_at(START);
        let (limiter, policy) = (build(text, &clock), policy(text));
        let empty = saved(&limiter).len();
        for _ in 0..if text.starts_with("sliding-log") { 1 } else { 2 } {
            clock.advance(policy.period());
            (0..1_000).for_each(|key| _ = limiter.charge(&key.to_string(), policy.burst()));
        }
        clock.advance(policy.period() / 2);
        assert!((8_000..=20_000).contains(&(saved(&limiter).len() - empty)), "{text}");
    }
}

#[test]
fn a_save_among_checks_has_all_that_came_before_it() {
    let clock = clock_at(START);
    let (limiter, is_over) = (build("1000000000/d", &clock), AtomicBool::new(false));
    let keys: Vec<_> = (0..200).map(|key| key.to_string()).collect();
    let used = |limiter: &Limiter<str>| {
        keys.iter().map(|key| limiter.peek(key).used()).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut calls = keys.iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed));
            assert!(calls.all(|key| limiter.check(key).is_allowed()));
        });
        let is_between = (0..20).all(|_| {
            let (least, bytes, most) = (used(&limiter), saved(&limiter), used(&limiter));
            let after = build("1000000000/d", &clock);
            after.restore(&bytes[..]).unwrap();
            used(&after)
                .iter()
                .zip(least)
                .zip(most)
                .all(|((it, least), most)| (least..=most).contains(it))
        });
        is_over.store(true, Ordering::Relaxed);
        assert!(is_between);
    });
}

#[test]
fn a_waiter_has_used_nothing_yet() {
    let clock = clock_at(START);
    let (before, after) = (build("10/min", &clock), build("10/min", &clock));
    assert!(before.check_n(KEY, 10).is_allowed());
    std::thread::scope(|scope| {
        scope.spawn(|| before.wait(KEY, 5).blocking());
        while clock.waiters() == 0 {
            std::thread::yield_now();
        }
        after.restore(&saved(&before)[..]).unwrap();
        before.reset(KEY);
    });
    assert_eq!(after.peek(KEY).used(), 10);
}

#[test]
fn limiters_saved_together_are_matched_by_name() {
    let clock = clock_at(START);
    let named = |name| builder("10/min", &clock).name(name).build().unwrap();
    let before = (named("a"), vec![named("b"), named("gone")]);
    assert!(
        [&before.0, &before.1[0], &before.1[1]]
            .iter()
            .zip(1..)
            .all(|(it, cost)| it.check_n(KEY, cost).is_allowed())
    );
    let (b, added, a) = (named("b"), named("added"), named("a"));
    let report = (&b, &added, &a).restore(&saved(&before)[..]).unwrap();
    assert_eq!((report.restored, report.unmatched), (2, 1));
    assert_eq!([a, b, added].map(|it| it.peek(KEY).used()), [1, 2, 0]);
    assert_eq!(
        (named("a"), named("a")).save(Vec::new()).unwrap_err().kind(),
        ErrorKind::InvalidConfig
    );
}

#[test]
fn a_file_is_replaced_whole_and_a_first_start_has_none() {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(format!("saves-{}", std::process::id()));
    let (clock, path) = (clock_at(START), folder.join("state"));
    let limiter = build("10/min", &clock);
    for error in [limiter.save_file(&path).unwrap_err(), limiter.restore_file(&path).unwrap_err()] {
        assert!(
            error.kind() == ErrorKind::Io && error.to_string().contains("state: cannot"),
            "{error}"
        );
    }
    std::fs::create_dir_all(&folder).unwrap();
    assert_eq!(limiter.restore_file(&path), Ok(None));
    let leftover = std::fs::File::create(folder.join("stateAbC123.dripgate-tmp")).unwrap();
    leftover.set_modified(std::time::UNIX_EPOCH).unwrap();
    for used in 1..3 {
        assert!(limiter.check(KEY).is_allowed());
        limiter.save_file(&path).unwrap();
        let unsaveable = Limiter::<str>::builder(policy("1/s")).max_keys(1).build().unwrap();
        assert!(unsaveable.save_file(&path).unwrap_err().to_string().contains("`saveable`"));
        assert!(unsaveable.restore_file(folder.join("none")).is_err());
        let after = build("10/min", &clock);
        after.restore_file(&path).unwrap();
        let mut names =
            Vec::from_iter(folder.read_dir().unwrap().map(|it| it.unwrap().file_name()));
        names.sort();
        assert_eq!(
            (after.peek(KEY).used(), names),
            (used, vec!["state".into(), "state.seed".into()])
        );
    }
    std::fs::remove_dir_all(folder).unwrap();
}

#[cfg(feature = "calendar")]
#[test]
fn a_month_is_granted_once_whatever_the_clock_does() {
    let month = Duration::from_secs(31 * 86_400);
    let before = build("10/month", &clock_at(START));
    assert!(before.check_n(KEY, 10).is_allowed());
    let after = |time| {
        let clock = clock_at(time);
        let limiter = build("10/month", &clock);
        limiter.restore(&saved(&before)[..]).unwrap();
        (limiter, clock)
    };
    assert_eq!(after(START + month / 4).0.peek(KEY).used(), 10);
    assert_eq!(after(START + month).0.peek(KEY).used(), 0);

    let (limiter, clock) = after(START - month);
    assert!(limiter.check_n("another", 10).is_allowed());
    clock.set(START);
    assert_eq!([KEY, "another"].map(|key| limiter.peek(key).used()), [10, 10]);

    // Years ahead, the saving clock was the wrong one.
    let (limiter, clock) = after(START - 100 * month);
    assert_eq!(limiter.peek(KEY).used(), 10);
    clock.advance(month);
    assert_eq!(limiter.peek(KEY).used(), 0);
}

#[test]
fn usage_under_policies_that_came_with_calls_comes_back() {
    for (own, other) in KINDS.into_iter().flat_map(|own| KINDS.map(|other| (own, other))) {
        let (clock, plan) = (clock_at(START), of(other, 1_000));
        let mut limiter = build(&of(own, 100).to_string(), &clock);
        assert!(limiter.check_n(KEY, 30).is_allowed());
        assert!(limiter.under(plan).check_n(KEY, 500).is_allowed());
        let steady = limiter.clone();
        for _ in 0..3 {
            let bytes = saved(&limiter);
            clock.advance(seconds(600.0));
            limiter = build(&of(own, 100).to_string(), &clock);
            limiter.restore(&bytes[..]).unwrap();
            let answers = |it: &Limiter<str>| [it.peek(KEY), it.under(plan).peek_n(KEY, 900)];
            assert_eq!(answers(&limiter), answers(&steady), "{own}, {other}");
        }
    }
}

#[test]
fn a_refund_takes_nothing_that_a_restore_has_counted() {
    for text in bursting() {
        let clock = clock_at(START);
        let [before, after] = [(); 2].map(|()| {
            builder(text, &clock).saveable_with_secret("example", SECRET).build().unwrap()
        });
        assert!(before.check_n(KEY, 8).is_allowed());
        let receipt = after.acquire(KEY, 5).unwrap();
        after.restore(&saved(&before)[..]).unwrap();
        receipt.refund();
        assert_eq!(after.peek(KEY).used(), 8, "{text}");
    }
}

#[test]
fn a_restore_and_a_change_of_policy_pay_a_debt_at_the_same_rate() {
    for (slower, debt) in [("100/d", 50), ("100/d", 1_000), ("10/d", 50), ("500/d", 400)] {
        let clock = clock_at(START);
        let (changed, restored) = (build("100/s", &clock), build(slower, &clock));
        assert!(changed.charge(KEY, debt).is_allowed());
        restored.restore(&saved(&changed)[..]).unwrap();
        changed.set_policy(policy(slower)).unwrap();
        let recovers = [changed, restored].map(|it| it.peek(KEY).reset_after().as_millis());
        assert_eq!(recovers[0], recovers[1], "{debt} under {slower}");
    }
}
