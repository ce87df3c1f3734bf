//! The waiters for one count in this instance. Only the first holds a turn on the server, so the
//! others cost nothing when they give up.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use super::local::{Ticket, WaitQueue, Wakeups, new_ticket};
use crate::sync::unpoisoned;

#[derive(Default)]
pub(super) struct Queue(Mutex<State>);

#[derive(Default)]
struct State {
    /// Each waiter's cost.
    waiters: WaitQueue<u64, ()>,
    total_cost: u128,
    /// The cost that the server's last answer left room for. While it lasts, the next waiter asks
    /// without waiting for the answer to the one before.
    room: u64,
}

/// A waiter's place in the queue, until it is dropped.
pub(super) struct Queued {
    queue: Arc<Queue>,
    ticket: Ticket,
    /// The cost between it and the first waiter when it came.
    pub ahead: u64,
}

impl Queued {
    pub(super) fn join(queue: Arc<Queue>, cost: u64) -> Self {
        let mut state = unpoisoned(queue.0.lock());
        let (ticket, first) = (new_ticket(), state.waiters.head().map_or(0, |(_, cost)| *cost));
        let ahead = u64::try_from(state.total_cost - u128::from(first)).unwrap_or(u64::MAX);
        state.waiters.join(ticket, cost);
        state.total_cost += u128::from(cost);
        drop(state);
        Self { queue, ticket, ahead }
    }

    /// Ends when this waiter is first, and so may ask the server.
    pub(super) async fn is_first(&self) {
        poll_fn(|context| {
            let mut wakeups = Wakeups::default();
            let waiters = &mut unpoisoned(self.queue.0.lock()).waiters;
            let is_first = waiters.head().is_some_and(|(first, _)| first == self.ticket);
            waiters.set_waker(self.ticket, (!is_first).then(|| context.waker()), &mut wakeups);
            if is_first { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }

    pub(super) fn replace_room(&self, room: u64) -> u64 {
        std::mem::replace(&mut unpoisoned(self.queue.0.lock()).room, room)
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        let mut wakeups = Wakeups::default();
        let state = &mut *unpoisoned(self.queue.0.lock());
        state.total_cost -= u128::from(state.waiters.leave(self.ticket, &mut wakeups).unwrap_or(0));
        if let Some((first, _)) = state.waiters.head().filter(|(first, _)| *first > self.ticket) {
            state.waiters.wake(first, &mut wakeups);
        }
    }
}
