//! The waiters of a shared bucket. The first holds a turn, so that no process's checks can starve it.
//! The others hold none, so that a process that dies leaves only that one charged.

use super::turns::turn_behind;
use crate::algorithm::bucket::BucketGauge;
use crate::algorithm::ledger::Ticket;
use crate::algorithm::{Figures, MaxDelay, Outcome, Request};
use crate::decision::Decision;
use crate::engine::account::Account;
use crate::engine::account::queue::{Ended, Queue, Waiter, within_deadline};
use crate::engine::account::waiter::Joined;
use crate::engine::decide::Effect;
use crate::engine::record::ChargeLocation;
use crate::engine::wait_queue::Wakeups;
use crate::engine::word::{Reading, Stop};
use crate::engine::{Admitted, Call, ChargeRecord, Engine, Key, Plan};

/// The most of a block that a forecast counts, over two years, so that no turn passes the horizon.
const LONGEST_HOLD: u64 = 1 << 56;

/// When the last `cost` of the bucket's debt may go.
fn last_turn(bucket: &BucketGauge, cost: u64) -> Option<u64> {
    bucket.turn_from(i128::from(bucket.full_at) - bucket.units(cost), cost)
}

impl Account {
    /// When `cost` could go behind all its waiters, if no other process took a turn meanwhile.
    fn turn_at_the_back(&mut self, word: &Reading, plan: &Plan, cost: u64) -> Option<u64> {
        let ahead = (self.waiting_cost() - self.shared().cost_of_turns).max(0);
        turn_behind(word, plan, (ahead, cost))
    }

    /// A check's `refusal`, with time in it for the waiters whose cost the word does not hold yet.
    pub(in crate::engine::account) fn refuse_behind_shared_waiters(
        &mut self,
        (word, cost): (&Reading, u64),
        refusal: Decision,
    ) -> Decision {
        let turn = self.turn_at_the_back(word, &word.plan, cost);
        let retry_after = turn.unwrap_or(u64::MAX).saturating_sub(word.now).max(1);
        Decision::new(Outcome::Limited, Figures { retry_after, ..refusal.figures() })
    }
}

impl Engine {
    pub(in crate::engine::account) fn join_shared_bucket(
        &self,
        account: &mut Account,
        plan: &Plan,
        (ticket, waiter): (Ticket, Waiter),
    ) -> Joined {
        let Waiter { key, cost, deadline, .. } = waiter;
        let block = self.blocked_until(account.hash, self.clock.now());
        if account.has_waiters() || block.is_some() {
            let word = self.read_shared_word(account).ok_or(Stop::Full)?;
            // Those ahead take their turns only when the block ends.
            let now = block.unwrap_or(0).clamp(word.now, word.now.saturating_add(LONGEST_HOLD));
            let turn = account.turn_at_the_back(&Reading { now, ..word }, plan, cost);
            let turn =
                within_deadline(turn.map(|turn| turn.max(block.unwrap_or(0))), deadline, word.now);
            return Ok(turn.map(|turn| account.enqueue(ticket, waiter, plan, turn)));
        }
        let taken =
            self.take_turn(account, (key, plan), (cost, MaxDelay::Until(deadline)), None)?;
        Ok(taken.map(|(turn, decision)| {
            let (due, location) =
                (turn.due, ChargeLocation::Layer { serial: turn.serial, time: turn.due });
            if decision.delay().is_zero() {
                return Admitted { decision, record: ChargeRecord::new(key, plan, cost, location) };
            }
            account.shared().hold(ticket, turn);
            account.enqueue(ticket, waiter, plan, due)
        }))
    }

    /// Lets go the waiters that are due, and has the next take its turn.
    pub(in crate::engine::account) fn serve_shared_bucket(
        &self,
        account: &mut Account,
        wakeups: &mut Wakeups,
    ) {
        // A reservation that has begun to wait can move up. Only the last can hold a refund back.
        while let (Some(queue), Some(shared)) = (&mut account.queue, &mut account.shared)
            && let Some(last) = shared.reservations.last_entry()
            && queue.waiters.get_mut(*last.key()).is_some()
        {
            self.give_up_time(Some(last.remove()));
        }
        // The next waiter takes its turn as of the last one's, however late this is called.
        let (mut at, served) = (None, std::mem::replace(&mut account.time, self.clock.now()));
        while let Some((head, key)) = account.queue.as_deref().and_then(Queue::head) {
            let (plan, ticket) = (self.plan(key), head.ticket);
            let ended = match self.head_turn(account, (key, &plan), ticket, at) {
                Err(Some(ended)) => *ended,
                Err(None) => continue,
                Ok((Some(due), word)) if due <= word.now => {
                    let Some(turn) = account.shared().take(ticket) else { continue };
                    let (params, time) = (word.plan.params, due.max(served).min(word.now));
                    let decision = Decision::deferred(
                        Outcome::Allowed,
                        params,
                        word.state,
                        word.now,
                        head.cost,
                    );
                    let location = ChargeLocation::Layer { serial: turn.serial, time };
                    at = Some(time);
                    Ended::Admitted(Admitted {
                        decision,
                        record: ChargeRecord::new(key, &plan, head.cost, location),
                    })
                }
                Ok((due, word)) => {
                    let Some(queue) = &mut account.queue else { break };
                    if queue.hold_head(due, word.now, wakeups) {
                        break;
                    }
                    self.close_turn(account, ticket, u64::MAX);
                    continue;
                }
            };
            self.close_turn(account, ticket, u64::MAX);
            if let Some(queue) = &mut account.queue {
                queue.end(ticket, ended, wakeups);
            }
        }
    }

    /// When the first waiter can next go, and the word under its limit. The error is how its wait
    /// ends, or nothing if this must be asked again.
    fn head_turn(
        &self,
        account: &mut Account,
        (key, plan): (Key, &Plan),
        ticket: Ticket,
        at: Option<u64>,
    ) -> Result<(Option<u64>, Reading), Option<Box<Ended>>> {
        let refused = |refusal| Some(Box::new(Ended::Refused(refusal)));
        let full = || refused(Decision::table_full(plan.params.capacity));
        if plan.salt != account.plan.salt || plan.lacks_id() || !plan.is_bucket() {
            return Err(Some(Box::new(Ended::Requeued)));
        }
        self.move_turn_up(account, ticket, plan);
        let word = self.read_shared_word(account).ok_or_else(full)?;
        let word = Reading { plan: word.plan.limited_as(plan), ..word };
        if let Some(end) = self.blocked_until(account.hash, word.now) {
            // The bucket refills meanwhile, so the turns that it has given would come on top of that.
            let queue = account.queue.iter().flat_map(|queue| queue.waiters.iter());
            let holders = queue
                .map(|(ticket, _)| ticket)
                .take(account.shared.as_ref().map_or(0, |it| it.turns.len()));
            for ticket in holders.collect::<Vec<_>>() {
                self.close_turn(account, ticket, u64::MAX);
            }
            return Ok((Some(end), word));
        }
        let waiter =
            account.queue.as_mut().and_then(|queue| queue.waiters.get_mut(ticket).copied());
        let Waiter { cost, deadline, .. } = waiter.ok_or(None)?;
        let held = account.shared().turns.get(&ticket).map(|turn| (turn.due, turn.policy));
        if held.is_some_and(|(due, policy)| due > word.now && policy != plan.policy) {
            // Its policy has changed, and the new one may not allow that turn.
            self.close_turn(account, ticket, u64::MAX);
            return Err(None);
        } else if let Some((due, _)) = held {
            if plan.is_faster_than(&word.plan) {
                let convert = Call::with(Effect::Convert, Request::check(0));
                let converted = self.decide_shared(account, plan, convert);
                if converted.is_ok_and(|it| it.after.is_some()) {
                    return Err(None);
                }
            }
            // The word holds its cost, so it can go when the last of the debt could.
            // It keeps that time, since the next turn that anyone takes begins where this one ends.
            let due = last_turn(&word.bucket(), cost).map_or(due, |last| last.min(due));
            account.shared().turns.entry(ticket).and_modify(|turn| turn.due = due);
            return Ok((Some(due), word));
        }
        match self.take_turn(account, (key, plan), (cost, MaxDelay::Until(deadline)), at) {
            Ok(Ok((turn, _))) => account.shared().hold(ticket, turn),
            Ok(Err(refusal)) => return Err(refused(refusal)),
            Err(Stop::Full) => return Err(full()),
            Err(_) => {}
        }
        Err(None)
    }
}
