//! The days, weeks, months or years of one time zone, numbered from just before 1970.

mod constructors;
mod registry;
mod unit;

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use jiff::tz::{AmbiguousOffset, TimeZone};

use super::quantity::DAY;
pub(super) use unit::Unit;

const SECOND: u64 = 1_000_000_000;
/// A cached start is a window's number above its Unix time in seconds.
const TIME_BITS: u32 = 40;

pub(crate) struct Calendar {
    unit: Unit,
    zone: TimeZone,
    /// The starts of the window last asked for and of the next, which spare nearly every check the
    /// zone's rules. Relaxed: each word is valid by itself.
    starts: [AtomicU64; 2],
}

impl Calendar {
    fn new(unit: Unit, zone: TimeZone) -> Self {
        Self { unit, zone, starts: Default::default() }
    }

    #[inline]
    pub(crate) fn with_id(id: u16) -> Option<&'static Self> {
        registry::get(id)
    }

    /// The day on which a month renews, unless that is the 1st.
    pub(crate) fn billing_day(&self) -> Option<u8> {
        match self.unit {
            Unit::Month { billing_day: day @ 2.. } => Some(day),
            _ => None,
        }
    }

    pub(crate) fn zone_name(&self) -> &str {
        self.zone.iana_name().unwrap_or_default()
    }

    /// No window is shorter, unless its zone skips a whole day.
    pub(crate) fn shortest_window(&self) -> u64 {
        let short_month = if matches!(self.unit, Unit::Month { .. }) { 2 * DAY } else { 0 };
        self.unit.nominal_length() - short_month - DAY / 8
    }

    /// The window that holds this Unix time.
    #[inline]
    pub(crate) fn number_at(&self, time: u64) -> u64 {
        let [(number, start), (next, end)] = [0, 1].map(|index| self.cached(index));
        if next == number + 1 && (start..end).contains(&time) { number } else { self.look_up(time) }
    }

    /// The Unix time at which a window starts; zero for one that starts before 1970.
    #[inline]
    pub(crate) fn start_of(&self, number: u64) -> u64 {
        match self.cached(1) {
            (next, start) if next == number => start,
            _ => self.start_in_seconds(number).saturating_mul(SECOND),
        }
    }

    /// The length of the window that holds this Unix time.
    #[cfg(feature = "tower")]
    pub(crate) fn length_at(&self, time: u64) -> u64 {
        let number = self.number_at(time);
        let (cached, start) = self.cached(0);
        let start = if cached == number { start } else { self.start_of(number) };
        self.start_of(number + 1).saturating_sub(start)
    }

    #[inline]
    fn cached(&self, index: usize) -> (u64, u64) {
        let word = self.starts[index].load(Relaxed);
        (word >> TIME_BITS, (word % (1 << TIME_BITS)).wrapping_mul(SECOND))
    }

    #[cold]
    #[inline(never)]
    fn look_up(&self, time: u64) -> u64 {
        let second = time / SECOND;
        let instant = Timestamp::from_second(second as i64).unwrap_or(Timestamp::MAX);
        let mut number = self.unit.number_of(self.zone.to_datetime(instant).date()).max(0) as u64;
        // A clock that is put back over midnight shows yesterday's date in today's window.
        number += u64::from(self.start_in_seconds(number + 1) <= second);
        for (cell, number) in self.starts.iter().zip(number..) {
            let start = self.start_in_seconds(number).min(u64::MAX / SECOND);
            cell.store(number << TIME_BITS | start, Relaxed);
        }
        number
    }

    /// The first instant at which the zone's clocks show the window's first day or a later one.
    #[inline(never)]
    fn start_in_seconds(&self, number: u64) -> u64 {
        let start = self.unit.first_day(number).and_then(|day| {
            let midnight = self.zone.to_ambiguous_timestamp(day.into());
            let earliest = midnight.earlier().ok()?;
            match midnight.offset() {
                AmbiguousOffset::Gap { .. } => {
                    Some(self.zone.following(earliest).next()?.timestamp())
                }
                _ => Some(earliest),
            }
        });
        start.map_or(u64::MAX, |start| start.as_second().max(0) as u64)
    }
}

/// As in a policy's text, after the slash.
impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.unit.name())?;
        if let Some(day) = self.billing_day() {
            write!(f, " from {day}")?;
        }
        match (self.unit, self.zone_name()) {
            (Unit::Month { .. }, "UTC") => Ok(()),
            (_, zone) => write!(f, " in {zone}"),
        }
    }
}
