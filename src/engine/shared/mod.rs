//! What an engine does differently when its tables are in a file that other processes use.
//!
//! Policy ids come from the file and last as long as it does, so no process has to convert words or
//! wait for another's writes. Accounts stay in the process, and leave no flag in a slot.

mod decrements;
mod gaps;
mod plans;
mod reboot;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::decide::Effect;
use super::plan::NO_ID;
use super::registry::PlanSettings;
use super::word::Count;
use super::{Call, Engine, Key, ONE_LOCAL_ACCOUNT, Plan, Settings, Watermark};
use crate::algorithm::Request;
use crate::clock::{Clock, nanos};
use crate::error::{Error, ErrorKind};
use crate::policy::Policy;
use crate::store::Store;
use crate::store::file::{IfMissing, SharedFile};
use crate::store::table::{Id, KEY_MASK, Size, Table};
use crate::sync::Ordering;
pub(super) use decrements::{DecrementCount, DecrementCounters};
pub(super) use gaps::{Gaps, Span, Timeline};
pub(super) use plans::SharedPlans;

/// Where a builder was told to keep its counts.
#[derive(Clone, Debug)]
pub(crate) struct Sharing {
    pub path: PathBuf,
    pub if_missing: IfMissing,
}

impl Sharing {
    pub(crate) fn at(path: &Path) -> Self {
        Self { path: path.into(), if_missing: IfMissing::Create }
    }
}

pub(super) struct Shared {
    pub file: Arc<SharedFile>,
    pub decrements: DecrementCounters,
    pub gaps: Gaps,
    /// How many accounts each key has in this process. It stands in for the flag of P4.
    accounts: Table,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.file.close();
    }
}

impl Shared {
    /// Opens the file that `settings` name, if any, and gives them its clock unless they have one.
    pub(super) fn open(settings: &mut Settings, policy: &Policy) -> Result<Option<Self>, Error> {
        let Some(Sharing { path, if_missing }) = &settings.sharing else { return Ok(None) };
        plans::must_be_shareable(policy)?;
        if settings.max_blocks.is_some() {
            let message = "a shared file's table of blocks always grows, so leave `max_blocks` out";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        let clock = settings.clock.as_ref();
        let file =
            SharedFile::open(path, *if_missing, |old, new| reboot::recover(old, new, clock))?;
        file.note_time();
        file.flush_growth();
        settings.clock.get_or_insert_with(|| Clock::in_step_with(|| file.now()));
        // All its tables take keys of the same width.
        settings.pool.size = Size::new(settings.pool.size.max_keys);
        let (decrements, accounts) =
            (DecrementCounters::new(file.clone()), Table::new(Size::new(None))?);
        Ok(Some(Self { gaps: Gaps::new(file.clone()), file, decrements, accounts }))
    }

    pub(super) fn set_own_policy(&self, id: Id) {
        if id != NO_ID {
            self.file.set_own_policy(plans::place_of(id));
        }
    }

    #[inline]
    pub(super) fn has_account(&self, hash: u64) -> bool {
        self.accounts.number(hash).is_some_and(|accounts| accounts > 0)
    }
}

impl Engine {
    /// A new engine, with all that other processes must see put in the file if there is one.
    pub(super) fn attached_to(mut self, shared: Option<Box<Shared>>) -> Result<Self, Error> {
        if let Some(Shared { file, .. }) = shared.as_deref() {
            (self.store, self.blocks) = Store::in_file(file, self.settings.pool)?;
            self.registry.shared = Some(SharedPlans::new(
                file.clone(),
                &self.clock,
                nanos(self.settings.block_when_limited),
            ));
            self.watermark = Watermark::in_file(file.clone());
        }
        Ok(Self { shared, ..self })
    }

    pub(crate) fn shared_file(&self) -> Option<&Arc<SharedFile>> {
        self.shared.as_ref().map(|shared| &shared.file)
    }

    pub(crate) fn flush(&self) -> Result<(), Error> {
        self.shared_file().map_or(Ok(()), SharedFile::flush)
    }

    /// Counts an account of the key that opens, or with -1 one that closes.
    pub(super) fn count_account(&self, hash: u64, change: i64) {
        let Some(shared) = &self.shared else { return };
        // Relaxed: a check that misses the account is like one from another process.
        let counted = ONE_LOCAL_ACCOUNT.wrapping_mul(change as u64);
        self.slow_path_flags.fetch_add(counted, Ordering::Relaxed);
        let next = |accounts: u64| Some(accounts.saturating_add_signed(change));
        shared.accounts.update_number(hash, |accounts| accounts == 0, next);
    }

    /// Makes sure that the file has an id for a limiter's or a tier's own policy.
    pub(super) fn share_plan(&self, settings: PlanSettings) -> Result<(), Error> {
        let plans = self.registry.shared.as_ref();
        plans.map_or(Ok(()), |plans| plans.plan(settings, true, &self.clock).map(drop))
    }

    /// The same for a policy that is one key's own.
    #[cfg(feature = "tiers")]
    pub(crate) fn share_policy(&self, policy: Policy) -> Result<(), Error> {
        let settings = self.settings.of_plan(policy, crate::store::NO_TIER);
        let key = Key::new(0, super::Choice::Policy(policy));
        let plans = self.registry.shared.as_ref().filter(|_| self.plan(key).lacks_id());
        plans.map_or(Ok(()), |plans| plans.plan(settings, false, &self.clock).map(drop))
    }

    /// An engine on a file that exists, under the policy that a limiter there was last given.
    pub(crate) fn open(path: PathBuf) -> Result<Self, Error> {
        let sharing = Some(Sharing { path, if_missing: IfMissing::Fail });
        let engine =
            Self::new(Policy::blocked(), Settings { sharing, ..Settings::new(Size::new(None)) })?;
        let own = || {
            let id = plans::id_of(engine.shared_file()?.own_policy()?);
            Some(engine.registry.record(id)?.load(0))
        };
        if let Some(plan) = own() {
            engine.next_version();
            engine.own.set(&plan);
            engine.renew_default_plan();
        }
        Ok(engine)
    }

    /// Each count of the key that is in debt, with the policy that it is in.
    pub(crate) fn usage(&self, key: Key) -> Vec<(Policy, u64)> {
        let used = |plan: Plan| {
            let read = |count: Count<'_>| {
                self.decide_stored(count, Call::with(Effect::Peek, Request::check(0)))
            };
            let plan = || Plan { version: self.version(), ..plan };
            let decided =
                self.on_count((key.hash, plan), read, |plan, account, _| read(account.count(plan)));
            Some((plan().policy, decided.ok()?.decision.used())).filter(|(_, used)| *used > 0)
        };
        self.plans_of_counts(key.hash).into_iter().filter_map(used).collect()
    }

    /// [`forget_count`](Self::forget_count) in a file.
    pub(super) fn forget_shared_count(&self, shared: &Shared, hash: u64, salt: u64) {
        let key = (hash ^ salt) & KEY_MASK;
        let remove = || {
            let _decrement = shared.decrements.begin(key, None);
            self.remove_unless_flagged(key, false);
        };
        let with_account = self.with_open_account(hash, salt, |account, _| {
            remove();
            account.forget_shared_debt();
        });
        with_account.unwrap_or_else(remove);
    }
}
