//! Settings for an in-flight limit that is not built yet.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::InFlight;
use super::state::{InFlightSettings, InFlightState};
use crate::clock::Clock;
use crate::error::Error;
use crate::store::at_least_one;

const DEFAULT_MAX_WAITERS: usize = 10_000;

/// Builds an [`InFlight`].
#[must_use = "a builder does nothing until `build`"]
pub struct InFlightBuilder<K: ?Sized> {
    limit: u64,
    settings: InFlightSettings,
    keys: PhantomData<fn() -> Box<K>>,
}

impl<K: ?Sized> InFlightBuilder<K> {
    pub(super) fn new(limit: u64) -> Self {
        let settings = InFlightSettings {
            name: "default".into(),
            max_keys: None,
            max_waiters: DEFAULT_MAX_WAITERS,
            clock: Clock::default(),
        };
        Self { limit, settings, keys: PhantomData }
    }

    /// Takes all the memory for this many keys with calls in flight at once, at 34 bytes each. By
    /// default the table grows, as a [`Limiter`](crate::Limiter)'s does.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.settings.max_keys = Some(max_keys);
        self
    }

    /// How many calls may [wait](InFlight::wait) on one key; 10,000 by default. A further one is
    /// refused at once, with [`Outcome::Limited`](crate::Outcome).
    pub fn max_waiters(mut self, max_waiters: usize) -> Self {
        self.settings.max_waiters = max_waiters;
        self
    }

    /// What refusals and metrics call this limit. The default is `default`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into().into();
        self
    }

    /// Times the deadlines of waits by `clock`, such as a [`ManualClock`](crate::ManualClock).
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.settings.clock = clock.into();
        self
    }

    /// Allocates the table. Fails if `max_keys` is zero or the memory is not there.
    pub fn build(self) -> Result<InFlight<K>, Error> {
        at_least_one("max_keys", self.settings.max_keys)?;
        Ok(InFlight {
            state: Arc::new(InFlightState::new(self.limit, self.settings)?),
            keys: PhantomData,
        })
    }
}

impl<K: ?Sized> fmt::Debug for InFlightBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("InFlightBuilder");
        builder.field("limit", &self.limit).field("settings", &self.settings).finish()
    }
}
