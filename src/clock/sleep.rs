//! Sleeping until a time on a limiter's clock.

use std::task::Waker;
use std::time::Duration;

use super::{Alarm, Clock, Source};

/// How long a waiter sleeps, unless it is woken first.
pub(crate) enum Sleep {
    /// A manual clock wakes it, for as long as this is kept.
    Manual(Alarm),
    Real(Duration),
    #[cfg(feature = "tokio")]
    Tokio(Duration),
    UntilWoken,
}

impl Clock {
    /// Whether waiters sleep in real time, and so do not see this clock move.
    pub(crate) fn is_real(&self) -> bool {
        matches!(self.0, Source::Counter(_) | Source::Quanta(_) | Source::Supplied(_))
    }

    /// `None` if a manual clock has reached `time` already. `ticket` tells its sleepers apart.
    pub(crate) fn sleep_until(&self, time: u64, ticket: u64, waker: &Waker) -> Option<Sleep> {
        let span = || Duration::from_nanos(time.saturating_sub(self.now()));
        match &self.0 {
            Source::Manual(clock) => clock.alarm(time, ticket, waker).map(Sleep::Manual),
            _ if time == u64::MAX => Some(Sleep::UntilWoken),
            #[cfg(feature = "tokio")]
            Source::Tokio(_) => Some(Sleep::Tokio(span())),
            _ => Some(Sleep::Real(span())),
        }
    }
}
