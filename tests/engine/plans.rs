//! Usage that follows a key from plan to plan.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use dripgate::{
    ErrorKind, ManualClock, Outcome, Policy, Tier, TieredLimiter, Tiers, WhenFull, set_all_tiers,
};

use crate::rig::{KEY, KINDS, of, policy};

const MINUTE: Duration = Duration::from_secs(60);

struct Plans {
    clock: ManualClock,
    limiter: TieredLimiter<str>,
}

impl Plans {
    fn new(free: Policy, pro: Policy) -> Self {
        let clock = ManualClock::new();
        clock.set(Duration::from_secs(1_800_000_000));
        let mut tiers = Tiers::new("free", Tier::new(free).max_keys(2_000));
        tiers.set_tier("pro", Tier::new(pro).max_keys(2_000));
        let builder = TieredLimiter::builder(tiers).clock(clock.clone());
        Self { limiter: builder.build().unwrap(), clock }
    }

    /// 100 on the free plan, and 1,000 on the other.
    fn of(kind: &str) -> Self {
        Self::new(of(kind, 100), of(kind, 1_000))
    }

    fn edit(&self, edit: impl FnOnce(&mut Tiers<String>) -> &mut Tiers<String>) {
        self.limiter.update_tiers(|tiers| _ = edit(tiers)).unwrap();
    }

    fn spend(&self, cost: u64) {
        assert!(self.limiter.check_n(KEY, cost).is_allowed());
    }

    fn used(&self) -> u64 {
        self.limiter.peek(KEY).used()
    }

    fn used_in(&self, tier: &str) -> u64 {
        self.limiter.in_tier(tier).peek(KEY).used()
    }
}

#[test]
fn usage_follows_a_bonus_a_reload_a_block_and_a_change_of_plan() {
    for kind in KINDS {
        let plans = Plans::of(kind);
        plans.edit(|tiers| tiers.assign(KEY, "pro"));
        let file = plans.limiter.tiers();
        plans.spend(900);
        plans.edit(|tiers| tiers.assign_policy(KEY, of(kind, 1_050)));
        assert_eq!(plans.limiter.peek(KEY).remaining(), 150, "{kind}");
        plans.spend(20);
        plans.limiter.set_tiers(file.clone()).unwrap();
        assert_eq!(plans.limiter.peek(KEY).remaining(), 80, "{kind}");
        for between in [Policy::blocked(), Policy::unlimited()] {
            plans.edit(|tiers| tiers.assign_policy(KEY, between));
            plans.edit(|tiers| tiers.assign("another", "pro"));
            plans.limiter.set_tiers(file.clone()).unwrap();
            assert_eq!(plans.used(), 920, "{kind}");
        }
        plans.edit(|tiers| tiers.unassign(KEY));
        assert_eq!((plans.used(), plans.limiter.peek(KEY).remaining()), (920, 0), "{kind}");
        plans.edit(|tiers| tiers.assign(KEY, "pro"));
        assert_eq!(plans.limiter.peek(KEY).remaining(), 80, "{kind}");
    }
}

/// A twin that never moves is the model, so times must arrive as well as counts.
#[test]
fn moving_between_equal_policies_changes_no_answer() {
    for (kind, seed) in KINDS.into_iter().flat_map(|kind| (0..30).map(move |seed| (kind, seed))) {
        let (same, mut random) = (of(kind, 100), fastrand::Rng::with_seed(seed));
        let (moved, twin) = (Plans::new(same, same), Plans::new(same, same));
        for step in 0..150 {
            let (cost, both) = (random.u64(1..30), [&moved, &twin]);
            let size = Tier::new(same).max_keys(random.usize(1..50));
            match random.u8(..14) {
                0 => moved.edit(|tiers| tiers.assign(KEY, "pro")),
                1 => moved.edit(|tiers| tiers.unassign(KEY)),
                2 => moved.edit(|tiers| tiers.assign_policy(KEY, same)),
                3 => moved.edit(|tiers| tiers.set_default(["free", "pro"][cost as usize % 2])),
                4 => moved.edit(|tiers| tiers.set_tier(["free", "pro"][cost as usize % 2], size)),
                5 => {
                    let before = moved.limiter.tiers();
                    moved.edit(|tiers| match cost % 2 {
                        0 => tiers.assign_policy(KEY, Policy::blocked()),
                        _ => tiers.set_tier_policy("free", Policy::blocked()),
                    });
                    moved.limiter.set_tiers(before).unwrap();
                }
                6 | 7 => both.iter().for_each(|it| it.clock.advance(MINUTE * cost as u32)),
                8 => both.iter().for_each(|it| it.limiter.credit(KEY, cost)),
                9 if cost < 5 => both.iter().for_each(|it| it.limiter.reset(KEY)),
                _ => both.iter().for_each(|it| _ = it.limiter.check_n(KEY, cost)),
            }
            let [found, due] = both.map(|it| it.limiter.peek_n(KEY, 60));
            assert_eq!(found, due, "{kind}, seed {seed}, step {step}");
        }
    }
}

#[test]
fn each_shape_has_a_count_of_its_own_that_is_there_when_the_key_returns() {
    for (free, pro) in KINDS.into_iter().flat_map(|free| KINDS.map(|pro| (free, pro))) {
        let plans = Plans::new(of(free, 100), of(pro, 1_000));
        let [in_free, in_pro] = if free == pro { [900, 900] } else { [40, 860] };
        plans.spend(40);
        plans.edit(|tiers| tiers.assign(KEY, "pro"));
        plans.spend(860);
        for _ in 0..3 {
            plans.edit(|tiers| tiers.unassign(KEY));
            assert_eq!(plans.used(), in_free, "{pro} to {free}");
            plans.edit(|tiers| tiers.assign(KEY, "pro"));
            assert_eq!(plans.used(), in_pro, "{pro} to {free} and back");
        }
    }
}

#[cfg(feature = "calendar")]
#[test]
fn a_month_that_ended_while_the_key_was_on_a_yearly_plan_is_over() {
    let plans = Plans::new(policy("1000/month"), policy("12000/year in UTC"));
    plans.spend(1_000);
    plans.edit(|tiers| tiers.assign(KEY, "pro"));
    plans.spend(2_000);
    plans.clock.advance(MINUTE * 60 * 24 * 120);
    plans.edit(|tiers| tiers.unassign(KEY));
    assert_eq!((plans.used(), plans.used_in("pro")), (0, 2_000));
}

#[test]
fn a_credit_reaches_what_was_used_in_a_tier_that_the_caller_named() {
    for (free, pro) in KINDS.into_iter().flat_map(|free| KINDS.map(|pro| (free, pro))) {
        let plans = Plans::new(of(free, 100), of(pro, 100_000));
        assert!(plans.limiter.in_tier("pro").check_n(KEY, 90_000).is_allowed());
        plans.limiter.credit(KEY, 1_000);
        assert_eq!(plans.used_in("pro"), 89_000, "{free}, {pro}");
    }
}

#[test]
fn a_short_period_does_not_wash_a_long_ones_usage_away() {
    let plans = Plans::new(policy("10/s"), policy("fixed-window 1000/d"));
    plans.edit(|tiers| tiers.assign_policy(KEY, policy("fixed-window 500/d")));
    plans.spend(400);
    plans.edit(|tiers| tiers.unassign(KEY));
    plans.clock.advance(MINUTE);
    assert_eq!(plans.used(), 0);
    plans.edit(|tiers| tiers.assign(KEY, "pro"));
    assert_eq!(plans.used(), 400);
}

#[test]
fn what_refilled_on_a_faster_plan_stays_refilled() {
    let plans = Plans::new(policy("60/h"), policy("60/min"));
    plans.spend(60);
    plans.edit(|tiers| tiers.assign(KEY, "pro"));
    plans.clock.advance(Duration::from_millis(30_500));
    plans.edit(|tiers| tiers.unassign(KEY));
    // The debt keeps its rate until a call is admitted under the slower plan.
    assert_eq!(plans.limiter.check_n(KEY, 31).retry_after(), Some(MINUTE / 120));
    plans.spend(1);
    assert_eq!(plans.limiter.peek_n(KEY, 30).retry_after(), Some(MINUTE / 2));
}

#[test]
fn a_tier_changes_its_shape_only_when_told_to_and_its_keys_keep_their_usage_without_it() {
    for (before, after) in KINDS.into_iter().zip(KINDS.into_iter().cycle().skip(1)) {
        let plans = Plans::of(before);
        let keys = || (0..1_000).map(|number| (number.to_string(), number % 90 + 1));
        keys().for_each(|(key, cost)| _ = plans.limiter.in_tier("pro").check_n(&key, cost));
        let in_pro = |key: &str| plans.limiter.in_tier("pro").peek(key).used();
        let reshaped = plans.limiter.tiers().set_tier_policy("pro", of(after, 1_000)).clone();
        let error = plans.limiter.set_tiers(reshaped.clone()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::CannotCarryOver);
        assert!(keys().all(|(key, cost)| in_pro(&key) == cost), "{before} to {after}");
        plans.limiter.replace_tiers(reshaped).unwrap();
        assert!(keys().all(|(key, _)| in_pro(&key) == 0), "{before} to {after}");
        plans.edit(|tiers| tiers.remove_tier("pro"));
        assert!(keys().all(|(key, cost)| plans.limiter.peek(&key).used() == cost), "{after}");
    }
}

#[test]
fn a_receipt_settles_on_the_count_that_it_was_charged_to() {
    for (free, pro) in KINDS.into_iter().flat_map(|free| KINDS.map(|pro| (free, pro))) {
        let plans = Plans::new(of(free, 100), of(pro, 1_000));
        let [less, more, none] = [30; 3].map(|cost| plans.limiter.acquire(KEY, cost).unwrap());
        let assert_used = |charged: u64| {
            let due = if free == pro { [charged + 5; 2] } else { [charged, 5] };
            plans.edit(|tiers| tiers.unassign(KEY));
            assert_eq!([plans.used(), plans.used_in("pro")], due, "{free} to {pro}");
        };
        plans.edit(|tiers| tiers.assign_policy(KEY, of(pro, 500)));
        plans.spend(5);
        less.settle(10);
        assert_used(70);
        plans.edit(|tiers| tiers.assign(KEY, "pro"));
        more.settle(50);
        assert_used(90);
        plans.edit(|tiers| tiers.assign_policy(KEY, Policy::blocked()));
        none.refund();
        assert_used(60);
    }
}

#[test]
fn a_refund_does_not_return_what_the_new_plan_has_refilled() {
    let plans = Plans::new(policy("100/d"), policy("100/min"));
    let receipt = plans.limiter.acquire(KEY, 80).unwrap();
    plans.edit(|tiers| tiers.assign(KEY, "pro"));
    plans.clock.advance(MINUTE);
    plans.spend(100);
    receipt.refund();
    assert_eq!(plans.used(), 100);
}

#[test]
fn a_refund_after_a_move_comes_out_of_its_own_call_and_not_a_later_one() {
    for (kind, minutes) in [("sliding-log N/h", [50, 11]), ("sliding-counter N/h", [61, 58])] {
        let plans = Plans::of(kind);
        let receipt = plans.limiter.acquire(KEY, 100).unwrap();
        plans.edit(|tiers| tiers.assign(KEY, "pro"));
        plans.clock.advance(MINUTE * minutes[0]);
        plans.spend(500);
        receipt.refund();
        assert_eq!(plans.used(), 500, "{kind}");
        plans.clock.advance(MINUTE * minutes[1]);
        assert_eq!(plans.used(), 500, "{kind}");
    }
}

#[test]
fn a_key_keeps_its_usage_in_a_tier_that_is_full() {
    for kind in KINDS {
        let plans = Plans::of(kind);
        plans.spend(90);
        plans.edit(|tiers| tiers.set_tier("pro", Tier::new(of(kind, 1_000)).max_keys(8)));
        let pro = plans.limiter.in_tier("pro");
        (0..5_000).for_each(|key| _ = pro.check(&key.to_string()));
        assert_eq!(pro.check("newcomer").outcome(), Outcome::TableFull, "{kind}");
        assert_eq!(pro.check(KEY).used(), 91, "{kind}");
    }
}

#[test]
fn without_keep_usage_each_tier_has_its_own_counts() {
    for kind in KINDS {
        let mut tiers = Tiers::new("free", of(kind, 100));
        tiers.set_tier_policy("pro", of(kind, 1_000)).set_keep_usage(false);
        let limiter = TieredLimiter::<str>::builder(tiers).clock(ManualClock::new());
        let limiter = limiter.build().unwrap();
        let used = || ["free", "pro"].map(|tier| limiter.in_tier(tier).peek(KEY).used());
        let receipt = limiter.acquire(KEY, 60).unwrap();
        limiter.update_tiers(|tiers| _ = tiers.assign(KEY, "pro")).unwrap();
        assert_eq!(limiter.check_n(KEY, 5).used(), 5, "{kind}");
        receipt.settle(70);
        assert_eq!(used(), [70, 5], "{kind}");
        limiter.move_key(KEY, "free", "pro").unwrap();
        assert_eq!(used(), [0, 75], "{kind}");
        assert!(limiter.in_tier("free").check(KEY).is_allowed());
        limiter.reset(KEY);
        assert_eq!(used(), [0, 0], "{kind}");
    }
}

#[test]
fn without_keep_usage_a_key_is_moved_to_another_shape_once() {
    let mut tiers = Tiers::new("free", policy("100/h"));
    tiers.set_tier_policy("pro", policy("sliding-log 1000/h")).set_keep_usage(false);
    let limiter = TieredLimiter::<str>::builder(tiers).clock(ManualClock::new()).build().unwrap();
    assert!(limiter.check_n(KEY, 60).is_allowed());
    for _ in 0..2 {
        limiter.move_key(KEY, "free", "pro").unwrap();
        assert_eq!(["free", "pro"].map(|tier| limiter.in_tier(tier).peek(KEY).used()), [60, 60]);
    }
}

#[test]
fn a_caller_who_names_tiers_moves_a_key_once() {
    for kind in KINDS {
        let plans = Plans::of(kind);
        let (limiter, spend) = (&plans.limiter, |tier, cost| {
            assert!(plans.limiter.in_tier(tier).check_n(KEY, cost).is_allowed());
        });
        spend("free", 60);
        spend("pro", 5);
        limiter.move_key(KEY, "free", "pro").unwrap();
        limiter.move_key(KEY, "free", "pro").unwrap();
        assert_eq!(plans.used_in("pro"), 65, "{kind}");
        spend("free", 10);
        limiter.move_key(KEY, "free", "pro").unwrap();
        assert_eq!(plans.used_in("pro"), 75, "{kind}: a call with a stale token");

        plans.edit(|tiers| tiers.assign_policy(KEY, of(kind, 2_000)));
        spend("pro", 10);
        plans.edit(|tiers| tiers.unassign(KEY));
        assert_eq!(plans.used_in("pro"), 85, "{kind}");
        limiter.in_tier("pro").acquire(KEY, 500).unwrap().settle(5);
        limiter.move_key(KEY, "pro", "free").unwrap();
        assert_eq!(plans.used_in("free"), 90, "{kind}");
    }
    let error = Plans::of("N/h").limiter.move_key(KEY, "free", "gold").unwrap_err();
    assert!(error.to_string().contains(r#""gold" is not defined"#), "{error}");
}

#[test]
fn a_bonus_keeps_what_was_used_in_a_tier_that_the_caller_named() {
    let plans = Plans::of("fixed-window N/h");
    assert!(plans.limiter.in_tier("pro").check_n(KEY, 900).is_allowed());
    plans.edit(|tiers| tiers.assign_policy(KEY, policy("fixed-window 1050/h")));
    assert_eq!(plans.limiter.in_tier("pro").peek(KEY).remaining(), 150);
}

#[test]
fn a_named_tier_that_is_resized_keeps_the_usage_of_keys_that_are_elsewhere() {
    let resized = |keys| Tier::new(policy("fixed-window 1000/h")).max_keys(keys);
    let plans = Plans::of("fixed-window N/h");
    assert!(plans.limiter.in_tier("pro").check_n(KEY, 71).is_allowed());
    plans.edit(|tiers| tiers.assign_policy(KEY, Policy::blocked()).set_tier("pro", resized(10)));
    plans.edit(|tiers| tiers.unassign(KEY));
    assert_eq!(plans.used_in("pro"), 71);
    plans.edit(|tiers| tiers.set_tier("pro", resized(20)));
    assert_eq!(plans.used_in("pro"), 71);
}

#[test]
fn a_credit_or_a_reset_reaches_a_key_that_is_blocked() {
    let plans = Plans::of("fixed-window N/h");
    plans.spend(90);
    for (lower, used) in [(Some(30), 60), (None, 0)] {
        plans.edit(|tiers| tiers.assign_policy(KEY, Policy::blocked()));
        match lower {
            Some(cost) => plans.limiter.credit(KEY, cost),
            None => plans.limiter.reset(KEY),
        }
        plans.edit(|tiers| tiers.assign(KEY, "pro"));
        assert_eq!(plans.used(), used);
    }
}

#[test]
fn a_waiter_is_charged_once_when_its_key_moves() {
    let plans = Plans::of("N/h");
    plans.spend(100);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| plans.limiter.wait(KEY, 50).blocking().is_ok());
        while plans.clock.waiters() == 0 {
            std::thread::yield_now();
        }
        plans.edit(|tiers| tiers.assign(KEY, "pro"));
        assert!(waiter.join().unwrap());
    });
    assert_eq!(plans.used(), 150);
}

#[test]
fn every_call_that_races_a_move_is_counted_once() {
    for kind in ["N/d", "fixed-window N/h"] {
        let plans = Plans::new(of(kind, 1 << 30), of(kind, 1 << 31));
        let (admitted, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while !is_over.load(Ordering::Relaxed) {
                        plans.spend(1);
                        admitted.fetch_add(1, Ordering::Relaxed);
                    }
                });
            }
            for _ in 0..50 {
                plans.edit(|tiers| tiers.assign(KEY, "pro"));
                plans.edit(|tiers| tiers.assign_policy(KEY, of(kind, 1 << 29)));
                plans.edit(|tiers| tiers.unassign(KEY));
            }
            is_over.store(true, Ordering::Relaxed);
        });
        assert_eq!(plans.used(), admitted.into_inner(), "{kind}");
    }
}

#[test]
fn a_file_says_whether_usage_follows_and_an_edit_does_not_forget() {
    for (line, remaining) in [("", 90), ("keep_usage = true", 90), ("keep_usage = false", 100)] {
        let file = format!("default = 'free'\n{line}\n[tiers]\nfree = '10/h'\npro = '100/h'");
        let limiter = TieredLimiter::<str>::builder(toml::from_str(&file).unwrap());
        let limiter = limiter.clock(ManualClock::new()).build().unwrap();
        assert!(limiter.check_n(KEY, 10).is_allowed());
        limiter.update_tiers(|tiers| _ = tiers.assign(KEY, "pro")).unwrap();
        assert_eq!(limiter.peek(KEY).remaining(), remaining, "{line}");
    }
}

#[test]
fn several_limiters_take_new_tiers_all_or_none() {
    let tiers = |text| Tiers::new("free", policy(text));
    let requests = TieredLimiter::<str>::new(tiers("10/s")).unwrap();
    let numbered = |text| Tiers::new("free", policy(text));
    let tokens = TieredLimiter::<u64>::builder(numbered("10/s")).name("tokens").build().unwrap();
    let counts = || (requests.policy(KEY).count(), tokens.policy(&1).count());

    let bad = tokens.stage_tiers(numbered("sliding-log 30/s"));
    let error = set_all_tiers([requests.stage_tiers(tiers("20/s")), bad]).unwrap_err();
    assert_eq!((error.kind(), counts()), (ErrorKind::CannotCarryOver, (10, 10)));
    assert!(error.to_string().starts_with(r#"limiter "tokens": tier "free""#), "{error}");

    let twice = [requests.stage_tiers(tiers("20/s")), requests.stage_tiers(tiers("20/s"))];
    assert!(set_all_tiers(twice).unwrap_err().to_string().contains("twice"));

    set_all_tiers([tokens.stage_tiers(numbered("30/s")), requests.stage_tiers(tiers("20/s"))])
        .unwrap();
    assert_eq!(counts(), (20, 30));
}

#[test]
fn a_key_that_calls_without_pause_while_its_tier_changes_gets_its_limit() {
    for kind in KINDS {
        let plans = Plans::new(of(kind, 20_000), of(kind, 20_000));
        let slower = Tier::new(of(kind, 19_999));
        let call = || (0..15_000).filter(|_| plans.limiter.check(KEY).is_allowed()).count();
        let admitted = std::thread::scope(|scope| {
            let callers = [(); 3].map(|()| scope.spawn(call));
            while !callers.iter().all(|caller| caller.is_finished()) {
                plans.edit(|tiers| tiers.assign(KEY, "pro"));
                plans.edit(|tiers| tiers.set_tier("pro", slower));
                plans.edit(|tiers| tiers.assign_policy(KEY, of(kind, 19_998)));
                plans.edit(|tiers| tiers.set_tier_policy("pro", of(kind, 20_000)).unassign(KEY));
            }
            callers.map(|caller| caller.join().unwrap()).iter().sum::<usize>()
        });
        assert_eq!(admitted + call(), 20_000, "{kind}");
    }
}

#[test]
fn a_debt_that_only_a_faster_plan_allowed_is_paid_at_that_rate() {
    for edits_the_tier in [false, true] {
        let plans = Plans::new(policy("100/d"), policy("1M/d"));
        plans.edit(|tiers| tiers.assign(KEY, "pro"));
        plans.spend(1_000_000);
        plans.edit(|tiers| match edits_the_tier {
            true => tiers.set_tier_policy("pro", policy("100/d")),
            false => tiers.unassign(KEY),
        });
        let wait = plans.limiter.check(KEY).retry_after().unwrap();
        assert!(wait < MINUTE * 60 * 24, "{wait:?}");
        plans.clock.advance(wait);
        plans.spend(1);
        assert_eq!(plans.limiter.check(KEY).retry_after(), Some(Duration::from_secs(864)));
    }
}

#[test]
fn an_upgrade_speeds_the_refill_at_once_even_during_a_block() {
    for block in [Duration::ZERO, MINUTE / 2] {
        let plans = Plans::new(policy("1000/d"), policy("100/s"));
        plans.spend(1_000);
        plans.limiter.block_for(KEY, block).unwrap();
        plans.edit(|tiers| tiers.assign(KEY, "pro"));
        plans.clock.advance(MINUTE / 2);
        plans.spend(100);
    }
}

#[test]
fn a_flood_takes_no_room_from_listed_keys_or_another_tier_and_evicts_none_that_refuses() {
    for (kind, when_full) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, WhenFull::Refuse), (kind, WhenFull::EvictLeastUsed)])
    {
        let plans = Plans::of(kind);
        let (limiter, names) =
            (&plans.limiter, |name| (0..200).map(move |it| format!("{name}{it}")));
        plans.edit(|tiers| {
            tiers.set_tier("free", Tier::new(of(kind, 100)).max_keys(500).when_full(when_full));
            tiers.set_tier("pro", Tier::new(of(kind, 1_000)).max_keys(200));
            names("listed").for_each(|key| _ = tiers.assign(key, "free"));
            names("own").for_each(|key| _ = tiers.assign_policy(key, of(kind, 7)));
            tiers
        });
        // These get their slots where the flood will be, and then change tier in each way.
        let pro = limiter.in_tier("pro");
        ["assigned", "admitted", "refused"].iter().for_each(|key| _ = limiter.check(key));
        plans.edit(|tiers| tiers.assign("assigned", "pro"));
        assert!(pro.check("admitted").is_allowed() && !pro.check_n("refused", 1_000).is_allowed());
        let flood =
            |round| (0..5_000).for_each(|it| _ = limiter.check_n(&format!("{round}/{it}"), 50));
        flood(0);
        for used in [1, 2] {
            assert!(
                names("listed").chain(names("own")).all(|it| limiter.check(&it).used() == used)
            );
            assert!(names("named").all(|key| pro.check(&key).used() == used), "{kind}");
            flood(used);
        }
        let used = ["assigned", "admitted", "refused"].map(|key| pro.peek(key).used());
        assert_eq!(used, [1, 2, 1], "{kind}, {when_full:?}");
    }
}
