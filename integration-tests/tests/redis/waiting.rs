//! Waiting for a turn.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use dripgate::fleet::{RedisLimiter, RedisTieredLimiter, WhenAway};
use dripgate::{ManualClock, Outcome, Tiers};
use futures_util::FutureExt;
use tokio::task::JoinHandle;

use crate::arithmetic::{EVERY_ALGORITHM, clock_at};
use crate::{Server, eventually, limiter, policy, store, store_on};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

struct Rig {
    server: Server,
    clock: ManualClock,
    limiter: RedisLimiter<str>,
    /// The numbers of the waiters that have left.
    gone: Arc<Mutex<Vec<usize>>>,
}

impl Rig {
    /// With nothing left.
    async fn new(text: &str) -> Self {
        let (server, clock) = (Server::start(), clock_at(1_800_000_000));
        let limiter = limiter(&store_on(&server, &clock).await, "api", text);
        let first = if text.starts_with("leaky") { 1 } else { policy(text).burst() };
        assert!(limiter.check_n("key", first).await.is_allowed());
        Self { server, clock, limiter, gone: Arc::default() }
    }

    fn spawn(&self, number: usize, cost: u64) -> JoinHandle<()> {
        let (limiter, gone) = (self.limiter.clone(), self.gone.clone());
        tokio::spawn(async move {
            let receipt = limiter.wait("key", cost).await.unwrap();
            assert_eq!((receipt.cost(), receipt.delay()), (cost, Duration::ZERO));
            gone.lock().unwrap().push(number);
        })
    }

    /// Waits until just these have left, and the next sleeps.
    async fn rests_with(&self, gone: &[usize], sleepers: usize) {
        let rests = async || *self.gone.lock().unwrap() == gone && self.clock.waiters() == sleepers;
        eventually(&format!("{gone:?} have left"), rests).await;
    }
}

#[tokio::test]
async fn waiters_leave_in_order_and_those_who_give_up_cost_nothing() {
    for text in ["1/min", "leaky-bucket 1/min queue 1", "fixed-window 1/min", "sliding-log 1/min"] {
        let rig = Rig::new(text).await;
        let waiters: Vec<_> = (0..1_000).map(|number| rig.spawn(number, 1)).collect();
        rig.rests_with(&[], 1).await;
        let stay = [3, 500, 999];
        for (number, waiter) in waiters.into_iter().enumerate() {
            if !stay.contains(&number) {
                waiter.abort();
                assert!(waiter.await.is_err());
            }
        }
        for count in 0..3 {
            rig.rests_with(&stay[..count], 1).await;
            rig.clock.advance(MINUTE - SECOND);
            rig.rests_with(&stay[..count], 1).await;
            rig.clock.advance(SECOND);
        }
        rig.rests_with(&stay, 0).await;
        assert_eq!(rig.limiter.peek("key").await.used(), 1, "{text}");
    }
}

#[tokio::test]
async fn a_wait_that_is_dropped_before_its_answer_is_given_back() {
    for text in EVERY_ALGORITHM {
        let rig = Rig::new(text).await;
        assert!(rig.limiter.wait("new", 5).now_or_never().is_none());
        assert_eq!(rig.limiter.wait("new", 20).await.unwrap().decision().used(), 20, "{text}");
    }
}

#[tokio::test]
async fn no_check_passes_a_buckets_waiter_and_no_burst_bounds_it() {
    let rig = Rig::new("1/s burst 5").await;
    rig.spawn(0, 60);
    for _ in 0..6 {
        rig.rests_with(&[], 1).await;
        assert!(!rig.limiter.check("key").await.is_allowed());
        rig.clock.advance(10 * SECOND);
    }
    rig.rests_with(&[0], 0).await;
    let window = limiter(&store(&rig.server).await, "window", "fixed-window 5/s");
    assert_eq!(window.wait("key", 6).await.unwrap_err().outcome(), Outcome::Impossible);
}

#[tokio::test]
async fn a_deadline_that_cannot_be_met_fails_at_once_and_charges_nothing() {
    for (text, alone, queued) in
        [("1/min", 1, 4), ("leaky-bucket 1/min queue 1", 1, 4), ("fixed-window 1/min", 1, 1)]
    {
        let rig = Rig::new(text).await;
        let wait_within = async |patience| {
            let refusal = rig.limiter.wait("key", 1).within(patience).await.unwrap_err();
            (refusal.outcome(), refusal.retry_after().unwrap())
        };
        assert_eq!(wait_within(59 * SECOND).await, (Outcome::Limited, alone * MINUTE), "{text}");
        assert_eq!(rig.limiter.peek("key").await.used(), 1);
        (0..3).for_each(|number| drop(rig.spawn(number, 1)));
        rig.rests_with(&[], 1).await;
        let patience = queued * MINUTE - SECOND;
        assert_eq!(wait_within(patience).await, (Outcome::Limited, queued * MINUTE), "{text}");
    }
}

#[tokio::test]
async fn a_waiter_follows_another_instances_block_unblock_credit_and_reset() {
    for text in ["1/min", "fixed-window 1/min"] {
        let rig = Rig::new(text).await;
        let other = limiter(&store_on(&rig.server, &rig.clock).await, "api", text);
        (0..3).for_each(|number| drop(rig.spawn(number, 1)));
        rig.rests_with(&[], 1).await;
        other.block_for("key", 60 * MINUTE).await.unwrap();
        for span in [SECOND, 2 * MINUTE] {
            rig.clock.advance(span);
            rig.rests_with(&[], 1).await;
        }
        other.unblock("key").await.unwrap();
        rig.clock.advance(SECOND);
        rig.rests_with(&[0], 1).await;
        other.reset("key").await.unwrap();
        rig.clock.advance(SECOND);
        rig.rests_with(&[0, 1], 1).await;
        other.credit("key", 1).await.unwrap();
        rig.clock.advance(SECOND);
        rig.rests_with(&[0, 1, 2], 0).await;
    }
}

#[tokio::test]
async fn a_waiter_follows_its_key_to_another_tier_and_starts_no_block() {
    let (server, clock) = (Server::start(), clock_at(100));
    let mut tiers = Tiers::new("free", policy("1/d"));
    tiers.set_tier_policy("pro", policy("100/s"));
    let builder =
        RedisTieredLimiter::<str>::builder(&store_on(&server, &clock).await, "api", tiers);
    let limiter = builder.block_when_limited(MINUTE).build().unwrap();
    limiter.wait("key", 1).await.unwrap();
    assert!(limiter.in_tier("free").wait("key", 1).within(SECOND).await.is_err());
    let upgrade = async {
        eventually("it sleeps", async || clock.waiters() == 1).await;
        limiter.update_tiers(|tiers| _ = tiers.assign("key", "pro")).unwrap();
        clock.advance(SECOND);
    };
    let (receipt, ()) = tokio::join!(limiter.wait("key", 1), upgrade);
    assert_eq!(receipt.unwrap().decision().limit(), 100);
    // The turn in the old tier was given back, and the first call still counts.
    assert_eq!(limiter.peek("key").await.used(), 2);
}

#[tokio::test]
async fn with_room_to_spare_waiters_share_scripts() {
    let server = Server::start();
    let limiter = limiter(&store(&server).await, "api", "100000/d");
    server.count_scripts();
    let waits = (0..1_000).map(|_| limiter.wait("key", 1));
    assert!(futures_util::future::join_all(waits).await.iter().all(Result::is_ok));
    assert!(server.scripts() < 200, "{}", server.scripts());
}

#[tokio::test]
async fn without_the_server_waiters_keep_to_the_fallback() {
    let mut rig = Rig::new("1/min").await;
    let builder = RedisLimiter::<str>::builder(&store(&rig.server).await, "api", policy("1/s"));
    let refusing = builder.when_away(WhenAway::Refuse).build().unwrap();
    rig.server.kill();
    assert_eq!(refusing.wait("key", 1).await.unwrap_err().outcome(), Outcome::Unavailable);
    (0..2).for_each(|number| drop(rig.spawn(number, 1)));
    for gone in [&[][..], &[0]] {
        rig.rests_with(gone, 1).await;
        rig.clock.advance(MINUTE);
    }
    rig.rests_with(&[0, 1], 0).await;
}

#[tokio::test]
async fn on_the_servers_clock_two_instances_share_one_pace() {
    let server = Server::start();
    let text = "leaky-bucket 500/s queue 1";
    let fleet =
        [limiter(&store(&server).await, "api", text), limiter(&store(&server).await, "api", text)];
    let started = std::time::Instant::now();
    let waits = fleet.iter().cycle().take(200).map(|instance| instance.wait("key", 1));
    assert!(futures_util::future::join_all(waits).await.iter().all(Result::is_ok));
    assert!(started.elapsed() >= 199 * SECOND / 500);
}
