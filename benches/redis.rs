//! Central and leased mode against a bare pipelined `INCR` and `EXPIRE`, on a server of its own.
//!
//! `cargo bench -p dripgate-benches --bench redis`
//!
//! Contenders take turns within each round, on one client thread, and medians are quoted.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../integration-tests/tests/redis/server.rs"]
mod server;

use std::cell::Cell;
use std::future::Future;
use std::hint::black_box;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dripgate::fleet::{RedisLimiter, RedisStore};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, IntoConnectionInfo};
use tokio::task::{JoinSet, LocalSet, yield_now};

use server::Server;

const ROUNDS: usize = 9;
const TURN: Duration = Duration::from_millis(400);
const TASKS: u64 = 256;
const KEYS: u64 = 10_000;
/// A key is still in debt at its next call, so each call reads and writes a value. None is refused.
const ADMITS_ALL: [&str; 4] = [
    "1/s burst 100000",
    "fixed-window 100000/min",
    "sliding-counter 100000/min",
    "sliding-log 100000/min",
];

const INSTANCES: u32 = 4;
const BUSY_RATE: u64 = 100_000;
const BUSY_BURST: u64 = 20_000;
const LEASE: u64 = 1_000;

/// Runs `tasks` loops for one turn, and returns their calls per second. `step` makes one or more
/// calls, from a number that differs each time, and says how many.
async fn rate<F: Future<Output = u64>>(
    tasks: u64,
    step: impl Fn(u64) -> F + Clone + 'static,
) -> f64 {
    let (started, mut running) = (Instant::now(), JoinSet::new());
    for task in 0..tasks {
        let step = step.clone();
        running.spawn_local(async move {
            let (mut calls, mut number) = (0, task);
            while started.elapsed() < TURN {
                calls += step(number).await;
                number += tasks;
            }
            calls
        });
    }
    running.join_all().await.iter().sum::<u64>() as f64 / started.elapsed().as_secs_f64()
}

/// `tasks` pipelines at a time, each of `depth` pairs of commands.
async fn bare(connection: &MultiplexedConnection, tasks: u64, depth: u64) -> f64 {
    let connection = connection.clone();
    let step = move |number| {
        let (mut connection, mut pipeline) = (connection.clone(), redis::pipe());
        for index in 0..depth {
            let key = format!("bare:{}", (number * depth + index) % KEYS);
            pipeline.cmd("INCR").arg(&key).cmd("EXPIRE").arg(&key).arg(60).ignore();
        }
        async move { pipeline.query_async::<Vec<u64>>(&mut connection).await.unwrap().len() as u64 }
    };
    rate(tasks, step).await
}

/// The least that any script must do: read each key, and write it with an expiry.
async fn floor(connection: &MultiplexedConnection, tasks: u64, depth: u64) -> f64 {
    const SOURCE: &str = "redis.call('MGET', unpack(KEYS))
        for _, key in ipairs(KEYS) do redis.call('SET', key, '1', 'PX', '60000') end
        return #KEYS";
    let (connection, script) = (connection.clone(), Rc::new(redis::Script::new(SOURCE)));
    let step = move |number| {
        let (mut connection, script) = (connection.clone(), script.clone());
        let keys = (0..depth).map(|index| format!("floor:{}", (number * depth + index) % KEYS));
        let keys: Vec<_> = keys.collect();
        async move { script.key(keys).invoke_async(&mut connection).await.unwrap() }
    };
    rate(tasks, step).await
}

async fn central(limiter: &RedisLimiter<u64>, tasks: u64) -> f64 {
    let limiter = Rc::new(limiter.clone());
    let step = move |number| {
        let limiter = limiter.clone();
        async move {
            let decision = limiter.check(&(number % KEYS)).await;
            assert!(decision.is_allowed() && !decision.is_degraded());
            1
        }
    };
    rate(tasks, step).await
}

/// Floods one key from every instance. Returns the calls per second, and what the fleet admitted
/// as a fraction of what the policy allows in that time.
async fn busy(fleet: &[RedisLimiter<u64>], key: u64, tasks: u64, run: u64) -> (f64, f64) {
    let (fleet, admitted) = (Rc::<[_]>::from(fleet), Rc::new(Cell::new(0)));
    let (started, total) = (Instant::now(), admitted.clone());
    let step = move |number: u64| {
        let (fleet, total) = (fleet.clone(), total.clone());
        async move {
            let (limiter, mut admitted) = (&fleet[number as usize % fleet.len()], 0);
            for _ in 0..run {
                let decision = limiter.check(black_box(&key)).await;
                assert!(!decision.is_degraded());
                admitted += u64::from(decision.is_allowed());
            }
            total.set(total.get() + admitted);
            // A call served from a lease never yields, and the connections need their turn.
            if run > 1 {
                yield_now().await;
            }
            run
        }
    };
    let rate = rate(tasks, step).await;
    let allowed = BUSY_BURST as f64 + BUSY_RATE as f64 * started.elapsed().as_secs_f64();
    (rate, admitted.get() as f64 / allowed)
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Each contender's median, from rounds that hold one figure for each.
fn medians(rounds: &[Vec<f64>]) -> Vec<f64> {
    let column = |index| median(rounds.iter().map(|round: &Vec<f64>| round[index]).collect());
    (0..rounds[0].len()).map(column).collect()
}

async fn store(server: &Server) -> RedisStore {
    RedisStore::builder(server.url()).timeout(Duration::from_secs(5)).connect().await.unwrap()
}

async fn compare_central(server: &Server) {
    let info = server.url().into_connection_info().unwrap();
    let tcp = info.tcp_settings().clone().set_nodelay(true);
    let config = AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_pipeline_buffer_size(TASKS as usize);
    let client = redis::Client::open(info.set_tcp_settings(tcp)).unwrap();
    let connection = client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
    let store = store(server).await;
    let limiters =
        ADMITS_ALL.map(|text| RedisLimiter::new(&store, "api", text.parse().unwrap()).unwrap());

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut round =
            vec![bare(&connection, TASKS, 1).await, bare(&connection, 4, TASKS / 4).await];
        for limiter in &limiters {
            round.push(central(limiter, TASKS).await);
        }
        for tasks in [16, 1] {
            round.extend([bare(&connection, tasks, 1).await, central(&limiters[0], tasks).await]);
        }
        round.push(floor(&connection, 2, TASKS / 2).await);
        round.push(floor(&connection, TASKS, 1).await);
        rounds.push(round);
    }
    let rates = medians(&rounds);
    let row = |name: &str, rate: f64, bare: f64| {
        println!("  {name:<46}{rate:>12.0}/s{:>8.2}x", rate / bare);
    };
    println!("Central, {TASKS} callers on {KEYS} keys");
    row("INCR and EXPIRE, one pipeline for each call", rates[0], rates[0]);
    row("INCR and EXPIRE, 64 calls to a pipeline", rates[1], rates[0]);
    row("a script that only reads and writes, 128 keys", rates[10], rates[0]);
    row("the same, one script for each call", rates[11], rates[0]);
    for (limiter, rate) in limiters.iter().zip(&rates[2..]) {
        row(&format!("{:?}", limiter.policy().algorithm()), *rate, rates[0]);
    }
    for (callers, pair) in ["16 callers", "one caller"].iter().zip(rates[6..].chunks(2)) {
        println!("Central, {callers}");
        row("INCR and EXPIRE, one pipeline for each call", pair[0], pair[0]);
        row("TokenBucket", pair[1], pair[0]);
    }
}

async fn compare_leased(server: &Server) {
    let policy = format!("{BUSY_RATE}/s burst {BUSY_BURST}").parse().unwrap();
    let (mut central, mut leased) = (Vec::new(), Vec::new());
    for _ in 0..INSTANCES {
        let store = store(server).await;
        let builder =
            |name| RedisLimiter::<u64>::builder(&store, name, policy).instances(INSTANCES);
        central.push(builder("central").build().unwrap());
        leased.push(builder("leased").leased(LEASE).build().unwrap());
    }
    let mut rounds = Vec::new();
    for key in 0..2 * ROUNDS as u64 + 1 {
        let central = busy(&central, key, TASKS, 1).await;
        let leased = busy(&leased, key, INSTANCES.into(), 2_000).await;
        rounds.push(vec![central.0, central.1, leased.0, leased.1]);
    }
    let figures = medians(&rounds);
    println!("One busy key, {INSTANCES} instances, `{policy}`");
    for (name, pair) in ["central", &format!("leases of {LEASE}")].iter().zip(figures.chunks(2)) {
        let (ratio, percent) = (pair[0] / figures[0], 100.0 * pair[1]);
        println!(
            "  {name:<46}{:>12.0}/s{ratio:>8.1}x  admitted {percent:.1}% of the limit",
            pair[0]
        );
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let server = Server::start();
    let comparisons = async {
        compare_central(&server).await;
        compare_leased(&server).await;
    };
    LocalSet::new().run_until(comparisons).await;
}
