//! A decision, always with the policy that it was made under. Add to its JSON, and change nothing.

use std::fmt;
use std::time::Duration;

use dripgate::{Algorithm, Decision, Outcome, Policy};
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::output::grouped;

/// Where a policy came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Argument,
    /// Its calls do not go through `under`, which would miss a default tier's separate counts.
    File,
}

pub struct Verdict {
    pub policy: Policy,
    pub source: Source,
    pub cost: u64,
    pub decision: Decision,
}

impl Verdict {
    /// Whether the limit and the usage mean anything. A wait that would take too long has neither.
    fn has_figures(&self) -> bool {
        self.decision.limit() > 0 && self.policy.algorithm() != Algorithm::Unlimited
    }

    pub fn json(&self) -> Value {
        let decision = self.decision;
        let figure = |figure: u64| self.has_figures().then_some(figure);
        json!({
            "policy": self.policy.to_string(),
            "policy_from": if self.source == Source::File { "file" } else { "argument" },
            "cost": self.cost,
            "allowed": decision.is_allowed(),
            "outcome": match decision.outcome() {
                Outcome::Allowed => "allowed",
                Outcome::Limited => "limited",
                Outcome::Impossible => "impossible",
                Outcome::Blocked => "blocked",
                Outcome::TableFull => "table_full",
                _ => "refused",
            },
            "limit": figure(decision.limit()),
            "used": figure(decision.used()),
            "remaining": figure(decision.remaining()),
            "retry_after_seconds": decision.retry_after().map(|wait| wait.as_secs_f64()),
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (decision, cost) = (self.decision, grouped(self.cost));
        let whose = if self.source == Source::File { "the file's" } else { "the given" };
        write!(f, "{whose} policy, `{}`: ", self.policy)?;
        match decision.outcome() {
            Outcome::Allowed => write!(f, "a cost of {cost} fits"),
            Outcome::Limited => write!(f, "a cost of {cost} is over the limit"),
            Outcome::Impossible => write!(f, "a cost of {cost} can never fit"),
            Outcome::Blocked => write!(f, "the key is blocked"),
            _ => write!(f, "{decision}"),
        }?;
        if self.has_figures() {
            write!(f, ", with {} of {} used", grouped(decision.used()), grouped(decision.limit()))?;
        }
        decision.retry_after().map_or(Ok(()), |wait| write!(f, "; retry in {}", rounded_up(wait)))
    }
}

/// A span such as `2d 3h 20m` or `150ms`, which is never too short to wait for.
pub fn rounded_up(span: Duration) -> String {
    const DAY: i64 = 86_400;
    let seconds = span.as_nanos().div_ceil(1_000_000_000) as i64;
    let rest = SignedDuration::from_secs(seconds % DAY);
    match seconds / DAY {
        _ if span.as_secs() == 0 => format!("{}ms", span.as_nanos().div_ceil(1_000_000)),
        0 => format!("{rest:#}"),
        days if rest.is_zero() => format!("{days}d"),
        days => format!("{days}d {rest:#}"),
    }
}
