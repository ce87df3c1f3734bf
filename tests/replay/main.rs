//! Runs the `dripgate replay` binary on small logs.

mod bad_input;
mod decisions;
mod formats;
mod order;
mod run;
mod saved_files;
mod summary;
