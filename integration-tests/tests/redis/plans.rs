//! A key has one count for each shape of policy, whatever plan it has.

use std::time::Duration;

use dripgate::fleet::{RedisLimiter, RedisStore, RedisTieredLimiter, check_all};
use dripgate::{ErrorKind, ManualClock, Policy, TieredLimiter, Tiers, set_all_tiers};

use crate::arithmetic::clock_at;
use crate::{Server, eventually, limiter, policy, store_on};

const KINDS: [&str; 6] = [
    "N/h",
    "fixed-window N/h",
    "fixed-window N/h from-first",
    "sliding-counter N/h",
    "sliding-log N/h",
    "N/month",
];
const KEY: &str = "alice";
const DAY: Duration = Duration::from_secs(86_400);
const MINUTE: Duration = Duration::from_secs(60);

fn of(kind: &str, count: u64) -> Policy {
    policy(&kind.replace('N', &count.to_string()))
}

fn tiers(free: Policy, pro: Policy) -> Tiers<String> {
    let mut tiers = Tiers::new("free", free);
    tiers.set_tier_policy("pro", pro);
    tiers
}

async fn start() -> (Server, ManualClock, RedisStore) {
    let (server, clock) = (Server::start(), clock_at(1_800_000_000));
    let store = store_on(&server, &clock).await;
    (server, clock, store)
}

struct Fleet([RedisTieredLimiter<str>; 2]);

impl Fleet {
    fn new(store: &RedisStore, free: Policy, pro: Policy, keeps_usage: bool) -> Self {
        let mut tiers = tiers(free, pro);
        tiers.set_keep_usage(keeps_usage);
        Self([(); 2].map(|()| {
            RedisTieredLimiter::new(store, format!("{free} {pro}"), tiers.clone()).unwrap()
        }))
    }

    fn edit(&self, edit: impl Fn(&mut Tiers<String>) -> &mut Tiers<String>) {
        self.0.iter().for_each(|instance| instance.update_tiers(|tiers| _ = edit(tiers)).unwrap());
    }

    async fn spend(&self, cost: u64) {
        let decision = self.0[0].check_n(KEY, cost).await;
        assert!(decision.is_allowed() && !decision.is_degraded());
    }

    async fn used(&self) -> u64 {
        let (one, two) = tokio::join!(self.0[0].peek(KEY), self.0[1].peek(KEY));
        assert!(one == two && !one.is_degraded(), "{one:?} {two:?}");
        one.used()
    }
}

#[tokio::test]
async fn usage_follows_a_bonus_a_reload_a_block_and_a_change_of_plan() {
    let (_server, _, store) = start().await;
    for kind in KINDS {
        let fleet = Fleet::new(&store, of(kind, 100), of(kind, 1_000), true);
        fleet.edit(|tiers| tiers.assign(KEY, "pro"));
        let file = fleet.0[0].tiers();
        let reload = || fleet.0.iter().for_each(|it| it.set_tiers(file.clone()).unwrap());
        let receipt = fleet.0[0].acquire(KEY, 950).await.unwrap();
        fleet.edit(|tiers| tiers.assign_policy(KEY, of(kind, 1_050)));
        receipt.settle(900);
        assert_eq!(fleet.0[1].check_n(KEY, 20).await.remaining(), 130, "{kind}");
        for between in [Policy::blocked(), Policy::unlimited()] {
            fleet.edit(|tiers| tiers.assign_policy(KEY, between));
            _ = fleet.0[1].charge(KEY, 5).await;
            fleet.0[1].credit(KEY, 5).await.unwrap();
            reload();
        }
        assert_eq!(fleet.used().await, 910, "{kind}");
        fleet.edit(|tiers| tiers.unassign(KEY));
        assert!(!fleet.0[0].check(KEY).await.is_allowed(), "{kind}");
        reload();
        assert_eq!(fleet.used().await, 910, "{kind}");
    }
}

#[tokio::test]
async fn another_shape_is_another_count_and_a_receipt_settles_on_its_own() {
    let (_server, _, store) = start().await;
    let pairs = KINDS.into_iter().flat_map(|free| KINDS.map(|pro| (free, pro)));
    for (free, pro) in pairs.filter(|(free, pro)| free != pro) {
        let fleet = Fleet::new(&store, of(free, 100), of(pro, 1_000), true);
        let [more, less] = [fleet.0[1].acquire(KEY, 30).await, fleet.0[1].acquire(KEY, 30).await];
        fleet.edit(|tiers| tiers.assign(KEY, "pro"));
        fleet.spend(900).await;
        less.unwrap().settle(5);
        more.unwrap().settle(40);
        assert_eq!(fleet.used().await, 900, "{free} to {pro}");
        fleet.edit(|tiers| tiers.unassign(KEY));
        assert_eq!(fleet.used().await, 45, "{free} to {pro} and back");
        fleet.0[0].reset(KEY).await.unwrap();
        assert_eq!(fleet.0[1].in_tier("pro").peek(KEY).await.used(), 0, "{free} and {pro}");
    }
}

#[tokio::test]
async fn a_month_is_over_when_a_key_returns_from_a_yearly_plan() {
    let (_server, clock, store) = start().await;
    let fleet = Fleet::new(&store, policy("1000/month"), policy("50k/year in UTC"), true);
    fleet.spend(1_000).await;
    fleet.edit(|tiers| tiers.assign(KEY, "pro"));
    fleet.spend(2_000).await;
    clock.advance(120 * DAY);
    fleet.edit(|tiers| tiers.unassign(KEY));
    assert_eq!(fleet.used().await, 0);
}

#[tokio::test]
async fn a_credit_reaches_what_was_used_in_a_tier_that_the_caller_named() {
    let (_server, _, store) = start().await;
    let fleet = Fleet::new(&store, policy("1000/month"), policy("100k/month"), true);
    assert!(fleet.0[0].in_tier("pro").check_n(KEY, 90_000).await.is_allowed());
    fleet.0[1].credit(KEY, 1_000).await.unwrap();
    assert_eq!(fleet.used().await, 89_000);
}

#[tokio::test]
async fn a_blocked_key_stays_blocked_under_any_policy_and_a_credit_finds_its_count() {
    let (_server, _, store) = start().await;
    let fleet = Fleet::new(&store, policy("1/s"), policy("9/s"), true);
    let plan = fleet.0[0].under(policy("100/month"));
    assert!(plan.check_n(KEY, 60).await.is_allowed());
    fleet.edit(|tiers| tiers.assign_policy(KEY, Policy::blocked()));
    assert_eq!(plan.check(KEY).await.outcome(), dripgate::Outcome::Blocked);
    fleet.0[1].credit(KEY, 15).await.unwrap();
    fleet.edit(|tiers| tiers.assign(KEY, "pro"));
    assert_eq!(plan.peek(KEY).await.used(), 45);
}

#[tokio::test]
async fn an_upgrade_refills_at_the_new_rate_from_the_assignment_on() {
    let (_server, clock, store) = start().await;
    let fleet = Fleet::new(&store, policy("1000/day"), policy("100/s"), true);
    fleet.spend(1_000).await;
    fleet.edit(|tiers| tiers.assign(KEY, "pro"));
    store.flush().await;
    clock.advance(Duration::from_secs(7));
    assert_eq!(fleet.used().await, 300);
}

#[tokio::test]
async fn changing_plans_back_and_forth_gives_the_larger_limit_once() {
    let (_server, _, store) = start().await;
    let other = limiter(&store, "other", "1M/d");
    for kind in KINDS {
        let (api, mut admitted) = (limiter(&store, kind, "1/s"), 0);
        for count in [1_000, 5_000].repeat(10) {
            let plan = api.under(of(kind, count));
            while check_all([other.limit(kind), plan.limit(KEY)], 500).await.is_allowed() {
                admitted += 500;
            }
        }
        assert_eq!((admitted, other.peek(kind).await.used()), (5_000, 5_000), "{kind}");
        assert_eq!(api.under(of(kind, 5_150)).take_up_to(KEY, 999).await, 150, "{kind}");
    }
}

#[tokio::test]
async fn a_bucket_takes_a_faster_rate_from_a_refusal_and_a_slower_one_only_with_a_charge() {
    let (_server, clock, store) = start().await;
    let api = limiter(&store, "api", "1000/day");
    assert!(api.check_n("up", 1_000).await.is_allowed());
    let fast = api.under(policy("100/s"));
    assert!(!fast.peek("up").await.is_allowed());
    clock.advance(MINUTE);
    let wait = fast.check("up").await.retry_after().unwrap();
    assert_eq!(wait.as_secs(), 9, "the peek must not have converted it");
    clock.advance(wait);
    assert!(fast.check("up").await.is_allowed());

    assert!(api.under(policy("1M/day")).check_n("down", 1_000_000).await.is_allowed());
    let slow = api.under(policy("100/day"));
    assert!(slow.check_n("down", 0).await.is_allowed());
    let wait = slow.check("down").await.retry_after().unwrap();
    assert!(wait < DAY);
    clock.advance(wait - Duration::from_micros(1));
    assert!(!slow.check("down").await.is_allowed());
    clock.advance(Duration::from_micros(1));
    assert_eq!(slow.check("down").await.reset_after(), DAY);
}

#[tokio::test]
async fn a_reset_reaches_counts_of_shapes_that_its_instance_has_never_seen() {
    let (server, _, store) = start().await;
    let leased = RedisLimiter::<str>::builder(&store, "api", policy("1/s")).leased(10);
    let (one, two) = (leased.build().unwrap(), limiter(&store, "api", "1/s"));
    for resetter in [&two, &one] {
        for kind in KINDS {
            assert!(one.under(of(kind, 5)).charge(KEY, 5).await.is_allowed(), "{kind}");
        }
        resetter.reset(KEY).await.unwrap();
        assert!(matches!(&server.keys()[..], [only] if only.ends_with(":shapes")));
    }
    let monthly = one.under(policy("5/month"));
    assert!(monthly.check_n(KEY, 5).await.is_allowed() && !monthly.check(KEY).await.is_allowed());
    one.reset(KEY).await.unwrap();
    assert!(monthly.check(KEY).await.is_allowed());
}

#[tokio::test]
async fn a_given_policy_that_the_script_cannot_keep_is_left_to_the_fallback() {
    let (_server, _, store) = start().await;
    let api = limiter(&store, "api", "1/s");
    let inexact = api.under(policy("fixed-window 1/1500ns"));
    let decisions = [inexact.check(KEY).await, inexact.check(KEY).await];
    assert_eq!(
        decisions.map(|it| (it.is_allowed(), it.is_degraded())),
        [(true, true), (false, true)]
    );
    assert!(store.last_error().unwrap().to_string().contains("whole number of microseconds"));
}

#[tokio::test]
async fn without_keep_usage_each_tier_counts_alone_and_a_move_counts_once() {
    let (server, _, store) = start().await;
    for kind in KINDS {
        let fleet = Fleet::new(&store, of(kind, 100), of(kind, 1_000), false);
        assert!(fleet.0[0].in_tier("free").check_n(KEY, 60).await.is_allowed());
        assert_eq!(fleet.0[0].in_tier("pro").check_n(KEY, 7).await.used(), 7, "{kind}");
        for (instance, used) in fleet.0.iter().zip([72, 77]) {
            instance.move_key(KEY, "free", "pro").await.unwrap();
            assert_eq!(instance.in_tier("pro").check_n(KEY, 5).await.used(), used, "{kind}");
        }
        assert_eq!(fleet.0[1].check(KEY).await.used(), 1, "{kind}");
        let error = fleet.0[0].move_key(KEY, "free", "gold").await.unwrap_err();
        assert!(error.to_string().contains(r#""gold" is not defined"#), "{error}");
        fleet.0[0].reset(KEY).await.unwrap();
        assert_eq!(server.keys(), [""; 0], "{kind}");
    }
}

#[tokio::test]
async fn only_replace_tiers_changes_a_tiers_shape() {
    let (_server, _, store) = start().await;
    let fleet = Fleet::new(&store, policy("100/d"), policy("1/s"), true);
    fleet.spend(60).await;
    let (limiter, monthly) = (&fleet.0[0], tiers(policy("100/month"), policy("1/s")));
    let edited =
        limiter.update_tiers(|tiers| _ = tiers.set_tier_policy("free", policy("100/month")));
    for result in [edited, limiter.set_tiers(monthly.clone())] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::CannotCarryOver);
    }
    assert_eq!(fleet.used().await, 60);
    limiter.replace_tiers(monthly).unwrap();
    assert_eq!(limiter.check(KEY).await.used(), 1);
}

#[tokio::test]
async fn assigning_one_key_allocates_no_more_when_many_are_listed() {
    let (_server, _, store) = start().await;
    let [few, many] = [10, 100_000].map(|listed| {
        let mut tiers = tiers(policy("1/s"), policy("9/s"));
        (0..listed).for_each(|key| _ = tiers.assign(key.to_string(), "pro"));
        let limiter = RedisTieredLimiter::<str>::new(&store, "api", tiers).unwrap();
        let assign = || limiter.update_tiers(|tiers| _ = tiers.assign(KEY, "pro")).unwrap();
        let allocations = allocation_counter::measure(assign).count_total;
        assert_eq!(limiter.policy(KEY), policy("9/s"));
        allocations
    });
    assert!(many <= few + 10, "{few} and {many}");
}

#[tokio::test]
async fn a_reservation_under_a_slower_rate_waits_no_longer_for_the_old_debt() {
    let (_server, _, store) = start().await;
    let api = limiter(&store, "api", "1M/day");
    assert!(api.check_n(KEY, 1_000_000).await.is_allowed());
    let slow = api.under(policy("100/day"));
    assert!(slow.charge(KEY, 1).await.reset_after() < 2 * DAY);
    assert!(slow.wait(KEY, 1).within(MINUTE).await.unwrap_err().retry_after().unwrap() < DAY);
    let [first, second] =
        [slow.reserve(KEY, 1).await, slow.reserve(KEY, 1).await].map(|it| it.unwrap().delay());
    assert!(first < DAY + DAY / 100 && second - first == DAY / 100, "{first:?} {second:?}");
}

#[tokio::test]
async fn a_move_during_an_outage_gains_nothing() {
    let (server, _, store) = start().await;
    let fleet = Fleet::new(&store, policy("100/month"), policy("150/month"), true);
    fleet.0[0].set_instances(1).unwrap();
    fleet.spend(60).await;
    server.run("ACL SETUSER default -eval -evalsha");
    assert_eq!(fleet.0[0].take_up_to(KEY, 999).await, 40);
    fleet.edit(|tiers| tiers.assign(KEY, "pro"));
    assert_eq!(fleet.0[0].take_up_to(KEY, 999).await, 50);
    server.run("ACL SETUSER default +eval +evalsha");
    eventually("it is back", async || store.is_available()).await;
    store.flush().await;
    assert_eq!(fleet.used().await, 150);
}

#[tokio::test]
async fn limiters_here_and_on_the_server_reload_all_or_none() {
    let (_server, _, store) = start().await;
    let tiers = |text| tiers(policy(text), policy("1/s"));
    let [one, two] = ["one", "two"]
        .map(|name| RedisTieredLimiter::<str>::new(&store, name, tiers("10/s")).unwrap());
    let here = TieredLimiter::<str>::new(tiers("10/s")).unwrap();
    let reload = |[a, b, c]: [&'static str; 3]| {
        let result = set_all_tiers([
            one.stage_tiers(tiers(a)),
            two.stage_tiers(tiers(b)),
            here.stage_tiers(tiers(c)),
        ]);
        (result.is_ok(), [one.policy(KEY), two.policy(KEY), here.policy(KEY)].map(|it| it.count()))
    };
    assert_eq!(reload(["20/s", "7/31536000000000001ns", "40/s"]), (false, [10; 3]));
    assert_eq!(reload(["20/s", "30/s", "sliding-log 40/s"]), (false, [10; 3]));
    assert_eq!(reload(["20/s", "30/s", "40/s"]), (true, [20, 30, 40]));
}
