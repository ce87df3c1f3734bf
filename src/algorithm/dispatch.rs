//! From a policy's parameters to the gauge of its algorithm.

use super::bucket::BucketGauge;
use super::counter::CounterGauge;
use super::gauge::Gauge;
use super::params::Params;
use super::window::WindowGauge;
use crate::policy::Algorithm;

/// Evaluates `$body` with `$gauge` bound to the standing of `$state` at `$now`. A macro, so that
/// the body is compiled once per algorithm and nothing is dispatched inside it.
macro_rules! with_gauge {
    ($params:expr, $state:expr, $now:expr, |$gauge:ident| $body:expr) => {{
        use $crate::algorithm::{
            ConstantGauge, bucket::BucketGauge, counter::CounterGauge, window::WindowGauge,
        };
        use $crate::policy::Algorithm::*;
        let params: &$crate::algorithm::Params = $params;
        match params.algorithm {
            TokenBucket | Gcra | LeakyBucket => {
                let $gauge = BucketGauge::new(params, $state, $now);
                $body
            }
            FixedWindow | FixedWindowFromFirst | CalendarWindow => {
                let $gauge = WindowGauge::new(params, $state, $now);
                $body
            }
            SlidingCounter => {
                let $gauge = CounterGauge::new(params, $state, $now);
                $body
            }
            // A log has no word; its calls go to `log::LogGauge` instead.
            SlidingLog | Unlimited | Blocked => {
                let $gauge = ConstantGauge(params.capacity);
                $body
            }
        }
    }};
}
pub(crate) use with_gauge;

/// Evaluates `$body` with `$constant` as a constant that decides as `$algorithm` does, so that the
/// compiler can drop the other algorithms from it. `$otherwise` is for those that have no word.
macro_rules! per_algorithm {
    ($algorithm:expr, |$constant:ident| $body:expr, $otherwise:expr) => {
        per_algorithm!(@arms $algorithm, $constant, $body, $otherwise,
            TokenBucket | Gcra, LeakyBucket, FixedWindow, FixedWindowFromFirst, SlidingCounter)
    };
    (@arms $algorithm:expr, $constant:ident, $body:expr, $otherwise:expr,
        $($name:ident $(| $alike:ident)?),*) => {{
        use $crate::policy::Algorithm;
        match $algorithm {
            $(Algorithm::$name $(| Algorithm::$alike)? => {
                const $constant: Algorithm = Algorithm::$name;
                $body
            })*
            #[cfg(feature = "calendar")]
            Algorithm::CalendarWindow => {
                const $constant: Algorithm = Algorithm::CalendarWindow;
                $body
            }
            _ => $otherwise,
        }
    }};
}
pub(crate) use per_algorithm;

impl Params {
    /// The usage of `state` at `now`, as a state under `next`, which has the same shape.
    pub(crate) fn convert(&self, state: u64, now: u64, next: &Self) -> u64 {
        match self.algorithm {
            Algorithm::SlidingCounter => CounterGauge::new(self, state, now).restated(next),
            Algorithm::CalendarWindow => state,
            algorithm if algorithm.is_bucket() => {
                BucketGauge::new(self, state, now).converted(next)
            }
            _ => WindowGauge::new(self, state, now).restated(next),
        }
    }

    /// The cost in the windows that count at `now`, however much of it has faded.
    pub(crate) fn window_total(&self, state: u64, now: u64) -> u64 {
        match self.algorithm {
            Algorithm::SlidingCounter => CounterGauge::new(self, state, now).total(),
            _ => WindowGauge::new(self, state, now).used(),
        }
    }

    /// The start of the window that a call at `now` counts in.
    pub(crate) fn window_of(&self, state: u64, now: u64) -> u64 {
        match self.algorithm {
            Algorithm::SlidingCounter => CounterGauge::new(self, state, now).opened(),
            _ => WindowGauge::new(self, state, now).opened(),
        }
    }

    /// The time that a call at `now` is filed under, by which its refund finds it. That is its
    /// window's start, but for a bucket, and for a from-first window, whose start can move.
    pub(crate) fn charge_time(&self, state: u64, now: u64) -> u64 {
        match self.algorithm {
            algorithm if algorithm.is_bucket() => now,
            Algorithm::FixedWindowFromFirst => self.window_of(state, now).max(now),
            _ => self.window_of(state, now),
        }
    }

    /// The state with `cost` taken back out of the window that holds the filing `time`.
    pub(crate) fn refund_window(&self, state: u64, now: u64, time: u64, cost: u64) -> u64 {
        match self.algorithm {
            Algorithm::SlidingCounter => CounterGauge::new(self, state, now).refunded(time, cost),
            _ => WindowGauge::new(self, state, now).refunded(time, cost),
        }
    }

    /// The state with its from-first window opened at `time` instead.
    pub(crate) fn reopen_window(&self, state: u64, now: u64, time: u64) -> u64 {
        WindowGauge::new(self, state, now).reopened(time)
    }
}
