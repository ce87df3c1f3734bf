//! A cost that a fallback admitted, which receipts can lower before and after the server has it.

use std::sync::{Arc, Mutex};

use crate::fleet::redis::wire::{RefundToken, ScriptAction};
use crate::sync::unpoisoned;

/// One or more calls' costs on one key. Their receipts each hold a clone.
#[derive(Clone, Default)]
pub(super) struct UnsentCost(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// What the calls cost, less refunds.
    cost: u64,
    /// The server's charge for them, less refunds. It leaves out what had stopped counting.
    paid: Option<(RefundToken, u64)>,
    /// Another that has taken this one's place.
    merged_into: Option<UnsentCost>,
}

impl State {
    /// The refund of what the server has charged above the cost.
    fn excess(&mut self) -> Option<ScriptAction> {
        let (token, paid) = self.paid.as_mut().filter(|(_, paid)| *paid > self.cost)?;
        let charged = std::mem::replace(paid, self.cost);
        let tokens = charged - self.cost;
        Some(ScriptAction::Refund { token: *token, tokens, charged, keeps_later_turns: false })
    }
}

impl UnsentCost {
    pub(super) fn new(cost: u64) -> Self {
        Self(Arc::new(Mutex::new(State { cost, ..State::default() })))
    }

    pub(super) fn get(&self) -> u64 {
        unpoisoned(self.0.lock()).cost
    }

    pub(super) fn has_receipts(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Takes over `other`, which is unpaid, and the refunds of its receipts.
    pub(super) fn absorb(&self, other: Self) {
        let (mut other, mut state) = (unpoisoned(other.0.lock()), unpoisoned(self.0.lock()));
        state.cost = state.cost.saturating_add(std::mem::take(&mut other.cost));
        other.merged_into = Some(self.clone());
    }

    /// Returns the refund to send, if the server has the cost already.
    pub(super) fn lower(&self, tokens: u64) -> Option<ScriptAction> {
        let mut state = unpoisoned(self.0.lock());
        if let Some(successor) = state.merged_into.clone() {
            drop(state);
            return successor.lower(tokens);
        }
        state.cost = state.cost.saturating_sub(tokens);
        state.excess()
    }

    /// Returns the refund to send, if the cost fell while its charge was under way.
    pub(super) fn mark_paid(&self, token: RefundToken, charged: u64) -> Option<ScriptAction> {
        let mut state = unpoisoned(self.0.lock());
        state.paid = Some((token, charged));
        state.excess()
    }
}
