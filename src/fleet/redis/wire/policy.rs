//! A policy in the script's numbers.

use std::fmt::Write;

use crate::error::{Error, ErrorKind};
use crate::fleet::share::gcd;
#[cfg(feature = "calendar")]
use crate::policy::calendar::Calendar;
use crate::policy::{Algorithm, Policy};

/// The largest term of a policy. Sums of a few stay below 2^53, where doubles are exact.
pub(super) const LARGEST: u64 = 1_000_000_000_000_000;
pub(super) const MICROSECOND: u64 = 1_000;
/// The fewest parts in a token and in a microsecond's refill. A change of rate rounds to a part.
const FINEST: u128 = 1_024;
/// The letter of each kind in a key's name, from kind 1 on.
const LETTERS: &[u8] = b"bbwfclk";
const CALENDAR: u8 = 7;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ScriptPolicy {
    pub(super) kind: u8,
    pub(super) capacity: u64,
    /// Windows: microseconds. Buckets: parts in a token.
    pub(super) period: u64,
    /// Buckets: parts refilled in a microsecond.
    pub(super) rate: u64,
    /// A calendar window's calendar, and the number of the window that the caller is in.
    calendar: (u16, u64),
}

impl ScriptPolicy {
    /// A window of one millisecond, by which a server shows that it can run the script and write.
    pub(crate) const PROBE: Self =
        Self { kind: 4, capacity: 1, period: 1_000, rate: 0, calendar: (0, 0) };

    /// `None` for a policy that stores nothing. Fails on one that the script cannot keep exactly.
    pub(crate) fn of(policy: Policy) -> Result<Option<Self>, Error> {
        let kind = match policy.algorithm() {
            Algorithm::TokenBucket | Algorithm::Gcra => 1,
            Algorithm::LeakyBucket => 2,
            Algorithm::FixedWindow => 3,
            Algorithm::FixedWindowFromFirst => 4,
            Algorithm::SlidingCounter => 5,
            Algorithm::SlidingLog => 6,
            Algorithm::CalendarWindow => CALENDAR,
            Algorithm::Unlimited | Algorithm::Blocked => return Ok(None),
        };
        let inexact = |cause: &str| {
            let message = format!("Redis cannot keep `{policy}` exactly: {cause}");
            Err(Error::new(ErrorKind::InvalidPolicy, message))
        };
        let (capacity, period_ns) = (policy.burst(), policy.period_ns());
        if capacity > LARGEST {
            return inexact("a burst or a window's count must be at most 10^15");
        }
        if !policy.algorithm().is_bucket() {
            if !period_ns.is_multiple_of(MICROSECOND) {
                return inexact("a window must be a whole number of microseconds, as in `5/250us`");
            }
            let (period, calendar) = (period_ns / MICROSECOND, (policy.calendar_id(), 0));
            return Ok(Some(Self { kind, capacity, period, rate: 0, calendar }));
        }
        let (rate, period) = (u128::from(policy.count()) * 1_000, u128::from(period_ns));
        let common = gcd(rate, period);
        let (rate, period) = (rate / common, period / common);
        let room = u128::from(LARGEST) / rate.max(period);
        if room == 0 {
            return inexact(
                "its tokens per microsecond, as a fraction in lowest terms, has a term above \
                 10^15; round the count or the period",
            );
        }
        let finer = FINEST.div_ceil(rate.min(period)).min(room);
        let (period, rate) = ((period * finer) as u64, (rate * finer) as u64);
        Ok(Some(Self { kind, capacity, period, rate, calendar: (0, 0) }))
    }

    /// Enough of a policy to lower a value of this shape. A bucket keeps its stored rate.
    pub(crate) fn of_shape(shape: &str) -> Option<Self> {
        let (letter, rest) = shape.split_at_checked(1)?;
        let kind = LETTERS.iter().position(|it| [*it] == letter.as_bytes())? as u8 + 1;
        let period = if letter == "b" { 0 } else { rest.split('.').next()?.parse().ok()? };
        Some(Self { kind, capacity: LARGEST, period, ..Self::PROBE })
    }

    pub(crate) fn shape(&self) -> String {
        let mut shape = String::new();
        self.push_shape(&mut shape);
        shape
    }

    /// The same for a call at about this Unix time, which only a calendar needs.
    #[cfg_attr(not(feature = "calendar"), allow(unused_variables))]
    pub(crate) fn dated(self, now: impl FnOnce() -> u64) -> Self {
        #[cfg(feature = "calendar")]
        if let Some(calendar) = Calendar::with_id(self.calendar.0) {
            return Self { calendar: (self.calendar.0, calendar.number_at(now())), ..self };
        }
        self
    }

    /// The end of a key's name. Policies share it exactly when they can share a stored value.
    pub(crate) fn push_shape(&self, name: &mut String) {
        let letter = LETTERS[usize::from(self.kind) - 1];
        name.push(letter.into());
        if letter != b'b' {
            // Writing to a string cannot fail.
            let _ = write!(name, "{}", self.period);
        }
        #[cfg(feature = "calendar")]
        if let Some(calendar) = Calendar::with_id(self.calendar.0) {
            name.push('.');
            super::names::push_escaped(name, calendar.zone_name());
            if let Some(day) = calendar.billing_day() {
                let _ = write!(name, ".{day}");
            }
        }
    }

    /// A script knows no time zones, so it is sent the edges of three windows around the call, in
    /// microseconds, and picks by its own clock.
    pub(super) fn edges(&self) -> Option<[u64; 4]> {
        #[cfg(feature = "calendar")]
        if let Some(calendar) = Calendar::with_id(self.calendar.0) {
            let first = self.calendar.1.saturating_sub(1);
            return Some([0, 1, 2, 3].map(|step| calendar.start_of(first + step) / MICROSECOND));
        }
        // Without a calendar, only a stored window is of use.
        (self.kind == CALENDAR).then_some([0, 0, 0, u64::MAX])
    }
}

#[cfg(all(test, feature = "calendar"))]
mod tests {
    use super::*;

    #[test]
    fn each_billing_day_has_a_stored_value_of_its_own() {
        for (text, shape) in [
            ("5/month", "k2592000000000.UTC"),
            ("5/month from 1", "k2592000000000.UTC"),
            ("5/month from 15", "k2592000000000.UTC.15"),
            ("5/month from 31 in Asia/Tokyo", "k2592000000000.Asia%2FTokyo.31"),
        ] {
            let policy = ScriptPolicy::of(text.parse().unwrap()).unwrap().unwrap();
            assert_eq!(policy.shape(), shape);
            assert_eq!(ScriptPolicy::of_shape(shape).unwrap().period, policy.period);
        }
    }
}
