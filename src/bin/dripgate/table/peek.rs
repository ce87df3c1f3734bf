//! `peek`.

use serde_json::json;

use super::args::Call;
use super::standing::Standing;
use super::verdict::{Source, Verdict};
use super::{Answer, Table, recorded_policy};
use crate::Failure;

const UNKNOWN_PLAN: &str =
    "The file does not say which tier or plan a key has. If it has one, give that as --policy.";

pub fn peek(call: &Call) -> Result<Answer, Failure> {
    let (table, key) = (Table::open(&call.target.file)?, call.target.key());
    let standing = Standing::of(&table, key);
    // A key that is counted only under other policies has some other limit than the file's.
    let recorded = recorded_policy(&table).filter(|recorded| {
        standing.usage.is_empty() || standing.usage.iter().any(|(policy, _)| policy == recorded)
    });
    let source = if call.policy.is_some() { Source::Argument } else { Source::File };
    let verdict = call.policy.or(recorded).map(|policy| {
        let decision = table.under(policy).peek_n(key, call.cost);
        Verdict { policy, source, cost: call.cost, decision }
    });

    let mut remarks = Vec::from_iter(verdict.as_ref().map(|verdict| format!("Under {verdict}.")));
    if source == Source::File {
        remarks.push(UNKNOWN_PLAN.into());
    }
    let fields = json!({ "decision": verdict.as_ref().map(Verdict::json) });
    Ok(standing.answer(&call.target, &remarks, fields))
}
