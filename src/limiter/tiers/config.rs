//! A description of tiers: plain data, checked when a limiter takes it.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use crate::error::{Error, ErrorKind};
use crate::policy::Policy;
use crate::store::table::WhenFull;

/// One tier's policy and table. A bare [`Policy`] converts into one with the defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tier {
    pub(super) policy: Policy,
    pub(crate) max_keys: Option<usize>,
    pub(super) max_log_entries: Option<usize>,
    pub(super) when_full: WhenFull,
    pub(crate) block_when_limited: Option<Duration>,
}

impl Tier {
    /// A tier with the defaults of [`Limiter::new`](crate::Limiter::new).
    pub fn new(policy: Policy) -> Self {
        let when_full = WhenFull::default();
        Self { policy, max_keys: None, max_log_entries: None, when_full, block_when_limited: None }
    }

    /// See [`Builder::max_keys`](crate::Builder::max_keys). Keys that are listed have room of their
    /// own, and do not count toward it.
    #[must_use]
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys: Some(max_keys), ..self }
    }

    /// See [`Builder::max_log_entries`](crate::Builder::max_log_entries).
    #[must_use]
    pub fn max_log_entries(self, entries: usize) -> Self {
        Self { max_log_entries: Some(entries), ..self }
    }

    /// See [`Builder::when_full`](crate::Builder::when_full).
    #[must_use]
    pub fn when_full(self, when_full: WhenFull) -> Self {
        Self { when_full, ..self }
    }

    /// See [`Builder::block_when_limited`](crate::Builder::block_when_limited). For this tier it
    /// replaces the limiter's own setting, so zero turns that off.
    #[must_use]
    pub fn block_when_limited(self, length: Duration) -> Self {
        Self { block_when_limited: Some(length), ..self }
    }

    /// The tier's policy.
    pub fn policy(&self) -> Policy {
        self.policy
    }
}

impl From<Policy> for Tier {
    fn from(policy: Policy) -> Self {
        Self::new(policy)
    }
}

/// What a listed key gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Assignment {
    Tier(String),
    Own(Policy),
}

/// Named tiers, the default among them, and the keys that belong elsewhere. `K` is the owned form
/// of the limiter's key: `String` for `str`.
///
/// With the `serde` feature it reads from a config file:
///
/// ```toml
/// default = "free"
///
/// [tiers]
/// free = { policy = "60/min", block_when_limited = "5min" }
/// paid = { policy = "100/s burst 500", max_keys = 10000 }
///
/// [keys]
/// alice = "paid"       # a tier's name
/// bob = "500/min"      # or a policy of the key's own
/// monitor = "unlimited"
/// mallory = "blocked"
/// ```
#[derive(Clone)]
pub struct Tiers<K> {
    pub(super) default: String,
    pub(crate) tiers: BTreeMap<String, Tier>,
    /// Shared with the limiter that these tiers are from, so that an edit copies no key.
    pub(crate) listed: Arc<HashMap<K, Assignment, ahash::RandomState>>,
    /// What differs from `listed`. `None` is a key that is no longer listed.
    pub(super) edits: HashMap<K, Option<Assignment>, ahash::RandomState>,
    pub(crate) keep_usage: bool,
}

impl<K: Hash + Eq> Tiers<K> {
    /// Starts with the default tier, which holds every key that is not listed.
    pub fn new(default_name: impl Into<String>, tier: impl Into<Tier>) -> Self {
        let default = default_name.into();
        let tiers = BTreeMap::from([(default.clone(), tier.into())]);
        Self { default, tiers, ..Self::none() }
    }

    /// Adds a tier, or replaces the one of that name.
    pub fn set_tier(&mut self, name: impl Into<String>, tier: impl Into<Tier>) -> &mut Self {
        self.tiers.insert(name.into(), tier.into());
        self
    }

    /// Changes a tier's policy and keeps its other settings, or adds the tier with the defaults.
    pub fn set_tier_policy(&mut self, name: impl Into<String>, policy: Policy) -> &mut Self {
        self.tiers.entry(name.into()).or_insert(Tier::new(policy)).policy = policy;
        self
    }

    /// Removes a tier. Its keys must be assigned elsewhere before a limiter accepts the result.
    pub fn remove_tier(&mut self, name: &str) -> &mut Self {
        self.tiers.remove(name);
        self
    }

    /// Chooses the tier for keys that are not listed.
    pub fn set_default(&mut self, name: impl Into<String>) -> &mut Self {
        self.default = name.into();
        self
    }

    /// Puts a key in a tier.
    pub fn assign(&mut self, key: impl Into<K>, tier: impl Into<String>) -> &mut Self {
        self.edits.insert(key.into(), Some(Assignment::Tier(tier.into())));
        self
    }

    /// Gives a key a policy of its own, which may be `unlimited` or `blocked`.
    pub fn assign_policy(&mut self, key: impl Into<K>, policy: Policy) -> &mut Self {
        self.edits.insert(key.into(), Some(Assignment::Own(policy)));
        self
    }

    /// Returns a key to the default tier.
    pub fn unassign(&mut self, key: impl Into<K>) -> &mut Self {
        self.edits.insert(key.into(), None);
        self
    }

    /// Whether what a key has used follows it to another tier, which is the default. If not, each
    /// tier has its own counts.
    pub fn set_keep_usage(&mut self, keep_usage: bool) -> &mut Self {
        self.keep_usage = keep_usage;
        self
    }
}

impl<K: Hash + Eq + Clone> Tiers<K> {
    /// Takes out the keys, as what differs from those of `old`.
    pub(super) fn take_edits_since(&mut self, old: &Self) -> Vec<(K, Option<Assignment>)> {
        let (listed, mut edits) =
            (std::mem::take(&mut self.listed), std::mem::take(&mut self.edits));
        if !Arc::ptr_eq(&listed, &old.listed) {
            for key in listed.keys().chain(old.listed.keys()) {
                if listed.get(key) != old.listed.get(key) && !edits.contains_key(key) {
                    edits.insert(key.clone(), listed.get(key).cloned());
                }
            }
        }
        edits.into_iter().filter(|(key, new)| old.listed.get(key) != new.as_ref()).collect()
    }

    pub(super) fn apply(&mut self, edits: impl IntoIterator<Item = (K, Option<Assignment>)>) {
        for (key, assignment) in edits {
            match assignment {
                Some(assignment) => Arc::make_mut(&mut self.listed).insert(key, assignment),
                None => Arc::make_mut(&mut self.listed).remove(&key),
            };
        }
    }
}

impl<K> Tiers<K> {
    pub(super) fn none() -> Self {
        let (default, tiers, listed, edits) = Default::default();
        Self { default, tiers, listed, edits, keep_usage: true }
    }

    /// The name of the default tier.
    pub fn default_tier(&self) -> &str {
        &self.default
    }

    /// Every tier, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tier)> {
        self.tiers.iter().map(|(name, tier)| (name.as_str(), tier))
    }

    /// A copy with every policy, a tier's or a key's own, passed through `map`.
    pub(crate) fn map_policies(
        &self,
        map: impl Fn(Policy) -> Result<Policy, Error>,
    ) -> Result<Self, Error>
    where
        K: Clone,
    {
        let mut mapped = self.clone();
        let assignments = Arc::make_mut(&mut mapped.listed)
            .values_mut()
            .chain(mapped.edits.values_mut().flatten());
        let own = assignments.filter_map(|assignment| match assignment {
            Assignment::Own(policy) => Some(policy),
            Assignment::Tier(_) => None,
        });
        for policy in mapped.tiers.values_mut().map(|tier| &mut tier.policy).chain(own) {
            *policy = map(*policy)?;
        }
        Ok(mapped)
    }

    /// Fails if the default, or one of the names that keys are `assigned`, is no tier's. It quotes no
    /// key, which may be a secret.
    pub(super) fn must_define<'a>(
        &'a self,
        assigned: impl Iterator<Item = &'a String>,
    ) -> Result<(), Error> {
        let mut named =
            [(&self.default, "the default")].into_iter().chain(assigned.map(|it| (it, "a key's")));
        named.try_for_each(|(name, whose)| self.must_have(name, whose))
    }

    pub(crate) fn must_have(&self, name: &str, whose: &str) -> Result<(), Error> {
        if self.tiers.contains_key(name) {
            return Ok(());
        }
        let known: Vec<_> = self.tiers.keys().collect();
        let message = format!("{whose} tier {name:?} is not defined; the tiers are {known:?}");
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }
}

// Keys may be secrets, so only their number is shown.
impl<K> fmt::Debug for Tiers<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tiers")
            .field("default", &self.default)
            .field("tiers", &self.tiers)
            .field("listed_keys", &(self.listed.len() + self.edits.values().flatten().count()))
            .field("keep_usage", &self.keep_usage)
            .finish()
    }
}
