//! One limit over hashed keys: the protocol over a store, its terms and a clock. Every public
//! limiter is a thin face on an [`Engine`].

mod account;
mod block;
mod change;
mod check;
mod credit;
mod decide;
mod floor;
#[cfg(all(test, not(dripgate_loom)))]
mod lock_freedom;
mod logged;
mod newcomer;
mod record;
mod refund;
#[cfg(feature = "save")]
mod saving;
#[cfg(any(feature = "tiers", feature = "save"))]
mod standing;
mod stats;
mod terms;
mod timing;
#[cfg(feature = "tiers")]
mod trail;

use std::sync::Arc;

use once_cell::race::OnceBox;

use crate::clock::Clock;
use crate::error::Error;
use crate::policy::{Algorithm, Policy};
use crate::store::{Blocks, Scope, Store, StoreSettings};
use crate::sync::AtomicU64;
use account::Accounts;
pub(crate) use account::{WaitStatus, new_ticket};
pub(crate) use change::Usage;
pub(crate) use decide::Call;
pub(crate) use floor::Floor;
pub(crate) use record::{Admitted, ChargeRecord};
pub use stats::Stats;
use terms::{Changes, LiveTerms, View};
pub(crate) use timing::BatchTime;
#[cfg(feature = "tiers")]
pub(crate) use trail::Trails;
#[cfg(feature = "save")]
pub(crate) use {saving::Stay, standing::Merged};

/// Everything about a limiter that stays as it was built.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub name: Box<str>,
    /// Whether that is the name of a tier, and not of a limiter.
    pub is_tier: bool,
    pub store: StoreSettings,
}

impl Settings {
    pub(crate) fn new(scope: Scope) -> Self {
        Self { name: "default".into(), is_tier: false, store: StoreSettings::new(scope) }
    }
}

/// The parts of an engine that many can share, as the per-key policies of one limiter do.
#[repr(C)]
pub(crate) struct Environment {
    settings: Settings,
    changes: Changes,
    blocks: Arc<Blocks>,
    /// In nanoseconds.
    block_when_limited: AtomicU64,
    floor: Floor,
    /// A tiered limiter's.
    #[cfg(feature = "tiers")]
    trails: Option<Arc<Trails>>,
    /// Last, and so not on a cache line with the reference count.
    pub clock: Clock,
}

impl Environment {
    pub(crate) fn new(settings: Settings, clock: Clock) -> Arc<Self> {
        let blocks = Blocks::new(settings.store.max_keys());
        Self::with_blocks(settings, clock, blocks.into())
    }

    pub(crate) fn with_blocks(settings: Settings, clock: Clock, blocks: Arc<Blocks>) -> Arc<Self> {
        Arc::new(Self::unshared(settings, clock, blocks))
    }

    fn unshared(settings: Settings, clock: Clock, blocks: Arc<Blocks>) -> Self {
        Self {
            settings,
            changes: Changes::default(),
            blocks,
            block_when_limited: AtomicU64::default(),
            floor: Floor::default(),
            #[cfg(feature = "tiers")]
            trails: None,
            clock,
        }
    }
}

#[cfg(feature = "tiers")]
impl Environment {
    /// For a tiered limiter's per-key policies.
    pub(crate) fn tiered(
        settings: Settings,
        clock: Clock,
        blocks: Blocks,
        trails: Arc<Trails>,
    ) -> Arc<Self> {
        Arc::new(Self { trails: Some(trails), ..Self::unshared(settings, clock, blocks.into()) })
    }

    /// For a tier of the same limiter, which has the same clock, blocks and trails.
    pub(crate) fn beside(&self, settings: Settings) -> Arc<Self> {
        let unshared = Self::unshared(settings, self.clock.clone(), self.blocks.clone());
        Arc::new(Self { trails: self.trails.clone(), ..unshared })
    }
}

/// In this order, all that a check reads lies a cache line past the engine's reference count.
#[repr(C)]
pub(crate) struct Engine {
    /// Allocated for the first waiter, or the first receipt on a bucket.
    accounts: OnceBox<Accounts>,
    terms: LiveTerms,
    pub store: Store,
    environment: Arc<Environment>,
}

impl Engine {
    /// Fails if a size is zero or the table cannot be allocated.
    pub(crate) fn new(policy: Policy, environment: Arc<Environment>) -> Result<Self, Error> {
        environment.settings.store.validate()?;
        environment.blocks.validate()?;
        let engine = Self::unprepared(policy, environment);
        engine.prepare(&policy)?;
        Ok(engine)
    }

    /// An engine whose table, if it has keys, is still to be [prepared](Self::prepare).
    pub(crate) fn unprepared(policy: Policy, environment: Arc<Environment>) -> Self {
        Self {
            accounts: OnceBox::new(),
            terms: LiveTerms::new(policy, &environment.clock),
            store: Store::new(environment.settings.store.scope),
            environment,
        }
    }

    /// Allocates all that `policy` needs, so that changing to it cannot fail.
    pub(crate) fn prepare(&self, policy: &Policy) -> Result<(), Error> {
        self.store.prepare(policy, &self.settings().store)
    }

    #[inline(always)]
    pub(crate) fn settings(&self) -> &Settings {
        &self.environment.settings
    }

    #[inline(always)]
    pub(crate) fn clock(&self) -> &Clock {
        &self.environment.clock
    }

    /// The terms in force.
    #[inline]
    fn view(&self) -> View {
        self.terms.current(&self.environment.changes, self.clock())
    }

    pub(crate) fn policy(&self) -> Policy {
        self.view().terms.policy
    }

    #[inline]
    pub(crate) fn tier(&self) -> Option<&str> {
        self.settings().is_tier.then_some(&self.settings().name)
    }

    /// False only if the policy is certainly not a leaky bucket.
    #[inline]
    pub(crate) fn may_queue(&self) -> bool {
        let version = self.terms.version();
        !version.is_steady()
            || self.terms.steady_algorithm() == Algorithm::LeakyBucket
            || !self.terms.still(version)
    }
}

/// Without tiers no key moves, so these have only their own engine to correct.
#[cfg(not(feature = "tiers"))]
impl Engine {
    #[inline]
    pub(crate) fn correct_trail(&self, _record: &ChargeRecord, _tokens: u64) {}

    pub(crate) fn lower_trail(&self, _hash: u64, lower: impl Fn(&Self)) {
        lower(self);
    }
}
