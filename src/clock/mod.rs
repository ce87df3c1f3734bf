//! Time, as nanoseconds since the Unix epoch.

mod interpolator;
mod manual;
mod quanta;
mod sleep;
mod system;
#[cfg(feature = "tokio")]
mod tokio;
#[cfg(any(feature = "calendar", feature = "save"))]
pub(crate) mod wall;

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "tokio")]
pub use self::tokio::TokioClock;
pub(crate) use manual::Alarm;
pub use manual::ManualClock;
pub(crate) use sleep::Sleep;
pub(crate) use system::SLACK;
use system::{SystemClock, Trust};

/// The last time there is, in the year 2262. It leaves a word's top bit free.
pub(crate) const END_OF_TIME: u64 = i64::MAX as u64;

pub(crate) fn nanos(time: Duration) -> u64 {
    time.as_nanos().min(END_OF_TIME.into()) as u64
}

/// Where a limiter reads the time: the system's monotonic clock by default, a [`ManualClock`],
/// `TokioClock` or `quanta::Clock` through `From`, or [your own](Self::from_fn).
///
/// The default uses the processor's cycle counter between readings a millisecond apart. Unless
/// Linux itself keeps time by that counter, it is read through quanta, which a short-lived thread
/// calibrates once. Until then, and where the counter is unreliable, each call asks the system.
///
/// On Linux and macOS it stands still while the machine is suspended, so nothing refills meanwhile.
#[derive(Clone, Debug)]
pub struct Clock(Source);

#[derive(Clone, Debug)]
enum Source {
    /// Apart from `Quanta`, so that the commonest reading tests one word.
    Counter(SystemClock),
    /// By quanta's counter if there is one, and otherwise by the system.
    Quanta(SystemClock),
    Manual(ManualClock),
    #[cfg(feature = "tokio")]
    Tokio(TokioClock),
    Supplied(Arc<SuppliedClock>),
}

/// A panic in it comes before the call has changed anything that it read the time for.
struct SuppliedClock(AssertUnwindSafe<Box<dyn Fn() -> Duration + Send + Sync>>);

impl fmt::Debug for SuppliedClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SuppliedClock").finish_non_exhaustive()
    }
}

impl Default for Clock {
    fn default() -> Self {
        let trust = system::trust_in_counter();
        if trust == Trust::Unknown {
            quanta::find_counter();
        }
        let source = if trust == Trust::Full { Source::Counter } else { Source::Quanta };
        Self(source(SystemClock::new()))
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self(Source::Manual(clock))
    }
}

#[cfg(feature = "tokio")]
impl From<TokioClock> for Clock {
    fn from(clock: TokioClock) -> Self {
        Self(Source::Tokio(clock))
    }
}

impl Clock {
    /// Reads the time from `now`, which may count from any instant. Windows take that
    /// instant for the Unix epoch, and `check_at` counts from it too.
    ///
    /// ```
    /// use dripgate::{Clock, DirectLimiter};
    /// use std::time::Instant;
    ///
    /// let start = Instant::now();
    /// let clock = Clock::from_fn(move || start.elapsed());
    /// let limiter = DirectLimiter::builder("10/s".parse()?).clock(clock).build()?;
    /// assert!(limiter.check_at(1, start.elapsed()).is_allowed());
    /// # Ok::<(), dripgate::Error>(())
    /// ```
    ///
    /// `now` must not call the limiter, and should never run backwards: that refuses calls until it
    /// has caught up. Waiters sleep in real time for as long as it says is left, and then look again.
    pub fn from_fn(now: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self(Source::Supplied(Arc::new(SuppliedClock(AssertUnwindSafe(Box::new(now))))))
    }

    /// The default clock, set to show what `read` does, which keeps the system's monotonic pace.
    #[cfg(feature = "shared")]
    pub(crate) fn in_step_with(read: impl Fn() -> u64) -> Self {
        let mut clock = Self::default();
        // Each is too low by the time between its two readings.
        let offsets = (0..8).map(|_| read().wrapping_sub(system::monotonic()) as i64);
        if let Source::Counter(system) | Source::Quanta(system) = &mut clock.0 {
            system.offset = offsets.max().unwrap_or(0) as u64;
        }
        clock
    }

    /// The cheapest reading. It may be up to [`SLACK`] older than the loads before it.
    #[inline(always)]
    pub(crate) fn now_unfenced(&self) -> u64 {
        match &self.0 {
            Source::Counter(clock) => clock.by_counter(),
            _ => self.read_slowly(),
        }
    }

    /// A reading taken after every load before it.
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        if let Source::Counter(_) | Source::Quanta(_) = self.0 {
            crate::sync::hint::finish_loads();
        }
        self.now_unfenced()
    }

    /// A caller's time. One from before the process began, such as an `Instant`'s `elapsed()`, is not
    /// on the system's clock and would never refill, so that clock is read instead.
    #[inline]
    pub(crate) fn given(&self, time: Duration) -> u64 {
        /// Ten years from the Unix epoch. The test of a constant spares a check a load.
        const SUSPECT: u64 = 315_532_800;
        if time.as_secs() < SUSPECT && nanos(time) < self.unix_offset() {
            self.read_slowly()
        } else {
            nanos(time)
        }
    }

    /// What ties its readings to the system's wall clock. Zero if it is its own wall clock.
    pub(crate) fn unix_offset(&self) -> u64 {
        match &self.0 {
            Source::Counter(clock) | Source::Quanta(clock) => clock.offset,
            _ => 0,
        }
    }

    /// What the wall clock shows when this one reads `now`.
    #[cfg(feature = "save")]
    pub(crate) fn wall_time(&self, now: u64) -> u64 {
        now.saturating_add_signed(wall::skew(self.unix_offset(), now))
    }

    #[cfg(feature = "redis")]
    pub(crate) fn is_manual(&self) -> bool {
        matches!(self.0, Source::Manual(_))
    }

    #[cold]
    #[inline(never)]
    fn read_slowly(&self) -> u64 {
        match &self.0 {
            Source::Counter(clock) => clock.by_counter(),
            Source::Quanta(clock) => clock.by_quanta(),
            Source::Manual(clock) => clock.nanos(),
            Source::Supplied(clock) => nanos((clock.0.0)()),
            #[cfg(feature = "tokio")]
            Source::Tokio(clock) => clock.nanos(),
        }
    }
}
