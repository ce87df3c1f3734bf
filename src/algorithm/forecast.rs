//! When a window's waiters will go, if no other call comes and none of them leaves.

use super::log::Log;
use super::{Gauge, Params, WordGauge, with_gauge};
use crate::policy::Algorithm;

/// A key's standing after the waiters added so far have gone.
pub(crate) struct Forecast {
    /// When the last of them goes.
    time: u64,
    /// What `state` is in. Each waiter brings its own limit.
    layout: Params,
    state: u64,
    /// For a sliding log, the waiters alone: the key's own log may be too long to copy.
    log: Log,
}

impl Forecast {
    pub(crate) fn new(layout: Params, state: u64, now: u64) -> Self {
        Self { time: now, layout, state, log: Log::default() }
    }

    pub(crate) fn layout(&self) -> Params {
        self.layout
    }

    /// When one more waiter would go, given that it cannot before `earliest`. Its cost is at most
    /// the capacity. `None` past the horizon.
    pub(crate) fn turn(&self, params: &Params, cost: u64, earliest: u64) -> Option<u64> {
        fn ready(gauge: &impl Gauge, cost: u64, time: u64) -> Option<u64> {
            if gauge.fits(cost) { Some(time) } else { gauge.ready_at(cost) }
        }
        let time = self.time.max(earliest);
        match params.algorithm {
            Algorithm::SlidingLog => ready(&self.log.span(params, time), cost, time),
            _ => with_gauge!(params, self.state, time, |gauge| ready(&gauge, cost, time)),
        }
    }

    pub(crate) fn add(&mut self, params: &Params, cost: u64, turn: u64) {
        self.time = turn;
        self.state = with_gauge!(params, self.state, turn, |gauge| gauge.charged(cost));
        if params.algorithm == Algorithm::SlidingLog {
            self.log.forget(self.log.span(params, turn).expired);
            if self.log.len() < self.log.capacity() || self.log.resize(2 * self.log.len() + 2) {
                self.log.record(turn, cost);
            }
        }
    }
}
