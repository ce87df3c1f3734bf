//! Several limits on one call, all or nothing.
//!
//! All are peeked first, so that an ordinary refusal writes nothing. Then each is charged, and if
//! one has filled meanwhile those before it are refunded.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::group_rules::{LimitCost, Listing, SHORT_GROUP};
use super::{Charge, Receipt};
use crate::algorithm::{Figures, Outcome, Request};
use crate::decision::Decision;
use crate::engine::{Call, ChargeRecord, Engine, Key};
use crate::policy::Policy;

const UNLIMITED: Decision = Decision::new(
    Outcome::Allowed,
    Figures {
        limit: u64::MAX,
        used: 0,
        remaining: u64::MAX,
        retry_after: 0,
        reset_after: 0,
        refill_after: 0,
        delay: 0,
    },
);

/// One key of one limiter, as a member of [`check_all`] or [`acquire_all`].
pub struct Limit<'a> {
    pub(crate) engine: &'a Arc<Engine>,
    pub(crate) key: Key,
    /// Tells its count from the engine's others.
    count: u64,
    listing: Listing,
    part: LimitCost,
    decision: Option<Decision>,
    record: ChargeRecord,
}

impl<'a> Limit<'a> {
    #[inline]
    pub(crate) fn new(engine: &'a Arc<Engine>, key: Key) -> Self {
        let ((listing, part), record) = (Default::default(), ChargeRecord::nothing(key));
        Self { engine, key, count: 0, listing, part, decision: None, record }
    }

    /// Charges this limit `cost` whatever the call's cost, and leaves it out when the receipt is
    /// settled: requests per minute beside tokens per minute.
    #[must_use]
    pub fn fixed_cost(self, cost: u64) -> Self {
        Self { listing: Listing { fixed_cost: Some(cost), ..self.listing }, ..self }
    }

    /// If the policy is a leaky bucket, joins its queue, so that the call may be admitted with a
    /// [`delay`](Decision::delay). Other algorithms are checked as usual.
    #[must_use]
    pub fn queued(self) -> Self {
        Self { listing: Listing { queues: true, ..self.listing }, ..self }
    }

    /// The limiter's name.
    pub fn name(&self) -> &'a str {
        self.engine.name()
    }

    /// The key's tier, if the limiter has tiers. A per-key policy's is `custom`.
    pub fn tier(&self) -> Option<&str> {
        self.engine.tier(self.key)
    }

    /// The policy in force for the key.
    pub fn policy(&self) -> Policy {
        self.engine.policy(self.key)
    }

    /// What this limit alone said to the last call that it was part of.
    pub fn decision(&self) -> Option<Decision> {
        self.decision
    }

    /// Whether the policy is a leaky bucket.
    #[cfg(feature = "tower")]
    #[inline]
    pub(crate) fn may_queue(&self) -> bool {
        self.engine.may_queue(self.key)
    }

    /// Does what its refusal does besides refusing, after a peek has found one.
    pub(crate) fn follow_refusal(&mut self) {
        let request = self.request();
        self.decision = self.decision.map(|it| self.engine.follow_refusal(self.key, request, it));
    }

    #[inline]
    fn request(&self) -> Request {
        self.part.request(|| self.engine.may_queue(self.key))
    }

    fn peek(&mut self) -> bool {
        let decision = self.engine.peek(self.key, self.request());
        self.decision.insert(decision).is_allowed()
    }

    /// The last limit of a group is never rolled back, so without a receipt it is a plain check.
    fn charge(&mut self, keeps_receipt: bool, is_last: bool) -> bool {
        let request = self.request();
        let decision = if keeps_receipt || matches!(request, Request::Reserve { .. }) {
            let admitted = self.engine.admit(self.key, request);
            self.record = admitted.map_or(self.record, |admitted| admitted.record);
            admitted.map_or_else(|refusal| refusal, |admitted| admitted.decision)
        } else if is_last {
            self.engine.check(self.key, self.part.cost)
        } else {
            let admitted = self.engine.decide(self.key, Call::new(request));
            self.record = admitted.record;
            admitted.decision
        };
        self.decision.insert(decision).is_allowed()
    }

    fn refund(&mut self, tokens: u64) {
        self.engine.refund(&self.record.take(), tokens);
    }
}

impl fmt::Debug for Limit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limit = f.debug_struct("Limit");
        limit.field("name", &self.name()).field("decision", &self.decision).finish_non_exhaustive()
    }
}

/// What several limits said together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a limit does nothing unless its decision is obeyed"]
pub struct Verdict<'a> {
    decision: Decision,
    refuser: Option<(usize, &'a str)>,
}

impl<'a> Verdict<'a> {
    /// Whether every limit admitted the call.
    pub fn is_allowed(&self) -> bool {
        self.decision.is_allowed()
    }

    /// If refused, the decision of the limit with the longest wait, or of one for which waiting
    /// cannot help. If admitted, that of the limit with least remaining, with the longest delay.
    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// The name of the limiter whose refusal [`decision`](Self::decision) is.
    pub fn refused_by(&self) -> Option<&'a str> {
        self.refuser.map(|(_, name)| name)
    }

    /// The position of that limit among those given.
    pub fn refused_at(&self) -> Option<usize> {
        self.refuser.map(|(index, _)| index)
    }

    /// The same verdict, marked as made by a fallback.
    #[cfg(feature = "redis")]
    pub(crate) fn degraded(self) -> Self {
        Self { decision: self.decision.degraded(), ..self }
    }

    /// `read` gives a limit's name and decision.
    pub(crate) fn among<L>(limits: &[L], read: impl Fn(&L) -> (&'a str, Option<Decision>)) -> Self {
        let decisions = || limits.iter().map(|limit| read(limit).1.unwrap_or(UNLIMITED));
        let refusals = decisions().enumerate().filter(|(_, decision)| !decision.is_allowed());
        // Reversed, so that the first of equals is named.
        let longest = refusals
            .rev()
            .max_by_key(|(_, refusal)| refusal.retry_after().unwrap_or(Duration::MAX));
        if let Some((index, decision)) = longest {
            let refuser = limits.get(index).map(|limit| (index, read(limit).0));
            return Self { decision, refuser };
        }
        let mut decision = decisions().min_by_key(Decision::remaining).unwrap_or(UNLIMITED);
        let delay = decisions().map(|decision| decision.delay()).max().unwrap_or_default();
        if delay > decision.delay() {
            let figures = Figures { delay: crate::clock::nanos(delay), ..decision.figures() };
            decision = Decision::new(Outcome::Allowed, figures);
        }
        Self { decision, refuser: None }
    }
}

/// For `?` in a function whose error is a [`Decision`].
impl From<Verdict<'_>> for Decision {
    fn from(verdict: Verdict<'_>) -> Self {
        verdict.decision
    }
}

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.refused_by().map_or(Ok(()), |name| write!(f, "limit {name:?}: "))?;
        self.decision.fmt(f)
    }
}

/// Charges `cost` to every limit, or to none. A limit that is listed twice is charged twice.
/// It takes no lock and allocates nothing, unless it joins a leaky bucket's queue, meets a key
/// that has waiters or open receipts, or is given more than 32 limits.
///
/// ```
/// use dripgate::{DirectLimiter, Limiter, check_all};
///
/// let hourly = Limiter::<str>::builder("2/h".parse()?).name("hourly").build()?;
/// let global = DirectLimiter::builder("1000/s".parse()?).name("global").build()?;
///
/// assert!(check_all([hourly.limit("alice"), global.limit()], 2).is_allowed());
/// let verdict = check_all([hourly.limit("alice"), global.limit()], 1);
/// assert_eq!(verdict.refused_by(), Some("hourly"));
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// Pass `&mut` limits to read each one's own [`decision`](Limit::decision) afterwards. If another
/// thread fills a limit midway, the charges already made are rolled back; until then they can
/// refuse other calls.
pub fn check_all<'a>(mut limits: impl AsMut<[Limit<'a>]>, cost: u64) -> Verdict<'a> {
    let limits = limits.as_mut();
    let verdict = check_all_untraced(limits, cost);
    crate::limiter::report::verdict(limits, &verdict);
    verdict
}

/// For a caller that reports the refusal itself.
#[inline(always)]
pub(crate) fn check_all_untraced<'a>(limits: &mut [Limit<'a>], cost: u64) -> Verdict<'a> {
    if let [only] = limits
        && !(only.listing.queues && only.engine.may_queue(only.key))
    {
        let cost = only.listing.fixed_cost.unwrap_or(cost);
        let decision = *only.decision.insert(only.engine.check(only.key, cost));
        return Verdict { decision, refuser: (!decision.is_allowed()).then_some((0, only.name())) };
    }
    let verdict = charge_all(limits, cost, false);
    limits.iter_mut().for_each(|limit| limit.refund(0));
    verdict
}

/// [`check_all`] with one [`Receipt`] for all the limits. The error is the refusal. It borrows the
/// limiter's name, so turn it into a [`Decision`] to return it: `.map_err(Decision::from)?`.
pub fn acquire_all<'a>(
    mut limits: impl AsMut<[Limit<'a>]>,
    cost: u64,
) -> Result<Receipt, Verdict<'a>> {
    let limits = limits.as_mut();
    acquire_all_untraced(limits, cost)
        .inspect_err(|verdict| crate::limiter::report::verdict(limits, verdict))
}

/// For a caller that reports the refusal itself.
#[inline(always)]
pub(crate) fn acquire_all_untraced<'a>(
    limits: &mut [Limit<'a>],
    cost: u64,
) -> Result<Receipt, Verdict<'a>> {
    let verdict = charge_all(limits, cost, true);
    if !verdict.is_allowed() {
        return Err(verdict);
    }
    let charges = limits.iter_mut().enumerate().map(|(place, limit)| Charge {
        engine: Arc::clone(limit.engine),
        weight: if limit.part.first == place { limit.part.weight } else { 0 },
        record: limit.record.take(),
    });
    Ok(Receipt::new(verdict.decision, cost, charges))
}

/// Each limit once, at the first place where it is listed.
fn distinct<'l, 'a>(limits: &'l mut [Limit<'a>]) -> impl Iterator<Item = &'l mut Limit<'a>> {
    let is_first =
        |(place, limit): (usize, &'l mut Limit<'a>)| (limit.part.first == place).then_some(limit);
    limits.iter_mut().enumerate().filter_map(is_first)
}

/// What [`check_all`] would say. It charges nothing and starts no block.
#[cfg(feature = "tower")]
pub(crate) fn peek_all<'a>(limits: &mut [Limit<'a>], cost: u64) -> Verdict<'a> {
    share_out(limits, cost);
    distinct(limits).for_each(|limit| _ = limit.peek());
    verdict(limits)
}

#[inline(always)]
fn share_out(limits: &mut [Limit<'_>], cost: u64) {
    // Only limits of one engine and one key can be the same.
    for place in 0..limits.len() {
        let Limit { engine, key, .. } = limits[place];
        let is_alike =
            |other: &&Limit<'_>| Arc::ptr_eq(other.engine, engine) && other.key.hash == key.hash;
        let may_repeat = limits.len() > SHORT_GROUP || limits.iter().filter(is_alike).count() > 1;
        limits[place].count = if may_repeat { engine.slot_key(key) } else { key.hash };
    }
    let identity = |limit: &Limit<'_>| (Arc::as_ptr(limit.engine), limit.count);
    LimitCost::share_out(
        limits,
        cost,
        identity,
        |limit| limit.listing,
        |limit, part| limit.part = part,
    );
}

fn charge_all<'a>(limits: &mut [Limit<'a>], cost: u64, keeps_receipts: bool) -> Verdict<'a> {
    share_out(limits, cost);
    let last = distinct(limits).last().map_or(0, |limit| limit.part.first);
    let all_fit =
        limits.len() == 1 || distinct(limits).map(Limit::peek).filter(|fits| !fits).count() == 0;
    if !all_fit {
        distinct(limits).for_each(Limit::follow_refusal);
    } else if let Some(refused) = {
        distinct(limits).position(|limit| !limit.charge(keeps_receipts, limit.part.first == last))
    } {
        for limit in distinct(limits).take(refused) {
            limit.refund(u64::MAX);
            limit.peek();
        }
    }
    verdict(limits)
}

#[inline(always)]
fn verdict<'a>(limits: &mut [Limit<'a>]) -> Verdict<'a> {
    for place in 0..limits.len() {
        limits[place].decision = limits[limits[place].part.first].decision;
    }
    Verdict::among(limits, |limit| (limit.name(), limit.decision))
}
