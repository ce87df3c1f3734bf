//! The fast path: one attempt at a plain check of a known key under a steady policy.
//!
//! It decides with the same [`grant`] as the general path, and hands over to that path on anything
//! else.

use crossbeam_utils::Backoff;

use super::terms::Version;
use super::{Call, Engine};
use crate::algorithm::{Gauge, Outcome, Request, WordGauge, grant, with_gauge};
use crate::decision::Decision;
use crate::policy::Algorithm;

/// Where a check gets its time.
pub(crate) enum Timing<'a> {
    Clock,
    /// From the caller, who answers for it.
    Given(u64),
    /// From an earlier check of the same batch, if there was one.
    Shared(&'a mut Option<(Version, u64)>),
}

enum Miss {
    /// Another thread changed the word first.
    Raced,
    NotSimple,
}

impl Engine {
    #[inline]
    pub(crate) fn check(&self, hash: u64, cost: u64) -> Decision {
        self.check_timed(hash, cost, Timing::Clock)
    }

    #[inline(always)]
    pub(crate) fn check_timed(&self, hash: u64, cost: u64, mut timing: Timing<'_>) -> Decision {
        match self.attempt(hash, cost, &mut timing) {
            Ok(decision) => decision,
            Err(miss) => self.check_again(hash, cost, timing, miss),
        }
    }

    #[cold]
    #[inline(never)]
    fn check_again(&self, hash: u64, cost: u64, timing: Timing<'_>, mut miss: Miss) -> Decision {
        let (mut timing, at) = match timing {
            Timing::Given(now) => (timing, Some(now)),
            Timing::Clock => (timing, None),
            Timing::Shared(reading) => {
                // This call reads a later time, and the calls after it must not use an earlier.
                *reading = None;
                (Timing::Clock, None)
            }
        };
        let backoff = Backoff::new();
        while let Miss::Raced = miss {
            backoff.spin();
            match self.attempt(hash, cost, &mut timing) {
                Ok(decision) => return decision,
                Err(again) => miss = again,
            }
        }
        self.decide(Call { at, ..Call::new(hash, Request::check(cost)) }, None)
    }

    #[inline(always)]
    fn attempt(&self, hash: u64, cost: u64, timing: &mut Timing<'_>) -> Result<Decision, Miss> {
        let version = self.terms.version();
        let algorithm = self.terms.steady_algorithm();
        if !version.is_steady() || !algorithm.fits_a_word() {
            return Err(Miss::NotSimple);
        }
        let entry = self.find(hash).ok_or(Miss::NotSimple)?;
        let (mut now, lag) = self.read_time(timing, version, algorithm);
        let rule = self.terms.steady_rule(algorithm);
        if !self.terms.still(version) {
            return Err(Miss::NotSimple);
        }

        let state = entry.payload() ^ version.seal();
        let (outcome, charged) = with_gauge!(&rule, state, now, |gauge| {
            let grant = grant(&gauge, Request::check(cost));
            (grant.outcome, (grant.cost > 0).then(|| gauge.charged(cost)))
        });
        if let Some(charged) = charged {
            let won = entry.replace(charged ^ version.seal());
            return won
                .then(|| Decision::deferred(outcome, rule, charged, now, cost))
                .ok_or(Miss::Raced);
        }
        if outcome == Outcome::Limited {
            // A refusal must rest on a time after the state was loaded. This one does if the call
            // would be refused even at the latest time that the reading could stand for.
            let lag = match lag {
                Some(lag) => lag,
                None => {
                    now = self.refresh_shared(timing, version, algorithm)?;
                    self.clock.slack()
                }
            };
            if with_gauge!(&rule, state, now.saturating_add(lag), |gauge| gauge.fits(cost)) {
                return Err(Miss::NotSimple);
            }
        }
        Ok(Decision::deferred(outcome, rule, state, now, cost))
    }

    /// The time, and how far behind the word just loaded it can be, if that has a bound.
    #[inline(always)]
    fn read_time(
        &self,
        timing: &mut Timing<'_>,
        version: Version,
        algorithm: Algorithm,
    ) -> (u64, Option<u64>) {
        match timing {
            Timing::Given(now) => (*now, Some(0)),
            Timing::Shared(Some((read_under, now))) if *read_under == version => (*now, None),
            Timing::Clock | Timing::Shared(_) => {
                let now = self.clock.glance(algorithm);
                if let Timing::Shared(reading) = timing {
                    **reading = Some((version, now));
                }
                (now, Some(self.clock.slack()))
            }
        }
    }

    #[inline(always)]
    fn refresh_shared(
        &self,
        timing: &mut Timing<'_>,
        version: Version,
        algorithm: Algorithm,
    ) -> Result<u64, Miss> {
        if let Timing::Shared(reading) = timing {
            **reading = None;
        }
        let (now, _) = self.read_time(timing, version, algorithm);
        self.terms.still(version).then_some(now).ok_or(Miss::NotSimple)
    }
}
