//! Turns a limiter's totals into increments.
//!
//! A recorder keeps the highest total that it is given. A limiter that is built again under the
//! same name starts from zero, so its totals would not show until they passed the old ones.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use super::current_recorder;
use crate::Stats;
use crate::sync::unpoisoned;

/// A table's tier, if it has one.
pub(super) type Tier = Option<String>;

/// What one recorder has been told about one limiter.
struct Published {
    /// Keeps another limiter from getting the same address.
    limiter: Weak<dyn Any + Send + Sync>,
    tables: HashMap<Tier, Stats>,
}

/// By the addresses of the recorder and the limiter.
static PUBLISHED: LazyLock<Mutex<HashMap<(usize, usize), Published>>> =
    LazyLock::new(Mutex::default);

/// Each of `limiter`'s tables, with its stats now and when the current recorder last got them.
pub(super) fn with_previous(
    limiter: &Arc<impl Any + Send + Sync>,
    read: impl FnOnce() -> Vec<(Tier, Stats)>,
) -> Vec<(Tier, Stats, Stats)> {
    let mut published = unpoisoned(PUBLISHED.lock());
    if published.len() == published.capacity() {
        published.retain(|_, it| it.limiter.strong_count() > 0);
    }
    // Under the lock, so that two threads cannot store their readings out of order.
    let tables = read();
    let now = Published {
        limiter: Arc::downgrade(limiter) as _,
        tables: tables.iter().cloned().collect(),
    };
    let before = published.insert((current_recorder(), Arc::as_ptr(limiter).addr()), now);
    let mut before = before.map(|it| it.tables).unwrap_or_default();
    let with_before = |(tier, stats)| {
        let previous = before.remove(&tier).unwrap_or_default();
        (tier, stats, previous)
    };
    tables.into_iter().map(with_before).collect()
}

/// A total that has fallen is that of a tier with a new table, and all of it is new.
pub(super) fn increment(total: u64, previous: u64) -> u64 {
    total.checked_sub(previous).unwrap_or(total)
}
