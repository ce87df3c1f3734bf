//! A file that processes map, with the arrays of their tables in it.
//!
//! - **S1.** No step waits for another process. What takes several steps is prepared where nobody
//!   looks, and then published by one CAS or one link.
//! - **S2.** A range has its blocks before it is mapped, so a full disk is never `SIGBUS`.
//! - **S3.** An array, a table, a tier or a policy is listed on the disk before any slot depends on
//!   it, and stays listed. So after a power cut every slot that reached the disk can be read.

mod catalog;
mod damage;
mod header;
mod open;
pub(crate) mod system;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use memmap2::MmapOptions;

use super::array::{Array, Atomics};
use super::memory::Memory;
use super::table::{Size, Table};
use crate::error::{Error, ErrorKind};
use crate::sync::unpoisoned;
pub(crate) use catalog::{BLOCKS, OVERFLOW_TIER, PolicyRecord};
use header::{Extent, Header, PAGE};
pub(crate) use header::{Identity, POLICIES, STRIPES, TABLES};
pub(crate) use open::IfMissing;

/// The bits of a time that the header leaves out.
const TIME_SHIFT: u32 = 12;

pub(crate) struct SharedFile {
    path: PathBuf,
    file: File,
    /// It has one item.
    header: Array<Header>,
    pub identity: Identity,
    /// Why the last array could not be mapped.
    failure: Mutex<Option<io::Error>>,
    /// The threads that bring a growth to the disk.
    flushers: Mutex<Vec<JoinHandle<()>>>,
}

impl SharedFile {
    fn new(path: &Path, file: File, header: Array<Header>, identity: Identity) -> Arc<Self> {
        let (failure, flushers) = Default::default();
        Arc::new(Self { path: path.into(), file, header, identity, failure, flushers })
    }

    fn header(&self) -> &Header {
        &self.header[0]
    }

    fn io_error(&self, action: &str, cause: &io::Error) -> Error {
        let is_damage = cause.kind() == io::ErrorKind::InvalidData;
        let kind = if is_damage { ErrorKind::InvalidSharedFile } else { ErrorKind::Io };
        Error::new(kind, format!("cannot {action} {:?}: {cause}", self.path))
    }

    /// The time that all processes of this boot agree on.
    pub(crate) fn now(&self) -> u64 {
        system::monotonic().wrapping_add(self.identity.clock_offset)
    }

    /// A time that the file's clock has shown. It never starts earlier after a reboot.
    pub(crate) fn latest_time(&self) -> u64 {
        self.header().latest_time.get().unwrap_or(0) << TIME_SHIFT
    }

    pub(crate) fn note_time(&self) {
        self.header().latest_time.raise_to(self.now().min(i64::MAX as u64) >> TIME_SHIFT);
    }

    pub(crate) fn watermark(&self) -> &AtomicU64 {
        &self.header().watermark
    }

    pub(crate) fn decrements(&self) -> &[AtomicU64; STRIPES] {
        &self.header().decrements
    }

    /// A table's array, which is added to the file if no process has done so.
    pub(super) fn array<T: Atomics>(&self, place: (usize, usize), len: usize) -> Option<Array<T>> {
        self.try_array(place, len)
            .map_err(|cause| *unpoisoned(self.failure.lock()) = Some(cause))
            .ok()
    }

    fn try_array<T: Atomics>(
        &self,
        (table, number): (usize, usize),
        len: usize,
    ) -> io::Result<Array<T>> {
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "it is damaged");
        let (header, bytes) = (self.header(), (len as u64).saturating_mul(size_of::<T>() as u64));
        let pages = bytes.div_ceil(PAGE);
        let entry = header.tables[table].arrays.get(number).ok_or_else(damaged)?;
        let is_new = entry.get().is_none();
        let extent = Extent::from_number(match entry.get() {
            Some(known) => known,
            None => {
                system::must_have_room(&self.file, bytes)?;
                let start = header.reserved_pages.add(pages, Extent::LAST_END);
                let start = start.ok_or(io::ErrorKind::FileTooLarge)?;
                // A loser's range stays a hole, which takes no blocks.
                entry.get_or_set(Extent { start, pages }.number())
            }
        });
        (extent.pages == pages).then_some(()).ok_or_else(damaged)?;
        // Whoever listed it may have died before this step (S2).
        system::allocate(&self.file, extent.start * PAGE, pages * PAGE)?;
        if is_new || header.allocated_pages.get() < Some(extent.end()) {
            // S3. It also brings the new length to the disk, before the header vouches for that.
            self.header.flush()?;
            header.allocated_pages.raise_to(extent.end());
        }
        let mut range = MmapOptions::new();
        let map = range.offset(extent.start * PAGE).len(bytes as usize).map_raw(&self.file)?;
        Array::mapped(map).ok_or_else(damaged)
    }

    /// Maps a table that has been listed.
    pub(crate) fn table(self: &Arc<Self>, index: usize) -> Result<Table, Error> {
        let memory = Memory::File { file: self.clone(), table: index };
        Table::in_memory(self.size_of_table(index), memory, index as u64).map_err(|error| {
            let failure = unpoisoned(self.failure.lock()).take();
            failure.map_or(error, |cause| self.io_error("make room for a table in", &cause))
        })
    }

    /// The tables that may hold keys, the blocks' included.
    pub(crate) fn announced_tables(&self) -> impl Iterator<Item = usize> {
        (0..TABLES).filter(|table| self.header().is_announced(*table))
    }

    /// The levels of a table that a power cut may have left keys in, the latest first.
    pub(crate) fn levels_to_recover(&self, table: usize) -> impl Iterator<Item = usize> {
        let entry = &self.header().tables[table];
        let flushed = entry.flushed_level.get().unwrap_or(0) as usize;
        let levels = entry.arrays.chunks(2).skip(1).enumerate().skip(flushed).rev();
        levels.filter(|(_, arrays)| arrays.iter().all(|it| it.get().is_some())).map(|it| it.0)
    }

    /// Brings all that has been counted so far to the disk.
    pub(crate) fn flush(self: &Arc<Self>) -> Result<(), Error> {
        let mut levels = Vec::new();
        for index in self.announced_tables().filter(|it| self.has_unflushed_growth(*it)) {
            levels.extend(self.table(index)?.migrated_level().map(|level| (index, level)));
        }
        self.note_time();
        self.file.sync_data().map_err(|cause| self.io_error("flush", &cause))?;
        for (index, level) in levels {
            self.header().tables[index].flushed_level.raise_to(level as u64);
        }
        self.header.flush().map_err(|cause| self.io_error("flush", &cause))
    }

    fn has_unflushed_growth(&self, table: usize) -> bool {
        self.size_of_table(table) == Size::new(None) && self.levels_to_recover(table).count() > 1
    }

    /// Until a growth is on the disk, a reboot must also believe the old level, which has not seen
    /// later resets. No check should wait for that, so a thread does it.
    pub(crate) fn flush_growth(self: &Arc<Self>) {
        if self.announced_tables().any(|table| self.has_unflushed_growth(table)) {
            let file = self.clone();
            let thread = std::thread::Builder::new().name("dripgate-flush".into());
            // If either fails, the next flush or the next process to open the file does the work.
            let flusher = thread.spawn(move || _ = file.flush());
            unpoisoned(self.flushers.lock()).extend(flusher);
        }
    }

    /// For a process that is done with the file.
    pub(crate) fn close(self: &Arc<Self>) {
        self.note_time();
        // Whoever began a growth may have died before it was on the disk.
        self.flush_growth();
        let flushers = std::mem::take(&mut *unpoisoned(self.flushers.lock()));
        for flusher in flushers {
            _ = flusher.join();
        }
    }
}
