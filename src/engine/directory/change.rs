//! Defining tiers and listing keys, while calls go on.

use super::{Directory, LISTED_POOL, Listing, Records, TierSettings};
use crate::algorithm::Request;
use crate::engine::change::{Changer, Usage};
use crate::engine::decide::Effect;
use crate::engine::wait_queue::Wakeups;
use crate::engine::{Call, Choice, Engine, Key};
use crate::error::Error;
use crate::store::table::{Size, Table};
use crate::sync::{Ordering, unpoisoned};

/// A change of tiers that is under way. Dropping it wakes the waiters that are due, so it must
/// outlive any lock that a waker could need.
pub(crate) struct TierChange<'a> {
    engine: &'a Engine,
    directory: &'a Directory,
    /// Before the wakers, so that it is released first.
    changer: Changer<'a>,
    wakeups: Vec<Wakeups>,
    /// The pool of each tier that has been prepared.
    pools: Vec<u32>,
}

impl Engine {
    /// `None` if it has no tiers.
    pub(crate) fn change_tiers(&self) -> Option<TierChange<'_>> {
        let (directory, changer) = (self.directory.as_deref()?, self.lock_changes());
        Some(TierChange {
            engine: self,
            directory,
            changer,
            wakeups: Vec::new(),
            pools: Vec::new(),
        })
    }
}

impl TierChange<'_> {
    /// Allocates all that these tiers and `listed` keys need. It changes nothing that a call can see.
    pub(crate) fn prepare(
        &mut self,
        tiers: &[TierSettings<'_>],
        listed: usize,
    ) -> Result<(), Error> {
        let (engine, mut records) = (self.engine, unpoisoned(self.directory.records.lock()));
        let kept = |tier: &TierSettings<'_>| {
            let pool = records.tiers.get(tier.name).and_then(|(_, pool)| *pool);
            pool.filter(|pool| engine.store.pool(*pool).settings == tier.pool)
        };
        let kept: Vec<_> = tiers.iter().map(kept).collect();
        let mut taken: Vec<_> = records.tiers.values_mut().filter_map(|(_, pool)| *pool).collect();
        for (tier, kept) in tiers.iter().zip(kept) {
            let mut prepare = || {
                tier.pool.validate()?;
                let (index, pool) = self.place_tier(&mut records, tier, kept, &taken)?;
                tier.plans(index, pool)
                    .into_iter()
                    .take(1 + usize::from(engine.is_shared()))
                    .try_for_each(|plan| engine.prepare(plan))?;
                Ok(pool)
            };
            let pool =
                prepare().map_err(|error: Error| error.of(format!("tier {:?}", tier.name)))?;
            engine.store.pool(pool).label.set(engine.name(), Some(tier.name), "keys");
            taken.push(pool);
            self.pools.push(pool);
            if tier.block_when_limited > 0 {
                engine.enable_blocks()?;
            }
        }
        if listed > 0 {
            let allocate = || Table::new(Size::new(None)).map(Box::new);
            self.directory.listed.get_or_try_init(allocate)?.reserve(listed)?;
            let counts = engine.store.pool(LISTED_POOL).table_or_allocate()?;
            // Whoever sizes a tier wants no call to allocate.
            if tiers.iter().any(|tier| tier.pool.size.max_keys.is_some()) {
                counts.reserve(listed)?;
            }
        }
        Ok(())
    }

    /// The tier's index and its pool. In a shared file, both are the same for every process.
    fn place_tier(
        &self,
        records: &mut Records,
        tier: &TierSettings<'_>,
        kept: Option<u32>,
        taken: &[u32],
    ) -> Result<(u32, u32), Error> {
        let store = &self.engine.store;
        #[cfg(feature = "shared")]
        if let Some(file) = self.engine.shared_file() {
            let index = file.add_tier(super::salt_of_text(tier.name))?;
            self.directory.entry_or(records, tier.name, index);
            return Ok((index, store.shared_pool(file, index, tier.pool)?));
        }
        let pool = kept.unwrap_or_else(|| store.pool_for_tier(tier.pool, taken));
        Ok((self.directory.entry(records, tier.name).0, pool))
    }

    /// Lets go the waiters that are due, before a change of the tiers themselves.
    pub(crate) fn serve_waiters(&mut self) {
        self.wakeups.push(self.engine.serve_all());
    }

    /// Sends the waiters where they belong after such a change.
    pub(crate) fn reschedule_waiters(&mut self) {
        self.wakeups.push(self.engine.reschedule_all());
    }

    /// Puts the tiers that were [prepared](Self::prepare) in force.
    pub(crate) fn define(&mut self, tiers: &[TierSettings<'_>]) {
        let (directory, mut changes) = (self.directory, Vec::new());
        let mut records = unpoisoned(directory.records.lock());
        records.tiers.values_mut().for_each(|(_, pool)| *pool = None);
        for (tier, &pool) in tiers.iter().zip(&self.pools) {
            let entry = directory.entry(&mut records, tier.name);
            entry.1 = Some(pool);
            let plans = directory.tier(entry.0).into_iter().flat_map(|tier| &tier.plans);
            changes.extend(plans.zip(tier.plans(entry.0, pool)));
        }
        self.wakeups.push(self.engine.change_plans(&mut self.changer, &changes, Usage::Carry));
        for tier in tiers {
            directory
                .names
                .put_number(tier.named, directory.entry(&mut records, tier.name).0.into());
        }
        let refuses =
            |index| changes.iter().all(|(_, it)| it.owner.tier != index || !it.owner.evicts);
        for mut shard in
            self.engine.store.logs_in_use().into_iter().flat_map(|logs| logs.each_shard())
        {
            shard
                .iter_mut()
                .for_each(|log| log.owner.evicts = log.owner.evicts && !refuses(log.owner.tier));
        }
    }

    pub(crate) fn set_default(&mut self, name: &str) {
        let index = self.directory.index_of(name);
        // A call that found its key unlisted before this change must not take the new default (D2).
        self.engine.next_version();
        // Release: pairs with `choose`.
        self.directory.default.store(index.into(), Ordering::Release);
        if let Some(tier) = self.directory.tier(index) {
            self.engine.publish_own_policy(&tier.plans[0]);
        }
    }

    /// For a tier that no key is listed in any more. The usage that was charged under it stays.
    pub(crate) fn remove_name(&mut self, named: u64) {
        self.directory.names.remove(named);
    }

    /// Lists or unlists one key, in constant time. It has no `key` if none has been hashed yet.
    pub(crate) fn list(
        &mut self,
        listed_as: u64,
        key: Option<Key>,
        listing: Option<Listing<'_>>,
        protects: bool,
    ) {
        let (engine, directory) = (self.engine, self.directory);
        let Some(listed) = directory.listed.get() else { return };
        let mut records = unpoisoned(directory.records.lock());
        let number = listing.map(|listing| match listing {
            Listing::Tier(name) => 2 * u64::from(directory.entry(&mut records, name).0),
            Listing::Policy(policy) => {
                let index = records.free_policies.pop().inspect(|_| engine.next_version());
                let index = index.unwrap_or(records.policies_used);
                records.policies_used = records.policies_used.max(index + 1);
                for (cell, word) in directory
                    .policies
                    .get_or_allocate(index)
                    .into_iter()
                    .flatten()
                    .zip(policy.to_words())
                {
                    cell.store(word, Ordering::Relaxed);
                }
                // So that the key's first check finds it, and takes no lock.
                engine.plan(Key::new(0, Choice::Policy(policy)));
                2 * u64::from(index) + 1
            }
        });
        let old = listed.number(listed_as);
        let change = || match number {
            Some(number) => listed.put_number(listed_as, number),
            None => listed.remove(listed_as),
        };
        match key {
            Some(key) => {
                let wakeups = engine.around_waiters(key.hash, change);
                self.wakeups.extend(wakeups.into_iter().filter(|it| !it.is_empty()));
                // As a refused call would: an upgrade need not wait for the key's next call.
                let convert = Call::with(Effect::Convert, Request::check(0));
                engine.decide_by_policy(key, convert, || engine.plan(key));
                if protects && !engine.plan(key).owner.evicts {
                    engine.protect(key.hash);
                }
            }
            None => change(),
        }
        records.free_policies.extend(old.filter(|old| old % 2 == 1).map(|old| (old / 2) as u32));
    }
}
