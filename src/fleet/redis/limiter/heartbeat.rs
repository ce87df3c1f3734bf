//! A limiter's regular call to the server, by which it learns what it will need if the server goes
//! away: how many instances there are, and which keys are blocked.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::context::LimiterContext;
use crate::fleet::redis::connection::WhenOverloaded;
use crate::fleet::redis::wire::{CallOptions, Replies, ScriptAction};

const INTERVAL: Duration = Duration::from_secs(1);
/// The pauses double from this one, so that instances which start together soon see each other.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// The number of instances is the largest of this many answers. After an outage the server counts
/// from nothing, and the first instance to return must not think that it is alone.
const ANSWERS_KEPT: usize = 5;
/// The script's `PAGE`.
const FULL_PAGE: usize = 500;
/// After a full page of blocks the next one is read this soon.
const PAGE_PAUSE: Duration = Duration::from_millis(50);

pub(super) fn start(context: LimiterContext) -> Arc<LimiterContext> {
    let context = Arc::new(context);
    let (weak, announced) =
        (Arc::downgrade(&context), context.store.context().block_changes.subscribe());
    let list = context.limiter_key("block-changes");
    context.store.context().runtime.spawn(async move {
        // The position up to which the list has been read. Relaxed: only this task uses it.
        let after = AtomicU64::new(0);
        tokio::select! {
            () = run(&weak, &after) => {}
            () = listen(&weak, &after, &list, announced) => {}
        }
    });
    context
}

/// Learns each change to `list` as the server announces it, since the server may not live to be asked.
async fn listen(
    context: &Weak<LimiterContext>,
    after: &AtomicU64,
    list: &str,
    mut announced: Receiver<Arc<[u8]>>,
) {
    loop {
        let message = match announced.recv().await {
            Ok(message) => message,
            Err(RecvError::Lagged(_)) => continue,
            Err(RecvError::Closed) => return,
        };
        let mut fields = Replies(&message);
        if let Some(change) = fields.block_change()
            && fields.0 == list.as_bytes()
            // The list may have told of a later change to this key.
            && change.position > after.load(Ordering::Relaxed)
            && let Some(context) = context.upgrade()
        {
            context.blocks.learn(&change);
        }
    }
}

/// Runs until the limiter is dropped.
async fn run(context: &Weak<LimiterContext>, after: &AtomicU64) {
    let mut last_round = 0;
    let (mut counts, mut pause) = ([1; ANSWERS_KEPT], FIRST_PAUSE);
    while let Some(context) = context.upgrade() {
        let send = |end, action, options| {
            context.send(context.limiter_call(end, action, options), WhenOverloaded::Wait, |_| {})
        };
        let counted =
            send("instances", ScriptAction::CountInstances { last_round }, CallOptions::default());
        let ends = CallOptions {
            block: Some(context.limiter_key("block-ends")),
            ..CallOptions::default()
        };
        let read = send(
            "block-changes",
            ScriptAction::ReadBlocks { after: after.load(Ordering::Relaxed) },
            ends,
        );
        let mut changes = 0;
        if let Some((round, count)) = counted.await.and_then(|reply| reply.instances()) {
            counts.rotate_right(1);
            (last_round, counts[0]) = (round, count);
            context.learn_instances(counts.into_iter().max().unwrap_or(count));
        }
        for change in read.await.iter().flat_map(|reply| reply.block_changes()) {
            context.blocks.learn(&change);
            after.store(change.position, Ordering::Relaxed);
            changes += 1;
        }
        drop(context);
        tokio::time::sleep(if changes == FULL_PAGE { PAGE_PAUSE } else { pause }).await;
        pause = INTERVAL.min(2 * pause);
    }
}
