//! A healthy server, and a client too busy to send to it or to read its answers in time.

use std::pin::pin;
use std::time::Duration;

use dripgate::fleet::{RedisLimiter, RedisStore, WhenAway};
use dripgate::{Decision, Outcome};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::task::{JoinSet, yield_now};

use crate::failure::AMPLE;
use crate::{Server, limiter};

/// A healthy server answers within this on a loaded machine too.
const TIMEOUT: Duration = Duration::from_secs(2);

/// A limiter whose `key` has nothing left. Another instance used it, so only the server knows.
async fn exhausted(server: &Server) -> (RedisStore, RedisLimiter<str>) {
    let other = limiter(&crate::store(server).await, "api", "1000/30d");
    assert!(other.check_n("key", 1_000).await.is_allowed());
    let store = RedisStore::builder(server.url()).timeout(TIMEOUT).connect().await.unwrap();
    let limiter = limiter(&store, "api", "1000/30d");
    (store, limiter)
}

fn is_refused_by_the_server(decision: &Decision) -> bool {
    !decision.is_allowed() && !decision.is_degraded()
}

#[tokio::test]
async fn a_stalled_executor_does_not_mark_the_server_away() {
    let server = Server::start();
    let (store, limiter) = exhausted(&server).await;
    // Each call is a step further on its way when the stall comes: answered, sent, built, queued.
    let mut calls = Vec::new();
    for _ in 0..4 {
        yield_now().await;
        for key in ["key", "other"] {
            let mut call = Box::pin(limiter.check(key));
            assert!(call.as_mut().now_or_never().is_none());
            calls.push(call);
        }
    }
    std::thread::sleep(TIMEOUT * 3 / 2);

    for pair in join_all(calls).await.chunks(2) {
        assert!(is_refused_by_the_server(&pair[0]), "{pair:?}");
        assert!(pair[1].is_allowed() && !pair[1].is_degraded(), "{pair:?}");
    }
    assert_eq!((store.is_available(), store.last_error()), (true, None));
    assert_eq!(limiter.peek("other").await.remaining(), 996);
}

#[tokio::test]
async fn a_script_that_a_stall_made_late_is_sent_again_and_charged_once() {
    let server = Server::start();
    let (store, limiter) = exhausted(&server).await;
    let mut call = pin!(limiter.check("other"));
    assert!(call.as_mut().now_or_never().is_none());
    // It runs after the task that builds the script, and before the one that writes it.
    tokio::spawn(async { std::thread::sleep(TIMEOUT * 3 / 2) });

    let decision = call.await;
    assert_eq!((decision.remaining(), decision.is_degraded()), (999, false));
    assert_eq!((store.is_available(), store.last_error()), (true, None));
}

#[tokio::test]
async fn a_hundred_thousand_checks_at_once_are_all_decided_by_the_server() {
    let server = Server::start();
    let (store, limiter) = exhausted(&server).await;
    let mut calls = JoinSet::new();
    for _ in 0..100_000 {
        let limiter = limiter.clone();
        calls.spawn(async move { limiter.check("key").await });
    }
    let refused = calls.join_all().await.into_iter().filter(is_refused_by_the_server).count();
    assert_eq!(refused, 100_000);
    assert_eq!((store.is_available(), store.last_error()), (true, None));
}

#[tokio::test]
async fn under_lasting_overload_the_excess_is_refused_and_no_charge_is() {
    let server = Server::start();
    let (store, limiter) = exhausted(&server).await;
    let ample = crate::limiter(&store, "ample", AMPLE);
    let open = RedisLimiter::<str>::builder(&store, "open", AMPLE.parse().unwrap());
    let (open, mut open_checks) = (open.when_away(WhenAway::Admit).build().unwrap(), Vec::new());
    let (mut rounds, mut checks, mut charges) = (0..50, Vec::new(), Vec::new());
    // The store's tasks get one turn a round, in which they cannot send this many.
    while store.last_error().is_none() {
        assert!(rounds.next().is_some(), "the queue grows without end");
        for _ in 0..100 {
            (0..100).for_each(|_| _ = limiter.check("key").now_or_never());
            let (mut check, mut charge) =
                (Box::pin(ample.check("key")), Box::pin(ample.charge("key", 1)));
            assert!(check.as_mut().now_or_never().or(charge.as_mut().now_or_never()).is_none());
            checks.push(check);
            charges.push(charge);
            let mut open_check = Box::pin(open.check("key"));
            assert!(open_check.as_mut().now_or_never().is_none());
            open_checks.push(open_check);
        }
        std::thread::sleep(Duration::from_millis(200));
        yield_now().await;
        assert!(store.is_available());
    }
    let cause = store.last_error().unwrap().to_string();
    assert!(cause.contains("faster than"), "{cause}");
    // The first to be shed may all be abandoned calls, so let the rest of the queue fall due.
    std::thread::sleep(TIMEOUT);
    let (checks, charges) = (join_all(checks).await, join_all(charges).await);
    let (shed, decided): (Vec<_>, Vec<_>) = checks.into_iter().partition(Decision::is_degraded);
    assert!(!shed.is_empty());
    let is_refused = |it: &Decision| it.outcome() == Outcome::Unavailable;
    assert!(shed.iter().all(is_refused), "{:?}", store.last_error());
    assert!(!charges.iter().any(Decision::is_degraded));
    let open_checks = join_all(open_checks).await;
    assert!(
        open_checks.iter().any(Decision::is_degraded)
            && open_checks.iter().all(Decision::is_allowed)
    );
    assert_eq!(
        crate::failure::charged(&ample, "key").await,
        (decided.len() + charges.len()) as u64
    );
    let is_over = async || is_refused_by_the_server(&limiter.check("key").await);
    crate::eventually("the backlog is gone", is_over).await;
    assert_eq!(store.last_error().unwrap().to_string(), cause);
}
