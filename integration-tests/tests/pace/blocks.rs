//! Adapters whose key is blocked.

use dripgate::{Limiter, TokioClock};
use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_block_stalls_a_transfer_which_then_goes_on_at_its_rate() {
    for text in ALGORITHMS {
        for (kind, size) in KINDS.into_iter().zip([8_192, 100, 100, 8_192]) {
            let limiter = Limiter::<str>::builder(policy(text)).clock(TokioClock::new());
            let limiter = limiter.build().unwrap();
            let flood = Flood::new(kind, &limiter.pacer("alice"), size);
            sleep(505).await;
            limiter.block_for("alice", ms(60_000)).unwrap();
            assert_eq!(flood.moves_in(59_999).await, 0, "{text} {kind:?}");
            let burst = limiter.policy().burst() as usize;
            assert_near(
                flood.moves_in(20).await,
                burst / 2 + 2_000,
                burst / 2 + 1_900,
                (text, kind),
            );
            sleep(2_000).await;
            assert_near(flood.moves_in(1_000).await, 100_000, 3_000, (text, kind));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_block_holds_an_unlimited_adapter_until_it_is_lifted() {
    for kind in KINDS {
        let limiter = direct("unlimited");
        let mut transfer = Transfer::new(kind, &limiter.pacer(), Wire::default());
        let log = transfer.log.clone();
        limiter.block_for(ms(3_600_000)).unwrap();
        let task = tokio::spawn(async move { transfer.exactly(50_000, 8_192).await });
        sleep(10_000).await;
        assert_eq!(log.total(), 0);
        let start = Instant::now();
        limiter.unblock();
        task.await.unwrap();
        assert_eq!(start.elapsed(), ms(0));
    }
}

#[tokio::test(start_paused = true)]
async fn tokens_in_hand_are_not_spent_during_a_block() {
    let limiter = direct("100000/s burst 1000");
    let mut transfer = Transfer::new(Kind::TokioWrite, &limiter.pacer(), Wire::default());
    transfer.exactly(5_555, 1).await;
    let start = Instant::now();
    limiter.block_for(ms(5_000)).unwrap();
    transfer.exactly(1, 1).await;
    assert_eq!(start.elapsed(), ms(5_000));
}

#[tokio::test(start_paused = true)]
async fn a_block_holds_an_item() {
    let (limiter, start) = (direct("10/s"), Instant::now());
    let mut items = limiter.pacer().stream(stream::iter(0..), |_| 1);
    assert_eq!(items.next().await.unwrap().unwrap(), 0);
    limiter.block_for(ms(5_000)).unwrap();
    assert_eq!((items.next().await.unwrap().unwrap(), start.elapsed()), (1, ms(5_000)));
}

#[tokio::test(start_paused = true)]
async fn throttled_adapters_start_no_automatic_block() {
    for text in ALGORITHMS {
        let limiter = Limiter::<str>::builder(policy(text)).clock(TokioClock::new());
        let limiter = limiter.block_when_limited(ms(3_600_000)).build().unwrap();
        let pacer = limiter.pacer("alice");
        // So many that their first deadlines are missed.
        let floods: Vec<_> = (0..400).map(|at| Flood::new(KINDS[at % 4], &pacer, 2_000)).collect();
        sleep(1_550).await;
        assert_near(shares(&floods, 2_000).await.iter().sum(), 200_000, 4_000, text);

        // Nor does a refused check, while the adapters are waiting.
        while limiter.check_n("alice", 100).is_allowed() {}
        assert_near(shares(&floods, 2_000).await.iter().sum(), 200_000, 4_000, text);

        while limiter.check_n("bob", 100).is_allowed() {}
        let blocked = [Flood::new(KINDS[0], &limiter.pacer("bob"), 2_000)];
        assert_eq!(shares(&blocked, 2_000).await, [0], "{text}");
    }
}
