//! Where a table's arrays come from.

use super::array::{Array, Atomics};

/// The source of one table's arrays.
#[derive(Clone, Default)]
pub(crate) enum Memory {
    #[default]
    Heap,
    /// A shared file, and the table's index there.
    #[cfg(feature = "shared")]
    File { file: std::sync::Arc<super::file::SharedFile>, table: usize },
}

impl Memory {
    /// The table's array of this `number`, which starts as zeros. `None` if there is no memory.
    pub(super) fn array<T: Atomics + Default>(
        &self,
        _number: usize,
        len: usize,
    ) -> Option<Array<T>> {
        match self {
            Self::Heap => Array::zeroed(len),
            #[cfg(feature = "shared")]
            Self::File { file, table } => file.array((*table, _number), len),
        }
    }

    /// Touching a file's pages would only have them written to the disk.
    pub(super) fn is_heap(&self) -> bool {
        matches!(self, Self::Heap)
    }

    /// Called once for each level that the table starts to grow into.
    pub(super) fn note_growth(&self) {
        #[cfg(feature = "shared")]
        if let Self::File { file, .. } = self {
            file.flush_growth();
        }
    }
}
