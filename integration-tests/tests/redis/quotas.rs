//! Calendar windows, what a decision says was used, and credits.

use std::time::Duration;

use dripgate::fleet::RedisLimiter;
use dripgate::{Limiter, Outcome};

use crate::arithmetic::{EVERY_ALGORITHM, assert_same, clock_at};
use crate::{Server, limiter, policy, store, store_on};

const DAY: Duration = Duration::from_secs(86_400);
/// 2028-02-01 at 00:00 UTC, in a leap year.
const FEBRUARY: u64 = 1_832_976_000;

#[tokio::test]
async fn calendars_and_credits_equal_the_engines() {
    let server = Server::start();
    let calendars =
        ["20/month", "20/day in America/Santiago", "20/week in Asia/Kolkata", "20/year in UTC"];
    for (seed, text) in (0..).zip(calendars.iter().chain(&EVERY_ALGORITHM)) {
        let (mut random, clock) = (fastrand::Rng::with_seed(seed), clock_at(FEBRUARY));
        let shared = limiter(&store_on(&server, &clock).await, "api", text);
        let local = Limiter::<str>::builder(policy(text)).clock(clock.clone()).build().unwrap();
        for step in 0..150 {
            let longest = policy(text).period().as_millis() as u64 / if seed == 3 { 8 } else { 1 };
            clock.advance(Duration::from_millis(random.u64(..longest) >> random.u32(..4)));
            let (key, cost, context) = (*text, random.u64(..23), format!("{text}, {step}"));
            match random.u8(..5) {
                0 => assert_same(shared.charge(key, cost).await, local.charge(key, cost), &context),
                1 => _ = (shared.credit(key, cost / 2).await.unwrap(), local.credit(key, cost / 2)),
                2 => {
                    if let (Ok(shared), Ok(local)) =
                        (shared.acquire(key, cost).await, local.acquire(key, cost))
                    {
                        shared.settle(3);
                        local.settle(3);
                    }
                }
                _ => {
                    assert_same(shared.check_n(key, cost).await, local.check_n(key, cost), &context)
                }
            }
            assert_same(shared.peek_n(key, cost).await, local.peek_n(key, cost), &context);
        }
    }
}

#[tokio::test]
async fn a_month_counts_trillions_and_ends_on_the_first() {
    const LIMIT: u64 = 5_000_000_000_000;
    let (mut server, clock) = (Server::start(), clock_at(FEBRUARY));
    let store = store_on(&server, &clock).await;
    let builder = |name| RedisLimiter::<str>::builder(&store, name, policy("5T/month"));
    let limiters =
        [builder("central"), builder("leased").leased(100)].map(|it| it.build().unwrap());
    for limiter in &limiters {
        assert!(limiter.check_n("key", LIMIT - 50).await.is_allowed());
        assert_eq!(limiter.check("key").await.used(), LIMIT - 49);
    }
    assert!(server.keys()[0].ends_with("}:central:k2592000000000.UTC"));
    assert_eq!(limiters[0].check_n("key", 50).await.retry_after(), Some(29 * DAY));
    clock.advance(30 * DAY);
    for limiter in &limiters {
        let decision = limiter.check("key").await;
        assert_eq!((decision.used(), decision.limit()), (1, LIMIT));
    }
    assert_eq!(limiters[0].check_n("key", LIMIT - 1).await.reset_after(), 30 * DAY);
    server.kill();
    assert_eq!(limiters[0].check("key").await.retry_after(), Some(30 * DAY));
}

#[tokio::test]
async fn a_step_back_grants_no_window_twice() {
    let (server, clock) = (Server::start(), clock_at(FEBRUARY - 1));
    let limiter = limiter(&store_on(&server, &clock).await, "api", "10/month");
    assert!(limiter.check_n("key", 10).await.is_allowed());
    // The server's own clock would expire it at the step forward.
    assert!(server.command::<u64>(&["TTL", &server.keys()[0]]) > 29 * 86_400);
    let set = |seconds| clock.set(Duration::from_secs(seconds));
    set(FEBRUARY);
    assert_eq!(limiter.peek("key").await.remaining(), 10);
    set(FEBRUARY - 1);
    assert_eq!(limiter.peek("key").await.remaining(), 0);
    set(FEBRUARY);
    limiter.acquire("key", 4).await.unwrap().refund();
    assert_eq!(limiter.peek("key").await.remaining(), 10);
    set(FEBRUARY - 1);
    assert_eq!(limiter.take_up_to("key", 99).await, 10);
    set(FEBRUARY);
    assert_eq!(limiter.check("key").await.retry_after(), Some(29 * DAY));
}

#[tokio::test]
async fn a_calendar_follows_the_servers_clock() {
    let server = Server::start();
    let store = store(&server).await;
    let [before, _]: [u64; 2] = server.command(&["TIME"]);
    let left = limiter(&store, "api", "1/day in UTC").check("key").await.reset_after().as_secs();
    let [after, _]: [u64; 2] = server.command(&["TIME"]);
    assert!((before..=after + 1).any(|now| (now + left).is_multiple_of(86_400)));
}

#[tokio::test]
async fn a_decision_tells_its_limit_and_what_is_used_past_it() {
    let server = Server::start();
    let store = store(&server).await;
    let builder = |name| RedisLimiter::<str>::builder(&store, name, policy("1000/30d"));
    for limiter in [builder("central"), builder("leased").leased(100)].map(|it| it.build().unwrap())
    {
        let told = async |cost| {
            let decision = limiter.check_n("key", cost).await;
            (decision.outcome(), decision.limit(), decision.used())
        };
        assert_eq!(told(60).await, (Outcome::Allowed, 1_000, 60));
        assert_eq!(told(40).await, (Outcome::Allowed, 1_000, 100));
        assert_eq!(told(1_001).await, (Outcome::Impossible, 1_000, 100));
        assert_eq!(limiter.charge("key", 4_900).await.used(), 5_000);
        for _ in 0..2 {
            assert_eq!(told(1).await, (Outcome::Limited, 1_000, 5_000));
        }
        limiter.credit("key", 4_500).await.unwrap();
        assert_eq!(told(1).await, (Outcome::Allowed, 1_000, 501));
        limiter.credit("key", u64::MAX).await.unwrap();
        assert_eq!(limiter.peek_n("key", 0).await.used(), 0);
    }
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn an_instance_whose_date_is_wrong_learns_the_servers() {
    let (server, clock) = (Server::start(), clock_at(0));
    let limiter = limiter(&store_on(&server, &clock).await, "api", "10/month");
    // The call is dated when it is queued, and its script when it is sent.
    let mut check = std::pin::pin!(limiter.check("key"));
    assert!(futures_util::FutureExt::now_or_never(&mut check).is_none());
    clock.set(Duration::from_secs(FEBRUARY));
    let decision = check.await;
    assert_eq!((decision.used(), decision.reset_after()), (1, 29 * DAY));
    assert!(!decision.is_degraded());
}
