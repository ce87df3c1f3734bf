//! The hash of a key in a shared file: of its [`StableKey`] bytes, under the file's seed.
//!
//! It is part of the shared file's format, version 1, and must never change.

use std::marker::PhantomData;

use rapidhash::v3::{RapidSecrets, rapidhash_v3_inline};

use crate::engine::Engine;
use crate::stable_key::{SharedKey, StableKey};

/// Longer keys are hashed a block at a time, with the hash so far for a seed.
const BLOCK: usize = 128;

/// Hashes the key behind the address of a `&K`. A builder keeps it until it has the file. A plain
/// `fn(&K)` would make every limiter invariant, and so stop its keys from borrowing.
#[derive(Clone, Copy)]
pub(crate) struct Erased(unsafe fn(*const (), &RapidSecrets) -> u64);

/// It is covariant, as a limiter is.
pub(crate) struct StableHash<K: ?Sized> {
    erased: Erased,
    secrets: RapidSecrets,
    /// The hash of no bytes, which is taken out: the empty key is a `DirectLimiter`'s key, 0.
    empty: u64,
    keys: PhantomData<fn() -> Box<K>>,
}

impl<K: ?Sized> Clone for StableHash<K> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl Erased {
    pub(crate) fn new<K: SharedKey + ?Sized>() -> Self {
        #[allow(unsafe_code)]
        unsafe fn hash<K: StableKey + ?Sized>(key: *const (), secrets: &RapidSecrets) -> u64 {
            // SAFETY: see `StableHash::of_key`.
            hash_bytes(unsafe { *key.cast::<&K>() }, secrets)
        }
        Self(hash::<K>)
    }
}

impl<K: ?Sized> StableHash<K> {
    /// `None` if the engine has no file.
    ///
    /// # Safety
    ///
    /// `erased` was made for `K`, or for `K` with longer lifetimes.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn new(erased: Option<Erased>, engine: &Engine) -> Option<Self> {
        let [seed, secrets @ ..] = engine.shared_file()?.identity.seed;
        let secrets = RapidSecrets { seed, secrets };
        Some(Self { erased: erased?, secrets, empty: hash_bytes(&(), &secrets), keys: PhantomData })
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) fn of_key(&self, key: &K) -> u64 {
        // SAFETY: the function was made for `K`, or for `K` with longer lifetimes. `SharedKey`
        // promises that the same `StableKey` holds whatever the lifetimes.
        unsafe { (self.erased.0)(std::ptr::from_ref(&key).cast(), &self.secrets) ^ self.empty }
    }

    /// For what stands in for a request's key when it has none.
    #[cfg(feature = "tower")]
    pub(crate) fn of_other(&self, other: impl std::hash::Hash) -> u64 {
        !super::portable::hash_with(self.secrets, other)
    }
}

#[inline(always)]
fn hash_block(bytes: &[u8], secrets: &RapidSecrets) -> u64 {
    rapidhash_v3_inline::<true, true, false>(bytes, secrets)
}

#[inline(always)]
fn hash_bytes<K: StableKey + ?Sized>(key: &K, secrets: &RapidSecrets) -> u64 {
    // Most keys come as one short piece, which need not be copied.
    let (mut hash, mut pieces) = (0, 0);
    key.write_key(&mut |bytes| match (pieces, bytes.len()) {
        (0, ..=BLOCK) => (hash, pieces) = (hash_block(bytes, secrets), 1),
        _ => pieces = 2,
    });
    if pieces == 1 { hash } else { hash_pieces(&key, *secrets) }
}

#[inline(never)]
fn hash_pieces(key: &dyn StableKey, mut secrets: RapidSecrets) -> u64 {
    let (mut block, mut filled) = ([0; BLOCK], 0);
    key.write_key(&mut |mut bytes| {
        while !bytes.is_empty() {
            if filled == BLOCK {
                (secrets.seed, filled) = (hash_block(&block, &secrets), 0);
            }
            let (taken, rest) = bytes.split_at(bytes.len().min(BLOCK - filled));
            block[filled..][..taken.len()].copy_from_slice(taken);
            (bytes, filled) = (rest, filled + taken.len());
        }
    });
    hash_block(&block[..filled], &secrets)
}
