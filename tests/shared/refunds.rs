//! A refund is exact within a process, and never too large across processes.

use dripgate::{Limiter, Receipt};

use crate::host::{Host, KEY};
use crate::task::Task;

const POLICIES: [&str; 4] = [
    "100/min",
    "fixed-window 100/min",
    "fixed-window 100/min from-first",
    "sliding-counter 100/min",
];

/// Plays one script on the `workers` and on a limiter in memory, which is charged whatever they
/// admit. Returns the tokens that the two had in use, summed over all steps.
fn play(
    host: &Host,
    workers: &[Limiter<str>],
    text: &str,
    seed: u64,
    has_credits: bool,
) -> [u64; 2] {
    let (model, mut random) = (host.in_memory(text), fastrand::Rng::with_seed(seed));
    let (mut open, mut sums) = (Vec::<[Receipt; 2]>::new(), [0; 2]);
    for step in 0..400 {
        let (worker, cost) = (&workers[random.usize(..workers.len())], random.u64(1..30));
        match random.u32(..40) {
            0 if has_credits => drop((worker.reset(KEY), model.reset(KEY))),
            1 if has_credits => drop((worker.credit(KEY, cost), model.credit(KEY, cost))),
            0..12 => host.pass(random.u64(..20) * 600),
            12..18 if worker.check_n(KEY, cost).is_allowed() => {
                assert!(model.check_n(KEY, cost).is_allowed())
            }
            18..29 => open.extend(
                worker.acquire(KEY, cost).ok().map(|it| [it, model.acquire(KEY, cost).unwrap()]),
            ),
            29.. if !open.is_empty() => {
                let receipts = open.swap_remove(random.usize(..open.len()));
                let actual = random.u64(..=receipts[0].cost());
                receipts.into_iter().for_each(|receipt| receipt.settle(actual));
            }
            _ => {}
        }
        let (used, due) = (worker.peek(KEY).used(), model.peek(KEY).used());
        assert!(used >= due, "{text}, seed {seed}, step {step}: {used} used, not {due}");
        sums = [sums[0] + used, sums[1] + due];
    }
    sums
}

#[test]
fn a_process_that_is_alone_refunds_exactly() {
    for (text, seed) in POLICIES.into_iter().flat_map(|text| (0..25).map(move |seed| (text, seed)))
    {
        let host = Host::new();
        let [used, due] = play(&host, &[host.worker(text)], text, seed, true);
        assert_eq!(used, due, "{text}, seed {seed}");
    }
}

#[test]
fn two_processes_never_refund_too_much_and_lose_little() {
    // A refund can move a from-first window, so a model of it would go its own way.
    let texts = POLICIES.into_iter().filter(|text| !text.ends_with("first")).chain(["100/h"]);
    for (text, has_credits) in texts.flat_map(|text| [(text, false), (text, true)]) {
        let mut sums = [0; 2];
        for seed in 0..25 {
            let host = Host::new();
            let [used, due] =
                play(&host, &[host.worker(text), host.worker(text)], text, seed, has_credits);
            sums = [sums[0] + used, sums[1] + due];
        }
        let excess = (sums[0] - sums[1]) as f64 / (25.0 * 400.0);
        println!("{text}, credits {has_credits}: {excess:.1} tokens more in use than is exact");
        assert!(excess < 7.0, "{text}: {excess}");
    }
}

#[test]
fn a_reset_that_later_charges_hide_still_voids_a_receipt() {
    for text in POLICIES {
        let host = Host::new();
        let [ours, theirs] = [host.worker(text), host.worker(text)];
        let receipt = ours.acquire(KEY, 50).unwrap();
        theirs.reset(KEY);
        assert!(theirs.check_n(KEY, 50).is_allowed());
        receipt.refund();
        assert_eq!(ours.peek(KEY).used(), 50, "{text}");
    }
}

#[test]
fn a_receipt_that_is_never_closed_pins_no_slot() {
    let host = Host::new();
    let [dead, alive] = [0; 2].map(|_| host.builder("1/s").max_keys(8).build().unwrap());
    let held: Vec<_> =
        (0..2_000).filter_map(|key| dead.acquire(&format!("dead {key}"), 1).ok()).collect();
    assert!(!alive.check(KEY).is_allowed());
    host.pass(1_000);
    assert!(alive.check(KEY).is_allowed());
    std::mem::forget(held);
}

#[test]
fn another_processs_refund_takes_no_more_than_its_own_size_from_ours() {
    let host = Host::new();
    let [ours, theirs] = [host.worker("100/min"), host.worker("100/min")];
    assert!(ours.check_n(KEY, 60).is_allowed());
    let receipts = [theirs.acquire(KEY, 5).unwrap(), ours.acquire(KEY, 20).unwrap()];
    host.pass(12_000);
    receipts.into_iter().for_each(Receipt::refund);
    assert_eq!(ours.peek(KEY).used(), 40);
}

/// Calls, each with the tenth of a second at which it goes and its cost, keep to 10 a second.
fn assert_within_policy(mut calls: Vec<(u64, u64)>, burst: Option<u64>, context: &str) {
    calls.retain(|(_, cost)| *cost > 0);
    calls.sort_unstable();
    let mut full_at = 0;
    for (time, cost) in calls {
        full_at = full_at.max(time) + cost;
        assert!(full_at - time <= burst.unwrap_or(cost), "{context}: {cost} at {time}");
    }
}

#[test]
fn refunds_among_reservations_never_let_too_much_go() {
    let texts = [
        ("10/s burst 5", Some(5)),
        ("10/s burst 12", Some(12)),
        ("leaky-bucket 10/s queue 30", None),
    ];
    // Seed 504 offers a gap that a refund has made overlap a later turn.
    for ((text, burst), seed) in texts.into_iter().cycle().zip((0..150).chain([504])) {
        let (host, mut random) = (Host::new(), fastrand::Rng::with_seed(seed));
        let workers = [0; 2].map(|_| host.worker(text));
        let (mut calls, mut open, mut now) = (Vec::new(), Vec::<(Receipt, usize)>::new(), 0);
        for _ in 0..300 {
            let (worker, cost) = (&workers[random.usize(..2)], random.u64(1..=5));
            let receipt = match random.u32(..12) {
                0..2 => worker.acquire(KEY, cost).ok(),
                2..5 => worker.reserve(KEY, cost).ok(),
                5 => {
                    calls.extend(worker.check_n(KEY, cost).is_allowed().then_some((now, cost)));
                    None
                }
                6..9 if open.len() > random.usize(..4) => {
                    let (receipt, call) = open.swap_remove(random.usize(..open.len()));
                    let actual = if random.bool() { 0 } else { random.u64(..=receipt.cost()) };
                    calls[call].1 = actual;
                    if actual == 0 {
                        receipt.cancel()
                    } else {
                        receipt.settle(actual)
                    }
                    None
                }
                _ => {
                    let tenths = random.u64(..4);
                    host.pass(tenths * 100);
                    now += tenths;
                    None
                }
            };
            if let Some(receipt) = receipt {
                calls.push((now + (receipt.delay().as_millis() as u64 + 50) / 100, cost));
                open.push((receipt, calls.len() - 1));
            }
        }
        assert_within_policy(calls, burst, &format!("{text}, seed {seed}"));
    }
}

#[test]
fn reservations_that_are_cancelled_or_waited_for_hold_no_refund_back() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2], [1, 2, 0]] {
        let host = Host::new();
        let workers = [0; 2].map(|_| host.worker("leaky-bucket 10/s queue 100"));
        let receipt = workers[0].acquire(KEY, 10).unwrap();
        let mut turns = [0, 1, 0].map(|it| workers[it].reserve(KEY, 10).ok());
        let [first, second, third] = order.map(|it| turns[it].take().unwrap());
        let _first = Task::queued(first.wait());
        second.cancel();
        let _third = Task::queued(third.wait());
        let used = workers[0].peek(KEY).used();
        receipt.settle(4);
        assert_eq!(workers[0].peek(KEY).used(), used - 6, "{order:?}");
    }
}

#[test]
fn workers_that_wait_for_an_estimate_and_settle_for_less_get_the_rest_back() {
    for (text, reserves) in [("100/s", false), ("100/s", true), ("100/s burst 40", true)] {
        let host = Host::new();
        let workers = [0; 3].map(|_| host.worker(text));
        let wait = |worker: &Limiter<str>| match reserves {
            true => Task::new(worker.reserve(KEY, 10).unwrap().wait()),
            false => Task::new(worker.wait(KEY, 10)),
        };
        let mut tasks: Vec<_> = workers.iter().chain(&workers).map(|it| (it, wait(it))).collect();
        let (mut running, mut served) = (Vec::<Receipt>::new(), 0);
        for _ in 0..2_000 {
            host.pass(10);
            running.drain(..).for_each(|receipt| receipt.settle(4));
            for (worker, task) in &mut tasks {
                if let Some(result) = task.result() {
                    running.push(result.unwrap());
                    (*task, served) = (wait(worker), served + 1);
                }
            }
        }
        // Twenty seconds refill 2,000 tokens, which is 500 calls with refunds and 200 without.
        assert!((490..=525).contains(&served), "{text}, {reserves}: {served}");
    }
}
