//! Whether one server is away.
//!
//! The first failure takes the session down, so that later calls fall back at once. Only a probe in
//! the background puts a new one up, so no call waits to find out. That is why the `redis` crate's
//! `ConnectionManager` is not used: its calls wait while it reconnects.
//!
//! The server and the fallback never decide side by side, or each would hand out what is left. So a
//! failed session's answers decide nothing, and a new session waits for the [`Handover`]s.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use redis::RedisError;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::context::{Deployment, StoreContext};
use super::endpoint::Endpoint;
use super::probe::probe_call;
use super::session::{BatchReply, Failure, Session};
use crate::error::Error;
use crate::fleet::redis::wire::ScriptCall;

/// Probing a quiet session keeps it open, and finds a dead one before a call does.
const HEARTBEAT: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Keeps a server that has returned from deciding until a call that it failed is accounted for:
/// the fallback has decided it, and its cost is among the unsent charges if the server lacks it.
pub(crate) struct Handover(watch::Receiver<()>);

impl Handover {
    /// Holds it while `work` runs, or until the link has waited for it in vain.
    pub(crate) async fn during(mut self, work: impl Future<Output = ()>) {
        let mut work = std::pin::pin!(work);
        tokio::select! {
            () = &mut work => return,
            _ = self.0.changed() => drop(self),
        }
        work.await;
    }
}

pub(super) struct Link {
    pub endpoint: Endpoint,
    pub context: Arc<StoreContext>,
    /// `None` while the server is away.
    session: ArcSwapOption<Session>,
    needs_probe: Notify,
    handovers: watch::Sender<()>,
    /// The slot of the latest failure, or else any that the server owns. Relaxed, as is the next:
    /// a stale reading costs one more probe.
    probed_slot: AtomicU16,
    /// Whether the server says that nobody serves `probed_slot`. It may still serve its others.
    lacks_slot: AtomicBool,
}

impl Link {
    pub(super) fn new(endpoint: Endpoint, context: Arc<StoreContext>, owned_slot: u16) -> Self {
        Self {
            session: Some(Session::new(&endpoint, &context)).into(),
            endpoint,
            context,
            needs_probe: Notify::new(),
            handovers: watch::channel(()).0,
            probed_slot: owned_slot.into(),
            lacks_slot: false.into(),
        }
    }

    pub(super) fn session(&self) -> Option<Arc<Session>> {
        self.session.load_full()
    }

    pub(super) fn is_up(&self) -> bool {
        self.session.load().is_some()
    }

    pub(super) fn serves_all_its_slots(&self) -> bool {
        self.is_up() && !self.lacks_slot.load(Relaxed)
    }

    pub(super) fn probed_slot(&self) -> u16 {
        self.probed_slot.load(Relaxed)
    }

    pub(super) fn set_probed_slot(&self, slot: u16) {
        self.probed_slot.store(slot, Relaxed);
    }

    pub(super) fn handover(&self) -> Handover {
        Handover(self.handovers.subscribe())
    }

    /// Runs `calls` on `session`. If that was closed while idle, a new one takes its place: the
    /// server has failed no call, and may well be there.
    pub(super) async fn run<'c>(
        &self,
        session: &mut Arc<Session>,
        calls: impl Iterator<Item = &'c ScriptCall> + Clone,
        is_asking: bool,
        limit: Duration,
    ) -> Result<BatchReply, Failure> {
        let failure = match session.run(calls.clone(), is_asking, limit).await {
            Err(failure) if failure.was_closed && !session.has_failed() => failure,
            answer => return answer,
        };
        self.session.compare_and_swap(&*session, Some(Session::new(&self.endpoint, &self.context)));
        self.context.owners_changed.notify_one();
        *session = self.session().ok_or(failure)?;
        // Boxed, so that it does not weigh on every script's future.
        Box::pin(session.run(calls, is_asking, limit)).await
    }

    /// Records that `session` failed on a call in `slot`. Unless the slot alone is at fault, that
    /// takes the session down, if it is still in use.
    pub(super) fn fail(&self, session: &Arc<Session>, slot: u16, error: &RedisError) -> Error {
        let reported = self.context.report(self.endpoint.address(), error);
        let is_news = if is_unserved(error) {
            !self.lacks_slot.swap(true, Relaxed)
        } else {
            session.mark_failed();
            let previous = self.session.compare_and_swap(session, None);
            previous.as_ref().is_some_and(|previous| Arc::ptr_eq(previous, session))
        };
        if is_news {
            crate::trace::outage(None, Some(&self.endpoint.address().to_string()), error);
            self.set_probed_slot(slot);
            self.needs_probe.notify_one();
            self.context.owners_changed.notify_one();
        }
        reported
    }

    /// Tries the session with a real write, or a new session if it is down, and puts that one up.
    pub(super) async fn probe(&self, slot: u16) -> Result<(), Error> {
        let (context, in_use) = (&self.context, self.session());
        let mut session = in_use.clone().unwrap_or_else(|| Session::new(&self.endpoint, context));
        let call = probe_call(context, slot);
        let answer =
            self.run(&mut session, std::iter::once(&call), false, context.patience()).await;
        let mut error = answer.err().map(|failure| failure.error);
        // A node that redirects is up.
        let redirects = |it: &mut RedisError| it.redirect_node().is_some();
        if context.deployment == Deployment::Cluster && error.take_if(redirects).is_some() {
            context.owners_changed.notify_one();
        }
        if in_use.is_none() && error.as_ref().is_none_or(is_unserved) {
            // A connection that was lost without a word may never say what became of its scripts.
            if timeout(context.patience(), self.handovers.closed()).await.is_err() {
                self.handovers.send_replace(());
            }
            self.session.store(Some(session.clone()));
        }
        match error {
            Some(error) => return Err(self.fail(&session, slot, &error)),
            None if slot == self.probed_slot() => self.lacks_slot.store(false, Relaxed),
            None => {}
        }
        Ok(())
    }

    /// Hands the limiters each change to a block that the server announces. It never returns.
    pub(super) async fn relay_block_changes(self: Arc<Self>) {
        let (context, channel) =
            (&self.context, self.endpoint.blocks_channel(&self.context.prefix));
        let relay = |message: &[u8]| _ = context.block_changes.send(message.into());
        self.endpoint.listen(&[&channel], context.patience(), relay).await;
    }

    /// Brings the session back whenever it is down. It runs until it is aborted.
    pub(super) async fn watch(self: Arc<Self>) {
        let mut pause = Duration::ZERO;
        loop {
            let up_since = Instant::now();
            if self.serves_all_its_slots() {
                let _ = timeout(HEARTBEAT, self.needs_probe.notified()).await;
            }
            // A server that passes probes and fails under load is left alone for longer each time.
            if up_since.elapsed() > LONGEST_PAUSE {
                pause = Duration::ZERO;
            }
            sleep(pause).await;
            pause = (pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            if self.probe(self.probed_slot()).await.is_err() {
                self.context.owners_changed.notify_one();
            }
        }
    }
}

/// A Cluster that is down as a whole gives the same code, with other words.
fn is_unserved(error: &RedisError) -> bool {
    error.code() == Some("CLUSTERDOWN") && error.detail() == Some("Hash slot not served")
}
