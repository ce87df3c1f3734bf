//! Settings for a limiter that is not built yet.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use crate::clock::Clock;
use crate::engine::Settings;
use crate::policy::Policy;
use crate::store::table::Size;

/// Builds an `L`, which is a [`Limiter`](crate::Limiter) or a [`DirectLimiter`](crate::DirectLimiter).
#[must_use = "a builder does nothing until `build`"]
pub struct Builder<L> {
    pub(super) policy: Policy,
    pub(super) settings: Settings,
    #[cfg(feature = "save")]
    pub(super) saving: Option<super::portable::Saving>,
    #[cfg(feature = "shared")]
    pub(super) key_bytes: Option<super::stable_hash::Erased>,
    builds: PhantomData<fn() -> L>,
}

impl<L> Builder<L> {
    pub(super) fn new(policy: Policy, size: Size) -> Self {
        Self {
            policy,
            settings: Settings::new(size),
            #[cfg(feature = "save")]
            saving: None,
            #[cfg(feature = "shared")]
            key_bytes: None,
            builds: PhantomData,
        }
    }

    /// Reads the time from `clock`, such as a [`ManualClock`](crate::ManualClock).
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.settings.clock = Some(clock.into());
        self
    }

    /// What refusals, headers and metrics call this limit. The default is `default`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into().into();
        self
    }

    /// Caps the entries, of 16 bytes each, that a sliding log keeps for all keys together. An
    /// admitted call takes one for as long as it counts. A key's log starts at two and doubles, so
    /// allow for a few times the calls that count. At the cap, logs merge neighbouring entries, which
    /// can refuse a key for longer but never admits more.
    ///
    /// By default the logs take up to 256 MiB, or 16 entries for each of `max_keys` if that is more.
    /// Memory is taken only as traffic needs it. Other algorithms ignore this.
    pub fn max_log_entries(mut self, entries: usize) -> Self {
        self.settings.pool.max_log_entries = Some(entries);
        self
    }

    /// [Blocks](crate::Limiter::block_for) a key for `length` when a call is refused for being over
    /// the limit. Calls during the block do not extend it, and neither a peek nor a wait starts one.
    /// Nor does a call on a key that has waiters, since it would hold them up.
    ///
    /// ```
    /// use dripgate::Limiter;
    /// use std::time::Duration;
    ///
    /// let logins = Limiter::<str>::builder("sliding-log 5/15min".parse()?)
    ///     .block_when_limited(Duration::from_secs(15 * 60))
    ///     .build()?;
    /// assert!(logins.check_n("alice", 5).is_allowed());
    /// assert_eq!(logins.check("alice").retry_after(), Some(Duration::from_secs(15 * 60)));
    /// # Ok::<(), dripgate::Error>(())
    /// ```
    pub fn block_when_limited(mut self, length: Duration) -> Self {
        self.settings.block_when_limited = length;
        self
    }
}

impl<L> fmt::Debug for Builder<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("Builder");
        builder.field("policy", &self.policy).field("settings", &self.settings).finish()
    }
}
