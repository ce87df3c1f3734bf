//! State that release 0.2 stored, and fleets in which some instances still run it.

use std::time::Duration;

use dripgate::Tiers;
use dripgate::fleet::{RedisStore, RedisTieredLimiter};

use crate::format::{ALICE, MINUTE_OPENED, NOW, PINNED, doubles, store_at_now};
use crate::{Server, policy};

fn tiered(store: &RedisStore, text: &str, keep_usage: bool) -> RedisTieredLimiter<str> {
    let file = format!(
        "default = 'free'\nkeep_usage = {keep_usage}\n[tiers]\nfree = '{text}'\npro = '{text}'"
    );
    RedisTieredLimiter::new(store, "api", toml::from_str(&file).unwrap()).unwrap()
}

fn store_value(server: &Server, end: &str, fields: &[u64]) {
    let write = if end.ends_with("l60000000") { "RPUSH" } else { "SET" };
    let (key, value) =
        (format!("{ALICE}:api:{end}"), [vec![1], doubles(&[77]), doubles(fields)].concat());
    server.command::<()>(&[write.as_bytes(), key.as_bytes(), &value]);
}

#[tokio::test]
async fn a_count_under_a_tiers_name_opens_with_its_times_and_follows_the_key() {
    let server = Server::start();
    for (text, shape, fields) in PINNED {
        for moves_first in [false, true] {
            let (store, clock) = store_at_now(&server).await;
            server.run("FLUSHALL");
            store_value(&server, shape, fields);
            clock.advance(Duration::from_secs(5));
            let due = crate::limiter(&store, "api", text).peek("alice").await;
            server.command::<()>(&[
                "RENAME",
                &format!("{ALICE}:api:{shape}"),
                &format!("{ALICE}:api:free:{shape}"),
            ]);

            let limiter = tiered(&store, text, true);
            if moves_first {
                limiter.update_tiers(|tiers| _ = tiers.assign("alice", "pro")).unwrap();
            }
            assert_eq!((limiter.peek("alice").await, due.used()), (due, 3), "{text}");
            assert_eq!(limiter.in_tier("pro").check("alice").await.used(), 4, "{text}");
            assert_eq!(limiter.in_tier("free").check("alice").await.used(), 5, "{text}");
            limiter.in_tier("free").credit("alice", 4).await.unwrap();
            assert_eq!(limiter.in_tier("free").peek("alice").await.used(), 1, "{text}");
            limiter.in_tier("pro").reset("alice").await.unwrap();
            assert_eq!(server.keys(), [""; 0], "{text}");
        }
    }
}

#[tokio::test]
async fn a_count_of_a_keys_own_policy_opens() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    for (text, shape, fields) in PINNED {
        store_value(&server, &format!("custom:{shape}"), fields);
        let mut tiers = Tiers::new("free", policy("1/s"));
        tiers.assign_policy("alice", policy(text));
        let limiter = RedisTieredLimiter::<str>::new(&store, "api", tiers).unwrap();
        assert_eq!(limiter.check("alice").await.used(), 4, "{text}");
    }
}

#[tokio::test]
async fn a_count_that_was_kept_already_is_not_added_to_its_old_copy() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    store_value(&server, "free:w60000000", &[MINUTE_OPENED, 3]);
    store_value(&server, "w60000000", &[MINUTE_OPENED, 8]);
    let plan = [&[1], &doubles(&[NOW + 60_000_000])[..], b"w60000000"].concat();
    server.command::<()>(&[b"SET", format!("{ALICE}:api:plan").as_bytes(), &plan]);
    assert_eq!(tiered(&store, "fixed-window 10/min", true).check("alice").await.used(), 9);
}

#[tokio::test]
async fn an_old_instance_and_a_new_one_see_each_others_charges() {
    let server = Server::start();
    let (store, _) = store_at_now(&server).await;
    let new = tiered(&store, "fixed-window 10/min", true);
    // The old one reads and writes only this key.
    let old_admits = || {
        let value: Vec<u8> = server.command(&["GET", &format!("{ALICE}:api:free:w60000000")]);
        let count = value.last_chunk().map_or(0, |count| f64::from_le_bytes(*count) as u64);
        store_value(&server, "free:w60000000", &[MINUTE_OPENED, 10.min(count + 1)]);
        count < 10
    };
    let mut admitted = 0;
    for _ in 0..20 {
        admitted += u64::from(old_admits()) + u64::from(new.check("alice").await.is_allowed());
    }
    assert_eq!(admitted, 10);
}

#[tokio::test]
async fn instances_that_disagree_on_keep_usage_share_one_count() {
    let server = Server::start();
    for (seed, (text, ..)) in (0..).zip(PINNED) {
        let (mut random, (store, clock)) =
            (fastrand::Rng::with_seed(seed), store_at_now(&server).await);
        let fleet = [false, true].map(|keep_usage| tiered(&store, text, keep_usage));
        let alone = crate::limiter(&store, "alone", text);
        for step in 0..200 {
            clock.advance(Duration::from_secs(random.u64(..8)));
            let (instance, cost) = (&fleet[random.usize(..2)], random.u64(..4));
            assert_eq!(
                instance.check_n("alice", cost).await,
                alone.check_n("alice", cost).await,
                "{text}, {step}"
            );
        }
    }
}
