//! The sliding log: the cost admitted in `(now - period, now]`.
//!
//! Entries hold a running total, so the cost between any two is a subtraction and every question
//! is a binary search.

use std::collections::VecDeque;

use super::{Gauge, Rule};

/// Above any policy's count, so that clamping an entry to it changes no decision.
const MAX_ENTRY_COST: u64 = 1 << 62;

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    time: u64,
    /// The cost of this entry and all before it. It wraps; only differences mean anything.
    total: u64,
}

/// One key's admitted calls, oldest first.
pub(crate) struct Log {
    entries: VecDeque<Entry>,
    /// The running total before the first entry.
    dropped: u64,
}

impl Log {
    pub(crate) const fn new() -> Self {
        Self { entries: VecDeque::new(), dropped: 0 }
    }

    /// The part of the log that counts at `now`.
    #[inline]
    pub(crate) fn span(&self, rule: &Rule, now: u64) -> Span<'_> {
        let now = self.latest().map_or(now, |latest| latest.max(now));
        let first = self.search(0, |entry| entry.time.saturating_add(rule.scale) <= now);
        let before = self.total_before(first);
        let used = self.total_before(self.entries.len()).wrapping_sub(before);
        Span { log: self, period: rule.scale, capacity: rule.capacity, first, before, used }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(crate) fn latest(&self) -> Option<u64> {
        self.entries.back().map(|entry| entry.time)
    }

    /// Keeps memory for `entries`, which is at least the length. False if memory ran out.
    pub(crate) fn resize(&mut self, entries: usize) -> bool {
        self.entries.shrink_to(entries);
        self.entries.try_reserve_exact(entries.saturating_sub(self.entries.len())).is_ok()
    }

    /// Forgets the oldest `count` entries.
    #[inline]
    pub(crate) fn forget(&mut self, count: usize) {
        if count > 0 {
            self.dropped = self.total_before(count);
            self.entries.drain(..count.min(self.entries.len()));
        }
    }

    /// Whether recording `cost` at `now` takes a new entry. Calls at one instant share one.
    #[inline]
    pub(crate) fn needs_entry(&self, now: u64, cost: u64) -> bool {
        self.latest().is_none_or(|latest| latest < now)
            || self.cost_of(self.entries.len() - 1).saturating_add(cost) > MAX_ENTRY_COST
    }

    /// Records a call and returns the time it is filed under, which never runs backwards.
    #[inline]
    pub(crate) fn record(&mut self, now: u64, cost: u64) -> u64 {
        let time = self.latest().map_or(now, |latest| latest.max(now));
        let total = self.total_before(self.entries.len()).wrapping_add(cost.min(MAX_ENTRY_COST));
        if !self.needs_entry(now, cost) {
            self.entries.pop_back();
        }
        self.entries.push_back(Entry { time, total });
        // Keeps differences from wrapping. What is left still exceeds any count, and outlives
        // what is dropped.
        while total.wrapping_sub(self.dropped) > 2 * MAX_ENTRY_COST {
            self.forget(1);
        }
        time
    }

    /// Takes `cost` back out of the entry filed under `time`. Visits only the entries since.
    pub(crate) fn refund(&mut self, time: u64, cost: u64) {
        let index = self.entries.partition_point(|entry| entry.time < time);
        if self.entries.get(index).is_none_or(|entry| entry.time != time) {
            return;
        }
        let held = self.cost_of(index);
        for entry in self.entries.range_mut(index..) {
            entry.total = entry.total.wrapping_sub(cost.min(held));
        }
        if cost >= held {
            self.entries.remove(index);
        }
    }

    #[inline]
    fn total_before(&self, index: usize) -> u64 {
        self.entries.get(index.wrapping_sub(1)).map_or(self.dropped, |entry| entry.total)
    }

    #[inline]
    fn cost_of(&self, index: usize) -> u64 {
        self.total_before(index + 1).wrapping_sub(self.total_before(index))
    }

    /// The first index from `from` at which `passed` is false. In steady traffic that is one of
    /// the first two, so they are tried before the binary search.
    #[inline]
    fn search(&self, from: usize, passed: impl Fn(&Entry) -> bool) -> usize {
        let passed = |index| self.entries.get(index).is_some_and(&passed);
        if let Some(near) = (from..from + 2).find(|&index| !passed(index)) {
            return near;
        }
        let (mut low, mut high) = (from + 2, self.entries.len());
        while low < high {
            let middle = low.midpoint(high);
            if passed(middle) { low = middle + 1 } else { high = middle }
        }
        low
    }
}

/// The entries of a log that count at one instant.
pub(crate) struct Span<'a> {
    log: &'a Log,
    period: u64,
    capacity: u64,
    /// How many entries have expired.
    pub first: usize,
    before: u64,
    pub used: u64,
}

impl Gauge for Span<'_> {
    #[inline]
    fn capacity(&self) -> u64 {
        self.capacity
    }

    #[inline]
    fn fits(&self, cost: u64) -> bool {
        self.used <= self.capacity - cost
    }

    #[inline]
    fn remaining(&self) -> u64 {
        self.capacity.saturating_sub(self.used)
    }

    #[inline]
    fn room_at(&self, cost: u64) -> Option<u64> {
        let excess = self.used.saturating_sub(self.capacity - cost);
        let index =
            self.log.search(self.first, |entry| entry.total.wrapping_sub(self.before) < excess);
        self.log.entries.get(index).map(|entry| entry.time.saturating_add(self.period))
    }

    #[inline]
    fn recovered_at(&self) -> Option<u64> {
        Some(self.log.latest().map_or(0, |latest| latest.saturating_add(self.period)))
    }
}
