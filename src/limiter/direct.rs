//! One limit with no key.

use std::fmt;
use std::sync::Arc;

use super::Builder;
use super::hasher::Purpose;
use super::operations::{management, operations};
use crate::engine::{Engine, Key};
use crate::error::Error;
use crate::policy::Policy;
use crate::store::table::Size;

/// One limit with no key. Clones are cheap and share their state.
///
/// ```
/// use dripgate::DirectLimiter;
///
/// let global = DirectLimiter::new("100/min".parse()?);
/// assert!(global.check_n(100).is_allowed());
/// assert!(!global.check_n(100).is_allowed());
/// # Ok::<(), dripgate::Error>(())
/// ```
#[derive(Clone)]
pub struct DirectLimiter {
    pub(crate) engine: Arc<Engine>,
}

impl DirectLimiter {
    /// A limiter on the system's clock.
    ///
    /// # Panics
    ///
    /// If memory has run out. [`builder`](Self::builder) returns an error instead.
    pub fn new(policy: Policy) -> Self {
        Self::builder(policy).build().unwrap_or_else(|error| panic!("{error}"))
    }

    /// Starts a limiter with other settings.
    pub fn builder(policy: Policy) -> Builder<Self> {
        Builder::new(policy, Size::few_keys())
    }

    operations!('_);
    management!();

    #[inline(always)]
    pub(crate) fn locate(&self, _: Purpose) -> (&Arc<Engine>, Key) {
        (&self.engine, Key::own(0))
    }
}

impl Builder<DirectLimiter> {
    /// Makes the limiter. Fails if a size is zero.
    pub fn build(self) -> Result<DirectLimiter, Error> {
        Ok(DirectLimiter { engine: Arc::new(Engine::new(self.policy, self.settings)?) })
    }
}

impl fmt::Debug for DirectLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limiter = f.debug_struct("DirectLimiter");
        limiter.field("name", &self.name()).field("policy", &self.policy()).finish_non_exhaustive()
    }
}
