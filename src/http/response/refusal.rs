//! Why a request is turned away, and the response that says so.

use std::fmt;
use std::panic::AssertUnwindSafe;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, Entry, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};

use super::headers::{Dialect, RateLimitHeaders};
use super::ietf::push_quoted_name;
use super::status::{LimitStatus, whole_seconds};
use crate::http::Rule;
use crate::http::key::extractor::KeyError;
use crate::http::key::head::RequestHead;
use crate::http::key::refused;
use crate::{Decision, Outcome, trace};

pub(in crate::http) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// Why a request is turned away.
#[derive(Clone, Copy, Debug)]
pub(in crate::http) enum RefusalCause {
    Limit(Outcome),
    /// Nothing is in the way but other requests, and nobody knows when they will end.
    InFlight,
    Key(KeyError),
}

impl RefusalCause {
    /// ASCII without `"`, `\` or `%`, so that it is valid in JSON and in `grpc-message` as it is.
    fn detail(self) -> &'static str {
        match self {
            Self::Limit(Outcome::Allowed | Outcome::Limited) => "over the rate limit",
            Self::Limit(Outcome::Impossible) => "the request costs more than the limit ever allows",
            Self::Limit(Outcome::Blocked) => "this client is blocked",
            Self::Limit(Outcome::TableFull) => "the rate limiter has no room for another client",
            Self::Limit(Outcome::Unavailable) => "the rate limiter is unavailable",
            Self::Limit(Outcome::Unsupported) => "a shared file cannot keep a sliding log",
            Self::InFlight => "too many requests are in flight",
            Self::Key(KeyError::Missing) => {
                "the request has no usable key, such as an API key, to be limited by"
            }
            Self::Key(KeyError::Malformed) => {
                "the header with the key is repeated, not UTF-8 or over 8 KiB"
            }
            Self::Key(KeyError::NoPeer) => {
                "the server gives the rate limiter no peer address. With axum, enable dripgate's \
                 `axum` feature and serve `into_make_service_with_connect_info::<SocketAddr>()`. \
                 With tonic, enable its `tonic` feature. Otherwise put the peer's `SocketAddr` in \
                 the request's extensions, or set `RateLimitLayer::peer_address`"
            }
        }
    }

    fn reason(self) -> &'static str {
        match self {
            Self::Limit(outcome) => trace::reason_for(outcome),
            Self::InFlight => trace::reason_for(Outcome::Limited),
            Self::Key(KeyError::NoPeer) => "no_peer_address",
            Self::Key(KeyError::Missing | KeyError::Malformed) => "no_key",
        }
    }

    fn status(self) -> StatusCode {
        match self {
            Self::Limit(Outcome::TableFull | Outcome::Unavailable) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::Limit(Outcome::Unsupported) | Self::Key(KeyError::NoPeer) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            Self::Limit(_) | Self::InFlight => StatusCode::TOO_MANY_REQUESTS,
            Self::Key(KeyError::Missing | KeyError::Malformed) => StatusCode::BAD_REQUEST,
        }
    }
}

/// A request that is turned away, or in a dry run would be. `Display` says why.
pub struct Refusal<'a> {
    cause: RefusalCause,
    decision: Option<Decision>,
    statuses: &'a [LimitStatus<'a>],
    is_dry_run: bool,
    /// Only read, so a panic cannot leave it broken.
    source: AssertUnwindSafe<RuleOutcomes<'a>>,
}

/// A request, a layer's rules, and what each of those said by its position.
#[derive(Clone, Copy)]
pub(in crate::http) struct RuleOutcomes<'a> {
    pub request: &'a RequestHead<'a>,
    pub rules: &'a [Rule],
    pub outcomes: &'a [(usize, Outcome)],
}

impl<'a> Refusal<'a> {
    pub(in crate::http) fn by_limit(
        source: RuleOutcomes<'a>,
        decision: Decision,
        statuses: &'a [LimitStatus<'a>],
    ) -> Self {
        let no_rate_refused =
            || statuses.iter().all(|it| it.decision.is_allowed() || it.is_in_flight());
        let cause = match decision.outcome() {
            Outcome::Limited
                if statuses.iter().any(LimitStatus::is_in_flight) && no_rate_refused() =>
            {
                RefusalCause::InFlight
            }
            outcome => RefusalCause::Limit(outcome),
        };
        let source = AssertUnwindSafe(source);
        Self { cause, decision: Some(decision), statuses, is_dry_run: false, source }
    }

    pub(in crate::http) fn without_key(
        request: &'a RequestHead<'a>,
        rule: &'a Rule,
        cause: RefusalCause,
    ) -> Self {
        let rules = std::slice::from_ref(rule);
        let source = AssertUnwindSafe(RuleOutcomes { request, rules, outcomes: &[] });
        Self { cause, decision: None, statuses: &[], is_dry_run: false, source }
    }

    pub(in crate::http) fn in_dry_run(self, is_dry_run: bool) -> Self {
        Self { is_dry_run, ..self }
    }

    /// Whether only a dry run would refuse the request, so that it goes on all the same.
    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }

    /// 429 over a limit, 503 if the limiter is full or unavailable, 400 for a missing or malformed
    /// key, and 500 if the server supplies no peer address.
    pub fn status(&self) -> StatusCode {
        self.cause.status()
    }

    /// The decision of the limit with the longest wait. `None` if there was no key to ask about.
    pub fn decision(&self) -> Option<Decision> {
        self.decision
    }

    /// The names of the limiters that refused.
    pub fn refused_by(&self) -> impl Iterator<Item = &str> {
        self.violated().map(|status| &*status.name)
    }

    /// The key of the first rule that refused and has a `K` for the request. A request that was
    /// limited by its address for want of a key has an [`AddressKey`](crate::AddressKey).
    ///
    /// This runs the rule's closure again, so a hook that does not ask pays nothing.
    pub fn key<K: ToOwned + ?Sized + 'static>(&self) -> Option<K::Owned> {
        self.refusers().find_map(|rule| refused::key_of::<K>(rule, self.source.request))
    }

    /// The [`key`](Self::key) for a log or a count, if it is an address, an integer or text.
    ///
    /// Text may be a secret, such as an API key, so it is shortened to a form that cannot be used:
    /// `"...f00d"#5c1e9a07`. That has the last four characters of a key with 16 or more, escaped,
    /// and a hash that tells keys apart until the process ends. `key::<str>()` gives the whole key.
    ///
    /// ```
    /// # use dripgate::{Limiter, http::RateLimitLayer};
    /// # let layer = RateLimitLayer::new(Limiter::new("1/s".parse().unwrap()));
    /// let layer = layer.on_refusal(|_request, refusal| {
    ///     if let Some(client) = refusal.key_text() {
    ///         eprintln!("refused {client}: {refusal}");
    ///     }
    /// });
    /// ```
    pub fn key_text(&self) -> Option<String> {
        self.refusers().find_map(|rule| refused::text_of(rule, self.source.request))
    }

    /// One event for the request, which names the limit whose decision it got.
    #[inline]
    pub(in crate::http) fn trace(&self) {
        let limiter_and_tier = || {
            let deciding = self.violated().find(|status| Some(status.decision) == self.decision);
            match deciding.or_else(|| self.violated().next()) {
                Some(status) => (&*status.name, status.tier.as_deref()),
                None => {
                    (self.refusers().chain(self.source.rules).next().map_or("", Rule::name), None)
                }
            }
        };
        let (reason, key) = (self.cause.reason(), || self.key_text());
        trace::refused_with(
            limiter_and_tier,
            reason,
            self.decision.as_ref(),
            key,
            Some(self.is_dry_run),
        );
    }

    fn refusers(&self) -> impl Iterator<Item = &Rule> {
        let refusals =
            self.source.outcomes.iter().filter(|(_, outcome)| *outcome != Outcome::Allowed);
        refusals.filter_map(|(position, _)| self.source.rules.get(*position))
    }

    fn violated(&self) -> impl Iterator<Item = &LimitStatus<'a>> {
        self.statuses.iter().filter(|status| !status.decision.is_allowed())
    }

    /// The problem details of RFC 9457.
    pub(in crate::http) fn problem(&self) -> Response<Bytes> {
        let opening = match self.status() {
            StatusCode::TOO_MANY_REQUESTS => concat!(
                r#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","#,
                r#""title":"Quota Exceeded","status":429,"detail":""#
            ),
            StatusCode::SERVICE_UNAVAILABLE => concat!(
                r#"{"type":"https://iana.org/assignments/http-problem-types"#,
                r#"#temporary-reduced-capacity","#,
                r#""title":"Temporary Reduced Capacity","status":503,"detail":""#
            ),
            StatusCode::BAD_REQUEST => r#"{"title":"Bad Request","status":400,"detail":""#,
            _ => r#"{"title":"Internal Server Error","status":500,"detail":""#,
        };
        let mut json = Vec::with_capacity(256);
        json.extend_from_slice(opening.as_bytes());
        json.extend_from_slice(self.cause.detail().as_bytes());
        let mut end = b"\"}";
        for (index, status) in self.violated().enumerate() {
            json.extend_from_slice(if index == 0 { br#"","violated-policies":["# } else { b"," });
            push_quoted_name(&mut json, status);
            end = b"]}";
        }
        json.extend_from_slice(end);

        let mut response = Response::new(Bytes::from(json));
        *response.status_mut() = self.status();
        let problem = const { HeaderValue::from_static("application/problem+json") };
        response.headers_mut().insert(CONTENT_TYPE, problem);
        response
    }

    /// The one header block that ends a gRPC call, if the request is one. A plain 429 would reach
    /// the caller as `UNAVAILABLE`.
    pub(in crate::http) fn for_grpc(&self, request: &RequestHead<'_>) -> Option<Response<Bytes>> {
        // This answer is a 200, so a content type alone must not be enough to get it.
        (request.method() == Method::POST).then_some(())?;
        let content_type = grpc_content_type(request.headers())?;
        let code = match self.status() {
            StatusCode::TOO_MANY_REQUESTS => "8",    // RESOURCE_EXHAUSTED
            StatusCode::SERVICE_UNAVAILABLE => "14", // UNAVAILABLE
            StatusCode::BAD_REQUEST => "3",          // INVALID_ARGUMENT
            _ => "13",                               // INTERNAL
        };
        let mut response = Response::new(Bytes::new());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, content_type);
        headers.insert(GRPC_STATUS, HeaderValue::from_static(code));
        headers.insert(GRPC_MESSAGE, HeaderValue::from_static(self.cause.detail()));
        // Without a pushback, a caller backs off by its own policy.
        if self.status() == StatusCode::TOO_MANY_REQUESTS
            && !matches!(self.cause, RefusalCause::InFlight)
        {
            // Negative means "do not retry": waiting cannot help, or the wait does not fit.
            let wait = self.decision.and_then(|decision| decision.retry_after());
            let millis = wait.and_then(|it| i32::try_from(it.as_nanos().div_ceil(1_000_000)).ok());
            headers.insert(GRPC_PUSHBACK, millis.unwrap_or(-1).into());
        }
        Some(response)
    }

    /// Adds `Retry-After`, unless a replaced response has its own, and the dialect's fields.
    pub(in crate::http) fn annotate(&self, dialect: Dialect, headers: &mut HeaderMap) {
        let retry_after = self.decision.and_then(|it| it.retry_after()).map(whole_seconds);
        let mut fields = RateLimitHeaders::None;
        fields.fill(dialect, self.statuses);
        match (retry_after, headers.try_entry(RETRY_AFTER)) {
            (Some(seconds), Ok(Entry::Vacant(entry))) => {
                let _ = entry.try_insert(seconds.into());
                // A lone limit with nothing left gains more no later than it admits the request.
                if !matches!(self.statuses, [only] if only.decision.remaining() == 0) {
                    fields.defer_to(seconds);
                }
            }
            _ => fields.defer_to_retry_after_in(headers),
        }
        fields.write(headers);
    }
}

/// If these are the headers of a gRPC or gRPC-Web message, the content type to answer it in.
pub(in crate::http) fn grpc_content_type(headers: &HeaderMap) -> Option<HeaderValue> {
    let given = headers.get(CONTENT_TYPE)?;
    let (family, variant) = given.as_bytes().split_at_checked("application/grpc".len())?;
    family.eq_ignore_ascii_case(b"application/grpc").then_some(())?;
    match variant {
        [] | [b'+' | b';', ..] => Some(HeaderValue::from_static("application/grpc")),
        [b'-', b'w', b'e', b'b', ..] => Some(given.clone()),
        _ => None,
    }
}

/// An answer to `HEAD` has only its body's length. Over HTTP/2, hyper would send the body too.
pub(in crate::http) fn drop_body(response: &mut Response<Bytes>) {
    let length = std::mem::take(response.body_mut()).len();
    if length > 0 {
        let _ = response.headers_mut().try_insert(CONTENT_LENGTH, length.into());
    }
}

impl fmt::Debug for Refusal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refusal")
            .field("cause", &self.cause)
            .field("decision", &self.decision)
            .field("statuses", &self.statuses)
            .field("dry_run", &self.is_dry_run)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for Refusal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause.detail())
    }
}
