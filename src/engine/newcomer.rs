//! The first steps of an insert, for a key that has no word: finding it a slot, and taking that.

use super::terms::View;
use super::{Engine, Floor};
use crate::algorithm::{WordGauge, with_gauge};
use crate::store::table::{Snapshot, Table, Vacancy, WhenFull};

/// A key that was not found, as of one policy and one time.
#[derive(Clone, Copy)]
pub(super) struct Newcomer<'a, 'v> {
    pub table: &'a Table,
    pub view: &'v View,
    pub hash: u64,
    /// An early time only makes other keys look more indebted than they are.
    pub now: u64,
}

impl Engine {
    /// Where the key could go. `None` if it lost a race, or the view has passed.
    #[inline(always)]
    pub(super) fn vacancy<'a>(
        &self,
        Newcomer { table, view, hash, now }: Newcomer<'a, '_>,
        when_full: WhenFull,
    ) -> Option<Vacancy<'a>> {
        let vacancy = table.vacancy(
            hash,
            when_full,
            #[inline(always)]
            |payload| with_gauge!(&view.terms.params, view.open(payload), now, |it| it.rank()),
        )?;
        self.terms.still(view.version).then_some(vacancy)
    }

    /// The key's pending slot, for the caller to commit or cancel. `None` if it lost a race.
    #[inline(always)]
    pub(super) fn claim<'a>(
        &self,
        Newcomer { table, view, hash, now }: Newcomer<'a, '_>,
        vacancy: Vacancy<'a>,
    ) -> Option<Snapshot<'a>> {
        if view.terms.params.algorithm.is_calendar()
            && let Some(forgotten) = vacancy.recovered_payload()
        {
            self.environment.floor.raise_to(Floor::above(view.open(forgotten), view, now), view);
        }
        table.claim(hash, vacancy)
    }
}
