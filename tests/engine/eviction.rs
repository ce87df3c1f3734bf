//! Which keys a flood may push out of a small table, and what the figures say of it.

use dripgate::{Limiter, ManualClock, Outcome, WhenFull, check_all};

use crate::rig::{Expect, KEY, KINDS, Rig, of};

/// Enough to fill every shard of a tiny table, whatever its hash.
const FLOOD: u32 = 1_200;

fn tiny(kind: &str, when_full: WhenFull) -> Rig {
    Rig::tuned(&of(kind, 10).to_string(), |builder| builder.max_keys(8).when_full(when_full))
}

#[test]
fn a_flood_spares_heavy_keys_of_any_plan_and_keys_with_open_receipts() {
    for (kind, other) in KINDS.into_iter().flat_map(|kind| [(kind, kind), (kind, KINDS[0])]) {
        let rig = tiny(kind, WhenFull::EvictLeastUsed);
        let plan = rig.limiter.under(of(other, 1_000));
        rig.check(0.0, 9).passes();
        plan.check_n("heavy", 9).passes();
        let _open = [rig.limiter.acquire("open", 1).unwrap(), plan.acquire("too", 1).unwrap()];
        assert_eq!(rig.others_call(0, FLOOD), FLOOD as usize, "{kind}");
        rig.limiter.peek("newcomer").passes();
        let used = [(KEY, 9), ("open", 1)].map(|(key, due)| rig.limiter.peek(key).used() == due);
        assert_eq!(used, [true; 2], "{kind}");
        assert_eq!((plan.peek("heavy").used(), plan.peek("too").used()), (9, 1), "{kind}");

        let stats = rig.limiter.stats();
        assert_eq!(stats.early_evictions, u64::from(FLOOD) + 4 - stats.keys_in_debt as u64);
    }
}

#[test]
fn newcomers_take_the_slots_of_another_plans_keys() {
    for (kind, when_full, time) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, WhenFull::EvictLeastUsed, 0.0), (kind, WhenFull::Refuse, 7_200.0)])
    {
        let rig = tiny(kind, when_full);
        let plan = rig.limiter.under(of(kind, 1_000));
        (0..FLOOD).for_each(|key| _ = plan.check(&key.to_string()));
        rig.at(time);
        assert_eq!(rig.others_call(0, 8), 8, "{kind}");
    }
}

#[test]
fn a_full_table_refuses_every_kind_of_call_and_counts_all_but_peeks() {
    for kind in KINDS {
        let rig = tiny(kind, WhenFull::Refuse);
        let limiter = &rig.limiter;
        rig.check(0.0, 1).passes();
        let refused = FLOOD as usize - rig.others_call(0, FLOOD);
        let roomy = rig.beside("roomy", "10/h");
        for decision in [
            limiter.peek("new"),
            limiter.under(of(kind, 1_000)).peek("new"),
            limiter.check("new"),
            limiter.charge("new", 1),
            limiter.acquire("new", 1).unwrap_err(),
            limiter.wait("new", 1).blocking().unwrap_err(),
            check_all([roomy.limit("new"), limiter.limit("new")], 1).decision(),
        ] {
            decision.is(Outcome::TableFull);
        }
        assert_eq!(limiter.stats().table_full_refusals, refused as u64 + 5, "{kind}");
        limiter.peek_n("new", 0).passes();
        limiter.acquire("new", 0).unwrap();
        limiter.peek_n("new", 11).is(Outcome::Impossible);
        limiter.under(of(kind, 1_000)).peek(KEY).passes().leaving(999);
    }
}

#[test]
fn a_receipt_keeps_its_keys_slot_only_until_it_is_closed() {
    for kind in KINDS {
        let rig = tiny(kind, WhenFull::Refuse);
        for round in 0..FLOOD / 2 {
            let limiter = rig.at(f64::from(round) * 7_200.0);
            let receipts = [1, 2].map(|cost| limiter.acquire(&round.to_string(), cost).unwrap());
            if round % 2 == 0 {
                receipts.into_iter().for_each(|receipt| receipt.refund());
            }
        }
    }
}

#[test]
fn a_table_that_can_grow_evicts_nobody() {
    let builder = Limiter::<u32>::builder(of("N/h", 1)).when_full(WhenFull::EvictLeastUsed);
    let limiter = builder.clock(ManualClock::new()).build().unwrap();
    (0..5_000).for_each(|key| _ = limiter.check(&key).passes());
    assert_eq!(limiter.stats().keys_in_debt, 5_000);
}

#[test]
fn keys_with_open_receipts_keep_their_slots_even_without_debt() {
    for kind in KINDS {
        let rig = tiny(kind, WhenFull::EvictLeastUsed);
        let keys = || (0..FLOOD).map(|key| key.to_string());
        let open: Vec<_> = keys().filter_map(|key| rig.limiter.acquire(&key, 1).ok()).collect();
        keys().for_each(|key| rig.limiter.credit(&key, 1));
        assert_eq!(rig.limiter.stats().keys_in_debt, 0, "{kind}");
        assert!(rig.others_call(0, FLOOD) < FLOOD as usize, "{kind}");
        open.into_iter().take(1).for_each(|receipt| receipt.settle(5));
        assert_eq!(rig.limiter.peek("0").used(), 4, "{kind}");
    }
}

#[test]
fn a_table_evicts_nobody_while_it_has_no_more_keys_than_its_size() {
    let rig = Rig::tuned("1/h", |it| it.max_keys(3_000).when_full(WhenFull::EvictLeastUsed));
    assert_eq!(rig.others_call(0, 3_000), 3_000);
    assert_eq!(rig.limiter.stats().keys_in_debt, 3_000);
}

#[cfg(feature = "tiers")]
mod tiers {
    use dripgate::{Tier, TieredLimiter, Tiers};

    use super::*;

    fn open_to_all(kind: &str) -> Tier {
        Tier::new(of(kind, 10)).max_keys(8).when_full(WhenFull::EvictLeastUsed)
    }

    /// `KEY` has used 1 in the tier that evicts, and so is as light as any.
    fn limiter(kind: &str, paid: u64) -> TieredLimiter<str> {
        let mut tiers = Tiers::new("free", open_to_all(kind));
        tiers.set_tier("paid", Tier::new(of(kind, paid)).max_keys(8));
        let limiter = TieredLimiter::builder(tiers).clock(ManualClock::new()).build().unwrap();
        limiter.check(KEY).passes();
        limiter
    }

    fn flood(limiter: &TieredLimiter<str>, tier: &str) {
        (0..FLOOD).for_each(|key| _ = limiter.in_tier(tier).check_n(&key.to_string(), 3).passes());
    }

    #[test]
    fn a_key_that_has_left_for_a_tier_that_refuses_is_not_evicted() {
        for (kind, paid) in KINDS.into_iter().flat_map(|kind| [1, 1_000].map(|it| (kind, it))) {
            let (assigned, named) = (limiter(kind, paid), limiter(kind, paid));
            assigned.update_tiers(|tiers| _ = tiers.assign(KEY, "paid")).unwrap();
            let used = named.in_tier("paid").check(KEY).used();
            flood(&assigned, "free");
            flood(&named, "free");
            assert_eq!([assigned.peek(KEY).used(), named.peek(KEY).used()], [1, used], "{kind}");
        }
    }

    #[test]
    fn a_peek_or_a_move_among_tiers_that_evict_protects_no_key() {
        let visits: [fn(&TieredLimiter<str>); 2] = [
            |limiter| _ = limiter.in_tier("paid").peek(KEY),
            |limiter| _ = limiter.in_tier("guest").check(KEY).gets_limited(),
        ];
        for (kind, visit) in KINDS[..2].iter().flat_map(|kind| [0, 1].map(|it| (kind, it))) {
            let limiter = limiter(kind, 1_000);
            let guest = Tier::new(of(kind, 1)).max_keys(8).when_full(WhenFull::EvictLeastUsed);
            limiter.update_tiers(|tiers| _ = tiers.set_tier("guest", guest)).unwrap();
            visits[visit](&limiter);
            flood(&limiter, "free");
            assert_eq!(limiter.peek(KEY).used(), 0, "{kind}, {visit}");
        }
    }

    #[test]
    fn a_tier_that_stops_evicting_keeps_its_keys_in_room_that_another_takes_over() {
        for (kind, next) in KINDS.into_iter().map(|it| (it, it)).chain([(KINDS[1], KINDS[0])]) {
            let limiter = limiter(kind, 10);
            limiter.charge(KEY, 1).passes();
            let refusing = Tier::new(of(next, 1)).max_keys(16);
            let mut tiers = limiter.tiers();
            tiers.set_tier("free", refusing);
            limiter.replace_tiers(tiers).unwrap();
            limiter.update_tiers(|tiers| _ = tiers.set_tier("guest", open_to_all(kind))).unwrap();
            flood(&limiter, "guest");
            assert_eq!(limiter.in_tier("paid").peek(KEY).used(), 2, "{kind}");
        }
    }

    #[test]
    fn neither_is_what_such_a_key_has_used_under_another_shape() {
        for kind in KINDS {
            let limiter = limiter(kind, 10);
            let daily = of("fixed-window N/d", 5);
            limiter.update_tiers(|tiers| _ = tiers.assign_policy(KEY, daily)).unwrap();
            flood(&limiter, "free");
            limiter.update_tiers(|tiers| _ = tiers.unassign(KEY)).unwrap();
            assert_eq!(limiter.peek(KEY).used(), 1, "{kind}");
        }
    }

    #[test]
    fn a_key_takes_room_in_its_new_tier_once_it_has_recovered() {
        let clock = ManualClock::new();
        let mut tiers = Tiers::new("free", of("N/h", 10));
        tiers.set_tier("paid", of("N/h", 20));
        let limiter = TieredLimiter::<str>::builder(tiers).clock(clock.clone()).build().unwrap();
        limiter.check(KEY).passes();
        clock.advance(crate::rig::seconds(3_600.0));
        limiter.in_tier("paid").check(KEY).passes();
        assert!(limiter.stats().iter().all(|(_, stats)| stats.inserts == 1));
    }

    #[test]
    fn a_tier_goes_on_evicting_after_a_change_to_it_or_to_another() {
        for kind in KINDS {
            let limiter = limiter(kind, 10);
            flood(&limiter, "free");
            limiter.update_tiers(|tiers| _ = tiers.set_tier_policy("paid", of(kind, 9))).unwrap();
            limiter.check("newcomer").passes();
            limiter.update_tiers(|tiers| _ = tiers.set_tier_policy("free", of(kind, 20))).unwrap();
            (0..50).for_each(|key| _ = limiter.check(&format!("new {key}")).passes());
            assert_eq!(limiter.peek("new 49").used(), 1, "{kind}");
        }
    }
}
