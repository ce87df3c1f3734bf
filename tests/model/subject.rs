//! The limiter that the judge runs: the in-process one.

use dripgate::{ManualClock, Policy};

pub use dripgate::Receipt;
pub type Limiter = dripgate::Limiter<u64>;

/// The nanoseconds to which its waits are rounded up.
pub const TICK: u64 = 1;

pub fn limiter(policy: Policy, clock: &ManualClock) -> Limiter {
    Limiter::builder(policy).max_keys(16).clock(clock.clone()).build().unwrap()
}
