//! The quotas that a response reports in headers such as `X-RateLimit-Remaining`.
//!
//! Providers build these names from the same words in different orders. Headers describe one quota
//! if their names differ only in `limit`, `remaining` and `reset`, so
//! `x-ratelimit-reset-project-tokens` goes with `x-ratelimit-remaining-project-tokens`.

use std::time::Duration;

use http::HeaderMap;

use super::values;

/// These quotas are OpenAI's and Anthropic's for requests. Their reset is the time until they are
/// full, and they refill evenly. Any other may be a window, which gives nothing before its end.
const REFILL_EVENLY: [(&str, &str); 2] =
    [("x-ratelimit-", "-requests"), ("anthropic-ratelimit-requests-", "")];

pub(super) struct Quota {
    /// Whether the server says that none of it remains.
    pub is_exhausted: bool,
    /// The time until it resets, or until an exhausted one that refills evenly has a call again.
    pub wait: Duration,
}

/// The parts of a quota's header names before and after `limit`, `remaining` or `reset`.
#[derive(Clone, Copy)]
struct Family<'a> {
    prefix: &'a str,
    suffix: &'a str,
}

impl<'a> Family<'a> {
    /// The family of a header that gives a reset.
    fn of_reset(name: &'a str) -> Option<Self> {
        let (prefix, suffix) = name.split_once("reset")?;
        let is_rate_limit = prefix.contains("ratelimit-") || prefix.contains("rate-limit-");
        let is_word = prefix.ends_with('-') && (suffix.is_empty() || suffix.starts_with('-'));
        let suffix = suffix.strip_prefix("-after").unwrap_or(suffix);
        (is_rate_limit && is_word).then_some(Self { prefix, suffix })
    }

    fn values<'h>(self, headers: &'h HeaderMap, word: &str) -> Vec<&'h str> {
        values::of_header(headers, &[self.prefix, word, self.suffix].concat())
    }

    /// A gateway and the server behind it may each add a value, so values pair up by position.
    fn quotas(self, headers: &HeaderMap, sent: Duration) -> Vec<Quota> {
        let [limits, remaining, spans, resets] =
            ["limit", "remaining", "reset-after", "reset"].map(|word| self.values(headers, word));
        let quota = |position: usize| {
            let read = |texts: &[&str]| values::reset(texts.get(position)?, sent);
            // A span does not depend on anyone's clock.
            let mut wait = read(&spans).or_else(|| read(&resets))?;
            // A malformed count voids its quota, as in the IETF's header. A missing one does not.
            let is_exhausted =
                remaining.get(position).map_or(Some(false), |it| values::is_zero(it))?;
            if is_exhausted
                && REFILL_EVENLY.contains(&(self.prefix, self.suffix))
                && let Some(limit @ 1..) = limits.get(position).and_then(|it| it.parse().ok())
            {
                wait /= limit;
            }
            Some(Quota { is_exhausted, wait })
        };
        (0..spans.len().max(resets.len())).filter_map(quota).collect()
    }
}

/// Every quota that has a usable reset. `sent` is the response's time on the server's clock.
pub(super) fn in_headers(headers: &HeaderMap, sent: Duration) -> impl Iterator<Item = Quota> {
    let families = headers.keys().filter_map(|name| Family::of_reset(name.as_str()));
    families.flat_map(move |family| family.quotas(headers, sent))
}
