//! Waiting for a turn under a Redis limiter.

mod waiter;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::key_limit::KeyLimit;
use super::receipt::RedisReceipt;
use crate::decision::Decision;
use waiter::FindLimit;

/// [`Wait`](crate::Wait) for a Redis limiter: a call that waits until it may go. It joins its key's
/// queue when it is first polled.
///
/// ```no_run
/// use std::time::Duration;
///
/// # async fn run(tokens: dripgate::fleet::RedisLimiter<str>) -> Result<(), dripgate::Decision> {
/// let estimate = tokens.wait("upstream", 500).within(Duration::from_secs(30)).await?;
/// estimate.settle(320);
/// # Ok(())
/// # }
/// ```
///
/// A key's waiters in one instance leave in order, and on a bucket the instances take turns. They
/// follow a refund, a reset, an unblock and a change of policy or tier within a second. The error
/// is the refusal, when waiting cannot help or cannot meet the deadline.
///
/// # Cancel safety
///
/// Dropping a wait gives back its whole cost, and those behind it in this instance move up.
///
/// # Panics
///
/// If it is polled again after it has finished.
#[must_use = "nothing is reserved or waited for until `.await`"]
pub struct RedisWait<'a> {
    find_limit: Option<FindLimit<'a>>,
    cost: u64,
    patience: Option<Duration>,
    waiting: Option<BoxFuture<'a, Result<RedisReceipt, Decision>>>,
}

impl<'a> RedisWait<'a> {
    pub(super) fn new(find_limit: impl Fn() -> KeyLimit + Send + Sync + 'a, cost: u64) -> Self {
        Self { find_limit: Some(Box::new(find_limit)), cost, patience: None, waiting: None }
    }

    /// Fails, with nothing charged, as soon as it is known that the call cannot go within
    /// `patience` of the wait's start. The refusal's `retry_after` is the wait that it would take.
    pub fn within(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }
}

impl Future for RedisWait<'_> {
    type Output = Result<RedisReceipt, Decision>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(find_limit) = self.find_limit.take() {
            self.waiting = Some(waiter::wait(find_limit, self.cost, self.patience).boxed());
        }
        self.waiting.as_mut().map_or(Poll::Pending, |waiting| waiting.poll_unpin(context))
    }
}

impl fmt::Debug for RedisWait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut wait = f.debug_struct("RedisWait");
        wait.field("cost", &self.cost).field("within", &self.patience).finish_non_exhaustive()
    }
}
