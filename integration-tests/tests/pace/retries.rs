//! Writers that, like OpenSSL, fail if a call that they did not finish is retried with fewer bytes.

use std::io::{self, Write};
use std::pin::Pin;
use std::task::{Context, Poll};

use dripgate::pace::Pacer;
use dripgate::{DirectLimiter, ManualClock};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex};
use tokio::time::{Instant, timeout};

use crate::support::*;

struct Strict<T> {
    inner: T,
    unfinished: usize,
}

impl<T> Strict<T> {
    fn new(inner: T) -> Self {
        Self { inner, unfinished: 0 }
    }

    fn offer(&mut self, bytes: &[u8]) {
        assert!(
            bytes.len() >= self.unfinished,
            "bad length: {} < {}",
            bytes.len(),
            self.unfinished
        );
        self.unfinished = bytes.len();
    }
}

impl AsyncWrite for Strict<DuplexStream> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.offer(bytes);
        let polled = Pin::new(&mut self.inner).poll_write(context, bytes);
        if polled.is_ready() {
            self.unfinished = 0;
        }
        polled
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Write for Strict<Wire> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.offer(bytes);
        Write::write(&mut self.inner, bytes).inspect(|_| self.unfinished = 0)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends `total` bytes to a peer that reads nothing for the first `stall` milliseconds.
async fn send(pacer: &Pacer, total: usize, stall: u64) {
    let (near, mut far) = duplex(16_384);
    let (mut writer, sent, mut received) =
        (pacer.writes(Strict::new(near)), data(0, total), vec![0; total]);
    let read = async {
        sleep(stall).await;
        far.read_exact(&mut received).await.unwrap();
    };
    let both = async { tokio::join!(writer.write_all(&sent), read).0.unwrap() };
    timeout(ms(600_000), both).await.expect("the transfer is stuck");
    assert!(received == sent, "bytes were lost or repeated");
}

#[tokio::test(start_paused = true)]
async fn all_bytes_arrive_on_time_though_one_peer_stalls() {
    let (pacer, start) = (direct("1MB/s").pacer(), Instant::now());
    tokio::join!(send(&pacer, 2_000_000, 1_500), send(&pacer, 4_000_000, 0));
    assert_near(start.elapsed().as_millis() as usize, 5_000, 50, "six seconds less the burst");
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_whole_under_every_algorithm_and_among_many() {
    for (text, others) in ALGORITHMS.into_iter().flat_map(|text| [(text, 1), (text, 200)]) {
        let pacer = direct(text).pacer();
        let crowd = async {
            sleep(1_000).await;
            (0..others).map(|_| Flood::new(Kind::TokioWrite, &pacer, 4_096)).collect::<Vec<_>>()
        };
        tokio::join!(send(&pacer, 50_000, 1_500), crowd);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_larger_than_a_new_policy_allows_is_paid_in_parts() {
    for text in ["10000/s burst 500", "leaky-bucket 10000/s", "fixed-window 10000/s"] {
        let (limiter, start) = (direct("unlimited"), Instant::now());
        let (pacer, lower) = (limiter.pacer(), async {
            sleep(500).await;
            limiter.replace_policy(policy(text)).unwrap();
        });
        tokio::join!(send(&pacer, 100_000, 1_000), lower);
        assert!(start.elapsed() >= ms(8_000), "{text}: {:?}", start.elapsed());
    }
}

#[test]
fn a_blocking_write_that_failed_is_retried_whole() {
    let clock = ManualClock::new();
    let limiter = DirectLimiter::builder(policy("1MB/s")).clock(clock.clone()).build().unwrap();
    let mut writer = limiter.pacer().writes(Strict::new(Wire::with(|it| it.fails_once = true)));
    let bytes = data(0, 50_000);
    assert!(writer.write(&bytes).is_err());
    assert!(limiter.check_n(980_000).is_allowed());
    let retry = std::thread::spawn(move || writer.write(&bytes).unwrap());
    while !retry.is_finished() {
        if clock.waiters() > 0 {
            clock.advance(ms(1));
        }
        std::thread::yield_now();
    }
    assert_eq!(retry.join().unwrap(), 50_000);
}
