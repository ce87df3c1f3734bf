//! The most keys in debt at one time, which is the `max_keys` that the traffic needs.
//!
//! `Limiter::stats` reads the whole table, and sampling it would miss short peaks.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::clients::{ClientId, PerClient};

/// Gives keys slots as a table would, and adds a slot only when every one holds a key in debt.
#[derive(Default)]
pub struct Debtors {
    /// Zero for a client without a slot.
    recovers_at: PerClient,
    /// Newcomers mostly recover in the order that they came, which spares them the heap.
    in_order: VecDeque<Slot>,
    others: BinaryHeap<Reverse<Slot>>,
}

/// A client, under a time no later than its recovery.
type Slot = (u64, ClientId);

impl Debtors {
    pub fn record(&mut self, client: ClientId, now: u64, reset_after: u64) {
        if reset_after == 0 {
            return;
        }
        let recovers_at = self.recovers_at.get_mut(client);
        let has_slot = *recovers_at > 0;
        // An early eviction shortens a debt that a larger table would have kept.
        *recovers_at = now.saturating_add(reset_after).max(*recovers_at);
        if has_slot {
            return;
        }
        let newcomer = (*recovers_at, client);
        self.vacate_one(now);
        if self.in_order.back().is_none_or(|last| last.0 <= newcomer.0) {
            self.in_order.push_back(newcomer);
        } else {
            self.others.push(Reverse(newcomer));
        }
    }

    /// Frees the slot of a client that has recovered, if there is one.
    fn vacate_one(&mut self, now: u64) {
        while let Some((_, holder)) = self.pop_due(now) {
            let recovers_at = self.recovers_at.get_mut(holder);
            if *recovers_at <= now {
                *recovers_at = 0;
                return;
            }
            self.others.push(Reverse((*recovers_at, holder)));
        }
    }

    fn pop_due(&mut self, now: u64) -> Option<Slot> {
        if self.in_order.front().is_some_and(|first| first.0 <= now) {
            return self.in_order.pop_front();
        }
        self.others.peek().filter(|Reverse(first)| first.0 <= now)?;
        self.others.pop().map(|Reverse(slot)| slot)
    }

    pub fn peak(&self) -> usize {
        self.in_order.len() + self.others.len()
    }
}
