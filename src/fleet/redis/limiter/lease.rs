//! Leased tokens and remembered refusals, in lock-free tables.
//!
//! A key has a few words, each an amount and the time at which it lapses. Lacking one costs a round
//! trip, and never admits more.

use std::sync::Arc;

use super::known_blocks::TRUSTED_FOR;
use super::local::WordTable;
use super::per_key::PerKey;
use super::plan::Plan;
use crate::algorithm::{Figures, Outcome};
use crate::clock::{Clock, nanos};
use crate::decision::Decision;
use crate::error::Error;
use crate::sync::key_hasher;

const AMOUNT_BITS: u32 = 24;
pub(super) const MOST_STOCK: u64 = (1 << AMOUNT_BITS) - 1;
/// A tick is about a millisecond. They run out after 18 years, and then nothing is kept.
const TICK_BITS: u32 = 20;

/// Mixed into a key's hash, for the word that says that the key was lately seen to be blocked.
const BLOCK_SEEN: u64 = 0x9E37_79B9_7F4A_7C15;
/// Likewise for the word that says which plan its remembered refusal is for.
const REFUSED_PLAN: u64 = 0xBF58_476D_1CE4_E5B9;

/// An amount that lapses.
#[derive(Clone, Copy, Default)]
pub(super) struct Stock {
    /// Tokens in stock, the least cost that the server refuses, or one more than the largest cost
    /// that fits when a block ends.
    pub amount: u64,
    /// Nanoseconds on the clock of the [`Leases`].
    pub until: u64,
}

impl Stock {
    /// Nothing if the word has lapsed.
    #[inline]
    fn read(word: u64, now: u64) -> Self {
        let until = word >> AMOUNT_BITS << TICK_BITS;
        if now < until { Self { amount: word & MOST_STOCK, until } } else { Self::default() }
    }

    /// Rounds the time down.
    fn word(self) -> u64 {
        let tick = (self.until >> TICK_BITS).min(WordTable::LARGEST >> AMOUNT_BITS);
        tick << AMOUNT_BITS | self.amount.min(MOST_STOCK)
    }
}

/// What the server last said that a key had used, and when its word may go to another key. That
/// time is kept to about a second, or to three days beside a count of more than 32 bits.
#[derive(Clone, Copy)]
struct Usage(u64);

impl Usage {
    /// The bits of the time, and of its unit, by the word's lowest bit.
    const LAYOUTS: [(u32, u32); 2] = [(30, 30), (11, 48)];

    fn new(used: u64, until: u64) -> Self {
        let is_large = used > u32::MAX.into();
        let (bits, unit) = Self::LAYOUTS[usize::from(is_large)];
        let time = until.div_ceil(1 << unit).min((1 << bits) - 1);
        Self((used.min(WordTable::LARGEST >> (bits + 1)) << bits | time) << 1 | u64::from(is_large))
    }

    #[inline]
    fn used(self) -> u64 {
        self.0 >> (Self::LAYOUTS[self.0 as usize & 1].0 + 1)
    }

    fn until(self) -> u64 {
        let (bits, unit) = Self::LAYOUTS[self.0 as usize & 1];
        (self.0 >> 1 & ((1 << bits) - 1)) << unit
    }
}

pub(super) struct Leases {
    /// How many tokens to fetch at a time.
    pub size: u64,
    stocks: WordTable,
    usage: WordTable,
    clock: Clock,
    origin: u64,
    hasher: ahash::RandomState,
    fetch_locks: PerKey<tokio::sync::Mutex<()>>,
}

impl Leases {
    pub(super) fn new(size: u64, max_keys: Option<usize>, clock: Clock) -> Result<Self, Error> {
        let stocks = WordTable::new(max_keys.map(|keys| keys.saturating_mul(3)))?;
        let (usage, origin, hasher) = (WordTable::new(max_keys)?, clock.now(), key_hasher());
        Ok(Self { size, stocks, usage, clock, origin, hasher, fetch_locks: PerKey::default() })
    }

    /// Tells one plan's leases from another's, so that a change of plan leaves the old one behind.
    pub(super) fn salt(&self, plan: &Plan) -> u64 {
        self.hasher.hash_one(plan)
    }

    #[inline]
    pub(super) fn lease(&self, hash: u64, salt: u64) -> Lease<'_> {
        Lease { leases: self, hash, salt }
    }
}

/// One key's lease under one plan.
#[derive(Clone, Copy)]
pub(super) struct Lease<'a> {
    pub leases: &'a Leases,
    hash: u64,
    salt: u64,
}

impl Lease<'_> {
    #[inline(always)]
    pub(super) fn now(self) -> u64 {
        self.leases.clock.now_unfenced().saturating_sub(self.leases.origin)
    }

    #[inline]
    fn own_hash(self) -> u64 {
        self.hash ^ self.salt
    }

    /// Never zero, which is no word.
    fn plan_mark(self) -> u64 {
        self.salt & MOST_STOCK | 1
    }

    /// Lets one call at a time fetch for the key.
    pub(super) fn fetch_lock(self) -> Arc<tokio::sync::Mutex<()>> {
        self.leases.fetch_locks.of(self.own_hash())
    }

    #[inline]
    fn read(self, hash: u64, now: u64) -> Stock {
        Stock::read(self.leases.stocks.get(hash), now)
    }

    /// Returns the new amount, or `None` if there is no room.
    fn write(self, hash: u64, next: impl Fn(Stock) -> Stock) -> Option<u64> {
        let now = self.now();
        let is_spent = |word| Stock::read(word, now).amount == 0;
        let word =
            self.leases.stocks.set(hash, is_spent, |word| next(Stock::read(word, now)).word());
        Some(word? & MOST_STOCK)
    }

    pub(super) fn note_usage(self, told: Decision) {
        let now = self.now();
        let until = now.saturating_add(nanos(told.reset_after()).max(TRUSTED_FOR));
        let is_spent = |word| Usage(word).until() <= now;
        self.leases.usage.set(self.own_hash(), is_spent, |_| Usage::new(told.used(), until).0);
    }

    /// The figures of a key that has `remaining` in stock, which the server counts as used.
    #[inline]
    pub(super) fn figures(self, limit: u64, remaining: u64) -> Figures {
        let told = Usage(self.leases.usage.get(self.own_hash())).used();
        Figures { limit, used: told.saturating_sub(remaining), remaining, ..Figures::default() }
    }

    /// Decides a call if the stock or a remembered refusal can, and says when its tokens lapse.
    #[inline(always)]
    pub(super) fn decide(self, limit: u64, cost: u64, charges: bool) -> Option<(Decision, u64)> {
        let (now, spent) = (self.now(), if charges { cost } else { 0 });
        let spend = |word| if Stock::read(word, now).amount >= cost { spent } else { 0 };
        let held = Stock::read(self.leases.stocks.subtract(self.own_hash(), spend), now);
        if held.amount >= cost {
            let figures = self.figures(limit, held.amount - spent);
            return Some((Decision::new(Outcome::Allowed, figures), held.until));
        }
        let refusal = self.read(!self.own_hash(), now);
        let is_refused = refusal.amount > 0
            && cost - held.amount >= refusal.amount
            && self.read(self.hash ^ REFUSED_PLAN, now).amount == self.plan_mark();
        is_refused.then(|| {
            let wait = refusal.until - now;
            let figures = Figures {
                retry_after: wait,
                reset_after: wait,
                refill_after: wait,
                ..self.figures(limit, held.amount)
            };
            (Decision::new(Outcome::Limited, figures), 0)
        })
    }

    /// Takes out up to `most` tokens.
    pub(super) fn withdraw(self, most: u64) -> Stock {
        let now = self.now();
        let taken = |word| {
            let stock = Stock::read(word, now);
            Stock { amount: stock.amount.min(most), ..stock }
        };
        taken(self.leases.stocks.subtract(self.own_hash(), |word| taken(word).amount))
    }

    /// Adds tokens, unless they have lapsed. Returns the stock, or `None` if there is no room.
    pub(super) fn deposit(self, tokens: Stock) -> Option<u64> {
        if tokens.amount == 0 || tokens.until <= self.now() {
            return Some(0);
        }
        self.write(self.own_hash(), |held| Stock {
            amount: held.amount + tokens.amount,
            until: held.until.max(tokens.until),
        })
    }

    /// Remembers that the server refuses `cost` or more for `wait` nanoseconds, rounded up.
    pub(super) fn remember_refusal(self, cost: u64, wait: u64) {
        if cost <= MOST_STOCK && wait > 0 {
            let until = self.now().saturating_add(wait).saturating_add((1 << TICK_BITS) - 1);
            self.write(!self.own_hash(), |_| Stock { amount: cost, until });
            self.write(self.hash ^ REFUSED_PLAN, |_| Stock { amount: self.plan_mark(), until });
        }
    }

    /// Remembers the server's `refusal` of `cost` for a key that is blocked for `left` more.
    pub(super) fn confirm_block(self, cost: u64, refusal: Decision, left: Option<u64>) {
        let (wait, until) = (refusal.retry_after().map_or(0, nanos), self.now() + TRUSTED_FOR);
        // A block's end is noted a moment before it is read here.
        let fits = wait <= left.unwrap_or(0).saturating_add(1 << TICK_BITS);
        if !fits {
            self.remember_refusal(cost, wait);
        }
        let amount = if fits { cost + 1 } else { 1 };
        self.write(self.own_hash() ^ BLOCK_SEEN, |_| Stock { amount, until });
    }

    /// What the policy says of a blocked key's call, if the server has lately told both.
    pub(super) fn decide_during_block(self, limit: u64, cost: u64) -> Option<Decision> {
        let now = self.now();
        let seen = self.read(self.own_hash() ^ BLOCK_SEEN, now).amount;
        if cost < seen {
            let figures = self.figures(limit, self.read(self.own_hash(), now).amount);
            return Some(Decision::new(Outcome::Allowed, figures));
        }
        self.decide(limit, cost, false).filter(|_| seen > 0).map(|(decision, _)| decision)
    }

    pub(super) fn forget(self) {
        self.leases.stocks.remove(self.own_hash());
        self.forget_refusal();
    }

    /// Under whichever plan it was.
    pub(super) fn forget_refusal(self) {
        self.leases.stocks.remove(self.hash ^ REFUSED_PLAN);
    }
}
