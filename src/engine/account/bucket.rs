//! Keeping a bucket's ledger and its word in step.

use super::Account;
use super::queue::{Ended, Queue, within_deadline};
use crate::algorithm::bucket::{self, BucketGauge};
use crate::algorithm::ledger::Ledger;
use crate::algorithm::{Figures, Gauge, Outcome, Request};
use crate::decision::Decision;
use crate::engine::decide::{Decided, Effect};
use crate::engine::record::ChargeLocation;
use crate::engine::wait_queue::Wakeups;
use crate::engine::word::{Count, Reading, Stop};
use crate::engine::{Admitted, Call, ChargeRecord, Engine, Plan};
use crate::policy::range::MAX_STATE;
use crate::store::table::Change;

impl Account {
    fn block(&self) -> Option<u64> {
        (self.blocked_until > 0).then_some(self.blocked_until)
    }

    /// Moves the ledger, and `word` with it, to the rate of `plan` from `time` on.
    fn convert(&mut self, word: &mut Reading, plan: &Plan, time: u64) {
        let (from, block) = (self.plan.params, self.block());
        let locate = |position| bucket::locate(&from, &plan.params, position, time);
        word.state = locate(word.state.into()).clamp(0, MAX_STATE.into()) as u64;
        (self.plan, word.plan) = (*plan, *plan);
        if let Some(ledger) = &mut self.ledger {
            ledger.restate(locate, &BucketGauge::new(&plan.params, word.state, time));
            ledger.hold_waiters(block, &word.bucket());
        }
    }

    /// Takes on the limit of `plan`, and its rate too unless that is the one it has.
    fn adopt(&mut self, word: &mut Reading, plan: &Plan, time: u64) {
        if self.plan.reads_as(plan) {
            self.plan = self.plan.limited_as(plan);
            word.plan = self.plan;
        } else {
            self.convert(word, plan, time);
        }
    }

    fn revised_state(&self, word: &Reading) -> Option<u64> {
        self.ledger.as_ref()?.revised_state(self.waiting_cost(), &word.bucket())
    }
}

impl Engine {
    /// Brings the ledger to a reading of the word, and lets go the waiters that were due by then.
    /// Returns the reading under the plan that the account has afterwards.
    pub(super) fn observe(
        &self,
        account: &mut Account,
        found: Reading,
        wakeups: &mut Wakeups,
    ) -> Reading {
        let mut word = found;
        account.adopt(&mut { found }, &found.plan, found.now);
        account.plan = found.plan;
        account.blocked_until = self.blocked_until(account.hash, found.now).unwrap_or(0);
        let (block, bucket) = (account.block(), word.bucket());
        account
            .ledger
            .get_or_insert_with(|| Ledger::new(bucket.minted))
            .hold_waiters(block, &bucket);
        self.release_due(account, &mut word, wakeups);
        if let Some(ledger) = &mut account.ledger {
            ledger.reconcile(&word.bucket());
        }
        word
    }

    /// Tells the account that its count, which was as `found`, has been converted to `plan`. It lets
    /// no waiter go.
    pub(super) fn follow_conversion(&self, account: &mut Account, found: Reading, plan: &Plan) {
        if account.plan.is_bucket() {
            let (mut word, queue) = (found, account.queue.take());
            // Without the queue, the ledger's waiters stay where they are.
            if queue.as_ref().is_none_or(|queue| queue.total == 0) {
                word = self.observe(account, found, &mut Wakeups::default());
            }
            account.queue = queue;
            account.adopt(&mut word, plan, found.now);
        }
        account.plan = *plan;
    }

    /// Follows a call that has converted the `observed` word to `before`, and then stored `after`.
    pub(super) fn follow_rate(
        &self,
        account: &mut Account,
        mut observed: Reading,
        before: &Reading,
        after: u64,
    ) {
        account.adopt(&mut observed, &before.plan, before.now);
        account.plan = before.plan;
        if let Some(ledger) = &mut account.ledger {
            ledger.reconcile(&before.bucket());
            ledger.stored(after);
        }
    }

    fn release_due(&self, account: &mut Account, word: &mut Reading, wakeups: &mut Wakeups) {
        let mut time = std::mem::replace(&mut account.time, word.now).min(word.now);
        while let Some((head, key)) = account.queue.as_deref().and_then(Queue::head) {
            let plan = self.plan(key);
            if plan.salt == account.plan.salt {
                // Like a refused call, a waiter converts the debt only to a faster rate.
                let is_faster = plan.is_faster_than(&account.plan);
                account.adopt(
                    word,
                    &if is_faster { plan } else { account.plan.limited_as(&plan) },
                    time,
                );
            }
            let (Some(queue), Some(ledger)) = (&mut account.queue, &mut account.ledger) else {
                return;
            };
            let bucket = word.bucket();
            if plan.salt != account.plan.salt {
                queue.end(head.ticket, Ended::Requeued, wakeups);
            } else if let Some((serial, due)) = ledger.advance(Some(head), &bucket) {
                let Reading { plan: Plan { params, .. }, state, now, .. } = *word;
                let decision = Decision::deferred(Outcome::Allowed, params, state, now, head.cost);
                let record = ChargeRecord::new(
                    key,
                    &plan,
                    head.cost,
                    ChargeLocation::Layer { serial, time: now },
                );
                queue.end(head.ticket, Ended::Admitted(Admitted { decision, record }), wakeups);
                let turn = u64::try_from(due).ok().and_then(|due| bucket.time_at(due));
                time = turn.unwrap_or(0).clamp(time, now);
                account.adopt(word, &plan, time);
            } else {
                let due = ledger.next_time(head, &bucket).map(|due| due.max(account.blocked_until));
                if queue.hold_head(due, word.now, wakeups) {
                    return;
                }
            }
        }
        if let Some(ledger) = &mut account.ledger {
            ledger.advance(None, &word.bucket());
        }
    }

    /// The refusal of a call that fits only because its burst is larger than the first waiter's. Any
    /// other is refused by the word, which holds the waiters' cost, or gets a turn behind them.
    pub(super) fn yield_to_bucket_waiters(
        &self,
        account: &mut Account,
        plan: &Plan,
        call: Call,
        wakeups: &mut Wakeups,
    ) -> Result<Option<Decision>, Stop> {
        let effect = if call.effect == Effect::Peek { Effect::Peek } else { Effect::Convert };
        let Decided { decision, cost, before, after, .. } =
            self.decide_locked(account, plan, Call { effect, ..call }, wakeups)?;
        if after.is_some() {
            self.serve_anew(account, wakeups);
        }
        let goes_first = match call.request {
            Request::Take { .. } => true,
            Request::Reserve { cost, max_delay } => {
                decision.delay().is_zero() && !before.bucket().gives_turns(cost, max_delay)
            }
            Request::Charge(_) => false,
        };
        if cost == 0 || !goes_first || !account.has_waiters() {
            return Ok(None);
        }
        // By then a call of no cost could go behind them all.
        let waiters = Reading { plan: before.plan.limited_as(&account.plan), ..before }.bucket();
        let retry_after = waiters.ready_at(0).unwrap_or(u64::MAX).saturating_sub(before.now).max(1);
        let figures = Figures { retry_after, remaining: 0, ..decision.figures() };
        Ok(Some(Decision::new(Outcome::Limited, figures)))
    }

    /// One attempt at [`serve_after`](Self::serve_after). False if it must be made again.
    pub(super) fn serve_bucket(
        &self,
        account: &mut Account,
        wakeups: &mut Wakeups,
        edit: &mut impl FnMut(&mut Account, Option<&BucketGauge>, &mut Wakeups),
    ) -> bool {
        let Some(found) = self.on_account_count(account, |count| self.read_word(count)) else {
            return true;
        };
        let (stored_plan, mut word) = (found.plan, self.observe(account, found, wakeups));
        edit(account, Some(&word.bucket()), wakeups);
        self.release_due(account, &mut word, wakeups);
        let revised = account.revised_state(&word);
        if revised.is_some() || found.is_stored && !word.plan.reads_as(&stored_plan) {
            word.state = revised.unwrap_or(word.state);
            let mut is_unchanged = false;
            let stored = self.on_account_count(account, |count| {
                let count = Count { account: Some(&stored_plan), ..count };
                self.update_word(count, (1, None), &mut |latest| {
                    // A call can have got in first only while the word had no flag.
                    is_unchanged = latest.state == found.state
                        && (!latest.is_stored || latest.plan.reads_as(&stored_plan));
                    if is_unchanged { word.put(word.state) } else { Change::None }
                })
            });
            if stored.is_none() {
                fail_all(account, Decision::table_full(word.plan.params.capacity), wakeups);
                return true;
            }
            let Some(ledger) = account.ledger.as_mut().filter(|_| is_unchanged) else {
                return false;
            };
            ledger.stored(word.state);
            account.is_flagged = true;
            let stored_plan = word.plan;
            self.release_due(account, &mut word, wakeups);
            if !word.plan.reads_as(&stored_plan) {
                // The next attempt starts from the word, so the ledger has to be at its rate.
                let now = word.now;
                account.adopt(&mut word, &stored_plan, now);
                return false;
            } else if account.revised_state(&word).is_some() {
                return false;
            }
        }
        let gaps_end = account.ledger.as_ref().and_then(|it| it.gaps_last_until(&word.bucket()));
        account.kept_until = gaps_end.unwrap_or(0);
        true
    }

    #[allow(
        clippy::result_large_err,
        reason = "the error is how a wait ends, and is boxed at once"
    )]
    pub(super) fn forecast_bucket_turns(
        &self,
        account: &mut Account,
        now: u64,
        wakeups: &mut Wakeups,
    ) {
        let (Some(ledger), Some(queue)) = (&account.ledger, &mut account.queue) else { return };
        let mut ahead = 0;
        queue.forecast_turns(wakeups, |waiter| {
            let plan = self.plan(waiter.key);
            (plan.salt == account.plan.salt).then_some(())?;
            let bucket = BucketGauge::new(&account.plan.limited_as(&plan).params, 0, now);
            let turn = ledger.waiters_turn(ahead, waiter.cost, &bucket);
            // Under a faster policy of its own it may yet be in time.
            let deadline =
                if plan.is_faster_than(&account.plan) { u64::MAX } else { waiter.deadline };
            let turn =
                within_deadline(turn.map(|turn| turn.max(account.blocked_until)), deadline, now)
                    .inspect(|_| ahead += i128::from(waiter.cost));
            Some(turn)
        });
    }
}

fn fail_all(account: &mut Account, refusal: Decision, wakeups: &mut Wakeups) {
    while let Some(queue) = &mut account.queue
        && let Some((head, _)) = queue.head()
    {
        queue.end(head.ticket, Ended::Refused(refusal), wakeups);
    }
}
