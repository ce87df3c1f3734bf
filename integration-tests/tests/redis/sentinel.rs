//! A primary and a replica that a real Sentinel fails over.

use std::time::Duration;

use dripgate::ErrorKind;
use dripgate::fleet::{RedisStore, RedisStoreBuilder};

use crate::failure::{AMPLE, Load, charged};
use crate::{PATIENT, Server, eventually, limiter};

fn start_with(options: &str) -> Server {
    Server::start_with(|| options.split(' ').map(Into::into).collect())
}

/// It fails over alone, and for two minutes suspects no server, however loaded the machine.
pub fn monitor(sentinel: &Server, port: u16) {
    // It promotes only a replica that it has heard from within a few of these periods.
    sentinel.run("SENTINEL DEBUG info-period 2000 tilt-trigger 120000");
    sentinel.run(&format!("SENTINEL MONITOR limits 127.0.0.1 {port} 1"));
    sentinel.run("SENTINEL SET limits down-after-milliseconds 120000");
}

fn sentinel_of(primary: &Server) -> Server {
    let sentinel = start_with("--sentinel");
    monitor(&sentinel, primary.port);
    sentinel
}

/// A primary, its replica and their Sentinel.
async fn group() -> [Server; 3] {
    let primary = start_with("--repl-diskless-sync-delay 0");
    let replica = start_with(&format!("--replicaof 127.0.0.1 {}", primary.port));
    let sentinel = sentinel_of(&primary);
    eventually("the Sentinel sees the replica in step", async || {
        let replicas: Vec<Vec<String>> = sentinel.command(&["SENTINEL", "REPLICAS", "limits"]);
        replicas.concat().windows(2).any(|field| field == ["master-link-status", "ok"])
    })
    .await;
    [primary, replica, sentinel]
}

fn through(sentinels: &[&Server]) -> RedisStoreBuilder {
    RedisStore::sentinel(sentinels.iter().map(|it| it.url()), "limits").timeout(PATIENT)
}

async fn is_replicated(replica: &Server, keys: usize) {
    eventually("the replica has the keys", async || replica.keys().len() == keys).await;
}

/// Promotion cuts the server's connections, the test's own among them.
async fn is_promoted(replica: &Server) {
    eventually("the replica is promoted", async || {
        let info = replica.try_command::<String>(&["INFO", "replication"]);
        info.is_ok_and(|info| info.contains("role:master"))
    })
    .await;
}

#[tokio::test]
async fn a_dead_primary_is_replaced_and_what_was_used_stays_used() {
    let [mut primary, replica, sentinel] = group().await;
    let store = through(&[&sentinel]).connect().await.unwrap();
    let (busy, strict) = (limiter(&store, "busy", AMPLE), limiter(&store, "strict", "1000/30d"));
    assert!(strict.check_n("key", 1_000).await.is_allowed());
    let load = Load::start(&busy, "key");
    load.is_served().await;
    is_replicated(&replica, 2).await;

    primary.kill();
    load.is_degraded().await;
    assert!(!store.is_available());
    sentinel.run("SENTINEL SET limits down-after-milliseconds 2000 failover-timeout 5000");
    is_promoted(&replica).await;
    load.is_served().await;
    load.stop().await;

    assert!(store.is_available());
    let decision = strict.check("key").await;
    assert_eq!((decision.is_allowed(), decision.is_degraded()), (false, false));
}

#[tokio::test]
async fn a_replaced_primary_is_left_though_it_still_takes_writes() {
    let [primary, replica, sentinel] = group().await;
    // The Sentinel cannot make a replica of it, as if the two were cut off from each other.
    primary.run("ACL SETUSER default -slaveof -replicaof");
    let store = through(&[&sentinel]).connect().await.unwrap();
    let api = limiter(&store, "api", AMPLE);
    assert!(api.check_n("key", 7).await.is_allowed());
    is_replicated(&replica, 1).await;

    sentinel.run("SENTINEL FAILOVER limits");
    is_promoted(&replica).await;
    eventually("the new primary is used", async || {
        assert!(!api.check("other").await.is_degraded());
        replica.calls_of("evalsha") > 0
    })
    .await;
    assert!(api.check("key").await.is_allowed());
    assert_eq!(charged(&limiter(&crate::store(&replica).await, "api", AMPLE), "key").await, 8);

    // A Sentinel that missed the failover is outvoted, wherever it is listed.
    let forgotten = Server::start();
    let stale = sentinel_of(&forgotten);
    for sentinels in [[&stale, &sentinel], [&sentinel, &stale]] {
        let store = through(&sentinels).connect().await.unwrap();
        assert_eq!(charged(&limiter(&store, "api", AMPLE), "key").await, 8);
    }
}

#[tokio::test]
async fn no_charge_goes_to_the_old_primary_once_the_sentinel_has_named_the_new() {
    let [primary, replica, sentinel] = group().await;
    primary.run("ACL SETUSER default -slaveof -replicaof");
    let api = limiter(&through(&[&sentinel]).connect().await.unwrap(), "api", AMPLE);
    let subscribers = || sentinel.command::<String>(&["CLIENT", "LIST"]).matches(" sub=2 ").count();
    eventually("the store listens", async || subscribers() == 1).await;
    // So only the announcement can tell the store, however slowly this test runs.
    sentinel.run("ACL SETUSER default -sentinel|master");
    sentinel.run("SENTINEL FAILOVER limits");
    eventually("the new primary is named", async || {
        let (_, port): (String, u16) =
            sentinel.command(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "limits"]);
        port == replica.port
    })
    .await;
    // Lets the runtime read the announcement, which arrived before that answer.
    tokio::time::sleep(Duration::from_millis(5)).await;
    for _ in 0..20 {
        assert!(!api.check("key").await.is_degraded());
    }
    assert_eq!(primary.keys(), [""; 0]);
    assert_eq!(charged(&api, "key").await, 20);
}

#[tokio::test]
async fn one_sentinel_is_enough_to_start_and_none_to_go_on() {
    let primary = Server::start();
    let (mut dead, frozen) = (start_with("--sentinel"), start_with("--sentinel"));
    let mut last = sentinel_of(&primary);
    dead.kill();
    frozen.freeze();
    let builder = through(&[&dead, &frozen, &last]).timeout(Duration::from_secs(3));
    let store = builder.connect().await.unwrap();
    assert_eq!(store.last_error(), None);

    last.kill();
    eventually("the loss is reported", async || store.last_error().is_some()).await;
    assert!(store.last_error().unwrap().to_string().contains("no Sentinel"));
    assert!(store.is_available());
    assert!(!limiter(&store, "api", AMPLE).check("key").await.is_degraded());
}

#[tokio::test]
async fn the_primary_has_the_sentinels_settings_or_its_own() {
    let primary = Server::start();
    let sentinel = sentinel_of(&primary);
    let databases = || primary.command::<String>(&["INFO", "keyspace"]);
    let check = async |builder: RedisStoreBuilder| {
        let store = builder.timeout(PATIENT).connect().await.unwrap();
        assert!(!limiter(&store, "api", AMPLE).check("key").await.is_degraded());
    };
    for server in [&primary, &sentinel] {
        server.run("ACL SETUSER both on >shared ~* +@all");
    }
    primary.run("ACL SETUSER own on >secret ~* +@all");

    let url = format!("redis://both:shared@127.0.0.1:{}/2", sentinel.port);
    check(RedisStore::sentinel([&url], "limits")).await;
    assert!(databases().contains("db2:"));
    assert!(!databases().contains("db3:"));
    check(RedisStore::sentinel([&url], "limits").primary_settings("redis://own:secret@any/3"))
        .await;
    assert!(databases().contains("db3:"));

    let builder = through(&[&sentinel]).primary_settings("redis://own:mistaken@any");
    let error = builder.connect().await.unwrap_err().to_string();
    assert!(error.contains(&primary.port.to_string()) && !error.contains("mistaken"), "{error}");
}

#[tokio::test]
async fn a_wrong_set_up_is_named() {
    let primary = Server::start();
    let replica = start_with(&format!("--replicaof 127.0.0.1 {}", primary.port));
    let sentinel = sentinel_of(&replica);
    for (builder, kind, cause) in [
        (through(&[&sentinel]), ErrorKind::Unavailable, "its role is slave"),
        (RedisStore::sentinel([sentinel.url()], "typo"), ErrorKind::Unavailable, "No such master"),
        (through(&[&primary]), ErrorKind::Unavailable, "unknown command"),
        (RedisStore::builder(sentinel.url()), ErrorKind::Unavailable, "`RedisStore::sentinel`"),
        (through(&[]), ErrorKind::InvalidConfig, "Sentinel"),
        (through(&[&sentinel]).primary_settings("primary"), ErrorKind::InvalidConfig, "address"),
        (
            RedisStore::builder(primary.url()).primary_settings(primary.url()),
            ErrorKind::InvalidConfig,
            "only for",
        ),
    ] {
        let error = builder.timeout(PATIENT).connect().await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
    }
}
