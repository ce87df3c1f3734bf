//! Seeded random operation sequences, held against an exact model.

#[cfg(feature = "calendar")]
mod calendar;
mod exact;
mod judge;
mod script;
mod subject;

use script::{Choices, Script};

fn judge_seeds(seeds: std::ops::Range<u64>, draw: impl Fn(&mut fastrand::Rng) -> Script) {
    for seed in seeds {
        let script = draw(&mut fastrand::Rng::with_seed(seed));
        let fails = |script: &Script| std::panic::catch_unwind(|| judge::judge(script)).is_err();
        if fails(&script) {
            panic!("seed {seed} fails; at its shortest:\n{:#?}", shrink(script, fails));
        }
    }
}

/// Drops every step that the failure does not need.
fn shrink(mut script: Script, fails: impl Fn(&Script) -> bool) -> Script {
    for index in (0..script.steps.len()).rev() {
        let step = script.steps.remove(index);
        if !fails(&script) {
            script.steps.insert(index, step);
        }
    }
    script
}

#[test]
fn every_answer_is_exact_under_one_policy() {
    judge_seeds(0..2_000, |random| Choices(|bound| random.u64(..bound)).script(100, false));
}

#[test]
fn refunds_and_policy_changes_never_mint_or_lose_tokens() {
    judge_seeds(2_000..4_000, |random| Choices(|bound| random.u64(..bound)).script(100, true));
}

#[cfg(feature = "calendar")]
#[test]
fn calendar_windows_are_exact_too() {
    judge_seeds(0..200, calendar::script);
}
