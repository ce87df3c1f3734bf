//! Counting decisions for `metrics`. Without that feature, these calls compile to nothing.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use super::pending::Outcomes;
use super::rule_set::RuleSet;
use crate::http::key::proxies::Unusable;
use crate::http::response::refusal::RefusalCause;
use crate::{Decision, Outcome};

#[cfg(feature = "metrics")]
impl From<Unusable> for crate::metrics::Event {
    fn from(unusable: Unusable) -> Self {
        match unusable {
            Unusable::Missing => Self::HeaderMissing,
            Unusable::Malformed => Self::HeaderMalformed,
            Unusable::TooManyHops => Self::TooManyHops,
            Unusable::Untrusted => Self::UntrustedHop,
        }
    }
}

impl RuleSet {
    /// An admitted request counts for every rule, and a refused one for those that refused it.
    pub(super) fn count(&self, decision: Decision, outcomes: &Outcomes) {
        for &(position, outcome) in outcomes {
            if (outcome == Outcome::Allowed) == decision.is_allowed() {
                self.count_one(position, RefusalCause::Limit(outcome));
            }
        }
    }

    #[inline]
    pub(super) fn count_one(&self, position: usize, cause: RefusalCause) {
        #[cfg(feature = "metrics")]
        if let Some(rule) = self.rules.get(position) {
            use crate::http::key::extractor::KeyError;
            use crate::metrics::Event;
            rule.counters.count(match cause {
                RefusalCause::Limit(outcome) => outcome.into(),
                RefusalCause::InFlight => Event::Limited,
                RefusalCause::Key(KeyError::NoPeer) => Event::NoPeerAddress,
                RefusalCause::Key(_) => Event::NoKey,
            });
        }
    }

    /// The first rule keeps the layer's counts.
    pub(super) fn count_unusable_header(&self, unusable: Unusable) {
        #[cfg(feature = "metrics")]
        if let Some(first) = self.rules.first() {
            first.counters.count(unusable.into());
        }
    }
}
