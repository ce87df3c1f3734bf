//! Limiters that keep their counts in different ways give the same answers to the same calls.

use std::time::Duration;

use dripgate::{Decision, Limiter, ManualClock, Receipt};

use crate::rig::{Rig, policy};

/// Those of a group have one shape, and rates at which a token takes whole seconds.
pub const SHAPES: [&[&str]; 4] = [
    &["10/100s", "20/100s", "10/100s burst 30", "leaky-bucket 10/100s"],
    &["fixed-window 10/100s", "fixed-window 15/100s", "fixed-window 5000/100s"],
    &["fixed-window 10/100s from-first", "fixed-window 5000/100s from-first"],
    &["sliding-counter 10/100s", "sliding-counter 20/100s"],
];

/// Makes the same random calls on both, each call under one of `texts`.
pub fn assert_alike(twins: [&Limiter<str>; 2], clock: &ManualClock, texts: &[&str], seed: u64) {
    let (mut random, key) = (fastrand::Rng::with_seed(seed), &format!("{texts:?} {seed}"));
    let mut open: Vec<[Receipt; 2]> = Vec::new();
    let figures = |it: Decision| {
        let millis = |span: Duration| (span.as_micros() + 500) / 1_000;
        (
            it.outcome(),
            it.limit(),
            it.used(),
            it.retry_after().map(millis),
            millis(it.reset_after()),
        )
    };
    for step in 0..60 {
        let (plan, cost) = (policy(texts[random.usize(..texts.len())]), random.u64(..7));
        let twins = twins.map(|limiter| limiter.under(plan));
        let compare = |[one, other]: [Decision; 2]| {
            assert_eq!(figures(one), figures(other), "{key}, step {step}");
        };
        match random.u8(..20) {
            0..4 => compare(twins.map(|it| it.check_n(key, cost))),
            4 => compare(twins.map(|it| it.charge(key, cost))),
            5..10 => match twins.map(|it| it.acquire(key, cost)) {
                [Ok(one), Ok(other)] => open.push([one, other]),
                both => compare(both.map(|it| it.map_or_else(|no| no, |yes| yes.decision()))),
            },
            10..14 if !open.is_empty() => {
                let receipts = open.swap_remove(random.usize(..open.len()));
                receipts.into_iter().for_each(|receipt| receipt.settle(cost.saturating_sub(3)));
            }
            14 => twins.iter().for_each(|it| it.credit(key, cost)),
            15 if cost < 3 => twins.iter().for_each(|it| it.reset(key)),
            _ => clock.advance(Duration::from_secs(10 * random.u64(..4))),
        }
        compare(twins.map(|it| it.peek_n(key, cost)));
    }
}

#[test]
fn a_limiter_that_has_seen_thousands_of_rates_answers_like_a_new_one() {
    let rig = Rig::tuned("1/s", |builder| builder.max_keys(64)).out_of_ids();
    let new = rig.beside("new", "1/s");
    for (texts, seed) in SHAPES.into_iter().flat_map(|it| (0..12).map(move |seed| (it, seed))) {
        assert_alike([&rig.limiter, &new], &rig.clock, texts, seed);
    }
    let in_debt = || [&rig.limiter, &new].map(|it| it.stats().keys_in_debt);
    let twins = [&rig.limiter, &new].map(|it| it.under(policy("7/h")));
    rig.clock.advance(Duration::from_secs(3_600));
    assert_eq!(in_debt(), [0, 0]);
    assert_eq!(twins.map(|it| it.check("one more").used()), [1, 1]);
    assert_eq!(in_debt(), [1, 1]);
    rig.limiter.replace_policy(policy("2/s")).unwrap();
    assert_eq!(twins[0].peek("one more").used(), 0);
    for key in 0..1_000 {
        rig.clock.advance(Duration::from_secs(3_600));
        assert!(twins[0].check(&key.to_string()).is_allowed(), "recovered keys keep their slots");
    }
    assert_eq!(rig.others_call(0, 63), 63);
}
