//! One limit for each key.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use super::Builder;
use super::hasher::{KeyHasher, Purpose};
use super::operations::{management, operations};
#[cfg(feature = "save")]
use super::portable::Saving;
use crate::decision::Decision;
use crate::engine::{Engine, Key};
use crate::error::Error;
use crate::policy::Policy;
use crate::store::table::{Size, WhenFull};
use crate::sync::key_hasher;

/// How many calls of a batch are fetched together, and share one clock reading at most.
const STRIDE: usize = 64;

/// One limit for each key. Clones are cheap and share their state.
///
/// ```
/// use dripgate::Limiter;
///
/// let limiter = Limiter::<str>::new("2/min".parse()?);
/// assert!(limiter.check("alice").is_allowed());
/// assert!(limiter.check("alice").is_allowed());
/// assert!(!limiter.check("alice").is_allowed());
/// assert!(limiter.check("bob").is_allowed());
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// Keys are hashed and never stored. So `K` needs only [`Hash`], and a compound key can borrow its
/// parts for the length of one call:
///
/// ```
/// use dripgate::Limiter;
/// use std::net::IpAddr;
///
/// struct Logins {
///     limiter: Limiter<(IpAddr, &'static str)>,
/// }
///
/// impl Logins {
///     fn may_try(&self, address: IpAddr, user: &str) -> bool {
///         self.limiter.check(&(address, user)).is_allowed()
///     }
/// }
/// ```
pub struct Limiter<K: ?Sized> {
    pub(crate) engine: Arc<Engine>,
    pub(crate) hasher: KeyHasher,
    /// In its place, if the counts are in a shared file.
    #[cfg(feature = "shared")]
    pub(super) stable: Option<super::stable_hash::StableHash<K>>,
    /// Covariant, which is what lets a `'static` part of a key stand for a shorter borrow.
    pub(super) keys: PhantomData<fn() -> Box<K>>,
}

impl<K: ?Sized> Limiter<K> {
    /// A limiter on the system's clock. It starts at a few kilobytes, and grows with the keys that
    /// are in debt, up to 256 MiB and at least 5 million keys.
    ///
    /// # Panics
    ///
    /// If memory has run out. [`builder`](Self::builder) returns an error instead.
    pub fn new(policy: Policy) -> Self {
        Self::builder(policy).build().unwrap_or_else(|error| panic!("{error}"))
    }

    /// Starts a limiter with other settings.
    pub fn builder(policy: Policy) -> Builder<Self> {
        Builder::new(policy, Size::new(None))
    }

    /// The engine, and the key for what stands in for a `K`.
    #[cfg(feature = "tower")]
    #[inline]
    pub(crate) fn locate_other(&self, other: impl Hash) -> (&Arc<Engine>, Key) {
        #[cfg(feature = "shared")]
        if let Some(stable) = &self.stable {
            return (&self.engine, Key::own(stable.of_other(other)));
        }
        (&self.engine, Key::own(self.hasher.hash(other, Purpose::Store)))
    }

    management!();
}

impl<K: Hash + ?Sized> Limiter<K> {
    operations!('_, key: &K);

    #[inline(always)]
    pub(super) fn hash(&self, key: &K, purpose: Purpose) -> u64 {
        #[cfg(feature = "shared")]
        if let Some(stable) = &self.stable {
            return stable.of_key(key);
        }
        self.hasher.hash(key, purpose)
    }

    #[inline(always)]
    pub(crate) fn locate(&self, key: &K, purpose: Purpose) -> (&Arc<Engine>, Key) {
        (&self.engine, Key::own(self.hash(key, purpose)))
    }

    /// Decides many `(key, cost)` calls as [`check_n`](Self::check_n) would in that order, and
    /// hands each decision to `decided` with its position. It allocates nothing.
    ///
    /// This is several times faster on a large table, because memory is fetched ahead and up to 64
    /// admissions share a clock reading. Keep `decided` short, so that the reading stays fresh.
    ///
    /// ```
    /// use dripgate::Limiter;
    ///
    /// let limiter = Limiter::<u32>::new("1/min".parse()?);
    /// let sources = [7, 8, 7];
    /// let mut admitted = [false; 3];
    /// limiter.check_batch(sources.iter().map(|source| (source, 1)), |index, decision| {
    ///     admitted[index] = decision.is_allowed();
    /// });
    /// assert_eq!(admitted, [true, true, false]);
    /// # Ok::<(), dripgate::Error>(())
    /// ```
    #[inline]
    pub fn check_batch<'k>(
        &self,
        calls: impl IntoIterator<Item = (&'k K, u64)>,
        mut decided: impl FnMut(usize, Decision),
    ) where
        K: 'k,
    {
        let (mut calls, mut hashed, mut position) = (calls.into_iter(), [(0, 0); STRIDE], 0);
        loop {
            let (prefetch, mut count) = (self.engine.prefetcher(), 0);
            for (call, (key, cost)) in hashed.iter_mut().zip(&mut calls) {
                *call = (self.hash(key, Purpose::Store), cost);
                prefetch(call.0);
                count += 1;
            }
            self.engine.check_each(&hashed[..count], |decision| {
                decided(
                    position,
                    crate::limiter::report::decided(&self.engine, Key::own(0), decision),
                );
                position += 1;
            });
            if count < STRIDE {
                return;
            }
        }
    }
}

impl<K: ?Sized> Builder<Limiter<K>> {
    /// Takes all the memory for this many keys in debt at once, at 34 bytes each, so that no check
    /// allocates or meets a page fault. The table then never grows.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.settings.pool.size = Size::new(Some(max_keys));
        self
    }

    /// What happens to a new key when there is no room. By default it is refused.
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.settings.when_full = when_full;
        self
    }

    /// How many keys may be [blocked](Limiter::block_for) at one time; as many as `max_keys` if
    /// that is set. They take 34 bytes each, from the first block on. With neither, their table grows.
    pub fn max_blocks(mut self, max_blocks: usize) -> Self {
        self.settings.max_blocks = Some(max_blocks);
        self
    }

    /// Allocates the table. Fails if a size is zero or the memory is not there.
    pub fn build(self) -> Result<Limiter<K>, Error> {
        #[cfg(feature = "shared")]
        let erased = super::shared::unless_saveable(self.key_bytes, &self.saving)?;
        let hasher = KeyHasher {
            #[cfg(feature = "save")]
            portable: self.saving.map(Saving::build).transpose()?,
            plain: key_hasher(),
        };
        let engine = Arc::new(Engine::new(self.policy, self.settings)?);
        Ok(Limiter {
            #[cfg(feature = "shared")]
            #[allow(unsafe_code)]
            // SAFETY: `shared` made it for this builder's `K`.
            stable: unsafe { super::stable_hash::StableHash::new(erased, &engine) },
            engine,
            hasher,
            keys: PhantomData,
        })
    }
}

#[cfg(feature = "save")]
impl<K: Hash + ?Sized> Builder<Limiter<K>> {
    /// Makes the limiter [`Saveable`](crate::Saveable), by a hash that is the same in every build.
    /// Restore it before it is first charged, since it takes its seed from the save.
    ///
    /// Give any one key as `example_key`, and the same one from then on. If that hashes differently
    /// than it did for a save, as after a change to the key's type, restoring fails.
    pub fn saveable(mut self, example_key: &K) -> Self {
        self.saving = Some(Saving::new(example_key, None));
        self
    }

    /// The same for a limiter that is to be restored while it serves. Its seed comes from `secret`:
    /// at least 16 random bytes that stay the same, and that clients cannot learn.
    pub fn saveable_with_secret(mut self, example_key: &K, secret: &[u8]) -> Self {
        self.saving = Some(Saving::new(example_key, Some(secret)));
        self
    }
}

impl<K: ?Sized> Clone for Limiter<K> {
    fn clone(&self) -> Self {
        Self {
            engine: self.engine.clone(),
            hasher: self.hasher.clone(),
            #[cfg(feature = "shared")]
            stable: self.stable.clone(),
            keys: PhantomData,
        }
    }
}

impl<K: ?Sized> fmt::Debug for Limiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limiter = f.debug_struct("Limiter");
        limiter.field("name", &self.name()).field("policy", &self.policy()).finish_non_exhaustive()
    }
}
