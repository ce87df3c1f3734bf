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
use crate::limiter::Receipt;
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
/// a change of policy at once, and work under `ManualClock` and `TokioClock`.
#[must_use = "nothing is reserved or waited for until `blocking` or `.await`"]
pub struct Wait {
    /// The call, until it is admitted.
    asking: Option<(Arc<Engine>, u64, u64)>,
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
    pub(crate) fn new(engine: Arc<Engine>, hash: u64, cost: u64) -> Self {
        Self::starting(Some((engine, hash, cost)), None)
    }

    pub(crate) fn for_turn(receipt: Receipt) -> Self {
        Self::starting(None, Some(receipt))
    }

    fn starting(asking: Option<(Arc<Engine>, u64, u64)>, receipt: Option<Receipt>) -> Self {
        Self {
            asking,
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
        if let Some((engine, hash, cost)) = self.asking.take() {
            let deadline = self.deadline_on(&engine);
            let request = Request::Reserve { cost, patience: Patience::Until(deadline) };
            match Receipt::request(&engine, hash, request) {
                Ok(receipt) if receipt.delay().is_zero() => return Err(Ok(receipt)),
                Ok(receipt) => self.receipt = Some(receipt),
                Err(refusal) => {
                    let retry = refusal.retry_after().map(nanos);
                    let retry =
                        retry.filter(|retry| engine.now().saturating_add(*retry) <= deadline);
                    let retry = retry.ok_or(Err(refusal))?;
                    self.asking = Some((engine.clone(), hash, cost));
                    return Ok((engine, retry));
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

    /// The charge whose turn is furthest off. One that a replaced policy has voided is made anew.
    fn holdup(&mut self, receipt: &mut Receipt) -> Result<Option<(Arc<Engine>, u64)>, Decision> {
        let mut furthest: Option<(Arc<Engine>, u64)> = None;
        for charge in receipt.charges_mut() {
            let deadline = self.deadline_on(&charge.engine);
            let wait = match charge.engine.turn_status(&charge.stub) {
                TurnStatus::Due => 0,
                TurnStatus::After(wait) => wait,
                TurnStatus::Void => charge.renew(deadline)?,
            };
            if wait > 0 && charge.engine.now().saturating_add(wait) > deadline {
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

    fn deadline_on(&mut self, engine: &Engine) -> u64 {
        let deadline = |patience| engine.now().saturating_add(nanos(patience));
        *self.deadline.get_or_insert_with(|| self.patience.map_or(u64::MAX, deadline))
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
