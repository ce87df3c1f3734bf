//! One shard's logs, and the queue by which it cleans itself.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashTable;

use super::Budget;
use crate::algorithm::Rule;
use crate::algorithm::log::{Expired, Log};

/// As many as a key can choose from in the lock-free table.
const EVICTION_CANDIDATES: usize = 16;
/// Chance alone often leaves a log this small mostly idle, so only cleaning shrinks it.
const SMALL_LOG: usize = 64;

/// One key's log.
pub(crate) struct Keyed {
    hash: u64,
    /// Tells this log from earlier ones of the same key, for refunds and the queue.
    id: u64,
    /// Its capacity is drawn from the budget.
    log: Log,
}

impl Keyed {
    fn has_spare_entry(&self) -> bool {
        self.log.len() < self.log.capacity()
    }

    #[inline]
    pub(crate) fn log(&self) -> &Log {
        &self.log
    }

    /// Drops the `expired` entries and logs a call. `None` if the budget has no room.
    #[inline(always)]
    pub(crate) fn record(
        &mut self,
        expired: Expired,
        (rule, now, cost): (&Rule, u64, u64),
        budget: &Budget,
    ) -> Option<Logged<'_>> {
        self.log.forget(expired);
        if self.log.capacity() > SMALL_LOG {
            self.shrink(budget);
        }
        let fits = self.has_spare_entry() || !self.log.needs_entry(now, cost);
        (fits || self.grow(rule, budget)).then_some(())?;
        Some(Logged { id: self.id, time: self.log.record(now, cost), log: &self.log })
    }

    /// Returns memory once three quarters of it are idle.
    #[inline(always)]
    fn shrink(&mut self, budget: &Budget) {
        let (kept, drawn) = (2 * self.log.len() + 2, self.log.capacity());
        if 2 * kept <= drawn && self.log.resize(kept) {
            budget.give_back(drawn - kept);
        }
    }

    /// Doubles the log's memory, as far as the budget and the policy's count call for.
    #[cold]
    fn grow(&mut self, rule: &Rule, budget: &Budget) -> bool {
        let useful = usize::try_from(rule.capacity).unwrap_or(usize::MAX);
        let drawn = self.log.capacity();
        let wanted = match useful.checked_sub(drawn) {
            Some(short @ 1..) => short.min(drawn.max(2)),
            _ => drawn,
        };
        let taken = budget.take(wanted);
        let grown = taken > 0 && self.log.resize(drawn + taken);
        if !grown {
            budget.give_back(taken);
        }
        grown
    }
}

/// Where a call was logged.
pub(crate) struct Logged<'a> {
    pub id: u64,
    pub time: u64,
    /// With nothing expired left in it.
    pub log: &'a Log,
}

#[derive(Default)]
pub(crate) struct Shard {
    logs: HashTable<Keyed>,
    /// For every log, (a time not after its latest call, hash, id), oldest first. A log that is
    /// still in use when its item comes due is queued again, so ordinary calls never touch this.
    due: BinaryHeap<Reverse<(u64, u64, u64)>>,
    /// The latest time at which a call has looked at these logs.
    pub used_at: u64,
    era: u64,
    last_id: u64,
    eviction_cursor: usize,
}

impl Shard {
    pub(super) fn era(&self) -> u64 {
        self.era
    }

    /// Empties the shard if its logs date from before a replace-and-reset.
    #[inline]
    pub(crate) fn enter_era(&mut self, era: u64, budget: &Budget) {
        if self.era < era {
            budget.give_back(self.logs.iter().map(|keyed| keyed.log.capacity()).sum());
            *self = Self { era, last_id: self.last_id, ..Self::default() };
        }
    }

    #[inline]
    fn keyed(&self, hash: u64) -> Option<&Keyed> {
        self.logs.find(hash, |keyed| keyed.hash == hash)
    }

    #[inline(always)]
    pub(crate) fn keyed_mut(&mut self, hash: u64) -> Option<&mut Keyed> {
        self.logs.find_mut(hash, |keyed| keyed.hash == hash)
    }

    pub(super) fn log(&self, hash: u64) -> Option<&Log> {
        self.keyed(hash).map(|keyed| &keyed.log)
    }

    pub(super) fn keys(&self) -> usize {
        self.logs.len()
    }

    pub(crate) fn keys_in_debt(&self, rule: &Rule, now: u64) -> usize {
        self.logs.iter().filter(|keyed| keyed.log.span(rule, now).used > 0).count()
    }

    pub(super) fn index_bytes(&self) -> usize {
        self.logs.allocation_size() + self.due.capacity() * size_of::<(u64, u64, u64)>()
    }

    pub(super) fn has_spare_entry(&self, hash: u64, rule: &Rule, now: u64) -> bool {
        self.keyed(hash).is_some_and(|keyed| {
            keyed.has_spare_entry() || keyed.log.span(rule, now).expired.first > 0
        })
    }

    #[inline]
    pub(super) fn may_hold_recovered_key(&self, rule: &Rule, now: u64) -> bool {
        self.due.peek().is_some_and(|Reverse((time, ..))| time.saturating_add(rule.scale) <= now)
    }

    /// Gives a new key a log with room for an entry. False if the budget has none.
    pub(super) fn open(&mut self, hash: u64, rule: &Rule, now: u64, budget: &Budget) -> bool {
        let mut keyed = Keyed { hash, id: self.last_id + 1, log: Log::new() };
        let has_room = keyed.grow(rule, budget);
        if has_room {
            self.last_id = keyed.id;
            self.due.push(Reverse((now, hash, keyed.id)));
            self.logs.insert_unique(hash, keyed, |keyed| keyed.hash);
        }
        has_room
    }

    pub(crate) fn refund(&mut self, hash: u64, id: u64, time: u64, cost: u64, budget: &Budget) {
        let Some(keyed) = self.logs.find_mut(hash, |keyed| keyed.hash == hash && keyed.id == id)
        else {
            return;
        };
        let latest = keyed.log.latest();
        keyed.log.refund(time, cost);
        match keyed.log.latest() {
            None => self.remove(hash, budget),
            // The log now recovers sooner than its item may say, so it gets a second, earlier one.
            Some(earlier) if Some(earlier) < latest => {
                self.due.push(Reverse((earlier, hash, id)));
                self.compact_queue();
            }
            Some(_) => {}
        }
    }

    pub(crate) fn remove(&mut self, hash: u64, budget: &Budget) {
        if let Ok(found) = self.logs.find_entry(hash, |keyed| keyed.hash == hash) {
            budget.give_back(found.remove().0.log.capacity());
            self.compact_queue();
        }
    }

    /// Rebuilds the queue once most of its items are spare, which keeps its memory bounded.
    fn compact_queue(&mut self) {
        if self.due.len() > 2 * self.logs.len() + EVICTION_CANDIDATES {
            let item = |keyed: &Keyed| (keyed.log.latest().unwrap_or(0), keyed.hash, keyed.id);
            self.due = self.logs.iter().map(|keyed| Reverse(item(keyed))).collect();
        }
    }

    /// Works through up to `steps` due items, stopping when one frees a key. True if one did.
    #[inline(always)]
    pub(crate) fn clean(&mut self, rule: &Rule, now: u64, steps: usize, budget: &Budget) -> bool {
        for _ in 0..steps {
            if !self.may_hold_recovered_key(rule, now) {
                break;
            } else if self.clean_next(rule, now, budget) {
                return true;
            }
        }
        false
    }

    /// Frees the log of the first item, or else queues it again. True if it freed one.
    #[inline(never)]
    fn clean_next(&mut self, rule: &Rule, now: u64, budget: &Budget) -> bool {
        let Some(Reverse((_, hash, id))) = self.due.pop() else { return false };
        self.used_at = self.used_at.max(now);
        let same = |keyed: &Keyed| keyed.hash == hash && keyed.id == id;
        let Ok(mut found) = self.logs.find_entry(hash, same) else { return false };
        let expired = found.get().log.span(rule, now).expired;
        found.get_mut().log.forget(expired);
        found.get_mut().shrink(budget);
        let latest = found.get().log.latest();
        match latest {
            Some(latest) => self.due.push(Reverse((latest, hash, id))),
            None => budget.give_back(found.remove().0.log.capacity()),
        }
        latest.is_none()
    }

    /// Forgets the least used of the next few keys other than `spared`. False if there is none.
    pub(super) fn evict(&mut self, spared: u64, rule: &Rule, now: u64, budget: &Budget) -> bool {
        let (places, start) = (self.logs.num_buckets(), self.eviction_cursor);
        self.eviction_cursor = (start + 2 * EVICTION_CANDIDATES + 1) % places.max(1);
        let victim = (start..start + places)
            .filter_map(|index| self.logs.get_bucket(index % places))
            .filter(|keyed| keyed.hash != spared)
            .take(EVICTION_CANDIDATES)
            .min_by_key(|keyed| keyed.log.span(rule, now).used)
            .map(|keyed| keyed.hash);
        victim.map(|hash| self.remove(hash, budget)).is_some()
    }
}
