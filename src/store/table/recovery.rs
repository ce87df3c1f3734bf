//! What a shared file needs of a table, to bring it through a reboot.

use super::level::Found;
use super::{Entry, Table};

impl Table {
    /// Ends any growth, and returns the level that then has all the keys.
    pub(crate) fn settled_level(&self) -> Option<usize> {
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
