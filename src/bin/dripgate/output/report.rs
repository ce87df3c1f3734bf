//! The results of a replay. The serialized fields are `--json`: add to them, and never change one.

use std::cmp::Reverse;

use dripgate::Stats;
use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::clients::{ClientId, Clients, PerClient};
use crate::escape;
use crate::input::{Flawed, Flaws, SECOND};
use crate::replay::{Limits, Replay, Trial};

#[derive(Serialize)]
pub struct Report<'a> {
    pub requests: u64,
    pub clients: u64,
    #[serde(serialize_with = "as_text")]
    pub first_time: Timestamp,
    #[serde(serialize_with = "as_text")]
    pub last_time: Timestamp,
    pub skipped: &'a Flawed,
    pub late: &'a Flawed,
    pub timeline: Timeline,
    pub policies: Vec<PolicyReport<'a>>,
    #[serde(skip)]
    pub flaws: &'a Flaws,
}

#[derive(Serialize)]
pub struct Timeline {
    #[serde(serialize_with = "as_text")]
    pub start: Timestamp,
    pub interval_seconds: u64,
    pub requests: Vec<u64>,
}

#[derive(Serialize)]
pub struct PolicyReport<'a> {
    #[serde(serialize_with = "as_text")]
    pub policy: &'a Limits,
    pub requests_allowed: u64,
    pub requests_refused: u64,
    pub requests_impossible: u64,
    pub clients_refused: u64,
    pub max_keys: u64,
    pub max_keys_needed: u64,
    pub early_evictions: u64,
    pub delay: Option<Delay>,
    pub most_refused: Vec<RefusedClient>,
    pub refused_over_time: Vec<u64>,
    /// Requests that a full table refused, and blocks that one did not keep.
    #[serde(skip)]
    pub out_of_room: u64,
    #[serde(skip)]
    pub refusals: &'a PerClient,
}

#[derive(Serialize)]
pub struct Delay {
    pub requests_delayed: u64,
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
}

#[derive(Serialize)]
pub struct RefusedClient {
    pub key: String,
    pub requests: u64,
    pub requests_refused: u64,
    #[serde(skip)]
    pub id: ClientId,
}

impl<'a> Report<'a> {
    pub fn new(replay: &'a Replay, clients: &Clients, flaws: &'a Flaws, top: usize) -> Self {
        let intervals = &replay.timeline.intervals;
        let requests = intervals.iter().map(|interval| interval.requests).sum();
        let policy = |(index, trial): (usize, &'a Trial)| {
            let refused_over_time: Vec<_> =
                intervals.iter().map(|interval| interval.refused[index]).collect();
            let requests_refused = refused_over_time.iter().sum();
            let stats = trial.limits.stats();
            let total = |figure: fn(&Stats) -> u64| stats.iter().map(figure).sum();
            PolicyReport {
                policy: &trial.limits,
                requests_allowed: requests - requests_refused,
                requests_refused,
                requests_impossible: trial.impossible,
                clients_refused: trial.refusals.nonzero().count() as u64,
                max_keys: total(|table| table.capacity as u64),
                // No limiter can be built with less than 1.
                max_keys_needed: trial.debtors.peak().max(1) as u64,
                early_evictions: total(|table| table.early_evictions),
                out_of_room: total(|table| table.table_full_refusals + table.blocks_refused),
                delay: trial.delays.as_ref().map(|delays| Delay {
                    requests_delayed: delays.delayed(),
                    p50_ns: delays.percentile(50),
                    p90_ns: delays.percentile(90),
                    p99_ns: delays.percentile(99),
                    max_ns: delays.percentile(100),
                }),
                most_refused: most_refused(&trial.refusals, &replay.requests, clients, top),
                refused_over_time,
                refusals: &trial.refusals,
            }
        };
        Self {
            requests,
            clients: clients.len() as u64,
            first_time: timestamp(replay.first_time),
            last_time: timestamp(replay.last_time),
            skipped: &flaws.skipped,
            late: &flaws.late,
            timeline: Timeline {
                start: timestamp(replay.timeline.start * SECOND),
                interval_seconds: replay.timeline.width,
                requests: intervals.iter().map(|interval| interval.requests).collect(),
            },
            policies: replay.trials.iter().enumerate().map(policy).collect(),
            flaws,
        }
    }
}

fn most_refused(
    refusals: &PerClient,
    requests: &PerClient,
    clients: &Clients,
    top: usize,
) -> Vec<RefusedClient> {
    let order = |&id: &ClientId| (Reverse(refusals.get(id)), clients.key(id));
    let mut ids: Vec<_> = refusals.nonzero().collect();
    if top < ids.len() {
        ids.select_nth_unstable_by_key(top, order);
        ids.truncate(top);
    }
    ids.sort_unstable_by_key(order);
    let client = |id| RefusedClient {
        key: escape::as_text(clients.key(id)).into(),
        requests: requests.get(id),
        requests_refused: refusals.get(id),
        id,
    };
    ids.into_iter().map(client).collect()
}

fn timestamp(nanos: u64) -> Timestamp {
    Timestamp::from_nanosecond(nanos.into()).expect("a u64 of nanoseconds ends in the year 2554")
}

fn as_text<S: Serializer>(value: &impl std::fmt::Display, json: S) -> Result<S::Ok, S::Error> {
    json.collect_str(value)
}

pub fn json(report: &Report<'_>) -> String {
    let plain = serde_json::to_string_pretty(report).expect("a report has only text for keys");
    escape::for_json(&plain)
}
