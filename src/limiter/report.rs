//! Handing a limiter's refusals to `trace`. Without the `tracing` feature, these compile to nothing.

#![cfg_attr(not(feature = "tracing"), allow(unused_variables))]

use super::{Limit, Verdict};
use crate::decision::Decision;
use crate::engine::{Engine, Key};
use crate::trace;

/// Reports `decision` if it is a refusal, and hands it on.
#[inline(always)]
pub(crate) fn decided(engine: &Engine, key: Key, decision: Decision) -> Decision {
    if cfg!(feature = "tracing") && !decision.is_allowed() {
        refused_by(engine, key, decision);
    }
    decision
}

#[cold]
fn refused_by(engine: &Engine, key: Key, refusal: Decision) {
    trace::refused(engine.name(), engine.tier(key), &refusal);
}

/// Reports a group's refusal, as that of the limit with the longest wait.
#[inline(always)]
pub(crate) fn verdict(limits: &[Limit<'_>], verdict: &Verdict<'_>) {
    #[cfg(feature = "tracing")]
    if let Some(limit) = verdict.refused_at().and_then(|place| limits.get(place)) {
        refused_by(limit.engine, limit.key, verdict.decision());
    }
}

/// Reports `tier` if the limiter has none of that name.
#[cfg(feature = "tiers")]
#[inline(always)]
pub(crate) fn named_tier<K: ToOwned + ?Sized>(limiter: &crate::TieredLimiter<K>, tier: &str) {
    #[cfg(feature = "tracing")]
    if tracing::event_enabled!(target: "dripgate", tracing::Level::WARN)
        && !limiter.state.engine.has_tier(limiter.state.hash_of_name(tier))
    {
        trace::unknown_tier(limiter.name(), tier);
    }
}
