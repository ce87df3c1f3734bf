//! Going back to an earlier charge: to give some of it back, or to see when its turn comes.

use crossbeam_utils::Backoff;

use super::{Engine, Stub};
use crate::algorithm::bucket::{Bucket, Refund};
use crate::policy::Algorithm;
use crate::table::Entry;

/// How much of a charge to give back.
#[derive(Clone, Copy)]
pub(crate) enum Return {
    Tokens(u64),
    /// All of a reservation, less whatever was reserved behind it.
    Turn,
}

pub(crate) enum TurnStatus {
    Due,
    /// Nanoseconds to go.
    After(u64),
    /// The policy was replaced, and the reservation with it.
    Void,
}

impl Engine {
    pub(crate) fn refund(&self, stub: &Stub, what: Return) {
        let tokens = match what {
            Return::Tokens(tokens) => tokens.min(stub.cost),
            Return::Turn => stub.cost,
        };
        if tokens == 0 {
            return;
        }
        let (backoff, mut stub) = (Backoff::new(), *stub);
        while self.try_refund(&mut stub, tokens, matches!(what, Return::Turn)).is_none() {
            backoff.spin();
        }
    }

    /// `None` if it lost a race.
    fn try_refund(&self, stub: &mut Stub, tokens: u64, keeps_later_turns: bool) -> Option<()> {
        let view = self.terms.current(&self.clock);
        let rule = &view.terms.rule;
        if view.terms.era != stub.era || rule.algorithm.stores_nothing() {
            return Some(());
        }
        if let (Algorithm::SlidingLog, Some(store)) = (rule.algorithm, self.logs.get()) {
            store.lock(stub.hash).refund(stub.hash, stub.owner, stub.window, tokens, &store.budget);
            return Some(());
        }
        let Some(entry) = self.revisit(stub) else { return Some(()) };
        let now = self.time_under(&view, None)?;
        let state = view.open(entry.payload());
        let store = |refunded: u64| entry.replace(refunded ^ view.version.seal()).then_some(());
        let Some(ledger) = self.ledger(stub.hash).filter(|_| rule.algorithm.is_bucket()) else {
            return store(rule.refund_window(state, now, stub.window, tokens));
        };
        let refund = Refund {
            place: stub.place,
            charged: stub.cost,
            returned: tokens,
            returned_by_others: ledger.since(stub.ledger_mark),
            keeps_later_turns,
        };
        let (refunded, taken_off) =
            Bucket::new(rule, state, now).refunded(view.terms.minted_before, &refund);
        // If this attempt fails, the next must not take it for another refund.
        stub.ledger_mark = stub.ledger_mark.wrapping_add(taken_off);
        ledger.record(taken_off, || store(refunded))
    }

    fn revisit(&self, stub: &Stub) -> Option<Entry<'_>> {
        match self.table() {
            Some(table) => table.revisit(stub.slot, stub.owner),
            None => Some(self.lone_word()),
        }
    }

    /// How a reservation stands under the policy now in force.
    pub(crate) fn turn_status(&self, stub: &Stub) -> TurnStatus {
        let terms = self.terms.current(&self.clock).terms;
        if terms.era != stub.era {
            return TurnStatus::Void;
        } else if stub.cost == 0 || !terms.rule.algorithm.is_bucket() {
            return TurnStatus::Due;
        }
        let now = self.clock.now(terms.rule.algorithm);
        let turn =
            Bucket::new(&terms.rule, 0, now).turn_of(terms.minted_before, &stub.place, stub.cost);
        match turn.unwrap_or(u64::MAX).saturating_sub(now) {
            0 => TurnStatus::Due,
            delay => TurnStatus::After(delay),
        }
    }
}
