//! The table as a map from keys to plain numbers, which forgets none that still matters.

use super::{Caller, Change, Entry, IDS, Id, PINNED, Table};

const NUMBER: Id = IDS.start;

/// A caller whose entries can be forgotten once the function says of their word that it is spent.
/// It must stay so until it changes.
pub(crate) struct Reusable<F: Fn(u64) -> bool>(pub F);

impl<F: Fn(u64) -> bool> Caller for Reusable<F> {
    #[inline]
    fn weigher(&self) -> impl Fn(Entry) -> u64 {
        |entry| if self.0(entry.word) { 0 } else { PINNED }
    }
}

pub(crate) enum Updated {
    /// The key's number is now this.
    Stored(u64),
    /// The number, which was left as it was.
    Kept(u64),
    Full,
}

impl Table {
    #[inline]
    pub(crate) fn number(&self, key: u64) -> Option<u64> {
        self.get(key).map(|entry| entry.word)
    }

    /// The same in a table whose numbers never change and are never removed.
    #[inline(always)]
    pub(crate) fn permanent_number(&self, key: u64) -> Option<u64> {
        match self.latest().find_at_home(key, NUMBER) {
            Some(seen) => Some(seen.word),
            None => self.look_up(key).map(|entry| entry.word),
        }
    }

    /// Replaces the key's number by what `next` makes of it. A key without a slot has the number 0,
    /// and can take the slot of any number that `is_spent`.
    #[inline(always)]
    pub(crate) fn update_number(
        &self,
        key: u64,
        is_spent: impl Fn(u64) -> bool,
        next: impl Fn(u64) -> Option<u64>,
    ) -> Updated {
        // During growth only a charge may go this way (G3), and a number can also fall.
        let level = self.latest();
        if level.is_migrated()
            && let Some(seen) = level.find_at_home(key, NUMBER)
            && let Some(number) = next(seen.word)
            && seen.replace_word(number)
        {
            return Updated::Stored(number);
        }
        self.update_number_anywhere(key, is_spent, next)
    }

    #[inline(never)]
    fn update_number_anywhere(
        &self,
        key: u64,
        is_spent: impl Fn(u64) -> bool,
        next: impl Fn(u64) -> Option<u64>,
    ) -> Updated {
        let updated = self.update(key, &Reusable(is_spent), |entry| {
            let before = entry.map_or(0, |entry| entry.word);
            match next(before) {
                Some(word) => (Change::Put(Entry { id: NUMBER, word }), Updated::Stored(word)),
                None => (Change::None, Updated::Kept(before)),
            }
        });
        updated.unwrap_or_else(|_| {
            self.count_refusal();
            Updated::Full
        })
    }

    /// It stores nothing if there is no room.
    pub(crate) fn put_number(&self, key: u64, number: u64) {
        self.update_number(key, |_| false, |_| Some(number));
    }

    pub(crate) fn remove(&self, key: u64) {
        _ = self.update(key, &Reusable(|_| false), |_| (Change::Remove, ()));
    }
}
