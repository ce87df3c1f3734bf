//! A turn in a shared bucket is an ordinary charge, whose place in the debt gives its time. A cancelled
//! one comes off the word only if it is the last. Until then it is a gap, which any process can claim.

use std::ops::Range;

use super::SharedAccount;
use crate::algorithm::bucket::BucketGauge;
use crate::algorithm::ledger::{Serial, Ticket};
use crate::algorithm::{Figures, MaxDelay, Outcome, Request};
use crate::clock::nanos;
use crate::decision::Decision;
use crate::engine::account::Account;
use crate::engine::decide::Decided;
use crate::engine::record::ChargeLocation;
use crate::engine::shared::{Span, Timeline};
use crate::engine::wait_queue::new_ticket;
use crate::engine::word::{Reading, Stop};
use crate::engine::{Admitted, Call, ChargeRecord, Engine, Key, Plan};
use crate::policy::Policy;

/// How many gaps a call tries, so that small ones cannot make it slow.
const GAPS_TRIED: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct HeldTurn {
    span: Span,
    /// The one that `span` is in.
    plan: Plan,
    pub due: u64,
    pub serial: Serial,
    /// The one that it was taken under.
    pub policy: Policy,
}

impl SharedAccount {
    pub(super) fn hold(&mut self, ticket: Ticket, turn: HeldTurn) {
        self.cost_of_turns += i128::from(turn.span.tokens);
        self.turns.insert(ticket, turn);
    }

    pub(super) fn take(&mut self, ticket: Ticket) -> Option<HeldTurn> {
        let turn = self.turns.remove(&ticket)?;
        self.reservations.remove(&ticket);
        self.cost_of_turns -= i128::from(turn.span.tokens);
        Some(turn)
    }
}

impl Account {
    /// Forgets the gaps that the bucket no longer holds, and stays open for the others.
    pub(super) fn keep_for_gaps(&mut self, bucket: &BucketGauge) {
        let ends = &mut self.shared().gap_ends;
        while ends.first().is_some_and(|end| *end <= bucket.minted) {
            ends.pop_first();
        }
        while ends.last().is_some_and(|end| *end >= bucket.full_at) {
            ends.pop_last();
        }
        self.kept_until = ends.last().and_then(|end| bucket.time_at(*end)).unwrap_or(0);
    }

    /// Drops the turns that a bucket which is full at `full_at` cannot hold.
    pub(super) fn forget_turns(&mut self, full_at: u64) {
        let is_lost = |(ticket, turn): (&Ticket, &HeldTurn)| {
            let ends = BucketGauge::new(&turn.plan.params, 0, 0).time_at(turn.span.end);
            (ends.unwrap_or(u64::MAX - 1) > full_at).then_some(*ticket)
        };
        for ticket in self.shared().turns.iter().filter_map(is_lost).collect::<Vec<_>>() {
            if let Some(turn) = self.shared().take(ticket) {
                self.layers().close(turn.serial);
            }
        }
    }
}

/// When `cost` could go behind the word and `ahead` tokens more.
pub(super) fn turn_behind(word: &Reading, plan: &Plan, (ahead, cost): (i128, u64)) -> Option<u64> {
    let bucket = Reading { plan: word.plan.limited_as(plan), ..*word }.bucket();
    bucket.turn_from(i128::from(bucket.full_at) + bucket.units(ahead), cost)
}

/// The earliest that any call in the gap can have been due.
fn first_turn(timeline: &Timeline, gap: Span) -> u64 {
    let bucket = BucketGauge::new(&timeline.plan.params, 0, 0);
    bucket.turn_from(timeline.start_of(gap).into(), 1).map_or(u64::MAX, |time| time.max(1))
}

/// The whole tokens of a gap that have not refilled.
fn unrefilled(gap: Span, word: &Reading) -> Span {
    let ahead = gap.end.saturating_sub(word.bucket().minted) / word.plan.params.unit.max(1);
    Span { tokens: gap.tokens.min(ahead), ..gap }
}

impl Engine {
    fn epoch_of(&self, account: &Account) -> u64 {
        let count = account.plan.slot_key(account.hash);
        self.shared.as_ref().map_or(0, |shared| shared.decrements.epoch(count))
    }

    pub(super) fn timeline_of(&self, account: &Account, plan: Plan) -> Timeline {
        Timeline { plan, slot_key: plan.slot_key(account.hash), epoch: self.epoch_of(account) }
    }

    pub(super) fn reserved_until(&self, timeline: &Timeline) -> u64 {
        self.shared.as_ref().map_or(0, |shared| shared.gaps.reserved_until(timeline))
    }

    /// Tells all processes that a reservation keeps the time `due`, unless that has come.
    fn keep_time(&self, account: &Account, due: u64) -> Option<(Timeline, Range<u64>)> {
        let (timeline, now) = (self.timeline_of(account, account.plan), self.clock.now());
        let shared = self.shared.as_ref().filter(|_| due > now)?;
        Some((timeline, shared.gaps.reserve(&timeline, due, now)))
    }

    /// Tells them that it no longer does.
    pub(super) fn give_up_time(&self, kept: Option<(Timeline, Range<u64>)>) {
        if let (Some(shared), Some((timeline, step))) = (&self.shared, kept) {
            shared.gaps.withdraw(&timeline, step, self.clock.now());
        }
    }

    /// The word, and its timeline. A credit that the word does not show has ended that timeline.
    fn read_timeline(&self, account: &mut Account) -> Option<(Reading, Timeline)> {
        let (epoch, word) = (self.epoch_of(account), self.read_shared_word(account)?);
        Some((word, Timeline { epoch, ..self.timeline_of(account, word.plan) }))
    }

    fn take_gap(&self, timeline: &Timeline, end: u64) -> Span {
        self.shared.as_ref().map_or(Span { end, tokens: 0 }, |it| it.gaps.take(timeline, end))
    }

    /// Takes a gap off the word, with those in front of it, or lists it if a turn lies behind it.
    ///
    /// It lists the gap and then reads the word, and a process that cancels the turn behind lowers the
    /// word and then reads the list. So one of the two finds that the gap has become the last.
    fn release_gap(&self, account: &mut Account, timeline: &Timeline, mut gap: Span) {
        let mut is_listed = false;
        while gap.tokens > 0
            && let Some(shared) = &self.shared
            && let Some(word) = self.read_shared_word(account)
            && self.epoch_of(account) == timeline.epoch
        {
            // Refunds lower the word and move no reservation, so its time counts as well.
            let is_free = account.reserved_until() < first_turn(timeline, gap).max(word.now + 1);
            let is_last =
                |word: &Reading| is_free && word.recovers_at() <= timeline.time_of(gap.end);
            let units = word.bucket().units(gap.tokens);
            match (is_last(&word), is_listed) {
                (true, false) => {
                    if self.lower_shared_bucket(account, (&word, units), is_last) {
                        account.layers().refill(units);
                        gap = shared.gaps.take(timeline, timeline.start_of(gap));
                    }
                }
                (false, false) => {
                    shared.gaps.put(timeline, gap, word.now);
                    is_listed = true;
                }
                (true, true) => (gap, is_listed) = (shared.gaps.take(timeline, gap.end), false),
                (false, true) => {
                    if word.plan.reads_as(&timeline.plan) {
                        account.shared().gap_ends.insert(gap.end);
                        account.keep_for_gaps(&word.bucket());
                    }
                    break;
                }
            }
        }
    }

    /// Gives back `tokens` of the turn that a reservation or a waiter holds, if it holds one.
    pub(in crate::engine::account) fn close_turn(
        &self,
        account: &mut Account,
        ticket: Ticket,
        tokens: u64,
    ) {
        if account.shared.as_ref().is_none_or(|shared| !shared.turns.contains_key(&ticket)) {
            return;
        }
        let Some((word, timeline)) = self.read_timeline(account) else { return };
        let kept = account.shared().reservations.remove(&ticket);
        let Some(HeldTurn { span, plan, due, serial, .. }) = account.shared().take(ticket) else {
            return;
        };
        self.give_up_time(kept.filter(|_| due > word.now && tokens >= span.tokens));
        let SharedAccount { exact_above, owed_above, .. } = *account.shared();
        if due <= word.now || tokens < span.tokens || serial <= exact_above.min(owed_above) {
            let location = ChargeLocation::Layer { serial, time: due.min(word.now) };
            let record =
                ChargeRecord::new(Key::own(account.hash), &word.plan, span.tokens, location);
            return self.refund_layer(account, &word, &record, tokens.min(span.tokens));
        }
        account.layers().close(serial);
        self.release_gap(account, &Timeline { plan, ..timeline }, span);
    }

    /// Moves a waiter's turn up through the gap in front of it, if there is one.
    pub(super) fn move_turn_up(&self, account: &mut Account, ticket: Ticket, plan: &Plan) {
        let Some((word, timeline)) = self.read_timeline(account) else { return };
        let Some(turn) = account.shared().turns.get_mut(&ticket) else { return };
        if !turn.plan.reads_as(&word.plan) || turn.due <= word.now {
            return;
        }
        let gap = unrefilled(self.take_gap(&timeline, timeline.start_of(turn.span)), &word);
        if gap.tokens > 0 {
            let behind = Span { end: turn.span.end, ..gap };
            turn.span.end = timeline.start_of(behind);
            let bucket = Reading { plan: word.plan.limited_as(plan), ..word }.bucket();
            let due = bucket.turn_from(timeline.start_of(gap).into(), turn.span.tokens);
            turn.due = due.map_or(turn.due, |due| due.clamp(word.now, turn.due));
            self.release_gap(account, &timeline, behind);
        }
    }

    /// A turn in one of the gaps that this process has left, if any has room in time.
    fn take_turn_in_gap(
        &self,
        account: &mut Account,
        plan: &Plan,
        (cost, max_delay): (u64, MaxDelay),
    ) -> Option<HeldTurn> {
        let deadline = if let MaxDelay::Until(deadline) = max_delay { deadline } else { u64::MAX };
        let ends: Vec<_> = account.shared().gap_ends.iter().take(GAPS_TRIED).copied().collect();
        ends.into_iter().find_map(|end| {
            let (word, timeline) = self.read_timeline(account)?;
            let bucket = Reading { plan: word.plan.limited_as(plan), ..word }.bucket();
            (bucket.gives_turns(cost, max_delay) && account.shared().gap_ends.remove(&end))
                .then_some(())?;
            let gap = unrefilled(self.take_gap(&timeline, end), &word);
            let due = bucket.turn_from(timeline.start_of(gap).into(), cost);
            let is_clear = account.shared().overlap_until < first_turn(&timeline, gap);
            let due = due.filter(|due| *due <= deadline && cost <= gap.tokens && is_clear);
            let rest = Span { tokens: gap.tokens - due.map_or(0, |_| cost), ..gap };
            self.release_gap(account, &timeline, rest);
            let span = Span { end: timeline.start_of(rest), tokens: cost };
            let (due, total) = (due?.max(word.now), account.layers().total());
            if account.reserved_until() > due {
                // Its layer must not reach into the reservations behind it.
                let start = Reading { now: due, ..word }.bucket().minted - bucket.minted;
                account.layers().refill((total - i128::from(start) - bucket.units(cost)).max(0));
                account.shared().exact_above = account.layers().last_serial();
            }
            let serial = account.layers().push(0);
            Some(HeldTurn { span, plan: word.plan, due, serial, policy: plan.policy })
        })
    }

    /// A turn, and the decision that says when it is.
    pub(super) fn take_turn(
        &self,
        account: &mut Account,
        (key, plan): (Key, &Plan),
        (cost, max_delay): (u64, MaxDelay),
        at: Option<u64>,
    ) -> Result<Result<(HeldTurn, Decision), Decision>, Stop> {
        if let Some(turn) = self.take_turn_in_gap(account, plan, (cost, max_delay)) {
            let delay = turn.due.saturating_sub(self.clock.now());
            let figures = Figures { delay, ..self.peek_locked(account, key, 0).figures() };
            return Ok(Ok((turn, Decision::new(Outcome::Allowed, figures))));
        }
        let call = Call { at, ..Call::new(Request::Reserve { cost, max_delay }) };
        let Decided { decision, before, after, .. } = self.decide_shared(account, plan, call)?;
        let Some(end) = after.filter(|_| decision.is_allowed()) else { return Ok(Err(decision)) };
        let turn = HeldTurn {
            span: Span { end, tokens: cost },
            plan: before.plan,
            due: before.now.saturating_add(nanos(decision.delay())),
            serial: account.layers().push(before.bucket().units(cost)),
            policy: plan.policy,
        };
        Ok(Ok((turn, decision)))
    }

    /// A reservation with a receipt.
    pub(in crate::engine::account) fn reserve_shared(
        &self,
        account: &mut Account,
        (key, plan): (Key, &Plan),
        (cost, max_delay): (u64, MaxDelay),
    ) -> Result<Admitted, Stop> {
        // Its likely time is kept first, so that a refund which sees the charge sees that too.
        let word = self.read_shared_word(account);
        let likely = word.and_then(|word| turn_behind(&word, plan, (0, cost))).unwrap_or(0);
        let mut kept = self.keep_time(account, likely);
        let taken = self.take_turn(account, (key, plan), (cost, max_delay), None);
        let due = if let Ok(Ok((turn, _))) = &taken { turn.due } else { 0 };
        if due != likely {
            self.give_up_time(kept);
            kept = self.keep_time(account, due);
        }
        let (turn, decision) = match taken? {
            Ok(taken) => taken,
            Err(refusal) => return Ok(Admitted::uncharged(key, plan, refusal)),
        };
        let mut location = ChargeLocation::Layer { serial: turn.serial, time: turn.due };
        if !decision.delay().is_zero() {
            let ticket = new_ticket();
            account.shared().hold(ticket, turn);
            account.shared().reservations.extend(kept.map(|kept| (ticket, kept)));
            if due != likely {
                self.read_shared_word(account);
            }
            location = ChargeLocation::Reserved(ticket);
        }
        Ok(Admitted { decision, record: ChargeRecord::new(key, plan, cost, location) })
    }
}
