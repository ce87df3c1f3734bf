//! The token bucket, GCRA and the leaky bucket: one kernel.
//!
//! Time is turned into *units minted* since the policy's origin. A token is a whole number of units,
//! so a cost is exact, and a unit is worth about a nanosecond. The state is the count of minted
//! units at which the key is full again: GCRA's theoretical arrival time (ITU-T I.371).

use std::hint::select_unpredictable;

use super::params::{FRACTION, slope_and_unit};
use super::{Gauge, MaxDelay, Params, Turn, WordGauge};
use crate::policy::range::MAX_STATE;
use crate::policy::{Algorithm, Policy};
use crate::sync::hint;

/// Minting stops here, which closes the gate instead of wrapping: after 146 years at up to 500
/// million per second, and 18 years at the top rate.
const HORIZON: u64 = 1 << 62;
/// The nanoseconds in which no slope reaches the horizon.
const SHORT_OF_HORIZON: u64 = HORIZON / 8;

/// Units minted by `now`, with their fraction.
#[inline]
fn minted_exactly(params: &Params, now: u64) -> u128 {
    let minted = u128::from(now.saturating_sub(params.origin)) * u128::from(params.scale);
    minted.min(u128::from(HORIZON) << FRACTION)
}

/// The whole part of [`minted_exactly`].
#[inline(always)]
fn minted(params: &Params, now: u64) -> u64 {
    let elapsed = now.wrapping_sub(params.origin);
    if elapsed >= SHORT_OF_HORIZON {
        hint::rarely();
        return (minted_exactly(params, now) >> FRACTION) as u64;
    }
    // Here nothing needs clamping, and shifting first leaves the answer in the product's high
    // word. Both shorten the wait between the clock and the CAS.
    ((u128::from(elapsed << (64 - FRACTION)) * u128::from(params.scale)) >> 64) as u64
}

/// A `position` among the units of `from`, as one among those of `to` that is as many tokens from
/// what has been minted at `time`. It is rounded down, but never past a whole token, so that no
/// number of conversions makes room for a call.
pub(crate) fn locate(from: &Params, to: &Params, position: i128, time: u64) -> i128 {
    let (old, new) = (minted_exactly(from, time), minted_exactly(to, time));
    let (old_unit, new_unit) = (u128::from(from.unit.max(1)), u128::from(to.unit));
    let ahead = (position - (old >> FRACTION) as i128 - 1).clamp(-(1 << 64), 1 << 64);
    let (tokens, over) = (ahead.div_euclid(old_unit as i128), ahead.rem_euclid(old_unit as i128));
    let over = ((over as u128 + 1) << FRACTION) - old % (1 << FRACTION);
    let over = over / old_unit * new_unit + over % old_unit * new_unit / old_unit;
    let least = (new >> FRACTION) + u128::from(tokens >= 0);
    ((new + over) >> FRACTION).max(least) as i128 + tokens * new_unit as i128
}

pub(crate) struct BucketGauge {
    params: Params,
    now: u64,
    pub minted: u64,
    /// Never below `minted`: idle time earns no more than a full bucket.
    pub full_at: u64,
}

impl BucketGauge {
    #[inline(always)]
    pub(crate) fn new(params: &Params, state: u64, now: u64) -> Self {
        let minted = minted(params, now);
        // Debt follows the traffic, so a branch would often guess wrong, and the compiler can make
        // one of `max`. Both numbers are below 2^63.
        let in_debt = state.wrapping_sub(minted) as i64 >= 0;
        Self { params: *params, now, minted, full_at: select_unpredictable(in_debt, state, minted) }
    }

    /// The same debt in tokens, as a state under `next`.
    pub(super) fn converted(&self, next: &Params) -> u64 {
        locate(&self.params, next, self.full_at.into(), self.now).clamp(0, MAX_STATE.into()) as u64
    }

    /// The state under `next` that has no tokens left until this one has any.
    pub(crate) fn empty_as_long(&self, next: &Params) -> u64 {
        let until = self.room_at(0).unwrap_or(u64::MAX).max(self.now);
        Self::new(next, 0, until).charged(next.capacity)
    }

    #[inline]
    pub(super) fn is_paced(&self) -> bool {
        self.params.algorithm == Algorithm::LeakyBucket
    }

    #[inline]
    fn debt(&self) -> u64 {
        self.full_at - self.minted
    }

    /// The largest debt that leaves room for `cost`, which is at most the capacity.
    #[inline]
    fn tolerance(&self, cost: u64) -> u64 {
        // It saturates only when one policy's burst is taken in the units of a far slower one.
        (self.params.capacity - cost).saturating_mul(self.params.unit)
    }

    pub(crate) fn units(&self, tokens: impl Into<i128>) -> i128 {
        tokens.into().saturating_mul(self.params.unit.into()).min(1 << 120)
    }

    /// The first nanosecond by which `units` are minted, or 0 if they already are.
    fn time_of(&self, units: u64) -> Option<u64> {
        if units <= self.minted { Some(0) } else { self.time_at(units) }
    }

    /// The same, also if that is past. `None` beyond the horizon.
    pub(crate) fn time_at(&self, units: u64) -> Option<u64> {
        let elapsed = (u128::from(units) << FRACTION).div_ceil(self.params.scale.max(1).into());
        (units <= HORIZON).then(|| self.params.origin.saturating_add(elapsed as u64))
    }

    /// The units minted when a call of `cost` whose work starts at `start` may go.
    pub(super) fn due(&self, start: i128, cost: u64) -> i128 {
        if self.is_paced() {
            start
        } else {
            start + self.units(cost) - self.units(self.params.capacity)
        }
    }

    /// The same as a time. `None` past the horizon.
    pub(crate) fn turn_from(&self, start: i128, cost: u64) -> Option<u64> {
        self.time_of(u64::try_from(self.due(start, cost).max(0)).ok()?)
    }
}

impl Gauge for BucketGauge {
    #[inline]
    fn capacity(&self) -> u64 {
        self.params.capacity
    }

    #[inline]
    fn fits(&self, cost: u64) -> bool {
        self.debt() <= if self.is_paced() { 0 } else { self.tolerance(cost) }
    }

    #[inline]
    fn remaining(&self) -> u64 {
        self.params.capacity.saturating_sub(self.used())
    }

    #[inline]
    fn used(&self) -> u64 {
        self.debt().div_ceil(self.params.unit.max(1))
    }

    fn room_at(&self, cost: u64) -> Option<u64> {
        self.time_of(self.full_at.saturating_sub(self.tolerance(cost)))
    }

    fn ready_at(&self, cost: u64) -> Option<u64> {
        self.turn_from(self.full_at.into(), cost)
    }

    fn recovered_at(&self) -> Option<u64> {
        self.time_of(self.full_at)
    }

    fn turn(&self, cost: u64, max_delay: MaxDelay) -> Option<Turn> {
        if max_delay == MaxDelay::Queue && !self.is_paced() {
            return None;
        }
        if self.is_paced() && !matches!(max_delay, MaxDelay::Until(_)) {
            if cost > self.params.capacity {
                return Some(Turn::Never);
            }
            if self.debt() > self.tolerance(cost) {
                return Some(Turn::QueueFull(self.room_at(cost)));
            }
        }
        let storable = i128::from(self.full_at) + self.units(cost) <= MAX_STATE.into();
        Some(self.ready_at(cost).filter(|_| storable).map_or(Turn::Never, Turn::At))
    }
}

impl WordGauge for BucketGauge {
    #[inline]
    fn charged(&self, cost: u64) -> u64 {
        self.full_at.saturating_add(cost.saturating_mul(self.params.unit)).min(MAX_STATE)
    }

    #[inline]
    fn admitted(&self, cost: u64) -> u64 {
        self.full_at + cost * self.params.unit
    }

    fn credited(&self, cost: u64) -> u64 {
        self.full_at - cost.saturating_mul(self.params.unit).min(self.debt())
    }

    #[inline(always)]
    fn weight(&self) -> u64 {
        self.debt()
    }
}

impl BucketGauge {
    pub(crate) fn now(&self) -> u64 {
        self.now
    }

    pub(super) fn minted_by(&self, time: u64) -> u64 {
        minted(&self.params, time)
    }

    /// Whether a reservation of `cost` gets a turn here when there is room for one.
    pub(crate) fn gives_turns(&self, cost: u64, max_delay: MaxDelay) -> bool {
        if self.is_paced() { cost <= self.params.capacity } else { max_delay != MaxDelay::Queue }
    }

    /// The units of a charge of `cost`, made at `time` under `rate`, that cannot have refilled yet
    /// whatever else has happened. At most `tokens` of them.
    pub(crate) fn surely_owed(&self, (cost, time): (u64, u64), rate: &Policy, tokens: u64) -> u64 {
        let mut refilled = i128::from(self.minted.saturating_sub(self.minted_by(time)));
        if slope_and_unit(rate) != (self.params.scale, self.params.unit) {
            // Some of the time has passed at each rate.
            let before = u128::from(self.now.saturating_sub(time)) * u128::from(rate.count());
            let before = before.saturating_mul(self.params.unit.into());
            refilled += before.div_ceil(rate.period_ns().max(1).into()).min(1 << 120) as i128;
        }
        let unrefilled = (self.units(cost) - refilled).min(self.units(tokens));
        if self.is_saturated() { 0 } else { unrefilled.clamp(0, self.debt().into()) as u64 }
    }

    /// Whether the debt has stopped growing, so that what is left of it may be any call's.
    pub(super) fn is_saturated(&self) -> bool {
        self.full_at == MAX_STATE
    }
}
