//! Paying first and writing afterwards, since a write cannot be taken back.

use std::io::{self, IoSlice};
use std::task::{Poll, ready};

use super::refused;
use crate::limiter::Route;
use crate::pace::driver::Driver;
use crate::pace::sizes::Unit;
use crate::pace::throttle::Throttle;

pub(super) struct WritePacing(Throttle);

impl WritePacing {
    pub(super) fn new(route: Route) -> Self {
        Self(Throttle::new(route, Unit::Bytes))
    }

    /// `write` is told how many of the `length` bytes it may write.
    pub(super) fn poll_write(
        &mut self,
        length: usize,
        driver: impl Driver,
        write: impl FnOnce(usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let allowed = ready!(self.0.poll_allowance(length as u64, driver)).map_err(refused)?;
        let polled = write(allowed as usize);
        match polled {
            Poll::Ready(Ok(written)) if written as u64 >= allowed => self.0.spend(allowed),
            Poll::Ready(Ok(written @ 1..)) => self.0.spend_short(written as u64),
            Poll::Ready(_) => self.0.release(),
            Poll::Pending => self.0.stall(driver),
        }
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
        self.0.release();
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
