//! The response fields that tell a client where it stands.

use http::StatusCode;
use http::header::{Entry, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};

use super::status::{LimitStatus, whole_seconds};
use super::{ietf, names};

const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATELIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Every header that a dialect writes.
#[cfg(feature = "actix-web")]
pub(in crate::http) static RATE_LIMIT_HEADERS: [HeaderName; 5] =
    [RATELIMIT_POLICY, RATELIMIT, X_LIMIT, X_REMAINING, X_RESET];

/// Which headers tell a client where it stands. A refusal has `Retry-After` under all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// `RateLimit-Policy: "name";q=100;w=60` and `RateLimit: "name";r=50;t=30`, as in draft 11 of
    /// the IETF's RateLimit header fields, with one member for each limit.
    #[default]
    Ietf,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`, for the tightest rate limit. The limit is
    /// the most that fits at once, and the reset is the seconds until all of it does.
    XRateLimit,
    /// No such headers.
    None,
    /// The same as [`Ietf`](Self::Ietf), with the parameter names of draft 12:
    /// `RateLimit: "name";a=50;w=30`.
    IetfDraft12,
}

/// Header values that are ready for a response.
pub(in crate::http) enum RateLimitHeaders {
    None,
    Ietf { policy: HeaderValue, status: HeaderValue },
    XRateLimit { limit: u64, remaining: u64, reset: u64 },
}

impl RateLimitHeaders {
    #[inline(always)]
    pub(in crate::http) fn fill(&mut self, dialect: Dialect, statuses: &[LimitStatus<'_>]) {
        // An unlimited key can still be blocked, and then has a quota of 0.
        let limited = statuses.iter().filter(|it| !it.is_unlimited() || !it.decision.is_allowed());
        match dialect {
            Dialect::None => {}
            Dialect::Ietf | Dialect::IetfDraft12 => {
                let labels = if dialect == Dialect::Ietf { ietf::DRAFT_11 } else { ietf::DRAFT_12 };
                ietf::with_values(labels, limited, |policy, status| {
                    *self = Self::Ietf { policy, status };
                });
            }
            Dialect::XRateLimit => *self = Self::x_rate_limit(limited).unwrap_or(Self::None),
        }
    }

    fn x_rate_limit<'a>(statuses: impl Iterator<Item = &'a LimitStatus<'a>>) -> Option<Self> {
        // These fields have no unit, and a few permits would always hide the quota.
        let rates = statuses.filter(|it| !it.is_in_flight());
        let ranked = rates.map(|it| (it.decision.is_allowed(), it.decision.remaining(), it));
        let (_, remaining, tightest) = ranked.min_by_key(|(allowed, left, _)| (*allowed, *left))?;
        let reset = whole_seconds(tightest.decision.reset_after());
        let limit = if tightest.is_unlimited() { 0 } else { tightest.policy.burst() };
        Some(Self::XRateLimit { limit, remaining, reset })
    }

    /// Keeps the fields from naming a later time than a `Retry-After` of this many seconds.
    pub(in crate::http) fn defer_to(&mut self, retry_after: u64) {
        if let Self::Ietf { status, .. } = self {
            ietf::drop_refills_after(retry_after, status);
        }
    }

    /// The same, for one that a handler, an inner layer or a replaced response has written.
    #[cold]
    pub(in crate::http) fn defer_to_retry_after_in(&mut self, headers: &HeaderMap) {
        if let Some(retry_after) = headers.get(RETRY_AFTER).and_then(number) {
            self.defer_to(retry_after);
        }
    }

    /// Writes them on the response to an admitted request.
    #[inline]
    pub(in crate::http) fn add_to_response(&mut self, status: StatusCode, headers: &mut HeaderMap) {
        if !matches!(self, Self::None) {
            if !status.is_success() {
                self.defer_to_retry_after_in(headers);
            }
            self.write(headers);
        }
    }

    /// Adds to what an inner layer has written. A map that is full goes without.
    #[inline]
    pub(in crate::http) fn write(&mut self, headers: &mut HeaderMap) {
        match std::mem::replace(self, Self::None) {
            Self::None => {}
            Self::Ietf { policy, mut status } => {
                match headers.try_append(RATELIMIT_POLICY, policy) {
                    Ok(false) => {}
                    Ok(true) => deduplicate_against_inner_layers(headers, &mut status),
                    Err(_) => return,
                }
                let _ = headers.try_append(RATELIMIT, status);
            }
            Self::XRateLimit { limit, remaining, reset } => {
                match headers.try_entry(X_REMAINING) {
                    Ok(Entry::Vacant(entry)) => drop(entry.try_insert(remaining.into())),
                    Ok(Entry::Occupied(mut inner))
                        if number(inner.get()).is_none_or(|left| left > remaining) =>
                    {
                        inner.insert(remaining.into());
                    }
                    _ => return,
                }
                let _ = headers.try_insert(X_LIMIT, limit.into());
                let _ = headers.try_insert(X_RESET, reset.into());
            }
        }
    }
}

/// Renames what clashes in the last `RateLimit-Policy` line, and in the `status` that goes with it.
#[cold]
fn deduplicate_against_inner_layers(headers: &mut HeaderMap, status: &mut HeaderValue) {
    if let Ok(Entry::Occupied(lines)) = headers.try_entry(RATELIMIT_POLICY)
        && let [inner @ .., policy] = &mut lines.into_iter().collect::<Vec<_>>()[..]
    {
        names::deduplicate([policy, status], inner.iter().map(|line| &**line));
    }
}

fn number(value: &HeaderValue) -> Option<u64> {
    value.to_str().ok()?.parse().ok()
}
