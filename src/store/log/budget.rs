//! What one pool's logs may hold, and what they do.

use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::store::PoolSettings;
use crate::store::table::Totals;
use crate::sync::Ordering::Relaxed;

const ENTRY_BYTES: usize = 16;
/// The memory of a pool that has no settings, its keys included.
const MOST_BYTES: usize = 256 << 20;
/// The most that a key takes besides its entries, which is just after its shard has doubled.
const KEY_BYTES: usize = 300;
/// What [`MOST_KEYS`] take, by when the shards are well filled.
const ALL_KEYS_BYTES: usize = 175_000_000;
const MOST_KEYS: usize = 1_050_000;

/// Relaxed throughout: it guards no other memory.
pub(crate) struct Budget {
    settings: PoolSettings,
    keys: AtomicUsize,
    drawn: AtomicUsize,
    pub(super) inserts: AtomicU64,
    pub(super) evictions: AtomicU64,
    pub(super) refusals: AtomicU64,
    pub(super) merges: AtomicU64,
}

impl Budget {
    pub(crate) fn new(settings: PoolSettings) -> Self {
        let (keys, drawn, inserts, evictions, refusals, merges) = Default::default();
        Self { settings, keys, drawn, inserts, evictions, refusals, merges }
    }

    /// The keys that always fit.
    pub(crate) fn capacity(&self) -> usize {
        self.settings.size.max_keys.unwrap_or(MOST_KEYS)
    }

    /// The cap on entries.
    pub(crate) fn cap(&self) -> usize {
        let by_keys = match self.settings.size.max_keys {
            Some(max_keys) => max_keys.saturating_mul(16).max(MOST_BYTES / ENTRY_BYTES),
            None => (MOST_BYTES - ALL_KEYS_BYTES.min(self.keys() * KEY_BYTES)) / ENTRY_BYTES,
        };
        self.settings.max_log_entries.unwrap_or(by_keys)
    }

    pub(crate) fn keys(&self) -> usize {
        self.keys.load(Relaxed)
    }

    pub(crate) fn drawn(&self) -> usize {
        self.drawn.load(Relaxed)
    }

    pub(crate) fn merges(&self) -> u64 {
        self.merges.load(Relaxed)
    }

    pub(crate) fn count_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }

    pub(crate) fn add_counts_to(&self, totals: &mut Totals) {
        totals.inserts += self.inserts.load(Relaxed);
        totals.evictions += self.evictions.load(Relaxed);
        totals.refusals += self.refusals.load(Relaxed);
    }

    /// A recovered key may lie in a shard that is locked just then, so a size has an eighth to spare.
    pub(super) fn has_place(&self) -> bool {
        self.keys() < self.capacity().saturating_add(self.settings.size.max_keys.unwrap_or(0) / 8)
    }

    pub(super) fn has(&self, entries: usize) -> bool {
        self.cap().saturating_sub(self.drawn()) >= entries
    }

    /// Draws as many as there are between two numbers of entries, and says how many.
    pub(super) fn draw(&self, least: usize, most: usize) -> Option<usize> {
        let cap = self.cap();
        let on_offer = |drawn| Some(cap.saturating_sub(drawn).min(most)).filter(|it| *it >= least);
        let before = self.drawn.fetch_update(Relaxed, Relaxed, |it| Some(it + on_offer(it)?));
        on_offer(before.ok()?)
    }

    pub(super) fn give_back(&self, entries: usize) {
        self.drawn.fetch_sub(entries, Relaxed);
    }

    /// Its first entries are granted even past the cap.
    pub(super) fn add_key(&self, entries: usize) {
        self.keys.fetch_add(1, Relaxed);
        self.drawn.fetch_add(entries, Relaxed);
        self.inserts.fetch_add(1, Relaxed);
    }

    pub(super) fn remove_key(&self, entries: usize) {
        self.keys.fetch_sub(1, Relaxed);
        self.give_back(entries);
    }
}

/// A budget for each pool that has had a log.
#[derive(Default)]
pub(crate) struct Budgets(crate::sync::Segments<once_cell::race::OnceBox<Budget>>);

impl Budgets {
    pub(crate) fn get(&self, pool: u32) -> Option<&Budget> {
        self.0.get(pool)?.get()
    }

    pub(crate) fn get_or_open(&self, pool: u32, settings: PoolSettings) -> Option<&Budget> {
        Some(self.0.get_or_allocate(pool)?.get_or_init(|| Budget::new(settings).into()))
    }
}
