//! Where sliding logs live: hashbrown shards behind short locks, under one cap on memory.

mod shard;

use std::sync::atomic::AtomicUsize;

use crossbeam_utils::CachePadded;

use crate::algorithm::Rule;
use crate::algorithm::log::Entry;
use crate::sync::{Mutex, MutexGuard, Ordering, unpoisoned};
use crate::table::{Counters, WhenFull};
pub(crate) use shard::{Keyed, Logged, Shard};

/// Large enough that a quarter more, the slack below, is eight standard deviations.
const KEYS_PER_SHARD: usize = 1024;
const MOST_SHARDS: usize = 256;

/// The entries that all logs together may still allocate.
pub(crate) struct Budget {
    total: usize,
    /// Relaxed throughout: it guards no other memory.
    left: AtomicUsize,
}

impl Budget {
    /// Takes up to `wanted` entries, and says how many.
    fn take(&self, wanted: usize) -> usize {
        let take = |left: usize| (left > 0).then(|| left.saturating_sub(wanted));
        let before = self.left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        before.map_or(0, |left| left.min(wanted))
    }

    fn give_back(&self, entries: usize) {
        self.left.fetch_add(entries, Ordering::Relaxed);
    }

    fn left(&self) -> usize {
        self.left.load(Ordering::Relaxed)
    }
}

pub(crate) struct LogStore {
    shards: Box<[CachePadded<Mutex<Shard>>]>,
    pub budget: Budget,
    pub counters: Counters,
    keys_per_shard: usize,
    when_full: WhenFull,
}

impl LogStore {
    pub(crate) fn new(max_keys: usize, max_entries: usize, when_full: WhenFull) -> Self {
        let shards = (max_keys / KEYS_PER_SHARD).clamp(1, MOST_SHARDS);
        let share = max_keys.div_ceil(shards);
        Self {
            shards: (0..shards).map(|_| CachePadded::new(Mutex::new(Shard::default()))).collect(),
            budget: Budget { total: max_entries, left: AtomicUsize::new(max_entries) },
            counters: Counters::default(),
            keys_per_shard: if shards == 1 { share } else { share + share / 4 },
            when_full,
        }
    }

    /// Locks the key's shard.
    #[inline(always)]
    pub(crate) fn lock(&self, hash: u64) -> MutexGuard<'_, Shard> {
        // hashbrown uses a hash's lowest and highest bits, so the shard takes the middle ones.
        let index = (usize::from((hash >> 32) as u16) * self.shards.len()) >> 16;
        unpoisoned(self.shards[index].lock())
    }

    /// Locks each shard in turn.
    pub(crate) fn each_shard(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.shards.iter().map(|shard| unpoisoned(shard.lock()))
    }

    /// Whether [`make_room`](Self::make_room) could succeed, judged without changing anything.
    pub(crate) fn has_room(&self, shard: &Shard, hash: u64, rule: &Rule, now: u64) -> bool {
        let place = shard.log(hash).is_some() || shard.keys() < self.keys_per_shard;
        let memory = || {
            self.budget.left() > 0
                || shard.has_spare_entry(hash, rule, now)
                || self.others(shard.era()).any(|other| other.may_hold_recovered_key(rule, now))
        };
        self.when_full == WhenFull::EvictLeastUsed
            || place && memory()
            || shard.may_hold_recovered_key(rule, now)
    }

    /// Logs a call of a key that has no log yet, or no memory for the entry. `None` if no room can
    /// be made.
    #[inline(never)]
    pub(crate) fn record_with_room_made<'a>(
        &self,
        shard: &'a mut Shard,
        hash: u64,
        charge @ (rule, now, _): (&Rule, u64, u64),
    ) -> Option<Logged<'a>> {
        loop {
            if shard.log(hash).is_none()
                && shard.keys() < self.keys_per_shard
                && shard.open(hash, rule, now, &self.budget)
            {
                Counters::bump(&self.counters.claims);
            }
            let record = |keyed: &mut Keyed| {
                let expired = keyed.log().span(rule, now).expired;
                keyed.record(expired, charge, &self.budget).map(|logged| (logged.id, logged.time))
            };
            if let Some((id, time)) = shard.keyed_mut(hash).and_then(record) {
                return Some(Logged { id, time, log: shard.log(hash)? });
            } else if !self.make_room(shard, hash, rule, now) {
                Counters::bump(&self.counters.refusals);
                return None;
            }
        }
    }

    /// Frees what the key needs to log one more call: a place in `shard`, and memory for an
    /// entry. It frees one thing at a time; false if nothing is left to free.
    #[cold]
    fn make_room(&self, shard: &mut Shard, hash: u64, rule: &Rule, now: u64) -> bool {
        let evicts = self.when_full == WhenFull::EvictLeastUsed;
        let evict = |shard: &mut Shard| {
            let evicted = evicts && shard.evict(hash, rule, now, &self.budget);
            evicted.then(|| Counters::bump(&self.counters.early_evictions)).is_some()
        };
        let clean = |shard: &mut Shard| shard.clean(rule, now, usize::MAX, &self.budget);

        if shard.log(hash).is_none() && shard.keys() >= self.keys_per_shard {
            return clean(shard) || evict(shard);
        }
        // Idle shards would hold their memory for ever.
        clean(shard)
            || self.others(shard.era()).any(|mut other| clean(&mut other))
            || evict(shard)
            || self.others(shard.era()).any(|mut other| evict(&mut other))
    }

    /// The shards of `era` that no one has locked. Busy ones are skipped, never waited for.
    fn others(&self, era: u64) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        let unlocked = self.shards.iter().filter_map(|other| other.try_lock().ok());
        unlocked.filter(move |other| other.era() == era)
    }

    pub(crate) fn bytes(&self) -> usize {
        let entries = self.budget.total - self.budget.left();
        size_of_val(&*self.shards)
            + entries * size_of::<Entry>()
            + self.each_shard().map(|shard| shard.index_bytes()).sum::<usize>()
    }
}
