//! An account whose count other processes change too.
//!
//! The word is then the only truth, and no ledger can say what it should be. So a turn is an ordinary
//! charge that keeps its time, and of the waiters only the first takes one.

use std::collections::BTreeMap;

use super::Account;
use super::opener::Opener;
use super::queue::{Ended, Queue, Waiter, within_deadline};
use super::waiter::Joined;
use crate::algorithm::bucket::BucketGauge;
use crate::algorithm::ledger::{Serial, Ticket};
use crate::algorithm::{Figures, MaxDelay, Outcome, Request, WordGauge};
use crate::clock::nanos;
use crate::decision::Decision;
use crate::engine::decide::{Decided, Effect};
use crate::engine::record::ChargeLocation;
use crate::engine::refund::Decrement;
use crate::engine::shared::DecrementCount;
use crate::engine::wait_queue::{Wakeups, new_ticket};
use crate::engine::word::{Reading, Stop};
use crate::engine::{Admitted, Call, ChargeRecord, Engine, Key, Plan};
use crate::policy::{Algorithm, Policy};
use crate::store::table::Change;

/// One charge to a bucket for a turn to come.
#[derive(Clone, Copy)]
struct Piece {
    tokens: u64,
    due: u64,
    /// When the bucket was to be full again after it. If that is still so, no turn lies behind it.
    full_at: u64,
}

struct HeldTurn {
    /// In order of time. There are several only if it was made of spare ones.
    pieces: Vec<Piece>,
    cost: u64,
    due: u64,
    serial: Serial,
    /// The one that it was taken under.
    policy: Policy,
}

#[derive(Default)]
pub(super) struct SharedAccount {
    /// Other processes' decrements when the word was last read, and the units minted by then.
    seen: Option<(DecrementCount, u64)>,
    /// The layers know what is still owed for the receipts above this one.
    exact_above: Serial,
    /// For those above this one their age tells, since no credit or reset has come in between.
    owed_above: Serial,
    /// Of reservations and of waiters.
    turns: BTreeMap<Ticket, HeldTurn>,
    cost_of_turns: i128,
    /// Cancelled, but with other turns behind them, so that the word must keep them. They go to this
    /// process's next calls, or timeouts in two processes would drive the word ever further ahead.
    spare: BTreeMap<u64, Piece>,
}

impl SharedAccount {
    fn hold(&mut self, ticket: Ticket, turn: HeldTurn) {
        self.cost_of_turns += i128::from(turn.cost);
        self.turns.insert(ticket, turn);
    }

    fn take(&mut self, ticket: Ticket) -> Option<HeldTurn> {
        self.turns.remove(&ticket).inspect(|turn| self.cost_of_turns -= i128::from(turn.cost))
    }
}

impl Account {
    fn shared(&mut self) -> &mut SharedAccount {
        self.shared.get_or_insert_default()
    }

    /// After a reset: no receipt is owed anything, and each waiter needs a new turn.
    pub(in crate::engine) fn forget_shared_debt(&mut self) {
        let last = self.layers().last_serial();
        self.layers().follow(0);
        self.opener = Opener::default();
        self.shared().owed_above = last;
        self.shared().exact_above = last;
        self.forget_turns(0);
    }

    /// Drops the turns that a bucket which is full at `full_at` cannot hold.
    fn forget_turns(&mut self, full_at: u64) {
        let shared = self.shared();
        shared.spare.clear();
        let is_lost =
            |turn: &HeldTurn| turn.pieces.last().is_none_or(|piece| piece.full_at > full_at);
        let lost = shared.turns.iter().filter(|(_, turn)| is_lost(turn)).map(|(ticket, _)| *ticket);
        for ticket in lost.collect::<Vec<_>>() {
            if let Some(turn) = self.shared().take(ticket) {
                self.layers().close(turn.serial);
            }
        }
    }
}

/// When the last `cost` of the bucket's debt may go.
fn last_turn(bucket: &BucketGauge, cost: u64) -> Option<u64> {
    bucket.turn_from(i128::from(bucket.full_at) - bucket.units(cost), cost)
}

impl Engine {
    fn decrements_by_others(&self, account: &Account) -> DecrementCount {
        let count = account.plan.slot_key(account.hash);
        self.shared.as_ref().map_or(DecrementCount::default(), |it| it.decrements.by_others(count))
    }

    /// Brings the layers to a reading of the word. If that is in another plan than the last, the
    /// conversion is this very call's only if `is_ours`.
    pub(super) fn follow_shared_word(&self, account: &mut Account, word: &Reading, is_ours: bool) {
        let (lowered, old) =
            (self.decrements_by_others(account), std::mem::replace(&mut account.plan, word.plan));
        let minted = if word.plan.is_bucket() { word.bucket().minted } else { 0 };
        let (before, minted_before) = account.shared().seen.unwrap_or((lowered, minted));
        let (last, is_converted) = (account.layers().last_serial(), !old.reads_as(&word.plan));
        account.shared().seen =
            Some((lowered, if is_converted { minted } else { minted.max(minted_before) }));
        if lowered != before || is_converted && !is_ours && word.plan.is_bucket() {
            account.shared().exact_above = last;
            account.opener = Opener::default();
        }
        if lowered.has_credits_since(before) {
            account.shared().owed_above = last;
            account.forget_turns(word.recovers_at());
        }
        if !word.plan.is_bucket() {
            return account.layers().follow(word.total());
        } else if is_converted {
            let [old, new] = [old, word.plan].map(|plan| i128::from(plan.params.unit.max(1)));
            account.layers().restate(|height| height.saturating_mul(new) / old);
        } else {
            account.layers().refill(minted.saturating_sub(minted_before).into());
        }
        account.layers().follow(word.bucket().weight().into());
        let spare = &mut account.shared().spare;
        while spare.first_key_value().is_some_and(|(_, piece)| piece.due <= word.now) {
            spare.pop_first();
        }
    }

    fn read_shared_word(&self, account: &mut Account) -> Option<Reading> {
        let word = self.on_account_count(account, |count| self.read_word(count))?;
        self.follow_shared_word(account, &word, false);
        Some(word)
    }

    /// Takes `units` off a bucket, unless another process has lowered or converted it since `word`.
    fn lower_shared_bucket(&self, account: &mut Account, word: &Reading, units: i128) {
        let (Some(shared), Some((seen, _))) = (&self.shared, account.shared().seen) else { return };
        let _decrement =
            shared.decrements.begin(word.plan.slot_key(account.hash), DecrementCount::REFUND);
        self.on_account_count(account, |count| {
            self.update_word(count, (0, None), &mut |found| {
                let bucket = found.bucket();
                let is_as_seen = found.plan.reads_as(&word.plan)
                    && !self.decrements_by_others(account).has_credits_since(seen);
                match units.clamp(0, bucket.weight().into()) as u64 {
                    units @ 1.. if is_as_seen => found.put(bucket.full_at - units),
                    _ => Change::None,
                }
            })
        });
    }

    /// A credit, or the end of a receipt.
    pub(super) fn lower_shared(&self, account: &mut Account, decrement: Decrement<'_>) {
        let Some(word) = self.read_shared_word(account) else { return };
        let (record, tokens) = match decrement {
            Decrement::Refund(record, tokens) => (record, tokens),
            Decrement::Credit(tokens) => {
                account.shared().owed_above = account.layers().last_serial();
                if !word.plan.is_bucket() {
                    return self.lower_window(account, decrement);
                }
                account.layers().refill(word.bucket().units(tokens));
                self.on_account_count(account, |count| self.lower_stored(count, decrement));
                return;
            }
        };
        match record.location {
            ChargeLocation::Reserved(ticket) => self.close_turn(account, ticket, tokens),
            ChargeLocation::Layer { serial, .. } => {
                self.refund_layer(account, &word, (record, serial), tokens)
            }
            _ => _ = self.on_account_count(account, |count| self.lower_stored(count, decrement)),
        }
    }

    fn refund_layer(
        &self,
        account: &mut Account,
        word: &Reading,
        (record, serial): (&ChargeRecord, Serial),
        tokens: u64,
    ) {
        let SharedAccount { exact_above, owed_above, .. } = *account.shared();
        if serial > exact_above && word.plan.is_bucket() {
            let units = account.layers().refund(serial, word.bucket().units(tokens));
            return self.lower_shared_bucket(account, word, units);
        } else if serial > exact_above {
            return self.lower_window(account, Decrement::Refund(record, tokens));
        }
        account.layers().close(serial);
        account.opener.kept(serial);
        // The rest of a cost above the burst had refilled by its turn.
        let is_paced = record.policy.algorithm() == Algorithm::LeakyBucket;
        let cost = if is_paced { record.cost } else { record.cost.min(record.policy.burst()) };
        let record = ChargeRecord { cost, ..*record };
        if tokens > 0 && serial > owed_above {
            let refund = Decrement::Refund(&record, tokens);
            self.on_account_count(account, |count| self.lower_stored(count, refund));
        }
    }

    /// Gives back `tokens` of the turn that a reservation or a waiter holds, if it holds one.
    pub(super) fn close_turn(&self, account: &mut Account, ticket: Ticket, tokens: u64) {
        if account.shared.as_ref().is_none_or(|shared| !shared.turns.contains_key(&ticket)) {
            return;
        }
        let Some(word) = self.read_shared_word(account) else { return };
        let Some(HeldTurn { pieces, cost, due, serial, .. }) = account.shared().take(ticket) else {
            return;
        };
        let SharedAccount { exact_above, owed_above, .. } = *account.shared();
        if due <= word.now || tokens < cost || serial <= exact_above.min(owed_above) {
            let location = ChargeLocation::Layer { serial, time: due.min(word.now) };
            let record = ChargeRecord::new(Key::own(account.hash), &word.plan, cost, location);
            return self.refund_layer(account, &word, (&record, serial), tokens.min(cost));
        }
        account.layers().close(serial);
        account.shared().spare.extend(pieces.into_iter().map(|piece| (piece.full_at, piece)));
        self.return_spare_turns(account);
    }

    /// Takes the spare turns that no other lies behind off the word.
    pub(super) fn return_spare_turns(&self, account: &mut Account) {
        while !account.shared().spare.is_empty()
            && let Some(word) = self.read_shared_word(account)
            && let Some(last) = account.shared().spare.last_entry()
            && word.recovers_at() <= last.get().full_at
        {
            let units = word.bucket().units(last.remove().tokens);
            account.layers().refill(units);
            self.lower_shared_bucket(account, &word, units);
        }
        let last = account.shared().spare.last_key_value().map(|(_, piece)| piece.due);
        account.kept_until = last.unwrap_or(0);
    }

    /// A turn, from spare ones as far as they go, and the decision that says when it is.
    fn take_turn(
        &self,
        account: &mut Account,
        (key, plan): (Key, &Plan),
        (cost, max_delay): (u64, MaxDelay),
        at: Option<u64>,
    ) -> Result<Result<(HeldTurn, Decision), Decision>, Stop> {
        self.return_spare_turns(account);
        let (mut pieces, mut lacking) = (Vec::new(), cost);
        let deadline = if let MaxDelay::Until(deadline) = max_delay { deadline } else { u64::MAX };
        for piece in account.shared().spare.values().take_while(|piece| piece.due <= deadline) {
            if lacking > 0 && BucketGauge::new(&plan.params, 0, 0).gives_turns(cost, max_delay) {
                lacking = lacking.saturating_sub(piece.tokens);
                pieces.push(*piece);
            }
        }
        let (mut units, spare) = (0, pieces.len());
        let decision = if lacking > 0 {
            let call = Call { at, ..Call::new(Request::Reserve { cost: lacking, max_delay }) };
            let Decided { decision, before, after, .. } =
                self.decide_locked(account, plan, call, &mut Wakeups::default())?;
            let Some(state) = after.filter(|_| decision.is_allowed()) else {
                return Ok(Err(decision));
            };
            let due = before.now.saturating_add(nanos(decision.delay()));
            pieces.push(Piece {
                tokens: lacking,
                due,
                full_at: Reading { state, ..before }.recovers_at(),
            });
            units = before.bucket().units(lacking);
            decision
        } else {
            let due = pieces.last().map_or(0, |piece| piece.due);
            let (delay, standing) =
                (due.saturating_sub(self.clock.now()), self.peek_locked(account, key, 0));
            Decision::new(Outcome::Allowed, Figures { delay, ..standing.figures() })
        };
        for piece in &pieces[..spare] {
            account.shared().spare.remove(&piece.full_at);
        }
        let (due, serial) =
            (pieces.last().map_or(0, |piece| piece.due), account.layers().push(units));
        Ok(Ok((HeldTurn { pieces, cost, due, serial, policy: plan.policy }, decision)))
    }

    /// A reservation with a receipt.
    pub(super) fn reserve_shared(
        &self,
        account: &mut Account,
        (key, plan): (Key, &Plan),
        (cost, max_delay): (u64, MaxDelay),
    ) -> Result<Admitted, Stop> {
        let (turn, decision) =
            match self.take_turn(account, (key, plan), (cost, max_delay), None)? {
                Ok(taken) => taken,
                Err(refusal) => return Ok(Admitted::uncharged(key, plan, refusal)),
            };
        let mut location = ChargeLocation::Layer { serial: turn.serial, time: turn.due };
        if !decision.delay().is_zero() {
            let ticket = new_ticket();
            account.shared().hold(ticket, turn);
            location = ChargeLocation::Reserved(ticket);
        }
        Ok(Admitted { decision, record: ChargeRecord::new(key, plan, cost, location) })
    }

    /// Behind others, a waiter's turn is forecast as if no other process took any meanwhile.
    pub(super) fn join_shared_bucket(
        &self,
        account: &mut Account,
        plan: &Plan,
        (ticket, waiter): (Ticket, Waiter),
    ) -> Joined {
        let Waiter { key, cost, deadline, .. } = waiter;
        let block = self.blocked_until(account.hash, self.clock.now());
        if account.has_waiters() || block.is_some() {
            let word = self.read_shared_word(account).ok_or(Stop::Full)?;
            let bucket = BucketGauge::new(&word.plan.limited_as(plan).params, word.state, word.now);
            let ahead = (account.waiting_cost() - account.shared().cost_of_turns).max(0);
            let turn = bucket.turn_from(i128::from(bucket.full_at) + bucket.units(ahead), cost);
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
    pub(super) fn serve_shared_bucket(&self, account: &mut Account, wakeups: &mut Wakeups) {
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
        self.return_spare_turns(account);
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
                let converted = self.decide_locked(account, plan, convert, &mut Wakeups::default());
                if converted.is_ok_and(|it| it.after.is_some()) {
                    return Err(None);
                }
            }
            // The word holds its cost, so it can go when the last of the debt could.
            return Ok((
                Some(last_turn(&word.bucket(), cost).map_or(due, |last| last.min(due))),
                word,
            ));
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
