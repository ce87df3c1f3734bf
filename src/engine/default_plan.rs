//! A copy of the plan that keys have unless they are given another, where a check finds it at once.
//!
//! Each change ends by renewing the copy. Until then its version is an old one, so no call believes
//! it (P1), and none waits for it either.

use super::Engine;
use super::plan::PlanCell;
use crate::store::table::{Level, Table};
use crate::sync::{AtomicPtr, AtomicU64, Ordering};

#[derive(Default)]
#[repr(C)]
pub(super) struct DefaultPlan {
    pub cell: PlanCell,
    /// The engine's version when the copy was made.
    version: AtomicU64,
    /// Where to look first: null, or a level of any of the engine's tables. A wrong one only costs
    /// time, since a key has one live slot in all of them (T4), and a frozen one never matches (G1).
    level: AtomicPtr<Level>,
}

impl DefaultPlan {
    /// To be loaded before the cell.
    #[inline]
    pub(super) fn version(&self) -> u64 {
        // Acquire: shows the copy that was made under this version.
        self.version.load(Ordering::Acquire)
    }

    #[inline]
    #[allow(unsafe_code)]
    pub(super) fn level(&self) -> Option<&Level> {
        // SAFETY: levels are boxed, and the store keeps them as long as the engine that has `self`.
        // Acquire: shows the level's fields.
        unsafe { self.level.load(Ordering::Acquire).as_ref() }
    }
}

impl Engine {
    /// For whoever builds the engine, or has the lock on changes.
    pub(super) fn renew_default_plan(&self) {
        let (copy, version) = (&self.default_plan, self.version());
        if copy.version() != version {
            let plan = self.live_default().cell().load(version);
            copy.cell.store(&plan);
            // Release: pairs with `DefaultPlan::version`.
            copy.version.store(version, Ordering::Release);
            if let Some(table) = self.store.pool(plan.pool).table() {
                self.follow_growth(table);
            }
        }
    }

    /// Sends checks to the table's latest level, if the default plan keeps its keys there.
    #[inline]
    pub(super) fn follow_growth(&self, table: &Table) {
        let (copy, latest) = (&self.default_plan, std::ptr::from_ref(table.latest()).cast_mut());
        let is_default = |it: &Table| std::ptr::eq(it, table);
        // Relaxed: it is only compared. Release: pairs with `DefaultPlan::level`.
        if copy.level.load(Ordering::Relaxed) != latest
            && self.store.pool(copy.cell.head().pool()).table().is_some_and(is_default)
        {
            copy.level.store(latest, Ordering::Release);
        }
    }
}
