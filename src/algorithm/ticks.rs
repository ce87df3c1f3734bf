//! Which tick of a window a time falls in.

use super::params::Params;
use crate::policy::range;

impl Params {
    /// For windows: the whole ticks from the origin to `now`, and the nanoseconds over.
    #[inline(always)]
    pub(super) fn ticks_until(&self, now: u64) -> (u64, u64) {
        #[cfg(feature = "calendar")]
        if self.algorithm.is_calendar() {
            return (self.calendar_number(now), 0);
        }
        let tick = range::window_tick(self.algorithm, self.scale);
        let elapsed = now.saturating_sub(self.origin);
        // The quotient is rounded down, which leaves this at most one short.
        let ticks = ((u128::from(elapsed) * u128::from(self.quotient)) >> 64) as u64;
        let over = elapsed - ticks * tick;
        if over < tick { (ticks, over) } else { (ticks + 1, over - tick) }
    }
}
