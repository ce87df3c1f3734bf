//! Counts over time, in intervals that widen so that there are never many.

use crate::input::SECOND;

const MAX_INTERVALS: u64 = 60;
/// In seconds. Each divides the next, so intervals merge exactly. Past a day they double.
const WIDTHS: [u64; 13] = [1, 5, 10, 30, 60, 300, 600, 1800, 3600, 10_800, 21_600, 43_200, 86_400];

#[derive(Clone)]
pub struct Interval {
    pub requests: u64,
    /// For each policy.
    pub refused: Vec<u64>,
}

pub struct Timeline {
    /// In Unix seconds, and a multiple of `width`.
    pub start: u64,
    /// In seconds.
    pub width: u64,
    pub intervals: Vec<Interval>,
    empty: Interval,
}

impl Timeline {
    pub fn new(time: u64, policies: usize) -> Self {
        let empty = Interval { requests: 0, refused: vec![0; policies] };
        Self { start: time / SECOND, width: WIDTHS[0], intervals: Vec::new(), empty }
    }

    pub fn interval_at(&mut self, time: u64) -> &mut Interval {
        let second = time / SECOND;
        while second - self.start >= MAX_INTERVALS * self.width {
            self.widen();
        }
        self.interval_at_second(second)
    }

    fn interval_at_second(&mut self, second: u64) -> &mut Interval {
        let index = ((second - self.start) / self.width) as usize;
        if index >= self.intervals.len() {
            self.intervals.resize(index + 1, self.empty.clone());
        }
        &mut self.intervals[index]
    }

    fn widen(&mut self) {
        let (start, width) = (self.start, self.width);
        self.width = WIDTHS.into_iter().find(|&wider| wider > width).unwrap_or(2 * width);
        self.start -= start % self.width;
        for (narrow, index) in std::mem::take(&mut self.intervals).into_iter().zip(0..) {
            let wide = self.interval_at_second(start + index * width);
            wide.requests += narrow.requests;
            wide.refused.iter_mut().zip(narrow.refused).for_each(|(sum, part)| *sum += part);
        }
    }
}
