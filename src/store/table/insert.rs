//! Giving a key a slot, and making sure that it has no other.
//!
//! A slot of the home bucket that has never been used takes one CAS: two inserts of one key pick the
//! same (T2). Any other is first claimed as pending, and goes live once a second search has found no
//! duplicate. That follows Purcell and Harris, "Non-blocking hashtables with open addressing".

use std::hint::select_unpredictable;

use super::counters::Write;
use super::level::{Found, Level, Search};
use super::slot::{LINE_SLOTS, Snapshot};
use super::{Caller, Change, Denied, Entry, IS_CROWDED, PINNED, Table, WATCHED_KEY};
use crate::sync::{Ordering, fence_after_write, hint};

/// The share of slots in debt, in percent, from which a table grows or evicts. Just after growth a
/// key then has 91 bytes, the old levels included.
const CROWDED_PERCENT: usize = 72;
/// The lines from which that share is estimated, to about 1.3%.
const SAMPLED_LINES: usize = 1024;
/// One in this many newcomers that meet a full bucket takes that sample, or fewer in a large table.
const FEWEST_PER_SAMPLE: usize = if cfg!(any(dripgate_loom, fuzzing)) { 1 } else { 256 };

/// Up to this size, 256 KiB, a table also grows for keys that recover and come back.
const ROOMY_SLOTS: usize = 1 << 14;
/// The inserts for which one newcomer is watched.
const WATCHED_WRITES: u64 = 4096;

/// What happens to a new key when the table is full of keys in debt and cannot grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum WhenFull {
    /// Forget a key that has used little, so that heavy users outlast a flood of light ones. Choose
    /// it for keys that strangers can invent, such as addresses. A flood of equally heavy keys can
    /// still reset a key.
    EvictLeastUsed,
    /// Never forget a debt: refuse the newcomer with [`Outcome::TableFull`](crate::Outcome).
    #[default]
    Refuse,
}

/// A slot that a newcomer could take, and what that would forget.
#[derive(Clone, Copy)]
struct Vacancy<'a> {
    found: Found<'a>,
    weight: u64,
}

/// A pending slot, and where it is.
#[derive(Clone, Copy)]
struct Claim<'a> {
    table: &'a Table,
    level: &'a Level,
    found: Found<'a>,
}

impl Claim<'_> {
    /// An order that all threads and processes agree on.
    fn order(&self) -> (u64, u64) {
        (self.table.precedence, self.found.seen.word)
    }

    fn cancel(&self, key: u64) {
        self.level.vacate(key, &self.found);
    }
}

#[inline(always)]
fn weight_of(seen: &Snapshot<'_>, caller: &impl Caller) -> u64 {
    if seen.is_live() && !seen.is_frozen() {
        return caller.weight(seen.entry());
    }
    hint::rarely();
    if seen.is_vacant() && !seen.is_frozen() { 0 } else { PINNED }
}

impl Table {
    /// Stores `entry` for a key that `search` did not find. `None` if it lost a race.
    #[inline(always)]
    pub(super) fn insert<R>(
        &self,
        (level, search): (&Level, Search<'_>),
        (key, entry, result): (u64, Entry, R),
        caller: &impl Caller,
        decide: &mut impl FnMut(Option<Entry>) -> (Change, R),
    ) -> Result<Option<R>, Denied> {
        let mut write = self.counters().0.begin_write();
        caller.is_current().then_some(()).ok_or(Denied::Outdated)?;
        if let Search::Absent { pending: None, unused: Some(unused) } = search
            && caller.other_tables().is_none()
        {
            write.has_inserted = unused.seen.replace(key, entry);
            return Ok(write.has_inserted.then_some(result));
        }
        let Some(claim) = self.claim_unique((level, search), key, &write, caller)? else {
            return Ok(None);
        };
        // Anew: a duplicate may have come, recovered and gone since the first decision.
        let (change, result) = decide(None);
        let Change::Put(entry) = change else {
            claim.cancel(key);
            return Ok(Some(result));
        };
        write.has_inserted = claim.found.seen.replace(key, entry);
        Ok(write.has_inserted.then_some(result))
    }

    /// Stores a key from the level before, if `is_wanted` still holds at the last moment (G2). False
    /// if it lost a race.
    pub(super) fn insert_copy(
        &self,
        level: &Level,
        (key, entry): (u64, Entry),
        is_wanted: impl Fn() -> bool,
    ) -> bool {
        let search = match level.search(key, None) {
            Search::Live(_) | Search::Frozen => return true,
            Search::Absent { pending: None, unused: Some(unused) } => {
                return !is_wanted() || unused.seen.replace(key, entry);
            }
            absent => absent,
        };
        let write = self.counters().0.begin_write();
        match self.claim_unique((level, search), key, &write, &Copier) {
            Ok(Some(claim)) if is_wanted() => claim.found.seen.replace(key, entry),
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
    fn claim_unique<'a, C: Caller>(
        &'a self,
        (level, search): (&'a Level, Search<'a>),
        key: u64,
        write: &Write<'_>,
        caller: &'a C,
    ) -> Result<Option<Claim<'a>>, Denied> {
        let found = match search {
            Search::Absent { pending: Some(pending), .. } => Some(pending),
            _ if C::MAY_GROW && self.keys_return(level, key, write) && self.grow(level) => None,
            _ => match self.choose_slot(level, key, caller)? {
                Some(vacancy) => self.claim(level, vacancy, (key, write), caller),
                None => None,
            },
        };
        let Some(found) = found else { return Ok(None) };
        Ok(self.resolve_duplicates(key, Claim { table: self, level, found }, caller))
    }

    /// Whether a small table keeps giving slots to the same keys. Those that recover between their
    /// calls would take each other's for ever, at several times the cost of a check. It watches one
    /// newcomer at a time, so keys that come only once are never taken for such.
    #[inline]
    fn keys_return(&self, level: &Level, key: u64, write: &Write<'_>) -> bool {
        let slots = level.lines().len() * LINE_SLOTS;
        if slots >= ROOMY_SLOTS || self.size.max_keys.is_some() || self.size.is_for_few_keys() {
            return false;
        }
        // Relaxed: it only says when to grow.
        let (watched, mark) = (&self.status[WATCHED_KEY], key << 1 | 1);
        let has_returned = watched.load(Ordering::Relaxed) == mark;
        if has_returned || (write.number + 1).is_multiple_of(WATCHED_WRITES) {
            watched.store(if has_returned { 0 } else { mark }, Ordering::Relaxed);
        }
        has_returned
    }

    /// Whether a new key would get a slot.
    pub(crate) fn has_room(&self, key: u64, caller: &impl Caller) -> bool {
        self.level_for(key).is_some_and(|level| {
            self.size.rows(level.number + 1).is_some()
                || self.vacancy(level, key, caller, caller.evicts_for()).is_some()
                || self.get(key).is_some()
        })
    }

    /// `None` if the table has grown, or the key has been inserted meanwhile.
    #[inline(always)]
    fn choose_slot<'a, C: Caller>(
        &'a self,
        level: &'a Level,
        key: u64,
        caller: &C,
    ) -> Result<Option<Vacancy<'a>>, Denied> {
        // What `vacancy` would choose under churn, in far fewer steps.
        let [home, other] = level.home_lines(key);
        if !home.has_unused() && !other.has_unused() && !self.is_crowded() {
            let seen = home.0[0].read_halves();
            if weight_of(&seen, caller) == 0 {
                return Ok(Some(Vacancy {
                    found: Found { seen, line: level.home(key) },
                    weight: 0,
                }));
            }
        }
        let can_grow = self.size.rows(level.number + 1).is_some();
        let vacancy = self.vacancy(level, key, caller, caller.evicts_for().filter(|_| !can_grow));
        match vacancy {
            Some(it) if it.weight == 0 && level.is_at_home(key, it.found.line) => Ok(vacancy),
            _ => self.choose_when_crowded(level, key, vacancy, caller),
        }
    }

    #[inline(never)]
    fn choose_when_crowded<'a, C: Caller>(
        &'a self,
        level: &'a Level,
        key: u64,
        mut vacancy: Option<Vacancy<'a>>,
        caller: &C,
    ) -> Result<Option<Vacancy<'a>>, Denied> {
        // About once for each 1% of the slots that fill. Its low bits do not affect a key's place.
        let per_sample = FEWEST_PER_SAMPLE.max(level.lines().len() / 128).next_power_of_two();
        let samples = C::MAY_GROW && (key as usize).is_multiple_of(per_sample);
        if (samples && self.sample_load(level, caller) || vacancy.is_none() && C::MAY_GROW)
            && self.grow(level)
        {
            return Ok(None);
        }
        if vacancy.is_some_and(|it| it.weight == 0) {
            return Ok(vacancy);
        }
        if vacancy.is_none() && caller.evicts_for().is_some() {
            vacancy = self.vacancy(level, key, caller, caller.evicts_for());
        }
        // A duplicate may have taken the last slot, or be the very key that was chosen (T6).
        let is_absent = matches!(level.search(key, None), Search::Absent { pending: None, .. });
        if !is_absent || !self.is_latest(level) {
            return Ok(None);
        }
        caller.is_current().then_some(()).ok_or(Denied::Outdated)?;
        vacancy.or_else(|| self.abandoned_slot(level, key)).map(Some).ok_or(Denied::Full)
    }

    /// The first slot on the path that forgets nothing. Failing that, if the newcomer of this weight
    /// may evict, the lightest key's.
    #[inline(always)]
    fn vacancy<'a>(
        &self,
        level: &'a Level,
        key: u64,
        caller: &impl Caller,
        evicts_for: Option<u64>,
    ) -> Option<Vacancy<'a>> {
        let mut lightest: Option<Vacancy<'a>> = None;
        for first in level.path(key) {
            let lines = [first, first ^ 1].map(|line| (line, level.lines().get(line)));
            for (line, slots) in lines {
                let slots = slots?;
                if slots.has_unused()
                    && let Some(slot) = slots.first_unused(slots.tags())
                {
                    return Some(Vacancy {
                        found: Found { seen: slot.as_unused(), line },
                        weight: 0,
                    });
                }
            }
            for (line, slots) in lines {
                let slots = slots?;
                let (mut slot, mut least, mut weightless) = (&slots.0[0], PINNED, 0);
                for other in &slots.0 {
                    let weight = weight_of(&other.read_halves(), caller);
                    slot = select_unpredictable(weight < least, other, slot);
                    (least, weightless) =
                        (least.min(weight), weightless + usize::from(weight == 0));
                    if weight == 0 && evicts_for.is_none() {
                        break;
                    }
                }
                if least > 0
                    && (evicts_for.is_none() || lightest.is_some_and(|it| it.weight <= least))
                {
                    continue;
                }
                let seen = slot.read_halves();
                let vacancy =
                    Vacancy { found: Found { seen, line }, weight: weight_of(&seen, caller) };
                if vacancy.weight == 0 {
                    if evicts_for.is_some() && 2 * weightless >= LINE_SLOTS {
                        self.set_crowded(false);
                    }
                    return Some(vacancy);
                } else if least == 0 {
                    // It has just been taken, but others here may be free. No claim of it as unused
                    // succeeds (T2), so the insert starts again.
                    let found = Found { seen: slot.as_unused(), line };
                    return Some(Vacancy { found, weight: 0 });
                } else if evicts_for.is_some() && vacancy.weight != PINNED {
                    lightest = Some(vacancy);
                }
            }
            // In a flood, a search of the whole path would only find another key as light.
            if lightest.is_some_and(|it| Some(it.weight) <= evicts_for) && self.is_crowded() {
                break;
            }
        }
        lightest
    }

    /// As a last resort, the slot of an insert that has been pending while very many others began:
    /// its thread is frozen, or its process dead.
    #[cold]
    fn abandoned_slot<'a>(&self, level: &'a Level, key: u64) -> Option<Vacancy<'a>> {
        let lines = level.path(key).flat_map(|first| [first, first ^ 1]);
        let slots = |line: usize| {
            let slots = level.lines().get(line).into_iter().flat_map(|slots| &slots.0);
            slots.map(move |slot| Found { seen: slot.read(), line })
        };
        let is_abandoned = |found: &Found<'_>| {
            let (number, shard) = (found.seen.word >> 8, found.seen.word as u8);
            found.seen.is_pending()
                && !found.seen.is_frozen()
                && self.counters.get(usize::from(shard)).is_none_or(|counters| {
                    counters.begin_write().number.wrapping_sub(number) > ABANDONED_AFTER
                })
        };
        lines.flat_map(slots).find(is_abandoned).map(|found| Vacancy { found, weight: 0 })
    }

    #[inline(always)]
    fn claim<'a>(
        &self,
        level: &'a Level,
        Vacancy { found, weight }: Vacancy<'a>,
        (key, write): (u64, &Write<'_>),
        caller: &impl Caller,
    ) -> Option<Found<'a>> {
        let (counters, shard) = self.counters();
        if weight == 0 && found.seen.is_live() {
            caller.forget(found.seen.entry());
        }
        if !level.is_at_home(key, found.line) {
            level.count_overflow(key, found.line, 1);
        }
        let Some(seen) = found.seen.claim(key, write.number << 8 | shard as u64) else {
            level.count_overflow(key, found.line, -1);
            return None;
        };
        let former = level.key_of(&found);
        if !found.seen.is_vacant() && !level.is_at_home(former, found.line) {
            level.count_overflow(former, found.line, -1);
        }
        if weight > 0 {
            counters.count_eviction();
            self.label.evicted();
        }
        Some(Found { seen, ..found })
    }

    /// The second search (T4). A live duplicate wins. Of two pending slots the first in order goes on,
    /// whoever began it.
    #[inline(always)]
    fn resolve_duplicates<'a>(
        &'a self,
        key: u64,
        mut ours: Claim<'a>,
        caller: &'a impl Caller,
    ) -> Option<Claim<'a>> {
        loop {
            // Of two threads that each publish a pending slot and then search, at least one sees
            // the other's. The same holds between an insert and the start of growth (G4).
            fence_after_write();
            let skipped = Some(ours.found.seen.slot);
            let mut duplicate = match ours.level.search(key, skipped) {
                Search::Absent { pending, .. } if ours.table.is_latest(ours.level) => {
                    Ok(pending.map(|found| Claim { found, ..ours }))
                }
                _ => Err(()),
            };
            if let (Ok(None), Some(others)) = (duplicate, caller.other_tables()) {
                duplicate = duplicate_elsewhere(key, ours.table, others.chain([self]));
            }
            match duplicate {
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

    #[inline]
    fn is_crowded(&self) -> bool {
        // Relaxed, here and below: it only says how far a search for a slot goes.
        self.status[IS_CROWDED].load(Ordering::Relaxed) != 0
    }

    #[inline]
    fn set_crowded(&self, is_crowded: bool) {
        if self.is_crowded() != is_crowded {
            self.status[IS_CROWDED].store(is_crowded.into(), Ordering::Relaxed);
        }
    }

    /// Whether the level is crowded with keys in debt. Hashes are even, so its first lines will do.
    #[cold]
    fn sample_load(&self, level: &Level, caller: &impl Caller) -> bool {
        let lines = &level.lines()[..level.lines().len().min(SAMPLED_LINES)];
        let slots = lines.iter().flat_map(|line| &line.0);
        let in_debt = slots.filter(|slot| weight_of(&slot.read_halves(), caller) > 0).count();
        let is_crowded = 100 * in_debt >= CROWDED_PERCENT * lines.len() * LINE_SLOTS;
        self.set_crowded(is_crowded && self.size.rows(level.number + 1).is_none());
        is_crowded
    }
}

/// The writes that may begin on an insert's counters before a full table takes its slot. Each
/// newcomer that is refused because of the slot is one, so even an idle table gets it back.
const ABANDONED_AFTER: u64 = 64;

/// A pending slot of the key in any of `tables` but `searched`. It is an error if one has it live.
#[inline(never)]
fn duplicate_elsewhere<'a>(
    key: u64,
    searched: &Table,
    tables: impl Iterator<Item = &'a Table>,
) -> Result<Option<Claim<'a>>, ()> {
    for table in tables.filter(|table| !std::ptr::eq(*table, searched)) {
        match table.search(key, None) {
            Some((_, Search::Live(_))) => return Err(()),
            Some((level, Search::Absent { pending: Some(found), .. })) => {
                return Ok(Some(Claim { table, level, found }));
            }
            _ => {}
        }
    }
    Ok(None)
}

/// Copies a key to the next level. It takes only vacant slots, and never starts more growth.
struct Copier;

impl Caller for Copier {
    const MAY_GROW: bool = false;

    fn weight(&self, _: Entry) -> u64 {
        PINNED
    }
}

#[cfg(all(test, not(dripgate_loom)))]
mod tests {
    use crate::store::table::{KEY_MASK, Size, Table};

    /// The bytes that a table gains by calls of these keys, each of which recovers at once.
    fn growth(keys: impl Iterator<Item = u64>) -> usize {
        let table = Table::new(Size::new(None)).unwrap();
        let before = table.bytes();
        for key in keys.map(|key| fastrand::Rng::with_seed(key).u64(..) & KEY_MASK) {
            table.update_number(key, |_| true, |_| Some(1));
        }
        table.bytes() - before
    }

    #[test]
    fn recovered_keys_grow_a_table_only_if_they_come_back_and_only_a_little() {
        assert_eq!(growth(0..100_000), 0);
        assert!((48_000..540_000).contains(&growth((0..1_000).cycle().take(100_000))));
        let among_a_flood =
            (0..300_000).map(|call| if call % 3 == 0 { call % 1_500 } else { call });
        assert!(growth(among_a_flood) < 540_000);
    }
}
