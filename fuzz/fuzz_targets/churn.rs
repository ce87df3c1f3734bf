//! Many keys through the smallest table, or through one that grows, under policies and tiers that
//! change. Each key is answered as if it had a limiter of its own, or is turned away without a charge
//! by a table that cannot grow. Under eviction, none is charged for another.

#![no_main]

use std::collections::HashMap;
use std::time::Duration;

use dripgate::{
    Decision, Limiter, ManualClock, Outcome, Policy, Stats, Tier, TieredLimiter, Tiers, WhenFull,
};
use libfuzzer_sys::fuzz_target;

const OWN_POLICIES: [&str; 7] = [
    "token-bucket 3/10s burst 5",
    "gcra 1/7s burst 2",
    "leaky-bucket 2/5s queue 4",
    "fixed-window 4/10s",
    "fixed-window 4/10s from-first",
    "sliding-counter 4/10s",
    "sliding-log 4/10s",
];
/// More than there are ids for. A token of each is a whole number of nanoseconds, so no answer
/// depends on when a limiter first saw the policy.
const OTHER_POLICIES: [&str; 10] = [
    "1/s burst 3",
    "4/10s",
    "5/min",
    "gcra 1/4s burst 6",
    "leaky-bucket 1/2s queue 3",
    "fixed-window 2/10s",
    "fixed-window 9/10s",
    "sliding-counter 9/10s",
    "sliding-log 3/10s",
    "unlimited",
];
const TIERS: [&str; 2] = ["free", "pro"];
/// Eight times the slots of the smallest table, so one that grows doubles three times or more.
const KEYS: u8 = 64;
const MAX_KEYS: usize = 4;
const MAX_LOG_ENTRIES: usize = 24;

fn pick(texts: &[&str], number: u8) -> Policy {
    texts[usize::from(number) % texts.len()].parse().unwrap()
}

#[derive(Clone, Copy)]
struct Setup {
    policy: Policy,
    has_tiers: bool,
    grows: bool,
    when_full: WhenFull,
}

enum Subject {
    Keyed(Limiter<u8>),
    Tiered(TieredLimiter<u8>),
}

/// A call that both kinds of limiter have.
macro_rules! either {
    ($subject:expr, $($call:tt)*) => {
        match $subject {
            Subject::Keyed(limiter) => limiter.$($call)*,
            Subject::Tiered(limiter) => limiter.$($call)*,
        }
    };
}

impl Subject {
    fn new(Setup { policy, has_tiers, grows, when_full }: Setup, clock: &ManualClock) -> Self {
        if has_tiers {
            let tier = |policy| match Tier::new(policy).when_full(when_full) {
                tier if grows => tier,
                tier => tier.max_keys(MAX_KEYS).max_log_entries(MAX_LOG_ENTRIES),
            };
            let mut tiers = Tiers::new(TIERS[0], tier(policy));
            tiers.set_tier(TIERS[1], tier(pick(&OTHER_POLICIES, 0)));
            return Self::Tiered(
                TieredLimiter::builder(tiers).clock(clock.clone()).build().unwrap(),
            );
        }
        let builder = match Limiter::builder(policy).when_full(when_full) {
            builder if grows => builder,
            builder => builder.max_keys(MAX_KEYS).max_log_entries(MAX_LOG_ENTRIES),
        };
        Self::Keyed(builder.clock(clock.clone()).build().unwrap())
    }

    /// A check under a policy or in a tier that comes with the call.
    fn check_under(&self, choice: u8, key: u8, cost: u64) -> Decision {
        match self {
            Self::Keyed(limiter) => {
                limiter.under(pick(&OTHER_POLICIES, choice)).check_n(&key, cost)
            }
            Self::Tiered(limiter) => {
                limiter.in_tier(TIERS[usize::from(choice % 2)]).check_n(&key, cost)
            }
        }
    }

    /// Changes the limiter's or a tier's policy. False if usage could not carry over.
    fn change_policy(&self, choice: u8) -> bool {
        // Not to `unlimited`. A debt then keeps its rate if there is an id for that, and otherwise
        // takes the next bucket's, so limiters that have seen different policies can differ.
        let [limits @ .., _] = &OTHER_POLICIES;
        let (policy, tier) = (pick(limits, choice / 2), TIERS[usize::from(choice % 2)]);
        match self {
            Self::Keyed(limiter) => limiter.set_policy(policy),
            Self::Tiered(limiter) => {
                limiter.update_tiers(|it| _ = it.set_tier_policy(tier, policy))
            }
        }
        .is_ok()
    }

    fn assign(&self, choice: u8, key: u8) {
        let Self::Tiered(limiter) = self else { return };
        let edit = |tiers: &mut Tiers<u8>| match choice % 4 {
            0 => _ = tiers.unassign(key),
            1 => _ = tiers.assign_policy(key, pick(&OTHER_POLICIES, choice / 4)),
            tier => _ = tiers.assign(key, TIERS[usize::from(tier % 2)]),
        };
        limiter.update_tiers(edit).unwrap();
    }

    fn total(&self, figure: fn(&Stats) -> u64) -> u64 {
        match self {
            Self::Keyed(limiter) => figure(&limiter.stats()),
            Self::Tiered(limiter) => limiter.stats().iter().map(|(_, stats)| figure(stats)).sum(),
        }
    }
}

fuzz_target!(|input: &[u8]| {
    let Some((&choice, steps)) = input.split_first() else { return };
    let evicts = choice & 1 != 0;
    let setup = Setup {
        policy: pick(&OWN_POLICIES, choice >> 3),
        has_tiers: choice & 4 != 0,
        grows: choice & 2 != 0,
        when_full: if evicts { WhenFull::EvictLeastUsed } else { WhenFull::Refuse },
    };
    let (clock, steps) = (ManualClock::new(), steps.as_chunks::<4>().0);
    let limiter = Subject::new(setup, &clock);
    // All round to the same nanosecond only if they count from one instant, so they are built now.
    let mut own = HashMap::new();
    for [key, ..] in steps {
        let alone = || Subject::new(Setup { grows: true, ..setup }, &clock);
        own.entry(key % KEYS).or_insert_with(alone);
    }

    // An evicted key's own window may open at another time, and its debt may have another rate.
    let mut is_comparable = !setup.policy.to_string().ends_with("from-first");
    let mut turned_away = 0;
    for &[key, action, choice, pause] in steps {
        clock.advance(Duration::from_millis(u64::from(pause.saturating_sub(128)).pow(2)));
        let (key, cost) = (key % KEYS, u64::from(action % 6));
        let both = [&limiter, &own[&key]];
        is_comparable &= !(128..250).contains(&action);
        let check = |subject: &Subject| match action {
            ..128 => either!(subject, check_n(&key, cost)),
            _ => subject.check_under(choice, key, cost),
        };
        match action {
            250.. => both.iter().for_each(|it| either!(it, reset(&key))),
            240.. => {
                let is_changed = limiter.change_policy(choice);
                assert!(own.values().all(|it| it.change_policy(choice) == is_changed));
            }
            216.. => both.iter().for_each(|it| it.assign(choice, key)),
            _ => {
                let decision = check(&limiter);
                if decision.outcome() == Outcome::TableFull {
                    assert!(!setup.grows && decision.retry_after().is_none());
                    turned_away += 1;
                } else if !evicts || limiter.total(|stats| stats.early_evictions) == 0 {
                    assert_eq!(decision, check(&own[&key]));
                } else if decision.is_allowed() {
                    let _ = either!(&own[&key], charge(&key, cost));
                } else if is_comparable {
                    let alone = either!(&own[&key], peek_n(&key, cost));
                    assert!(!alone.is_allowed(), "key {key} paid for another");
                }
            }
        }
    }
    assert_eq!(limiter.total(|stats| stats.table_full_refusals), turned_away);
    let evictions = limiter.total(|stats| stats.early_evictions);
    assert!(evicts && !setup.grows || evictions == 0);
    if evictions == 0 {
        let in_debt = |subject: &Subject| subject.total(|stats| stats.keys_in_debt as u64);
        assert_eq!(in_debt(&limiter), own.values().map(in_debt).sum(), "a duplicate or a lost key");
    }
});
