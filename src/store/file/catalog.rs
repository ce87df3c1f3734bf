//! The file's lists of tiers, tables and policies. Each only grows, by a CAS on its first free word.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::SharedFile;
use super::header::{Checked, POLICIES, RECORD_WORDS, TABLES, TIERS};
use crate::error::{Error, ErrorKind};
use crate::store::table::{Size, Table};

/// The index of the table of blocks.
pub(crate) const BLOCKS: usize = 0;
/// The index of the table of cancelled turns. It is never announced, so a reboot drops it.
const GAPS: usize = TABLES - 1;
/// Owns the table for keys that did not fit their own again after a reboot.
pub(crate) const OVERFLOW_TIER: u32 = TIERS as u32 + 1;

/// A record has four numbers, its text and a checksum.
const TEXT_BYTES: usize = 8 * (RECORD_WORDS - 5);
const MAX_KEYS_BITS: u32 = 40;

/// What the states under a policy id mean.
pub(crate) struct PolicyRecord {
    /// Equal for policies that can share an id.
    pub identity: u64,
    pub salt: u64,
    /// The time from which states count.
    pub start: u64,
    pub owner: u64,
    pub text: String,
}

/// The place in `list` of the first number that is `wanted`. `new` makes one if there is none.
fn find_or_add<'a>(
    list: impl Iterator<Item = &'a Checked>,
    wanted: impl Fn(u64) -> bool,
    mut new: impl FnMut() -> Option<u64>,
) -> Option<usize> {
    let mut made = None;
    for (place, word) in list.enumerate() {
        if word.get().is_none() && made.is_none() {
            made = Some(new()?);
        }
        if word.get().or_else(|| made.map(|made| word.get_or_set(made))).is_some_and(&wanted) {
            return Some(place);
        }
    }
    None
}

impl SharedFile {
    /// The place that was found, once the list is on the disk (S3).
    fn listed(&self, place: Option<usize>, most: usize, items: &str) -> Result<usize, Error> {
        let full = || {
            let message = format!(
                "{:?} has had {most} {items}, which is the most for one shared file",
                self.path
            );
            Error::new(ErrorKind::TableFull, message)
        };
        let place = place.ok_or_else(full)?;
        self.header.flush().map_err(|cause| self.io_error("write", &cause))?;
        Ok(place)
    }

    /// The number, from 1 up, that all processes give the tier whose name has this hash.
    #[cfg(feature = "tiers")]
    pub(crate) fn add_tier(&self, name: u64) -> Result<u32, Error> {
        let place = find_or_add(self.header().tiers.iter(), |it| it == name, || Some(name));
        Ok(self.listed(place, TIERS, "names of tiers")? as u32 + 1)
    }

    /// The hash of a tier's name.
    pub(crate) fn name_of_tier(&self, tier: u32) -> Option<u64> {
        self.header().tiers.get(tier.checked_sub(1)? as usize)?.get()
    }

    /// The index of the table that a tier has at this size. Tier 0 stands for no tier.
    pub(crate) fn add_table(&self, tier: u32, size: Size) -> Result<usize, Error> {
        let max_keys = (size.max_keys.unwrap_or(0) as u64).min((1 << MAX_KEYS_BITS) - 1);
        let purpose = u64::from(tier) << MAX_KEYS_BITS | max_keys;
        let list = self.header().tables[1..GAPS].iter().map(|table| &table.purpose);
        let place = find_or_add(list, |it| it == purpose, || Some(purpose));
        Ok(self.listed(place, GAPS - 1, "tables, one for each tier and `max_keys`")? + 1)
    }

    /// Maps the table of cancelled turns, if the file has one or this `creates` it.
    pub(crate) fn table_of_gaps(self: &Arc<Self>, creates: bool) -> Option<Table> {
        let exists = self.header().tables[GAPS].arrays[0].get().is_some();
        (exists || creates).then(|| self.table(GAPS).ok())?
    }

    pub(crate) fn size_of_table(&self, table: usize) -> Size {
        let purpose = self.header().tables[table].purpose.get().unwrap_or(0);
        let max_keys = usize::try_from(purpose % (1 << MAX_KEYS_BITS)).unwrap_or(usize::MAX);
        Size::new(Some(max_keys).filter(|keys| *keys > 0))
    }

    /// Maps a table, and has every process look for keys in it from now on.
    pub(crate) fn announce(self: &Arc<Self>, index: usize) -> Result<Table, Error> {
        if index == BLOCKS {
            self.header().tables[BLOCKS].purpose.get_or_set(0);
        }
        let table = self.table(index)?;
        if self.header().is_announced(index) {
            return Ok(table);
        }
        // Another process may have listed its arrays, and not yet have flushed that (S3).
        self.listed(Some(index), TABLES, "tables")?;
        // SeqCst: an insert elsewhere that misses this has published its claim before any here (T4).
        self.header().announced[index / 64].fetch_or(1 << (index % 64), SeqCst);
        self.listed(Some(index), TABLES, "tables").map(|_| table)
    }

    /// Changes whenever a table is announced.
    pub(crate) fn announcements(&self) -> u32 {
        // SeqCst: see `announce`.
        self.header().announced.iter().map(|word| word.load(SeqCst).count_ones()).sum()
    }

    /// The place of the first record that has the identity of `record`, which is added if none has.
    pub(crate) fn add_policy(&self, record: &PolicyRecord) -> Result<usize, Error> {
        let (header, mut text) = (self.header(), [0; TEXT_BYTES]);
        let too_long = || {
            let message = format!("a shared policy's text has at most {TEXT_BYTES} bytes");
            Error::new(ErrorKind::InvalidPolicy, message)
        };
        let room = text.get_mut(..record.text.len()).ok_or_else(too_long)?;
        room.copy_from_slice(record.text.as_bytes());
        let mut words = [0; RECORD_WORDS];
        words[..4].copy_from_slice(&[record.identity, record.salt, record.start, record.owner]);
        for (word, bytes) in words[4..].iter_mut().zip(text.as_chunks().0) {
            *word = u64::from_le_bytes(*bytes);
        }
        let mut written = Ok(());
        let write = || {
            let number = header.records_used.add(1, header.records.len() as u64)?;
            header.records.get(number as usize)?.write(words);
            written = self.header.flush();
            written.is_ok().then_some(number)
        };
        let is_it = |number| {
            header.records.get(number as usize).is_some_and(|it| it.first() == record.identity)
        };
        let place = find_or_add(header.policies.iter(), is_it, write);
        written.map_err(|cause| self.io_error("write", &cause))?;
        self.listed(place, POLICIES, "different bucket rates and shapes of policy")
    }

    pub(crate) fn policy(&self, place: usize) -> Option<PolicyRecord> {
        let number = self.header().policies.get(place)?.get()?;
        let [identity, salt, start, owner, text @ .., _] =
            self.header().records.get(number as usize)?.read()?;
        let bytes = text.iter().flat_map(|word| word.to_le_bytes()).take_while(|byte| *byte != 0);
        let text = String::from_utf8(bytes.collect()).ok()?;
        Some(PolicyRecord { identity, salt, start, owner, text })
    }

    /// The place of the policy that a limiter was last given.
    pub(crate) fn own_policy(&self) -> Option<usize> {
        self.header().own_policy.get().map(|place| place as usize)
    }

    pub(crate) fn set_own_policy(&self, place: usize) {
        self.header().own_policy.set(place as u64);
    }

    /// Gives a new file the lists of an `old` one, so that ids and indexes keep their meaning.
    pub(super) fn copy_lists(&self, old: &Self) {
        let (from, to) = (old.header(), self.header());
        let purposes = from.tables.iter().zip(&to.tables).map(|it| (&it.0.purpose, &it.1.purpose));
        let pairs = purposes.chain(from.tiers.iter().zip(&to.tiers));
        for (from, to) in pairs.chain([(&from.own_policy, &to.own_policy)]) {
            if let Some(number) = from.get() {
                to.set(number);
            }
        }
        let record = |listed: &Checked| from.records.get(listed.get()? as usize)?.read();
        for (place, words) in from.policies.iter().map_while(record).enumerate() {
            to.records[place].write(words);
            to.policies[place].set(place as u64);
            to.records_used.set(place as u64 + 1);
        }
        // SeqCst: any ordering would do, since no other process has the new file yet.
        to.watermark.store(from.watermark.load(SeqCst), SeqCst);
    }
}
