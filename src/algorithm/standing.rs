//! What one key has used, in the terms of a save, which hold under any policy of its shape.

use super::bucket::BucketGauge;
use super::counter::CounterGauge;
use super::window::{CountField, WindowGauge};
use super::{Gauge, Params, WordGauge, with_gauge};
use crate::policy::Algorithm;
use crate::policy::range::MAX_STATE;

/// The fraction bits of a debt.
pub(crate) const DEBT_FRACTION: u32 = 64;

#[derive(Clone, Default)]
pub(crate) struct SavedUsage {
    /// When it was read.
    pub at: u64,
    /// A bucket's debt in tokens, in fixed point.
    pub debt: u128,
    /// The start and count of each window that counts, or a log's entries, oldest first. A calendar
    /// window has its number for a start, and `u64::MAX` is more than could be counted.
    pub counts: Vec<(u64, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Merge {
    /// The two are of different calls.
    Sum,
    /// They may be of the same calls. At every later time, the higher of the two counts.
    Max,
}

impl SavedUsage {
    /// That of a new key after one call.
    pub(crate) fn of_call(params: &Params, cost: u64, now: u64) -> Self {
        match params.algorithm {
            Algorithm::SlidingLog if cost > 0 => {
                Self { at: now, debt: 0, counts: vec![(now, cost)] }
            }
            _ => params.standing(with_gauge!(params, 0, now, |gauge| gauge.charged(cost)), now),
        }
    }

    pub(crate) fn is_new(&self) -> bool {
        self.debt == 0 && self.counts.is_empty()
    }

    /// The two were read at the same time.
    pub(crate) fn merged(self, other: Self, merge: Merge) -> Self {
        if other.is_new() {
            return self;
        }
        let combine = |one: u128, other| match merge {
            Merge::Sum => one.saturating_add(other),
            Merge::Max => one.max(other),
        };
        let mut sides = [self.counts, other.counts];
        let (mut counts, mut since, mut merged) = (Vec::new(), [0, 0], 0);
        // From the newest back, since what counts at a later time is all that came after some other.
        while let Some(time) = sides.iter().filter_map(|side| Some(side.last()?.0)).max() {
            for (side, since) in sides.iter_mut().zip(&mut since) {
                *since += side.pop_if(|last| last.0 == time).map_or(0, |last| u128::from(last.1));
            }
            let more = combine(since[0], since[1]) - merged;
            merged += more;
            counts.extend((more > 0).then(|| (time, more.try_into().unwrap_or(u64::MAX))));
        }
        counts.reverse();
        Self { at: self.at, debt: combine(self.debt, other.debt), counts }
    }

    /// The counts that began less than `span` before `time`.
    fn counts_within(&self, span: u64, time: u64) -> &[(u64, u64)] {
        &self.counts[self.counts.partition_point(|(start, _)| start.saturating_add(span) <= time)..]
    }

    /// What is left of it at `now` under `params`.
    pub(crate) fn later(&self, params: &Params, now: u64) -> Self {
        match params.algorithm {
            Algorithm::SlidingLog => {
                Self { at: now, debt: 0, counts: self.counts_within(params.scale, now).to_vec() }
            }
            _ => params.standing(params.state_of(self), now),
        }
    }

    /// The cost that still counts at `now` under `params`.
    pub(crate) fn used(&self, params: &Params, now: u64) -> u64 {
        match params.algorithm {
            Algorithm::SlidingLog => total(self.counts_within(params.scale, now)),
            _ => with_gauge!(params, params.state_of(self), now, |gauge| gauge.used()),
        }
    }
}

fn total(counts: &[(u64, u64)]) -> u64 {
    counts.iter().fold(0, |total, (_, count)| total.saturating_add(*count))
}

impl Params {
    pub(crate) fn standing(&self, state: u64, now: u64) -> SavedUsage {
        let mut standing = SavedUsage { at: now, ..SavedUsage::default() };
        match self.algorithm {
            algorithm if algorithm.is_bucket() => {
                standing.debt = debt_of(BucketGauge::new(self, state, now).weight(), self.unit);
            }
            Algorithm::SlidingCounter => {
                standing.counts = CounterGauge::new(self, state, now).counts();
            }
            algorithm if algorithm.fits_a_word() => {
                standing.counts = WindowGauge::new(self, state, now).counts();
            }
            _ => {}
        }
        standing
    }

    pub(crate) fn state_of(&self, standing: &SavedUsage) -> u64 {
        match self.algorithm {
            algorithm if algorithm.is_bucket() => {
                let minted = BucketGauge::new(self, 0, standing.at).full_at;
                minted.saturating_add(units_of(standing.debt, self.unit)).min(MAX_STATE)
            }
            Algorithm::SlidingCounter => CounterGauge::state_of(self, standing),
            algorithm if algorithm.fits_a_word() => WindowGauge::state_of(self, standing),
            _ => 0,
        }
    }
}

/// `units` of which `unit` make a token, as a debt.
pub(crate) fn debt_of(units: u64, unit: u64) -> u128 {
    (u128::from(units) << DEBT_FRACTION) / u128::from(unit.max(1))
}

/// The inverse of [`debt_of`]. It rounds up, so that no chain of saves wears a debt away.
pub(crate) fn units_of(debt: u128, unit: u64) -> u64 {
    let (whole, part) = ((debt >> DEBT_FRACTION) as u64, u128::from(debt as u64));
    let part = (part * u128::from(unit)).div_ceil(1 << DEBT_FRACTION) as u64;
    whole.saturating_mul(unit).saturating_add(part)
}

impl WindowGauge {
    /// All that still counts goes into the latest window.
    fn state_of(params: &Params, standing: &SavedUsage) -> u64 {
        let fresh = Self::new(params, 0, standing.at);
        let is_calendar = params.algorithm.is_calendar();
        let open = match is_calendar {
            true => standing.counts_within(1, fresh.number),
            false => standing.counts_within(params.scale, standing.at),
        };
        let Some(&(start, _)) = open.last() else { return 0 };
        let number =
            if is_calendar { start } else { start.saturating_sub(params.origin) / fresh.tick() };
        let count = CountField::of(params).add(0, total(open));
        number.min(Self::last_number(params)) << params.unit | count
    }
}

impl CounterGauge {
    fn state_of(params: &Params, standing: &SavedUsage) -> u64 {
        let counts = standing.counts_within(2 * params.scale, standing.at);
        let Some(&(latest, _)) = counts.last() else { return 0 };
        let gauge = Self::new(params, 0, standing.at.max(latest));
        let (previous, current) =
            counts.split_at(counts.partition_point(|it| it.0 < gauge.opened()));
        let count = |counts| CountField::of(params).add(0, total(counts));
        Self::pack(params, gauge.number, count(previous), count(current))
    }
}
