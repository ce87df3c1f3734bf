//! An outage hands out no second quota, and what it admits is charged once.

use std::time::Duration;

use dripgate::fleet::{RedisLimiter, RedisStore, RedisTieredLimiter, WhenAway, check_all};
use dripgate::{ManualClock, Outcome, Tiers};
use futures_util::FutureExt;

use crate::arithmetic::{EVERY_ALGORITHM, clock_at};
use crate::{Server, eventually, limiter, policy, store_on};

const DAY: Duration = Duration::from_secs(86_400);

/// The server keeps its data, and refuses every script.
pub fn shut(server: &Server) {
    server.run("ACL SETUSER default -eval -evalsha");
}

pub async fn reopen(server: &Server, store: &RedisStore) {
    server.run("ACL SETUSER default +eval +evalsha");
    eventually("the server is back", async || store.is_available()).await;
}

pub async fn start() -> (Server, ManualClock, RedisStore) {
    let (server, clock) = (Server::start(), clock_at(1_800_000_000));
    let store = store_on(&server, &clock).await;
    (server, clock, store)
}

async fn admitted(limiter: &RedisLimiter<str>, key: &str, calls: u64) -> u64 {
    let mut admitted = 0;
    for _ in 0..calls {
        let decision = limiter.check(key).await;
        assert!(decision.is_degraded());
        admitted += u64::from(decision.is_allowed());
    }
    admitted
}

pub async fn used(limiter: &RedisLimiter<str>, key: &str) -> u64 {
    let decision = limiter.peek_n(key, 0).await;
    assert!(!decision.is_degraded());
    decision.used()
}

#[tokio::test]
async fn an_exhausted_key_is_still_refused_and_for_as_long() {
    let (mut server, clock, store) = start().await;
    let mut limits = Vec::new();
    for text in EVERY_ALGORITHM.iter().chain(&["1000/30d", "1000/month"]) {
        for block in [None, Some(5)] {
            let name = format!("{text} {block:?}");
            let builder = RedisLimiter::<str>::builder(&store, &name, policy(text)).instances(1);
            let ours = block.into_iter().fold(builder, |it, block| it.leased(block));
            let burst = policy(text).burst();
            assert!(limiter(&store, &name, text).charge("key", burst).await.is_allowed());
            limits.push((ours.build().unwrap(), text));
        }
    }
    clock.advance(Duration::from_millis(100));
    let mut waits = Vec::new();
    for (limiter, _) in &limits {
        waits.push(limiter.check("key").await.retry_after().unwrap());
    }
    server.kill();
    for ((limiter, text), wait) in limits.iter().zip(waits) {
        let refusal = limiter.check_n("key", 1).await;
        assert!(refusal.retry_after().unwrap() + Duration::from_millis(2) > wait, "{text}");
        assert!(limiter.check("another").await.is_allowed(), "{text}");
    }
    clock.advance(31 * DAY);
    for (limiter, text) in &limits {
        assert!(limiter.check_n("key", policy(text).burst()).await.is_allowed(), "{text}");
    }
}

#[tokio::test]
async fn a_fleet_shares_what_was_left_and_the_server_learns_of_it_once() {
    for text in ["1000/30d", "1000/month", "sliding-counter 1000/d", "sliding-log 1000/d"] {
        let (server, _, store) = start().await;
        let builder = || RedisLimiter::<str>::builder(&store, "api", policy(text)).max_keys(8);
        let fleet = [(); 4].map(|()| builder().instances(4).build().unwrap());
        assert!(fleet[0].check_n("key", 600).await.is_allowed());
        for instance in &fleet {
            assert_eq!(used(instance, "key").await, 600);
        }
        shut(&server);
        for (instance, calls) in fleet.iter().zip([500, 500, 500, 30]) {
            assert_eq!(admitted(instance, "key", calls).await, calls.min(100), "{text}");
        }
        reopen(&server, &store).await;
        store.flush().await;
        for instance in &fleet {
            assert_eq!(used(instance, "key").await, 930, "{text}");
        }
    }
}

#[tokio::test]
async fn a_keys_first_call_after_an_outage_comes_behind_what_it_owes() {
    let (server, _, store) = start().await;
    let limiter = RedisLimiter::<u64>::new(&store, "api", policy("10/d")).unwrap();
    shut(&server);
    for key in 0..3_000 {
        assert!(limiter.check_n(&key, 10).await.is_allowed());
    }
    reopen(&server, &store).await;
    let checks = (0..3_000).map(async |key| limiter.check(&key).await);
    for decision in futures_util::future::join_all(checks).await {
        assert_eq!((decision.outcome(), decision.used()), (Outcome::Limited, 10));
    }
}

#[tokio::test]
async fn what_has_stopped_counting_is_not_charged() {
    let (server, clock, store) = start().await;
    let (bucket, window) =
        (limiter(&store, "b", "10/d"), limiter(&store, "w", "fixed-window 10/d"));
    shut(&server);
    for calls in [10, 10, 4] {
        clock.advance(DAY);
        for limiter in [&bucket, &window] {
            assert_eq!(admitted(limiter, "key", calls).await, calls);
        }
    }
    reopen(&server, &store).await;
    assert_eq!([used(&bucket, "key").await, used(&window, "key").await], [4, 4]);
}

#[tokio::test]
async fn the_refill_of_an_outage_is_handed_out_once() {
    let (server, clock, store) = start().await;
    let limiter = limiter(&store, "api", "1000/30d");
    assert!(limiter.check_n("key", 1_000).await.is_allowed());
    shut(&server);
    clock.advance(15 * DAY);
    assert_eq!(admitted(&limiter, "key", 1_000).await, 500);
    reopen(&server, &store).await;
    assert_eq!(used(&limiter, "key").await, 1_000);
}

#[tokio::test]
async fn receipts_and_groups_leave_only_their_true_cost() {
    for (when_away, due) in
        [(WhenAway::LocalShare, 44), (WhenAway::Admit, 44), (WhenAway::Refuse, 30)]
    {
        let (server, _, store) = start().await;
        let builder = RedisLimiter::<str>::builder(&store, "api", policy("fixed-window 100/d"));
        let (ours, tight) =
            (builder.when_away(when_away).build().unwrap(), limiter(&store, "t", "1/d"));
        let early = ours.acquire("key", 10).await.unwrap();
        shut(&server);
        assert!(ours.peek_n("key", 7).await.is_degraded());
        early.settle(30);
        for actual in [4, 10] {
            if let Ok(receipt) = ours.acquire("key", 8).await {
                receipt.settle(actual);
            }
        }
        assert!(!check_all([ours.limit("key"), tight.limit("key")], 2).await.is_allowed());
        reopen(&server, &store).await;
        assert_eq!(used(&ours, "key").await, due, "{when_away:?}");
    }
}

#[tokio::test]
async fn a_refund_reaches_the_server_whenever_it_is_made() {
    for text in ["1000/30d", "1000/month", "sliding-counter 1000/d", "sliding-log 1000/d"] {
        let (server, _, store) = start().await;
        let limiter = limiter(&store, "api", text);
        let before = limiter.acquire("key", 100).await.unwrap();
        shut(&server);
        before.settle(1);
        let mut during = Vec::new();
        for _ in 0..3 {
            during.push(limiter.acquire("key", 250).await.unwrap());
        }
        reopen(&server, &store).await;
        // Its refund is made while the charge is under way, and the others' after.
        let mut sending = Box::pin(limiter.peek("key"));
        assert!(sending.as_mut().now_or_never().is_none());
        during.pop().unwrap().settle(20);
        store.flush().await;
        assert_eq!(used(&limiter, "key").await, 521, "{text}");
        during.into_iter().for_each(|receipt| receipt.settle(10));
        assert_eq!(used(&limiter, "key").await, 41, "{text}");
    }
}

#[tokio::test]
async fn a_refund_of_what_had_stopped_counting_takes_nothing_from_later_calls() {
    let (server, clock, store) = start().await;
    let limiter = limiter(&store, "api", "fixed-window 1000/d");
    shut(&server);
    let yesterdays = limiter.acquire("key", 800).await.unwrap();
    clock.advance(DAY);
    assert_eq!(admitted(&limiter, "key", 30).await, 30);
    reopen(&server, &store).await;
    store.flush().await;
    yesterdays.refund();
    assert_eq!(used(&limiter, "key").await, 30);
}

#[tokio::test]
async fn a_wait_that_is_dropped_in_an_outage_costs_nothing() {
    let (server, clock, store) = start().await;
    let limiter = limiter(&store, "api", "10/h");
    assert!(limiter.check_n("key", 10).await.is_allowed());
    let waiting = limiter.clone();
    let waiter = tokio::spawn(async move { waiting.wait("key", 5).await });
    eventually("it has its turn", async || clock.waiters() == 1).await;
    assert_eq!(used(&limiter, "key").await, 15);
    shut(&server);
    assert!(limiter.peek("key").await.is_degraded());
    waiter.abort();
    assert!(waiter.await.is_err());
    reopen(&server, &store).await;
    assert_eq!(used(&limiter, "key").await, 10);
}

#[tokio::test]
async fn a_change_of_instances_leaves_each_share_as_full_as_it_was() {
    let (server, _, store) = start().await;
    let mut cases = Vec::new();
    for text in ["1000/30d", "1000/month", "sliding-counter 1000/d", "sliding-log 1000/d"] {
        for (from, to, cost, due) in [(4, 1, 1_000, 0), (1, 4, 400, 150), (4, 2, 400, 300)] {
            let name = format!("{text} from {from} to {to}");
            let builder = RedisLimiter::<str>::builder(&store, &name, policy(text)).max_keys(64);
            let keyed = builder.instances(from).build().unwrap();
            let mut tiers = Tiers::new("free", policy(text));
            tiers.set_tier_policy("paid", policy(text)).assign("listed", "paid");
            tiers.assign_policy("own", policy(text));
            let builder = RedisTieredLimiter::<str>::builder(&store, name + " in tiers", tiers);
            let tiered = builder.instances(from).build().unwrap();
            for key in ["any", "listed", "own"] {
                assert!(keyed.check_n(key, cost).await.is_allowed());
                assert!(tiered.check_n(key, cost).await.is_allowed());
            }
            keyed.set_instances(to).and(tiered.set_instances(to)).unwrap();
            cases.push((keyed, tiered, due));
        }
    }
    shut(&server);
    for (keyed, tiered, due) in cases {
        for key in ["any", "listed", "own"] {
            let taken = [keyed.take_up_to(key, 1_000).await, tiered.take_up_to(key, 1_000).await];
            assert_eq!(taken, [due; 2], "{key} in {}", keyed.name());
        }
    }
}

#[tokio::test]
async fn a_share_that_shrinks_in_an_outage_still_owes_all_that_it_admitted() {
    let (server, _, store) = start().await;
    let limiter = limiter(&store, "api", "1000/month");
    shut(&server);
    assert_eq!(admitted(&limiter, "key", 400).await, 400);
    limiter.set_instances(4).unwrap();
    assert_eq!(admitted(&limiter, "key", 400).await, 150);
    reopen(&server, &store).await;
    assert_eq!(used(&limiter, "key").await, 550);
}

#[tokio::test]
async fn admitting_all_leaves_a_bucket_empty_and_a_window_with_its_count() {
    let (server, _, store) = start().await;
    let limiters = ["10/d", "10/month"].map(|text| {
        let builder = RedisLimiter::<str>::builder(&store, "api", policy(text)).instances(5);
        builder.when_away(WhenAway::Admit).build().unwrap()
    });
    shut(&server);
    for limiter in &limiters {
        assert_eq!(admitted(limiter, "key", 50).await, 50);
    }
    reopen(&server, &store).await;
    assert_eq!([used(&limiters[0], "key").await, used(&limiters[1], "key").await], [10, 50]);
}

#[tokio::test]
async fn blocks_that_began_in_an_outage_reach_the_fleet() {
    let (server, clock, store) = start().await;
    let builder = RedisLimiter::<str>::builder(&store, "api", policy("1/s"));
    let ours = builder.block_when_limited(DAY).build().unwrap();
    shut(&server);
    assert_eq!(admitted(&ours, "automatic", 2).await, 1);
    for key in ["by hand", "lifted"] {
        assert!(ours.block_for(key, DAY).await.is_err());
    }
    assert!(ours.unblock("lifted").await.is_err());
    clock.advance(DAY / 4);
    reopen(&server, &store).await;
    store.flush().await;
    let other = limiter(&store, "api", "1/s");
    for (key, wait) in
        [("automatic", Some(DAY * 3 / 4)), ("by hand", Some(DAY * 3 / 4)), ("lifted", None)]
    {
        assert_eq!(other.check(key).await.retry_after(), wait, "{key}");
    }
}

#[tokio::test]
async fn a_flood_of_keys_is_refused_once_there_is_no_room_and_none_is_forgotten() {
    let (server, _, store) = start().await;
    let builder = |name| RedisLimiter::<str>::builder(&store, name, policy("10/d"));
    let limiters = [builder("fixed").max_keys(64), builder("grows")].map(|it| it.build().unwrap());
    shut(&server);
    let mut all = 0;
    for (limiter, room) in limiters.iter().zip([64..1_000, 5_000..5_001]) {
        let mut admitted = Vec::new();
        for key in (0..5_000).map(|key| key.to_string()) {
            match limiter.check_n(&key, 10).await.outcome() {
                Outcome::Allowed => admitted.push(key),
                outcome => assert_eq!(outcome, Outcome::TableFull),
            }
        }
        assert!(room.contains(&admitted.len()), "{}", admitted.len());
        for key in &admitted {
            assert_eq!(limiter.check(key).await.outcome(), Outcome::Limited);
        }
        all += admitted.len();
    }
    reopen(&server, &store).await;
    store.flush().await;
    assert_eq!(server.keys().len(), all);
}

#[tokio::test]
async fn a_flood_in_one_tier_leaves_room_for_listed_keys_and_other_tiers() {
    let (server, _, store) = start().await;
    let mut tiers = Tiers::new("free", dripgate::Tier::new(policy("10/d")).max_keys(8));
    tiers.set_tier_policy("paid", policy("99/d")).assign("listed", "free");
    let limiter = RedisTieredLimiter::<str>::new(&store, "api", tiers).unwrap();
    shut(&server);
    let mut refused = 0;
    for key in 0..2_000 {
        refused += u64::from(limiter.check(&key.to_string()).await.outcome() == Outcome::TableFull);
    }
    assert!(refused > 1_000);
    assert!(limiter.check("listed").await.is_allowed());
    assert!(limiter.in_tier("paid").check("new").await.is_allowed());
}

#[tokio::test]
async fn policies_that_come_with_the_calls_are_shared_out_and_charged_to_their_own_counts() {
    let (server, _, store) = start().await;
    let limiter = limiter(&store, "api", "1/s");
    limiter.set_instances(4).unwrap();
    let [small, large, daily] =
        ["1000/month", "5000/month", "sliding-log 40/d"].map(|it| limiter.under(policy(it)));
    assert!(small.check_n("key", 600).await.is_allowed());
    shut(&server);
    for (plan, due) in [(small, 100), (large, 1_000), (small, 0), (daily, 10)] {
        assert_eq!(plan.take_up_to("key", u64::MAX).await, due);
    }
    reopen(&server, &store).await;
    assert_eq!([large.peek("key").await.used(), daily.peek("key").await.used()], [1_700, 10]);
}

#[tokio::test]
async fn a_burst_too_small_to_split_still_refills_at_a_share_of_the_rate() {
    let (server, clock, store) = start().await;
    let limiter = limiter(&store, "api", "10/s burst 1");
    limiter.set_instances(5).unwrap();
    shut(&server);
    let mut total = 0;
    for _ in 0..100 {
        total += admitted(&limiter, "key", 3).await;
        clock.advance(Duration::from_millis(100));
    }
    assert_eq!(total, 20);
}
