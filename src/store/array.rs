//! An array of atomics, on the heap or in a mapped file.

pub(crate) use imp::Array;

use crate::sync::AtomicU64;

/// A type that is nothing but atomic integers.
///
/// # Safety
///
/// Every pattern of bits is a value of the type, which needs no drop and is aligned to at most
/// [`ALIGNMENT`]. Its default is all zeros.
pub(crate) unsafe trait Atomics: Sync {}

// SAFETY: it is one atomic integer.
unsafe impl Atomics for AtomicU64 {}

/// Two cache lines, which processors fetch together.
#[cfg(not(dripgate_loom))]
pub(crate) const ALIGNMENT: usize = 128;

#[cfg(not(dripgate_loom))]
mod imp {
    use std::alloc::{self, Layout};
    use std::ops::Deref;
    use std::ptr::NonNull;

    use super::{ALIGNMENT, Atomics};
    use crate::sync::hint::{self, HUGE_PAGE};

    /// The smallest page of any system.
    const PAGE: usize = 4096;

    pub(crate) struct Array<T> {
        items: NonNull<[T]>,
        _backing: Backing,
    }

    enum Backing {
        Heap(NonNull<u8>, Layout),
        #[cfg(feature = "shared")]
        File(memmap2::MmapRaw),
    }

    // SAFETY: it owns its memory as a `Box` does, and lends only shared references to atomics.
    unsafe impl<T: Atomics> Send for Array<T> {}
    // SAFETY: as for `Send`.
    unsafe impl<T: Atomics> Sync for Array<T> {}

    impl<T: Atomics> Array<T> {
        /// A large array costs nothing until its pages are touched, so no call pays for all of it.
        pub(in crate::store) fn zeroed(len: usize) -> Option<Self> {
            let size = len.checked_mul(size_of::<T>())?;
            if (HUGE_PAGE..=4 * HUGE_PAGE).contains(&size) {
                return Self::on_huge_pages(len, size);
            }
            // Aligned by hand: asked for this alignment, the system's allocator writes every byte.
            let bytes = size.checked_add(ALIGNMENT)?;
            let layout = Layout::from_size_align(bytes, 1).ok()?;
            // SAFETY: the layout is not empty.
            let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
            // SAFETY: the allocation has `ALIGNMENT` bytes to spare.
            let first = unsafe { start.add(start.addr().get().wrapping_neg() % ALIGNMENT) };
            let items = NonNull::slice_from_raw_parts(first.cast(), len);
            let array = Self { items, _backing: Backing::Heap(start, layout) };
            hint::advise_huge_pages(first.as_ptr(), size);
            Some(array)
        }

        /// Unaligned, an array of a few huge pages would have few of them whole, or none.
        fn on_huge_pages(len: usize, size: usize) -> Option<Self> {
            let layout = Layout::from_size_align(size, HUGE_PAGE).ok()?;
            // SAFETY: the layout is not empty.
            let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
            hint::advise_huge_pages(start.as_ptr(), size);
            // SAFETY: the allocation has `size` bytes.
            unsafe { start.write_bytes(0, size) };
            let items = NonNull::slice_from_raw_parts(start.cast(), len);
            Some(Self { items, _backing: Backing::Heap(start, layout) })
        }

        /// As many items as `map` holds. `None` if it is not aligned for them.
        #[cfg(feature = "shared")]
        pub(in crate::store) fn mapped(map: memmap2::MmapRaw) -> Option<Self> {
            let first = NonNull::new(map.as_mut_ptr().cast::<T>()).filter(|it| it.is_aligned())?;
            let items = NonNull::slice_from_raw_parts(first, map.len() / size_of::<T>());
            Some(Self { items, _backing: Backing::File(map) })
        }

        /// Waits until a mapped array is on the disk.
        #[cfg(feature = "shared")]
        pub(in crate::store) fn flush(&self) -> std::io::Result<()> {
            if let Backing::File(map) = &self._backing { map.flush() } else { Ok(()) }
        }

        /// An item from each page, the last included.
        pub(crate) fn pages(&self) -> impl Iterator<Item = &T> {
            self.iter().step_by(PAGE / size_of::<T>()).chain(self.last())
        }
    }

    impl<T> Deref for Array<T> {
        type Target = [T];

        #[inline]
        fn deref(&self) -> &[T] {
            // SAFETY: the backing keeps the aligned memory alive, and any bits are a `T`.
            unsafe { self.items.as_ref() }
        }
    }

    impl Drop for Backing {
        fn drop(&mut self) {
            match *self {
                // SAFETY: it was allocated with this layout.
                Self::Heap(start, layout) => unsafe { alloc::dealloc(start.as_ptr(), layout) },
                #[cfg(feature = "shared")]
                Self::File(_) => {}
            }
        }
    }
}

/// loom's atomics have to be constructed.
#[cfg(dripgate_loom)]
mod imp {
    pub(crate) struct Array<T>(Box<[T]>);

    impl<T: super::Atomics + Default> Array<T> {
        pub(in crate::store) fn zeroed(len: usize) -> Option<Self> {
            Some(Self((0..len).map(|_| T::default()).collect()))
        }

        pub(crate) fn pages(&self) -> impl Iterator<Item = &T> {
            std::iter::empty()
        }
    }

    impl<T> std::ops::Deref for Array<T> {
        type Target = [T];

        fn deref(&self) -> &[T] {
            &self.0
        }
    }
}
