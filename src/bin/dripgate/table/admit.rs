//! `check` and `wait`.

use std::time::{Duration, Instant};

use dripgate::{Decision, Policy};

use super::args::Call;
use super::signals::Interruptible;
use super::verdict::{Source, Verdict};
use super::{Answer, Table, recorded_policy};
use crate::{Failure, escape};

pub fn check(call: &Call) -> Result<Answer, Failure> {
    let (table, policy, source) = open(call)?;
    let decision = match source {
        Source::File => table.check_n(call.target.key(), call.cost),
        Source::Argument => table.under(policy).check_n(call.target.key(), call.cost),
    };
    Ok(answer(call, policy, source, decision))
}

pub fn wait(call: &Call, within: Option<Duration>) -> Result<Answer, Failure> {
    let interruptible = Interruptible::new();
    let ((table, policy, source), started) = (open(call)?, Instant::now());
    let ended = interruptible.wait(|| {
        let wait = match source {
            Source::File => table.wait(call.target.key(), call.cost),
            Source::Argument => table.under(policy).wait(call.target.key(), call.cost),
        };
        match within {
            Some(patience) => wait.within(patience.saturating_sub(started.elapsed())),
            None => wait,
        }
    });
    let decision = ended.map_or_else(|refusal| refusal, |receipt| receipt.decision());
    Ok(answer(call, policy, source, decision))
}

fn open(call: &Call) -> Result<(Table, Policy, Source), Failure> {
    let file = &call.target.file;
    let Some(policy) = call.policy else {
        let table = Table::open(file)?;
        let policy = recorded_policy(&table)
            .ok_or_else(|| format!("{file:?} records no policy, so give one with --policy"))?;
        return Ok((table, policy, Source::File));
    };
    // A builder records its policy in the file, which must not displace a server's.
    let table = match file.try_exists() {
        Ok(false) => Table::builder(policy).shared(file).build(),
        _ => Table::open(file),
    };
    Ok((table?, policy, Source::Argument))
}

/// Without `--json` nothing goes to standard output, which belongs to the command that follows.
fn answer(call: &Call, policy: Policy, source: Source, decision: Decision) -> Answer {
    let (target, verdict) = (&call.target, Verdict { policy, source, cost: call.cost, decision });
    let mut fields = verdict.json();
    fields["key"] = escape::as_text(target.key()).into();
    Answer {
        stdout: if target.json { escape::for_json(&fields.to_string()) } else { String::new() },
        refusal: (!decision.is_allowed()).then(|| format!("{} under {verdict}", target.name())),
    }
}
