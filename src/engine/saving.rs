//! What a save reads from an engine, and puts back, while checks go on.

use super::account::Account;
use super::wait_queue::Wakeups;
use super::word::{Count, Stop};
use super::{Engine, Key, Plan, Watermark};
use crate::algorithm::standing::{DEBT_FRACTION, Merge, SavedUsage, units_of};
use crate::algorithm::{WordGauge, with_gauge};
use crate::policy::Policy;
use crate::store::log::NewLog;
use crate::store::table::{Change, Table};
use crate::store::{NO_TIER, Owner};

/// What became of usage that was brought to an engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Merged {
    Stored,
    /// None of it counts any more.
    Recovered,
    NoRoom,
}

/// The debt that a bucket's word holds for the account's waiters.
fn waiting_debt(account: &Account) -> u128 {
    (account.waiting_cost().clamp(0, u64::MAX.into()) as u128) << DEBT_FRACTION
}

impl Engine {
    /// Each blocked key's hash, and the time from `now` until its block ends.
    pub(crate) fn blocks_left(&self, now: u64) -> Vec<(u64, u64)> {
        let blocks = self.blocks.table().into_iter().flat_map(Table::entries);
        blocks.filter(|(_, end)| end.word > now).map(|(hash, end)| (hash, end.word - now)).collect()
    }

    /// The calendar window that a new key counts in.
    pub(crate) fn first_window(&self, plan: &Plan, now: u64) -> u64 {
        plan.params.window_of(self.watermark.new_state(&plan.params, now), now)
    }

    pub(crate) fn raise_watermark(&self, plan: &Plan, window: u64) {
        if Watermark::is_believable(window, &plan.params, self.clock.now()) {
            self.watermark.raise_to(window, &plan.params);
        }
    }

    /// The plan that a count's owner has now, if it is the limiter or a tier.
    pub(crate) fn plan_of_its_owner(&self, plan: &Plan) -> Option<Plan> {
        Some(self.live_plan(plan).cell().load(self.version()))
            .filter(|_| plan.owner.tier != NO_TIER)
    }

    pub(crate) fn capacity_of(&self, plan: &Plan) -> usize {
        self.store.pool(plan.pool).settings.size.capacity()
    }

    /// What the count has used. Its waiters have used nothing yet. The caller keeps policies from
    /// changing.
    pub(crate) fn standing(&self, hash: u64, plan: &Plan) -> SavedUsage {
        let read = |count: Count<'_>| match plan.is_log() {
            true => self.with_log(count, |log, at| SavedUsage {
                at,
                debt: 0,
                counts: log.counts(plan.params.scale, at),
            }),
            false => self
                .read_word(count)
                .map(|it| it.plan.params.standing(if it.is_stored { it.state } else { 0 }, it.now)),
        };
        let locked = |plan: &Plan, account: &mut Account, _: &mut Wakeups| {
            let standing = read(account.count(plan))?;
            Ok(SavedUsage { debt: standing.debt.saturating_sub(waiting_debt(account)), ..standing })
        };
        self.on_count((hash, || Plan { version: self.version(), ..*plan }), read, locked)
            .unwrap_or_default()
    }

    /// Raises the count to `arriving`, and evicts no other. The caller keeps policies from changing,
    /// and reschedules the waiters after the last key.
    pub(crate) fn restore_count(&self, hash: u64, plan: &Plan, arriving: &SavedUsage) -> Merged {
        let merge = |count: Count<'_>, waiting| match plan.is_log() {
            true => self.merge_into_log(count, plan.owner, arriving),
            false => self.merge_into_word(count, waiting, arriving),
        };
        let locked = |sparing: &Plan, account: &mut Account, _: &mut Wakeups| {
            let merged = merge(account.count(sparing), waiting_debt(account))?;
            // The save may count the calls of open receipts, so their refunds must leave that much.
            let kept = match plan.is_bucket() {
                true => units_of(arriving.debt, account.plan().params.unit),
                false => arriving.used(&plan.params, self.clock.now()),
            };
            account.keep(kept, merged == Merged::Stored);
            Ok(merged)
        };
        let sparing = || Plan {
            version: self.version(),
            owner: Owner { evicts: false, ..plan.owner },
            ..*plan
        };
        self.on_count((hash, sparing), |count| merge(count, 0), locked).unwrap_or(Merged::NoRoom)
    }

    fn merge_into_word(
        &self,
        count: Count<'_>,
        waiting: u128,
        arriving: &SavedUsage,
    ) -> Result<Merged, Stop> {
        let mut merged = Merged::Recovered;
        self.update_word(count, (1, None), &mut |found| {
            let is_wider =
                !found.plan.is_bucket() && count.plan.params.unit > found.plan.params.unit;
            let converts = count.account.is_none() && (is_wider || found.has_recovered());
            let held = if converts { found.converted(count.plan) } else { *found };
            let (params, now) = (&held.plan.params, held.now);
            let state = params.state_of(arriving);
            if with_gauge!(params, state, now, |gauge| gauge.weight()) == 0 {
                merged = Merged::Recovered;
                return Change::None;
            }
            merged = Merged::Stored;
            let mut arriving = params.standing(state, now);
            arriving.debt =
                arriving.debt.saturating_add(if held.plan.is_bucket() { waiting } else { 0 });
            match held.is_stored {
                true => held.put(
                    params.state_of(&arriving.merged(params.standing(held.state, now), Merge::Max)),
                ),
                false => held.put(state),
            }
        })?;
        Ok(merged)
    }

    fn merge_into_log(
        &self,
        count: Count<'_>,
        owner: Owner,
        arriving: &SavedUsage,
    ) -> Result<Merged, Stop> {
        let (logs, new): (_, NewLog) = (self.store.logs(), self.new_log(count.plan, count.hash));
        let (mut shard, now) = self.lock_log(new.key, None);
        let (arriving, mut held) = (arriving.later(&count.plan.params, now), SavedUsage::default());
        if arriving.is_new() {
            return Ok(Merged::Recovered);
        } else if let Some(found) = shard.find(new.key) {
            (count.account.is_some() || !found.has_account)
                .then_some(())
                .ok_or(Stop::HasAccount)?;
            // Written anew in place, so that its receipts still find it.
            held.counts = found.log.counts(new.period, now);
            found.log.clear();
        }
        for (time, cost) in arriving.merged(held, Merge::Max).counts {
            let found = logs.make_room(&mut shard, &new, time).ok_or(Stop::Full)?;
            found.log.record(time, cost);
            found.owner = owner;
        }
        Ok(Merged::Stored)
    }

    /// The plan of a policy that came with a call.
    pub(crate) fn plan_of_call(&self, policy: Policy) -> Plan {
        self.plan(Key::new(0, super::Choice::Policy(policy)))
    }
}
