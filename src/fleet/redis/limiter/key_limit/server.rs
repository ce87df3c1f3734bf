//! Asking the server, and learning from its answers.

use tokio::sync::oneshot;

use super::{Decided, KeyLimit};
use crate::algorithm::Outcome;
use crate::fleet::redis::connection::{Answer, Undecided, WhenOverloaded};
use crate::fleet::redis::wire::{
    BlockNotice, CallOptions, Operation, Reply, Retry, ScriptAction, ScriptCall,
};

/// One limit's part of a call to the server.
#[derive(Clone, Copy)]
pub(in crate::fleet::redis::limiter) struct Question<'a> {
    pub key_limit: &'a KeyLimit,
    pub operation: Operation,
    pub wants_token: bool,
}

/// How often a call may be sent. Each `Retry` tells it something that it lacked.
const MOST_ASKS: usize = 4;

/// Asks about limits that share a store and a slot, in one script that charges all or none.
pub(in crate::fleet::redis::limiter) async fn ask_together(questions: &[Question<'_>]) -> Answer {
    let replies = exchange(questions, |it| it.key_limit.block_keys(it.operation, false)).await?;
    if replies.iter().all(|reply| reply.retry.is_none()) {
        return Ok(replies);
    }
    // Boxed, so that it does not weigh on every call's future.
    Box::pin(ask_again(questions, replies)).await
}

async fn ask_again(questions: &[Question<'_>], mut replies: Vec<Reply>) -> Answer {
    for _ in 1..MOST_ASKS {
        let later = exchange(questions, |it| it.key_limit.block_keys(it.operation, true)).await?;
        for (reply, later) in replies.iter_mut().zip(later) {
            if !matches!(reply.block, BlockNotice::Started(_)) {
                *reply = later;
            }
        }
        if replies.iter().all(|reply| reply.retry.is_none()) {
            return Ok(replies);
        }
    }
    Err(Undecided::Away)
}

async fn exchange(
    questions: &[Question<'_>],
    options: impl Fn(&Question<'_>) -> CallOptions,
) -> Answer {
    let (store, slot) = (&questions[0].key_limit.context.store, questions[0].key_limit.slot());
    // Asked first, so that a call is never sent without the unsent charges that go ahead of it.
    if !store.is_up(slot) {
        return Err(Undecided::Away);
    }
    // A charge cannot be refused, and a waiter has time.
    let can_wait =
        |it: &Question<'_>| matches!(it.operation, Operation::Charge(_) | Operation::Wait { .. });
    let when_overloaded =
        if questions.iter().any(can_wait) { WhenOverloaded::Wait } else { WhenOverloaded::Shed };
    let (mut call, mut learners) = (ScriptCall::default(), Vec::with_capacity(questions.len()));
    for question @ &Question { key_limit, operation, wants_token } in questions {
        key_limit.send_unsent();
        let options = options(question);
        learners.push((key_limit.clone(), options.block.is_some() || options.flag.is_some()));
        key_limit.join(&mut call, ScriptAction::Decide { operation, wants_token }, options);
    }
    let (caller, answer) = oneshot::channel();
    // Callers wake in any order, or never, so the learning is done as the answers arrive.
    store.send(call, when_overloaded, move |answer| {
        let has_failed = matches!(answer, Err(Undecided::Away | Undecided::Unanswered(_)));
        let handover = has_failed.then(|| learners[0].0.context.store.handover(slot));
        for (reply, (key_limit, met_blocks)) in answer.iter().flatten().zip(learners) {
            key_limit.learn(reply);
            if met_blocks && reply.retry.is_none() {
                key_limit.learn_of_block(reply.block);
            }
        }
        let _ = caller.send((answer, handover));
    });
    answer.await.map_or(Err(Undecided::Away), |(answer, _handover)| answer)
}

impl KeyLimit {
    pub(super) fn learn(&self, reply: &Reply) {
        match reply.retry {
            Some(Retry::Flagged(left)) => self.context.blocks.set_flag(left),
            Some(Retry::WrongDate(time)) => self.context.set_server_time(time),
            None => {
                if let Some(count) = self.local_count() {
                    count.copy_usage(reply.decision);
                }
                if let Some(lease) = self.lease() {
                    lease.note_usage(reply.decision);
                }
            }
        }
    }

    fn learn_of_block(&self, notice: BlockNotice) {
        if let BlockNotice::Started(left) = notice {
            self.trace_block(left, "block_when_limited");
            drop(self.list_block(left));
        }
        self.note_block(notice.left());
    }

    pub(super) async fn ask_server(
        &self,
        operation: Operation,
        wants_token: bool,
    ) -> Result<Decided, Undecided> {
        let question = Question { key_limit: self, operation, wants_token };
        let reply = match ask_together(&[question]).await {
            // Boxed, so that it does not weigh on every call's future.
            Err(Undecided::SlotMoving) => Box::pin(self.ask_key_by_key(question)).await?,
            answer => answer?.pop().ok_or(Undecided::Away)?,
        };
        Ok(Decided::of(reply, operation))
    }

    /// Asks for the block, and then the limit.
    async fn ask_key_by_key(&self, question: Question<'_>) -> Result<Reply, Undecided> {
        let left = self
            .send_to_block(ScriptAction::Block(0), WhenOverloaded::Wait)
            .await
            .ok_or(Undecided::Away)?;
        let options = |_: &Question<'_>| CallOptions {
            is_held: left > 0,
            is_alone: true,
            ..CallOptions::default()
        };
        let mut reply = exchange(&[question], options)
            .await?
            .pop()
            .filter(|it| it.retry.is_none())
            .ok_or(Undecided::Away)?;
        let length = self.block_when_limited(question.operation);
        if left > 0 {
            reply.block = BlockNotice::Holds(left);
        } else if length > 0 && reply.decision.outcome() == Outcome::Limited {
            // If the server has just gone, the block holds here.
            let _ = self.block_for(length).await;
            reply.block = BlockNotice::Started(length);
        }
        Ok(reply)
    }

    /// Queues `action` whatever the key's block, ahead of this store's later calls.
    pub(in crate::fleet::redis::limiter) fn post(
        &self,
        action: ScriptAction,
        on_answer: impl FnOnce(&Self, Answer) + Send + Sync + 'static,
    ) {
        self.send_unsent();
        self.post_at_once(action, on_answer);
    }

    /// The same without the key's unsent charges ahead of it.
    pub(super) fn post_at_once(
        &self,
        action: ScriptAction,
        on_answer: impl FnOnce(&Self, Answer) + Send + Sync + 'static,
    ) {
        let token = self.context.store.flush_token();
        token.note_sent();
        let on_answer = move |key_limit: &Self, answer: Answer| {
            let is_answered = answer.is_ok();
            on_answer(key_limit, answer);
            token.note_ended(is_answered);
        };
        self.post_with(action, false, MOST_ASKS, Box::new(on_answer));
    }

    fn post_with(&self, action: ScriptAction, is_alone: bool, asks: usize, on_answer: OnAnswer) {
        let mut call = ScriptCall::default();
        self.join(&mut call, action, CallOptions { is_alone, ..CallOptions::default() });
        if call.limits.is_empty() {
            return on_answer(self, Ok(Vec::new()));
        }
        let key_limit = self.clone();
        self.context.store.send(call, WhenOverloaded::Wait, move |answer| {
            answer.iter().flatten().for_each(|reply| key_limit.learn(reply));
            let is_alone = match answer {
                Err(Undecided::SlotMoving) => true,
                Ok(replies) if replies.iter().any(|it| it.retry.is_some()) => is_alone,
                answer => return on_answer(&key_limit, answer),
            };
            match asks {
                2.. => key_limit.post_with(action, is_alone, asks - 1, on_answer),
                _ => on_answer(&key_limit, Err(Undecided::Away)),
            }
        });
    }
}

type OnAnswer = Box<dyn FnOnce(&KeyLimit, Answer) + Send + Sync>;
