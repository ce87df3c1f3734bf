//! Turns under one limit or several, and requests that give up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::FutureExt;
use futures_util::future::{join_all, poll_fn};

use crate::support::*;

#[tokio::test]
async fn requests_go_in_order_at_the_policys_pace() {
    let api = Api::start().await;
    let client = ThrottleLayer::new(api.limiter("2/s")).layer(api.http());
    for name in ["a", "b", "c", "d", "e"] {
        send(&client, api.call(name)).await;
    }
    api.pass(secs(2)).await;
    assert_eq!(api.sent(), "a@0 b@0 c@500 d@1000 e@1500");
}

#[tokio::test]
async fn cheap_requests_do_not_bunch_behind_a_costly_one() {
    let api = Api::start().await;
    let layer = ThrottleLayer::new(api.limiter("1/s")).and(api.limiter("100/10s")).cost(cost_of);
    let client = layer.layer(api.http());
    for (name, cost) in [("a", "100"), ("b", "15"), ("c", "1"), ("d", "80"), ("e", "1")] {
        send(&client, api.call(name).with("cost", cost)).await;
    }
    api.pass(secs(11)).await;
    assert_eq!(api.sent(), "a@0 b@1500 c@2500 d@9600 e@10600");
}

#[tokio::test]
async fn a_response_settles_its_estimate() {
    let api = Api::start().await;
    let tokens = api.limiter("1000/h");
    let layer = ThrottleLayer::new(api.limiter("10/s"))
        .and(tokens.clone())
        .cost(|_| 300)
        .settle_by_response(|head| head.headers.get("billed")?.to_str().ok()?.parse().ok());
    let client = layer.layer(api.http());
    for (code, billed, left) in [(200, "100", 900), (200, "450", 450), (502, "unknown", 150)] {
        status(send(&client, api.answered("a", code, &[("billed", billed)])).await).await;
        assert_eq!(tokens.peek().remaining(), left);
    }
}

#[tokio::test]
async fn a_second_limit_by_key_is_kept_for_each_key() {
    let api = Api::start().await;
    let models = api.keyed("1/s");
    let layer = ThrottleLayer::new(api.limiter("10/s")).and_by_key(by_letter(models));
    let client = layer.layer(api.http());
    for name in ["a1", "b1", "a2"] {
        send(&client, api.call(name)).await;
    }
    api.pass(secs(1)).await;
    assert_eq!(api.sent(), "a1@0 b1@0 a2@1000");
}

#[tokio::test]
async fn requests_that_wait_for_their_own_keys_hold_up_no_other_key() {
    // The window has no room to spare for requests that only wait.
    for shared in ["100/s", "fixed-window 4/min"] {
        let api = Api::start().await;
        let layer = ThrottleLayer::new(api.limiter(shared));
        let client = layer.and_by_key(by_letter(api.keyed("1/min"))).layer(api.http());
        for key in ["a", "b", "c"] {
            for number in 0..10 {
                send(&client, api.call(&format!("{key}{number}"))).await;
            }
        }
        send(&client, api.call("z")).await;
        assert_eq!(api.sent(), "a0@0 b0@0 c0@0 z@0", "{shared}");
        api.pass(secs(60)).await;
        let mut later = api.log().split_off(4);
        later.sort();
        assert_eq!(later, ["a1", "b1", "c1"].map(|name| (name.to_owned(), 60_000)), "{shared}");
    }
}

#[tokio::test]
async fn keys_that_queue_apart_still_keep_the_shared_pace_and_its_block() {
    let api = Api::start().await;
    let layer = ThrottleLayer::new(api.limiter("1/s")).and_by_key(by_letter(api.keyed("10/s")));
    let client = layer.layer(api.http());
    let first = send(&client, api.refused("a1", 5).slow()).await;
    for name in ["b1", "c1", "b2"] {
        send(&client, api.call(name)).await;
    }
    api.release(1);
    status(first).await;
    api.pass(secs(8)).await;
    assert_eq!(api.sent(), "a1@0 b1@5000 c1@6000 b2@7000");
}

#[tokio::test]
async fn a_cost_that_can_never_fit_fails_and_charges_no_limit() {
    let api = Api::start().await;
    let requests = api.limiter("10/h");
    let layer = ThrottleLayer::new(requests.clone()).and(api.limiter("fixed-window 5/s"));
    let client = layer.cost(|_| 6).layer(api.http());
    assert_eq!(refusal(send(&client, api.call("a")).await).await.outcome(), Outcome::Impossible);
    assert_eq!((api.sent().as_str(), requests.peek().remaining()), ("", 10));
}

#[tokio::test]
async fn those_behind_a_dropped_request_move_up() {
    let api = Api::start().await;
    let client = ThrottleLayer::new(api.limiter("1/s")).layer(api.http());
    let mut sending = Vec::new();
    for name in ["a", "b", "c", "d", "e"] {
        sending.push(send(&client, api.call(name)).await);
    }
    api.pass(millis(500)).await;
    sending[1].abort();
    sending[3].abort();
    api.pass(secs(2)).await;
    assert_eq!(api.sent(), "a@0 c@1000 e@2000");
}

#[tokio::test]
async fn a_request_dropped_after_it_was_sent_keeps_its_charge() {
    let api = Api::start().await;
    let limiter = api.limiter("10/h");
    let client = ThrottleLayer::new(limiter.clone()).layer(api.http());
    let sending = send(&client, api.call("a").slow()).await;
    sending.abort();
    assert!(sending.await.unwrap_err().is_cancelled());
    assert_eq!(limiter.peek().remaining(), 9);
}

#[tokio::test]
async fn max_wait_refuses_at_once_just_those_that_would_be_late() {
    let api = Api::start().await;
    let client = ThrottleLayer::new(api.limiter("1/s")).max_wait(secs(3)).layer(api.http());
    for name in ["a", "b", "c", "d"] {
        send(&client, api.call(name)).await;
    }
    assert_eq!(refusal(send(&client, api.call("e")).await).await.retry_after(), Some(secs(4)));
    api.pass(secs(4)).await;
    assert_eq!(api.sent(), "a@0 b@1000 c@2000 d@3000");
}

#[tokio::test]
async fn requests_that_nobody_polls_stop_no_others() {
    let api = Api::start().await;
    let client = ThrottleLayer::new(api.limiter("1/s")).layer(api.http());
    send(&client, api.call("a")).await;
    let mut paused = ["x", "y", "z"].map(|name| Box::pin(client.clone().oneshot(api.call(name))));
    assert!(paused.iter_mut().all(|request| request.now_or_never().is_none()));
    send(&client, api.call("b")).await;
    send(&client, api.call("c")).await;
    api.pass(secs(3)).await;
    tokio::spawn(join_all(paused));
    api.pass(secs(4)).await;
    // The turn at 1000 was kept for x.
    assert_eq!(api.sent(), "a@0 b@2000 c@3000 x@4000 y@5000 z@6000");
}

#[tokio::test]
async fn max_wait_holds_behind_a_request_that_nobody_polls() {
    let api = Api::start().await;
    let limiter = api.limiter("1/5s");
    let client = ThrottleLayer::new(limiter.clone()).max_wait(secs(10)).layer(api.http());
    send(&client, api.call("a")).await;
    let mut paused = Box::pin(client.clone().oneshot(api.call("x")));
    assert!((&mut paused).now_or_never().is_none());
    let behind = send(&client, api.call("b")).await;
    api.pass(secs(4)).await;
    limiter.block_for(secs(60)).unwrap();
    assert_eq!(refusal(behind).await.outcome(), Outcome::Blocked);
}

#[tokio::test]
async fn a_long_line_leaves_on_time_in_a_few_polls_each() {
    let (api, polls) = (Api::start().await, Arc::new(AtomicUsize::new(0)));
    let clock = api.clock.clone();
    let inner = tower::service_fn(move |_: Call| {
        std::future::ready(Ok::<_, BoxError>(Response::new(clock.now())))
    });
    let client = ThrottleLayer::new(api.limiter("1000/s burst 100")).layer(inner);
    let sending = (0..10_000).map(|_| {
        let (mut request, polls) = (Box::pin(client.clone().oneshot(api.call(""))), polls.clone());
        tokio::spawn(poll_fn(move |context| {
            polls.fetch_add(1, Ordering::Relaxed);
            request.poll_unpin(context)
        }))
    });
    let mut sending: Vec<_> = sending.collect();
    for (hundred, batch) in (0..).zip(sending.chunks_mut(100)) {
        for reply in join_all(batch).await {
            assert_eq!(*reply.unwrap().unwrap().body(), millis(100 * hundred));
        }
        // Every task that is awake must run before the clock moves again.
        let mut seen = 0;
        while std::mem::replace(&mut seen, polls.load(Ordering::Relaxed)) != seen {
            run_tasks().await;
        }
        api.clock.advance(millis(100));
    }
    assert!(polls.load(Ordering::Relaxed) < 20 * 10_000, "{polls:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn racing_requests_get_exactly_the_burst() {
    let api = Api::start().await;
    let layer = ThrottleLayer::new(api.limiter("100/h")).max_wait(Duration::ZERO);
    let client = layer.layer(api.http());
    let sending: Vec<_> =
        (0..400).map(|_| tokio::spawn(client.clone().oneshot(api.call("a")))).collect();
    let replies = join_all(sending.into_iter().map(reply)).await;
    assert_eq!(replies.iter().filter(|reply| reply.is_ok()).count(), 100);
    assert_eq!(api.log().len(), 100);
}

#[tokio::test]
async fn paused_requests_of_many_keys_do_not_leave_together() {
    let api = Api::start().await;
    let shared = api.limiter("1/s");
    let layer = ThrottleLayer::by_key(by_letter(api.keyed("10/s"))).and(shared);
    let client = layer.layer(api.http());
    send(&client, api.call("a")).await;
    let mut paused = ["x", "y", "z"].map(|name| Box::pin(client.clone().oneshot(api.call(name))));
    assert!(paused.iter_mut().all(|request| request.now_or_never().is_none()));
    send(&client, api.call("b")).await;
    api.pass(secs(10)).await;
    tokio::spawn(join_all(paused));
    api.pass(secs(3)).await;
    assert_eq!(api.sent(), "a@0 b@4000 x@10000 y@11000 z@12000");
}

#[tokio::test]
async fn costs_above_two_bursts_are_waited_for_once() {
    let api = Api::start().await;
    let layer = ThrottleLayer::new(api.limiter("10/s")).cost(|_| 20);
    let client = layer.and(api.limiter("10/s")).cost(|_| 30).layer(api.http());
    send(&client, api.call("a")).await;
    api.pass(secs(4)).await;
    assert_eq!(api.sent(), "a@3000");
}
