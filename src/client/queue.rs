//! The order in which requests take their turns. Those with the same key under every limit share a
//! queue, so a request never waits behind one that is held by a limit which it does not share.
//!
//! Only a queue's first asks the limiters. A limiter's own queue lets each waiter go as its turn
//! comes, so if all waited there, they would use up one limit's turns only to pile up behind another
//! limit or a busy inner service.
//!
//! A first that nobody polls, as in a paused `buffered` stream, must not stop the rest for ever. So
//! they wake it at doubling intervals. If it does not answer, the queue breaks up, and each request
//! takes its old place again when it is next polled.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::PerLimit;
use crate::algorithm::ledger::Ticket;
use crate::engine::new_ticket;
use crate::engine::wait_queue::{WaitQueue, Wakeups};
use crate::limiter::Route;
use crate::sync::unpoisoned;

/// How long the first has to answer, in nanoseconds. Too short can upset only the order.
const PROBE_TIMEOUT: u64 = 100_000_000;

/// The address of a limit's engine, and the key's hash.
pub(super) type LimitKey = (usize, u64);

pub(super) fn limit_key(route: &Route) -> LimitKey {
    (Arc::as_ptr(&route.engine).addr(), route.key.hash)
}

type QueueKey = PerLimit<LimitKey>;

/// No queue is empty.
#[derive(Default)]
pub(super) struct Queues(Mutex<HashMap<QueueKey, Queue>>);

#[derive(Default)]
struct Queue {
    /// Each with its costs. None is handed a result: the first asks the limiters itself.
    members: WaitQueue<PerLimit<u64>, Infallible>,
    /// What they cost together.
    costs: PerLimit<u128>,
    /// When the first was woken, if it has not been polled since.
    probed_at: Option<u64>,
}

impl Queue {
    fn insert(&mut self, ticket: Ticket, costs: &PerLimit<u64>) {
        self.costs.resize(costs.len(), 0);
        self.costs.iter_mut().zip(costs).for_each(|(sum, cost)| *sum += u128::from(*cost));
        self.members.join(ticket, costs.clone());
    }

    fn remove(&mut self, ticket: Ticket, wakeups: &mut Wakeups) {
        if let Some(costs) = self.members.leave(ticket, wakeups) {
            self.costs = self.costs_without(&costs);
        }
    }

    fn costs_without(&self, costs: &PerLimit<u64>) -> PerLimit<u128> {
        self.costs.iter().zip(costs).map(|(sum, cost)| sum - u128::from(*cost)).collect()
    }

    fn first(&self) -> Option<Ticket> {
        self.members.head().map(|(ticket, _)| ticket)
    }

    fn wake_first(&mut self, wakeups: &mut Wakeups) {
        if let Some(first) = self.first() {
            self.members.wake(first, wakeups);
        }
    }

    fn break_up(mut self, wakeups: &mut Wakeups) {
        while let Some(first) = self.first() {
            self.members.wake(first, wakeups);
            self.members.leave(first, wakeups);
        }
    }
}

pub(super) enum Position {
    First,
    /// It must hold no turn, and look again when it is woken or at this time.
    Behind(u64),
}

/// A request's place, which it leaves when this is dropped.
pub(super) struct QueueEntry {
    queues: Arc<Queues>,
    key: QueueKey,
    pub ticket: Ticket,
    costs: PerLimit<u64>,
    since: u64,
    /// When it next wakes the first.
    next_probe: u64,
}

impl Queues {
    /// Joins at the back. If others are there, `is_in_time` may refuse, given the costs of all but
    /// the first, which the limiters know of. Nothing wakes it until it has asked for its position.
    pub(super) fn join<E>(
        self: &Arc<Self>,
        (key, costs): (QueueKey, PerLimit<u64>),
        now: u64,
        is_in_time: impl FnOnce(&[u128]) -> Result<(), E>,
    ) -> Result<QueueEntry, E> {
        let mut queues = unpoisoned(self.0.lock());
        let queue = queues.entry(key.clone()).or_default();
        if let Some((_, first)) = queue.members.head() {
            // Under the lock, so that no request is counted both here and by a limiter.
            is_in_time(&queue.costs_without(first))?;
        }
        let ticket = new_ticket();
        queue.insert(ticket, &costs);
        Ok(QueueEntry { queues: self.clone(), key, ticket, costs, since: now, next_probe: now })
    }
}

impl QueueEntry {
    /// `deadline` needs no alarm of its own: those ahead leave by theirs, which are earlier, or are
    /// found out then.
    pub(super) fn position(&mut self, now: u64, deadline: Option<u64>, waker: &Waker) -> Position {
        let mut wakeups = Wakeups::default();
        let mut queues = unpoisoned(self.queues.0.lock());
        let queue = queues.entry(self.key.clone()).or_default();
        if queue.members.get_mut(self.ticket).is_none() {
            // Others may have gone meanwhile, so even a first starts afresh.
            queue.insert(self.ticket, &self.costs);
            queue.probed_at = None;
            drop(queues);
            waker.wake_by_ref();
            return Position::Behind(u64::MAX);
        }
        queue.members.set_waker(self.ticket, Some(waker), &mut wakeups);
        if queue.first() == Some(self.ticket) {
            queue.probed_at = None;
            return Position::First;
        }
        if queue.probed_at.is_some_and(|probed_at| now >= probed_at + PROBE_TIMEOUT) {
            queues.remove(&self.key).unwrap_or_default().break_up(&mut wakeups);
            return Position::Behind(u64::MAX);
        }
        if now >= self.next_probe {
            if queue.probed_at.is_none() {
                queue.probed_at = Some(now);
                queue.wake_first(&mut wakeups);
            }
            let next = now + (now - self.since).max(2 * PROBE_TIMEOUT);
            self.next_probe = deadline.filter(|end| *end > now).map_or(next, |end| end.min(next));
        }
        let answer_due = queue.probed_at.map_or(u64::MAX, |probed_at| probed_at + PROBE_TIMEOUT);
        Position::Behind(self.next_probe.min(answer_due))
    }
}

impl Drop for QueueEntry {
    fn drop(&mut self) {
        let mut wakeups = Wakeups::default();
        let mut queues = unpoisoned(self.queues.0.lock());
        let Some(queue) = queues.get_mut(&self.key) else { return };
        let was_first = queue.first() == Some(self.ticket);
        queue.remove(self.ticket, &mut wakeups);
        match queue.first() {
            None => _ = queues.remove(&self.key),
            Some(_) if was_first => {
                queue.wake_first(&mut wakeups);
                queue.probed_at = None;
            }
            Some(_) => {}
        }
    }
}
