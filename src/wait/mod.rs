//! Waiting for a turn: one state machine, driven by a blocked thread or by tokio.

mod blocking;
#[cfg(feature = "tokio")]
mod future;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use crate::algorithm::{Figures, Outcome, Patience, Request};
use crate::clock::nanos;
use crate::decision::Decision;
use crate::engine::{Engine, TurnStatus};
use crate::limiter::{Receipt, Route};
use crate::sync::Wakers;

/// A call that waits until it may go. Finish it with [`blocking`](Self::blocking), or with
/// `.await` under the `tokio` feature; nothing is reserved before that.
///
/// ```
/// use dripgate::DirectLimiter;
/// use std::time::Duration;
///
/// let limiter = DirectLimiter::new("1/h".parse()?);
/// limiter.wait(1).blocking()?;
///
/// // The next turn is an hour away, so this fails at once.
/// assert!(limiter.wait(1).within(Duration::from_secs(5)).blocking().is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// On the bucket algorithms a waiter reserves its turn. Waiters leave in order, each woken once,
/// and neither the burst nor a leaky bucket's queue bounds what can be waited for. Dropping a
/// waiter gives back its cost, less whatever was reserved behind it. On the window algorithms a
/// waiter sleeps until its retry time and asks again, in no particular order.
///
/// The error is the refusal, when waiting cannot help or cannot meet the deadline. Waiters follow
/// a change of policy or tier at once, and work under `ManualClock` and `TokioClock`.
#[must_use = "nothing is reserved or waited for until `blocking` or `.await`"]
pub struct Wait {
    /// The key and the cost, unless the wait began with a receipt or has ended.
    call: Option<(Route, u64)>,
    /// The reservation, until its turn.
    receipt: Option<Receipt>,
    patience: Option<Duration>,
    /// Fixed when the wait starts, on the limiter's clock.
    deadline: Option<u64>,
    /// The engines whose sleepers list this wait under `ticket`.
    watched: Vec<Arc<Engine>>,
    ticket: Option<u64>,
    #[cfg(feature = "tokio")]
    timer: Option<std::pin::Pin<Box<tokio::time::Sleep>>>,
}

#[allow(clippy::large_enum_variant, reason = "it lives only on the stack, between two calls")]
enum Progress {
    Done(Result<Receipt, Decision>),
    /// Until woken, and at most this long. A manual clock does its own waking.
    Sleep(Option<Duration>),
}

impl Wait {
    pub(crate) fn new(route: Route, cost: u64) -> Self {
        Self::starting(Some((route, cost)), None)
    }

    pub(crate) fn for_turn(receipt: Receipt) -> Self {
        Self::starting(None, Some(receipt))
    }

    fn starting(call: Option<(Route, u64)>, receipt: Option<Receipt>) -> Self {
        Self {
            call,
            receipt,
            patience: None,
            deadline: None,
            watched: Vec::new(),
            ticket: None,
            #[cfg(feature = "tokio")]
            timer: None,
        }
    }

    /// Fails, with nothing charged, as soon as it is known that the call cannot go within
    /// `patience` of the wait's start. The refusal's `retry_after` is the wait that it would take.
    pub fn within(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// Does all that can be done now. Before it says to sleep, it lists `waker` and looks again,
    /// so that no change in between is missed.
    fn advance(&mut self, waker: &Waker) -> Progress {
        let mut listed_with = None;
        loop {
            let (engine, nanos) = match self.look() {
                Ok(pending) => pending,
                Err(result) => {
                    self.call = None;
                    self.unwatch();
                    return Progress::Done(result);
                }
            };
            if listed_with.as_ref().is_some_and(|listed| Arc::ptr_eq(listed, &engine)) {
                let is_timed = engine.clock.as_manual().is_none();
                return Progress::Sleep(is_timed.then(|| Duration::from_nanos(nanos)));
            }
            self.watch(&engine, waker);
            listed_with = Some(engine);
        }
    }

    /// The engine that holds the call up and for how long, or else the wait's result.
    #[allow(clippy::result_large_err, reason = "the result is moved straight to the caller")]
    fn look(&mut self) -> Result<(Arc<Engine>, u64), Result<Receipt, Decision>> {
        self.leave_old_tier();
        if let (Some((route, cost)), None) = (&self.call, &self.receipt) {
            let (engine, hash, cost) = (route.engine(), route.hash, *cost);
            let (deadline, left) = self.deadline_on(&engine);
            let request = Request::Reserve { cost, patience: Patience::Until(deadline) };
            match Receipt::request(&engine, hash, request) {
                Ok(receipt) if receipt.delay().is_zero() => return Err(Ok(receipt)),
                Ok(receipt) => self.receipt = Some(receipt),
                Err(refusal) => {
                    let retry = refusal.retry_after().map(nanos).filter(|retry| *retry <= left);
                    return retry.map(|retry| (engine, retry)).ok_or(Err(refusal));
                }
            }
        }
        let mut receipt = self.receipt.take().expect("a finished `Wait` was polled again");
        match self.holdup(&mut receipt) {
            Ok(None) => Err(Ok(receipt.due())),
            Ok(Some(pending)) => {
                self.receipt = Some(receipt);
                Ok(pending)
            }
            Err(refusal) => {
                receipt.cancel();
                Err(Err(refusal))
            }
        }
    }

    /// Gives up a turn in a tier that the key has left.
    fn leave_old_tier(&mut self) {
        let Some((route, _)) = &self.call else { return };
        let has_moved = |receipt: &mut Receipt| {
            receipt.charges().any(|charge| route.moved_from(&charge.engine).is_some())
        };
        if let Some(receipt) = self.receipt.take_if(has_moved) {
            receipt.cancel();
        }
    }

    /// The charge whose turn is furthest off. One that a replaced policy has voided is made anew.
    fn holdup(&mut self, receipt: &mut Receipt) -> Result<Option<(Arc<Engine>, u64)>, Decision> {
        let mut furthest: Option<(Arc<Engine>, u64)> = None;
        for charge in receipt.charges_mut() {
            let (deadline, left) = self.deadline_on(&charge.engine);
            let wait = match charge.engine.turn_status(&charge.stub) {
                TurnStatus::Due => 0,
                TurnStatus::After(wait) => wait,
                TurnStatus::Void => charge.renew(deadline)?,
            };
            if wait > left {
                let figures =
                    Figures { retry_after: wait, reset_after: wait, ..Figures::default() };
                return Err(Decision::new(Outcome::Limited, figures));
            }
            if wait > furthest.as_ref().map_or(0, |(_, longest)| *longest) {
                furthest = Some((charge.engine.clone(), wait));
            }
        }
        Ok(furthest)
    }

    /// The deadline, and the time left. Call it before working out a wait: a later reading would
    /// count the time in between twice.
    fn deadline_on(&mut self, engine: &Engine) -> (u64, u64) {
        let Some(patience) = self.patience else { return (u64::MAX, u64::MAX) };
        let now = engine.now();
        let deadline = *self.deadline.get_or_insert(now.saturating_add(nanos(patience)));
        (deadline, deadline.saturating_sub(now))
    }

    fn watch(&mut self, engine: &Arc<Engine>, waker: &Waker) {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        // Relaxed: a ticket only has to be unique.
        let ticket = *self.ticket.get_or_insert_with(|| TICKETS.fetch_add(1, Ordering::Relaxed));
        sleepers_of(engine).for_each(|sleepers| sleepers.register(ticket, waker));
        if !self.watched.iter().any(|watched| Arc::ptr_eq(watched, engine)) {
            self.watched.push(engine.clone());
        }
    }

    fn unwatch(&mut self) {
        for (engine, ticket) in self.watched.drain(..).zip(self.ticket.into_iter().cycle()) {
            sleepers_of(&engine).for_each(|sleepers| sleepers.remove(ticket));
        }
    }
}

/// The lists that are woken when a wait on `engine` may have changed.
fn sleepers_of(engine: &Engine) -> impl Iterator<Item = &Wakers> {
    [&engine.sleepers].into_iter().chain(engine.clock.as_manual().map(|clock| clock.sleepers()))
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.unwatch();
        if let Some(receipt) = self.receipt.take() {
            receipt.cancel();
        }
    }
}

impl fmt::Debug for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut wait = f.debug_struct("Wait");
        wait.field("receipt", &self.receipt).field("within", &self.patience).finish_non_exhaustive()
    }
}
