//! What instances learn of each other through the server: their number, and the blocks.

use std::time::Duration;

use dripgate::Outcome;
use dripgate::fleet::{RedisLimiter, RedisStore};
use futures_util::future::join_all;

use crate::failure::hasty_store;
use crate::outage::{reopen, shut, start};
use crate::{Server, eventually, policy, store};

const HOUR: Duration = Duration::from_secs(3_600);

fn instance(store: &RedisStore) -> RedisLimiter<str> {
    RedisLimiter::new(store, "api", policy("100/month")).unwrap()
}

async fn agree_on(count: u32, fleet: &[RedisLimiter<str>]) {
    let agree = async || fleet.iter().all(|instance| instance.instances() == count);
    eventually("the instances know their number", agree).await;
}

/// An instance reads the list of blocks with each heartbeat, so after three it has read it afresh.
async fn three_heartbeats(server: &Server, instances: u64) {
    let due = server.calls_of("zrangebyscore") + 3 * instances;
    eventually("they have read the list", async || server.calls_of("zrangebyscore") >= due).await;
}

#[tokio::test]
async fn two_instances_with_no_settings_share_the_limit_when_the_server_freezes() {
    let server = Server::start();
    let fleet = [(); 2].map(|()| instance(&hasty_store(&server)));
    agree_on(2, &fleet).await;
    server.freeze();
    for instance in &fleet {
        let mut admitted = 0;
        for _ in 0..200 {
            admitted += u64::from(instance.check("key").await.is_allowed());
        }
        assert_eq!(admitted, 50);
    }
}

#[tokio::test]
async fn the_number_follows_the_fleet_unless_it_was_given() {
    let server = Server::start();
    let store = store(&server).await;
    let given = RedisLimiter::<str>::builder(&store, "api", policy("100/month")).instances(9);
    let other = RedisLimiter::<str>::new(&store, "other", policy("1/s")).unwrap();
    let (given, mut fleet) = (given.build().unwrap(), vec![instance(&store)]);
    agree_on(2, &fleet).await;
    fleet.extend([instance(&store), instance(&store)]);
    agree_on(4, &fleet).await;
    fleet.truncate(1);
    agree_on(2, &fleet).await;
    assert_eq!([given.instances(), other.instances()], [9, 1]);
}

#[tokio::test]
async fn a_ban_holds_in_an_instance_that_never_met_the_key_before_the_server_went() {
    let (mut server, clock, store) = start().await;
    let builder = RedisLimiter::<str>::builder(&store, "api", policy("1/month"));
    let (strict, early) = (builder.block_when_limited(HOUR).build().unwrap(), instance(&store));
    for key in ["by hand", "lifted", "lifted and set again"] {
        strict.block_for(key, HOUR).await.unwrap();
    }
    assert!(strict.check("automatic").await.is_allowed());
    assert!(!strict.check("automatic").await.is_allowed());
    three_heartbeats(&server, 2).await;
    for key in ["lifted", "lifted and set again"] {
        strict.unblock(key).await.unwrap();
    }
    strict.block_for("lifted and set again", HOUR).await.unwrap();
    let late = instance(&store);
    for _ in 0..4 {
        three_heartbeats(&server, 3).await;
    }
    server.kill();
    clock.advance(HOUR / 4);
    for instance in [early, late] {
        for key in ["by hand", "automatic", "lifted and set again"] {
            let refusal = instance.check(key).await;
            assert_eq!(
                (refusal.outcome(), refusal.retry_after()),
                (Outcome::Blocked, Some(HOUR * 3 / 4)),
                "{key}"
            );
        }
        assert!(instance.check("lifted").await.is_allowed());
    }
}

#[tokio::test]
async fn a_ban_that_is_set_as_the_server_goes_holds_in_its_own_limiter_and_database() {
    let mut server = Server::start();
    let connect = async |database| {
        let builder = RedisStore::builder(format!("{}/{database}", server.url()));
        builder.timeout(crate::PATIENT).connect().await.unwrap()
    };
    let stores = [connect(0).await, connect(0).await, connect(1).await];
    let [first, second, elsewhere] = stores.each_ref().map(instance);
    let other = RedisLimiter::<str>::new(&stores[1], "other", policy("100/month")).unwrap();
    let subscribers = || server.command::<String>(&["CLIENT", "LIST"]).matches(" sub=1 ").count();
    eventually("all listen", async || subscribers() == 3).await;
    // No instance can read the list, however soon it asks.
    server.run("ACL SETUSER default -zrangebyscore (+zrangebyscore ~*:block-ends)");
    first.block_for("key", HOUR).await.unwrap();
    server.kill();
    let is_blocked =
        async |it: &RedisLimiter<str>| it.peek("key").await.outcome() == Outcome::Blocked;
    eventually("the ban holds", async || is_blocked(&second).await).await;
    assert!(!is_blocked(&other).await && !is_blocked(&elsewhere).await);
}

#[tokio::test]
async fn a_ban_stops_another_instance_from_spending_its_lease() {
    let (_server, _, store) = start().await;
    let builder = RedisLimiter::<str>::builder(&store, "api", policy("1M/month"));
    let leased = builder.leased(100_000).build().unwrap();
    assert!(leased.check("key").await.is_allowed());
    instance(&store).block_for("key", HOUR).await.unwrap();
    eventually("it is refused", async || leased.check("key").await.outcome() == Outcome::Blocked)
        .await;
}

#[tokio::test]
async fn thousands_of_blocks_are_each_read_once_and_leave_the_list_when_they_end() {
    let (server, clock, store) = start().await;
    let (keys, first) = (Vec::from_iter((0..2_000).map(|key| key.to_string())), instance(&store));
    assert!(
        join_all(keys.iter().map(|key| first.block_for(key, HOUR))).await.iter().all(Result::is_ok)
    );
    let second = instance(&store);
    // One for listing each block, and one for each instance that reads it.
    eventually("both have read all", async || server.calls_of("zscore") >= 6_000).await;
    three_heartbeats(&server, 2).await;
    assert_eq!(server.calls_of("zscore"), 6_000);
    shut(&server);
    for key in &keys {
        assert_eq!(second.check(key).await.outcome(), Outcome::Blocked);
    }
    reopen(&server, &store).await;
    clock.advance(2 * HOUR);
    for key in &keys[..200] {
        first.block_for(key, HOUR).await.unwrap();
    }
    for set in ["block-ends", "block-changes"] {
        assert_eq!(
            server.command::<u64>(&["ZCARD", &format!("dripgate:v1:{{any}}:api:{set}")]),
            200
        );
    }
}

#[tokio::test]
async fn a_cluster_tells_the_number_and_the_blocks_too() {
    let mut nodes = crate::cluster::start(Vec::new).await;
    let builder = RedisStore::cluster(nodes.each_ref().map(Server::url)).timeout(crate::PATIENT);
    let store = builder.connect().await.unwrap();
    instance(&store).block_for("key", HOUR).await.unwrap();
    let fleet = [(); 2].map(|()| instance(&store));
    agree_on(2, &fleet).await;
    nodes.iter_mut().for_each(Server::kill);
    let refusal = fleet[1].check("key").await;
    assert_eq!((refusal.outcome(), refusal.is_degraded()), (Outcome::Blocked, true));
}
