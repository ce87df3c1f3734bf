//! Blocks, by hand and automatic.

#[cfg(all(feature = "tiers", feature = "serde"))]
mod tiers;
#[cfg(feature = "tokio")]
mod waiters;

use std::time::Duration;

use dripgate::{Decision, DirectLimiter, ErrorKind, Limiter, ManualClock, Outcome, WhenFull};
use dripgate::{acquire_all, check_all};

use crate::rig::{Expect, KEY, Rig, TEN_A_MINUTE, assert_wait, bursting, policy, seconds};

const NANOSECOND: Duration = Duration::from_nanos(1);

#[track_caller]
fn assert_blocked(decision: Decision, time: f64) {
    assert_eq!((decision.outcome(), decision.remaining()), (Outcome::Blocked, 0), "{decision:?}");
    assert_wait(decision.retry_after().unwrap(), time);
    assert!(decision.reset_after() >= decision.retry_after().unwrap(), "{decision:?}");
}

fn every_policy() -> impl Iterator<Item = &'static str> {
    TEN_A_MINUTE.into_iter().chain(["unlimited"])
}

fn block(rig: &Rig, from: f64, length: f64) {
    rig.at(from).block_for(KEY, seconds(length)).unwrap();
}

fn banning(text: &str, length: f64) -> Rig {
    Rig::tuned(text, |builder| builder.block_when_limited(seconds(length)))
}

#[test]
fn no_kind_of_call_passes_until_the_last_nanosecond() {
    for rig in every_policy().flat_map(Rig::aged) {
        let mut lease = rig.limiter.lease(KEY, 5);
        lease.check().passes();
        block(&rig, 0.0, 300.0);
        let limiter = rig.at(100.0);
        assert_blocked(limiter.check(KEY), 200.0);
        assert_blocked(limiter.check_at(KEY, 2, limiter.now()), 200.0);
        assert_blocked(limiter.peek(KEY), 200.0);
        assert_blocked(limiter.acquire(KEY, 1).unwrap_err(), 200.0);
        assert_blocked(limiter.reserve(KEY, 1).unwrap_err(), 200.0);
        assert_blocked(limiter.wait(KEY, 1).within(seconds(199.0)).blocking().unwrap_err(), 200.0);
        assert_blocked(lease.check(), 200.0);
        assert_blocked(check_all([limiter.limit(KEY)], 1).decision(), 200.0);
        assert_eq!(limiter.take_up_to(KEY, 5), 0);
        let mut admitted = Vec::new();
        limiter.check_batch([(KEY, 1), ("other", 1)], |_, it| admitted.push(it.is_allowed()));
        assert_eq!((admitted, limiter.stats().blocked_keys), (vec![false, true], 1));

        rig.clock.advance(seconds(200.0) - NANOSECOND);
        assert_eq!(limiter.check(KEY).retry_after(), Some(NANOSECOND));
        rig.clock.advance(NANOSECOND);
        limiter.check_n(KEY, 10).passes();
        assert_eq!(limiter.stats().blocked_keys, 0);
    }
}

#[test]
fn usage_is_as_it_would_have_been() {
    for text in TEN_A_MINUTE {
        let rig = Rig::new(text);
        let unblocked = rig.beside("unblocked", text);
        let receipts = [&rig.limiter, &unblocked].map(|limiter| limiter.acquire(KEY, 8).unwrap());
        block(&rig, 1.0, 20.0);
        assert!((0..50).all(|_| !rig.check(2.0, 1).is_allowed()));
        receipts.into_iter().for_each(|receipt| receipt.settle(5));
        rig.limiter.charge(KEY, 3).passes().leaving(0);
        unblocked.charge(KEY, 3).passes();
        assert_eq!(rig.at(21.0).peek_n(KEY, 10), unblocked.peek_n(KEY, 10), "{text}");
    }
}

#[test]
fn retry_after_is_the_later_of_the_block_and_the_policy() {
    for (text, length) in TEN_A_MINUTE.into_iter().flat_map(|text| [(text, 2.0), (text, 500.0)]) {
        let rig = Rig::new(text);
        rig.check(0.0, 10).passes();
        let by_policy = rig.limiter.peek(KEY).retry_after().unwrap();
        block(&rig, 0.0, length);
        let refusal = rig.limiter.check(KEY);
        assert_eq!(refusal.outcome(), Outcome::Blocked);
        assert_eq!(refusal.retry_after(), Some(by_policy.max(seconds(length))), "{text}");
        rig.clock.advance(refusal.retry_after().unwrap() - NANOSECOND);
        assert!(!rig.limiter.check(KEY).is_allowed());
        rig.clock.advance(NANOSECOND);
        rig.limiter.check(KEY).passes();
    }
}

#[test]
fn a_block_hides_no_hopeless_call_and_stops_no_free_one() {
    for rig in TEN_A_MINUTE.map(Rig::new) {
        block(&rig, 0.0, 60.0);
        rig.check(0.0, 11).is(Outcome::Impossible);
        rig.check(0.0, 0).passes().leaving(0).recovering_in(60.0);
        assert!(rig.limiter.acquire(KEY, 0).is_ok() && rig.limiter.wait(KEY, 0).blocking().is_ok());
        rig.limiter.replace_policy(policy("blocked")).unwrap();
        rig.check(0.0, 1).is(Outcome::Blocked);
    }
}

#[test]
fn overlapping_blocks_end_at_the_latest_end() {
    let rig = Rig::new("10/min");
    (0..5).for_each(|_| block(&rig, 0.0, 30.0));
    block(&rig, 10.0, 5.0);
    block(&rig, 10.0, 0.0);
    assert_blocked(rig.check(10.0, 1), 20.0);
    block(&rig, 20.0, 30.0);
    assert_blocked(rig.check(20.0, 1), 30.0);
    rig.limiter.block_for(KEY, Duration::MAX).unwrap();
    assert_eq!(rig.check(3e9, 1).outcome(), Outcome::Blocked);
}

#[test]
fn only_unblock_lifts_a_block_and_it_keeps_the_usage() {
    for rig in bursting().map(Rig::new) {
        rig.limiter.unblock(KEY);
        block(&rig, 0.0, 60.0);
        rig.limiter.reset(KEY);
        let original = rig.limiter.policy();
        rig.limiter.set_policy(policy(&original.to_string().replace("10/", "20/"))).unwrap();
        assert_blocked(rig.check(0.0, 1), 60.0);
        for next in [policy("unlimited"), policy("sliding-log 1/s"), original] {
            rig.limiter.replace_policy(next).unwrap();
            assert_blocked(rig.check(0.0, 1), 60.0);
        }
        rig.limiter.charge(KEY, 4).passes();
        rig.limiter.unblock(KEY);
        rig.check(0.0, 1).passes().leaving(5);
    }
}

#[test]
fn a_direct_limiter_is_blocked_in_the_same_ways() {
    for text in TEN_A_MINUTE {
        let clock = ManualClock::new();
        let builder = DirectLimiter::builder(policy(text)).block_when_limited(seconds(200.0));
        let limiter = builder.clock(clock.clone()).build().unwrap();
        limiter.block_for(seconds(30.0)).unwrap();
        limiter.reset();
        assert_blocked(limiter.check(), 30.0);
        limiter.unblock();
        limiter.check_n(10).passes();
        limiter.check().must_wait(200.0);
        clock.advance(seconds(150.0));
        assert_blocked(limiter.check(), 50.0);
        clock.advance(seconds(50.0));
        limiter.check().passes();
    }
}

#[test]
fn the_first_refusal_starts_a_block_that_calls_do_not_extend() {
    let refusals: [fn(&Limiter<str>) -> Decision; 5] = [
        |limiter| limiter.check(KEY),
        |limiter| limiter.check_at(KEY, 1, limiter.now()),
        |limiter| limiter.acquire(KEY, 1).unwrap_err(),
        |limiter| limiter.lease(KEY, 5).check(),
        |limiter| check_all([limiter.limit("other"), limiter.limit(KEY)], 1).decision(),
    ];
    for (text, refuse) in TEN_A_MINUTE.into_iter().flat_map(|text| refusals.map(|it| (text, it))) {
        let rig = banning(text, 300.0);
        for start in [0.0, 600.0] {
            rig.check(start, 10).passes();
            refuse(rig.at(start + 1.0)).must_wait(300.0);
            for time in [1.0, 150.0, 300.0] {
                assert_blocked(refuse(rig.at(start + time)), 301.0 - time);
            }
            rig.check(start + 301.0, 10).passes();
        }
    }
}

#[test]
fn peeks_waits_charges_and_impossible_costs_start_no_block() {
    for rig in TEN_A_MINUTE.map(|text| banning(text, 300.0)) {
        rig.check(0.0, 11).is(Outcome::Impossible);
        rig.limiter.charge(KEY, 15).passes();
        rig.limiter.peek(KEY).gets_limited();
        rig.limiter.wait(KEY, 1).within(seconds(1.0)).blocking().unwrap_err().gets_limited();
        assert_eq!(rig.limiter.stats().blocked_keys, 0);
    }
}

#[test]
fn a_callers_own_time_starts_one_block_after_another() {
    let rig = banning("1/min", 100.0);
    for start in [0.0, 100.0] {
        rig.limiter.check_at(KEY, 1, seconds(start)).passes();
        rig.limiter.check_at(KEY, 1, seconds(start)).must_wait(100.0);
        assert_blocked(rig.limiter.check_at(KEY, 1, seconds(start + 70.0)), 30.0);
    }
}

#[test]
fn five_failures_lock_a_login_for_fifteen_minutes() {
    let rig = banning("sliding-log 5/15min", 900.0);
    (0..20).for_each(|_| rig.limiter.acquire(KEY, 1).unwrap().refund());
    let guesses = (0..2_000).filter(|time| rig.at(f64::from(*time)).acquire(KEY, 1).is_ok());
    let expected = [0, 905, 1_810].into_iter().flat_map(|start| start..start + 5);
    assert_eq!(guesses.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
}

#[test]
fn no_flood_of_keys_or_of_blocks_lifts_a_block() {
    for text in TEN_A_MINUTE {
        let rig = Rig::tuned(text, |it| it.when_full(WhenFull::EvictLeastUsed).max_blocks(100));
        block(&rig, 0.0, 60.0);
        assert_eq!(rig.others_call(0, 10_000), 10_000);
        let ban = |key: u32| rig.limiter.block_for(&key.to_string(), seconds(600.0));
        let results: Vec<_> = (0..1_000).map(ban).collect();
        assert!(results[..99].iter().all(Result::is_ok));
        for (key, result) in results.iter().enumerate() {
            assert_eq!(rig.limiter.peek(&key.to_string()).is_allowed(), result.is_err());
            assert!(result.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::TableFull));
        }
        let (stats, set) = (rig.limiter.stats(), results.iter().flatten().count());
        assert_eq!((stats.blocked_keys, stats.blocks_refused), (set + 1, 1_000 - set as u64));
        assert_blocked(rig.check(0.0, 1), 60.0);
        // A full table still extends a block, and has room again once they end.
        block(&rig, 0.0, 90.0);
        rig.at(600.0);
        assert!((1_000..1_100).all(|key| ban(key).is_ok()));
    }
}

#[test]
fn a_refusal_with_no_room_for_its_block_is_counted_and_tells_the_policys_wait() {
    let rig = Rig::tuned("1/min", |it| it.block_when_limited(seconds(600.0)).max_blocks(1));
    rig.check(0.0, 1).passes();
    assert_eq!(rig.others_call(0, 990), 990);
    assert_eq!(rig.others_call(0, 990), 0);
    (0..5_000).for_each(|other| _ = rig.limiter.block_for(&other.to_string(), seconds(600.0)));
    let refused = rig.limiter.stats().blocks_refused;
    rig.check(0.0, 1).must_wait(60.0);
    let stats = rig.limiter.stats();
    assert_eq!(stats.blocked_keys as u64 + stats.blocks_refused, 5_991);
    assert_eq!(stats.blocks_refused, refused + 1);
}

#[test]
fn blocks_take_no_memory_before_the_first() {
    let rig = Rig::new("10/min");
    let bytes = rig.limiter.stats().bytes;
    rig.limiter.unblock(KEY);
    block(&rig, 0.0, 0.0);
    assert_eq!(rig.limiter.stats().bytes, bytes);
    block(&rig, 0.0, 1.0);
    assert!((30_000..34_000 + 16_384).contains(&(rig.limiter.stats().bytes - bytes)));

    let error = Limiter::<str>::builder(policy("1/s")).max_blocks(0).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidConfig);
}

#[test]
fn a_blocked_member_refuses_a_group_of_any_length_and_nothing_is_charged() {
    for (text, length) in bursting().flat_map(|text| [(text, 2), (text, 40)]) {
        let rig = banning(text, 300.0);
        let others = rig.beside("others", "2/h");
        let keys: Vec<_> = (0..length).map(|key| key.to_string()).collect();
        // The key is listed twice.
        let group = || {
            let ours = [rig.limiter.limit(KEY), rig.limiter.limit(KEY)];
            keys.iter().map(|key| others.limit(key)).chain(ours).collect::<Vec<_>>()
        };
        block(&rig, 0.0, 30.0);
        let verdict = acquire_all(group(), 1).unwrap_err();
        assert_eq!(verdict.refused_at(), Some(length));
        assert_blocked(verdict.decision(), 30.0);

        rig.at(30.0);
        assert!(check_all(group(), 1).is_allowed());
        rig.check(30.0, 7).passes().leaving(1);
        check_all(group(), 1).decision().must_wait(300.0);
        assert_blocked(rig.check(31.0, 1), 299.0);
        assert!(keys.iter().all(|key| others.peek(key).remaining() == 1));
    }
}

#[test]
fn a_blocked_lease_gives_back_its_stock() {
    for rig in bursting().map(Rig::new) {
        let mut lease = rig.limiter.lease(KEY, 8);
        lease.check().passes().leaving(7);
        block(&rig, 0.0, 1.0);
        assert_blocked(lease.check(), 1.0);
        lease.check_n(0).passes();
        rig.at(1.0).peek(KEY).passes().leaving(9);
        lease.check().passes();
    }
}
