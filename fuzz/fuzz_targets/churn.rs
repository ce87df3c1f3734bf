//! Many keys through the smallest table. Under `Refuse`, each is answered as if it had a limiter of
//! its own, or is turned away without a charge. Under eviction, none is charged for another.

#![no_main]

use std::collections::HashMap;
use std::time::Duration;

use dripgate::{Limiter, ManualClock, Outcome, Policy, WhenFull};
use libfuzzer_sys::fuzz_target;

const POLICIES: [&str; 7] = [
    "token-bucket 3/10s burst 5",
    "gcra 1/7s burst 2",
    "leaky-bucket 2/5s queue 4",
    "fixed-window 4/10s",
    "fixed-window 4/10s from-first",
    "sliding-counter 4/10s",
    "sliding-log 4/10s",
];
/// Four times the slots.
const KEYS: u8 = 64;

fuzz_target!(|input: &[u8]| {
    let Some((&setup, steps)) = input.split_first() else { return };
    let policy: Policy = POLICIES[usize::from(setup / 2) % POLICIES.len()].parse().unwrap();
    let when_full = [WhenFull::Refuse, WhenFull::EvictLeastUsed][usize::from(setup % 2)];
    let clock = ManualClock::new();
    let builder = Limiter::<u8>::builder(policy).max_keys(4).max_log_entries(24);
    let limiter = builder.when_full(when_full).clock(clock.clone()).build().unwrap();
    // All round to the same nanosecond only if they count from one instant. So they are built now,
    // and keyed, since resetting a `DirectLimiter` starts its count anew.
    let alone = || Limiter::<u8>::builder(policy).max_keys(1).clock(clock.clone()).build().unwrap();
    let own: HashMap<_, _> = (0..KEYS).map(|key| (key, alone())).collect();

    let mut turned_away = 0;
    for &[key, action, pause] in steps.as_chunks().0 {
        clock.advance(Duration::from_millis(u64::from(pause.saturating_sub(128)).pow(2)));
        let (key, cost) = (key % KEYS, u64::from(action % 6));
        if action >= 250 {
            limiter.reset(&key);
            own[&key].reset(&key);
            continue;
        }
        let decision = limiter.check_n(&key, cost);
        if decision.outcome() == Outcome::TableFull {
            assert_eq!(decision.retry_after(), None);
            turned_away += 1;
        } else if when_full == WhenFull::Refuse || limiter.stats().early_evictions == 0 {
            assert_eq!(decision, own[&key].check_n(&key, cost));
        } else if decision.is_allowed() {
            let _ = own[&key].charge(&key, cost);
        } else if !policy.to_string().ends_with("from-first") {
            // An evicted key's own window may open at another time, so that one is left out.
            assert!(!own[&key].peek_n(&key, cost).is_allowed(), "key {key} paid for another");
        }
    }
    let stats = limiter.stats();
    assert_eq!(stats.table_full_refusals, turned_away);
    assert!(when_full != WhenFull::Refuse || stats.early_evictions == 0);
});
