//! Sequences of operations, held against the exact model of the seeded tests.

#![no_main]

#[path = "../../tests/model/exact.rs"]
mod exact;
#[path = "../../tests/model/judge.rs"]
mod judge;
#[path = "../../tests/model/script.rs"]
mod script;
#[path = "../../tests/model/subject.rs"]
mod subject;

use libfuzzer_sys::arbitrary::Unstructured;
use libfuzzer_sys::fuzz_target;

/// About what one step draws.
const BYTES_PER_STEP: usize = 8;

fuzz_target!(|input: &[u8]| {
    let mut bytes = Unstructured::new(input);
    let mut choices = script::Choices(|bound| bytes.int_in_range(0..=bound - 1).unwrap());
    judge::judge(&choices.script((input.len() / BYTES_PER_STEP).min(200), true));
});
