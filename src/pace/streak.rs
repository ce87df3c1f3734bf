//! What an adapter has done lately, from which the size and time of its next turn follow.

/// A run of calls with no idle time between them.
#[derive(Clone, Copy, Default)]
pub(super) struct Streak {
    pub has_waited: bool,
    /// Whether others were using the limit when it last had to wait.
    pub is_shared: bool,
    /// When its last turn was granted.
    pub granted_at: u64,
    /// How long the bucket's queue was then, in nanoseconds. Zero if it may not queue ahead.
    pub round: u64,
    /// A call after this time starts a new streak.
    pub ends: u64,
    /// What it has spent of that turn, in calls that count towards the size of the next.
    pub spent: u64,
    /// What the writer took, if it has cut a call short since then.
    pub short_call: Option<u64>,
    /// What it has been granted since it last let the others have a turn.
    pub since_pause: u64,
    /// When the first of that was granted.
    pub resumed_at: u64,
    /// By how many nanoseconds the window was ahead of an even rate after the last of it.
    pub lead: u64,
}

impl Streak {
    /// How much to ask for on behalf of later calls, when `left` tokens are about to be spent too.
    pub(super) fn wanted_ahead(&self, left: u64) -> u64 {
        let used = self.spent.saturating_add(if self.is_shared { left } else { 0 });
        if self.has_waited { used.saturating_mul(2) } else { 0 }
    }

    /// Whether, at the pace of the `elapsed` time since its grant, `left` would not last two rounds.
    pub(super) fn runs_low(&self, left: u64, elapsed: u64) -> bool {
        left.saturating_mul(elapsed) <= self.spent.saturating_mul(self.round.saturating_mul(2))
    }
}
