//! 429s in a row that name no time.

use crate::support::*;

#[tokio::test]
async fn the_block_doubles_until_a_call_succeeds() {
    let api = Api::start().await;
    let limiter = api.limiter("unlimited");
    let client = ThrottleLayer::new(limiter.clone()).max_block(secs(20)).layer(api.http());
    let mut blocks = Vec::new();
    for code in [429, 429, 429, 503, 429, 429, 429, 429, 200, 429] {
        assert_eq!(status(send(&client, api.answered("a", code, &[])).await).await, code);
        let block = limiter.peek().retry_after().unwrap_or_default();
        api.clock.advance(block);
        blocks.push(block.as_secs());
    }
    assert_eq!(blocks, [1, 2, 4, 0, 8, 16, 20, 20, 0, 1]);
}

#[tokio::test]
async fn calls_that_were_already_on_their_way_neither_lengthen_nor_end_it() {
    let api = Api::start().await;
    let limiter = api.limiter("100/s");
    let client = ThrottleLayer::new(limiter.clone()).layer(api.http());
    let mut parallel = Vec::new();
    for code in [429, 429, 429, 429, 200] {
        parallel.push(send(&client, api.answered("a", code, &[]).slow()).await);
    }
    status(send(&client, api.answered("a", 429, &[])).await).await;
    api.release(5);
    for sending in parallel {
        status(sending).await;
    }
    assert_eq!(limiter.peek().retry_after(), Some(secs(1)));
    api.clock.advance(secs(1));
    status(send(&client, api.answered("a", 429, &[])).await).await;
    assert_eq!(limiter.peek().retry_after(), Some(secs(2)));
}

#[tokio::test]
async fn each_key_backs_off_alone_even_among_very_many() {
    let clock = ManualClock::new();
    let hosts = Limiter::<u32>::builder("unlimited".parse().unwrap()).clock(clock.clone());
    let hosts = hosts.build().unwrap();
    let by_host = hosts.clone();
    let refuse = async |_| Response::builder().status(429).body(());
    let layer = ThrottleLayer::by_key(move |it: &Request<u32>| by_host.pacer(it.body()));
    let client = layer.layer(tower::service_fn(refuse));
    let block_of = async |host| {
        client.clone().oneshot(Request::new(host)).await.unwrap();
        let block = hosts.peek(&host).retry_after().unwrap();
        clock.advance(block);
        block.as_secs()
    };
    for round in 0..6 {
        assert_eq!(block_of(0).await, 1 << round);
        for other in 1..=4_000 {
            assert_eq!(block_of(round * 4_000 + other).await, 1);
        }
    }
}
