//! The Redis limiters against real servers, which each test starts on a free loopback port.

mod acl;
mod arithmetic;
mod blocks;
mod busy;
mod cluster;
mod coverage;
mod credentials;
mod failure;
mod format;
mod handover;
mod heartbeat;
mod layer;
mod leased;
mod limits;
mod logs;
mod migration;
mod model;
mod outage;
mod plans;
mod processes;
mod quotas;
mod sentinel;
mod server;
mod sharded;
mod tls;
mod tracing;
mod turns;
mod upgrade;
mod waiting;

use std::time::{Duration, Instant};

use dripgate::fleet::{RedisLimiter, RedisStore};
use dripgate::{ManualClock, Policy};

use server::Server;

/// Long enough that a busy machine degrades no decision.
const PATIENT: Duration = Duration::from_secs(20);

fn policy(text: &str) -> Policy {
    text.parse().unwrap()
}

/// Tests make many under one name, so each is told that it has the whole limit in an outage.
fn limiter(store: &RedisStore, name: &str, text: &str) -> RedisLimiter<str> {
    RedisLimiter::builder(store, name, policy(text)).instances(1).build().unwrap()
}

/// A store on the server's own clock.
async fn store(server: &Server) -> RedisStore {
    RedisStore::builder(server.url()).timeout(PATIENT).connect().await.unwrap()
}

/// A store whose scripts and leases follow `clock`.
async fn store_on(server: &Server, clock: &ManualClock) -> RedisStore {
    let builder = RedisStore::builder(server.url()).timeout(PATIENT);
    builder.script_clock(clock.clone()).connect().await.unwrap()
}

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < 2 * PATIENT, "it never came true that {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// How many of `tasks` times `calls` concurrent checks of one key are admitted. None may degrade.
async fn flood(limiter: &RedisLimiter<str>, key: &'static str, tasks: u64, calls: u64) -> u64 {
    let mut running = tokio::task::JoinSet::new();
    for _ in 0..tasks {
        let limiter = limiter.clone();
        running.spawn(async move {
            let mut admitted = 0;
            for _ in 0..calls {
                let decision = limiter.check(key).await;
                assert!(!decision.is_degraded());
                admitted += u64::from(decision.is_allowed());
            }
            admitted
        });
    }
    running.join_all().await.iter().sum()
}
