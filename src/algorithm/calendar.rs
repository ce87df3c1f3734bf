//! Where a calendar window's edges lie on a limiter's clock, which does not follow the wall clock.
//!
//! Its parameters have the clock's Unix offset for an origin, and the calendar's id for a quotient.

use super::Params;
use crate::clock::{END_OF_TIME, wall};
use crate::policy::calendar::Calendar;
use crate::policy::range::CALENDAR_FARTHEST_AHEAD;

/// The start of 2026. A wall clock that shows less has lost the time, and proves no other wrong.
const EARLIEST_BELIEVED: u64 = 1_767_225_600 * 1_000_000_000;

#[inline]
fn unix_time(unix_offset: u64, now: u64) -> u64 {
    now.saturating_add_signed(wall::skew(unix_offset, now)).min(END_OF_TIME)
}

/// Takes no `Params`, which a check would then have to keep in memory.
#[cold]
#[inline(never)]
fn is_far_ahead(calendar: u16, number: u64, unix: u64) -> bool {
    Calendar::with_id(calendar)
        .is_some_and(|it| it.start_of(number) > unix + CALENDAR_FARTHEST_AHEAD)
}

impl Params {
    /// Whether a window that is later than the `current` one is to be forgotten, and not waited for.
    #[inline(always)]
    pub(super) fn is_from_a_wrong_clock(&self, number: u64, current: u64, now: u64) -> bool {
        let unix = unix_time(self.origin, now);
        // This spares the zone's rules where the answer is plain.
        let is_surely_far =
            (number - current - 1).saturating_mul(self.scale) > CALENDAR_FARTHEST_AHEAD;
        unix >= EARLIEST_BELIEVED
            && (is_surely_far || is_far_ahead(self.quotient as u16, number, unix))
    }

    /// The number of the window that holds `now`.
    #[inline]
    pub(crate) fn calendar_number(&self, now: u64) -> u64 {
        let unix = unix_time(self.origin, now);
        Calendar::with_id(self.quotient as u16).map_or(0, |calendar| calendar.number_at(unix))
    }

    /// When a window starts, if the wall clock is not set after `now`.
    pub(crate) fn calendar_start(&self, number: u64, now: u64) -> Option<u64> {
        let unix = Calendar::with_id(self.quotient as u16)?.start_of(number);
        (unix <= END_OF_TIME).then(|| unix.saturating_add_signed(-wall::skew(self.origin, now)))
    }

    /// When a window starts, in Unix time.
    pub(crate) fn unix_start(&self, number: u64) -> Option<u64> {
        Some(Calendar::with_id(self.quotient as u16)?.start_of(number))
            .filter(|it| *it <= END_OF_TIME)
    }

    /// The window that holds a Unix time, if the wall clock shows an earlier one at `now`.
    #[inline]
    pub(crate) fn number_if_ahead(&self, unix: u64, now: u64) -> Option<u64> {
        let shown = now.saturating_add_signed(wall::skew(self.origin, now));
        Some(Calendar::with_id(self.quotient as u16).filter(|_| unix > shown)?.number_at(unix))
    }
}
