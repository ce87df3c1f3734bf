//! The memory that a limiter really holds, as the allocator counts it. `stats` frees what it can,
//! so it cannot show what ordinary calls leave behind.

use allocation_counter::measure;
use dripgate::{Receipt, WhenFull};

use crate::rig::{Expect, KEY, Rig, of, seconds};

/// The bytes that `work` leaves allocated, which are negative if it frees more.
fn gained(work: impl FnOnce()) -> i64 {
    measure(work).bytes_current
}

fn keys(count: u32) -> impl Iterator<Item = String> {
    (0..count).map(|key| key.to_string())
}

/// Trees of receipts and waiters are estimated, and all else is known.
const ROUGHLY: f64 = 2.5;
const CLOSELY: f64 = 1.1;

/// What `work` adds to the figure is within a `factor` of what it adds to the heap.
#[track_caller]
fn assert_counted(rig: &Rig, factor: f64, work: impl FnOnce()) {
    let (before, real) = (rig.limiter.stats().bytes as i64, gained(work));
    let counted = rig.limiter.stats().bytes as i64 - before;
    assert!(
        (1.0 / factor..factor).contains(&(counted as f64 / real as f64)),
        "{counted} counted of {real}"
    );
}

#[test]
fn stats_count_logs_policies_blocks_and_receipts() {
    let rig = Rig::new("sliding-log 100/h");
    let call_each = |second: u32| keys(100).for_each(|key| _ = rig.at(second.into()).check(&key));
    assert_counted(&rig, CLOSELY, || call_each(0));
    assert_counted(&rig, CLOSELY, || (1..8).for_each(call_each));

    let (rig, mut open) = (Rig::new("1000/h"), Vec::with_capacity(1_000));
    let limiter = &rig.limiter;
    assert_counted(&rig, CLOSELY, || {
        (1..200).for_each(|it| _ = limiter.under(of("N/d", it)).peek(KEY))
    });
    assert_counted(&rig, CLOSELY, || limiter.block_for("blocked", seconds(1.0)).unwrap());
    assert_counted(&rig, CLOSELY, || {
        open.extend(keys(200).map(|key| limiter.acquire(&key, 1).unwrap()))
    });
    assert_counted(&rig, ROUGHLY, || {
        open.extend((0..500).map(|_| limiter.acquire(KEY, 1).unwrap()))
    });
}

#[cfg(feature = "tokio")]
#[test]
fn stats_count_waiters_and_reserved_turns() {
    let (rig, mut waits) = (Rig::new("1/h"), Vec::with_capacity(1_000));
    let mut open = Vec::with_capacity(1_000);
    let mut wait = |key: &str| {
        waits.push(rig.limiter.reserve(key, 1).unwrap().wait());
    };
    keys(100).for_each(|key| open.push(rig.limiter.acquire(&key, 1).unwrap()));
    assert_counted(&rig, ROUGHLY, || keys(50).for_each(|key| wait(&key)));
    assert_counted(&rig, ROUGHLY, || (0..500).for_each(|_| wait("0")));
    assert_counted(&rig, ROUGHLY, || {
        open.extend(keys(100).skip(50).map(|key| rig.limiter.reserve(&key, 1).unwrap()));
    });
}

#[test]
fn a_limiter_that_is_dropped_frees_all() {
    let use_one = || assert_eq!(Rig::new("1/h").others_call(0, 100), 100);
    use_one();
    assert_eq!(gained(use_one), 0);
}

#[test]
fn closed_receipts_leave_nothing_behind() {
    for text in ["1000/h", "fixed-window 1000/h from-first"] {
        let (rig, mut open) = (Rig::new(text), Vec::with_capacity(1_000));
        let first = rig.limiter.acquire(KEY, 1).unwrap();
        let mut acquire = |key: &str| open.push(rig.limiter.acquire(key, 1).unwrap());
        let held =
            gained(|| keys(400).for_each(|key| [&key, KEY].into_iter().for_each(&mut acquire)));
        let left = held + gained(|| open.clear());
        assert!(left < held / 4, "{text}: {left} of {held}");
        first.refund();
    }
}

#[test]
fn any_later_calls_free_what_was_kept_for_cancelled_turns() {
    let calls: [fn(&Rig); 2] =
        [|rig| _ = rig.limiter.check(KEY), |rig| _ = rig.limiter.charge(KEY, 1)];
    for call in calls {
        let rig = Rig::new("leaky-bucket 1/s queue 9");
        let leave_a_gap = |key: String| {
            let [_, cancelled, kept] = [(); 3].map(|()| rig.limiter.reserve(&key, 1).unwrap());
            Receipt::cancel(cancelled);
            drop(kept);
        };
        for round in [0.0, 100.0] {
            rig.at(round);
            let held = gained(|| keys(200).for_each(leave_a_gap));
            rig.at(round + 50.0);
            let left = held + gained(|| (0..20).for_each(|_| call(&rig)));
            assert!(left < held / 4, "{left} of {held}");
        }
    }
}

#[test]
fn one_keys_calls_free_the_logs_of_all_that_have_recovered() {
    let rig = Rig::tuned("sliding-log 10000/min", |builder| builder.max_keys(5_000));
    rig.check(0.0, 1).passes();
    let held = gained(|| _ = rig.others_call(0, 1_000));
    let left = held + gained(|| (0..800).for_each(|_| _ = rig.check(61.0, 1).passes()));
    assert!(left < held / 4, "{left} of {held}");
}

#[test]
fn a_log_that_is_reset_or_refunded_whole_is_freed_at_once() {
    let rig = Rig::new("sliding-log 10/h");
    rig.limiter.acquire(KEY, 1).unwrap().refund();
    let come_and_go = |key: String| {
        rig.limiter.acquire(&key, 1).unwrap().refund();
        rig.limiter.check(&key).passes();
        rig.limiter.reset(&key);
    };
    assert!(gained(|| keys(500).for_each(come_and_go)) < 15_000);
    assert_eq!(rig.limiter.stats().log_entries, 0);
}

#[test]
fn a_log_recovers_as_soon_as_its_last_call_that_was_not_refunded() {
    let rig = Rig::new("sliding-log 10/min");
    rig.check(0.0, 1).passes();
    rig.check(30.0, 1).passes();
    let receipt = rig.at(59.0).acquire(KEY, 1).unwrap();
    assert_eq!(rig.at(61.0).stats().keys_in_debt, 1);
    receipt.refund();
    assert_eq!(rig.at(90.0).stats().log_entries, 0);
}

#[test]
fn a_log_has_entries_for_its_traffic_and_never_more_than_its_count() {
    let rig = Rig::new("sliding-log 300/1000s");
    (0..300).for_each(|second| _ = rig.check(second.into(), 1).passes());
    assert_eq!(rig.limiter.stats().log_entries, 300);
    for minute in 5..40 {
        _ = rig.check(f64::from(minute) * 60.0, 1);
    }
    let stats = rig.limiter.stats();
    assert!((17..=72).contains(&stats.log_entries) && stats.log_merges == 0, "{stats:?}");
}

#[test]
fn refunded_calls_leave_their_entries_to_later_ones() {
    let rig = Rig::tuned("sliding-log 1000/h", |builder| builder.max_log_entries(16));
    let mut open = rig.limiter.acquire(KEY, 1).unwrap();
    for second in 1..200 {
        std::mem::replace(&mut open, rig.at(second.into()).acquire(KEY, 1).unwrap()).refund();
    }
    let stats = rig.limiter.stats();
    assert!(stats.log_entries <= 4 && stats.log_merges == 0, "{stats:?}");
}

#[test]
fn at_the_cap_a_small_log_takes_entries_from_a_large_one_and_stays_exact() {
    for when_full in [WhenFull::Refuse, WhenFull::EvictLeastUsed] {
        let rig =
            Rig::tuned("sliding-log 256/h", |it| it.max_log_entries(256).when_full(when_full));
        (0..256).for_each(|second| _ = rig.at(second.into()).check("large").passes());
        assert_eq!(rig.limiter.stats().log_merges, 0);
        (300..332).for_each(|second| _ = rig.check(second.into(), 8).passes());
        for call in 0..32 {
            rig.check(400.0, 8 * call + 1).must_wait(3_500.0 + call as f64);
        }
        let stats = rig.limiter.stats();
        assert_eq!(stats.log_entries, 128 + 32);
        assert!((128..256).contains(&stats.log_merges), "{stats:?}");
        rig.limiter.check("large").gets_limited();
    }
}

#[test]
fn the_default_cap_on_entries_is_what_256_mib_leave_beside_the_keys() {
    const ENTRIES: usize = (256 << 20) / 16;
    assert_eq!(Rig::new("sliding-log 9/h").limiter.stats().max_log_entries, ENTRIES);
    let limiter = dripgate::Limiter::<u32>::new(of("sliding-log N/h", 9));
    (0..160).for_each(|key| _ = limiter.check(&key));
    assert_eq!(limiter.stats().max_log_entries, ENTRIES - 160 * 300 / 16);
}

#[test]
fn refunds_beside_a_call_that_stays_take_no_more_and_more_memory() {
    let rig = Rig::new("sliding-log 10/d");
    rig.limiter.acquire(KEY, 1).unwrap();
    let refund = |second: u32| rig.at(second.into()).acquire(KEY, 1).unwrap().refund();
    assert!(gained(|| (1..1_000).for_each(refund)) < 2_000);
}

#[test]
fn waits_that_are_dropped_leave_nothing_behind() {
    let rig = Rig::new("1/h");
    assert!(keys(200).all(|key| rig.limiter.acquire(&key, 1).is_ok()));
    let give_up = |key: String| drop(rig.limiter.reserve(&key, 1).unwrap().wait());
    assert!(gained(|| keys(200).for_each(give_up)) < 10_000);
}

#[cfg(feature = "tiers")]
#[test]
fn listed_keys_of_a_sized_tier_have_their_room_before_they_call() {
    use dripgate::{ManualClock, Tier, TieredLimiter, Tiers};

    let mut tiers = Tiers::new("only", Tier::new(of("N/h", 10)).max_keys(8));
    keys(1_000).for_each(|key| _ = tiers.assign(key, "only"));
    let limiter = TieredLimiter::<str>::builder(tiers).clock(ManualClock::new()).build().unwrap();
    assert_eq!(gained(|| keys(1_000).for_each(|key| _ = limiter.check(&key).passes())), 0);
}

#[test]
fn stats_count_all_that_a_larger_table_takes() {
    let [small, large] = [100, 1_000].map(|keys| {
        let mut rig = None;
        let real = gained(|| rig = Some(Rig::tuned("1/h", |builder| builder.max_keys(keys))));
        real - rig.unwrap().limiter.stats().bytes as i64
    });
    assert!(small.abs_diff(large) < 200, "{small} and {large} are not counted");
}

#[test]
fn stats_count_what_a_log_needs_for_a_refund_far_back() {
    let rig = Rig::new("sliding-log 1000/h");
    let [early, _open] = [0.0, 1.0].map(|time| rig.at(time).acquire(KEY, 2).unwrap());
    (2..900).for_each(|second| _ = rig.check(second.into(), 1).passes());
    assert_counted(&rig, CLOSELY, || early.settle(1));
}

#[test]
fn a_log_recovers_sooner_after_a_credit() {
    let rig = Rig::new("sliding-log 10/min");
    [0.0, 30.0, 59.0].into_iter().for_each(|time| _ = rig.check(time, 1).passes());
    assert_eq!(rig.at(61.0).stats().keys_in_debt, 1);
    rig.limiter.credit(KEY, 1);
    assert_eq!(rig.at(90.0).stats().log_entries, 0);
}

#[test]
fn a_direct_limiter_has_room_for_one_key() {
    assert_eq!(dripgate::DirectLimiter::new(of("N/h", 1)).stats().capacity, 1);
}
