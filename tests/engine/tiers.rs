//! Tiers, per-key policies and their config file.

use std::thread;

use dripgate::{AddressKey, ErrorKind, ManualClock, Outcome, Policy, Tier, TieredLimiter, Tiers};

use crate::rig::{Expect, policy};

const CONFIG: &str = r#"
default = "free"

[tiers]
free = "2/min"
paid = { policy = "10/min", max_keys = 500, when_full = "refuse" }

[keys]
alice = "paid"
bob = "sliding-log 5/min"
monitor = "unlimited"
mallory = "blocked"
"#;

fn tiers(config: &str) -> Tiers<String> {
    toml::from_str(config).unwrap()
}

fn limiter() -> TieredLimiter<str> {
    TieredLimiter::builder(tiers(CONFIG)).clock(ManualClock::new()).build().unwrap()
}

#[test]
fn each_key_gets_its_tier_or_its_own_policy() {
    let limiter = limiter();
    limiter.check("anyone").passes().leaving(1);
    limiter.check("alice").passes().leaving(9);
    limiter.check("bob").passes().leaving(4);
    limiter.check_n("monitor", u64::MAX).passes();
    limiter.check("mallory").is(Outcome::Blocked);
    let capacities: Vec<_> = limiter.stats().iter().map(|(_, stats)| stats.capacity).collect();
    assert_eq!(capacities, [5_000_000, 500]);
}

#[test]
fn the_caller_chooses_a_tier_but_cannot_unblock_a_key() {
    let limiter = limiter();
    limiter.in_tier("paid").check("anyone").passes().leaving(9);
    limiter.in_tier("no such tier").check("anyone").passes().leaving(0);
    limiter.in_tier("paid").check("mallory").is(Outcome::Blocked);
}

#[test]
fn an_update_carries_usage_over_also_for_keys_that_change_tier() {
    let limiter = limiter();
    for key in ["anyone", "carol", "alice", "bob"] {
        limiter.check_n(key, 2).passes();
    }
    let edited = CONFIG.replace("10/min", "20/min").replace("5/min", "6/min") + "carol = 'paid'";
    limiter.set_tiers(tiers(&edited)).unwrap();
    for (key, remaining) in [("anyone", 0), ("carol", 18), ("alice", 18), ("bob", 4)] {
        assert_eq!(limiter.peek(key).remaining(), remaining, "{key}");
    }
    limiter.update_tiers(|tiers| _ = tiers.unassign("carol")).unwrap();
    limiter.peek("carol").gets_limited().leaving(0);
}

#[test]
fn a_bad_update_changes_nothing() {
    let limiter = limiter();
    limiter.check_n("alice", 4).passes();
    type Edit = fn(&mut Tiers<String>) -> &mut Tiers<String>;
    let edits: [(Edit, _); 5] = [
        (|tiers| tiers.assign("carol", "gold"), ErrorKind::InvalidConfig),
        (|tiers| tiers.remove_tier("paid"), ErrorKind::InvalidConfig),
        (
            |tiers| tiers.set_tier("new", Tier::new(policy("1/s")).max_log_entries(0)),
            ErrorKind::InvalidConfig,
        ),
        (
            |tiers| tiers.set_tier("new", Tier::new(policy("1/s")).max_keys(usize::MAX)),
            ErrorKind::OutOfMemory,
        ),
        (
            |tiers| tiers.set_tier_policy("paid", policy("fixed-window 1/h")),
            ErrorKind::CannotCarryOver,
        ),
    ];
    for (edit, kind) in edits {
        let update =
            limiter.update_tiers(|tiers| _ = edit(tiers.set_tier_policy("free", policy("9/s"))));
        assert_eq!(update.unwrap_err().kind(), kind);
        assert_eq!(limiter.policy("anyone"), policy("2/min"));
        limiter.peek("alice").passes().leaving(6);
    }
}

#[test]
fn replacing_resets_only_what_cannot_carry_over() {
    let limiter = limiter();
    for key in ["anyone", "alice"] {
        limiter.check_n(key, 2).passes();
    }
    limiter.replace_tiers(tiers(&CONFIG.replace("10/min", "fixed-window 7/h"))).unwrap();
    limiter.peek("alice").passes().leaving(7);
    limiter.peek("anyone").gets_limited();
}

#[test]
fn fifty_thousand_keys_have_policies_of_their_own() {
    let mut tiers = Tiers::<u64>::new("rest", Policy::blocked());
    for key in 1..=50_000u64 {
        tiers.assign_policy(key, policy(&format!("{}/min burst {key}", key % 1_000 + 1)));
    }
    let limiter = TieredLimiter::<u64>::builder(tiers).clock(ManualClock::new()).build().unwrap();
    assert!((1..=50_000).all(|key| limiter.check(&key).remaining() == key - 1));
    limiter.update_tiers(|tiers| _ = tiers.unassign(7u64)).unwrap();
    assert!((8..=50_000).all(|key| limiter.peek(&key).remaining() == key - 1));
    assert!(limiter.stats()[0].1.bytes < 50_000 * 300);
}

#[test]
fn updates_under_load_reset_no_unaffected_key() {
    let limiter = limiter();
    let admitted = thread::scope(|scope| {
        let caller =
            scope.spawn(|| (0..200_000).filter(|_| limiter.check("alice").is_allowed()).count());
        for key in (0..).take_while(|_| !caller.is_finished()) {
            limiter.update_tiers(|tiers| _ = tiers.assign((key % 50).to_string(), "paid")).unwrap();
        }
        caller.join().unwrap()
    });
    assert_eq!(admitted, 10);
}

#[test]
fn a_mistake_in_the_file_is_named() {
    for (right, wrong, cause) in [
        ("2/min", "2/mn", "\"mn\""),
        ("max_keys", "maxkeys", "maxkeys"),
        ("alice = \"paid\"", "alice = \"payed\"", "payed"),
        ("default = \"free\"", "default = \"basic\"", "basic"),
    ] {
        let error = toml::from_str::<Tiers<String>>(&CONFIG.replace(right, wrong)).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

#[test]
fn a_policy_is_stored_as_its_text() {
    let stored = toml::Value::try_from(policy("5 per 10 seconds burst 7")).unwrap();
    assert_eq!(stored.as_str(), Some("token-bucket 5/10s burst 7"));
    assert_eq!(stored.try_into::<Policy>().unwrap(), policy("5/10s burst 7"));
}

#[test]
fn a_lease_follows_its_key_to_another_tier() {
    let limiter = limiter();
    let mut lease = limiter.lease("alice", 4);
    lease.check().passes().leaving(3);
    limiter.update_tiers(|tiers| _ = tiers.assign_policy("alice", Policy::blocked())).unwrap();
    lease.check_n(4).is(Outcome::Blocked);
    lease.check().is(Outcome::Blocked);

    limiter.update_tiers(|tiers| _ = tiers.unassign("alice")).unwrap();
    assert_eq!((0..9).filter(|_| lease.check().is_allowed()).count(), 1);
    limiter.in_tier("paid").lease("alice", 9).check().passes().leaving(7);
}

#[test]
fn a_waiter_follows_its_key_to_another_tier() {
    for (key, next, outcome) in [
        ("anyone", "blocked", Outcome::Blocked),
        ("anyone", "9/min", Outcome::Allowed),
        ("bob", "blocked", Outcome::Blocked),
        ("bob", "unlimited", Outcome::Allowed),
    ] {
        let clock = ManualClock::new();
        let limiter = TieredLimiter::<str>::builder(tiers(CONFIG)).clock(clock.clone());
        let limiter = limiter.build().unwrap();
        assert!(limiter.take_up_to(key, 99) > 0);
        let wait = limiter.wait(key, 1);
        let waiter = thread::spawn(move || wait.blocking().map(|receipt| receipt.decision()));
        while clock.waiters() == 0 {
            thread::yield_now();
        }
        limiter.update_tiers(|tiers| _ = tiers.assign_policy(key, policy(next))).unwrap();
        waiter.join().unwrap().unwrap_or_else(|refusal| refusal).is(outcome);
    }
}

#[test]
fn a_file_lists_addresses() {
    let config = "default = 'all'\ntiers.all = '2/min'\n[keys]\n\
                  '192.0.2.1' = 'blocked'\n'2001:DB8::/64' = 'blocked'";
    let limiter = TieredLimiter::<AddressKey>::new(toml::from_str(config).unwrap()).unwrap();
    for (client, passes) in [("::ffff:192.0.2.1", false), ("2001:db8::7", false), ("::1", true)] {
        let key = AddressKey::new(client.parse().unwrap());
        assert_eq!(limiter.check(&key).is_allowed(), passes, "{client}");
    }
    for text in ["192.0.2.1", "192.0.2.0/24", "2001:db8::/48", "2001:db8::1/128"] {
        assert_eq!(text.parse::<AddressKey>().unwrap().to_string(), text);
    }
    for text in ["192.0.2.0/33", "2001:db8::/129", "::/", "example"] {
        assert!(text.parse::<AddressKey>().unwrap_err().to_string().contains(text));
    }
}
