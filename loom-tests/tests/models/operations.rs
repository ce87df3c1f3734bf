//! Windows, refunds and groups of limits, each racing a check.

use dripgate_loom::WhenFull::Refuse;

use crate::race::Race;
use crate::world::Answer::{Admitted, SavedUsage};
use crate::world::Call::*;
use crate::world::{KEY, OTHER};

#[test]
fn a_window_rolls_over() {
    for policy in [
        "fixed-window 3/min",
        "fixed-window 3/min from-first",
        "sliding-counter 3/min",
        "sliding-log 3/min",
    ] {
        Race::under(policy)
            .before(&[Check(KEY, 1), Advance(59)])
            .thread(&[Check(KEY, 2)])
            .thread(&[Advance(1), Check(KEY, 2)])
            .after(&[Peek(KEY)])
            .must_be_serializable();
    }
}

#[test]
fn a_refund_races_a_check() {
    for policy in ["3/min", "fixed-window 3/min", "sliding-counter 3/min", "sliding-log 3/min"] {
        Race::under(policy)
            .before(&[Acquire(KEY, 2)])
            .thread(&[Refund])
            .thread(&[Check(KEY, 1), Check(KEY, 2)])
            .after(&[Peek(KEY)])
            .must_be_serializable();
    }
}

#[test]
fn a_refund_races_the_next_window() {
    Race::under("fixed-window 3/min")
        .before(&[Acquire(KEY, 2)])
        .thread(&[Refund])
        .thread(&[Advance(60), Check(KEY, 2)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

#[test]
fn a_refund_races_reuse_by_the_same_key() {
    for (policy, recovery) in [("3/min", 40), ("fixed-window 3/min", 60)] {
        Race::under(policy)
            .with_one_slot(Refuse)
            .before(&[Acquire(KEY, 2)])
            .thread(&[Refund])
            .thread(&[Reset(KEY), Check(KEY, 2)])
            .after(&[Peek(KEY)])
            .holds(move |answers, _| assert_eq!(answers[2..], [Admitted, SavedUsage(1, recovery)]));
    }
}

#[test]
fn two_refunds_leave_a_later_charge_whole() {
    Race::under("1/min burst 10")
        .before(&[Acquire(KEY, 4), Acquire(KEY, 4)])
        .thread(&[Refund, Advance(180), Check(KEY, 2)])
        .thread(&[Refund])
        .after(&[Peek(KEY)])
        .holds(|answers, _| {
            assert!(matches!(answers, [.., Admitted, _, SavedUsage(7..=8, _)]), "{answers:?}");
        });
}

#[test]
fn a_group_rolls_back_when_its_last_limit_fills() {
    Race::under("1/min burst 3")
        .before(&[Check(KEY, 1)])
        .thread(&[CheckBoth(KEY)])
        .thread(&[CheckGlobal, Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

#[test]
fn two_groups_want_the_last_token() {
    Race::under("1/min burst 3")
        .before(&[Check(KEY, 1), Check(OTHER, 1)])
        .thread(&[CheckBoth(KEY)])
        .thread(&[CheckBoth(OTHER), CheckGlobal])
        .after(&[Peek(KEY), Peek(OTHER)])
        .must_be_serializable();
}
