//! One key's waiters in order of arrival, whatever they wait for. Its owner keeps it under a lock.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use crate::algorithm::ledger::{TICKET_STEP, Ticket};

/// The next ticket. One series for the process, so that a waiter keeps its place in any queue.
pub(crate) fn new_ticket() -> Ticket {
    static TICKETS: AtomicU64 = AtomicU64::new(TICKET_STEP);
    // Relaxed: tickets order nothing but themselves.
    TICKETS.fetch_add(TICKET_STEP, Ordering::Relaxed)
}

/// Dropping this wakes and drops wakers, so it has to outlive the lock: a waker may own a task that
/// owns a waiter, a receipt or a permit.
#[derive(Default)]
pub(crate) struct Wakeups {
    to_wake: Vec<Waker>,
    to_drop: Vec<Waker>,
}

#[cfg(feature = "tiers")]
impl Wakeups {
    pub(crate) fn is_empty(&self) -> bool {
        self.to_wake.is_empty() && self.to_drop.is_empty()
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if !self.to_wake.is_empty() {
            self.to_wake.drain(..).for_each(Waker::wake);
        }
    }
}

/// Waiters of type `W`, each of whose waits ends in an `R`.
pub(crate) struct WaitQueue<W, R> {
    /// Each with its waker while it sleeps.
    waiting: BTreeMap<Ticket, (W, Option<Waker>)>,
    /// The results that waiters have yet to collect.
    ended: BTreeMap<Ticket, R>,
}

impl<W, R> Default for WaitQueue<W, R> {
    fn default() -> Self {
        Self { waiting: BTreeMap::new(), ended: BTreeMap::new() }
    }
}

impl<W, R> WaitQueue<W, R> {
    /// Those who wait, and those who have yet to collect their results.
    pub(crate) fn len(&self) -> usize {
        self.waiting.len() + self.ended.len()
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(crate) fn head(&self) -> Option<(Ticket, &W)> {
        self.iter().next()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Ticket, &W)> {
        self.waiting.iter().map(|(ticket, (waiter, _))| (*ticket, waiter))
    }

    pub(crate) fn get_mut(&mut self, ticket: Ticket) -> Option<&mut W> {
        self.waiting.get_mut(&ticket).map(|(waiter, _)| waiter)
    }

    pub(crate) fn join(&mut self, ticket: Ticket, waiter: W) {
        self.waiting.insert(ticket, (waiter, None));
    }

    /// Sets how a waiter is woken. With `None` it is running, and nothing wakes it.
    pub(crate) fn set_waker(
        &mut self,
        ticket: Ticket,
        waker: Option<&Waker>,
        wakeups: &mut Wakeups,
    ) {
        if let Some((_, known)) = self.waiting.get_mut(&ticket) {
            wakeups.to_drop.extend(std::mem::replace(known, waker.cloned()));
        }
    }

    pub(crate) fn wake(&mut self, ticket: Ticket, wakeups: &mut Wakeups) {
        wakeups.to_wake.extend(self.waiting.get_mut(&ticket).and_then(|(_, waker)| waker.take()));
    }

    /// Ends a wait with `result`, for the waiter to collect.
    pub(crate) fn end(&mut self, ticket: Ticket, result: R, wakeups: &mut Wakeups) -> Option<W> {
        let (waiter, waker) = self.waiting.remove(&ticket)?;
        wakeups.to_wake.extend(waker);
        self.ended.insert(ticket, result);
        Some(waiter)
    }

    pub(crate) fn collect(&mut self, ticket: Ticket) -> Option<R> {
        self.ended.remove(&ticket)
    }

    /// Takes out a waiter that has given up. If its wait had ended, collect the result instead.
    pub(crate) fn leave(&mut self, ticket: Ticket, wakeups: &mut Wakeups) -> Option<W> {
        let (waiter, waker) = self.waiting.remove(&ticket)?;
        wakeups.to_drop.extend(waker);
        Some(waiter)
    }
}
