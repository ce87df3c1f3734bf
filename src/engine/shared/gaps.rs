//! The cancelled turns that a bucket's word has to keep, because other turns lie behind them. They are
//! listed in the file by where they end, so that the turn behind finds them, in any process.
//! The same table says until when the bucket has bare reservations, which keep their times.

use std::cell::Cell;
use std::ops::Range;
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
        self.key(self.plan.id.into(), end)
    }

    /// Of the entry that has the latest reserved time, or with a time, of the one that withdraws it.
    /// Times hold in every plan, so this takes an id that none has.
    fn key_of_reserved(&self, withdrawn: Option<u64>) -> u64 {
        self.key(0, withdrawn.unwrap_or(0))
    }

    fn key(&self, id: u64, place: u64) -> u64 {
        [id, self.epoch, place].into_iter().fold(mix(0, self.slot_key), mix) & KEY_MASK
    }
}

fn has_expired(now: u64) -> impl Fn(u64) -> bool + Copy {
    move |entry| entry >> TIME_SHIFT < now >> TIME_SHIFT
}

fn remove(table: &Table, key: u64) -> Option<u64> {
    let take = table.update(key, &Reusable(|_| false), |it| (Change::Remove, it.map(|it| it.word)));
    take.ok()?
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
            table.update_number(timeline.key_of(gap.end), has_expired(now), |_| Some(entry));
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
            && let Some(entry) = remove(table, timeline.key_of(timeline.start_of(gap)))
        {
            let shift = (entry % (1 << TIME_SHIFT)) >> TOKEN_BITS;
            gap.tokens = gap.tokens.saturating_add((entry % (1 << TOKEN_BITS)) << shift);
        }
        gap
    }

    /// No bare reservation goes later than this.
    pub(in crate::engine) fn reserved_until(&self, timeline: &Timeline) -> u64 {
        self.table(false).and_then(|it| it.number(timeline.key_of_reserved(None))).unwrap_or(0)
    }

    /// Raises that time to `due`, and always by some, so that the steps form a stack. Returns the step.
    pub(in crate::engine) fn reserve(&self, timeline: &Timeline, due: u64, now: u64) -> Range<u64> {
        let (from, raised) = (Cell::new(0), |from: u64| from.saturating_add(1).max(due));
        if let Some(table) = self.table(true) {
            table.update_number(timeline.key_of_reserved(None), has_expired(now), |latest| {
                from.set(latest);
                Some(raised(latest))
            });
        }
        from.get()..raised(from.get())
    }

    /// Takes a step back once no other lies on it. One that a race leaves only makes refunds short.
    pub(in crate::engine) fn withdraw(&self, timeline: &Timeline, step: Range<u64>, now: u64) {
        let Some(table) = self.table(false) else { return };
        let (key, has_expired) = (|time| timeline.key_of_reserved(time), has_expired(now));
        table.update_number(key(Some(step.end)), has_expired, |_| Some(step.start));
        while let latest @ 1.. = self.reserved_until(timeline)
            && let Some(earlier) = remove(table, key(Some(latest)))
        {
            table.update_number(key(None), has_expired, |it| (it == latest).then_some(earlier));
        }
    }
}
