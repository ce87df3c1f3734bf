//! The cycle counter as quanta reads it, for machines whose kernel does not vouch for it.

use std::sync::{Once, OnceLock};
use std::time::Duration;

use super::{Clock, Source, SystemClock};

/// Set only to a clock that reads a counter. Elsewhere quanta would ask the system, as we can.
static COUNTER: OnceLock<quanta::Clock> = OnceLock::new();

/// `None` while quanta calibrates, and for good if it has found no counter that keeps one rate.
#[inline]
pub(super) fn counter() -> Option<&'static quanta::Clock> {
    COUNTER.get()
}

/// Returns at once. quanta spins for up to 200 ms when it is first used, so another thread does that.
pub(super) fn find_counter() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let thread = std::thread::Builder::new().name("dripgate-clock".into());
        // Without the thread, the system's clock serves.
        _ = thread.spawn(|| adopt(quanta::Clock::new()));
    });
}

fn adopt(clock: quanta::Clock) {
    const TICKS: u64 = 1 << 50;
    // Only the system's clock counts in exact nanoseconds.
    if clock.delta_as_nanos(0, TICKS) != TICKS {
        _ = COUNTER.set(clock);
    }
}

/// quanta has no call that says so. A mock's recent time is always its present, and a real clock's
/// was stored earlier.
fn is_mock(clock: &quanta::Clock) -> bool {
    (0..3).all(|_| [clock.now(), clock.recent(), clock.now()].is_sorted())
}

/// A real clock is tied to the system's as the default is, so it cannot drift. A mock counts from
/// zero, which is the Unix epoch, and is read as [`Clock::from_fn`] would read it.
///
/// ```
/// use dripgate::DirectLimiter;
/// use std::time::Duration;
///
/// let (clock, mock) = quanta::Clock::mock();
/// let limiter = DirectLimiter::builder("1/min".parse()?).clock(clock).build()?;
/// assert!(limiter.check().is_allowed());
/// assert!(!limiter.check().is_allowed());
///
/// mock.increment(Duration::from_secs(60));
/// assert!(limiter.check().is_allowed());
/// # Ok::<(), dripgate::Error>(())
/// ```
impl From<quanta::Clock> for Clock {
    fn from(clock: quanta::Clock) -> Self {
        if is_mock(&clock) {
            return Self::from_fn(move || Duration::from_nanos(clock.raw()));
        }
        adopt(clock);
        Self(Source::Quanta(SystemClock::new()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::clock::nanos;

    #[test]
    fn a_mock_is_followed_from_wherever_it_stands() {
        let (clock, mock) = quanta::Clock::mock();
        mock.increment(5);
        let clock = Clock::from(clock);
        mock.increment(Duration::from_secs(1));
        assert_eq!((clock.now(), clock.unix_offset()), (1_000_000_005, 0));
    }

    #[test]
    fn a_real_clock_tells_unix_time_and_never_runs_back() {
        const HOUR: u64 = 3_600_000_000_000;
        let clock = Clock::from(quanta::Clock::new());
        let readings: Vec<_> = (0..200_000).map(|_| clock.now()).collect();
        assert!(readings.is_sorted() && readings[0] < readings[199_999]);
        assert!(clock.now().abs_diff(nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap())) < HOUR);
    }
}
