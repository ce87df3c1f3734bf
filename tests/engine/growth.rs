//! A limiter with no size, which grows with the keys that are in debt.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use dripgate::{InFlight, Limiter, ManualClock, Outcome};

use crate::rig::{KINDS, of, policy};

const MIB: usize = 1 << 20;

fn growing(text: &str) -> (Limiter<u64>, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::builder(policy(text)).clock(clock.clone()).build().unwrap(), clock)
}

#[cfg(feature = "calendar")]
#[test]
fn a_quarter_of_a_million_customers_stay_used_up() {
    let (limiter, _) = growing("1000/month");
    assert!((0..250_000).all(|key| limiter.check_n(&key, 1_000).is_allowed()));
    assert!((0..250_000).all(|key| limiter.peek(&key).used() == 1_000));
}

#[test]
fn each_of_150_000_logs_admits_its_limit() {
    let (limiter, clock) = growing("sliding-log 5/15min");
    let admitted = [5, 5, 5].map(|cost| {
        clock.advance(Duration::from_secs(1));
        (0..150_000).filter(|key| limiter.check_n(key, cost).is_allowed()).count()
    });
    assert_eq!(admitted, [150_000, 0, 0]);
}

#[test]
fn from_10_000_keys_up_each_takes_at_most_100_bytes() {
    let (limiter, _) = growing("1/h");
    let mut measured_at = 10_000;
    for key in 1..=200_000 {
        assert!(limiter.check(&key).is_allowed());
        if key == measured_at {
            let stats = limiter.stats();
            assert!(stats.bytes as u64 <= 100 * key, "{stats:?}");
            assert_eq!(stats.keys_in_debt as u64, key);
            measured_at += measured_at / 25;
        }
    }
}

#[test]
fn keys_that_come_and_recover_do_not_make_it_grow() {
    for kind in KINDS {
        let ((limiter, clock), mut first_round) = (growing(&of(kind, 1).to_string()), None);
        for round in 0..20 {
            assert!((0..2_000).all(|key| limiter.check(&(round << 32 | key)).is_allowed()));
            let bytes = limiter.stats().bytes;
            // Chance decides how many logs share a shard, and so how large its index is.
            let spare = if kind.contains("log") { bytes / 2 } else { 0 };
            assert!(bytes - spare <= *first_round.get_or_insert(bytes), "{kind}, round {round}");
            clock.advance(Duration::from_secs(7_200));
        }
    }
}

#[test]
fn max_keys_fit_whatever_their_number_and_seed() {
    let sizes = (1..300).chain([374, 375, 499, 500, 1_000, 1_025, 2_500, 4_999, 20_000]);
    for max_keys in sizes.flat_map(|size| [size; 3]) {
        let limiter = Limiter::<usize>::builder(policy("1/y")).max_keys(max_keys).build().unwrap();
        assert!((0..max_keys).all(|key| limiter.check(&key).is_allowed()), "{max_keys}");
    }
}

#[test]
fn threads_that_race_growth_admit_exactly_the_limit() {
    for kind in KINDS {
        let (limiter, _) = growing(&of(kind, 3).to_string());
        let admitted: Vec<_> = (0..20_000).map(|_| AtomicU8::new(0)).collect();
        let call_all = || {
            for (key, count) in (0..).zip(&admitted) {
                // Relaxed: read only after the threads are joined.
                count.fetch_add(limiter.check(&key).is_allowed().into(), Relaxed);
            }
        };
        thread::scope(|scope| (0..6).for_each(|_| _ = scope.spawn(call_all)));
        assert!(admitted.into_iter().all(|count| count.into_inner() == 3), "{kind}");
    }
}

#[test]
fn receipts_blocks_and_permits_outlast_growth() {
    let ((limiter, _), seats) = (growing("10/h"), InFlight::<u64>::new(1));
    let hold = |key| {
        let held = (limiter.acquire(&key, 5).unwrap(), seats.try_enter(&key).unwrap());
        limiter.block_for(&key, Duration::from_secs(60)).unwrap();
        held
    };
    let held: Vec<_> = (0..20_000).map(hold).collect();
    assert!(
        (0..20_000).all(|key| seats.try_enter(&key).unwrap_err().outcome() == Outcome::Limited)
    );
    held.into_iter().for_each(|(receipt, _)| receipt.settle(2));
    let standing =
        |key| (limiter.peek(&key).outcome(), limiter.peek(&key).used(), seats.in_flight(&key));
    assert!((0..20_000).all(|key| standing(key) == (Outcome::Blocked, 2, 0)));
}

#[cfg(feature = "tiers")]
#[test]
fn a_tier_grows_too() {
    let tiers = dripgate::Tiers::new("free", policy("1/h"));
    let limiter = dripgate::TieredLimiter::<u64>::builder(tiers).clock(ManualClock::new());
    let limiter = limiter.build().unwrap();
    assert!((0..110_000).all(|key| limiter.check(&key).is_allowed()));
    assert!((0..110_000).all(|key| limiter.check(&key).outcome() == Outcome::Limited));
    assert!(limiter.stats()[0].1.bytes <= 100 * 110_000);
}

/// `keys` each call evenly at 95% of `sliding-log 100/h`, for two hours.
fn logs_under_their_limit_refuse_nothing(keys: u64) {
    let (limiter, clock) = growing("sliding-log 100/h");
    for _ in 0..190 {
        assert!((0..keys).all(|key| limiter.check(&key).is_allowed()));
        clock.advance(Duration::from_secs(3_600) / 95);
    }
    let stats = limiter.stats();
    assert!(stats.log_merges == 0 && stats.bytes <= 256 * MIB, "{stats:?}");
    assert!(stats.log_entries as u64 * (100_000 / keys) <= stats.max_log_entries as u64);
}

#[test]
fn a_thousand_busy_logs_take_a_hundredth_of_the_room_at_most() {
    logs_under_their_limit_refuse_nothing(1_000);
}

#[test]
#[ignore = "takes minutes unless it is optimised"]
fn a_hundred_thousand_busy_logs_refuse_nothing() {
    logs_under_their_limit_refuse_nothing(100_000);
}

#[test]
#[ignore = "takes minutes unless it is optimised"]
fn it_stops_at_256_mib_with_five_million_keys_or_a_million_logs() {
    for (text, least) in [("5/h", 5_000_000), ("sliding-log 5/h", 1_000_000)] {
        let (limiter, clock) = growing(text);
        let keys = (0..).find(|key| !limiter.check(key).is_allowed()).unwrap();
        assert!(keys >= least, "{text}: {keys}");
        assert_eq!(limiter.check(&keys).outcome(), Outcome::TableFull);
        for used in 2..=5 {
            clock.advance(Duration::from_secs(1));
            assert!((0..keys).all(|key| limiter.check(&key).used() == used), "{text}");
        }
        let stats = limiter.stats();
        assert!(stats.bytes <= 256 * MIB && stats.early_evictions == 0, "{stats:?}");
    }
}
