//! A queue of fixed capacity. Unlike `VecDeque`, it drops any number from its front in one step.

pub(super) struct Ring<T> {
    slots: Vec<T>,
    head: usize,
    len: usize,
}

impl<T: Copy + Default> Ring<T> {
    pub(super) const fn new() -> Self {
        Self { slots: Vec::new(), head: 0, len: 0 }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Where item `index` lies, for an index up to the capacity.
    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        let place = self.head.wrapping_add(index);
        place.min(place.wrapping_sub(self.capacity()))
    }

    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> Option<T> {
        (index < self.len).then(|| self.slots.get(self.place(index)).copied())?
    }

    /// Does nothing past the end.
    #[inline(always)]
    pub(super) fn set(&mut self, index: usize, item: T) {
        let place = self.place(index);
        if let Some(slot) = self.slots.get_mut(place).filter(|_| index < self.len) {
            *slot = item;
        }
    }

    /// The caller makes room first.
    #[inline(always)]
    pub(super) fn push(&mut self, item: T) {
        debug_assert!(self.len < self.capacity());
        self.len += 1;
        self.set(self.len - 1, item);
    }

    #[inline(always)]
    pub(super) fn drop_front(&mut self, count: usize) {
        let count = count.min(self.len);
        (self.head, self.len) = (self.place(count), self.len - count);
    }

    #[inline(always)]
    pub(super) fn drop_back(&mut self) {
        self.len = self.len.saturating_sub(1);
    }

    /// Moves to memory for `capacity` items, which is at least the length. False if there is none.
    pub(super) fn resize(&mut self, capacity: usize) -> bool {
        let mut slots = Vec::new();
        let is_granted = slots.try_reserve_exact(capacity).is_ok();
        if is_granted {
            slots.extend((0..capacity).map(|index| self.get(index).unwrap_or_default()));
            (self.slots, self.head) = (slots, 0);
        }
        is_granted
    }
}
