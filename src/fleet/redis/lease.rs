//! Leased mode: fetching blocks of tokens, one fetch at a time for each key.

use std::sync::{Arc, Mutex, Weak};

use hashbrown::HashMap;
use tokio::time::timeout;

use super::script::Ask;
use super::stock::{Note, Stock};
use super::target::{Answer, Claim, Target};
use crate::algorithm::{Figures, Outcome};
use crate::clock::{Clock, nanos};
use crate::decision::Decision;
use crate::error::Error;
use crate::policy::{Algorithm, Policy};
use crate::sync::{key_hasher, unpoisoned};

/// A fast bucket refills a block in less time than a quiet instance takes to spend it.
const SHORTEST_LEASE: u64 = 1_000_000_000;

type Gate = tokio::sync::Mutex<()>;

pub(super) struct Leases {
    pub stock: Stock,
    block: u64,
    hasher: ahash::RandomState,
    /// A gate for each key that a call is fetching for.
    gates: Mutex<HashMap<u64, Weak<Gate>, ahash::RandomState>>,
}

impl Leases {
    pub(super) fn new(block: u64, max_keys: usize, clock: Clock) -> Result<Self, Error> {
        let stock = Stock::new(max_keys, clock)?;
        Ok(Self { stock, block, hasher: key_hasher(), gates: Mutex::default() })
    }

    /// Mixed into a key's hash, so that a change of tier or policy leaves the old lease behind.
    pub(super) fn salt(&self, tier: Option<&str>, policy: Policy) -> u64 {
        self.hasher.hash_one((tier, policy))
    }

    fn gate(&self, hash: u64) -> Arc<Gate> {
        let mut gates = unpoisoned(self.gates.lock());
        if let Some(gate) = gates.get(&hash).and_then(Weak::upgrade) {
            return gate;
        }
        if gates.len() == gates.capacity() {
            gates.retain(|_, gate| gate.strong_count() > 0);
            let in_use = gates.len();
            gates.reserve(in_use);
        }
        let gate = Arc::default();
        gates.insert(hash, Arc::downgrade(&gate));
        gate
    }
}

impl Target {
    /// The limiter's leases and this key's hash in them, if `policy` is leased.
    pub(super) fn lease(&self, policy: Policy) -> Option<(&Leases, u64)> {
        let leases = self.common.leases.as_ref()?;
        (policy.algorithm() != Algorithm::LeakyBucket)
            .then(|| (leases, self.hash ^ leases.salt(self.tier(), policy)))
    }

    /// The answer, if it takes no round trip.
    pub(super) fn answer_from_stock(
        &self,
        policy: Policy,
        cost: u64,
        charges: bool,
    ) -> Option<Answer> {
        let (leases, hash) = self.lease(policy)?;
        if cost > policy.burst() {
            return Some(Answer::uncharged(Decision::new(Outcome::Impossible, Figures::default())));
        }
        let (decision, until) = leases.stock.decide(hash, cost, charges)?;
        let charged = if charges && decision.is_allowed() { cost } else { 0 };
        Some(Answer { decision, charged, claim: Claim::Stock { hash, until, fetched: None } })
    }

    /// Spends `cost`, fetching a block if need be. `None` if the server is away.
    pub(super) async fn spend(&self, policy: Policy, cost: u64) -> Option<Answer> {
        if let Some(answer) = self.answer_from_stock(policy, cost, true) {
            return Some(answer);
        }
        let ((leases, hash), store) = (self.lease(policy)?, &self.common.store);
        store.is_up(self.slot()).then_some(())?;
        let turn = timeout(store.settings().timeout, leases.gate(hash).lock_owned()).await;
        if let Some(answer) = self.answer_from_stock(policy, cost, true) {
            return Some(answer);
        }
        // Blocks too small for the traffic must not keep a call waiting without end.
        let Ok(turn) = turn else { return self.ask_server(policy, Ask::check(cost), true).await };
        // A task of its own, so that a caller who leaves does not take the block with it.
        let target = self.clone();
        let fetch = async move {
            let answer = target.restock(policy, cost).await;
            drop(turn);
            answer
        };
        store.settings().runtime.spawn(fetch).await.ok()?
    }

    /// Takes a block, or as much of one as there is, and spends `cost`.
    async fn restock(&self, policy: Policy, cost: u64) -> Option<Answer> {
        let (Leases { stock, block, .. }, hash) = self.lease(policy)?;
        let held = stock.withdraw(hash, cost - 1);
        let least = cost - held.amount;
        let most = least.max(self.local.policy().burst().min(*block));
        let asked = stock.now();
        // A fetch that is all for this call gets a stub: its refund would overfill the stock.
        let answer = self.ask_server(policy, Ask::Take { least, most }, least == most).await;
        let Some(Answer { decision, charged: charged @ 1.., claim }) = answer else {
            stock.deposit(hash, held);
            let wait = answer.as_ref()?.decision.retry_after();
            stock.remember_refusal(hash, least, wait.map_or(0, nanos));
            // The memory is rounded up, so its wait is the one that this instance will keep to.
            return self.answer_from_stock(policy, cost, true).or(answer);
        };
        // Tokens last while the server counts them, and never into another fixed window.
        let shortest = match policy.algorithm() {
            Algorithm::FixedWindow | Algorithm::FixedWindowFromFirst => 0,
            _ => SHORTEST_LEASE,
        };
        let until = asked.saturating_add(nanos(decision.reset_after()).max(shortest));
        let remaining = stock.deposit(hash, Note { amount: charged - least, until });
        if decision.remaining() == 0 {
            stock.remember_refusal(hash, 1, nanos(decision.refill_after()));
        }
        let decision = Decision::new(Outcome::Allowed, Figures { remaining, ..Figures::default() });
        let fetched = if let Claim::Server(stub) = claim { Some((stub, charged)) } else { None };
        Some(Answer { decision, charged: cost, claim: Claim::Stock { hash, until, fetched } })
    }
}
