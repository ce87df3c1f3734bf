//! The layer, and the calls that set it up.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use http::response::Parts;
use tower_layer::Layer;

use super::Throttle;
use super::config::{Config, Rule};
use crate::DirectLimiter;
use crate::pace::Pacer;

/// Holds a client's requests until their turns, and stops them for as long as the server asks.
/// `B` is the type of their bodies. Clones share their limiters.
///
/// ```
/// use dripgate::{DirectLimiter, client::ThrottleLayer};
/// use http::Request;
/// use std::time::Duration;
///
/// let requests = DirectLimiter::new("500/min burst 20".parse()?);
/// let tokens = DirectLimiter::new("30000/min".parse()?);
/// let layer = ThrottleLayer::new(requests)
///     .and(tokens)
///     .cost(|request: &Request<String>| request.body().len() as u64 / 4 + 1_000)
///     .settle_by_response(|head| head.headers.get("x-tokens")?.to_str().ok()?.parse().ok())
///     .max_wait(Duration::from_secs(30));
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// A response's `Retry-After`, or a rate-limit header that says that nothing is left, blocks the
/// request's key on the layer's first limiter only, since the others may be shared with servers
/// that have not complained. `docs/clients.md` lists the headers.
///
/// Requests that have the same key under every limit are sent in order. Every response is passed on
/// as it is: to send a refused request again, put a retry layer outside this one.
///
/// With the `reqwest` feature, `ThrottleLayer<reqwest::Body>` is also middleware for reqwest.
#[must_use = "a layer does nothing until it wraps a service"]
pub struct ThrottleLayer<B> {
    pub(super) config: Arc<Config<B>>,
}

impl<B> ThrottleLayer<B> {
    /// Limits all requests together.
    pub fn new(limiter: DirectLimiter) -> Self {
        Self { config: Arc::new(Config::new(Rule::shared(limiter))) }
    }

    /// Limits and blocks each key apart, such as each host or each access token. `pacer` picks a
    /// request's key of a keyed or tiered limiter, or one of several direct limiters.
    pub fn by_key(pacer: impl Fn(&Request<B>) -> Pacer + Send + Sync + 'static) -> Self {
        Self { config: Arc::new(Config::new(Rule::by_key(pacer))) }
    }

    /// Adds a limit on all requests together. A request is charged to every limit or to none.
    /// Give each limit a limiter of its own.
    pub fn and(self, limiter: DirectLimiter) -> Self {
        self.with(|config| config.rules.push(Rule::shared(limiter)))
    }

    /// Adds a limit on each key, as [`and`](Self::and) does.
    pub fn and_by_key(self, pacer: impl Fn(&Request<B>) -> Pacer + Send + Sync + 'static) -> Self {
        self.with(|config| config.rules.push(Rule::by_key(pacer)))
    }

    /// What a request costs under the limit that was added last; 1 by default. A request of cost 0
    /// still waits for a block to end, and for those ahead of it.
    pub fn cost(self, cost: impl Fn(&Request<B>) -> u64 + Send + Sync + 'static) -> Self {
        self.with_last(|rule| rule.cost = Arc::new(cost))
    }

    /// [Settles](crate::Receipt::settle) the limit that was added last at the cost that `actual`
    /// reads from the response. The charge stands on `None`, and when no response comes.
    ///
    /// If the cost is in the body, let an inner layer read it into the response's extensions.
    pub fn settle_by_response(
        self,
        actual: impl Fn(&Parts) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        self.with_last(|rule| rule.settle = Some(Arc::new(actual)))
    }

    /// Fails a request, unsent and uncharged, that cannot be sent within `max_wait`: as soon as
    /// that is known, and at the latest when the time is up. The error is a
    /// [`Decision`](crate::Decision). By default a request waits as long as it takes.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        self.with(|config| config.max_wait = Some(max_wait))
    }

    /// The longest block that one response can cause; an hour by default. Zero ignores the server.
    pub fn max_block(self, max_block: Duration) -> Self {
        self.with(|config| config.max_block = max_block)
    }

    /// The block after a 429 that names no usable time; a second by default. It doubles with each
    /// such 429 in a row, up to [`max_block`](Self::max_block), until a call of that key succeeds.
    pub fn default_block(self, default_block: Duration) -> Self {
        self.with(|config| config.default_block = default_block)
    }

    /// Reads a block from a response that names its wait in a way of its own. On `None`, the usual
    /// headers decide. [`max_block`](Self::max_block) caps both.
    pub fn block_by_response(
        self,
        read: impl Fn(&Parts) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| config.read_block = Some(Arc::new(read)))
    }

    fn with(self, change: impl FnOnce(&mut Config<B>)) -> Self {
        let mut config = self.config.fork();
        change(&mut config);
        Self { config: Arc::new(config) }
    }

    fn with_last(self, change: impl FnOnce(&mut Rule<B>)) -> Self {
        self.with(|config| change(config.rules.last_mut().expect("a layer has a limit")))
    }
}

impl<S, B> Layer<S> for ThrottleLayer<B> {
    type Service = Throttle<S, B>;

    fn layer(&self, inner: S) -> Throttle<S, B> {
        Throttle::new(inner, self.config.clone())
    }
}

impl<B> Clone for ThrottleLayer<B> {
    fn clone(&self) -> Self {
        Self { config: self.config.clone() }
    }
}

impl<B> fmt::Debug for ThrottleLayer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottleLayer")
            .field("limits", &self.config.rules.len())
            .field("max_wait", &self.config.max_wait)
            .field("max_block", &self.config.max_block)
            .field("default_block", &self.config.default_block)
            .finish()
    }
}
