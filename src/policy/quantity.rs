//! The numbers in a policy's text: counts such as `0.5` and `10MiB`, and periods such as `1m30s`.

use std::iter::Peekable;
use std::str::SplitWhitespace;

pub(super) type Words<'a> = Peekable<SplitWhitespace<'a>>;

const SECOND: u64 = 1_000_000_000;
pub(super) const DAY: u64 = 86_400 * SECOND;
/// Rounding may change a count by one part in this many.
const ROUNDING_PARTS: u128 = 1_000_000_000;

/// Longest first. The first spelling is the one printed.
const UNITS: [(u64, &[&str]); 9] = [
    (365 * DAY, &["y", "yr", "year", "years"]),
    (7 * DAY, &["w", "week", "weeks"]),
    (DAY, &["d", "day", "days"]),
    (3_600 * SECOND, &["h", "hr", "hrs", "hour", "hours"]),
    (60 * SECOND, &["min", "m", "mins", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1_000_000, &["ms", "millisecond", "milliseconds"]),
    (1_000, &["us", "µs", "μs", "microsecond", "microseconds"]),
    (1, &["ns", "nanosecond", "nanoseconds"]),
];
const MONTH: [&str; 3] = ["month", "months", "mo"];
/// What a count may say that it counts.
const NOUNS: [&str; 13] = [
    "", "r", "req", "reqs", "request", "requests", "call", "calls", "token", "tokens", "b", "byte",
    "bytes",
];

pub(crate) fn gcd(mut a: u128, mut b: u128) -> u128 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

/// In lowest terms.
#[derive(Clone, Copy)]
pub(super) struct Fraction {
    pub above: u128,
    pub below: u128,
}

impl Fraction {
    /// A decimal number, times `factor`.
    fn parse(digits: &str, factor: u64) -> Option<Self> {
        let digits = digits.replace('_', "");
        let (whole, decimals) = digits.split_once('.').unwrap_or((&digits, ""));
        let above: u128 = format!("{whole}{decimals}").parse().ok()?;
        let above = above.checked_mul(factor.into()).filter(|_| !decimals.starts_with('+'))?;
        let below = 10u128.checked_pow(decimals.len().try_into().ok()?)?;
        let common = gcd(above, below);
        Some(Self { above: above / common, below: below / common })
    }

    pub(super) fn whole(self) -> Option<u64> {
        self.above.try_into().ok().filter(|_| self.below == 1)
    }

    /// A simple fraction that is the same to nine digits, as 5/3 is for `1.6666666666666667`. It is
    /// the first such convergent of the continued fraction.
    pub(super) fn rounded(self) -> Self {
        let (mut previous, mut current) =
            (Self { above: 0, below: 1 }, Self { above: 1, below: 0 });
        let (mut dividend, mut divisor) = (self.above, self.below);
        loop {
            // No convergent has a larger term than `self`, so nothing overflows.
            let quotient = dividend / divisor;
            let next = Self {
                above: quotient * current.above + previous.above,
                below: quotient * current.below + previous.below,
            };
            (previous, current, dividend, divisor) = (current, next, divisor, dividend % divisor);
            // The relative error is `divisor / (self.above * current.below)`.
            if divisor <= self.above.saturating_mul(current.below) / ROUNDING_PARTS {
                return current;
            }
        }
    }
}

/// Splits `text` where the first letter is.
fn digits_and_rest(text: &str) -> (&str, &str) {
    text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()))
}

/// The worth of a suffix such as `k`, `MiB` or `req`.
fn factor(suffix: &str) -> Option<u64> {
    let means_bits = suffix.starts_with(char::is_uppercase) && suffix.ends_with('b');
    let suffix = Some(suffix.to_lowercase()).filter(|_| !means_bits)?;
    let prefixed = |(prefix, power): (char, u32)| {
        let rest = suffix.strip_prefix(prefix)?;
        let (base, noun) = rest.strip_prefix('i').map_or((1_000u64, rest), |noun| (1_024, noun));
        NOUNS.contains(&noun).then(|| base.pow(power))
    };
    let bare = NOUNS.contains(&&*suffix).then_some(1);
    bare.or_else(|| "kmgt".chars().zip(1..).find_map(prefixed))
}

/// Reads `10`, `1.5k`, `10 MB` or `10k requests`.
pub(super) fn count(words: &mut Words<'_>, noun: &str, example: &str) -> Result<Fraction, String> {
    let word =
        words.next().ok_or_else(|| format!("the {noun} is missing; write it as in `{example}`"))?;
    let (digits, mut suffix) = digits_and_rest(word);
    if let Some(next) = words.next_if(|next| suffix.is_empty() && factor(next).is_some()) {
        suffix = next;
    }
    words.next_if(|next| factor(next) == Some(1));
    let factor = factor(suffix).filter(|_| !digits.is_empty());
    let factor = factor.ok_or_else(|| match digits {
        "" => format!("the {noun} must be a number, as in `{example}`, not {word:?}"),
        _ => format!(
            "unknown suffix {suffix:?}; use k, M, G or T, and give a size in bytes, not bits, as in \
             `10MB/s burst 1MiB`"
        ),
    })?;
    let may_group_thousands = |(whole, decimals): (&str, &str)| {
        !whole.starts_with('0')
            && (1..=3).contains(&whole.len())
            && decimals.len() == 3
            && decimals.ends_with('0')
    };
    if digits.split_once('.').is_some_and(may_group_thousands) {
        return Err(format!(
            "the {noun} {word:?} is ambiguous: write thousands with no point and a fraction with no \
             trailing zero, as in `1500/s` or `1.5/s`"
        ));
    }
    let number =
        Fraction::parse(digits, factor).filter(|it| it.above / it.below <= u64::MAX.into());
    let number = number.ok_or_else(|| {
        format!(
            "the {noun} must be a number below 2^64, with no commas and at most 25 digits, as in \
             `{example}`, not {word:?}"
        )
    })?;
    if suffix.eq_ignore_ascii_case("b") {
        let bytes = if digits == "1" { "byte" } else { "bytes" };
        return Err(format!(
            "{suffix:?} could mean billions or bytes; write `{digits}G` or `{digits} {bytes}`, as in \
             `1G/d` or `500 bytes/s`"
        ));
    }
    Ok(number)
}

pub(super) fn whole_count(words: &mut Words<'_>, noun: &str, example: &str) -> Result<u64, String> {
    let whole = count(words, noun, example)?.whole();
    whole.ok_or_else(|| format!("the {noun} is whole, as in `{example}`"))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Period {
    Fixed {
        nanos: u128,
        /// `week` or `year`, if the period is one of those and is spelled out.
        calendar_word: Option<&'static str>,
    },
    Month,
}

/// Reads `s`, `10 s`, `1.5s`, `1m30s` or `month`.
pub(super) fn period(words: &mut Words<'_>) -> Result<Period, String> {
    let mut text = words.next().ok_or("the period is missing; write it as in `10/s`")?.to_owned();
    // A number takes the next word for its unit, and a unit may be followed by another number.
    while let Some(word) = words.next_if(|word| {
        text.ends_with(char::is_alphabetic) == word.starts_with(|it: char| it.is_ascii_digit())
            && text.contains(|it: char| it.is_ascii_digit())
    }) {
        text += word;
    }
    if digits_and_rest(&text).1 == "M" {
        return Err(
            "\"M\" could mean minutes or months; write `min` or `month`, as in `10/min`".into()
        );
    }
    let text = text.to_lowercase();
    let (mut rest, mut total, mut last_length) = (&*text, 0u128, u64::MAX);
    while !rest.is_empty() {
        let (digits, after) = digits_and_rest(rest);
        let unit;
        (unit, rest) =
            after.split_at(after.find(|it: char| !it.is_alphabetic()).unwrap_or(after.len()));
        if MONTH.contains(&unit) {
            let is_one = matches!(text.strip_suffix(unit), Some("" | "1"));
            let cause = "a calendar window is one month long, as in `1000/month`; for another \
                         length use days, as in `3000/90d`";
            return is_one.then_some(Period::Month).ok_or_else(|| cause.into());
        }
        let length = length_of(unit)?;
        let nanos = Fraction::parse(if digits.is_empty() { "1" } else { digits }, length);
        let nanos = nanos.filter(|it| it.below == 1 && length < last_length).ok_or_else(|| {
            format!(
                "the period must come to whole nanoseconds, longest unit first, as in `5/1.5s` or \
                 `10/1m30s`, not {text:?}"
            )
        })?;
        (total, last_length) = (total.saturating_add(nanos.above), length);
    }
    let (number, unit) = digits_and_rest(&text);
    let calendar_word = ["week", "year"]
        .into_iter()
        .find(|word| matches!(number, "" | "1") && unit.trim_end_matches('s') == *word);
    Ok(Period::Fixed { nanos: total, calendar_word })
}

fn length_of(unit: &str) -> Result<u64, String> {
    let known = UNITS.iter().find(|(_, spellings)| spellings.contains(&unit));
    known.map(|(length, _)| *length).ok_or_else(|| match unit {
        "" => "the period has no unit; write it as in `5/10s`".into(),
        _ => format!(
            "unknown unit {unit:?}; use ns, us, ms, s, min, h, d, w, month or y, as in `6/30d`"
        ),
    })
}

/// In the longest unit up to a day that divides it.
pub(super) fn period_text(nanos: u64) -> String {
    let (length, unit) = UNITS
        .iter()
        .find(|(length, _)| *length <= DAY && nanos.is_multiple_of(*length))
        .map_or((1, "ns"), |(length, spellings)| (*length, spellings[0]));
    match nanos / length {
        1 => unit.to_owned(),
        units => format!("{units}{unit}"),
    }
}
