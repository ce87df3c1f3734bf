//! A limit on how many calls each key has under way.

mod builder;
mod queue;
mod semaphores;
mod state;
mod wait;

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::decision::Decision;
use crate::engine::Stats;
use crate::limiter::Under;
pub use builder::InFlightBuilder;
#[cfg(feature = "tower")]
pub(crate) use semaphores::PermitsRequest;
pub(crate) use state::InFlightState;
pub use state::Permit;
pub use wait::PermitWait;

/// A limit on how many calls each key has under way. Clones are cheap and share
/// their state.
///
/// ```
/// use dripgate::InFlight;
///
/// let uploads = InFlight::<str>::new(2);
/// let first = uploads.try_enter("alice")?;
/// let _second = uploads.try_enter("alice")?;
/// assert!(uploads.try_enter("alice").is_err());
///
/// drop(first);
/// assert!(uploads.try_enter("alice").is_ok());
/// # Ok::<(), dripgate::Decision>(())
/// ```
///
/// Entering and leaving take no lock unless the key has waiters. Keys are hashed and never stored.
/// A refusal's [`used`](Decision::used) is the weight in flight. It has no `retry_after`, since
/// nobody knows when a call will end:
///
/// | [`Outcome`](crate::Outcome) | cause |
/// |---|---|
/// | `Limited` | The key has too much in flight, or others are waiting. |
/// | `Impossible` | The weight is more than the limit. |
/// | `Blocked` | The limit is 0. |
/// | `TableFull` | There is no room for another key. One with permits out is never evicted. |
pub struct InFlight<K: ?Sized> {
    pub(crate) state: Arc<InFlightState>,
    /// Covariant, as a `Limiter`'s is.
    keys: PhantomData<fn() -> Box<K>>,
}

impl<K: ?Sized> InFlight<K> {
    /// At most `limit` calls at a time for each key.
    ///
    /// # Panics
    ///
    /// If memory has run out. [`builder`](Self::builder) returns an error instead.
    pub fn new(limit: u64) -> Self {
        Self::builder(limit).build().unwrap_or_else(|error| panic!("{error}"))
    }

    /// Starts a limit with other settings.
    pub fn builder(limit: u64) -> InFlightBuilder<K> {
        InFlightBuilder::new(limit)
    }

    /// The weight that each key may have in flight. One above 2^62 − 1 acts as that.
    pub fn limit(&self) -> u64 {
        self.state.limit()
    }

    /// Changes the limit for every key. Permits that are out stay valid, so a key above a lower
    /// limit is refused until enough have left. Waiters that now fit enter, and those that never can
    /// are refused.
    pub fn set_limit(&self, limit: u64) {
        self.state.semaphores.set_limit(limit);
    }

    /// The same calls under a limit that the caller has at hand, say from the key's plan. A key has
    /// one count, whatever the limits of its calls.
    #[inline]
    pub fn under(&self, limit: u64) -> Under<'_, Self, u64> {
        Under { limiter: self, limit }
    }

    /// The name that it was built with.
    pub fn name(&self) -> &str {
        self.state.name()
    }

    /// Its use of its memory, by one pass over the table. `keys_in_debt` counts the keys that have
    /// calls in flight.
    pub fn stats(&self) -> Stats {
        self.state.stats()
    }
}

impl<K: Hash + ?Sized> InFlight<K> {
    /// Takes one of the key's permits, until the result is dropped.
    #[inline]
    pub fn try_enter(&self, key: &K) -> Result<Permit, Decision> {
        self.try_enter_n(key, 1)
    }

    /// Takes `weight` of the key's permits, all or none. A weight of 0 always passes.
    #[inline]
    pub fn try_enter_n(&self, key: &K, weight: u64) -> Result<Permit, Decision> {
        self.state.traced(self.state.try_enter(self.state.request(key, weight, None)))
    }

    /// Waits for `weight` of the key's permits.
    ///
    /// ```
    /// use dripgate::InFlight;
    /// use std::time::Duration;
    ///
    /// let queries = InFlight::<str>::new(8);
    /// let _permit = queries.wait("reports", 2).within(Duration::from_secs(5)).blocking()?;
    /// assert_eq!(queries.in_flight("reports"), 2);
    /// # Ok::<(), dripgate::Decision>(())
    /// ```
    pub fn wait(&self, key: &K, weight: u64) -> PermitWait {
        PermitWait::new(self.state.clone(), self.state.request(key, weight, None))
    }

    /// The weight that the key has in flight.
    pub fn in_flight(&self, key: &K) -> u64 {
        self.state.semaphores.in_flight(self.state.request(key, 0, None).permits.hash)
    }
}

impl<K: Hash + ?Sized> Under<'_, InFlight<K>, u64> {
    /// See [`InFlight::try_enter`].
    #[inline]
    pub fn try_enter(&self, key: &K) -> Result<Permit, Decision> {
        self.try_enter_n(key, 1)
    }

    /// See [`InFlight::try_enter_n`].
    #[inline]
    pub fn try_enter_n(&self, key: &K, weight: u64) -> Result<Permit, Decision> {
        let state = &self.limiter.state;
        state.traced(state.try_enter(state.request(key, weight, Some(self.limit))))
    }

    /// See [`InFlight::wait`].
    pub fn wait(&self, key: &K, weight: u64) -> PermitWait {
        let state = &self.limiter.state;
        PermitWait::new(state.clone(), state.request(key, weight, Some(self.limit)))
    }

    /// See [`InFlight::in_flight`].
    pub fn in_flight(&self, key: &K) -> u64 {
        self.limiter.in_flight(key)
    }
}

impl<K: ?Sized> Clone for InFlight<K> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), keys: PhantomData }
    }
}

impl<K: ?Sized> fmt::Debug for InFlight<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limit = f.debug_struct("InFlight");
        limit.field("name", &self.name()).field("limit", &self.limit()).finish_non_exhaustive()
    }
}
