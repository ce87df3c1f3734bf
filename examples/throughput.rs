//! Several threads check many keys on the real clock for two seconds.

use std::thread;
use std::time::{Duration, Instant};

use dripgate::{Limiter, Policy};

const KEYS: u64 = 100_000;
const RUN: Duration = Duration::from_secs(2);
const CHECKS_PER_LOOK_AT_THE_TIME: u64 = 10_000;

fn main() -> Result<(), dripgate::Error> {
    let policy: Policy = "token-bucket 10/s burst 20".parse()?;
    let limiter = Limiter::<u64>::new(policy);
    let threads = thread::available_parallelism().map_or(2, |cores| cores.get().max(2));

    let started = Instant::now();
    let work = |seed: usize| {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let (mut checks, mut admitted) = (0, 0);
        while started.elapsed() < RUN {
            for _ in 0..CHECKS_PER_LOOK_AT_THE_TIME {
                admitted += u64::from(limiter.check(&random.u64(..KEYS)).is_allowed());
            }
            checks += CHECKS_PER_LOOK_AT_THE_TIME;
        }
        (checks, admitted)
    };
    let (checks, admitted) = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|seed| scope.spawn(move || work(seed))).collect();
        let counts = workers.into_iter().map(|worker| worker.join().expect("no panic"));
        counts.fold((0, 0), |sum, count| (sum.0 + count.0, sum.1 + count.1))
    });
    let elapsed = started.elapsed();

    let refilled = policy.count() as f64 * elapsed.div_duration_f64(policy.period());
    let bound = (KEYS as f64 * (policy.burst() as f64 + refilled)) as u64;
    println!("{threads} threads, {KEYS} keys, {policy}, {elapsed:.2?}");
    println!("{:.1} million checks per second", checks as f64 / elapsed.as_secs_f64() / 1e6);
    println!("{admitted} admitted; the policy allows at most {bound}");
    println!("{:.1} MB of memory", limiter.stats().bytes as f64 / 1e6);
    assert!(admitted <= bound);
    Ok(())
}
