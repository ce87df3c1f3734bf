//! Several limits, tiers, receipts and settings.

use std::time::Duration;

use dripgate::fleet::{RedisLimiter, RedisStore, RedisTieredLimiter, acquire_all, check_all};
use dripgate::{ErrorKind, ManualClock, Outcome, Policy, Tiers};

use crate::{PATIENT, Server, limiter, policy, store, store_on};

#[tokio::test]
async fn several_limits_take_one_script_and_a_refusal_charges_none() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    let minute = limiter(&store, "minute", "sliding-log 2/min");
    let second = limiter(&store, "second", "1/s");
    for (key, pair) in [("a", [&minute, &second]), ("b", [&second, &minute])] {
        let check = async || check_all(pair.map(|limiter| limiter.limit(key)), 1).await;
        server.count_scripts();
        assert!(check().await.is_allowed());
        assert_eq!(check().await.refused_by(), Some("second"));
        assert_eq!(server.scripts(), 2);
        clock.advance(Duration::from_secs(1));
        assert!(check().await.is_allowed());
        let both = check().await;
        assert_eq!(both.refused_by(), Some("minute"));
        assert_eq!(both.decision().retry_after(), Some(Duration::from_secs(59)));
    }
}

#[tokio::test]
async fn limits_that_cannot_share_a_script_are_rolled_back() {
    let (servers, clock) = ([Server::start(), Server::start()], ManualClock::new());
    let (here, there) = (store_on(&servers[0], &clock).await, store_on(&servers[1], &clock).await);
    let (roomy, tight) = (limiter(&here, "roomy", "10/h"), limiter(&there, "tight", "1/h"));
    let leased = RedisLimiter::<str>::builder(&here, "leased", policy("10/h")).leased(5);
    let leased = leased.build().unwrap();
    let all = || [&roomy, &leased, &tight].map(|limiter| limiter.limit("key"));
    assert!(check_all(all(), 1).await.is_allowed());
    assert_eq!(check_all(all(), 1).await.refused_at(), Some(2));
    assert_eq!(roomy.peek("key").await.remaining(), 9);
    assert_eq!(leased.peek("key").await.remaining(), 4);

    let twice = check_all([roomy.limit("key"), roomy.limit("key")], 6).await;
    assert_eq!(twice.decision().outcome(), Outcome::Impossible);
    assert_eq!(roomy.peek("key").await.remaining(), 9);

    let keys: Vec<_> = (0..100).map(|number| number.to_string()).collect();
    let many = || keys.iter().map(|key| tight.limit(key)).collect::<Vec<_>>();
    assert!(tight.check("99").await.is_allowed());
    assert_eq!(check_all(many(), 1).await.refused_at(), Some(99));
    tight.reset("99").await.unwrap();
    assert!(check_all(many(), 1).await.is_allowed());
}

#[tokio::test]
async fn a_group_that_is_dropped_halfway_charges_none() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    let central = limiter(&store, "central", "10/h");
    let leased = RedisLimiter::<str>::builder(&store, "leased", policy("1/h")).leased(1);
    let leased = leased.build().unwrap();
    assert!(leased.check("key").await.is_allowed());
    let both = check_all([central.limit("key"), leased.limit("key")], 1);
    assert!(futures_util::FutureExt::now_or_never(both).is_none());
    crate::eventually("it is back", async || central.peek("key").await.remaining() == 10).await;
}

#[tokio::test]
async fn one_receipt_settles_all_but_a_fixed_cost() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    let (calls, tokens) = (limiter(&store, "calls", "5/min"), limiter(&store, "tokens", "900/min"));
    let queue = limiter(&store, "queue", "leaky-bucket 5/s queue 4");
    for (actual, left, delay) in [(100, 800, 0), (700, 100, 200)] {
        let queued = queue.limit("a").queued().fixed_cost(1);
        let limits = [calls.limit("a").fixed_cost(1), tokens.limit("a"), queued];
        let receipt = acquire_all(limits, 500).await.unwrap();
        assert_eq!(receipt.delay(), Duration::from_millis(delay));
        receipt.settle(actual);
        assert_eq!(tokens.peek("a").await.remaining(), left);
    }
    assert_eq!(calls.peek("a").await.remaining(), 3);
}

#[tokio::test]
async fn ten_parallel_wrong_passwords_let_three_through() {
    let server = Server::start();
    let failures = limiter(&store(&server).await, "logins", "sliding-log 3/15min");
    assert_eq!(crate::flood(&failures, "alice", 10, 1).await, 3);
}

#[tokio::test]
async fn a_receipt_outlives_its_limiter_and_settles_from_any_thread() {
    let server = Server::start();
    let receipt = limiter(&store(&server).await, "api", "10/h").acquire("key", 0).await.unwrap();
    std::thread::spawn(|| receipt.settle(7)).join().unwrap();
    let other = limiter(&store(&server).await, "api", "10/h");
    crate::eventually("it is charged", async || other.peek("key").await.remaining() == 3).await;
}

#[tokio::test]
async fn tiers_are_shared_and_change_while_running() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    let mut tiers = Tiers::new("free", policy("2/min"));
    tiers.set_tier_policy("paid", policy("100/min")).assign("alice", "paid");
    tiers.assign_policy("bob", policy("fixed-window 7/h"));
    tiers.assign_policy("monitor", Policy::unlimited()).assign_policy("mallory", Policy::blocked());
    let [one, two] =
        [(); 2].map(|()| RedisTieredLimiter::<str>::new(&store, "api", tiers.clone()).unwrap());
    for (key, burst) in [("alice", 100), ("bob", 7), ("carol", 2)] {
        assert_eq!(one.check(key).await.remaining(), burst - 1);
        assert_eq!(two.check(key).await.remaining(), burst - 2);
    }
    assert_eq!(one.check("monitor").await.remaining(), u64::MAX);
    assert_eq!(one.in_tier("paid").check("mallory").await.outcome(), Outcome::Blocked);
    assert_eq!(one.in_tier("paid").check("carol").await.remaining(), 97);
    assert_eq!(server.keys().iter().filter(|key| key.ends_with("}:api:b")).count(), 2);

    let set_paid = |text: &'static str| {
        one.update_tiers(|tiers| {
            tiers.set_tier_policy("paid", policy(text));
        })
    };
    set_paid("10/min").unwrap();
    assert_eq!(one.peek("alice").await.remaining(), 8);
    assert_eq!(set_paid("sliding-log 5/s").unwrap_err().kind(), ErrorKind::CannotCarryOver);
    assert_eq!(set_paid("7/31536000000000001ns").unwrap_err().kind(), ErrorKind::InvalidPolicy);
    assert_eq!(one.policy("alice"), policy("10/min"));
    one.replace_tiers(tiers.set_tier_policy("paid", policy("sliding-log 5/s")).clone()).unwrap();
    assert_eq!(one.peek("alice").await.remaining(), 5);
    assert_eq!(one.peek("bob").await.remaining(), 5);
}

#[tokio::test]
async fn another_algorithm_takes_a_replacement() {
    let server = Server::start();
    let limiter = limiter(&store(&server).await, "api", "1/h");
    let receipt = limiter.acquire("key", 1).await.unwrap();
    let error = limiter.set_policy(policy("sliding-log 1/h")).unwrap_err();
    assert!(error.kind() == ErrorKind::CannotCarryOver && error.to_string().contains("replace_"));
    limiter.replace_policy(policy("sliding-log 1/h")).unwrap();
    assert!(limiter.check("key").await.is_allowed());
    receipt.refund();
    assert!(!limiter.check("key").await.is_allowed());
}

#[tokio::test]
async fn bad_settings_name_their_cause() {
    let server = Server::start();
    let builder = || RedisStore::builder(server.url());
    let stores = [
        (RedisStore::builder("127.0.0.1"), "as in `redis://"),
        (RedisStore::cluster([""; 0]), "at least one node"),
        (RedisStore::cluster([server.url()]), "cluster support disabled"),
        (builder().prefix("{shop}"), "the prefix"),
        (builder().prefix(""), "the prefix"),
        (builder().timeout(Duration::ZERO), "the timeout"),
        (builder().timeout(Duration::MAX), "the timeout"),
    ];
    for (builder, cause) in stores {
        let error = builder.connect().await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let store = store(&server).await;
    let builder = |name| RedisLimiter::<str>::builder(&store, name, policy("1/s"));
    let limiters = [
        (builder(""), "name"),
        (builder("api").instances(0), "instances"),
        (builder("api").leased(0), "block"),
        (builder("api").leased(1 << 24), "16777215"),
        (builder("api").max_keys(0), "max_keys"),
    ];
    for (builder, cause) in limiters {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_wrong_password_is_named_and_not_shown() {
    let server = Server::start();
    server.run(
        "ACL SETUSER app on >right-word ~dripgate:* +eval +evalsha +time +mget +set +del \
         +lindex +lrange +lset +ltrim +rpush +pexpire",
    );
    let url = |password| format!("redis://app:{password}@127.0.0.1:{}", server.port);
    let builder = RedisStore::builder(url("wrong-word"));
    let shown = format!("{builder:?}");
    let error = builder.connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("password"), "{error}");
    assert!(!format!("{shown} {error:?}").contains("wrong-word"));

    let store = RedisStore::builder(url("right-word")).timeout(PATIENT).connect().await.unwrap();
    let log = limiter(&store, "log", "sliding-log 5/h");
    let receipts = [log.acquire("key", 2).await.unwrap(), log.acquire("key", 2).await.unwrap()];
    receipts.into_iter().for_each(|receipt| receipt.settle(1));
    assert_eq!((log.peek("key").await.remaining(), store.last_error()), (3, None));
}

#[tokio::test]
async fn a_socket_file_and_resp3_work_too() {
    let server = Server::start();
    for (url, remaining) in [(server.socket_url(), 4), (server.url() + "?protocol=resp3", 3)] {
        let store = RedisStore::builder(url).timeout(PATIENT).connect().await.unwrap();
        assert_eq!(limiter(&store, "api", "5/h").check("key").await.remaining(), remaining);
    }
}

#[tokio::test]
async fn a_late_refund_does_not_shrink_the_next() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let limiter = limiter(&store_on(&server, &clock).await, "api", "10/10s");
    let first = limiter.acquire("key", 4).await.unwrap();
    assert!(limiter.check_n("key", 2).await.is_allowed());
    let last = limiter.acquire("key", 4).await.unwrap();
    clock.advance(Duration::from_secs(4));
    // The first charge has refilled, so its refund takes nothing off.
    first.refund();
    last.refund();
    assert_eq!(limiter.peek("key").await.remaining(), 8);
}

#[tokio::test]
async fn calls_can_be_spawned_and_a_compound_key_borrowed() {
    let server = Server::start();
    let store = store(&server).await;
    let logins = RedisLimiter::<(u32, &str)>::new(&store, "logins", policy("3/d")).unwrap();
    let tiers = Tiers::new("free", policy("3/d"));
    let tiered = RedisTieredLimiter::<str>::new(&store, "api", tiers).unwrap();
    let calls = tokio::spawn(async move {
        let name = String::from("alice");
        logins.acquire(&(7, &name), 1).await.unwrap().settle(2);
        let limits = [logins.limit(&(7, &name)), tiered.in_tier("free").limit(&name)];
        acquire_all(limits, 1).await.unwrap().decision().remaining()
    });
    assert_eq!(calls.await.unwrap(), 0);
}

#[tokio::test]
async fn cancelling_a_turn_refunds_the_groups_other_limits_in_full() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    let queue = limiter(&store, "queue", "leaky-bucket 1/h queue 5");
    let hourly = limiter(&store, "hourly", "10/h");
    let both = || [queue.limit("key").queued(), hourly.limit("key")];
    assert!(check_all(both(), 1).await.is_allowed());
    let waiting = acquire_all(both(), 1).await.unwrap();
    assert!(hourly.check("key").await.is_allowed());
    waiting.cancel();
    assert_eq!(hourly.peek("key").await.remaining(), 8);
}

#[tokio::test]
async fn cancelling_a_group_keeps_later_turns_in_a_queue_that_was_empty() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = store_on(&server, &clock).await;
    let [busy, idle] =
        ["busy", "idle"].map(|name| limiter(&store, name, "leaky-bucket 1/h queue 5"));
    assert!(busy.check("key").await.is_allowed());
    let both = [&busy, &idle].map(|queue| queue.limit("key").queued());
    let waiting = acquire_all(both, 1).await.unwrap();
    assert!(idle.reserve("key", 1).await.is_ok());
    waiting.cancel();
    for seconds in [0, 7_200] {
        assert_eq!(idle.reserve("key", 1).await.unwrap().delay(), Duration::from_secs(seconds));
    }
}
