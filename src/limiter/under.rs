//! A limiter's calls, under a policy that comes with them.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use super::hasher::Purpose;
use super::operations::operations;
use super::{DirectLimiter, Limiter};
use crate::engine::{Choice, Engine, Key};
use crate::policy::Policy;

/// A limiter `L` with the limit chosen by the caller, from [`Limiter::under`] and its like.
pub struct Under<'a, L, T = Policy> {
    pub(crate) limiter: &'a L,
    pub(crate) limit: T,
}

impl<'a, K: Hash + ?Sized> Under<'a, Limiter<K>> {
    operations!('a, key: &K);

    #[inline(always)]
    pub(crate) fn locate(&self, key: &K, purpose: Purpose) -> (&'a Arc<Engine>, Key) {
        let hash = self.limiter.hash(key, purpose);
        (&self.limiter.engine, Key::new(hash, Choice::Policy(self.limit)))
    }
}

impl<'a> Under<'a, DirectLimiter> {
    operations!('a);

    #[inline(always)]
    pub(crate) fn locate(&self, _: Purpose) -> (&'a Arc<Engine>, Key) {
        (&self.limiter.engine, Key::new(0, Choice::Policy(self.limit)))
    }
}

impl<L, T: Copy> Clone for Under<'_, L, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<L, T: Copy> Copy for Under<'_, L, T> {}

impl<L, T: fmt::Debug> fmt::Debug for Under<'_, L, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Under").field(&self.limit).finish()
    }
}
