//! Waiting for a permit, on a blocked thread or in a future.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::queue::{Joined, Queued};
use super::semaphores::PermitsRequest;
use super::{InFlightState, Permit};
use crate::algorithm::Outcome;
use crate::clock::nanos;
use crate::decision::Decision;
#[cfg(any(feature = "tokio", feature = "any-runtime"))]
use crate::limiter::wait::Timer;
use crate::limiter::wait::{Progress, block_on};

/// A call that waits for a permit under an [`InFlight`](crate::InFlight) limit. Finish it with
/// [`blocking`](Self::blocking), or with `.await` under the `tokio` or `any-runtime` feature; it
/// joins its key's queue only then.
///
/// A key's waiters enter in order, and no other call passes them. The error is the refusal, when the
/// deadline has passed, the queue is [full](crate::InFlightBuilder::max_waiters) or waiting cannot
/// help.
///
/// # Cancel safety
///
/// Dropping it gives up its place, and any permit that it had been handed goes to the next waiter.
///
/// # Panics
///
/// If it is polled again after it has finished. With a deadline, also where a
/// [`Wait`](crate::Wait) would for lack of a timer.
#[must_use = "nothing is waited for until `blocking` or `.await`"]
pub struct PermitWait {
    state: Arc<InFlightState>,
    stage: Stage,
    patience: Option<Duration>,
    /// Fixed when it first has to wait, on the limit's clock.
    deadline: Option<u64>,
    #[cfg(any(feature = "tokio", feature = "any-runtime"))]
    timer: Timer,
}

enum Stage {
    New(PermitsRequest),
    Queued(Queued),
    Finished,
}

impl PermitWait {
    pub(crate) fn new(state: Arc<InFlightState>, request: PermitsRequest) -> Self {
        Self {
            state,
            stage: Stage::New(request),
            patience: None,
            deadline: None,
            #[cfg(any(feature = "tokio", feature = "any-runtime"))]
            timer: Timer::default(),
        }
    }

    /// Fails with [`Outcome::Limited`] if it has no permit `patience` after the wait's start.
    pub fn within(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// Blocks this thread until the call has its permit.
    pub fn blocking(mut self) -> Result<Permit, Decision> {
        let entered = block_on(|waker| self.advance(waker));
        self.state.traced(entered)
    }

    /// One poll, for the models, which have no timer.
    #[cfg(dripgate_loom)]
    pub fn poll_once(&mut self, waker: &Waker) -> Option<Result<Permit, Decision>> {
        if let Progress::Done(result) = self.advance(waker) { Some(result) } else { None }
    }

    /// Does all that can be done now.
    fn advance(&mut self, waker: &Waker) -> Progress<Result<Permit, Decision>> {
        let state = &*self.state;
        let (semaphores, clock) = (&state.semaphores, &state.settings.clock);
        let queued = match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::New(request) => {
                let max_waiters = state.settings.max_waiters;
                let may_queue = max_waiters > 0 && self.patience != Some(Duration::ZERO);
                match state.try_enter(request) {
                    Err(refusal) if may_queue && refusal.outcome() == Outcome::Limited => {}
                    result => return Progress::Done(result),
                }
                match semaphores.join(request, max_waiters, waker) {
                    Ok(Joined::Queued(queued)) => queued,
                    Ok(Joined::Admitted(permits)) => {
                        return Progress::Done(Ok(state.permit(permits)));
                    }
                    Err(refusal) => return Progress::Done(Err(refusal)),
                }
            }
            Stage::Queued(queued) => match semaphores.poll(queued, waker) {
                Some(result) => return Progress::Done(result.map(|permits| state.permit(permits))),
                None => queued,
            },
            Stage::Finished => panic!("a finished `PermitWait` was polled again"),
        };
        self.stage = Stage::Queued(queued);
        let deadline = self.patience.map_or(u64::MAX, |patience| {
            *self.deadline.get_or_insert_with(|| clock.now() + nanos(patience))
        });
        if (self.patience.is_none() || clock.now() < deadline)
            && let Some(sleep) = clock.sleep_until(deadline, queued.ticket, waker)
        {
            return Progress::Sleep(sleep);
        }
        self.stage = Stage::Finished;
        Progress::Done(semaphores.give_up(queued).map(|permits| state.permit(permits)))
    }
}

#[cfg(any(feature = "tokio", feature = "any-runtime"))]
impl Future for PermitWait {
    type Output = Result<Permit, Decision>;

    fn poll(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Self::Output> {
        let mut timer = std::mem::take(&mut self.timer);
        let polled = timer.poll(context, |waker| self.advance(waker));
        self.timer = timer;
        polled.map(|entered| self.state.traced(entered))
    }
}

impl Drop for PermitWait {
    fn drop(&mut self) {
        if let Stage::Queued(queued) = self.stage
            && let Ok(permits) = self.state.semaphores.give_up(queued)
        {
            self.state.semaphores.leave(permits);
        }
    }
}

impl fmt::Debug for PermitWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut wait = f.debug_struct("PermitWait");
        wait.field("name", &self.state.name())
            .field("within", &self.patience)
            .finish_non_exhaustive()
    }
}
