//! The plan of a check, read word by word as the check comes to need it.

use crate::algorithm::Params;
use crate::engine::key::Chosen;
use crate::engine::plan::{NO_ID, PlanCell};
use crate::engine::{Choice, Engine};
use crate::policy::Algorithm;
use crate::store::table::{Id, Table};

/// A check's plan, to be believed once `version` is found unchanged (P1).
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub cell: &'a PlanCell,
    /// If it is not the cell's, or the compiler should know it.
    pub algorithm: Option<Algorithm>,
    /// That of a policy that came with the call, which shares its cell with those of other bursts.
    pub burst: Option<u64>,
    pub id: Id,
    pub salt: u64,
    pub version: u64,
}

impl<'a> Target<'a> {
    #[inline]
    pub(super) fn new(cell: &'a PlanCell, id: Id, version: u64) -> Self {
        Self { cell, algorithm: None, burst: None, id, salt: cell.salt(), version }
    }

    /// For a token bucket that has no salt.
    #[inline]
    pub(super) fn plain(cell: &'a PlanCell, id: Id, version: u64) -> Self {
        Self { cell, algorithm: Some(Algorithm::TokenBucket), burst: None, id, salt: 0, version }
    }

    #[inline]
    pub(super) fn algorithm(&self) -> Algorithm {
        self.algorithm.unwrap_or_else(|| self.cell.head().algorithm())
    }

    /// `algorithm` decides as its own does. As a constant, it spares a check the others.
    #[inline]
    pub(super) fn params(&self, algorithm: Algorithm) -> Params {
        let params = self.cell.params(algorithm);
        Params { capacity: self.burst.unwrap_or(params.capacity), ..params }
    }
}

impl Engine {
    /// `None` if its counts are not words, or it has no id, no record or no table.
    #[inline(always)]
    pub(super) fn target_of(&self, choice: &Choice) -> Option<(&Table, Target<'_>)> {
        let version = self.version();
        let (pool, target) = match self.choose(choice) {
            Chosen::Live(cell) => {
                let head = cell.head();
                (self.store.pool(head.pool()), Target::new(cell, head.id(), version))
            }
            Chosen::Policy(policy) => {
                let cell = self.registry.find(&policy, self.owner_of_calls())?;
                let (algorithm, burst) = (Some(policy.algorithm()), Some(policy.burst()));
                let target = Target::new(cell, cell.head().id(), version);
                (&self.store.first, Target { algorithm, burst, ..target })
            }
        };
        Some((pool.table()?, target))
            .filter(|_| target.id != NO_ID && target.algorithm().fits_a_word())
    }
}
