//! A check in a shared file against one in memory, and against a call to Redis on loopback.
//!
//! `cargo bench -p dripgate-benches --bench shared`
//!
//! Contenders take turns within each round, and medians are quoted. Where two processes share a file
//! or a server, two threads share the limiter in memory, so that both pay for moving cache lines.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../integration-tests/tests/redis/server.rs"]
mod server;

use std::hash::Hash;
use std::hint::black_box;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use dripgate::fleet::{RedisLimiter, RedisStore};
use dripgate::{Limiter, Policy};
use tempfile::TempDir;

use server::Server;

const ROUNDS: usize = 41;
const TURN: Duration = Duration::from_millis(20);
/// A key is still in debt at its next call, and none is refused.
const ADMITS_ALL: &str = "1/s burst 10000000";
/// What a worker process is asked to run: a file on tmpfs, one on disk, or Redis.
const CONTENDERS: [&str; 3] = ["tmpfs", "disk", "redis"];

fn policy() -> Policy {
    ADMITS_ALL.parse().unwrap()
}

fn text_key(number: u64) -> String {
    format!("customer-{number:08}")
}

/// Keys in an order of their own for each caller, laid out so that reading them costs little.
struct Caller<K> {
    keys: Vec<K>,
    next: usize,
}

impl<K> Caller<K> {
    fn new(seed: u64, count: u64, key_of: fn(u64) -> K) -> Self {
        let mut numbers: Vec<_> = (0..count).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut numbers);
        Self { keys: numbers.into_iter().map(key_of).collect(), next: 0 }
    }

    /// The nanoseconds that each call took in one turn. The time is read after each `run` of calls.
    fn turn(&mut self, run: usize, call: impl Fn(&K) -> bool) -> f64 {
        let (started, mut calls) = (Instant::now(), 0);
        while started.elapsed() < TURN {
            let keys = &self.keys[self.next..self.keys.len().min(self.next + run)];
            assert!(keys.iter().all(|key| call(black_box(key))), "a call was refused");
            (calls, self.next) = (calls + keys.len(), (self.next + keys.len()) % self.keys.len());
        }
        started.elapsed().as_nanos() as f64 / calls as f64
    }
}

impl<K: Hash> Caller<K> {
    /// Grows the table and touches its pages.
    fn warm_up(&self, limiter: &Limiter<K>) {
        assert!(self.keys.iter().all(|key| limiter.check(key).is_allowed()));
    }

    /// Not inlined, so that memory and files run the very same code.
    #[inline(never)]
    fn check(&mut self, limiter: &Limiter<K>) -> f64 {
        self.turn(1_000, |key| limiter.check(key).is_allowed())
    }
}

/// A worker process: runs a turn of each contender that its input names, and prints the result.
fn work<K: dripgate::SharedKey + Hash>(mut caller: Caller<K>, [tmpfs, disk, url]: [&String; 3]) {
    let open = |directory| {
        let limiter = Limiter::builder(policy()).shared(Path::new(directory).join("table")).build();
        limiter.inspect(|limiter| caller.warm_up(limiter)).unwrap()
    };
    let (tmpfs, disk) = (open(tmpfs), open(disk));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let store = RedisStore::builder(url.as_str()).timeout(Duration::from_secs(5)).connect();
    let store = runtime.block_on(store).unwrap();
    let redis =
        runtime.block_on(async { RedisLimiter::<K>::new(&store, "api", policy()) }).unwrap();
    for contender in io::stdin().lines() {
        let nanos = match contender.unwrap().as_str() {
            "tmpfs" => caller.check(&tmpfs),
            "disk" => caller.check(&disk),
            _ => caller.turn(1, |key| {
                let decision = runtime.block_on(async { redis.check(key).await });
                decision.is_allowed() && !decision.is_degraded()
            }),
        };
        println!("{nanos}");
    }
}

struct Worker {
    process: Child,
    results: io::Lines<BufReader<ChildStdout>>,
}

impl Worker {
    fn start(command: &mut Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { results: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        _ = self.process.wait();
    }
}

fn mean(samples: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = samples.len() as f64;
    samples.sum::<f64>() / count
}

fn median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn in_processes(workers: &mut [Worker], contender: &str) -> f64 {
    for worker in &mut *workers {
        writeln!(worker.process.stdin.as_mut().unwrap(), "{contender}").unwrap();
    }
    mean(workers.iter_mut().map(|it| it.results.next().unwrap().unwrap().parse().unwrap()))
}

fn in_threads<K: Hash + Send>(callers: &mut [Caller<K>], limiter: &Limiter<K>) -> f64 {
    thread::scope(|scope| {
        let threads: Vec<_> =
            callers.iter_mut().map(|caller| scope.spawn(|| caller.check(limiter))).collect();
        mean(threads.into_iter().map(|thread| thread.join().unwrap()))
    })
}

fn compare<K: Hash + Send>(server: &Server, kind: &str, count: u64, key_of: fn(u64) -> K) {
    let directories =
        ["/dev/shm", env!("CARGO_TARGET_TMPDIR")].map(|it| TempDir::new_in(it).unwrap());
    let mut workers = [0, 1].map(|seed| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--worker", kind, &seed.to_string(), &count.to_string()]);
        Worker::start(command.args(directories.iter().map(TempDir::path)).arg(server.url()))
    });
    let (mut callers, memory) =
        ([0, 1].map(|seed| Caller::new(seed, count, key_of)), Limiter::new(policy()));
    callers[0].warm_up(&memory);
    // Both workers have finished their setting up once they answer.
    in_processes(&mut workers, "redis");

    for processes in [1, 2] {
        let round = |_| {
            let memory = in_threads(&mut callers[..processes], &memory);
            (memory, CONTENDERS.map(|contender| in_processes(&mut workers[..processes], contender)))
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        print!("{kind:<5}{count:>8}{processes:>11}{:>9.1}", median(rounds.iter().map(|it| it.0)));
        for index in 0..CONTENDERS.len() {
            let nanos = median(rounds.iter().map(|(_, others)| others[index]));
            let ratio = median(rounds.iter().map(|(memory, others)| others[index] / memory));
            print!("{nanos:>11.1}{ratio:>9.2}x");
        }
        println!();
    }
}

fn main() {
    if let [_, flag, kind, seed, count, tmpfs, disk, url] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--worker"
    {
        let (seed, count) = (seed.parse().unwrap(), count.parse().unwrap());
        return match kind.as_str() {
            "text" => work(Caller::new(seed, count, text_key), [tmpfs, disk, url]),
            _ => work(Caller::new(seed, count, |number| number), [tmpfs, disk, url]),
        };
    }
    let server = Server::start();
    println!("Nanoseconds for each check, and their ratio to a check in memory");
    let [tmpfs, disk, redis] = CONTENDERS;
    println!("key      keys  processes   memory{tmpfs:>11}{disk:>21}{redis:>21}");
    for count in [1_000, 100_000] {
        compare(&server, "text", count, text_key);
        compare(&server, "u64", count, |number| number);
    }
}
