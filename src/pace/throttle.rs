//! Decides what one adapter asks of its limit, and when it gives tokens back.
//!
//! 1. Nothing moves before it is paid for, and it is paid for only by a wait. So adapters queue in
//!    order, and never cause a refusal that could start a block.
//! 2. An adapter that has not had to wait asks for exactly what its call needs.
//! 3. One that has had to wait asks for twice what it used of its last turn, up to a full turn. So
//!    busy adapters get equal turns whatever their buffers, as in deficit round robin, and one that
//!    falls silent has taken little. An adapter that is alone counts only its small calls.
//! 4. What is left goes back as soon as the other end is not ready, and is not spent once stale. A
//!    bucket that has no room for it waits one timer tick first, since a full pipe soon drains. Among
//!    others it waits longer, since the other end may be a pacer that is waiting for its own turn.
//! 5. A wait has a deadline a little past its expected turn, and is then made anew. So a turn that
//!    was sized for a fast policy is not waited for under a slow one, and one that nobody came for
//!    is not added to a burst that has refilled since.
//! 6. One that shares a bucket and spreads its calls over time, as under a second, slower pacer,
//!    queues for its next turn before this one runs out. It could not make up for time in the queue.
//! 7. Adapters that have used up a short fixed window together spread the next ones over their length.
//!    One that is held back by something else then finds room all through the window.

use std::task::{Poll, ready};
use std::time::Duration;

use super::credit::Credit;
use super::driver::{Driver, Pause};
use super::sizes::{Sizes, Unit};
use super::streak::Streak;
use crate::algorithm::Outcome;
use crate::clock::nanos;
use crate::decision::Decision;
use crate::engine::new_ticket;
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
    unit: Unit,
    sizes: Sizes,
    wait: Option<Wait>,
    asked: Asked,
    /// Queued early by rule 6, or to keep a small bucket from overflowing.
    next_turn: Option<QueuedTurn>,
    /// Deadlines missed since the last grant.
    misses: u32,
    /// Between two turns of a window, so that the others that it woke get theirs.
    pause: Option<Pause>,
    /// Until rule 4 applies, while the other end is not ready.
    grace: Option<Pause>,
    /// Whether anything has passed since the other end was last not ready.
    has_moved: bool,
    credit: Credit,
    streak: Streak,
}

struct QueuedTurn {
    wait: Wait,
    cost: u64,
    /// The time for which it is expected.
    due: u64,
}

/// What the latest wait asked for.
#[derive(Default)]
struct Asked {
    cost: u64,
    policy: Option<Policy>,
    at: u64,
    deadline: u64,
    did_not_fit: bool,
}

impl Throttle {
    pub(super) fn new(route: Route, unit: Unit) -> Self {
        Self {
            sizes: Sizes::new(route.policy(), unit),
            route,
            unit,
            wait: None,
            asked: Asked::default(),
            next_turn: None,
            misses: 0,
            pause: None,
            grace: None,
            has_moved: false,
            credit: Credit::default(),
            streak: Streak::default(),
        }
    }

    /// As much of `wanted` as one call may move under the policy in force.
    pub(super) fn call_size(&mut self, wanted: u64) -> u64 {
        self.follow_policy();
        if self.streak.since_pause == 0 && self.sizes.spreads() {
            // Or a newcomer would take all that the others have left for the rest of the window.
            self.streak.is_shared |= self.sizes.is_being_spread(&self.peek(1));
        }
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
        let is_open =
            self.sizes.policy.algorithm() == Algorithm::Unlimited && !self.route.is_blocked();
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
        // A turn of bytes may be short, as a window's last is.
        let least = if self.unit == Unit::Bytes { 1 } else { wanted };
        self.poll_at_least(least, wanted, driver)
    }

    /// The same for no less than `least`, which is saved up over several turns if need be.
    pub(super) fn poll_at_least(
        &mut self,
        least: u64,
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
            let call_size = self.call_size(wanted);
            let need = call_size.max(least);
            // What is kept through a long pause would be spent in another window.
            let short_call =
                if self.sizes.spreads() { Some(least) } else { self.streak.short_call };
            let enough = short_call.unwrap_or(need).clamp(least, need);
            let mut expected = 0;
            match waited {
                Some(Ok(receipt)) => {
                    self.collect(receipt);
                    if self.credit.left() >= least {
                        return Poll::Ready(Ok(self.credit.left().min(need)));
                    }
                }
                Some(Err(refusal)) => expected = self.retry(refusal, least)?,
                None if self.credit.left() >= enough => {
                    // These tokens may date from before a block.
                    if !self.route.is_blocked() {
                        return Poll::Ready(Ok(self.credit.left().min(need)));
                    }
                    self.release();
                }
                None => {}
            }
            if self.shares_a_window() && self.streak.since_pause >= self.sizes.turn {
                self.streak.since_pause = 0;
                let ends = self.streak.resumed_at.saturating_add(self.streak.lead);
                let span = ends.saturating_sub(self.now()).max(TICK);
                self.pause = Some(Pause::new(self.route.engine.clock(), span));
            } else {
                let left = self.credit.left();
                let most = self.sizes.call(wanted).max(call_size.saturating_sub(left));
                self.ask(most.min(need.saturating_sub(left)), expected);
            }
        }
    }

    pub(super) fn spend(&mut self, tokens: u64) {
        self.credit.spend(tokens);
        (self.grace, self.has_moved) = (None, true);
        if tokens < self.sizes.turn || self.streak.is_shared {
            self.streak.spent = self.streak.spent.saturating_add(tokens);
        }
        if self.streak.round > 0 {
            self.queue_ahead();
        }
    }

    /// Rule 6. A round is one trip through the queue.
    fn queue_ahead(&mut self) {
        let (now, left) = (self.now(), self.credit.left());
        self.streak.ends = now.saturating_add(self.sizes.longest_gap(self.streak.round));
        let elapsed = now.saturating_sub(self.streak.granted_at);
        let is_queued = self.next_turn.is_some() || self.wait.is_some();
        if elapsed >= TICK && self.streak.runs_low(left, elapsed) && !is_queued {
            let cost = self.streak.wanted_ahead(left).min(self.sizes.most_ahead(true));
            self.next_turn = self.join_queue(cost, self.due(&self.peek(cost), 0));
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
        let has_more = self.credit.left() > 0 || self.next_turn.is_some();
        if has_more && self.grace.is_none() {
            let Streak { round, short_call, .. } = self.streak;
            // A peer that is stuck for good must not hold one turn after another.
            let span = if round > 0 && self.has_moved {
                Some(self.sizes.longest_gap(round))
            } else {
                self.loses_refunds(short_call).then_some(TICK)
            };
            self.grace = span.map(|span| Pause::new(self.route.engine.clock(), span));
        }
        self.has_moved = false;
        if let Some(grace) = self.grace.as_mut().filter(|_| has_more) {
            if driver.poll_pause(grace).is_pending() {
                return;
            }
            // It asked for too much, and that is lost.
            self.streak.spent = 0;
        }
        self.release();
    }

    /// Leaves the queue, and gives back all that has not been spent.
    pub(super) fn release(&mut self) {
        (self.next_turn, self.wait, self.pause, self.grace) = (None, None, None, None);
        self.streak.since_pause = self.streak.since_pause.saturating_sub(self.credit.left());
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
        let policy = self.route.policy();
        if policy != self.sizes.policy {
            self.sizes = Sizes::new(policy, self.unit);
            (self.next_turn, self.streak.round) = (None, 0);
            self.credit.refund();
        }
    }

    fn loses_refunds(&self, short_call: Option<u64>) -> bool {
        self.streak.has_waited && self.sizes.loses_refunds(short_call)
    }

    fn shares_a_window(&self) -> bool {
        self.streak.is_shared && self.sizes.refills_in_steps()
    }

    /// How long a second wait is expected to take, or the refusal if none can help.
    fn retry(&mut self, refusal: Decision, least: u64) -> Result<u64, Decision> {
        // A call of several turns would never go, if each missed deadline cost it the earlier ones.
        let is_saving_up = least > self.asked.cost && refusal.outcome() == Outcome::Limited;
        if is_saving_up {
            self.next_turn = None;
        } else {
            self.release();
        }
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
                self.release();
                Err(crate::limiter::report::decided(&self.route.engine, self.route.key, refusal))
            }
        }
    }

    /// Starts to wait for the `missing` tokens of a call, or for more by rule 3.
    fn ask(&mut self, missing: u64, expected: u64) {
        let (peeked, now) = (self.peek(missing), self.now());
        let Streak { has_waited, is_shared, round, .. } = self.streak;
        let ahead = self.streak.wanted_ahead(self.credit.left());
        let mut cost = missing.max(ahead.min(self.sizes.most_ahead(is_shared)));
        if self.sizes.takes_remainder(peeked.remaining()) {
            cost = cost.min(peeked.remaining());
        }
        let due = self.due(&peeked, expected);
        let mut queued = self.next_turn.take();
        if self.sizes.overflows() && cost == self.sizes.turn && has_waited {
            queued = queued.or_else(|| self.join_queue(cost, due));
            self.next_turn = self.join_queue(cost, due);
        } else if round == 0 {
            queued = None;
        }
        let QueuedTurn { wait, cost, due } = queued.unwrap_or_else(|| QueuedTurn {
            wait: Wait::new(self.route.clone(), cost),
            cost,
            due,
        });
        let margin = self.sizes.slip().saturating_mul(1 << self.misses.min(MOST_MISSES));
        let patience = due.saturating_sub(now).saturating_add(margin);
        self.wait = Some(wait.within(Duration::from_nanos(patience)).untraced());
        self.asked = Asked {
            cost,
            policy: Some(self.sizes.policy),
            at: now,
            deadline: now.saturating_add(patience),
            did_not_fit: !peeked.is_allowed() && cost >= missing,
        };
    }

    /// When a turn is expected, by a peek and by the `expected` wait that a refusal has named.
    fn due(&self, peeked: &Decision, expected: u64) -> u64 {
        self.now().saturating_add(peeked.retry_after().map_or(0, nanos).max(expected))
    }

    /// A wait that has its place before it is polled.
    fn join_queue(&self, cost: u64, due: u64) -> Option<QueuedTurn> {
        let queued =
            self.route.engine.join_queue((self.route.key, cost), new_ticket(), u64::MAX).ok()?;
        Some(QueuedTurn {
            wait: Receipt::single(self.route.engine.clone(), queued).wait(),
            cost,
            due,
        })
    }

    fn collect(&mut self, receipt: Receipt) {
        let now = self.now();
        let has_waited = self.asked.did_not_fit || now.saturating_sub(self.asked.at) >= SLEPT;
        if has_waited || self.streak.round > 0 {
            let peeked = self.peek(1);
            self.streak.has_waited = true;
            self.streak.is_shared = self.sizes.is_shared(&peeked, receipt.cost());
            let queues_ahead = self.streak.is_shared && self.sizes.allows_queueing_ahead();
            self.streak.round = peeked.retry_after().filter(|_| queues_ahead).map_or(0, nanos);
        }
        if self.streak.since_pause == 0 {
            self.streak.resumed_at = now;
        }
        self.streak.since_pause = self.streak.since_pause.saturating_add(receipt.cost());
        let spreads = self.streak.is_shared && self.sizes.spreads();
        self.streak.lead = if spreads { self.sizes.lead_in_window(&self.peek(1)) } else { 0 };
        self.credit.add(receipt);
        self.streak.granted_at = now;
        self.streak.ends = now.saturating_add(self.sizes.longest_gap(self.streak.round));
        (self.streak.spent, self.streak.short_call, self.misses) = (0, None, 0);
    }

    fn peek(&self, cost: u64) -> Decision {
        self.route.engine.peek_n(self.route.key, cost)
    }

    fn now(&self) -> u64 {
        self.route.engine.clock().now()
    }
}
