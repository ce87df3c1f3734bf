//! What was wrong with the input, and what had to be assumed about it.

use std::io;

use serde::Serialize;

use super::reorder::Disorder;

const LINES_NAMED: usize = 5;
const SERVICES_NAMED: usize = 5;

/// Why a line gave no request.
pub enum Fault {
    Skip(Clue, String),
    /// The rest of the file would fare no better.
    Fatal(String),
}

/// How much a skipped line says about the file as a whole, least first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Clue {
    Preamble,
    /// It has this many cells that could be names, none of them wanted.
    MaybeHeader(usize),
    NearlyHeader,
    /// It is not in the file's format.
    Broken,
    /// It has this many fields, but not all that are wanted. Requests have the most.
    Missing(usize),
    BadValue,
}

impl Fault {
    pub fn broken(reason: impl Into<String>) -> Self {
        Self::Skip(Clue::Broken, reason.into())
    }

    pub fn unreadable(error: &io::Error) -> Self {
        use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
        Self::Fatal(match error.kind() {
            InvalidData | InvalidInput | UnexpectedEof => {
                format!("the gzip data is damaged or cut short: {error}")
            }
            _ => error.to_string(),
        })
    }
}

impl From<String> for Fault {
    fn from(reason: String) -> Self {
        Self::Skip(Clue::BadValue, reason)
    }
}

#[derive(Default)]
pub struct Flaws {
    pub skipped: Flawed,
    pub late: Flawed,
    pub disorder: Disorder,
    pub notes: Notes,
}

/// What may make requests that were read mean something other than they seem to.
#[derive(Default)]
pub struct Notes {
    /// Some time named no zone, and none was given.
    pub assumed_utc: bool,
    /// Some time beside a date was a number as small as a time of day.
    pub unused_date: bool,
    /// Another field that holds a time, beside a `time` that was as small as a duration.
    pub unused_time: Option<String>,
    /// Some duration had no unit, and none was given.
    pub assumed_seconds: bool,
    /// A field that `--duration` could name.
    pub unused_duration: Option<String>,
    /// A time field from which `--duration` was not subtracted.
    pub already_start: Option<String>,
    /// Keys that were the first of a list of addresses.
    pub forwarded: u64,
    /// Lines that had another address before their client's.
    pub several_addresses: u64,
    /// Requests whose client was `-`.
    pub without_client: u64,
    /// Under `--no-key`, whether any line named a client, and how many did not.
    pub had_client: bool,
    pub lacked_client: u64,
    /// The first few of Compose's services that logged a request.
    pub services: Vec<Vec<u8>>,
}

impl Notes {
    pub fn add_service(&mut self, name: &[u8]) {
        if self.services.len() < SERVICES_NAMED && !self.services.iter().any(|seen| seen == name) {
            self.services.push(name.into());
        }
    }
}

/// A count of lines, and the first few.
#[derive(Default, Serialize)]
pub struct Flawed {
    pub count: u64,
    pub first: Vec<FlawedLine>,
}

#[derive(Serialize)]
pub struct FlawedLine {
    pub file: String,
    pub line: u64,
    pub reason: String,
}

impl Flawed {
    pub fn add(&mut self, file: &str, line: u64, reason: impl FnOnce() -> String) {
        self.count += 1;
        if self.first.len() < LINES_NAMED {
            self.first.push(FlawedLine { file: file.into(), line, reason: reason() });
        }
    }
}
