//! What a shared file needs of a table, to bring it through a reboot or damage.

use super::level::{Found, Level, Search};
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
        let slots = level.lines().iter().enumerate().flat_map(|(line, slots)| {
            slots.0.iter().map(move |it| Found { seen: it.read_halves(), line })
        });
        Some(slots.filter(|it| it.seen.is_live()).map(|it| (level.key_of(&it), it.seen.entry())))
    }
}

impl Level {
    /// Counts a slot of the key that damaged marks hide (T3). An insert would otherwise find it by
    /// its own marks, take those back, and start again for ever. A count too many only costs time.
    #[cold]
    pub(super) fn mend_marks(&self, key: u64) {
        let slot_in = |line: usize| {
            let slot = self.lines().get(line)?.0.iter().find(|slot| slot.tag().is_for(key))?;
            Some(Found { seen: slot.read(), line })
        };
        if let Some(found) = self.path(key).flat_map(|first| [first, first ^ 1]).find_map(slot_in)
            && found.seen.tag.is_for(key)
            && matches!(self.search(key, None), Search::Absent { pending: None, .. })
            && found.seen.is_unchanged()
        {
            self.count_overflow(key, found.line, 1);
        }
    }
}
