//! A store whose pools are the tables of a shared file. Any process can add one at any time, and a key
//! may be in any of them (T4).

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::file::{BLOCKS, SharedFile};
use super::{Blocks, Pool, PoolSettings, Store};
use crate::error::Error;

pub(super) struct Attachment {
    file: Arc<SharedFile>,
    /// The file's announcements when all its tables were last mapped.
    mapped: AtomicU32,
}

impl Pool {
    fn in_file(file: &Arc<SharedFile>, index: usize) -> Result<Self, Error> {
        let settings = PoolSettings::new(file.size_of_table(index).max_keys);
        let pool = Self::new(settings, index as u64);
        let table = file.announce(index)?.labelled(&pool.label);
        pool.table.get_or_init(|| table.into());
        Ok(pool)
    }
}

impl Store {
    pub(crate) fn in_file(
        file: &Arc<SharedFile>,
        first: PoolSettings,
    ) -> Result<(Self, Blocks), Error> {
        let blocks = Blocks(Pool::in_file(file, BLOCKS)?);
        let first = Pool::in_file(file, file.add_table(0, first.size)?)?;
        let attachment = Some(Attachment { file: file.clone(), mapped: AtomicU32::new(0) });
        let store = Self { attachment, ..Self::new(first, true) };
        store.try_attach_new_tables()?;
        Ok((store, blocks))
    }

    /// The index of the pool that all processes have for this tier at this size.
    #[cfg(feature = "tiers")]
    pub(crate) fn shared_pool(
        &self,
        file: &Arc<SharedFile>,
        tier: u32,
        settings: PoolSettings,
    ) -> Result<u32, Error> {
        let index = file.add_table(tier, settings.size)?;
        self.attach(file, index).map(|()| index as u32)
    }

    fn attach(&self, file: &Arc<SharedFile>, index: usize) -> Result<(), Error> {
        if index != BLOCKS && self.pool(index as u32).precedence != index as u64 {
            self.put_pool(index as u32, Pool::in_file(file, index)?);
        }
        Ok(())
    }

    /// A table that cannot be mapped now is tried again by the next call.
    #[inline]
    pub(super) fn attach_new_tables(&self) {
        _ = self.try_attach_new_tables();
    }

    fn try_attach_new_tables(&self) -> Result<(), Error> {
        let Some(Attachment { file, mapped }) = &self.attachment else { return Ok(()) };
        let announced = file.announcements();
        // Acquire and Release: they hand over the pools that were mapped.
        if mapped.load(Acquire) < announced {
            file.announced_tables().try_for_each(|index| self.attach(file, index))?;
            mapped.fetch_max(announced, Release);
        }
        Ok(())
    }
}
