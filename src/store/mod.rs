//! Where counts are kept: words in lock-free tables, and sliding logs in locked shards.

#[allow(unsafe_code)]
mod array;
mod blocks;
#[cfg(feature = "shared")]
pub(crate) mod file;
pub(crate) mod log;
pub(crate) mod memory;
#[cfg(feature = "shared")]
mod shared;
pub(crate) mod table;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use crate::error::{Error, ErrorKind};
use crate::sync::Segments;
use crate::trace::TableLabel;
pub(crate) use blocks::Blocks;
use log::LogStore;
use memory::Memory;
use table::{Size, Table};

/// Whose a count is. It is kept with the count, for statistics, saves and eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner {
    /// The tier that last charged it, or [`NO_TIER`]. A limiter's own policy is tier 0.
    pub tier: u32,
    /// Whether no other tier shares the count.
    pub is_separate: bool,
    /// Whether it may evict, and be evicted.
    pub evicts: bool,
}

/// For a policy that comes with the call, or is one key's own.
pub(crate) const NO_TIER: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolSettings {
    pub size: Size,
    pub max_log_entries: Option<usize>,
}

impl PoolSettings {
    pub(crate) fn new(max_keys: Option<usize>) -> Self {
        Self { size: Size::new(max_keys), max_log_entries: None }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        at_least_one("max_keys", self.size.max_keys)?;
        at_least_one("max_log_entries", self.max_log_entries)
    }
}

pub(crate) fn at_least_one(name: &str, size: Option<usize>) -> Result<(), Error> {
    let message = || format!("{name} must be at least 1, such as 100000");
    (size != Some(0)).then_some(()).ok_or_else(|| Error::new(ErrorKind::InvalidConfig, message()))
}

/// Room for keys, which no other pool's newcomers can take. A key that changes tier keeps its slot
/// in the old pool until it has recovered.
pub(crate) struct Pool {
    /// Allocated once a policy needs it.
    table: OnceBox<Table>,
    pub settings: PoolSettings,
    pub label: TableLabel,
    /// Orders the pools of one limiter, and is its index in a shared file.
    precedence: u64,
}

impl Pool {
    pub(crate) fn new(settings: PoolSettings, precedence: u64) -> Self {
        Self { table: OnceBox::new(), settings, label: TableLabel::default(), precedence }
    }

    #[inline]
    pub(crate) fn table(&self) -> Option<&Table> {
        self.table.get()
    }

    #[inline]
    pub(crate) fn table_or_allocate(&self) -> Result<&Table, Error> {
        let allocate = || Table::in_memory(self.settings.size, Memory::Heap, self.precedence);
        self.table.get_or_try_init(|| allocate().map(|it| Box::new(it.labelled(&self.label))))
    }
}

pub(crate) struct Store {
    pub first: Pool,
    /// A tiered limiter's pools, from 1 up.
    others: Option<Box<Segments<OnceBox<Pool>, 8>>>,
    /// The highest index among them. Relaxed: it rises before that pool is published.
    last_pool: AtomicU32,
    /// Allocated by the first call under a sliding log.
    logs: OnceBox<LogStore>,
    #[cfg(feature = "shared")]
    attachment: Option<shared::Attachment>,
}

impl Store {
    pub(crate) fn new(first: Pool, has_several_pools: bool) -> Self {
        Self {
            first,
            others: has_several_pools.then(Box::default),
            last_pool: AtomicU32::new(0),
            logs: OnceBox::new(),
            #[cfg(feature = "shared")]
            attachment: None,
        }
    }

    /// Whether a key can be in another pool than its plan's.
    #[inline]
    pub(crate) fn has_several_pools(&self) -> bool {
        self.others.is_some()
    }

    #[inline]
    pub(crate) fn pool(&self, index: u32) -> &Pool {
        self.other_pool(index).unwrap_or(&self.first)
    }

    #[inline(always)]
    fn other_pool(&self, index: u32) -> Option<&Pool> {
        self.others.as_ref()?.get(index.checked_sub(1)?)?.get()
    }

    /// Each with its index.
    pub(crate) fn pools(&self) -> impl Iterator<Item = (u32, &Pool)> {
        #[cfg(feature = "shared")]
        self.attach_new_tables();
        (0..self.last_pool.load(Relaxed) + 1).filter_map(|index| match index {
            0 => Some((0, &self.first)),
            _ => Some((index, self.other_pool(index)?)),
        })
    }

    /// The index of a pool for a tier: a spare one of its size if there is any. One thread at a time
    /// may call this.
    #[cfg(feature = "tiers")]
    pub(crate) fn pool_for_tier(&self, settings: PoolSettings, taken: &[u32]) -> u32 {
        let is_spare =
            |(index, pool): &(u32, &Pool)| pool.settings == settings && !taken.contains(index);
        self.pools().skip(1).find(is_spare).map(|(index, _)| index).unwrap_or_else(|| {
            let index = self.pools().count() as u32;
            self.put_pool(index, Pool::new(settings, index.into()));
            index
        })
    }

    #[cfg(any(feature = "tiers", feature = "shared"))]
    fn put_pool(&self, index: u32, pool: Pool) {
        if let Some(place) = self.others.as_ref().and_then(|all| all.get_or_allocate(index - 1)) {
            self.last_pool.fetch_max(index, Relaxed);
            place.get_or_init(|| pool.into());
        }
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &Table> {
        self.pools().filter_map(|(_, pool)| pool.table())
    }

    #[inline(always)]
    pub(crate) fn logs(&self) -> &LogStore {
        self.logs.get_or_init(|| {
            LogStore::new(&self.first.settings.size, self.first.label.clone()).into()
        })
    }

    pub(crate) fn logs_in_use(&self) -> Option<&LogStore> {
        self.logs.get()
    }
}

/// A hash for hashbrown, which reads bits that a key lacks.
#[inline]
pub(crate) fn spread(key: u64) -> u64 {
    key ^ key << 24
}

/// One of `shards`, by bits that hashbrown does not read.
#[inline]
pub(crate) fn shard_of(key: u64, shards: usize) -> usize {
    (usize::from((key >> 17) as u16) * shards) >> 16
}
