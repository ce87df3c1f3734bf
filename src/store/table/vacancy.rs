//! Choosing the slot that a newcomer takes, and when to grow or evict instead.

use std::hint::select_unpredictable;

use super::counters::Nonce;
use super::level::{Level, Search};
use super::slot::{LINE_SLOTS, Line, Snapshot};
use super::{Caller, Denied, Entry, IS_CROWDED, PINNED, Table, WATCHED_KEY};
use crate::sync::{Ordering, hint};

/// The share of slots in debt, in percent, from which a table grows or evicts. Just after growth a
/// key then has 91 bytes, the old levels included.
const CROWDED_PERCENT: usize = 72;
/// The lines from which that share is estimated, to about 1.3%.
const SAMPLED_LINES: usize = 1024;
/// One in this many newcomers that meet a full bucket takes that sample, or fewer in a large table.
const FEWEST_PER_SAMPLE: usize = if cfg!(any(dripgate_loom, fuzzing)) { 1 } else { 256 };

/// Up to this size, 256 KiB, a table grows sooner, and also for keys that recover and come back.
const ROOMY_SLOTS: usize = 1 << 14;
/// The share in debt from which such a table grows, since some keys then lie past their homes.
const ROOMY_PERCENT: usize = 35;
/// The inserts for which one newcomer is watched.
const WATCHED_WRITES: u64 = 4096;

/// The writes that may begin on an insert's counters before a full table takes its slot. Each
/// newcomer that is refused because of the slot is one, so even an idle table gets it back.
const ABANDONED_AFTER: u64 = 64;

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
pub(super) struct Vacancy<'a> {
    pub seen: Snapshot<'a>,
    pub weight: u64,
}

#[inline(always)]
fn weight_of(seen: Snapshot<'_>, weigh: &impl Fn(Entry) -> u64) -> u64 {
    if seen.is_live() && !seen.is_frozen() {
        return weigh(seen.entry());
    }
    hint::rarely();
    if seen.is_vacant() && !seen.is_frozen() { 0 } else { PINNED }
}

/// The line's lightest slot, and how many of its slots forget nothing.
#[inline(always)]
fn lightest_in<'a>(line: &'a Line, weigh: &impl Fn(Entry) -> u64) -> (Vacancy<'a>, usize) {
    let (mut lightest, mut least, mut weightless) = (&line.0[0], PINNED, 0);
    for slot in &line.0 {
        let weight = weight_of(slot.read_halves(), weigh);
        lightest = select_unpredictable(weight < least, slot, lightest);
        (least, weightless) = (least.min(weight), weightless + usize::from(weight == 0));
    }
    let seen = lightest.read_halves();
    let vacancy = match weight_of(seen, weigh) {
        // It has just been taken, but others here may be free. No claim of it as unused succeeds
        // (T2), so the insert starts again.
        1.. if least == 0 => Vacancy { seen: lightest.as_unused(), weight: 0 },
        weight => Vacancy { seen, weight },
    };
    (vacancy, weightless)
}

impl Table {
    /// Whether a new key would get a slot.
    pub(crate) fn has_room(&self, key: u64, caller: &impl Caller) -> bool {
        self.search(key).is_some_and(|(level, _)| {
            self.can_grow(level)
                || self.vacancy(level, key, caller, caller.evicts_for()).is_some()
                || self.get(key).is_some()
        })
    }

    #[inline]
    fn can_grow(&self, level: &Level) -> bool {
        self.size.rows(level.number + 1).is_some()
    }

    /// `None` if the table has grown, or the key has been inserted meanwhile.
    #[inline(always)]
    pub(super) fn choose_slot<'a, C: Caller>(
        &'a self,
        level: &'a Level,
        (key, nonce): (u64, Nonce),
        caller: &C,
    ) -> Result<Option<Vacancy<'a>>, Denied> {
        if C::MAY_GROW
            && self.grows_freely(level)
            && self.keys_return(key, nonce)
            && self.grow(level)
        {
            return Ok(None);
        }
        // What `vacancy` would choose under churn, in far fewer steps.
        let [home, other] = level.home_lines(key);
        if !home.has_unused() && !other.has_unused() && !self.is_crowded() {
            let seen = home.0[0].read_halves();
            if weight_of(seen, &caller.weigher()) == 0 {
                return Ok(Some(Vacancy { seen, weight: 0 }));
            }
        }
        hint::apart(self.choose_on_path(level, key, caller))
    }

    #[inline(never)]
    fn choose_on_path<'a, C: Caller>(
        &'a self,
        level: &'a Level,
        key: u64,
        caller: &C,
    ) -> Result<Option<Vacancy<'a>>, Denied> {
        let evicts_for = caller.evicts_for();
        let mut vacancy =
            self.vacancy(level, key, caller, evicts_for.filter(|_| !self.can_grow(level)));
        if vacancy.is_some_and(|it| it.weight == 0 && level.is_at_home(key, it.seen.slot)) {
            return Ok(vacancy);
        }
        if C::MAY_GROW
            && (vacancy.is_none() || self.is_due_to_grow(level, key, caller))
            && self.grow(level)
        {
            return Ok(None);
        }
        if vacancy.is_some_and(|it| it.weight == 0) {
            return Ok(vacancy);
        }
        if vacancy.is_none() && evicts_for.is_some() {
            vacancy = self.vacancy(level, key, caller, evicts_for);
        }
        // A duplicate may have taken the last slot, or be the very key that was chosen (T6).
        let is_absent = matches!(level.search(key, None), Search::Absent(_));
        if !is_absent || !self.is_latest(level) {
            return Ok(None);
        }
        caller.is_current().then_some(()).ok_or(Denied::Outdated)?;
        vacancy.or_else(|| self.abandoned_slot(level, key)).map(Some).ok_or(Denied::Full)
    }

    /// Whether the table is so small that speed matters more than its memory.
    #[inline]
    fn grows_freely(&self, level: &Level) -> bool {
        let is_small = level.lines().len() * LINE_SLOTS < ROOMY_SLOTS;
        is_small
            && self.size.max_keys.is_none()
            && !self.size.is_for_few_keys()
            && !self.is_reserved.load(Ordering::Relaxed)
    }

    /// Whether a small table keeps giving slots to the same keys. Those that recover between their
    /// calls would take each other's for ever, at several times the cost of a check. It watches one
    /// newcomer at a time, so keys that come only once are never taken for such.
    #[inline]
    fn keys_return(&self, key: u64, nonce: Nonce) -> bool {
        // Relaxed: it only says when to grow.
        let (watched, mark) = (&self.status[WATCHED_KEY], key << 1 | 1);
        let has_returned = watched.load(Ordering::Relaxed) == mark;
        if has_returned || (nonce.number() + 1).is_multiple_of(WATCHED_WRITES) {
            watched.store(if has_returned { 0 } else { mark }, Ordering::Relaxed);
        }
        has_returned
    }

    /// The first slot on the path that forgets nothing. Failing that, if the newcomer of this weight
    /// may evict, the lightest key's.
    #[inline]
    fn vacancy<'a>(
        &self,
        level: &'a Level,
        key: u64,
        caller: &impl Caller,
        evicts_for: Option<u64>,
    ) -> Option<Vacancy<'a>> {
        let (weigh, mut lightest) = (caller.weigher(), None::<Vacancy<'a>>);
        for first in level.path(key) {
            for line in level.lines_from(first) {
                if line.has_unused()
                    && let Some(slot) = line.first_unused(line.tags())
                {
                    return Some(Vacancy { seen: slot.as_unused(), weight: 0 });
                }
            }
            for line in level.lines_from(first) {
                let (vacancy, weightless) = lightest_in(line, &weigh);
                if vacancy.weight == 0 {
                    if 2 * weightless >= LINE_SLOTS {
                        self.set_crowded(false);
                    }
                    return Some(vacancy);
                } else if evicts_for.is_some()
                    && vacancy.weight < lightest.map_or(PINNED, |it| it.weight)
                {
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
        let is_abandoned = |seen: &Snapshot<'_>| {
            let nonce = Nonce(seen.word);
            seen.is_pending()
                && !seen.is_frozen()
                && self.counters.get(nonce.index()).is_none_or(|counters| {
                    let latest = counters.begin_write(nonce.index()).nonce;
                    latest.number().wrapping_sub(nonce.number()) > ABANDONED_AFTER
                })
        };
        let abandoned = level.slots_on_path(key).map(|slot| slot.read()).find(is_abandoned);
        abandoned.map(|seen| Vacancy { seen, weight: 0 })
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

    /// For a newcomer that has found no room at home. It also notes whether the table is crowded.
    fn is_due_to_grow(&self, level: &Level, key: u64, caller: &impl Caller) -> bool {
        if self.grows_freely(level) {
            return percent_in_debt(level, level.lines().len() / 8, caller) >= ROOMY_PERCENT;
        }
        // About once for each 1% of the slots that fill. Its low bits do not affect a key's place.
        let per_sample = FEWEST_PER_SAMPLE.max(level.lines().len() / 128).next_power_of_two();
        if self.is_crowded() || !(key as usize).is_multiple_of(per_sample) {
            return false;
        }
        let is_crowded = percent_in_debt(level, SAMPLED_LINES, caller) >= CROWDED_PERCENT;
        self.set_crowded(is_crowded && !self.can_grow(level));
        is_crowded
    }
}

/// Of the slots in the level's first lines, which will do because hashes are even.
#[inline(never)]
fn percent_in_debt(level: &Level, lines: usize, caller: &impl Caller) -> usize {
    let (slots, weigh) = (level.lines().len().min(lines) * LINE_SLOTS, caller.weigher());
    let in_debt = level.slots().take(slots).filter(|it| weight_of(it.read_halves(), &weigh) > 0);
    100 * in_debt.count() / slots
}

#[cfg(all(test, not(dripgate_loom)))]
mod tests {
    use super::ABANDONED_AFTER;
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

    #[test]
    fn a_full_table_takes_a_pending_slot_only_once_its_insert_is_abandoned() {
        let table = Table::new(Size::new(Some(8))).unwrap();
        for slot in table.latest().slots_on_path(7) {
            slot.read().claim(8, table.begin_write().nonce.0).unwrap();
        }
        assert_eq!(table.entries().count(), 0);
        let is_refused = |_: &u64| {
            table.put_number(7, 1);
            table.number(7).is_none()
        };
        let refusals = (0..ABANDONED_AFTER).take_while(is_refused).count() as u64;
        assert!((1..ABANDONED_AFTER).contains(&refusals), "{refusals}");
    }
}
