//! The sliding counter: this fixed window's count, plus the previous window's weighted by the
//! part of it that the last period still covers.
//!
//! The state is the window's number, the previous count and the current count, high to low.
//! Comparisons are multiplied through by the period, so nothing is rounded.

use super::window::CountField;
use super::{Gauge, Params, WordGauge};
use crate::policy::range::MAX_STATE;

pub(crate) struct CounterGauge {
    params: Params,
    pub(super) number: u64,
    previous: u64,
    current: u64,
    /// Nanoseconds until this window ends: the weight of `previous`, out of one period.
    left: u64,
    /// The first three, as a state.
    packed: u64,
}

impl CounterGauge {
    #[inline(always)]
    pub(crate) fn new(params: &Params, state: u64, now: u64) -> Self {
        let field = CountField::of(params);
        let stored = state >> (2 * field.bits);
        let (previous, current) = (state >> field.bits & field.full(), state & field.full());
        let ((tick, into), period) = (params.ticks_until(now), params.scale);
        let last = Self::last_number(params);
        if stored == tick && tick < last {
            let left = period - into;
            return Self { params: *params, number: tick, previous, current, left, packed: state };
        }
        // An old reading counts as the start of the stored window, and time stops at the start of
        // the last one, which closes the gate instead of wrapping.
        let left = if stored <= tick && tick < last { period - into } else { period };
        let number = tick.min(last).max(stored);
        let (previous, current) = match number - stored {
            0 => (previous, current),
            1 => (current, 0),
            _ => (0, 0),
        };
        let packed = Self::pack(params, number, previous, current);
        Self { params: *params, number, previous, current, left, packed }
    }

    #[inline]
    fn last_number(params: &Params) -> u64 {
        (MAX_STATE >> (2 * params.unit)) - 1
    }

    #[inline]
    pub(super) fn pack(params: &Params, number: u64, previous: u64, current: u64) -> u64 {
        (number << params.unit | previous) << params.unit | current
    }

    /// The previous window's share, times the period.
    #[inline]
    fn fading(&self) -> u128 {
        u128::from(self.previous) * u128::from(self.left)
    }

    #[inline]
    fn times_period(&self, count: u64) -> u128 {
        u128::from(count) * u128::from(self.params.scale)
    }

    pub(super) fn opened(&self) -> u64 {
        self.params.origin.saturating_add(self.number.saturating_mul(self.params.scale))
    }

    /// The time `early` nanoseconds before the end of the `windows`th window from now.
    fn before_end(&self, windows: u64, early: u64) -> Option<u64> {
        (self.number + windows <= Self::last_number(&self.params)).then(|| {
            self.opened().saturating_add(windows * self.params.scale).saturating_sub(early)
        })
    }

    pub(super) fn total(&self) -> u64 {
        self.previous + self.current
    }

    pub(super) fn refunded(&self, opened: u64, cost: u64) -> u64 {
        let field = CountField::of(&self.params);
        let (mut previous, mut current) = (self.previous, self.current);
        if opened == self.opened() {
            // A credit may have taken the call's own count in place of an earlier one.
            previous = field.subtract(previous, cost.saturating_sub(current));
            current = field.subtract(current, cost);
        } else if opened.saturating_add(self.params.scale) == self.opened() {
            previous = field.subtract(previous, cost);
        }
        Self::pack(&self.params, self.number, previous, current)
    }

    /// The same window and counts in the layout of `next`.
    pub(super) fn restated(&self, next: &Params) -> u64 {
        let number = self.opened().saturating_sub(next.origin) / self.params.scale.max(1);
        let restate = |count| CountField::of(&self.params).restate(count, CountField::of(next));
        let number = number.min(Self::last_number(next));
        Self::pack(next, number, restate(self.previous), restate(self.current))
    }
}

impl Gauge for CounterGauge {
    #[inline]
    fn capacity(&self) -> u64 {
        self.params.capacity
    }

    #[inline]
    fn fits(&self, cost: u64) -> bool {
        let room = (self.params.capacity - cost).checked_sub(self.current);
        room.is_some_and(|room| self.previous <= room || self.fading() <= self.times_period(room))
    }

    fn remaining(&self) -> u64 {
        self.params.capacity.saturating_sub(self.used())
    }

    fn used(&self) -> u64 {
        self.current + self.fading().div_ceil(self.params.scale.max(1).into()) as u64
    }

    fn room_at(&self, cost: u64) -> Option<u64> {
        let others = self.params.capacity - cost;
        let (windows, fading, room) = match others.checked_sub(self.current) {
            Some(room) => (1, self.previous, room),
            None => (2, self.current, others),
        };
        self.before_end(windows, (self.times_period(room) / u128::from(fading.max(1))) as u64)
    }

    fn recovered_at(&self) -> Option<u64> {
        match (self.previous, self.current) {
            (0, 0) => Some(0),
            (_, 0) => self.before_end(1, 0),
            _ => self.before_end(2, 0),
        }
    }
}

impl WordGauge for CounterGauge {
    #[inline]
    fn charged(&self, cost: u64) -> u64 {
        let current = CountField::of(&self.params).add(self.current, cost);
        Self::pack(&self.params, self.number, self.previous, current)
    }

    #[inline]
    fn admitted(&self, cost: u64) -> u64 {
        self.packed + cost
    }

    fn credited(&self, cost: u64) -> u64 {
        let from_previous = self.times_period(cost.saturating_sub(self.current));
        let from_previous = from_previous / u128::from(self.left.max(1));
        let previous = u128::from(self.previous).saturating_sub(from_previous) as u64;
        Self::pack(&self.params, self.number, previous, self.current.saturating_sub(cost))
    }

    #[inline(always)]
    fn weight(&self) -> u64 {
        // Scaled down to fit a word, rounding up so that only nothing is zero.
        let weighted = self.fading() + self.times_period(self.current);
        ((weighted + u128::from(CountField::of(&self.params).full())) >> self.params.unit) as u64
    }
}

#[cfg(feature = "save")]
impl CounterGauge {
    pub(super) fn counts(&self) -> Vec<(u64, u64)> {
        let field = CountField::of(&self.params);
        let previous = field.listed(self.opened().saturating_sub(self.params.scale), self.previous);
        previous.into_iter().chain(field.listed(self.opened(), self.current)).collect()
    }
}
