//! The names of a key's counts on the server, and the calls that reach more than one of them.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::KeyLimit;
use crate::error::Error;
use crate::fleet::redis::connection::WhenOverloaded;
use crate::fleet::redis::limiter::local::OWN_POLICY_TIER;
use crate::fleet::redis::wire::names::turns_name;
use crate::fleet::redis::wire::{
    CallOptions, Operation, Reply, ScriptAction, ScriptCall, ScriptPolicy,
};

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
                options.turns = Some(turns_name(&key));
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

    /// Queues an action on one of the key's values.
    fn send_to(
        &self,
        key: String,
        action: ScriptAction,
    ) -> impl Future<Output = Option<Reply>> + use<> {
        let call = ScriptCall::bare(self.slot(), key, action, CallOptions::default());
        self.context.send(call, WhenOverloaded::Wait, |_| {})
    }

    /// Deletes the key's count of each shape, under every name that it can have.
    pub(super) async fn delete_counts(&self) -> Result<(), Error> {
        let known = self.context.known_shapes.load_full();
        let names = |shape: &str| {
            let tiers = known.get(shape).into_iter().flatten().map(|tier| &**tier);
            let tiers = tiers.chain(self.tier().map(|_| OWN_POLICY_TIER)).map(Some);
            tiers.chain([None]).map(|tier| self.name(tier, shape)).collect::<Vec<_>>()
        };
        let delete = |keys: BTreeSet<String>| {
            join_all(keys.into_iter().map(|key| self.send_to(key, ScriptAction::Delete)))
        };
        let own = self.script_policy().map(|own| own.shape());
        self.send_unsent();
        let deleted = delete(known.keys().chain(&own).flat_map(|shape| names(shape)).collect());
        let listed = self.send_to(self.name(None, "shapes"), ScriptAction::ReadShapes).await;
        let others =
            listed.iter().flat_map(Reply::shapes).filter(|shape| Some(*shape) != own.as_deref());
        let others_deleted = delete(others.flat_map(names).collect());
        let answers = deleted.await.into_iter().chain(others_deleted.await).chain([listed]);
        answers
            .map(|answer| answer.map(drop))
            .collect::<Option<()>>()
            .ok_or_else(|| self.context.store.unavailable())
    }

    /// Takes over what is stored under the name of the tier, which the key is about to leave.
    pub(in crate::fleet::redis::limiter) fn take_over_from_tier(&self) {
        if !self.plan.is_per_tier {
            self.post(READ, |_, _| {});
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
