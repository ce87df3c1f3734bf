//! Giving a key a slot, and making sure that it has no other.
//!
//! A slot of the home bucket that has never been used takes one CAS: two inserts of one key pick the
//! same (T2). Any other is first claimed as pending, and goes live once a second search has found no
//! duplicate. That follows Purcell and Harris, "Non-blocking hashtables with open addressing".

use super::counters::Nonce;
use super::level::{Level, Search};
use super::slot::Snapshot;
use super::vacancy::Vacancy;
use super::{Caller, Change, Denied, Entry, PINNED, Table};
use crate::sync::{fence_after_write, hint};

/// A pending slot, and where it is.
#[derive(Clone, Copy)]
struct Claim<'a> {
    table: &'a Table,
    level: &'a Level,
    seen: Snapshot<'a>,
}

impl Claim<'_> {
    /// An order that all threads and processes agree on.
    fn order(&self) -> (u64, u64) {
        (self.table.precedence, self.seen.word)
    }

    fn cancel(self, key: u64) {
        self.level.vacate(key, self.seen);
    }
}

impl Table {
    /// Stores `entry` for a key that `search` did not find. `None` if it lost a race.
    #[inline(always)]
    pub(super) fn insert<R>(
        &self,
        (level, search): (&Level, Search<'_>),
        (key, entry, result): (u64, Entry, R),
        caller: &impl Caller,
        mut decide: impl FnMut(Option<Entry>) -> (Change, R),
    ) -> Result<Option<R>, Denied> {
        let mut write = self.begin_write();
        caller.is_current().then_some(()).ok_or(Denied::Outdated)?;
        if let Search::Absent(Some(unused)) = search
            && caller.other_tables().is_none()
        {
            write.has_inserted = unused.as_unused().replace(key, entry);
            return Ok(write.has_inserted.then_some(result));
        }
        let Some(claim) = self.claim_unique((level, search), (key, write.nonce), caller)? else {
            return Ok(None);
        };
        // Anew: a duplicate may have come, recovered and gone since the first decision.
        let (change, result) = decide(None);
        let Change::Put(entry) = change else {
            claim.cancel(key);
            return Ok(Some(result));
        };
        write.has_inserted = claim.seen.replace(key, entry);
        Ok(write.has_inserted.then_some(result))
    }

    /// Stores a key from the level before, if `is_wanted` still holds at the last moment (G2). False
    /// if it lost a race.
    #[inline]
    pub(super) fn insert_copy(
        &self,
        level: &Level,
        (key, entry): (u64, Entry),
        is_wanted: impl Fn() -> bool,
    ) -> bool {
        let search = match level.search(key, None) {
            Search::Live(_) | Search::Frozen => return true,
            Search::Absent(Some(unused)) => {
                let unused = unused.as_unused();
                return !is_wanted() || unused.replace(key, entry);
            }
            search => search,
        };
        hint::rarely();
        let write = self.begin_write();
        match self.claim_unique((level, search), (key, write.nonce), &Copier) {
            Ok(Some(claim)) if is_wanted() => claim.seen.replace(key, entry),
            Ok(Some(claim)) => {
                claim.cancel(key);
                true
            }
            Ok(None) => !is_wanted(),
            // The level is under 56% full, where a full path is less likely than a collision of hashes.
            Err(_) => {
                if is_wanted() {
                    self.counters().0.count_eviction();
                }
                true
            }
        }
    }

    /// A pending slot that is the key's only one. `None` if it lost a race.
    #[inline(always)]
    fn claim_unique<'a>(
        &'a self,
        (level, search): (&'a Level, Search<'a>),
        (key, nonce): (u64, Nonce),
        caller: &'a impl Caller,
    ) -> Result<Option<Claim<'a>>, Denied> {
        let seen = match search {
            Search::Pending(seen) => Some(seen),
            _ => match self.choose_slot(level, (key, nonce), caller)? {
                Some(vacancy) => self.claim(level, vacancy, (key, nonce), caller),
                None => None,
            },
        };
        let Some(seen) = seen else { return Ok(None) };
        Ok(self.unless_duplicate(key, Claim { table: self, level, seen }, caller))
    }

    #[inline(always)]
    fn claim<'a>(
        &self,
        level: &'a Level,
        Vacancy { seen, weight }: Vacancy<'a>,
        (key, nonce): (u64, Nonce),
        caller: &impl Caller,
    ) -> Option<Snapshot<'a>> {
        if weight == 0 && seen.is_live() {
            caller.forget(seen.entry());
        }
        level.count_overflow(key, seen.slot, 1);
        let Some(claimed) = seen.claim(key, nonce.0) else {
            level.count_overflow(key, seen.slot, -1);
            return None;
        };
        if !seen.is_vacant() {
            level.count_overflow(seen.key_beside(key), seen.slot, -1);
        }
        if weight > 0 {
            self.counters().0.count_eviction();
            self.label.evicted();
        }
        Some(claimed)
    }

    /// The second search (T4). A live duplicate wins. Of two pending slots the first in order goes on,
    /// whoever began it.
    #[inline(always)]
    fn unless_duplicate<'a>(
        &'a self,
        key: u64,
        ours: Claim<'a>,
        caller: &'a impl Caller,
    ) -> Option<Claim<'a>> {
        match self.duplicate_of(key, ours, caller) {
            Ok(None) => Some(ours),
            _ => hint::apart(self.resolve_duplicates(key, hint::apart(ours), caller)),
        }
    }

    #[cold]
    #[inline(never)]
    fn resolve_duplicates<'a>(
        &'a self,
        key: u64,
        mut ours: Claim<'a>,
        caller: &'a impl Caller,
    ) -> Option<Claim<'a>> {
        loop {
            match self.duplicate_of(key, ours, caller) {
                Ok(None) => return Some(ours),
                Ok(Some(duplicate)) if duplicate.order() < ours.order() => {
                    std::mem::replace(&mut ours, duplicate).cancel(key);
                }
                // If this fails the duplicate may have gone live, which the next search shows.
                Ok(Some(duplicate)) => duplicate.cancel(key),
                Err(()) => {
                    ours.cancel(key);
                    #[cfg(feature = "shared")]
                    if !self.memory.is_heap() {
                        ours.level.mend_marks(key);
                    }
                    return None;
                }
            }
        }
    }

    #[inline(always)]
    fn duplicate_of<'a>(
        &'a self,
        key: u64,
        ours: Claim<'a>,
        caller: &'a impl Caller,
    ) -> Duplicate<'a> {
        // Of two threads that each publish a pending slot and then search, at least one sees the
        // other's. The same holds between an insert and the start of growth (G4).
        fence_after_write();
        let search = ours.level.search(key, Some(ours.seen.slot));
        ours.table.is_latest(ours.level).then_some(()).ok_or(())?;
        if let Search::Pending(seen) = search {
            return Ok(Some(Claim { seen, ..ours }));
        }
        matches!(search, Search::Absent(_)).then_some(()).ok_or(())?;
        let Some(others) = caller.other_tables() else { return Ok(None) };
        hint::apart(duplicate_elsewhere(key, ours.table, others.chain([self])))
    }
}

/// Another pending slot of a key. It is an error if the key has a live one, or the table has grown.
type Duplicate<'a> = Result<Option<Claim<'a>>, ()>;

/// In any of `tables` but `searched`.
#[inline(never)]
fn duplicate_elsewhere<'a>(
    key: u64,
    searched: &Table,
    tables: impl Iterator<Item = &'a Table>,
) -> Duplicate<'a> {
    for table in tables.filter(|table| !std::ptr::eq(*table, searched)) {
        match table.search(key) {
            Some((_, Search::Live(_))) => return Err(()),
            Some((level, Search::Pending(seen))) => return Ok(Some(Claim { table, level, seen })),
            _ => {}
        }
    }
    Ok(None)
}

/// Copies a key to the next level. It takes only vacant slots, and never starts more growth.
struct Copier;

impl Caller for Copier {
    const MAY_GROW: bool = false;

    fn weigher(&self) -> impl Fn(Entry) -> u64 {
        |_| PINNED
    }
}
