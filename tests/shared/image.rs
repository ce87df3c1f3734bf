//! The bytes of a shared file, as `docs/shared-format.md` describes them.

use std::ops::Range;
use std::path::Path;

pub const PAGE: usize = 4096;
pub const HEADER_BYTES: usize = 275 * PAGE;

pub const VERSION: usize = 8;
pub const BOOT: usize = 16;
pub const CLOCK_OFFSET: usize = 24;
pub const SEED: usize = 32;
pub const RESERVED_PAGES: usize = 128;
pub const LATEST_TIME: usize = 144;
pub const SUCCESSOR: usize = 176;
pub const TIERS: usize = 256;
pub const POLICIES: usize = 76_024;
pub const RECORDS: usize = 108_768;
pub const RECORD_BYTES: usize = 192;

/// The offset of a table's entry, which starts with its purpose.
pub fn table(index: usize) -> usize {
    2296 + 288 * index
}

pub fn flushed_level(index: usize) -> usize {
    table(index) + 8
}

/// The offset of the word that says where an array lies.
pub fn extent(index: usize, array: usize) -> usize {
    table(index) + 16 + 8 * array
}

#[derive(Clone, PartialEq)]
pub struct Image(pub Vec<u8>);

impl Image {
    pub fn read(path: &Path) -> Self {
        Self(std::fs::read(path).unwrap())
    }

    pub fn write(&self, path: &Path) {
        std::fs::write(path, &self.0).unwrap();
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_le_bytes(self.0[offset..][..8].try_into().unwrap())
    }

    pub fn with_word(mut self, offset: usize, word: u64) -> Self {
        self.0[offset..][..8].copy_from_slice(&word.to_le_bytes());
        self
    }

    /// The number in a checked word.
    pub fn number(&self, offset: usize) -> u64 {
        self.word(offset) >> 13
    }

    pub fn with_number(self, offset: usize, number: u64) -> Self {
        let check = u64::from(crc32fast::hash(&number.to_le_bytes())) % (1 << 13);
        self.with_word(offset, number << 13 | check | 1)
    }

    /// With the last word of `range` made the checksum of the others.
    pub fn sealed(self, range: Range<usize>) -> Self {
        let sum = crc32fast::hash(&self.0[range.start..range.end - 8]);
        self.with_word(range.end - 8, sum.into())
    }

    pub fn with_identity_word(self, offset: usize, word: u64) -> Self {
        self.with_word(offset, word).sealed(0..128)
    }

    pub fn rebooted(self) -> Self {
        let another = !self.word(BOOT);
        self.with_identity_word(BOOT, another)
    }

    /// The pages of an array, in bytes. It is empty if the table does not have that array.
    pub fn array(&self, index: usize, array: usize) -> Range<usize> {
        let number = self.number(extent(index, array));
        let (start, pages) = ((number >> 25) as usize, (number % (1 << 25)) as usize);
        start * PAGE..(start + pages) * PAGE
    }

    /// The level that a table has last started to grow into.
    pub fn level(&self, index: usize) -> usize {
        (self.word(self.array(index, 0).start) >> 32) as usize
    }
}
