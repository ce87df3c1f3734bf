//! Settings for a tiered limiter that is not built yet.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::state::TieredState;
use super::{TieredLimiter, Tiers};
use crate::clock::Clock;
use crate::engine::{Engine, Settings};
use crate::error::Error;
use crate::limiter::hasher::KeyHasher;
#[cfg(feature = "save")]
use crate::limiter::portable::Saving;
#[cfg(feature = "shared")]
use crate::limiter::stable_hash::{Erased, StableHash};
use crate::store::table::Size;
use crate::sync::key_hasher;

/// Builds a [`TieredLimiter`].
#[must_use = "a builder does nothing until `build`"]
pub struct TieredBuilder<K: ToOwned + ?Sized> {
    config: Tiers<K::Owned>,
    pub(crate) settings: Settings,
    keep_usage: bool,
    #[cfg(feature = "save")]
    saving: Option<Saving>,
    /// For a key, and for its owned form.
    #[cfg(feature = "shared")]
    key_bytes: [Option<Erased>; 2],
}

impl<K: ToOwned<Owned: Hash + Eq + Clone> + ?Sized> TieredBuilder<K> {
    pub(super) fn new(config: Tiers<K::Owned>) -> Self {
        Self {
            config,
            settings: Settings::new(Size::new(None)),
            keep_usage: false,
            #[cfg(feature = "save")]
            saving: None,
            #[cfg(feature = "shared")]
            key_bytes: [None, None],
        }
    }

    /// Reads the time from `clock`, such as a [`ManualClock`](crate::ManualClock).
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.settings.clock = Some(clock.into());
        self
    }

    /// What refusals and metrics call this limiter. The default is `default`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into().into();
        self
    }

    /// See [`Builder::block_when_limited`](crate::Builder::block_when_limited). It holds for per-key
    /// policies, and for each tier that has no [setting of its own](super::Tier::block_when_limited).
    pub fn block_when_limited(mut self, length: Duration) -> Self {
        self.settings.block_when_limited = length;
        self
    }

    /// How many keys may be [blocked](TieredLimiter::block_for) at one time. By default their
    /// table grows.
    pub fn max_blocks(mut self, max_blocks: usize) -> Self {
        self.settings.max_blocks = Some(max_blocks);
        self
    }

    /// Makes what a key has used follow it to another tier even if the tiers say
    /// `keep_usage = false`. Otherwise it does so already.
    pub fn keep_usage(self) -> Self {
        Self { keep_usage: true, ..self }
    }

    /// Allocates every tier's table. Fails on a name that is no tier's, or as
    /// [`Builder::build`](crate::Builder::build) does.
    pub fn build(self) -> Result<TieredLimiter<K>, Error> {
        #[cfg(feature = "shared")]
        let [borrowed, owned] =
            self.key_bytes.map(|it| crate::limiter::shared::unless_saveable(it, &self.saving));
        #[cfg(feature = "shared")]
        let (borrowed, owned) = (borrowed?, owned?);
        let hasher = KeyHasher {
            plain: key_hasher(),
            #[cfg(feature = "save")]
            portable: self.saving.map(Saving::build).transpose()?,
        };
        let engine = Engine::with_tiers(self.settings)?;
        #[cfg(feature = "shared")]
        #[allow(unsafe_code)]
        // SAFETY: `shared` made them for this builder's `K` and `K::Owned`.
        let (stable, owned) =
            unsafe { (StableHash::new(borrowed, &engine), StableHash::new(owned, &engine)) };
        let state = TieredState::new(
            engine,
            hasher,
            #[cfg(feature = "shared")]
            owned,
            self.keep_usage,
            self.config,
        )?;
        Ok(TieredLimiter {
            state: Arc::new(state),
            #[cfg(feature = "shared")]
            stable,
        })
    }
}

#[cfg(feature = "shared")]
impl<K: ToOwned<Owned: crate::SharedKey> + crate::SharedKey + ?Sized> TieredBuilder<K> {
    /// See [`Builder::shared`](crate::Builder::shared). The file has the usage and the blocks. The
    /// tiers stay each process's own, and tiers of one name are one tier.
    pub fn shared(mut self, path: impl AsRef<std::path::Path>) -> Self {
        self.settings.sharing = Some(crate::engine::Sharing::at(path.as_ref()));
        Self { key_bytes: [Some(Erased::new::<K>()), Some(Erased::new::<K::Owned>())], ..self }
    }
}

#[cfg(feature = "save")]
impl<K: ToOwned + Hash + ?Sized> TieredBuilder<K> {
    /// See [`Builder::saveable`](crate::Builder::saveable).
    pub fn saveable(self, example_key: &K) -> Self {
        Self { saving: Some(Saving::new(example_key, None)), ..self }
    }

    /// See [`Builder::saveable_with_secret`](crate::Builder::saveable_with_secret).
    pub fn saveable_with_secret(self, example_key: &K, secret: &[u8]) -> Self {
        Self { saving: Some(Saving::new(example_key, Some(secret))), ..self }
    }
}

impl<K: ToOwned + ?Sized> fmt::Debug for TieredBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TieredBuilder")
            .field("name", &self.settings.name)
            .field("tiers", &self.config)
            .finish()
    }
}
