//! The layer, and the calls that set it up.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::{Extensions, HeaderMap, Response, StatusCode};
use tower_layer::Layer;

use super::config::LayerConfig;
use super::decide::rule_set::RuleSet;
use super::decide::settling::Settle;
use super::{Dialect, IntoRule, RateLimit, Refusal, RequestHead, Rule, TrustedProxies};

/// Limits the requests to a service. Clones share their limiters.
///
/// ```
/// use axum::{Router, routing::get};
/// use dripgate::{Limiter, http::RateLimitLayer};
///
/// let limiter = Limiter::new("10/s burst 50".parse()?);
/// let app: Router = Router::new().route("/", get(async || "hello"));
/// let app = app.layer(RateLimitLayer::new(limiter.clone()));
/// // Serve this, so that the layer learns each client's address.
/// let service = app.into_make_service_with_connect_info::<std::net::SocketAddr>();
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// Keep a clone of the limiter to read its stats or change its policy while serving. A
/// leaky-bucket policy delays each request to its turn, and refuses only when its queue is full.
///
/// The peer's address comes from axum's `ConnectInfo<SocketAddr>` under the `axum` feature, tonic's
/// `TcpConnectInfo` under the `tonic` feature, or a `SocketAddr` in the request's extensions.
///
/// With the `actix-web` feature, the layer is also middleware for actix-web's `wrap`.
#[derive(Clone)]
#[must_use = "a layer does nothing until it wraps a service"]
pub struct RateLimitLayer {
    pub(super) rules: Arc<RuleSet>,
}

impl RateLimitLayer {
    /// Limits by one [`Rule`]. Given a limiter, that is by the client's address.
    pub fn new(rule: impl IntoRule) -> Self {
        Self { rules: RuleSet::first_of(LayerConfig::default()) }.and(rule)
    }

    /// Adds a limit. A request is charged to all of them or to none. Give each limiter a name of
    /// its own, by which headers and metrics tell them apart. A name that the layer already has
    /// gets a number in headers and refusals, as in `default-2`.
    pub fn and(self, rule: impl IntoRule) -> Self {
        let mut rule = rule.into_rule();
        rule.reset_counters();
        self.with(|config| config.all_rules.push(rule))
    }

    /// What a request costs; 1 by default. Cost 0 always passes a rule that goes by it.
    pub fn cost(self, cost: impl Fn(&RequestHead<'_>) -> u64 + Send + Sync + 'static) -> Self {
        self.with(|config| config.cost = Some(Arc::new(cost)))
    }

    /// Lets matching requests through uncounted and without headers. Exemptions add up.
    pub fn exempt(self, is: impl Fn(&RequestHead<'_>) -> bool + Send + Sync + 'static) -> Self {
        self.with(|config| config.exemptions.push(Arc::new(is)))
    }

    /// Takes the client's address from these proxies. By default no header is believed.
    pub fn trusted_proxies(self, proxies: TrustedProxies) -> Self {
        self.with(|config| config.addressing.proxies = Some(proxies))
    }

    /// Groups IPv4 clients by their first `prefix` bits; 32 by default.
    pub fn ipv4_prefix(self, prefix: u8) -> Self {
        self.with(|config| config.addressing.ipv4_prefix = prefix)
    }

    /// Groups IPv6 clients by their first `prefix` bits; 64 by default.
    pub fn ipv6_prefix(self, prefix: u8) -> Self {
        self.with(|config| config.addressing.ipv6_prefix = prefix)
    }

    /// Finds the peer's address where the layer would not look, such as in a TLS listener's own
    /// connection info.
    pub fn peer_address(
        self,
        find: impl Fn(&Extensions) -> Option<IpAddr> + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| config.addressing.find_peer = Some(Arc::new(find)))
    }

    /// Which headers tell a client where it stands; [`Dialect::Ietf`] by default.
    pub fn headers(self, dialect: Dialect) -> Self {
        self.with(|config| config.dialect = dialect)
    }

    /// Replaces the problem+json response. The layer still adds `Retry-After` and the dialect's
    /// headers, and gRPC callers still get a gRPC status.
    ///
    /// ```
    /// # use dripgate::{Limiter, http::RateLimitLayer};
    /// # let layer = RateLimitLayer::new(Limiter::new("1/s".parse().unwrap()));
    /// let layer = layer.respond_with(|_request, refusal| {
    ///     let mut response = http::Response::new(format!("Sorry: {refusal}."));
    ///     *response.status_mut() = refusal.status();
    ///     response
    /// });
    /// ```
    pub fn respond_with<B: Into<Bytes>>(
        self,
        respond: impl Fn(&RequestHead<'_>, &Refusal<'_>) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| {
            config.respond = Some(Arc::new(move |head, why| respond(head, why).map(B::into)));
        })
    }

    /// Calls `report` for every request that is refused, or in a dry run would be. It can ask for
    /// the [key](Refusal::key_text).
    pub fn on_refusal(
        self,
        report: impl Fn(&RequestHead<'_>, &Refusal<'_>) + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| config.on_refusal = Some(Arc::new(report)))
    }

    /// Makes every rule a [dry run](Rule::dry_run): the layer decides, charges and reports as
    /// usual, but it refuses nothing, holds nothing for its turn and adds no headers.
    pub fn dry_run(self, is_dry_run: bool) -> Self {
        self.with(|config| {
            config.is_dry_run = is_dry_run;
            config.all_rules.iter_mut().for_each(Rule::reset_counters);
        })
    }

    /// Puts an [`Admission`](super::Admission) in every request's extensions, by which a handler
    /// reads the decision and takes the receipt. It is off by default because it allocates.
    pub fn with_admission(self) -> Self {
        self.with(|config| config.shares_admission = true)
    }

    /// [Settles](super::RequestReceipt::settle) each request at the cost that `actual` reads from
    /// its response.
    ///
    /// On `None`, an error response costs nothing: a 4xx, a 5xx, or a gRPC error in the headers.
    /// Any other response keeps its charge, and so does a request that gets no response. Add a rule
    /// with a [fixed cost](Rule::fixed_cost), which is never settled, to limit a flood of errors.
    pub fn settle_by_response(
        self,
        actual: impl Fn(StatusCode, &HeaderMap) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| config.settle = Some(Settle::by_response(actual)))
    }

    /// Settles a request at no cost unless `counts` holds for its status. This replaces
    /// [`settle_by_response`](Self::settle_by_response). A gRPC call always
    /// counts, since its HTTP status is 200 even when it fails.
    ///
    /// A request is charged while it runs, so parallel guesses cannot exceed the limit. If the
    /// limiter has [`block_when_limited`](crate::Builder::block_when_limited), the counted response
    /// that uses up the limit starts the block. Take one attempt at a time, or good ones that are
    /// still running can start it too.
    ///
    /// ```
    /// # use dripgate::{AddressKey, InFlight, Limiter, http::RateLimitLayer};
    /// # use std::time::Duration;
    /// let failures = Limiter::builder("sliding-log 5/15min".parse()?)
    ///     .block_when_limited(Duration::from_secs(15 * 60))
    ///     .build()?;
    /// // Neither a redirect after a good login nor the backend's 503 is a wrong guess.
    /// let login = RateLimitLayer::new(failures)
    ///     .and(InFlight::<AddressKey>::new(1))
    ///     .count_only(|status| status.is_client_error());
    /// # Ok::<(), dripgate::Error>(())
    /// ```
    pub fn count_only(self, counts: impl Fn(StatusCode) -> bool + Send + Sync + 'static) -> Self {
        self.with(|config| config.settle = Some(Settle::count_only(counts)))
    }

    /// Hands the counts of admitted and refused requests, and each limiter's
    /// [table metrics](crate::Limiter::publish_metrics), to the `metrics` recorder. Call it before
    /// each scrape or on a timer: a request only counts in its own thread's memory.
    #[cfg(feature = "metrics")]
    pub fn publish_metrics(&self) {
        let mut counts_headers = self.rules.config.addressing.proxies.is_some();
        for set in std::iter::once(&self.rules).chain(&self.rules.next) {
            for rule in &set.rules {
                rule.publish_metrics(set.is_dry_run, std::mem::take(&mut counts_headers));
            }
        }
    }

    pub(super) fn with(self, change: impl FnOnce(&mut LayerConfig)) -> Self {
        let mut config = self.rules.config.clone();
        change(&mut config);
        Self { rules: RuleSet::first_of(config) }
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, rules: self.rules.clone() }
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config = &self.rules.config;
        f.debug_struct("RateLimitLayer")
            .field("rules", &config.all_rules)
            .field("proxies", &config.addressing.proxies)
            .field("headers", &config.dialect)
            .field("dry_run", &config.is_dry_run)
            .finish_non_exhaustive()
    }
}
