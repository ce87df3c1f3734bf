//! The limiter that the judge runs: the in-process one.

use dripgate::{ManualClock, Policy};

pub use dripgate::Receipt;
pub type Limiter = dripgate::Limiter<u64>;

/// The nanoseconds to which its waits are rounded up.
pub const TICK: u64 = 1;
/// Whether a from-first window moves when the call that opened it is refunded.
pub const REOPENS_WINDOWS: bool = true;

pub fn limiter(policy: Policy, clock: &ManualClock) -> Limiter {
    Limiter::builder(policy).max_keys(16).clock(clock.clone()).build().unwrap()
}
