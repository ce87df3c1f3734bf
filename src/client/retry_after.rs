//! How long a response asks its client to stay away.

use std::time::{Duration, UNIX_EPOCH};

use http::{HeaderMap, StatusCode};

use super::{ietf, quotas, values};

/// A 429 that shows no quota at zero may have another cause, so a far reset is only a guess.
const LONGEST_GUESS: Duration = Duration::from_secs(60);

/// The wait that the headers name, if any.
pub(super) fn requested_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let first = |name, read: fn(&str) -> Option<Duration>| {
        values::of_header(headers, name).into_iter().find_map(read)
    };
    let age = first("age", values::seconds).unwrap_or_default();
    // The server's times are on its own clock, which may be far from ours. The stand-in is not the
    // limiter's clock, which may have another epoch or have missed a suspend.
    let sent = first("date", values::http_date)
        .unwrap_or_else(|| UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(age));
    if means_back_off(status)
        && let Some(wait) = retry_after(headers, sent)
    {
        return Some(wait.saturating_sub(age));
    }
    // A cached response's quotas are out of date, and may be another client's.
    age.is_zero().then(|| wait_for_quotas(status, headers, sent))?
}

/// Elsewhere `Retry-After` is about one resource: when to poll a 202, or to follow a redirect.
fn means_back_off(status: StatusCode) -> bool {
    matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::FORBIDDEN)
        || status.is_server_error()
}

/// Reads `Retry-After` and `retry-after-ms` under any vendor's prefix, such as `x-ms-`.
fn retry_after(headers: &HeaderMap, sent: Duration) -> Option<Duration> {
    let ending_in = |end: &'static str| {
        let names = headers.keys().filter(move |name| name.as_str().ends_with(end));
        names.flat_map(|name| values::of_header(headers, name.as_str()))
    };
    let seconds_or_date = |text| {
        values::seconds(text).or_else(|| Some(values::http_date(text)?.saturating_sub(sent)))
    };
    let precise = ending_in("retry-after-ms").filter_map(values::milliseconds).max();
    precise.or_else(|| ending_in("retry-after").filter_map(seconds_or_date).max())
}

fn wait_for_quotas(status: StatusCode, headers: &HeaderMap, sent: Duration) -> Option<Duration> {
    let quotas = ietf::quotas(headers).chain(quotas::in_headers(headers, sent));
    let (exhausted, others): (Vec<_>, Vec<_>) =
        quotas.filter(|quota| !quota.wait.is_zero()).partition(|quota| quota.is_exhausted);
    let guess = others.iter().map(|quota| quota.wait.min(LONGEST_GUESS)).min();
    let guess = guess.filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
    exhausted.iter().map(|quota| quota.wait).max().or(guess)
}
