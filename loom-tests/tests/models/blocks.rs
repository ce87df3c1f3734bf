//! Blocks, racing checks, waiters and one another.

use crate::race::Race;
use crate::world::Answer::{Admitted, Blocked, Done, Limited, Used};
use crate::world::Call::*;
use crate::world::{KEY, OTHER};

#[test]
fn the_first_block_races_a_check() {
    Race::under("1/min burst 3")
        .before(&[Check(KEY, 1)])
        .thread(&[Block(KEY, 600), Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .after(&[Unblock(KEY), Usage(KEY)])
        .holds(|answers, _| match answers {
            [Done, Blocked(600), Admitted, Done, Used(2)] => {}
            [Done, Blocked(600), Blocked(600), Done, Used(1)] => {}
            _ => panic!("{answers:?}"),
        });
}

#[test]
fn the_first_block_races_a_change_of_policy() {
    Race::under("1/min burst 3")
        .before(&[Check(KEY, 1)])
        .thread(&[Block(KEY, 600)])
        .thread(&[SetPolicy("1/min burst 5")])
        .after(&[Check(KEY, 1), Unblock(KEY), Peek(KEY)])
        .must_be_serializable();
}

#[test]
fn two_blocks_leave_the_longer() {
    Race::under("1/min")
        .with_stale_values(Some(1))
        .before(&[Block(OTHER, 600)])
        .thread(&[Block(KEY, 600)])
        .thread(&[Block(KEY, 60)])
        .after(&[Check(KEY, 1), Unblock(KEY), Check(KEY, 1)])
        .holds(|answers, _| assert_eq!(answers, [Done, Done, Blocked(600), Done, Admitted]));
}

#[test]
fn a_block_past_its_home_holds_while_a_neighbour_is_lifted() {
    Race::under("1/min burst 3")
        .with_stale_values(Some(1))
        .before(&[Check(KEY, 1), Block(0, 600), Block(OTHER, 600), Block(KEY, 600)])
        .thread(&[Unblock(OTHER)])
        .thread(&[Check(KEY, 1)])
        .must_give(&[Done, Blocked(600)]);
}

/// The second thread can put the old level back as the latest, after the key's block is in the new.
#[test]
fn a_block_holds_while_its_table_grows() {
    Race::under("1/min burst 3")
        .growing_from(&[KEY])
        .with_stale_values(None)
        .before(&[Block(0, 600), Block(5, 600)])
        .thread(&[Block(OTHER, 600), Block(KEY, 600), Check(KEY, 1)])
        .thread(&[Block(6, 600)])
        .must_give(&[Done, Done, Blocked(600), Done]);
}

#[test]
fn one_of_two_refusals_starts_the_block() {
    Race::under("1/min")
        .with_stale_values(Some(1))
        .blocking_when_limited(600)
        .before(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 1)])
        .holds(|answers, _| match answers {
            [Limited(600), Blocked(600)] | [Blocked(600), Limited(600)] => {}
            _ => panic!("{answers:?}"),
        });
}

/// The key is blocked throughout, though never by the block that the check first saw.
#[test]
fn a_block_is_extended_as_it_runs_out() {
    Race::under("1/min")
        .before(&[Block(KEY, 60)])
        .thread(&[Block(KEY, 600), Advance(60)])
        .thread(&[Check(KEY, 1)])
        .holds(|answers, _| assert!(matches!(answers, [Done, Done, Blocked(_)]), "{answers:?}"));
}

#[test]
fn a_waiters_turn_comes_as_a_block_is_set() {
    Race::under("1/min")
        // The other key's block allocates the table, whose publication loom cannot see.
        .before(&[Block(OTHER, 600), Check(KEY, 1), Queue(KEY, 1), Advance(60)])
        .thread(&[Block(KEY, 600)])
        .thread(&[Charge(KEY, 0)])
        .after(&[Collect, Unblock(KEY), Peek(KEY)])
        .with_stale_values(None)
        .must_be_serializable();
}
