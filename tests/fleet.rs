//! Shares and sticky routing, which need no server.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use dripgate::fleet::{Share, StableKey, StickyRouter};
use dripgate::{AddressKey, ErrorKind, Limiter, ManualClock, Policy};

fn policy(text: &str) -> Policy {
    text.parse().unwrap()
}

fn parts(whole: Policy, instances: u32) -> Vec<Policy> {
    (0..instances).map(|index| Share::new(index, instances).unwrap().of(whole).unwrap()).collect()
}

#[test]
fn parts_add_up_to_the_whole_exactly() {
    let wholes = [
        "10/s burst 50",
        "gcra 7/3s burst 23",
        "leaky-bucket 1/min queue 20",
        "4000000000/s",
        "fixed-window 101/min",
        "fixed-window 20/h from-first",
        "sliding-counter 1000/d",
        "sliding-log 37/10s",
        "1000003/y",
    ];
    for whole in wholes.map(policy) {
        for instances in 1..=20 {
            let parts = parts(whole, instances);
            let period = parts[0].period();
            assert!(parts.iter().all(|part| part.algorithm() == whole.algorithm()));
            assert!(parts.iter().all(|part| part.period() == period));
            assert_eq!(parts.iter().map(Policy::burst).sum::<u64>(), whole.burst());
            assert!(parts[0].burst() - parts.last().unwrap().burst() <= 1);
            let count: u128 = parts.iter().map(|part| u128::from(part.count())).sum();
            assert_eq!(
                count * whole.period().as_nanos(),
                u128::from(whole.count()) * period.as_nanos(),
                "{whole} among {instances}"
            );
        }
    }
}

#[test]
fn a_rate_below_one_each_is_stretched() {
    assert_eq!(parts(policy("2/s burst 6"), 4)[3], policy("1/2s burst 1"));
}

#[test]
fn unlimited_and_blocked_are_their_own_parts() {
    for whole in [Policy::unlimited(), Policy::blocked()] {
        assert_eq!(parts(whole, 3), [whole; 3]);
    }
}

#[test]
fn a_limit_too_small_to_split_fails_on_every_instance() {
    let causes = [
        ("100/s burst 3", "1 of its burst of 3"),
        ("fixed-window 3/min", "1 of its count of 3"),
        ("2/y burst 4", "at least 1 per year"),
    ];
    for (whole, cause) in causes {
        for index in 0..4 {
            let error = Share::new(index, 4).unwrap().of(policy(whole)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidPolicy);
            assert!(error.to_string().contains("among 4 instances"), "{error}");
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

#[test]
fn an_instance_outside_the_fleet_is_an_error() {
    assert!(Share::new(4, 4).unwrap_err().to_string().contains("0 to 3"));
    assert!(Share::new(0, 0).unwrap_err().to_string().contains("at least 1"));
}

#[test]
fn a_fleet_that_shrinks_keeps_its_usage_and_its_total_rate() {
    let (whole, clock) = (policy("12/s burst 24"), ManualClock::new());
    let build = |part| Limiter::<str>::builder(part).clock(clock.clone()).build().unwrap();
    let mut fleet: Vec<_> = parts(whole, 4).into_iter().map(build).collect();
    let drain = |fleet: &[Limiter<str>]| -> u64 {
        fleet.iter().map(|limiter| limiter.take_up_to("key", u64::MAX)).sum()
    };
    assert_eq!(drain(&fleet), 24);

    fleet.pop();
    for (limiter, part) in fleet.iter().zip(parts(whole, 3)) {
        limiter.set_policy(part).unwrap();
    }
    // Each survivor has used 6 of its new 8.
    assert_eq!(drain(&fleet), 6);
    clock.advance(Duration::from_secs(1));
    assert_eq!(drain(&fleet), 12);
}

#[cfg(feature = "tiers")]
#[test]
fn tiers_and_own_policies_are_split_together() {
    let mut tiers = dripgate::Tiers::new("free", policy("10/s"));
    tiers.set_tier_policy("paid", policy("100/s")).assign("alice", "paid");
    tiers.assign_policy("bob", policy("fixed-window 7/h"));
    let part = Share::new(1, 2).unwrap().of_tiers(&tiers).unwrap();
    let limiter = dripgate::TieredLimiter::<str>::new(part).unwrap();
    assert_eq!(
        ["carol", "alice", "bob"].map(|key| limiter.policy(key)),
        ["5/s", "50/s", "fixed-window 3/h"].map(policy)
    );
}

/// The rankings come from a separate implementation of the rule in `docs/redis-format.md`. A
/// release that changed one would split keys between old and new instances.
#[test]
fn routing_is_pinned() {
    fn ranking(key: &(impl StableKey + ?Sized)) -> String {
        let router = StickyRouter::new(["a", "b", "c", "d", "e", "f", "g", "h"]).unwrap();
        assert_eq!(router.owner(key), router.ranked(key)[0]);
        router.ranked(key).into_iter().copied().collect()
    }
    assert_eq!(ranking(""), "hfcdgeba");
    assert_eq!(ranking("alice"), "cgehfbad");
    assert_eq!(ranking(b"bob"), "fcadgbhe");
    assert_eq!(ranking("zoë"), "cgbafdeh");
    assert_eq!(ranking(&42u8), "hagcedbf");
    assert_eq!(ranking(&42i64), "hagcedbf");
    assert_eq!(ranking(&AddressKey::new("2001:db8::7".parse::<IpAddr>().unwrap())), "febhagcd");
    assert_eq!(ranking(&(7u32, "alice")), "defgbhca");
}

#[test]
fn parts_of_a_compound_key_cannot_run_together() {
    fn bytes(key: impl StableKey) -> Vec<u8> {
        let mut bytes = Vec::new();
        key.write_key(&mut |piece| bytes.extend(piece));
        bytes
    }
    assert_ne!(bytes(("ab", "c")), bytes(("a", "bc")));
    assert_ne!(bytes((1, 23)), bytes((12, 3)));
}

#[test]
fn an_added_instance_takes_an_equal_part_and_nothing_else_moves() {
    const KEYS: u32 = 40_000;
    let router = |count| StickyRouter::new((0..count).map(|n| format!("web-{n}"))).unwrap();
    for count in [2u32, 5, 16] {
        let (before, after) = (router(count - 1), router(count));
        let added = format!("web-{}", count - 1);
        let mut owned = std::collections::BTreeMap::<_, u32>::new();
        for key in 0..KEYS {
            let owner = after.owner(&key);
            *owned.entry(owner).or_default() += 1;
            let unless_added = if *owner == added { after.ranked(&key)[1] } else { owner };
            assert_eq!(unless_added, before.owner(&key));
        }
        let fair = KEYS / count;
        assert_eq!(owned.len(), count as usize);
        assert!(owned.values().all(|keys| keys.abs_diff(fair) < fair / 12), "{owned:?}");
    }
}

#[test]
fn an_empty_or_repeated_list_is_an_error() {
    assert!(StickyRouter::<String>::new([]).unwrap_err().to_string().contains("at least one"));
    let error = StickyRouter::new(["a", "b", "a"]).unwrap_err();
    assert!(error.to_string().contains("positions 0 and 2"), "{error}");
}

#[test]
fn socket_addresses_route_as_their_text_does() {
    let names = ["10.0.0.1:80", "10.0.0.2:80", "[2001:db8::1]:80"];
    let by_text = StickyRouter::new(names).unwrap();
    let by_address =
        StickyRouter::new(names.map(|name| name.parse::<SocketAddr>().unwrap())).unwrap();
    for key in 0..100 {
        assert_eq!(by_address.owner(&key).to_string(), *by_text.owner(&key));
    }
}
