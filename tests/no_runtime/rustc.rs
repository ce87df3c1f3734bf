//! Asks the compiler about a user's program.

use std::cmp::Reverse;
use std::path::Path;
use std::process::Command;

/// Checks `source` against each build of the crate beside this test, from the newest, until one has
/// the features under which it is a trait error. Each test gives its own `name`.
pub fn errors_in(name: &str, source: &str) -> String {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let file = scratch.join(name).with_extension("rs");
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
        rustc.arg("--out-dir").arg(scratch).arg("-L").arg(dependencies);
        rustc.arg(format!("--extern=dripgate={}", build.path().display()));
        String::from_utf8(rustc.output().unwrap().stderr).unwrap()
    });
    errors.find(|errors| errors.contains("E0277")).expect("no build gave a trait error")
}
