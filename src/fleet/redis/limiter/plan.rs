//! The policy that a call is decided under, and where that came from.

use std::sync::Arc;

use crate::policy::Policy;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Plan {
    pub policy: Policy,
    /// `None` unless the limiter has tiers.
    pub tier: Option<Arc<str>>,
    /// The tier's own setting, in nanoseconds.
    pub block_when_limited: Option<u64>,
    /// Whether the count is apart from those of other tiers.
    pub is_per_tier: bool,
}

impl From<Policy> for Plan {
    fn from(policy: Policy) -> Self {
        Self { policy, tier: None, block_when_limited: None, is_per_tier: false }
    }
}

/// The tier in whose name a policy is counted that belongs to no tier.
pub(super) const OWN_POLICY_TIER: &str = "custom";
