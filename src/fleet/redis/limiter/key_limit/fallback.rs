//! Deciding while the server is away, from where it last said that the key stood.
//!
//! The local share holds a copy of the key's whole count. Among `n` instances it counts each call
//! `n` times, as if every other instance had admitted the same. So this one gets one part in `n` of
//! what was left and of the refill, and nothing has to be converted when `n` changes.

use super::{Decided, KeyLimit, Missed, RefundRoute};
use crate::algorithm::{Figures, Outcome, Request};
use crate::decision::Decision;
use crate::fleet::redis::limiter::context::WhenAway;
use crate::fleet::redis::limiter::local::LocalCount;
use crate::fleet::redis::limiter::unsent_cost::UnsentCost;
use crate::fleet::redis::wire::Operation;
use crate::limiter::Receipt;
use crate::policy::{Algorithm, Policy};

impl KeyLimit {
    pub(super) fn local_count(&self) -> Option<LocalCount<'_>> {
        self.context.local_count(self.hash, &self.plan)
    }

    /// Whether a charge to the key could be kept until the server returns.
    fn has_room(&self) -> bool {
        self.context.unsent.has_room_for(self.hash) || self.context.local.is_listed(self.hash)
    }

    pub(in crate::fleet::redis::limiter) fn fall_back(
        &self,
        operation: Operation,
        missed: Missed,
    ) -> Decided {
        let (policy, block, weight) = (self.policy(), self.known_block(), self.context.weight());
        let is_barred = block.is_some() && operation.heeds_blocks();
        let charges = !is_barred && !matches!(operation, Operation::Peek(_) | Operation::Trial(_));
        let has_no_bound = match operation {
            Operation::Reserve(_) => {
                matches!(policy.algorithm(), Algorithm::TokenBucket | Algorithm::Gcra)
            }
            Operation::Wait { .. } => policy.algorithm().is_bucket(),
            _ => false,
        };
        let bare = |outcome| {
            Decision::new(outcome, Figures { limit: policy.burst(), ..Figures::default() })
        };
        let (mut decided, receipt) = match (self.local_count(), self.context.when_away) {
            (Some(count), WhenAway::Admit) => {
                let operation =
                    if has_no_bound { Operation::Charge(operation.least()) } else { operation };
                admit(&count, operation, charges && self.has_room())
            }
            (Some(_), _) if charges && operation.least() > 0 && !self.has_room() => {
                (Decided::uncharged(bare(Outcome::TableFull)), None)
            }
            (Some(count), _) if !matches!(missed, Missed::Shed) => {
                ask_share(&count, operation.request(), weight, charges)
            }
            _ if operation.least() == 0 => (Decided::uncharged(bare(Outcome::Allowed)), None),
            _ => (Decided::uncharged(bare(Outcome::Unavailable)), None),
        };
        if let Some(receipt) = receipt {
            let unsent = self.keep_cost(UnsentCost::new(receipt.cost() / weight), weight, missed);
            decided.refund_route =
                RefundRoute::Fallback { receipt: Box::new(receipt), weight, unsent };
        }
        // Too large for a share is not too large for ever.
        if (has_no_bound || operation.least() <= policy.burst())
            && decided.decision.outcome() == Outcome::Impossible
        {
            decided.decision = bare(Outcome::Unavailable);
        }
        let length = self.block_when_limited(operation);
        if let Some(left) = block {
            decided = decided.during_block(operation, left);
        } else if length > 0
            && decided.decision.outcome() == Outcome::Limited
            && self.context.blocks.set(self.tag, length)
        {
            self.trace_block(length, "block_when_limited");
            self.keep_block();
            decided.decision = decided.decision.during_block(Outcome::Limited, length);
        }
        Decided { decision: decided.decision.degraded(), ..decided }
    }
}

fn ask_share(
    count: &LocalCount<'_>,
    request: Request,
    weight: u64,
    charges: bool,
) -> (Decided, Option<Receipt>) {
    let weighted = |cost: u64| cost.saturating_mul(weight);
    let request = match request {
        Request::Take { least, most } if least < most => {
            let fits = count.peek(Request::check(0)).remaining() / weight;
            Request::check(weighted(fits.clamp(least, most)))
        }
        Request::Take { least, .. } => Request::check(weighted(least)),
        Request::Charge(cost) => Request::Charge(weighted(cost)),
        Request::Reserve { cost, .. } => Request::reserve(weighted(cost)),
    };
    let (decision, receipt) = match charges.then(|| count.request(request)) {
        None => (count.peek(request), None),
        Some(Err(refusal)) => (refusal, None),
        Some(Ok(receipt)) => (receipt.decision(), Some(receipt)),
    };
    let charged = receipt.as_ref().map_or(0, |receipt| receipt.cost() / weight);
    let figures = one_part(decision.figures(), count.policy, weight);
    (Decided { charged, ..Decided::uncharged(Decision::new(decision.outcome(), figures)) }, receipt)
}

/// One instance's part of the figures of a whole count.
fn one_part(whole: Figures, policy: Policy, weight: u64) -> Figures {
    let (limit, remaining) = (whole.limit / weight, whole.remaining / weight);
    let used = (whole.used / weight).max(limit - remaining);
    let mut refill_after = whole.refill_after;
    if policy.algorithm().is_bucket() && used > 0 {
        // The part grows by one only when the whole has reached a multiple of the weight.
        let more = u128::from(weight - 1 - whole.remaining % weight);
        let span = (more * u128::from(policy.period_ns())).div_ceil(policy.count().into());
        refill_after = refill_after.saturating_add(span.try_into().unwrap_or(u64::MAX));
    }
    Figures { limit, used, remaining, refill_after, ..whole }
}

/// Admits whatever the policy could hold. The local share only keeps the count.
fn admit(
    count: &LocalCount<'_>,
    operation: Operation,
    charges: bool,
) -> (Decided, Option<Receipt>) {
    let mut decided = Decided::uncounted(count.policy.burst(), operation);
    let mut cost = decided.charged;
    if count.policy.algorithm().is_bucket() && !matches!(operation, Operation::Charge(_)) {
        // A flood that went into debt would lock the key out for longer than the outage.
        cost = cost.min(count.peek(Request::check(0)).remaining());
    }
    let (counted, receipt) = ask_share(count, Request::Charge(cost), 1, charges);
    let figures = Figures { used: counted.decision.used(), ..decided.decision.figures() };
    decided.decision = Decision::new(decided.decision.outcome(), figures);
    (decided, receipt)
}
