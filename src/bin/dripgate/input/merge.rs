//! Merges the files by time, so that rotated logs can be named in any order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::log::Log;
use super::source::Source;
use super::{Flaws, Request};
use crate::args::ReplayArgs;
use crate::clients::Clients;

#[derive(Default)]
pub struct Merge {
    /// A log is dropped, and its buffers with it, when it ends.
    logs: Vec<Option<Log>>,
    /// The next request of each log, as (time, index of the log, request).
    heads: BinaryHeap<Reverse<(u64, usize, Request)>>,
    pub clients: Clients,
    pub flaws: Flaws,
}

impl Merge {
    /// Reads up to each file's first request, so that an unreadable file fails at once.
    pub fn new(sources: Vec<Source>, args: &ReplayArgs) -> Result<Self, String> {
        let mut merge = Self::default();
        for source in sources {
            let mut log = Log::new(source, args)?;
            if let Some(head) = log.next(&mut merge.clients, &mut merge.flaws)? {
                merge.heads.push(Reverse((head.time, merge.logs.len(), head)));
                merge.logs.push(Some(log));
            }
        }
        Ok(merge)
    }

    /// The next request, which is never earlier than the one before.
    pub fn next(&mut self) -> Result<Option<Request>, String> {
        let Some(mut head) = self.heads.peek_mut() else { return Ok(None) };
        let Reverse((_, index, request)) = *head;
        let log = self.logs[index].as_mut();
        match log.map_or(Ok(None), |log| log.next(&mut self.clients, &mut self.flaws))? {
            Some(next) => *head = Reverse((next.time, index, next)),
            None => {
                PeekMut::pop(head);
                self.logs[index] = None;
            }
        }
        Ok(Some(request))
    }
}
