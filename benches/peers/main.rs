//! dripgate against other limiters, interleaved in one process. It prints Markdown tables.
//!
//! `cargo bench -p dripgate-benches --bench peers -- [--all] [ROW...] [--chart FILE]` runs the rows
//! whose names begin with a `ROW`, or else the README's. `--all` adds the other limiters, rows and
//! thread counts. `DRIPGATE_TRACE` names a CSV file whose `key` column becomes one more workload.

mod algorithms;
mod chart;
mod contenders;
mod host;
mod latency;
mod memory;
mod race;
mod throughput;
mod workloads;

use std::error::Error;
use std::io::IsTerminal;

/// The rows that the user asked for.
#[derive(Default)]
struct Filter {
    rows: Vec<String>,
    wants_all: bool,
}

impl Filter {
    fn wants(&self, row: &str, is_headline: bool) -> bool {
        // `uniform-1m/1` must not also pick `uniform-1m/16`.
        let picks = |wanted: &String| match wanted.ends_with(|c: char| c.is_ascii_digit()) {
            true => row == wanted,
            false => row.starts_with(wanted),
        };
        if self.rows.is_empty() {
            is_headline || self.wants_all
        } else {
            self.rows.iter().any(picks)
        }
    }

    /// Of these, which begin with dripgate and the baseline, the limiters to run.
    fn contenders<'a>(&self, names: &'a [&'static str]) -> &'a [&'static str] {
        if self.wants_all { names } else { &names[..2] }
    }
}

/// Shows what is running, on a line that the next result overwrites.
fn progress(status: std::fmt::Arguments<'_>) {
    if std::io::stderr().is_terminal() {
        eprint!("\x1b[2K{status}\r");
    }
}

/// Prints a Markdown table a row at a time, so that a long run shows its results as they come.
struct Table(Option<(String, Vec<String>)>);

impl Table {
    fn new(title: &str, columns: impl IntoIterator<Item = impl ToString>) -> Self {
        Self(Some((title.into(), columns.into_iter().map(|name| name.to_string()).collect())))
    }

    fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        progress(format_args!(""));
        if let Some((title, columns)) = self.0.take() {
            println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
        }
        println!("| {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
    }

    fn is_empty(&self) -> bool {
        self.0.is_some()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let (mut filter, mut chart_path) = (Filter::default(), None);
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--bench" => {}
            "--all" => filter.wants_all = true,
            "--chart" => chart_path = Some(arguments.next().ok_or("--chart needs a file name")?),
            memory::CHILD_FLAG => return memory::measure(&arguments.next().unwrap_or_default()),
            flag if flag.starts_with('-') => return Err(format!("there is no flag {flag}").into()),
            _ => filter.rows.push(argument),
        }
    }

    let rows = throughput::run(&filter)?;
    let others = [
        latency::cold(&filter),
        latency::growing(&filter),
        latency::contended(&filter),
        algorithms::run(&filter),
        memory::run(&filter)?,
    ];
    if rows.is_empty() && !others.contains(&true) {
        let hint =
            "try `uniform-1k/2`, `one-key`, `algorithms`, `cold`, `slowest`, `latency` or `memory`";
        return Err(format!("no row begins with {:?}; {hint}", filter.rows).into());
    }
    if let Some(path) = chart_path {
        std::fs::write(&path, chart::draw(&rows))
            .map_err(|error| format!("cannot write {path}: {error}"))?;
    }
    Ok(())
}
