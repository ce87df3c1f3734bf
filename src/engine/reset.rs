//! Forgetting counts, and going through all of them.

use super::registry::PlanSettings;
use super::word::HAS_ACCOUNT;
use super::{Engine, Plan};
use crate::policy::{Algorithm, Policy};
use crate::store::Owner;
use crate::store::table::{Change, KEY_MASK, Reusable};

impl Engine {
    /// Forgets all of a key's counts. Its receipts refund nothing afterwards, and its waiters go on.
    pub(crate) fn reset(&self, hash: u64) {
        for (salt, is_log) in self.registry.shapes() {
            self.forget_count(hash, salt, is_log);
        }
        self.serve_key(hash);
    }

    /// It lets no waiter go.
    pub(crate) fn forget_count(&self, hash: u64, salt: u64, is_log: bool) {
        #[cfg(feature = "shared")]
        if let Some(shared) = &self.shared {
            return self.forget_shared_count(shared, hash, salt);
        }
        let key = (hash ^ salt) & KEY_MASK;
        // The account may close between the two.
        while !self.remove_unless_flagged(key, is_log) && !self.clear_account(hash, salt) {}
    }

    pub(super) fn remove_unless_flagged(&self, key: u64, is_log: bool) -> bool {
        if is_log {
            let (Some(logs), mut is_removed) = (self.store.logs_in_use(), true) else {
                return true;
            };
            logs.lock(key).edit(key, &logs.budgets, |found| match found.has_account {
                true => is_removed = false,
                false => found.log.clear(),
            });
            return is_removed;
        }
        self.store.tables().all(|table| {
            let removed = table.update(key, &Reusable(|_| false), |entry| match entry {
                // In a shared file, only damage sets that bit.
                Some(entry) if entry.word >= HAS_ACCOUNT && !self.is_shared() => {
                    (Change::None, false)
                }
                _ => (Change::Remove, true),
            });
            removed.unwrap_or(true)
        })
    }

    /// Gives `visit` each count's hash, and the plan that it was last in. Some may be in no debt. The
    /// caller keeps policies from changing, and `visit` is called under no lock.
    pub(crate) fn each_count(&self, mut visit: impl FnMut(u64, &Plan)) {
        let mut last: Option<Plan> = None;
        for (key, entry) in self.store.tables().flat_map(|table| table.entries()) {
            if last.is_none_or(|last| last.id != entry.id) {
                last = self.registry.record(entry.id).map(|record| record.load(self.version()));
            }
            if let Some(plan) = &last {
                visit(key ^ plan.salt, plan);
            }
        }
        for (hash, plan, _) in self.counts_without_id() {
            visit(hash, &Plan { version: self.version(), ..plan });
        }
        for shard in self.store.logs_in_use().into_iter().flat_map(|logs| logs.each_shard()) {
            let describe =
                |it: &mut crate::store::log::KeyLog| (it.key, it.period, it.owner, it.pool);
            let logs: Vec<_> = { shard }.iter_mut().map(describe).collect();
            for (key, period, owner, pool) in logs {
                if let Some(plan) = self.plan_of_log((period, owner, pool)) {
                    visit(key ^ plan.salt, &plan);
                }
            }
        }
    }

    /// A permanent plan for each count that the key has.
    pub(super) fn plans_of_counts(&self, hash: u64) -> Vec<Plan> {
        let plan_of = |(salt, is_log): (u64, bool)| {
            let key = (hash ^ salt) & KEY_MASK;
            if is_log {
                let log = self
                    .store
                    .logs_in_use()?
                    .lock(key)
                    .find(key)
                    .map(|it| (it.period, it.owner, it.pool));
                return self.plan_of_log(log?);
            }
            let held = loop {
                let (version, entry) =
                    (self.version(), self.store.tables().find_map(|it| it.get(key))?);
                let plan = match self.registry.record(entry.id) {
                    Some(record) => record.load(version),
                    None => self.with_open_account(hash, salt, |account, _| *account.plan())?,
                };
                if self.is_current(version) {
                    break plan;
                }
            };
            // In a shared file every id lasts.
            Some(if self.is_shared() {
                held
            } else {
                self.plan_of_owner(held.policy, held.owner, held.pool)
            })
        };
        self.registry.shapes().filter_map(plan_of).collect()
    }

    fn plan_of_log(&self, (period, owner, pool): (u64, Owner, u32)) -> Option<Plan> {
        // A log does not know its count, and any will do.
        let policy = Policy::checked(Algorithm::SlidingLog, 1, period.into(), 1).ok()?;
        let namespace = self.namespace_of(owner);
        let settings = PlanSettings { policy, owner, namespace, pool, block_when_limited: 0 };
        Some(Plan { version: self.version(), ..settings.plan(0, &self.clock) })
    }

    /// Forgets the counts whose plans are `wanted`. It lets no waiter go.
    pub(crate) fn forget_counts(&self, wanted: impl Fn(&Plan) -> bool) {
        self.each_count(|hash, plan| {
            if wanted(plan) {
                self.forget_count(hash, plan.salt, plan.is_log());
            }
        });
    }
}
