//! The text form of a policy: one grammar, read and written.

use std::fmt;
use std::str::FromStr;

#[cfg(feature = "calendar")]
use super::calendar::{self, Calendar};
use super::quantity::{Fraction, Period, Words, count, period, period_text};
use super::{Algorithm, Policy, invalid};
use crate::error::Error;

/// Several times the longest real policy.
const MAX_TEXT_BYTES: usize = 256;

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

fn is_word(word: &str, keyword: &str) -> bool {
    word.replace('_', "-").eq_ignore_ascii_case(keyword)
}

fn parse(text: &str) -> Result<Policy, String> {
    // As it is pasted from nginx's configuration.
    let text = text.trim().trim_end_matches(';');
    let text = text.strip_prefix("rate=").unwrap_or(text);
    // A zone's name has slashes of its own.
    let all: Vec<_> = text.split_whitespace().collect();
    let (rate, zone) = match all.iter().position(|word| is_word(word, "in")) {
        Some(place) => (&all[..place], Some(all[place + 1..].join(" "))),
        None => (&all[..], None),
    };
    let spaced = rate.join(" ").replace('/', " / ").replace('=', " ");
    let is_per = |word: &&str| *word == "/" || is_word(word, "per");
    if text.contains([';', ',']) && spaced.split_whitespace().filter(is_per).count() > 1 {
        return Err("a policy is one limit, such as `10/minute`; to enforce several, give each a \
                    limiter and use check_all, or repeat --policy on the command line"
            .into());
    }
    let words = &mut spaced.split_whitespace().peekable();
    words.peek().ok_or("it is empty; write one such as `10/s`")?;
    let named = words.next_if(|word| word.starts_with(char::is_alphabetic));
    let named = named.map(algorithm_named).transpose()?;
    if let Some(algorithm) = named.filter(|algorithm| algorithm.stores_nothing()) {
        return match all.get(1).copied().or(words.next()) {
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
    match (period(words)?, zone) {
        (Period::Nanos(period_ns), None) => {
            with_options(named.unwrap_or(Algorithm::TokenBucket), count, period_ns, words)
        }
        _ if named.is_some_and(|it| it != Algorithm::FixedWindow) || words.peek().is_some() => {
            Err("only a plain fixed window has months and zones; for anything else give a length, \
                 as in `token-bucket 1000/30d`"
                .into())
        }
        (period, zone) => {
            let count = count.whole().ok_or("a window's count is whole, as in `1000/30d`")?;
            on_calendar(count, period, zone.as_deref().unwrap_or("UTC"))
        }
    }
}

#[cfg(feature = "calendar")]
fn on_calendar(count: u64, period: Period, zone: &str) -> Result<Policy, String> {
    let unit = calendar::Unit::of(period).ok_or(
        "a window in a zone is a day, a week, a month or a year, as in `1000/day in Europe/Paris`",
    )?;
    let calendar = Calendar::id_for(unit, zone)?;
    Policy { algorithm: Algorithm::CalendarWindow, calendar, ..Policy::blocked() }
        .with_numbers(count, unit.nominal_length().into(), count)
        .map_err(|error| error.to_string())
}

#[cfg(not(feature = "calendar"))]
fn on_calendar(_: u64, _: Period, _: &str) -> Result<Policy, String> {
    Err("months and time zones need dripgate's \"calendar\" feature; without it, give a length, as \
         in `fixed-window 1000/30d`"
        .into())
}

/// The policy of `rate` per `period_ns`, and whatever follows that in the text.
fn with_options(
    mut algorithm: Algorithm,
    rate: Fraction,
    period_ns: u128,
    words: &mut Words<'_>,
) -> Result<Policy, String> {
    let (option, example) = match algorithm {
        Algorithm::TokenBucket | Algorithm::Gcra => ("burst", "10/s burst 50"),
        Algorithm::LeakyBucket => ("queue", "10/s queue 50"),
        Algorithm::FixedWindow => ("from-first", "10/min from-first"),
        _ => ("", "10/min"),
    };
    let example = format!("{} {example}", keyword(algorithm));
    // Stretching the period keeps a bucket's rate. It keeps a window's meaning only for one call.
    if !algorithm.is_bucket() && rate.below > 1 && rate.above > 1 {
        return Err(format!("a window's count is whole, as in `{example}`; lengthen the period"));
    }
    let mut burst = (rate.above / rate.below).max(1) as u64;
    if words.next_if(|word| is_word(word, option)).is_some() {
        if algorithm == Algorithm::FixedWindow {
            algorithm = Algorithm::FixedWindowFromFirst;
        } else {
            let whole = count(words, option, &example)?.whole();
            burst = whole.ok_or_else(|| format!("the {option} is whole, as in `{example}`"))?;
        }
    }
    // nginx's word for a bucket that admits its burst at once.
    words.next_if(|word| option == "burst" && is_word(word, "nodelay"));
    if let Some(extra) = words.next() {
        return Err(format!("unexpected {extra:?}; the full form is like `{example}`"));
    }
    Policy::checked(algorithm, rate.above as u64, period_ns.saturating_mul(rate.below), burst)
        .map_err(|error| error.to_string())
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
        Some((Ok(Period::Nanos(nanos)), None)) => {
            Ok(std::time::Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)))
        }
        _ => Err("write a number and a unit from ns to y, as in \"15min\"".into()),
    }
}
