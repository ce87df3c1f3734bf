//! The sliding log: the cost admitted in `(now - period, now]`.
//!
//! Entries hold a running total, so the cost between any two is a subtraction and every question
//! is a binary search.

use super::ring::Ring;
use super::{Gauge, Rule};

/// Above any policy's count, so that clamping an entry to it changes no decision.
const MAX_ENTRY_COST: u64 = 1 << 62;
/// In steady traffic, no more entries than this expire between two calls.
const NEAR: usize = 4;

#[derive(Clone, Copy, Default)]
pub(crate) struct Entry {
    time: u64,
    /// The cost of this entry and all before it. It wraps; only differences mean anything.
    total: u64,
}

/// One key's admitted calls, oldest first.
pub(crate) struct Log {
    entries: Ring<Entry>,
    /// The running total before the first entry.
    dropped: u64,
    /// A copy of the last entry. In an empty log, it has expired or is at time zero.
    newest: Entry,
}

impl Log {
    pub(crate) const fn new() -> Self {
        Self { entries: Ring::new(), dropped: 0, newest: Entry { time: 0, total: 0 } }
    }

    /// The part of the log that counts at `now`.
    #[inline(always)]
    pub(crate) fn span(&self, rule: &Rule, now: u64) -> Span<'_> {
        let now = now.max(self.newest.time);
        let (mut first, mut before) = (0, self.dropped);
        // Times are under 2^63 and periods under 2^59.
        let has_expired = |entry: &Entry| entry.time + rule.scale <= now;
        while let Some(entry) = self.entries.get(first).filter(has_expired) {
            (first, before) = (first + 1, entry.total);
            if first == NEAR {
                first = self.bisect(first, has_expired);
                before = self.total_before(first);
                break;
            }
        }
        self.span_from(first, before, rule)
    }

    /// The span of a log that has just forgotten all that has expired.
    #[inline(always)]
    pub(crate) fn unexpired(&self, rule: &Rule) -> Span<'_> {
        self.span_from(0, self.dropped, rule)
    }

    #[inline(always)]
    fn span_from(&self, first: usize, before: u64, rule: &Rule) -> Span<'_> {
        let (expired, used) = (Expired { first, before }, self.newest.total.wrapping_sub(before));
        Span { log: self, period: rule.scale, capacity: rule.capacity, expired, used }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The entries that there is memory for.
    #[inline(always)]
    pub(crate) fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    #[inline(always)]
    pub(crate) fn latest(&self) -> Option<u64> {
        (self.len() > 0).then_some(self.newest.time)
    }

    /// Keeps memory for `entries`, which is at least the length. False if memory ran out.
    pub(crate) fn resize(&mut self, entries: usize) -> bool {
        self.entries.resize(entries)
    }

    #[inline(always)]
    pub(crate) fn forget(&mut self, Expired { first, before }: Expired) {
        self.dropped = before;
        self.entries.drop_front(first);
    }

    /// Whether recording `cost` at `now` takes a new entry. Calls at one instant share one.
    #[inline(always)]
    pub(crate) fn needs_entry(&self, now: u64, cost: u64) -> bool {
        self.newest.time < now
            || self.len() == 0
            || self.cost_of(self.len() - 1).saturating_add(cost) > MAX_ENTRY_COST
    }

    /// Records a call, for which there is memory if it needs an entry. Returns the time it is filed
    /// under, which never runs backwards.
    #[inline(always)]
    pub(crate) fn record(&mut self, now: u64, cost: u64) -> u64 {
        if !self.needs_entry(now, cost) {
            self.entries.drop_back();
        }
        let total = self.newest.total.wrapping_add(cost.min(MAX_ENTRY_COST));
        self.newest = Entry { time: now.max(self.newest.time), total };
        self.entries.push(self.newest);
        // Keeps differences from wrapping. What is left still exceeds any count, and outlives
        // what is dropped.
        while total.wrapping_sub(self.dropped) > 2 * MAX_ENTRY_COST {
            self.forget(Expired { first: 1, before: self.total_before(1) });
        }
        self.newest.time
    }

    /// Takes `cost` back out of the entry filed under `time`. Visits only the entries since.
    pub(crate) fn refund(&mut self, time: u64, cost: u64) {
        let index = self.bisect(0, |entry| entry.time < time);
        if self.entries.get(index).is_none_or(|entry| entry.time != time) {
            return;
        }
        let held = self.cost_of(index);
        let emptied = usize::from(cost >= held);
        for index in index..self.len() {
            if let Some(Entry { time, total }) = self.entries.get(index + emptied) {
                self.entries.set(index, Entry { time, total: total.wrapping_sub(cost.min(held)) });
            }
        }
        if emptied > 0 {
            self.entries.drop_back();
        }
        let last = self.entries.get(self.len().wrapping_sub(1));
        self.newest = last.unwrap_or(Entry { time: 0, total: self.dropped });
    }

    #[inline(always)]
    fn total_before(&self, index: usize) -> u64 {
        self.entries.get(index.wrapping_sub(1)).map_or(self.dropped, |entry| entry.total)
    }

    fn cost_of(&self, index: usize) -> u64 {
        self.total_before(index + 1).wrapping_sub(self.total_before(index))
    }

    /// The first index from `low` at which `passed` is false. That is usually near, so the search
    /// gallops there before it halves.
    #[inline(never)]
    fn bisect(&self, mut low: usize, passed: impl Fn(&Entry) -> bool) -> usize {
        let passed = |index| self.entries.get(index).is_some_and(|entry| passed(&entry));
        let mut high = low;
        while passed(high) {
            (low, high) = (high + 1, 2 * high + 1);
        }
        while low < high {
            let middle = low.midpoint(high);
            if passed(middle) { low = middle + 1 } else { high = middle }
        }
        low
    }
}

/// The front of a log that no longer counts.
#[derive(Clone, Copy)]
pub(crate) struct Expired {
    /// The first entry that does count.
    pub first: usize,
    /// The running total before that entry.
    before: u64,
}

/// The entries of a log that count at one instant.
pub(crate) struct Span<'a> {
    log: &'a Log,
    period: u64,
    capacity: u64,
    pub expired: Expired,
    pub used: u64,
}

impl Gauge for Span<'_> {
    #[inline(always)]
    fn capacity(&self) -> u64 {
        self.capacity
    }

    #[inline(always)]
    fn fits(&self, cost: u64) -> bool {
        self.used <= self.capacity - cost
    }

    #[inline(always)]
    fn remaining(&self) -> u64 {
        self.capacity.saturating_sub(self.used)
    }

    #[inline(always)]
    fn room_at(&self, cost: u64) -> Option<u64> {
        let excess = self.used.saturating_sub(self.capacity - cost);
        let Expired { first, before } = self.expired;
        let frees_too_little = |entry: &Entry| entry.total.wrapping_sub(before) < excess;
        let mut entry = self.log.entries.get(first)?;
        if frees_too_little(&entry) {
            entry = self.log.entries.get(self.log.bisect(first, frees_too_little))?;
        }
        Some(entry.time.saturating_add(self.period))
    }

    #[inline(always)]
    fn recovered_at(&self) -> Option<u64> {
        Some(self.log.latest().map_or(0, |latest| latest.saturating_add(self.period)))
    }
}
