//! The ACL rules that the manual gives, read from the manual.

use std::collections::BTreeSet;
use std::time::Duration;

use dripgate::fleet::{RedisStore, RedisStoreBuilder};
use futures_util::future::join_all;
use redis::Value;

use crate::{PATIENT, Server, cluster, limiter, sentinel};

const MANUAL: &str = include_str!("../../../docs/redis-format.md");

/// The rules in the manual's row for `place`.
fn rules(place: &str) -> &'static str {
    let row = MANUAL.split_once(&format!("\n| {place} | `")).expect("the manual has that row");
    row.1.split_once('`').unwrap().0
}

/// Makes a user with those rows' rules and no others, and returns its URL.
fn user(server: &Server, places: &[&str]) -> String {
    for place in places {
        server.run(&format!("ACL SETUSER app on >secret {}", rules(place).replace("\\|", "|")));
    }
    format!("redis://app:secret@127.0.0.1:{}", server.port)
}

async fn use_everything(builder: RedisStoreBuilder) -> RedisStore {
    let store = builder.timeout(PATIENT).connect().await.unwrap();
    for algorithm in ["gcra", "leaky-bucket", "fixed-window", "sliding-counter", "sliding-log"] {
        let limiter = limiter(&store, algorithm, &format!("{algorithm} 50/d"));
        let new_keys = ["a", "b", "c", "d"].map(|key| limiter.check(key));
        assert!(join_all(new_keys).await.iter().all(|decision| decision.remaining() == 49));
        let mut receipts = Vec::new();
        for _ in 0..4 {
            receipts.push(limiter.reserve("key", 3).await.unwrap());
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        for (receipt, cost) in receipts.into_iter().zip([0, 1, 5, 0]) {
            receipt.settle(cost);
        }
        assert!(!limiter.check_n("key", 49).await.is_degraded());
        limiter.block_for("key", Duration::from_secs(60)).await.unwrap();
        limiter.unblock("key").await.unwrap();
        limiter.reset("key").await.unwrap();
    }
    assert_eq!(store.last_error(), None);
    store
}

fn assert_nothing_was_denied(server: &Server) {
    let mut denials: Vec<Value> = server.command(&["ACL", "LOG"]);
    // The `redis` crate announces itself, and does not mind a refusal.
    denials.retain(|denial| !format!("{denial:?}").contains("client|setinfo"));
    assert_eq!(denials, []);
}

#[test]
fn the_rules_list_exactly_the_commands_that_the_script_has() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../src/fleet/redis/wire/lua");
    let mut used = BTreeSet::from(["eval", "evalsha", "select", "subscribe"].map(String::from));
    for file in std::fs::read_dir(directory).unwrap() {
        let source = std::fs::read_to_string(file.unwrap().path()).unwrap();
        let calls = source.split("call('").skip(1);
        used.extend(calls.map(|rest| rest.split_once('\'').unwrap().0.to_lowercase()));
    }
    let allowed = rules("every server").split(' ').filter_map(|rule| rule.strip_prefix('+'));
    assert_eq!(allowed.map(String::from).collect::<BTreeSet<_>>(), used);
}

#[tokio::test]
async fn they_suffice_on_one_server_in_any_database() {
    let server = Server::start();
    use_everything(RedisStore::builder(user(&server, &["every server"]) + "/3")).await;
    assert_nothing_was_denied(&server);
}

#[tokio::test]
async fn the_rules_of_earlier_releases_still_suffice() {
    let server = Server::start();
    server.run(
        "ACL SETUSER app on >secret ~dripgate:* +eval +evalsha +time +mget +set +del +lindex \
         +lrange +lset +ltrim +rpush +pexpire",
    );
    use_everything(RedisStore::builder(user(&server, &[]))).await;
}

#[tokio::test]
async fn they_suffice_on_a_cluster_with_a_slot_on_the_move() {
    let nodes = cluster::start(Vec::new).await;
    let urls =
        nodes.each_ref().map(|node| user(node, &["every server", "a Cluster's nodes, also"]));
    let store = use_everything(RedisStore::cluster(urls)).await;

    let ([from, to, _], limiter) = (&nodes, limiter(&store, "api", "5/d"));
    from.run("FLUSHALL");
    let (key, stored) = cluster::key_on(from, &limiter).await;
    let slot: u16 = from.command(&["CLUSTER", "KEYSLOT", &stored]);
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", cluster::id(from)));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", cluster::id(to)));
    assert!(!limiter.check(&key).await.is_degraded());
    assert!(to.calls_of("asking") > 0);
    nodes.iter().for_each(assert_nothing_was_denied);
}

#[tokio::test]
async fn they_suffice_under_sentinel() {
    let (primary, watcher) = (Server::start(), Server::start_with(|| vec!["--sentinel".into()]));
    sentinel::monitor(&watcher, primary.port);
    user(&primary, &["every server", "servers under Sentinel, also"]);
    use_everything(RedisStore::sentinel([user(&watcher, &["a Sentinel"])], "limits")).await;
    [primary, watcher].iter().for_each(assert_nothing_was_denied);
}
