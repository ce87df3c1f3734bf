//! Percentiles of queueing delay, in fixed memory.

/// Each power of two is cut into 2^7 bins, so a bin is under 0.8% wide.
const PRECISION_BITS: u32 = 7;

/// The largest delay stands for its bin, so a percentile is a delay that some request really had.
#[derive(Clone, Copy, Default)]
struct Bin {
    count: u64,
    largest: u64,
}

pub struct Delays {
    bins: Vec<Bin>,
}

impl Delays {
    pub fn new() -> Self {
        Self { bins: vec![Bin::default(); bin_of(u64::MAX) + 1] }
    }

    pub fn record(&mut self, delay: u64) {
        let bin = &mut self.bins[bin_of(delay)];
        *bin = Bin { count: bin.count + 1, largest: bin.largest.max(delay) };
    }

    /// How many requests had to wait at all.
    pub fn delayed(&self) -> u64 {
        self.bins[1..].iter().map(|bin| bin.count).sum()
    }

    /// By nearest rank, over every admitted request.
    pub fn percentile(&self, percent: u64) -> u64 {
        let rank = ((self.bins[0].count + self.delayed()) * percent).div_ceil(100);
        let mut seen = 0;
        let reaches_rank = |bin: &&Bin| {
            seen += bin.count;
            seen >= rank
        };
        self.bins.iter().find(reaches_rank).map_or(0, |bin| bin.largest)
    }
}

fn bin_of(delay: u64) -> usize {
    let shift = delay.checked_ilog2().unwrap_or(0).saturating_sub(PRECISION_BITS);
    ((shift as usize) << PRECISION_BITS) + (delay >> shift) as usize
}
