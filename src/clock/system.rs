//! The default clock: monotonic time, set against the calendar once at construction.
//!
//! The cycle counter is the cheapest source, but its calibration can be off by seconds a day.
//! Buckets can bear that. Calendar windows cannot, so they follow the operating system's monotonic
//! clock, which NTP keeps true, and use the counter only to bridge up to a millisecond.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::sync::OnceLock;
use std::time::{Instant, SystemTime};

use super::nanos;
use crate::sync::hint;

/// Far more than the processor can run ahead of a load, or a bridged reading can be off.
pub(crate) const SLACK: u64 = 10_000;
/// At NTP's steepest slew of 500 ppm, a bridge this long is off by half a microsecond.
const LONGEST_BRIDGE: u64 = 1_000_000;
/// Readings further apart than this were interrupted, and do not mark one instant.
const LONGEST_PAIRING: u64 = 400;

thread_local! {
    /// The counter and the monotonic clock at one instant. Per thread, so that refreshing it
    /// writes no shared memory.
    static PAIRED: Cell<(u64, u64)> = const { Cell::new((1 << 63, 0)) };
}

#[derive(Clone, Debug)]
struct Counter {
    source: quanta::Clock,
    /// Whole nanoseconds per tick, and 2^-64ths: two multiplies side by side and no shift.
    whole: u64,
    fraction: u64,
    /// Whether [`hint::ticks`] reads the same counter as `source`, whose reading is never inlined.
    is_inline: bool,
}

impl Counter {
    /// quanta does not ask whether the cores' counters agree. The kernel does, and keeps the
    /// counter as its own clock source only if so.
    fn if_trusted() -> Option<Self> {
        const SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
        let name = cfg!(target_os = "linux").then(|| std::fs::read_to_string(SOURCE))?.ok()?;
        matches!(name.trim(), "tsc" | "arch_sys_counter").then(|| {
            let source = quanta::Clock::new();
            let per_tick = source.delta_as_nanos(0, 1 << 32);
            let is_inline = [hint::ticks(), source.raw(), hint::ticks()].is_sorted();
            Self { source, whole: per_tick >> 32, fraction: per_tick << 32, is_inline }
        })
    }

    #[inline(always)]
    fn nanos(&self) -> u64 {
        let ticks = if self.is_inline { hint::ticks() } else { self.source.raw() };
        ticks.wrapping_mul(self.whole).wrapping_add(times_fraction(ticks, self.fraction))
    }
}

#[inline(always)]
fn times_fraction(ticks: u64, fraction: u64) -> u64 {
    ((u128::from(ticks) * u128::from(fraction)) >> 64) as u64
}

/// Unix time from a counter that can be read inline and ticks faster than once a nanosecond.
#[derive(Clone, Debug)]
pub(super) struct Shortcut {
    fraction: NonZeroU64,
    offset: u64,
}

impl Shortcut {
    #[inline(always)]
    pub(super) fn nanos(&self) -> u64 {
        times_fraction(hint::ticks(), self.fraction.get()).wrapping_add(self.offset)
    }
}

#[derive(Clone, Debug)]
pub(super) struct SystemClock {
    counter: Option<Counter>,
    /// Added to the counter, wrapping, to give Unix time.
    counter_offset: u64,
    /// The zero of the monotonic clock, the same for the whole process.
    started: Instant,
    monotonic_offset: u64,
}

impl SystemClock {
    pub(super) fn new() -> Self {
        static PROCESS: OnceLock<(Option<Counter>, Instant)> = OnceLock::new();
        let (counter, started) =
            PROCESS.get_or_init(|| (Counter::if_trusted(), Instant::now())).clone();
        let unix = nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        Self {
            monotonic_offset: unix.wrapping_sub(nanos(started.elapsed())),
            counter_offset: unix.wrapping_sub(counter.as_ref().map_or(0, Counter::nanos)),
            counter,
            started,
        }
    }

    pub(super) fn shortcut(&self) -> Option<Shortcut> {
        let counter = self.counter.as_ref().filter(|it| it.is_inline && it.whole == 0)?;
        Some(Shortcut { fraction: NonZeroU64::new(counter.fraction)?, offset: self.counter_offset })
    }

    #[inline(always)]
    pub(super) fn glance(&self, calendar: bool) -> u64 {
        let Some(counter) = &self.counter else {
            hint::rarely();
            return self.now(calendar);
        };
        let counted = counter.nanos();
        if !calendar {
            return counted.wrapping_add(self.counter_offset);
        }
        let (paired_at, monotonic) = PAIRED.get();
        match counted.wrapping_sub(paired_at) {
            bridged @ ..LONGEST_BRIDGE => (monotonic + bridged).wrapping_add(self.monotonic_offset),
            _ => self.pair(counter, counted),
        }
    }

    #[cold]
    fn pair(&self, counter: &Counter, before: u64) -> u64 {
        let monotonic = nanos(self.started.elapsed());
        let after = counter.nanos();
        if after.wrapping_sub(before) <= LONGEST_PAIRING {
            PAIRED.set((after, monotonic));
        }
        monotonic.wrapping_add(self.monotonic_offset)
    }

    pub(super) fn now(&self, calendar: bool) -> u64 {
        match &self.counter {
            Some(counter) if !calendar => {
                hint::finish_loads();
                counter.nanos().wrapping_add(self.counter_offset)
            }
            _ => nanos(self.started.elapsed()).wrapping_add(self.monotonic_offset),
        }
    }
}
