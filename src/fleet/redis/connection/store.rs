//! The handle on a server or Cluster that limiters share.

use std::fmt;
use std::sync::Arc;

use tokio::time::Instant;

use super::answer::{Answer, Caller, WhenOverloaded};
use super::context::StoreContext;
use super::flush::FlushToken;
use super::link::{Handover, LONGEST_PAUSE};
use super::node::{Job, Router};
use super::topology::Topology;
use crate::error::{Error, ErrorKind};
use crate::fleet::redis::wire::ScriptCall;
use crate::sync::unpoisoned;

/// A Redis or Valkey server, or a Cluster, for any number of limiters to share. Clones are cheap.
///
/// ```no_run
/// use dripgate::fleet::RedisStore;
/// use std::time::Duration;
///
/// # async fn run() -> Result<(), dripgate::Error> {
/// let plain = RedisStore::connect("redis://127.0.0.1:6379").await?;
///
/// let cluster = RedisStore::cluster(["redis://10.0.0.1", "redis://10.0.0.2"])
///     .prefix("shop")
///     .timeout(Duration::from_millis(20))
///     .connect()
///     .await?;
/// # Ok(())
/// # }
/// ```
///
/// It keeps two connections to each server, for calls and for news of blocks, and reconnects by
/// itself. Its tasks run on the tokio runtime
/// that made it, until the last clone and limiter are dropped.
#[derive(Clone)]
pub struct RedisStore(pub(super) Arc<Topology>);

impl RedisStore {
    /// False while the server, or any of a Cluster's primaries or slots, is known to be away.
    pub fn is_available(&self) -> bool {
        self.0.is_available()
    }

    /// The latest failure, which says why decisions are or were degraded.
    pub fn last_error(&self) -> Option<Error> {
        unpoisoned(self.context().last_error.lock()).clone()
    }

    /// Waits until the server has the receipts settled so far and what was admitted while it was
    /// away. Call it before the process exits.
    ///
    /// It waits for as long as the server takes that work. It gives up on a server that has been
    /// away for the timeout and a second more, which leaves time to notice one that has just
    /// returned.
    pub async fn flush(&self) {
        let StoreContext { timeout, unawaited, .. } = self.context();
        unawaited.flush(*timeout + 2 * LONGEST_PAUSE).await;
    }

    pub(crate) fn context(&self) -> &StoreContext {
        &self.0.context
    }

    /// The error for a change that the server did not confirm.
    pub(crate) fn unavailable(&self) -> Error {
        let unreached = || Error::new(ErrorKind::Unavailable, "Redis has not been reached yet");
        self.last_error().unwrap_or_else(unreached)
    }

    pub(crate) fn is_up(&self, slot: u16) -> bool {
        self.0.is_up(slot)
    }

    /// Whether the keys of one script must share a slot.
    pub(crate) fn is_sharded(&self) -> bool {
        self.context().deployment.is_sharded()
    }

    pub(crate) fn flush_token(&self) -> FlushToken {
        self.context().unawaited.token()
    }

    pub(crate) fn handover(&self, slot: u16) -> Option<Handover> {
        self.0.handover(slot)
    }

    /// Queues a call. `on_answer` runs exactly once: here if the server is known to be away, and
    /// otherwise on the store's task, in the order of the server's answers.
    pub(crate) fn send(
        &self,
        call: ScriptCall,
        when_overloaded: WhenOverloaded,
        on_answer: impl FnOnce(Answer) + Send + Sync + 'static,
    ) {
        let caller = Caller::new(on_answer);
        let deadline = (when_overloaded == WhenOverloaded::Shed)
            .then(|| Instant::now() + self.context().timeout);
        self.0.submit(Job {
            call,
            deadline,
            caller,
            redirects: 0,
            is_asking: false,
            is_alone: false,
        });
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("prefix", &self.context().prefix)
            .field("is_available", &self.is_available())
            .finish_non_exhaustive()
    }
}
