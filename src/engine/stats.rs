//! How full a limiter is, and what that has cost.

use super::plan::Plan;
use super::word::HAS_ACCOUNT;
use super::{Engine, Key};
use crate::algorithm::{WordGauge, with_gauge};
use crate::store::table::Totals;

/// A limiter's use of its memory. Under traffic the figures are each from a slightly different
/// instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The keys that always fit: its `max_keys`, or else as many as it can grow to hold.
    pub capacity: usize,
    /// The memory that it holds.
    pub bytes: usize,
    /// Keys that do not equal a new one, counted once for each shape of policy that they have used.
    /// Keep this below `capacity`.
    pub keys_in_debt: usize,
    /// Times that a key was given a slot.
    pub inserts: u64,
    /// Debts forgotten to make room, under [`WhenFull::EvictLeastUsed`](crate::WhenFull).
    pub early_evictions: u64,
    /// Calls refused for lack of room, with [`Outcome::TableFull`](crate::Outcome).
    pub table_full_refusals: u64,
    /// The entries that sliding logs hold memory for.
    pub log_entries: usize,
    /// The cap on those, or 0 under another algorithm.
    pub max_log_entries: usize,
    /// Entries merged into a later one at that cap, which can refuse a key for longer.
    pub log_merges: u64,
    /// Keys that are blocked for a time. A tiered limiter counts them with its default tier.
    pub blocked_keys: usize,
    /// Blocks that were not set for lack of room. Keep `blocked_keys` below `max_blocks`.
    pub blocks_refused: u64,
}

impl Stats {
    pub(crate) fn add_counts(&mut self, totals: Totals) {
        self.inserts += totals.inserts;
        self.early_evictions += totals.evictions;
        self.table_full_refusals += totals.refusals;
    }
}

impl Engine {
    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.stats_of_limiter();
        self.each_in_debt(|_| stats.keys_in_debt += 1);
        self.add_pool_to(&mut stats, 0);
        self.add_limits_to(&mut stats, &self.plan(Key::own(0)));
        stats
    }

    /// The figures that belong to no pool. It also frees what recovered keys hold.
    pub(super) fn stats_of_limiter(&self) -> Stats {
        let now = self.clock.now();
        let bytes = size_of::<Self>() + self.registry.bytes() + self.account_bytes();
        let logs = self.store.logs_in_use().map_or(0, |logs| logs.clean_all(now));
        let mut stats = Stats { bytes: bytes + logs, ..Stats::default() };
        if let Some(blocks) = self.blocks.table() {
            let mut totals = Totals::default();
            blocks.add_counts_to(&mut totals);
            stats.bytes += blocks.bytes();
            stats.blocked_keys = blocks.entries().filter(|(_, block)| block.word > now).count();
            stats.blocks_refused = totals.refusals;
        }
        stats
    }

    pub(super) fn add_pool_to(&self, stats: &mut Stats, pool: u32) {
        let mut totals = Totals::default();
        if let Some(table) = self.store.pool(pool).table() {
            table.add_counts_to(&mut totals);
            stats.bytes += table.bytes();
        }
        if let Some(budget) = self.store.logs_in_use().and_then(|logs| logs.budgets.get(pool)) {
            budget.add_counts_to(&mut totals);
            stats.log_entries += budget.drawn();
            stats.log_merges += budget.merges();
        }
        stats.add_counts(totals);
    }

    pub(super) fn add_limits_to(&self, stats: &mut Stats, plan: &Plan) {
        let settings = self.store.pool(plan.pool).settings;
        stats.capacity = settings.size.capacity();
        let logs = plan.is_log().then(|| self.store.logs());
        if let Some(budget) = logs.and_then(|logs| logs.budgets.get_or_open(plan.pool, settings)) {
            (stats.capacity, stats.max_log_entries) = (budget.capacity(), budget.cap());
        }
        if settings.size.is_for_few_keys() {
            stats.capacity = 1;
        }
    }

    /// Calls `count` with the tier of each count that is in debt.
    pub(super) fn each_in_debt(&self, mut count: impl FnMut(u32)) {
        // A change of policy waits, so that no id changes its meaning meanwhile.
        let (_steady, now) = (self.lock_changes(), self.clock.now());
        for (_, entry) in self.store.tables().flat_map(|table| table.entries()) {
            let Some(record) = self.registry.record(entry.id) else { continue };
            let params = record.params(record.head().algorithm());
            if with_gauge!(&params, entry.word % HAS_ACCOUNT, now, |gauge| gauge.weight()) > 0 {
                count(record.owner().tier);
            }
        }
        for (_, plan, _) in self.counts_without_id().iter().filter(|(.., is_in_debt)| *is_in_debt) {
            count(plan.owner.tier);
        }
        for mut shard in self.store.logs_in_use().into_iter().flat_map(|logs| logs.each_shard()) {
            shard.iter_mut().filter(|it| it.used(now) > 0).for_each(|it| count(it.owner.tier));
        }
    }

    pub(super) fn count_table_full(&self, plan: &Plan) {
        let pool = self.store.pool(plan.pool);
        if plan.is_log() {
            self.store
                .logs()
                .budgets
                .get_or_open(plan.pool, pool.settings)
                .inspect(|it| it.count_refusal());
        } else if let Some(table) = pool.table() {
            table.count_refusal();
        }
    }
}
