//! What was wrong with the input without being fatal.

use serde::Serialize;

const LINES_NAMED: usize = 5;

#[derive(Default)]
pub struct Flaws {
    pub skipped: Flawed,
    pub late: Flawed,
    /// The furthest that a request outside the window was behind, in nanoseconds.
    pub latest_by: u64,
    /// Whether any request was late only because the reorder buffer was full.
    pub reorder_overflowed: bool,
    /// Whether any time named no zone, and none was given.
    pub assumed_utc: bool,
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
