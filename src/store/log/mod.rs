//! Where sliding logs live: hashbrown shards behind short locks, under a cap on each pool's memory.
//!
//! At the cap on entries no key is forgotten or turned away. A log that needs memory takes it from
//! recovered keys, then from a log more than twice its size, and failing that gets coarser.

mod budget;
mod shard;

use std::sync::atomic::AtomicUsize;

use crossbeam_utils::CachePadded;

use super::table::Size;
use super::{Owner, PoolSettings, shard_of};
use crate::sync::Ordering::Relaxed;
use crate::sync::{Mutex, MutexGuard, unpoisoned};
use crate::trace::TableLabel;
pub(crate) use budget::{Budget, Budgets};
use shard::FEWEST_ENTRIES;
pub(crate) use shard::{KeyLog, LogShard};

const KEYS_PER_SHARD: usize = 1024;
/// A million keys then fill their hash tables well, and an empty store stays small.
const MOST_SHARDS: usize = 40;
/// Due logs looked at per admitted call: more than one, so that cleaning outruns new keys.
const CLEANING_STEPS: usize = 2;
/// Nanoseconds by which that lags. Under a short period it would otherwise keep visiting busy keys.
const CLEANING_DELAY: u64 = 100_000_000;
/// After this many calls a shard does as much cleaning for another, which may get no calls itself.
const CALLS_PER_VISIT: usize = 64;

/// The log that a key gets if it has none.
#[derive(Clone, Copy)]
pub(crate) struct NewLog {
    pub key: u64,
    pub period: u64,
    /// The most entries that the policy has a use for.
    pub count: u64,
    pub owner: Owner,
    pub pool: u32,
    pub settings: PoolSettings,
}

pub(crate) struct LogStore {
    shards: Box<[CachePadded<Mutex<LogShard>>]>,
    pub budgets: Budgets,
    label: TableLabel,
    /// After a search of all shards has found no memory, as many searches are skipped, which makes
    /// their cost constant. Relaxed: it is only a hint.
    searches_to_skip: AtomicUsize,
}

impl LogStore {
    pub(super) fn new(size: &Size, label: TableLabel) -> Self {
        let keys = if size.is_for_few_keys() { 0 } else { size.capacity() };
        let shards = 0..(keys / KEYS_PER_SHARD).clamp(1, MOST_SHARDS);
        Self {
            shards: shards.map(|_| CachePadded::new(Mutex::new(LogShard::default()))).collect(),
            budgets: Budgets::default(),
            label,
            searches_to_skip: AtomicUsize::new(0),
        }
    }

    /// Locks the key's shard.
    #[inline(always)]
    pub(crate) fn lock(&self, key: u64) -> MutexGuard<'_, LogShard> {
        unpoisoned(self.shards[shard_of(key, self.shards.len())].lock())
    }

    /// Locks each shard in turn.
    pub(crate) fn each_shard(&self) -> impl Iterator<Item = MutexGuard<'_, LogShard>> {
        self.shards.iter().map(|shard| unpoisoned(shard.lock()))
    }

    /// Runs `work` on `held` and then on each shard that is not locked, until it returns true. It
    /// waits for no lock, so two callers cannot wait for each other.
    fn any_shard(&self, held: &mut LogShard, mut work: impl FnMut(&mut LogShard) -> bool) -> bool {
        work(held) || self.shards.iter().any(|it| it.try_lock().is_ok_and(|mut it| work(&mut it)))
    }

    /// Whether a new key can be given a log. It frees recovered keys' if it must, but evicts none.
    pub(crate) fn has_place(&self, shard: &mut LogShard, new: &NewLog, now: u64) -> bool {
        new.owner.evicts || self.has_free_place(shard, new, now)
    }

    fn has_free_place(&self, shard: &mut LogShard, new: &NewLog, now: u64) -> bool {
        self.budgets.get(new.pool).is_none_or(|budget| {
            let is_freed = |shard: &mut LogShard| {
                shard.clean(now, usize::MAX, &self.budgets);
                budget.has_place()
            };
            budget.has_place() || self.any_shard(shard, is_freed)
        })
    }

    /// The key's log, with room for a call. `None` if it is new and there is no place.
    #[inline(never)]
    pub(crate) fn make_room<'a>(
        &self,
        shard: &'a mut LogShard,
        new: &NewLog,
        now: u64,
    ) -> Option<&'a mut KeyLog> {
        let key = new.key;
        if shard.find(key).is_none() {
            self.open(shard, new, now)?;
        }
        shard.trim(key, now, &self.budgets);
        let KeyLog { log, pool, .. } = shard.find(key)?;
        if !log.has_room(now) && !log.drop_refunded() {
            let (drawn, budget) = (log.capacity(), (*pool, self.budgets.get(*pool)?));
            if self.grow(shard, (new, drawn), budget, now).is_none() {
                budget.1.merges.fetch_add(shard.find(key)?.log.coarsen_for_room(now), Relaxed);
            }
        }
        shard.find(key)
    }

    fn open(&self, shard: &mut LogShard, new: &NewLog, now: u64) -> Option<()> {
        let budget = self.budgets.get_or_open(new.pool, new.settings)?;
        if !self.has_free_place(shard, new, now) {
            let evict = |shard: &mut LogShard| shard.evict(new.pool, now, &self.budgets);
            (new.owner.evicts && self.any_shard(shard, evict)).then_some(())?;
            budget.evictions.fetch_add(1, Relaxed);
            self.label.evicted();
        }
        self.reclaim(shard, (FEWEST_ENTRIES, FEWEST_ENTRIES), (new.pool, budget), now);
        shard.open(new, now).map(|()| budget.add_key(FEWEST_ENTRIES))
    }

    /// Doubles a log's memory, as far as the budget and the policy's count call for.
    fn grow(
        &self,
        shard: &mut LogShard,
        (new, drawn): (&NewLog, usize),
        (pool, budget): (u32, &Budget),
        now: u64,
    ) -> Option<()> {
        let useful = usize::try_from(new.count).unwrap_or(usize::MAX);
        let most = if useful > drawn { drawn.min(useful - drawn) } else { drawn };
        // A copy of the whole log is not worth a few entries more.
        let least = most.min(drawn.div_ceil(8));
        self.reclaim(shard, (drawn, least), (pool, budget), now);
        let more = budget.draw(least, most)?;
        if !shard.resize(new.key, drawn + more) {
            budget.give_back(more);
            return None;
        }
        Some(())
    }

    /// Tries to bring the budget up to `wanted` entries, for a log of `size` in `held`.
    fn reclaim(
        &self,
        held: &mut LogShard,
        (size, wanted): (usize, usize),
        (pool, budget): (u32, &Budget),
        now: u64,
    ) {
        let (skips, count_down) = (&self.searches_to_skip, |left: usize| left.checked_sub(1));
        if budget.has(wanted) || skips.fetch_update(Relaxed, Relaxed, count_down).is_ok() {
            return;
        }
        loop {
            let mut largest = None;
            if self.any_shard(held, |shard| {
                shard.clean(now, usize::MAX, &self.budgets);
                largest = largest.max(shard.largest(pool));
                budget.has(wanted)
            }) {
                return;
            }
            let halve = |(_, key)| self.any_shard(held, |it| it.halve(key, now, &self.budgets));
            if !largest.filter(|(capacity, _)| *capacity > 2 * size).is_some_and(halve) {
                return skips.store(self.shards.len() - 1, Relaxed);
            }
        }
    }

    /// Does an admitted call's share of freeing recovered keys.
    #[inline(always)]
    pub(crate) fn clean_after_call(&self, shard: &mut LogShard, now: u64) {
        let now = now.saturating_sub(CLEANING_DELAY);
        shard.clean(now, CLEANING_STEPS, &self.budgets);
        shard.calls = shard.calls.wrapping_add(1);
        if shard.calls.is_multiple_of(CALLS_PER_VISIT) {
            self.clean_another(shard, now);
        }
    }

    #[cold]
    fn clean_another(&self, shard: &LogShard, now: u64) {
        let index = shard.calls / CALLS_PER_VISIT % self.shards.len();
        if let Ok(mut other) = self.shards[index].try_lock() {
            other.clean(now, CALLS_PER_VISIT * CLEANING_STEPS, &self.budgets);
        }
    }

    /// Frees every recovered key, and returns the memory that is left.
    pub(crate) fn clean_all(&self, now: u64) -> usize {
        let bytes = |mut shard: MutexGuard<'_, LogShard>| {
            shard.clean(now, usize::MAX, &self.budgets);
            shard.bytes()
        };
        size_of::<Self>() + size_of_val(&*self.shards) + self.each_shard().map(bytes).sum::<usize>()
    }
}
