//! The seqlock of the clock's interpolator: no reading mixes two segments.

#[path = "../../../src/clock/interpolator.rs"]
mod source;

use std::sync::Arc;

use dripgate_loom::search;
use source::{Interpolator, TimeSources};

use crate::race::spawn;

const MILLISECOND: u64 = 1_000_000;

/// One instant, at which a thread reads the counter and the true clock.
#[derive(Clone, Copy)]
struct Instant {
    ticks: u64,
    nanos: u64,
}

impl TimeSources for Instant {
    fn ticks(&self) -> u64 {
        self.ticks
    }

    fn monotonic(&self) -> u64 {
        self.nanos
    }
}

/// The counter has run for hours, and its rate changes a little after 10 ms. So the slope of one
/// segment with the intercept of the next is seconds off.
fn at(nanos: u64) -> Instant {
    let faster = nanos.saturating_sub(10 * MILLISECOND) / 1_000;
    Instant { ticks: (1 << 45) + 2 * nanos + faster, nanos }
}

/// Reads at each of `times` on a thread of its own, while the segment from 10 to 11 ms is in use.
fn readings_are_true(times: &'static [u64]) {
    search((0, Some(3)), move || {
        let clock = Arc::new(Interpolator::new());
        [6, 8, 10].into_iter().for_each(|time| _ = clock.read(&at(time * MILLISECOND), 0));
        let read = |&time: &u64| {
            let clock = clock.clone();
            spawn(move || clock.read(&at(time), 0))
        };
        let threads: Vec<_> = times.iter().map(read).collect();
        let readings: Vec<_> = threads.into_iter().map(|it| it.join().unwrap()).collect();
        // A thread that has stalled may give any later time that has come meanwhile.
        let latest = times.iter().max().unwrap() + MILLISECOND;
        for (reading, time) in readings.into_iter().zip(times) {
            assert!((time - 1_000..=latest).contains(&reading), "{reading} at {time}");
        }
    });
}

#[test]
fn a_reading_races_the_next_segment() {
    readings_are_true(&[10_500_000, 12_000_000]);
}

#[test]
fn two_threads_find_the_segment_expired() {
    readings_are_true(&[12_000_000, 12_000_100]);
}
