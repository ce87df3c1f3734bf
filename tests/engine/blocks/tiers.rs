//! Blocks on a tiered limiter, and in its file.

use dripgate::{TieredBuilder, TieredLimiter, Tiers};

use super::*;

const FILE: &str = r#"
    default = "free"

    [tiers]
    free = { policy = "1/min", max_keys = 100 }
    strict = { policy = "sliding-log 1/min", max_keys = 100, block_when_limited = "15min" }
    lenient = { policy = "1/min", max_keys = 100, block_when_limited = "0s" }

    [keys]
    strict = "strict"
    lenient = "lenient"
    own = "fixed-window 1/min"
    partner = "unlimited"
"#;
const KEYS: [&str; 5] = ["free", "strict", "lenient", "own", "partner"];

fn file(text: &str) -> Tiers<String> {
    toml::from_str(text).unwrap()
}

/// The same tiers, of which none blocks by itself.
fn plain_file() -> Tiers<String> {
    file(&FILE.replace("15min", "0s"))
}

fn build(builder: TieredBuilder<str>) -> (ManualClock, TieredLimiter<str>) {
    let clock = ManualClock::new();
    (clock.clone(), builder.clock(clock).build().unwrap())
}

#[track_caller]
fn first_refusal(limiter: &TieredLimiter<str>, key: &str) -> Decision {
    limiter.check(key).passes();
    limiter.check(key)
}

#[test]
fn a_block_holds_in_every_tier_and_through_every_change() {
    for key in KEYS {
        let (clock, limiter) = build(TieredLimiter::builder(plain_file()));
        limiter.block_for(key, seconds(100.0)).unwrap();
        assert_blocked(limiter.check(key), 100.0);
        assert_blocked(limiter.in_tier("lenient").check(key), 100.0);
        for text in ["unlimited", "5/s", "sliding-log 5/s"] {
            let mut tiers = Tiers::<String>::new("new", policy("1/s"));
            tiers.assign_policy(key, policy(text));
            limiter.replace_tiers(tiers).unwrap();
            limiter.reset(key);
            assert_blocked(limiter.check(key), 100.0);
        }
        limiter.update_tiers(|tiers| _ = tiers.unassign(key)).unwrap();
        assert_blocked(limiter.check(key), 100.0);
        assert_eq!(limiter.stats().iter().map(|(_, it)| it.blocked_keys).sum::<usize>(), 1);
        clock.advance(seconds(100.0));
        limiter.check(key).passes();
    }
}

#[test]
fn a_tiers_own_length_replaces_the_limiters() {
    let (_, limiter) = build(TieredLimiter::builder(file(FILE)).block_when_limited(seconds(300.0)));
    for (key, wait) in [("free", 300.0), ("strict", 900.0), ("lenient", 60.0), ("own", 300.0)] {
        first_refusal(&limiter, key).must_wait(wait);
        assert_eq!(limiter.check(key).outcome() == Outcome::Blocked, key != "lenient");
    }
}

#[test]
fn a_reloaded_file_turns_automatic_blocks_on_and_off() {
    let (clock, limiter) = build(TieredLimiter::builder(plain_file()));
    first_refusal(&limiter, "strict").must_wait(60.0);
    limiter.set_tiers(file(FILE)).unwrap();
    limiter.check("strict").must_wait(900.0);
    first_refusal(&limiter, "free").must_wait(60.0);
    assert_blocked(limiter.in_tier("free").check("strict"), 900.0);

    limiter.set_tiers(plain_file()).unwrap();
    assert_blocked(limiter.check("strict"), 900.0);
    clock.advance(seconds(900.0));
    first_refusal(&limiter, "strict").must_wait(60.0);
}

#[test]
fn a_length_that_cannot_be_read_names_its_setting() {
    for length in [r#""soon""#, r#""-5s""#, r#""""#, "15"] {
        let text = FILE.replace(r#""15min""#, length);
        let error = toml::from_str::<Tiers<String>>(&text).unwrap_err().to_string();
        assert!(error.contains("block_when_limited"), "{error}");
    }
}

#[test]
fn the_first_block_reaches_a_lease_from_a_tier_that_is_gone() {
    let (_, limiter) = build(TieredLimiter::builder(Tiers::new("old", policy("100/min"))));
    let mut lease = limiter.lease(KEY, 50);
    lease.check().passes();
    limiter.replace_tiers(Tiers::new("new", policy("100/min"))).unwrap();
    limiter.block_for(KEY, seconds(100.0)).unwrap();
    assert_blocked(lease.check(), 100.0);
}

#[cfg(feature = "tokio")]
#[test]
fn a_held_waiter_follows_its_key_to_another_tier_and_out_of_the_block() {
    use crate::task::Task;

    for (key, chosen) in KEYS.into_iter().flat_map(|key| [(key, "none"), (key, "lenient")]) {
        for moves in [false, true] {
            let (_, limiter) = build(TieredLimiter::builder(plain_file()));
            limiter.block_for(key, seconds(100.0)).unwrap();
            let mut task = Task::queued(limiter.in_tier(chosen).wait(key, 1));
            limiter.update_tiers(|tiers| _ = moves.then(|| tiers.assign(key, "strict"))).unwrap();
            assert!(task.result().is_none());
            limiter.unblock(key);
            assert!(task.result().is_some_and(|result| result.is_ok()), "{key} in {chosen}");
        }
    }
}

#[test]
fn a_length_without_a_unit_is_told_how_to_write_one() {
    for length in ["600", "\"600\""] {
        let tier = format!("{{ policy = \"1/s\", block_when_limited = {length} }}");
        let file = format!("default = \"free\"\ntiers.free = {tier}");
        let message = toml::from_str::<Tiers<String>>(&file).unwrap_err().to_string();
        assert!(message.contains("as in \"15min\""), "{message}");
    }
}
