//! What a limiter does when more keys are in debt than it was built for.

use dripgate::{Outcome, WhenFull};

use crate::rig::{Expect, KEY, Rig, TEN_A_MINUTE, bursting};

fn tiny(text: &str, when_full: WhenFull) -> Vec<Rig> {
    Rig::aged_and_tuned(text, |builder| builder.max_keys(8).when_full(when_full))
}

#[test]
fn a_slow_key_is_kept_until_it_has_recovered() {
    for rig in Rig::aged("gcra 1/1000s burst 1") {
        rig.check(0.0, 1).passes();
        for crowd in 0..300 {
            rig.at(crowd.into());
            rig.others_call(crowd, 2);
            rig.limiter.reset(&format!("{crowd}/0"));
        }
        rig.check(302.0, 1).must_wait(698.0);
    }
}

#[test]
fn refuse_never_forgets_a_debt_and_counts_the_newcomers() {
    for text in ["gcra 1/h burst 1", "fixed-window 1/h", "sliding-counter 1/h", "sliding-log 1/h"] {
        for rig in tiny(text, WhenFull::Refuse) {
            rig.check(0.0, 1).passes();
            let admitted = rig.others_call(0, 10_000);
            rig.check(1.0, 1).gets_limited();

            let stats = rig.limiter.stats();
            assert_eq!(stats.table_full_refusals, 10_000 - admitted as u64, "{text}");
            assert_eq!((stats.early_evictions, stats.keys_in_debt), (0, admitted + 1), "{text}");
            rig.limiter.check("newcomer").is(Outcome::TableFull);
            rig.limiter.peek("newcomer").is(Outcome::TableFull);
            rig.at(7_200.0).check("newcomer").passes();
        }
    }
}

#[test]
fn a_heavy_user_outlasts_a_flood_of_light_ones() {
    for rig in TEN_A_MINUTE.into_iter().flat_map(|text| tiny(text, WhenFull::EvictLeastUsed)) {
        rig.check(0.0, 10).passes();
        assert_eq!(rig.others_call(0, 10_000), 10_000);
        rig.check(1.0, 1).gets_limited();

        let stats = rig.limiter.stats();
        assert_eq!(stats.early_evictions, 10_001 - stats.keys_in_debt as u64);
        assert_eq!((stats.inserts, stats.table_full_refusals), (10_001, 0));
    }
}

#[test]
fn max_keys_in_debt_fit_round_after_round_in_fixed_memory() {
    for text in bursting() {
        let rig = Rig::tuned(text, |builder| builder.max_keys(2_000).when_full(WhenFull::Refuse));
        let bytes = rig.limiter.stats().bytes;
        let mut admitted = 0;
        for round in 0..10 {
            rig.at(f64::from(round) * 120.0);
            admitted += rig.others_call(round, 2_000);
        }
        assert_eq!(admitted, 20_000, "{text}");
        assert!(text.contains("log") || rig.limiter.stats().bytes == bytes, "{text}");
    }
}

#[test]
fn a_key_takes_at_most_34_bytes() {
    for max_keys in [1, 8, 9, 64, 65, 126, 1_000, 10_000, 65_537, 100_000, 1_000_000] {
        let stats = Rig::tuned("1/s", |builder| builder.max_keys(max_keys)).limiter.stats();
        assert_eq!(stats.capacity, max_keys);
        assert!(stats.bytes <= 34 * max_keys + 16_384, "{stats:?}");
    }
}

#[test]
fn resetting_a_key_frees_its_slot_and_no_other() {
    for text in bursting() {
        let rig = Rig::new(text);
        rig.check(0.0, 10).passes();
        rig.limiter.check_n("other", 10).passes();
        rig.limiter.reset(KEY);
        assert_eq!(rig.limiter.stats().keys_in_debt, 1, "{text}");
        rig.check(0.0, 10).passes();
        rig.limiter.check("other").gets_limited();
    }
}
