//! An array that grows without moving its items, so that readers need no lock.

use once_cell::race::OnceBox;

/// The items of the first segment. Each later segment is as long as all before it, plus this.
const FIRST: usize = 2;
const SEGMENTS: usize = 24;

/// The first `NEAR` items are in the value itself, which spares their readers two loads.
pub(crate) struct Segments<T, const NEAR: usize = 0> {
    near: [T; NEAR],
    far: [OnceBox<Box<[T]>>; SEGMENTS],
}

impl<T: Default, const NEAR: usize> Default for Segments<T, NEAR> {
    fn default() -> Self {
        Self { near: std::array::from_fn(|_| T::default()), far: Default::default() }
    }
}

#[inline(always)]
fn locate(index: u32) -> (usize, usize) {
    let position = index as usize + FIRST;
    let magnitude = position.ilog2();
    ((magnitude - FIRST.ilog2()) as usize, position - (1 << magnitude))
}

impl<T: Default, const NEAR: usize> Segments<T, NEAR> {
    /// `None` if its segment has not been allocated.
    #[inline(always)]
    pub(crate) fn get(&self, index: u32) -> Option<&T> {
        let Some(far) = index.checked_sub(NEAR as u32) else {
            return self.near.get(index as usize);
        };
        let (segment, offset) = locate(far);
        self.far.get(segment)?.get()?.get(offset)
    }

    /// `None` past 33 million items.
    pub(crate) fn get_or_allocate(&self, index: u32) -> Option<&T> {
        let Some(far) = index.checked_sub(NEAR as u32) else { return self.get(index) };
        let (segment, offset) = locate(far);
        let items = || Box::new((0..FIRST << segment).map(|_| T::default()).collect());
        self.far.get(segment)?.get_or_init(items).get(offset)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        let far = self.far.iter().filter_map(OnceBox::get).flat_map(|segment| segment.iter());
        self.near.iter().chain(far)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.iter().count() * size_of::<T>()
    }
}
