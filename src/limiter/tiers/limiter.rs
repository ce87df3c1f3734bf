//! The limiter that looks each key's policy up.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::state::{IfIncompatible, Prepared, TieredState};
use super::{InTier, StagedTiers, TieredBuilder, Tiers};
use crate::engine::{Engine, Key, Stats};
use crate::error::{Error, ErrorKind};
use crate::limiter::hasher::Purpose;
use crate::limiter::operations::operations;
use crate::policy::Policy;

/// A limiter whose keys fall into tiers, or have policies of their own. Clones are cheap and share
/// their state.
///
/// ```
/// use dripgate::{Policy, TieredLimiter, Tiers};
///
/// let mut tiers = Tiers::new("free", "1/min".parse::<Policy>()?);
/// tiers.set_tier_policy("paid", "100/min".parse()?);
/// tiers.assign("alice", "paid").assign_policy("mallory", Policy::blocked());
/// let limiter = TieredLimiter::<str>::new(tiers)?;
///
/// assert_eq!(limiter.check("alice").remaining(), 99);
/// assert_eq!(limiter.check("bob").remaining(), 0);
/// assert!(!limiter.check("mallory").is_allowed());
///
/// // The caller may know the tier already, say from a token.
/// assert_eq!(limiter.in_tier("paid").check("carol").remaining(), 99);
///
/// limiter.update_tiers(|tiers| {
///     tiers.assign("bob", "paid");
/// })?;
/// assert_eq!(limiter.check("bob").remaining(), 98);
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// A tier is only a way to look a key's policy up. Usage follows the key by the same rule as under
/// [`Limiter::under`](crate::Limiter::under).
pub struct TieredLimiter<K: ToOwned + ?Sized> {
    pub(crate) state: Arc<TieredState<K::Owned>>,
    #[cfg(feature = "shared")]
    pub(super) stable: Option<crate::limiter::stable_hash::StableHash<K>>,
}

impl<K: ToOwned<Owned: Hash + Eq + Clone> + Hash + Eq + ?Sized> TieredLimiter<K> {
    /// A limiter on the system's clock.
    pub fn new(tiers: Tiers<K::Owned>) -> Result<Self, Error> {
        Self::builder(tiers).build()
    }

    /// Starts a limiter with other settings.
    pub fn builder(tiers: Tiers<K::Owned>) -> TieredBuilder<K> {
        TieredBuilder::new(tiers)
    }

    /// Brings what the key has used in one tier to another, for tiers with `keep_usage = false` that
    /// callers [name](Self::in_tier) themselves. By default usage follows the key without it.
    ///
    /// If `to` has another shape, the key keeps its count in `from`, and that in `to` is raised to the
    /// same, up to its limit. The call fails on a name that is no tier's, or if `to` has no room.
    pub fn move_key(&self, key: &K, from: &str, to: &str) -> Result<(), Error> {
        let in_force = self.state.lock();
        [from, to].into_iter().try_for_each(|name| in_force.tiers.must_have(name, "the"))?;
        let [(engine, old), (_, new)] =
            [from, to].map(|it| self.locate_in(Some(it), key, Purpose::Read));
        let is_apart = !in_force.tiers.keep_usage && engine.slot_key(old) != engine.slot_key(new);
        drop(in_force);
        if !engine.plan(new).owner.evicts {
            engine.protect(new.hash);
        }
        let used = if is_apart { engine.peek_n(old, 0).used() } else { 0 };
        let policy = engine.policy(new);
        let is_same_shape = policy.carries_over_to(&engine.policy(old));
        let cost = match is_same_shape {
            true => used,
            false => used.min(policy.burst()).saturating_sub(engine.peek_n(new, 0).used()),
        };
        if cost > 0 && !engine.charge(new, cost).is_allowed() {
            let message = format!("tier {to:?} has no room for the key");
            return Err(Error::new(ErrorKind::TableFull, message));
        } else if is_same_shape {
            engine.credit(old, cost);
        }
        Ok(())
    }

    /// Each tier's name and [`Stats`], in order of name. The default tier's include what belongs to
    /// no other, such as the room of listed keys.
    pub fn stats(&self) -> Vec<(String, Stats)> {
        let in_force = self.state.lock();
        let names: Vec<_> = in_force.tiers.iter().map(|(name, _)| name).collect();
        let mut stats: Vec<_> = names
            .iter()
            .map(|name| name.to_string())
            .zip(self.state.engine.tier_stats(&names))
            .collect();
        if let Some((_, stats)) =
            stats.iter_mut().find(|(name, _)| name == in_force.tiers.default_tier())
        {
            stats.bytes += in_force.tiers.listed.allocation_size();
        }
        stats
    }

    /// See [`Limiter::flush`](crate::Limiter::flush).
    #[cfg(feature = "shared")]
    pub fn flush(&self) -> Result<(), Error> {
        self.state.engine.flush()
    }

    /// A copy of the tiers in force.
    pub fn tiers(&self) -> Tiers<K::Owned> {
        self.state.lock().tiers.clone()
    }

    /// Puts `tiers` in force, or fails and changes nothing. No check waits for it, and each key gets
    /// its new policy at some instant during the call.
    ///
    /// What each key has used stays. So the call fails if a tier would get a policy of another shape,
    /// as [`Limiter::set_policy`](crate::Limiter::set_policy) does, unless one of the two is
    /// `unlimited` or `blocked`. It also fails if `keep_usage` changes.
    pub fn set_tiers(&self, tiers: Tiers<K::Owned>) -> Result<(), Error> {
        self.state.prepare(IfIncompatible::Fail, |_| tiers).map(Prepared::commit)
    }

    /// [`set_tiers`](Self::set_tiers) on an edited copy of the tiers in force, with no other
    /// update in between. Assigning one key takes the same time however many are listed.
    ///
    /// `edit` runs under the lock on updates. It may check and peek, but any other call on this
    /// limiter can wait for that lock, and so for ever.
    pub fn update_tiers(&self, edit: impl FnOnce(&mut Tiers<K::Owned>)) -> Result<(), Error> {
        let prepared = self.state.prepare(IfIncompatible::Fail, |current| {
            let mut tiers = current.clone();
            edit(&mut tiers);
            tiers
        });
        prepared.map(Prepared::commit)
    }

    /// [`set_tiers`](Self::set_tiers), but a tier may get a policy of another shape. Its keys then
    /// start afresh, and all others keep their usage.
    pub fn replace_tiers(&self, tiers: Tiers<K::Owned>) -> Result<(), Error> {
        self.state.prepare(IfIncompatible::Reset, |_| tiers).map(Prepared::commit)
    }

    /// [`set_tiers`](Self::set_tiers), to be done together with other limiters' by
    /// [`set_all_tiers`](crate::set_all_tiers).
    pub fn stage_tiers(&self, tiers: Tiers<K::Owned>) -> StagedTiers<'_> {
        StagedTiers::new(Arc::as_ptr(&self.state).addr(), self.name(), || {
            let prepared = self.state.prepare(IfIncompatible::Fail, |_| tiers)?;
            Ok(Box::new(|| prepared.commit()))
        })
    }
}

impl<K: ToOwned + Hash + ?Sized> TieredLimiter<K> {
    operations!('_, key: &K);

    /// The same calls, in a tier that the caller chooses. A key's own policy still wins, so that a
    /// blocked key stays blocked. An unknown tier is as if none were chosen.
    ///
    /// This names a key's one plan. Two tiers of one shape share a key's usage, so separate budgets,
    /// as for two routes, need two limiters or two keys.
    #[inline]
    pub fn in_tier<'t>(&self, tier: &'t str) -> InTier<'_, 't, K> {
        crate::limiter::report::named_tier(self, tier);
        InTier { limiter: self, tier }
    }

    /// Whether the key is assigned a tier or a policy, instead of falling to the default.
    pub fn is_assigned(&self, key: &K) -> bool {
        self.state.engine.is_listed(self.state.hasher.plain.hash_one(key))
    }

    /// The policy in force for the key.
    pub fn policy(&self, key: &K) -> Policy {
        let (engine, key) = self.locate(key, Purpose::Read);
        engine.policy(key)
    }

    /// The time on the limiter's clock, for [`check_at`](Self::check_at).
    pub fn now(&self, _key: &K) -> Duration {
        Duration::from_nanos(self.state.engine.clock().now())
    }

    #[inline(always)]
    pub(crate) fn locate(&self, key: &K, purpose: Purpose) -> (&Arc<Engine>, Key) {
        self.locate_in(None, key, purpose)
    }
}

impl<K: ToOwned + ?Sized> TieredLimiter<K> {
    /// The name given to the builder.
    pub fn name(&self) -> &str {
        self.state.engine.name()
    }

    /// The engine and a key, in the tier that the caller names.
    #[inline(always)]
    pub(crate) fn locate_in(
        &self,
        tier: Option<&str>,
        key: &K,
        purpose: Purpose,
    ) -> (&Arc<Engine>, Key)
    where
        K: Hash,
    {
        let named = tier.map(|tier| self.state.hash_of_name(tier));
        let located = self.state.key(key, true, named, purpose);
        #[cfg(feature = "shared")]
        if let Some(stable) = &self.stable {
            return (&self.state.engine, Key::new(stable.of_key(key), located.choice));
        }
        (&self.state.engine, located)
    }

    /// The same for what stands in for a `K`, and cannot be listed.
    #[cfg(feature = "tower")]
    pub(crate) fn locate_other(&self, tier: Option<&str>, other: impl Hash) -> (&Arc<Engine>, Key) {
        let named = tier.map(|tier| self.state.hash_of_name(tier));
        let located = self.state.key(&other, false, named, Purpose::Store);
        #[cfg(feature = "shared")]
        if let Some(stable) = &self.stable {
            return (&self.state.engine, Key::new(stable.of_other(other), located.choice));
        }
        (&self.state.engine, located)
    }
}

impl<K: ToOwned + ?Sized> Clone for TieredLimiter<K> {
    fn clone(&self) -> Self {
        Self {
            state: self.state.clone(),
            #[cfg(feature = "shared")]
            stable: self.stable.clone(),
        }
    }
}

impl<K: ToOwned + ?Sized> fmt::Debug for TieredLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TieredLimiter").field("name", &self.name()).finish_non_exhaustive()
    }
}
