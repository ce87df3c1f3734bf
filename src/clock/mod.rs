//! Time, as nanoseconds since the Unix epoch.

mod manual;
mod system;
#[cfg(feature = "tokio")]
mod tokio;

use std::time::Duration;

#[cfg(feature = "tokio")]
pub use self::tokio::TokioClock;
use crate::policy::Algorithm;
pub use manual::ManualClock;
pub(crate) use system::SLACK;
use system::{Shortcut, SystemClock};

/// The last time there is, in the year 2262. It leaves a word's top bit free.
pub(crate) const END_OF_TIME: u64 = i64::MAX as u64;

pub(crate) fn nanos(time: Duration) -> u64 {
    time.as_nanos().min(END_OF_TIME.into()) as u64
}

/// Where a limiter reads the time: the system's monotonic clock by default, or a [`ManualClock`]
/// or `TokioClock` through `From`.
///
/// The default reads the processor's cycle counter where the kernel trusts it. The first one in a
/// process calibrates that counter, which takes up to 200 ms.
#[derive(Clone, Debug)]
pub struct Clock {
    /// Apart from `source`, so that the commonest reading tests one word.
    shortcut: Option<Shortcut>,
    source: Source,
}

#[derive(Clone, Debug)]
enum Source {
    System(SystemClock),
    Manual(ManualClock),
    #[cfg(feature = "tokio")]
    Tokio(TokioClock),
}

impl Default for Clock {
    fn default() -> Self {
        let clock = SystemClock::new();
        Self { shortcut: clock.shortcut(), source: Source::System(clock) }
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self { shortcut: None, source: Source::Manual(clock) }
    }
}

#[cfg(feature = "tokio")]
impl From<TokioClock> for Clock {
    fn from(clock: TokioClock) -> Self {
        Self { shortcut: None, source: Source::Tokio(clock) }
    }
}

impl Clock {
    /// The cheapest reading. It may be up to [`SLACK`] older than the loads before it.
    #[inline(always)]
    pub(crate) fn glance(&self, algorithm: Algorithm) -> u64 {
        match (&self.shortcut, &self.source) {
            (_, Source::System(clock)) if algorithm.follows_calendar() => clock.glance(true),
            (Some(shortcut), _) => shortcut.nanos(),
            _ => self.glance_without_shortcut(algorithm),
        }
    }

    #[cfg_attr(target_arch = "x86_64", cold, inline(never))]
    #[cfg_attr(not(target_arch = "x86_64"), inline(always))]
    fn glance_without_shortcut(&self, algorithm: Algorithm) -> u64 {
        match &self.source {
            Source::System(clock) => clock.glance(algorithm.follows_calendar()),
            _ => self.now(algorithm),
        }
    }

    /// A reading taken after every load before it.
    pub(crate) fn now(&self, algorithm: Algorithm) -> u64 {
        match &self.source {
            Source::System(clock) => clock.now(algorithm.follows_calendar()),
            Source::Manual(clock) => clock.nanos(),
            #[cfg(feature = "tokio")]
            Source::Tokio(clock) => clock.nanos(),
        }
    }

    pub(crate) fn as_manual(&self) -> Option<&ManualClock> {
        match &self.source {
            Source::Manual(clock) => Some(clock),
            _ => None,
        }
    }
}
