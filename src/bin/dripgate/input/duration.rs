//! Reads how long a request took.

use super::Notes;
use super::decimal::Decimal;
use super::fields::same_name;
use crate::args::Unit;
use crate::escape::quoted;

/// `s` is last, since the others end in it.
const SYMBOLS: [(&str, Unit); 5] =
    [("ms", Unit::Ms), ("us", Unit::Us), ("µs", Unit::Us), ("ns", Unit::Ns), ("s", Unit::S)];

/// The nanoseconds in `text`, from the field called `name`.
pub fn read(text: &[u8], name: &str, unit: Option<Unit>, notes: &mut Notes) -> Result<u64, String> {
    let text = text.trim_ascii();
    // How servers log a request that they never finished.
    if matches!(text, b"-" | b"-1") {
        return Ok(0);
    } else if text.is_empty() {
        return Err(format!("it has no duration in `{name}`"));
    }
    let written = SYMBOLS.iter().find_map(|&(symbol, unit)| {
        Some((text.strip_suffix(symbol.as_bytes())?.trim_ascii(), unit))
    });
    let (number, unit) = written.unwrap_or_else(|| {
        let unit = unit.or_else(|| unit_of(name, text));
        notes.assumed_seconds |= unit.is_none();
        (text, unit.unwrap_or(Unit::S))
    });
    let power = match unit {
        Unit::S => 9,
        Unit::Ms => 6,
        Unit::Us => 3,
        Unit::Ns => 0,
    };
    Decimal::parse(number).and_then(|number| number.scaled(power)).ok_or_else(|| {
        format!("the duration {} is not a number such as `0.25` or `250ms`", quoted(text))
    })
}

fn unit_of(name: &str, text: &[u8]) -> Option<Unit> {
    if same_name(name.as_bytes(), b"request_time") {
        return Some(Unit::S);
    }
    // IIS writes whole milliseconds, and CloudFront seconds with a fraction.
    if same_name(name.as_bytes(), b"time_taken") {
        return Some(if text.contains(&b'.') { Unit::S } else { Unit::Ms });
    }
    let (_, last) = name.trim_end_matches(')').rsplit_once(['_', '-', ' ', '('])?;
    SYMBOLS.iter().find(|(symbol, _)| symbol.eq_ignore_ascii_case(last)).map(|&(_, unit)| unit)
}
