//! The in-process limiters through their public API, on the manual clock.

mod batches;
mod blocks;
mod buckets;
#[cfg(feature = "calendar")]
mod calendar;
mod changes;
#[cfg(feature = "tokio")]
mod checks_and_waiters;
mod extremes;
mod full_table;
#[cfg(feature = "tokio")]
mod giving_up;
mod groups;
mod growth;
mod in_flight;
mod log_memory;
mod meters;
#[cfg(all(feature = "tiers", feature = "serde"))]
mod plans;
mod policies;
mod receipts;
mod reservations;
mod rig;
#[cfg(feature = "save")]
mod saves;
#[cfg(feature = "tokio")]
mod task;
mod threads;
#[cfg(all(feature = "tiers", feature = "serde"))]
mod tiers;
mod under;
mod usage;
mod waiting;
mod windows;
