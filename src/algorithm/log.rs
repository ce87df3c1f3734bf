//! The sliding log: the cost admitted in `(now - period, now]`.
//!
//! Entries hold a running total, so the cost between any two is a subtraction and every question
//! is a binary search.

use std::collections::VecDeque;

use super::{Gauge, Rule};

/// Above any policy's count, so that clamping an entry to it changes no decision.
const MAX_ENTRY_COST: u64 = 1 << 62;
/// In steady traffic, no more entries than this expire between two calls.
const NEAR: usize = 4;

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
    #[inline(always)]
    pub(crate) fn span(&self, rule: &Rule, now: u64) -> Span<'_> {
        let now = self.latest().map_or(now, |latest| latest.max(now));
        // Times are under 2^63 and periods under 2^59.
        self.span_from(self.search(0, |entry| entry.time + rule.scale <= now), rule)
    }

    /// The span of a log that has just forgotten all that has expired.
    #[inline(always)]
    pub(crate) fn unexpired(&self, rule: &Rule) -> Span<'_> {
        self.span_from(0, rule)
    }

    #[inline(always)]
    fn span_from(&self, first: usize, rule: &Rule) -> Span<'_> {
        let before = self.total_before(first);
        let used = self.total_before(self.entries.len()).wrapping_sub(before);
        Span { log: self, period: rule.scale, capacity: rule.capacity, first, before, used }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub(crate) fn latest(&self) -> Option<u64> {
        self.entries.back().map(|entry| entry.time)
    }

    /// Keeps memory for `entries`, which is at least the length. False if memory ran out.
    pub(crate) fn resize(&mut self, entries: usize) -> bool {
        self.entries.shrink_to(entries);
        self.entries.try_reserve_exact(entries.saturating_sub(self.entries.len())).is_ok()
    }

    /// Forgets the oldest `count` entries.
    #[inline(always)]
    pub(crate) fn forget(&mut self, count: usize) {
        self.dropped = self.total_before(count);
        // Setting up a drain costs more than a few pops.
        if count <= NEAR {
            (0..count).for_each(|_| _ = self.entries.pop_front());
        } else {
            self.entries.drain(..count.min(self.entries.len()));
        }
    }

    /// Whether recording `cost` at `now` takes a new entry. Calls at one instant share one.
    #[inline(always)]
    pub(crate) fn needs_entry(&self, now: u64, cost: u64) -> bool {
        self.latest().is_none_or(|latest| latest < now)
            || self.cost_of(self.entries.len() - 1).saturating_add(cost) > MAX_ENTRY_COST
    }

    /// Records a call and returns the time it is filed under, which never runs backwards.
    #[inline(always)]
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

    #[inline(always)]
    fn total_before(&self, index: usize) -> u64 {
        self.entries.get(index.wrapping_sub(1)).map_or(self.dropped, |entry| entry.total)
    }

    #[inline(always)]
    fn cost_of(&self, index: usize) -> u64 {
        self.total_before(index + 1).wrapping_sub(self.total_before(index))
    }

    /// The first index from `from` at which `passed` is false. That is usually near, so the first
    /// few are tried before the binary search.
    #[inline(always)]
    fn search(&self, from: usize, passed: impl Fn(&Entry) -> bool) -> usize {
        let passed = |index| self.entries.get(index).is_some_and(&passed);
        for near in from..from + NEAR {
            if !passed(near) {
                return near;
            }
        }
        let (mut low, mut high) = (from + NEAR, self.entries.len());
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
        let index =
            self.log.search(self.first, |entry| entry.total.wrapping_sub(self.before) < excess);
        self.log.entries.get(index).map(|entry| entry.time.saturating_add(self.period))
    }

    #[inline(always)]
    fn recovered_at(&self) -> Option<u64> {
        Some(self.log.latest().map_or(0, |latest| latest.saturating_add(self.period)))
    }
}
