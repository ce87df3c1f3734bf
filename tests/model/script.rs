//! Sequences of operations, drawn from any source of choices: a seeded generator or a fuzzer.

use std::time::Duration;

use dripgate::Policy;

pub const KEYS: u64 = 3;
const SECOND: u64 = 1_000_000_000;
const YEAR: u64 = 365 * 86_400 * SECOND;

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Check(u64),
    Peek(u64),
    TakeUpTo(u64),
    Charge(u64),
    Acquire(u64),
    Reserve(u64),
    /// Settles one of the open receipts, picked modulo their number, at this many quarters of its
    /// cost.
    Settle {
        pick: usize,
        quarters: u64,
    },
    Reset,
    SetPolicy(Policy),
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// Nanoseconds since the Unix epoch.
    pub time: u64,
    pub key: u64,
    pub op: Op,
}

#[derive(Debug)]
pub struct Script {
    pub policy: Policy,
    /// When the limiter is built.
    pub start: u64,
    /// A multiple of every period in the script.
    pub denominator: u64,
    pub steps: Vec<Step>,
}

/// Gives a number below its argument.
pub struct Choices<F>(pub F);

impl<F: FnMut(u64) -> u64> Choices<F> {
    fn below(&mut self, bound: u64) -> u64 {
        (self.0)(bound.max(1))
    }

    fn among<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len() as u64) as usize]
    }

    /// From 1 to `most`, with every order of magnitude about as likely.
    fn magnitude(&mut self, most: u64) -> u64 {
        let bits = self.below(u64::from(most.max(1).ilog2()) + 1);
        1 + self.below(most >> bits)
    }

    /// `algorithm` is 0 to 6.
    fn policy(&mut self, algorithm: u64, period: u64) -> Policy {
        let length = Duration::from_nanos(period);
        if algorithm > 2 {
            let window = [
                Policy::fixed_window,
                Policy::fixed_window_from_first,
                Policy::sliding_counter,
                Policy::sliding_log,
            ];
            return window[algorithm as usize - 3](self.magnitude(500), length).unwrap();
        }
        let most = self.among(&[20, 1_000, 4 * period]).min(4 * period);
        let count = self.magnitude(most);
        let burst = [count, self.magnitude(8), self.magnitude(4 * count)];
        let burst = self.among(&burst);
        match algorithm {
            0 => Policy::token_bucket(count, length).and_then(|policy| policy.with_burst(burst)),
            1 => Policy::gcra(count, length).and_then(|policy| policy.with_burst(burst)),
            _ => Policy::leaky_bucket(count, length, burst),
        }
        .unwrap()
    }

    /// A script of `length` steps. With `edits`, it also refunds and changes the policy.
    pub fn script(&mut self, length: usize, edits: bool) -> Script {
        let algorithm = self.below(7);
        let period = match (algorithm, self.below(3)) {
            (..3, 0) => self.magnitude(3_600 * SECOND),
            (_, 1) => self.magnitude(100_000) * 1_000_000 + SECOND,
            _ => self.among(&[1, 3, 10, 60, 3_600, 86_400]) * SECOND,
        };
        let first = self.policy(algorithm, period);
        let start = self.among(&[0, 1, 807_256_800 * SECOND + 123_456_789, 56 * YEAR]);
        let mut time = start + self.among(&[0, 0, 999, YEAR / 365, 5 * YEAR + 7, 10 * YEAR]);
        let mut policy = first;
        let mut steps = Vec::new();
        for _ in 0..length {
            let period_now = policy.period().as_nanos() as u64;
            let interval = period_now.div_ceil(policy.count());
            time += match self.below(8) {
                0..3 => 0,
                3 => interval * self.magnitude(3),
                4 => period_now - time % period_now - self.below(2),
                5 => self.magnitude(2 * period_now),
                _ => self.below(2 * interval),
            };
            let cost = match self.below(10) {
                0 => self.among(&[0, policy.burst(), policy.burst() + 1]),
                1..5 => 1,
                _ => self.magnitude(policy.burst()),
            };
            let op = match self.below(if edits { 20 } else { 14 }) {
                0 => Op::Check(self.among(&[u64::MAX, 1 << 63, 1 << 32, cost])),
                1..6 => Op::Check(cost),
                6 => Op::Peek(cost),
                7 => Op::TakeUpTo(self.among(&[cost, u64::MAX])),
                8 => Op::Charge(cost),
                9 | 10 => Op::Reserve(cost),
                11 if self.below(4) == 0 => Op::Reset,
                11..15 => Op::Acquire(cost),
                15..19 => Op::Settle {
                    pick: self.below(8) as usize,
                    quarters: self.among(&[0, 0, 1, 3, 6]),
                },
                _ => {
                    let stretch = if algorithm < 3 { self.among(&[1, 2, 3, 6]) } else { 1 };
                    policy = self.policy(algorithm, period * stretch);
                    Op::SetPolicy(policy)
                }
            };
            steps.push(Step { time, key: self.below(KEYS), op });
        }
        Script { policy: first, start, denominator: 6 * period, steps }
    }
}
