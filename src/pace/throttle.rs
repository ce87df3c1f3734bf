//! One adapter's dealings with its limit: what to ask for, and when to give it back.
//!
//! 1. Nothing moves before it is paid for, and it is paid for only by a wait. So adapters queue in
//!    order, and never cause a refusal that could start a block.
//! 2. An adapter that has not had to wait asks for exactly what its call needs.
//! 3. One that has had to wait, and makes small calls, asks for twice what those used of its last
//!    turn, up to a full turn. So busy adapters get equal turns whatever their buffers, as in deficit
//!    round robin, and one that falls silent has taken little.
//! 4. What is left goes back as soon as the other end is not ready, and is not spent once stale. A
//!    bucket that has no room for it waits one timer tick first, since a full pipe soon drains.
//! 5. A wait has a deadline a little past its foreseen turn, and is then made anew. So a turn that
//!    was sized for a fast policy is not waited for under a slow one, and one that nobody came for
//!    is not added to a burst that has refilled since.

use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use super::credit::Credit;
use super::driver::{Driver, Pause};
use super::sizes::{Sizes, Unit};
use crate::algorithm::Outcome;
use crate::clock::nanos;
use crate::decision::Decision;
use crate::engine::{Engine, new_ticket};
use crate::limiter::wait::Wait;
use crate::limiter::{Receipt, Route};
use crate::policy::{Algorithm, Policy};

/// A wait that took this many nanoseconds has slept. A peek does not see a window's waiters.
const SLEPT: u64 = 100_000;
/// The shortest sleep that timers have.
const TICK: u64 = 1_000_000;
/// Each miss doubles the next deadline's margin, which by then is past the end of time.
const MOST_MISSES: u32 = 40;

pub(super) struct Throttle {
    route: Route,
    engine: Arc<Engine>,
    unit: Unit,
    sizes: Sizes,
    wait: Option<Wait>,
    asked: Asked,
    /// The turn after that. Its place in the queue keeps a small bucket from overflowing.
    /// With the time for which it is foreseen.
    next_wait: Option<(Wait, u64)>,
    /// Deadlines missed since the last grant.
    misses: u32,
    /// Between two turns of a window, so that the others that it woke get theirs.
    pause: Option<Pause>,
    /// Until rule 4 applies, while the other end is not ready.
    grace: Option<Pause>,
    credit: Credit,
    streak: Streak,
}

/// The terms of the latest wait.
#[derive(Default)]
struct Asked {
    cost: u64,
    policy: Option<Policy>,
    at: u64,
    deadline: u64,
    did_not_fit: bool,
}

/// A run of calls with no idle time between them.
#[derive(Default)]
struct Streak {
    has_waited: bool,
    /// Whether others were using the limit when it last had to wait.
    is_shared: bool,
    /// A call after this time starts a new streak.
    ends: u64,
    /// What calls smaller than a turn have spent since the last one was granted.
    in_small_calls: u64,
    /// What the writer took, if it has cut a call short since then.
    short_call: Option<u64>,
    /// What it has been granted since it last let the others have a turn.
    since_pause: u64,
}

impl Throttle {
    pub(super) fn new(route: Route, unit: Unit) -> Self {
        let engine = route.engine();
        Self {
            sizes: Sizes::new(engine.policy(), unit),
            route,
            engine,
            unit,
            wait: None,
            asked: Asked::default(),
            next_wait: None,
            misses: 0,
            pause: None,
            grace: None,
            credit: Credit::default(),
            streak: Streak::default(),
        }
    }

    /// As much of `wanted` as one call may move under the policy in force.
    pub(super) fn call_size(&mut self, wanted: u64) -> u64 {
        self.follow_policy();
        let size = self.sizes.call(wanted);
        if size == wanted || self.shares_a_window() {
            return size;
        }
        let spare = self.peek(1).remaining().saturating_add(self.credit.left());
        size.max(self.sizes.call_from_spare(wanted, spare))
    }

    /// Whether calls of any size may go without being counted.
    pub(super) fn is_open(&mut self) -> bool {
        self.follow_policy();
        let is_open = self.sizes.policy.algorithm() == Algorithm::Unlimited
            && !self.engine.is_blocked(self.route.hash);
        if is_open {
            self.release();
        }
        is_open
    }

    /// Waits until some of `wanted` may move, and says how much: all of an item, or at least a
    /// byte. Follow it with [`spend`](Self::spend) or [`release`](Self::release).
    pub(super) fn poll_allowance(
        &mut self,
        wanted: u64,
        driver: impl Driver,
    ) -> Poll<Result<u64, Decision>> {
        if wanted == 0 || self.is_open() {
            return Poll::Ready(Ok(wanted));
        }
        self.release_stale(wanted);
        loop {
            if let Some(pause) = &mut self.pause {
                ready!(driver.poll_pause(pause));
                self.pause = None;
            }
            let waited = ready!(driver.poll_wait(&mut self.wait));
            let need = self.call_size(wanted);
            let mut foreseen = 0;
            match waited {
                Some(Ok(receipt)) => {
                    self.collect(receipt);
                    // A turn of bytes may be short, as a window's last is.
                    if self.unit == Unit::Bytes || self.credit.left() >= need {
                        return Poll::Ready(Ok(self.credit.left().min(need)));
                    }
                }
                Some(Err(refusal)) => foreseen = self.retry(refusal)?,
                None if self.credit.left() >= self.streak.short_call.unwrap_or(need).min(need) => {
                    // These tokens may date from before a block.
                    if !self.engine.is_blocked(self.route.hash) {
                        return Poll::Ready(Ok(self.credit.left().min(need)));
                    }
                    self.release();
                }
                None => {}
            }
            if self.shares_a_window() && self.streak.since_pause >= self.sizes.turn {
                self.streak.since_pause = 0;
                self.pause = Some(Pause::new(self.engine.clock(), TICK));
            } else {
                self.ask(need - self.credit.left(), foreseen);
            }
        }
    }

    pub(super) fn spend(&mut self, tokens: u64) {
        self.credit.spend(tokens);
        self.grace = None;
        if tokens < self.sizes.turn {
            self.streak.in_small_calls = self.streak.in_small_calls.saturating_add(tokens);
        }
    }

    /// Spends less than was allowed. Among others, or if a refund would be lost, the rest of the turn
    /// is kept for the next call.
    pub(super) fn spend_short(&mut self, tokens: u64) {
        self.spend(tokens);
        if self.streak.is_shared || self.loses_refunds(Some(tokens)) {
            self.streak.short_call = Some(tokens);
        } else {
            self.release();
        }
    }

    /// Rule 4, for when the other end has just been pending.
    pub(super) fn stall(&mut self, driver: impl Driver) {
        let has_more = self.credit.left() > 0 || self.next_wait.is_some();
        if has_more && self.loses_refunds(self.streak.short_call) {
            let grace = self.grace.get_or_insert_with(|| Pause::new(self.engine.clock(), TICK));
            if driver.poll_pause(grace).is_pending() {
                return;
            }
            // It asked for too much, and that is lost.
            self.streak.in_small_calls = 0;
        }
        self.release();
    }

    /// Leaves the queue, and gives back all that has not been spent.
    pub(super) fn release(&mut self) {
        (self.next_wait, self.wait, self.pause, self.grace) = (None, None, None, None);
        self.credit.refund();
    }

    fn release_stale(&mut self, wanted: u64) {
        let now = self.now();
        if self.wait.is_none() {
            if self.pause.is_none() && now > self.streak.ends {
                self.release();
                self.streak = Streak::default();
            }
        } else if now > self.asked.deadline {
            self.misses += 1;
            self.release();
        } else if self.asked.cost > self.sizes.turn.max(self.sizes.call(wanted)) {
            self.release();
        }
    }

    fn follow_policy(&mut self) {
        let moved_to = self.route.moved_from(&self.engine);
        let policy = moved_to.as_ref().unwrap_or(&self.engine).policy();
        if moved_to.is_some() || policy != self.sizes.policy {
            moved_to.into_iter().for_each(|engine| self.engine = engine);
            self.sizes = Sizes::new(policy, self.unit);
            self.next_wait = None;
            self.credit.refund();
        }
    }

    fn loses_refunds(&self, short_call: Option<u64>) -> bool {
        self.streak.has_waited && self.sizes.loses_refunds(short_call)
    }

    fn shares_a_window(&self) -> bool {
        self.streak.is_shared && self.sizes.refills_in_steps()
    }

    /// How long a second wait is foreseen to take, or the refusal if none can help.
    fn retry(&mut self, refusal: Decision) -> Result<u64, Decision> {
        self.release();
        if self.asked.policy != Some(self.sizes.policy) {
            return Ok(0);
        }
        match (refusal.outcome(), refusal.retry_after()) {
            (Outcome::Limited | Outcome::Blocked, Some(wait)) if self.misses < MOST_MISSES => {
                self.misses += 1;
                Ok(nanos(wait))
            }
            _ => {
                self.misses = 0;
                Err(refusal)
            }
        }
    }

    /// Starts to wait for the `missing` tokens of a call, or for more by rule 3.
    fn ask(&mut self, missing: u64, foreseen: u64) {
        let (standing, now) = (self.peek(missing), self.now());
        let Streak { has_waited, is_shared, in_small_calls, .. } = self.streak;
        let ahead = if has_waited { in_small_calls.saturating_mul(2) } else { 0 };
        let mut cost = missing.max(ahead.min(self.sizes.most_ahead(is_shared)));
        if self.sizes.takes_remainder(standing.remaining()) {
            cost = cost.min(standing.remaining());
        }
        let due = now.saturating_add(standing.retry_after().map_or(0, nanos).max(foreseen));
        let mut queued = None;
        if self.sizes.overflows() && cost == self.sizes.turn && has_waited {
            let join = |throttle: &Self| Some((throttle.join_queue(cost)?, due));
            queued = self.next_wait.take().or_else(|| join(self));
            self.next_wait = join(self);
        } else {
            self.next_wait = None;
        }
        let (wait, due) = queued.unwrap_or_else(|| (Wait::new(self.route.clone(), cost), due));
        let margin = self.sizes.slip().saturating_mul(1 << self.misses.min(MOST_MISSES));
        let patience = due.saturating_sub(now).saturating_add(margin);
        self.wait = Some(wait.within(Duration::from_nanos(patience)));
        self.asked = Asked {
            cost,
            policy: Some(self.sizes.policy),
            at: now,
            deadline: now.saturating_add(patience),
            did_not_fit: !standing.is_allowed() && cost >= missing,
        };
    }

    /// A wait that has its place before it is polled.
    fn join_queue(&self, cost: u64) -> Option<Wait> {
        let queued =
            self.engine.join_queue((self.route.hash, cost), new_ticket(), u64::MAX).ok()?;
        Some(Receipt::single(self.engine.clone(), queued).wait())
    }

    fn collect(&mut self, receipt: Receipt) {
        let now = self.now();
        if self.asked.did_not_fit || now.saturating_sub(self.asked.at) >= SLEPT {
            self.streak.has_waited = true;
            self.streak.is_shared = self.sizes.is_shared(&self.peek(1), receipt.cost());
        }
        self.streak.since_pause = self.streak.since_pause.saturating_add(receipt.cost());
        self.credit.add(receipt);
        self.streak.ends = now.saturating_add(self.sizes.life);
        (self.streak.in_small_calls, self.streak.short_call, self.misses) = (0, None, 0);
    }

    fn peek(&self, cost: u64) -> Decision {
        self.engine.peek_n(self.route.hash, cost)
    }

    fn now(&self) -> u64 {
        self.engine.clock().now()
    }
}
