//! What a file knows of a key, whatever its tier or plan. Add to its JSON, and change nothing.

use std::time::Duration;

use dripgate::{Algorithm, Policy};
use serde_json::{Value, json};

use super::args::Target;
use super::verdict::rounded_up;
use super::{Answer, Table};
use crate::escape;
use crate::output::grouped;

pub struct Standing {
    /// A policy here has the count's shape and rate, but its limit may be another key's.
    pub usage: Vec<(Policy, u64)>,
    pub blocked_for: Option<Duration>,
}

impl Standing {
    pub fn of(table: &Table, key: &[u8]) -> Self {
        // Only a block refuses a call that has no limit.
        let blocked_for = table.under(Policy::unlimited()).peek(key).retry_after();
        Self { usage: table.usage(key), blocked_for }
    }

    pub fn is_counted_like(&self, policy: Policy) -> bool {
        self.usage.iter().any(|(counted, _)| *counted == policy)
    }

    /// The standing and then `remarks`, or with `--json` the standing and `fields`.
    pub fn answer(&self, target: &Target, remarks: &[String], mut fields: Value) -> Answer {
        if !target.json {
            let lines = self.lines(target).into_iter().chain(remarks.iter().cloned());
            let line = |line: String| format!("{}\n", escape::for_terminal(line.as_bytes()));
            return lines.map(line).collect::<String>().into();
        }
        fields["key"] = escape::as_text(target.key()).into();
        fields["usage"] = self.usage_json();
        fields["blocked_for_seconds"] = self.blocked_for.map(|left| left.as_secs_f64()).into();
        escape::for_json(&fields.to_string()).into()
    }

    pub fn usage_json(&self) -> Value {
        let count = |(policy, used): &(Policy, u64)| json!({ "used": used, "counted_like": without_limit(policy) });
        self.usage.iter().map(count).collect()
    }

    /// Each count, as in `900 under a policy like ...`.
    pub fn counts(&self) -> impl Iterator<Item = String> {
        let count = |(policy, used): &(Policy, u64)| {
            format!("{} under a policy like `{}`", grouped(*used), without_limit(policy))
        };
        self.usage.iter().map(count)
    }

    fn lines(&self, target: &Target) -> Vec<String> {
        let mut lines = vec![match self.blocked_for {
            Some(left) => format!("{} is blocked for {}.", target.name(), rounded_up(left)),
            None => format!("{} is not blocked.", target.name()),
        }];
        lines.extend(self.counts().map(|count| format!("It has used {count}.")));
        if self.usage.is_empty() {
            lines.push("It has used nothing that still counts.".into());
        }
        lines
    }
}

/// The policy's text with `N` for its limit. The file has one record for all the policies of a shape
/// and rate, so the limit there can be another customer's.
fn without_limit(policy: &Policy) -> String {
    let text = policy.to_string();
    match policy.algorithm() {
        Algorithm::TokenBucket | Algorithm::Gcra | Algorithm::LeakyBucket => {
            format!("token-bucket {} burst N", text.split(' ').nth(1).unwrap_or_default())
        }
        _ => text.replacen(&format!(" {}/", policy.count()), " N/", 1),
    }
}
