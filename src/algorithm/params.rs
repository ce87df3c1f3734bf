//! A policy prepared for arithmetic.

use super::Gauge;
use super::bucket::{self, BucketGauge};
use super::counter::CounterGauge;
use super::window::WindowGauge;
use crate::policy::{Algorithm, Policy, range};

/// A policy and the time from which its states count, reduced to what a check needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Params {
    pub algorithm: Algorithm,
    /// The time that a state counts from. A calendar window has other uses for this and `quotient`.
    pub origin: u64,
    /// Buckets: units minted per nanosecond, in fixed point. Windows: the shortest period.
    pub scale: u64,
    /// Buckets: units per token. Windows: bits per count.
    pub unit: u64,
    /// The burst or the count.
    pub capacity: u64,
    /// Windows only: 2^64 over the tick, which spares a check a division.
    pub quotient: u64,
}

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
    /// The parameters for `policy`, in force from `start` on a clock with this `anchor`.
    pub(crate) fn new(policy: &Policy, start: u64, anchor: u64) -> Self {
        let (algorithm, period) = (policy.algorithm(), policy.period_ns());
        let (origin, scale, unit) = if algorithm.is_bucket() {
            let (slope, unit) = bucket::slope_and_unit(policy);
            (start, slope, unit)
        } else if algorithm.is_calendar() {
            (anchor, policy.shortest_period(), range::CALENDAR_COUNT_BITS.into())
        } else if algorithm.fits_a_word() {
            // A period early, so that a window still open at a change of policy has a number.
            let (early, tick) =
                (start.saturating_sub(period), range::window_tick(algorithm, period));
            (early - early % tick, period, range::count_bits(policy).into())
        } else {
            (start, period, 0)
        };
        let quotient = Self::quotient(algorithm, scale, policy.calendar_id().into());
        Self { algorithm, origin, scale, unit, capacity: policy.burst(), quotient }
    }

    #[inline(always)]
    pub(crate) fn quotient(algorithm: Algorithm, scale: u64, calendar: u64) -> u64 {
        use Algorithm::{FixedWindow, FixedWindowFromFirst, SlidingCounter};
        match algorithm {
            FixedWindow | FixedWindowFromFirst | SlidingCounter => {
                u64::MAX / range::window_tick(algorithm, scale)
            }
            Algorithm::CalendarWindow => calendar,
            _ => 0,
        }
    }

    /// The same layout and rate, under the limit of another policy of the same shape.
    #[inline(always)]
    pub(crate) fn limited_by(self, policy: &Policy) -> Self {
        Self { algorithm: policy.algorithm(), capacity: policy.burst(), ..self }
    }

    /// For windows: the whole ticks from the origin to `now`, and the nanoseconds over.
    #[inline(always)]
    pub(super) fn ticks_until(&self, now: u64) -> (u64, u64) {
        #[cfg(feature = "calendar")]
        if self.algorithm.is_calendar() {
            return (self.calendar_number(now), 0);
        }
        let tick = range::window_tick(self.algorithm, self.scale);
        let elapsed = now.saturating_sub(self.origin);
        // The quotient is rounded down, which leaves this at most one short.
        let ticks = ((u128::from(elapsed) * u128::from(self.quotient)) >> 64) as u64;
        let over = elapsed - ticks * tick;
        if over < tick { (ticks, over) } else { (ticks + 1, over - tick) }
    }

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
    pub(crate) fn filing_time(&self, state: u64, now: u64) -> u64 {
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
