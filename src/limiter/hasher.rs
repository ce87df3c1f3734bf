//! From a key to the hash that an engine knows it by.

use std::hash::Hash;
#[cfg(feature = "save")]
use std::sync::Arc;

#[cfg(feature = "save")]
use super::portable::PortableHash;

/// What a hash is for. Only one that may be stored settles a saveable limiter's seed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Read,
    Store,
}

#[derive(Clone)]
pub(crate) struct KeyHasher {
    /// The fastest, whose output differs between builds.
    pub plain: ahash::RandomState,
    /// In its place, if the limiter is to be saved.
    #[cfg(feature = "save")]
    pub portable: Option<Arc<PortableHash>>,
}

impl KeyHasher {
    #[inline(always)]
    pub(crate) fn hash(&self, key: impl Hash, purpose: Purpose) -> u64 {
        self.portable_hash(&key, purpose).unwrap_or_else(|| self.plain.hash_one(key))
    }

    #[inline(always)]
    pub(crate) fn portable_hash(&self, _key: impl Hash, _purpose: Purpose) -> Option<u64> {
        #[cfg(feature = "save")]
        if let Some(portable) = &self.portable {
            return Some(portable.hash(_key, _purpose));
        }
        None
    }

    /// Whether no hash has been stored, so that a save can still give it a seed.
    #[cfg(feature = "tiers")]
    pub(crate) fn is_unused(&self) -> bool {
        #[cfg(feature = "save")]
        return self.portable.as_ref().is_some_and(|portable| portable.seed().is_none());
        #[cfg(not(feature = "save"))]
        false
    }
}
