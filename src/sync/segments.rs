//! An array that grows without moving its items, so that readers need no lock.

use once_cell::race::OnceBox;

/// The items of the first segment. Each later segment is as long as all before it, plus this.
const FIRST: usize = 2;
const SEGMENTS: usize = 24;

pub(crate) struct Segments<T>([OnceBox<Box<[T]>>; SEGMENTS]);

impl<T> Default for Segments<T> {
    fn default() -> Self {
        Self([const { OnceBox::new() }; SEGMENTS])
    }
}

#[inline(always)]
fn locate(index: u32) -> (usize, usize) {
    let position = index as usize + FIRST;
    let magnitude = position.ilog2();
    ((magnitude - FIRST.ilog2()) as usize, position - (1 << magnitude))
}

impl<T: Default> Segments<T> {
    /// `None` if its segment has not been allocated.
    #[inline(always)]
    pub(crate) fn get(&self, index: u32) -> Option<&T> {
        let (segment, offset) = locate(index);
        self.0.get(segment)?.get()?.get(offset)
    }

    /// `None` past 33 million items.
    pub(crate) fn get_or_allocate(&self, index: u32) -> Option<&T> {
        let (segment, offset) = locate(index);
        let items = || Box::new((0..FIRST << segment).map(|_| T::default()).collect());
        self.0.get(segment)?.get_or_init(items).get(offset)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(OnceBox::get).flat_map(|segment| segment.iter())
    }

    pub(crate) fn bytes(&self) -> usize {
        self.iter().count() * size_of::<T>()
    }
}
