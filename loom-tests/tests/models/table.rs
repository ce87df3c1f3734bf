//! Charging, inserting, reusing and evicting slots.

use dripgate_loom::WhenFull::{EvictLeastUsed, Refuse};

use crate::race::Race;
use crate::world::Answer::{Admitted, Done, Keys, Limited, SavedUsage, Used};
use crate::world::Call::*;
use crate::world::{KEY, OTHER};

#[test]
fn two_threads_on_a_known_key() {
    Race::under("1/min burst 4")
        .before(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1), Check(KEY, 1)])
        .thread(&[Check(KEY, 2), Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .preemptions(3)
        .must_be_serializable();
}

#[test]
fn three_threads_on_a_known_key() {
    Race::under("1/min burst 3")
        .before(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

#[test]
fn first_calls_pick_the_same_unused_slot() {
    Race::under("1/min burst 3")
        .thread(&[Check(KEY, 2)])
        .thread(&[Check(KEY, 2)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

#[test]
fn three_first_calls() {
    Race::under("1/min burst 2")
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .with_stale_values(None)
        .must_be_serializable();
}

#[test]
fn first_calls_of_two_keys_want_one_slot() {
    Race::under("1/min burst 3")
        .with_one_slot(Refuse)
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(OTHER, 2)])
        .after(&[Peek(KEY), Peek(OTHER)])
        .must_be_serializable();
}

#[test]
fn a_duplicate_comes_and_goes_during_an_insert() {
    Race::under("1/min")
        .with_one_slot(Refuse)
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1), Advance(60), Check(OTHER, 1), Reset(OTHER)])
        .after(&[Check(KEY, 1)])
        .with_stale_values(None)
        .must_be_serializable();
}

#[test]
fn a_first_call_may_evict_but_not_its_duplicate() {
    Race::under("1/min")
        .with_one_slot(EvictLeastUsed)
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .with_stale_values(Some(1))
        .must_be_serializable();
}

#[test]
fn an_insert_stalls_while_its_slot_is_reused() {
    Race::under("1/min burst 3")
        .with_one_slot(Refuse)
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1), Reset(KEY), Check(OTHER, 1)])
        .after(&[Peek(KEY), Peek(OTHER)])
        .with_stale_values(None)
        .must_be_serializable();
}

#[test]
fn a_charge_races_reuse_of_a_recovered_slot() {
    Race::under("1/min burst 3")
        .with_one_slot(Refuse)
        .before(&[Check(KEY, 1), Advance(60)])
        .thread(&[Check(KEY, 2)])
        .thread(&[Check(OTHER, 1)])
        .after(&[Peek(KEY), Peek(OTHER)])
        .must_be_serializable();
}

/// The slot's next key has the very same state.
#[test]
fn a_charge_races_reuse_by_a_lookalike() {
    Race::under("1/min burst 3")
        .with_one_slot(Refuse)
        .before(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .thread(&[Reset(KEY), Check(OTHER, 1)])
        .after(&[Peek(KEY), Peek(OTHER)])
        .with_stale_values(Some(1))
        .must_be_serializable();
}

#[test]
fn a_refusal_races_reuse() {
    Race::under("1/min burst 2")
        .with_one_slot(Refuse)
        .before(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .thread(&[Advance(60), Check(OTHER, 2)])
        .must_be_serializable();
}

/// Evictions are outside the promise of an order, but every one is counted and no cost strays.
#[test]
fn an_eviction_races_a_charge() {
    Race::under("1/min burst 10")
        .with_one_slot(EvictLeastUsed)
        .before(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 2)])
        .thread(&[Check(OTHER, 4)])
        .after(&[Peek(KEY), Peek(OTHER)])
        .holds(|answers, world| {
            let [Admitted, Admitted, SavedUsage(key, _), SavedUsage(other, _)] = *answers else {
                panic!("{answers:?}");
            };
            assert!([7, 8, 10].contains(&key) && [6, 10].contains(&other), "{answers:?}");
            let forgotten = u64::from(key != 7) + u64::from(other != 6);
            assert!(world.keyed().stats().early_evictions >= forgotten.max(1), "{answers:?}");
        });
}

#[test]
fn threads_hold_different_clock_readings() {
    Race::under("1/min burst 2")
        .before(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .thread(&[Advance(600), Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

/// One takes the slot that has never been used, while the other has already seen it taken.
#[test]
fn first_calls_race_a_neighbour_for_the_unused_slots() {
    Race::under("1/min burst 3")
        .thread(&[Check(KEY, 2)])
        .thread(&[Check(0, 1), Check(KEY, 2)])
        .after(&[Peek(KEY), Peek(0), CountKeys])
        .must_be_serializable();
}

/// One goes past the full home bucket, and the other finds a slot there.
#[test]
fn first_calls_pick_different_slots() {
    Race::under("1/min burst 3")
        .before(&[Check(0, 1), Check(OTHER, 1)])
        .thread(&[Check(KEY, 2)])
        .thread(&[Reset(OTHER), Check(KEY, 2)])
        .after(&[Peek(KEY), CountKeys])
        .must_be_serializable();
}

/// The slot that one thread has claimed goes to another key, and is then claimed again for the same key.
#[test]
fn an_insert_stalls_while_its_key_comes_and_goes() {
    Race::under("1/min")
        .with_one_slot(Refuse)
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1), Advance(60), Check(OTHER, 1), Reset(OTHER), Check(KEY, 1)])
        .after(&[Peek(KEY), CountKeys])
        .with_stale_values(Some(1))
        .must_be_serializable();
}

#[test]
fn a_key_past_its_home_is_found_while_a_neighbour_leaves() {
    Race::under("1/min burst 3")
        .before(&[Check(0, 1), Check(OTHER, 1), Check(KEY, 2), Check(3, 1)])
        .thread(&[Reset(OTHER), Reset(3)])
        .thread(&[Check(KEY, 2), Check(KEY, 1)])
        .after(&[Usage(KEY), CountKeys])
        .must_give(&[Done, Done, Limited(60), Admitted, Used(3), Keys(2)]);
}
