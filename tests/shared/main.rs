//! Limiters on a shared file. Two limiters on one file share nothing else, so where nobody has to
//! die, each stands for a process.
#![cfg(target_os = "linux")]

mod agreement;
mod bad_files;
mod crashes;
mod format;
mod full_disk;
mod host;
mod image;
mod process;
mod reboot;
mod refunds;
#[path = "../engine/task.rs"]
mod task;
mod waiting;
