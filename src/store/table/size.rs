//! How large a table is, at first and after each growth.

use super::slot::{LINE_SLOTS, TAG_KEY_BITS};

/// Models and fuzzers get one shard, so that a few keys fill it.
const IS_SMALL: bool = cfg!(any(dripgate_loom, fuzzing));
/// A key's shard follows from these bits, so its slot need not hold them.
const SHARD_BITS: u32 = if IS_SMALL { 0 } else { 5 };
/// The bits of a key that count.
pub(crate) const KEY_MASK: u64 = (1 << (TAG_KEY_BITS + SHARD_BITS)) - 1;
/// The bits that count in a [`Size::few_keys`] table.
pub(crate) const SHORT_KEY_MASK: u64 = (1 << TAG_KEY_BITS) - 1;

/// A row is one bucket of each shard. This many keys fill 49% of it, at 33.3 bytes each.
const KEYS_PER_ROW: usize = 125;
/// Rows that keep the fullest shard of a small table from overflowing.
const SPARE_ROWS: usize = 2;
/// With the smaller arrays before it, a table of this many rows stays under 256 MiB.
const MOST_ROWS: usize = 31_000;
/// The keys that always fit in such a table.
const MOST_GROWN_KEYS: usize = 5_000_000;
/// 140 GB. Anything larger is a mistake that an overcommitting kernel might grant.
pub(super) const MOST_KEYS: usize = u32::MAX as usize;
/// The arrays that a table can have had.
pub(super) const LEVELS: usize = if cfg!(dripgate_loom) { 3 } else { 16 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size {
    pub(super) shard_bits: u32,
    /// `None` if it grows.
    pub max_keys: Option<usize>,
}

impl Size {
    pub(crate) fn new(max_keys: Option<usize>) -> Self {
        Self { shard_bits: SHARD_BITS, max_keys }
    }

    /// It starts with one bucket and grows. Only 51 bits of a key count.
    pub(crate) fn few_keys() -> Self {
        Self { shard_bits: 0, max_keys: None }
    }

    pub(crate) fn is_for_few_keys(&self) -> bool {
        *self == Self::few_keys()
    }

    /// The keys that always fit.
    pub(crate) fn capacity(&self) -> usize {
        self.max_keys.unwrap_or(MOST_GROWN_KEYS)
    }

    /// The buckets in each shard of a level. `None` if the table does not grow that far.
    #[inline]
    pub(super) fn rows(&self, level: usize) -> Option<usize> {
        let Some(keys) = self.max_keys else {
            return (level < LEVELS).then(|| MOST_ROWS.min(1 << level));
        };
        let all_in_one_shard = keys.div_ceil(2 * LINE_SLOTS);
        let rows = match IS_SMALL {
            true => 2 * all_in_one_shard,
            false => all_in_one_shard.min(keys.div_ceil(KEYS_PER_ROW) + SPARE_ROWS),
        };
        (level == 0 && keys <= MOST_KEYS).then_some(rows)
    }

    /// A power of two, and enough that running threads seldom count on one cache line.
    pub(super) fn counter_shards(&self) -> usize {
        match self.max_keys {
            _ if self.shard_bits == 0 => 1,
            Some(keys) => 1 << (keys / 1024).clamp(2, 256).ilog2(),
            None => 8,
        }
    }
}
