//! What this instance did while the server was away, and has yet to tell it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashMap;

use super::plan::Plan;
use super::unsent_cost::UnsentCost;
use crate::fleet::redis::wire::ScriptAction;
use crate::fleet::redis::wire::names::Tag;
use crate::sync::unpoisoned;

/// Unless `max_keys` is larger. So many take about as much memory as a table may.
const MOST_KEYS: usize = 1_000_000;

/// What is unsent for one key under one plan.
pub(super) struct Entry {
    pub plan: Plan,
    pub tag: Tag,
    pub cost: UnsentCost,
    /// The fewest times that the local share counted any of the cost.
    pub weight: u64,
    pub refunds: Vec<ScriptAction>,
    pub has_block: bool,
}

#[derive(Default)]
struct State {
    /// By the key's hash.
    entries: HashMap<u64, Vec<Entry>, ahash::RandomState>,
    refunds: usize,
    /// How many keys were left when those with nothing to send were last dropped.
    after_pruning: usize,
}

pub(super) struct Unsent {
    state: Mutex<State>,
    /// The most keys that the fallback admits calls for, and the most refunds.
    capacity: usize,
    /// Held from taking a key's entries until they are queued, so that no call on the key slips in
    /// between. Locked before `state`.
    sending: Mutex<()>,
    /// Whether a task is sending them. Written under the lock on `state`. Relaxed: a call that
    /// races an entry may go before it.
    has_sender: AtomicBool,
}

impl Unsent {
    pub(super) fn new(max_keys: Option<usize>) -> Self {
        let (state, sending, has_sender) = Default::default();
        Self { state, capacity: max_keys.unwrap_or(0).max(MOST_KEYS), sending, has_sender }
    }

    pub(super) fn has_room_for(&self, hash: u64) -> bool {
        let entries = &unpoisoned(self.state.lock()).entries;
        entries.len() < self.capacity || entries.contains_key(&hash)
    }

    /// Changes the key's entry. `change` is told whether one more refund fits.
    /// `start_sender` runs if no task is sending the entries yet.
    pub(super) fn update<R>(
        &self,
        (hash, tag, plan): (u64, Tag, &Plan),
        start_sender: impl FnOnce(),
        change: impl FnOnce(&mut Entry, bool) -> R,
    ) -> R {
        let State { entries, refunds, .. } = &mut *unpoisoned(self.state.lock());
        let entries = entries.entry(hash).or_insert_with(|| Vec::with_capacity(1));
        let index = entries.iter().position(|entry| entry.plan == *plan).unwrap_or_else(|| {
            let (cost, refunds, has_block) = Default::default();
            entries.push(Entry {
                plan: plan.clone(),
                tag,
                cost,
                weight: u64::MAX,
                refunds,
                has_block,
            });
            entries.len() - 1
        });
        if !self.has_sender.swap(true, Ordering::Relaxed) {
            start_sender();
        }
        let (before, entry) = (entries[index].refunds.len(), &mut entries[index]);
        let result = change(entry, *refunds < self.capacity);
        *refunds += entry.refunds.len() - before;
        result
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_sender.load(Ordering::Relaxed)
    }

    /// Removes the key's entries, and hands them to `send`.
    pub(super) fn take(&self, hash: u64, send: impl FnOnce(Vec<Entry>)) {
        let _sending = unpoisoned(self.sending.lock());
        let mut state = unpoisoned(self.state.lock());
        let Some(entries) = state.entries.remove(&hash) else { return };
        state.refunds -= entries.iter().map(|entry| entry.refunds.len()).sum::<usize>();
        drop(state);
        send(entries);
    }

    /// What `select` makes of each key, and how many keys there are. `None` ends the sending task.
    pub(super) fn sweep<T>(
        &self,
        is_due: impl Fn(u64, &Entry) -> bool,
        select: impl Fn(u64, &Entry) -> Option<T>,
    ) -> Option<(Vec<T>, usize)> {
        let _sending = unpoisoned(self.sending.lock());
        let State { entries, after_pruning, .. } = &mut *unpoisoned(self.state.lock());
        if entries.len() > (2 * *after_pruning).min(self.capacity / 2) {
            entries.retain(|hash, entries| {
                entries.retain(|entry| !entry.refunds.is_empty() || is_due(*hash, entry));
                !entries.is_empty()
            });
            *after_pruning = entries.len();
        }
        if entries.is_empty() {
            entries.shrink_to_fit();
            *after_pruning = 0;
            self.has_sender.store(false, Ordering::Relaxed);
            return None;
        }
        let selected = entries.iter().filter_map(|(hash, entries)| select(*hash, entries.first()?));
        Some((selected.collect(), entries.len()))
    }
}
