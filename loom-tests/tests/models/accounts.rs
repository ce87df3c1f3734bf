//! Waiters and receipts, whose flag must send every racing call to their account (P4).

use crate::race::Race;
use crate::world::Answer::{Admitted, Done, Limited, SavedUsage, Used};
use crate::world::Call::*;
use crate::world::{KEY, OTHER};

#[test]
fn a_waiter_gives_up_while_a_charge_lands() {
    Race::under("1/min burst 3")
        .before(&[Check(KEY, 2), Queue(KEY, 3)])
        .thread(&[GiveUp])
        .thread(&[Charge(KEY, 1), Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

/// The check and the waiter cannot both have the new burst.
#[test]
fn a_reset_races_a_waiter_and_a_check() {
    Race::under("1/min burst 3")
        .before(&[Check(KEY, 3), Queue(KEY, 3)])
        .thread(&[Reset(KEY)])
        .thread(&[Check(KEY, 3)])
        .after(&[Collect, Peek(KEY)])
        .with_stale_values(None)
        .holds(|answers, _| match answers {
            [Done, Admitted, Limited(180), SavedUsage(0, 180)] => {}
            [Done, Limited(_), Admitted, SavedUsage(0, 180)] => {}
            _ => panic!("{answers:?}"),
        });
}

/// The check either comes first, or leaves the waiter its turn.
#[test]
fn a_check_races_a_waiter_that_joins() {
    for policy in ["3/min", "fixed-window 3/min", "sliding-counter 3/min", "sliding-log 3/min"] {
        Race::under(policy)
            .before(&[Check(KEY, 2)])
            .thread(&[Join(KEY, 3), Advance(20), Check(KEY, 1)])
            .thread(&[Check(KEY, 1)])
            .after(&[Advance(100), Collect, Peek(KEY)])
            .with_stale_values(Some(1))
            .must_be_serializable();
    }
}

/// Whichever window the check counts in, the waiter has the next one.
#[test]
fn a_check_races_the_window_that_a_waiter_needs() {
    Race::under("fixed-window 3/min")
        .before(&[Check(KEY, 2), Join(KEY, 3), Advance(59)])
        .thread(&[Check(KEY, 1)])
        .thread(&[Advance(1)])
        .after(&[Collect])
        .holds(|answers, _| assert_eq!(answers[2], Admitted));
}

#[test]
fn a_credit_races_a_waiter_that_joins() {
    for policy in ["3/min", "fixed-window 3/min", "sliding-log 3/min"] {
        Race::under(policy)
            .before(&[Check(KEY, 2)])
            .thread(&[Join(KEY, 2)])
            .thread(&[Credit(KEY, 2)])
            .after(&[Collect, Usage(KEY)])
            .holds(|answers, _| match answers {
                [Admitted, Done, Done, Used(2)] | [Done, Done, Admitted, Used(2)] => {}
                _ => panic!("{answers:?}"),
            });
    }
}

/// The refund is exact only if the account has heard of the check.
#[test]
fn a_check_races_the_first_receipt() {
    Race::under("1/min burst 10")
        .before(&[Check(KEY, 1)])
        .thread(&[Acquire(KEY, 4), Check(KEY, 2)])
        .thread(&[Check(KEY, 3)])
        .after(&[Advance(120), Refund, Peek(KEY)])
        .must_be_serializable();
}

#[test]
fn a_first_check_races_the_first_receipt() {
    Race::under("1/min burst 5")
        .thread(&[Acquire(KEY, 3)])
        .thread(&[Check(KEY, 3)])
        .after(&[Peek(KEY), CountKeys])
        .must_be_serializable();
}

/// The call sees the flag, and then finds the account closed. It must leave no flag behind, which
/// would keep the slot from the four newcomers, and keep a reset from ever ending.
#[test]
fn a_call_races_the_last_receipt() {
    for policy in ["3/min", "fixed-window 3/min"] {
        for call in [Credit(KEY, 1), Charge(KEY, 1), Reset(KEY)] {
            Race::under(policy)
                .before(&[Check(KEY, 1), Acquire(KEY, 1), Check(KEY, 1)])
                .thread(&[Refund])
                .thread(&[call])
                .after(&[Advance(120), Check(2, 1), Check(3, 1), Check(4, 1), Check(5, 1)])
                .holds(|answers, _| assert_eq!(answers[3..], [Admitted; 4]));
        }
    }
}

#[test]
fn a_receipt_keeps_its_slot_from_a_newcomer() {
    Race::under("1/min burst 3")
        .with_one_slot(dripgate_loom::WhenFull::EvictLeastUsed)
        .before(&[Check(KEY, 1)])
        .thread(&[Acquire(KEY, 2)])
        .thread(&[Check(OTHER, 1)])
        .after(&[Usage(KEY)])
        .with_stale_values(Some(1))
        .holds(|answers, _| assert!(matches!(answers, [Done, _, Used(2..=3)]), "{answers:?}"));
}
