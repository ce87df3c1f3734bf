//! What is stored. Later releases must read all that is pinned here.

use std::hash::Hash;
use std::net::IpAddr;
use std::time::Duration;

use dripgate::fleet::{RedisLimiter, RedisStore, RedisTieredLimiter, StableKey};
use dripgate::{AddressKey, ManualClock, Outcome, Tiers};

use crate::{Server, eventually, limiter, policy, store, store_on};

/// From `printf alice | sha256sum`.
pub const ALICE: &str = "dripgate:v1:{2bd806c97f0e00af1a1fc3328fa763a9}";
pub const NOW: u64 = 1_800_000_030_000_500;
pub const MINUTE_OPENED: u64 = 1_800_000_000_000_000;

/// A policy, the end of its key's name, and the fields after the generation once 3 have been
/// charged.
pub const PINNED: [(&str, &str, &[u64]); 5] = [
    ("10/min", "b", &[NOW, 1_024, 6_144_000_000, 3, 0, 3, 0, 0]),
    ("fixed-window 10/min", "w60000000", &[MINUTE_OPENED, 3]),
    ("fixed-window 10/min from-first", "f60000000", &[NOW - 500, 3]),
    ("sliding-counter 10/min", "c60000000", &[MINUTE_OPENED, 0, 3]),
    ("sliding-log 10/min", "l60000000", &[NOW, 0, 3]),
];

pub fn doubles(fields: &[u64]) -> Vec<u8> {
    fields.iter().flat_map(|field| (*field as f64).to_le_bytes()).collect()
}

pub async fn store_at_now(server: &Server) -> (RedisStore, ManualClock) {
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

/// The tags come from `sha256sum`, on the bytes that `StableKey` documents.
#[tokio::test]
async fn version_1_names_every_kind_of_key_and_tier() {
    async fn assert_tag<K: StableKey + Hash>(server: &Server, key: K, tag: &str) {
        let limiter = RedisLimiter::<K>::new(&store(server).await, "api", policy("1/d")).unwrap();
        assert!(limiter.check(&key).await.is_allowed());
        assert_eq!(server.keys(), [format!("dripgate:v1:{{{tag}}}:api:b")]);
        server.run("FLUSHALL");
    }
    let server = Server::start();
    let address = |text: &str| AddressKey::new(text.parse::<IpAddr>().unwrap());
    assert_tag(&server, (), "e3b0c44298fc1c149afbf4c8996fb924").await;
    assert_tag(&server, 42u64, "73475cb40a568e8da8a045ced110137e").await;
    assert_tag(&server, (7u32, "alice"), "e2d900f44453ad28eb588f47bff73b0a").await;
    assert_tag(&server, address("::ffff:192.0.2.1"), "37fcff24bf62035b2b08020afc08b4fe").await;
    assert_tag(&server, address("2001:db8::7"), "b22e912162f83195c2043c77ed6a9509").await;

    let file = "default = 'free plan'\nkeep_usage = false\n[tiers]\n'free plan' = '1/d'";
    let tiers = toml::from_str(file).unwrap();
    let limiter = RedisTieredLimiter::<str>::new(&store(&server).await, "api", tiers).unwrap();
    assert!(limiter.check("alice").await.is_allowed());
    let own = |tiers: &mut Tiers<String>| _ = tiers.assign_policy("alice", policy("2/d"));
    limiter.update_tiers(own).unwrap();
    assert!(limiter.check("alice").await.is_allowed());
    assert_eq!(
        server.keys(),
        ["custom", "free%20plan"].map(|tier| format!("{ALICE}:api:{tier}:b"))
    );
}

/// Every field differs here, so that none can trade places with another.
#[tokio::test]
async fn version_1_keeps_fractions_refunds_and_history_in_their_places() {
    let server = Server::start();
    let (store, clock) = store_at_now(&server).await;
    let [bucket, counter, log] = [0, 3, 4].map(|index| limiter(&store, "api", PINNED[index].0));
    let receipt = bucket.acquire("alice", 2).await.unwrap();
    for limiter in [&bucket, &counter, &log] {
        assert!(limiter.check_n("alice", 7).await.is_allowed());
    }
    clock.advance(Duration::from_secs(2));
    receipt.refund();
    store.flush().await;
    clock.advance(Duration::from_secs(29));
    for limiter in [&bucket, &counter, &log] {
        assert!(limiter.check_n("alice", 3).await.is_allowed());
    }
    let (later, sixth) = (NOW + 31_000_000, 1_024_000_000);
    let stored: [(&str, &[&[u64]]); 3] = [
        ("b", &[&[later, 1_024, 6 * sixth, 5, sixth, 10, 2 * sixth, 2]]),
        ("c60000000", &[&[MINUTE_OPENED + 60_000_000, 7, 3]]),
        ("l60000000", &[&[NOW, 0, 7], &[later, 7, 10]]),
    ];
    for (shape, entries) in stored {
        let key = format!("{ALICE}:api:{shape}");
        let values: Vec<Vec<u8>> = match shape.starts_with('l') {
            true => server.command(&["LRANGE", &key, "0", "-1"]),
            false => vec![server.command(&["GET", &key])],
        };
        let fields: Vec<_> = values.iter().map(|value| value[9..].to_vec()).collect();
        assert_eq!(fields, Vec::from_iter(entries.iter().map(|entry| doubles(entry))), "{shape}");
    }
}

#[tokio::test]
async fn version_1_has_calendars_turns_and_lists_of_shapes() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    let stored = |end: &str| server.command::<Vec<u8>>(&["GET", &format!("{ALICE}:{end}")]);
    let daily = limiter(&store, "daily", "1/s");
    assert!(daily.under(policy("10/day in Europe/Paris")).check_n("alice", 3).await.is_allowed());
    // It is 09:00 in Paris.
    let (shape, ends) = ("k86400000000.Europe%2FParis", MINUTE_OPENED + 15 * 3_600_000_000);
    assert_eq!(stored(&format!("daily:{shape}"))[9..], doubles(&[ends - 86_400_000_000, 3]));
    assert_eq!(
        stored("daily:shapes"),
        [&[1], &doubles(&[2 * ends - NOW])[..], shape.as_bytes(), &[0]].concat()
    );

    let bucket = limiter(&store, "api", "10/min");
    assert!(bucket.check_n("alice", 10).await.is_allowed());
    let first = bucket.reserve("alice", 6).await.unwrap();
    assert!(bucket.reserve("alice", 1).await.is_ok());
    first.cancel();
    store.flush().await;
    assert_eq!(stored("api:b:turns")[9..], doubles(&[17, 6, 13, 4, 10, 16]));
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
    // The slower instance is always refused, so it never converts the debt.
    assert_eq!(admitted, 1_000);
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

#[tokio::test]
async fn a_key_of_another_type_is_left_alone_too() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    let others: Vec<_> = (0..10).map(|number| number.to_string()).collect();
    for (text, shape, _) in &PINNED[..4] {
        let (key, limiter) = (format!("{ALICE}:api:{shape}"), limiter(&store, "api", text));
        for (write, kind, company) in [("RPUSH", "list", 0), ("SADD", "set", 10)] {
            server.command::<()>(&[write, &key, "theirs"]);
            let keys = others[..company].iter().map(String::as_str).chain(["alice"]);
            let checks = futures_util::future::join_all(keys.map(|key| limiter.check(key))).await;
            assert_eq!(checks.iter().position(|it| it.is_degraded()), Some(company), "{text}");
            assert_eq!(server.command::<String>(&["TYPE", &key]), kind);
            limiter.reset("alice").await.unwrap();
            assert!(!limiter.peek("alice").await.is_degraded());
        }
    }
}

#[tokio::test]
async fn a_from_first_window_lists_its_calls_beside_a_count_that_any_release_reads() {
    let server = Server::start();
    let (store, clock) = store_at_now(&server).await;
    let (limiter, key) = (limiter(&store, "api", PINNED[2].0), format!("{ALICE}:api:f60000000"));
    let fields = |key: &str| server.command::<Vec<u8>>(&["GET", key]).split_off(9);
    let first = limiter.acquire("alice", 2).await.unwrap();
    clock.advance(Duration::from_secs(5));
    assert!(limiter.check("alice").await.is_allowed());
    let (opened, second) = (NOW - 500, NOW - 500 + 5_000_000);
    assert_eq!(fields(&key), doubles(&[opened, 3]));
    assert_eq!(fields(&format!("{key}:calls")), doubles(&[3, second, opened]));
    first.refund();
    store.flush().await;
    assert_eq!((fields(&key), server.keys()), (doubles(&[second, 1]), vec![key]));
}
