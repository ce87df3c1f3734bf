//! Calls racing a change of tiers (D1, D2), and one another across the tiers' tables (T4).

use crate::race::Race;
use crate::world::Answer::{Admitted, Done, Keys, Limited, Used};
use crate::world::Call::*;
use crate::world::Edit::*;
use crate::world::{DEFAULT, KEY, OTHER};

const PRO: &str = "pro";

fn two_tiers() -> Race {
    Race::under("3/h").with_tiers(&[(PRO, "4/min")]).with_stale_values(Some(1))
}

#[test]
fn a_key_is_assigned_while_it_calls() {
    two_tiers()
        .before(&[Check(KEY, 1)])
        .thread(&[Update(&[Assign(KEY, PRO)]), Check(KEY, 2)])
        .thread(&[Check(KEY, 1), Check(KEY, 1)])
        .after(&[Usage(KEY), CountKeys])
        .with_stale_values(None)
        .holds(|answers, _| {
            let costs = [0, 2, 1, 1].into_iter().zip(answers);
            let admitted: u64 = costs.filter(|(_, it)| **it == Admitted).map(|it| it.0).sum();
            assert!((2..=3).contains(&admitted), "{answers:?}");
            assert_eq!(answers[4..], [Used(1 + admitted), Keys(1)]);
        });
}

#[test]
fn a_key_is_assigned_during_its_first_call() {
    two_tiers()
        .thread(&[Update(&[Assign(KEY, PRO)]), Check(KEY, 1)])
        .thread(&[Check(KEY, 2)])
        .after(&[Usage(KEY), CountKeys])
        .with_stale_values(None)
        .must_give(&[Done, Admitted, Admitted, Used(3), Keys(1)]);
}

#[test]
fn first_calls_come_to_different_tables() {
    two_tiers()
        .thread(&[InTier(DEFAULT, KEY, 3)])
        .thread(&[InTier(PRO, KEY, 3)])
        .after(&[Peek(KEY), CountKeys])
        .with_stale_values(Some(2))
        .must_be_serializable();
}

/// A key that has recovered leaves its slot for one in the caller's table.
#[test]
fn a_charge_races_a_move_to_another_table() {
    two_tiers()
        .before(&[Check(KEY, 1), Advance(3600)])
        .thread(&[Check(KEY, 3)])
        .thread(&[InTier(PRO, KEY, 3)])
        .after(&[Usage(KEY), CountKeys])
        .holds(|answers, _| match answers {
            [Admitted, Limited(_), Used(3), Keys(1)] | [Limited(_), Admitted, Used(3), Keys(1)] => {
            }
            _ => panic!("{answers:?}"),
        });
}

#[test]
fn a_key_is_looked_for_in_a_table_that_grows() {
    two_tiers()
        .growing_from(&[KEY, 5])
        .thread(&[Check(OTHER, 1)])
        .thread(&[InTier(PRO, KEY, 2)])
        .after(&[Usage(KEY), CountKeys])
        .must_give(&[Admitted, Admitted, Used(3), Keys(3)]);
}

#[test]
fn a_tiers_policy_changes_while_its_key_calls() {
    two_tiers()
        .before(&[Check(KEY, 1)])
        .thread(&[Update(&[SetTier(DEFAULT, "5/min")])])
        .thread(&[Check(KEY, 2), Check(KEY, 1)])
        .after(&[Peek(KEY)])
        .must_be_serializable();
}

/// The first update keeps the plan's id and moves it to its other cell. The second rewrites the cell
/// that the check has begun to read, while the word still has that id.
#[test]
fn a_check_stalls_while_its_plan_is_rewritten() {
    Race::under("4/min")
        .with_tiers(&[("other", "unlimited")])
        .before(&[Check(KEY, 1)])
        .thread(&[Update(&[SetTier("other", "blocked")]), Update(&[SetTier(DEFAULT, "4/h")])])
        .thread(&[InTier(DEFAULT, KEY, 2)])
        .after(&[Usage(KEY)])
        .with_stale_values(None)
        .must_give(&[Done, Done, Admitted, Used(3)]);
}

/// The copy of the default plan is rewritten, while the word keeps the id of the tier that it has left.
#[test]
fn a_check_stalls_while_the_default_plan_is_copied() {
    Race::under("4/min")
        .with_tiers(&[("other", "4/h")])
        .before(&[Check(KEY, 1)])
        .thread(&[Update(&[SetDefault("other")])])
        .thread(&[Check(KEY, 2)])
        .after(&[Usage(KEY)])
        .with_stale_values(None)
        .must_give(&[Done, Admitted, Used(3)]);
}

#[test]
fn a_key_is_assigned_to_a_tier_that_is_new() {
    two_tiers()
        // This leaves a table to spare, since loom cannot see the publication of a new one.
        .before(&[Update(&[SetTier("old", "1/s")]), Update(&[RemoveTier("old")]), Check(KEY, 1)])
        .thread(&[Update(&[SetTier("new", "5/min"), Assign(KEY, "new")])])
        .thread(&[Check(KEY, 2)])
        .after(&[Usage(KEY)])
        .with_stale_values(None)
        .must_give(&[Done, Admitted, Used(3)]);
}

/// The key is never in the tier that admits nobody.
#[test]
fn a_key_is_assigned_as_the_default_changes() {
    Race::under("3/h")
        .with_tiers(&[("closed", "blocked")])
        .before(&[Check(KEY, 1)])
        .thread(&[Update(&[Assign(KEY, DEFAULT), SetDefault("closed")])])
        // Unlike a check, this call looks its plan up only once.
        .thread(&[Charge(KEY, 1)])
        .with_stale_values(None)
        .must_give(&[Done, Admitted]);
}

/// The key never has the policy that takes the place of its own.
#[test]
fn a_keys_own_policy_gives_its_place_to_another() {
    Race::under("3/h")
        .with_tiers(&[])
        .before(&[Update(&[AssignPolicy(KEY, "4/min")]), Check(KEY, 1)])
        .thread(&[Update(&[Unassign(KEY)]), Update(&[AssignPolicy(OTHER, "4/min burst 1")])])
        .thread(&[Check(KEY, 1)])
        .with_stale_values(Some(1))
        .must_give(&[Done, Done, Admitted]);
}
