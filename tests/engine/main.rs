//! The in-process limiters through their public API, on the manual clock.

mod batches;
mod blocks;
mod buckets;
#[cfg(feature = "calendar")]
mod calendar;
mod changes;
#[cfg(feature = "tokio")]
mod checks_and_waiters;
#[cfg(feature = "tokio")]
mod deadlines;
#[cfg(feature = "tiers")]
mod directory;
mod edges;
mod eviction;
mod extremes;
#[cfg(all(target_os = "linux", feature = "cli", feature = "tokio"))]
mod file_edges;
mod full_table;
#[cfg(feature = "tokio")]
mod gaps;
#[cfg(feature = "tokio")]
mod giving_up;
mod groups;
mod growth;
#[cfg(all(target_os = "linux", feature = "cli", feature = "tokio"))]
mod in_a_file;
mod in_flight;
mod late_refunds;
mod log_memory;
mod memory;
mod meters;
#[cfg(all(feature = "tiers", feature = "serde"))]
mod plans;
mod policies;
#[cfg(feature = "tokio")]
mod polling;
mod receipts;
mod reservations;
#[cfg(feature = "save")]
mod restoring;
mod rig;
#[cfg(feature = "save")]
mod saves;
#[cfg(feature = "tokio")]
mod task;
mod threads;
#[cfg(all(feature = "tiers", feature = "serde"))]
mod tiers;
mod twins;
mod under;
mod usage;
mod waiting;
mod windows;
