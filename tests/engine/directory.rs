//! The way from a key to its tier, through any edits, and each tier's figures.

use std::collections::HashMap;

use dripgate::{ManualClock, Outcome, Tier, TieredLimiter, Tiers};

use crate::rig::{Expect, KEY, KINDS, of, policy, seconds};

fn limiter(kind: &str, clock: &ManualClock) -> TieredLimiter<str> {
    let mut tiers = Tiers::new("free", of(kind, 10));
    tiers.set_tier("pro", of(kind, 20)).set_tier("team", of(kind, 30));
    TieredLimiter::builder(tiers).clock(clock.clone()).build().unwrap()
}

#[test]
fn each_key_has_the_limit_that_it_was_last_given() {
    let (limiter, mut given) = (limiter("N/h", &ManualClock::new()), HashMap::new());
    let mut random = fastrand::Rng::with_seed(1);
    for step in 100..300 {
        let (key, limit) =
            (random.u8(..8).to_string(), [10, 20, 30, step, step][random.usize(..5)]);
        let edit = |tiers: &mut Tiers<String>| match limit {
            10 => _ = tiers.unassign(&key),
            20 => _ = tiers.assign(&key, "pro"),
            30 => _ = tiers.assign(&key, "team"),
            _ => _ = tiers.assign_policy(&key, of("N/h", limit)),
        };
        limiter.update_tiers(edit).unwrap();
        given.insert(key, limit);
        for (key, &limit) in &given {
            assert_eq!((limiter.check(key).limit(), limiter.is_assigned(key)), (limit, limit > 10));
        }
    }
}

#[test]
fn a_tier_that_has_been_removed_can_no_longer_be_named() {
    let limiter = limiter("N/h", &ManualClock::new());
    limiter.update_tiers(|tiers| _ = tiers.remove_tier("pro")).unwrap();
    assert_eq!(limiter.in_tier("pro").check(KEY).limit(), 10);
}

#[test]
fn a_block_holds_for_a_listed_key_and_starts_under_a_tiers_own_setting() {
    for kind in KINDS {
        let limiter = limiter(kind, &ManualClock::new());
        let strict = Tier::new(of(kind, 1)).block_when_limited(seconds(9_000.0));
        limiter.update_tiers(|tiers| _ = tiers.set_tier("pro", strict).assign(KEY, "pro")).unwrap();
        limiter.check(KEY).passes();
        limiter.check(KEY).must_wait(9_000.0);
        limiter.update_tiers(|tiers| _ = tiers.assign(KEY, "team")).unwrap();
        assert_eq!(limiter.check(KEY).outcome(), Outcome::Blocked, "{kind}");
    }
}

#[test]
fn each_tier_counts_its_own_keys_and_the_default_also_those_of_none() {
    for kind in KINDS {
        let limiter = limiter(kind, &ManualClock::new());
        let edit = |tiers: &mut Tiers<String>| _ = tiers.assign_policy(KEY, of(kind, 99));
        limiter.update_tiers(edit).unwrap();
        limiter.check(KEY).passes();
        for (tier, keys) in [("free", 2), ("pro", 5), ("team", 7)] {
            (0..keys).for_each(|key| _ = limiter.in_tier(tier).check(&format!("{tier}{key}")));
        }
        let stats: HashMap<_, _> = limiter.stats().into_iter().collect();
        let figures = ["free", "pro", "team"].map(|it| (stats[it].keys_in_debt, stats[it].inserts));
        assert_eq!(figures, [(3, 3), (5, 5), (7, 7)], "{kind}");
    }
}

#[test]
fn tiers_that_are_resized_back_and_forth_take_no_more_memory_and_share_no_room() {
    let limiter = limiter("N/h", &ManualClock::new());
    let resize = |keys| {
        let sized = |count| Tier::new(of("N/h", count)).max_keys(keys);
        let edit =
            |it: &mut Tiers<_>| _ = it.set_tier("pro", sized(20)).set_tier("team", sized(30));
        limiter.update_tiers(edit).unwrap();
        limiter.stats().iter().map(|(_, stats)| stats.bytes).sum::<usize>()
    };
    let first = [8, 5_000].map(resize)[1];
    for keys in [8, 5_000, 5_000, 8, 8] {
        assert!((first..first + 20_000).contains(&resize(keys)));
    }
    (0..1_200).for_each(|key| _ = limiter.in_tier("pro").check(&key.to_string()));
    limiter.in_tier("pro").check(KEY).is(Outcome::TableFull);
    limiter.in_tier("team").check(KEY).passes();
}

#[test]
fn a_listed_key_follows_a_change_of_its_tiers_rate_without_a_call() {
    let clock = ManualClock::new();
    let limiter = limiter("N/min", &clock);
    limiter.update_tiers(|tiers| _ = tiers.assign(KEY, "pro")).unwrap();
    limiter.check_n(KEY, 20).passes();
    limiter.update_tiers(|tiers| _ = tiers.set_tier_policy("pro", policy("60/min"))).unwrap();
    clock.advance(seconds(5.0));
    limiter.peek(KEY).passes().leaving(45).recovering_in(15.0);
}

#[cfg(feature = "tokio")]
#[test]
fn a_change_of_a_tier_spares_a_turn_that_has_come_and_moves_those_to_come() {
    use crate::task::Task;

    for kind in ["N/min", "fixed-window N/min", "sliding-log N/min"] {
        let clock = ManualClock::new();
        let limiter = limiter(kind, &clock);
        let set =
            |count| limiter.update_tiers(|it| _ = it.set_tier_policy("free", of(kind, count)));
        limiter.check_n(KEY, 10).passes();
        let [mut due, mut next] = [10, 1].map(|cost| Task::queued(limiter.wait(KEY, cost)));
        clock.advance(seconds(60.0));
        set(5).unwrap();
        assert!(due.result().unwrap().is_ok() && next.result().is_none(), "{kind}");
        set(100).unwrap();
        assert!(next.result().unwrap().is_ok(), "{kind}");
    }
}

#[test]
fn a_limiter_whose_only_tier_blocks_starts_blocks() {
    let tiers = Tiers::new("only", Tier::new(of("N/h", 1)).block_when_limited(seconds(9_000.0)));
    let limiter = TieredLimiter::<str>::builder(tiers).clock(ManualClock::new()).build().unwrap();
    limiter.check(KEY).passes();
    limiter.check(KEY).must_wait(9_000.0);
}

#[test]
fn without_keep_usage_a_credit_reaches_the_count_of_each_named_tier() {
    let mut tiers = Tiers::new("free", of("N/h", 10));
    tiers.set_tier("pro", of("N/h", 20)).set_tier("team", of("N/h", 20)).set_keep_usage(false);
    let limiter = TieredLimiter::<str>::builder(tiers).clock(ManualClock::new()).build().unwrap();
    let named = ["pro", "team"].map(|tier| limiter.in_tier(tier));
    named.iter().for_each(|tier| _ = tier.check_n(KEY, 5).passes());
    limiter.credit(KEY, 2);
    assert_eq!(named.map(|tier| tier.peek(KEY).used()), [3, 3]);
}

#[test]
fn a_large_count_outlasts_a_small_limit_and_then_another_shape() {
    let (limiter, kind) = (limiter("N/h", &ManualClock::new()), "fixed-window N/s");
    let set = |policy| {
        let mut tiers = limiter.tiers();
        tiers.set_tier_policy("free", policy);
        limiter.replace_tiers(tiers).unwrap();
    };
    set(of(kind, 4_000_000_000));
    limiter.check_n(KEY, 3_999_999_999).passes();
    [of(kind, 10), of("N/h", 10), of(kind, 4_000_000_000)].into_iter().for_each(set);
    limiter.peek(KEY).passes().leaving(1);
}

#[test]
fn a_refusal_in_another_tier_leaves_a_window_in_its_own() {
    let limiter = limiter("fixed-window N/h", &ManualClock::new());
    limiter.check(KEY).passes();
    limiter.in_tier("team").check_n(KEY, 30).gets_limited();
    let stats: HashMap<_, _> = limiter.stats().into_iter().collect();
    assert_eq!(["free", "team"].map(|it| stats[it].keys_in_debt), [1, 0]);
}

#[cfg(feature = "tokio")]
#[test]
fn what_a_waiter_has_saved_up_is_no_burst_for_others_when_its_own_burst_rises() {
    let clock = ManualClock::new();
    let limiter = limiter("N/h", &clock);
    let give = |text| limiter.update_tiers(|it| _ = it.assign_policy(KEY, policy(text))).unwrap();
    give("1/s burst 2");
    limiter.check_n(KEY, 2).passes();
    let mut waiter = crate::task::Task::queued(limiter.wait(KEY, 10));
    clock.advance(seconds(8.0));
    give("1/s burst 5");
    assert!(waiter.result().unwrap().is_ok());
    limiter.peek(KEY).must_wait(1.0);
}

#[cfg(feature = "tokio")]
#[test]
fn a_waiter_is_woken_only_once_the_whole_edit_is_in_force() {
    use std::sync::{Arc, Mutex};
    use std::task::{Context, Wake, Waker};

    const KEYS: [&str; 2] = ["one", "other"];
    struct Witness(TieredLimiter<str>, Mutex<Vec<[u64; 2]>>);
    impl Wake for Witness {
        fn wake(self: Arc<Self>) {
            let limits = KEYS.map(|key| self.0.policy(key).count());
            self.1.lock().unwrap().push(limits);
        }
    }

    let witness = Arc::new(Witness(limiter("N/h", &ManualClock::new()), Mutex::default()));
    let (limiter, waker) = (&witness.0, Waker::from(witness.clone()));
    let _waits = KEYS.map(|key| {
        limiter.check_n(key, 10).passes();
        let mut wait = Box::pin(limiter.wait(key, 1));
        assert!(wait.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        wait
    });
    limiter.update_tiers(|it| _ = it.assign(KEYS[0], "pro").assign(KEYS[1], "pro")).unwrap();
    assert_eq!(*witness.1.lock().unwrap(), [[20; 2]; 2]);
}
