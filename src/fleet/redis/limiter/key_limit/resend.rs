//! Charges and refunds that the server is told of after the fact: each once, and none twice.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join_all};
use tokio::sync::oneshot;

use super::KeyLimit;
use crate::fleet::redis::connection::{Answer, FlushToken, Undecided};
use crate::fleet::redis::limiter::context::LimiterContext;
use crate::fleet::redis::limiter::plan::Plan;
use crate::fleet::redis::limiter::unsent::Entry;
use crate::fleet::redis::limiter::unsent_cost::UnsentCost;
use crate::fleet::redis::wire::{Reply, ScriptAction};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// How many keys are sent before their answers are awaited, so that other calls do not time out.
const AT_ONCE: usize = 128;

/// A call's replies, of which there are none if its script did not run. `None` if never known.
type LateReplies = Shared<BoxFuture<'static, Option<Arc<[Reply]>>>>;

/// Whether the server has the charge of a call that it did not answer.
#[derive(Clone)]
pub(in crate::fleet::redis::limiter) enum Missed {
    Uncharged,
    /// It has none, and is still deciding other calls.
    Shed,
    /// `place` is this limit's among the replies.
    InDoubt {
        replies: LateReplies,
        place: usize,
    },
    /// It cannot be given one.
    Unreadable,
}

impl From<Undecided> for Missed {
    fn from(undecided: Undecided) -> Self {
        match undecided {
            Undecided::Away | Undecided::SlotMoving => Self::Uncharged,
            Undecided::Shed => Self::Shed,
            Undecided::Unreadable => Self::Unreadable,
            Undecided::Unanswered(late) => {
                let replies = late.map(|late| late.ok().map(Arc::from)).boxed().shared();
                Self::InDoubt { replies, place: 0 }
            }
        }
    }
}

impl Missed {
    /// That of the limit at `place` in the call.
    pub(in crate::fleet::redis::limiter) fn at(&self, place: usize) -> Self {
        match self.clone() {
            Self::InDoubt { replies, .. } => Self::InDoubt { replies, place },
            missed => missed,
        }
    }
}

impl KeyLimit {
    fn update_unsent<R>(&self, change: impl FnOnce(&mut Entry, bool) -> R) -> R {
        let Self { context, plan, hash, tag } = self;
        let start_sender = || {
            let sending = send_when_back(Arc::downgrade(context), context.store.flush_token());
            context.store.context().runtime.spawn(sending);
        };
        context.unsent.update((*hash, *tag, plan), start_sender, change)
    }

    pub(super) fn keep_block(&self) {
        self.update_unsent(|entry, _| entry.has_block = true);
    }

    fn keep_refund(&self, refund: ScriptAction) {
        self.update_unsent(|entry, has_room| entry.refunds.extend(has_room.then_some(refund)));
    }

    /// Notes a cost that the server missed, and that the local share counted `weight` times. A
    /// refund lowers the result.
    pub(super) fn keep_cost(
        &self,
        cost: UnsentCost,
        weight: u64,
        missed: Missed,
    ) -> Option<UnsentCost> {
        match missed {
            _ if cost.get() == 0 => None,
            Missed::Uncharged | Missed::Shed => self.update_unsent(|entry, _| {
                // Its receipts then reach it in one step, however often sending it fails.
                if entry.cost.get() == 0 && !entry.cost.has_receipts() {
                    entry.cost = cost;
                } else {
                    entry.cost.absorb(cost);
                }
                entry.weight = entry.weight.min(weight);
                Some(entry.cost.clone())
            }),
            Missed::Unreadable => None,
            Missed::InDoubt { replies, place } => {
                let held = cost.clone();
                self.when_known(replies, move |key_limit, replies| {
                    match replies.get(place).filter(|reply| reply.charged > 0) {
                        Some(reply) => key_limit.note_paid(&cost, reply),
                        None => drop(key_limit.keep_cost(cost, weight, Missed::Uncharged)),
                    }
                });
                Some(held)
            }
        }
    }

    /// Runs `then` if the replies come. A server that has returned waits for that.
    fn when_known(
        &self,
        replies: LateReplies,
        then: impl FnOnce(&Self, &[Reply]) + Send + 'static,
    ) {
        let (key_limit, store) = (self.clone(), &self.context.store);
        let (handover, token) = (store.handover(self.slot()), store.flush_token());
        let work = async move {
            if let Some(replies) = replies.await {
                then(&key_limit, &replies);
            }
            drop(token);
        };
        store.context().runtime.spawn(async {
            match handover {
                Some(handover) => handover.during(work).await,
                None => work.await,
            }
        });
    }

    fn note_paid(&self, cost: &UnsentCost, reply: &Reply) {
        if let Some(refund) = reply.token.and_then(|token| cost.mark_paid(token, reply.charged)) {
            self.send_refund(refund);
        }
    }

    /// The same count, under what a change of the settings has made of its policy. A late charge
    /// must not bring an old rate back to a bucket that has recovered.
    fn under_current_policy(&self) -> Self {
        let policy = self.context.local.count(self.hash, &self.plan).policy;
        Self { plan: Plan { policy, ..self.plan.clone() }, ..self.clone() }
    }

    /// Charges a receipt's extra cost, ahead of this store's later calls.
    pub(in crate::fleet::redis::limiter) fn charge_extra(&self, cost: u64) {
        if cost == 0 {
            return;
        }
        self.under_current_policy().post(
            ScriptAction::Settle { cost, wants_token: false },
            move |key_limit, answer| {
                if let Err(undecided) = answer {
                    let weight = key_limit.context.weight();
                    if let Some(count) = key_limit.local_count() {
                        count.charge(cost.saturating_mul(weight));
                    }
                    key_limit.keep_cost(UnsentCost::new(cost), weight, undecided.into());
                }
            },
        );
    }

    /// Queues a refund ahead of this store's later calls, or keeps it until the server returns.
    pub(in crate::fleet::redis::limiter) fn send_refund(&self, refund: ScriptAction) {
        self.post(refund, move |key_limit, answer| key_limit.keep_if_missed(refund, answer));
    }

    fn keep_if_missed(&self, refund: ScriptAction, answer: Answer) {
        match answer.map_err(Missed::from) {
            Ok(_) | Err(Missed::Unreadable) => {}
            Err(Missed::Uncharged | Missed::Shed) => self.keep_refund(refund),
            Err(Missed::InDoubt { replies, .. }) => self.when_known(replies, move |it, replies| {
                if replies.iter().all(|reply| reply.retry.is_some()) {
                    it.keep_refund(refund);
                }
            }),
        }
    }

    /// Queues all that is unsent for the key, if its server is back. Each receiver is told whether
    /// the server answered one call.
    pub(super) fn send_unsent(&self) -> Vec<oneshot::Receiver<bool>> {
        let (context, mut answers) = (&self.context, Vec::new());
        if context.unsent.is_empty() || !context.store.is_up(self.slot()) {
            return answers;
        }
        context.unsent.take(self.hash, |entries| {
            // Read first, since an answer changes the local share.
            let dues: Vec<_> = entries.iter().map(|it| still_due(context, self.hash, it)).collect();
            for (entry, due) in entries.into_iter().zip(dues) {
                Self { plan: entry.plan.clone(), ..self.clone() }
                    .under_current_policy()
                    .send_entry(entry, due, &mut answers);
            }
        });
        answers
    }

    fn send_entry(&self, entry: Entry, due: u64, answers: &mut Vec<oneshot::Receiver<bool>>) {
        let Entry { cost, weight, refunds, has_block, .. } = entry;
        let mut next_answer = || {
            let (sender, receiver) = oneshot::channel();
            answers.push(receiver);
            sender
        };
        if let Some(left) = self.known_block().filter(|_| has_block) {
            let (sender, sending) = (next_answer(), self.send_block(left));
            self.context
                .store
                .context()
                .runtime
                .spawn(async { sender.send(sending.await.is_ok()) });
        }
        for refund in refunds {
            let sender = next_answer();
            self.post_at_once(refund, move |key_limit, answer| {
                let _ = sender.send(answer.is_ok());
                key_limit.keep_if_missed(refund, answer);
            });
        }
        if due > 0 {
            let sender = next_answer();
            let charge = ScriptAction::Settle { cost: due, wants_token: cost.has_receipts() };
            self.post_at_once(charge, move |key_limit, answer| {
                let _ = sender.send(answer.is_ok());
                match answer {
                    Ok(replies) => replies.iter().for_each(|it| key_limit.note_paid(&cost, it)),
                    Err(undecided) => drop(key_limit.keep_cost(cost, weight, undecided.into())),
                }
            });
        }
    }
}

/// What the local share no longer counts has refilled, or was of a window that is over.
fn still_due(context: &LimiterContext, hash: u64, entry: &Entry) -> u64 {
    let count = context.local_count(hash, &entry.plan);
    entry.cost.get().min(count.map_or(u64::MAX, |count| count.used().div_ceil(entry.weight)))
}

/// The keys whose servers are back, and how many keys have anything unsent.
fn sweep(context: &Arc<LimiterContext>) -> Option<(Vec<KeyLimit>, usize)> {
    let is_due = |hash, entry: &Entry| {
        still_due(context, hash, entry) > 0
            || entry.has_block && context.blocks.left(entry.tag).is_some()
    };
    context.unsent.sweep(is_due, |hash, &Entry { ref plan, tag, .. }| {
        let is_back = context.store.is_up(context.slot_of(tag));
        is_back.then(|| KeyLimit { context: context.clone(), plan: plan.clone(), hash, tag })
    })
}

/// Runs until all is sent or the limiter is dropped. Until then, `flush` waits.
async fn send_when_back(context: Weak<LimiterContext>, flush_token: FlushToken) {
    while let Some((back, count)) = context.upgrade().as_ref().and_then(sweep) {
        for key_limits in back.chunks(AT_ONCE) {
            flush_token.note_sent();
            let answers = join_all(key_limits.iter().flat_map(KeyLimit::send_unsent)).await;
            // With none, the keys' own calls have sent them, or they had stopped counting.
            flush_token.note_ended(answers.is_empty() || answers.contains(&Ok(true)));
        }
        let waiting = count - back.len();
        drop(back);
        // A sweep holds the lock, so many entries get fewer sweeps.
        tokio::time::sleep(SHORTEST_PAUSE + Duration::from_micros(4 * waiting as u64)).await;
    }
}
