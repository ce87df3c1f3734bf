//! A request that waits: for a server's answer, then for its turn.

use std::sync::Arc;

use http::Request;
use tokio::time::{Instant, sleep_until};

use super::admission::RemoteCharge;
use super::backend::{PendingRuling, Standing};
use super::fields::Fields;
use super::judge::{Concluded, Outcomes};
use super::layer::Config;
use super::{RequestHead, RequestReceipt};
use crate::Decision;

/// A request that the in-process limits have admitted. Dropping it gives back what was charged,
/// so a client that disconnects leaks nothing.
pub(super) struct Undecided {
    pub config: Arc<Config>,
    pub decision: Decision,
    pub standings: Vec<Standing<'static>>,
    pub outcomes: Outcomes,
    pub receipt: RequestReceipt,
    /// With each one's position in the layer.
    pub remote: Vec<(usize, PendingRuling)>,
}

impl Undecided {
    /// Resolves once the request may go or is refused.
    pub(super) async fn wait(mut self: Box<Self>) -> Box<Self> {
        let remote_turn = self.ask_servers().await;
        if self.decision.is_allowed() && !self.config.is_dry_run {
            self.wait_for_local_turn().await;
            if let Some(turn) = remote_turn.filter(|_| self.decision.is_allowed()) {
                sleep_until(turn).await;
            }
        }
        self
    }

    /// Returns the latest turn that a server gave.
    async fn ask_servers(&mut self) -> Option<Instant> {
        let mut turn = None;
        for (position, ruling) in std::mem::take(&mut self.remote) {
            let ruling = ruling.await;
            self.outcomes.push((position, ruling.decision.outcome()));
            if !ruling.decision.is_allowed() {
                // The standings so far include a charge that is about to be given back.
                (self.decision, self.standings) = (ruling.decision, ruling.standings);
                break;
            }
            let is_fixed = self.config.rules[position].fixed_cost.is_some();
            let charge = ruling.receipt.map(|receipt| RemoteCharge { receipt, is_fixed });
            self.receipt.remote.extend(charge);
            if !ruling.decision.delay().is_zero() {
                turn = turn.max(Some(Instant::now() + ruling.decision.delay()));
            }
            // The first, or the tightest so far.
            if self.standings.is_empty() || ruling.decision.remaining() < self.decision.remaining()
            {
                self.decision = ruling.decision;
            }
            self.standings.extend(ruling.standings);
        }
        turn
    }

    async fn wait_for_local_turn(&mut self) {
        let Some(reserved) = self.receipt.local.take_if(|it| !it.delay().is_zero()) else { return };
        match reserved.wait().await {
            Ok(receipt) => self.receipt.local = Some(receipt),
            // The policy was replaced meanwhile by one that can never admit the request.
            Err(refusal) => {
                self.decision = refusal;
                self.standings.clear();
                self.outcomes.truncate(1);
                self.outcomes.iter_mut().for_each(|(_, outcome)| *outcome = refusal.outcome());
            }
        }
    }

    pub(super) fn conclude<B>(&mut self, request: &Request<B>, fields: &mut Fields) -> Concluded {
        let Self { config, decision, standings, outcomes, receipt, .. } = self;
        let receipt = decision.is_allowed().then(|| RequestReceipt {
            cost: receipt.cost,
            local: receipt.local.take(),
            remote: std::mem::take(&mut receipt.remote),
        });
        config.count(*decision, outcomes);
        let request = RequestHead::new(request, &config.addressing);
        config.conclude(&request, *decision, standings, receipt, fields)
    }
}

impl Drop for Undecided {
    fn drop(&mut self) {
        self.receipt.cancel();
    }
}
