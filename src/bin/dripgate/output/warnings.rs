//! All that makes a replay's figures less than exact. It goes to standard error in every mode.

use dripgate::Algorithm;

use super::report::{PolicyReport, Report};
use super::{counted, grouped};
use crate::input::{Flawed, SECOND};

/// A limiter is exact for this long after it is built.
const TEN_YEARS_IN_SECONDS: i64 = 10 * 366 * 86_400;

pub fn warnings(report: &Report<'_>) -> Vec<String> {
    let (flaws, mut warnings) = (report.flaws, Vec::new());
    if flaws.skipped.count > 0 {
        warnings.push(format!("skipped {}", counted(flaws.skipped.count, "line")));
        warnings.extend(first_lines(&flaws.skipped));
    }
    if flaws.late.count > 0 {
        let window = format!("--reorder-window {}s", flaws.latest_by.div_ceil(SECOND));
        let remedies = [
            (flaws.latest_by > 0).then_some(window.as_str()),
            flaws.reorder_overflowed.then_some("a higher --reorder-limit"),
        ];
        warnings.push(format!(
            "{} came late and may have been decided out of turn; sort the log, or pass {}",
            counted(flaws.late.count, "request"),
            remedies.into_iter().flatten().collect::<Vec<_>>().join(" and "),
        ));
        warnings.extend(first_lines(&flaws.late));
    }
    if flaws.assumed_utc {
        warnings.push("times without a zone were read as UTC; --time-zone names another".into());
    }
    if report.last_time.as_second() - report.first_time.as_second() > TEN_YEARS_IN_SECONDS {
        warnings.push(format!(
            "the log runs from {} to {}, but a limiter is sure to be exact for only 10 years; look \
             for a wrong date",
            report.first_time, report.last_time
        ));
    }
    for policy in &report.policies {
        warnings.extend((policy.early_evictions > 0).then(|| evictions(policy)));
        if policy.requests_impossible > 0 {
            warnings.push(format!(
                "`{}` can never admit {} with a cost above {}",
                policy.policy,
                counted(policy.requests_impossible, "request"),
                grouped(policy.policy.burst())
            ));
        }
    }
    warnings
}

fn first_lines(flawed: &Flawed) -> impl Iterator<Item = String> {
    flawed.first.iter().map(|flaw| format!("  {}: line {}: {}", flaw.file, flaw.line, flaw.reason))
}

fn evictions(policy: &PolicyReport<'_>) -> String {
    let remedy = if policy.max_keys_needed > policy.max_keys {
        format!("pass --max-keys {} or more", policy.max_keys_needed)
    } else if policy.policy.algorithm() == Algorithm::SlidingLog {
        "raise --max-keys, which also gives the log 16 entries for each key".into()
    } else {
        "raise --max-keys".into()
    };
    format!(
        "`{}` had {} from a full table, so it forgot debts and refused too little; {remedy}",
        policy.policy,
        counted(policy.early_evictions, "early eviction")
    )
}
