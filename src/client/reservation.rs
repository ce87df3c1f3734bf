//! What a request needs from one limit, and the turn that it holds there.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::algorithm::ledger::Ticket;
use crate::algorithm::{MaxDelay, Request};
use crate::clock::nanos;
use crate::engine::new_ticket;
use crate::limiter::Route;
use crate::limiter::report;
use crate::limiter::wait::{Progress, Timer};
use crate::{Algorithm, Decision, Outcome, Receipt, Wait};

/// A turn that is collected this many nanoseconds after it was expected may have lain unused.
const OVERDUE: u64 = 100_000_000;
/// Nothing wakes a request of cost 0 when its block is lifted, so it looks this often.
const POLL_INTERVAL: u64 = 1_000_000_000;

/// Dropping it gives its turn back.
pub(super) struct Reservation {
    pub route: Route,
    pub cost: u64,
    /// Whether the limit is one for all requests.
    pub is_shared: bool,
    /// With the time at which it is expected to end.
    wait: Option<(Wait, u64)>,
    receipt: Option<Receipt>,
    /// Whether the turn dates from before now, which is when the server would count the request.
    is_stale: bool,
    timer: Timer,
}

impl Reservation {
    pub(super) fn new(route: Route, cost: u64, is_shared: bool) -> Self {
        let timer = Timer::default();
        Self { route, cost, is_shared, wait: None, receipt: None, is_stale: false, timer }
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.route.is_blocked()
    }

    /// Reports a refusal that no [`Wait`] has reported.
    pub(super) fn traced(&self, refusal: Decision) -> Decision {
        report::decided(&self.route.engine, self.route.key, refusal)
    }

    pub(super) fn has_turn(&self) -> bool {
        self.receipt.is_some()
    }

    /// Refuses a request that is known to be late, with `ahead` still to be charged before it.
    pub(super) fn is_in_time(&self, ahead: u128, max_wait: Duration) -> Result<(), Decision> {
        let engine = &self.route.engine;
        // A window has no turns to predict, only room or none.
        let ahead = if self.route.policy().algorithm().is_bucket() { ahead } else { 0 };
        let cost = self.cost.saturating_add(ahead.try_into().unwrap_or(u64::MAX));
        let max_delay = MaxDelay::Until(engine.clock().now() + nanos(max_wait));
        let decision = engine.peek(self.route.key, Request::Reserve { cost, max_delay });
        let is_late = self.cost > 0 && decision.retry_after().is_some_and(|wait| wait > max_wait);
        if is_late { Err(decision) } else { Ok(()) }
    }

    /// Waits for a turn, unless it has one.
    pub(super) fn poll_turn(
        &mut self,
        max_wait: Option<Duration>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Decision>> {
        if self.receipt.is_none() {
            let (wait, expected) = match &mut self.wait {
                Some(waiting) => waiting,
                None => {
                    if self.cost == 0 {
                        ready!(self.poll_block(max_wait, context))?;
                    }
                    let mut wait = Wait::new(self.route.clone(), self.cost);
                    if let Some(max_wait) = max_wait {
                        wait = wait.within(max_wait);
                    }
                    let expected = self.estimate_ready_time();
                    self.wait.insert((wait, expected))
                }
            };
            let receipt = ready!(Pin::new(wait).poll(context))?;
            self.is_stale = self.route.engine.clock().now() > expected.saturating_add(OVERDUE);
            self.wait = None;
            self.receipt = Some(receipt);
        }
        Poll::Ready(Ok(()))
    }

    /// Sits out a block, which a wait for cost 0 would pass.
    fn poll_block(
        &mut self,
        max_wait: Option<Duration>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Decision>> {
        let Route { engine, key } = &self.route;
        let clock = engine.clock();
        self.timer.poll(context, |waker| {
            loop {
                let now = clock.now();
                let Some(end) = engine.blocked_until(key.hash, now) else {
                    return Progress::Done(Ok(()));
                };
                if max_wait.is_some_and(|max_wait| nanos(max_wait) < end - now) {
                    let blocked = engine.peek_n(*key, 0).during_block(Outcome::Blocked, end - now);
                    return Progress::Done(Err(report::decided(engine, *key, blocked)));
                } else if let Some(sleep) =
                    clock.sleep_until(end.min(now + POLL_INTERVAL), new_ticket(), waker)
                {
                    return Progress::Sleep(sleep);
                }
            }
        })
    }

    /// Notes that the request sleeps.
    pub(super) fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Trades a stale turn for a place ahead of all who came after `ticket`, and says whether it
    /// did. Unless others have had turns meanwhile, that wait ends at once.
    pub(super) fn renew(&mut self, ticket: Ticket) -> Result<bool, Decision> {
        let engine = &self.route.engine;
        let policy = self.route.policy();
        // Such a cost never fits, however often it is waited for.
        let is_above_burst = matches!(policy.algorithm(), Algorithm::TokenBucket | Algorithm::Gcra)
            && self.cost > policy.burst();
        if !self.is_stale || is_above_burst {
            return Ok(false);
        }
        // It queues first, or another waiter would take what the refund frees.
        let queued = engine
            .join_queue((self.route.key, self.cost), ticket, u64::MAX)
            .map_err(|no| self.traced(no))?;
        let wait = Receipt::single(engine.clone(), queued).wait();
        self.release();
        self.wait = Some((wait, self.route.engine.clock().now()));
        Ok(true)
    }

    pub(super) fn take_receipt(&mut self) -> Option<Receipt> {
        self.receipt.take()
    }

    pub(super) fn release(&mut self) {
        self.wait = None;
        if let Some(receipt) = self.receipt.take() {
            receipt.refund();
        }
    }

    fn estimate_ready_time(&self) -> u64 {
        let engine = &self.route.engine;
        let wait = engine.peek_n(self.route.key, self.cost).retry_after();
        engine.clock().now() + wait.map_or(0, nanos)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
