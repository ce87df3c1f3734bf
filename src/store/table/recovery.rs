//! What a shared file needs of a table, to bring it through a reboot or damage.

use super::level::{Level, Search};
use super::{Entry, Table};

impl Table {
    /// Ends any growth, and returns the level that then has all the keys.
    pub(crate) fn migrated_level(&self) -> Option<usize> {
        self.finish_growing().map(|level| level.number)
    }

    /// The entries of one level as they stand, frozen or not, whatever the marks and the progress
    /// say. `None` if the level cannot be mapped.
    pub(crate) fn entries_of_level(
        &self,
        number: usize,
    ) -> Option<impl Iterator<Item = (u64, Entry)>> {
        let level = self.level(number)?;
        let live = level.slots().map(|slot| slot.read_halves()).filter(|seen| seen.is_live());
        Some(live.map(|seen| (level.key_of(&seen), seen.entry())))
    }
}

impl Level {
    /// Counts a slot of the key that damaged marks hide (T3). An insert would otherwise find it by
    /// its own marks, take those back, and start again for ever. A count too many only costs time.
    #[cold]
    pub(super) fn mend_marks(&self, key: u64) {
        if let Some(slot) = self.slots_on_path(key).find(|slot| slot.tag().is_for(key))
            && let seen = slot.read()
            && seen.tag.is_for(key)
            && matches!(self.search(key, None), Search::Absent(_))
            && seen.is_unchanged()
        {
            self.count_overflow(key, slot, 1);
        }
    }
}
