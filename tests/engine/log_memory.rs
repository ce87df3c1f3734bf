//! The sliding log's memory: capped, and given back during ordinary calls.

use dripgate::{Outcome, WhenFull};

use crate::rig::{Expect, KEY, Rig};

#[test]
fn a_log_of_70_000_entries_answers_exactly() {
    let rig = Rig::new("sliding-log 70000/100s");
    for call in 0..70_000 {
        rig.check(f64::from(call) / 1e3, 1).passes();
    }
    for cost in [1, 2, 5, 35_000, 69_999, 70_000] {
        rig.check(70.0, cost).must_wait(30.0 + (cost - 1) as f64 / 1e3);
    }
    rig.check(150.0, 50_002).gets_limited().leaving(50_001);
    rig.check(150.0, 50_001).passes().leaving(0);
}

#[test]
fn the_cap_on_entries_refuses_or_evicts() {
    let capped = |when_full| {
        let rig = Rig::tuned("sliding-log 1000/h", |builder| {
            builder.max_log_entries(100).when_full(when_full)
        });
        for call in 0..100 {
            rig.check(call.into(), 1).passes();
        }
        rig
    };

    let refusing = capped(WhenFull::Refuse);
    refusing.at(100.0).check("newcomer").is(Outcome::TableFull);
    refusing.check(100.0, 1).is(Outcome::TableFull);
    assert_eq!(refusing.limiter.stats().table_full_refusals, 2);
    refusing.check(3_600.0, 1).passes().leaving(900);
    refusing.at(7_200.0).check("newcomer").passes();

    let evicting = capped(WhenFull::EvictLeastUsed);
    evicting.at(100.0).check("newcomer").passes();
    assert_eq!(evicting.limiter.stats().early_evictions, 1);
    evicting.limiter.peek(KEY).passes().leaving(1_000);
}

#[test]
fn ordinary_calls_give_back_idle_keys_memory() {
    let rig = Rig::new("sliding-log 100/min");
    for call in 0..100 {
        rig.at(f64::from(call) / 10.0);
        rig.others_call(0, 500);
    }
    let busy = rig.limiter.stats().bytes;
    assert!(busy > 500 * 100 * 16);

    for call in 0..1_000 {
        rig.check(100.0 + f64::from(call), 1).passes();
    }
    let idle = rig.limiter.stats();
    assert!(idle.bytes < busy / 5, "{idle:?} against {busy}");
    assert_eq!(idle.early_evictions, 0);
}

#[test]
fn a_peek_counts_on_memory_that_recovered_keys_hold_in_other_shards() {
    let rig = Rig::tuned("sliding-log 2/min", |builder| {
        builder.max_keys(100_000).max_log_entries(2).when_full(WhenFull::Refuse)
    });
    rig.check(0.0, 1).passes();
    let newcomers = || (0..50).map(|number| format!("newcomer {number}"));
    newcomers().for_each(|key| _ = rig.at(59.0).peek(&key).is(Outcome::TableFull));
    newcomers().for_each(|key| _ = rig.at(60.0).peek(&key).passes());
}
