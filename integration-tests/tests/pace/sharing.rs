//! Several adapters on one limit.

use dripgate::{Limiter, TokioClock};
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::support::*;

#[track_caller]
fn assert_even(shares: &[usize], total: usize, case: &str) {
    assert_near(shares.iter().sum(), total, total / 100, (case, shares));
    let even = total / shares.len();
    shares.iter().for_each(|share| assert_near(*share, even, even / 10, (case, shares)));
}

#[tokio::test(start_paused = true)]
async fn shares_are_even_whatever_the_buffers() {
    for text in ALGORITHMS {
        let limiter = direct(text);
        let sizes = KINDS.into_iter().zip([64, 700, 4_096, 65_536]);
        let floods: Vec<_> =
            sizes.map(|(kind, size)| Flood::new(kind, &limiter.pacer(), size)).collect();
        sleep(2_550).await;
        assert_even(&shares(&floods, 10_000).await, 1_000_000, text);
    }
}

#[tokio::test(start_paused = true)]
async fn shares_are_even_when_a_message_is_just_over_a_turn() {
    for text in
        ["1MB/s burst 50k", "1MB/s burst 500", "leaky-bucket 1MB/s", "fixed-window 100k/100ms"]
    {
        for size in [10_001, 10_240, 12_000, 16_384, 20_480] {
            let (pacer, logs) = (direct(text).pacer(), [Log::default(), Log::default()]);
            let send = async |(size, log): (usize, &Log)| {
                let mut transfer = Transfer::new(Kind::TokioWrite, &pacer, Wire::default());
                transfer.log = log.clone();
                loop {
                    transfer.exactly(size, size.min(65_536)).await;
                }
            };
            let mut both = Box::pin(join_all([size, 1 << 20].into_iter().zip(&logs).map(send)));
            assert!(timeout(ms(550), &mut both).await.is_err());
            let before = logs.each_ref().map(Log::total);
            assert!(timeout(ms(2_000), &mut both).await.is_err());
            for (log, before) in logs.iter().zip(before) {
                assert_near(log.total() - before, 1_000_000, 30_000, (text, size));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_takes_little_at_a_time_gets_its_share() {
    for text in ALGORITHMS {
        let (pacer, wire) = (direct(text).pacer(), Wire::with(|it| it.most_per_call = Some(90)));
        let floods = [
            Transfer::new(Kind::TokioWrite, &pacer, wire).flood(4_096),
            Flood::new(Kind::TokioWrite, &pacer, 4_096),
        ];
        sleep(2_550).await;
        assert_even(&shares(&floods, 10_000).await, 1_000_000, text);
    }
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_adapters_all_get_their_turns() {
    for text in ["100000/s burst 5000", "fixed-window 100000/s"] {
        let pacer = direct(text).pacer();
        let floods: Vec<_> = (0..300).map(|at| Flood::new(KINDS[at % 4], &pacer, 2_000)).collect();
        sleep(10_550).await;
        let shares = shares(&floods, 30_000).await;
        assert_near(shares.iter().sum(), 3_000_000, 30_000, text);
        shares.iter().for_each(|share| assert_near(*share, 10_000, 2_500, (text, &shares)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_gets_its_share_and_leaves_it_behind() {
    let pacer = direct("100000/s burst 5000").pacer();
    let mut floods = vec![Flood::new(Kind::TokioWrite, &pacer, 65_536)];
    sleep(1_000).await;
    floods.push(Flood::new(Kind::TokioRead, &pacer, 65_536));
    assert_even(&shares(&floods, 2_000).await, 200_000, "two");
    floods.pop();
    assert_even(&shares(&floods, 2_000).await, 200_000, "one");
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_does_not_take_the_rest_of_a_window_that_others_spread() {
    let pacer = direct("fixed-window 100000/s").pacer();
    let flood = || Flood::new(Kind::TokioWrite, &pacer, 65_536);
    let mut floods = vec![flood(), flood()];
    sleep(3_200).await;
    floods.push(flood());
    let shares = shares(&floods, 700).await;
    shares.iter().for_each(|share| assert_near(*share, 23_333, 3_200, &shares));
}

#[tokio::test(start_paused = true)]
async fn stuck_adapters_take_nothing_from_a_busy_one() {
    let pacer = direct("100000/s burst 5000").pacer();
    let busy = Flood::new(Kind::TokioWrite, &pacer, 65_536);
    let stuck =
        |at: usize| Transfer::new(KINDS[at % 4], &pacer, Wire::with(|it| it.is_stuck = true));
    let _stuck: Vec<_> = (0..100).map(|at| stuck(at).flood(4_096)).collect();
    sleep(2_000).await;
    assert_near(busy.log.total(), 205_000, 2_048, "busy");
}

#[tokio::test(start_paused = true)]
async fn peers_that_get_stuck_leave_the_whole_rate_to_a_busy_one() {
    let (pacer, wires) =
        (direct("100000/s burst 5000").pacer(), [(); 20].map(|()| Wire::default()));
    let busy = Flood::new(Kind::TokioWrite, &pacer, 65_536);
    let flood =
        |(at, wire): (usize, &Wire)| Transfer::new(KINDS[at % 4], &pacer, wire.clone()).flood(300);
    let _others: Vec<_> = wires.iter().enumerate().map(flood).collect();
    sleep(2_000).await;
    for wire in &wires {
        wire.state().is_stuck = true;
    }
    sleep(1_500).await;
    assert_near(busy.moves_in(3_000).await, 300_000, 2_048, "busy");
}

#[tokio::test(start_paused = true)]
async fn keys_share_nothing() {
    let limiter = Limiter::<str>::builder(policy("100000/s burst 5000")).clock(TokioClock::new());
    let limiter = limiter.build().unwrap();
    let floods = ["alice", "alice", "bob"]
        .map(|key| Flood::new(Kind::TokioWrite, &limiter.pacer(key), 8_192));
    sleep(100).await;
    let shares = shares(&floods, 2_000).await;
    assert_even(&shares[..2], 200_000, "alice");
    assert_even(&shares[2..], 200_000, "bob");
}

#[tokio::test(start_paused = true)]
async fn turns_that_nobody_came_for_are_not_spent_together_later() {
    for text in ["1000000/s burst 500", "1000000/s burst 10000", "leaky-bucket 1000000/s"] {
        let pacer = direct(text).pacer();
        let mut transfers: Vec<_> =
            (0..30).map(|at| Transfer::new(KINDS[at % 4], &pacer, Wire::default())).collect();
        let mut run = async |millis| {
            let all = transfers.iter_mut().map(|it| it.exactly(1 << 30, 8_192));
            assert!(timeout(ms(millis), join_all(all)).await.is_err());
            transfers.iter().map(|it| it.log.total()).sum::<usize>()
        };
        let before = run(1_000).await;
        sleep(500).await;
        let resumed = run(20).await - before;
        assert!((10_000..=30_000).contains(&resumed), "{text}: {resumed}");
    }
}
