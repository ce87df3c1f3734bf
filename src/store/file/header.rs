//! The start of a shared file, version 1. `docs/shared-format.md` describes it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::store::array::Atomics;

pub(super) const MAGIC: [u8; 8] = *b"DRIPGTBL";
pub(super) const VERSION: u64 = 1;
/// Arrays start at multiples of this.
pub(super) const PAGE: u64 = 4096;
pub(super) const HEADER_BYTES: u64 = (size_of::<Header>() as u64).next_multiple_of(PAGE);

pub(crate) const TIERS: usize = 255;
pub(crate) const TABLES: usize = 256;
pub(crate) const POLICIES: usize = 4093;
/// A process that loses a race to add a policy, or dies in it, leaves a record unused.
const RECORDS: usize = POLICIES + 515;
pub(super) const RECORD_WORDS: usize = 24;
/// Status, counters, and the lines and marks of 16 levels.
const ARRAYS: usize = 34;
pub(crate) const STRIPES: usize = 16_384;

const CHECK_BITS: u32 = 13;

/// A number of 51 bits above a check of it. It starts as absent. SeqCst throughout: these words
/// change seldom, and a table that is announced must be seen by every later insert (T4).
#[derive(Default)]
#[repr(transparent)]
pub(super) struct Checked(AtomicU64);

fn with_check(number: u64) -> u64 {
    let check = u64::from(crc32fast::hash(&number.to_le_bytes())) % (1 << CHECK_BITS);
    number << CHECK_BITS | check | 1
}

impl Checked {
    pub(super) fn get(&self) -> Option<u64> {
        Some(self.0.load(SeqCst)).filter(|word| *word != 0).map(|word| word >> CHECK_BITS)
    }

    pub(super) fn set(&self, number: u64) {
        self.0.store(with_check(number), SeqCst);
    }

    /// The number, which becomes `number` if it is absent.
    pub(super) fn get_or_set(&self, number: u64) -> u64 {
        let taken = self.0.compare_exchange(0, with_check(number), SeqCst, SeqCst);
        taken.map_or_else(|word| word >> CHECK_BITS, |_| number)
    }

    pub(super) fn raise_to(&self, number: u64) {
        self.0.fetch_max(with_check(number), SeqCst);
    }

    /// Returns the number from before. `None` if the sum would pass `most`.
    pub(super) fn add(&self, amount: u64, most: u64) -> Option<u64> {
        let sum = |word: u64| Some((word >> CHECK_BITS) + amount).filter(|sum| *sum <= most);
        let before = self.0.fetch_update(SeqCst, SeqCst, |word| sum(word).map(with_check));
        before.ok().map(|word| word >> CHECK_BITS)
    }

    pub(super) fn is_intact(&self) -> bool {
        let word = self.0.load(SeqCst);
        word == 0 || word == with_check(word >> CHECK_BITS)
    }
}

/// Words that are written once, before any other process can find them, and so are Relaxed. The last
/// is a checksum of the others.
#[repr(transparent)]
pub(super) struct Summed<const N: usize>([AtomicU64; N]);

impl<const N: usize> Summed<N> {
    fn sum(words: &[u64; N]) -> u64 {
        let mut sum = crc32fast::Hasher::new();
        words[..N - 1].iter().for_each(|word| sum.update(&word.to_le_bytes()));
        sum.finalize().into()
    }

    /// `None` if the checksum is wrong.
    pub(super) fn read(&self) -> Option<[u64; N]> {
        Some(self.0.each_ref().map(|word| word.load(Relaxed)))
            .filter(|words| words[N - 1] == Self::sum(words))
    }

    pub(super) fn first(&self) -> u64 {
        self.0[0].load(Relaxed)
    }

    pub(super) fn write(&self, mut words: [u64; N]) {
        words[N - 1] = Self::sum(&words);
        self.0.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
    }
}

/// What never changes in a file.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    /// For the hash of keys.
    pub seed: [u64; 8],
    /// The run of the system for which `clock_offset` holds.
    pub boot: u64,
    /// Added to the system's monotonic time, wrapping, to give the file's time.
    pub clock_offset: u64,
}

/// Where an array lies, in pages.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub start: u64,
    pub pages: u64,
}

impl Extent {
    const PAGES_BITS: u32 = 25;
    /// No array ends past this page, which is at 128 GiB.
    pub(super) const LAST_END: u64 = (1 << Self::PAGES_BITS) - 1;

    pub(super) fn from_number(number: u64) -> Self {
        Self { start: number >> Self::PAGES_BITS, pages: number & Self::LAST_END }
    }

    pub(super) fn number(self) -> u64 {
        self.start << Self::PAGES_BITS | self.pages
    }

    pub(super) fn end(self) -> u64 {
        self.start + self.pages
    }
}

#[repr(C)]
pub(super) struct TableEntry {
    /// The tier that it is for, above its `max_keys`.
    pub purpose: Checked,
    /// A level that held all the table's keys when it reached the disk.
    pub flushed_level: Checked,
    pub arrays: [Checked; ARRAYS],
}

#[repr(C)]
pub(super) struct Header {
    identity: Summed<16>,
    /// The page at which the next array will start.
    pub reserved_pages: Checked,
    /// The file is known to have this many pages, also after a power cut.
    pub allocated_pages: Checked,
    /// A time that the file's clock has reached, in units of 4,096 ns.
    pub latest_time: Checked,
    /// The id of the policy that a limiter was last given.
    pub own_policy: Checked,
    pub records_used: Checked,
    /// See `Watermark`.
    pub watermark: AtomicU64,
    /// Names the file that replaces this one after a reboot.
    pub successor: AtomicU64,
    _unused: [AtomicU64; 5],
    /// A bit for each table that may hold keys.
    pub announced: [AtomicU64; TABLES / 64],
    /// The hash of each tier's name, from tier 1 up.
    pub tiers: [Checked; TIERS],
    pub tables: [TableEntry; TABLES],
    /// The record of each policy id.
    pub policies: [Checked; POLICIES],
    pub records: [Summed<RECORD_WORDS>; RECORDS],
    /// See `DecrementCounters`.
    pub decrements: [AtomicU64; STRIPES],
}

#[allow(unsafe_code)]
// SAFETY: it is nothing but atomic integers.
unsafe impl Atomics for Header {}

impl Header {
    pub(super) fn initialise(&self, Identity { seed, boot, clock_offset }: Identity) {
        let mut words = [0; 16];
        words[..4].copy_from_slice(&[u64::from_le_bytes(MAGIC), VERSION, boot, clock_offset]);
        words[4..12].copy_from_slice(&seed);
        self.identity.write(words);
        self.reserved_pages.set(HEADER_BYTES / PAGE);
        self.allocated_pages.set(HEADER_BYTES / PAGE);
    }

    pub(super) fn identity(&self) -> Option<Identity> {
        let [_, _, boot, clock_offset, seed @ .., _, _, _, _] = self.identity.read()?;
        Some(Identity { seed, boot, clock_offset })
    }

    pub(super) fn is_announced(&self, table: usize) -> bool {
        // SeqCst: as for `Checked`.
        self.announced[table / 64].load(SeqCst) >> (table % 64) & 1 == 1
    }
}
