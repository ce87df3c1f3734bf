//! One key under one limit, and who decides its calls: its lease, the server or the fallback.

mod blocks;
mod counts;
mod decided;
mod fallback;
mod leased;
mod resend;
mod server;

use std::hash::Hash;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::context::LimiterContext;
use super::plan::Plan;
use crate::algorithm::Request;
use crate::decision::Decision;
use crate::error::Error;
use crate::fleet::StableKey;
use crate::fleet::redis::wire::names::Tag;
use crate::fleet::redis::wire::{Operation, ScriptAction, ScriptPolicy};
use crate::policy::Policy;
pub(super) use decided::{Decided, RefundRoute};
pub(super) use resend::Missed;
pub(super) use server::{Question, ask_together};

#[derive(Clone)]
pub(super) struct KeyLimit {
    pub context: Arc<LimiterContext>,
    pub plan: Plan,
    /// The key in this instance's tables.
    pub hash: u64,
    /// The key on the server.
    pub tag: Tag,
}

impl KeyLimit {
    /// `plan` is given the key's hash.
    pub(super) fn new<K: StableKey + Hash + ?Sized>(
        context: &Arc<LimiterContext>,
        key: &K,
        plan: impl FnOnce(u64) -> Plan,
    ) -> Self {
        let hash = context.local.hasher.hash_one(key);
        Self { context: context.clone(), plan: plan(hash), hash, tag: Tag::of(key) }
    }

    pub(super) fn policy(&self) -> Policy {
        self.plan.policy
    }

    pub(super) fn tier(&self) -> Option<&str> {
        self.plan.tier.as_deref()
    }

    /// Equal for limits that name one key on one server.
    pub(super) fn identity(&self) -> impl Hash + Eq {
        let LimiterContext { store, name, when_away, .. } = &*self.context;
        (self.tag, name, self.tier(), self.policy(), when_away, std::ptr::from_ref(store.context()))
    }

    pub(super) fn slot(&self) -> u16 {
        self.context.slot_of(self.tag)
    }

    /// False if the policy stores nothing, or is one that the script cannot keep.
    pub(super) fn has_count(&self) -> bool {
        matches!(ScriptPolicy::of(self.policy()), Ok(Some(_)))
    }

    pub(super) async fn decide(&self, operation: Operation, wants_refund_route: bool) -> Decided {
        if !self.has_count() {
            return self.decide_uncounted(operation).await;
        }
        let decided = match operation {
            Operation::Take { least, most } if least == most && self.lease().is_some() => {
                self.spend(least).await
            }
            Operation::Peek(_) | Operation::Trial(_) => match self.decide_from_stock(operation) {
                None => self.ask_server(operation, false).await,
                Some(known) => Ok(known),
            },
            Operation::Wait { cost, .. } => {
                let spent = self.decide_from_stock(Operation::check(cost));
                match spent.filter(|spent| spent.decision.is_allowed()) {
                    None => self.ask_server(operation, true).await,
                    Some(spent) => Ok(spent),
                }
            }
            _ => self.ask_server(operation, wants_refund_route).await,
        };
        decided.unwrap_or_else(|undecided| self.fall_back(operation, undecided.into()))
    }

    pub(super) async fn check(self, cost: u64) -> Decision {
        self.traced(self.decide(Operation::check(cost), false).await.decision)
    }

    /// Reports `decision` if it is a refusal, and hands it on.
    pub(super) fn traced(&self, decision: Decision) -> Decision {
        self.context.traced(self.tier(), decision)
    }

    pub(super) async fn peek(self, cost: u64) -> Decision {
        self.decide(Operation::Peek(cost), false).await.decision
    }

    pub(super) async fn take_up_to(self, most: u64) -> u64 {
        self.decide(Operation::of(Request::up_to(most)), false).await.charged
    }

    pub(super) async fn charge(self, cost: u64) -> Decision {
        self.decide(Operation::Charge(cost), false).await.decision
    }

    /// Posts `action`, and waits until the server has carried it out.
    async fn perform(&self, action: ScriptAction) -> Result<(), Error> {
        let (caller, is_done) = oneshot::channel();
        self.post(action, |_, answer| _ = caller.send(answer.is_ok()));
        if is_done.await == Ok(true) { Ok(()) } else { Err(self.context.store.unavailable()) }
    }

    pub(super) async fn credit(&self, cost: u64) -> Result<(), Error> {
        self.perform(ScriptAction::Credit(cost)).await?;
        self.forget_refusal();
        Ok(())
    }

    fn forget_refusal(&self) {
        if let Some(leases) = &self.context.leases {
            leases.lease(self.hash, leases.salt(&self.plan)).forget_refusal();
        }
    }

    pub(super) async fn reset(&self) -> Result<(), Error> {
        let (result, context) = (self.on_every_count(ScriptAction::Delete).await, &self.context);
        context.local.reset(self.hash);
        if let Some(leases) = &context.leases {
            leases.lease(self.hash, leases.salt(&self.plan)).forget();
        }
        result
    }
}
