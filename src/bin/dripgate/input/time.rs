//! Reads times exactly, as nanoseconds since the Unix epoch.

use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::fmt::strtime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};

use super::decimal::Decimal;
use crate::escape::quoted;

pub const SECOND: u64 = 1_000_000_000;
/// Where a limiter's clock stops, in the year 2262.
const END_OF_TIME: u64 = i64::MAX as u64;
const LOG_PATTERNS: [&str; 2] = ["%d/%b/%Y:%H:%M:%S%.f %z", "%d/%b/%Y:%H:%M:%S%.f"];
/// What Caddy calls wall time.
const YEAR_FIRST_PATTERN: &str = "%Y/%m/%d %H:%M:%S%.f";

pub fn nanos(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

#[derive(Clone)]
pub enum TimeFormat {
    /// A number whose unit is 10 to this power nanoseconds.
    Unix(u8),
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
            _ if text.contains('%') => Self::Pattern(text.into()),
            _ => Err("write `unix`, `unix-ms`, `unix-us`, `unix-ns` or a pattern such as \
                      `%d.%m.%Y %H:%M:%S`")?,
        })
    }
}

enum Fault {
    Unreadable,
    OutOfRange,
    Rounded,
}

pub struct TimeReader {
    format: Option<TimeFormat>,
    zone: Option<TimeZone>,
    pub assumed_utc: bool,
    /// A busy log repeats each second many times.
    last_text: Vec<u8>,
    last_time: u64,
}

impl TimeReader {
    pub fn new(format: Option<TimeFormat>, zone: Option<TimeZone>) -> Self {
        Self { format, zone, assumed_utc: false, last_text: Vec::new(), last_time: 0 }
    }

    pub fn read(&mut self, text: &[u8]) -> Result<u64, String> {
        let text = text.trim_ascii();
        if text.is_empty() {
            return Err("the time is empty".into());
        }
        if text != self.last_text {
            self.last_time = self.parse(text).map_err(|fault| self.explain(fault, text))?;
            text.clone_into(&mut self.last_text);
        }
        Ok(self.last_time)
    }

    fn explain(&self, fault: Fault, text: &[u8]) -> String {
        let problem = match fault {
            Fault::Unreadable if self.format.is_some() => "does not match --time-format",
            Fault::Unreadable => {
                "is not Unix seconds, RFC 3339 or like `01/Aug/1995:02:00:00 -0400`; \
                 --time-format reads other forms"
            }
            Fault::OutOfRange if text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.')) => {
                "is after the year 2262; for a smaller unit, pass --time-format unix-ms, unix-us \
                 or unix-ns"
            }
            Fault::OutOfRange => "is outside the years 1970 to 2262",
            Fault::Rounded => "has lost its last digits; export it as a plain number",
        };
        format!("the time {} {problem}", quoted(text))
    }

    fn parse(&mut self, text: &[u8]) -> Result<u64, Fault> {
        let (civil, offset) = match &self.format {
            Some(TimeFormat::Unix(power)) => return unix(text, *power),
            Some(TimeFormat::Pattern(pattern)) => by_pattern(pattern, text),
            None => match unix(text, 9) {
                Err(Fault::Unreadable) => usual_date(text),
                number => return number,
            },
        }
        .ok_or(Fault::Unreadable)?;
        let instant = match (offset, &self.zone) {
            (Some(offset), _) => offset.to_timestamp(civil),
            (None, Some(zone)) => zone.to_timestamp(civil),
            (None, None) => {
                self.assumed_utc = true;
                Offset::UTC.to_timestamp(civil)
            }
        };
        in_range(instant.ok().map(Timestamp::as_nanosecond).and_then(|time| time.try_into().ok()))
    }
}

fn in_range(time: Option<u64>) -> Result<u64, Fault> {
    time.filter(|&time| time <= END_OF_TIME).ok_or(Fault::OutOfRange)
}

fn unix(text: &[u8], power: u8) -> Result<u64, Fault> {
    let number = Decimal::parse(text).ok_or(Fault::Unreadable)?;
    // A spreadsheet saves a whole day's times as `1.7E+09`.
    if number.is_rounded() { Err(Fault::Rounded) } else { in_range(number.scaled(power)) }
}

fn usual_date(text: &[u8]) -> Option<(DateTime, Option<Offset>)> {
    let text = text.strip_prefix(b"[").and_then(|text| text.strip_suffix(b"]")).unwrap_or(text);
    match text.iter().take(5).position(|&byte| byte == b'/') {
        Some(4) => return by_pattern(YEAR_FIRST_PATTERN, text),
        Some(_) => return LOG_PATTERNS.iter().find_map(|pattern| by_pattern(pattern, text)),
        None => {}
    }
    // Databases write ` UTC` or ` +0200` where RFC 3339 has no space.
    rfc_3339(text).or_else(|| match text.split_at(memchr::memrchr(b' ', text)?) {
        (civil, b" UTC" | b" GMT") => rfc_3339(&[civil, b"Z"].concat()),
        (civil, offset) => rfc_3339(&[civil, &offset[1..]].concat()),
    })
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
