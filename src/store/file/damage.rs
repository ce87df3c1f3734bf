//! Telling a damaged file from a whole one, while other processes may be adding to it.
//!
//! Where one word vouches for another, it is written last, and so is read first here.

use std::sync::Arc;

use super::SharedFile;
use super::header::{Checked, Extent, HEADER_BYTES, Header, PAGE, TableEntry};
use crate::clock::END_OF_TIME;
use crate::error::Error;

/// Nine years before the end of time, so that no clock gets there while the file is open.
const LATEST_START: u64 = END_OF_TIME - (1 << 58);

impl SharedFile {
    /// The part that is damaged, if any is. A file from an earlier boot may have been through a power
    /// cut, which can leave one page behind another.
    pub(super) fn damaged_part(&self, is_of_this_boot: bool) -> Option<&'static str> {
        let header = self.header();
        let time = self.latest_time().max(if is_of_this_boot { self.now() } else { 0 });
        let parts = [
            ("header", header.numbers_are_intact()),
            ("clock", time <= LATEST_START),
            ("list of policies", header.policies_are_intact(is_of_this_boot)),
            ("list of tables", header.tables_are_intact(is_of_this_boot)),
        ];
        parts.into_iter().find(|(_, is_intact)| !is_intact).map(|(part, _)| part)
    }

    /// Whether each table is at a level that it has grown into. No checksum covers that word, and a
    /// wrong one would hide every key.
    pub(super) fn levels_are_intact(self: &Arc<Self>) -> Result<bool, Error> {
        for index in self.announced_tables() {
            let entry = &self.header().tables[index];
            let flushed = entry.flushed_level.get().unwrap_or(0);
            let level = self.table(index)?.level_number() as u64;
            if level < flushed || !self.header().has_allocated(entry, level) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Header {
    fn numbers_are_intact(&self) -> bool {
        let sizes = [&self.reserved_pages, &self.allocated_pages];
        let others = [&self.latest_time, &self.own_policy, &self.records_used];
        sizes.iter().all(|it| it.get().is_some_and(|pages| pages >= HEADER_BYTES / PAGE))
            && sizes.into_iter().chain(others).chain(&self.tiers).all(Checked::is_intact)
    }

    fn policies_are_intact(&self, is_of_this_boot: bool) -> bool {
        let record = |number: u64| self.records.get(number as usize)?.read();
        let is_policy =
            |it: &Checked| it.is_intact() && it.get().is_none_or(|it| record(it).is_some());
        // It was on the disk with all before it, so not even a power cut leaves a gap there (S3).
        let own = self.own_policy.get().map(|own| self.policies.get(..=own as usize));
        let mut up_to_last = self.policies.iter().rev().skip_while(|it| it.get().is_none());
        own.is_none_or(|own| own.is_some_and(|all| all.iter().all(|it| it.get().is_some())))
            && self.policies.iter().all(is_policy)
            && (!is_of_this_boot || up_to_last.all(|it| it.get().is_some()))
    }

    /// Whether the table has the arrays of this level and all before it, within the file's length.
    fn has_allocated(&self, table: &TableEntry, level: u64) -> bool {
        let is_allocated = |array: &Checked| {
            let extent = array.get().map(Extent::from_number);
            extent.is_some_and(|it| Some(it.end()) <= self.allocated_pages.get())
        };
        let count = usize::try_from(2 * level + 4).unwrap_or(usize::MAX);
        table.arrays.get(..count).is_some_and(|arrays| arrays.iter().all(is_allocated))
    }

    fn tables_are_intact(&self, is_of_this_boot: bool) -> bool {
        let allocated = self.allocated_pages.get().unwrap_or(0);
        let mut extents = vec![Extent { start: 0, pages: HEADER_BYTES / PAGE }];
        for (index, table) in self.tables.iter().enumerate() {
            // After a power cut, the first page need not know that a later level has been allocated.
            let has_level = |level: u64| {
                let arrays = table.arrays.chunks(2).nth(level as usize + 1);
                arrays.is_some_and(|it| it.iter().all(|array| array.get().is_some()))
            };
            let mut words = [&table.purpose, &table.flushed_level].into_iter().chain(&table.arrays);
            if !words.all(Checked::is_intact)
                || !table.flushed_level.get().is_none_or(has_level)
                || self.is_announced(index)
                    && (table.purpose.get().is_none() || !self.has_allocated(table, 0))
            {
                return false;
            }
            extents.extend(table.arrays.iter().filter_map(Checked::get).map(Extent::from_number));
        }
        let reserved = self.reserved_pages.get().filter(|_| is_of_this_boot);
        extents.sort_unstable_by_key(|extent| extent.start);
        extents.is_sorted_by(|one, next| one.end() <= next.start)
            && extents.iter().all(|it| it.end() <= reserved.unwrap_or(Extent::LAST_END))
            && extents.iter().any(|it| it.end() == allocated)
    }
}
