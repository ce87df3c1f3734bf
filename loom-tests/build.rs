//! Switches this one crate to loom, so that no `RUSTFLAGS` are needed.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=dripgate_loom");
}
