//! A plan is a policy made ready for calls, with all that says where and how they are counted.

use crate::algorithm::Params;
use crate::policy::{Algorithm, Policy};
use crate::store::Owner;
use crate::store::table::{IDS, Id, KEY_MASK, SHORT_KEY_MASK};
use crate::sync::{AtomicU64, Ordering};

/// For a plan that got no id, since all were taken. The key's account then keeps the plan.
pub(super) const NO_ID: Id = IDS.start;

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub policy: Policy,
    pub params: Params,
    /// What a slot holds, so that any call can tell which `params` its state is in.
    pub id: Id,
    /// Mixed into a key's hash, so that each shape of policy has a count of its own.
    pub salt: u64,
    pub owner: Owner,
    /// Where its new keys go.
    pub pool: u32,
    /// In nanoseconds; zero for none.
    pub block_when_limited: u64,
    /// Whether a [`LivePlan`] made it, and so will give its id up.
    pub is_live: bool,
    /// The engine's version when it was read.
    pub version: u64,
}

impl Plan {
    /// What the store knows the key's count by.
    #[inline]
    pub(crate) fn slot_key(&self, hash: u64) -> u64 {
        (hash ^ self.salt) & KEY_MASK
    }

    pub(super) fn is_log(&self) -> bool {
        self.params.algorithm == Algorithm::SlidingLog
    }

    pub(super) fn is_bucket(&self) -> bool {
        self.params.algorithm.is_bucket()
    }

    /// Whether its counts can be reached only through their accounts.
    pub(super) fn lacks_id(&self) -> bool {
        self.id == NO_ID && self.params.algorithm.fits_a_word()
    }

    /// Whether a state under one can stay as it is under the other.
    pub(super) fn reads_as(&self, other: &Self) -> bool {
        let layout = |plan: &Self| (plan.params.scale, plan.params.unit, plan.owner);
        self.id == other.id && (self.id != NO_ID || layout(self) == layout(other))
    }

    /// Whether they have one shape. Only in a damaged file do the salts alone not tell.
    pub(super) fn has_shape_of(&self, other: &Self) -> bool {
        self.salt == other.salt
            && (self.params.algorithm == other.params.algorithm
                || self.is_bucket() && other.is_bucket())
    }

    /// For buckets.
    pub(super) fn is_faster_than(&self, other: &Self) -> bool {
        self.policy.is_faster_than(&other.policy)
    }

    /// The same states and rate, under the limit of another plan of this shape.
    pub(super) fn limited_as(self, other: &Self) -> Self {
        let Params { algorithm, capacity, .. } = other.params;
        Self { params: Params { algorithm, capacity, ..self.params }, ..self }
    }
}

#[inline]
pub(super) fn mix(state: u64, word: u64) -> u64 {
    let product = u128::from(state ^ word ^ 0x243F_6A88_85A3_08D3) * 0x9E37_79B9_7F4A_7C15;
    product as u64 ^ (product >> 64) as u64
}

/// The same in every process.
pub(crate) fn salt_of_text(text: &str) -> u64 {
    text.bytes().fold(1, |state, byte| mix(state, byte.into())) & SHORT_KEY_MASK
}

/// Equal for policies of one shape, and the same in every process.
pub(crate) fn salt_of_shape(policy: &Policy) -> u64 {
    match policy.algorithm() {
        algorithm if algorithm.is_bucket() => 0,
        Algorithm::CalendarWindow => {
            salt_of_text(policy.to_string().split_once('/').unwrap_or_default().1)
        }
        algorithm => mix(mix(0, algorithm as u64), policy.period_ns()) & SHORT_KEY_MASK,
    }
}

/// A plan in atomic words, with what a check needs on the first cache line. They are Relaxed: a
/// reader believes them only if the engine's version is the same before and after (P1).
#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct PlanCell([AtomicU64; 12]);

impl PlanCell {
    #[inline]
    fn word(&self, index: usize) -> u64 {
        self.0[index].load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn head(&self) -> PlanHeader {
        PlanHeader(self.word(0))
    }

    /// `algorithm` decides as the plan's does. As a constant, it spares a check the others.
    #[inline]
    pub(super) fn params(&self, algorithm: Algorithm) -> Params {
        let (origin, scale, unit, capacity) =
            (self.word(1), self.word(2), self.word(3), self.word(4));
        let quotient = if algorithm.is_bucket() { 0 } else { self.word(5) };
        Params { algorithm, origin, scale, unit, capacity, quotient }
    }

    #[inline]
    pub(super) fn salt(&self) -> u64 {
        self.word(6)
    }

    #[inline]
    pub(super) fn block_when_limited(&self) -> u64 {
        self.word(7)
    }

    #[inline]
    pub(super) fn policy(&self) -> Policy {
        Policy::from_words([self.word(8), self.word(9), self.word(10), self.word(4)])
    }

    #[inline]
    pub(super) fn owner(&self) -> Owner {
        let head = self.head();
        Owner { tier: self.word(11) as u32, is_separate: head.flag(0), evicts: head.evicts() }
    }

    #[inline(always)]
    pub(super) fn load(&self, version: u64) -> Plan {
        let head = self.head();
        Plan {
            policy: self.policy(),
            params: self.params(head.algorithm()),
            id: head.id(),
            salt: self.salt(),
            owner: self.owner(),
            pool: head.pool(),
            block_when_limited: self.block_when_limited(),
            is_live: head.flag(2),
            version,
        }
    }

    pub(super) fn store(&self, plan: &Plan) {
        let Plan { policy, params, id, salt, owner, pool, block_when_limited, is_live, .. } = *plan;
        let Params { algorithm, origin, scale, unit, capacity, quotient } = params;
        let is_plain = algorithm.is_token_bucket() && salt == 0 && id != NO_ID;
        let flags = [owner.is_separate, owner.evicts, is_live, is_plain];
        let flags = flags.into_iter().rev().fold(0, |flags, flag| 2 * flags + u64::from(flag));
        let head = u64::from(id) | (algorithm as u64) << 16 | flags << 24 | u64::from(pool) << 32;
        let [code, count, period, _] = policy.to_words();
        let words = [head, origin, scale, unit, capacity, quotient, salt, block_when_limited];
        let words = words.into_iter().chain([code, count, period, owner.tier.into()]);
        for (cell, word) in self.0.iter().zip(words) {
            // Each word that is written would double the executions of a loom model.
            if cell.load(Ordering::Relaxed) != word {
                cell.store(word, Ordering::Relaxed);
            }
        }
    }
}

/// A plan's id, algorithm, flags and pool.
#[derive(Clone, Copy)]
pub(super) struct PlanHeader(u64);

impl PlanHeader {
    #[inline]
    pub(super) fn algorithm(self) -> Algorithm {
        Algorithm::from_code(self.0 >> 16 & 0xFF)
    }

    #[inline]
    fn flag(self, number: u32) -> bool {
        self.0 >> (24 + number) & 1 == 1
    }

    #[inline]
    pub(super) fn evicts(self) -> bool {
        self.flag(1)
    }

    /// Whether it is a token bucket that has an id and no salt.
    #[inline]
    pub(super) fn is_plain(self) -> bool {
        self.flag(3)
    }

    #[inline]
    pub(super) fn id(self) -> Id {
        self.0 as Id
    }

    #[inline]
    pub(super) fn pool(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// The plan of a limiter or a tier, which can change while calls read it. The changer writes the
/// cell that is not in use, so there is always a whole plan to read, whoever is frozen.
#[derive(Default)]
pub(crate) struct LivePlan {
    cells: [PlanCell; 2],
    in_use: AtomicU64,
}

impl LivePlan {
    #[inline]
    pub(super) fn cell(&self) -> &PlanCell {
        // Acquire: shows what the cell holds.
        &self.cells[self.in_use.load(Ordering::Acquire) as usize % 2]
    }

    pub(super) fn set(&self, plan: &Plan) {
        // Relaxed: only the changer writes it.
        let spare = self.in_use.load(Ordering::Relaxed) ^ 1;
        self.cells[spare as usize % 2].store(plan);
        // Release: pairs with `cell`.
        self.in_use.store(spare, Ordering::Release);
    }
}
