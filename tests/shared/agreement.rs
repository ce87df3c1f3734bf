//! Processes get the answers that one limiter in memory gives.

use std::net::IpAddr;
use std::time::Duration;

use dripgate::fleet::StableKey;
use dripgate::{
    AddressKey, DirectLimiter, ErrorKind, Limiter, Outcome, SharedKey, TieredLimiter, Tiers,
};

use crate::host::{Host, KEY, policy};

const POLICIES: [&str; 8] = [
    "10/s",
    "20/s burst 5",
    "leaky-bucket 10/s",
    "fixed-window 10/s",
    "fixed-window 300/s",
    "fixed-window 10/s from-first",
    "sliding-counter 10/s",
    "40/month",
];

#[test]
fn workers_with_any_policies_answer_as_one_limiter_under_those_policies() {
    for seed in 0..40 {
        let (host, mut random) = (Host::new(), fastrand::Rng::with_seed(seed));
        let texts = [0; 3].map(|_| random.choice(POLICIES).unwrap());
        let sized = host.builder(texts[2]).max_keys(100).build().unwrap();
        let (workers, model) =
            ([host.worker(texts[0]), host.worker(texts[1]), sized], host.in_memory("1/s"));
        for step in 0..600 {
            let (index, key, cost) =
                (random.usize(..3), ["a", "b"][random.usize(..2)], random.u64(1..5));
            let (worker, model) = (&workers[index], model.under(policy(texts[index])));
            match random.u32(..40) {
                0 => drop((worker.reset(key), model.reset(key))),
                1 => _ = (worker.under(worker.policy()).credit(key, cost), model.credit(key, cost)),
                2 => assert_eq!(
                    worker.block_for(key, Duration::from_millis(300)),
                    model.block_for(key, Duration::from_millis(300))
                ),
                3 => drop((worker.unblock(key), model.unblock(key))),
                4..12 => host.pass(random.u64(..400)),
                _ => {
                    let (got, due) = (worker.check_n(key, cost), model.check_n(key, cost));
                    let figures = [got, due].map(|it| (it.outcome(), it.used(), it.remaining()));
                    assert_eq!(figures[0], figures[1], "seed {seed}, step {step}, {texts:?}");
                }
            }
        }
    }
}

#[test]
fn a_table_that_one_worker_grows_is_whole_for_the_others_and_after_a_restart() {
    let host = Host::new();
    let workers = [host.worker("2/day"), host.worker("2/day")];
    let keys: Vec<_> = (0..60_000).map(|key| key.to_string()).collect();
    for (index, key) in keys.iter().enumerate() {
        assert!(workers[index / 7 % 2].check(key).is_allowed());
    }
    assert!(keys.iter().all(|key| workers[1].check(key).remaining() == 0));
    drop(workers);
    let restarted = host.worker("2/day");
    assert!(keys.iter().all(|key| restarted.check(key).outcome() == Outcome::Limited));
    assert_eq!(restarted.stats().keys_in_debt, keys.len());
}

#[test]
fn keys_of_any_type_are_their_stable_bytes() {
    #[derive(Hash)]
    struct Member(u32);
    impl StableKey for Member {
        fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
            write(b"member-");
            write(&[b'0'; 300]);
            self.0.write_key(write);
        }
    }
    #[allow(unsafe_code)]
    // SAFETY: it has no lifetime.
    unsafe impl SharedKey for Member {}
    fn spend<K: SharedKey + std::hash::Hash>(host: &Host, key: K) {
        let builder = Limiter::builder(policy("9/h")).clock(host.clock.clone());
        assert!(builder.shared(host.path()).build().unwrap().check(&key).is_allowed());
    }
    let (host, address) = (Host::new(), "192.0.2.1".parse::<IpAddr>().unwrap());
    spend(&host, 42u64);
    spend(&host, 42i8);
    spend(&host, address);
    spend(&host, AddressKey::new(address));
    spend(&host, Member(7));
    let direct = DirectLimiter::builder(policy("9/h")).clock(host.clock.clone());
    assert!(direct.shared(host.path()).build().unwrap().check_n(3).is_allowed());

    let (text, member) = (host.worker("9/h"), format!("member-{}7", "0".repeat(300)));
    assert_eq!(["42", "192.0.2.1", &member, ""].map(|key| text.peek(key).used()), [2, 2, 1, 3]);
}

#[test]
fn a_tuple_and_a_type_of_the_users_may_borrow() {
    #[derive(Hash)]
    struct Name<'a>(&'a str);
    impl StableKey for Name<'_> {
        fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
            self.0.write_key(write);
        }
    }
    #[allow(unsafe_code)]
    // SAFETY: its `StableKey` is for every lifetime.
    unsafe impl SharedKey for Name<'_> {}
    let host = Host::new();
    let names: Limiter<Name<'static>> =
        Limiter::builder(policy("1/h")).shared(host.path()).build().unwrap();
    let pairs =
        Limiter::<(u8, &'static str)>::builder(policy("1/h")).shared(host.path()).build().unwrap();
    let name = String::from("alice");
    assert_eq!([0; 2].map(|_| pairs.check(&(1, &name)).is_allowed()), [true, false]);
    assert_eq!([0; 2].map(|_| names.check(&Name(&name)).is_allowed()), [true, false]);
}

#[test]
fn workers_with_different_tiers_share_each_keys_usage() {
    for keep_usage in [true, false] {
        let host = Host::new();
        let build = |names: [&str; 2]| {
            let mut tiers = Tiers::new(names[0], policy("100/month"));
            tiers.set_tier_policy(names[1], policy("100/month")).set_keep_usage(keep_usage);
            TieredLimiter::<str>::builder(tiers)
                .clock(host.clock.clone())
                .shared(host.path())
                .build()
                .unwrap()
        };
        let old = build(["free", "pro"]);
        assert!(old.in_tier("pro").check_n("a", 60).is_allowed());
        let new = build(["trial", "pro"]);
        assert!(new.check_n("b", 70).is_allowed());

        assert_eq!(new.in_tier("pro").peek("a").used(), 60);
        assert_eq!(old.check("b").used(), if keep_usage { 71 } else { 1 });
        old.update_tiers(|tiers| _ = tiers.assign("a", "pro")).unwrap();
        assert_eq!(old.check("a").used(), 61);
        old.reset("b");
        assert_eq!(new.peek("b").used(), 0);
    }
}

#[test]
fn a_tool_sees_the_servers_policy_and_each_count() {
    let host = Host::new();
    assert_eq!(Limiter::<str>::open(host.path()).unwrap_err().kind(), ErrorKind::Io);
    assert!(!host.path().exists());

    let server = Limiter::<str>::builder(policy("5/day")).shared(host.path()).build().unwrap();
    server.set_policy(policy("7/day")).unwrap();
    assert!(server.check_n(KEY, 2).is_allowed());
    assert!(server.under(policy("sliding-counter 90/30d")).check_n(KEY, 30).is_allowed());

    let tool = Limiter::<str>::open(host.path()).unwrap();
    let mut usage = tool.usage(KEY);
    usage.sort_by_key(|(_, used)| *used);
    assert_eq!(usage, [(policy("7/day"), 2), (policy("sliding-counter 90/30d"), 30)]);
    assert_eq!(tool.peek(KEY).remaining(), 5);
    tool.reset(KEY);
    assert_eq!(server.usage(KEY), []);
}

#[test]
fn a_log_is_refused_wherever_it_is_asked_for() {
    let (host, log) = (Host::new(), policy("sliding-log 5/min"));
    let names_another =
        |error: dripgate::Error| assert!(error.to_string().contains("sliding-counter"), "{error}");
    names_another(host.builder("sliding-log 5/min").build().unwrap_err());
    assert!(!host.path().exists());

    let worker = host.worker("5/min");
    names_another(worker.replace_policy(log).unwrap_err());
    let under = worker.under(log);
    for refusal in [
        under.check(KEY),
        under.peek(KEY),
        under.charge(KEY, 1),
        under.acquire(KEY, 1).unwrap_err(),
        under.reserve(KEY, 1).unwrap_err(),
        under.wait(KEY, 1).blocking().unwrap_err(),
        dripgate::check_all([worker.limit(KEY), under.limit(KEY)], 1).decision(),
    ] {
        assert_eq!((refusal.outcome(), refusal.retry_after()), (Outcome::Unsupported, None));
        assert!(refusal.to_string().contains("cannot keep a sliding log"), "{refusal}");
    }

    let tiered = |tiers| TieredLimiter::<str>::builder(tiers).shared(host.path()).build();
    names_another(tiered(Tiers::new("free", log)).unwrap_err());
    let tiered = tiered(Tiers::new("free", policy("5/min"))).unwrap();
    names_another(tiered.update_tiers(|tiers| _ = tiers.assign_policy(KEY, log)).unwrap_err());
}

#[test]
fn past_the_last_policy_new_rates_are_refused_and_known_ones_work() {
    let host = Host::new();
    let worker = host.worker("1/s");
    let check =
        |count: u64| worker.under(policy(&format!("{count}/day"))).check(&count.to_string());
    assert!((1..=4_092).all(|count| check(count).is_allowed()));
    assert_eq!(check(5_000).outcome(), Outcome::TableFull);
    assert_eq!(check(77).used(), 2);
    let error = worker.set_policy(policy("2/s")).unwrap_err();
    assert!(error.to_string().contains("4093 different bucket rates"), "{error}");
    assert!(host.worker("1/s").check(KEY).is_allowed());
}

#[test]
fn a_lockout_holds_across_workers() {
    let (host, lockout) = (Host::new(), Duration::from_secs(900));
    let text = "fixed-window 5/15min from-first";
    let workers = [0; 2].map(|_| host.builder(text).block_when_limited(lockout).build().unwrap());
    for (key, policy) in [("own", None), ("brought", Some(policy("5/h")))] {
        let check = |worker: &Limiter<str>| {
            policy.map_or_else(|| worker.check(key), |it| worker.under(it).check(key))
        };
        assert!((0..5).all(|attempt| check(&workers[attempt % 2]).is_allowed()));
        host.pass(1_000);
        assert_eq!(check(&workers[1]).retry_after(), Some(lockout));
        assert_eq!(check(&workers[0]).outcome(), Outcome::Blocked);
    }
}

#[test]
fn a_tool_charges_the_default_tiers_own_count() {
    let host = Host::new();
    let mut tiers = Tiers::new("free", policy("5/h"));
    tiers.set_keep_usage(false);
    let server = TieredLimiter::<str>::builder(tiers).shared(host.path()).build().unwrap();
    assert!(server.check_n(KEY, 4).is_allowed());

    let tool = Limiter::<str>::open(host.path()).unwrap();
    assert_eq!([0; 2].map(|_| tool.check(KEY).is_allowed()), [true, false]);
    assert_eq!(server.peek(KEY).used(), 5);
}
