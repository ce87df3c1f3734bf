//! Puts slightly disordered requests back in time order, in bounded memory.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::{Request, SECOND};

/// A line this far ahead of the window may have a wrong date, which must not make all the lines
/// after it late. It moves the window only once the next line agrees.
const LEAP: u64 = 3600 * SECOND;

pub struct Late {
    /// Nanoseconds behind the newest request.
    pub by: u64,
    /// The window would have held it, but the buffer was full.
    pub overflowed: bool,
}

pub struct Reorder {
    window: u64,
    limit: usize,
    /// Requests that came in order, which spares them the heap.
    in_order: VecDeque<Request>,
    stragglers: BinaryHeap<Reverse<Request>>,
    newest: u64,
    leap: Option<u64>,
    released: u64,
}

impl Reorder {
    pub fn new(window: u64, limit: usize) -> Self {
        let (in_order, stragglers) = Default::default();
        Self { window, limit, in_order, stragglers, newest: 0, leap: None, released: 0 }
    }

    pub fn push(&mut self, request: Request) -> Option<Late> {
        let time = request.time;
        if self.in_order.back().is_none_or(|last| last.time <= time) {
            self.in_order.push_back(request);
        } else {
            self.stragglers.push(Reverse(request));
        }

        let reach = self.window.saturating_add(LEAP);
        if let Some(leap) = self.leap.take().filter(|leap| leap.saturating_sub(time) <= reach) {
            self.newest = leap;
        }
        if time.saturating_sub(self.newest) > reach {
            self.leap = Some(time);
        } else {
            self.newest = self.newest.max(time);
        }

        let by = self.newest.max(self.released).saturating_sub(time);
        (by > self.window || time < self.released)
            .then_some(Late { by, overflowed: by <= self.window })
    }

    /// The earliest request, if nothing within the window can still come before it.
    pub fn pop_due(&mut self) -> Option<Request> {
        let is_full = self.in_order.len() + self.stragglers.len() > self.limit;
        self.pop_until(if is_full { u64::MAX } else { self.newest.checked_sub(self.window)? })
    }

    /// The earliest request, for when no more will come.
    pub fn pop(&mut self) -> Option<Request> {
        self.pop_until(u64::MAX)
    }

    fn pop_until(&mut self, time: u64) -> Option<Request> {
        let straggler = self.stragglers.peek().map(|Reverse(request)| request);
        let request = match (self.in_order.front(), straggler) {
            (Some(first), _) if straggler.is_none_or(|other| first < other) => {
                (first.time <= time).then(|| self.in_order.pop_front())??
            }
            (_, first) => (first?.time <= time).then(|| self.stragglers.pop())??.0,
        };
        // The clock never runs back, so a late request is decided at the time it has reached.
        self.released = self.released.max(request.time);
        Some(Request { time: self.released, ..request })
    }
}
