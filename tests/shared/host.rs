//! A directory for one shared file, and a clock for all who open it.

use std::path::PathBuf;
use std::time::Duration;

use dripgate::{Builder, Limiter, ManualClock, Policy};
use tempfile::TempDir;

pub const KEY: &str = "key";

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
        clock.set(Duration::from_secs(1_800_000_000));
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

    pub fn pass(&self, millis: u64) {
        self.clock.advance(Duration::from_millis(millis));
    }
}
