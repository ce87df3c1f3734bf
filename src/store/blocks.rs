//! When each blocked key's block ends. The table is apart from the counts, so that neither a flood
//! nor a change of policy or tier touches it.

use super::Pool;
use super::table::{Table, Updated};
use crate::error::{Error, ErrorKind};

/// One for each limiter, whatever its tiers. Its table is allocated for the first block.
pub(crate) struct Blocks(pub Pool);

impl Blocks {
    #[inline]
    pub(crate) fn table(&self) -> Option<&Table> {
        self.0.table()
    }

    /// When the key's last block ends or ended, if it is remembered.
    #[inline(always)]
    pub(crate) fn end_of(&self, hash: u64) -> Option<u64> {
        self.table()?.number(hash)
    }

    /// Blocks the key until `end`, unless it is blocked for longer already.
    pub(crate) fn extend(&self, hash: u64, now: u64, end: u64) -> Result<(), Error> {
        let Updated::Full = self.set(hash, now, end, |known| known < end) else { return Ok(()) };
        let message = format!(
            "there is no room for another block: max_blocks is {}, and none is lifted early",
            self.0.settings.size.capacity()
        );
        Err(Error::new(ErrorKind::TableFull, message))
    }

    /// Blocks the key from `start` until `end`, unless it is blocked at `start`.
    pub(crate) fn start(&self, hash: u64, now: u64, (start, end): (u64, u64)) -> Updated {
        self.set(hash, now, end, |known| known <= start)
    }

    /// Other keys' blocks that have ended by `now` make room.
    pub(crate) fn set(
        &self,
        hash: u64,
        now: u64,
        end: u64,
        replaces: impl Fn(u64) -> bool,
    ) -> Updated {
        let next = |known| replaces(known).then_some(end.min(crate::policy::range::MAX_STATE));
        self.table()
            .map_or(Updated::Full, |table| table.update_number(hash, |end| end <= now, next))
    }

    pub(crate) fn lift(&self, hash: u64) {
        if let Some(table) = self.table() {
            table.remove(hash);
        }
    }
}
