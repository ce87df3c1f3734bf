//! A change of policy racing checks, inserts and refunds.

use crate::race::Race;
use crate::world::Call::*;
use crate::world::KEY;

#[test]
fn a_check_races_a_change() {
    for (from, to) in [("2/min", "3/h"), ("fixed-window 2/min", "fixed-window 300/min")] {
        Race::under(from)
            .before(&[Check(KEY, 1), Advance(6)])
            .thread(&[SetPolicy(to)])
            .thread(&[Check(KEY, 1), Check(KEY, 1)])
            .after(&[Peek(KEY)])
            .must_be_serializable();
    }
}

#[test]
fn a_first_call_races_a_change() {
    Race::under("2/min")
        .thread(&[SetPolicy("3/h")])
        .thread(&[Check(KEY, 2)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

/// Whoever fixes the switch time, no refill is counted at both rates or at neither.
#[test]
fn the_clock_moves_during_a_change() {
    Race::under("2/min")
        .before(&[Check(KEY, 2)])
        .thread(&[SetPolicy("2/h")])
        .thread(&[Advance(30), Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

/// The key's state comes out of both changes as it went in, which a late CAS must still notice.
#[test]
fn a_check_stalls_through_two_changes() {
    Race::under("2/min")
        .before(&[Check(KEY, 1)])
        .thread(&[SetPolicy("3/h"), SetPolicy("2/min burst 1")])
        .thread(&[Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .with_stale_values(None)
        .must_be_serializable();
}

#[test]
fn a_refund_races_a_change() {
    Race::under("3/min")
        .before(&[Acquire(KEY, 2), Check(KEY, 1)])
        .thread(&[SetPolicy("4/h")])
        .thread(&[Refund])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

#[test]
fn a_check_races_a_change_of_algorithm() {
    Race::under("2/min")
        .before(&[Check(KEY, 1)])
        .thread(&[ReplacePolicy("fixed-window 3/h")])
        .thread(&[Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .with_stale_values(Some(1))
        .must_be_serializable();
}
