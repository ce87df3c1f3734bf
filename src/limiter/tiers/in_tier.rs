//! A tiered limiter's calls, in a tier that the caller names.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::TieredLimiter;
use crate::engine::{Engine, Key};
use crate::limiter::hasher::Purpose;
use crate::limiter::operations::operations;

/// A [`TieredLimiter`] with the tier chosen by the caller, from [`TieredLimiter::in_tier`].
pub struct InTier<'a, 't, K: ToOwned + ?Sized> {
    pub(super) limiter: &'a TieredLimiter<K>,
    pub(super) tier: &'t str,
}

impl<'a, K: ToOwned + Hash + ?Sized> InTier<'a, '_, K> {
    operations!('a, key: &K);

    /// See [`TieredLimiter::now`].
    pub fn now(&self, key: &K) -> Duration {
        self.limiter.now(key)
    }

    #[inline(always)]
    pub(crate) fn locate(&self, key: &K, purpose: Purpose) -> (&'a Arc<Engine>, Key) {
        self.limiter.locate_in(Some(self.tier), key, purpose)
    }
}

impl<K: ToOwned + ?Sized> fmt::Debug for InTier<'_, '_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InTier").field("tier", &self.tier).finish_non_exhaustive()
    }
}
