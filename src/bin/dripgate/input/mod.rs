//! Turns log files into one stream of requests in time order.
//!
//! `lines` splits a `source`. The `parser` takes off what a `container` or a `prefix` put around a
//! line, has its `format` pick out the wanted `fields`, and reads their `values`. A `log` then puts
//! its requests in order, and `merge` joins the logs.

mod ahead;
mod container;
mod cost;
mod decimal;
mod duration;
mod fields;
mod flaws;
mod format;
mod items;
mod key;
mod lines;
mod log;
mod merge;
mod parser;
mod prefix;
mod reorder;
mod small_times;
mod source;
mod time;
mod values;

use crate::clients::ClientId;
pub use ahead::Requests;
pub use cost::CostSum;
pub use flaws::{Flawed, Flaws, Notes};
pub use time::{SECOND, TimeFormat, nanos};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    /// Nanoseconds since the Unix epoch.
    pub time: u64,
    /// Second in the order, so that requests of one instant keep their order in the file.
    line: u64,
    pub client: ClientId,
    pub cost: u64,
}

/// The first word, and what follows it.
fn word(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_start();
    text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()))
}

/// The first quote that no backslash escapes.
fn closing_quote(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr::memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some(at);
        }
        at += 2;
    }
}

fn is_digits(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(u8::is_ascii_digit)
}

/// What comes before a final `:port`.
fn without_port(text: &[u8]) -> Option<&[u8]> {
    let colon = text.iter().rposition(|&byte| byte == b':')?;
    is_digits(&text[colon + 1..]).then_some(&text[..colon])
}
