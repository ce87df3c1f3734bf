//! Bringing a file's keys through a reboot.
//!
//! After a power cut each page is as it was at some time since the last flush, so slots, marks and
//! levels need not agree. Nothing is repaired: every slot is read by itself, and the keys that are
//! still in debt go into a new file.

use std::collections::HashMap;
use std::sync::Arc;

use super::plans::{id_of, place_of, plan_of};
use crate::algorithm::{Gauge, with_gauge};
use crate::clock::Clock;
use crate::engine::Plan;
use crate::engine::word::HAS_ACCOUNT;
use crate::error::{Error, ErrorKind};
use crate::store::file::{BLOCKS, OVERFLOW_TIER, POLICIES, SharedFile};
use crate::store::table::{Change, Entry, Reusable, Size, Table};

/// A key's entry, and where it was found.
#[derive(Clone, Copy)]
struct Recovered {
    entry: Entry,
    /// `None` if it can be forgotten.
    debt: Option<u64>,
    table: u8,
    level: u8,
}

pub(super) fn recover(
    old: &Arc<SharedFile>,
    new: &Arc<SharedFile>,
    clock: Option<&Clock>,
) -> Result<(), Error> {
    let now = clock.map_or_else(|| new.now(), Clock::now);
    let plan = |place| Some(plan_of(&old.policy(place)?, id_of(place), 0));
    let plans: Vec<Option<Plan>> = (0..POLICIES).map_while(plan).collect();
    let debt_of_count = |entry: Entry| match plans.get(place_of(entry.id))? {
        // A calendar window goes by the wall clock, which may not have been set yet.
        Some(Plan { params, .. }) if !params.algorithm.is_calendar() => {
            let used = with_gauge!(params, entry.word % HAS_ACCOUNT, now, |gauge| gauge.used());
            Some(used).filter(|used| *used > 0)
        }
        _ => Some(entry.word),
    };
    let counts = old.announced_tables().filter(|table| *table != BLOCKS);
    write(new, read(old, counts, debt_of_count)?)?;
    let blocks = old.announced_tables().filter(|table| *table == BLOCKS);
    write(new, read(old, blocks, |block| Some(block.word).filter(|end| *end > now))?)
}

fn read(
    file: &Arc<SharedFile>,
    tables: impl Iterator<Item = usize>,
    debt: impl Fn(Entry) -> Option<u64>,
) -> Result<impl Iterator<Item = (u64, Recovered)>, Error> {
    let mut keys = HashMap::<u64, Recovered, ahash::RandomState>::default();
    for index in tables {
        let table = file.table(index)?;
        for level in file.levels_to_recover(index) {
            let unreadable = || Error::new(ErrorKind::Io, "cannot map a table of the shared file");
            for (key, entry) in table.entries_of_level(level).ok_or_else(unreadable)? {
                let found =
                    Recovered { entry, debt: debt(entry), table: index as u8, level: level as u8 };
                let known = keys.entry(key).or_insert(found);
                // A later level's copy is the later state. Of any other duplicates, one is from a stale page.
                if (known.table != found.table || known.level == found.level)
                    && found.debt > known.debt
                {
                    *known = found;
                }
            }
        }
    }
    Ok(keys.into_iter().filter(|(_, found)| found.debt.is_some()))
}

fn write(
    file: &Arc<SharedFile>,
    keys: impl Iterator<Item = (u64, Recovered)>,
) -> Result<(), Error> {
    let mut tables = HashMap::<usize, Table>::new();
    let mut put = |index: usize, key: u64, entry: Entry| {
        if let std::collections::hash_map::Entry::Vacant(place) = tables.entry(index) {
            place.insert(file.announce(index)?);
        }
        let put = tables[&index].update(key, &Reusable(|_| false), |_| (Change::Put(entry), ()));
        Ok::<_, Error>(put.is_ok())
    };
    for (key, Recovered { entry, table, .. }) in keys {
        // In another order, the keys of a full table may not all find a slot.
        if !put(table.into(), key, entry)?
            && (usize::from(table) == BLOCKS
                || !put(file.add_table(OVERFLOW_TIER, Size::new(None))?, key, entry)?)
        {
            let message = "there is no room to copy the shared file, as is due after a reboot";
            return Err(Error::new(ErrorKind::TableFull, message));
        }
    }
    Ok(())
}
