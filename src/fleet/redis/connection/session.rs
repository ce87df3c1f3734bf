//! One connection to a server, and running a script over it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::{BoxFuture, poll_immediate};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, RedisError, RedisResult};
use tokio::sync::OnceCell;
use tokio::task::unconstrained;
use tokio::time::{Instant, timeout};

use super::context::StoreContext;
use super::endpoint::Endpoint;
use super::silence::{timed_out, unless_silent, within};
use crate::fleet::redis::wire::{self, Replies, ScriptCall, batch};

/// How long a script that timed out is still listened for.
const LATEST_REPLY: Duration = Duration::from_secs(300);
/// A stall or a jump of the server's clock makes a script late once or twice, not without end.
const MOST_LATE_ARRIVALS: u32 = 16;

pub(super) struct Session {
    endpoint: Endpoint,
    context: Arc<StoreContext>,
    blocks_channel: String,
    /// Made on first use.
    connection: OnceCell<MultiplexedConnection>,
    /// Whether the server refused a new connection once this one had broken.
    is_gone: OnceCell<bool>,
    /// Whether a script has failed on it. Relaxed: it publishes nothing.
    has_failed: AtomicBool,
    opened: Instant,
    /// The server's time at `opened` in microseconds, never too early; 0 until it has answered.
    /// Relaxed: any one reading of it will do.
    server_time: AtomicU64,
    /// Microseconds from `opened` to the latest answer. Relaxed, likewise.
    last_heard: AtomicU64,
}

/// The script's answer to a batch.
pub(super) struct BatchReply(Vec<u8>);

impl BatchReply {
    pub(super) fn replies(&self) -> Replies<'_> {
        // The server's time comes first.
        Replies(self.0.get(8..).unwrap_or_default())
    }
}

/// What became of a script: no replies if it left no charge, and `None` if that is not known.
pub(super) type LateReply = BoxFuture<'static, Option<BatchReply>>;

pub(super) struct Failure {
    pub error: RedisError,
    /// Only if the script may have run.
    pub late_reply: Option<LateReply>,
    /// Whether the connection had closed before the script could be written.
    pub was_closed: bool,
}

impl From<RedisError> for Failure {
    fn from(error: RedisError) -> Self {
        Self { error, late_reply: None, was_closed: false }
    }
}

impl Session {
    pub(super) fn new(endpoint: &Endpoint, context: &Arc<StoreContext>) -> Arc<Self> {
        Arc::new(Self {
            endpoint: endpoint.clone(),
            context: context.clone(),
            blocks_channel: endpoint.blocks_channel(&context.prefix),
            connection: OnceCell::new(),
            is_gone: OnceCell::new(),
            has_failed: false.into(),
            opened: Instant::now(),
            server_time: AtomicU64::new(0),
            last_heard: AtomicU64::new(0),
        })
    }

    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    pub(super) fn mark_failed(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }

    /// Runs `calls` as one script, unless the server is silent for `limit`. It is sent again only
    /// when the server says that it ran nothing.
    pub(super) async fn run<'c>(
        self: &Arc<Self>,
        calls: impl Iterator<Item = &'c ScriptCall> + Clone,
        is_asking: bool,
        limit: Duration,
    ) -> Result<BatchReply, Failure> {
        // Boxed, so that it does not weigh on every script's future.
        let connect = || Box::pin(self.endpoint.connect());
        let connection = within(limit, self.connection.get_or_try_init(connect)).await?;
        let (mut sends_source, mut late_arrivals) = (false, 0);
        while late_arrivals < MOST_LATE_ARRIVALS && !self.has_failed() {
            let sent = Instant::now();
            let command = self.command(calls.clone(), sends_source, sent + limit);
            let mut query = Box::pin(query(connection.clone(), command, is_asking));
            // A closed connection refuses a command at once. One that takes it answers later.
            let answer = match unconstrained(poll_immediate(&mut query)).await {
                Some(Err(error)) if error.is_io_error() => {
                    return Err(Failure { was_closed: true, ..error.into() });
                }
                Some(answer) => answer,
                None => match unless_silent(limit, || Some(self.last_heard()), &mut query).await {
                    Ok(answer) => answer,
                    Err(error) => {
                        let late_reply = Some(self.listen_for(query));
                        return Err(Failure { late_reply, ..error.into() });
                    }
                },
            };
            self.last_heard.store(self.micros(Instant::now()), Ordering::Relaxed);
            match answer {
                Ok(answer) => {
                    let server_time = Replies(&answer.0).number().unwrap_or(0);
                    let at_opening = server_time.saturating_sub(self.micros(sent));
                    self.server_time.store(at_opening, Ordering::Relaxed);
                    // No replies means that it came too late by the server's clock.
                    if !answer.replies().0.is_empty() {
                        return Ok(answer);
                    }
                    late_arrivals += 1;
                }
                Err(error) if error.code() == Some("NOSCRIPT") && !sends_source => {
                    sends_source = true;
                }
                Err(error) => {
                    if error.code().is_none() {
                        self.mark_failed();
                    }
                    let is_void = unless_silent(limit, || None, self.left_no_charge(&error));
                    let is_void = is_void.await.unwrap_or(false);
                    let late_reply = (!is_void).then(|| Box::pin(async { None }) as LateReply);
                    return Err(Failure { late_reply, ..error.into() });
                }
            }
        }
        let broken = io::Error::new(io::ErrorKind::BrokenPipe, "the connection has failed");
        Err(if self.has_failed() { broken.into() } else { timed_out() }.into())
    }

    fn listen_for(
        self: &Arc<Self>,
        query: impl Future<Output = RedisResult<BatchReply>> + Send + 'static,
    ) -> LateReply {
        let session = self.clone();
        let reply = async move {
            match query.await {
                Ok(answer) => Some(answer),
                Err(error) => session.left_no_charge(&error).await.then(|| BatchReply(Vec::new())),
            }
        };
        Box::pin(async { timeout(LATEST_REPLY, reply).await.ok()? })
    }

    /// Whether a script that ended in `error` left no charge: the server refused it, or has died
    /// and taken its last moments with it.
    async fn left_no_charge(&self, error: &RedisError) -> bool {
        let is_gone = async || {
            Box::pin(self.endpoint.connect()).await.is_err_and(|it| it.is_connection_refusal())
        };
        error.code().is_some() || *self.is_gone.get_or_init(is_gone).await
    }

    /// Its callers give up no sooner than `deadline`, after which the script runs nothing.
    fn command<'c>(
        &self,
        calls: impl Iterator<Item = &'c ScriptCall>,
        sends_source: bool,
        deadline: Instant,
    ) -> Cmd {
        let StoreContext { clock, .. } = &*self.context;
        let own_time = clock.now() / 1_000;
        let deadline = match self.server_time.load(Ordering::Relaxed) {
            0 => None,
            opened => Some(opened + self.micros(deadline)),
        };
        // Each `RandomState` is seeded anew.
        let random = ahash::RandomState::new().hash_one(0);
        let mut records = wire::header(own_time, clock.is_manual(), deadline, random);
        let keys = batch::encode(calls, &mut records);
        let mut command = Cmd::with_capacity(keys.len() + 5, 96 * (keys.len() + 1) + records.len());
        match sends_source {
            true => command.arg("EVAL").arg(&*wire::SOURCE),
            false => command.arg("EVALSHA").arg(&*wire::DIGEST),
        };
        command.arg(keys.len()).arg(keys).arg(records).arg(&self.blocks_channel);
        command
    }

    fn last_heard(&self) -> Instant {
        self.opened + Duration::from_micros(self.last_heard.load(Ordering::Relaxed))
    }

    fn micros(&self, instant: Instant) -> u64 {
        instant.saturating_duration_since(self.opened).as_micros() as u64
    }
}

async fn query(
    mut connection: MultiplexedConnection,
    command: Cmd,
    is_asking: bool,
) -> RedisResult<BatchReply> {
    let answer = if is_asking {
        let mut pipeline = redis::pipe();
        pipeline.cmd("ASKING").ignore().add_command(command);
        pipeline.query_async(&mut connection).await.map(|(bytes,)| bytes)
    } else {
        command.query_async(&mut connection).await
    };
    answer.map(BatchReply).map_err(first_of_pipeline)
}

/// A pipeline wraps its commands' errors.
fn first_of_pipeline(error: RedisError) -> RedisError {
    let first = error.clone().into_server_errors().and_then(|errors| errors.first().cloned());
    first.map_or(error, |(_, first)| first.into())
}
