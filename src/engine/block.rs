//! Blocks: while a key has one, no call passes and no waiter leaves. Its usage is left alone.

use std::time::Duration;

use super::decide::Effect;
use super::word::{Count, Stop};
use super::{Admitted, Call, Engine, HAS_BLOCKS, Key, Plan};
use crate::algorithm::{Outcome, Request};
use crate::clock::nanos;
use crate::decision::Decision;
use crate::error::Error;
use crate::store::table::Updated;
use crate::sync::Ordering;
use crate::trace;

impl Engine {
    /// Allocates the table of blocks, and makes checks look at it.
    pub(crate) fn enable_blocks(&self) -> Result<(), Error> {
        if !self.has_blocks() && self.settings.keeps_blocks {
            self.blocks.0.table_or_allocate()?;
            // Release: publishes the table.
            self.slow_path_flags.fetch_or(HAS_BLOCKS, Ordering::Release);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn has_blocks(&self) -> bool {
        self.slow_path_flags() & HAS_BLOCKS != 0
    }

    pub(crate) fn block_for(&self, hash: u64, length: Duration) -> Result<(), Error> {
        if !length.is_zero() {
            self.enable_blocks()?;
            let now = self.clock.now();
            let extended = self.blocks.extend(hash, now, now + nanos(length));
            extended.inspect_err(|_| trace::no_room_for_block(self.name()))?;
            trace::blocked(self.name(), None, length, "block_for");
            self.follow_block(hash);
        }
        Ok(())
    }

    pub(crate) fn unblock(&self, hash: u64) {
        self.blocks.lift(hash);
        self.follow_block(hash);
    }

    /// When the key's block ends, if that is after `now`.
    #[inline]
    pub(crate) fn blocked_until(&self, hash: u64, now: u64) -> Option<u64> {
        self.blocks.end_of(hash).filter(|end| *end > now)
    }

    /// How much longer the key is blocked. The clock is read only if it has been.
    #[inline]
    pub(super) fn block_left(&self, hash: u64, at: Option<u64>) -> Option<u64> {
        let mut end = self.blocks.end_of(hash)?;
        loop {
            let now = at.unwrap_or_else(|| self.clock.now());
            if end > now {
                return Some(end - now);
            }
            // It may have been extended before it ran out.
            end = self.blocks.end_of(hash).filter(|latest| *latest != end)?;
        }
    }

    #[inline(never)]
    pub(super) fn is_blocked_at(&self, hash: u64, at: Option<u64>) -> bool {
        self.block_left(hash, at).is_some()
    }

    #[inline]
    pub(crate) fn is_blocked(&self, hash: u64) -> bool {
        self.has_blocks() && self.is_blocked_at(hash, None)
    }

    /// Has `decide` decide the call unless its key is blocked, and blocks the key if a refusal should.
    pub(super) fn unless_blocked(
        &self,
        key: Key,
        call: Call,
        decide: impl FnOnce() -> Admitted,
    ) -> Admitted {
        let Some(left) = self.block_left(key.hash, call.at) else {
            let mut decided = decide();
            if call.charges() {
                decided.decision = self.block_if_limited(key, decided.decision, call.at);
            }
            return decided;
        };
        if let Request::Charge(_) = call.request {
            let Admitted { decision, record } = decide();
            return Admitted { decision: decision.during_block(decision.outcome(), left), record };
        }
        let peek = Call { effect: Effect::Peek, ..call };
        let Admitted { decision, mut record } = self.decide_by_policy(key, peek, || self.plan(key));
        let outcome = if call.request.least() == 0 { Outcome::Allowed } else { Outcome::Blocked };
        record.take();
        Admitted { decision: decision.during_block(outcome, left), record }
    }

    /// Starts the automatic block, if there is one and `decision` calls for it.
    #[inline(never)]
    pub(crate) fn block_if_limited(
        &self,
        key: Key,
        decision: Decision,
        at: Option<u64>,
    ) -> Decision {
        if decision.outcome() != Outcome::Limited || !self.has_blocks() {
            return decision;
        }
        let length = self.plan(key).block_when_limited;
        // The key is using its limit as it should, and a block would hold its waiters up.
        if length == 0 || self.has_waiters(key) {
            return decision;
        }
        // A caller's time must not make other keys' blocks look over.
        let now = self.clock.now();
        let start = at.unwrap_or(now);
        match self.blocks.start(key.hash, now, (start, start + length)) {
            Updated::Stored(end) => {
                if cfg!(feature = "tracing") {
                    let (length, tier) = (Duration::from_nanos(length), self.tier(key));
                    trace::blocked(self.name(), tier, length, "block_when_limited");
                }
                decision.during_block(Outcome::Limited, end.saturating_sub(start))
            }
            // Of refusals that race, one starts the block.
            Updated::Kept(end) => decision.during_block(Outcome::Blocked, end - start),
            Updated::Full => {
                trace::no_room_for_block(self.name());
                decision
            }
        }
    }

    fn has_waiters(&self, key: Key) -> bool {
        let unlocked = |count: Count<'_>| -> Result<_, Stop> {
            self.decide_stored(count, Call::with(Effect::Peek, Request::check(0))).map(|_| false)
        };
        let plan = || -> Plan { self.plan(key) };
        let found =
            self.on_count((key.hash, plan), unlocked, |_, account, _| Ok(account.has_waiters()));
        found.unwrap_or(false)
    }
}
