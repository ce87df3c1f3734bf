//! Clients that check, wait, time out, cancel, settle, credit, lease and use groups while policies,
//! tiers and blocks change and the table grows, on virtual time.

#[allow(dead_code, reason = "the simulation needs only part of the model")]
#[path = "../model/exact.rs"]
mod exact;
mod in_flight;
mod meter;
mod referee;
mod script;
mod world;

use script::{ALGORITHMS, Choices, Script};

fn failure(script: &Script) -> Option<String> {
    let simulations = [world::simulate, in_flight::simulate, meter::simulate];
    let panic = std::panic::catch_unwind(|| simulations.map(|it| it(script))).err()?;
    Some(panic.downcast::<String>().map_or_else(|_| "see above".into(), |message| *message))
}

/// `SIMULATION_SEEDS` asks for a longer search.
fn simulate_seeds(algorithms: std::ops::Range<u64>) {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    for (seed, algorithm) in
        (0..seeds).flat_map(|seed| algorithms.clone().map(move |it| (seed, it)))
    {
        let mut random = fastrand::Rng::with_seed(seed * ALGORITHMS + algorithm);
        let mut script = Choices(|bound| random.u64(..bound)).script(algorithm, 150);
        if failure(&script).is_none() {
            continue;
        }
        // Only the last failure is worth printing.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(|_| {}));
        // Drop every step that the failure does not need.
        for index in (0..script.steps.len()).rev() {
            let step = script.steps.remove(index);
            if failure(&script).is_none() {
                script.steps.insert(index, step);
            }
        }
        let failure = failure(&script);
        std::panic::set_hook(report);
        panic!("seed {seed} fails with {failure:?}; at its shortest: {script:?}");
    }
}

#[test]
fn token_buckets_keep_every_promise() {
    simulate_seeds(0..2);
}

#[test]
fn leaky_buckets_keep_every_promise() {
    simulate_seeds(2..3);
}

#[test]
fn windows_keep_every_promise() {
    simulate_seeds(3..6);
}

#[test]
fn sliding_logs_keep_every_promise() {
    simulate_seeds(6..ALGORITHMS);
}
