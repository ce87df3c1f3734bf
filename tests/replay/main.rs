//! Runs the `dripgate replay` binary on small logs.

mod bad_input;
mod decisions;
mod durations;
mod formats;
mod limits;
mod order;
mod run;
mod saved_files;
mod servers;
mod summary;
mod traces;
