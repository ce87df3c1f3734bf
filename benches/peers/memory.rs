//! Resident memory per key, and under a flood of new keys. Each limiter gets a process of its own,
//! so that none reuses what another has freed.

use std::error::Error;
use std::process::Command;

use crate::contenders::{Calls, EXACT};
use crate::workloads::{Draw, MILLION, Workload};
use crate::{Filter, Table, latency, progress};

pub const CHILD_FLAG: &str = "--memory-of";
const FLOOD: u64 = 20_000_000;
const CHUNK: u64 = 1_000;

/// False if the filter left nothing to run. Only Linux says how much is resident.
pub fn run(filter: &Filter) -> Result<bool, Box<dyn Error>> {
    if !filter.wants("memory", false) || !cfg!(target_os = "linux") {
        return Ok(false);
    }
    let mut table = Table::new(
        "Resident memory of a limiter sized for a million keys",
        ["limiter", "bytes per key", "growth over 20 million new keys", "slowest call meanwhile"],
    );
    for &name in filter.contenders(&EXACT) {
        progress(format_args!("memory: {name}"));
        let child = Command::new(std::env::current_exe()?).args([CHILD_FLAG, name]).output()?;
        if !child.status.success() {
            return Err(String::from_utf8_lossy(&child.stderr).into());
        }
        table.row([name].into_iter().chain(str::from_utf8(&child.stdout)?.lines()).map(Into::into));
    }
    Ok(true)
}

/// Prints one limiter's cells, a line each.
pub fn measure(name: &str) -> Result<(), Box<dyn Error>> {
    let workload = Workload::new("memory", MILLION, Draw::Flood, Calls::Evicting).tight();
    let (clock, mut times) = (quanta::Clock::new(), latency::histogram());
    let mut keys = Vec::new();
    let before = resident_bytes()?;
    let contender = workload.setup.build::<u64>(name);
    let mut feed = |range: std::ops::Range<u64>| {
        times.reset();
        for first in range.step_by(CHUNK as usize) {
            keys.splice(.., first..first + CHUNK);
            workload.verify(name, contender.run_timed(&keys, &clock, &mut times), keys.len());
        }
        resident_bytes()
    };
    let full = feed(0..MILLION as u64)?;
    let flooded = feed(MILLION as u64..MILLION as u64 + FLOOD)?;
    println!("{:.1}", (full - before) / MILLION as f64);
    println!("{:.0} MB", (flooded - full) / 1e6);
    println!("{:.1} ms", times.max() as f64 / 1e6);
    Ok(())
}

fn resident_bytes() -> Result<f64, Box<dyn Error>> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).ok_or("no RssAnon")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}
