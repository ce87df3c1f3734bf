//! Running threads side by side, and summing up runs.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use crate::contenders::Contender;

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Gives each of `threads` threads an equal share of `keys`, and starts them together.
pub fn together<K: Sync, R: Send>(
    keys: &[K],
    threads: usize,
    work: impl Fn(&[K]) -> R + Sync,
) -> Vec<R> {
    let (spawned, running) = (Barrier::new(threads), AtomicUsize::new(0));
    let at_once = threads.min(cores());
    let work = |share| {
        spawned.wait();
        // A woken thread can take a while to get a core, and the others would run uncontended.
        // Relaxed: the count guards nothing.
        running.fetch_add(1, Ordering::Relaxed);
        while running.load(Ordering::Relaxed) < at_once {
            std::hint::spin_loop();
        }
        work(share)
    };
    let share = |thread| &keys[thread * keys.len() / threads..(thread + 1) * keys.len() / threads];
    std::thread::scope(|scope| {
        let spawn = |thread| scope.spawn(move || work(share(thread)));
        let handles: Vec<_> = (0..threads).map(spawn).collect();
        handles.into_iter().map(|handle| handle.join().expect("no panic")).collect()
    })
}

/// Millions of checks per second, and how many were admitted.
pub fn pace<K: Sync>(contender: &dyn Contender<K>, keys: &[K], threads: usize) -> (f64, usize) {
    let runs =
        together(keys, threads, |share| (Instant::now(), contender.run(share), Instant::now()));
    let start = runs.iter().map(|run| run.0).min().expect("a thread");
    let end = runs.iter().map(|run| run.2).max().expect("a thread");
    (keys.len() as f64 / (end - start).as_secs_f64() / 1e6, runs.iter().map(|run| run.1).sum())
}

/// `rounds` results for each of `count` contenders, who take turns to go first.
pub fn interleaved<R>(
    count: usize,
    rounds: usize,
    mut run: impl FnMut(usize, usize) -> R,
) -> Vec<Vec<R>> {
    let mut results: Vec<_> = (0..count).map(|_| Vec::new()).collect();
    for round in 0..rounds {
        for index in (0..count).map(|turn| (round + turn) % count) {
            results[index].push(run(index, round));
        }
    }
    results
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of the ratios within each round, which cancels the machine's slow drift.
pub fn ratio(above: &[f64], below: &[f64]) -> f64 {
    median(above.iter().zip(below).map(|(above, below)| above / below))
}
