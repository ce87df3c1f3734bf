//! The keys of a save that were under one policy in one place, and what is left of their usage later.

use std::cmp::Reverse;

use super::fields::{Fields, PutField, damaged};
use super::invalid;
use super::record::{Instant, Kind};
use crate::algorithm::Params;
use crate::algorithm::standing::{SavedUsage, debt_of, units_of};
use crate::clock::END_OF_TIME;
use crate::engine::{Engine, Plan, Watermark};
use crate::error::{Error, ErrorKind};
use crate::policy::range::window_tick;
use crate::policy::{Algorithm, Policy};

/// What a section's policy was to its limiter or tier.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Role {
    /// Its own.
    Own,
    /// One that came with the call, was one key's own, or that the tier no longer had.
    Other,
    /// In version 1: that of a tier which the keys had left for another kind of policy.
    Left,
    /// In version 1: that of a tier which the keys had left, with a copy of their usage.
    Copy,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin {
    pub role: Role,
    /// `None` for a per-key policy, or in a limiter without tiers.
    pub tier: Option<String>,
}

impl Origin {
    fn read(version: u32, kind: Kind, fields: &mut Fields<'_>) -> Result<Self, Error> {
        use Role::{Copy, Left, Other, Own};
        let (role, has_tier) = match version {
            1 => (fields.one_of(&[Copy, Left, Own, Own])?, fields.one_of(&[false, true, true])?),
            _ => (fields.one_of(&[Own, Other])?, fields.one_of(&[false, true])?),
        };
        let tier = Some(fields.text()?.into()).filter(|_| has_tier);
        let is_one_keys = role == Own && kind == Kind::Tiered && !has_tier;
        Ok(Self { role: if is_one_keys { Other } else { role }, tier })
    }
}

pub(super) struct Section {
    pub origin: Origin,
    pub policy: Policy,
    /// Under a bucket, the units to a token. Otherwise the tick of the save, which times count from.
    scale: u64,
    keys: u64,
    bytes: Vec<u8>,
}

/// The nanoseconds in which a policy's times are whole. A calendar's are its windows' numbers.
fn tick(policy: &Policy) -> u64 {
    match policy.algorithm() {
        Algorithm::SlidingLog | Algorithm::CalendarWindow => 1,
        algorithm => window_tick(algorithm, policy.period_ns()),
    }
}

impl Section {
    /// For keys under `plan`, in a save made at `now`.
    pub(super) fn new(origin: Origin, engine: &Engine, plan: &Plan, now: u64) -> Self {
        let policy = plan.policy;
        let scale = match policy.algorithm() {
            algorithm if algorithm.is_bucket() => plan.params.unit,
            Algorithm::CalendarWindow => engine.first_window(plan, now),
            _ => now / tick(&policy),
        };
        Self { origin, policy, scale, keys: 0, bytes: Vec::new() }
    }

    /// Adds a key whose `standing` was read under `params`, no earlier than the save's time, `now`.
    pub(super) fn add(&mut self, hash: u64, standing: &SavedUsage, (params, now): (&Params, u64)) {
        self.keys += 1;
        self.bytes.put_hash(hash);
        if params.algorithm.is_bucket() {
            let debt = if standing.is_new() { 0 } else { standing.later(params, now).debt };
            return self.bytes.put_number(units_of(debt, self.scale));
        }
        self.bytes.put_number(standing.counts.len() as u64);
        let mut last = self.scale;
        for (time, count) in &standing.counts {
            let time = time / tick(&self.policy);
            self.bytes.put_signed(time.wrapping_sub(std::mem::replace(&mut last, time)) as i64);
            self.bytes.put_number(*count);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.keys == 0
    }

    /// Where a key has left its usage, it is not counted again.
    pub(super) fn keys_to_count(&self) -> u64 {
        if self.origin.role <= Role::Other { self.keys } else { 0 }
    }

    pub(super) fn write(&self, body: &mut Vec<u8>) {
        let Origin { role, tier } = &self.origin;
        body.put_number(*role as u64);
        body.put_number(tier.is_some().into());
        body.put_bytes(tier.as_deref().unwrap_or_default().as_bytes());
        body.put_bytes(self.policy.to_string().as_bytes());
        body.put_number(self.scale);
        body.put_bytes(&self.bytes);
    }

    pub(super) fn read(version: u32, kind: Kind, fields: &mut Fields<'_>) -> Result<Self, Error> {
        let origin = Origin::read(version, kind, fields)?;
        let policy = fields.text()?.parse::<Policy>();
        let policy = policy.map_err(|error| invalid(format!("the save's policy: {error}")))?;
        let scale = fields.number()?;
        let mut section = Self { origin, policy, scale, keys: 0, bytes: fields.bytes()?.into() };
        let mut keys = 0;
        section.read_keys(|_, _, _| keys += 1)?;
        section.keys = keys;
        Ok(section)
    }

    /// Gives `found` each key's hash, its debt in units, and its counts by tick.
    fn read_keys(&self, mut found: impl FnMut(u64, u64, &[(i128, u64)])) -> Result<(), Error> {
        let (mut fields, mut counts) = (Fields(&self.bytes), Vec::new());
        while !fields.is_empty() {
            let (hash, number, mut time) =
                (fields.hash()?, fields.number()?, i128::from(self.scale));
            counts.clear();
            for index in (0..number).take_while(|_| !self.policy.algorithm().is_bucket()) {
                let (step, count) = (fields.signed()?, fields.number()?);
                if count == 0 || index > 0 && step < 0 {
                    return Err(damaged("a key's counts are out of order or empty"));
                }
                time += i128::from(step);
                counts.push((time, count));
            }
            found(hash, if self.policy.algorithm().is_bucket() { number } else { 0 }, &counts);
        }
        Ok(())
    }

    /// Fails unless its usage carries over to `policy`, or that policy has no use for it.
    pub(super) fn must_carry_over_to(&self, policy: &Policy) -> Result<(), Error> {
        if self.is_empty() || !self.policy.loses_usage_to(policy) {
            return Ok(());
        }
        let message = format!(
            "what was used under `{}` cannot carry over to `{policy}`; to start afresh, remove \
             the save, or rename this one of its limiters or tiers and keep the rest",
            self.policy
        );
        Err(Error::new(ErrorKind::CannotCarryOver, message))
    }

    /// Under a calendar, the window before which none may be granted again.
    pub(super) fn first_window(&self) -> Option<u64> {
        self.policy.algorithm().is_calendar().then_some(self.scale)
    }

    /// Gives `found` each key's hash, and its standing at `now` on a clock with this `unix_offset`. If
    /// there are more keys than `room`, the heaviest come first.
    pub(super) fn each_key(
        &self,
        [saved, now]: [Instant; 2],
        (unix_offset, room): (u64, usize),
        mut found: impl FnMut(u64, &SavedUsage),
    ) {
        let (policy, down, tick) = (&self.policy, now.since(saved), i128::from(tick(&self.policy)));
        let per_period = u128::from(policy.count()) * u128::from(self.scale);
        let refill =
            per_period.saturating_mul(down.into()).div_ceil(policy.period_ns().max(1).into());
        let refill = u64::try_from(refill).unwrap_or(u64::MAX);
        // The two clocks differ if either has been set. Whole ticks, so that noise moves nothing.
        let shift = (i128::from(now.now) - i128::from(down) - i128::from(saved.now)) / tick;
        let (shift, latest) = match policy.algorithm() {
            Algorithm::CalendarWindow => {
                let params = Params::new(policy, now.now, unix_offset);
                let is_believed = Watermark::is_believable(self.scale, &params, now.now);
                (0, if is_believed { END_OF_TIME } else { params.window_of(0, now.now) })
            }
            Algorithm::SlidingLog => (shift, now.now),
            _ => (shift, END_OF_TIME),
        };
        let mut standing = SavedUsage { at: now.now, ..SavedUsage::default() };
        let mut restate = |hash, units: u64, counts: &[(i128, u64)]| {
            let time =
                |ticks: i128| (ticks + shift).saturating_mul(tick).clamp(0, latest.into()) as u64;
            standing.debt = debt_of(units.saturating_sub(refill), self.scale);
            standing.counts.clear();
            standing.counts.extend(counts.iter().map(|(ticks, count)| (time(*ticks), *count)));
            found(hash, &standing);
        };
        let lightest_that_fits = self.weight_at_rank(room);
        for is_heavy in [true, false].into_iter().take(1 + usize::from(lightest_that_fits > 0)) {
            // It was read once before, without an error.
            _ = self.read_keys(|hash, units, counts| {
                if (weight(units, counts) >= lightest_that_fits) == is_heavy {
                    restate(hash, units, counts);
                }
            });
        }
    }

    /// A weight that at most `rank` keys reach. Zero if there are no more keys than that.
    fn weight_at_rank(&self, rank: usize) -> u128 {
        if self.keys <= rank as u64 {
            return 0;
        }
        let mut weights = Vec::new();
        _ = self.read_keys(|_, units, counts| weights.push(Reverse(weight(units, counts))));
        weights.select_nth_unstable(rank).1.0 + 1
    }
}

fn weight(units: u64, counts: &[(i128, u64)]) -> u128 {
    counts.iter().fold(units.into(), |sum, (_, count)| sum + u128::from(*count))
}
