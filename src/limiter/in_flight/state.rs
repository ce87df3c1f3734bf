//! An in-flight limit over hashed keys, and the permits that it gives out.

use std::cell::Cell;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::semaphores::{Permits, PermitsRequest, Semaphores};
use crate::clock::Clock;
use crate::decision::Decision;
use crate::engine::Stats;
use crate::error::Error;
use crate::store::table::{KEY_MASK, Size};
use crate::sync::{key_hasher, thread_number};

/// Enough that running threads seldom count on one cache line.
const MOST_HANDLES: usize = 16;

/// Keeps the semaphores alive for a permit. Each thread clones its own, so that threads with different
/// keys share no reference count.
type Handle = Arc<CachePadded<Arc<Semaphores>>>;

thread_local! {
    /// The handle of the last permit that this thread dropped, which saves its next one two atomic
    /// steps of four. It keeps that one table alive until then.
    static SPARE: Cell<Option<Handle>> = const { Cell::new(None) };
}

#[inline(always)]
fn take_spare() -> Option<Handle> {
    SPARE.try_with(Cell::take).ok().flatten()
}

#[derive(Clone, Debug)]
pub(super) struct InFlightSettings {
    pub name: Box<str>,
    pub max_keys: Option<usize>,
    pub max_waiters: usize,
    pub clock: Clock,
}

/// An [`InFlight`](super::InFlight) without its key type.
pub(crate) struct InFlightState {
    pub(super) semaphores: Arc<Semaphores>,
    /// A power of two of them.
    handles: Box<[Handle]>,
    hasher: ahash::RandomState,
    pub(super) settings: InFlightSettings,
}

impl Drop for InFlightState {
    fn drop(&mut self) {
        drop(take_spare());
    }
}

impl InFlightState {
    pub(super) fn new(limit: u64, settings: InFlightSettings) -> Result<Self, Error> {
        let semaphores = Arc::new(Semaphores::new(limit, Size::new(settings.max_keys))?);
        semaphores.table.label.set(&settings.name, None, "in_flight");
        let handles = (semaphores.size.capacity() / 256).clamp(1, MOST_HANDLES).next_power_of_two();
        let handles =
            (0..handles).map(|_| Arc::new(CachePadded::new(semaphores.clone()))).collect();
        Ok(Self { semaphores, handles, hasher: key_hasher(), settings })
    }

    #[inline(always)]
    pub(crate) fn request(
        &self,
        key: impl Hash,
        weight: u64,
        limit: Option<u64>,
    ) -> PermitsRequest {
        PermitsRequest {
            permits: Permits { hash: self.hasher.hash_one(key) & KEY_MASK, weight },
            limit,
        }
    }

    #[inline(always)]
    pub(crate) fn try_enter(&self, request: PermitsRequest) -> Result<Permit, Decision> {
        if request.permits.weight == 0 {
            return Ok(Permit(None));
        }
        self.semaphores.enter(request).map(|permits| self.permit(permits))
    }

    /// Reports a refusal that is about to be returned to the user.
    #[inline(always)]
    pub(super) fn traced(&self, entered: Result<Permit, Decision>) -> Result<Permit, Decision> {
        entered.inspect_err(|refusal| crate::trace::refused(self.name(), None, refusal))
    }

    /// What entering would say if the table has room, with the figures from before it.
    #[cfg(feature = "tower")]
    pub(crate) fn peek(&self, request: PermitsRequest) -> Decision {
        use super::semaphores::{entered, refusal};
        let (Permits { hash, weight }, limit) =
            (request.permits, self.semaphores.limit_of(&request));
        let word = self.semaphores.word(hash);
        let refusal = refusal(word, weight, limit);
        let fits = weight == 0 || entered(word, weight, limit).is_some();
        if fits { Decision::new(crate::Outcome::Allowed, refusal.figures()) } else { refusal }
    }

    #[inline(always)]
    pub(super) fn permit(&self, permits: Permits) -> Permit {
        let spare = take_spare().filter(|handle| Arc::ptr_eq(&***handle, &self.semaphores));
        let handle = || self.handles.get(thread_number() & (self.handles.len() - 1)).cloned();
        Permit(spare.or_else(handle).map(|handle| (handle, permits)))
    }

    pub(crate) fn name(&self) -> &str {
        &self.settings.name
    }

    pub(crate) fn limit(&self) -> u64 {
        self.semaphores.limit()
    }

    pub(crate) fn stats(&self) -> Stats {
        // A handle's counts have a padded line to themselves.
        let handle = size_of::<Handle>() + 2 * size_of::<CachePadded<Arc<Semaphores>>>();
        let stats = self.semaphores.stats();
        let bytes = stats.bytes + size_of::<Self>() + self.handles.len() * handle;
        Stats { bytes, ..stats }
    }
}

/// A call's place under an [`InFlight`](crate::InFlight) limit. Dropping it frees the place, on any
/// thread and in a panic too.
#[must_use = "the place is freed as soon as the permit is dropped"]
pub struct Permit(Option<(Handle, Permits)>);

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if let Some((handle, permits)) = self.0.take() {
            handle.leave(permits);
            // A model's threads share one real thread, which outlives the model.
            if !cfg!(dripgate_loom) {
                _ = SPARE.try_with(|spare| spare.set(Some(handle)));
            }
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weight = self.0.as_ref().map_or(0, |(_, permits)| permits.weight);
        f.debug_struct("Permit").field("weight", &weight).finish_non_exhaustive()
    }
}
