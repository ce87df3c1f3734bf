//! Blocks, by hand and when limited.

use std::time::Duration;

use dripgate::fleet::{RedisLimiter, RedisTieredLimiter, WhenAway, check_all};
use dripgate::http::{RateLimitLayer, Rule};
use dripgate::{ErrorKind, Limiter, Outcome, Policy, Tier, Tiers};

use crate::arithmetic::{EVERY_ALGORITHM, assert_same, clock_at};
use crate::layer::{API_KEY, get};
use crate::{Server, limiter, policy, store, store_on};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3_600);

#[tokio::test]
async fn two_instances_decide_as_one_engine() {
    let server = Server::start();
    for (seed, text) in (0..).zip(EVERY_ALGORITHM.iter().chain(&EVERY_ALGORITHM)) {
        let (mut random, clock) = (fastrand::Rng::with_seed(seed), clock_at(1_800_000_000));
        let (store, automatic) = (store_on(&server, &clock).await, SECOND * (seed as u32 / 7));
        let instances = [(); 2].map(|()| {
            let builder = RedisLimiter::<str>::builder(&store, seed.to_string(), policy(text));
            builder.max_keys(8).block_when_limited(automatic).build().unwrap()
        });
        let local = Limiter::<str>::builder(policy(text)).max_keys(8).clock(clock.clone());
        let local = local.block_when_limited(automatic).build().unwrap();
        for step in 0..300 {
            clock.advance(Duration::from_millis(random.u64(..400)));
            let (shared, key) = (&instances[random.usize(..2)], ["a", "b"][random.usize(..2)]);
            let (cost, context) = (random.u64(..23) / random.u64(1..4), format!("{text}, {step}"));
            match random.u8(..12) {
                0 => {
                    let length = Duration::from_millis(random.u64(..3_000));
                    shared.block_for(key, length).await.unwrap();
                    local.block_for(key, length).unwrap();
                }
                1 => _ = (shared.unblock(key).await.unwrap(), local.unblock(key)),
                2 => _ = (shared.reset(key).await.unwrap(), local.reset(key)),
                3 => assert_same(shared.charge(key, 2).await, local.charge(key, 2), &context),
                4 => assert_eq!(shared.take_up_to(key, cost).await, local.take_up_to(key, cost)),
                5 => {
                    let shared = shared.reserve(key, cost).await.map(|it| it.decision());
                    let local = local.reserve(key, cost).map(|it| it.decision());
                    let [shared, local] = [shared, local].map(|it| it.unwrap_or_else(|it| it));
                    assert_same(shared, local, &context);
                }
                _ => {
                    assert_same(shared.check_n(key, cost).await, local.check_n(key, cost), &context)
                }
            }
            assert_same(shared.peek_n(key, cost).await, local.peek_n(key, cost), &context);
        }
    }
}

#[tokio::test]
async fn a_block_is_stored_with_its_end_and_expires() {
    let server = Server::start();
    let limiter = limiter(&store(&server).await, "api", "5/h");
    limiter.block_for("alice", HOUR).await.unwrap();
    let names = ["2bd806c97f0e00af1a1fc3328fa763a9", "any"];
    assert_eq!(server.keys(), names.map(|tag| format!("dripgate:v1:{{{tag}}}:api:block")));
    let [now, _]: [f64; 2] = server.command(&["TIME"]);
    for key in server.keys() {
        let value: Vec<u8> = server.command(&["GET", &key]);
        let left = f64::from_le_bytes(value[1..].try_into().unwrap()) / 1e6 - now;
        assert!(value[0] == 1 && (3_500.0..3_601.0).contains(&left));
        assert!((3_500..=3_600).contains(&server.command::<i64>(&["TTL", &key])));
    }
    limiter.block_for("alice", Duration::MAX).await.unwrap();
    assert!(limiter.check("alice").await.retry_after().unwrap() > 100 * 365 * 24 * HOUR);
}

#[tokio::test]
async fn a_block_holds_in_every_tier_and_a_tier_sets_its_own_length() {
    let (server, clock) = (Server::start(), clock_at(100));
    let store = store_on(&server, &clock).await;
    let mut tiers = Tiers::new("free", policy("1/s"));
    tiers.set_tier("paid", Tier::new(policy("1/s")).block_when_limited(5 * SECOND));
    tiers.set_tier_policy("staff", Policy::unlimited());
    let [one, two] = [(); 2].map(|()| {
        let builder = RedisTieredLimiter::<str>::builder(&store, "api", tiers.clone());
        builder.block_when_limited(HOUR).build().unwrap()
    });
    for (key, length) in [("free", HOUR), ("paid", 5 * SECOND)] {
        assert!(one.in_tier(key).check(key).await.is_allowed());
        let refusal = one.in_tier(key).check(key).await;
        assert_eq!((refusal.outcome(), refusal.retry_after()), (Outcome::Limited, Some(length)));
        for tier in ["staff", "free", "paid"] {
            let refusal = two.in_tier(tier).check(key).await;
            assert_eq!(
                (refusal.outcome(), refusal.retry_after()),
                (Outcome::Blocked, Some(length))
            );
        }
    }
    one.unblock("free").await.unwrap();
    assert!(two.in_tier("staff").check("free").await.is_allowed());

    let lenient = Tier::new(policy("1/s")).block_when_limited(Duration::ZERO);
    one.update_tiers(|tiers| _ = tiers.set_tier("free", lenient)).unwrap();
    assert_eq!(one.check("free").await.retry_after(), Some(SECOND));
}

#[tokio::test]
async fn unlimited_keys_ask_once_a_second_while_there_are_no_blocks() {
    let (server, clock) = (Server::start(), clock_at(100));
    let store = store_on(&server, &clock).await;
    let [one, two] = [(); 2].map(|()| limiter(&store, "api", "unlimited"));
    server.count_scripts();
    assert_eq!((crate::flood(&two, "key", 1, 100).await, server.scripts()), (100, 1));
    one.block_for("key", HOUR).await.unwrap();
    assert_eq!(one.check("key").await.outcome(), Outcome::Blocked);
    clock.advance(SECOND);
    assert_eq!(two.check("key").await.retry_after(), Some(HOUR - SECOND));
}

#[tokio::test]
async fn a_leased_key_keeps_its_stock_and_its_flood_off_the_server() {
    let (server, clock) = (Server::start(), clock_at(100));
    let store = store_on(&server, &clock).await;
    let builder = || RedisLimiter::<str>::builder(&store, "api", policy("10/d")).leased(5);
    let [one, two] = [(); 2].map(|()| builder().build().unwrap());
    assert_eq!(one.check("key").await.remaining(), 4);
    one.block_for("key", HOUR).await.unwrap();
    server.count_scripts();
    for _ in 0..100 {
        for instance in [&one, &two] {
            let refusal = instance.check("key").await;
            assert_eq!((refusal.outcome(), refusal.retry_after()), (Outcome::Blocked, Some(HOUR)));
        }
    }
    assert!(server.scripts() <= 4);
    assert!(two.check_n("key", 10).await.retry_after().unwrap() >= 12 * HOUR);
    two.unblock("key").await.unwrap();
    clock.advance(SECOND);
    assert_eq!(crate::flood(&one, "key", 1, 20).await, 9);
}

#[tokio::test]
async fn a_leased_keys_first_refusal_blocks_it_everywhere() {
    let (server, clock) = (Server::start(), clock_at(100));
    let store = store_on(&server, &clock).await;
    let builder = RedisLimiter::<str>::builder(&store, "api", policy("10/min")).leased(5);
    let leased = builder.block_when_limited(HOUR).build().unwrap();
    assert_eq!(crate::flood(&leased, "key", 1, 10).await, 10);
    assert_eq!(leased.peek("key").await.outcome(), Outcome::Limited);
    let refusal = leased.check("key").await;
    assert_eq!((refusal.outcome(), refusal.retry_after()), (Outcome::Limited, Some(HOUR)));
    assert_eq!(limiter(&store, "api", "10/min").check("key").await.outcome(), Outcome::Blocked);
    clock.advance(HOUR);
    assert!(leased.check("key").await.is_allowed());
}

#[tokio::test]
async fn in_a_group_a_block_charges_none_and_each_refusal_starts_its_own() {
    let (server, clock) = (Server::start(), clock_at(100));
    let store = store_on(&server, &clock).await;
    let builder = RedisLimiter::<str>::builder(&store, "strict", policy("1/min"));
    let strict = builder.block_when_limited(HOUR).build().unwrap();
    let plain = limiter(&store, "plain", "5/min");
    limiter(&store, "plain", "5/min").block_for("key", SECOND).await.unwrap();
    assert!(strict.check("key").await.is_allowed());
    let mut both = [plain.limit("key"), strict.limit("key")];
    assert_eq!(check_all(&mut both, 1).await.decision().retry_after(), Some(HOUR));
    let outcomes = both.each_ref().map(|limit| limit.decision().unwrap().outcome());
    assert_eq!(outcomes, [Outcome::Blocked, Outcome::Limited]);
    clock.advance(60 * SECOND);
    assert_eq!(check_all(both, 1).await.decision().outcome(), Outcome::Blocked);
    assert_eq!(plain.peek("key").await.remaining(), 5);
}

#[tokio::test]
async fn every_fallback_keeps_the_blocks_that_it_knows() {
    let (mut server, clock) = (Server::start(), clock_at(100));
    let store = store_on(&server, &clock).await;
    limiter(&store, "api", "2/min").block_for("met", HOUR).await.unwrap();
    let instances = [WhenAway::LocalShare, WhenAway::Admit, WhenAway::Refuse].map(|when_away| {
        let builder = RedisLimiter::<str>::builder(&store, "api", policy("2/min"));
        builder.when_away(when_away).block_when_limited(HOUR).build().unwrap()
    });
    for instance in &instances {
        assert_eq!(instance.check("met").await.outcome(), Outcome::Blocked);
    }
    server.kill();
    for instance in &instances {
        let error = instance.block_for("set", HOUR).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        for key in ["met", "set"] {
            let refusal = instance.check(key).await;
            assert_eq!((refusal.outcome(), refusal.retry_after()), (Outcome::Blocked, Some(HOUR)));
            assert!(refusal.is_degraded() && instance.check_n(key, 0).await.is_allowed());
        }
    }
    let share = &instances[0];
    share.set_instances(1).unwrap();
    assert!(share.check_n("new", 2).await.is_allowed());
    assert_eq!(share.check("new").await.retry_after(), Some(HOUR));
    clock.advance(HOUR - SECOND);
    assert_eq!(share.check("new").await.outcome(), Outcome::Blocked);
    clock.advance(SECOND);
    assert_eq!(share.check("met").await.remaining(), 1);
}

#[tokio::test]
async fn the_layer_obeys_a_block_whether_central_or_leased() {
    let (server, clock) = (Server::start(), clock_at(100));
    let store = store_on(&server, &clock).await;
    let builder = |name| RedisLimiter::<str>::builder(&store, name, policy("10/min"));
    for builder in [builder("central"), builder("leased").leased(5)] {
        let limiter = builder.build().unwrap();
        let layer = RateLimitLayer::new(Rule::by_header(limiter.clone(), API_KEY));
        assert_eq!(get(&layer, "/", Some("alice")).await.0, 200);
        limiter.block_for("alice", HOUR).await.unwrap();
        let (status, field) = get(&layer, "/", Some("alice")).await;
        assert!(status == 429 && field.ends_with("r=0;t=3600"), "{status} {field}");
        limiter.unblock("alice").await.unwrap();
        assert_eq!(get(&layer, "/", Some("alice")).await.0, 200);
    }
}
