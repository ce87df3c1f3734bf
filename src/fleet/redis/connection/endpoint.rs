//! Where one server is, and opening a connection to it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, RedisError,
    RedisFuture, RedisResult,
};
use tokio::time::{sleep, timeout};

use super::silence::within;
use crate::fleet::redis::wire::names::blocks_channel;

/// How often a quiet subscription is tested, and a failed one tried again.
const SUBSCRIPTION_CHECK: Duration = Duration::from_secs(2);
/// A subscription that the server's ACL refuses is tried again only this often.
const REFUSED_PAUSE: Duration = Duration::from_secs(60);

/// Gives the user name and password for a new connection, or the reason that it cannot.
pub(super) type Credentials =
    Arc<dyn Fn() -> BoxFuture<'static, Result<(String, String), String>> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Endpoint {
    info: ConnectionInfo,
    /// The host name that the user gave for TLS. Servers tell of each other by IP address, which
    /// their certificates seldom list.
    certified_name: Option<String>,
    /// They take the place of those in `info`.
    credentials: Option<Credentials>,
}

impl Endpoint {
    pub(super) fn new(info: ConnectionInfo, credentials: Option<Credentials>) -> Self {
        let certified_name = match info.addr() {
            ConnectionAddr::TcpTls { host, .. } if host.parse::<IpAddr>().is_err() => {
                Some(host.clone())
            }
            _ => None,
        };
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        Self { info: info.set_tcp_settings(tcp), certified_name, credentials }
    }

    pub(super) fn address(&self) -> &ConnectionAddr {
        self.info.addr()
    }

    /// Another server, with the same credentials and TLS settings. An empty host means this one's.
    pub(super) fn sibling(&self, host: &str, port: u16) -> Self {
        let mut address = self.address().clone();
        match &mut address {
            ConnectionAddr::Tcp(its_host, its_port)
            | ConnectionAddr::TcpTls { host: its_host, port: its_port, .. } => {
                *its_port = port;
                if !host.is_empty() {
                    *its_host = host.into();
                }
            }
            // A socket file leads to one server only.
            _ if !host.is_empty() => address = ConnectionAddr::Tcp(host.into(), port),
            _ => {}
        }
        let info = self.info.clone().set_addr(address);
        Self { info, ..self.clone() }
    }

    /// Callers put their own time limit around this.
    pub(super) async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let (ConnectionAddr::TcpTls { host, port, .. }, Some(name)) =
            (self.address(), &self.certified_name)
        else {
            return self.open(&config).await;
        };
        let Ok(ip) = host.parse() else { return self.open(&config).await };
        let pinned = config.clone().set_dns_resolver(Pinned(ip));
        match self.sibling(name, *port).open(&pinned).await {
            // The certificate may be for the address after all.
            Err(error) if error.is_io_error() && !error.is_connection_refusal() => {
                self.open(&config).await.map_err(|it| if it.is_io_error() { error } else { it })
            }
            outcome => outcome,
        }
    }

    pub(super) fn blocks_channel(&self, prefix: &str) -> String {
        blocks_channel(prefix, self.info.redis_settings().db())
    }

    /// Passes on each message of the `channels`, over a connection of its own, and never returns.
    /// Its errors are no failure, since all that is announced is also asked for each second.
    pub(super) async fn listen(&self, channels: &[&str], patience: Duration, hear: impl Fn(&[u8])) {
        loop {
            let ended = self.subscribe(channels, patience, &hear).await;
            let is_refused = ended.is_err_and(|error| error.code() == Some("NOPERM"));
            sleep(if is_refused { REFUSED_PAUSE } else { SUBSCRIPTION_CHECK }).await;
        }
    }

    async fn subscribe(
        &self,
        channels: &[&str],
        patience: Duration,
        hear: &impl Fn(&[u8]),
    ) -> RedisResult<()> {
        let connect = async { self.client().await?.get_async_pubsub().await };
        let (mut requests, mut messages) = within(patience, connect).await?.split();
        loop {
            // Subscribing again changes nothing, and shows that the connection is alive.
            within(patience, requests.subscribe(channels)).await?;
            while let Ok(message) = timeout(SUBSCRIPTION_CHECK, messages.next()).await {
                let Some(message) = message else { return Ok(()) };
                hear(message.get_payload_bytes());
            }
        }
    }

    async fn open(&self, config: &AsyncConnectionConfig) -> RedisResult<MultiplexedConnection> {
        let client = self.client().await?;
        client.get_multiplexed_async_connection_with_config(config).await.map_err(without_arguments)
    }

    async fn client(&self) -> RedisResult<Client> {
        let mut settings = self.info.redis_settings().clone();
        if let Some(credentials) = &self.credentials {
            let (user, password) = credentials().await.map_err(|cause| {
                (ErrorKind::AuthenticationFailed, "the `credentials` function failed", cause)
            })?;
            settings = settings.set_username(user).set_password(password);
        }
        Client::open(self.info.clone().set_redis_settings(settings))
    }
}

/// A server that does not know a command quotes its arguments, whole or in part, and those of a
/// handshake hold the password.
fn without_arguments(error: RedisError) -> RedisError {
    if !error.to_string().to_ascii_lowercase().contains("unknown command") {
        return error;
    }
    let cause = "the server does not know a command of the handshake; if the URL has \
                 `protocol=resp3`, which needs HELLO, remove that";
    (ErrorKind::InvalidClientConfig, cause).into()
}

/// Resolves any name to one address.
struct Pinned(IpAddr);

impl AsyncDNSResolver for Pinned {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        let addresses = std::iter::once(SocketAddr::new(self.0, port));
        Box::pin(async { Ok(Box::new(addresses) as _) })
    }
}
