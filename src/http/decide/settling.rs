//! Settling a request by its response, and what that changes in the response's headers.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use super::admission::{Admission, RequestReceipt};
use crate::algorithm::Figures;
use crate::engine::{Engine, Key};
use crate::http::Dialect;
use crate::http::response::headers::RateLimitHeaders;
use crate::http::response::refusal::{GRPC_STATUS, grpc_content_type};
use crate::http::response::status::{LimitStatus, shown_by};
use crate::limiter::group_rules::Correction;
use crate::{Decision, Outcome, Receipt};

/// How a layer settles.
pub(in crate::http) struct Settle<F: ?Sized = ActualCost> {
    /// Whether a charge that stands and leaves no room for its like starts the automatic block.
    blocks_when_spent: bool,
    actual: F,
}

type ActualCost = dyn Fn(StatusCode, &HeaderMap) -> Option<u64> + Send + Sync;

impl Settle {
    pub(in crate::http) fn by_response(
        reported: impl Fn(StatusCode, &HeaderMap) -> Option<u64> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let actual = move |status, headers: &HeaderMap| {
            reported(status, headers).or_else(|| is_error(status, headers).then_some(0))
        };
        Arc::new(Settle { blocks_when_spent: false, actual })
    }

    pub(in crate::http) fn count_only(
        counts: impl Fn(StatusCode) -> bool + Send + Sync + 'static,
    ) -> Arc<Self> {
        let actual = move |status, headers: &HeaderMap| {
            (!counts(status) && grpc_content_type(headers).is_none()).then_some(0)
        };
        Arc::new(Settle { blocks_when_spent: true, actual })
    }
}

/// A gRPC call that fails before its first message has a 200, and its status in the headers.
fn is_error(status: StatusCode, headers: &HeaderMap) -> bool {
    status.is_client_error()
        || status.is_server_error()
        || headers.get(GRPC_STATUS).is_some_and(|code| code != "0")
}

/// A charge to an in-process limit, known for longer than its receipt.
pub(in crate::http) struct LocalCharge {
    pub engine: Arc<Engine>,
    pub key: Key,
    pub cost: u64,
}

impl LocalCharge {
    pub(super) fn all_of(receipt: &RequestReceipt) -> impl Iterator<Item = Self> {
        receipt.local.iter().flat_map(Receipt::charges).map(|charge| Self {
            engine: charge.engine.clone(),
            key: charge.record.key,
            cost: charge.record.cost,
        })
    }
}

/// An admitted request that its response will settle.
pub(in crate::http) struct Settling {
    pub settle: Arc<Settle>,
    pub admission: Admission,
    pub dialect: Dialect,
    /// The in-process limits' come first, in the order of `local`, and then the servers'.
    pub statuses: Vec<LimitStatus<'static>>,
    pub local: Vec<LocalCharge>,
}

impl Settling {
    /// Settles, unless a handler has taken the receipt, and brings `fields` up to date.
    pub(in crate::http) fn finish(
        mut self,
        status: StatusCode,
        headers: &HeaderMap,
        fields: &mut RateLimitHeaders,
    ) {
        if let Some(receipt) = self.admission.take_own_receipt() {
            match (self.settle.actual)(status, headers) {
                Some(actual) => {
                    self.estimate_remote_remaining(&receipt, actual);
                    receipt.settle(actual);
                }
                None if self.settle.blocks_when_spent => self.block_exhausted_keys(&receipt),
                None => {}
            }
        }
        for (charge, status) in self.local.iter().zip(&mut self.statuses) {
            status.decision = charge.engine.peek_n(charge.key, 0);
            status.policy = shown_by(&charge.engine, charge.key);
        }
        fields.fill(self.dialect, &self.statuses);
    }

    /// No response waits for a server to settle, so its `remaining` is worked out here.
    fn estimate_remote_remaining(&mut self, receipt: &RequestReceipt, actual: u64) {
        let statuses = self.statuses.iter_mut().skip(self.local.len());
        for (remote, status) in receipt.remote.iter().zip(statuses) {
            let figures = status.decision.figures();
            let remaining = match Correction::of(receipt.cost, actual, remote.weight()) {
                Correction::Refund(back) => {
                    figures.remaining.saturating_add(back).min(status.policy.burst())
                }
                Correction::Charge(more) => figures.remaining.saturating_sub(more),
            };
            status.decision = Decision::new(Outcome::Allowed, Figures { remaining, ..figures });
        }
    }

    /// Left to the next refusal, a lockout would never start for a client that paces its guesses.
    fn block_exhausted_keys(&mut self, receipt: &RequestReceipt) {
        let statuses = self.statuses.iter_mut().skip(self.local.len());
        let mut decisions = statuses.map(|status| &mut status.decision);
        for remote in &receipt.remote {
            if let (Some(length), Some(decision)) = (remote.block_if_spent(), decisions.next()) {
                *decision = decision.during_block(Outcome::Allowed, length);
            }
        }
        for LocalCharge { engine, key, cost } in &self.local {
            if engine.has_blocks() {
                let _ = engine.block_if_limited(*key, engine.peek_n(*key, *cost), None);
            }
        }
    }
}
