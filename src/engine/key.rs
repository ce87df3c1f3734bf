//! Whom a call is for, and the way from there to its plan.

use super::plan::{LivePlan, NO_ID, PlanCell};
use super::{Engine, Plan, PlanSettings};
use crate::policy::{Algorithm, Policy};
use crate::store::table::KEY_MASK;
use crate::store::{NO_TIER, Owner};
use crate::sync::hint;

/// A key's hash, and how its policy is chosen.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub hash: u64,
    pub choice: Choice,
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Choice {
    /// The limiter's own policy.
    #[default]
    Own,
    Policy(Policy),
    /// By the hashes of the key and of the tier that the caller named, in the directory.
    #[cfg(feature = "tiers")]
    Tiered {
        listed_as: Option<u64>,
        named: Option<u64>,
    },
}

impl Key {
    #[inline]
    pub(crate) fn new(hash: u64, choice: Choice) -> Self {
        Self { hash: hash & KEY_MASK, choice }
    }

    #[inline]
    pub(crate) fn own(hash: u64) -> Self {
        Self::new(hash, Choice::Own)
    }
}

/// Where a choice leads.
pub(super) enum Chosen<'a> {
    Live(&'a PlanCell),
    Policy(Policy),
}

impl Engine {
    /// To be believed only while the version stays the same (P1).
    #[inline(always)]
    pub(super) fn choose(&self, choice: &Choice) -> Chosen<'_> {
        match *choice {
            Choice::Policy(policy) => Chosen::Policy(policy),
            #[cfg(feature = "tiers")]
            Choice::Tiered { listed_as, named } => {
                if let Some(directory) = &self.directory
                    && let Some(chosen) = directory.choose(listed_as, named)
                {
                    return chosen;
                }
                Chosen::Live(self.own.cell())
            }
            Choice::Own => Chosen::Live(self.own.cell()),
        }
    }

    /// Whether `choice` is quickly seen to lead to the default plan. To be believed as `choose` is.
    #[inline(always)]
    pub(super) fn plainly_has_default_plan(&self, choice: &Choice) -> bool {
        match *choice {
            Choice::Own => true,
            #[cfg(feature = "tiers")]
            Choice::Tiered { listed_as, named: None } => match (&self.directory, listed_as) {
                (Some(directory), Some(listed_as)) => directory.plainly_lacks(listed_as),
                _ => true,
            },
            _ => false,
        }
    }

    /// The plan of keys that have no other, for whoever keeps changes away.
    pub(super) fn live_default(&self) -> &LivePlan {
        #[cfg(feature = "tiers")]
        if let Some(live) = self.directory.as_ref().and_then(|it| it.default_plan()) {
            return live;
        }
        &self.own
    }

    /// Repeats `read` until no change has got in its way.
    #[inline(always)]
    fn read_chosen<R>(&self, key: &Key, read: impl Fn(Chosen<'_>, u64) -> R) -> R {
        loop {
            let version = self.version();
            let read = read(self.choose(&key.choice), version);
            if self.is_current(version) {
                return read;
            }
        }
    }

    /// The plan in force for the key.
    pub(crate) fn plan(&self, key: Key) -> Plan {
        self.read_plan(&key)
    }

    /// The same, compiled into a caller that needs only parts of it.
    #[inline(always)]
    pub(super) fn read_plan(&self, key: &Key) -> Plan {
        loop {
            let version = self.version();
            match self.choose(&key.choice) {
                Chosen::Live(cell) => {
                    let plan = cell.load(version);
                    if self.is_current(version) {
                        return plan;
                    }
                }
                Chosen::Policy(policy) if self.is_current(version) => {
                    let settings = self.settings.of_plan(policy, NO_TIER);
                    return Plan { version, ..hint::apart(self.permanent_plan(settings)) };
                }
                Chosen::Policy(_) => {}
            }
        }
    }

    pub(super) fn permanent_plan(&self, settings: PlanSettings) -> Plan {
        let plan = match settings.policy.algorithm().stores_nothing() {
            true => settings.plan(0, &self.clock),
            false => self.registry.permanent(settings, &self.clock),
        };
        Plan { version: self.version(), ..plan }
    }

    /// A plan for the counts that `owner` has under the shape of `policy`.
    pub(super) fn plan_of_owner(&self, policy: Policy, owner: Owner, pool: u32) -> Plan {
        let namespace = self.namespace_of(owner);
        // Checks under a policy of their own share its record, and read these two settings there.
        let settings =
            PlanSettings { owner, namespace, ..self.settings.of_plan(policy, owner.tier) };
        Plan { pool, block_when_limited: 0, ..self.permanent_plan(settings) }
    }

    /// The same plan, if it can have an id that keeps its slots from being evicted.
    pub(super) fn protected(&self, plan: &Plan) -> Option<Plan> {
        let owner = Owner { evicts: false, ..plan.owner };
        Some(self.plan_of_owner(plan.policy, owner, plan.pool)).filter(|it| it.id != NO_ID)
    }

    #[inline]
    pub(crate) fn policy(&self, key: Key) -> Policy {
        self.read_chosen(&key, |chosen, _| match chosen {
            Chosen::Live(cell) => cell.policy(),
            Chosen::Policy(policy) => policy,
        })
    }

    /// Whether the key's policy is a leaky bucket.
    #[inline(always)]
    pub(crate) fn may_queue(&self, key: Key) -> bool {
        Algorithm::LeakyBucket
            == self.read_chosen(&key, |chosen, _| match chosen {
                Chosen::Live(cell) => cell.head().algorithm(),
                Chosen::Policy(policy) => policy.algorithm(),
            })
    }

    /// What tells the key's count from the others of this engine.
    #[inline]
    pub(crate) fn slot_key(&self, key: Key) -> u64 {
        let salt = self.read_chosen(&key, |chosen, _| match chosen {
            Chosen::Live(cell) => Some(cell.salt()),
            Chosen::Policy(_) => None,
        });
        key.hash ^ salt.unwrap_or_else(|| self.plan(key).salt)
    }

    /// The key's tier, if the limiter has tiers.
    #[inline]
    pub(crate) fn tier(&self, _key: Key) -> Option<&str> {
        #[cfg(feature = "tiers")]
        if let Some(directory) = &self.directory {
            let tier = self.read_chosen(&_key, |chosen, _| match chosen {
                Chosen::Live(cell) => cell.owner().tier,
                Chosen::Policy(_) => NO_TIER,
            });
            return Some(directory.name_of(tier).unwrap_or(super::PER_KEY_TIER));
        }
        None
    }

    pub(super) fn namespace_of(&self, _owner: Owner) -> u64 {
        #[cfg(feature = "shared")]
        if let Some(file) = self.shared_file().filter(|_| _owner.is_separate) {
            return file.name_of_tier(_owner.tier).unwrap_or(0);
        }
        #[cfg(feature = "tiers")]
        if let Some(directory) = self.directory.as_ref().filter(|_| _owner.is_separate) {
            return directory.name_of(_owner.tier).map_or(0, super::plan::salt_of_text);
        }
        0
    }
}
