//! The policy that a call is decided under, and where that came from.

use std::sync::Arc;

use crate::policy::Policy;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Plan {
    pub policy: Policy,
    /// Whether the policy came with the call or is one key's own, and so is not in the settings.
    pub is_given: bool,
    /// `None` unless the limiter has tiers.
    pub tier: Option<Arc<str>>,
    /// Whether the count is apart from those of other tiers.
    pub is_per_tier: bool,
    /// In nanoseconds; zero for none.
    pub block_when_limited: u64,
}
