//! Calls on a count that has an account, or that open one.

use super::Account;
use super::queue::Queue;
use crate::algorithm::bucket::BucketGauge;
use crate::algorithm::ledger::Withdrawn;
use crate::algorithm::{Figures, MaxDelay, Outcome, Request};
use crate::decision::Decision;
use crate::engine::decide::{Decided, Effect};
use crate::engine::record::ChargeLocation;
use crate::engine::refund::Decrement;
use crate::engine::wait_queue::{Wakeups, new_ticket};
use crate::engine::word::{Reading, Stop};
use crate::engine::{Admitted, Call, ChargeRecord, Engine, Key, Plan};
use crate::policy::Algorithm;
use crate::store::table::Change;

impl Engine {
    /// Decides on the count as a check would, and brings the ledger up to that charge. The caller
    /// then enters it in the ledger, or has the account served to take it off the word again.
    pub(super) fn decide_locked(
        &self,
        account: &mut Account,
        plan: &Plan,
        call: Call,
        wakeups: &mut Wakeups,
    ) -> Result<Decided, Stop> {
        #[cfg(feature = "shared")]
        if self.is_shared() {
            return self.decide_shared(account, plan, call);
        }
        let decided = self.decide_stored(account.count(plan), call)?;
        let Decided { found, before, after: Some(after), .. } = decided else { return Ok(decided) };
        account.is_flagged = true;
        if plan.is_bucket() {
            let word = self.observe(account, found, wakeups);
            self.follow_rate(account, word, &before, after);
        } else {
            account.plan = before.plan;
            account.layers().follow(before.total());
        }
        Ok(decided)
    }

    /// What the count alone says to a peek.
    pub(super) fn peek_locked(&self, account: &Account, key: Key, cost: u64) -> Decision {
        loop {
            let plan = self.plan(key);
            let plan = if plan.salt == account.plan.salt {
                plan
            } else {
                Plan { version: plan.version, ..account.plan }
            };
            match self
                .decide_stored(account.count(&plan), Call::with(Effect::Peek, Request::check(cost)))
            {
                Ok(decided) => return decided.decision,
                Err(Stop::Full) => return Decision::table_full(plan.params.capacity),
                Err(_) => {}
            }
        }
    }

    pub(in crate::engine) fn decide_in_account(
        &self,
        account: &mut Account,
        (key, plan): (Key, &Plan),
        mut call: Call,
        wakeups: &mut Wakeups,
    ) -> Result<Admitted, Stop> {
        let had_turns = account.has_turns();
        if account.has_waiters() && !plan.is_bucket() {
            // Read before they are served, or the charge could land after a turn that they missed.
            call.at = call.at.or_else(|| Some(self.clock.now()));
        }
        if had_turns || account.has_waiters() {
            self.serve_after(account, wakeups, |account, bucket, _| {
                let (Some(ledger), Some(bucket)) = (&account.ledger, bucket) else { return };
                // The word counts a gap as taken, so by itself it might call the queue full.
                if let Request::Reserve { cost, max_delay } = &mut call.request
                    && call.effect == Effect::Receipt
                    && !account.has_waiters()
                    && ledger.gap_for(0, *cost, bucket).is_some()
                    && BucketGauge::new(&plan.params, 0, 0).gives_turns(*cost, *max_delay)
                {
                    *max_delay = MaxDelay::Until(u64::MAX);
                }
            });
        }
        #[cfg(feature = "shared")]
        if let Request::Reserve { cost: cost @ 1.., max_delay } = call.request
            && call.effect == Effect::Receipt
            && plan.is_bucket()
            && self.is_shared()
        {
            return self.reserve_shared(account, (key, plan), (cost, max_delay));
        }
        let refusal = match account.has_waiters() {
            // The word holds the head's turn, and the next takes its own as soon as that has gone.
            true if plan.is_bucket() && self.is_shared() => None,
            true if plan.is_bucket() => {
                self.yield_to_bucket_waiters(account, plan, call, wakeups)?
            }
            true => self.yield_to_window_waiters(account, (key, plan), &mut call, wakeups),
            false => None,
        };
        if let Some(refusal) = refusal {
            return Ok(Admitted::uncharged(key, plan, refusal));
        }
        let Decided { mut decision, cost, time, before, after, .. } =
            self.decide_locked(account, plan, call, wakeups)?;
        #[cfg(feature = "shared")]
        if let (Request::Take { least, .. }, Outcome::Limited) = (call.request, decision.outcome())
            && self.is_shared()
            && plan.is_bucket()
            && account.has_waiters()
        {
            decision = account.refuse_behind_shared_waiters((&before, least), decision);
        }
        let mut location = ChargeLocation::Nowhere;
        if call.charges() && cost > 0 && after.is_some() {
            let units = if plan.is_bucket() { before.bucket().units(cost) } else { cost.into() };
            let (waiting, head) =
                (account.waiting_cost(), account.queue.as_deref().and_then(Queue::head));
            location = match (call.effect, &mut account.ledger) {
                (Effect::Receipt, Some(ledger))
                    if !decision.delay().is_zero()
                        || plan.is_bucket() && waiting > 0 && !self.is_shared() =>
                {
                    let (bucket, head) = (before.bucket(), head.map(|(head, _)| head));
                    let (ticket, start) =
                        ledger.reserve(new_ticket(), cost, (head, waiting), &bucket);
                    if had_turns {
                        self.serve(account, wakeups);
                        let turn = bucket.turn_from(start, cost).unwrap_or(u64::MAX);
                        let standing = self.peek_locked(account, key, 0).figures();
                        let delay = turn.saturating_sub(bucket.now());
                        decision = Decision::new(Outcome::Allowed, Figures { delay, ..standing });
                    }
                    ChargeLocation::Reserved(ticket)
                }
                (Effect::Receipt, _) => {
                    ChargeLocation::Layer { serial: account.layers().push(units), time }
                }
                _ => {
                    // A bucket's debt can have stopped growing.
                    let added = |after| i128::from(after) - i128::from(before.bucket().full_at);
                    account.layers().add(after.filter(|_| plan.is_bucket()).map_or(units, added));
                    ChargeLocation::Count { time }
                }
            };
            let receipt = if let ChargeLocation::Layer { serial, .. } = location {
                Some(serial)
            } else {
                None
            };
            account.note_charge(receipt, time, &before);
        }
        match call.request {
            _ if after.is_none() || !account.has_waiters() => {}
            Request::Charge(_) => self.reschedule_soon(account, wakeups),
            // The first waiter may have a faster rate.
            _ if plan.is_bucket() => self.serve_anew(account, wakeups),
            _ => {}
        }
        Ok(Admitted { decision, record: ChargeRecord::new(key, plan, cost, location) })
    }

    /// Closes a receipt that has an entry in its count's account, and gives back `tokens` of it.
    pub(in crate::engine) fn close_receipt(&self, record: &ChargeRecord, tokens: u64) {
        self.with_open_account(record.key.hash, record.salt, |account, wakeups| {
            match record.location {
                _ if self.close_only_receipt(account, record, tokens) => {}
                ChargeLocation::Layer { serial, .. } if tokens == 0 && !account.has_turns() => {
                    account.layers().close(serial);
                    account.opener.kept(serial);
                }
                _ => self.lower_in_account(account, Decrement::Refund(record, tokens), wakeups),
            }
        });
    }

    /// Waiters and reserved turns keep their part of a bucket's debt.
    pub(in crate::engine) fn lower_in_account(
        &self,
        account: &mut Account,
        decrement: Decrement<'_>,
        wakeups: &mut Wakeups,
    ) {
        #[cfg(feature = "shared")]
        if self.is_shared() {
            self.lower_shared(account, decrement);
            return self.serve_anew(account, wakeups);
        }
        if !account.plan.is_bucket() {
            self.lower_window(account, decrement);
            return self.serve_anew(account, wakeups);
        }
        self.serve_after(account, wakeups, |account, bucket, _| {
            let (Some(ledger), Some(bucket)) = (&mut account.ledger, bucket) else { return };
            let (record, tokens) = match decrement {
                Decrement::Credit(tokens) => return ledger.credit(tokens, bucket),
                Decrement::Refund(record, tokens) => (record, tokens),
            };
            let withdrawn = match record.location {
                ChargeLocation::Layer { serial, .. } => Withdrawn::Gone(serial),
                ChargeLocation::Reserved(ticket) => {
                    ledger.withdraw(ticket, record.cost - tokens, bucket)
                }
                ChargeLocation::Count { time } => {
                    // Its layer is not known. Taken from the bottom, it leaves no receipt too much.
                    let owed = bucket.surely_owed((record.cost, time), &record.policy, tokens);
                    return ledger.layers.remove(owed.into());
                }
                ChargeLocation::Nowhere | ChargeLocation::Waiting(_) => Withdrawn::Forgotten,
            };
            if let Withdrawn::Gone(serial) = withdrawn {
                ledger.refund(serial, tokens, bucket);
            }
        });
    }

    pub(super) fn lower_window(&self, account: &mut Account, mut decrement: Decrement<'_>) {
        let total = |account: &Account| {
            let peek = Call::with(Effect::Peek, Request::check(0));
            self.on_account_count(account, |count| self.decide_stored(count, peek))
                .map_or(0, |it| it.found.total())
        };
        let before = total(account);
        account.layers().follow(before);
        let (mut reopens_at, mut displaced) = (None, None);
        if let Decrement::Refund(record, tokens) = &mut decrement
            && let ChargeLocation::Layer { serial, time } = &record.location
        {
            let older = account.is_credited.then(|| self.older_cost(account, *time)).flatten();
            // What a credit has taken from this charge, it would have taken from older ones.
            let own = older.map(|(_, older)| (account.layers().height(*serial) - older).max(0));
            match *tokens == record.cost {
                true => reopens_at = account.opener.refunded(*serial),
                false => account.opener.kept(*serial),
            }
            *tokens = account.layers().refund(*serial, (*tokens).into()) as u64;
            if let Some(((time, _), own)) = older.zip(own) {
                let taken = (i128::from(*tokens) - own).max(0) as u64;
                let location = ChargeLocation::Layer { serial: *serial, time };
                displaced = Some((ChargeRecord { location, ..**record }, taken));
                *tokens -= taken;
            }
        }
        self.on_account_count(account, |count| self.lower_stored(count, decrement));
        if let Some((record, tokens @ 1..)) = &displaced {
            let refund = Decrement::Refund(record, *tokens);
            self.on_account_count(account, |count| self.lower_stored(count, refund));
        }
        if let Some(time) = reopens_at {
            self.on_account_count(account, |count| {
                self.update_word(count, (0, None), &mut |found| match found.has_recovered() {
                    true => Change::None,
                    false => {
                        found.put(found.plan.params.reopen_window(found.state, found.now, time))
                    }
                })
            });
        }
        let after = total(account);
        match decrement {
            Decrement::Credit(_) => {
                account.is_credited = true;
                account.layers().refill((before - after).max(0));
            }
            Decrement::Refund(..) => account.layers().follow(after),
        }
    }

    /// Under a sliding log or counter, the latest time before `time` that a charge can be filed under,
    /// and the cost up to then that still counts.
    fn older_cost(&self, account: &Account, time: u64) -> Option<(u64, i128)> {
        let period = account.plan.params.scale;
        if account.plan.is_log() {
            let cost = self.on_account_count(account, |count| {
                self.with_log(count, |log, now| log.cost_before(time, period, now))
            })?;
            return Some((time.checked_sub(1)?, cost.into()));
        }
        (account.plan.params.algorithm == Algorithm::SlidingCounter).then_some(())?;
        let word = self.on_account_count(account, |count| self.read_word(count))?;
        let before = time.checked_sub(period)?;
        let state = word.plan.params.refund_window(word.state, word.now, before, u64::MAX);
        Some((before, word.total() - Reading { state, ..word }.total()))
    }
}
