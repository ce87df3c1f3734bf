//! What is stored. Later releases must read all that is pinned here.

use std::time::Duration;

use dripgate::fleet::RedisStore;
use dripgate::{ManualClock, Outcome};

use crate::{Server, eventually, limiter, policy, store, store_on};

/// From `printf alice | sha256sum`.
const ALICE: &str = "dripgate:v1:{2bd806c97f0e00af1a1fc3328fa763a9}";
const NOW: u64 = 1_800_000_030_000_500;
const MINUTE_OPENED: u64 = 1_800_000_000_000_000;

/// A policy, the end of its key's name, and the fields after the life once 3 have been charged.
const PINNED: [(&str, &str, &[u64]); 5] = [
    ("10/min", "b", &[NOW, 1_024, 6_144_000_000, 3, 0, 3, 0, 0]),
    ("fixed-window 10/min", "w60000000", &[MINUTE_OPENED, 3]),
    ("fixed-window 10/min from-first", "f60000000", &[NOW - 500, 3]),
    ("sliding-counter 10/min", "c60000000", &[MINUTE_OPENED, 0, 3]),
    ("sliding-log 10/min", "l60000000", &[NOW, 0, 3]),
];

fn doubles(fields: &[u64]) -> Vec<u8> {
    fields.iter().flat_map(|field| (*field as f64).to_le_bytes()).collect()
}

async fn store_at_now(server: &Server) -> (RedisStore, ManualClock) {
    let clock = ManualClock::new();
    clock.set(Duration::from_micros(NOW));
    (store_on(server, &clock).await, clock)
}

#[tokio::test]
async fn version_1_is_written() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    for (text, shape, fields) in PINNED {
        assert!(limiter(&store, "api", text).check_n("alice", 3).await.is_allowed());
        let key = format!("{ALICE}:api:{shape}");
        let value: Vec<u8> = match shape.starts_with('l') {
            true => server.command(&["LINDEX", &key, "0"]),
            false => server.command(&["GET", &key]),
        };
        assert_eq!((value[0], &value[9..]), (1, &doubles(fields)[..]), "{text}");
    }
    assert_eq!(server.keys().len(), PINNED.len());
}

#[tokio::test]
async fn version_1_is_read() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    for (text, shape, fields) in PINNED {
        let value = [vec![1], doubles(&[77]), doubles(fields)].concat();
        let write = if shape.starts_with('l') { "RPUSH" } else { "SET" };
        let key = format!("{ALICE}:api:{shape}");
        server.command::<()>(&[write.as_bytes(), key.as_bytes(), &value]);
        assert_eq!(limiter(&store, "api", text).peek("alice").await.remaining(), 7, "{text}");
    }
}

#[tokio::test]
async fn an_unknown_value_is_left_alone_and_degrades_only_its_own_key() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    for (text, shape, fields) in PINNED {
        let (key, limiter) = (format!("{ALICE}:api:{shape}"), limiter(&store, "api", text));
        for value in [[vec![2], doubles(&[77]), doubles(fields)].concat(), b"12".to_vec()] {
            server.command::<()>(&[b"SET", key.as_bytes(), &value]);
            let (alice, bob) = tokio::join!(limiter.check("alice"), limiter.check("bob"));
            assert!(alice.is_degraded() && !bob.is_degraded() && store.is_available());
            assert!(store.last_error().unwrap().to_string().contains(&key));
            assert_eq!(server.command::<Vec<u8>>(&["GET", &key]), value);
        }
        limiter.reset("alice").await.unwrap();
        assert!(!limiter.check("alice").await.is_degraded());
    }
}

#[tokio::test]
async fn no_key_or_name_can_pass_for_another() {
    let server = Server::start();
    let store = store(&server).await;
    let long = "x".repeat(100_000);
    let keys = ["", "a", "{a}", "a}:b", "{}", "a:b", "a\r\n\0", "é", &long];
    let names = ["api", "api:b", "api%3Ab", "{api}", "ä p"];
    for name in names {
        for key in keys {
            assert!(limiter(&store, name, "1/h").check(key).await.is_allowed(), "{name} {key}");
        }
    }
    let stored = server.keys();
    assert_eq!(stored.len(), keys.len() * names.len());
    assert!(stored.iter().all(|key| key.len() < 64 && key.matches(['{', '}']).count() == 2));
    assert!(stored.iter().any(|key| key.ends_with("}:%C3%A4%20p:b")));

    let shop = RedisStore::builder(server.url()).prefix("shop:eu").timeout(crate::PATIENT);
    let shop = shop.connect().await.unwrap();
    assert!(limiter(&shop, "api", "1/h").check("a").await.is_allowed());
    assert!(server.keys().last().unwrap().starts_with("shop:eu:v1:{"));
}

#[tokio::test]
async fn a_key_is_kept_until_it_has_recovered_and_no_longer() {
    let server = Server::start();
    let store = store(&server).await;
    for (text, shape, _) in PINNED {
        let decision = limiter(&store, "slow", &text.replace("min", "10y")).check("alice").await;
        let key = server.keys().pop().unwrap();
        let kept = Duration::from_millis(server.command(&["PTTL", &key]));
        assert!(kept <= decision.reset_after() + Duration::from_millis(2), "{shape}");
        assert!(kept + crate::PATIENT > decision.reset_after(), "{shape}");
        server.run("FLUSHALL");
    }
    for (text, ..) in PINNED {
        let limiter = limiter(&store, "fast", &text.replace("min", "100ms"));
        assert!(limiter.check("charged").await.is_allowed());
        let receipt = limiter.acquire("refunded in part", 5).await.unwrap();
        assert!(limiter.check("refunded in part").await.is_allowed());
        receipt.settle(2);
    }
    store.flush().await;
    eventually("every key has expired", async || server.command::<u64>(&["DBSIZE"]) == 0).await;
}

#[tokio::test]
async fn a_call_that_leaves_no_debt_leaves_no_key() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    for (text, ..) in PINNED {
        let limiter = limiter(&store, "api", text);
        assert!(limiter.peek("a").await.is_allowed() && limiter.check_n("b", 0).await.is_allowed());
        assert_eq!(limiter.check_n("c", 11).await.outcome(), Outcome::Impossible);
        limiter.acquire("d", 4).await.unwrap().refund();
    }
    store.flush().await;
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn instances_that_disagree_on_a_bucket_share_its_debt() {
    let server = Server::start();
    let (store, clock) = store_at_now(&server).await;
    let (old, new) = (limiter(&store, "api", "10/h"), limiter(&store, "api", "gcra 1000/h"));
    assert!(old.check_n("alice", 10).await.is_allowed());
    assert_eq!(new.check_n("alice", 990).await.remaining(), 0);
    let mut admitted = 0;
    for _ in 0..360 {
        for instance in [&old, &new] {
            clock.advance(Duration::from_secs(5));
            admitted += instance.take_up_to("alice", u64::MAX).await;
        }
    }
    // Half of the hour refilled at each rate.
    assert_eq!(admitted, 505);
}

#[tokio::test]
async fn instances_that_disagree_on_a_window_do_not_reset_it() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    for (text, ..) in &PINNED[1..] {
        let old = limiter(&store, "api", text);
        assert!(old.check_n("alice", 8).await.is_allowed());
        let larger = limiter(&store, "api", &text.replace("10/", "20/"));
        assert_eq!(larger.check("alice").await.remaining(), 11);
        let longer = limiter(&store, "api", &text.replace("min", "h"));
        assert_eq!(longer.check("alice").await.remaining(), 9);
        assert_eq!(old.peek("alice").await.remaining(), 1);
    }
}

#[tokio::test]
async fn a_slower_rate_takes_over_at_the_change_and_extends_the_expiry() {
    let server = Server::start();
    let (store, clock) = store_at_now(&server).await;
    let limiter = limiter(&store, "api", "10/10s");
    assert!(limiter.check_n("alice", 10).await.is_allowed());
    clock.advance(Duration::from_secs(2));
    limiter.set_policy(policy("10/10d")).unwrap();
    clock.advance(Duration::from_secs(5));
    let refusal = limiter.check_n("alice", 3).await;
    assert_eq!(refusal.retry_after(), Some(Duration::from_secs(86_395)));
    assert!(server.command::<u64>(&["TTL", &server.keys()[0]]) > 7 * 86_400);
}
