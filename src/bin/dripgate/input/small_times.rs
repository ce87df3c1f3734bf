//! Notices a file whose times are all small whole numbers. Such times count from the start of a
//! trace, and nothing in the file tells their unit.

use super::flaws::Fault;
use super::time::SECOND;

/// The start of 1990, which is before any access log.
const EARLIEST_REAL_TIME: u64 = 631_152_000 * SECOND;
/// Times below this can only be seconds, since as milliseconds the whole trace would last under one.
const LEAST_AMBIGUOUS: u64 = 1000 * SECOND;
/// So many times are enough to judge by, without reading to the end of the file.
const ENOUGH_TIMES: u64 = 1000;

#[derive(Default)]
pub struct SmallTimes {
    count: u64,
    largest: u64,
    has_seen_other: bool,
}

impl SmallTimes {
    /// Takes the time that `text` gave when no format was named.
    pub fn add(&mut self, text: &[u8], time: u64) -> Result<(), Fault> {
        self.has_seen_other = self.has_seen_other
            || time >= EARLIEST_REAL_TIME
            || !time.is_multiple_of(SECOND)
            || text.contains(&b':');
        (self.count, self.largest) = (self.count + 1, self.largest.max(time));
        if self.count < ENOUGH_TIMES { Ok(()) } else { self.check() }
    }

    pub fn check(&self) -> Result<(), Fault> {
        if self.has_seen_other || self.largest < LEAST_AMBIGUOUS {
            return Ok(());
        }
        Err(Fault::Fatal(format!(
            "the times are small whole numbers such as {}, so their unit is ambiguous; pass \
             --time-format unix for seconds, or unix-ms, unix-us or unix-ns; if the date or the \
             real time is in another field, name that with --date or --time",
            self.largest / SECOND
        )))
    }
}
