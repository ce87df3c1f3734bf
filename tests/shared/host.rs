//! A directory for one shared file, and a clock for all who open it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use dripgate::{Builder, Limiter, ManualClock, Policy};
use tempfile::TempDir;

use crate::image::Image;

pub const KEY: &str = "key";
/// Where every host's clock starts: 08:00 UTC on 15 January 2027.
pub const START: Duration = Duration::from_secs(1_800_000_000);

pub fn policy(text: &str) -> Policy {
    text.parse().unwrap()
}

pub struct Host {
    pub clock: ManualClock,
    pub directory: TempDir,
}

impl Host {
    pub fn new() -> Self {
        let clock = ManualClock::new();
        clock.set(START);
        // In memory, no test waits for a disk.
        let directory = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        Self { clock, directory }
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("limits.table")
    }

    pub fn builder(&self, text: &str) -> Builder<Limiter<str>> {
        Limiter::builder(policy(text)).clock(self.clock.clone()).shared(self.path())
    }

    pub fn worker(&self, text: &str) -> Limiter<str> {
        self.builder(text).build().unwrap()
    }

    pub fn in_memory(&self, text: &str) -> Limiter<str> {
        Limiter::builder(policy(text)).clock(self.clock.clone()).build().unwrap()
    }

    /// Makes the file one from an earlier run of the system. Nobody may have it open.
    pub fn reboot(&self) {
        Image::read(&self.path()).rebooted().write(&self.path());
    }

    /// The names in the directory.
    pub fn files(&self) -> Vec<OsString> {
        self.directory.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect()
    }

    pub fn pass(&self, millis: u64) {
        self.clock.advance(Duration::from_millis(millis));
    }
}

/// The keys "0", "1" and so on.
pub fn keys(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|key| key.to_string())
}
