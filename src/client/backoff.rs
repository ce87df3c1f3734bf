//! Exponential backoff for keys that get 429s which name no time.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::queue::LimitKey;
use crate::sync::unpoisoned;

/// Bounds the memory of a crawler whose hosts refuse it once and are never called again.
const MAX_KEYS: usize = 16_384;

/// The keys that are backing off.
#[derive(Default)]
pub(super) struct Backoff {
    /// How many steps all keys have taken. It orders the sending of requests against those steps.
    steps: AtomicU64,
    keys: Mutex<HashMap<LimitKey, Step>>,
}

struct Step {
    number: u64,
    block: Duration,
}

/// When a request was sent. One that was already on its way when its key took a step says nothing
/// new, so five parallel 429s are one step, and a slow success does not undo it.
#[derive(Clone, Copy)]
pub(super) struct SentAt(u64);

impl Backoff {
    pub(super) fn now(&self) -> SentAt {
        // Relaxed: a request that waited out a step's block is ordered after it by the limiter.
        SentAt(self.steps.load(Ordering::Relaxed))
    }

    /// The block after a 429: `first`, and then twice the last.
    pub(super) fn refused(&self, key: LimitKey, sent: SentAt, first: Duration) -> Duration {
        let mut keys = unpoisoned(self.keys.lock());
        let block = match keys.get(&key) {
            Some(last) if sent.0 < last.number => return last.block,
            Some(last) => last.block.saturating_mul(2),
            None => first,
        };
        // Relaxed: it is written only under the lock.
        let number = self.steps.fetch_add(1, Ordering::Relaxed) + 1;
        if keys.len() >= MAX_KEYS {
            keys.retain(|_, step| number - step.number < MAX_KEYS as u64 / 2);
        }
        keys.insert(key, Step { number, block });
        block
    }

    pub(super) fn succeeded(&self, key: LimitKey, sent: SentAt) {
        let mut keys = unpoisoned(self.keys.lock());
        if keys.get(&key).is_some_and(|last| sent.0 >= last.number) {
            keys.remove(&key);
        }
    }
}
