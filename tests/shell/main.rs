//! The `dripgate` commands on a shared file, through the real binary.
//!
//! Other processes cannot read a manual clock, so the policies here are too slow to refill in a test.

#![cfg(target_os = "linux")]

mod bad_input;
mod operator;
mod scripts;
mod shell;
