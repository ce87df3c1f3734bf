//! What one limit said, which is all that a header is made from.

use std::borrow::Cow;
use std::time::Duration;

use crate::engine::{Engine, Key};
use crate::{Algorithm, Clock, Decision, Limit, Policy};

/// What one limit said: one member of the `RateLimit` fields.
#[derive(Clone, Debug)]
pub struct LimitStatus<'a> {
    pub name: Cow<'a, str>,
    pub tier: Option<Cow<'a, str>>,
    /// As [`shown`].
    pub policy: Policy,
    pub decision: Decision,
}

impl<'a> LimitStatus<'a> {
    #[inline]
    pub(in crate::http) fn new(name: &'a str, limit: &'a Limit<'_>, decision: Decision) -> Self {
        let (name, tier) = (name.into(), limit.tier().map(Cow::from));
        Self { name, tier, policy: shown_by(limit.engine, limit.key), decision }
    }

    /// An in-flight limit is a count without a period, which no real policy is.
    pub(in crate::http) fn in_flight(name: &'a str, limit: u64, decision: Decision) -> Self {
        let policy = Policy::from_words([Algorithm::FixedWindow as u64, limit, 0, limit]);
        Self { name: name.into(), tier: None, policy, decision }
    }

    #[inline]
    pub(in crate::http) fn is_in_flight(&self) -> bool {
        self.policy.period_ns() == 0 && self.policy.algorithm() == Algorithm::FixedWindow
    }

    #[inline]
    pub(in crate::http) fn is_unlimited(&self) -> bool {
        self.policy.algorithm() == Algorithm::Unlimited
    }

    pub(in crate::http) fn into_owned(self) -> LimitStatus<'static> {
        let Self { name, tier, policy, decision } = self;
        let tier = tier.map(|tier| tier.into_owned().into());
        LimitStatus { name: name.into_owned().into(), tier, policy, decision }
    }
}

/// `policy` as clients are told it: a calendar window has the length of the one that is open.
#[inline(always)]
#[cfg_attr(not(feature = "calendar"), allow(unused_variables))]
pub(crate) fn shown(policy: Policy, clock: &Clock) -> Policy {
    #[cfg(feature = "calendar")]
    if policy.algorithm().is_calendar() {
        let [code, count, _, burst] = policy.to_words();
        return Policy::from_words([code, count, open_window(policy.calendar_id(), clock), burst]);
    }
    policy
}

#[inline(always)]
pub(in crate::http) fn shown_by(engine: &Engine, key: Key) -> Policy {
    shown(engine.policy(key), engine.clock())
}

#[cfg(feature = "calendar")]
#[inline(never)]
fn open_window(calendar: u16, clock: &Clock) -> u64 {
    let now = clock.now();
    let unix = now.saturating_add_signed(crate::clock::wall::skew(clock.unix_offset(), now));
    crate::policy::calendar::Calendar::with_id(calendar).map_or(0, |it| it.length_at(unix))
}

/// Rounded up, so that a client that waits this long has waited enough.
#[inline]
pub(in crate::http) fn whole_seconds(span: Duration) -> u64 {
    span.as_secs().saturating_add((span.subsec_nanos() > 0).into())
}
