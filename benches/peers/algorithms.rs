//! Each algorithm against the token bucket, and against rate-net's version of it.

use std::sync::Mutex;
use std::time::Duration;

use dripgate::Limiter;

use crate::contenders::{Calls, Contender, DRIPGATE, RATE_NET};
use crate::race::{interleaved, median, pace, ratio};
use crate::workloads::{CALLS, Draw, Workload};
use crate::{Filter, Table, progress};

const ROUNDS: usize = 21;
/// Each admits every call. A log keeps all that it admits, so its period is short.
const POLICIES: [&str; 7] = [
    "token-bucket 100000/s",
    "gcra 100000/s",
    "leaky-bucket 1000000000/s",
    "fixed-window 100000/s",
    "fixed-window 100000/s from-first",
    "sliding-counter 100000/s",
    "sliding-log 1000/ms",
];

/// Supplies the time itself, moving it on by about what a call takes.
fn without_clock(limiter: Limiter<u64>) -> Box<dyn Contender<u64>> {
    let time = Mutex::new(limiter.now());
    Box::new(move |keys: &[u64]| {
        let mut time = time.lock().expect("no panic");
        let check = |key: &&u64| {
            *time += Duration::from_nanos(20);
            limiter.check_at(key, 1, *time).is_allowed()
        };
        keys.iter().filter(check).count()
    })
}

/// False if the filter left nothing to run.
pub fn run(filter: &Filter) -> bool {
    if !filter.wants("algorithms", false) {
        return false;
    }
    let workload =
        Workload::new("algorithms", 1_000, Draw::Uniform, Calls::Keyed).sized_for(100_000);
    let ways = |policy| {
        let setup = workload.under(policy).setup;
        [setup.build::<u64>(DRIPGATE), without_clock(setup.limiter()), setup.build(RATE_NET)]
    };
    let contenders: Vec<_> = POLICIES.into_iter().flat_map(ways).collect();
    let keys = workload.sequence(0);
    let runs = interleaved(contenders.len(), ROUNDS, |index, round| {
        progress(format_args!("algorithms: run {} of {ROUNDS}", round + 1));
        let (pace, admitted) = pace(&*contenders[index], &keys, 1);
        workload.verify(POLICIES[index / 3], admitted, CALLS);
        1e3 / pace
    });

    let nanos = |index: usize| format!("{:.1}", median(runs[index].iter().copied()));
    let mut table = Table::new(
        &format!("Nanoseconds per check, one thread over 1,000 keys, median of {ROUNDS} runs"),
        ["policy", "dripgate", "rate-net", "times faster", "without the clock", "÷ token bucket"],
    );
    for (policy, first) in POLICIES.iter().zip((0..).step_by(3)) {
        table.row([
            format!("`{policy}`"),
            nanos(first),
            nanos(first + 2),
            format!("**{:.2}**", ratio(&runs[first + 2], &runs[first])),
            nanos(first + 1),
            format!("{:.2}", ratio(&runs[first + 1], &runs[1])),
        ]);
    }
    true
}
