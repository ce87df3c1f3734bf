//! Events for `tracing`. Without that feature, these calls compile to nothing.
//!
//! A refusal is reported where it leaves the crate: by the public call that returns it, or by the
//! layer that answers with it. The engine reports none, so no refusal is reported twice.

#![cfg_attr(not(feature = "tracing"), allow(unused_variables))]

use std::time::Duration;

use crate::{Decision, Outcome};

/// Emits an event, unless this thread is inside one of ours: a subscriber may use a limiter itself.
macro_rules! emit {
    ($level:ident, $($event:tt)*) => {
        #[cfg(feature = "tracing")]
        if let Some(_emitting) = Emitting::begin() {
            tracing::event!(target: "dripgate", tracing::Level::$level, $($event)*);
        }
    };
}

#[cfg(feature = "tracing")]
struct Emitting;

#[cfg(feature = "tracing")]
impl Emitting {
    thread_local!(static IS_EMITTING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

    fn begin() -> Option<Self> {
        if Self::IS_EMITTING.replace(true) { None } else { Some(Self) }
    }
}

#[cfg(feature = "tracing")]
impl Drop for Emitting {
    fn drop(&mut self) {
        Self::IS_EMITTING.set(false);
    }
}

/// Reports the refusal of a call that did not come through the server's layer.
#[inline]
pub(crate) fn refused(limiter: &str, tier: Option<&str>, refusal: &Decision) {
    let reason = reason_for(refusal.outcome());
    refused_with(|| (limiter, tier), reason, Some(refusal), || None, None);
}

/// Reports any refusal. The closures run only if someone listens, and `key` must give no secret.
#[inline]
pub(crate) fn refused_with<'a>(
    limiter_and_tier: impl Fn() -> (&'a str, Option<&'a str>),
    reason: &'static str,
    refusal: Option<&Decision>,
    key: impl FnOnce() -> Option<String>,
    dry_run: Option<bool>,
) {
    macro_rules! at {
        ($level:ident) => {
            emit!(
                $level,
                limiter = limiter_and_tier().0,
                tier = limiter_and_tier().1,
                reason,
                key = key().map(tracing::field::display),
                retry_after = refusal.and_then(Decision::retry_after).map(tracing::field::debug),
                dry_run,
                "refused"
            );
        };
    }
    // These are for the operator to mend. The others are a limiter's ordinary work.
    if matches!(reason, "table_full" | "unsupported" | "no_peer_address") {
        at!(WARN);
    } else {
        at!(DEBUG);
    }
}

/// The same words as in the metrics.
#[inline]
pub(crate) fn reason_for(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Allowed | Outcome::Limited => "limited",
        Outcome::Impossible => "impossible",
        Outcome::Blocked => "blocked",
        Outcome::TableFull => "table_full",
        Outcome::Unavailable => "unavailable",
        Outcome::Unsupported => "unsupported",
    }
}

/// A key has been blocked. `reason` is the call or setting that did it.
#[inline]
pub(crate) fn blocked(limiter: &str, tier: Option<&str>, length: Duration, reason: &'static str) {
    emit!(INFO, limiter, tier, reason, ?length, "blocked a key");
}

/// A key that should be blocked is not.
#[inline]
pub(crate) fn no_room_for_block(limiter: &str) {
    emit!(WARN, limiter, table = "blocks", reason = "table_full", "no room to block a key");
}

#[cfg(all(feature = "tiers", feature = "tracing"))]
#[cold]
pub(crate) fn unknown_tier(limiter: &str, tier: &str) {
    emit!(WARN, limiter, tier, reason = "unknown_tier", "no tier has this name");
}

/// Redis has stopped answering. Call it once as an outage begins, not for each call that meets it.
/// Neither `server` nor `cause` may hold a password.
#[cfg(feature = "redis")]
#[inline]
pub(crate) fn outage(limiter: Option<&str>, server: Option<&str>, cause: &dyn std::fmt::Display) {
    emit!(WARN, limiter, server, reason = "outage", %cause, "Redis is unavailable");
}

/// Whose a table is, which the table does not know otherwise. Clones share it. One that is never
/// [set](Self::set) reports nothing.
#[derive(Clone, Default)]
pub(crate) struct TableLabel {
    #[cfg(feature = "tracing")]
    names: std::sync::Arc<TableNames>,
}

#[cfg(feature = "tracing")]
#[derive(Default)]
struct TableNames {
    limiter_and_table: std::sync::OnceLock<(Box<str>, &'static str)>,
    /// A reload can hand a table on to another tier.
    tier: std::sync::RwLock<Option<std::sync::Arc<str>>>,
}

impl TableLabel {
    #[inline]
    pub(crate) fn set(&self, limiter: &str, tier: Option<&str>, table: &'static str) {
        #[cfg(feature = "tracing")]
        {
            self.names.limiter_and_table.get_or_init(|| (limiter.into(), table));
            if let Ok(mut known) = self.names.tier.write() {
                *known = tier.map(Into::into);
            }
        }
    }

    /// `None` while a reload sets it, since a check waits for no lock.
    #[cfg(feature = "tracing")]
    fn tier(&self) -> Option<std::sync::Arc<str>> {
        self.names.tier.try_read().ok()?.clone()
    }

    #[inline]
    pub(crate) fn grew(&self, slots: usize) {
        #[cfg(feature = "tracing")]
        if let Some((limiter, table)) = self.names.limiter_and_table.get() {
            let (tier, reason) = (|| self.tier(), "growth");
            emit!(INFO, limiter, tier = tier().as_deref(), table, reason, slots, "a table grew");
        }
    }

    #[inline]
    pub(crate) fn evicted(&self) {
        #[cfg(feature = "tracing")]
        if let Some((limiter, table)) = self.names.limiter_and_table.get() {
            let (tier, reason) = (|| self.tier(), "table_full");
            emit!(WARN, limiter, tier = tier().as_deref(), table, reason, "evicted a key");
        }
    }
}
