//! Tiered limiters across a restart, also one that changes their tiers.

use dripgate::{
    ErrorKind, ManualClock, Policy, Saveable, Tier, TieredBuilder, TieredLimiter, Tiers,
};

use super::{START, clock_at, saved};
use crate::rig::{KEY, policy, seconds};

type Edit = fn(&mut Tiers<String>) -> &mut Tiers<String>;

pub fn tiers(edit: Edit) -> Tiers<String> {
    let tier = |text| Tier::new(policy(text)).max_keys(100);
    let mut tiers = Tiers::new("free", tier("100/month"));
    tiers.set_tier("pro", tier("1000/month")).set_tier("daily", tier("fixed-window 50/d"));
    edit(&mut tiers).clone()
}

fn plain(tiers: Tiers<String>, clock: &ManualClock) -> TieredBuilder<str> {
    TieredLimiter::builder(tiers).clock(clock.clone()).saveable("example")
}

pub fn build(tiers: Tiers<String>, clock: &ManualClock) -> TieredLimiter<str> {
    plain(tiers, clock).build().unwrap()
}

pub const PLANS: [Edit; 7] = [
    |tiers| tiers,
    |tiers| tiers.assign(KEY, "pro"),
    |tiers| tiers.assign(KEY, "daily"),
    |tiers| tiers.assign_policy(KEY, policy("1050/month")),
    |tiers| tiers.assign_policy(KEY, policy("sliding-log 500/h")),
    |tiers| tiers.assign_policy(KEY, Policy::blocked()),
    |tiers| tiers.set_default("pro").remove_tier("free"),
];

#[test]
fn a_restart_onto_other_tiers_is_as_a_reload_would_be() {
    for seed in 0..60 {
        let (clock, mut random) = (clock_at(START), fastrand::Rng::with_seed(seed));
        let [steady, mut restarted] = [0, 1].map(|_| build(tiers(PLANS[0]), &clock));
        for step in 0..25 {
            let (next, cost) = (tiers(PLANS[random.usize(..PLANS.len())]), random.u64(1..20));
            steady.set_tiers(next.clone()).unwrap();
            if random.bool() {
                restarted.set_tiers(next).unwrap();
            } else {
                let bytes = saved(&restarted);
                restarted = build(next, &clock);
                restarted.restore(&bytes[..]).unwrap();
            }
            assert_eq!(restarted.check_n(KEY, cost), steady.check_n(KEY, cost), "{seed}, {step}");
            clock.advance(seconds(3_600.0) * random.u32(..3) * 7);
        }
    }
}

#[test]
fn without_keep_usage_each_tier_and_per_key_policy_gets_its_own_keys_back() {
    let tiers = |edit| tiers(edit).set_keep_usage(false).clone();
    let (clock, own): (_, Edit) =
        (clock_at(START), |it| it.assign_policy("own", policy("sliding-log 9/h")));
    let before = plain(tiers(own), &clock).build().unwrap();
    assert!(before.check_n(KEY, 1).is_allowed() && before.check_n("own", 2).is_allowed());
    assert!(before.in_tier("pro").check_n(KEY, 3).is_allowed());
    before.block_for("mallory", seconds(60.0)).unwrap();

    let after = plain(tiers(own), &clock).build().unwrap();
    // Neither an update nor a save before the restore may fix the seed.
    after
        .set_tiers(tiers(|it| {
            it.assign_policy("own", policy("sliding-log 8/h")).assign("x", "pro")
        }))
        .unwrap();
    saved(&after);
    assert_eq!(after.restore(&saved(&before)[..]).unwrap().restored, 3);
    let used = [after.peek(KEY), after.peek("own"), after.in_tier("pro").peek(KEY)];
    assert_eq!(used.map(|it| it.used()), [1, 2, 3]);
    assert!(!after.in_tier("daily").check("mallory").is_allowed());

    let fewer = plain(tiers(|it| it.remove_tier("pro")), &clock).build().unwrap();
    let report = fewer.restore(&saved(&before)[..]).unwrap();
    assert_eq!((report.restored, report.unmatched), (3, 0));
    fewer.set_tiers(tiers(own)).unwrap();
    let used = [fewer.peek(KEY), fewer.peek("own"), fewer.in_tier("pro").peek(KEY)];
    assert_eq!(used.map(|it| it.used()), [1, 2, 3]);
    let changed =
        plain(tiers(|it| it.set_tier_policy("pro", policy("1/s"))), &clock).build().unwrap();
    assert_eq!(
        changed.restore(&saved(&before)[..]).unwrap_err().kind(),
        ErrorKind::CannotCarryOver
    );
}

#[test]
fn a_key_that_its_caller_moved_is_not_counted_twice_after_a_restart() {
    let clock = clock_at(START);
    let [before, after] = [0, 1].map(|_| build(tiers(PLANS[0]), &clock));
    assert!(before.in_tier("free").check_n(KEY, 60).is_allowed());
    before.move_key(KEY, "free", "pro").unwrap();
    assert!(before.in_tier("pro").check_n(KEY, 5).is_allowed());
    assert_eq!(after.restore(&saved(&before)[..]).unwrap().restored, 1);
    after.move_key(KEY, "pro", "free").unwrap();
    assert_eq!(after.in_tier("free").peek(KEY).used(), 65);
}

#[test]
fn a_key_that_is_assigned_its_plan_after_the_restore_has_its_usage() {
    for plan in PLANS {
        let clock = clock_at(START);
        let mut limiter = build(tiers(plan), &clock);
        let used = limiter.check_n(KEY, 40).used();
        // Twice, so that usage which no plan claims is also saved again.
        for _ in 0..2 {
            let bytes = saved(&limiter);
            limiter = build(Tiers::new("other", policy("1/s")), &clock);
            assert_eq!(limiter.restore(&bytes[..]).unwrap().restored, used.min(1));
        }
        limiter.set_tiers(tiers(plan)).unwrap();
        assert_eq!(limiter.peek(KEY).used(), used, "{}", limiter.policy(KEY));
    }
}

#[test]
fn usage_is_carried_once_to_a_tier_that_has_another_shape_after_the_restart() {
    for next in ["100/h", "sliding-log 100/h", "fixed-window 100/h", "sliding-counter 100/h"] {
        let clock = clock_at(START);
        let mut limiter = build(tiers(PLANS[0]), &clock);
        assert!(limiter.check_n(KEY, 60).is_allowed());
        for due in [60, 0] {
            let bytes = saved(&limiter);
            limiter = build(tiers(PLANS[0]).set_tier_policy("free", policy(next)).clone(), &clock);
            limiter.restore(&bytes[..]).unwrap();
            assert_eq!(limiter.peek(KEY).used(), due, "{next}");
            assert_eq!(limiter.in_tier("pro").peek(KEY).used(), 60, "{next}");
            clock.advance(seconds(7_200.0));
        }
    }
}

#[test]
fn a_policy_that_a_restore_saw_first_blocks_and_has_room_like_any_other() {
    let (clock, own) = (clock_at(START), policy("1/h"));
    let before = build(tiers(PLANS[0]).assign_policy(KEY, own).clone(), &clock);
    assert!(before.check(KEY).is_allowed());
    let after = plain(tiers(PLANS[0]), &clock).block_when_limited(seconds(9_000.0));
    let after = after.build().unwrap();
    after.restore(&saved(&before)[..]).unwrap();
    let keys = || (0..2_000).map(|key| key.to_string());
    after.update_tiers(|tiers| keys().for_each(|key| _ = tiers.assign_policy(key, own))).unwrap();
    assert!(keys().all(|key| after.check(&key).is_allowed()));
    assert!(after.check("not listed").is_allowed());
    assert_eq!(after.check("0").retry_after(), Some(seconds(9_000.0)));
}
