//! The cycle counter, tied to the operating system's monotonic clock.
//!
//! The counter is several times cheaper to read, but its rate is not known exactly and it can jump.
//! So it only measures the millisecond after a sample of the true clock: one *segment*. Whoever finds
//! the segment over reads that clock, and starts the next unless another thread is doing so. No error
//! outlives a segment, and none is longer than one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::sync::hint;
use crate::sync::statics::{AtomicBool, AtomicU64, fence};

/// At NTP's steepest slew of 500 ppm, a segment this long is off by half a microsecond.
const SEGMENT_NANOS: u64 = 1_000_000;
/// Readings of the true clock further apart than this were interrupted, and mark no one instant.
const LONGEST_SAMPLE: u64 = 1_000;
/// Two measurements of the counter's rate agree if they are within one part in this many.
const AGREEMENT: u64 = 1_000;

pub(super) trait TimeSources {
    /// The counter. It is used only if it ticks faster than once a nanosecond.
    fn ticks(&self) -> u64;

    /// The true clock, in nanoseconds.
    fn monotonic(&self) -> u64;
}

/// A straight line from ticks to time. `start` doubles as the sequence number of a seqlock.
struct Segment {
    start: AtomicU64,
    length: AtomicU64,
    /// In 2^-64ths of a nanosecond per tick.
    slope: AtomicU64,
    /// The time at tick zero, wrapping. A reading then waits for one multiply and one add.
    intercept: AtomicU64,
}

#[inline]
fn times(ticks: u64, slope: u64) -> u64 {
    ((u128::from(ticks) * u128::from(slope)) >> 64) as u64
}

fn slope(nanos: u64, ticks: u64) -> Option<u64> {
    (u128::from(nanos) << 64).checked_div(ticks.into())?.try_into().ok()
}

/// Relaxed throughout: only the thread that holds `is_renewing` uses it.
struct Sample {
    ticks: AtomicU64,
    time: AtomicU64,
    /// The rate measured up to this sample.
    rate: AtomicU64,
}

pub(super) struct Interpolator {
    segment: CachePadded<Segment>,
    /// Where the last segment ends. A jump of the counter can cut it short, but not take time back.
    last_end: AtomicU64,
    is_renewing: AtomicBool,
    last: Sample,
}

impl Interpolator {
    pub(super) const fn new() -> Self {
        const fn zero() -> AtomicU64 {
            AtomicU64::new(0)
        }
        Self {
            segment: CachePadded::new(Segment {
                start: zero(),
                length: zero(),
                slope: zero(),
                intercept: zero(),
            }),
            last_end: zero(),
            is_renewing: AtomicBool::new(false),
            last: Sample { ticks: zero(), time: zero(), rate: zero() },
        }
    }

    /// Monotonic nanoseconds plus `offset`, wrapping. It never waits for another thread.
    #[inline(always)]
    pub(super) fn read(&self, sources: &impl TimeSources, offset: u64) -> u64 {
        match self.in_segment(sources, offset) {
            Some(time) => time,
            None => self.read_past_segment(sources).wrapping_add(offset),
        }
    }

    #[inline(always)]
    fn in_segment(&self, sources: &impl TimeSources, offset: u64) -> Option<u64> {
        let (segment, ticks) = (&*self.segment, sources.ticks());
        // Acquire: shows the segment that was published under this start.
        let start = segment.start.load(Acquire);
        // Relaxed, all three: the loads of `start` on either side order them.
        (ticks.wrapping_sub(start) < segment.length.load(Relaxed)).then_some(())?;
        let elapsed = times(ticks, segment.slope.load(Relaxed));
        let time = elapsed.wrapping_add(segment.intercept.load(Relaxed).wrapping_add(offset));
        // Acquire: if one of those was a later segment's, the next load sees that this one has gone.
        fence(Acquire);
        (segment.start.load(Relaxed) == start).then_some(time)
    }

    #[cold]
    #[inline(never)]
    fn read_past_segment(&self, sources: &impl TimeSources) -> u64 {
        // Acquire: shows the segment that ends there, so an end still ahead is not taken for the time.
        let time = self.last_end.load(Acquire).max(sources.monotonic());
        // Acquire and Release: hand `last` from one thread to the next. The load spares a write.
        if !self.is_renewing.load(Relaxed) && !self.is_renewing.swap(true, Acquire) {
            hint::finish_loads();
            if self.in_segment(sources, 0).is_none() {
                self.renew(sources);
            }
            self.is_renewing.store(false, Release);
        }
        hint::finish_loads();
        self.in_segment(sources, 0).unwrap_or(time)
    }

    /// Starts a segment from now, if the counter has kept one rate over the last two spans.
    fn renew(&self, sources: &impl TimeSources) {
        let (before, ticks) = (sources.monotonic(), sources.ticks());
        let (time, last) = (sources.monotonic(), &self.last);
        let (segment, elapsed) = (&*self.segment, time.saturating_sub(last.time.load(Relaxed)));
        // Retires the old segment, or a counter that has jumped back would run along it again. Half the
        // counter's range away, this start matches no reading. Relaxed: the fence below orders it.
        segment.start.store(ticks ^ 1 << 63, Relaxed);
        if time.saturating_sub(before) > LONGEST_SAMPLE || elapsed < SEGMENT_NANOS / 2 {
            return;
        }
        last.time.store(time, Relaxed);
        let rate = slope(elapsed, ticks.wrapping_sub(last.ticks.swap(ticks, Relaxed))).unwrap_or(0);
        let agrees = last.rate.swap(rate, Relaxed).abs_diff(rate) < rate / AGREEMENT;
        let length =
            slope(SEGMENT_NANOS, rate).filter(|it| agrees && ticks.checked_add(*it).is_some());
        let Some(length) = length else { return };

        // It starts where the last one ended, if that is later, and aims at the true time.
        let (from, to) = (time.max(self.last_end.load(Relaxed)), time + SEGMENT_NANOS);
        let slope = slope(to.saturating_sub(from), length).unwrap_or(rate);
        // Release: pairs with the fence in `in_segment`.
        fence(Release);
        segment.length.store(length, Relaxed);
        segment.slope.store(slope, Relaxed);
        segment.intercept.store(from.wrapping_sub(times(ticks, slope)), Relaxed);
        // Release, both: they pair with the loads of the same cells.
        segment.start.store(ticks, Release);
        self.last_end.store(to, Release);
    }
}

#[cfg(all(test, not(dripgate_loom)))]
mod tests {
    use std::cell::Cell;

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// A machine whose counter does as it is told.
    struct Injected {
        interpolator: Interpolator,
        time: u64,
        /// In millionths of a tick.
        counted: u128,
        ticks_per_million_nanos: u64,
        slow_readings: Cell<u64>,
        latest: u64,
    }

    impl TimeSources for Injected {
        fn ticks(&self) -> u64 {
            (self.counted / 1_000_000) as u64
        }

        fn monotonic(&self) -> u64 {
            self.slow_readings.set(self.slow_readings.get() + 1);
            self.time
        }
    }

    impl Injected {
        fn up_for_a_day(ticks_per_million_nanos: u64) -> Self {
            let mut machine = Self {
                interpolator: Interpolator::new(),
                time: 0,
                counted: u128::from(86_400 * SECOND) * u128::from(ticks_per_million_nanos),
                ticks_per_million_nanos,
                slow_readings: Cell::new(0),
                latest: 0,
            };
            machine.worst_error_over(10 * SEGMENT_NANOS);
            machine
        }

        /// Reads about every 10 µs, and asserts that no reading runs back.
        fn worst_error_over(&mut self, span: u64) -> u64 {
            let step = |_| {
                self.time += 9_973;
                self.counted += 9_973 * u128::from(self.ticks_per_million_nanos);
                let reading = self.interpolator.read(self, 0);
                assert!(reading >= self.latest, "{reading} came after {}", self.latest);
                self.latest = reading;
                reading.abs_diff(self.time)
            };
            (0..span / 9_973).map(step).max().unwrap()
        }
    }

    #[test]
    fn a_steady_counter_serves_nearly_every_reading_to_the_microsecond() {
        for rate in [1_100_000, 2_600_123, 5_700_000, 256_000_000] {
            let mut machine = Injected::up_for_a_day(rate);
            machine.slow_readings.set(0);
            assert!(machine.worst_error_over(SECOND) < 1_000, "{rate}");
            assert!(machine.slow_readings.get() <= 3_100, "{rate}");
        }
    }

    #[test]
    fn a_change_of_the_counters_rate_leaves_no_drift() {
        for ppm in [-2_710, -500, 10, 500, 2_710, 500_000] {
            let mut machine = Injected::up_for_a_day(2_000_000);
            machine.ticks_per_million_nanos = (2_000_000 + 2 * ppm) as u64;
            assert!(machine.worst_error_over(10 * SEGMENT_NANOS) <= SEGMENT_NANOS, "{ppm}");
            assert!(machine.worst_error_over(SECOND) < 1_000, "{ppm}");
        }
    }

    #[test]
    fn a_jump_of_the_counter_is_over_in_milliseconds_and_gives_no_burst() {
        let day = i128::from(86_400 * SECOND);
        for jump in [-day, -1_000_000_000, -300_000, 300_000, 1_000_000_000, 1_000 * day] {
            for phase in 1..10 {
                let mut machine = Injected::up_for_a_day(2_000_000);
                machine.worst_error_over(phase * SEGMENT_NANOS / 10);
                machine.counted = (machine.counted as i128 + jump * 2_000_000) as u128;
                // Back along the segment in use, it repeats that much of the segment.
                machine.latest -= if jump == -300_000 { 300_000 } else { 0 };
                assert!(machine.worst_error_over(5 * SEGMENT_NANOS) <= SEGMENT_NANOS, "{jump}");
                machine.slow_readings.set(0);
                assert!(machine.worst_error_over(20 * SEGMENT_NANOS) < 1_000, "{jump}");
                assert!(machine.slow_readings.get() < 100, "{jump}");
            }
        }
    }

    #[test]
    fn a_thread_frozen_while_it_renews_the_segment_stops_nobody() {
        let mut machine = Injected::up_for_a_day(2_000_000);
        machine.interpolator.is_renewing.store(true, Relaxed);
        assert!(machine.worst_error_over(10 * SEGMENT_NANOS) < 1_000);
    }
}
