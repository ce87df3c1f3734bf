//! An account whose count other processes change too. The word is then the only truth, and the layers
//! say only what is surely still owed for each receipt.

mod turns;
mod waiters;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Account;
use super::opener::Opener;
use crate::algorithm::WordGauge;
use crate::algorithm::ledger::{Serial, Ticket};
use crate::engine::decide::Decided;
use crate::engine::record::ChargeLocation;
use crate::engine::refund::Decrement;
use crate::engine::shared::{DecrementCount, Timeline};
use crate::engine::word::{Reading, Stop};
use crate::engine::{Call, ChargeRecord, Engine, Plan};
use crate::policy::Algorithm;
use crate::store::table::Change;
use turns::HeldTurn;

#[derive(Default)]
pub(super) struct SharedAccount {
    /// Other processes' decrements when the word was last read, and the units minted by then.
    seen: Option<(DecrementCount, u64)>,
    /// No other process has lowered the count since the receipts above this one.
    exact_above: Serial,
    /// For those above this one their age tells, since no credit or reset has come in between.
    owed_above: Serial,
    /// Of reservations and of waiters.
    turns: BTreeMap<Ticket, HeldTurn>,
    cost_of_turns: i128,
    /// The bare reservations among them, each with its step of the file's reserved time.
    reservations: BTreeMap<Ticket, (Timeline, Range<u64>)>,
    /// That time when the word was last read, and the timeline that it was of.
    reserved: Option<(u64, Timeline)>,
    /// That time at the last refund. The turns up to it may overlap later ones in the word, so their
    /// gaps are not used again.
    overlap_until: u64,
    /// Where the gaps end that this process has listed. Its next calls try them, or timeouts in two
    /// processes would drive the word ever further ahead.
    gap_ends: BTreeSet<u64>,
}

impl Account {
    fn shared(&mut self) -> &mut SharedAccount {
        self.shared.get_or_insert_default()
    }

    fn reserved_until(&mut self) -> u64 {
        self.shared().reserved.map_or(0, |(time, _)| time)
    }

    fn note_refund(&mut self) {
        self.shared().overlap_until = self.reserved_until().max(self.shared().overlap_until);
    }

    /// After a reset: no receipt is owed anything, and each waiter needs a new turn.
    pub(in crate::engine) fn forget_shared_debt(&mut self) {
        let last = self.layers().last_serial();
        self.layers().follow(0);
        self.opener = Opener::default();
        self.shared().owed_above = last;
        self.shared().exact_above = last;
        self.forget_turns(0);
        self.kept_until = 0;
    }
}

impl Engine {
    fn decrements_by_others(&self, account: &Account) -> DecrementCount {
        let count = account.plan.slot_key(account.hash);
        self.shared.as_ref().map_or(DecrementCount::default(), |it| it.decrements.by_others(count))
    }

    /// [`decide_locked`](Self::decide_locked) in a file.
    pub(super) fn decide_shared(
        &self,
        account: &mut Account,
        plan: &Plan,
        call: Call,
    ) -> Result<Decided, Stop> {
        let earlier = self.decrements_by_others(account);
        let decided = self.decide_stored(account.count(plan), call)?;
        if decided.after.is_some() {
            self.follow_shared_word(account, &decided.found, false);
            self.follow_shared_word(account, &decided.before, true);
            // A decrement since then may have come after this charge, and so counts against it too.
            if let Some((seen, _)) = &mut account.shared().seen {
                *seen = earlier;
            }
        }
        Ok(decided)
    }

    /// Brings the layers to a reading of the word. If that is in another plan than the last, the
    /// conversion is this very call's only if `is_ours`.
    fn follow_shared_word(&self, account: &mut Account, word: &Reading, is_ours: bool) {
        let decrements = self.decrements_by_others(account);
        let old = std::mem::replace(&mut account.plan, word.plan);
        let minted = if word.plan.is_bucket() { word.bucket().minted } else { 0 };
        let (before, minted_before) = account.shared().seen.unwrap_or((decrements, minted));
        let (last, is_converted) = (account.layers().last_serial(), !old.reads_as(&word.plan));
        account.shared().seen =
            Some((decrements, if is_converted { minted } else { minted.max(minted_before) }));
        let is_rate_known = !is_converted || is_ours || !word.plan.is_bucket();
        let refunded = decrements.refunded_since(before).filter(|_| is_rate_known);
        if refunded != Some(0) {
            account.shared().exact_above = last;
            account.opener = Opener::default();
        }
        if decrements.has_credits_since(before) {
            account.shared().owed_above = last;
            account.forget_turns(word.recovers_at());
        }
        if !word.plan.is_bucket() {
            return account.layers().follow(word.total());
        }
        let reserved = self.follow_reservations(account, word);
        if reserved.is_none() || refunded != Some(0) {
            account.note_refund();
        }
        if is_converted {
            let [old, new] = [old, word.plan].map(|plan| i128::from(plan.params.unit.max(1)));
            account.layers().restate(|height| height.saturating_mul(new) / old);
            account.shared().gap_ends.clear();
        } else {
            // A reservation's cost lies on top, but is no debt until its turn, and so cannot refill.
            let refilled = minted.saturating_sub(minted_before);
            let early = Reading { now: reserved.unwrap_or(0), ..*word }.bucket().minted;
            let early = early.saturating_sub(minted_before).min(refilled);
            account.layers().remove(early.into());
            account.layers().refill((refilled - early).into());
        }
        let (bucket, layers) = (word.bucket(), account.layers());
        layers.remove(refunded.map_or(layers.total(), |tokens| bucket.units(tokens)));
        layers.follow(bucket.weight().into());
        account.keep_for_gaps(&bucket);
    }

    /// Notes until when the bucket has bare reservations, and returns what was noted before.
    fn follow_reservations(&self, account: &mut Account, word: &Reading) -> Option<u64> {
        let timeline = self.timeline_of(account, word.plan);
        let noted = account.shared().reserved.replace((self.reserved_until(&timeline), timeline));
        let (time, old) = noted?;
        if old.epoch != timeline.epoch && self.reserved_until(&old) > word.now {
            // After a credit, the new timeline does not know what lies behind the open receipts.
            let (last, total) = (account.layers().last_serial(), account.layers().total());
            account.layers().remove(total);
            (account.shared().exact_above, account.shared().owed_above) = (last, last);
        }
        Some(time)
    }

    pub(super) fn read_shared_word(&self, account: &mut Account) -> Option<Reading> {
        let word = self.on_account_count(account, |count| self.read_word(count))?;
        self.follow_shared_word(account, &word, false);
        Some(word)
    }

    /// Takes `units` off a bucket that still `is_as_wanted`, unless another process has credited or
    /// converted it, or reserved a later turn, since `word`. False if it has not.
    fn lower_shared_bucket(
        &self,
        account: &mut Account,
        (word, units): (&Reading, i128),
        is_as_wanted: impl Fn(&Reading) -> bool,
    ) -> bool {
        let (Some(shared), Some((seen, _))) = (&self.shared, account.shared().seen) else {
            return false;
        };
        let units = units.clamp(0, word.bucket().weight().into()) as u64;
        let tokens = units.div_ceil(word.plan.params.unit.max(1));
        let _decrement = shared.decrements.begin(word.plan.slot_key(account.hash), Some(tokens));
        let (mut is_lowered, reserved) = (false, account.shared().reserved);
        self.on_account_count(account, |count| {
            self.update_word(count, (0, None), &mut |found| {
                let bucket = found.bucket();
                is_lowered = found.plan.reads_as(&word.plan)
                    && is_as_wanted(found)
                    && reserved.is_none_or(|(time, of)| self.reserved_until(&of) <= time)
                    && !self.decrements_by_others(account).has_credits_since(seen);
                match units.min(bucket.weight()) {
                    units @ 1.. if is_lowered => found.put(bucket.full_at - units),
                    _ => Change::None,
                }
            })
        });
        is_lowered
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
            ChargeLocation::Layer { .. } => self.refund_layer(account, &word, record, tokens),
            _ => _ = self.on_account_count(account, |count| self.lower_stored(count, decrement)),
        }
    }

    fn refund_layer(
        &self,
        account: &mut Account,
        word: &Reading,
        record: &ChargeRecord,
        tokens: u64,
    ) {
        let ChargeLocation::Layer { serial, time } = record.location else { return };
        let SharedAccount { exact_above, owed_above, .. } = *account.shared();
        let age_tells = serial <= exact_above && serial > owed_above && tokens > 0;
        if word.plan.is_bucket() {
            // Bare reservations keep their times, so only what is still owed at the last comes back.
            let bucket = Reading { now: word.now.max(account.reserved_until()), ..*word }.bucket();
            let refill = i128::from(bucket.minted - word.bucket().minted);
            let layers = account.layers();
            let is_owed = |it| it <= tokens && layers.owes(serial, refill + bucket.units(it));
            let add_bit =
                |sum, bit| Some(sum | 1u64 << bit).filter(|it| is_owed(*it)).unwrap_or(sum);
            let owed = if refill > 0 { (0..u64::BITS).rev().fold(0, add_bit) } else { tokens };
            let by_layers = layers.refund(serial, bucket.units(owed));
            // The rest of a cost above the burst had refilled by its turn.
            let is_paced = record.policy.algorithm() == Algorithm::LeakyBucket;
            let cost = if is_paced { record.cost } else { record.cost.min(record.policy.burst()) };
            let by_age =
                age_tells.then(|| bucket.surely_owed((cost, time), &record.policy, tokens));
            let units = by_layers.max(by_age.unwrap_or(0).into());
            account.layers().remove(units - by_layers);
            if self.lower_shared_bucket(account, (word, units), |_| true) {
                account.note_refund();
            }
        } else if serial > exact_above {
            self.lower_window(account, Decrement::Refund(record, tokens));
        } else {
            account.layers().close(serial);
            account.opener.kept(serial);
            if age_tells {
                let refund = Decrement::Refund(record, tokens);
                self.on_account_count(account, |count| self.lower_stored(count, refund));
            }
        }
    }
}
