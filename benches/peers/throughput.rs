//! Checks per second, for each workload at each thread count.

use std::collections::HashSet;
use std::error::Error;

use crate::contenders::{ALL, Calls, Key};
use crate::host::{self, Repeats};
use crate::race::{cores, interleaved, median, pace, ratio};
use crate::workloads::{self, CALLS, Draw, MILLION, Workload};
use crate::{Filter, Table, progress};

pub struct Row {
    pub workload: &'static str,
    pub threads: usize,
    /// dripgate's pace over the baseline's.
    pub lead: f64,
}

struct Sweep<'a> {
    filter: &'a Filter,
    table: Table,
    rows: Vec<Row>,
    needs_footnote: bool,
}

pub fn run(filter: &Filter) -> Result<Vec<Row>, Box<dyn Error>> {
    let trace = workloads::trace()?;
    let columns = ["workload/threads", "dripgate ÷ governor + ahash"]
        .into_iter()
        .chain(filter.contenders(&ALL).iter().copied());
    let table = Table::new("Million checks per second, the median run", columns);
    let mut sweep = Sweep { filter, table, rows: Vec::new(), needs_footnote: false };

    for workload in Workload::all() {
        sweep.run(workload, || workload.known(), |run| workload.sequence(run));
    }
    let strings = Workload::new("strings-1m", MILLION, Draw::Uniform, Calls::Keyed).tight();
    let spell = |keys: Vec<u64>| keys.into_iter().map(workloads::spelled).collect();
    sweep.run(strings, || spell(strings.known()), |run| spell(strings.sequence(run)));
    if let Some(keys) = trace {
        let different = keys.iter().collect::<HashSet<_>>().len();
        let workload = Workload::new("trace", different, Draw::Uniform, Calls::Keyed);
        let repeated = |_| keys.iter().cycle().take(CALLS).cloned().collect();
        sweep.run(workload, || keys.clone(), repeated);
    }
    if sweep.needs_footnote {
        println!("\n{} {}", host::MARK, host::FOOTNOTE);
    }
    Ok(sweep.rows)
}

/// Powers of two up to the cores, the cores, and four times as many.
fn thread_counts() -> impl Iterator<Item = usize> {
    (0..).map(|power| 1 << power).take_while(|&count| count < cores()).chain([cores(), 4 * cores()])
}

impl Sweep<'_> {
    fn run<K: Key>(
        &mut self,
        workload: Workload,
        known: impl Fn() -> Vec<K>,
        sequence: impl Fn(usize) -> Vec<K>,
    ) {
        for threads in thread_counts() {
            let name = format!("{}/{threads}", workload.name);
            let is_headline = workload.is_headline && (threads == 1 || threads == cores());
            if !self.filter.wants(&name, is_headline) {
                continue;
            }
            progress(format_args!("{name}: filling"));
            let known = known();
            let prepared = |contender| {
                let contender = workload.setup.build::<K>(contender);
                known.chunks(CALLS).for_each(|keys| _ = contender.run(keys));
                contender
            };
            let (wanted, rounds) = (self.filter.contenders(&ALL), workload.rounds());
            let names: Vec<_> =
                wanted.iter().copied().filter(|name| workload.setup.suits(name)).collect();
            let mut contenders: Vec<_> = names.iter().map(|name| prepared(*name)).collect();
            let mut keys = (0, sequence(0));
            let mut repeats = match workload.draw {
                // Its keys would not be new a second time.
                Draw::Flood => Repeats::none(),
                _ => Repeats::allowed(),
            };
            let runs = interleaved(names.len(), rounds, |index, round| {
                progress(format_args!("{name}: run {} of {rounds}", round + 1));
                if keys.0 != round {
                    keys = (round, sequence(round));
                }
                repeats.until_undisturbed(|| {
                    // A small table's pace depends on its seed and address, so each run has its own.
                    if workload.draw == Draw::Filling || workload.setup.keys < MILLION {
                        contenders[index] = prepared(names[index]);
                    }
                    host::watched(threads, || {
                        let (pace, admitted) = pace(&*contenders[index], &keys.1, threads);
                        workload.verify(names[index], admitted, keys.1.len());
                        pace
                    })
                })
            });

            let lead = ratio(&runs[0], &runs[1]);
            let pace_of = |name| {
                names.iter().position(|it| *it == name).map(|index| median(runs[index].clone()))
            };
            let paces = wanted.iter().map(|name| pace_of(*name));
            let mark = if repeats.kept_a_disturbed_run { host::MARK } else { "" };
            self.needs_footnote |= repeats.kept_a_disturbed_run;
            let cells = [name, format!("**{lead:.2}**{mark}")];
            self.table.row(
                cells.into_iter().chain(
                    paces.map(|pace| pace.map_or(String::new(), |pace| format!("{pace:.1}"))),
                ),
            );
            self.rows.push(Row { workload: workload.name, threads, lead });
        }
    }
}
