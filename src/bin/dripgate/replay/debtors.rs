//! The most keys in debt at one time, which is the `max_keys` that the traffic needs.
//!
//! `Limiter::stats` reads the whole table, and sampling it would miss short peaks.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::clients::{ClientId, PerClient};

/// Seats keys as a table would, and adds a seat only when every one holds a key in debt.
#[derive(Default)]
pub struct Debtors {
    /// Zero for a client without a seat.
    recovers_at: PerClient,
    /// Each seated client, under a time no later than its recovery.
    seats: BinaryHeap<Reverse<(u64, ClientId)>>,
}

impl Debtors {
    pub fn record(&mut self, client: ClientId, now: u64, reset_after: u64) {
        if reset_after == 0 {
            return;
        }
        let recovers_at = self.recovers_at.get_mut(client);
        let is_seated = *recovers_at > 0;
        // An early eviction shortens a debt that a larger table would have kept.
        *recovers_at = now.saturating_add(reset_after).max(*recovers_at);
        if is_seated {
            return;
        }
        let newcomer = Reverse((*recovers_at, client));
        while let Some(mut seat) = self.seats.peek_mut().filter(|seat| seat.0.0 <= now) {
            let Reverse((_, holder)) = *seat;
            let recovers_at = self.recovers_at.get_mut(holder);
            if *recovers_at <= now {
                (*recovers_at, *seat) = (0, newcomer);
                return;
            }
            *seat = Reverse((*recovers_at, holder));
        }
        self.seats.push(newcomer);
    }

    pub fn peak(&self) -> usize {
        self.seats.len()
    }
}
