//! Building limiters whose counts are in a file that processes share.

use std::hash::Hash;
use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use super::hasher::{KeyHasher, Purpose};
use super::portable::Saving;
use super::stable_hash::{Erased, StableHash};
use super::{Builder, DirectLimiter, Limiter};
use crate::engine::{Engine, Sharing};
use crate::error::{Error, ErrorKind};
use crate::policy::Policy;
use crate::stable_key::SharedKey;
use crate::sync::key_hasher;

/// How a shared limiter hashes its keys. A save would hash them in another way.
pub(super) fn unless_saveable(
    key_bytes: Option<Erased>,
    saving: &Option<Saving>,
) -> Result<Option<Erased>, Error> {
    if key_bytes.is_some() && saving.is_some() {
        let message = "a shared file outlasts restarts by itself, so leave `saveable` out";
        return Err(Error::new(ErrorKind::InvalidConfig, message));
    }
    Ok(key_bytes)
}

impl<K: SharedKey + ?Sized> Builder<Limiter<K>> {
    /// Keeps the counts and blocks in the file at `path`, which is created if there is none. Every
    /// process on this host that opens it shares them, as threads share a limiter, and they outlast
    /// a crash or a reboot. It needs Linux, on x86-64 or AArch64.
    ///
    /// ```
    /// use dripgate::Limiter;
    ///
    /// # let path = std::env::temp_dir().join(format!("dripgate-{}.table", std::process::id()));
    /// let worker = Limiter::<str>::builder("10/min".parse()?).shared(&path).build()?;
    /// let other_worker = Limiter::<str>::builder("10/min".parse()?).shared(&path).build()?;
    /// assert!(worker.check_n("alice", 10).is_allowed());
    /// assert!(!other_worker.check("alice").is_allowed());
    /// # std::fs::remove_file(path)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// One file is one limiter: give each limit a file of its own. Processes may have different
    /// policies, and each call is decided under its own, as by [`under`](Limiter::under).
    ///
    /// `build` fails for a sliding log, and for a file that is not a whole shared table, which it
    /// leaves as it is.
    pub fn shared(mut self, path: impl AsRef<Path>) -> Self {
        self.settings.sharing = Some(Sharing::at(path.as_ref()));
        self.key_bytes = Some(Erased::new::<K>());
        self
    }
}

impl Builder<DirectLimiter> {
    /// Keeps the count in a file that processes share, as a keyed limiter's builder does. There it
    /// is the count of the empty key.
    pub fn shared(mut self, path: impl AsRef<Path>) -> Self {
        self.settings.sharing = Some(Sharing::at(path.as_ref()));
        self
    }
}

impl<K: SharedKey + Hash + ?Sized> Limiter<K> {
    /// Opens a [shared file](Builder::shared) that exists, for a tool that looks at a running
    /// server's limits or lifts them. Its policy is the one that a limiter on the file was last
    /// given, or that limiter's default tier's. If there has been none with a count, it is `blocked`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let (erased, engine) = (Erased::new::<K>(), Arc::new(Engine::open(path.as_ref().into())?));
        #[allow(unsafe_code)]
        // SAFETY: it was made for `K` just above.
        let stable = unsafe { StableHash::new(Some(erased), &engine) };
        let hasher = KeyHasher { plain: key_hasher(), portable: None };
        Ok(Self { engine, hasher, stable, keys: PhantomData })
    }

    /// What the key has used under each shape of policy, with the policy that last charged it there.
    /// One that came with a call stands for all of its rate and shape, so its burst or its window's
    /// count may be another call's. It is public only for the `dripgate` command, which shows neither.
    #[doc(hidden)]
    pub fn usage(&self, key: &K) -> Vec<(Policy, u64)> {
        self.engine.usage(self.locate(key, Purpose::Read).1)
    }
}
