//! The time of single calls, with more threads than cores.

use hdrhistogram::Histogram;

use crate::contenders::{EXACT, PINGORA};
use crate::race::{interleaved, median, together};
use crate::workloads::Workload;
use crate::{Filter, Table, progress};

const ROUNDS: usize = 5;
/// Enough that each of 64 threads outlasts its time slice.
const RUNS_JOINED: usize = 4;
const PERCENTILES: [f64; 4] = [50.0, 99.0, 99.9, 99.99];
const WORKLOADS: [&str; 3] = ["one-key", "uniform-1k", "zipf-1m"];

/// False if the filter left nothing to run.
pub fn run(filter: &Filter) -> bool {
    let names: Vec<_> = EXACT.into_iter().chain([PINGORA]).collect();
    let title = format!("Nanoseconds at p50 / p99 / p99.9 / p99.99, median of {ROUNDS} runs");
    let mut table = Table::new(&title, ["workload/threads"].iter().chain(&names));
    let clock = quanta::Clock::new();
    let workloads = Workload::all().into_iter().filter(|each| WORKLOADS.contains(&each.name));
    for (workload, threads) in workloads.flat_map(|workload| [(workload, 8), (workload, 64)]) {
        let name = format!("{}/{threads}", workload.name);
        if !filter.wants(&format!("latency/{name}")) {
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
