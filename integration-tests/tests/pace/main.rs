//! Paced streams, sinks, readers and writers, mostly under tokio's paused time.

mod blocking;
mod blocks;
mod bytes;
mod changes;
mod executors;
mod items;
mod nested;
mod pipes;
mod random;
mod retries;
mod sharing;
mod simulation;
mod support;
