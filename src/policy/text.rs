//! The text form of a policy: one grammar, read and written.

use std::fmt;
use std::str::FromStr;

#[cfg(feature = "calendar")]
use super::calendar::{self, Calendar};
use super::quantity::{DAY, Fraction, Period, Words, count, period, period_text, whole_count};
use super::range::PROMISED_SPAN;
use super::{Algorithm, Policy, invalid, nginx};
use crate::error::Error;

/// Several times the longest real policy.
const MAX_TEXT_BYTES: usize = 256;

/// Each option, and what to tell whoever gives it to another algorithm.
const OPTIONS: [(&str, &str); 3] = [
    ("burst", "only a token bucket has a burst, as in `token-bucket 10/s burst 50`; here "),
    ("queue", "only a leaky bucket has a queue, as in `leaky-bucket 10/s queue 50`; here "),
    ("from-first", "only a fixed window has that, as in `fixed-window 10/min from-first`; here "),
];

fn keyword(algorithm: Algorithm) -> &'static str {
    match algorithm {
        Algorithm::TokenBucket => "token-bucket",
        Algorithm::Gcra => "gcra",
        Algorithm::LeakyBucket => "leaky-bucket",
        Algorithm::FixedWindow | Algorithm::FixedWindowFromFirst | Algorithm::CalendarWindow => {
            "fixed-window"
        }
        Algorithm::SlidingCounter => "sliding-counter",
        Algorithm::SlidingLog => "sliding-log",
        Algorithm::Unlimited => "unlimited",
        Algorithm::Blocked => "blocked",
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = keyword(self.algorithm);
        if self.algorithm.stores_nothing() {
            return f.pad(name);
        }
        #[cfg(feature = "calendar")]
        if let Some(calendar) = Calendar::with_id(self.calendar) {
            return f.pad(&format!("{name} {}/{calendar}", self.count));
        }
        let period = period_text(self.period_ns);
        let option = match self.algorithm {
            Algorithm::LeakyBucket => format!(" queue {}", self.burst),
            Algorithm::FixedWindowFromFirst => " from-first".to_owned(),
            _ if self.burst != self.count => format!(" burst {}", self.burst),
            _ => String::new(),
        };
        f.pad(&format!("{name} {}/{period}{option}", self.count))
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Policy({self})")
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(invalid(format!(
                "a policy is at most {MAX_TEXT_BYTES} bytes, such as \
                 `token-bucket 10/s burst 50`, but this text has {}",
                text.len()
            )));
        }
        // `{:?}` keeps control characters in the text from reaching a terminal.
        parse(text).map_err(|cause| invalid(format!("invalid policy {text:?}: {cause}")))
    }
}

pub(super) fn is_word(word: &str, keyword: &str) -> bool {
    word.replace('_', "-").eq_ignore_ascii_case(keyword)
}

fn parse(text: &str) -> Result<Policy, String> {
    // A line from nginx's configuration ends in a semicolon.
    let text = text.trim().trim_end_matches(';');
    nginx::must_be_only_a_rate(text)?;
    let (has_nginx_rate, text) = nginx::strip_rate(text);
    let parted = without_commas_before_words(text);
    let mut all: Vec<_> = parted.split_whitespace().collect();
    let word_count = all.len();
    // A zone's name has slashes of its own, so it is taken out before the rest is split at them.
    let zone = all.iter().position(|word| is_word(word, "in")).map(|position| {
        let end = word_count.min(position + 2);
        all.drain(position..end).nth(1).unwrap_or_default()
    });
    let spell = |word: &str| Vec::from_iter(word.split(',').map(spelled_out)).join(",");
    let all = Vec::from_iter(all.into_iter().map(spell));
    let spaced = all.join(" ").replace('/', " / ").replace('=', " ");
    let is_per = |word: &&str| *word == "/" || is_word(word, "per");
    let has_second_number =
        text.rsplit_once([';', ',']).is_some_and(|(_, last)| last.contains(char::is_numeric));
    if has_second_number && spaced.split_whitespace().filter(is_per).count() > 1 {
        return Err("a policy is one limit, such as `10/minute`; to enforce several, give each a \
                    limiter and use check_all, or repeat --policy on the command line"
            .into());
    }
    let words = &mut spaced.split_whitespace().peekable();
    words.peek().ok_or("it is empty; write one such as `10/s`")?;
    let named = words.next_if(|word| word.starts_with(char::is_alphabetic));
    let named = named.map(algorithm_named).transpose()?;
    if let Some(algorithm) = named.filter(|algorithm| algorithm.stores_nothing()) {
        return match words.next().or(zone.map(|_| "in")) {
            Some(extra) => {
                Err(format!("unexpected {extra:?}; write just `{}`", keyword(algorithm)))
            }
            None if algorithm == Algorithm::Unlimited => Ok(Policy::unlimited()),
            None => Ok(Policy::blocked()),
        };
    }
    let count = count(words, "count", "10/s")?;
    words
        .next_if(is_per)
        .ok_or("the count needs `/` or `per` and a period after it, as in `10/s`")?;
    let period = period(words)?;
    let billing_day = billing_day(words)?;
    let (Period::Fixed { nanos, calendar_word }, None, None) = (period, zone, billing_day) else {
        if named.is_some_and(|it| it != Algorithm::FixedWindow) {
            return Err(
                "only a plain fixed window has months, billing days and zones; for anything \
                        else give a length, as in `token-bucket 1000/30d`"
                    .into(),
            );
        } else if let Some(extra) = words.next() {
            let advice = "only a plain fixed window follows the calendar, as in `1000/month from 15 \
                          in Europe/Paris`, and others need a length, as in `1000/30d`";
            return Err(unexpected(extra, words, advice));
        }
        let count = count.whole().ok_or("a window's count is whole, as in `1000/30d`")?;
        return on_calendar(count, period, billing_day, zone.unwrap_or("UTC"));
    };
    let rate = Rate::new(count, nanos)?;
    let algorithm = named.unwrap_or(Algorithm::TokenBucket);
    let is_token_bucket = matches!(algorithm, Algorithm::TokenBucket | Algorithm::Gcra);
    let (algorithm, burst) =
        if has_nginx_rate && named.is_none() || is_token_bucket && nginx::has_nodelay(words) {
            nginx::options(algorithm, words)?
        } else {
            options(algorithm, rate, words)?
        };
    if let (Algorithm::FixedWindow, Some(word)) = (algorithm, calendar_word) {
        let (count, days) = (rate.count, nanos / u128::from(DAY));
        return Err(format!(
            "a {word} needs a zone to follow the calendar, as in `fixed-window {count}/{word} in \
             UTC`; for a fixed length counted from 1970, write `fixed-window {count}/{days}d`"
        ));
    }
    Policy::checked(algorithm, rate.count, rate.period_ns, burst).map_err(|error| error.to_string())
}

/// A comma in `10/s, burst 20` only parts two words. One in `1,000/s` is an error later.
fn without_commas_before_words(text: &str) -> String {
    let is_before_word = |at: usize| text[at + 1..].trim_start().starts_with(char::is_alphabetic);
    let blank = |(at, it)| if matches!(it, ',' | ';') && is_before_word(at) { ' ' } else { it };
    text.char_indices().map(blank).collect()
}

/// `10rps` as `10/s`, and likewise for queries and tokens, and for minutes, hours and days.
fn spelled_out(word: &str) -> String {
    match word.to_ascii_lowercase().as_bytes() {
        [count @ .., b'r' | b'q' | b't', b'p', unit @ (b's' | b'm' | b'h' | b'd')]
            if count.first().is_none_or(u8::is_ascii_digit) =>
        {
            format!("{}/{}", &word[..count.len()], char::from(*unit))
        }
        _ => word.into(),
    }
}

/// Reads `from 15` or `from the 15th`, if that comes next.
fn billing_day(words: &mut Words<'_>) -> Result<Option<u8>, String> {
    if words.next_if(|word| is_word(word, "from")).is_none() {
        return Ok(None);
    }
    words.next_if(|word| is_word(word, "the"));
    let word = words.next().unwrap_or_default().to_lowercase();
    let digits = ["st", "nd", "rd", "th"].iter().find_map(|ending| word.strip_suffix(ending));
    digits.unwrap_or(&word).parse().map(Some).map_err(|_| {
        format!(
            "the billing day must be from 1 to 31, as in `1000/month from 15`, not {word:?}; a \
             window that opens at a key's first call is like `fixed-window 10/h from-first`"
        )
    })
}

#[cfg(feature = "calendar")]
fn on_calendar(
    count: u64,
    period: Period,
    billing_day: Option<u8>,
    zone: &str,
) -> Result<Policy, String> {
    if billing_day.is_some() && period != Period::Month {
        return Err("only a month has a billing day, as in `1000/month from 15`".into());
    }
    let unit = calendar::Unit::of(period).ok_or(
        "a window in a zone is a day, a week, a month or a year, as in `1000/day in Europe/Paris`",
    )?;
    Policy::on_calendar(count, unit, zone)
        .and_then(|policy| billing_day.map_or(Ok(policy), |day| policy.with_billing_day(day)))
        .map_err(|error| error.to_string())
}

#[cfg(not(feature = "calendar"))]
fn on_calendar(_: u64, _: Period, _: Option<u8>, _: &str) -> Result<Policy, String> {
    Err("months and time zones need dripgate's \"calendar\" feature; without it, give a length, as \
         in `fixed-window 1000/30d`"
        .into())
}

/// A whole count per period. A fraction stretches the period that was written: `0.5/s` is `1/2s`.
#[derive(Clone, Copy)]
struct Rate {
    count: u64,
    period_ns: u128,
    /// How many of the written periods `period_ns` is.
    stretch: u128,
}

impl Rate {
    /// The count is rounded only if it cannot be kept exactly.
    fn new(count: Fraction, period_ns: u128) -> Result<Self, String> {
        let stretched = |count: Fraction| {
            let (period_ns, stretch) = (period_ns.saturating_mul(count.below), count.below);
            let rate = Self { count: count.above.try_into().ok()?, period_ns, stretch };
            (stretch == 1 || period_ns <= PROMISED_SPAN.into()).then_some(rate)
        };
        stretched(count).or_else(|| stretched(count.rounded())).ok_or_else(|| {
            "the count has too many digits after its point for this period; round it, or write a \
             whole count over a longer period, as in `100/min`"
                .into()
        })
    }
}

/// Reads what follows the rate, and returns the algorithm and the burst.
fn options(
    mut algorithm: Algorithm,
    rate: Rate,
    words: &mut Words<'_>,
) -> Result<(Algorithm, u64), String> {
    let (option, example) = match algorithm {
        Algorithm::TokenBucket | Algorithm::Gcra => ("burst", "10/s burst 50"),
        Algorithm::LeakyBucket => ("queue", "10/s queue 50"),
        Algorithm::FixedWindow => ("from-first", "10/min from-first"),
        _ => ("", "10/min"),
    };
    let example = format!("{} {example}", keyword(algorithm));
    // Stretching the period keeps a bucket's rate. It keeps a window's meaning only for one call.
    if !algorithm.is_bucket() && rate.stretch > 1 && rate.count > 1 {
        return Err(format!("a window's count is whole, as in `{example}`; lengthen the period"));
    }
    let mut burst = (u128::from(rate.count) / rate.stretch).max(1) as u64;
    if words.next_if(|word| is_word(word, option)).is_some() {
        if algorithm == Algorithm::FixedWindow {
            algorithm = Algorithm::FixedWindowFromFirst;
        } else {
            burst = whole_count(words, option, &example)?;
        }
    }
    match words.next() {
        Some(extra) => {
            let other = OPTIONS.iter().find(|(name, _)| *name != option && is_word(extra, name));
            let owner = other.map_or("", |(_, owner)| owner);
            Err(unexpected(extra, words, &format!("{owner}the full form is like `{example}`")))
        }
        None => Ok((algorithm, burst)),
    }
}

/// The error for a word after the end of a policy, which the `rest` of the text follows.
fn unexpected(word: &str, rest: &mut Words<'_>, advice: &str) -> String {
    let is_zone = ["utc", "gmt", "zone", "timezone", "tz"].iter().any(|it| is_word(word, it))
        || word.len() <= 4 && word.ends_with('T') && !word.contains(char::is_lowercase)
        || word.starts_with(char::is_uppercase) && rest.peek() == Some(&"/");
    let zone = "a time zone comes after `in`, as in `100/day in UTC` or `100/day in Europe/Paris`; \
                a rate that needs none is like `100/day`";
    format!("unexpected {word:?}; {}", if is_zone { zone } else { advice })
}

fn algorithm_named(word: &str) -> Result<Algorithm, String> {
    let name = word.to_lowercase();
    (0..=Algorithm::Blocked as u64)
        .map(Algorithm::from_code)
        .find(|&algorithm| is_word(&name, keyword(algorithm)))
        .ok_or_else(|| {
            format!(
                "unknown algorithm {word:?}; use token-bucket, gcra, leaky-bucket, fixed-window, \
                 sliding-counter, sliding-log, unlimited or blocked, as in `token-bucket 10/s`"
            )
        })
}

/// Reads a length of time as a policy's period is written, such as `15min`.
#[cfg(all(feature = "serde", feature = "tiers"))]
pub(crate) fn parse_duration(text: &str) -> Result<std::time::Duration, String> {
    let words = &mut text.split_whitespace().peekable();
    match (text.len() <= MAX_TEXT_BYTES).then(|| (period(words), words.next())) {
        Some((Ok(Period::Fixed { nanos, .. }), None)) => {
            Ok(std::time::Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)))
        }
        _ => Err("write a number and a unit from ns to y, as in \"15min\"".into()),
    }
}
