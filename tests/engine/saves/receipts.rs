//! Calls that are settled after their key has changed plan, and the restarts that follow. The clock
//! stands still and no limit is reached, so each shape must show the sum of its own calls.

use std::collections::HashMap;

use dripgate::{Saveable, Tier, TieredLimiter, Tiers};

use super::{START, clock_at, saved};
use crate::rig::{KEY, policy};
use Step::*;

const TIERS: [(&str, &str); 5] = [
    ("free", "9000/month"),
    ("pro", "9001/month"),
    ("bucket", "9000/30d"),
    ("faster", "9001/30d"),
    ("log", "sliding-log 9000/d"),
];
const OWN_MONTH: &str = "9002/month";
const OWN_BUCKET: &str = "9002/30d";

#[derive(Clone, Copy, Debug)]
enum Step {
    Acquire(u64),
    /// The oldest open receipt.
    Settle(u64),
    Move(&'static str),
    Restart(&'static str),
}

/// `plan` is a tier's name, or a policy of the key's own.
fn tiers(plan: &str) -> Tiers<String> {
    let tier = |text| Tier::new(policy(text)).max_keys(2).max_log_entries(1_000);
    let mut tiers = Tiers::new("free", tier(TIERS[0].1));
    TIERS.iter().for_each(|(name, text)| _ = tiers.set_tier(*name, tier(text)));
    match plan.parse() {
        Ok(own) => tiers.assign_policy(KEY, own),
        Err(_) => tiers.assign(KEY, plan),
    };
    tiers
}

fn assert_each_call_counts_once(steps: &[Step]) {
    let start = |plan| {
        let builder = TieredLimiter::<str>::builder(tiers(plan)).clock(clock_at(START));
        builder.saveable("example").build().unwrap()
    };
    let (mut limiter, mut open, mut due) = (start("free"), Vec::new(), HashMap::new());
    for (index, step) in steps.iter().enumerate() {
        let shape = limiter.policy(KEY).algorithm();
        match *step {
            Acquire(cost) => {
                open.push((limiter.acquire(KEY, cost).unwrap(), cost, shape));
                *due.entry(shape).or_insert(0) += cost;
            }
            Settle(actual) => {
                let (receipt, estimate, shape) = open.remove(0);
                receipt.settle(actual);
                due.insert(shape, due[&shape] + actual - estimate);
            }
            Move(plan) => limiter.set_tiers(tiers(plan)).unwrap(),
            Restart(plan) => {
                let bytes = saved(&limiter);
                limiter = start(plan);
                limiter.restore(&bytes[..]).unwrap();
            }
        }
        let due = due.get(&limiter.policy(KEY).algorithm()).copied().unwrap_or(0);
        assert_eq!(limiter.peek(KEY).used(), due, "{:?}", &steps[..=index]);
    }
}

#[test]
fn a_restart_does_not_bring_back_what_was_refunded() {
    let steps = [Move(OWN_MONTH), Acquire(80), Move("pro"), Settle(10), Restart("free")];
    assert_each_call_counts_once(&steps);
}

#[test]
fn one_receipts_refund_hides_neither_anothers_charge_nor_its_refund() {
    let two_open = |first, second| [Move(first), Acquire(40), Move(second), Acquire(20)];
    let charge = [Move("pro"), Settle(0), Settle(40)];
    assert_each_call_counts_once(&[&two_open(OWN_BUCKET, "log")[..], &charge].concat());
    let refund = [Move(OWN_MONTH), Move("bucket"), Settle(10), Settle(0)];
    assert_each_call_counts_once(&[&two_open("free", "pro")[..], &refund].concat());
}

#[test]
fn calls_count_once_through_any_moves_and_restarts() {
    let plans = [&TIERS.map(|(name, _)| name)[..], &[OWN_MONTH, OWN_BUCKET]].concat();
    for seed in 0..200 {
        let (mut random, mut steps) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..3 {
            steps.push(Acquire(random.u64(1..5) * 20));
            steps.extend((0..random.u8(..5)).map(|_| Move(plans[random.usize(..plans.len())])));
            steps.push(Settle(random.u64(..5) * 20));
            for _ in 0..random.u8(..3) {
                let plan = plans[random.usize(..plans.len())];
                steps.push(if random.bool() { Move(plan) } else { Restart(plan) });
            }
        }
        assert_each_call_counts_once(&steps);
    }
}
