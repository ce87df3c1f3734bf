//! `peek`.

use serde_json::json;

use super::args::Call;
use super::standing::Standing;
use super::verdict::{Source, Verdict};
use super::{Answer, Table, recorded_policy};
use crate::Failure;

const UNKNOWN_PLAN: &str =
    "The file does not say which tier or plan a key has. If it has one, give that as --policy.";
const SEPARATE_TIER: &str =
    "There is no verdict, since --policy cannot reach the count of a tier with keep_usage = false.";

pub fn peek(call: &Call) -> Result<Answer, Failure> {
    let (table, key, cost) = (Table::open(&call.target.file)?, call.target.key(), call.cost);
    let standing = Standing::of(&table, key);
    let (verdict, caveat) = match call.policy {
        Some(policy) => {
            let decision = table.under(policy).peek_n(key, cost);
            // The count is read again, since it may only have run out meanwhile.
            let is_missed = decision.used() == 0
                && standing.is_counted_like(policy)
                && Standing::of(&table, key).is_counted_like(policy);
            let verdict = Verdict { policy, source: Source::Argument, cost, decision };
            if is_missed { (None, Some(SEPARATE_TIER)) } else { (Some(verdict), None) }
        }
        None => {
            // A key that is counted only under other policies has some other limit than the file's.
            let may_apply = |it: &_| standing.usage.is_empty() || standing.is_counted_like(*it);
            let decision = table.peek_n(key, cost);
            let verdict = |policy| Verdict { policy, source: Source::File, cost, decision };
            (recorded_policy(&table).filter(may_apply).map(verdict), Some(UNKNOWN_PLAN))
        }
    };
    let judged = verdict.as_ref().map(|verdict| format!("Under {verdict}."));
    let remarks: Vec<_> = judged.into_iter().chain(caveat.map(String::from)).collect();
    let fields = json!({ "decision": verdict.as_ref().map(Verdict::json) });
    Ok(standing.answer(&call.target, &remarks, fields))
}
