//! Events for `tracing`. Without that feature, these calls compile to nothing.
//!
//! A refusal is reported where it leaves the crate: by the public call that returns it, or by the
//! layer that answers with it. The engine reports none, so no refusal is reported twice.

#![cfg_attr(not(feature = "tracing"), allow(unused_variables))]

/// Reports `tier` if the limiter has none of that name.
#[cfg(feature = "tiers")]
#[inline(always)]
pub(crate) fn named_tier<K: ToOwned + ?Sized>(limiter: &crate::TieredLimiter<K>, tier: &str) {
    #[cfg(feature = "tracing")]
    if tracing::event_enabled!(target: "dripgate", tracing::Level::WARN)
        && !limiter.state.engine.has_tier(limiter.state.hash_of_name(tier))
    {
        let (limiter, reason) = (limiter.name(), "unknown_tier");
        tracing::warn!(target: "dripgate", limiter, tier, reason, "no tier has this name");
    }
}

/// Redis has stopped answering. Call it once as an outage begins, not for each call that meets it.
/// Neither `server` nor `cause` may hold a password.
#[cfg(feature = "redis")]
#[inline]
pub(crate) fn outage(limiter: Option<&str>, server: Option<&str>, cause: &dyn std::fmt::Display) {
    #[cfg(feature = "tracing")]
    tracing::warn!(
        target: "dripgate", limiter, server, reason = "outage", %cause, "Redis is unavailable"
    );
}
