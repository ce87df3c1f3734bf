//! A save that is restored into a limiter that has usage of its own.

use dripgate::{Limiter, ManualClock, Saveable, WhenFull};

use crate::rig::{Expect, KEY, KINDS, Rig, of, seconds};

const SECRET: &[u8] = b"sixteen or more bytes";

fn rig(kind: &str, count: u64) -> Rig {
    Rig::tuned(&of(kind, count).to_string(), |builder| {
        builder.saveable_with_secret("example", SECRET)
    })
}

fn restore(from: &Limiter<str>, into: &Limiter<str>) -> dripgate::Restored {
    let mut bytes = Vec::new();
    from.save(&mut bytes).unwrap();
    into.restore(&bytes[..]).unwrap()
}

#[test]
fn at_every_later_time_the_higher_of_the_two_usages_counts() {
    for (kind, seed) in
        ["N/100s", "sliding-log N/100s"].into_iter().flat_map(|it| [1, 2, 3].map(|n| (it, n)))
    {
        let [saved, own, merged] = [(); 3].map(|()| rig(kind, 100));
        let mut random = fastrand::Rng::with_seed(seed);
        for time in (0..50).step_by(5).map(f64::from) {
            let (theirs, ours) = (random.u64(..10), random.u64(..10));
            for (rig, cost) in [(&saved, theirs), (&own, ours), (&merged, ours)] {
                rig.check(time, cost).passes();
            }
        }
        restore(&saved.limiter, &merged.limiter);
        for time in (45..150).step_by(5).map(f64::from) {
            let [saved, own, merged] =
                [&saved, &own, &merged].map(|it| it.at(time).peek(KEY).used());
            assert_eq!(merged, saved.max(own), "{kind}, seed {seed}, at {time}");
        }
    }
}

#[test]
fn a_large_count_is_restored_whole_onto_a_key_that_is_counted_under_a_small_limit() {
    let kind = "fixed-window N/s";
    let [saved, small] = [(); 2].map(|()| rig(kind, 4_000_000_000));
    saved.check(0.0, 3_999_999_999).passes();
    small.limiter.under(of(kind, 10)).check(KEY).passes();
    restore(&saved.limiter, &small.limiter);
    small.limiter.peek(KEY).passes().leaving(1);
}

#[test]
fn a_restore_evicts_nobody_even_where_calls_may() {
    for kind in KINDS {
        let saved = rig(kind, 10);
        (0..300).for_each(|key| _ = saved.limiter.check_n(&key.to_string(), 9));
        let builder = Limiter::builder(of(kind, 10)).max_keys(8).clock(ManualClock::new());
        let small = builder
            .when_full(WhenFull::EvictLeastUsed)
            .saveable_with_secret("example", SECRET)
            .build()
            .unwrap();
        assert!(restore(&saved.limiter, &small).left_out > 0, "{kind}");
        assert_eq!(small.stats().early_evictions, 0, "{kind}");
        small.check(KEY).passes();
    }
}

#[test]
fn a_block_that_ends_at_the_time_of_the_save_is_left_out() {
    let [saved, new] = [(); 2].map(|()| rig("N/h", 10));
    saved.limiter.block_for(KEY, seconds(5.0)).unwrap();
    assert_eq!(restore(saved.at(5.0), new.at(5.0)).blocks, 0);
}

#[test]
fn a_limiter_may_save_to_several_files_in_turn() {
    let (directory, rig) = (tempfile::tempdir().unwrap(), rig("N/h", 10));
    for (used, name) in (1..).zip(["a", "b", "a", "b"]) {
        rig.check(0.0, 1).passes();
        rig.limiter.save_file(directory.path().join(name)).unwrap();
        let reader = self::rig("N/h", 10).limiter;
        reader.restore_file(directory.path().join(name)).unwrap();
        assert_eq!(reader.peek(KEY).used(), used);
    }
}

#[test]
fn a_refund_does_not_move_a_from_first_window_that_the_save_has_too() {
    let [saved, own] = [(); 2].map(|()| rig("fixed-window N/min from-first", 10));
    saved.check(0.0, 5).passes();
    let opener = own.limiter.acquire(KEY, 1).unwrap();
    own.check(30.0, 1).passes();
    restore(saved.at(30.0), &own.limiter);
    opener.refund();
    own.limiter.peek(KEY).passes().leaving(5).recovering_in(30.0);
}

#[test]
fn a_small_count_is_restored_onto_a_large_one_without_lowering_it() {
    let kind = "fixed-window N/s";
    let [saved, own] = [(); 2].map(|()| rig(kind, 10));
    saved.check(0.0, 1).passes();
    let large = own.limiter.under(of(kind, 4_000_000_000));
    large.check_n(KEY, 3_999_999_999).passes();
    restore(&saved.limiter, &own.limiter);
    large.peek(KEY).passes().leaving(1);
}

#[test]
fn a_limiter_that_has_seen_thousands_of_rates_restores_the_usage_of_another() {
    let (saved, own) = (rig("N/h", 10), rig("N/h", 10).out_of_ids());
    let other = of("fixed-window N/d", 7);
    saved.limiter.under(other).check_n(KEY, 5).passes();
    restore(&saved.limiter, &own.limiter);
    own.limiter.under(other).peek(KEY).passes().leaving(2);
}

#[cfg(feature = "tiers")]
#[test]
fn usage_that_no_tier_reads_yet_is_kept_in_its_tiers_room_and_outlasts_a_flood() {
    use dripgate::{Tier, TieredLimiter, Tiers};

    let daily = of("fixed-window N/d", 10);
    let limiter = |paid: Option<Tier>| {
        let free = Tier::new(of("N/h", 10)).max_keys(8).when_full(WhenFull::EvictLeastUsed);
        let mut tiers = Tiers::new("free", free);
        paid.into_iter().for_each(|paid| _ = tiers.set_tier("paid", paid));
        let builder = TieredLimiter::<str>::builder(tiers).clock(ManualClock::new());
        builder.saveable_with_secret("example", SECRET).build().unwrap()
    };
    for (paid, keys) in [(None, 1), (Some(Tier::new(of("N/h", 10))), 600)] {
        let (saved, new, mut bytes) = (limiter(Some(Tier::new(daily))), limiter(paid), Vec::new());
        let keys = || (0..keys).map(|key| format!("paid {key}"));
        keys().for_each(|key| _ = saved.in_tier("paid").check(&key).passes());
        saved.save(&mut bytes).unwrap();
        assert_eq!(new.restore(&bytes[..]).unwrap().left_out, 0);
        assert!(new.stats().iter().all(|(tier, stats)| tier == "paid" || stats.inserts <= 1));
        (0..1_200).for_each(|key| _ = new.check_n(&key.to_string(), 3).passes());
        new.replace_tiers(saved.tiers()).unwrap();
        assert!(keys().all(|key| new.in_tier("paid").peek(&key).used() == 1));
    }
}
