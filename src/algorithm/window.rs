//! The fixed window: counted from 1970, from a key's first call, or on a calendar.
//!
//! The state is the number of the tick at which the window opened, above its count. A tick is a
//! whole window, or a millisecond for a window from the first call.

use super::{Gauge, Params, WordGauge};
use crate::policy::Algorithm;
use crate::policy::range::{MAX_STATE, MILLISECOND, window_tick};

/// A count of `bits` bits. All ones stands for more than can be counted, and no refund lowers it.
#[derive(Clone, Copy)]
pub(super) struct CountField {
    pub bits: u32,
}

impl CountField {
    #[inline]
    pub(super) fn of(params: &Params) -> Self {
        Self { bits: params.unit as u32 }
    }

    #[inline]
    pub(super) fn full(self) -> u64 {
        (1 << self.bits) - 1
    }

    #[inline]
    pub(super) fn add(self, count: u64, cost: u64) -> u64 {
        count.saturating_add(cost).min(self.full())
    }

    pub(super) fn subtract(self, count: u64, cost: u64) -> u64 {
        if count == self.full() { count } else { count.saturating_sub(cost) }
    }

    /// `count` as a field of width `next` holds it.
    pub(super) fn restate(self, count: u64, next: Self) -> u64 {
        if count == self.full() { next.full() } else { count.min(next.full()) }
    }
}

pub(crate) struct WindowGauge {
    params: Params,
    pub(super) number: u64,
    count: u64,
    /// The two as a state.
    packed: u64,
    #[cfg(feature = "calendar")]
    now: u64,
}

impl WindowGauge {
    #[inline(always)]
    pub(crate) fn new(params: &Params, state: u64, now: u64) -> Self {
        let field = CountField::of(params);
        let (number, count) = (state >> field.bits, state & field.full());
        let ticks_open = match params.algorithm {
            Algorithm::FixedWindowFromFirst => params.scale / MILLISECOND,
            _ => 1,
        };
        let is_open = |tick| count > 0 && tick < number + ticks_open;
        // Time stops at the last number, which closes the gate instead of wrapping. Testing the
        // plain tick first spares most calls that bound.
        let (tick, last) = (params.ticks_until(now).0, Self::last_number(params));
        let gauge = |number, count, packed| Self {
            params: *params,
            number,
            count,
            packed,
            #[cfg(feature = "calendar")]
            now,
        };
        #[cfg(feature = "calendar")]
        if params.algorithm.is_calendar()
            && number > tick
            && params.is_from_a_wrong_clock(number, tick, now)
        {
            return gauge(tick, 0, tick << params.unit);
        }
        if is_open(tick) || is_open(last) {
            return gauge(number, count, state);
        }
        // An old reading must not reopen an earlier window.
        let number = number.max(tick.min(last));
        gauge(number, 0, number << params.unit)
    }

    #[inline]
    pub(super) fn last_number(params: &Params) -> u64 {
        (MAX_STATE >> params.unit) - 1
    }

    pub(super) fn tick(&self) -> u64 {
        window_tick(self.params.algorithm, self.params.scale)
    }

    /// When the window opened. A calendar's is told by its number, which no setting of a clock moves.
    pub(super) fn opened(&self) -> u64 {
        if self.params.algorithm.is_calendar() {
            return self.number;
        }
        self.params.origin.saturating_add(self.number.saturating_mul(self.tick()))
    }

    /// The state without `cost` of a call that was filed under `time`.
    pub(super) fn refunded(&self, time: u64, cost: u64) -> u64 {
        let is_within = match self.params.algorithm {
            Algorithm::FixedWindowFromFirst => time >= self.opened(),
            _ => time == self.opened(),
        };
        let cost = if is_within { cost } else { 0 };
        self.number << self.params.unit | CountField::of(&self.params).subtract(self.count, cost)
    }

    /// The same count, in a from-first window that opens at `time` if that is later.
    pub(super) fn reopened(&self, time: u64) -> u64 {
        let number = time.saturating_sub(self.params.origin) / self.tick();
        let number = number.min(Self::last_number(&self.params)).max(self.number);
        number << self.params.unit | self.count
    }

    /// The same window and count in the layout of `next`.
    pub(super) fn restated(&self, next: &Params) -> u64 {
        let number = self.opened().saturating_sub(next.origin) / self.tick();
        let count = CountField::of(&self.params).restate(self.count, CountField::of(next));
        number.min(Self::last_number(next)) << next.unit | count
    }
}

impl Gauge for WindowGauge {
    #[inline]
    fn capacity(&self) -> u64 {
        self.params.capacity
    }

    #[inline]
    fn fits(&self, cost: u64) -> bool {
        self.count <= self.params.capacity - cost
    }

    #[inline]
    fn remaining(&self) -> u64 {
        self.params.capacity.saturating_sub(self.count)
    }

    #[inline]
    fn used(&self) -> u64 {
        self.count
    }

    fn room_at(&self, _: u64) -> Option<u64> {
        #[cfg(feature = "calendar")]
        if self.params.algorithm.is_calendar() {
            // The wall clock may have been set since this window was found to be open.
            let closes = self.params.calendar_start(self.number + 1, self.now);
            return closes.map(|closes| closes.max(self.now + 1));
        }
        let closes = self.number + self.params.scale / self.tick();
        (closes <= Self::last_number(&self.params))
            .then(|| self.opened().saturating_add(self.params.scale))
    }

    fn recovered_at(&self) -> Option<u64> {
        if self.count == 0 { Some(0) } else { self.room_at(self.params.capacity) }
    }
}

impl WordGauge for WindowGauge {
    #[inline]
    fn charged(&self, cost: u64) -> u64 {
        self.number << self.params.unit | CountField::of(&self.params).add(self.count, cost)
    }

    #[inline]
    fn admitted(&self, cost: u64) -> u64 {
        self.packed + cost
    }

    fn credited(&self, cost: u64) -> u64 {
        self.packed - cost.min(self.count)
    }

    #[inline(always)]
    fn weight(&self) -> u64 {
        self.count
    }
}

#[cfg(feature = "save")]
impl CountField {
    /// `count` in a window that opened at `start`, as a standing lists it.
    pub(super) fn listed(self, start: u64, count: u64) -> Option<(u64, u64)> {
        (count > 0).then_some((start, if count == self.full() { u64::MAX } else { count }))
    }
}

#[cfg(feature = "save")]
impl WindowGauge {
    pub(super) fn counts(&self) -> Vec<(u64, u64)> {
        CountField::of(&self.params).listed(self.opened(), self.count).into_iter().collect()
    }
}
