//! Usage that passes from one policy to another, by a call or by a change (P1 to P3).

use crate::race::Race;
use crate::world::Answer::{Admitted, Done, Keys, Limited, Used};
use crate::world::Call::*;
use crate::world::{KEY, OTHER};

#[test]
fn calls_under_two_rates_share_one_debt() {
    let pairs = [("4/min", "5/h"), ("fixed-window 4/min", "fixed-window 300/min")];
    for (one, other) in pairs {
        Race::under("1/s")
            .before(&[Under(other, OTHER, 1), Under(one, KEY, 1)])
            .thread(&[Under(one, KEY, 1), Under(one, KEY, 2)])
            .thread(&[Under(other, KEY, 2), Under(other, KEY, 1)])
            .after(&[Under(one, KEY, 1), Under(other, KEY, 1), CountKeys])
            .must_be_serializable();
    }
}

#[test]
fn first_calls_bring_policies_that_have_not_been_seen() {
    for other in ["3/min", "3/h"] {
        Race::under("1/s burst 3")
            .thread(&[Under("3/min", KEY, 2)])
            .thread(&[Under(other, KEY, 2)])
            .after(&[Peek(KEY), CountKeys])
            .must_be_serializable();
    }
}

/// The last of these rates gets no id, so its key's account has to keep it.
#[test]
fn a_call_without_an_id_races_one_that_has_one() {
    Race::under("4/min")
        .before(&["5/min", "6/min", "7/min"].map(|policy| Under(policy, OTHER, 1)))
        .before(&[Check(KEY, 1)])
        .thread(&[Under("4/h", KEY, 2)])
        .thread(&[Check(KEY, 1), Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

#[test]
fn a_check_races_a_change() {
    for (from, to) in [("2/min", "3/h"), ("fixed-window 2/min", "fixed-window 300/min")] {
        Race::under(from)
            .before(&[Check(KEY, 1), Advance(6)])
            .thread(&[SetPolicy(to)])
            .thread(&[Check(KEY, 1), Check(KEY, 1)])
            .after(&[Peek(KEY)])
            .with_stale_values(Some(1))
            .must_be_serializable();
    }
}

/// An insert that the change has missed keeps the old rate until the key's next call.
#[test]
fn a_first_call_races_a_change() {
    Race::under("2/min")
        .thread(&[SetPolicy("3/h")])
        .thread(&[Check(KEY, 2)])
        .after(&[Usage(KEY), Check(KEY, 1), Check(KEY, 1)])
        .must_give(&[Done, Admitted, Used(2), Admitted, Limited(1200)]);
}

/// Whoever converts the key, no refill is counted at both rates or at neither.
#[test]
fn the_clock_moves_during_a_change() {
    Race::under("2/min")
        .before(&[Check(KEY, 2)])
        .thread(&[SetPolicy("2/h")])
        .thread(&[Advance(30), Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .with_stale_values(Some(1))
        .must_be_serializable();
}

/// The second change takes the id, the record and the cell that the first has given up. Each of
/// their words could be stale, which is too much to search.
fn two_changes() -> Race {
    Race::under("4/min").thread(&[SetPolicy("5/h"), SetPolicy("6/s")]).with_stale_values(None)
}

#[test]
fn a_check_stalls_while_its_id_is_reused() {
    two_changes()
        .before(&[Check(KEY, 1)])
        .thread(&[Check(KEY, 2)])
        .after(&[Usage(KEY)])
        .must_give(&[Done, Done, Admitted, Used(3)]);
}

#[test]
fn an_insert_stalls_while_its_id_is_reused() {
    two_changes().thread(&[Check(KEY, 2)]).after(&[Usage(KEY), CountKeys]).must_give(&[
        Done,
        Done,
        Admitted,
        Used(2),
        Keys(1),
    ]);
}

#[test]
fn a_conversion_stalls_while_its_id_is_reused() {
    two_changes()
        .before(&[Under("4/day", KEY, 1)])
        .thread(&[Check(KEY, 2)])
        .after(&[Usage(KEY)])
        .must_give(&[Done, Done, Admitted, Used(3)]);
}

#[test]
fn a_peek_stalls_while_its_id_is_reused() {
    two_changes().before(&[Check(KEY, 3)]).thread(&[Usage(KEY)]).must_give(&[Done, Done, Used(3)]);
}

/// Read under its id's next policy, the key's debt would be 270 tokens.
#[test]
fn a_record_is_read_while_its_id_is_reused() {
    two_changes()
        .before(&[Under("4/day", OTHER, 0), Check(KEY, 3)])
        .thread(&[Under("4/day", KEY, 1)])
        .after(&[Usage(KEY)])
        .must_give(&[Done, Done, Admitted, Used(4)]);
}

#[test]
fn an_insert_races_the_freeing_of_its_id() {
    Race::under("4/min")
        .thread(&[SetPolicy("5/h")])
        .thread(&[Check(KEY, 2)])
        .after(&[SetPolicy("6/s"), Usage(KEY)])
        .must_give(&[Done, Admitted, Done, Used(2)]);
}

#[test]
fn a_plan_is_read_while_its_cell_is_rewritten() {
    Race::under("2/min")
        .thread(&[SetPolicy("2/min burst 9"), SetPolicy("3/min")])
        .thread(&[ReadPolicy])
        .with_stale_values(Some(1))
        .must_be_serializable();
}

#[test]
fn a_refund_races_a_change() {
    Race::under("3/min")
        .before(&[Acquire(KEY, 2), Check(KEY, 1)])
        .thread(&[SetPolicy("4/h")])
        .thread(&[Refund])
        .after(&[Peek(KEY)])
        .with_stale_values(Some(1))
        .must_be_serializable();
}

#[test]
fn a_receipt_is_opened_while_its_id_is_reused() {
    two_changes()
        .before(&[Check(KEY, 1)])
        .thread(&[Acquire(KEY, 2)])
        .after(&[Usage(KEY), Refund, Usage(KEY)])
        .must_give(&[Done, Done, Done, Used(3), Done, Used(1)]);
}

/// The key is reset at one instant, and the policy changes at another.
#[test]
fn a_check_races_a_replacement() {
    for to in ["fixed-window 3/h", "3/h"] {
        Race::under("2/min")
            .before(&[Check(KEY, 1)])
            .thread(&[ReplacePolicy(to)])
            .thread(&[Check(KEY, 1)])
            .after(&[Usage(KEY)])
            .with_stale_values(Some(1))
            .holds(|answers, _| {
                assert!(matches!(answers, [Done, Admitted, Used(0..=1)]), "{answers:?}");
            });
    }
}
