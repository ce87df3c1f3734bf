//! What the compiler tells a user who gets the set-up wrong.

#[path = "../../../tests/no_runtime/rustc.rs"]
mod rustc;

#[test]
fn a_limiter_of_text_keys_is_pointed_to_by_header() {
    let errors = rustc::errors_in(
        "text_keys",
        "pub fn layer(limiter: dripgate::Limiter<str>) {
            let _ = dripgate::http::RateLimitLayer::new(limiter);
        }",
    );
    assert!(errors.contains("`Limiter<str>` is not a rule"), "{errors}");
    assert!(errors.contains("Rule::by_header(limiter, "), "{errors}");
}
