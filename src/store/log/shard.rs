//! One shard's logs, and the queue by which it cleans itself.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use hashbrown::HashTable;

use super::{Budgets, NewLog};
use crate::algorithm::log::{Expired, Log};
use crate::store::{Owner, spread};
use crate::sync::Ordering::Relaxed;

/// Enough to find a light key among them.
const EVICTION_CANDIDATES: usize = 16;
/// Chance alone often leaves a log this small mostly idle, so only cleaning shrinks it.
const SMALL_LOG: usize = 64;
/// Every key has this many entries, even past the cap. With one, a busy key's would never expire.
pub(super) const FEWEST_ENTRIES: usize = 2;

/// One key's log under one period.
pub(crate) struct KeyLog {
    pub key: u64,
    pub period: u64,
    pub owner: Owner,
    /// Its capacity is drawn from this pool's budget.
    pub pool: u32,
    /// While it has, the log stays, and only the holder of the account's lock uses it.
    pub has_account: bool,
    pub log: Log,
}

impl KeyLog {
    /// Drops the `expired` entries, and says whether a call can be recorded in the memory there is.
    #[inline]
    pub(crate) fn is_ready(&mut self, expired: Expired, now: u64) -> bool {
        self.log.forget(expired);
        let is_oversized = self.log.capacity() > SMALL_LOG && self.fitting_size().is_some();
        !is_oversized && self.log.has_room(now)
    }

    /// A smaller size, once three quarters of the memory are idle.
    #[inline]
    fn fitting_size(&self) -> Option<usize> {
        Some(2 * self.log.len() + FEWEST_ENTRIES).filter(|size| 2 * size <= self.log.capacity())
    }

    pub(crate) fn used(&self, now: u64) -> u64 {
        self.log.used(self.log.expired(self.period, now))
    }

    pub(crate) fn recovers_at(&self) -> u64 {
        self.log.latest().map_or(0, |latest| latest.saturating_add(self.period))
    }

    fn size(&self) -> (u32, u32, u64) {
        (self.pool, self.log.capacity() as u32, self.key)
    }
}

#[derive(Default)]
pub(crate) struct LogShard {
    logs: HashTable<KeyLog>,
    /// For every log, a time not after it recovers and its key, soonest first. A log that is still
    /// in use when its item comes due is queued again, so ordinary calls never touch this.
    due: BinaryHeap<Reverse<(u64, u64)>>,
    /// The pool, capacity and key of each log that could spare memory for a smaller one.
    sizes: BTreeSet<(u32, u32, u64)>,
    /// The latest time at which a call has looked at these logs.
    pub used_at: u64,
    pub(super) calls: usize,
    eviction_cursor: usize,
}

impl LogShard {
    #[inline(always)]
    pub(crate) fn find(&mut self, key: u64) -> Option<&mut KeyLog> {
        self.logs.find_mut(spread(key), |it| it.key == key)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut KeyLog> {
        self.logs.iter_mut()
    }

    pub(super) fn bytes(&self) -> usize {
        self.logs.allocation_size()
            + self.due.capacity() * size_of::<(u64, u64)>()
            // A tree's nodes are about half full.
            + self.sizes.len() * 2 * size_of::<(u32, u32, u64)>()
            + self.logs.iter().map(|it| it.log.bytes()).sum::<usize>()
    }

    /// The capacity and key of the pool's largest log, unless all are too small to spare anything.
    pub(super) fn largest(&self, pool: u32) -> Option<(usize, u64)> {
        let mut of_pool = self.sizes.range((pool, 0, 0)..=(pool, u32::MAX, u64::MAX));
        of_pool.next_back().map(|(_, capacity, key)| (*capacity as usize, *key))
    }

    /// Gives a new key a log. `None` if the system has no memory for one.
    pub(super) fn open(&mut self, new: &NewLog, now: u64) -> Option<()> {
        let (&NewLog { key, period, owner, pool, .. }, mut log) = (new, Log::default());
        if self.logs.len() == self.logs.capacity() {
            // By itself, hashbrown would double a table that is full only of removed keys' places.
            let (mut logs, hash) = (HashTable::new(), |it: &KeyLog| spread(it.key));
            logs.try_reserve(self.logs.len() + self.logs.len() / 32 + 1, hash).ok()?;
            self.logs.drain().for_each(|it| _ = logs.insert_unique(hash(&it), it, hash));
            self.logs = logs;
        }
        (self.due.try_reserve(1).is_ok() && log.resize(FEWEST_ENTRIES)).then_some(())?;
        self.due.push(Reverse((now.saturating_add(period), key)));
        let log = KeyLog { key, period, owner, pool, has_account: false, log };
        self.logs.insert_unique(spread(key), log, |it| spread(it.key));
        Some(())
    }

    /// The caller settles with the budget. False if the system has no memory.
    pub(super) fn resize(&mut self, key: u64, entries: usize) -> bool {
        let Some(found) = self.find(key) else { return false };
        let (before, is_resized, after) = (found.size(), found.log.resize(entries), found.size());
        if is_resized {
            self.sizes.remove(&before);
            self.sizes.extend((entries > 2 * FEWEST_ENTRIES).then_some(after));
        }
        is_resized
    }

    fn shrink(&mut self, key: u64, entries: usize, budgets: &Budgets) -> bool {
        let Some((pool, drawn, _)) = self.find(key).map(|it| it.size()) else { return false };
        let budget = budgets.get(pool).filter(|_| self.resize(key, entries));
        budget.inspect(|budget| budget.give_back(drawn as usize - entries)).is_some()
    }

    /// Drops what has expired from the key's log, and gives back the memory that it does not need.
    pub(super) fn trim(&mut self, key: u64, now: u64, budgets: &Budgets) {
        let Some(found) = self.find(key) else { return };
        found.log.forget(found.log.expired(found.period, now));
        if let Some(size) = found.fitting_size() {
            self.shrink(key, size, budgets);
        }
    }

    /// Takes half of the key's memory, making its log coarser if need be.
    pub(super) fn halve(&mut self, key: u64, now: u64, budgets: &Budgets) -> bool {
        self.used_at = self.used_at.max(now);
        let Some(KeyLog { log, period, pool, .. }) = self.find(key) else { return false };
        log.forget(log.expired(*period, now));
        let half = log.capacity().div_ceil(2);
        if let Some(budget) = budgets.get(*pool).filter(|_| log.len() > half) {
            budget.merges.fetch_add(log.coarsen(half - 1, now), Relaxed);
        }
        self.shrink(key, half, budgets)
    }

    /// Has `edit` change the key's log, and frees it if that leaves nothing to keep.
    pub(crate) fn edit(&mut self, key: u64, budgets: &Budgets, edit: impl FnOnce(&mut KeyLog)) {
        let Some(found) = self.find(key) else { return };
        let before = found.recovers_at();
        edit(found);
        match found.recovers_at() {
            0 if found.has_account => {}
            0 => self.remove(key, budgets),
            // The log now recovers sooner than its item may say, so it gets a second, earlier one.
            sooner if sooner < before => {
                self.due.push(Reverse((sooner, key)));
                self.compact_index();
            }
            _ => {}
        }
    }

    fn remove(&mut self, key: u64, budgets: &Budgets) {
        if let Ok(found) = self.logs.find_entry(spread(key), |it| it.key == key) {
            let size @ (pool, entries, _) = found.remove().0.size();
            budgets.get(pool).inspect(|budget| budget.remove_key(entries as usize));
            self.sizes.remove(&size);
            self.compact_index();
        }
    }

    /// Rebuilds the queue and the table once most of either is spare.
    fn compact_index(&mut self) {
        let enough = 2 * self.logs.len() + EVICTION_CANDIDATES;
        if self.due.len() > enough {
            self.due = self.logs.iter().map(|it| Reverse((it.recovers_at(), it.key))).collect();
        }
        if self.logs.num_buckets() > 4 * enough {
            self.logs.shrink_to(2 * self.logs.len(), |it| spread(it.key));
            self.due.shrink_to_fit();
        }
    }

    /// Works through up to `steps` items that are due.
    #[inline(always)]
    pub(super) fn clean(&mut self, now: u64, steps: usize, budgets: &Budgets) {
        for _ in 0..steps {
            match self.due.peek() {
                Some(Reverse((time, _))) if *time <= now => self.clean_next(now, budgets),
                _ => break,
            }
        }
    }

    /// Frees the log of the first item, or else queues it again.
    #[inline(never)]
    fn clean_next(&mut self, now: u64, budgets: &Budgets) {
        let Some(Reverse((_, key))) = self.due.pop() else { return };
        self.used_at = self.used_at.max(now);
        let Some(found) = self.find(key) else { return };
        let again = match found.recovers_at() {
            later if later > now => later,
            _ if found.has_account => now.saturating_add(found.period),
            _ => return self.remove(key, budgets),
        };
        self.due.push(Reverse((again, key)));
        self.trim(key, now, budgets);
    }

    /// Forgets the least used of the pool's next few keys that may be evicted. False if there is none.
    pub(super) fn evict(&mut self, pool: u32, now: u64, budgets: &Budgets) -> bool {
        let (places, start) = (self.logs.num_buckets(), self.eviction_cursor);
        self.eviction_cursor = (start + 2 * EVICTION_CANDIDATES + 1) % places.max(1);
        let victim = (start..start + places)
            .filter_map(|index| self.logs.get_bucket(index % places))
            .filter(|it| it.pool == pool && it.owner.evicts && !it.has_account)
            .take(EVICTION_CANDIDATES)
            .min_by_key(|it| it.used(now))
            .map(|it| it.key);
        victim.map(|key| self.remove(key, budgets)).is_some()
    }
}
