//! Waiting for a turn: one state machine, driven by a blocked thread or by an executor.

mod blocking;
#[cfg(any(feature = "tokio", feature = "any-runtime"))]
mod future;
#[cfg(not(any(feature = "tokio", feature = "any-runtime")))]
mod no_runtime;

use std::fmt;
use std::task::Waker;
use std::time::Duration;

use crate::algorithm::ledger::Ticket;
use crate::clock::{Sleep, nanos};
use crate::decision::Decision;
use crate::engine::{Engine, WaitStatus, new_ticket};
use crate::limiter::{Receipt, Route};
pub(crate) use blocking::block_on;
#[cfg(any(feature = "tokio", feature = "any-runtime"))]
pub(crate) use future::Timer;

/// A call that waits until it may go. Finish it with [`blocking`](Self::blocking), or with
/// `.await` under the `tokio` or `any-runtime` feature; it joins its key's queue only then.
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
/// A key's waiters leave in order, and no check delays them. Neither the burst nor a leaky bucket's
/// queue bounds what can be waited for on a bucket.
///
/// The error is the refusal, when waiting cannot help or cannot meet the deadline. Waiters follow
/// a refund, a reset, a block and a change of policy or tier at once, and work under `ManualClock` and
/// `TokioClock`.
///
/// # Cancel safety
///
/// Dropping a wait, as a timeout or `select!` does, gives back its whole cost, and those behind it
/// move up. It loses only its place: to keep that across a loop, poll the same `&mut Wait`.
///
/// # Panics
///
/// If it is polled again after it has finished. Without the `any-runtime` feature, also if `.await`
/// has to sleep outside a tokio runtime that has its timer enabled; a `ManualClock` needs none.
#[must_use = "nothing is reserved or waited for until `blocking` or `.await`"]
pub struct Wait {
    /// The key and the cost, unless the wait began with a receipt or has ended.
    call: Option<(Route, u64)>,
    /// Its places in the queues, until they have all become charges.
    receipt: Option<Receipt>,
    patience: Option<Duration>,
    /// Fixed when the wait starts, on the limiter's clock.
    deadline: Option<u64>,
    /// Taken when the wait starts, and kept if its key changes tier.
    ticket: Option<Ticket>,
    is_traced: bool,
    #[cfg(any(feature = "tokio", feature = "any-runtime"))]
    timer: Timer,
}

/// How far a waiter has come.
pub(crate) enum Progress<T> {
    Done(T),
    Sleep(Sleep),
}

type Waited = Result<Receipt, Decision>;

impl Receipt {
    /// Waits for a reserved turn. From now on the turn moves up if a call ahead of it gives up.
    ///
    /// # Cancel safety
    ///
    /// Dropping the wait before it ends [cancels](Self::cancel) the turn and refunds every limit.
    pub fn wait(mut self) -> Wait {
        self.charges_mut().for_each(|charge| charge.engine.start_waiting(&mut charge.record));
        Wait::starting(None, Some(self))
    }
}

impl Wait {
    pub(crate) fn new(route: Route, cost: u64) -> Self {
        Self::starting(Some((route, cost)), None)
    }

    fn starting(call: Option<(Route, u64)>, receipt: Option<Receipt>) -> Self {
        Self {
            call,
            receipt,
            patience: None,
            deadline: None,
            ticket: None,
            is_traced: true,
            #[cfg(any(feature = "tokio", feature = "any-runtime"))]
            timer: Timer::default(),
        }
    }

    /// For a caller that reports the refusal itself, or waits again after it.
    pub(crate) fn untraced(mut self) -> Self {
        self.is_traced = false;
        self
    }

    /// Fails, with nothing charged, as soon as it is known that the call cannot go within
    /// `patience` of the wait's start. The refusal's `retry_after` is the wait that it would take.
    pub fn within(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// Blocks this thread until the call may go. Under a `ManualClock`, that is until another
    /// thread moves the clock far enough.
    pub fn blocking(mut self) -> Result<Receipt, Decision> {
        block_on(|waker| self.advance(waker))
    }

    /// One poll, for the models, which have no timer.
    #[cfg(dripgate_loom)]
    pub fn poll_once(&mut self, waker: &Waker) -> Option<Result<Receipt, Decision>> {
        if let Progress::Done(result) = self.advance(waker) { Some(result) } else { None }
    }

    /// Does all that can be done now.
    fn advance(&mut self, waker: &Waker) -> Progress<Waited> {
        loop {
            match self.try_advance(waker) {
                Ok(Some(progress)) => return progress,
                Ok(None) => {}
                Err(refusal) => {
                    self.give_up();
                    self.call = None;
                    return Progress::Done(Err(refusal));
                }
            }
        }
    }

    /// `None` if something changed while it was getting ready to sleep.
    fn try_advance(&mut self, waker: &Waker) -> Result<Option<Progress<Waited>>, Decision> {
        let ticket = *self.ticket.get_or_insert_with(new_ticket);
        let (patience, deadline) = (self.patience, &mut self.deadline);
        let traced = |engine: &Engine, key, refusal| match self.is_traced {
            true => crate::limiter::report::decided(engine, key, refusal),
            false => refusal,
        };
        let mut deadline_on = |engine: &Engine| match patience {
            Some(patience) => {
                *deadline.get_or_insert_with(|| engine.clock().now() + nanos(patience))
            }
            None => u64::MAX,
        };
        if let (Some((route, cost)), None) = (&self.call, &self.receipt) {
            let Route { engine, key } = route;
            let admitted = engine
                .join_queue((*key, *cost), ticket, deadline_on(engine))
                .map_err(|refusal| traced(engine, *key, refusal))?;
            self.receipt = Some(Receipt::single(engine.clone(), admitted));
        }
        let receipt = self.receipt.as_mut().expect("a finished `Wait` was polled again");
        let (mut soonest, mut admitted) = (None, None);
        for charge in receipt.charges_mut() {
            let engine = &charge.engine;
            match engine
                .poll_turn(&mut charge.record, (ticket, deadline_on(engine)), waker)
                .transpose()
                .map_err(|refusal| traced(engine, charge.record.key, refusal))?
            {
                Some(WaitStatus::Later(time)) => {
                    let span = time.saturating_sub(engine.clock().now());
                    if soonest.as_ref().is_none_or(|(shortest, _, _)| span < *shortest) {
                        soonest = Some((span, time, engine.clock().clone()));
                    }
                }
                Some(WaitStatus::Now(decision)) => admitted = Some(decision),
                None => {}
            }
        }
        Ok(match soonest {
            // Its turn may have been given before the block began.
            None if receipt
                .charges()
                .any(|it| it.record.cost > 0 && it.engine.is_blocked(it.record.key.hash)) =>
            {
                None
            }
            None => {
                self.call = None;
                self.receipt.take().map(|receipt| Progress::Done(Ok(receipt.due(admitted))))
            }
            Some((_, time, clock)) => clock.sleep_until(time, ticket, waker).map(Progress::Sleep),
        })
    }

    fn give_up(&mut self) {
        if let Some(receipt) = self.receipt.take() {
            receipt.cancel();
        }
    }
}

#[cfg(any(feature = "tokio", feature = "any-runtime"))]
impl Future for Wait {
    type Output = Result<Receipt, Decision>;

    fn poll(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Self::Output> {
        let mut timer = std::mem::take(&mut self.timer);
        let polled = timer.poll(context, |waker| self.advance(waker));
        self.timer = timer;
        polled
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.give_up();
    }
}

impl fmt::Debug for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut wait = f.debug_struct("Wait");
        wait.field("receipt", &self.receipt).field("within", &self.patience).finish_non_exhaustive()
    }
}
