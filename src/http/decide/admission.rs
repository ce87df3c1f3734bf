//! What a handler learns of its request's admission, and how it corrects the cost.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use http::Extensions;

use super::backend::RemoteReceipt;
use crate::sync::unpoisoned;
use crate::{Decision, Receipt};

/// The decision on a request, and its receipt. It is in the request's extensions under
/// [`RateLimitLayer::with_admission`](crate::http::RateLimitLayer::with_admission).
///
/// ```
/// use axum::Extension;
/// use dripgate::http::Admission;
///
/// async fn generate(Extension(admission): Extension<Admission>) -> String {
///     let text = "some words".to_owned();
///     if let Some(receipt) = admission.take_receipt() {
///         receipt.settle(text.len() as u64);
///     }
///     text
/// }
/// ```
///
/// A dry run does not take the place of an enforced layer here. Its charge is part of the receipt
/// that the handler takes, so a handler settles both without knowing of it.
#[derive(Clone, Debug)]
pub struct Admission(Arc<AdmissionState>);

#[derive(Debug)]
struct AdmissionState {
    decision: Decision,
    receipt: Mutex<Option<RequestReceipt>>,
    is_dry_run: bool,
    outer: OnceLock<Admission>,
    /// Their receipts go with this one's. They have no `outer`, so there is no cycle.
    dry_runs: Mutex<Vec<Admission>>,
}

impl Admission {
    pub(super) fn new(
        decision: Decision,
        receipt: Option<RequestReceipt>,
        is_dry_run: bool,
    ) -> Self {
        let (receipt, (outer, dry_runs)) = (Mutex::new(receipt), Default::default());
        Self(Arc::new(AdmissionState { decision, receipt, is_dry_run, outer, dry_runs }))
    }

    /// Links it with the admission that an outer layer has left there, if any.
    pub(super) fn insert_into(self, extensions: &mut Extensions) {
        if let Some(outer) = extensions.get::<Self>() {
            if self.0.is_dry_run {
                unpoisoned(outer.0.dry_runs.lock()).push(self);
                return;
            }
            let mut dry_runs = unpoisoned(outer.0.dry_runs.lock()).clone();
            if outer.0.is_dry_run {
                dry_runs.push(outer.clone());
            } else {
                self.0.outer.get_or_init(|| outer.clone());
            }
            *unpoisoned(self.0.dry_runs.lock()) = dry_runs;
        }
        extensions.insert(self);
    }

    /// The admission of the next enforced layer outwards that has `with_admission`. A handler
    /// behind stacked layers gets the innermost one's, and can settle each in its own units or
    /// all alike:
    ///
    /// ```
    /// # use dripgate::http::Admission;
    /// fn settle_all(innermost: &Admission, actual: u64) {
    ///     let layers = std::iter::successors(Some(innermost), |admission| admission.outer());
    ///     layers.filter_map(Admission::take_receipt).for_each(|receipt| receipt.settle(actual));
    /// }
    /// ```
    pub fn outer(&self) -> Option<&Self> {
        self.0.outer.get()
    }

    /// The decision of the rate limit with least remaining. If no rate limit applied to the
    /// request, it is that of `unlimited`. It is a dry run's, and so may be a refusal, only if no
    /// enforced layer has `with_admission`.
    pub fn decision(&self) -> Decision {
        self.0.decision
    }

    /// The receipt, unless it was taken before or the request was exempt or refused. The layer's
    /// own settling leaves a taken receipt alone.
    pub fn take_receipt(&self) -> Option<RequestReceipt> {
        let dry_runs = std::mem::take(&mut *unpoisoned(self.0.dry_runs.lock()));
        let mut receipts =
            std::iter::once(self).chain(&dry_runs).filter_map(Self::take_own_receipt);
        let mut receipt = receipts.next()?;
        receipt.dry_runs.extend(receipts);
        Some(receipt)
    }

    pub(super) fn take_own_receipt(&self) -> Option<RequestReceipt> {
        unpoisoned(self.0.receipt.lock()).take()
    }
}

/// A [`Receipt`] for all of a request's limits, wherever they are kept. It can outlive the handler,
/// say in a response stream. Dropping it keeps the charge.
pub struct RequestReceipt {
    pub(in crate::http) cost: u64,
    pub(in crate::http) local: Option<Receipt>,
    pub(in crate::http) remote: Vec<Box<dyn RemoteReceipt>>,
    dry_runs: Vec<RequestReceipt>,
}

impl RequestReceipt {
    pub(in crate::http) fn new(cost: u64, local: Receipt) -> Self {
        Self { cost, local: Some(local), remote: Vec::new(), dry_runs: Vec::new() }
    }

    /// Moves the charges to a new receipt.
    pub(super) fn take(&mut self) -> Self {
        let (local, remote) = (self.local.take(), std::mem::take(&mut self.remote));
        Self { cost: self.cost, local, remote, dry_runs: Vec::new() }
    }

    /// The cost that was charged.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// Corrects the cost to `actual`: refunds the difference, or charges it even into debt. Rules
    /// with a [fixed cost](crate::http::Rule::fixed_cost) keep theirs.
    pub fn settle(self, actual: u64) {
        if let Some(local) = self.local {
            local.settle(actual);
        }
        self.dry_runs.into_iter().for_each(|receipt| receipt.settle(actual));
        self.remote.into_iter().for_each(|receipt| receipt.settle(actual));
    }

    /// Gives the whole charge back, fixed costs too.
    pub fn refund(self) {
        if let Some(local) = self.local {
            local.refund();
        }
        self.dry_runs.into_iter().for_each(Self::refund);
        self.remote.into_iter().for_each(|receipt| receipt.refund());
    }

    /// Gives up whatever it holds, turns included.
    pub(in crate::http) fn cancel(&mut self) {
        if let Some(local) = self.local.take() {
            local.cancel();
        }
        self.remote.drain(..).for_each(|receipt| receipt.cancel());
    }
}

impl fmt::Debug for RequestReceipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestReceipt").field("cost", &self.cost).finish_non_exhaustive()
    }
}
