//! `pacer()` on each kind of limiter.

use std::hash::Hash;

use super::Pacer;
use crate::limiter::hasher::Purpose;
use crate::limiter::{DirectLimiter, Limiter, Route, Under};

macro_rules! pacer {
    ([$($generics:tt)*] $limiter:ty $(, $key:ident)?) => {
        impl<$($generics)*> $limiter {
            /// This limit, to [pace](crate::pace) a stream, a sink, a reader or a writer by.
            pub fn pacer(&self $(, $key: &K)?) -> Pacer {
                Pacer { route: Route::new(self.locate($($key,)? Purpose::Store)) }
            }
        }
    };
}

pacer!([] DirectLimiter);
pacer!([] Under<'_, DirectLimiter>);
pacer!([K: Hash + ?Sized] Limiter<K>, key);
pacer!([K: Hash + ?Sized] Under<'_, Limiter<K>>, key);
#[cfg(feature = "tiers")]
pacer!([K: ToOwned + Hash + ?Sized] crate::TieredLimiter<K>, key);
#[cfg(feature = "tiers")]
pacer!([K: ToOwned + Hash + ?Sized] crate::InTier<'_, '_, K>, key);
