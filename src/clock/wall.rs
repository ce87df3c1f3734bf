//! The wall clock, for what must follow it when it is set: calendar windows and saved state.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::SystemTime;

use super::{nanos, system};

/// For this long, the wall clock is taken not to have been set.
const TRUSTED_NANOS: u64 = 1_000_000;
/// A difference up to this is the error of reading two clocks, and no step.
const NOISE: i64 = 10_000;

static WALL: Wall = Wall::new();

/// The offset is Relaxed: a stale one is only a step that is noticed a moment later.
struct Wall {
    /// Added to the monotonic time, wrapping, to give Unix time.
    offset: AtomicU64,
    /// A monotonic time.
    trusted_until: AtomicU64,
}

impl Wall {
    const fn new() -> Self {
        Self { offset: AtomicU64::new(0), trusted_until: AtomicU64::new(0) }
    }

    /// `read` gives the wall clock between two readings of the monotonic one.
    #[inline]
    fn offset_at(&self, monotonic: u64, read: impl FnOnce() -> [u64; 3]) -> u64 {
        // Acquire: shows the offset that is trusted until then, also the very first.
        let trusted_until = self.trusted_until.load(Acquire);
        if monotonic < trusted_until { self.offset.load(Relaxed) } else { self.measure(read) }
    }

    #[cold]
    #[inline(never)]
    fn measure(&self, read: impl FnOnce() -> [u64; 3]) -> u64 {
        let ([before, unix, after], mut offset) = (read(), self.offset.load(Relaxed));
        let (least, spread) = (unix.wrapping_sub(after), after.saturating_sub(before) as i64);
        if !(-NOISE..=spread + NOISE).contains(&(offset.wrapping_sub(least) as i64)) {
            offset = least;
            self.offset.store(offset, Relaxed);
        }
        // Release: see `offset_at`.
        self.trusted_until.store(before + TRUSTED_NANOS, Release);
        offset
    }
}

/// How far the wall clock is ahead of a clock with this [Unix offset](super::Clock::unix_offset), which
/// reads `now`.
#[inline]
pub(crate) fn skew(unix_offset: u64, now: u64) -> i64 {
    if unix_offset == 0 {
        return 0;
    }
    let unix = || nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let read = || [system::monotonic(), unix(), system::monotonic()];
    WALL.offset_at(now.wrapping_sub(unix_offset), read).wrapping_sub(unix_offset) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_followed_within_a_millisecond_and_noise_is_not() {
        const NOW: u64 = 1_800_000_000_000_000_000;
        let wall = Wall::new();
        let at = |time: u64, offset: u64, delay: u64| {
            wall.offset_at(time, || [time, time.wrapping_add(offset), time + delay])
        };
        assert_eq!(at(0, 5_000_000_000, 0), 5_000_000_000);
        assert_eq!(at(TRUSTED_NANOS - 1, NOW, 0), 5_000_000_000);
        assert_eq!(at(TRUSTED_NANOS, NOW, 0), NOW);
        assert_eq!(at(2 * TRUSTED_NANOS, NOW + 900, 0), NOW);
        assert_eq!(at(3 * TRUSTED_NANOS, NOW, 80_000_000), NOW, "an interrupted reading");
        assert_eq!(at(4 * TRUSTED_NANOS, NOW - 1_000_000, 0), NOW - 1_000_000);
    }
}
