//! Changing a limiter's or a tier's own policy while checks go on.
//!
//! The new plan gets a new id. One pass then converts the words that have the old, each at its own
//! instant, unless a call has converted them first.

use super::plan::{LivePlan, NO_ID, salt_of_shape};
use super::registry::PlanSettings;
use super::wait_queue::Wakeups;
use super::word::{Count, Reading, Stop};
use super::{Engine, Key, Plan};
use crate::error::{Error, ErrorKind};
use crate::policy::Policy;
use crate::store::table::{Change, Id, Table};
use crate::sync::{MutexGuard, unpoisoned};

/// What becomes of the keys' usage when the policy changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Usage {
    Carry,
    Reset,
}

/// The right to change plans, and the ids that have been retired but not yet freed.
pub(crate) struct Changer<'a>(MutexGuard<'a, Vec<Id>>, &'a Engine);

impl Drop for Changer<'_> {
    fn drop(&mut self) {
        self.1.renew_default_plan();
    }
}

impl Engine {
    /// Keeps policies from changing. No check waits for it.
    pub(crate) fn lock_changes(&self) -> Changer<'_> {
        Changer(unpoisoned(self.changes.lock()), self)
    }

    pub(crate) fn change_policy(&self, policy: Policy, usage: Usage) -> Result<(), Error> {
        let (mut changer, current) = (self.lock_changes(), self.policy(Key::own(0)));
        if usage == Usage::Carry && current == policy {
            return Ok(());
        } else if usage == Usage::Carry && current.loses_usage_to(&policy) {
            let message = format!(
                "what keys have used under `{current}` cannot carry over to `{policy}`: the \
                 algorithm and a window's length, billing day and zone must stay the same; \
                 `replace_policy` changes them and resets every key"
            );
            return Err(Error::new(ErrorKind::CannotCarryOver, message));
        }
        self.prepare(self.settings.of_plan(policy, 0))?;
        let (salt, due) = (salt_of_shape(&policy), self.serve_all());
        // Neither the old policy nor the new hands out a fresh limit twice.
        if usage == Usage::Reset {
            self.forget_counts(|plan| plan.salt == salt);
            self.watermark.clear();
        }
        let woken = self.change_plans(
            &mut changer,
            &[(&self.own, self.settings.of_plan(policy, 0))],
            usage,
        );
        if usage == Usage::Reset {
            self.forget_counts(|plan| plan.salt != salt);
        }
        self.publish_own_policy(&self.own);
        let moved = self.reschedule_all();
        // A waker may change the policy itself.
        drop((changer, due, woken, moved));
        Ok(())
    }

    /// Puts new plans in force, and brings the words of the old ones along. Dropping the result wakes
    /// whoever is due.
    pub(super) fn change_plans(
        &self,
        Changer(retired, _): &mut Changer<'_>,
        changes: &[(&LivePlan, PlanSettings)],
        usage: Usage,
    ) -> Wakeups {
        self.next_version();
        for (live, settings) in changes {
            let (old, mut new) =
                (live.cell().load(0), settings.plan(self.clock.now(), &self.clock));
            if old.is_live
                && (old.policy, old.owner, old.pool) == (new.policy, new.owner, new.pool)
                && usage == Usage::Carry
            {
                live.set(&Plan { block_when_limited: new.block_when_limited, ..old });
                continue;
            }
            if old.is_live && old.salt == new.salt && !new.is_bucket() && usage == Usage::Carry {
                // A count never gets fewer bits, or a lower limit would lose what has been used.
                new.params.unit = new.params.unit.max(old.params.unit);
            }
            live.set(&self.registry.add_live(*settings, new, &self.clock));
            retired.extend((old.is_live && old.id > NO_ID).then_some(old.id));
        }
        self.next_version();
        let is_idle = self.store.tables().all(Table::is_idle);
        let woken = self.convert_accounts(usage);
        if !retired.is_empty() && self.convert_words(retired, usage) && is_idle {
            self.registry.free(retired.drain(..));
        }
        woken
    }

    /// True if no word has a `retired` id any more.
    fn convert_words(&self, retired: &[Id], usage: Usage) -> bool {
        let mut is_complete = true;
        let entries = self.store.tables().flat_map(Table::entries);
        for (key, entry) in entries.filter(|(_, entry)| retired.contains(&entry.id)) {
            let Some(record) = self.registry.record(entry.id) else { continue };
            let (old, mut is_converted) = (|| record.load(self.version()), true);
            let hash = key ^ record.salt();
            while let Err(stop) =
                self.update_word(Count::unlocked(&old(), hash), (0, None), &mut |found| {
                    let next =
                        found.is_stored.then(|| self.after_change(found, 0, usage)).flatten();
                    is_converted = next.is_none_or(|next| !retired.contains(&next.plan.id));
                    match next {
                        _ if !retired.contains(&found.plan.id) => Change::None,
                        Some(next) => next.put(next.state),
                        None => Change::Remove,
                    }
                })
            {
                // An account that was opened since may have found the word before this pass did.
                if stop == Stop::HasAccount && self.convert_account(hash, record.salt(), usage)
                    || stop == Stop::Full
                {
                    is_converted = false;
                    break;
                }
            }
            is_complete &= is_converted;
        }
        is_complete
    }

    /// That of the limiter, or of the tier that `plan` is from.
    pub(super) fn live_plan(&self, _plan: &Plan) -> &LivePlan {
        #[cfg(feature = "tiers")]
        if let Some(live) = self.directory.as_ref().and_then(|it| it.live_plan(_plan)) {
            return live;
        }
        &self.own
    }

    /// The plan that has taken the place of `old`, if that was live.
    pub(super) fn successor(&self, old: &Plan) -> Option<Plan> {
        Some(self.live_plan(old).cell().load(self.version()))
            .filter(|new| old.is_live && !new.reads_as(old))
    }

    /// What a change makes of a count. `None` if it is forgotten. The cost that is `waiting` is no
    /// debt yet.
    pub(super) fn after_change(
        &self,
        found: &Reading,
        waiting: u64,
        usage: Usage,
    ) -> Option<Reading> {
        let Some(new) = self.successor(&found.plan) else { return Some(*found) };
        let is_same_shape = new.salt == found.plan.salt;
        // A calendar window's number must outlast its count: see `Watermark`.
        if found.has_recovered() && !found.plan.params.algorithm.is_calendar()
            || usage == Usage::Reset && !is_same_shape
        {
            return None;
        }
        let stays =
            found.plan.policy.keeps_rate_for(found.used().saturating_sub(waiting), &new.policy);
        let permanent = || {
            let owner = crate::store::Owner { evicts: new.owner.evicts, ..found.plan.owner };
            Some(self.plan_of_owner(found.plan.policy, owner, found.plan.pool)).filter(|it| {
                it.id != NO_ID && (it.is_bucket() || it.params.unit >= found.plan.params.unit)
            })
        };
        let next = match is_same_shape {
            true if !stays && new.id != NO_ID => Some(new),
            _ => permanent(),
        };
        Some(next.map_or(*found, |next| found.converted(&next)))
    }
}
