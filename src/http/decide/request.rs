//! From a request to what happens to it.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request, Response};
use smallvec::SmallVec;

use super::admission::{Admission, RequestReceipt};
use super::backend::{LocalKey, PreparedLimit};
use super::extras::Extras;
use super::in_flight::InFlightCheck;
use super::pending::{Outcomes, PendingRequest};
use super::rule_limiter::Prepared;
use super::rule_set::RuleSet;
use super::settling::{LocalCharge, Settling};
use crate::http::response::body::Permits;
use crate::http::response::headers::RateLimitHeaders;
use crate::http::response::refusal::{RefusalCause, RuleOutcomes, drop_body};
use crate::http::response::status::LimitStatus;
use crate::http::{Dialect, Refusal, RequestHead};
use crate::limiter::{acquire_all_untraced, check_all_untraced};
use crate::{Decision, Limit, Outcome, check_all};

/// A layer with up to this many limits keeps them on the stack.
const USUAL_LIMITS: usize = 4;

type Statuses<'a> = SmallVec<[LimitStatus<'a>; USUAL_LIMITS]>;

/// Small enough for registers, which is why the response's [`RateLimitHeaders`] are written in place.
pub(in crate::http) enum Disposition {
    Pass(Option<Box<Extras>>),
    Refuse(Box<Response<Bytes>>),
    /// The request waits for its turn, or for a server's answer.
    Hold(Box<PendingRequest>),
}

/// A disposition that needs no more waiting.
type Concluded = Result<Option<Box<Extras>>, Box<Response<Bytes>>>;

impl RuleSet {
    #[inline]
    pub(in crate::http) fn decide(
        self: &Arc<Self>,
        request: &mut RequestHead<'_>,
        fields: &mut RateLimitHeaders,
    ) -> Disposition {
        let unusable = request.read_forwarding_header();
        if self.config.exemptions.iter().any(|is_exempt| is_exempt(request)) {
            return Disposition::Pass(self.unlimited());
        }
        if let Some(unusable) = unusable {
            self.count_unusable_header(unusable);
        }
        let cost = self.config.cost.as_ref().map_or(1, |cost| cost(request));
        if self.next.is_some() {
            let enforced = self.decide_by_own_rules(request, cost, fields);
            return self.then_dry_run(enforced, request, cost);
        }
        self.decide_by_own_rules(request, cost, fields)
    }

    /// Shows a request that these rules have admitted to the dry run that follows them.
    #[inline(never)]
    fn then_dry_run(&self, own: Disposition, request: &RequestHead<'_>, cost: u64) -> Disposition {
        let (dry_run, enforced) = match (&self.next, own) {
            (Some(dry_run), Disposition::Pass(enforced)) => (dry_run, enforced),
            (_, own) => return own,
        };
        dry_run.decide_by_own_rules(request, cost, &mut RateLimitHeaders::None).after(enforced)
    }

    #[inline(always)]
    fn decide_by_own_rules(
        self: &Arc<Self>,
        request: &RequestHead<'_>,
        cost: u64,
        fields: &mut RateLimitHeaders,
    ) -> Disposition {
        if let ([rule], false) = (&self.rules[..], self.keeps_receipts()) {
            return rule.limiter.decide_alone(rule, self, request, cost, fields);
        }
        self.decide_by_each_rule(request, cost, fields)
    }

    fn decide_by_each_rule(
        self: &Arc<Self>,
        request: &RequestHead<'_>,
        cost: u64,
        fields: &mut RateLimitHeaders,
    ) -> Disposition {
        let rules = self.rules.iter();
        let prepared_limits =
            rules.map(|rule| rule.limiter.prepare(rule, request, rule.query(request, cost)));
        self.decide_all(request, cost, prepared_limits, fields)
    }

    /// The usual case: one in-process limit and no receipt. `None` if the limit has a queue.
    /// [`conclude_one`](Self::conclude_one) makes any refusal.
    #[inline(always)]
    pub(in crate::http) fn decide_one(
        &self,
        local_key: LocalKey<'_>,
        cost: u64,
        fields: &mut RateLimitHeaders,
    ) -> Option<Result<(), Box<LimitStatus<'static>>>> {
        if local_key.engine.may_queue(local_key.key) {
            return None;
        }
        let decision = local_key.engine.check(local_key.key, cost);
        self.count_one(0, RefusalCause::Limit(decision.outcome()));
        if !decision.is_allowed() {
            return Some(Err(Box::new(local_key.status(decision).into_owned())));
        }
        if self.dialect != Dialect::None {
            // It owns nothing, so dropping it would only cost a call.
            fields.fill(self.dialect, &*ManuallyDrop::new([local_key.status(decision)]));
        }
        Some(Ok(()))
    }

    #[inline(always)]
    pub(in crate::http) fn conclude_one(
        &self,
        request: &RequestHead<'_>,
        decided: Result<(), Box<LimitStatus<'_>>>,
        fields: &mut RateLimitHeaders,
    ) -> Disposition {
        let Err(status) = decided else { return Disposition::Pass(None) };
        let (decision, statuses) = (status.decision, std::slice::from_ref(&*status));
        self.conclude(request, decision, &[(0, decision.outcome())], statuses, None, fields).into()
    }

    /// `prepared_limits` has one for each rule, in order.
    #[inline(never)]
    pub(in crate::http) fn decide_all<'a>(
        self: &Arc<Self>,
        request: &RequestHead<'_>,
        cost: u64,
        prepared_limits: impl Iterator<Item = Prepared<'a>>,
        fields: &mut RateLimitHeaders,
    ) -> Disposition {
        let mut limits = SmallVec::<[Limit<'_>; USUAL_LIMITS]>::new();
        let mut positions = SmallVec::<[usize; USUAL_LIMITS]>::new();
        let mut remote = Vec::new();
        let mut wanted = SmallVec::<[_; 2]>::new();
        let mut may_wait = false;
        for (position, (rule, prepared)) in self.rules.iter().zip(prepared_limits).enumerate() {
            match prepared {
                Ok(Some(PreparedLimit::Local(mut limit))) => {
                    if let Some(cost) = rule.fixed_cost {
                        limit = limit.fixed_cost(cost);
                    }
                    if limit.may_queue() {
                        (limit, may_wait) = (limit.queued(), true);
                    }
                    limits.push(limit);
                    positions.push(position);
                }
                Ok(Some(PreparedLimit::Remote(remote_decision))) => {
                    remote.push((position, remote_decision))
                }
                Ok(Some(PreparedLimit::InFlight(claim))) => wanted.push((position, claim)),
                Ok(None) => {}
                Err(error) => return self.without_key(request, position, RefusalCause::Key(error)),
            }
        }

        let (mut in_flight, mut refusal) = (None, None);
        if !wanted.is_empty() {
            let taken = InFlightCheck::take(&wanted, &mut limits, cost);
            (in_flight, refusal) = (Some(taken.0), taken.1);
        }
        let (decision, receipt) = if let Some(refusal) = refusal {
            (refusal, None)
        } else if may_wait || self.keeps_receipts() || !remote.is_empty() {
            match acquire_all_untraced(&mut limits, cost) {
                Ok(receipt) => (receipt.decision(), Some(RequestReceipt::new(cost, receipt))),
                Err(verdict) => (verdict.decision(), None),
            }
        } else {
            (check_all_untraced(&mut limits, cost).decision(), None)
        };
        let outcomes = limits.iter().filter_map(|limit| Some(limit.decision()?.outcome()));
        let mut outcomes: Outcomes = positions.iter().copied().zip(outcomes).collect();
        let statuses = limits.iter().zip(&positions).filter_map(|(limit, position)| {
            let name = self.rules[*position].alias.as_deref().unwrap_or(limit.name());
            Some(LimitStatus::new(name, limit, limit.decision()?))
        });
        let must_wait = !remote.is_empty() || !(self.is_dry_run || decision.delay().is_zero());
        match receipt {
            Some(receipt) if must_wait => {
                let statuses = statuses.map(LimitStatus::into_owned).collect();
                let (turn, local) = Default::default();
                let pending = PendingRequest {
                    set: self.clone(),
                    enforced: None,
                    decision,
                    statuses,
                    outcomes,
                    receipt,
                    remote,
                    turn,
                    local,
                    in_flight,
                };
                Disposition::Hold(Box::new(pending.enqueued()))
            }
            receipt => {
                let is_read = self.dialect != Dialect::None || !decision.is_allowed();
                let mut statuses = if is_read { statuses.collect() } else { Statuses::new() };
                let permits = in_flight.and_then(|it| {
                    it.conclude(decision, &self.rules, &mut outcomes, &mut statuses)
                });
                self.count(decision, &outcomes);
                let concluded =
                    self.conclude(request, decision, &outcomes, &statuses, receipt, fields);
                holding(permits, concluded).into()
            }
        }
    }

    /// Acts on the decision of all the limits.
    fn conclude(
        &self,
        request: &RequestHead<'_>,
        decision: Decision,
        outcomes: &[(usize, Outcome)],
        statuses: &[LimitStatus<'_>],
        receipt: Option<RequestReceipt>,
        fields: &mut RateLimitHeaders,
    ) -> Concluded {
        if !decision.is_allowed() {
            let source = RuleOutcomes { request, rules: &self.rules, outcomes };
            self.refuse(request, Refusal::by_limit(source, decision, statuses))?;
        }
        let settle = self.config.settle.clone().zip(receipt.as_ref());
        let settle = settle.map(|(settle, it)| (settle, LocalCharge::all_of(it).collect()));
        if settle.is_none() {
            fields.fill(self.dialect, statuses);
        }
        Ok(self.keeps_receipts().then(|| {
            let admission = Admission::new(decision, receipt, self.is_dry_run);
            let settling = settle.map(|(settle, local)| Settling {
                settle,
                admission: admission.clone(),
                dialect: self.dialect,
                statuses: statuses.iter().cloned().map(LimitStatus::into_owned).collect(),
                local,
            });
            Extras::new(self.config.shares_admission.then_some(admission), settling)
        }))
    }

    #[inline]
    fn keeps_receipts(&self) -> bool {
        self.config.shares_admission || self.config.settle.is_some()
    }

    /// For a request that no limit was asked about.
    fn unlimited(&self) -> Option<Box<Extras>> {
        self.config.shares_admission.then(|| {
            let admission = Admission::new(check_all([], 0).decision(), None, self.is_dry_run);
            Extras::new(Some(admission), None)
        })
    }

    #[cold]
    fn without_key(
        &self,
        request: &RequestHead<'_>,
        position: usize,
        cause: RefusalCause,
    ) -> Disposition {
        self.count_one(position, cause);
        let refusal = Refusal::without_key(request, &self.rules[position], cause);
        self.refuse(request, refusal).map(|()| self.unlimited()).into()
    }

    /// Reports the refusal, and fails with its response unless this is a dry run.
    fn refuse(
        &self,
        request: &RequestHead<'_>,
        refusal: Refusal<'_>,
    ) -> Result<(), Box<Response<Bytes>>> {
        let refusal = &refusal.in_dry_run(self.is_dry_run);
        refusal.trace();
        if let Some(report) = &self.config.on_refusal {
            report(request, refusal);
        }
        if self.is_dry_run {
            return Ok(());
        }
        let mut response = match (refusal.for_grpc(request), &self.config.respond) {
            (Some(status), _) => status,
            (None, Some(respond)) => respond(request, refusal),
            (None, None) => refusal.problem(),
        };
        refusal.annotate(self.dialect, response.headers_mut());
        if request.method() == Method::HEAD {
            drop_body(&mut response);
        }
        Err(Box::new(response))
    }
}

/// Sends `permits` along with a request that goes on.
#[inline]
fn holding(permits: Option<Permits>, mut concluded: Concluded) -> Concluded {
    if let (Some(permits), Ok(extras)) = (permits, &mut concluded) {
        extras.get_or_insert_default().permits = Some(permits);
    }
    concluded
}

impl Disposition {
    /// A dry run's disposition, together with what the `enforced` rules gave the request.
    fn after(self, enforced: Option<Box<Extras>>) -> Self {
        match self {
            Self::Pass(dry_run) => Self::Pass(Extras::join(enforced, dry_run)),
            Self::Hold(mut pending) => {
                pending.enforced = enforced;
                Self::Hold(pending)
            }
            refused @ Self::Refuse(_) => refused,
        }
    }
}

impl From<Concluded> for Disposition {
    #[inline]
    fn from(concluded: Concluded) -> Self {
        concluded.map_or_else(Self::Refuse, Self::Pass)
    }
}

impl PendingRequest {
    /// Acts on its decision, once it has waited. It may then have to wait for a dry run's server.
    pub(in crate::http) fn conclude<B>(
        &mut self,
        request: &Request<B>,
        fields: &mut RateLimitHeaders,
    ) -> Disposition {
        let Self { set, enforced, decision, statuses, outcomes, receipt, in_flight, .. } = self;
        let (cost, receipt) = (receipt.cost, decision.is_allowed().then(|| receipt.take()));
        let mut statuses = std::mem::take(statuses);
        let permits = in_flight
            .take()
            .and_then(|it| it.conclude(*decision, &set.rules, outcomes, &mut statuses));
        set.count(*decision, outcomes);
        let mut request = RequestHead::new(request, &set.config.addressing);
        request.read_forwarding_header();
        let concluded = set.conclude(&request, *decision, outcomes, &statuses, receipt, fields);
        let own = Disposition::from(holding(permits, concluded)).after(enforced.take());
        set.then_dry_run(own, &request, cost)
    }
}
