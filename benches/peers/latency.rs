//! The time of single calls: with cold caches, while a table grows, and with more threads than cores.

use std::hint::black_box;
use std::time::Instant;

use hdrhistogram::Histogram;

use crate::contenders::{ALL, Calls, EXACT, PINGORA, idle};
use crate::race::{interleaved, median, together};
use crate::workloads::{Draw, Workload};
use crate::{Filter, Table, progress};

const ROUNDS: usize = 5;
/// Enough that each of 64 threads outlasts its time slice.
const RUNS_JOINED: usize = 4;
const PERCENTILES: [f64; 4] = [50.0, 99.0, 99.9, 99.99];
const WORKLOADS: [&str; 3] = ["one-key", "uniform-1k", "zipf-1m"];

/// What a server does between two checks is stood in for by reading this much: twice a core's cache.
const SWEPT_BYTES: usize = 2 << 20;
const COLD_CALLS: usize = 4_000;

/// What one check adds to a request that finds the caches cold. False if it was not wanted.
pub fn cold(filter: &Filter) -> bool {
    let names = filter.contenders(&EXACT);
    let title = "Nanoseconds that a check adds with cold caches, at p50 / p99";
    let mut table = Table::new(title, ["workload"].iter().chain(names));
    let swept = vec![1u8; SWEPT_BYTES];
    for (name, keys) in [("cold-1k", 1_000), ("cold-100k", 100_000)] {
        if !filter.wants(name, true) {
            continue;
        }
        progress(format_args!("{name}"));
        let workload = Workload::new(name, keys, Draw::Uniform, Calls::Keyed);
        let built = names.iter().map(|name| workload.setup.build(name));
        let (contenders, keys): (Vec<_>, _) =
            (built.chain([idle()]).collect(), workload.sequence(0));
        contenders.iter().for_each(|contender| _ = contender.run(&workload.known()));
        let mut runs = interleaved(contenders.len(), COLD_CALLS, |index, call| {
            black_box(black_box(&swept).iter().step_by(64).fold(0, |all, byte| all ^ byte));
            // The key and the system's clock are warm. Unlike the bare counter, it waits for loads.
            let (key, _) = black_box(([keys[call]], Instant::now()));
            let start = Instant::now();
            let admitted = contenders[index].run(&key);
            let nanos = start.elapsed().as_nanos();
            assert_eq!(admitted, 1);
            nanos
        });
        runs.iter_mut().for_each(|times| times.sort_unstable());
        let timing = runs.pop().map_or(0, |idle| idle[COLD_CALLS / 2]);
        let cell = |times: &Vec<u128>| {
            let added = |percent: usize| times[COLD_CALLS * percent / 100].saturating_sub(timing);
            format!("{} / {}", added(50), added(99))
        };
        table.row([name.into()].into_iter().chain(runs.iter().map(cell)));
    }
    !table.is_empty()
}

/// The slowest calls while a limiter grows from nothing. False if they were not wanted.
pub fn growing(filter: &Filter) -> bool {
    if !filter.wants("slowest", true) {
        return false;
    }
    let (workload, clock) = (Workload::growing(), quanta::Clock::new());
    let wanted = filter.contenders(&ALL).iter().copied();
    let names: Vec<_> = wanted.filter(|name| workload.setup.suits(name)).collect();
    let keys = workload.sequence(0);
    let runs = interleaved(names.len(), workload.rounds(), |index, round| {
        progress(format_args!("slowest: run {} of {}", round + 1, workload.rounds()));
        let mut times = histogram();
        let admitted = workload.setup.build(names[index]).run_timed(&keys, &clock, &mut times);
        workload.verify(names[index], admitted, keys.len());
        [times.value_at_percentile(99.99), times.max()].map(|nanos| nanos as f64 / 1e3)
    });
    let cell = |runs: &Vec<[f64; 2]>| {
        let [tail, slowest] = [0, 1].map(|column| median(runs.iter().map(|run| run[column])));
        format!("{tail:.1} / {slowest:.0}")
    };
    let title = "Microseconds at p99.99 / in the slowest call, the median run";
    Table::new(title, ["workload"].iter().chain(&names))
        .row([workload.name.into()].into_iter().chain(runs.iter().map(cell)));
    true
}

/// With more threads than cores. False if the filter left nothing to run.
pub fn contended(filter: &Filter) -> bool {
    let names: Vec<_> = EXACT.into_iter().chain([PINGORA]).collect();
    let names = filter.contenders(&names);
    let title = format!("Nanoseconds at p50 / p99 / p99.9 / p99.99, median of {ROUNDS} runs");
    let mut table = Table::new(&title, ["workload/threads"].iter().chain(names));
    let clock = quanta::Clock::new();
    let workloads = Workload::all().into_iter().filter(|each| WORKLOADS.contains(&each.name));
    for (workload, threads) in workloads.flat_map(|workload| [(workload, 8), (workload, 64)]) {
        let name = format!("{}/{threads}", workload.name);
        if !filter.wants(&format!("latency/{name}"), false) {
            continue;
        }
        let keys: Vec<_> = (0..RUNS_JOINED).flat_map(|run| workload.sequence(run)).collect();
        let contenders: Vec<_> = names.iter().map(|name| workload.setup.build(name)).collect();
        contenders.iter().for_each(|contender| _ = contender.run(&workload.known()));

        let runs = interleaved(names.len(), ROUNDS, |index, round| {
            progress(format_args!("latency/{name}: run {} of {ROUNDS}", round + 1));
            let threads = together(&keys, threads, |share| {
                let mut times = histogram();
                let admitted = contenders[index].run_timed(share, &clock, &mut times);
                workload.verify(names[index], admitted, share.len());
                times
            });
            let all = threads.iter().fold(histogram(), |all, times| all + times);
            PERCENTILES.map(|percentile| all.value_at_percentile(percentile) as f64)
        });
        let cell = |runs: &Vec<[f64; 4]>| {
            let medians = [0, 1, 2, 3].map(|column| median(runs.iter().map(|run| run[column])));
            medians.map(|nanos| nanos.to_string()).join(" / ")
        };
        table.row([name].into_iter().chain(runs.iter().map(cell)));
    }
    !table.is_empty()
}

/// Up to a minute, to two digits.
pub fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(60_000_000_000, 2).expect("valid bounds")
}
