//! The names of a key's counts on the server, and the calls that reach more than one of them.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::KeyLimit;
use crate::error::Error;
use crate::fleet::redis::connection::WhenOverloaded;
use crate::fleet::redis::limiter::local::PER_KEY_TIER;
use crate::fleet::redis::wire::{
    CallOptions, Operation, Reply, ScriptAction, ScriptCall, ScriptPolicy,
};
use crate::policy::Algorithm;

/// Changes nothing but what any call does: it takes usage over from its source key.
const READ: ScriptAction =
    ScriptAction::Decide { operation: Operation::Peek(0), wants_token: false };

impl KeyLimit {
    pub(super) fn name(&self, tier: Option<&str>, end: &str) -> String {
        self.tag.name(&self.context.store.context().prefix, &self.context.name, tier, end)
    }

    /// `None` if the policy stores nothing, or is one that the script cannot keep.
    pub(super) fn script_policy(&self) -> Option<ScriptPolicy> {
        Some(ScriptPolicy::of(self.policy()).ok()??.dated(|| self.context.server_time()))
    }

    /// Equal for the calls of this instance that share a count.
    pub(in crate::fleet::redis::limiter) fn count_hash(&self) -> u64 {
        let (tier, shape) = (
            self.tier().filter(|_| self.plan.is_per_tier),
            self.script_policy().map(|it| it.shape()),
        );
        self.context.local.hasher.hash_one((self.hash, tier, shape))
    }

    /// Adds this limit to `call`, unless it has no count on the server.
    pub(super) fn join(
        &self,
        call: &mut ScriptCall,
        action: ScriptAction,
        mut options: CallOptions,
    ) {
        let Some(script_policy) = self.script_policy() else { return };
        let shape = script_policy.shape();
        let (mut key, mut other) =
            (self.name(None, &shape), self.tier().map(|tier| self.name(Some(tier), &shape)));
        if let Some(in_tier) = other.as_mut().filter(|_| self.plan.is_per_tier) {
            std::mem::swap(&mut key, in_tier);
        }
        if !options.is_alone {
            (options.source, options.keeps_source) = (other, !self.plan.is_per_tier);
            if self.policy().algorithm().is_bucket() && action.meets_turns() {
                options.ledger = Some(format!("{key}:turns"));
            } else if self.policy().algorithm() == Algorithm::FixedWindowFromFirst {
                options.ledger = Some(format!("{key}:calls"));
            }
            if !self.context.known_shapes.load().contains_key(&shape) {
                options.shapes = Some(self.name(None, "shapes"));
            }
        }
        if self.policy().algorithm().is_bucket() {
            options.rate_changes = self.context.rate_changes.load_full();
        }
        call.slot = self.slot();
        call.push(key, script_policy, action, options);
    }

    /// Queues `action` on the key's count of this shape, under every name that it can have.
    fn send_to_shape(
        &self,
        shape: &str,
        action: ScriptAction,
    ) -> Vec<impl Future<Output = Option<Reply>> + use<>> {
        // A later release's shape holds nothing that this one can count.
        let Some(script_policy) = ScriptPolicy::of_shape(shape) else { return Vec::new() };
        let known = self.context.known_shapes.load();
        let tiers = known.get(shape).into_iter().flatten().map(|tier| &**tier);
        let tiers: BTreeSet<_> = tiers.chain(self.tier().map(|_| PER_KEY_TIER)).collect();
        let send = |tier| {
            let mut call = ScriptCall { slot: self.slot(), limits: Vec::new() };
            call.push(self.name(tier, shape), script_policy, action, CallOptions::default());
            self.context.send(call, WhenOverloaded::Wait, |_| {})
        };
        tiers.into_iter().map(Some).chain([None]).map(send).collect()
    }

    /// Deletes or credits each of the key's counts.
    pub(super) async fn on_every_count(&self, action: ScriptAction) -> Result<(), Error> {
        self.send_unsent();
        let known = self.context.known_shapes.load_full();
        let own = self.script_policy().map(|own| own.shape());
        let mut shapes: BTreeSet<_> = known.keys().chain(&own).map(String::as_str).collect();
        let mut sent: Vec<_> =
            shapes.iter().flat_map(|shape| self.send_to_shape(shape, action)).collect();
        let read = ScriptCall::bare(
            self.slot(),
            self.name(None, "shapes"),
            ScriptAction::ReadShapes,
            CallOptions::default(),
        );
        let listed = self.context.send(read, WhenOverloaded::Wait, |_| {}).await;
        for shape in listed.iter().flat_map(Reply::shapes).filter(|shape| shapes.insert(shape)) {
            sent.extend(self.send_to_shape(shape, action));
        }
        let is_done = join_all(sent).await.iter().all(Option::is_some) && listed.is_some();
        if is_done { Ok(()) } else { Err(self.context.store.unavailable()) }
    }

    /// Credits the key's other counts if it has used nothing of this one, as while it is `blocked`.
    pub(in crate::fleet::redis::limiter) async fn credit_any(
        &self,
        cost: u64,
    ) -> Result<(), Error> {
        if self.has_count() {
            let peeked = self.ask_server(Operation::Peek(0), false).await;
            if peeked.map_err(|_| self.context.store.unavailable())?.decision.used() > 0 {
                return self.credit(cost).await;
            }
        }
        self.on_every_count(ScriptAction::Credit(cost)).await?;
        self.forget_refusal();
        Ok(())
    }

    /// For a key that has just been assigned or unassigned, and was under `self` before.
    pub(in crate::fleet::redis::limiter) fn follow_assignment(self) {
        if self.plan.is_per_tier {
            return;
        }
        // Its count may still be stored under the name of the tier that it has left.
        self.post(READ, |_, _| {});
        let now = Self { plan: self.context.local.plan(self.hash, None), ..self };
        if now.policy().algorithm().is_bucket() {
            // A faster rate need not wait for the key's next call.
            let convert =
                ScriptAction::Decide { operation: Operation::check(0), wants_token: false };
            now.post(convert, |_, _| {});
        }
    }

    /// Moves what the key has used in `from`, which is another tier, to this one.
    pub(in crate::fleet::redis::limiter) async fn move_from(
        &self,
        from: &Self,
    ) -> Result<(), Error> {
        // This also learns the server's date, if that is far from ours.
        from.perform(READ).await?;
        let (Some(old), Some(new)) = (from.script_policy(), self.script_policy()) else {
            return Ok(());
        };
        let shape = new.shape();
        if !self.plan.is_per_tier || old.shape() != shape {
            return Ok(());
        }
        let mut call = ScriptCall { slot: self.slot(), limits: Vec::new() };
        let options =
            CallOptions { source: Some(self.name(from.tier(), &shape)), ..CallOptions::default() };
        call.push(self.name(self.tier(), &shape), new, ScriptAction::Move, options);
        let moved = self.context.send(call, WhenOverloaded::Wait, |_| {}).await;
        self.learn(&moved.ok_or_else(|| self.context.store.unavailable())?);
        from.perform(READ).await
    }
}
