//! One limiter, of a policy or of a tier file, and what it has done.

use std::fmt;

use dripgate::{Algorithm, Decision, Limiter, Outcome, Policy, Receipt, Stats, TieredLimiter};

use super::debtors::Debtors;
use super::delays::Delays;
use crate::clients::{ClientId, PerClient};
use crate::escape::as_text;
use crate::input::{Request, nanos};

pub enum Limits {
    Policy(Limiter<ClientId>),
    Tiers { file: String, limiter: TieredLimiter<str> },
}

impl Limits {
    /// For each table.
    pub fn stats(&self) -> Vec<Stats> {
        match self {
            Self::Policy(limiter) => vec![limiter.stats()],
            Self::Tiers { limiter, .. } => limiter.stats().into_iter().map(|tier| tier.1).collect(),
        }
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Policy(limiter) => limiter.policy().fmt(f),
            Self::Tiers { file, .. } => write!(f, "tiers {file}"),
        }
    }
}

pub struct Trial {
    pub limits: Limits,
    pub refusals: PerClient,
    /// Refusals of a cost that can never fit.
    pub impossible: u64,
    pub debtors: Debtors,
    /// Only if some request met a policy that queues.
    pub delays: Option<Delays>,
}

impl Trial {
    pub fn new(limits: Limits) -> Self {
        let (refusals, debtors) = Default::default();
        Self { limits, refusals, impossible: 0, debtors, delays: None }
    }

    /// Only tiers need the client's `key`.
    pub fn decide<'a>(&mut self, request: &Request, key: impl FnOnce() -> &'a [u8]) -> Decision {
        let &Request { time, client, cost, .. } = request;
        let (decision, policy) = match &self.limits {
            Limits::Policy(limiter) => match limiter.policy() {
                policy if is_queue(policy) => (reserved(limiter.reserve(&client, cost)), policy),
                policy => (limiter.check_n(&client, cost), policy),
            },
            Limits::Tiers { limiter, .. } => {
                let key = &*as_text(key());
                match limiter.policy(key) {
                    policy if is_queue(policy) => (reserved(limiter.reserve(key, cost)), policy),
                    policy => (limiter.check_n(key, cost), policy),
                }
            }
        };
        let queues = is_queue(policy);
        if queues {
            self.delays.get_or_insert_with(Delays::new);
        }
        if decision.is_allowed() {
            self.debtors.record(client, time, nanos(decision.reset_after()));
            if let Some(delays) = self.delays.as_mut().filter(|_| queues) {
                delays.record(nanos(decision.delay()));
            }
        } else {
            *self.refusals.get_mut(client) += 1;
            self.impossible += u64::from(decision.outcome() == Outcome::Impossible);
            if decision.outcome() == Outcome::TableFull {
                // A larger table would have given it a slot, for this long at most.
                self.debtors.record(client, time, longest_debt(policy));
            }
        }
        decision
    }
}

fn is_queue(policy: Policy) -> bool {
    policy.algorithm() == Algorithm::LeakyBucket
}

fn longest_debt(policy: Policy) -> u64 {
    let periods = if policy.algorithm() == Algorithm::SlidingCounter { 2 } else { 1 };
    let whole = periods * policy.period().as_nanos() * u128::from(policy.burst());
    whole.div_ceil(policy.count().max(1).into()).try_into().unwrap_or(u64::MAX)
}

fn reserved(reservation: Result<Receipt, Decision>) -> Decision {
    reservation.map_or_else(|refusal| refusal, |receipt| receipt.decision())
}
