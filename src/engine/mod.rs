//! One limiter over hashed keys. The keyed, direct and tiered limiters each wrap an [`Engine`].
//!
//! A call names a [`Key`], which leads to a [`Plan`]. A key has one *count* for each shape of policy:
//! a word in a table, or a log. The word's slot has the id of the plan that last converted it.
//!
//! - **P1.** A plan is believed only if the version is the same before and after it was read. The
//!   version rises before any plan or record is rewritten, and again when a change is in force.
//! - **P2.** A call that finds another id converts the usage and charges it in one CAS.
//! - **P3.** A call gives a slot a new id only while it is counted as writing, and after it has found
//!   the version unchanged. An id is freed once no write is under way and a pass has then found it
//!   in no slot.
//! - **P4.** A word with the account flag changes only under its account's lock, and keeps its slot.
//!   A shared file has no such flag: see `shared`.

mod account;
mod block;
mod change;
mod check;
mod decide;
mod default_plan;
#[cfg(feature = "tiers")]
mod directory;
mod key;
#[cfg(all(test, not(dripgate_loom)))]
mod lock_freedom;
mod logged;
mod plan;
mod record;
mod refund;
mod registry;
mod reset;
#[cfg(feature = "save")]
pub(crate) mod save_history;
#[cfg(feature = "save")]
mod saving;
#[cfg(feature = "shared")]
mod shared;
mod shortcuts;
mod stats;
pub(crate) mod wait_queue;
mod watermark;
mod word;

use std::time::Duration;

use once_cell::race::OnceBox;

use crate::clock::{Clock, nanos};
use crate::error::Error;
use crate::policy::Policy;
use crate::store::table::{Id, Size, WhenFull};
use crate::store::{Blocks, NO_TIER, Owner, Pool, PoolSettings, Store, at_least_one};
use crate::sync::{AtomicU64, Mutex, Ordering, fence};
use account::Accounts;
pub(crate) use account::WaitStatus;
pub(crate) use change::Usage;
pub(crate) use decide::Call;
use default_plan::DefaultPlan;
#[cfg(feature = "tiers")]
pub(crate) use directory::{Listing, PER_KEY_TIER, TierChange, TierSettings};
pub(crate) use key::{Choice, Key};
use plan::LivePlan;
pub(crate) use plan::Plan;
pub(crate) use record::{Admitted, ChargeRecord};
use registry::{PlanSettings, Registry};
#[cfg(feature = "save")]
pub(crate) use saving::Merged;
#[cfg(feature = "shared")]
pub(crate) use shared::Sharing;
pub use stats::Stats;
pub(crate) use wait_queue::new_ticket;
pub(crate) use watermark::Watermark;

/// Everything about a limiter that stays as it was built.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub name: Box<str>,
    pub pool: PoolSettings,
    pub when_full: WhenFull,
    /// As the pool's if there is none.
    pub max_blocks: Option<usize>,
    pub block_when_limited: Duration,
    /// False if its owner keeps the blocks, as a Redis limiter does.
    pub keeps_blocks: bool,
    pub clock: Option<Clock>,
    #[cfg(feature = "shared")]
    pub sharing: Option<Sharing>,
}

impl Settings {
    pub(crate) fn new(size: Size) -> Self {
        Self {
            name: "default".into(),
            pool: PoolSettings { size, max_log_entries: None },
            when_full: WhenFull::default(),
            max_blocks: None,
            block_when_limited: Duration::ZERO,
            keeps_blocks: true,
            clock: None,
            #[cfg(feature = "shared")]
            sharing: None,
        }
    }

    /// For the limiter's own policy, which is tier 0, or for one that comes with a call.
    #[inline]
    fn owner(&self, tier: u32) -> Owner {
        Owner { tier, is_separate: false, evicts: self.when_full == WhenFull::EvictLeastUsed }
    }

    fn of_plan(&self, policy: Policy, tier: u32) -> PlanSettings {
        let (owner, block_when_limited) = (self.owner(tier), nanos(self.block_when_limited));
        PlanSettings { policy, owner, namespace: 0, pool: 0, block_when_limited }
    }
}

/// The bit of `Engine::slow_path_flags` that says that the limiter has blocks.
const HAS_BLOCKS: u64 = 1;
/// The next 31 bits count the accounts that their slots do not show, as in a shared file.
const ONE_LOCAL_ACCOUNT: u64 = 2;
/// The rest counts the accounts that only time will close.
const ONE_EXPIRING: u64 = 1 << 32;

/// In this order, all that a check reads lies well past the engine's reference count.
#[repr(C)]
pub(crate) struct Engine {
    /// Held while a policy changes. It has the ids that changes have retired and not yet freed.
    changes: Mutex<Vec<Id>>,
    settings: Settings,
    registry: Registry,
    watermark: Watermark,
    #[cfg(feature = "shared")]
    shared: Option<Box<shared::Shared>>,
    #[cfg(feature = "save")]
    pub saves: std::sync::Mutex<save_history::History>,
    /// Allocated for the first waiter or receipt.
    accounts: OnceBox<Accounts>,
    blocks: Blocks,
    own: LivePlan,
    default_plan: DefaultPlan,
    version: AtomicU64,
    /// Zero unless a check has more to do than decide.
    slow_path_flags: AtomicU64,
    clock: Clock,
    #[cfg(feature = "tiers")]
    directory: Option<Box<directory::Directory>>,
    store: Store,
}

impl Engine {
    /// Fails if a size is zero or the table cannot be allocated.
    pub(crate) fn new(policy: Policy, settings: Settings) -> Result<Self, Error> {
        Self::build(policy, settings, false)
    }

    fn build(policy: Policy, mut settings: Settings, has_tiers: bool) -> Result<Self, Error> {
        settings.pool.validate()?;
        at_least_one("max_blocks", settings.max_blocks)?;
        #[cfg(feature = "shared")]
        let shared = shared::Shared::open(&mut settings, &policy)?.map(Box::new);
        let clock = settings.clock.take().unwrap_or_default();
        let blocks = settings.max_blocks.map_or(settings.pool, |it| PoolSettings::new(Some(it)));
        let own = settings.of_plan(policy, 0);
        let plan = own.plan(clock.now(), &clock);
        let engine = Self {
            changes: Mutex::default(),
            registry: Registry::new(&plan),
            watermark: Watermark::default(),
            #[cfg(feature = "shared")]
            shared: None,
            #[cfg(feature = "save")]
            saves: Default::default(),
            accounts: OnceBox::new(),
            blocks: Blocks(Pool::new(blocks, 0)),
            #[cfg(feature = "tiers")]
            directory: None,
            own: LivePlan::default(),
            default_plan: DefaultPlan::default(),
            version: AtomicU64::new(1),
            slow_path_flags: AtomicU64::new(0),
            clock,
            store: Store::new(Pool::new(settings.pool, 0), has_tiers),
            settings,
        };
        #[cfg(feature = "shared")]
        let engine = engine.attached_to(shared)?;
        engine.store.first.label.set(engine.name(), None, "keys");
        engine.blocks.0.label.set(engine.name(), None, "blocks");
        engine.prepare(own)?;
        engine.own.set(&engine.registry.add_live(own, plan, &engine.clock));
        engine.publish_own_policy(&engine.own);
        engine.renew_default_plan();
        // Another process can block a key at any time.
        if plan.block_when_limited > 0 || engine.is_shared() {
            engine.enable_blocks()?;
        }
        Ok(engine)
    }

    /// Allocates all that a plan needs, so that changing to it cannot fail.
    fn prepare(&self, plan: PlanSettings) -> Result<(), Error> {
        #[cfg(feature = "shared")]
        self.share_plan(plan)?;
        let pool = plan.policy.algorithm().fits_a_word().then(|| self.store.pool(plan.pool));
        pool.map_or(Ok(()), |pool| pool.table_or_allocate().map(drop))
    }

    /// Whether its counts are in a file that other processes use.
    #[inline]
    fn is_shared(&self) -> bool {
        #[cfg(feature = "shared")]
        return self.shared.is_some();
        #[cfg(not(feature = "shared"))]
        false
    }

    /// Whether the key has an account that its slot does not show.
    #[inline]
    fn has_local_account(&self, _hash: u64) -> bool {
        #[cfg(feature = "shared")]
        if let Some(shared) = &self.shared {
            return shared.has_account(_hash);
        }
        false
    }

    /// Notes the policy of keys that have no other, for those who open a shared file without one.
    fn publish_own_policy(&self, _live: &LivePlan) {
        #[cfg(feature = "shared")]
        if let Some(shared) = &self.shared {
            shared.set_own_policy(_live.cell().head().id());
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.settings.name
    }

    /// The limiter's own setting.
    #[cfg(feature = "tiers")]
    pub(crate) fn block_when_limited(&self) -> Duration {
        self.settings.block_when_limited
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    #[inline]
    fn version(&self) -> u64 {
        // Acquire: shows the plans that this version put in force.
        self.version.load(Ordering::Acquire)
    }

    /// Whether all that was loaded since `version` belongs to it (P1).
    #[inline]
    fn is_current(&self, version: u64) -> bool {
        // Acquire: if a load saw a rewritten plan, the load below sees a newer version.
        fence(Ordering::Acquire);
        self.version.load(Ordering::Relaxed) == version
    }

    /// Ends every call's trust in the plan that it has read.
    fn next_version(&self) {
        // SeqCst, with the fence: what follows stays behind it (P1), and either a writer sees it or
        // a later look at the counters sees that writer (P3).
        self.version.fetch_add(1, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn slow_path_flags(&self) -> u64 {
        // Acquire: shows the table of blocks.
        self.slow_path_flags.load(Ordering::Acquire)
    }

    /// The owner of a policy that comes with a call.
    #[inline]
    fn owner_of_calls(&self) -> Owner {
        self.settings.owner(NO_TIER)
    }
}
