//! What a refund needs to know about a charge.

use super::{Key, Plan};
use crate::algorithm::ledger::{Serial, Ticket};
use crate::decision::Decision;
use crate::policy::Policy;
use crate::store::{NO_TIER, Owner};

/// One from [`Engine::admit`](super::Engine::admit) or a queue must end in one
/// [`refund`](super::Engine::refund), if only of nothing.
#[derive(Clone, Copy)]
pub(crate) struct ChargeRecord {
    pub key: Key,
    pub cost: u64,
    /// These three lead back to the count, whatever plan the key has by then.
    pub policy: Policy,
    pub(super) owner: Owner,
    pub(super) salt: u64,
    pub(super) location: ChargeLocation,
}

/// Where a charge went. A `time` is the one that it was filed under.
#[derive(Clone, Copy)]
pub(super) enum ChargeLocation {
    Nowhere,
    /// The count, without an account: a refund is exact only if it is prompt.
    Count {
        time: u64,
    },
    Layer {
        serial: Serial,
        time: u64,
    },
    Reserved(Ticket),
    Waiting(Ticket),
}

impl ChargeRecord {
    pub(super) fn new(key: Key, plan: &Plan, cost: u64, location: ChargeLocation) -> Self {
        Self { key, cost, policy: plan.policy, owner: plan.owner, salt: plan.salt, location }
    }

    /// The record of no charge to the key.
    #[inline]
    pub(crate) fn nothing(key: Key) -> Self {
        let owner = Owner { tier: NO_TIER, is_separate: false, evicts: false };
        Self {
            key,
            cost: 0,
            policy: Policy::unlimited(),
            owner,
            salt: 0,
            location: ChargeLocation::Nowhere,
        }
    }

    /// Moves the charge out, so that it cannot be refunded twice.
    #[inline]
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self { cost: 0, location: ChargeLocation::Nowhere, ..*self })
    }

    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.location, ChargeLocation::Waiting(_))
    }
}

/// A decision, and the record of what it charged.
#[derive(Clone, Copy)]
pub(crate) struct Admitted {
    pub decision: Decision,
    pub record: ChargeRecord,
}

impl Admitted {
    pub(super) fn uncharged(key: Key, plan: &Plan, decision: Decision) -> Self {
        Self { decision, record: ChargeRecord::new(key, plan, 0, ChargeLocation::Nowhere) }
    }

    pub(super) fn or_refusal(self) -> Result<Self, Decision> {
        if self.decision.is_allowed() { Ok(self) } else { Err(self.decision) }
    }
}
