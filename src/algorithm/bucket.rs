//! The token bucket, GCRA and the leaky bucket: one kernel.
//!
//! Time is turned into *units minted* since the rule's origin. A token is a whole number of units,
//! so a cost is exact, and a unit is worth about a nanosecond. The state is the count of minted
//! units at which the key is full again: GCRA's theoretical arrival time (ITU-T I.371).

use std::hint::select_unpredictable;

use super::{Gauge, Patience, Rule, Turn, WordGauge};
use crate::policy::range::MAX_STATE;
use crate::policy::{Algorithm, Policy};

/// Fraction bits of the slope, which is at most 8 units per nanosecond. Rounding it up gains under
/// a third of a unit in ten years.
const FRACTION: u32 = 60;
/// Minting stops here, which closes the gate instead of wrapping: after 146 years at up to 500
/// million per second, and 18 years at the top rate.
const HORIZON: u64 = 1 << 62;
/// The nanoseconds in which no slope reaches the horizon.
const SHORT_OF_HORIZON: u64 = HORIZON / 8;

/// Units per nanosecond, rounded up so that nothing exact is refused, and units per token.
pub(super) fn slope_and_unit(policy: &Policy) -> (u64, u64) {
    // With two units or more to a token, the two roundings together stay under one token.
    let unit = (policy.period_ns() / policy.count().max(1)).max(2);
    let per_period = u128::from(unit) * u128::from(policy.count());
    ((per_period << FRACTION).div_ceil(policy.period_ns().max(1).into()) as u64, unit)
}

/// Units minted by `now`, with their fraction.
#[inline(always)]
fn minted_exactly(rule: &Rule, now: u64) -> u128 {
    let minted = u128::from(now.saturating_sub(rule.origin)) * u128::from(rule.scale);
    minted.min(u128::from(HORIZON) << FRACTION)
}

/// The whole part of [`minted_exactly`].
#[inline(always)]
fn minted(rule: &Rule, now: u64) -> u64 {
    // As `sync::hint::rarely`, which this layer may not know.
    #[cold]
    #[inline]
    fn rarely() {}

    let elapsed = now.wrapping_sub(rule.origin);
    if elapsed >= SHORT_OF_HORIZON {
        rarely();
        return (minted_exactly(rule, now) >> FRACTION) as u64;
    }
    // Here nothing needs clamping, and shifting first leaves the answer in the product's high
    // word. Both shorten the wait between the clock and the CAS.
    ((u128::from(elapsed << (64 - FRACTION)) * u128::from(rule.scale)) >> 64) as u64
}

/// Tokens minted from the rule's origin to `now`, in fixed point.
pub(crate) fn tokens_minted(rule: &Rule, now: u64) -> u128 {
    minted_exactly(rule, now) / u128::from(rule.unit.max(1))
}

pub(crate) struct Bucket {
    rule: Rule,
    minted: u64,
    /// Never below `minted`: idle time earns no more than a full bucket.
    full_at: u64,
}

impl Bucket {
    #[inline(always)]
    pub(crate) fn new(rule: &Rule, state: u64, now: u64) -> Self {
        let minted = minted(rule, now);
        // Debt follows the traffic, so a branch would often guess wrong, and the compiler can make
        // one of `max`. Both numbers are below 2^63.
        let in_debt = state.wrapping_sub(minted) as i64 >= 0;
        Self { rule: *rule, minted, full_at: select_unpredictable(in_debt, state, minted) }
    }

    /// The same debt in tokens, in the units of `next`, whose origin is `switch`.
    pub(super) fn carry(rule: &Rule, state: u64, switch: u64, next: &Rule) -> u64 {
        let debt = (u128::from(state) << FRACTION).saturating_sub(minted_exactly(rule, switch));
        let (from, to) = (u128::from(rule.unit.max(1)), u128::from(next.unit));
        let restated = (debt / from).saturating_mul(to).saturating_add(debt % from * to / from);
        (restated >> FRACTION).min(MAX_STATE.into()) as u64
    }

    #[inline(always)]
    fn is_paced(&self) -> bool {
        self.rule.algorithm == Algorithm::LeakyBucket
    }

    #[inline(always)]
    fn debt(&self) -> u64 {
        self.full_at - self.minted
    }

    /// The largest debt that leaves room for `cost`, which is at most the capacity.
    #[inline(always)]
    fn tolerance(&self, cost: u64) -> u64 {
        (self.rule.capacity - cost) * self.rule.unit
    }

    fn units(&self, tokens: u64) -> i128 {
        i128::from(tokens) * i128::from(self.rule.unit)
    }

    /// The first nanosecond by which `units` are minted, or 0 if they already are.
    fn time_of(&self, units: u64) -> Option<u64> {
        if units <= self.minted {
            return Some(0);
        }
        let elapsed = (u128::from(units) << FRACTION).div_ceil(self.rule.scale.max(1).into());
        (units <= HORIZON).then(|| self.rule.origin.saturating_add(elapsed as u64))
    }

    /// When a call of `cost` whose work starts at `start` may go.
    fn turn_from(&self, start: i128, cost: u64) -> Option<u64> {
        let lead =
            if self.is_paced() { 0 } else { self.units(self.rule.capacity) - self.units(cost) };
        self.time_of(u64::try_from((start - lead).max(0)).ok()?)
    }
}

impl Gauge for Bucket {
    #[inline(always)]
    fn capacity(&self) -> u64 {
        self.rule.capacity
    }

    #[inline(always)]
    fn fits(&self, cost: u64) -> bool {
        self.debt() <= if self.is_paced() { 0 } else { self.tolerance(cost) }
    }

    #[inline]
    fn remaining(&self) -> u64 {
        self.tolerance(0).saturating_sub(self.debt()) / self.rule.unit.max(1)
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

    fn turn(&self, cost: u64, patience: Patience) -> Option<Turn> {
        if patience == Patience::Queue && !self.is_paced() {
            return None;
        }
        if self.is_paced() && !matches!(patience, Patience::Until(_)) {
            if cost > self.rule.capacity {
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

impl WordGauge for Bucket {
    #[inline(always)]
    fn charged(&self, cost: u64) -> u64 {
        self.full_at.saturating_add(cost.saturating_mul(self.rule.unit)).min(MAX_STATE)
    }

    #[inline(always)]
    fn admitted(&self, cost: u64) -> u64 {
        self.full_at + cost * self.rule.unit
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        self.debt()
    }
}

/// Where one charge sits among the minted units, in a form that outlives a change of policy.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    /// Tokens minted under all earlier rules, in fixed point.
    minted_before: u128,
    unit: u64,
    /// Units minted when the call was made.
    called: u64,
    /// Where its cost begins: behind the debt that was already there.
    start: u64,
}

/// What is known about a charge when part of it is given back.
pub(crate) struct Refund {
    pub place: Place,
    pub charged: u64,
    pub returned: u64,
    /// At least the tokens that other refunds have taken off this key since the charge.
    pub returned_by_others: u64,
    /// Whether reservations made since keep their turns.
    pub keeps_later_turns: bool,
}

impl Bucket {
    /// The place of the next charge.
    pub(crate) fn place(&self, minted_before: u128) -> Place {
        Place { minted_before, unit: self.rule.unit, called: self.minted, start: self.full_at }
    }

    /// A position of `place` in this rule's units; negative if it lies before the origin.
    fn locate(&self, minted_before: u128, place: &Place, position: u64) -> i128 {
        if (place.minted_before, place.unit) == (minted_before, self.rule.unit) {
            return position.into();
        }
        let tokens = (u128::from(position) << FRACTION).div_ceil(place.unit.max(1).into());
        let ahead = place.minted_before.wrapping_add(tokens).wrapping_sub(minted_before) as i128;
        // In two parts, since the product can overflow before its fraction is dropped.
        let (whole, part) = (ahead >> FRACTION, ahead & ((1 << FRACTION) - 1));
        let unit = i128::from(self.rule.unit);
        whole * unit + ((part * unit) >> FRACTION)
    }

    /// When the reservation of `cost` at `place` may go under this rule.
    pub(crate) fn turn_of(&self, minted_before: u128, place: &Place, cost: u64) -> Option<u64> {
        self.turn_from(self.locate(minted_before, place, place.start), cost)
    }

    /// The state after a refund, and the tokens that came off it, rounded up.
    ///
    /// Only the part of the charge that has not refilled yet can come back, since a bucket without
    /// the charge would have overflowed by the rest. Refill reaches a charge once the debt ahead
    /// of it is paid, and other refunds may have shortened that debt.
    pub(crate) fn refunded(&self, minted_before: u128, refund: &Refund) -> (u64, u64) {
        if self.full_at == MAX_STATE {
            // The debt has stopped growing, so what is left of it may all be other calls'.
            return (self.full_at, 0);
        }
        let locate = |position| self.locate(minted_before, &refund.place, position);
        let (called, start) = (locate(refund.place.called), locate(refund.place.start));
        let charged = self.units(refund.charged);
        let earliest_start = called.max(start - self.units(refund.returned_by_others));
        let unrefilled = earliest_start + charged - i128::from(self.minted);
        let behind = match refund.keeps_later_turns {
            true => (i128::from(self.full_at) - (start + charged)).max(0),
            false => 0,
        };
        // What the debt lost of this charge, if it stopped growing under an earlier rule.
        let cut_off = (earliest_start + charged - i128::from(self.full_at)).max(0);
        let units = unrefilled.min(self.units(refund.returned) - behind - cut_off);
        let units = units.clamp(0, self.debt().into()) as u64;
        (self.full_at - units, units.div_ceil(self.rule.unit.max(1)))
    }
}
