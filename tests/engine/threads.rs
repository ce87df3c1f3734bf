//! Real threads on a frozen clock, where the admitted count has one right value.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use dripgate::{Limiter, ManualClock, WhenFull};

use crate::rig::{KEY, Rig, bursting, policy};

const THREADS: usize = 8;

/// Every thread calls each of `keys` new keys once per round, and the keys of one round take the
/// slots of the rounds before.
fn new_keys_get_exactly_the_burst(text: &str, keys: u64, rounds: u64) {
    let clock = ManualClock::new();
    let builder = Limiter::<u64>::builder(policy(text)).clock(clock.clone());
    // A quarter spare, so that not even the rare full bucket turns a key away.
    let limiter =
        builder.max_keys(keys as usize * 5 / 4).when_full(WhenFull::Refuse).build().unwrap();
    for round in 0..rounds {
        let admitted: Vec<_> = (0..keys).map(|_| AtomicU8::new(0)).collect();
        let call_all = || {
            for (key, count) in (round * keys..).zip(&admitted) {
                // Relaxed: read only after the threads are joined.
                count.fetch_add(limiter.check(&key).is_allowed().into(), Relaxed);
            }
        };
        thread::scope(|scope| (0..THREADS).for_each(|_| _ = scope.spawn(call_all)));
        let wrong = admitted.into_iter().map(AtomicU8::into_inner).filter(|count| *count != 3);
        assert_eq!(wrong.count(), 0, "{text}, round {round}");
        clock.advance(Duration::from_secs(120));
    }
    assert_eq!(limiter.stats().inserts, keys * rounds, "{text}");
}

#[test]
fn eight_threads_admit_exactly_the_burst_of_100_000_new_keys() {
    new_keys_get_exactly_the_burst("token-bucket 3/min", 100_000, 6);
}

#[test]
fn eight_threads_admit_exactly_the_limit_of_every_algorithm() {
    bursting().for_each(|text| new_keys_get_exactly_the_burst(&text.replace("10", "3"), 10_000, 5));
}

#[test]
fn changes_of_policy_under_load_neither_lose_nor_add_a_call() {
    for text in bursting() {
        let [low, high] = ["20000", "30000"].map(|count| policy(&text.replace("10", count)));
        let (rig, is_done) = (Rig::new(&high.to_string()), AtomicBool::new(false));
        let limiter = &rig.limiter;
        let call = |number: usize| {
            assert!(
                limiter.check(KEY).is_allowed()
                    && limiter.check(&(number % 500).to_string()).is_allowed()
            );
        };
        thread::scope(|scope| {
            // Relaxed: the flag publishes nothing.
            scope.spawn(|| {
                for next in [low, high].into_iter().cycle().take_while(|_| !is_done.load(Relaxed)) {
                    limiter.set_policy(next).unwrap();
                }
            });
            let callers = [(); 4].map(|()| scope.spawn(|| (0..5_000).for_each(call)));
            let results = callers.map(|caller| caller.join());
            is_done.store(true, Relaxed);
            assert!(results.iter().all(Result::is_ok), "{text}");
        });
        limiter.set_policy(high).unwrap();
        assert_eq!(limiter.peek(KEY).remaining(), 10_000, "{text}");
        assert!((0..500).all(|key| limiter.peek(&key.to_string()).remaining() == 29_960), "{text}");
    }
}

#[test]
fn the_system_clock_admits_the_burst_and_is_near_unix_time() {
    for text in bursting() {
        let limiter =
            Limiter::<str>::new(policy(&text.replace("min", "10y").replace("10/", "20/")));
        assert_eq!((0..100).filter(|_| limiter.check(KEY).is_allowed()).count(), 20, "{text}");
        let unix = std::time::UNIX_EPOCH.elapsed().unwrap();
        assert!(limiter.now().abs_diff(unix) < Duration::from_secs(3_600), "{text}");
    }
}

#[test]
fn a_new_key_that_stalls_after_reading_the_clock_is_not_charged_in_the_past() {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
    use std::sync::{Arc, OnceLock};
    use std::time::Duration;

    for stalled_reading in 0..2 {
        let shared =
            Arc::new((OnceLock::<dripgate::Limiter<str>>::new(), [0; 2].map(AtomicU64::new)));
        let of_clock = Arc::downgrade(&shared);
        let clock = dripgate::Clock::from_fn(move || {
            let shared = of_clock.upgrade().unwrap();
            let (limiter, [readings, millis]) = &*shared;
            let now = Duration::from_millis(millis.load(SeqCst));
            // What other threads could do during the stall.
            if let Some(limiter) = limiter.get()
                && readings.fetch_add(1, SeqCst) == stalled_reading
            {
                millis.store(500, SeqCst);
                assert!(limiter.check("key").is_allowed());
                limiter.reset("key");
            }
            now
        });
        let builder = dripgate::Limiter::builder("1/s".parse().unwrap()).clock(clock);
        let limiter = builder.build().unwrap();
        let limiter = shared.0.get_or_init(|| limiter);
        assert!(limiter.check("key").is_allowed());
        shared.1[0].store(2, SeqCst);
        assert_eq!(limiter.peek("key").retry_after(), Some(Duration::from_secs(1)));
    }
}
