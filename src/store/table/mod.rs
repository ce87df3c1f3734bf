//! The lock-free table: a map from 56-bit keys to entries, which grows or keeps one size.
//!
//! ```text
//! table   the latest of its levels, each twice as large as the one before
//! level   | shard 0 | shard 1 | ... | shard 31 |      a key's top 5 bits pick its shard
//! shard   | bucket | bucket | ... |                   its path has up to 16 of these
//! bucket  | slot slot slot slot | slot slot slot slot |   two cache lines
//! slot    | key, id | word |                          16 bytes, changed by one CAS
//! ```
//!
//! Comments cite these invariants, and `docs/design.md` argues them.
//!
//! - **T1.** A slot changes only as a whole or by being frozen, so a CAS proves its key, its id and its word at once.
//! - **T2.** A slot that has been used never looks unused again, and a newcomer takes the first
//!   unused slot on its path before any other in that bucket or beyond.
//! - **T3.** While a key lies past a bucket of its path, that bucket's mark counts it.
//! - **T4.** A key has at most one live slot, in all of a limiter's tables together.
//! - **T5.** No slot holds the same pending insert twice, and any thread can finish or cancel one.
//! - **T6.** A key never evicts itself.
//!
//! The invariants of growth, G1 to G4, are in `growth.rs`.

mod counters;
mod growth;
mod insert;
mod level;
mod numbers;
#[cfg(feature = "shared")]
mod recovery;
mod size;
mod slot;
mod vacancy;

use std::sync::atomic::AtomicBool;

use once_cell::race::OnceBox;

use super::array::Array;
use super::memory::Memory;
use crate::error::{Error, ErrorKind};
use crate::sync::{AtomicPtr, AtomicU64, Ordering, hint, thread_number, until_done};
use crate::trace::TableLabel;
use counters::Write;
pub(crate) use counters::{Counters, Totals};
pub(crate) use level::Level;
use level::Search;
pub(crate) use numbers::{Reusable, Updated};
pub(crate) use size::{KEY_MASK, SHORT_KEY_MASK, Size};
use size::{LEVELS, MOST_KEYS};
pub(crate) use slot::{Entry, IDS, Id, Snapshot};
pub use vacancy::WhenFull;

/// What to do with a key's entry.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    None,
    Put(Entry),
    Remove,
}

/// Why an update was not made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Denied {
    /// The key is new, and there is no room for it.
    Full,
    /// See [`Caller::is_current`].
    Outdated,
}

/// The weight of an entry that must stay.
pub(crate) const PINNED: u64 = u64::MAX;

/// What the table needs to know from whoever updates it.
pub(crate) trait Caller {
    const MAY_GROW: bool = true;

    /// Tells what taking another key's slot would forget: 0 for nothing, [`PINNED`] if that is not
    /// allowed.
    fn weigher(&self) -> impl Fn(Entry) -> u64;

    /// If a full table may evict, the weight that the newcomer will have.
    #[inline]
    fn evicts_for(&self) -> Option<u64> {
        None
    }

    /// Called before an entry of no weight loses its slot.
    #[inline]
    fn forget(&self, _entry: Entry) {}

    /// Whether the ids that the caller knows still mean what they did.
    #[inline]
    fn is_current(&self) -> bool {
        true
    }

    /// The other tables in which the key may be, if there can ever be any.
    #[inline]
    fn other_tables(&self) -> Option<impl Iterator<Item = &Table>> {
        None::<std::iter::Empty<_>>
    }
}

/// The words of `Table::status`.
const PROGRESS: usize = 0;
const IS_CROWDED: usize = 1;
const WATCHED_KEY: usize = 2;

pub(crate) struct Table {
    /// One of `levels`: the latest that this process has seen.
    latest: AtomicPtr<Level>,
    status: Array<AtomicU64>,
    /// A power of two of them.
    counters: Array<Counters>,
    /// None is freed before the table is, so a stalled thread can still read its own.
    levels: [OnceBox<Level>; LEVELS],
    size: Size,
    memory: Memory,
    /// Whether it has been given room in advance, so that no call should allocate. Relaxed: it only
    /// says when to grow.
    is_reserved: AtomicBool,
    /// Orders the tables of one limiter.
    precedence: u64,
    pub label: TableLabel,
}

impl Table {
    /// A table in this process's memory, which stands alone.
    pub(crate) fn new(size: Size) -> Result<Self, Error> {
        Self::in_memory(size, Memory::Heap, 0)
    }

    /// One with `max_keys` takes and touches all the memory that it will ever use.
    pub(crate) fn in_memory(size: Size, memory: Memory, precedence: u64) -> Result<Self, Error> {
        #[cfg(all(target_arch = "x86_64", not(dripgate_loom)))]
        crate::sync::detect_processor();
        let allocate = || {
            let (status, counters) = (memory.array(0, 3)?, memory.array(1, size.counter_shards())?);
            let (latest, levels) = (AtomicPtr::default(), Default::default());
            let table = Self {
                latest,
                status,
                counters,
                levels,
                size,
                memory,
                is_reserved: AtomicBool::new(false),
                precedence,
                label: TableLabel::default(),
            };
            let first = table.level(0)?;
            table.set_latest(first);
            if size.max_keys.is_some() && table.memory.is_heap() {
                first.touch();
            } else if cfg!(dripgate_loom) {
                // loom does not see a `OnceBox`, so it would take a later level for a data race.
                (1..LEVELS).try_for_each(|number| table.level(number).map(drop))?;
            }
            Some(table)
        };
        allocate().ok_or_else(|| {
            let message = match size.max_keys {
                Some(max_keys) => format!(
                    "cannot allocate a table for max_keys {max_keys}: it takes about 34 bytes per \
                     key, for at most {MOST_KEYS} keys; try a smaller one, such as 1000000"
                ),
                None => "there is no memory for a table".into(),
            };
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }

    pub(super) fn labelled(mut self, label: &TableLabel) -> Self {
        self.label = label.clone();
        self
    }

    /// `None` if the table does not grow that far, or there is no memory.
    fn level(&self, number: usize) -> Option<&Level> {
        let allocate = || Level::new(&self.size, number, &self.memory).map(Box::new).ok_or(());
        self.levels.get(number)?.get_or_try_init(allocate).ok()
    }

    #[inline]
    #[allow(unsafe_code)]
    pub(crate) fn latest(&self) -> &Level {
        // SAFETY: it has pointed to a box in `levels` since `in_memory`, and those outlive `&self`.
        // Acquire: shows the level's fields.
        unsafe { &*self.latest.load(Ordering::Acquire) }
    }

    fn set_latest(&self, level: &Level) {
        // Release: pairs with `latest`. If a stalled thread puts an older one back, the next search
        // that misses puts it right.
        self.latest.store(std::ptr::from_ref(level).cast_mut(), Ordering::Release);
    }

    /// This thread's counters, and their index.
    #[inline(always)]
    fn counters(&self) -> (&Counters, usize) {
        let index = thread_number() & (self.counters.len() - 1);
        (&self.counters[index], index)
    }

    #[inline(always)]
    fn begin_write(&self) -> Write<'_> {
        let (counters, index) = self.counters();
        counters.begin_write(index)
    }

    /// Starts loading the key's home line.
    #[inline]
    pub(crate) fn prefetch(&self, key: u64) {
        hint::prefetch(self.latest().home_lines(key)[0]);
    }

    /// Whether its home bucket shows that the key has no entry, as it does for most absent keys.
    #[inline(always)]
    pub(crate) fn surely_lacks(&self, key: u64) -> bool {
        let level = self.latest();
        level.is_migrated() && level.lacks_at_home(key)
    }

    /// The key's entry.
    #[inline(always)]
    pub(crate) fn get(&self, key: u64) -> Option<Entry> {
        if self.surely_lacks(key) { None } else { self.look_up(key) }
    }

    #[inline(never)]
    fn look_up(&self, key: u64) -> Option<Entry> {
        let level = self.latest();
        if level.is_migrated() {
            let seen = level.home_lines(key)[0].select(|tag| tag.is_for(key)).read();
            if seen.tag.is_for(key) && seen.is_live() && !seen.is_frozen() {
                return Some(seen.entry());
            }
        }
        self.find(key).map(|(_, seen)| seen.entry())
    }

    #[inline(never)]
    fn find(&self, key: u64) -> Option<(&Level, Snapshot<'_>)> {
        match self.search(key)? {
            (level, Search::Live(seen)) => Some((level, seen)),
            _ => None,
        }
    }

    /// What the latest level holds of the key, which is never [`Search::Frozen`]. `None` only if
    /// another process has grown the table and this one cannot map that level.
    #[inline(always)]
    fn search(&self, key: u64) -> Option<(&Level, Search<'_>)> {
        let level = self.latest();
        if level.is_migrated()
            && let search = level.search(key, None)
            && self.is_conclusive(level, search)
        {
            return Some((level, search));
        }
        hint::rarely();
        hint::apart(self.search_during_growth(key))
    }

    #[inline(never)]
    fn search_during_growth(&self, key: u64) -> Option<(&Level, Search<'_>)> {
        loop {
            let level = self.help_grow(Some(key))?;
            match level.search(key, None) {
                search if self.is_conclusive(level, search) => return Some((level, search)),
                // Only a damaged file has a frozen slot in its latest level.
                _ if self.is_latest(level) => return None,
                _ => {}
            }
        }
    }

    #[inline(always)]
    fn is_conclusive(&self, level: &Level, search: Search<'_>) -> bool {
        match search {
            Search::Live(_) => true,
            Search::Pending(_) | Search::Absent(_) => self.is_latest(level),
            Search::Frozen => false,
        }
    }

    /// Has `decide` choose what becomes of the key's entry, and makes that change as one step. It
    /// is called again whenever another thread got in first, so it must change nothing itself.
    #[inline]
    pub(crate) fn update<R>(
        &self,
        key: u64,
        caller: &impl Caller,
        mut decide: impl FnMut(Option<Entry>) -> (Change, R),
    ) -> Result<R, Denied> {
        until_done(|| self.try_update(key, caller, &mut decide).transpose())
    }

    /// The same, or `None` if it lost a race.
    #[inline(always)]
    pub(crate) fn try_update<R>(
        &self,
        key: u64,
        caller: &impl Caller,
        mut decide: impl FnMut(Option<Entry>) -> (Change, R),
    ) -> Result<Option<R>, Denied> {
        let (level, search) = self.search(key).ok_or(Denied::Full)?;
        let (found, is_elsewhere) = match search {
            Search::Live(seen) => (Some((level, seen)), false),
            _ => (caller.other_tables().and_then(|mut all| all.find_map(|it| it.find(key))), true),
        };
        caller.is_current().then_some(()).ok_or(Denied::Outdated)?;
        let (change, result) = decide(found.map(|(_, seen)| seen.entry()));
        let is_done = match (found, change) {
            (_, Change::None) | (None, Change::Remove) => true,
            (None, Change::Put(entry)) => {
                return self.insert((level, search), (key, entry, result), caller, decide);
            }
            (Some((level, seen)), Change::Remove) => level.vacate(key, seen),
            // With nothing to bring along, the key can move to the table where it belongs.
            (Some((level, seen)), _) if is_elsewhere && caller.weigher()(seen.entry()) == 0 => {
                caller.forget(seen.entry());
                level.vacate(key, seen);
                false
            }
            (Some((_, seen)), Change::Put(entry)) if entry.id == seen.entry().id => {
                seen.replace_word(entry.word)
            }
            (Some((_, seen)), Change::Put(entry)) => {
                let _write = self.begin_write();
                caller.is_current().then_some(()).ok_or(Denied::Outdated)?;
                seen.replace(key, entry)
            }
        };
        Ok(is_done.then_some(result))
    }

    /// Each key with its entry, each read at its own instant. A key that is there all along comes
    /// once. If the table grows meanwhile, its entry may be the one that it had then.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (u64, Entry)> {
        self.finish_growing().into_iter().flat_map(|level| {
            let live = level.slots().map(|slot| slot.read()).filter(Snapshot::is_live);
            live.map(|seen| (level.key_of(&seen), seen.entry()))
        })
    }

    /// Whether every write that gives a slot a new id, and that began before this call, has ended.
    pub(crate) fn is_idle(&self) -> bool {
        self.counters.iter().all(Counters::is_idle)
    }

    pub(crate) fn count_refusal(&self) {
        self.counters().0.count_refusal();
    }

    pub(crate) fn add_counts_to(&self, totals: &mut Totals) {
        self.counters.iter().for_each(|counters| counters.add_to(totals));
    }

    pub(crate) fn bytes(&self) -> usize {
        let levels = self.levels.iter().filter_map(OnceBox::get).map(Level::bytes);
        size_of::<Self>() + size_of_val(&*self.counters) + levels.sum::<usize>()
    }
}
