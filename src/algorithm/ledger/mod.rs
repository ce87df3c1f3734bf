//! What one word cannot say about a key's bucket: whose the debt is, and whose turn comes next.
//!
//! The word holds the debt of the calls that have gone, then every reserved turn and every waiter,
//! so that no check can pass them. The ledger keeps the three apart, and says what the word should
//! be. What was charged before the account opened, it learns from the word.
//! Positions are minted units, as in [`BucketGauge`].

mod layers;
mod small_map;
mod turns;

use super::Gauge;
use super::bucket::BucketGauge;
use crate::policy::range::MAX_STATE;
pub(crate) use layers::{Layers, Serial};
use turns::{ReservedTurn, Turns};
pub(crate) use turns::{TICKET_STEP, Ticket};

/// The furthest ahead that a block puts its waiters, in units: 4 years or more. So one that never
/// ends leaves them turns short of the horizon.
const LONGEST_HOLD: i128 = 1 << 60;

/// The first of a key's waiters.
#[derive(Clone, Copy)]
pub(crate) struct Head {
    pub ticket: Ticket,
    pub cost: u64,
}

/// What has become of a reservation.
pub(crate) enum Withdrawn {
    /// It has left the ledger, and its turn was to start here.
    Early(i128),
    /// Its turn has come.
    Gone(Serial),
    /// The key was reset or evicted.
    Forgotten,
}

pub(crate) struct Ledger {
    /// The debt of the calls that have gone, which starts at `refilled_to`.
    pub layers: Layers,
    /// Behind `minted` only while the next call saves up for a cost above the burst.
    refilled_to: i128,
    minted: i128,
    /// The word, as it was last read or written.
    seen: i128,
    /// The call that was next when the ledger last advanced.
    next: Option<Ticket>,
    /// Where the key's last block ends. No waiter goes before it.
    held_until: i128,
    is_held: bool,
    /// The units that the head has to save up, as of the last advance.
    head_excess: i128,
    turns: Option<Box<Turns>>,
}

/// The units of `cost` above the burst, which a token bucket's waiter saves up.
fn excess(cost: u64, bucket: &BucketGauge) -> i128 {
    bucket.due(0, cost).max(0)
}

impl Ledger {
    pub(crate) fn new(minted: u64) -> Self {
        let (minted, layers) = (minted.into(), Layers::default());
        Self {
            layers,
            refilled_to: minted,
            minted,
            seen: minted,
            next: None,
            held_until: minted,
            is_held: false,
            head_excess: 0,
            turns: None,
        }
    }

    /// Where the debt of the calls that have gone ends.
    fn base(&self) -> i128 {
        self.refilled_to + self.layers.total()
    }

    /// Where a head starts that has `excess` units to save up, which it also does during a block.
    fn head_start(&self, excess: i128) -> i128 {
        self.base().max(self.held_until - excess)
    }

    /// Notes when the key's block ends, if it has one. The bucket refills meanwhile.
    pub(crate) fn hold_waiters(&mut self, block: Option<u64>, bucket: &BucketGauge) {
        let minted = i128::from(bucket.minted);
        self.is_held = block.is_some();
        self.held_until = match block {
            Some(end) => i128::from(bucket.minted_by(end)).min(minted + LONGEST_HOLD),
            None => self.held_until.min(minted),
        };
    }

    /// Where the debt would end with `waiting` tokens more, if the reserved turns left no gaps.
    fn packed_end(&self, waiting: i128, bucket: &BucketGauge) -> i128 {
        let reserved = bucket.units(self.turns.as_ref().map_or(0, |turns| turns.total));
        let start = if waiting > 0 { self.head_start(self.head_excess) } else { self.base() };
        // Turns that fall inside a block are out of the way when it ends.
        let later = self.reserved_end(bucket).map_or(0, |end| (end - start).clamp(0, reserved));
        (self.base() + reserved).max(start + later) + bucket.units(waiting)
    }

    fn reserved_end(&self, bucket: &BucketGauge) -> Option<i128> {
        self.turns.as_ref()?.end(bucket)
    }

    fn refill_to(&mut self, minted: i128) {
        if minted > self.refilled_to {
            self.layers.refill(minted - self.refilled_to);
            self.refilled_to = minted;
        }
    }

    /// Follows the word to another rate, at the time of `bucket`, which has that rate.
    pub(crate) fn restate(&mut self, locate: impl Fn(i128) -> i128 + Copy, bucket: &BucketGauge) {
        let bottom = self.refilled_to;
        self.layers.restate(|height| locate(bottom + height));
        (self.refilled_to, self.minted) = (locate(bottom), locate(self.minted));
        self.held_until = locate(self.held_until);
        self.seen = locate(self.seen).min(MAX_STATE.into());
        self.layers.remove((self.base() - i128::from(MAX_STATE)).max(0));
        if let Some(turns) = &mut self.turns {
            turns.restate(locate, bucket);
        }
    }

    /// Where the head starts, unless a reserved turn leaves it no room and comes first.
    fn next_call(&self, head: Option<Head>, bucket: &BucketGauge) -> Option<ReservedTurn> {
        let start = self.head_start(head.map_or(0, |head| excess(head.cost, bucket)));
        let first = self.turns.as_ref().and_then(|turns| turns.first());
        // A turn that falls inside a block comes before the head, wherever that would fit.
        let fits = |head: &Head| {
            first.is_none_or(|it| {
                start + bucket.units(head.cost) <= it.start
                    && self.held_until <= bucket.due(it.start, it.cost).max(self.minted)
            })
        };
        head.filter(fits)
            .map(|Head { ticket, cost }| ReservedTurn { ticket, start, cost })
            .or(first)
    }

    /// Plays the calls forward to the bucket's time, each at its own turn, however late this is
    /// called. If the head goes, it stops there with its layer and the units minted by its turn: call
    /// again with the next head.
    pub(crate) fn advance(
        &mut self,
        head: Option<Head>,
        bucket: &BucketGauge,
    ) -> Option<(Serial, i128)> {
        let minted = self.minted.max(bucket.minted.into());
        self.head_excess = head.map_or(0, |head| excess(head.cost, bucket));
        let refilled_to = loop {
            let Some(call) = self.next_call(head, bucket) else { break minted };
            if self.next.replace(call.ticket) != Some(call.ticket) {
                // What an earlier call saved up is not this one's.
                self.refill_to(self.minted);
                continue;
            }
            let (due, units) = (bucket.due(call.start, call.cost), bucket.units(call.cost));
            let is_head = head.is_some_and(|head| head.ticket == call.ticket);
            if is_head && self.refilled_to < self.minted - self.head_excess {
                // Its burst has risen, and what it has saved up must not go to those behind it.
                self.refill_to(self.minted - self.head_excess);
                continue;
            }
            let due = if is_head { due.max(self.held_until) } else { due };
            if is_head && self.is_held {
                // It keeps what it needs, in case the block is lifted early.
                break minted.min(self.base().max(minted - self.head_excess));
            } else if due > minted {
                break minted.min(call.start);
            } else if is_head && call.start + units > self.seen {
                // The word does not hold its cost yet, so a check could take the same tokens.
                // It keeps what it has saved up.
                break minted - self.head_excess;
            }
            self.refill_to(due.min(call.start));
            let Some(turns) = self.turns.as_mut().filter(|_| !is_head) else {
                return Some((self.layers.push(units), due));
            };
            turns.remove(call.start, bucket);
            match turns.starts.remove(&call.ticket) {
                Some(_) => _ = turns.layers.insert(call.ticket, self.layers.push(units)),
                None => self.layers.add(units),
            }
        };
        self.refill_to(refilled_to);
        self.minted = minted;
        None
    }

    /// When the head goes, or else the reserved turn in its way. `None` past the horizon.
    pub(crate) fn next_time(&self, head: Head, bucket: &BucketGauge) -> Option<u64> {
        self.next_call(Some(head), bucket).and_then(|call| bucket.turn_from(call.start, call.cost))
    }

    /// Learns from the word what has been charged or removed behind the ledger's back.
    pub(crate) fn reconcile(&mut self, bucket: &BucketGauge) {
        let actual = self.minted.max(bucket.full_at.into());
        match actual - self.seen.max(self.minted) {
            charged @ 0.. => self.layers.add(charged),
            removed => self.layers.remove(-removed),
        }
        self.seen = actual;
        if bucket.is_saturated() {
            self.layers.seal();
        }
    }

    /// The key has been reset. Its open receipts refund nothing, and its reserved turns are gone.
    pub(crate) fn clear(&mut self) {
        self.layers.remove(self.layers.total());
        (self.seen, self.refilled_to) = (self.minted, self.minted);
        for (_, serial) in self.turns.take().into_iter().flat_map(|turns| turns.layers) {
            self.layers.close(serial);
        }
    }

    /// What the word should be with `waiting` tokens in the queue, unless it is that already.
    pub(crate) fn revised_state(&self, waiting: i128, bucket: &BucketGauge) -> Option<u64> {
        let kept = self.turns.as_ref().and_then(|turns| {
            // A token bucket can hand out its gaps at once, but for what a turn will still need.
            let hands_out = waiting == 0 && !bucket.is_paced();
            let spare = if hands_out { bucket.capacity().saturating_sub(turns.largest) } else { 0 };
            Some(turns.end(bucket)? - bucket.units(spare))
        });
        let state = self.packed_end(waiting, bucket).max(kept.unwrap_or(0)).max(self.minted);
        Some(state.min(MAX_STATE.into()) as u64).filter(|state| i128::from(*state) != self.seen)
    }

    /// The ledger's owner has written `state` to the word.
    pub(crate) fn stored(&mut self, state: u64) {
        self.seen = state.into();
    }

    /// Closes a receipt, giving back as much of `tokens` as is still owed for it.
    pub(crate) fn refund(&mut self, serial: Serial, tokens: u64, bucket: &BucketGauge) {
        self.layers.refund(serial, bucket.units(tokens));
    }

    /// Forgives up to `tokens` of the debt, as if they had refilled.
    pub(crate) fn credit(&mut self, tokens: u64, bucket: &BucketGauge) {
        self.layers.refill(bucket.units(tokens));
    }

    /// The start of a gap that `cost` fits, if there is room for `waiting` tokens too.
    pub(crate) fn gap_for(&self, waiting: i128, cost: u64, bucket: &BucketGauge) -> Option<i128> {
        let turns = self.turns.as_ref()?;
        let has_room = self.packed_end(waiting + i128::from(cost), bucket) <= turns.end(bucket)?;
        turns.gap_for(self.base(), cost, bucket).filter(|_| has_room)
    }

    fn end(&self, waiting: i128, bucket: &BucketGauge) -> i128 {
        self.packed_end(waiting, bucket).max(self.reserved_end(bucket).unwrap_or(i128::MIN))
    }

    /// When a waiter of `cost` behind `waiting` tokens is likely to go.
    pub(crate) fn waiters_turn(
        &self,
        waiting: i128,
        cost: u64,
        bucket: &BucketGauge,
    ) -> Option<u64> {
        let start = self.gap_for(waiting, cost, bucket);
        let start = start.unwrap_or_else(|| self.end(waiting, bucket));
        let head_excess = if waiting > 0 { self.head_excess } else { excess(cost, bucket) };
        bucket.turn_from(start.max(self.head_start(head_excess) + bucket.units(waiting)), cost)
    }

    /// Gives a reservation a gap, if no waiter may want it, or else the end and `ticket`. Returns
    /// its ticket and its start.
    pub(crate) fn reserve(
        &mut self,
        ticket: Ticket,
        cost: u64,
        (head, waiting): (Option<Head>, i128),
        bucket: &BucketGauge,
    ) -> (Ticket, i128) {
        let gap = self.gap_for(0, cost, bucket).filter(|_| head.is_none());
        let mut start = gap.unwrap_or_else(|| self.end(waiting, bucket));
        if let Some(end) = self.reserved_end(bucket)
            && head.is_some_and(|head| self.gap_for(0, head.cost, bucket).is_none())
        {
            // The waiters' room must be in one piece, or reservations could pass them for ever.
            start = start.max(end + bucket.units(waiting));
        }
        let turns = self.turns.get_or_insert_default();
        let ticket = turns.ticket_in_gap(start).unwrap_or(ticket);
        turns.starts.insert(ticket, start);
        turns.insert(ReservedTurn { ticket, start, cost }, bucket);
        (ticket, start)
    }

    /// Closes a reservation's receipt. If its turn is still to come, `kept` tokens of it stay.
    pub(crate) fn withdraw(
        &mut self,
        ticket: Ticket,
        kept: u64,
        bucket: &BucketGauge,
    ) -> Withdrawn {
        let Some(turns) = &mut self.turns else { return Withdrawn::Forgotten };
        let Some(turn) = turns.starts.remove(&ticket).and_then(|it| turns.remove(it, bucket))
        else {
            return turns.layers.remove(&ticket).map_or(Withdrawn::Forgotten, Withdrawn::Gone);
        };
        if kept > 0 {
            // It keeps its time, which on a token bucket goes by where it ends.
            let start = turn.start + bucket.due(0, turn.cost) - bucket.due(0, kept);
            turns.insert(ReservedTurn { ticket, start, cost: kept }, bucket);
        }
        Withdrawn::Early(turn.start)
    }

    pub(crate) fn has_turns(&self) -> bool {
        self.turns.as_ref().is_some_and(|turns| turns.len() > 0)
    }

    pub(crate) fn open_receipts(&self) -> usize {
        self.layers.open_receipts() + self.turns.as_ref().map_or(0, |turns| turns.starts.len())
    }

    /// When the last reserved turn ends, if a cancelled one has left a gap before it.
    pub(crate) fn gaps_last_until(&self, bucket: &BucketGauge) -> Option<u64> {
        self.gap_for(0, 1, bucket)?;
        bucket.turn_from(self.reserved_end(bucket)?, bucket.capacity())
    }
}
