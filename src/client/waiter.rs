//! One request's wait: for the front of its queue, for each limit, and for the inner service.
//!
//! It keeps what it has while it waits for the rest. Before it is sent, it renews each turn that has
//! grown old meanwhile, so that every limit admits it as of that moment.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::PerLimit;
use super::queue::{Position, QueueEntry, Queues, limit_key};
use super::reservation::Reservation;
use crate::algorithm::Outcome;
use crate::algorithm::ledger::Ticket;
use crate::clock::{Clock, nanos};
use crate::engine::new_ticket;
use crate::limiter::Route;
use crate::limiter::wait::{Progress, Timer};
use crate::{Decision, Receipt};

/// What sends a request, and may be too busy to take it.
pub(super) trait Transport {
    type Error: From<Decision>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>>;

    /// Gives up whatever [`poll_ready`](Self::poll_ready) holds or waits for.
    fn release(&mut self);
}

/// Dropping it gives back all that it holds.
pub(super) struct Waiter {
    /// Declared before `entry`, so that they are given back before the next request looks.
    reservations: PerLimit<Reservation>,
    /// Whether the inner service has promised to take the request.
    is_ready: bool,
    max_wait: Option<Duration>,
    /// Fixed at the first poll, on the first limiter's clock.
    deadline: Option<u64>,
    clock: Clock,
    timer: Timer,
    queues: Arc<Queues>,
    entry: Option<QueueEntry>,
}

impl Waiter {
    pub(super) fn new(
        reservations: PerLimit<Reservation>,
        queues: Arc<Queues>,
        max_wait: Option<Duration>,
    ) -> Self {
        Self {
            clock: reservations[0].route.engine.clock().clone(),
            reservations,
            is_ready: false,
            max_wait,
            deadline: None,
            timer: Timer::default(),
            queues,
            entry: None,
        }
    }

    /// The limit and key that the response may block.
    pub(super) fn route(&self) -> &Route {
        &self.reservations[0].route
    }

    /// Ready, with a receipt for each limit, when `inner` may be called.
    pub(super) fn poll<T: Transport>(
        &mut self,
        inner: &mut T,
        context: &mut Context<'_>,
    ) -> Poll<Result<PerLimit<Receipt>, T::Error>> {
        let Poll::Ready(ticket) = self.poll_queue(context)? else {
            self.release_all(inner);
            return Poll::Pending;
        };
        loop {
            if self
                .reservations
                .iter()
                .any(|it| (self.is_ready || it.has_turn()) && it.is_blocked())
            {
                self.release_all(inner);
            }
            if self.poll_all(inner, context)?.is_pending() {
                self.reservations.iter_mut().for_each(Reservation::mark_stale);
                let late = ready!(self.poll_deadline(context));
                let awaited = self.reservations.iter().find(|it| !it.has_turn());
                return Poll::Ready(Err(awaited
                    .unwrap_or(&self.reservations[0])
                    .traced(late)
                    .into()));
            }
            if !self.renew_one(ticket)? && !self.reservations.iter().any(Reservation::is_blocked) {
                let receipts = self.reservations.iter_mut().filter_map(Reservation::take_receipt);
                return Poll::Ready(Ok(receipts.collect()));
            }
        }
    }

    /// Joins the queue if it has not, and waits to be first.
    fn poll_queue(&mut self, context: &mut Context<'_>) -> Poll<Result<Ticket, Decision>> {
        let entry = match self.entry.take() {
            Some(entry) => entry,
            None => self.join()?,
        };
        let entry = self.entry.insert(entry);
        self.timer.poll(context, |waker| {
            while let Position::Behind(alarm) =
                entry.position(self.clock.now(), self.deadline, waker)
            {
                if let Some(sleep) = self.clock.sleep_until(alarm, new_ticket(), waker) {
                    return Progress::Sleep(sleep);
                }
            }
            Progress::Done(Ok(entry.ticket))
        })
    }

    fn join(&mut self) -> Result<QueueEntry, Decision> {
        let now = self.clock.now();
        self.deadline = self.max_wait.map(|wait| now + nanos(wait));
        let key = self.reservations.iter().map(|it| limit_key(&it.route)).collect();
        let costs = self.reservations.iter().map(|reservation| reservation.cost).collect();
        let joined = self.queues.join((key, costs), now, |ahead| {
            let Some(max_wait) = self.max_wait else { return Ok(()) };
            let mut reservations = self.reservations.iter().zip(ahead);
            reservations.try_for_each(|(reservation, ahead)| {
                reservation.is_in_time(*ahead, max_wait).map_err(|late| (reservation, late))
            })
        });
        joined.map_err(|(reservation, late)| reservation.traced(late))
    }

    /// Waits for each limit, and then for the inner service. The shared limits come last, so that
    /// a request which waits for its own key holds nothing that other keys need.
    fn poll_all<T: Transport>(
        &mut self,
        inner: &mut T,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), T::Error>> {
        let left = |end: u64| Duration::from_nanos(end.saturating_sub(self.clock.now()));
        for is_shared in [false, true] {
            for reservation in self.reservations.iter_mut().filter(|it| it.is_shared == is_shared) {
                ready!(reservation.poll_turn(self.deadline.map(left), context))?;
            }
        }
        if !self.is_ready {
            ready!(inner.poll_ready(context))?;
            self.is_ready = true;
        }
        Poll::Ready(Ok(()))
    }

    fn renew_one(&mut self, ticket: Ticket) -> Result<bool, Decision> {
        self.reservations
            .iter_mut()
            .try_fold(false, |found, reservation| Ok(found || reservation.renew(ticket)?))
    }

    /// Ends a wait for the inner service, or for a renewed turn, that has lasted too long.
    fn poll_deadline(&mut self, context: &mut Context<'_>) -> Poll<Decision> {
        let Some(deadline) = self.deadline else { return Poll::Pending };
        self.timer.poll(context, |waker| {
            let is_ahead = self.clock.now() < deadline;
            let sleep = is_ahead.then(|| self.clock.sleep_until(deadline, new_ticket(), waker));
            sleep
                .flatten()
                .map_or(Progress::Done(Decision::bare(Outcome::Limited)), Progress::Sleep)
        })
    }

    /// Gives back its turns, and any permit that `inner` holds or waits for.
    fn release_all(&mut self, inner: &mut impl Transport) {
        if std::mem::take(&mut self.is_ready) || self.reservations.iter().all(Reservation::has_turn)
        {
            inner.release();
        }
        self.reservations.iter_mut().for_each(Reservation::release);
    }
}
