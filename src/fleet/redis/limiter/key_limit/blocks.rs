//! Setting, lifting and reading a key's block.

use std::time::Duration;

use futures_util::FutureExt;

use super::{Decided, KeyLimit, Missed};
use crate::error::Error;
use crate::fleet::redis::connection::WhenOverloaded;
use crate::fleet::redis::wire::{
    CallOptions, Operation, Reply, ScriptAction, ScriptCall, ScriptPolicy,
};
use crate::policy::Algorithm;

impl KeyLimit {
    /// How much longer the key is blocked, as far as this instance knows.
    pub(in crate::fleet::redis::limiter) fn known_block(&self) -> Option<u64> {
        self.context.blocks.left(self.tag)
    }

    pub(super) fn note_block(&self, left: u64) {
        if !self.context.blocks.set(self.tag, left)
            && let Some(lease) = self.lease()
        {
            // With no stock, the key's calls go to the server, which knows.
            lease.forget();
        }
    }

    /// The length of the block that a refusal of `operation` starts. Zero for none.
    pub(in crate::fleet::redis::limiter) fn block_when_limited(&self, operation: Operation) -> u64 {
        if operation.may_start_block() { self.plan.block_when_limited } else { 0 }
    }

    pub(super) fn trace_block(&self, length: u64, reason: &'static str) {
        crate::trace::blocked(
            &self.context.name,
            self.tier(),
            Duration::from_nanos(length),
            reason,
        );
    }

    fn block_key(&self) -> String {
        self.name(None, "block")
    }

    /// How a call is to meet the key's block. Where a script may read any keys, one flag stands in
    /// for all block keys until the limiter has a block.
    pub(super) fn block_keys(&self, operation: Operation, is_flagged: bool) -> CallOptions {
        let (blocks, is_sharded) = (&self.context.blocks, self.context.store.is_sharded());
        let block_when_limited = self.block_when_limited(operation);
        let names_block = is_sharded || is_flagged || block_when_limited > 0 || blocks.is_flagged();
        CallOptions {
            block: names_block.then(|| self.block_key()),
            flag: (!is_sharded).then(|| blocks.flag_key.clone()),
            block_when_limited,
            ..CallOptions::default()
        }
    }

    /// Queues an action on the key's block. The future is how long that then lasts.
    pub(super) fn send_to_block(
        &self,
        action: ScriptAction,
        when_overloaded: WhenOverloaded,
    ) -> impl Future<Output = Option<u64>> + use<> {
        let call = ScriptCall::bare(self.slot(), self.block_key(), action, CallOptions::default());
        let key_limit = self.clone();
        let learn = move |reply: &Reply| key_limit.note_block(reply.block.left());
        self.context.send(call, when_overloaded, learn).map(|reply| Some(reply?.block.left()))
    }

    fn send_to_flag(
        &self,
        action: ScriptAction,
        options: CallOptions,
        when_overloaded: WhenOverloaded,
    ) -> impl Future<Output = Option<Reply>> + use<> {
        let (call, context) =
            (self.context.limiter_call("block", action, options), self.context.clone());
        self.context
            .send(call, when_overloaded, move |reply| context.blocks.set_flag(reply.block.left()))
    }

    /// Tells the other instances that the key is blocked for `length`, or no longer if that is
    /// zero.
    pub(super) fn list_block(&self, length: u64) -> impl Future<Output = Option<Reply>> + use<> {
        let [block, source] =
            ["block-ends", "block-changes"].map(|end| Some(self.context.limiter_key(end)));
        let options = CallOptions { block, source, ..CallOptions::default() };
        self.send_to_flag(ScriptAction::ListBlock(self.tag, length), options, WhenOverloaded::Wait)
    }

    pub(in crate::fleet::redis::limiter) async fn block_for(
        &self,
        length: u64,
    ) -> Result<(), Error> {
        if length == 0 {
            return Ok(());
        }
        self.trace_block(length, "block_for");
        self.note_block(length.max(self.known_block().unwrap_or(0)));
        self.send_block(length).await
    }

    /// Queues the block. If the server misses it, the future keeps it to send later.
    pub(super) fn send_block(
        &self,
        length: u64,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let (listed, block) = (
            self.list_block(length),
            self.send_to_block(ScriptAction::Block(length), WhenOverloaded::Wait),
        );
        let key_limit = self.clone();
        async move {
            listed.await.and(block.await).map(drop).ok_or_else(|| {
                key_limit.keep_block();
                key_limit.context.store.unavailable()
            })
        }
    }

    pub(in crate::fleet::redis::limiter) async fn unblock(&self) -> Result<(), Error> {
        self.note_block(0);
        let (listed, lifted) =
            (self.list_block(0), self.send_to_block(ScriptAction::Delete, WhenOverloaded::Wait));
        listed.await.and(lifted.await).map(drop).ok_or_else(|| self.context.store.unavailable())
    }

    /// Decides without a count on the server. An unlimited key asks the server only about
    /// blocks: for the flag once a second, and for its own block while the flag is set.
    pub(super) async fn decide_uncounted(&self, operation: Operation) -> Decided {
        let policy = self.policy();
        if let Err(error) = ScriptPolicy::of(policy) {
            // Only a policy that came with the call was not checked when it was set.
            self.context.store.context().keep(error.to_string());
            return self.fall_back(operation, Missed::Unreadable);
        }
        let decided = Decided::uncounted(policy.burst(), operation);
        let blocks = &self.context.blocks;
        if policy.algorithm() == Algorithm::Blocked {
            return decided;
        } else if !blocks.is_flagged() && blocks.flag_is_stale() {
            self.send_to_flag(ScriptAction::Block(0), CallOptions::default(), WhenOverloaded::Shed)
                .await;
        }
        let mut left = None;
        if blocks.is_flagged() || self.known_block().is_some() {
            self.send_unsent();
            left = self.send_to_block(ScriptAction::Block(0), WhenOverloaded::Shed).await;
        }
        decided.during_block(operation, left.or_else(|| self.known_block()).unwrap_or(0))
    }
}
