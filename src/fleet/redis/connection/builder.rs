//! A store's settings, and their checks.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use redis::{ConnectionInfo, RedisResult};
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::address::{RedisAddress, Resolve};
use super::context::{Deployment, StoreContext};
use super::endpoint::{Credentials, Endpoint};
use super::flush::Unawaited;
use super::sentinel::Sentinels;
use super::store::RedisStore;
use super::topology::{Directory, Topology};
use crate::clock::{Clock, ManualClock};
use crate::error::{Error, ErrorKind};
use crate::fleet::redis::wire::names::is_plain;

const DEFAULT_TIMEOUT: Duration = Duration::from_millis(100);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3_600);

impl RedisStore {
    /// Connects to one server, with the builder's defaults.
    ///
    /// A `rediss://` URL needs the `redis-tls` feature, and makes `ring` the process's rustls
    /// provider unless one is installed already.
    pub async fn connect(server: impl RedisAddress) -> Result<Self, Error> {
        Self::builder(server).connect().await
    }

    /// Starts a store on one server, with other settings.
    pub fn builder(server: impl RedisAddress) -> RedisStoreBuilder {
        RedisStoreBuilder::new([server], Deployment::Unsharded, None)
    }

    /// Starts a store on a Cluster. Any one of `seeds` is enough to find the other nodes.
    pub fn cluster(seeds: impl IntoIterator<Item: RedisAddress>) -> RedisStoreBuilder {
        RedisStoreBuilder::new(seeds, Deployment::Cluster, None)
    }

    /// Starts a store on one endpoint that has shards behind it, such as a clustered database of
    /// Redis Cloud or Redis Software. Each script then keeps to one key's limits.
    pub fn sharded(endpoint: impl RedisAddress) -> RedisStoreBuilder {
        RedisStoreBuilder::new([endpoint], Deployment::Sharded, None)
    }

    /// Starts a store on the primary that `sentinels` monitor as `service`, and follows it through
    /// failovers. List every Sentinel.
    ///
    /// The primary is reached with a Sentinel's credentials, database and TLS settings, unless it
    /// has [its own](RedisStoreBuilder::primary_settings).
    ///
    /// ```no_run
    /// # async fn run() -> Result<(), dripgate::Error> {
    /// let sentinels = ["redis://10.0.0.1:26379", "redis://10.0.0.2:26379"];
    /// let store = dripgate::fleet::RedisStore::sentinel(sentinels, "mymaster")
    ///     .primary_settings("redis://user:password@primary/2")
    ///     .connect()
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn sentinel(
        sentinels: impl IntoIterator<Item: RedisAddress>,
        service: impl Into<String>,
    ) -> RedisStoreBuilder {
        RedisStoreBuilder::new(sentinels, Deployment::Unsharded, Some(service.into()))
    }
}

/// Builds a [`RedisStore`].
#[must_use = "a builder does nothing until `connect`"]
pub struct RedisStoreBuilder {
    servers: RedisResult<Vec<ConnectionInfo>>,
    deployment: Deployment,
    /// The primary's name, if `servers` are Sentinels.
    service: Option<String>,
    primary_settings: Option<RedisResult<ConnectionInfo>>,
    credentials: Option<Credentials>,
    prefix: String,
    timeout: Duration,
    clock: Option<ManualClock>,
}

impl RedisStoreBuilder {
    fn new(
        servers: impl IntoIterator<Item: RedisAddress>,
        deployment: Deployment,
        service: Option<String>,
    ) -> Self {
        Self {
            servers: servers.into_iter().map(|server| Resolve::resolve(&server)).collect(),
            deployment,
            service,
            primary_settings: None,
            credentials: None,
            prefix: "dripgate".into(),
            timeout: DEFAULT_TIMEOUT,
            clock: None,
        }
    }

    /// What every key's name starts with; `dripgate` by default. It may hold ASCII letters and
    /// digits, `-`, `_`, `.` and `:`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// How long a server may leave its calls without any answer before they fall back; 100 ms by
    /// default. A leased call may first wait as long again for another call's block.
    ///
    /// A stall of this process, or a burst that the server is working through, makes calls wait
    /// longer.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The credentials, database and TLS settings of the primary that
    /// [Sentinels](RedisStore::sentinel) name, as in `rediss://user:password@redis.internal/2`.
    /// The host is only a name that the primary's certificate may have, and the port is not used.
    pub fn primary_settings(self, address: impl RedisAddress) -> Self {
        Self { primary_settings: Some(Resolve::resolve(&address)), ..self }
    }

    /// Calls `fetch` for the user name and password of each new connection, in place of those in
    /// the URL. Use it for a password that changes, such as an IAM token. The user of a server
    /// that has only a password is `default`. Sentinels keep the credentials in their own URLs.
    ///
    /// ```no_run
    /// # async fn run() -> Result<(), dripgate::Error> {
    /// let store = dripgate::fleet::RedisStore::builder("redis://10.0.0.1")
    ///     .credentials(|| async {
    ///         let token = std::fs::read_to_string("/run/secrets/redis")?;
    ///         Ok::<_, std::io::Error>(("app".to_owned(), token.trim().to_owned()))
    ///     })
    ///     .connect()
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// It is called several times a second while a server is away, so cache a token that is costly
    /// to make. If it fails, or takes over two seconds, the server counts as away.
    pub fn credentials<F, E>(self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: fmt::Display,
    {
        let fetch = move || fetch().map_err(|error| error.to_string()).boxed();
        Self { credentials: Some(Arc::new(fetch)), ..self }
    }

    /// Makes scripts take their time from `clock`. For this crate's tests, and no part of its API.
    #[doc(hidden)]
    pub fn script_clock(self, clock: ManualClock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Connects, and fails with the cause unless every server runs a script that writes.
    pub async fn connect(self) -> Result<RedisStore, Error> {
        let store = self.connect_lazily()?;
        store.0.verify().await?;
        Ok(store)
    }

    /// Connects in the background, so that a process can start while the server is away. Fails
    /// only on a bad setting, or outside a tokio runtime.
    pub fn connect_lazily(self) -> Result<RedisStore, Error> {
        let Self { servers, deployment, service, primary_settings, prefix, timeout, clock, .. } =
            self;
        let invalid = |message: String| Error::new(ErrorKind::InvalidConfig, message);
        let unusable = |error| {
            invalid(format!(
                "cannot use the server's address: {error}; write it as in \
                 `redis://127.0.0.1:6379`, or `rediss://` with the `redis-tls` feature"
            ))
        };
        let servers = servers.map_err(unusable)?;
        let primary_settings = primary_settings.transpose().map_err(unusable)?;
        if servers.is_empty() {
            return Err(invalid(match service {
                Some(_) => "at least one Sentinel's address is needed".into(),
                None => "a Cluster needs at least one node's address".into(),
            }));
        }
        if primary_settings.is_some() && service.is_none() {
            return Err(invalid("`primary_settings` is only for `RedisStore::sentinel`".into()));
        }
        if prefix.is_empty() || !prefix.bytes().all(|byte| is_plain(byte) || byte == b':') {
            return Err(invalid(format!(
                "the prefix must be ASCII letters, digits, `-`, `_`, `.` or `:`, as in \
                 `shop:limits`, not {prefix:?}"
            )));
        }
        if timeout.is_zero() || timeout > LONGEST_TIMEOUT {
            let message =
                format!("the timeout must be above zero and at most 1 h, not {timeout:?}");
            return Err(invalid(message));
        }
        let runtime = Handle::try_current()
            .map_err(|_| invalid("a `RedisStore` must be made inside a tokio runtime".into()))?;
        // rustls panics if it was built with two providers and the process has chosen neither.
        #[cfg(feature = "redis-tls")]
        if servers
            .iter()
            .chain(&primary_settings)
            .any(|server| matches!(server.addr(), redis::ConnectionAddr::TcpTls { .. }))
        {
            // This fails if one is chosen already, and then that one is used.
            #[allow(
                deprecated,
                reason = "it lacks post-quantum key exchange, but is light to build"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let context = StoreContext {
            prefix,
            timeout,
            deployment,
            clock: clock.map(Clock::from).unwrap_or_default(),
            runtime,
            owners_changed: Notify::new(),
            // A limiter that falls further behind gets the rest from the list.
            block_changes: tokio::sync::broadcast::Sender::new(1_024),
            last_error: Mutex::new(None),
            unawaited: Unawaited::default(),
        };
        let endpoint = |info| Endpoint::new(info, self.credentials.clone());
        let directory = match service {
            Some(service) => {
                let primary = |info: &ConnectionInfo| {
                    endpoint(primary_settings.as_ref().unwrap_or(info).clone())
                };
                Directory::Sentinels(Arc::new(Sentinels::new(servers, service, primary)))
            }
            None if deployment == Deployment::Cluster => {
                Directory::Cluster { seeds: servers.into_iter().map(endpoint).collect() }
            }
            None => Directory::Fixed(endpoint(servers[0].clone())),
        };
        Ok(RedisStore(Topology::start(directory, context)))
    }
}

// The servers are left out, since their addresses come with passwords.
impl fmt::Debug for RedisStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("RedisStoreBuilder");
        builder
            .field("prefix", &self.prefix)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
