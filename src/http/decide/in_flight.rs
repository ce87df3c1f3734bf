//! A request's permits under the in-flight rules, all or nothing with its rate limits.
//!
//! A permit is given back exactly, so permits are taken first and the rates charged afterwards.
//! Both are peeked before that, so that a flood which one of them refuses never holds the other.

use std::time::Duration;

use smallvec::SmallVec;

use super::pending::Outcomes;
use crate::algorithm::Figures;
use crate::http::Rule;
use crate::http::response::body::Permits;
use crate::http::response::status::LimitStatus;
use crate::limiter::in_flight::{InFlightState, PermitsRequest};
use crate::limiter::peek_all;
use crate::{Decision, Limit, Outcome};

/// The permits that a request needs under one rule.
#[allow(missing_debug_implementations, reason = "no user can name it")]
pub struct PermitRequest<'a> {
    pub(super) state: &'a InFlightState,
    pub(super) request: PermitsRequest,
}

/// What one in-flight rule said.
struct Answer {
    position: usize,
    limit: u64,
    weight: u64,
    /// Its figures leave this request out.
    decision: Decision,
}

/// What a layer's in-flight rules said, and the permits if all of them admitted the request.
pub(super) struct InFlightCheck {
    answers: SmallVec<[Answer; 2]>,
    permits: Option<Permits>,
}

impl InFlightCheck {
    /// Takes the permits of `wanted`, which come with their rules' positions. If there is a refusal
    /// instead, `limits` have been peeked and must not be charged.
    pub(super) fn take(
        wanted: &[(usize, PermitRequest<'_>)],
        limits: &mut [Limit<'_>],
        cost: u64,
    ) -> (Self, Option<Decision>) {
        let rates = peek_all(limits, cost).decision();
        let answers = wanted.iter().map(|&(position, PermitRequest { state, request })| {
            let decision = state.peek(request);
            Answer { position, limit: decision.limit(), weight: request.permits.weight, decision }
        });
        let mut in_flight = Self { answers: answers.collect(), permits: None };
        // Only a request with a permit may start a block: the charge in its way may be that of one
        // which is still running, and about to be refunded.
        let may_block = |limit: &Limit<'_>| {
            limit.engine.has_blocks()
                && limit.decision().is_some_and(|it| it.outcome() == Outcome::Limited)
        };
        let (goes_on, mut rates) = (rates.is_allowed() || limits.iter().any(may_block), rates);
        if !goes_on {
            limits.iter_mut().for_each(Limit::follow_refusal);
            rates =
                crate::Verdict::among(limits, |limit| (limit.name(), limit.decision())).decision();
        }
        if goes_on && in_flight.answers.iter().all(|it| it.decision.is_allowed()) {
            in_flight.permits = in_flight.enter(wanted);
        }
        if in_flight.permits.is_some() {
            return (in_flight, None);
        }
        let decisions = in_flight.answers.iter().map(|it| it.decision);
        // A permit may be free at any moment, so any rate's wait is longer.
        let wait = |refusal: &Decision| match refusal.outcome() {
            Outcome::Limited => refusal.retry_after().unwrap_or_default(),
            _ => refusal.retry_after().unwrap_or(Duration::MAX),
        };
        let longest = decisions.chain([rates]).filter(|it| !it.is_allowed()).max_by_key(wait);
        (in_flight, longest)
    }

    fn enter(&mut self, wanted: &[(usize, PermitRequest<'_>)]) -> Option<Permits> {
        let entered = wanted.iter().zip(&mut self.answers).map(|((_, claim), answer)| {
            claim.state.try_enter(claim.request).map_err(|no| answer.decision = no).ok()
        });
        entered.collect::<Option<_>>().map(Permits::new)
    }

    /// Adds the answers to those of the rate limits, and keeps the permits if `decision` admits.
    pub(super) fn conclude<'a>(
        self,
        decision: Decision,
        rules: &'a [Rule],
        outcomes: &mut Outcomes,
        statuses: &mut impl Extend<LimitStatus<'a>>,
    ) -> Option<Permits> {
        let permits = self.permits.filter(|_| decision.is_allowed());
        outcomes.extend(self.answers.iter().map(|it| (it.position, it.decision.outcome())));
        statuses.extend(self.answers.iter().map(|answer| {
            let taken = if permits.is_some() { answer.weight } else { 0 };
            let remaining = answer.decision.remaining().saturating_sub(taken);
            let figures = Figures { remaining, ..Figures::default() };
            let decision = Decision::new(answer.decision.outcome(), figures);
            LimitStatus::in_flight(rules[answer.position].name(), answer.limit, decision)
        }));
        permits
    }
}
