//! The response fields that tell a client where it stands.

use std::time::Duration;

use http::header::{Entry, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};

use super::backend::Standing;
use super::ietf;
use crate::Algorithm;

const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATELIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Which headers tell a client where it stands. A refusal has `Retry-After` under all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// `RateLimit-Policy: "name";q=100;w=60` and `RateLimit: "name";r=50;t=1`, as in draft 10 of
    /// the IETF's RateLimit header fields, with one member for each limit.
    #[default]
    Ietf,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`, for the tightest limit. The limit is the
    /// most that fits at once, and the reset is the seconds until all of it does.
    XRateLimit,
    /// No such headers.
    None,
}

/// Header values that are ready for a response.
pub(super) enum Fields {
    None,
    Ietf { policy: HeaderValue, standing: HeaderValue },
    XRateLimit { limit: u64, remaining: u64, reset: u64 },
}

impl Fields {
    #[inline(always)]
    pub(super) fn fill(&mut self, dialect: Dialect, standings: &[Standing<'_>]) {
        let limited = standings.iter().filter(|it| it.policy.algorithm() != Algorithm::Unlimited);
        match dialect {
            Dialect::None => {}
            Dialect::Ietf => ietf::with_values(limited, |policy, standing| {
                *self = Self::Ietf { policy, standing };
            }),
            Dialect::XRateLimit => *self = Self::x_rate_limit(limited).unwrap_or(Self::None),
        }
    }

    fn x_rate_limit<'a>(standings: impl Iterator<Item = &'a Standing<'a>>) -> Option<Self> {
        let ranked = standings.map(|it| (it.decision.is_allowed(), it.decision.remaining(), it));
        let (_, remaining, tightest) = ranked.min_by_key(|(allowed, left, _)| (*allowed, *left))?;
        let reset = whole_seconds(tightest.decision.reset_after());
        Some(Self::XRateLimit { limit: tightest.policy.burst(), remaining, reset })
    }

    /// Keeps the fields from naming a later time than a `Retry-After` of this many seconds.
    pub(super) fn defer_to(&mut self, retry_after: u64) {
        if let Self::Ietf { standing, .. } = self {
            ietf::drop_refills_after(retry_after, standing);
        }
    }

    /// The same, for one that a handler, an inner layer or a replaced response has written.
    #[cold]
    pub(super) fn defer_to_retry_after_in(&mut self, headers: &HeaderMap) {
        if let Some(retry_after) = headers.get(RETRY_AFTER).and_then(number) {
            self.defer_to(retry_after);
        }
    }

    /// Adds to what an inner layer has written. A map that is full goes without.
    #[inline]
    pub(super) fn write(&mut self, headers: &mut HeaderMap) {
        match std::mem::replace(self, Self::None) {
            Self::None => {}
            Self::Ietf { policy, standing } => {
                let _ = headers.try_append(RATELIMIT_POLICY, policy);
                let _ = headers.try_append(RATELIMIT, standing);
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

fn number(value: &HeaderValue) -> Option<u64> {
    value.to_str().ok()?.parse().ok()
}

/// Rounded up, so that a client that waits this long has waited enough.
#[inline]
pub(super) fn whole_seconds(span: Duration) -> u64 {
    span.as_secs().saturating_add((span.subsec_nanos() > 0).into())
}
