//! Calls racing the move to a larger level (G1 to G4). A key's number says where its home is.

use crate::race::Race;
use crate::world::Answer::{Admitted, Keys, Limited, Used};
use crate::world::Call::*;
use crate::world::{KEY, OTHER};

/// Both slots of the first level are in debt, so a call of `OTHER` starts the move.
fn first_move(neighbour: u64) -> Race {
    let race = Race::under("1/min burst 4").growing_from(&[KEY, neighbour]);
    race.thread(&[Check(OTHER, 1)]).with_stale_values(Some(1))
}

#[test]
fn a_charge_races_a_move() {
    first_move(5)
        .thread(&[Check(KEY, 2), Check(KEY, 2)])
        .after(&[Usage(KEY), Usage(OTHER), CountKeys])
        .must_give(&[Admitted, Admitted, Limited(60), Used(3), Used(1), Keys(3)]);
}

#[test]
fn a_peek_races_a_move() {
    first_move(5).thread(&[Peek(KEY), Peek(5)]).must_be_serializable();
}

#[test]
fn two_first_calls_start_one_move() {
    first_move(5)
        .thread(&[Check(OTHER, 4)])
        .after(&[Peek(KEY), Peek(OTHER), CountKeys])
        .must_be_serializable();
}

#[test]
fn an_insert_into_an_unused_slot_races_a_move() {
    Race::under("1/min burst 4")
        .growing_from(&[5])
        .thread(&[Check(KEY, 3)])
        .thread(&[Check(OTHER, 1), Check(KEY, 3)])
        .after(&[Peek(KEY), Peek(OTHER), CountKeys])
        .with_stale_values(Some(1))
        .must_be_serializable();
}

#[test]
fn a_late_copy_finds_an_unused_slot() {
    first_move(5).thread(&[Reset(KEY)]).after(&[Peek(KEY), CountKeys]).must_be_serializable();
}

/// Both keys are copied to one bucket, so the late copy has to claim the tombstone.
#[test]
fn a_late_copy_finds_a_tombstone() {
    first_move(0).thread(&[Reset(KEY)]).after(&[Peek(KEY), CountKeys]).must_be_serializable();
}

#[test]
fn a_late_copy_races_the_keys_return() {
    first_move(0)
        .thread(&[Reset(KEY), Check(KEY, 3)])
        .after(&[Peek(KEY), CountKeys])
        .with_stale_values(None)
        .must_be_serializable();
}

#[test]
fn a_refund_races_a_move() {
    first_move(5)
        .before(&[Acquire(KEY, 2)])
        .thread(&[Refund, Check(KEY, 3)])
        .after(&[Peek(KEY), CountKeys])
        .must_be_serializable();
}

#[test]
fn a_change_of_policy_races_a_move() {
    first_move(5)
        .thread(&[SetPolicy("1/h burst 4"), SetPolicy("1/s burst 4")])
        .after(&[Peek(KEY), Peek(5), Usage(OTHER), CountKeys])
        .preemptions(1)
        .with_stale_values(None)
        .must_be_serializable();
}

/// `KEY` lies in the second bucket of the second level, and key 3 starts the move to the third.
#[test]
fn a_key_past_its_home_is_charged_during_a_move() {
    Race::under("1/min burst 4")
        .growing_from(&[0, OTHER, KEY])
        .thread(&[Check(3, 1)])
        .thread(&[Check(KEY, 2)])
        .after(&[Usage(KEY), CountKeys])
        .with_stale_values(Some(1))
        .holds(|answers, _| assert_eq!(answers[2..], [Used(3), Keys(4)]));
}

/// One call of `KEY` goes past its home in the second level. The other finds that level crowded, and
/// moves only the home bucket before it inserts the key in the third.
#[test]
fn an_insert_past_its_home_races_a_move() {
    Race::under("1/min burst 4")
        .growing_from(&[0, OTHER, 5])
        .before(&[Check(6, 1), Reset(5), Reset(6)])
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(6, 1), Check(KEY, 2)])
        .after(&[CountKeys, Usage(KEY)])
        .with_stale_values(Some(1))
        .holds(|answers, _| assert_eq!(answers[3..], [Keys(4), Used(3)]));
}

/// The first thread can stall in the first move until the second is over.
#[test]
fn a_mover_stalls_through_the_next_move() {
    first_move(0)
        .thread(&[Check(3, 1), Check(9, 1), Check(KEY, 2), Reset(0)])
        .after(&[Peek(KEY), Peek(0), Peek(OTHER), CountKeys])
        .with_stale_values(None)
        .must_be_serializable();
}
