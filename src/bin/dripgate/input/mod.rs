//! Turns log files into one stream of requests in time order.

mod ahead;
mod clf;
mod decimal;
mod fields;
mod flaws;
mod jsonl;
mod lines;
mod log;
mod merge;
mod parser;
mod reorder;
mod source;
mod table;
mod time;

use crate::clients::ClientId;
pub use ahead::Requests;
pub use flaws::{Flawed, Flaws};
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
