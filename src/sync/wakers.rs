//! Sleeping waiters, to be woken when their wait may have changed. Checks never come here.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::task::Waker;

use super::unpoisoned;

/// Keyed by ticket, so that waiters wake in the order in which they came.
#[derive(Debug, Default)]
pub(crate) struct Wakers(Mutex<BTreeMap<u64, Waker>>);

impl Wakers {
    pub(crate) fn register(&self, ticket: u64, waker: &Waker) {
        // Dropped after the lock is released: a waker may own a task that owns a waiter.
        let _replaced = unpoisoned(self.0.lock()).insert(ticket, waker.clone());
    }

    pub(crate) fn remove(&self, ticket: u64) {
        let _removed = unpoisoned(self.0.lock()).remove(&ticket);
    }

    pub(crate) fn len(&self) -> usize {
        unpoisoned(self.0.lock()).len()
    }

    pub(crate) fn wake_all(&self) {
        let sleepers = std::mem::take(&mut *unpoisoned(self.0.lock()));
        sleepers.into_values().for_each(Waker::wake);
    }
}
