//! What is asked of the limiters: a policy and a seeded sequence of keys.

use std::error::Error;

use crate::contenders::{Calls, Setup};

/// Calls in one timed run, shared among its threads.
pub const CALLS: usize = 1_000_000;
pub const MILLION: usize = 1_000_000;
/// The keys that a limiter grows to from nothing.
const GROWN_KEYS: usize = 5 * MILLION;

/// Admits every call, and refills so slowly that every key stays in debt.
const ADMITS: &str = "1/min burst 30000000";
const REFUSES: &str = "1/h burst 1";

#[derive(Clone, Copy, PartialEq)]
pub enum Draw {
    Uniform,
    /// The key of rank `r` comes with odds of about `1/r`.
    Zipf,
    /// No key comes twice, and each run fills a new limiter.
    Filling,
    /// The same, but no limiter is told how many keys there will be.
    Growing,
    /// No key comes twice, and all runs go to one limiter that is already full.
    Flood,
    /// The same, but each key has soon recovered, so that a newcomer takes its slot.
    Churn,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub setup: Setup,
    pub draw: Draw,
    /// Whether a run with no arguments has it.
    pub is_headline: bool,
}

impl Workload {
    pub fn new(name: &'static str, keys: usize, draw: Draw, calls: Calls) -> Self {
        let policy = ADMITS.parse().expect("a valid policy");
        Self { name, setup: Setup { policy, keys, calls, max_keys: None }, draw, is_headline: true }
    }

    pub fn sized_for(mut self, max_keys: usize) -> Self {
        self.setup.max_keys = Some(max_keys);
        self
    }

    /// With no more room in dripgate's table than the keys need.
    pub fn tight(self) -> Self {
        self.sized_for(self.setup.keys)
    }

    pub fn on_request(self) -> Self {
        Self { is_headline: false, ..self }
    }

    pub fn under(mut self, policy: &str) -> Self {
        self.setup.policy = policy.parse().expect("a valid policy");
        self
    }

    /// Every workload with integer keys.
    pub fn all() -> Vec<Self> {
        use {Calls::*, Draw::*};
        vec![
            Self::new("no-key", 1, Uniform, Direct),
            Self::new("one-key", 1, Uniform, Keyed),
            Self::new("refused", 1, Uniform, Keyed).under(REFUSES),
            Self::new("leased", 1, Uniform, Leased).on_request(),
            Self::new("uniform-1k", 1_000, Uniform, Keyed),
            Self::new("tight-1k", 1_000, Uniform, Keyed).tight(),
            Self::new("remaining-1k", 1_000, Uniform, Remaining),
            Self::new("recovered-1k", 1_000, Uniform, Keyed).under("1000000/s"),
            Self::new("blocked-1k", 1_000, Uniform, BesideBlock),
            Self::new("tiers-1k", 1_000, Uniform, Tiered),
            Self::new("under-1k", 1_000, Uniform, Under),
            Self::new("quanta-1k", 1_000, Uniform, QuantaClock),
            Self::new("os-clock-1k", 1_000, Uniform, OsClock),
            Self::new("tight-100k", 100_000, Uniform, Keyed).tight(),
            Self::new("churn", 100_000, Churn, Keyed).tight().under("1000/s"),
            Self::new("zipf-1m", MILLION, Zipf, Keyed).tight().on_request(),
            Self::new("uniform-1m", MILLION, Uniform, Keyed).tight(),
            Self::new("grown-1m", MILLION, Uniform, Keyed),
            Self::new("uniform-10m", 10 * MILLION, Uniform, Keyed).tight().on_request(),
            Self::new("batch-1m", MILLION, Uniform, Batched).tight(),
            Self::new("all-new", MILLION, Filling, Keyed).tight(),
            Self::new("flood", MILLION, Flood, Evicting).tight(),
            Self::growing(),
        ]
    }

    pub fn growing() -> Self {
        Self::new("growing", 0, Draw::Growing, Calls::Keyed)
    }

    pub fn rounds(&self) -> usize {
        if self.draw == Draw::Growing { 3 } else { 9 }
    }

    /// The keys that each limiter meets before any timing.
    pub fn known(&self) -> Vec<u64> {
        let times = match self.draw {
            Draw::Filling => 0,
            // Enough to have used every slot.
            Draw::Churn => 4,
            _ => 1,
        };
        (0..times * self.setup.keys as u64).collect()
    }

    /// The keys of run number `run`.
    pub fn sequence(&self, run: usize) -> Vec<u64> {
        let (mut random, keys) = (fastrand::Rng::with_seed(run as u64), self.setup.keys as u64);
        let draw = |call: usize| match self.draw {
            Draw::Uniform => random.u64(..keys),
            Draw::Zipf => (keys as f64).powf(random.f64()) as u64 - 1,
            Draw::Growing => call as u64,
            Draw::Filling | Draw::Flood | Draw::Churn => 4 * keys + (run * CALLS + call) as u64,
        };
        (0..if self.draw == Draw::Growing { GROWN_KEYS } else { CALLS }).map(draw).collect()
    }

    /// Stops the benchmark if a limiter was timed on another path than the rest.
    pub fn verify(&self, contender: &str, admitted: usize, calls: usize) {
        // Its keys share counters, so under churn it refuses calls that are within their limits.
        if contender == crate::contenders::PINGORA && self.draw == Draw::Churn {
            return;
        }
        let expected = if self.setup.policy.burst() == 1 { 0 } else { calls };
        assert_eq!(admitted, expected, "calls that {contender} admitted in {}", self.name);
    }
}

/// A 32-byte key, like an API token.
pub fn spelled(key: u64) -> String {
    format!("{:032x}", u128::from(key).wrapping_mul(0x2545_F491_4F6C_DD1D_9E37_79B9_7F4A_7C15))
}

/// The keys of the trace that `DRIPGATE_TRACE` names, in order.
pub fn trace() -> Result<Option<Vec<String>>, Box<dyn Error>> {
    let Some(path) = std::env::var_os("DRIPGATE_TRACE") else { return Ok(None) };
    let read = || -> Result<Vec<String>, Box<dyn Error>> {
        let mut rows = csv::Reader::from_path(&path)?;
        let is_key = |name: &str| name.trim().eq_ignore_ascii_case("key");
        let column = rows.headers()?.iter().position(is_key).ok_or("it has no `key` column")?;
        let keys = rows.byte_records().map(|row| Ok(String::from_utf8_lossy(&row?[column]).into()));
        let keys = keys.collect::<Result<Vec<_>, csv::Error>>()?;
        if keys.is_empty() { Err("it has no rows".into()) } else { Ok(keys) }
    };
    let keys = read().map_err(|error| format!("cannot use {}: {error}", path.display()))?;
    Ok(Some(keys))
}
