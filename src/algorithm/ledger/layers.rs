//! A key's debt as a stack, which says how much of each charge can still come back.
//!
//! Without a charge, the debt would have been lower until it first touched zero. So a refund is
//! worth at most the lowest debt since the charge. Stack the charges and let refill and credits take
//! from the top: what is left at and below a charge's layer is exactly that lowest debt.

use super::small_map::SmallMap;

/// Numbers a key's layers from the bottom up.
pub(crate) type Serial = u64;

/// Amounts are units. Every operation is logarithmic, amortised.
#[derive(Default)]
pub(crate) struct Layers {
    /// The layers that are not empty. Each is an open receipt's, with the debt beneath it that no
    /// earlier one can reach.
    amounts: SmallMap<i128>,
    open: SmallMap<()>,
    /// The debt above them all, which joins the next layer.
    loose: i128,
    total: i128,
    last_serial: Serial,
}

impl Layers {
    pub(crate) fn total(&self) -> i128 {
        self.total
    }

    /// The most that the last open receipt can get back.
    pub(crate) fn refundable(&self) -> i128 {
        self.total - self.loose
    }

    /// The debt at and below a receipt's layer. This alone takes a pass over the layers.
    pub(crate) fn height(&self, serial: Serial) -> i128 {
        self.amounts.values_down_from(serial).sum()
    }

    /// Whether a receipt can still get all of `units` back.
    #[cfg(feature = "shared")]
    pub(crate) fn owes(&self, serial: Serial, mut units: i128) -> bool {
        self.amounts.values_down_from(serial).any(|amount| {
            units -= amount;
            units <= 0
        })
    }

    pub(crate) fn open_receipts(&self) -> usize {
        self.open.len()
    }

    #[cfg(feature = "shared")]
    pub(crate) fn last_serial(&self) -> Serial {
        self.last_serial
    }

    /// Adds debt that no receipt stands for.
    pub(crate) fn add(&mut self, units: i128) {
        self.loose += units;
        self.total += units;
    }

    /// Adds a receipt's debt. The layer stays until it is [closed](Self::close).
    pub(crate) fn push(&mut self, units: i128) -> Serial {
        self.add(units);
        self.last_serial += 1;
        self.open.insert(self.last_serial, ());
        self.amounts.insert(self.last_serial, std::mem::take(&mut self.loose));
        self.last_serial
    }

    pub(crate) fn refill(&mut self, units: i128) {
        let left = self.take_loose(units);
        self.take(left, |amounts| amounts.at_most(Serial::MAX));
    }

    /// Closes a receipt, and takes off as much of `units` as is still owed for it. Returns that.
    pub(crate) fn refund(&mut self, serial: Serial, units: i128) -> i128 {
        let not_owed = self.take(units, |amounts| amounts.at_most(serial));
        self.close(serial);
        units - not_owed
    }

    /// Follows a count in which the oldest cost expires first.
    pub(crate) fn follow(&mut self, total: i128) {
        match total - self.total {
            added @ 0.. => self.add(added),
            expired => self.remove(-expired),
        }
    }

    /// Puts the lowest `units` out of the open receipts' reach.
    #[cfg(feature = "save")]
    pub(crate) fn keep(&mut self, units: i128) {
        let units = units.min(self.total);
        self.remove(units);
        self.add(units);
    }

    /// Removes debt whose place is not known. Taken from the bottom, it leaves no receipt too much.
    pub(crate) fn remove(&mut self, units: i128) {
        let left = self.take(units, |amounts| amounts.at_least(0));
        self.take_loose(left);
    }

    pub(crate) fn close(&mut self, serial: Serial) {
        self.open.remove(serial);
        let Some(amount) = self.amounts.remove(serial) else { return };
        match self.open.at_least(serial) {
            Some(above) => {
                let merged = amount + self.amounts.remove(above).unwrap_or(0);
                self.amounts.insert(above, merged);
            }
            None => self.loose += amount,
        }
    }

    /// Puts all the debt out of the open receipts' reach.
    pub(crate) fn seal(&mut self) {
        (self.amounts, self.loose) = (SmallMap::default(), self.total);
    }

    /// Moves the top of each layer from height `h` to `restate(h)`, so that no rounding adds up.
    pub(crate) fn restate(&mut self, restate: impl Fn(i128) -> i128) {
        let mut height = 0;
        for amount in self.amounts.values_mut().chain([&mut self.loose]) {
            (*amount, height) = (restate(height + *amount) - restate(height), height + *amount);
        }
        self.total = restate(height) - restate(0);
    }

    /// Returns the units that it did not find.
    fn take_loose(&mut self, units: i128) -> i128 {
        let taken = units.min(self.loose);
        self.add(-taken);
        units - taken
    }

    /// Takes from each layer that `next` names. Returns the units that it did not find.
    fn take(&mut self, mut units: i128, next: impl Fn(&SmallMap<i128>) -> Option<Serial>) -> i128 {
        while units > 0
            && let Some(serial) = next(&self.amounts)
        {
            let amount = self.amounts.remove(serial).unwrap_or(0);
            if amount > units {
                self.amounts.insert(serial, amount - units);
            }
            self.total -= amount.min(units);
            units -= amount.min(units);
        }
        units
    }
}
