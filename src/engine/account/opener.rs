//! Which call a from-first window would open at, if the one that opened it were refunded.

use std::collections::BTreeMap;

use crate::algorithm::ledger::Serial;

/// It knows a window only while the call that opened it can still be refunded.
#[derive(Default)]
pub(super) struct Opener {
    receipt: Option<Serial>,
    /// The time of each later call in the window that has an open receipt.
    open: BTreeMap<Serial, u64>,
    /// The time of the first later call that can no longer be refunded.
    kept: Option<u64>,
}

impl Opener {
    /// Notes a call at `time`, which `opens` the window or else joins it.
    pub(super) fn charged(&mut self, receipt: Option<Serial>, time: u64, opens: bool) {
        if opens {
            *self = Self { receipt, ..Self::default() };
        } else if self.receipt.is_some() && self.kept.is_none() {
            match receipt {
                Some(serial) => _ = self.open.insert(serial, time),
                None => self.kept = Some(time),
            }
        }
    }

    /// Notes that a receipt has closed, and some of its cost stays.
    pub(super) fn kept(&mut self, serial: Serial) {
        if self.receipt == Some(serial) {
            *self = Self::default();
        } else if let Some(time) = self.open.remove(&serial) {
            self.kept = Some(self.kept.map_or(time, |kept| kept.min(time)));
        }
    }

    /// Notes that a call has been refunded whole. Returns the time to which the window moves, if any.
    pub(super) fn refunded(&mut self, serial: Serial) -> Option<u64> {
        if self.receipt != Some(serial) {
            self.open.remove(&serial);
            return None;
        }
        let is_first = |(_, time): &(Serial, u64)| self.kept.is_none_or(|kept| *time < kept);
        let Some((next, time)) = self.open.pop_first().filter(is_first) else {
            return std::mem::take(self).kept;
        };
        self.receipt = Some(next);
        Some(time)
    }
}
