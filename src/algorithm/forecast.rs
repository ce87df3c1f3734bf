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
    /// For a fixed window: when waiters go without filling their window, and what they use of it.
    partly_used: Vec<(u64, u64)>,
}

impl Forecast {
    pub(crate) fn new(layout: Params, state: u64, now: u64) -> Self {
        Self { time: now, layout, state, log: Log::default(), partly_used: Vec::new() }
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

    /// The first time after `now` at which waiters go and use at most `most_used` of their window,
    /// while others wait for a later one.
    pub(crate) fn first_room(&self, most_used: u64, now: u64) -> Option<u64> {
        let later = &self.partly_used[self.partly_used.partition_point(|(time, _)| *time <= now)..];
        later.iter().find(|(_, used)| *used <= most_used).map(|(time, _)| *time)
    }

    pub(crate) fn add(&mut self, params: &Params, cost: u64, turn: u64) {
        let is_fixed =
            params.algorithm.fits_a_word() && params.algorithm != Algorithm::SlidingCounter;
        let used = with_gauge!(params, self.state, self.time, |gauge| gauge.used());
        if is_fixed && turn > self.time && used < params.capacity {
            self.partly_used.push((self.time, used));
        }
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
