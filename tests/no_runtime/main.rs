//! What the compiler tells a user who awaits a wait in a build that has no timer.

#![cfg(not(any(feature = "tokio", feature = "any-runtime")))]

mod rustc;

#[test]
fn awaiting_a_wait_names_the_features() {
    for limiter in ["Limiter", "InFlight"] {
        let source = format!(
            "pub async fn call(limiter: dripgate::{limiter}<u8>) {{ limiter.wait(&0, 1).await; }}"
        );
        let errors = rustc::errors_in("awaits", &source);
        let advice = "turn on dripgate's `tokio` or `any-runtime` feature";
        assert!(errors.lines().next().unwrap().contains(advice), "{errors}");
    }
}
