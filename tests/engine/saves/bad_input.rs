//! Saves that must be turned down, with the cause named and nothing changed.

use dripgate::{DirectLimiter, ErrorKind, Limiter, Saveable};

use super::{SECRET, START, build, builder, clock_at, saved};
use crate::rig::{KEY, policy};

fn a_save() -> Vec<u8> {
    let limiter = build("sliding-counter 10/min", &clock_at(START));
    assert!([KEY, "other"].iter().all(|key| limiter.check_n(key, 3).is_allowed()));
    limiter.block_for(KEY, START).unwrap();
    saved(&limiter)
}

fn refusal(bytes: &[u8]) -> String {
    let limiter = build("sliding-counter 10/min", &clock_at(START));
    let error = limiter.restore(bytes).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidSave, "{error}");
    assert_eq!((limiter.stats().keys_in_debt, limiter.stats().blocked_keys), (0, 0));
    assert_eq!(limiter.restore(&a_save()[..]).unwrap().restored, 2, "it has kept no seed");
    error.to_string()
}

#[test]
fn every_cut_and_every_flipped_bit_is_found() {
    let whole = a_save();
    for place in 0..whole.len() {
        assert!(refusal(&whole[..place]).contains("cut short"), "{place}");
        let mut flipped = whole.clone();
        flipped[place] ^= 2 << (place % 7);
        let cause = if place < 8 { "not a dripgate save" } else { "damaged" };
        assert!(refusal(&flipped).contains(cause), "{place}");
    }
}

#[test]
fn a_foreign_or_newer_save_is_called_so() {
    assert!(refusal(b"default = 'free'").contains("not a dripgate save"));
    let mut newer = a_save();
    newer[8] = 3;
    assert!(refusal(&newer).contains("format version 3"));
    assert!(refusal(&saved(&DirectLimiter::new(policy("1/s")))).contains("of a DirectLimiter"));
    let named = builder("1/s", &clock_at(START)).name("logins").build().unwrap();
    assert!(refusal(&saved(&named)).contains(r#"["logins"], not ["default"]"#));
}

#[test]
fn keys_that_would_hash_differently_fail_and_do_not_just_miss() {
    let (clock, text) = (clock_at(START), "sliding-counter 10/min");
    let numbered = Limiter::<u32>::builder(policy(text)).max_keys(1).saveable(&0).build().unwrap();
    let secret = builder(text, &clock).saveable_with_secret("example", SECRET).build().unwrap();
    let serving = build(text, &clock);
    assert!(serving.check(KEY).is_allowed());
    let bytes = &a_save()[..];
    for (error, cause) in [
        (numbered.restore(bytes), "key's type"),
        (secret.restore(bytes), "seed differs"),
        (serving.restore(bytes), "before the limiter is first charged"),
    ] {
        assert!(error.unwrap_err().to_string().contains(cause), "{cause}");
    }
    let weak = builder(text, &clock).saveable_with_secret("example", b"hunter2").build();
    assert!(weak.unwrap_err().to_string().contains("at least 16"));
}

#[test]
fn one_limiter_that_cannot_carry_over_leaves_the_others_unchanged() {
    let clock = clock_at(START);
    let pair = |second| ["10/min", second].map(|text| builder(text, &clock));
    let [before, after] = [pair("10/min"), pair("sliding-log 10/min")]
        .map(|[a, b]| (a.name("a").build().unwrap(), b.name("b").build().unwrap()));
    assert!(before.0.check(KEY).is_allowed() && before.1.check(KEY).is_allowed());
    let error = after.restore(&saved(&before)[..]).unwrap_err();
    assert_eq!((error.kind(), after.0.stats().keys_in_debt), (ErrorKind::CannotCarryOver, 0));
    assert!(error.to_string().starts_with(r#"limiter "b": what was used under"#), "{error}");
}

#[test]
fn a_reader_is_left_at_the_end_of_its_save() {
    let bytes = [a_save(), b"more".to_vec()].concat();
    let mut reader = &bytes[..];
    build("sliding-counter 10/min", &clock_at(START)).restore(&mut reader).unwrap();
    assert_eq!(reader, b"more");
}
