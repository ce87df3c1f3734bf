//! What the compiler tells a user who gets the set-up wrong.

use std::cmp::Reverse;
use std::process::Command;

/// Checks `source` against each build of the crate beside this test, from the newest, until one has
/// the `http` module.
fn errors_in(source: &str) -> String {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("user.rs");
    std::fs::write(&file, source).unwrap();
    let test = std::env::current_exe().unwrap();
    let dependencies = test.parent().unwrap();
    let mut builds: Vec<_> = dependencies.read_dir().unwrap().map(Result::unwrap).collect();
    builds.retain(|build| {
        let name = build.file_name().into_string().unwrap();
        name.starts_with("libdripgate-") && name.ends_with(".rlib")
    });
    builds.sort_by_key(|build| Reverse(build.metadata().unwrap().modified().unwrap()));
    let mut errors = builds.iter().map(|build| {
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--crate-type=lib", "--emit=metadata"]).arg(&file);
        rustc.arg("--out-dir").arg(scratch.path()).arg("-L").arg(dependencies);
        rustc.arg(format!("--extern=dripgate={}", build.path().display()));
        String::from_utf8(rustc.output().unwrap().stderr).unwrap()
    });
    errors.find(|errors| errors.contains("E0277")).expect("no build gave a trait error")
}

#[test]
fn a_limiter_of_text_keys_is_pointed_to_by_header() {
    let errors = errors_in(
        "pub fn layer(limiter: dripgate::Limiter<str>) {
            let _ = dripgate::http::RateLimitLayer::new(limiter);
        }",
    );
    assert!(errors.contains("`Limiter<str>` is not a rule"), "{errors}");
    assert!(errors.contains("Rule::by_header(limiter, "), "{errors}");
}
