//! Several transfers with random buffers, short calls, errors, timeouts and dropped adapters.
//! `Transfer` and `Wire` check every byte.

use std::time::Duration;

use dripgate::Algorithm;
use dripgate::pace::Pacer;
use fastrand::Rng;
use tokio::time::{Instant, timeout};

use crate::support::*;

const RATE: usize = 100_000;
const SECONDS: usize = 8;
/// The largest turn under any of the policies.
const TURN: usize = 1_600;

/// Always has something to move. Returns what passed, and when.
async fn client(pacer: Pacer, mut rng: Rng, end: Instant, drops: bool) -> Vec<(Instant, usize)> {
    let mut passed = Vec::new();
    while Instant::now() < end {
        let (kind, wire) = (KINDS[rng.usize(..4)], Wire::default());
        let mut transfer = Transfer::new(kind, &pacer, wire.clone());
        while Instant::now() < end && !(drops && rng.u32(..300) == 0) {
            wire.state().most_per_call = (rng.u8(..4) == 0).then(|| rng.usize(1..2_000));
            wire.state().fails_once = rng.u8(..50) == 0;
            let size = 1 << rng.u32(..14);
            let patience = ms(1 << rng.u32(..9));
            if let Ok(Err(error)) = timeout(patience, transfer.call(rng.usize(1..=size))).await {
                assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
            }
        }
        let total = transfer.log.total();
        passed.extend(transfer.log.calls());
        let (_, held) = transfer.paced.into_parts();
        assert!(held == data(total, wire.state().moved - total), "bytes were lost");
    }
    passed.retain(|(time, _)| *time < end);
    passed
}

/// The most by which any span's total exceeds the rate.
fn greatest_excess(calls: &[(Instant, usize)]) -> usize {
    let minted = |span: Duration| span.as_micros() as usize * RATE / 1_000_000;
    let (mut debt, mut last, mut greatest) = (0_usize, calls[0].0, 0);
    for &(time, length) in calls {
        debt = debt.saturating_sub(minted(time - last)) + length;
        (last, greatest) = (time, greatest.max(debt));
    }
    greatest
}

#[tokio::test(start_paused = true)]
async fn transfers_get_all_that_is_due_and_no_more() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(18, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let (mut rng, text) = (Rng::with_seed(seed), ALGORITHMS[seed as usize % ALGORITHMS.len()]);
        let (limiter, end) = (direct(text), Instant::now() + ms(1_000 * SECONDS as u64));
        let (count, drops) = (rng.usize(2..7), seed % 2 == 0);
        let tasks: Vec<_> = (0..count)
            .map(|_| tokio::spawn(client(limiter.pacer(), rng.fork(), end, drops)))
            .collect();
        let (mut calls, mut shares) = (Vec::new(), Vec::new());
        for task in tasks {
            let passed = task.await.unwrap();
            shares.push(passed.iter().map(|(_, length)| length).sum::<usize>());
            calls.extend(passed);
        }
        calls.sort();

        let (case, policy) = (format!("seed {seed}, {text}: {shares:?}"), limiter.policy());
        let (total, burst) = (shares.iter().sum::<usize>(), policy.burst() as usize);
        assert!(total <= RATE * SECONDS + burst + TURN, "{case}");
        // A refund that such a small bucket has no room for is lost.
        let least_percent = if burst < TURN { 90 } else { 97 };
        assert!(total >= RATE * SECONDS * least_percent / 100, "{case}");
        let at_once = if policy.algorithm() == Algorithm::LeakyBucket { TURN } else { burst };
        let excess = greatest_excess(&calls);
        assert!(excess <= at_once + count * TURN, "{case}: {excess}");
        // A new adapter may take the rest of a window, as it may take a burst.
        if !drops || burst < RATE / 10 {
            assert!(shares.iter().all(|share| *share >= total / count / 2), "{case}");
        }
    }
}
