//! Noticing when a virtual machine's host keeps its cores from running.
//!
//! Threads then take turns and seldom contend, so the run does not measure what its row says.

use std::time::{Duration, Instant};

use crate::race::cores;

/// The share of a run's processor time that the host may take.
const TOLERATED: f64 = 0.05;
/// How long one row may spend on runs that it throws away.
const PATIENCE: Duration = Duration::from_secs(2);
pub const MARK: &str = "†";
pub const FOOTNOTE: &str = "The host took over 5% of the processor time in some runs of this row.";

/// Linux's count of the time taken from all cores, and zero elsewhere.
fn stolen() -> Duration {
    let stat = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    let hundredths = stat.split_whitespace().nth(8).and_then(|field| field.parse().ok());
    Duration::from_millis(10 * hundredths.unwrap_or(0))
}

/// The result of `run`, and whether the host left its threads their cores.
pub fn watched<R>(threads: usize, run: impl FnOnce() -> R) -> (R, bool) {
    let (before, start) = (stolen(), Instant::now());
    let result = run();
    let allowance = start.elapsed().mul_f64(TOLERATED * threads.min(cores()) as f64);
    (result, stolen().saturating_sub(before) <= allowance)
}

/// One row's account of disturbed runs.
pub struct Repeats {
    patience: Duration,
    pub kept_a_disturbed_run: bool,
}

impl Repeats {
    pub fn allowed() -> Self {
        Self { patience: PATIENCE, kept_a_disturbed_run: false }
    }

    pub fn none() -> Self {
        Self { patience: Duration::ZERO, ..Self::allowed() }
    }

    /// The first [`watched`] result that was not disturbed, or the last once patience runs out.
    pub fn until_undisturbed<R>(&mut self, mut run: impl FnMut() -> (R, bool)) -> R {
        loop {
            let start = Instant::now();
            let (result, undisturbed) = run();
            if undisturbed || self.patience.is_zero() {
                self.kept_a_disturbed_run |= !undisturbed;
                return result;
            }
            self.patience = self.patience.saturating_sub(start.elapsed());
        }
    }
}
