//! Runs the examples in the manual, which need more crates than dripgate's own tests may build.

#![cfg(doctest)]

#[path = "../../src/guide.rs"]
mod guide;
