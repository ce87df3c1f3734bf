//! The default clock: the operating system's monotonic time, set against the calendar once at
//! construction and read through the cycle counter where that can be trusted.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use super::interpolator::{Interpolator, TimeSources};
use super::nanos;
use crate::sync::hint;

/// Far more than the processor can run ahead of a load.
pub(crate) const SLACK: u64 = 10_000;

/// One for the process, so that all threads and limiters agree on the order of two readings.
static INTERPOLATOR: Interpolator = Interpolator::new();

/// The machine's two clocks, with this way to read its counter.
struct Machine<F>(F);

impl<F: Fn() -> u64> TimeSources for Machine<F> {
    #[inline]
    fn ticks(&self) -> u64 {
        // AArch64's can be as slow as 25 MHz.
        self.0() << if cfg!(target_arch = "aarch64") { 8 } else { 0 }
    }

    fn monotonic(&self) -> u64 {
        monotonic()
    }
}

pub(super) fn monotonic() -> u64 {
    static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
    nanos(STARTED.elapsed())
}

/// What the kernel makes of the cycle counter. One that differs between cores would cause false
/// refusals, and Linux tests for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trust {
    /// It keeps time by it.
    Full,
    /// It prefers another source, as under some hypervisors, or it does not say.
    Unknown,
    /// It has withdrawn it, or there is none.
    None,
}

impl Trust {
    /// From Linux's clock source, and its list of those that work.
    fn of(current: Option<&str>, available: Option<&str>) -> Self {
        let has_counter = |names: &str| {
            names.split_whitespace().any(|name| matches!(name, "tsc" | "arch_sys_counter"))
        };
        match (current.map(has_counter), available.map(has_counter)) {
            (Some(true), _) => Self::Full,
            (_, Some(false)) => Self::None,
            _ => Self::Unknown,
        }
    }
}

pub(super) fn trust_in_counter() -> Trust {
    static TRUST: LazyLock<Trust> = LazyLock::new(|| {
        let read = |which: &str| {
            let path = format!("/sys/devices/system/clocksource/clocksource0/{which}_clocksource");
            cfg!(target_os = "linux").then(|| std::fs::read_to_string(path).ok()).flatten()
        };
        match hint::ticks() {
            0 => Trust::None,
            _ => Trust::of(read("current").as_deref(), read("available").as_deref()),
        }
    });
    *TRUST
}

#[derive(Clone, Debug)]
pub(super) struct SystemClock {
    /// Added to the monotonic time, wrapping, to give Unix time.
    pub offset: u64,
}

impl SystemClock {
    pub(super) fn new() -> Self {
        let unix = nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        Self { offset: unix.wrapping_sub(monotonic()) }
    }

    #[inline(always)]
    pub(super) fn by_counter(&self) -> u64 {
        INTERPOLATOR.read(&Machine(hint::ticks), self.offset)
    }

    pub(super) fn by_quanta(&self) -> u64 {
        match super::quanta::counter() {
            Some(counter) => INTERPOLATOR.read(&Machine(|| counter.raw()), self.offset),
            None => monotonic().wrapping_add(self.offset),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Trust;

    #[test]
    fn only_a_counter_that_linux_has_withdrawn_goes_unused() {
        assert_eq!(Trust::of(Some("tsc\n"), Some("tsc hpet \n")), Trust::Full);
        assert_eq!(Trust::of(Some("kvm-clock\n"), Some("kvm-clock tsc \n")), Trust::Unknown);
        assert_eq!(Trust::of(None, None), Trust::Unknown);
        assert_eq!(Trust::of(Some("hpet\n"), Some("hpet acpi_pm \n")), Trust::None);
    }
}
