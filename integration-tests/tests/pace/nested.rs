//! Connections that each have a cap of their own and share a limit.

use dripgate::pace::Pacer;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt, repeat, sink};
use tokio::time::timeout;

use crate::support::*;

async fn flow(is_read: bool, [outer, inner]: [&Pacer; 2], size: usize, log: &Log) {
    let (mut reader, mut writer) =
        (outer.reads(inner.reads(repeat(0))), outer.writes(inner.writes(sink())));
    let mut buffer = vec![0; size];
    loop {
        if is_read {
            log.record(reader.read(&mut buffer).await.unwrap());
        } else {
            let mut rest = &buffer[..];
            while !rest.is_empty() {
                let length = writer.write(rest).await.unwrap();
                log.record(length);
                rest = &rest[length..];
            }
        }
    }
}

/// The bytes a second of each connection, which has an outer and an inner pacer.
async fn rates(is_read: bool, size: usize, connections: &[[&Pacer; 2]]) -> Vec<usize> {
    let logs: Vec<_> = connections.iter().map(|_| Log::default()).collect();
    let flows =
        connections.iter().zip(&logs).map(|(pacers, log)| flow(is_read, *pacers, size, log));
    let mut flows = Box::pin(join_all(flows));
    assert!(timeout(ms(2_000), &mut flows).await.is_err());
    let before: Vec<_> = logs.iter().map(Log::total).collect();
    assert!(timeout(ms(2_000), &mut flows).await.is_err());
    logs.iter().zip(before).map(|(log, before)| (log.total() - before) / 2).collect()
}

const CALLS: [(bool, usize); 4] = [(false, 1_000), (false, 8_192), (false, 65_536), (true, 65_536)];

#[tokio::test(start_paused = true)]
async fn a_slow_connection_gets_its_whole_cap_and_the_others_share_the_rest() {
    for (shared, slow) in [
        ("1MB/s", "100KB/s"),
        ("1MB/s burst 50k", "100KB/s burst 5k"),
        ("leaky-bucket 1MB/s", "leaky-bucket 100KB/s"),
        ("1MB/s burst 500", "100KB/s burst 5k"),
        ("fixed-window 1MB/s", "100KB/s burst 5k"),
        ("fixed-window 1MB/s from-first", "100KB/s burst 5k"),
    ] {
        for (is_read, size) in CALLS {
            for is_shared_inside in [true, false] {
                let case = (shared, slow, is_read, size, is_shared_inside);
                let shared = direct(shared).pacer();
                let caps = [slow, "2MB/s", "2MB/s", "2MB/s", "2MB/s"].map(|it| direct(it).pacer());
                let nest = |cap| if is_shared_inside { [cap, &shared] } else { [&shared, cap] };
                let rates = rates(is_read, size, &caps.each_ref().map(nest)).await;
                assert_near(rates[0], 100_000, 5_000, (case, &rates));
                assert_near(rates.iter().sum(), 1_000_000, 15_000, (case, &rates));
                for rate in &rates[1..] {
                    assert_near(*rate, 225_000, 16_000, (case, &rates));
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn two_busy_limits_in_a_row_give_the_lower_rate() {
    for texts in
        [["1MB/s burst 50k", "800KB/s burst 50k"], ["800KB/s burst 50k", "1MB/s burst 50k"]]
    {
        for (is_read, size) in CALLS {
            let pacers = texts.map(|text| direct(text).pacer());
            let rates = rates(is_read, size, &[pacers.each_ref(); 10]).await;
            assert_near(rates.iter().sum(), 800_000, 24_000, (texts, is_read, size, &rates));
            for rate in &rates {
                assert_near(*rate, 80_000, 20_000, (texts, is_read, size, &rates));
            }
        }
    }
}
