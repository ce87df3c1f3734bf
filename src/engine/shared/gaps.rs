//! The cancelled turns that a bucket's word has to keep, because other turns lie behind them. They are
//! listed in the file by where they end, so that the turn behind finds them, in any process.

use std::sync::{Arc, OnceLock};

use crate::algorithm::bucket::BucketGauge;
use crate::engine::Plan;
use crate::engine::plan::mix;
use crate::store::file::SharedFile;
use crate::store::table::{Change, KEY_MASK, Reusable, Table};
use crate::sync::{Ordering, fence};

/// An entry has a time in its bits from here up. Below are a shift, and the tokens to shift by it.
const TIME_SHIFT: u32 = 34;
const TOKEN_BITS: u32 = 28;

/// A stretch of a bucket's debt.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Span {
    /// Among the minted units.
    pub end: u64,
    pub tokens: u64,
}

/// One count's debt, while its positions keep their meaning: in one plan, and between two credits.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Timeline {
    pub plan: Plan,
    pub slot_key: u64,
    pub epoch: u64,
}

impl Timeline {
    pub(in crate::engine) fn start_of(&self, span: Span) -> u64 {
        span.end.saturating_sub(span.tokens.saturating_mul(self.plan.params.unit))
    }

    /// When all the debt up to `position` has refilled.
    pub(in crate::engine) fn time_of(&self, position: u64) -> u64 {
        BucketGauge::new(&self.plan.params, 0, 0).time_at(position).unwrap_or(u64::MAX - 1)
    }

    fn key_of(&self, end: u64) -> u64 {
        [self.plan.id.into(), self.epoch, end].into_iter().fold(mix(0, self.slot_key), mix)
            & KEY_MASK
    }
}

pub(in crate::engine) struct Gaps {
    file: Arc<SharedFile>,
    table: OnceLock<Table>,
}

impl Gaps {
    pub(super) fn new(file: Arc<SharedFile>) -> Self {
        Self { file, table: OnceLock::new() }
    }

    fn table(&self, creates: bool) -> Option<&Table> {
        self.table.get().or_else(|| {
            let table = self.file.table_of_gaps(creates)?;
            Some(self.table.get_or_init(|| table))
        })
    }

    /// Lists a gap. If there is no room, it stays charged until it has refilled.
    pub(in crate::engine) fn put(&self, timeline: &Timeline, mut gap: Span, now: u64) {
        while gap.tokens > 0
            && let Some(table) = self.table(true)
        {
            let shift = (gap.tokens.ilog2() + 1).saturating_sub(TOKEN_BITS);
            let expires = timeline.time_of(gap.end) >> TIME_SHIFT;
            let entry =
                expires << TIME_SHIFT | u64::from(shift) << TOKEN_BITS | gap.tokens >> shift;
            let has_expired = |entry| entry >> TIME_SHIFT < now >> TIME_SHIFT;
            table.update_number(timeline.key_of(gap.end), has_expired, |_| Some(entry));
            let listed = Span { tokens: gap.tokens >> shift << shift, ..gap };
            gap = Span { end: timeline.start_of(listed), tokens: gap.tokens - listed.tokens };
        }
        // SeqCst: see `take`.
        fence(Ordering::SeqCst);
    }

    /// Takes off the list the gap that ends at `end`, and all that adjoin it in front. Of processes
    /// that race, one gets each. The result may be empty.
    pub(in crate::engine) fn take(&self, timeline: &Timeline, end: u64) -> Span {
        // SeqCst, as in `put`: of a process that lowers the word and then comes here, and one that
        // lists a gap and then reads the word, one sees what the other did.
        fence(Ordering::SeqCst);
        let mut gap = Span { end, tokens: 0 };
        while let Some(table) = self.table(false)
            && let Ok(Some(entry)) = table.update(
                timeline.key_of(timeline.start_of(gap)),
                &Reusable(|_| false),
                |entry| (Change::Remove, entry.map(|entry| entry.word)),
            )
        {
            let shift = (entry % (1 << TIME_SHIFT)) >> TOKEN_BITS;
            gap.tokens = gap.tokens.saturating_add((entry % (1 << TOKEN_BITS)) << shift);
        }
        gap
    }
}
