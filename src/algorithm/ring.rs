//! A log's entries: a queue of fixed capacity that drops any number from its front in one step, and
//! lowers the totals of any number at its back in logarithmic time.

/// Up to this many totals are lowered one by one.
const FEW: usize = 32;

#[derive(Clone, Copy, Default)]
pub(super) struct LogEntry {
    pub time: u64,
    /// The cost of this entry and all before it. It wraps; only differences mean anything.
    pub total: u64,
}

#[derive(Default)]
pub(super) struct Ring {
    slots: Box<[LogEntry]>,
    head: u32,
    len: u32,
    /// A Fenwick tree whose prefix sums are to be taken off the slots' totals. There is none until a
    /// refund reaches far back.
    #[allow(clippy::box_collection, reason = "a million logs each have this field")]
    lowered: Option<Box<Vec<u64>>>,
}

impl Ring {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.slots) + self.lowered.as_ref().map_or(0, |tree| size_of_val(&tree[..]))
    }

    /// Where item `index` lies, for an index up to the capacity.
    #[inline]
    fn place(&self, index: usize) -> usize {
        let place = (self.head as usize).wrapping_add(index);
        place.min(place.wrapping_sub(self.capacity()))
    }

    #[inline(always)]
    fn lowered_at(&self, place: usize) -> u64 {
        #[cold]
        fn prefix_sum(tree: &[u64], place: usize) -> u64 {
            let nodes =
                std::iter::successors(Some(place), |node| (node & (node + 1)).checked_sub(1));
            nodes.filter_map(|node| tree.get(node)).fold(0, |sum, part| sum.wrapping_add(*part))
        }
        self.lowered.as_ref().map_or(0, |tree| prefix_sum(tree, place))
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<LogEntry> {
        let place = (index < self.len()).then(|| self.place(index))?;
        let LogEntry { time, total } = *self.slots.get(place)?;
        Some(LogEntry { time, total: total.wrapping_sub(self.lowered_at(place)) })
    }

    /// Does nothing past the end.
    #[inline(always)]
    pub(super) fn set(&mut self, index: usize, LogEntry { time, total }: LogEntry) {
        let place = self.place(index);
        let total = total.wrapping_add(self.lowered_at(place));
        if let Some(slot) = self.slots.get_mut(place).filter(|_| index < self.len as usize) {
            *slot = LogEntry { time, total };
        }
    }

    /// The caller makes room first.
    #[inline]
    pub(super) fn push(&mut self, entry: LogEntry) {
        debug_assert!(self.len() < self.capacity());
        self.len += 1;
        self.set(self.len() - 1, entry);
    }

    /// Lowers the totals from item `index` on.
    pub(super) fn lower_from(&mut self, index: usize, amount: u64) {
        if self.len() - index <= FEW {
            for index in index..self.len() {
                let place = self.place(index);
                self.slots[place].total = self.slots[place].total.wrapping_sub(amount);
            }
            return;
        }
        let (place, head, capacity) = (self.place(index), self.head as usize, self.capacity());
        let tree = self.lowered.get_or_insert_with(|| Box::new(vec![0; capacity]));
        let mut lower_from_place = |mut node: usize, amount: u64| {
            while let Some(part) = tree.get_mut(node) {
                (*part, node) = (part.wrapping_add(amount), node | (node + 1));
            }
        };
        // Round the ring as far as the head. Unused slots do not matter, since `set` allows for it.
        lower_from_place(place, amount);
        lower_from_place(head, amount.wrapping_neg());
        if place >= head {
            lower_from_place(0, amount);
        }
    }

    #[inline]
    pub(super) fn drop_front(&mut self, count: usize) {
        let count = count.min(self.len());
        (self.head, self.len) = (self.place(count) as u32, self.len - count as u32);
    }

    #[inline]
    pub(super) fn drop_back(&mut self, count: usize) {
        self.len = self.len().saturating_sub(count) as u32;
    }

    /// Moves to memory for `capacity` items, which is at least the length. False if there is none.
    pub(super) fn resize(&mut self, capacity: usize) -> bool {
        let mut slots = Vec::new();
        let is_granted =
            u32::try_from(capacity).is_ok() && slots.try_reserve_exact(capacity).is_ok();
        if is_granted {
            slots.extend((0..capacity).map(|index| self.get(index).unwrap_or_default()));
            *self = Self { slots: slots.into(), len: self.len, ..Self::default() };
        }
        is_granted
    }
}
