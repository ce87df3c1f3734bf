//! A key's reserved turns. They cannot move, since their callers sleep alone, so a cancelled one
//! leaves a gap for a later call to take.

use std::collections::{BTreeMap, BTreeSet};

use super::layers::Serial;
use crate::algorithm::bucket::BucketGauge;

/// Names a reservation or a waiter. Later ones have higher numbers.
pub(crate) type Ticket = u64;
/// Between two new tickets. The numbers in between are for reservations that take a gap.
pub(crate) const TICKET_STEP: Ticket = 1 << 14;

/// How many gaps a call tries besides the last, so that small ones cannot make it slow.
const GAPS_TRIED: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct ReservedTurn {
    pub ticket: Ticket,
    /// Where its cost begins among the minted units.
    pub start: i128,
    pub cost: u64,
}

#[derive(Default)]
pub(super) struct Turns {
    by_start: BTreeMap<i128, ReservedTurn>,
    /// The starts of those whose receipts are open.
    pub starts: BTreeMap<Ticket, i128>,
    /// The layers of those that have come, and whose receipts are open.
    pub layers: BTreeMap<Ticket, Serial>,
    /// The starts of the turns that have a gap between them and the turn before.
    after_gaps: BTreeSet<i128>,
    pub total: i128,
    /// No less than the largest cost.
    pub largest: u64,
    gaps_taken: u64,
}

impl Turns {
    pub(super) fn len(&self) -> usize {
        self.by_start.len()
    }

    pub(super) fn first(&self) -> Option<ReservedTurn> {
        self.by_start.values().next().copied()
    }

    /// Where the last turn ends.
    pub(super) fn end(&self, bucket: &BucketGauge) -> Option<i128> {
        self.end_before(i128::MAX, bucket)
    }

    fn end_before(&self, start: i128, bucket: &BucketGauge) -> Option<i128> {
        let (_, turn) = self.by_start.range(..start).next_back()?;
        Some(turn.start + bucket.units(turn.cost))
    }

    /// The first start from `base` on that leaves room for `cost` before a reserved turn.
    pub(super) fn gap_for(&self, base: i128, cost: u64, bucket: &BucketGauge) -> Option<i128> {
        let first = self.first().map(|turn| turn.start);
        let (earliest, last) = (self.after_gaps.iter().take(GAPS_TRIED), self.after_gaps.last());
        first.iter().chain(earliest).chain(last).find_map(|&end| {
            let start = self.end_before(end, bucket).map_or(base, |before| before.max(base));
            (start + bucket.units(cost) <= end).then_some(start)
        })
    }

    /// A ticket for a turn in the gap at `start`, which orders it before the turns behind it.
    pub(super) fn ticket_in_gap(&mut self, start: i128) -> Option<Ticket> {
        let (_, behind) = self.by_start.range(start..).next()?;
        self.gaps_taken += 1;
        Some(
            behind.ticket.next_multiple_of(TICKET_STEP) - TICKET_STEP
                + 1
                + self.gaps_taken % (TICKET_STEP - 1),
        )
    }

    pub(super) fn insert(&mut self, turn: ReservedTurn, bucket: &BucketGauge) {
        self.by_start.insert(turn.start, turn);
        self.total += i128::from(turn.cost);
        self.largest = self.largest.max(turn.cost);
        self.mark_gap_at_or_after(turn.start, bucket);
        self.mark_gap_at_or_after(turn.start + 1, bucket);
    }

    pub(super) fn remove(&mut self, start: i128, bucket: &BucketGauge) -> Option<ReservedTurn> {
        let turn = self.by_start.remove(&start)?;
        self.total -= i128::from(turn.cost);
        self.largest = if self.total == 0 { 0 } else { self.largest };
        self.after_gaps.remove(&start);
        self.mark_gap_at_or_after(start, bucket);
        Some(turn)
    }

    fn mark_gap_at_or_after(&mut self, position: i128, bucket: &BucketGauge) {
        let Some((&start, _)) = self.by_start.range(position..).next() else { return };
        if self.end_before(start, bucket).is_some_and(|end| end + bucket.units(1) <= start) {
            self.after_gaps.insert(start);
        } else {
            self.after_gaps.remove(&start);
        }
    }

    /// Moves every turn to another policy's units.
    pub(super) fn restate(&mut self, locate: impl Fn(i128) -> i128, bucket: &BucketGauge) {
        let turns = std::mem::take(&mut self.by_start);
        (self.total, self.after_gaps) = Default::default();
        for turn in turns.into_values() {
            let start = locate(turn.start).max(self.end(bucket).unwrap_or(i128::MIN));
            self.starts.entry(turn.ticket).and_modify(|known| *known = start);
            self.insert(ReservedTurn { start, ..turn }, bucket);
        }
    }
}
