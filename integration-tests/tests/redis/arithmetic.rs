//! The script beside the in-process engine, and at the edges of what doubles can hold.

use std::time::Duration;

use dripgate::fleet::RedisLimiter;
use dripgate::{Decision, ErrorKind, Limiter, ManualClock, Outcome};

use crate::{Server, limiter, policy, store, store_on};

const SECOND: Duration = Duration::from_secs(1);
pub const EVERY_ALGORITHM: [&str; 7] = [
    "token-bucket 8/s burst 20",
    "gcra 8/s burst 20",
    "leaky-bucket 8/s queue 20",
    "fixed-window 20/3s",
    "fixed-window 20/3s from-first",
    "sliding-counter 20/3s",
    "sliding-log 20/3s",
];

pub fn clock_at(seconds: u64) -> ManualClock {
    let clock = ManualClock::new();
    clock.set(Duration::from_secs(seconds));
    clock
}

#[track_caller]
pub fn assert_same(shared: Decision, local: Decision, context: &str) {
    let figures = |decision: Decision| {
        let retry = decision.retry_after().unwrap_or_default();
        let spans = [retry, decision.reset_after(), decision.refill_after(), decision.delay()];
        let micros = spans.map(|span| span.as_nanos().div_ceil(1_000));
        let counts = [decision.limit(), decision.used(), decision.remaining()];
        (decision.outcome(), decision.is_degraded(), counts, micros)
    };
    assert_eq!(figures(shared), figures(local), "{context}");
}

/// The model allows refunds a range and never cancels a turn; this allows nothing.
#[tokio::test]
async fn reservations_refunds_and_cancellations_equal_the_engines() {
    let server = Server::start();
    let large = [
        "sliding-counter 7999999/d",
        "fixed-window 90000000000/30d",
        "sliding-log 400000000000000/h",
    ];
    for (seed, text) in (0..).zip(EVERY_ALGORITHM.iter().chain(&large)) {
        let (mut random, clock) = (fastrand::Rng::with_seed(seed), clock_at(1_800_000_000));
        let shared = limiter(&store_on(&server, &clock).await, text, text);
        let local = Limiter::<str>::builder(policy(text)).clock(clock.clone()).build().unwrap();
        let mut open = Vec::new();
        for step in 0..500 {
            let longest = policy(text).period().as_micros() as u64 >> random.u32(..12);
            let span = Duration::from_micros(random.u64(..=longest) * random.u64(..2));
            clock.advance(span);
            // The server keeps no record of each receipt, so only a bucket's prompt refund is as
            // exact.
            if text.contains(" burst ") || text.contains(" queue ") {
                open.drain(..open.len().saturating_sub(span.is_zero().into()));
            }
            let (cost, context) =
                (random.u64(..policy(text).burst() / 3), format!("{text}, {step}"));
            if open.is_empty() || random.bool() {
                match (shared.reserve("key", cost).await, local.reserve("key", cost)) {
                    (Ok(shared), Ok(local)) => {
                        assert_same(shared.decision(), local.decision(), &context);
                        open.push((shared, local));
                    }
                    (shared, local) => {
                        assert_same(shared.unwrap_err(), local.unwrap_err(), &context)
                    }
                }
            } else {
                let (shared, local) =
                    open.remove(open.len() - 1 - random.usize(..open.len().min(4)));
                match random.u8(..3) {
                    0 => (shared.cancel(), local.cancel()),
                    1 => (shared.refund(), local.refund()),
                    // In process, a turn that is settled lower also keeps its place.
                    _ if !local.delay().is_zero() => (drop(shared), drop(local)),
                    _ => (shared.settle(cost), local.settle(cost)),
                };
            }
            assert_same(shared.peek_n("key", cost).await, local.peek_n("key", cost), &context);
        }
    }
}

#[tokio::test]
async fn calls_under_changing_policies_equal_the_engines() {
    let server = Server::start();
    // Each rate is a whole number of microseconds for a token, and each step a multiple of them
    // all, so that no conversion rounds.
    let plans = [
        "8/s burst 20",
        "gcra 2/s burst 5",
        "40/s burst 60",
        "leaky-bucket 4/s queue 9",
        "fixed-window 20/3s",
        "fixed-window 7/3s",
        "sliding-counter 20/3s",
        "sliding-counter 50/3s",
        "sliding-log 20/3s",
        "sliding-log 6/3s",
        "unlimited",
        "blocked",
    ]
    .map(policy);
    for seed in 0..12 {
        let (mut random, clock) = (fastrand::Rng::with_seed(seed), clock_at(1_800_000_000));
        let shared = limiter(&store_on(&server, &clock).await, &seed.to_string(), "1/s");
        let local = Limiter::<str>::builder(policy("1/s")).clock(clock.clone()).build().unwrap();
        for step in 0..400 {
            clock.advance(SECOND / 2 * (random.u32(..5) / 4));
            let plan = plans[random.usize(..if seed % 2 == 0 { 4 } else { plans.len() })];
            let (shared, local, cost) = (shared.under(plan), local.under(plan), random.u64(..9));
            let context = format!("seed {seed}, step {step}, `{plan}`");
            match random.u8(..40) {
                0 => _ = (shared.reset("key").await.unwrap(), local.reset("key")),
                1..4 => _ = (shared.credit("key", cost).await.unwrap(), local.credit("key", cost)),
                4..8 => assert_same(
                    shared.charge("key", cost).await,
                    local.charge("key", cost),
                    &context,
                ),
                8..12 => assert_eq!(
                    shared.take_up_to("key", cost).await,
                    local.take_up_to("key", cost),
                    "{context}"
                ),
                _ => assert_same(
                    shared.check_n("key", cost).await,
                    local.check_n("key", cost),
                    &context,
                ),
            }
            assert_same(shared.peek_n("key", cost).await, local.peek_n("key", cost), &context);
        }
    }
}

#[tokio::test]
async fn products_beyond_a_double_stay_exact() {
    let (server, clock) = (Server::start(), clock_at(1_800_000_000));
    // The count is prime, so nothing cancels: a day times the count is about 2^66.
    let (count, day) = (999_999_937u64, 86_400_000_000u128);
    let daily = limiter(&store_on(&server, &clock).await, "daily", &format!("{count}/d"));
    assert_eq!(daily.check_n("key", count).await.reset_after(), 86_400 * SECOND);
    for cost in [1, 123_456_789, 999_999_936] {
        let wait = (u128::from(cost) * day).div_ceil(count.into());
        assert_eq!(daily.check_n("key", cost).await.retry_after().unwrap().as_micros(), wait);
    }
    clock.advance(86_400 * SECOND - Duration::from_micros(1));
    assert_eq!(daily.peek("key").await.remaining(), count - 1);
}

#[tokio::test]
async fn an_enormous_cost_or_debt_never_opens_the_gate() {
    let (server, clock) = (Server::start(), clock_at(1_800_000_000));
    let store = store_on(&server, &clock).await;
    for text in EVERY_ALGORITHM {
        let limiter = limiter(&store, text, text);
        assert_eq!(limiter.check_n("key", u64::MAX).await.outcome(), Outcome::Impossible);
        assert!(limiter.reserve("key", u64::MAX).await.is_err());
        let receipt = limiter.acquire("key", 5).await.unwrap();
        for step in 0..12 {
            clock.advance(Duration::from_micros(step % 2));
            assert!(limiter.charge("key", u64::MAX).await.is_allowed());
            let refusal = limiter.check("key").await;
            assert_eq!((refusal.outcome(), refusal.is_degraded()), (Outcome::Limited, false));
        }
        receipt.refund();
        assert_eq!(limiter.peek("key").await.remaining(), 0, "{text}");
    }
}

#[tokio::test]
async fn a_logs_running_total_wraps_unseen() {
    let (server, clock) = (Server::start(), clock_at(0));
    let log = limiter(&store_on(&server, &clock).await, "log", "sliding-log 1000000000000000/2s");
    assert!(log.check_n("key", 499_999_999_999_999).await.is_allowed());
    for _ in 0..30 {
        clock.advance(SECOND);
        assert_eq!(log.check_n("key", 499_999_999_999_999).await.remaining(), 2);
        assert_eq!(log.check_n("key", 3).await.retry_after(), Some(SECOND));
    }
}

#[tokio::test]
async fn a_long_log_is_searched_and_not_scanned() {
    let (server, clock) = (Server::start(), clock_at(0));
    let log = limiter(&store_on(&server, &clock).await, "log", "sliding-log 2000/h");
    for _ in 0..2_000 {
        assert!(log.check("key").await.is_allowed());
        clock.advance(SECOND);
    }
    let before = server.calls_of("lindex");
    assert_eq!(log.check_n("key", 1_500).await.retry_after(), Some(3_099 * SECOND));
    assert!(server.calls_of("lindex") - before < 30);
}

#[tokio::test]
async fn a_clock_that_steps_back_credits_nothing() {
    let server = Server::start();
    for text in EVERY_ALGORITHM {
        let clock = clock_at(300);
        let limiter = limiter(&store_on(&server, &clock).await, text, text);
        assert!(limiter.check_n("key", 20).await.is_allowed());
        let passes_at = clock.now() + limiter.check("key").await.retry_after().unwrap();
        clock.set(100 * SECOND);
        assert_eq!(limiter.check("key").await.retry_after(), Some(passes_at - clock.now()));
        assert!(limiter.charge("key", 1).await.is_allowed());
        clock.set(300 * SECOND);
        assert!(!limiter.check("key").await.is_allowed(), "{text}");
    }
}

#[tokio::test]
async fn a_refund_after_a_reset_in_the_same_microsecond_returns_nothing() {
    let (server, clock) = (Server::start(), clock_at(300));
    let store = store_on(&server, &clock).await;
    for text in EVERY_ALGORITHM {
        let limiter = limiter(&store, text, text);
        let before = limiter.acquire("key", 20).await.unwrap();
        limiter.reset("key").await.unwrap();
        assert!(limiter.check_n("key", 20).await.is_allowed());
        before.refund();
        assert_eq!(limiter.peek("key").await.remaining(), 0, "{text}");
    }
}

#[tokio::test]
async fn a_policy_that_the_script_cannot_keep_is_refused() {
    let server = Server::start();
    let store = store(&server).await;
    let running = limiter(&store, "api", "10/s");
    let causes = [
        ("fixed-window 1/1500ns", "whole number of microseconds"),
        ("4000000000/s burst 1000000000000001", "at most 10^15"),
        ("7/31536000000000001ns", "lowest terms"),
    ];
    for (text, cause) in causes {
        let error = RedisLimiter::<str>::new(&store, "api", policy(text)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidPolicy);
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(running.replace_policy(policy(text)), Err(error));
    }
    assert_eq!(running.policy(), policy("10/s"));
    for extreme in ["1/y", "4000000000/s", "sliding-log 1/10y", "fixed-window 1/us"] {
        let decision = limiter(&store, extreme, extreme).check("key").await;
        assert!(decision.is_allowed() && !decision.is_degraded());
    }
}

#[tokio::test]
async fn calls_that_share_a_script_are_decided_as_in_order() {
    let server = Server::start();
    for (seed, text) in (0..).zip(EVERY_ALGORITHM) {
        let (mut random, clock) = (fastrand::Rng::with_seed(seed), clock_at(1_800_000_000));
        let shared = limiter(&store_on(&server, &clock).await, text, text);
        let local = Limiter::<str>::builder(policy(text)).clock(clock.clone()).build().unwrap();
        for round in 0..20 {
            let receipts = (shared.acquire("0", 1).await, local.acquire("0", 1));
            clock.advance(Duration::from_millis(700));
            // The refund travels with the calls below.
            if let (Ok(shared), Ok(local)) = receipts {
                shared.refund();
                local.refund();
            }
            // Runs of one key, of consecutive keys, and of neither.
            let mut key = 0;
            let calls = [(); 40].map(|()| {
                key = [key, key, key + 1, key + 1, random.u8(..5)][random.usize(..5)];
                (key.to_string(), 1 + random.u64(..8) / 7)
            });
            let checks = calls.iter().map(|(key, cost)| shared.check_n(key, *cost));
            let checks = futures_util::stream::FuturesOrdered::from_iter(checks);
            let decisions: Vec<_> = futures_util::StreamExt::collect(checks).await;
            for ((key, cost), decision) in calls.iter().zip(decisions) {
                assert_same(decision, local.check_n(key, *cost), &format!("{text}, {round}"));
            }
            clock.advance(3 * SECOND);
        }
    }
}

#[tokio::test]
async fn a_from_first_window_moves_to_its_first_call_that_stays() {
    let server = Server::start();
    // What three calls come to, in the order in which they settle, and when the window then ends.
    for (settled, end) in [
        ([(0, 0), (1, 1), (2, 1)], 70),
        ([(0, 0), (1, 0), (2, 1)], 80),
        ([(1, 0), (2, 1), (0, 0)], 80),
        ([(2, 0), (0, 0), (1, 0)], 90),
        ([(0, 1), (1, 0), (2, 0)], 60),
    ] {
        let (clock, key) = (clock_at(1_800_000_000), format!("{settled:?}"));
        let (mut fleet, mut receipts) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            let store = store_on(&server, &clock).await;
            let instance = limiter(&store, "api", "fixed-window 10/min from-first");
            receipts.push(instance.acquire(&key, 2).await.ok());
            fleet.push((store, instance));
            clock.advance(10 * SECOND);
        }
        assert!(fleet[0].1.check(&key).await.is_allowed());
        for (call, cost) in settled {
            receipts[call].take().unwrap().settle(cost);
            fleet[call].0.flush().await;
        }
        assert_eq!(fleet[0].1.peek(&key).await.reset_after(), (end - 30) * SECOND, "{key}");
    }
}
