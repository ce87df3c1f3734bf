//! A policy prepared for arithmetic.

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

/// Fraction bits of a bucket's slope, which is at most 8 units per nanosecond. Rounding it up gains under
/// a third of a unit in ten years.
pub(super) const FRACTION: u32 = 60;

/// Units per nanosecond, rounded up so that nothing exact is refused, and units per token.
pub(super) fn slope_and_unit(policy: &Policy) -> (u64, u64) {
    // With two units or more to a token, the two roundings together stay under one token.
    let unit = (policy.period_ns() / policy.count().max(1)).max(2);
    let per_period = u128::from(unit) * u128::from(policy.count());
    ((per_period << FRACTION).div_ceil(policy.period_ns().max(1).into()) as u64, unit)
}

impl Params {
    /// The parameters for `policy`, in force from `start` on a clock with this `unix_offset`.
    pub(crate) fn new(policy: &Policy, start: u64, unix_offset: u64) -> Self {
        let (algorithm, period) = (policy.algorithm(), policy.period_ns());
        let (origin, scale, unit) = if algorithm.is_bucket() {
            let (slope, unit) = slope_and_unit(policy);
            (start, slope, unit)
        } else if algorithm.is_calendar() {
            (unix_offset, policy.shortest_period(), range::CALENDAR_COUNT_BITS.into())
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

    #[inline]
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
    #[inline]
    pub(crate) fn limited_by(self, policy: &Policy) -> Self {
        Self { algorithm: policy.algorithm(), capacity: policy.burst(), ..self }
    }
}
