//! What the clients do and when, drawn from any source of choices: a seeded generator or a fuzzer.

use dripgate::Policy;

pub const KEYS: u64 = 4;
pub const ALGORITHMS: u64 = 7;

/// Spans are in ticks of the simulation's clock.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Check,
    /// Settles at this many quarters of the cost.
    Acquire {
        hold: u64,
        quarters: u64,
    },
    Wait {
        timeout: u64,
        within: Option<u64>,
        /// Whether it is dropped in place of the first poll that it is woken for.
        is_fickle: bool,
    },
    /// Sleeps alone until its turn, or cancels at the timeout.
    Reserve {
        timeout: u64,
    },
    /// Joins a leaky bucket's queue together with a quota, and waits.
    Group {
        timeout: u64,
    },
    Lease {
        block: u64,
        hold: u64,
    },
    Block {
        length: u64,
    },
    Unblock,
    Reset,
    Credit,
    /// Enough new keys call that the table soon has to grow.
    Crowd,
    ChangeTier,
    /// For one key.
    ChangePlan(Policy),
    /// For every key, as is the next.
    SetPolicy(Policy),
    ReplacePolicy(Policy),
}

/// Where a key's policy comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Limiter,
    Tiers,
    Call,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub tick: u64,
    pub key: u64,
    pub cost: u64,
    pub op: Op,
}

#[derive(Clone, Debug)]
pub struct Script {
    pub policy: Policy,
    pub source: Source,
    /// The length of the block that a refusal starts, or 0.
    pub penalty: u64,
    pub steps: Vec<Step>,
}

/// Gives a number below its argument.
pub struct Choices<F>(pub F);

impl<F: FnMut(u64) -> u64> Choices<F> {
    fn among<T: Copy>(&mut self, options: &[T]) -> T {
        options[(self.0)(options.len() as u64) as usize]
    }

    /// A token is a whole number of ticks at each of these rates.
    fn policy(&mut self, algorithm: u64) -> Policy {
        let (count, burst) = (self.among(&[2, 4, 5, 10, 20]), self.among(&[1, 2, 5, 10]));
        let text = match algorithm {
            0 => format!("token-bucket {count}/s burst {burst}"),
            1 => format!("gcra {count}/s burst {burst}"),
            2 => format!("leaky-bucket {count}/s queue {}", 2 * burst),
            3 => format!("fixed-window {count}/s"),
            4 => format!("fixed-window {count}/s from-first"),
            5 => format!("sliding-counter {count}/s"),
            _ => format!("sliding-log {count}/s"),
        };
        text.parse().unwrap()
    }

    pub fn script(&mut self, algorithm: u64, length: usize) -> Script {
        let first = self.policy(algorithm);
        // Leaving kinds of call out of a whole script lets the others be judged more strictly.
        let [checks, reserves, changes, blocks] = [(); 4].map(|()| self.among(&[false, true]));
        let source = self.among(&[Source::Limiter, Source::Tiers, Source::Call]);
        let penalty = if blocks { self.among(&[0, 0, 3, 30]) } else { 0 };
        let (mut policy, mut tick, mut steps) = (first, 0, Vec::new());
        for _ in 0..length {
            tick += self.among(&[0, 0, 0, 0, 1, 1, 2, 7]);
            let most = policy.burst();
            let mut cost = self.among(&[1, 1, 1, 2, 3, most]).min(most);
            let span = self.among(&[0, 1, 2, 5, 12, 20, 40, 100]);
            let op = match (self.0)(44) {
                0..5 if checks => Op::Check,
                0..10 => Op::Acquire { hold: span, quarters: self.among(&[0, 0, 1, 2, 4]) },
                10..16 if reserves => Op::Reserve { timeout: span },
                16..20 => Op::Group { timeout: span },
                20 | 21 => Op::Lease { block: self.among(&[2, 50]), hold: span },
                22 if changes && source == Source::Tiers => {
                    self.among(&[Op::Reset, Op::ChangeTier])
                }
                22 if changes => Op::Reset,
                23 | 32 if changes => {
                    policy = self.policy(algorithm);
                    match (source, (self.0)(3)) {
                        (Source::Limiter, 0) => Op::ReplacePolicy(policy),
                        (Source::Tiers, 0) | (Source::Call, _) => Op::ChangePlan(policy),
                        _ => Op::SetPolicy(policy),
                    }
                }
                34 => self.among(&[Op::Crowd, Op::Credit]),
                24 => {
                    cost = 1_000_000;
                    Op::Wait { timeout: span, within: None, is_fickle: false }
                }
                25..29 => Op::Wait { timeout: 200, within: Some(span), is_fickle: false },
                29 | 30 if blocks => Op::Block { length: span },
                31 if blocks => Op::Unblock,
                draw => Op::Wait { timeout: span, within: None, is_fickle: draw > 41 },
            };
            steps.push(Step { tick, key: (self.0)(KEYS), cost, op });
        }
        Script { policy: first, source, penalty, steps }
    }
}
