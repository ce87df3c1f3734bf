//! What the clones of a tiered limiter share, and how new tiers are put in force.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard};

use super::Tiers;
use super::config::Assignment;
use crate::clock::nanos;
use crate::engine::{Choice, Engine, Key, Listing, TierChange, TierSettings};
use crate::error::{Error, ErrorKind};
use crate::limiter::hasher::{KeyHasher, Purpose};
#[cfg(feature = "shared")]
use crate::limiter::stable_hash::StableHash;
use crate::store::PoolSettings;
use crate::store::table::WhenFull;
use crate::sync::unpoisoned;

/// What to do about a tier whose usage cannot carry over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfIncompatible {
    Fail,
    Reset,
}

/// The tiers in force, which only updates read.
pub(crate) struct InForce<O> {
    pub tiers: Tiers<O>,
    /// How many keys are listed in each tier.
    members: BTreeMap<String, usize>,
}

pub(crate) struct TieredState<O> {
    pub engine: Arc<Engine>,
    pub hasher: KeyHasher,
    #[cfg(feature = "shared")]
    stable: Option<StableHash<O>>,
    /// Whatever the tiers say.
    keep_usage: bool,
    /// No check takes this lock.
    in_force: Mutex<InForce<O>>,
}

/// An update that can no longer fail, and has changed nothing. No other begins meanwhile.
pub(crate) struct Prepared<'a, O> {
    state: &'a TieredState<O>,
    /// Before the change, so that it is released before any waiter is woken.
    in_force: MutexGuard<'a, InForce<O>>,
    change: TierChange<'a>,
    /// Without their keys.
    pub tiers: Tiers<O>,
    pub edits: Vec<(O, Option<Assignment>)>,
    members: BTreeMap<String, usize>,
    changes_tiers: bool,
}

impl<O> TieredState<O> {
    /// The key, in the tier that the caller has `named` if there is one. One of another type
    /// than the limiter's is not listable.
    #[inline(always)]
    pub(crate) fn key(
        &self,
        key: impl Hash,
        is_listable: bool,
        named: Option<u64>,
        purpose: Purpose,
    ) -> Key {
        let plain = self.hasher.plain.hash_one(&key);
        let choice = Choice::Tiered { listed_as: is_listable.then_some(plain), named };
        Key::new(self.hasher.portable_hash(key, purpose).unwrap_or(plain), choice)
    }

    #[inline]
    pub(crate) fn hash_of_name(&self, tier: &str) -> u64 {
        self.hasher.plain.hash_one(tier)
    }

    /// Keeps updates away.
    pub(crate) fn lock(&self) -> MutexGuard<'_, InForce<O>> {
        unpoisoned(self.in_force.lock())
    }

    fn settings<'t>(&self, tiers: &'t Tiers<O>) -> Vec<TierSettings<'t>> {
        let settings = |(name, tier): (&'t str, &super::Tier)| TierSettings {
            name,
            named: self.hash_of_name(name),
            policy: tier.policy,
            pool: PoolSettings {
                max_log_entries: tier.max_log_entries,
                ..PoolSettings::new(tier.max_keys)
            },
            evicts: tier.when_full == WhenFull::EvictLeastUsed,
            is_separate: !tiers.keep_usage,
            block_when_limited: nanos(
                tier.block_when_limited.unwrap_or(self.engine.block_when_limited()),
            ),
        };
        tiers.iter().map(settings).collect()
    }
}

impl<O: Hash + Eq + Clone> TieredState<O> {
    pub(super) fn new(
        engine: Engine,
        hasher: KeyHasher,
        #[cfg(feature = "shared")] stable: Option<StableHash<O>>,
        keep_usage: bool,
        tiers: Tiers<O>,
    ) -> Result<Self, Error> {
        let in_force = InForce { tiers: Tiers::none(), members: BTreeMap::new() }.into();
        let state = Self {
            engine: Arc::new(engine),
            hasher,
            #[cfg(feature = "shared")]
            stable,
            keep_usage,
            in_force,
        };
        state.prepare(IfIncompatible::Reset, |_| tiers)?.commit();
        Ok(state)
    }

    /// Does all that can fail, in time that depends only on what `next` changes.
    pub(crate) fn prepare(
        &self,
        if_incompatible: IfIncompatible,
        next: impl FnOnce(&Tiers<O>) -> Tiers<O>,
    ) -> Result<Prepared<'_, O>, Error> {
        let in_force = self.lock();
        let (old, mut tiers) = (&in_force.tiers, next(&in_force.tiers));
        tiers.keep_usage |= self.keep_usage;
        let (edits, mut members) = (tiers.take_edits_since(old), in_force.members.clone());
        let mut listed = old.listed.len();
        for (key, new) in &edits {
            let old = old.listed.get(key);
            listed = listed + usize::from(new.is_some()) - usize::from(old.is_some());
            if let Some(Assignment::Tier(name)) = old {
                members.entry(name.clone()).and_modify(|count| *count -= 1);
            }
            #[cfg(feature = "shared")]
            if let Some(Assignment::Own(policy)) = new {
                self.engine.share_policy(*policy)?;
            }
            if let Some(Assignment::Tier(name)) = new {
                *members.entry(name.clone()).or_default() += 1;
            }
        }
        members.retain(|_, count| *count > 0);
        tiers.must_define(members.keys())?;
        if if_incompatible == IfIncompatible::Fail {
            must_carry_over(old, &tiers)?;
        }
        let no_tiers = || Error::new(ErrorKind::InvalidConfig, "the limiter has no tiers");
        let mut change = self.engine.change_tiers().ok_or_else(no_tiers)?;
        change.prepare(&self.settings(&tiers), listed)?;
        let changes_tiers = (&old.tiers, &old.default, old.keep_usage)
            != (&tiers.tiers, &tiers.default, tiers.keep_usage);
        Ok(Prepared { state: self, in_force, change, tiers, edits, members, changes_tiers })
    }
}

/// Fails if a tier would no longer count what its keys have used, and that would be a surprise.
fn must_carry_over<O>(old: &Tiers<O>, new: &Tiers<O>) -> Result<(), Error> {
    let changed = |(name, new): (&str, &super::Tier)| {
        let (old, new) = (old.tiers.get(name)?.policy, new.policy);
        old.loses_usage_to(&new).then(|| {
            format!("tier {name:?}: what was used under `{old}` cannot carry over to `{new}`")
        })
    };
    let switched = (old.keep_usage != new.keep_usage)
        .then(|| "usage cannot carry over a change of keep_usage".into());
    let Some(cause) = new.iter().find_map(changed).or(switched) else { return Ok(()) };
    let message = format!("{cause}; `replace_tiers` makes the change, and those keys start afresh");
    Err(Error::new(ErrorKind::CannotCarryOver, message))
}

impl<O: Hash + Eq + Clone> Prepared<'_, O> {
    pub(crate) fn commit(mut self) {
        let (state, change, old) = (self.state, &mut self.change, &mut self.in_force.tiers);
        let settings = state.settings(&self.tiers);
        if self.changes_tiers {
            change.serve_waiters();
            change.define(&settings);
        }
        let evicts =
            |tiers: &Tiers<O>| tiers.iter().any(|(_, tier)| tier.when_full != WhenFull::Refuse);
        let (protects, is_unused) = (evicts(old) || evicts(&self.tiers), state.hasher.is_unused());
        for (key, assignment) in &self.edits {
            let listing = assignment.as_ref().map(|assignment| match assignment {
                Assignment::Tier(name) => Listing::Tier(name),
                Assignment::Own(policy) => Listing::Policy(*policy),
            });
            let hashed = (!is_unused).then(|| state.key(key, true, None, Purpose::Read));
            #[cfg(feature = "shared")]
            let hashed = hashed.map(|it| {
                state.stable.as_ref().map_or(it, |stable| Key::new(stable.of_key(key), it.choice))
            });
            change.list(state.hasher.plain.hash_one(key), hashed, listing, protects);
        }
        if self.changes_tiers {
            change.set_default(&self.tiers.default);
            let removed = old.tiers.keys().filter(|name| !self.tiers.tiers.contains_key(*name));
            removed.for_each(|name| change.remove_name(state.hash_of_name(name)));
            change.reschedule_waiters();
        }
        drop(settings);
        self.tiers.listed = std::mem::take(&mut old.listed);
        self.tiers.apply(std::mem::take(&mut self.edits));
        std::mem::swap(old, &mut self.tiers);
        std::mem::swap(&mut self.in_force.members, &mut self.members);
    }
}
