//! The sliding log: the cost admitted in `(now - period, now]`.
//!
//! Entries hold a running total, so the cost between any two is a subtraction and every question
//! is a binary search.

use super::ring::{LogEntry, Ring};
use super::{Gauge, Params};

/// Above any policy's count, so that clamping an entry to it changes no decision.
const MAX_ENTRY_COST: u64 = 1 << 62;
/// In steady traffic, no more entries than this expire between two calls.
const NEAR: usize = 4;

/// One key's admitted calls, oldest first.
#[derive(Default)]
pub(crate) struct Log {
    entries: Ring,
    /// The running total before the first entry.
    dropped: u64,
    /// A copy of the last entry. In an empty log, it has expired or is at time zero.
    newest: LogEntry,
    /// At least the entries that refunds have emptied, which stay until memory is short.
    refunded: u32,
    /// Whether a call can be in a later entry than its own.
    is_coarse: bool,
}

impl Log {
    /// The part of the log that counts at `now`.
    #[inline]
    pub(crate) fn span(&self, params: &Params, now: u64) -> LogGauge<'_> {
        self.span_after(self.expired(params.scale, now), params)
    }

    /// The part that does not.
    #[inline(always)]
    pub(crate) fn expired(&self, period: u64, now: u64) -> Expired {
        let now = now.max(self.newest.time);
        let (mut first, mut before) = (0, self.dropped);
        // Times are under 2^63 and periods under 2^59.
        let has_expired = |entry: &LogEntry| entry.time + period <= now;
        while let Some(entry) = self.entries.get(first).filter(has_expired) {
            (first, before) = (first + 1, entry.total);
            if first == NEAR {
                first = self.bisect(first, has_expired);
                before = self.total_before(first);
                break;
            }
        }
        Expired { first, before }
    }

    #[inline]
    pub(crate) fn used(&self, expired: Expired) -> u64 {
        self.newest.total.wrapping_sub(expired.before)
    }

    /// The cost that counts at `now`, and was filed before `time`.
    pub(crate) fn cost_before(&self, time: u64, period: u64, now: u64) -> u64 {
        let Expired { first, before } = self.expired(period, now);
        self.total_before(self.bisect(first, |entry| entry.time < time)).wrapping_sub(before)
    }

    /// The span of a log that has just forgotten all that has expired.
    #[inline]
    pub(crate) fn unexpired(&self, params: &Params) -> LogGauge<'_> {
        self.span_after(Expired { first: 0, before: self.dropped }, params)
    }

    #[inline]
    fn span_after(&self, expired: Expired, params: &Params) -> LogGauge<'_> {
        let used = self.used(expired);
        LogGauge { log: self, period: params.scale, capacity: params.capacity, expired, used }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The entries that there is memory for.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    #[inline]
    pub(crate) fn latest(&self) -> Option<u64> {
        (self.len() > 0).then_some(self.newest.time)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.entries.bytes()
    }

    /// Keeps memory for `entries`, which is at least the length. False if memory ran out.
    pub(crate) fn resize(&mut self, entries: usize) -> bool {
        self.entries.resize(entries)
    }

    #[inline]
    pub(crate) fn forget(&mut self, Expired { first, before }: Expired) {
        self.dropped = before;
        self.entries.drop_front(first);
    }

    /// Whether a call at `now` takes a new entry. Calls at one instant share one.
    #[inline]
    fn needs_entry(&self, now: u64) -> bool {
        self.newest.time < now || self.len() == 0
    }

    #[inline]
    pub(crate) fn has_room(&self, now: u64) -> bool {
        self.len() < self.capacity() || !self.needs_entry(now)
    }

    /// Records a call, for which there is [room](Self::has_room). Returns the time it is filed under,
    /// which never runs backwards.
    #[inline(always)]
    pub(crate) fn record(&mut self, now: u64, cost: u64) -> u64 {
        let mut room = MAX_ENTRY_COST;
        if !self.needs_entry(now) {
            room -= self.cost_of(self.len() - 1);
            self.entries.drop_back(1);
        }
        let total = self.newest.total.wrapping_add(cost.min(room));
        self.newest = LogEntry { time: now.max(self.newest.time), total };
        self.entries.push(self.newest);
        // Keeps differences from wrapping. What is left still exceeds any count, and outlives
        // what is dropped.
        while total.wrapping_sub(self.dropped) > 2 * MAX_ENTRY_COST {
            self.forget(Expired { first: 1, before: self.total_before(1) });
        }
        self.newest.time
    }

    /// Takes `cost` back out of the call filed under `time`, or the later one that it has been merged
    /// into. What that lacks comes out of the calls before it.
    pub(crate) fn refund(&mut self, time: u64, mut cost: u64) {
        let index = self.bisect(0, |entry| entry.time < time);
        let is_there = self.entries.get(index).is_some_and(|it| it.time == time || self.is_coarse);
        let mut end = index + usize::from(is_there);
        while cost > 0
            && let Some(index) = end.checked_sub(1)
        {
            let held = self.cost_of(index);
            self.entries.lower_from(index, cost.min(held));
            self.refunded = self.refunded.saturating_add((cost >= held).into());
            (cost, end) = (cost.saturating_sub(held), index);
        }
        while self.len() > 0 && self.cost_of(self.len() - 1) == 0 {
            self.entries.drop_back(1);
        }
        self.find_newest();
    }

    /// Keeps its memory.
    pub(crate) fn clear(&mut self) {
        self.entries.drop_back(self.len());
        self.refunded = 0;
        self.find_newest();
    }

    /// Frees the entries that refunds have emptied, if they are worth a pass. True if it freed any.
    pub(crate) fn drop_refunded(&mut self) -> bool {
        if self.refunded as usize > self.len() / 4 {
            self.merge(0);
        }
        self.len() < self.capacity()
    }

    /// Merges neighbours until at most `spans` + 1 entries are left, and returns how many went.
    ///
    /// Time is cut into spans of a power of two, and each span's entries go to the latest of them.
    /// So a call counts for at most one span too long, however often its entry is merged.
    pub(crate) fn coarsen(&mut self, spans: usize, now: u64) -> u64 {
        let oldest = self.entries.get(0).map_or(now, |entry| entry.time);
        let length = (now.max(self.newest.time) - oldest).div_ceil(spans.max(1) as u64);
        self.is_coarse = true;
        self.merge(length.next_power_of_two().ilog2())
    }

    /// [`coarsen`](Self::coarsen)s a full log, for a call at `now` that is recorded next.
    pub(crate) fn coarsen_for_room(&mut self, now: u64) -> u64 {
        let merged = self.coarsen(self.capacity() / 2, now);
        if self.len() < self.capacity() {
            return merged;
        }
        // Only with two entries. The later is in the span of `now`, and so shares the call's.
        self.newest.time = self.newest.time.max(now);
        merged + 1
    }

    /// Merges the entries whose times agree but for `bits` low bits, and drops empty ones.
    fn merge(&mut self, bits: u32) -> u64 {
        let (mut kept, mut merged, mut before) = (0, 0, self.dropped);
        for index in 0..self.len() {
            let Some(LogEntry { time, total }) = self.entries.get(index) else { break };
            let mut cost = total.wrapping_sub(std::mem::replace(&mut before, total));
            let previous = self.entries.get(usize::wrapping_sub(kept, 1));
            if cost == 0 {
                continue;
            } else if previous.is_some_and(|previous| previous.time >> bits == time >> bits) {
                (kept, merged) = (kept - 1, merged + 1);
                cost = (cost + self.cost_of(kept)).min(MAX_ENTRY_COST);
            }
            let total = self.total_before(kept).wrapping_add(cost);
            self.entries.set(kept, LogEntry { time, total });
            kept += 1;
        }
        self.entries.drop_back(self.len() - kept);
        self.refunded = 0;
        self.find_newest();
        merged
    }

    fn find_newest(&mut self) {
        let last = self.entries.get(self.len().wrapping_sub(1));
        self.newest = last.unwrap_or(LogEntry { time: 0, total: self.dropped });
    }

    #[inline]
    fn total_before(&self, index: usize) -> u64 {
        self.entries.get(index.wrapping_sub(1)).map_or(self.dropped, |entry| entry.total)
    }

    fn cost_of(&self, index: usize) -> u64 {
        self.total_before(index + 1).wrapping_sub(self.total_before(index))
    }

    /// The first index from `low` at which `passed` is false. That is usually near, so the search
    /// gallops there before it halves.
    #[inline(never)]
    fn bisect(&self, mut low: usize, passed: impl Fn(&LogEntry) -> bool) -> usize {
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

#[cfg(feature = "save")]
impl Log {
    /// The time and cost of each entry that counts at `now`.
    pub(crate) fn counts(&self, period: u64, now: u64) -> Vec<(u64, u64)> {
        let entry = |index| Some((self.entries.get(index)?.time, self.cost_of(index)));
        let counting = self.expired(period, now).first..self.len();
        counting.filter_map(entry).filter(|(_, cost)| *cost > 0).collect()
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
pub(crate) struct LogGauge<'a> {
    log: &'a Log,
    period: u64,
    capacity: u64,
    pub expired: Expired,
    pub used: u64,
}

impl Gauge for LogGauge<'_> {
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
    fn used(&self) -> u64 {
        self.used
    }

    #[inline(always)]
    fn room_at(&self, cost: u64) -> Option<u64> {
        let excess = self.used.saturating_sub(self.capacity - cost);
        let Expired { first, before } = self.expired;
        let frees_too_little = |entry: &LogEntry| entry.total.wrapping_sub(before) < excess;
        let mut entry = self.log.entries.get(first)?;
        if frees_too_little(&entry) {
            entry = self.log.entries.get(self.log.bisect(first, frees_too_little))?;
        }
        Some(entry.time.saturating_add(self.period))
    }

    #[inline]
    fn recovered_at(&self) -> Option<u64> {
        Some(self.log.latest().map_or(0, |latest| latest.saturating_add(self.period)))
    }
}
