//! One waiter's way: to the head of its queue, to a turn on the server, and out.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::poll_immediate;

use crate::algorithm::{Figures, Outcome};
use crate::clock::{Clock, END_OF_TIME, nanos};
use crate::decision::Decision;
use crate::fleet::redis::limiter::key_limit::KeyLimit;
use crate::fleet::redis::limiter::local::new_ticket;
use crate::fleet::redis::limiter::queue::Queued;
use crate::fleet::redis::limiter::receipt::RedisReceipt;
use crate::fleet::redis::limiter::uncancellable::to_the_end;
use crate::fleet::redis::wire::Operation;
use crate::limiter::wait::{Progress, Timer};
use crate::policy::{Algorithm, Policy};

/// How often the head asks whether anything has changed.
const RECHECK: u64 = 1_000_000_000;
/// This long before its turn, the head lets the next waiter ask. So neither a round trip nor a
/// late timer costs a turn.
const LOOKAHEAD: u64 = 20_000_000;

/// Finds the key's limit anew, since its tier may change.
pub(super) type FindLimit<'a> = Box<dyn Fn() -> KeyLimit + Send + Sync + 'a>;

/// An admitted call, which is given back unless it is taken.
struct Reservation(Option<RedisReceipt>);

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(receipt) = self.0.take() {
            receipt.cancel();
        }
    }
}

struct Waiter<'a> {
    find_limit: FindLimit<'a>,
    cost: u64,
    clock: Clock,
    deadline: u64,
}

pub(super) async fn wait(
    find_limit: FindLimit<'_>,
    cost: u64,
    patience: Option<Duration>,
) -> Result<RedisReceipt, Decision> {
    if cost == 0 {
        return RedisReceipt::acquire(find_limit(), cost).await;
    }
    let clock = find_limit().context.store.context().clock.clone();
    let deadline = clock.now().saturating_add(patience.map_or(END_OF_TIME, nanos)).min(END_OF_TIME);
    let waiter = Waiter { find_limit, cost, clock, deadline };
    let mut head = None;
    loop {
        let first = match head.take() {
            Some(first) => first,
            None => waiter.reach_head().await.map_err(|it| (waiter.find_limit)().traced(it))?,
        };
        let (key_limit, patience) =
            ((waiter.find_limit)(), deadline.saturating_sub(waiter.clock.now()));
        let (policy, runtime) =
            (key_limit.policy(), key_limit.context.store.context().runtime.clone());
        let answer;
        (answer, head) =
            to_the_end(runtime, ask(key_limit.clone(), cost, patience, first), drop).await;
        match answer {
            Ok(turn) => {
                if let Some(receipt) = waiter.keep(turn, (&key_limit, policy), &mut head).await {
                    return Ok(receipt);
                }
            }
            Err(refusal) => match refusal.retry_after().map(nanos).filter(|wait| *wait <= patience)
            {
                Some(wait) => waiter.sleep_until(waiter.clock.now() + wait.min(RECHECK)).await,
                None => return Err(key_limit.traced(refusal)),
            },
        }
    }
}

/// If nobody takes the result, the turn is given back before the next waiter asks.
async fn ask(
    key_limit: KeyLimit,
    cost: u64,
    patience: u64,
    head: Queued,
) -> (Result<Reservation, Decision>, Option<Queued>) {
    let room = head.replace_room(0).checked_sub(cost);
    let mut asking =
        pin!(RedisReceipt::request(key_limit, Operation::Wait { cost, patience }, (cost, 1)));
    // The first poll queues the call.
    let (answer, head) = match (poll_immediate(&mut asking).await, room) {
        (Some(answer), _) => (answer, Some(head)),
        (None, None) => (asking.await, Some(head)),
        (None, Some(room)) => {
            head.replace_room(room);
            drop(head);
            (asking.await, None)
        }
    };
    (answer.map(|receipt| Reservation(Some(receipt))), head)
}

impl Waiter<'_> {
    async fn sleep_until(&self, time: u64) {
        let (mut timer, ticket) = (Timer::default(), new_ticket());
        let advance = |waker: &_| {
            let sleep =
                (self.clock.now() < time).then(|| self.clock.sleep_until(time, ticket, waker));
            sleep.flatten().map_or(Progress::Done(()), Progress::Sleep)
        };
        poll_fn(|context| timer.poll(context, advance)).await;
    }

    async fn reach_head(&self) -> Result<Queued, Decision> {
        let key_limit = (self.find_limit)();
        let queued = Queued::join(key_limit.context.queues.of(key_limit.count_hash()), self.cost);
        tokio::select! {
            biased;
            () = queued.is_first() => Ok(queued),
            refusal = self.miss_deadline(key_limit, queued.ahead), if self.deadline < END_OF_TIME => Err(refusal),
        }
    }

    /// Ends when it is known that a waiter with the cost `ahead` before it cannot go in time.
    async fn miss_deadline(&self, key_limit: KeyLimit, mut ahead: u64) -> Decision {
        let mut has_expired = false;
        loop {
            // A patience of zero still leaves time for one round trip.
            let peeked =
                key_limit.clone().peek(self.cost.min(key_limit.policy().burst().max(1))).await;
            let wait = forecast(key_limit.policy(), peeked, ahead, self.cost);
            if peeked.outcome() != Outcome::Allowed && peeked.retry_after().is_none() {
                return peeked;
            } else if has_expired || wait > self.deadline.saturating_sub(self.clock.now()) {
                let outcome = if peeked.is_allowed() { Outcome::Limited } else { peeked.outcome() };
                let figures = Figures { retry_after: wait.max(1), ..peeked.figures() };
                let refusal = Decision::new(outcome, figures);
                return if peeked.is_degraded() { refusal.degraded() } else { refusal };
            }
            self.sleep_until(self.deadline).await;
            (has_expired, ahead) = (true, 0);
        }
    }

    /// Sleeps until the turn. `None` if it was given back, to ask again.
    async fn keep(
        &self,
        mut turn: Reservation,
        (key_limit, policy): (&KeyLimit, Policy),
        head: &mut Option<Queued>,
    ) -> Option<RedisReceipt> {
        let (admitted, now) = (turn.0.as_ref()?.decision(), self.clock.now());
        let due = now.saturating_add(nanos(admitted.delay()));
        let (nearly_due, mut recovers) =
            (due.saturating_sub(LOOKAHEAD), now + nanos(admitted.reset_after()));
        while self.clock.now() < nearly_due {
            self.sleep_until(nearly_due.min(self.clock.now() + RECHECK)).await;
            let (current, peeked) = ((self.find_limit)(), key_limit.clone().peek(1).await);
            let now = self.clock.now();
            let before = std::mem::replace(&mut recovers, now + nanos(peeked.reset_after()));
            let has_moved = current.plan != key_limit.plan;
            // A cost above the burst would lose what it has saved up, unless nothing is left of it.
            let may_move_up = recovers + LOOKAHEAD < before
                && !peeked.is_degraded()
                && (self.cost <= policy.burst() || peeked.used() == 0);
            if key_limit.known_block().is_some() || now < nearly_due && (has_moved || may_move_up) {
                return None;
            }
        }
        if let Some(head) = head.take() {
            head.replace_room(room_after(policy, admitted));
        }
        self.sleep_until(due).await;
        turn.0.take_if(|_| key_limit.known_block().is_none()).map(RedisReceipt::due)
    }
}

/// The cost that can follow an admitted call without being refused, or given a distant turn.
fn room_after(policy: Policy, admitted: Decision) -> u64 {
    let spare = u128::from(LOOKAHEAD.saturating_sub(nanos(admitted.delay())));
    let refill = || (spare * u128::from(policy.count()) / u128::from(policy.period_ns())) as u64;
    match policy.algorithm() {
        Algorithm::LeakyBucket => refill().saturating_sub(1),
        algorithm if algorithm.is_bucket() => admitted.remaining() + refill(),
        _ => admitted.remaining(),
    }
}

/// No more than the wait of `cost`, if nobody gives up.
fn forecast(policy: Policy, peeked: Decision, ahead: u64, cost: u64) -> u64 {
    let [count, period, burst] =
        [policy.count(), policy.period_ns(), policy.burst()].map(u128::from);
    let (ahead, wait) = (u128::from(ahead), peeked.retry_after().map_or(0, nanos));
    let total = u128::from(peeked.used()) + ahead + u128::from(cost);
    let span = match policy.algorithm() {
        algorithm if algorithm.stores_nothing() => 0,
        algorithm if algorithm.is_bucket() && peeked.outcome() == Outcome::Limited => {
            u128::from(wait) + ahead * period / count
        }
        // What is used is rounded up.
        Algorithm::LeakyBucket => (total - u128::from(cost)).saturating_sub(1) * period / count,
        algorithm if algorithm.is_bucket() => total.saturating_sub(burst + 1) * period / count,
        _ => {
            (ahead + u128::from(cost)).div_ceil(count).saturating_sub(2)
                * u128::from(policy.shortest_period())
        }
    };
    wait.max(u64::try_from(span).unwrap_or(u64::MAX))
}
