//! Reading first and paying afterwards, since only a read tells how much there is.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::task::{Poll, ready};

use super::refused;
use crate::limiter::Route;
use crate::pace::driver::Driver;
use crate::pace::sizes::Unit;
use crate::pace::throttle::Throttle;

pub(super) struct ReadPacing {
    throttle: Throttle,
    /// Read but not paid for. The caller's buffer may be gone by the time that it is.
    held: VecDeque<u8>,
}

impl ReadPacing {
    pub(super) fn new(route: Route) -> Self {
        Self { throttle: Throttle::new(route, Unit::Bytes), held: VecDeque::new() }
    }

    pub(super) fn into_held(self) -> Vec<u8> {
        self.held.into()
    }

    /// Whether the caller's buffer can go to the reader as it is.
    #[cfg(feature = "tokio")]
    pub(super) fn is_open(&mut self) -> bool {
        self.held.is_empty() && self.throttle.is_open()
    }

    pub(super) fn call_size(&mut self, room: usize) -> usize {
        self.throttle.call_size(room as u64) as usize
    }

    pub(super) fn poll_read(
        &mut self,
        buffer: &mut [u8],
        driver: impl Driver,
        read: impl FnOnce(&mut [u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if buffer.is_empty() {
            return Poll::Ready(Ok(0));
        }
        if !self.held.is_empty() {
            let ready = self.held.as_slices().0.len().min(buffer.len());
            let paid = ready!(self.poll_pay(ready, driver))?;
            return Poll::Ready(self.held.read(&mut buffer[..paid]));
        }
        let size = self.call_size(buffer.len());
        let length = match read(&mut buffer[..size]) {
            Poll::Ready(Ok(length @ 1..)) => length,
            Poll::Pending => {
                self.throttle.stall(driver);
                return Poll::Pending;
            }
            nothing => {
                self.throttle.release();
                return nothing;
            }
        };
        let polled = self.poll_pay(length, driver);
        let paid = if let Poll::Ready(Ok(paid)) = polled { paid } else { 0 };
        self.held.extend(&buffer[paid..length]);
        polled
    }

    fn poll_pay(&mut self, length: usize, driver: impl Driver) -> Poll<io::Result<usize>> {
        let paid = ready!(self.throttle.poll_allowance(length as u64, driver)).map_err(refused)?;
        self.throttle.spend(paid);
        Poll::Ready(Ok(paid as usize))
    }
}
