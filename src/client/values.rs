//! The ways in which a header spells a number, a span or a time. `None` means malformed.

use std::time::{Duration, UNIX_EPOCH};

use http::HeaderMap;
use jiff::{SignedDuration, Timestamp};

/// No quota lasts these 31 years, and no clock is before 2001. So a reset this large is a Unix
/// time, and one that is a thousand times as large is in milliseconds.
const EARLIEST_UNIX_TIME: Duration = Duration::from_secs(1_000_000_000);

/// A header's values in order, whether each has a line or a proxy has joined them with commas. A
/// line that is not ASCII is an empty value, so that the others keep their positions.
pub(super) fn of_header<'a>(headers: &'a HeaderMap, name: &str) -> Vec<&'a str> {
    let mut values = Vec::new();
    for line in headers.get_all(name) {
        let mut rest = line.to_str().unwrap_or_default();
        // The comma after an HTTP date's weekday separates nothing.
        let is_weekday = |text: &str| text.trim().starts_with(['M', 'T', 'W', 'F', 'S']);
        while let Some((comma, _)) = rest.match_indices(',').nth(usize::from(is_weekday(rest))) {
            values.push(rest[..comma].trim());
            rest = &rest[comma + 1..];
        }
        values.push(rest.trim());
    }
    values
}

/// The time from `sent` until a reset: seconds left, a Unix time, a span with units or a date.
pub(super) fn reset(text: &str, sent: Duration) -> Option<Duration> {
    let time = match seconds(text) {
        Some(left) if left < EARLIEST_UNIX_TIME => return Some(left),
        Some(time) if time < EARLIEST_UNIX_TIME * 1_000 => time,
        Some(milliseconds) => milliseconds / 1_000,
        None => match rfc_3339(text).or_else(|| http_date(text)) {
            Some(time) => time,
            None => return with_units(text),
        },
    };
    Some(time.saturating_sub(sent))
}

/// Digits with an optional fraction, and no sign or exponent. A number that is too large
/// saturates, since it still asks for a long wait.
pub(super) fn seconds(text: &str) -> Option<Duration> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    (is_digits(whole) && is_digits(fraction)).then_some(())?;
    let nanos = fraction.bytes().chain([b'0'; 9]).take(9);
    let nanos = nanos.fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0'));
    Some(Duration::new(whole.parse().unwrap_or(u64::MAX), nanos))
}

pub(super) fn milliseconds(text: &str) -> Option<Duration> {
    Some(seconds(text)? / 1_000)
}

/// Whether a count is zero. Some servers write `0.0`.
pub(super) fn is_zero(text: &str) -> Option<bool> {
    Some(seconds(text)?.is_zero())
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// A span with units, such as `2m59.56s`.
fn with_units(text: &str) -> Option<Duration> {
    text.parse::<SignedDuration>().ok()?.try_into().ok()
}

/// An HTTP date, as the time since the Unix epoch.
pub(super) fn http_date(text: &str) -> Option<Duration> {
    httpdate::parse_http_date(text).ok()?.duration_since(UNIX_EPOCH).ok()
}

/// An RFC 3339 time, as the time since the Unix epoch.
fn rfc_3339(text: &str) -> Option<Duration> {
    text.parse::<Timestamp>().ok()?.as_duration().try_into().ok()
}
