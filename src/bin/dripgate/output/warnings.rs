//! All that makes a replay's figures less than exact. It goes to standard error in every mode.

use dripgate::Algorithm;

use super::report::{PolicyReport, Report};
use super::{counted, grouped};
use crate::escape::quoted;
use crate::input::{Flawed, Notes};
use crate::replay::Limits;

/// A limiter is exact for this long after it is built.
const TEN_YEARS_IN_SECONDS: i64 = 10 * 366 * 86_400;

pub fn warnings(report: &Report<'_>) -> Vec<String> {
    let (flaws, mut warnings) = (report.flaws, Vec::new());
    if flaws.skipped.count > 0 {
        warnings.push(format!("skipped {}", counted(flaws.skipped.count, "line")));
        warnings.extend(first_lines(&flaws.skipped));
    }
    if flaws.late.count > 0 {
        let window = flaws.disorder.enough_seconds();
        let remedies = [
            window.map(|seconds| format!("--reorder-window {seconds}s")),
            flaws.disorder.overflowed.then(|| "a higher --reorder-limit".into()),
        ];
        warnings.push(format!(
            "{} came late and may have been decided out of turn; sort the log, or pass {}",
            counted(flaws.late.count, "request"),
            remedies.into_iter().flatten().collect::<Vec<_>>().join(" and "),
        ));
        warnings.extend(first_lines(&flaws.late));
    }
    warnings.extend(assumptions(&flaws.notes));
    if report.last_time.as_second() - report.first_time.as_second() > TEN_YEARS_IN_SECONDS {
        warnings.push(format!(
            "the log runs from {} to {}, but a limiter is sure to be exact for only 10 years; look \
             for a wrong date",
            report.first_time, report.last_time
        ));
    }
    for policy in &report.policies {
        warnings.extend((policy.early_evictions > 0).then(|| evictions(policy)));
        if policy.out_of_room > 0 {
            warnings.push(format!(
                "`{}` turned away {} requests or blocks for lack of room; {}",
                policy.policy,
                grouped(policy.out_of_room),
                more_room(policy)
            ));
        }
        warnings.extend((policy.requests_impossible > 0).then(|| impossible(policy)));
    }
    warnings
}

/// What the log has that the replay did not use.
pub fn advice(notes: &Notes) -> Option<String> {
    let name = notes.unused_duration.as_ref()?;
    Some(format!(
        "most servers stamp a line when its request ends; if this one does, pass --duration {name} \
         to replay each request at its start"
    ))
}

fn assumptions(notes: &Notes) -> Vec<String> {
    let mut warnings = Vec::new();
    if notes.assumed_utc {
        warnings.push("times without a zone were read as UTC; --time-zone names another".into());
    }
    if notes.unused_date {
        warnings.push(
            "the time was read as Unix seconds in 1970, and the date was not used; to join the \
             two, pass --date and --time-format"
                .into(),
        );
    }
    if let Some(name) = &notes.unused_time {
        warnings.push(format!(
            "the field `time` was read as Unix seconds in 1970; if it is a duration, pass --time {name}"
        ));
    }
    if notes.assumed_seconds {
        warnings.push("durations were read as seconds; --duration-unit names another unit".into());
    }
    if let Some(name) = &notes.already_start {
        warnings.push(format!("--duration was not subtracted from `{name}`, which is the start"));
    }
    if notes.forwarded > 0 {
        warnings.push(format!(
            "{} had a list of addresses, as in X-Forwarded-For; the first was taken for the \
             client, though clients can forge it",
            counted(notes.forwarded, "request")
        ));
    }
    if notes.several_addresses > 0 {
        warnings.push(format!(
            "{} began with several addresses, and the last was taken for the client; if that is a \
             proxy, pass --key first_address",
            counted(notes.several_addresses, "line")
        ));
    }
    if notes.without_client > 0 {
        warnings.push(format!(
            "the client is `-` in {}, and all such share one limit; --key names another field",
            counted(notes.without_client, "request")
        ));
    }
    if notes.had_client && notes.lacked_client > 0 {
        warnings.push(format!(
            "--no-key counted {} with no client, though others have one; if those are the server's \
             own messages, remove them first",
            counted(notes.lacked_client, "line")
        ));
    }
    if notes.services.len() > 1 {
        let names: Vec<_> = notes.services.iter().map(|name| quoted(name)).collect();
        warnings.push(format!(
            "several services logged requests ({}), so one that passed through two counts twice; \
             name one service to `docker compose logs`",
            names.join(", ")
        ));
    }
    warnings
}

fn first_lines(flawed: &Flawed) -> impl Iterator<Item = String> {
    flawed.first.iter().map(|flaw| format!("  {}: line {}: {}", flaw.file, flaw.line, flaw.reason))
}

fn impossible(policy: &PolicyReport<'_>) -> String {
    let most = match policy.policy {
        Limits::Policy(limiter) => grouped(limiter.policy().burst()),
        Limits::Tiers { .. } => "the key's burst".into(),
    };
    let requests = counted(policy.requests_impossible, "request");
    format!("`{}` can never admit {requests} with a cost above {most}", policy.policy)
}

fn evictions(policy: &PolicyReport<'_>) -> String {
    format!(
        "`{}` had {} from a full table, so it forgot debts and refused too little; {}",
        policy.policy,
        counted(policy.early_evictions, "early eviction"),
        more_room(policy)
    )
}

fn more_room(policy: &PolicyReport<'_>) -> String {
    match policy.policy {
        Limits::Tiers { .. } => "raise `max_keys` in the file".into(),
        _ if policy.max_keys_needed > policy.max_keys => {
            format!("pass --max-keys {} or more", policy.max_keys_needed)
        }
        Limits::Policy(limiter) if limiter.policy().algorithm() == Algorithm::SlidingLog => {
            "raise --max-keys, which also gives the log 16 entries for each key".into()
        }
        Limits::Policy(_) => "raise --max-keys".into(),
    }
}
