//! Reads times exactly, as nanoseconds since the Unix epoch.

use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use jiff::civil::DateTime;
use jiff::fmt::strtime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use super::decimal::Decimal;
use super::flaws::Fault;
use super::small_times::SmallTimes;
use super::{Notes, is_digits, word};
use crate::args::ReplayArgs;
use crate::escape::quoted;

pub const SECOND: u64 = 1_000_000_000;
/// Where a limiter's clock stops, in the year 2262.
const END_OF_TIME: u64 = i64::MAX as u64;
const LOG_PATTERN: &str = "%d/%b/%Y:%H:%M:%S%.f %z";
const LOCAL_LOG_PATTERN: &str = "%d/%b/%Y:%H:%M:%S%.f";
/// What Caddy calls wall time.
const YEAR_FIRST_PATTERN: &str = "%Y/%m/%d %H:%M:%S%.f";
/// Spreadsheets drop an hour's leading zero.
const SHORT_HOUR_PATTERN: &str = "%Y-%m-%d %H:%M:%S%.f";
/// The years 1990 to 2049 as a spreadsheet counts days, if they were taken for seconds.
const DAY_NUMBERS: Range<u64> = 32_874 * SECOND..54_789 * SECOND;
/// The numbers that could be a time of day, up to `235959`, if they were taken for seconds.
const CLOCK_NUMBERS: Range<u64> = 0..240_000 * SECOND;
const DAY_ZERO: DateTime = DateTime::constant(1899, 12, 30, 0, 0, 0, 0);

pub fn nanos(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

#[derive(Clone)]
pub enum TimeFormat {
    /// A number whose unit is 10 to this power nanoseconds.
    Unix(u8),
    /// Days since the end of 1899.
    Spreadsheet,
    Pattern(String),
}

impl FromStr for TimeFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text {
            "unix" => Self::Unix(9),
            "unix-ms" => Self::Unix(6),
            "unix-us" => Self::Unix(3),
            "unix-ns" => Self::Unix(0),
            "spreadsheet" => Self::Spreadsheet,
            _ if text.contains('%') => Self::Pattern(text.into()),
            _ => Err("write `unix`, `unix-ms`, `unix-us`, `unix-ns`, `spreadsheet` or a pattern \
                      such as `%d.%m.%Y %H:%M:%S`")?,
        })
    }
}

enum Problem {
    Unreadable,
    OutOfRange,
    Rounded,
    MayBeGrouped,
}

pub struct TimeReader {
    format: Option<TimeFormat>,
    zone: Option<TimeZone>,
    is_date_named: bool,
    /// The log's format says that its times are in UTC.
    pub is_utc: bool,
    /// Every time so far could be a spreadsheet's day number.
    may_be_days: bool,
    pub small_times: SmallTimes,
    joined: Vec<u8>,
    /// A busy log repeats each second many times.
    last_text: Vec<u8>,
    last_time: u64,
}

impl TimeReader {
    pub fn new(args: &ReplayArgs) -> Self {
        Self {
            format: args.time_format.clone(),
            zone: args.time_zone.clone(),
            is_date_named: args.date.is_some(),
            is_utc: false,
            may_be_days: args.time_format.is_none(),
            small_times: SmallTimes::default(),
            joined: Vec::new(),
            last_text: Vec::new(),
            last_time: 0,
        }
    }

    /// A `date` that was not asked for counts only beside a time of day. With `has_any_unit`, a
    /// number's size gives its unit.
    #[inline]
    pub fn read(
        &mut self,
        time: &[u8],
        date: &[u8],
        has_any_unit: bool,
        notes: &mut Notes,
    ) -> Result<u64, Fault> {
        let (mut text, date) = (time.trim_ascii(), date.trim_ascii());
        if text.is_empty() {
            return Err(String::from("the time is empty").into());
        }
        let parts = match (date, text) {
            ([], _) => None,
            // A spreadsheet's day number, and the fraction of that day.
            ([_, _, _, _, _], [b'0'] | [b'0', b'.' | b',', ..]) if is_digits(date) => {
                Some([date, b"", &text[1..]])
            }
            _ => (self.is_date_named || is_time_of_day(text)).then_some([date, b" ", text]),
        };
        if let Some(parts) = parts {
            self.joined.clear();
            parts.iter().for_each(|part| self.joined.extend_from_slice(part));
            text = &self.joined;
        }
        if text == self.last_text {
            return Ok(self.last_time);
        }
        let time =
            self.parse(text, has_any_unit, notes).map_err(|problem| self.explain(problem, text))?;
        notes.unused_date |= !date.is_empty()
            && parts.is_none()
            && self.format.is_none()
            && CLOCK_NUMBERS.contains(&time)
            && !text.contains(&b':');
        self.may_be_days &= DAY_NUMBERS.contains(&time) && !text.contains(&b':');
        if self.may_be_days && !time.is_multiple_of(SECOND) {
            return Err(Fault::Fatal(format!(
                "the time {} looks like a spreadsheet's day number; pass --time-format \
                 spreadsheet, or --time-format unix if it is seconds",
                quoted(text)
            )));
        }
        if self.format.is_none() {
            self.small_times.add(text, time)?;
        }
        text.clone_into(&mut self.last_text);
        self.last_time = time;
        Ok(time)
    }

    fn explain(&self, problem: Problem, text: &[u8]) -> String {
        let is_number = text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.'));
        let problem = match problem {
            Problem::Unreadable if is_time_of_day(text) => {
                "has no date; name its field with --date"
            }
            Problem::Unreadable if self.format.is_some() => "does not match --time-format",
            Problem::Unreadable if day_and_clock(text).is_some() => {
                "starts with a spreadsheet's day number; pass --time-format spreadsheet"
            }
            Problem::Unreadable => {
                "is not Unix seconds, RFC 3339 or like `01/Aug/1995:02:00:00 -0400`; \
                 --time-format reads other forms"
            }
            Problem::OutOfRange
                if is_number && !matches!(self.format, Some(TimeFormat::Spreadsheet)) =>
            {
                "is after the year 2262; for a smaller unit, pass --time-format unix-ms, unix-us \
                 or unix-ns"
            }
            Problem::OutOfRange => "is outside the years 1970 to 2262",
            Problem::MayBeGrouped => "may have a thousands separator; export it as a plain number",
            Problem::Rounded => "has lost its last digits; export it as a plain number",
        };
        format!("the time {} {problem}", quoted(text))
    }

    fn parse(&self, text: &[u8], has_any_unit: bool, notes: &mut Notes) -> Result<u64, Problem> {
        let (civil, offset) = match &self.format {
            Some(TimeFormat::Unix(power)) => return unix(text, *power),
            Some(TimeFormat::Spreadsheet) => {
                day_number(text).or_else(|| day_and_clock(text)).map(|civil| (civil, None))
            }
            Some(TimeFormat::Pattern(pattern)) => by_pattern(pattern, text),
            None => match unix(text, if has_any_unit { power_by_size(text) } else { 9 }) {
                Err(Problem::Unreadable) => usual_date(text),
                number => return number,
            },
        }
        .ok_or(Problem::Unreadable)?;
        let instant = match (offset.or(self.is_utc.then_some(Offset::UTC)), &self.zone) {
            (Some(offset), _) => offset.to_timestamp(civil),
            (None, Some(zone)) => zone.to_timestamp(civil),
            (None, None) => {
                notes.assumed_utc = true;
                Offset::UTC.to_timestamp(civil)
            }
        };
        in_range(instant.ok().map(Timestamp::as_nanosecond).and_then(|time| time.try_into().ok()))
    }
}

/// Whether it is a clock's reading and no more, as `9:30:10.5 PM` and `09:30:10 +01:00` are.
fn is_time_of_day(text: &[u8]) -> bool {
    if !matches!(text, [_, b':', ..] | [_, _, b':', ..]) {
        return false;
    }
    let clock = text.iter().take_while(|byte| matches!(byte, b'0'..=b':' | b'.' | b',')).count();
    match text[clock..].trim_ascii_start() {
        [b'+' | b'-', offset @ ..] => offset.len() <= 5,
        rest => rest.iter().all(u8::is_ascii_alphabetic),
    }
}

/// The unit in which a whole number is a time in this century.
fn power_by_size(digits: &[u8]) -> u8 {
    match digits.iter().take_while(|byte| byte.is_ascii_digit()).count() {
        ..=10 => 9,
        11..=13 => 6,
        14..=16 => 3,
        _ => 0,
    }
}

/// To the nearest millisecond, which is all that a spreadsheet keeps.
fn day_number(text: &[u8]) -> Option<DateTime> {
    const PLACES: u8 = 12;
    let (parts, in_a_day) = (Decimal::parse(text)?.scaled(PLACES)?, 10u128.pow(PLACES.into()));
    let millis = (u128::from(parts) * 86_400_000 + in_a_day / 2) / in_a_day;
    DAY_ZERO.checked_add(SignedDuration::from_millis(millis.try_into().ok()?)).ok()
}

/// A day number and then a time of day, as in `45244 22:13:20`.
fn day_and_clock(text: &[u8]) -> Option<DateTime> {
    let (day, clock) = word(text);
    let clock = strtime::parse("%H:%M:%S%.f", clock.trim_ascii()).ok()?.to_time().ok()?;
    Some(day_number(day)?.date().to_datetime(clock))
}

fn in_range(time: Option<u64>) -> Result<u64, Problem> {
    time.filter(|&time| time <= END_OF_TIME).ok_or(Problem::OutOfRange)
}

fn unix(text: &[u8], power: u8) -> Result<u64, Problem> {
    let number = Decimal::parse(text).ok_or(Problem::Unreadable)?;
    // In a unit below a second, `3,000` is far more often thousands than a fraction.
    if power < 9 && number.may_be_grouped() && text.contains(&b',') {
        return Err(Problem::MayBeGrouped);
    }
    // A spreadsheet saves a whole day's times as `1.7E+09`.
    if number.is_rounded() { Err(Problem::Rounded) } else { in_range(number.scaled(power)) }
}

fn usual_date(text: &[u8]) -> Option<(DateTime, Option<Offset>)> {
    let text = text.strip_prefix(b"[").and_then(|text| text.strip_suffix(b"]")).unwrap_or(text);
    match text.iter().take(5).position(|&byte| byte == b'/') {
        Some(4) => return by_pattern(YEAR_FIRST_PATTERN, text),
        Some(_) => {
            let has_zone = text.iter().any(|byte| matches!(byte, b'+' | b'-'));
            return by_pattern(if has_zone { LOG_PATTERN } else { LOCAL_LOG_PATTERN }, text);
        }
        None => {}
    }
    // Databases write ` UTC` or ` +0200` where RFC 3339 has no space.
    let spaced = || match text.split_at(memchr::memrchr(b' ', text)?) {
        (civil, b" UTC" | b" GMT") => rfc_3339(&[civil, b"Z"].concat()),
        (civil, offset) => rfc_3339(&[civil, &offset[1..]].concat()),
    };
    let short_hour =
        || (text.get(4) == Some(&b'-')).then(|| by_pattern(SHORT_HOUR_PATTERN, text))?;
    rfc_3339(text).or_else(spaced).or_else(short_hour)
}

fn rfc_3339(text: &[u8]) -> Option<(DateTime, Option<Offset>)> {
    let pieces = Pieces::parse(text).ok()?;
    Some((DateTime::from_parts(pieces.date(), pieces.time()?), pieces.to_numeric_offset()))
}

fn by_pattern(pattern: &str, text: &[u8]) -> Option<(DateTime, Option<Offset>)> {
    let parts = strtime::parse(pattern, text).ok()?;
    match parts.timestamp() {
        Some(instant) => Some((Offset::UTC.to_datetime(instant), Some(Offset::UTC))),
        None => Some((parts.to_datetime().ok()?, parts.offset())),
    }
}
