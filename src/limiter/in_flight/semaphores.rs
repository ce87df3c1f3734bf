//! How much each key has in flight: one word of the table, changed by CAS.
//!
//! - **F1.** A word is the weight of its key's permits, plus `WAITING` while the key has a queue.
//!   Only a zero word's slot is reused, so a permit or a queue always finds its word.
//! - **F2.** `WAITING` changes only under the queue's lock. While it is set only waiters enter, and
//!   whoever leaves serves the queue.
//! - **F3.** An admission loads the limit after the word, and a refusal needs the same limit before
//!   and after it.

use once_cell::race::OnceBox;

use super::queue::Queues;
use crate::algorithm::{Figures, Outcome};
use crate::decision::Decision;
use crate::engine::Stats;
use crate::error::Error;
use crate::store::table::{Size, Table, Totals, Updated};
use crate::sync::{AtomicU64, Ordering};

pub(super) const WAITING: u64 = 1 << 62;
/// The most that a key can have in flight, whatever the limit.
const MOST: u64 = WAITING - 1;

pub(super) struct Semaphores {
    pub table: Table,
    limit: AtomicU64,
    pub size: Size,
    /// Allocated for the first waiter.
    pub queues: OnceBox<Queues>,
}

/// What a permit holds.
#[derive(Clone, Copy)]
pub(crate) struct Permits {
    pub hash: u64,
    pub weight: u64,
}

/// A permit that is asked for, under the limiter's own limit unless the call has another.
#[derive(Clone, Copy)]
pub(crate) struct PermitsRequest {
    pub permits: Permits,
    pub limit: Option<u64>,
}

/// The word with `weight` more in it, if that is within `limit` and nobody is waiting.
#[inline]
pub(super) fn entered(word: u64, weight: u64, limit: u64) -> Option<u64> {
    word.checked_add(weight).filter(|sum| *sum <= limit.min(MOST))
}

/// Why `weight` does not fit `word`.
#[inline]
pub(super) fn refusal(word: u64, weight: u64, limit: u64) -> Decision {
    let outcome = match entered(0, weight, limit) {
        Some(_) => Outcome::Limited,
        None if limit == 0 => Outcome::Blocked,
        None => Outcome::Impossible,
    };
    let remaining = limit.min(MOST).saturating_sub(word);
    Decision::new(outcome, Figures { limit, used: word & MOST, remaining, ..Figures::default() })
}

impl Semaphores {
    pub(super) fn new(limit: u64, size: Size) -> Result<Self, Error> {
        let semaphores = Self {
            table: Table::new(size)?,
            limit: AtomicU64::new(limit),
            size,
            queues: OnceBox::new(),
        };
        if cfg!(dripgate_loom) {
            // loom does not see a `OnceBox`, so it would take the queues for a data race later.
            semaphores.queues();
        }
        Ok(semaphores)
    }

    #[inline]
    pub(super) fn limit(&self) -> u64 {
        // Acquire: a word that is loaded next is no older than this limit.
        self.limit.load(Ordering::Acquire)
    }

    #[inline]
    pub(super) fn limit_of(&self, request: &PermitsRequest) -> u64 {
        request.limit.unwrap_or_else(|| self.limit())
    }

    pub(super) fn set_limit(&self, limit: u64) {
        // Release: pairs with `limit`.
        self.limit.store(limit, Ordering::Release);
        self.serve_all();
    }

    /// Replaces the key's word by what `next` makes of it.
    #[inline(always)]
    pub(super) fn update(&self, hash: u64, next: impl Fn(u64) -> Option<u64>) -> Updated {
        self.table.update_number(hash, |word| word == 0, next)
    }

    #[inline(always)]
    pub(super) fn enter(&self, request: PermitsRequest) -> Result<Permits, Decision> {
        let Permits { hash, weight } = request.permits;
        loop {
            let limit = self.limit_of(&request);
            // An admission needs a limit that is no older than its word.
            match self.update(hash, |word| entered(word, weight, self.limit_of(&request))) {
                Updated::Stored(_) => return Ok(request.permits),
                // A refusal has no CAS to confirm its word, so the limit must be the same around it.
                Updated::Kept(word) if entered(word, weight, limit).is_none() => {
                    if self.limit_of(&request) == limit {
                        return Err(refusal(word, weight, limit));
                    }
                }
                Updated::Kept(_) => {}
                Updated::Full => return Err(Decision::table_full(limit)),
            }
        }
    }

    #[inline]
    pub(super) fn leave(&self, Permits { hash, weight }: Permits) {
        if let Updated::Stored(WAITING..) = self.update(hash, |word| word.checked_sub(weight)) {
            self.serve_key(hash);
        }
    }

    pub(super) fn word(&self, hash: u64) -> u64 {
        self.table.number(hash).unwrap_or(0)
    }

    pub(super) fn in_flight(&self, hash: u64) -> u64 {
        self.word(hash) & MOST
    }

    pub(super) fn stats(&self) -> Stats {
        let mut stats = Stats {
            capacity: self.size.capacity(),
            bytes: size_of::<Self>()
                + self.table.bytes()
                + self.queues.get().map_or(0, Queues::bytes),
            keys_in_debt: self.table.entries().filter(|(_, entry)| entry.word > 0).count(),
            ..Stats::default()
        };
        let mut totals = Totals::default();
        self.table.add_counts_to(&mut totals);
        stats.add_counts(totals);
        stats
    }
}
