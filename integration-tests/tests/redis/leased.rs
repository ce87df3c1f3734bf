//! Leased mode.

use std::time::Duration;

use dripgate::fleet::{RedisLimiter, RedisStore, RedisTieredLimiter};
use dripgate::{ManualClock, Outcome, Tiers};

use crate::{Server, eventually, flood, limiter, policy, store_on};

fn leased(store: &RedisStore, text: &str, block: u64) -> RedisLimiter<str> {
    RedisLimiter::builder(store, "api", policy(text)).leased(block).max_keys(64).build().unwrap()
}

async fn start() -> (Server, RedisStore, ManualClock) {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    (server, store, clock)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_flood_costs_one_script_for_each_block() {
    let (server, store, clock) = start().await;
    let limiter = leased(&store, "1000/1000s", 100);
    server.count_scripts();
    assert_eq!(flood(&limiter, "key", 50, 2_000).await, 1_000);
    assert_eq!(limiter.check_n("key", 1_001).await.outcome(), Outcome::Impossible);
    assert_eq!(server.scripts(), 10);

    let wait = limiter.check("key").await.retry_after().unwrap();
    assert!((1_000..=1_001).contains(&wait.as_millis()));
    clock.advance(wait - Duration::from_nanos(1));
    assert!(!limiter.check("key").await.is_allowed());
    clock.advance(Duration::from_nanos(1));
    assert!(limiter.check("key").await.is_allowed());
}

#[tokio::test]
async fn a_fleet_keeps_to_the_rate_and_the_burst_bound_in_every_span() {
    const BLOCK: u64 = 10;
    let (_server, store, clock) = start().await;
    let fleet = [(); 4].map(|()| leased(&store, "100/s burst 50", BLOCK));
    let mut random = fastrand::Rng::with_seed(1);
    // The total admitted by each 10 ms step, in which one token refills.
    let mut totals = vec![0];
    for step in 0..1_500 {
        let mut total = *totals.last().unwrap();
        let is_quiet = step % 500 < 150;
        for _ in 0..if is_quiet { u32::from(step % 30 == 0) } else { 8 } {
            let cost = random.u64(1..=3);
            let decision = fleet[random.usize(..4)].check_n("key", cost).await;
            total += if decision.is_allowed() { cost } else { 0 };
        }
        totals.push(total);
        clock.advance(Duration::from_millis(10));
    }
    for (from, before) in totals.iter().enumerate() {
        for (steps, after) in (0..).zip(&totals[from + 1..]) {
            let stranded = if from == 0 { 0 } else { 4 * (BLOCK - 1) };
            assert!(after - before <= 50 + steps + stranded, "{steps} steps from {from}");
        }
    }
    assert!(totals[1_500] >= 3 * 350, "only {} were admitted", totals[1_500]);
}

#[tokio::test]
async fn a_large_cost_adds_to_the_stock_and_its_refusal_spares_small_ones() {
    let (server, store, _) = start().await;
    let limiter = leased(&store, "20/h", 5);
    assert_eq!(limiter.check("key").await.remaining(), 4);
    assert_eq!(limiter.check_n("key", 12).await.remaining(), 0);
    assert_eq!(limiter.check("key").await.remaining(), 4);
    assert_eq!(limiter.check_n("key", 7).await.outcome(), Outcome::Limited);
    server.count_scripts();
    assert_eq!(limiter.peek_n("key", 8).await.outcome(), Outcome::Limited);
    assert_eq!(server.scripts(), 0);
    assert!(limiter.check_n("key", 6).await.is_allowed());
    assert!(!limiter.check("key").await.is_allowed());
}

#[tokio::test]
async fn stock_and_refunds_never_reach_the_next_window() {
    let (_server, store, clock) = start().await;
    let limiter = leased(&store, "fixed-window 100/min", 40);
    clock.set(Duration::from_millis(59_900));
    let receipt = limiter.acquire("key", 5).await.unwrap();
    clock.set(Duration::from_secs(60));
    assert_eq!(flood(&limiter, "key", 1, 50).await, 50);
    receipt.refund();
    assert_eq!(flood(&limiter, "key", 1, 200).await, 50);
}

#[tokio::test]
async fn a_refund_goes_to_the_stock_and_a_debt_to_the_server() {
    let (_server, store, _) = start().await;
    let (leased, central) = (leased(&store, "100/h", 10), limiter(&store, "api", "100/h"));
    leased.acquire("key", 8).await.unwrap().settle(3);
    assert_eq!(leased.peek("key").await.remaining(), 7);
    leased.acquire("key", 1).await.unwrap().settle(31);
    assert_eq!(central.peek("key").await.remaining(), 60);
}

#[tokio::test]
async fn a_reset_or_a_new_policy_ends_a_remembered_refusal() {
    let (_server, store, _) = start().await;
    let limiter = leased(&store, "3/h", 10);
    assert_eq!(flood(&limiter, "key", 1, 9).await, 3);
    limiter.reset("key").await.unwrap();
    assert_eq!(flood(&limiter, "key", 1, 9).await, 3);
    limiter.set_policy(policy("8/h")).unwrap();
    assert_eq!(flood(&limiter, "key", 1, 9).await, 5);
}

#[tokio::test]
async fn more_keys_than_the_table_holds_never_exceed_their_limits() {
    let (_server, store, _) = start().await;
    let builder = RedisLimiter::<u32>::builder(&store, "api", policy("6/h"));
    let limiter = builder.leased(2).max_keys(4).build().unwrap();
    let mut admitted = [0; 100];
    for _ in 0..10 {
        for (key, count) in (0..).zip(&mut admitted) {
            *count += u32::from(limiter.check(&key).await.is_allowed());
        }
    }
    assert!(admitted.iter().all(|count| (3..=6).contains(count)), "{admitted:?}");
}

#[tokio::test]
async fn a_caller_that_leaves_does_not_lose_the_block() {
    let (server, store, _) = start().await;
    let limiter = leased(&store, "10/h", 10);
    server.freeze();
    assert!(tokio::time::timeout(Duration::from_millis(20), limiter.check("key")).await.is_err());
    server.thaw();
    assert_eq!(flood(&limiter, "key", 1, 20).await, 9);
}

#[tokio::test]
async fn stock_is_spent_before_the_fallback() {
    let (mut server, store, _) = start().await;
    let limiter = leased(&store, "100/h", 3);
    assert!(limiter.check("key").await.is_allowed());
    server.kill();
    for is_degraded in [false, false, true, true] {
        assert_eq!(limiter.check("key").await.is_degraded(), is_degraded);
    }
    server.restart();
    eventually("it is back", async || !limiter.check("key").await.is_degraded()).await;
}

#[tokio::test]
async fn a_block_is_at_most_a_share_of_each_tiers_burst_and_a_queue_is_not_leased() {
    let (_server, store, _) = start().await;
    let mut tiers = Tiers::new("free", policy("8/h"));
    tiers.set_tier_policy("paid", policy("1000/h"));
    tiers.set_tier_policy("paced", policy("leaky-bucket 1/s queue 50"));
    let builder = RedisTieredLimiter::<str>::builder(&store, "api", tiers);
    let limiter = builder.leased(100).instances(4).build().unwrap();
    assert_eq!(limiter.check("key").await.remaining(), 1);
    assert_eq!(limiter.in_tier("paid").check("key").await.remaining(), 99);
    assert!(limiter.in_tier("paced").check("other").await.is_allowed());
    assert!(!limiter.in_tier("paced").check("other").await.is_allowed());
}

#[tokio::test]
async fn tokens_that_a_full_table_cannot_keep_go_back_to_the_server() {
    let (_server, store, _) = start().await;
    let builder = RedisLimiter::<u64>::builder(&store, "api", policy("10/month"));
    let limiter = builder.leased(5).max_keys(1).build().unwrap();
    for round in 0..11 {
        for key in 0..600 {
            assert_eq!(limiter.check(&key).await.is_allowed(), round < 10, "{key} in {round}");
        }
    }
}

#[tokio::test]
async fn the_refund_of_a_cost_above_the_block_is_not_stranded() {
    let (_server, store, _) = start().await;
    let (leased, central) = (leased(&store, "1000/h", 10), limiter(&store, "api", "1000/h"));
    assert_eq!(leased.check("key").await.remaining(), 9);
    // It takes the stock of 9, and all 990 that the server has left.
    leased.acquire("key", 999).await.unwrap().settle(4);
    assert_eq!(central.peek("key").await.remaining(), 990);
    assert_eq!(leased.peek("key").await.remaining(), 5);
    assert!(leased.check_n("key", 995).await.is_allowed());
    assert!(!leased.check("key").await.is_allowed());
}

#[tokio::test]
async fn idle_stock_is_under_a_block_and_lapses_when_the_key_has_recovered() {
    let (_server, store, clock) = start().await;
    let fleet = [(); 3].map(|()| leased(&store, "60/min", 10));
    for instance in &fleet {
        assert!(instance.check("key").await.is_allowed());
    }
    // Two idle instances hold 9 each.
    assert_eq!(flood(&fleet[0], "key", 1, 99).await, 60 - 3 - 2 * 9);
    clock.advance(Duration::from_secs(60));
    assert_eq!(flood(&fleet[1], "key", 1, 99).await, 60);
}
