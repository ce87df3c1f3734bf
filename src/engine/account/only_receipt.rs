//! The usual life of an account: one receipt opens it and closes it, and no waiter comes. Each of the
//! two steps is then one update of the word. Whatever else happens takes the general way.

use super::Account;
use crate::algorithm::ledger::Ledger;
use crate::algorithm::{Outcome, Request, WordGauge, grant, with_gauge};
use crate::decision::Decision;
use crate::engine::decide::Effect;
use crate::engine::record::ChargeLocation;
use crate::engine::word::{Count, Reading, Stop};
use crate::engine::{Admitted, Call, ChargeRecord, Engine, Key, Plan};
use crate::policy::Algorithm;
use crate::store::table::Change;

impl Engine {
    fn has_flagged_words(&self, plan: &Plan) -> bool {
        plan.params.algorithm.fits_a_word() && !plan.lacks_id() && !self.is_shared()
    }

    /// Admits a call with a receipt, if it fits and its count has no account yet.
    pub(in crate::engine) fn open_only_receipt(&self, key: Key, call: Call) -> Option<Admitted> {
        let (Effect::Receipt, Request::Take { least: least @ 1.., .. }) =
            (call.effect, call.request)
        else {
            return None;
        };
        let plan = &self.plan(key);
        self.has_flagged_words(plan).then_some(())?;
        // The cost that fits, and the state with it.
        let charge = |word: &Reading| {
            with_gauge!(&word.plan.params, word.state, word.now, |gauge| {
                let cost = grant(&gauge, call.request).cost;
                (cost > 0 && word.plan.reads_as(plan)).then(|| (cost, gauge.admitted(cost)))
            })
        };
        // A key over its limit must not be able to hold a lock that other keys need.
        match self.peek_at_home(&key, least) {
            Some(peeked) => peeked.is_allowed().then_some(())?,
            None => _ = charge(&self.read_word(Count::unlocked(plan, key.hash)).ok()?)?,
        }
        let admitted = self.with_account(plan, key.hash, |account, _| {
            (account.ledger.is_none() && account.queue.is_none())
                .then_some(())
                .ok_or(Stop::HasAccount)?;
            let mut charged = None;
            self.update_word(account.count(plan), (least, call.at), &mut |found| {
                charged = charge(found).map(|charge| (charge, found.state, found.now));
                charged.map_or(Change::None, |((_, after), ..)| found.put(after))
            })?;
            let ((cost, after), state, now) = charged.ok_or(Stop::HasAccount)?;
            let before = Reading { plan: *plan, state, now, is_stored: true };
            let location = account.open_with(&before, cost, after);
            Ok(Admitted {
                decision: Decision::deferred(Outcome::Allowed, plan.params, after, now, least),
                record: ChargeRecord::new(key, plan, cost, location),
            })
        });
        admitted.ok()
    }

    /// Gives back `tokens` and clears the flag, if nothing but `record` needs the account. False if
    /// it has done neither.
    pub(super) fn close_only_receipt(
        &self,
        account: &mut Account,
        record: &ChargeRecord,
        tokens: u64,
    ) -> bool {
        let Account {
            hash,
            plan,
            is_flagged: true,
            is_credited: false,
            queue: None,
            kept_until: 0,
            ..
        } = *account
        else {
            return false;
        };
        let (ChargeLocation::Layer { time, .. }, Some(ledger)) =
            (record.location, &mut account.ledger)
        else {
            return false;
        };
        let may_move_window =
            plan.params.algorithm == Algorithm::FixedWindowFromFirst && tokens == record.cost;
        let is_alone = ledger.open_receipts() == 1 && !ledger.has_turns();
        if !is_alone || may_move_window || !self.has_flagged_words(&plan) {
            return false;
        }
        let (plan, mut is_refunded) = (&Plan { version: self.version(), ..plan }, false);
        let count = Count { plan, hash, account: Some(plan) };
        let updated = self.update_with_flag(count, (0, None), 0, &mut |found| {
            is_refunded = found.is_stored && found.plan.reads_as(plan);
            if !is_refunded {
                Change::None
            } else if plan.is_bucket() {
                let bucket = found.bucket();
                ledger.advance(None, &bucket);
                ledger.reconcile(&bucket);
                let owed = ledger.layers.refundable().min(bucket.units(tokens));
                found.put(bucket.full_at - owed.min(bucket.weight().into()) as u64)
            } else {
                ledger.layers.follow(found.total());
                let owed = ledger.layers.refundable().min(tokens.into()) as u64;
                found.put(found.plan.params.refund_window(found.state, found.now, time, owed))
            }
        });
        account.is_closed = updated.is_ok() && is_refunded;
        account.is_closed
    }
}

impl Account {
    /// Starts the ledger at a receipt for `cost`, which has taken the word from `before` to `after`.
    fn open_with(&mut self, before: &Reading, cost: u64, after: u64) -> ChargeLocation {
        (self.is_flagged, self.time) = (true, before.now);
        let time = before.plan.params.charge_time(before.state, before.now);
        let serial = if before.plan.is_bucket() {
            let bucket = before.bucket();
            let ledger = self.ledger.insert(Ledger::new(bucket.minted));
            ledger.reconcile(&bucket);
            ledger.stored(after);
            ledger.layers.push(bucket.units(cost))
        } else {
            self.layers().follow(before.total());
            self.layers().push(cost.into())
        };
        self.note_charge(Some(serial), time, before);
        ChargeLocation::Layer { serial, time }
    }
}
