//! Many checks under the limiter's own plan, which share a reading of the clock.

use super::Time;
use crate::decision::Decision;
use crate::engine::{Choice, Engine, Key};
use crate::sync::hint;

impl Engine {
    /// Starts loading the line that a check of the key under the limiter's own plan reads first.
    #[inline]
    pub(crate) fn prefetcher(&self) -> impl Fn(u64) {
        let (table, salt) = (self.store.first.table(), self.own.cell().salt());
        move |hash| table.map_or((), |table| table.prefetch(hash ^ salt))
    }

    /// Checks each hash at its cost under the limiter's own plan. Admissions share a clock reading.
    #[inline]
    pub(crate) fn check_each(&self, calls: &[(u64, u64)], mut decided: impl FnMut(Decision)) {
        let target = self.target_of(&Choice::Own);
        let mut now = self.clock.now_unfenced();
        for (hash, cost) in calls.iter().map(|(hash, cost)| (Key::own(*hash).hash, *cost)) {
            if let Some((table, target)) = &target
                && self.may_take_fast_path(hash)
                && let Some(decision) =
                    self.attempt(table.latest(), target, hash, cost, Time::Shared(now))
            {
                decided(decision);
                continue;
            }
            hint::rarely();
            let decision = self.check_any(&Key::own(hash), cost, None);
            // The calls after this one must not use an earlier time than it did.
            now = decision.time().unwrap_or_else(|| self.clock.now_unfenced());
            decided(decision);
        }
    }
}
