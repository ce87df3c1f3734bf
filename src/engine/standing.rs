//! Reading a key's usage out of an engine, and merging it into one, while checks go on.

use super::Engine;
use super::newcomer::Newcomer;
use super::terms::View;
use crate::algorithm::standing::{DEBT_FRACTION, Merge, Standing};
use crate::algorithm::{Params, WordGauge, with_gauge};
use crate::policy::Algorithm;
use crate::store::Lookup;
use crate::store::table::{Table, Vacancy, WhenFull};
use crate::sync::until_done;

/// What became of usage that was brought to an engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Merged {
    Stored,
    /// None of it counts any more.
    Recovered,
    NoRoom,
}

impl Engine {
    pub(crate) fn params(&self) -> Params {
        self.view().terms.params
    }

    /// The hashes in a table or its logs, if they are [recoverable](crate::store::table::recoverable).
    /// Some may be in no debt.
    pub(crate) fn hashes(&self) -> Vec<u64> {
        let words = self.store.table().into_iter().flat_map(Table::entries);
        let mut hashes: Vec<_> = words.map(|(hash, _)| hash).collect();
        for shard in self.store.logs_in_use().into_iter().flat_map(|logs| logs.each_shard()) {
            hashes.extend(shard.hashes());
        }
        hashes
    }

    /// What the key has used. Its waiters have used nothing yet.
    pub(crate) fn standing(&self, hash: u64) -> Standing {
        self.with_waiting_cost(hash, |waiting| {
            let standing = until_done(|| self.read_standing(&self.view(), hash));
            let waiting = u128::from(waiting.unwrap_or(0)) << DEBT_FRACTION;
            Standing { debt: standing.debt.saturating_sub(waiting), ..standing }
        })
    }

    /// `None` if `view` has passed.
    fn read_standing(&self, view: &View, hash: u64) -> Option<Standing> {
        let params = &view.terms.params;
        if let (Algorithm::SlidingLog, Some(logs)) = (params.algorithm, self.store.logs_in_use()) {
            let mut shard = logs.lock(hash);
            let at = self.time_under(view, None)?;
            shard.enter_era(view.terms.era, &logs.budget);
            let counts = shard.find(hash).map(|found| found.log.counts(params, at));
            return Some(Standing { at, debt: 0, counts: counts.unwrap_or_default() });
        }
        let state = self.store.find(hash, Lookup::Either).map_or(0, |it| view.open(it.payload()));
        Some(params.standing(state, self.time_under(view, None)?))
    }

    /// Merges `arriving` into the key's usage. It wakes nobody, so the caller serves the key after.
    pub(super) fn merge(&self, hash: u64, arriving: &Standing, how: (Merge, WhenFull)) -> Merged {
        self.with_waiting_cost(hash, |waiting| {
            until_done(|| match self.view() {
                view if view.terms.params.algorithm == Algorithm::SlidingLog => {
                    self.merge_into_log(&view, hash, arriving, how)
                }
                view => self.merge_into_word(&view, (hash, waiting.unwrap_or(0)), arriving, how),
            })
        })
    }

    /// `None` if it lost a race.
    fn merge_into_word(
        &self,
        view: &View,
        (hash, waiting): (u64, u64),
        arriving: &Standing,
        (merge, when_full): (Merge, WhenFull),
    ) -> Option<Merged> {
        let (params, word) = (&view.terms.params, self.store.find(hash, Lookup::Either));
        let now = self.time_under(view, None)?;
        let state = params.state_of(arriving);
        if with_gauge!(params, state, now, |gauge| gauge.rank()) == 0 {
            return Some(Merged::Recovered);
        } else if let Some(word) = word {
            let mut arriving = params.standing(state, now);
            if merge == Merge::Max {
                // The word holds the waiters' costs too (A1).
                arriving.debt = arriving.debt.saturating_add(u128::from(waiting) << DEBT_FRACTION);
            }
            let merged = arriving.merged(params.standing(view.open(word.payload()), now), merge);
            let payload = params.state_of(&merged) ^ view.version.seal();
            return word.replace(payload).then_some(Merged::Stored);
        }

        let newcomer = Newcomer { table: self.store.table()?, view, hash, now };
        let pending = match self.vacancy(newcomer, when_full)? {
            Vacancy::Full => return Some(Merged::NoRoom),
            vacancy => self.claim(newcomer, vacancy)?,
        };
        // As any insert, it either sees a change of policy or is cancelled by its sweep (P4).
        if self.terms.still(view.version) && pending.replace(state ^ view.version.seal()) {
            return Some(Merged::Stored);
        }
        newcomer.table.cancel(&pending);
        None
    }

    /// `None` if `view` has passed.
    fn merge_into_log(
        &self,
        view: &View,
        hash: u64,
        arriving: &Standing,
        (merge, when_full): (Merge, WhenFull),
    ) -> Option<Merged> {
        let (store, params) = (self.store.logs(&self.settings().store), &view.terms.params);
        let mut shard = store.lock(hash);
        let now = self.time_under(view, None)?;
        shard.enter_era(view.terms.era, &store.budget);
        shard.used_at = shard.used_at.max(now);
        let (arriving, mut held) = (arriving.later(params, now), Standing::default());
        if arriving.is_new() {
            return Some(Merged::Recovered);
        } else if let Some(found) = shard.find(hash) {
            // Written anew in place, so that its receipts still find it.
            held.counts = found.log.counts(params, now);
            found.log.clear();
        } else if !store.has_free_place(&mut shard, params, now) && when_full == WhenFull::Refuse {
            return Some(Merged::NoRoom);
        }
        for (time, cost) in arriving.merged(held, merge).counts {
            match store.make_room(&mut shard, hash, params, time) {
                Some(found) => found.log.record(time, cost),
                None => return Some(Merged::NoRoom),
            };
        }
        Some(Merged::Stored)
    }
}
