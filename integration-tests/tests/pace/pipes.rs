//! An other end that holds less than a turn, and so is often not ready for an instant.

use std::convert::Infallible;
use std::pin::pin;

use dripgate::pace::Pacer;
use futures_util::future::join_all;
use futures_util::{StreamExt, sink, stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex};
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::support::*;

const SMALL_BUCKETS: [&str; 2] = ["1000000/s burst 500", "leaky-bucket 1000000/s queue 500"];
const TURN: usize = 4_000;

async fn drain(mut reader: impl AsyncRead + Unpin, log: &Log) {
    while let Ok(length) = reader.read(&mut [0; 500]).await {
        log.record(length);
    }
}

async fn pump(mut from: impl AsyncWrite + Unpin, to: impl AsyncRead + Unpin, log: &Log) {
    tokio::join!(async { while from.write_all(&[0; 500]).await.is_ok() {} }, drain(to, log));
}

async fn flow(way: &str, pacer: &Pacer, log: &Log) {
    let (from, to) = duplex(1_000);
    match way {
        "reads" => pump(from, pacer.reads(to), log).await,
        "writes" => pump(pacer.writes(from), to, log).await,
        "stream" => {
            let items = pacer.stream(stream::repeat(()).then(|()| yield_now()), |()| 250);
            items.for_each(async |_| log.record(250)).await;
        }
        _ => {
            let slow = sink::unfold((), async |(), ()| {
                log.record(250);
                yield_now().await;
                Ok::<_, Infallible>(())
            });
            assert!(stream::repeat(()).map(Ok).forward(pacer.sink(slow, |()| 250)).await.is_ok());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_small_bucket_gives_its_whole_rate() {
    for text in SMALL_BUCKETS {
        for way in ["reads", "writes", "stream", "sink"] {
            for adapters in [1, 3] {
                let (pacer, log) = (direct(text).pacer(), Log::default());
                let mut flows = pin!(join_all((0..adapters).map(|_| flow(way, &pacer, &log))));
                assert!(timeout(ms(100), &mut flows).await.is_err());
                let before = log.total();
                assert!(timeout(ms(300), &mut flows).await.is_err());
                assert_near(log.total() - before, 300_000, TURN, (text, way, adapters));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn ends_that_come_and_go_leave_the_rest_to_a_busy_one() {
    for text in SMALL_BUCKETS {
        for (message, gap) in [(300, 2), (700, 3), (1_500, 4), (3_000, 7), (20_000, 50)] {
            let (pacer, log) = (direct(text).pacer(), Log::default());
            let busy = Flood::new(Kind::TokioWrite, &pacer, 500);
            let fitful = async |_| {
                let (mut from, to) = duplex(message);
                let write = async {
                    while from.write_all(&vec![0; message]).await.is_ok() {
                        sleep(gap).await;
                    }
                };
                tokio::join!(write, drain(pacer.reads(to), &log));
            };
            assert!(timeout(ms(1_000), join_all((0..3).map(fitful))).await.is_err());
            // A turn that was granted and not used is more than such a bucket can take back.
            let total = log.total() + busy.log.total();
            assert!((850_000..=1_000_000 + TURN).contains(&total), "{text} {message}: {total}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_buffer_larger_than_the_pipe_gets_the_whole_rate() {
    let fast = ["1000000/s burst 100", "1000000/s burst 5000", "1000000/s burst 10000"];
    let others = ["1000000/s burst 20000", "20000/s burst 1000", "leaky-bucket 20000/s"];
    for text in SMALL_BUCKETS.into_iter().chain(fast).chain(others) {
        let rate = policy(text).count() as usize;
        for pipe in [rate / 15_000 + 6, rate / 977] {
            let (log, (from, to)) = (Log::default(), duplex(pipe));
            let mut from = direct(text).pacer().writes(from);
            let write = async { while from.write_all(&[0; 65_536]).await.is_ok() {} };
            let mut flow = pin!(async { tokio::join!(write, drain(to, &log)) });
            assert!(timeout(ms(1_100), &mut flow).await.is_err());
            let before = log.total();
            assert!(timeout(ms(1_000), &mut flow).await.is_err());
            assert_near(log.total() - before, rate, rate / 50 + 1_024, (text, pipe));
        }
    }
}
