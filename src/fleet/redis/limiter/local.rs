//! All that the Redis limiters use of the in-process engine and its table.
//!
//! Each Redis limiter has an in-process limiter with the same policies. That one looks up a key's
//! plan, and holds a copy of the key's count for the fallback.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::plan::Plan;
use crate::algorithm::Request;
pub(super) use crate::algorithm::ledger::Ticket;
use crate::clock::nanos;
use crate::decision::Decision;
pub(super) use crate::engine::PER_KEY_TIER;
pub(super) use crate::engine::wait_queue::{WaitQueue, Wakeups, new_ticket};
use crate::engine::{Call, Choice, Engine, Key};
use crate::error::Error;
use crate::limiter::tiers::Assignment;
pub(super) use crate::limiter::tiers::state::IfIncompatible;
use crate::limiter::tiers::{TieredLimiter, Tiers};
use crate::limiter::{Limiter, Receipt};
use crate::policy::{Algorithm, Policy};
use crate::store::table::{Size, Table, Updated};

pub(super) struct Local {
    engine: Arc<Engine>,
    /// The one that the engine's tiers and listed keys are hashed with.
    pub hasher: ahash::RandomState,
    has_tiers: bool,
    /// In nanoseconds, for a policy that is no tier's.
    pub block_when_limited: u64,
}

impl Local {
    pub(super) fn plain<K: ?Sized>(limiter: &Limiter<K>, block_when_limited: Duration) -> Self {
        let (engine, hasher) = (limiter.engine.clone(), limiter.hasher.plain.clone());
        Self { engine, hasher, has_tiers: false, block_when_limited: nanos(block_when_limited) }
    }

    pub(super) fn tiered<K: ToOwned<Owned: Hash + Eq + Clone> + ?Sized>(
        mut builder: crate::TieredBuilder<K>,
        block_when_limited: Duration,
    ) -> Result<(Self, TieredLimiter<K>), Error> {
        // Blocks are kept apart from the counts, since every fallback heeds them.
        builder.settings.keeps_blocks = false;
        let limiter = builder.block_when_limited(block_when_limited).build()?;
        let (engine, hasher) = (limiter.state.engine.clone(), limiter.state.hasher.plain.clone());
        let block_when_limited = nanos(block_when_limited);
        Ok((Self { engine, hasher, has_tiers: true, block_when_limited }, limiter))
    }

    fn choice(&self, listed_as: Option<u64>, tier: Option<&str>) -> Choice {
        let named = tier.map(|tier| self.hasher.hash_one(tier));
        if self.has_tiers { Choice::Tiered { listed_as, named } } else { Choice::Own }
    }

    /// The plan of the key with this hash, in the tier that the caller has named if there is one.
    pub(super) fn plan(&self, hash: u64, tier: Option<&str>) -> Plan {
        let found = self.engine.plan(Key::new(hash, self.choice(Some(hash), tier)));
        match self.engine.name_of_tier(&found) {
            None => Plan { is_given: self.has_tiers, ..self.given(found.policy) },
            Some(tier) => Plan {
                policy: found.policy,
                is_given: false,
                tier: Some(tier.into()),
                is_per_tier: found.owner.is_separate,
                block_when_limited: found.block_when_limited,
            },
        }
    }

    /// The plan of a policy that comes with the call, unless the key has a policy of its own.
    pub(super) fn plan_under(&self, hash: u64, policy: Policy) -> Plan {
        let own = self.is_listed(hash).then(|| self.plan(hash, None)).filter(|plan| plan.is_given);
        own.unwrap_or_else(|| self.given(policy))
    }

    fn given(&self, policy: Policy) -> Plan {
        let default_tier = || self.engine.plan(Key::new(0, self.choice(None, None)));
        Plan {
            policy,
            is_given: true,
            tier: self.has_tiers.then(|| PER_KEY_TIER.into()),
            is_per_tier: self.has_tiers && default_tier().owner.is_separate,
            block_when_limited: self.block_when_limited,
        }
    }

    pub(super) fn is_listed(&self, hash: u64) -> bool {
        self.engine.is_listed(hash)
    }

    /// The count that `plan` stands for, whatever plan the key has by now.
    pub(super) fn count(&self, hash: u64, plan: &Plan) -> LocalCount<'_> {
        let engine = &self.engine;
        let in_settings = |listed_as| {
            let key = Key::new(hash, self.choice(listed_as, plan.tier.as_deref()));
            let found = engine.plan(key);
            let is_same = engine.name_of_tier(&found) == plan.tier.as_deref()
                && plan.policy.carries_over_to(&found.policy);
            is_same.then_some(LocalCount { engine, key, policy: found.policy })
        };
        let mut listings = [Some(hash), None].into_iter().filter(|_| !plan.is_given);
        let key = Key::new(hash, Choice::Policy(plan.policy));
        listings.find_map(in_settings).unwrap_or(LocalCount { engine, key, policy: plan.policy })
    }

    pub(super) fn reset(&self, hash: u64) {
        self.engine.reset(Key::own(hash).hash);
    }
}

/// This instance's copy of one count.
#[derive(Clone, Copy)]
pub(super) struct LocalCount<'a> {
    engine: &'a Arc<Engine>,
    key: Key,
    pub policy: Policy,
}

impl LocalCount<'_> {
    /// The same count under another limit of its shape.
    pub(super) fn under(self, policy: Policy) -> Self {
        Self { key: Key::new(self.key.hash, Choice::Policy(policy)), policy, ..self }
    }

    pub(super) fn peek(&self, request: Request) -> Decision {
        self.engine.peek(self.key, request)
    }

    pub(super) fn used(&self) -> u64 {
        self.engine.peek_n(self.key, 0).used()
    }

    pub(super) fn request(&self, request: Request) -> Result<Receipt, Decision> {
        self.engine.admit(self.key, request).map(|it| Receipt::single(self.engine.clone(), it))
    }

    pub(super) fn charge(&self, cost: u64) {
        _ = self.engine.charge(self.key, cost);
    }

    /// Makes the copy count what the server has `told`.
    pub(super) fn copy_usage(&self, told: Decision) {
        let Self { engine, key, policy } = *self;
        let is_log = policy.algorithm() == Algorithm::SlidingLog;
        if is_log || policy.algorithm() == Algorithm::FixedWindowFromFirst {
            // It is all dated so as to stop counting when the server's does.
            let recovers = engine.clock().now().saturating_add(nanos(told.reset_after()));
            let mut call = Call::new(Request::Charge(told.used()));
            call.at = Some(recovers.saturating_sub(policy.period_ns()));
            engine.forget_count(key.hash, engine.plan(key).salt, is_log);
            engine.decide(key, call);
            return;
        }
        match (self.used(), told.used()) {
            (held, used) if held < used => self.charge(used - held),
            (held, used) if held > used => engine.credit(key, held - used),
            _ => {}
        }
    }
}

/// New tiers that the in-process limiter has checked, and has yet to put in force.
pub(super) struct TierUpdate<'a, O>(crate::limiter::tiers::state::Prepared<'a, O>);

impl<'a, O: Hash + Eq + Clone> TierUpdate<'a, O> {
    /// It takes time only for what `next` changes.
    pub(super) fn prepare<K: ToOwned<Owned = O> + ?Sized>(
        limiter: &'a TieredLimiter<K>,
        if_incompatible: IfIncompatible,
        next: impl FnOnce(&Tiers<O>) -> Tiers<O>,
    ) -> Result<Self, Error> {
        limiter.state.prepare(if_incompatible, next).map(Self)
    }

    /// Without their keys.
    pub(super) fn tiers(&self) -> &Tiers<O> {
        &self.0.tiers
    }

    /// Each key that is assigned or unassigned, with its own policy if it gets one.
    pub(super) fn moved_keys(&self) -> impl Iterator<Item = (&O, Option<Policy>)> {
        self.0.edits.iter().map(|(key, assignment)| match assignment {
            Some(Assignment::Own(policy)) => (key, Some(*policy)),
            _ => (key, None),
        })
    }

    pub(super) fn commit(self) {
        self.0.commit();
    }
}

/// A lock-free map from hashes to numbers. A key that is absent has the number 0.
pub(super) struct WordTable(Table);

impl WordTable {
    pub(super) const LARGEST: u64 = crate::policy::range::MAX_STATE;

    pub(super) fn new(max_keys: Option<usize>) -> Result<Self, Error> {
        Table::new(Size::new(max_keys)).map(Self)
    }

    #[inline]
    pub(super) fn get(&self, hash: u64) -> u64 {
        self.0.number(Key::own(hash).hash).unwrap_or(0)
    }

    /// Stores what `next` makes of the key's number, and returns that. A new key may take the place
    /// of one whose number `is_spent`. `None` if there is no room.
    pub(super) fn set(
        &self,
        hash: u64,
        is_spent: impl Fn(u64) -> bool,
        next: impl Fn(u64) -> u64,
    ) -> Option<u64> {
        match self.0.update_number(Key::own(hash).hash, is_spent, |number| Some(next(number))) {
            Updated::Stored(number) | Updated::Kept(number) => Some(number),
            Updated::Full => None,
        }
    }

    /// Lowers the key's number by what `amount` makes of it, and returns the number before.
    #[inline(always)]
    pub(super) fn subtract(&self, hash: u64, amount: impl Fn(u64) -> u64) -> u64 {
        let before = std::cell::Cell::new(0);
        let next = |number| {
            before.set(number);
            Some(number - amount(number)).filter(|next| *next < number)
        };
        self.0.update_number(Key::own(hash).hash, |_| false, next);
        before.get()
    }

    pub(super) fn remove(&self, hash: u64) {
        self.0.remove(Key::own(hash).hash);
    }
}
