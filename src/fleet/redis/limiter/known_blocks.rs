//! What this instance knows of a limiter's blocks, for the calls that the server does not see.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::local::WordTable;
use crate::clock::Clock;
use crate::fleet::redis::wire::BlockChange;
use crate::fleet::redis::wire::names::Tag;
use crate::sync::key_hasher;

/// For how long the server's word on a block is acted on without asking again.
pub(super) const TRUSTED_FOR: u64 = 1_000_000_000;

/// The atomics are Relaxed: a stale one costs a round trip, shortens `TRUSTED_FOR`, or lets a call
/// that races a new block go before it.
pub(super) struct KnownBlocks {
    /// Made for the first block. Its keys are tags, since other instances tell only those.
    ends: OnceLock<Option<WordTable>>,
    latest_end: AtomicU64,
    max_keys: Option<usize>,
    hasher: ahash::RandomState,
    clock: Clock,
    /// The name of the key that exists while the limiter has blocks.
    pub flag_key: Arc<str>,
    flag_ends: AtomicU64,
    flag_trusted_until: AtomicU64,
}

impl KnownBlocks {
    pub(super) fn new(max_keys: Option<usize>, clock: Clock, flag_key: String) -> Self {
        let (ends, latest_end, flag_ends, flag_trusted_until) = Default::default();
        let (hasher, flag_key) = (key_hasher(), flag_key.into());
        Self { ends, latest_end, max_keys, hasher, clock, flag_key, flag_ends, flag_trusted_until }
    }

    /// Whether any key may be blocked. One load, until the limiter has met a block.
    #[inline]
    pub(super) fn any(&self) -> bool {
        self.is_ahead(&self.latest_end)
    }

    #[inline]
    fn is_ahead(&self, time: &AtomicU64) -> bool {
        let time = time.load(Ordering::Relaxed);
        time > 0 && self.clock.now() < time
    }

    /// How much longer the key is blocked.
    pub(super) fn left(&self, tag: Tag) -> Option<u64> {
        let end = self.ends.get()?.as_ref()?.get(self.hasher.hash_one(tag));
        end.checked_sub(self.clock.now()).filter(|left| *left > 0)
    }

    /// Notes that the key is blocked for `left` nanoseconds. False if there is no room.
    pub(super) fn set(&self, tag: Tag, left: u64) -> bool {
        if left == 0 {
            if let Some(Some(ends)) = self.ends.get() {
                ends.remove(self.hasher.hash_one(tag));
            }
            return true;
        }
        let Some(ends) = self.ends.get_or_init(|| WordTable::new(self.max_keys).ok()) else {
            return false;
        };
        let now = self.clock.now();
        let end = now.saturating_add(left).min(WordTable::LARGEST);
        self.latest_end.fetch_max(end, Ordering::Relaxed);
        ends.set(self.hasher.hash_one(tag), |end| end <= now, |_| end).is_some()
    }

    /// A longer block that this instance has yet to send stays.
    pub(super) fn learn(&self, &BlockChange { tag, left, .. }: &BlockChange) {
        self.set(tag, left.map_or(0, |left| left.max(self.left(tag).unwrap_or(0))));
    }

    /// Whether the server is known to have the flag.
    pub(super) fn is_flagged(&self) -> bool {
        self.is_ahead(&self.flag_ends)
    }

    pub(super) fn flag_is_stale(&self) -> bool {
        !self.is_ahead(&self.flag_trusted_until)
    }

    /// Notes that the flag lasts `left` nanoseconds more.
    pub(super) fn set_flag(&self, left: u64) {
        let now = self.clock.now();
        if left > 0 {
            self.flag_ends.fetch_max(now.saturating_add(left), Ordering::Relaxed);
        }
        self.flag_trusted_until.store(now + TRUSTED_FOR, Ordering::Relaxed);
    }
}
