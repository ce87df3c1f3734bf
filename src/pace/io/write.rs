//! Paying first and writing afterwards, since a write cannot be taken back.

use std::io::{self, IoSlice};
use std::task::{Poll, ready};

use super::refused;
use crate::limiter::Route;
use crate::pace::driver::Driver;
use crate::pace::sizes::Unit;
use crate::pace::throttle::Throttle;

pub(super) struct WritePacing {
    throttle: Throttle,
    /// What the last call offered, if the writer did not finish it. OpenSSL has by then encrypted
    /// those bytes, and fails unless the next call offers at least as many.
    unfinished: u64,
}

impl WritePacing {
    pub(super) fn new(route: Route) -> Self {
        Self { throttle: Throttle::new(route, Unit::Bytes), unfinished: 0 }
    }

    /// `write` is told how many of the `length` bytes it may write.
    pub(super) fn poll_write(
        &mut self,
        length: usize,
        driver: impl Driver,
        write: impl FnOnce(usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let (throttle, length) = (&mut self.throttle, length as u64);
        let least = self.unfinished.max(1).min(length);
        let allowed = ready!(throttle.poll_at_least(least, length, driver)).map_err(refused)?;
        let polled = write(allowed as usize);
        match polled {
            Poll::Ready(Ok(written)) if written as u64 >= allowed => throttle.spend(allowed),
            Poll::Ready(Ok(written @ 1..)) => throttle.spend_short(written as u64),
            Poll::Ready(_) => throttle.release(),
            Poll::Pending => throttle.stall(driver),
        }
        // A blocking stream asks to be called again with an error, such as `WouldBlock`.
        self.unfinished = if matches!(polled, Poll::Ready(Ok(_))) { 0 } else { allowed };
        polled
    }

    pub(super) fn poll_write_vectored(
        &mut self,
        buffers: &[IoSlice<'_>],
        driver: impl Driver,
        write: impl FnOnce(&[IoSlice<'_>]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let length = buffers.iter().fold(0, |sum: usize, buffer| sum.saturating_add(buffer.len()));
        self.poll_write(length, driver, |allowed| {
            if allowed == length { write(buffers) } else { write(&first_bytes(buffers, allowed)) }
        })
    }

    #[cfg(any(feature = "tokio", feature = "futures"))]
    pub(super) fn close(&mut self) {
        self.throttle.release();
    }
}

fn first_bytes<'a>(buffers: &'a [IoSlice<'_>], mut left: usize) -> Vec<IoSlice<'a>> {
    let cut = |buffer: &'a IoSlice<'_>| {
        let part = (left > 0).then(|| &buffer[..buffer.len().min(left)])?;
        left -= part.len();
        Some(IoSlice::new(part))
    };
    buffers.iter().map_while(cut).collect()
}
