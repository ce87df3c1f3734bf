//! A waiter's way through its count's queue: it joins, is polled, and goes or leaves.

use std::task::Waker;

use super::Account;
use super::queue::{Ended, Waiter, within_deadline};
use crate::algorithm::ledger::{Ticket, Withdrawn};
use crate::algorithm::{Figures, MaxDelay, Outcome, Request};
use crate::clock::{SLACK, nanos};
use crate::decision::Decision;
use crate::engine::decide::{Decided, Effect};
use crate::engine::record::ChargeLocation;
use crate::engine::wait_queue::Wakeups;
use crate::engine::word::Stop;
use crate::engine::{Admitted, Call, ChargeRecord, Engine, Key, Plan};

/// How a call stands.
pub(crate) enum WaitStatus {
    /// It may go, by this decision.
    Now(Decision),
    /// It must be polled again when it is woken, and at this time at the latest.
    Later(u64),
}

pub(super) type Joined = Result<Result<Admitted, Decision>, Stop>;

impl Account {
    /// The decision has no figures.
    pub(super) fn enqueue(
        &mut self,
        ticket: Ticket,
        waiter: Waiter,
        plan: &Plan,
        turn: u64,
    ) -> Admitted {
        let mut waiter = waiter;
        waiter.turn = turn;
        self.queue.get_or_insert_default().join(ticket, waiter);
        let record =
            ChargeRecord::new(waiter.key, plan, waiter.cost, ChargeLocation::Waiting(ticket));
        Admitted { decision: Decision::bare(Outcome::Allowed), record }
    }
}

impl Engine {
    /// Admits a call now, or puts it in its count's queue for [`poll_turn`](Self::poll_turn).
    pub(crate) fn join_queue(
        &self,
        (key, cost): (Key, u64),
        ticket: Ticket,
        deadline: u64,
    ) -> Result<Admitted, Decision> {
        if cost == 0 || self.policy(key).algorithm().stores_nothing() && !self.is_blocked(key.hash)
        {
            let call = Call::new(Request::check(cost));
            return self.decide_by_policy(key, call, || self.plan(key)).or_refusal();
        }
        self.help_close_accounts();
        let waiter = Waiter::new(key, cost, deadline);
        let join = |plan: &Plan, account: &mut Account, wakeups: &mut Wakeups| {
            if account.has_waiters() || account.has_turns() {
                self.serve(account, wakeups);
            }
            match plan.is_bucket() {
                #[cfg(feature = "shared")]
                true if self.is_shared() => {
                    self.join_shared_bucket(account, plan, (ticket, waiter))
                }
                true => self.join_bucket(account, plan, (ticket, waiter), wakeups),
                false => self.join_window(account, plan, (ticket, waiter), wakeups),
            }
        };
        let joined = self.on_count((key.hash, || self.plan(key)), |_| Err(Stop::HasAccount), join);
        let joined = joined.unwrap_or_else(|plan| Err(self.refuse_without_room(&plan, true)));
        let mut admitted = joined.map_err(|refusal| self.refuse_waiter(key, refusal))?;
        if admitted.record.is_waiting() {
            admitted.decision = self.with_standing(key, admitted.decision);
        }
        Ok(admitted)
    }

    /// Adds where the key stands to a decision of its queue, which knows only turns.
    fn with_standing(&self, key: Key, decision: Decision) -> Decision {
        if decision.limit() > 0 {
            return decision;
        }
        let peek = Call::with(Effect::Peek, Request::check(0));
        let standing = self.decide_by_policy(key, peek, || self.plan(key)).decision.figures();
        let Figures { retry_after, reset_after, .. } = decision.figures();
        let reset_after = reset_after.max(standing.reset_after);
        Decision::new(decision.outcome(), Figures { retry_after, reset_after, ..standing })
    }

    /// A waiter's refusal, with the figures of its key and of any block.
    fn refuse_waiter(&self, key: Key, refusal: Decision) -> Decision {
        let (refusal, left) = (self.with_standing(key, refusal), self.block_left(key.hash, None));
        left.map_or(refusal, |left| refusal.during_block(Outcome::Blocked, left))
    }

    fn join_bucket(
        &self,
        account: &mut Account,
        plan: &Plan,
        (ticket, waiter): (Ticket, Waiter),
        wakeups: &mut Wakeups,
    ) -> Joined {
        let Waiter { key, cost, deadline, .. } = waiter;
        // Among reserved turns there may be a gap, which the word does not show.
        let max_delay = MaxDelay::Until(if account.has_turns() { u64::MAX } else { deadline });
        let call = Call::new(Request::Reserve { cost, max_delay });
        let Decided { decision, before, time, .. } =
            self.decide_locked(account, plan, call, wakeups)?;
        let (waiting, bucket) = (account.waiting_cost(), before.bucket());
        let Some(ledger) = account.ledger.as_mut().filter(|_| decision.is_allowed()) else {
            return Ok(Err(decision));
        };
        if waiting == 0 && account.blocked_until == 0 && decision.delay().is_zero() {
            let location =
                ChargeLocation::Layer { serial: ledger.layers.push(bucket.units(cost)), time };
            return Ok(Ok(Admitted {
                decision,
                record: ChargeRecord::new(key, plan, cost, location),
            }));
        }
        let turn = ledger.waiters_turn(waiting, cost, &bucket);
        let turn = within_deadline(
            turn.map(|turn| turn.max(account.blocked_until)),
            deadline,
            bucket.now(),
        );
        if turn.is_err() {
            self.serve(account, wakeups);
        }
        Ok(turn.map(|turn| account.enqueue(ticket, waiter, plan, turn)))
    }

    fn join_window(
        &self,
        account: &mut Account,
        plan: &Plan,
        (ticket, waiter): (Ticket, Waiter),
        wakeups: &mut Wakeups,
    ) -> Joined {
        if account.has_waiters() {
            let turn = self.window_turn(account, plan, &waiter, wakeups);
            return Ok(turn.map(|turn| account.enqueue(ticket, waiter, plan, turn)));
        }
        Ok(self.admit_waiter(account, plan, &waiter, wakeups)?.or_else(|refusal| {
            let left = waiter.deadline.saturating_sub(self.clock.now());
            match refusal.retry_after().map(nanos) {
                // What is close is left to the queue, whose reckoning counts no time twice.
                Some(wait) if wait <= left.saturating_add(SLACK) => {
                    Ok(account.enqueue(ticket, waiter, plan, 0))
                }
                _ => Err(refusal),
            }
        }))
    }

    /// Turns a reservation into a waiter, which can move up. It keeps its place.
    pub(crate) fn start_waiting(&self, record: &mut ChargeRecord) {
        let (ChargeLocation::Reserved(ticket), key, cost) =
            (record.location, record.key, record.cost)
        else {
            return;
        };
        let start = |account: &mut Account, wakeups: &mut Wakeups| {
            self.serve_after(account, wakeups, |account, bucket, _| {
                let (mut turn, waiting) = (0, account.waiting_cost());
                if let (Some(ledger), Some(bucket)) = (&mut account.ledger, bucket) {
                    match ledger.withdraw(ticket, 0, bucket) {
                        Withdrawn::Gone(serial) => {
                            return record.location =
                                ChargeLocation::Layer { serial, time: bucket.now() };
                        }
                        Withdrawn::Early(start) => {
                            let reserved = bucket.turn_from(start, cost);
                            let at_the_back = ledger.waiters_turn(waiting, cost, bucket);
                            turn = reserved.into_iter().chain(at_the_back).min().unwrap_or(0);
                        }
                        Withdrawn::Forgotten => {}
                    }
                }
                let (waiter, plan) = (Waiter::new(key, cost, u64::MAX), account.plan);
                record.location = account.enqueue(ticket, waiter, &plan, turn).record.location;
            });
        };
        if self.with_open_account(key.hash, record.salt, start).is_none() {
            // A reset has closed the account, and the first poll joins a queue anew.
            record.location = ChargeLocation::Waiting(ticket);
        }
    }

    /// Whether the call of `record` may go, and the record of its charge once it may. `None` if it
    /// was not waiting. A charge that a block has overtaken goes back in the queue, under `ticket`.
    /// On an error it holds nothing any more.
    pub(crate) fn poll_turn(
        &self,
        record: &mut ChargeRecord,
        (ticket, deadline): (Ticket, u64),
        waker: &Waker,
    ) -> Option<Result<WaitStatus, Decision>> {
        let (key, cost) = (record.key, record.cost);
        let mut joins = cost > 0 && !record.is_waiting() && self.is_blocked(key.hash);
        loop {
            if joins {
                let ticket =
                    if let ChargeLocation::Waiting(own) = record.location { own } else { ticket };
                self.refund(&record.take(), u64::MAX);
                match self.join_queue((key, cost), ticket, deadline) {
                    Ok(Admitted { decision, record: joined }) => {
                        *record = joined;
                        if !joined.is_waiting() {
                            return Some(Ok(WaitStatus::Now(decision)));
                        }
                    }
                    Err(refusal) => return Some(Err(refusal)),
                }
            }
            let ChargeLocation::Waiting(ticket) = record.location else { return None };
            let poll = |account: &mut Account, wakeups: &mut Wakeups| {
                self.poll_in_account(account, (ticket, deadline), waker, wakeups)
            };
            match self.with_open_account(key.hash, record.salt, poll).flatten() {
                Some(Ok(alarm)) => return Some(Ok(WaitStatus::Later(alarm))),
                Some(Err(Ended::Admitted(admitted))) => {
                    *record = admitted.record;
                    return Some(Ok(WaitStatus::Now(admitted.decision)));
                }
                Some(Err(Ended::Refused(refusal))) => {
                    record.take();
                    return Some(Err(self.refuse_waiter(key, refusal)));
                }
                Some(Err(Ended::Requeued)) | None => joins = true,
            }
        }
    }

    /// When the waiter must look again, or how its wait has ended. `None` if it is not here.
    fn poll_in_account(
        &self,
        account: &mut Account,
        (ticket, deadline): (Ticket, u64),
        waker: &Waker,
        wakeups: &mut Wakeups,
    ) -> Option<Result<u64, Ended>> {
        let queue = account.queue.as_mut()?;
        queue.waiters.set_waker(ticket, None, wakeups);
        if let Some(waiter) = queue.waiters.get_mut(ticket) {
            let is_new = std::mem::replace(&mut waiter.deadline, deadline) != deadline;
            let now = self.clock.now();
            match queue.next_forecast.is_some_and(|time| time <= now) {
                true => self.reschedule(account, wakeups),
                false => self.serve(account, wakeups),
            }
            let queue = account.queue.as_mut()?;
            let is_head = queue.head().is_some_and(|(head, _)| head.ticket == ticket);
            let turn = queue.waiters.get_mut(ticket).map(|waiter| waiter.turn).filter(|_| !is_head);
            if let Some(turn) = turn.filter(|turn| now >= deadline || is_new && *turn > deadline) {
                let refusal = Decision::limited_for(turn.max(queue.head_due).saturating_sub(now));
                queue.end(ticket, Ended::Refused(refusal), wakeups);
                #[cfg(feature = "shared")]
                self.close_turn(account, ticket, u64::MAX);
                self.serve(account, wakeups);
            } else if let Some(alarm) = queue.sleep(ticket, now, waker, wakeups) {
                return Some(Ok(alarm));
            }
        }
        account.queue.as_mut()?.waiters.collect(ticket).map(Err)
    }

    /// Takes out a waiter that has given up. Returns its charge, if its turn had come.
    pub(in crate::engine) fn leave_queue(
        &self,
        record: &ChargeRecord,
        ticket: Ticket,
    ) -> Option<ChargeRecord> {
        let mut admitted = None;
        self.with_open_account(record.key.hash, record.salt, |account, wakeups| {
            self.serve_after(account, wakeups, |account, _, wakeups| {
                admitted = account.queue.as_mut().and_then(|queue| queue.leave(ticket, wakeups));
                #[cfg(feature = "shared")]
                self.close_turn(account, ticket, u64::MAX);
            });
        });
        admitted.map(|admitted| admitted.record)
    }
}
