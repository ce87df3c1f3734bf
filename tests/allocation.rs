//! No check allocates. This is a test binary of its own, because it replaces the allocator.

use std::net::IpAddr;
use std::time::Duration;

use allocation_counter::measure;
use dripgate::{DirectLimiter, InFlight, Limiter, ManualClock, Meter, MeterState};
use dripgate::{Policy, WhenFull, check_all};

const KEYS: u64 = 20_000;
const POLICIES: &[&str] = &[
    "token-bucket 3/min",
    "gcra 3/min",
    "leaky-bucket 3/min",
    "fixed-window 3/min",
    "fixed-window 3/min from-first",
    "sliding-counter 3/min",
    #[cfg(feature = "calendar")]
    "3/month",
    #[cfg(feature = "calendar")]
    "3/day in America/Sao_Paulo",
    "unlimited",
    "blocked",
];

#[test]
fn the_counter_counts() {
    assert_eq!(measure(|| drop(std::hint::black_box(Box::new(1)))).count_total, 1);
}

#[test]
fn no_call_allocates_on_new_known_evicted_or_refused_keys() {
    for (text, when_full) in POLICIES
        .iter()
        .flat_map(|text| [(text, WhenFull::Refuse), (text, WhenFull::EvictLeastUsed)])
    {
        let (policy, clock) = (text.parse::<Policy>().unwrap(), ManualClock::new());
        let builder = Limiter::<u64>::builder(policy).max_keys(64).when_full(when_full);
        let (limiter, direct) =
            (builder.clock(clock.clone()).build().unwrap(), DirectLimiter::new(policy));
        // The first receipt allocates the place for all later ones.
        drop(limiter.acquire(&0, 1));
        let mut random = fastrand::Rng::with_seed(1);
        let allocations = measure(|| {
            for _ in 0..2_000 {
                let (key, cost) = (&random.u64(..1_000), random.u64(..5));
                let decisions = [
                    limiter.check_n(key, cost),
                    limiter.peek(key),
                    limiter.charge(key, limiter.take_up_to(key, cost)),
                    limiter.check_at(key, cost, limiter.now()),
                    limiter.lease(key, 2).check(),
                    direct.check(),
                    check_all([limiter.limit(key), direct.limit()], cost).decision(),
                ];
                std::hint::black_box(decisions.map(|each| (each.remaining(), each.retry_after())));
                limiter.acquire(key, cost).into_iter().for_each(|receipt| receipt.settle(1));
                limiter.check_batch([(key, cost); 20], |_, _| {});
                clock.advance(policy.period() / 600);
            }
        });
        assert_eq!(allocations.count_total, 0, "{text}");
    }
}

#[test]
fn meters_blocks_and_permits_allocate_nothing() {
    let policy = "1/h".parse::<Policy>().unwrap();
    let (meter, state) = (Meter::new(policy).unwrap(), MeterState::new());
    let builder = Limiter::<u64>::builder(policy).block_when_limited(Duration::from_secs(60));
    let limiter = builder.max_keys(64).build().unwrap();
    let seats = InFlight::<u64>::builder(1).max_keys(64).build().unwrap();
    let allocations = measure(|| {
        for key in (0..1_000).flat_map(|key| [key; 3]) {
            let permits = [seats.try_enter(&key), seats.try_enter(&key)];
            let _ = std::hint::black_box((permits, meter.check(&state), limiter.check(&key)));
        }
    });
    assert_eq!(allocations.count_total, 0);
    assert!(limiter.stats().blocked_keys > 0);
}

#[test]
fn a_compound_key_is_checked_from_borrowed_parts() {
    let limiter = Limiter::<(IpAddr, &'static str)>::new("1/y".parse().unwrap());
    let (address, user) = (IpAddr::from([192, 0, 2, 1]), String::from("alice"));
    let allocations = measure(|| {
        assert!(limiter.check(&(address, &user)).is_allowed());
        assert!(!limiter.check(&(address, &user)).is_allowed());
    });
    assert_eq!(allocations.count_total, 0);
}

#[cfg(feature = "tiers")]
#[test]
fn a_per_key_policy_takes_at_most_300_bytes_and_stats_count_it() {
    // Just past a power of two, where the tables are at its emptiest.
    const KEYS: u64 = 14_337;
    let tiers = |count: u64| {
        let mut tiers = dripgate::Tiers::new("free", Policy::blocked());
        for key in 1..=KEYS {
            tiers.assign_policy(
                key,
                format!("{}/min burst {key}", count + key % 100).parse().unwrap(),
            );
        }
        tiers
    };
    let mut kept = None;
    let held = measure(|| {
        let limiter = kept.insert(dripgate::TieredLimiter::<u64>::new(tiers(1)).unwrap());
        assert!(limiter.check(&1).is_allowed());
        (2..=KEYS).for_each(|key| drop(limiter.acquire(&key, 1).unwrap()));
        limiter.set_tiers(tiers(5)).unwrap();
    });
    let (held, stats) = (held.bytes_current as usize, kept.unwrap().stats());
    assert!(held <= 300 * KEYS as usize, "{} bytes each", held / KEYS as usize);
    assert!((held * 9 / 10..=held).contains(&stats[0].1.bytes), "{stats:?} of {held}");
}

#[cfg(feature = "tiers")]
#[test]
fn a_check_in_tiers_allocates_nothing() {
    let mut tiers = dripgate::Tiers::new("free", "1/y".parse::<Policy>().unwrap());
    tiers.assign_policy("bob", "2/y".parse().unwrap());
    let limiter = dripgate::TieredLimiter::<str>::new(tiers).unwrap();
    let allocations = measure(|| {
        assert!(limiter.check("bob").is_allowed());
        assert!(limiter.in_tier("free").check("carol").is_allowed());
    });
    assert_eq!(allocations.count_total, 0);
}

#[test]
fn later_calls_free_what_was_kept_for_cancelled_turns() {
    for has_receipts in [false, true] {
        let clock = ManualClock::new();
        let limiter = Limiter::<u64>::builder("1/s".parse().unwrap()).clock(clock.clone());
        let limiter = limiter.max_keys(KEYS as usize).build().unwrap();
        let held = measure(|| {
            for key in 0..KEYS {
                assert!(limiter.check(&key).is_allowed());
                let [first, _second] = [(); 2].map(|()| limiter.reserve(&key, 1).unwrap());
                first.cancel();
            }
            clock.advance(Duration::from_secs(5));
            for key in 0..1_000 {
                match has_receipts {
                    true => drop(limiter.acquire(&key, 1).unwrap()),
                    false => assert!(limiter.check(&key).is_allowed()),
                }
            }
        });
        assert!(held.bytes_max > 500 * KEYS && held.bytes_current < 1_000_000, "{held:?}");
    }
}

#[test]
fn no_call_allocates_under_a_policy_that_has_been_seen() {
    let policies: Vec<Policy> = POLICIES.iter().map(|text| text.parse().unwrap()).collect();
    let limiter = Limiter::<u64>::builder(policies[0]).max_keys(1_000).build().unwrap();
    let (direct, seats) = (DirectLimiter::new(policies[0]), InFlight::<u64>::new(1));
    let rates = (1..=3_000).map(|count| format!("{count}/h").parse().unwrap());
    let policies: Vec<Policy> = policies.into_iter().chain(rates).collect();
    let call_all = || {
        for (key, policy) in (0..100).cycle().zip(&policies) {
            let (limits, direct) = (limiter.under(*policy), direct.under(*policy));
            let decisions =
                [limits.check(&key), limits.peek(&key), limits.charge(&key, 2), direct.check()];
            _ = std::hint::black_box((decisions, seats.under(key + 1).try_enter(&key).is_ok()));
            limits.credit(&key, 1);
        }
    };
    call_all();
    assert_eq!(measure(call_all).count_total, 0);

    let others = ["3/min burst 77", "fixed-window 2/min"].map(|text| text.parse().unwrap());
    let other_limits = measure(|| {
        assert!(others.iter().all(|policy| limiter.under(*policy).check(&500).is_allowed()));
    });
    assert_eq!(other_limits.count_total, 0);
}

#[test]
fn a_known_keys_call_allocates_nothing_while_the_table_grows() {
    let limiter = Limiter::<u64>::new("1000000/y".parse().unwrap());
    for key in 0..KEYS {
        assert!(limiter.check(&key).is_allowed());
        assert_eq!(measure(|| assert!(limiter.check(&(key / 2)).is_allowed())).count_total, 0);
    }
}

#[test]
fn a_limiter_with_one_key_takes_at_most_16_kb() {
    for text in POLICIES.iter().chain(&["sliding-log 3/min"]) {
        let (policy, mut limiters) = (text.parse().unwrap(), Vec::with_capacity(1_000));
        let held = measure(|| {
            limiters.extend((0..1_000).map(|_| Limiter::<u64>::new(policy)));
            limiters.iter().for_each(|limiter| _ = limiter.check(&1));
        });
        let each = held.bytes_current as usize / 1_000;
        assert!(each <= 16_000, "{text}: {each}");
        assert!((each * 3 / 4..=each).contains(&limiters[0].stats().bytes), "{text}: {each}");
    }
    let mut kept = None;
    let held = measure(|| kept = Some(InFlight::<u64>::new(1).try_enter(&1)));
    assert!(held.bytes_current <= 16_000, "{held:?}");
}

#[cfg(feature = "tiers")]
#[test]
fn a_tier_starts_at_16_kb_or_less() {
    let mut tiers = dripgate::Tiers::<u64>::new("free", "1/y".parse::<Policy>().unwrap());
    (1..10).for_each(|tier| _ = tiers.set_tier_policy(tier.to_string(), "2/y".parse().unwrap()));
    let mut kept = None;
    let held =
        measure(|| _ = kept.insert(dripgate::TieredLimiter::<u64>::new(tiers).unwrap()).check(&1));
    assert!(held.bytes_current <= 10 * 16_000, "{held:?}");
}

#[cfg(feature = "tiers")]
#[test]
fn assigning_a_key_allocates_as_much_however_many_are_listed() {
    let allocations = [1_000, 100_000].map(|listed| {
        let mut tiers = dripgate::Tiers::new("free", "1/y".parse::<Policy>().unwrap());
        tiers.set_tier_policy("pro", "9/y".parse().unwrap());
        (0..listed).for_each(|key| _ = tiers.assign(key.to_string(), "pro"));
        let limiter = dripgate::TieredLimiter::<str>::new(tiers).unwrap();
        let assigned = measure(|| {
            limiter.update_tiers(|tiers| _ = tiers.assign("new", "pro")).unwrap();
            limiter.update_tiers(|tiers| _ = tiers.unassign("7")).unwrap();
        });
        assert_eq!(["new", "7", "8"].map(|key| limiter.peek(key).limit()), [9, 1, 9]);
        (assigned.count_total, assigned.bytes_total)
    });
    assert!(allocations[0] == allocations[1] && allocations[0].0 < 100, "{allocations:?}");
}
