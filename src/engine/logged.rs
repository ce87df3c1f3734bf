//! Calls under a sliding log, which has a locked shard in place of a word.

use super::decide::Decided;
use super::word::{Count, Reading, Stop};
use super::{Call, Engine, Plan};
use crate::algorithm::log::{Log, LogGauge};
use crate::algorithm::{Figures, Params, grant};
use crate::decision::Decision;
use crate::store::log::{KeyLog, LogShard, NewLog};
use crate::sync::MutexGuard;

/// What a call did to a log.
pub(super) struct Logged {
    pub decision: Decision,
    cost: u64,
    /// When it was filed, if it was.
    time: Option<u64>,
    used_before: u64,
    now: u64,
}

impl Engine {
    #[inline]
    pub(super) fn new_log(&self, plan: &Plan, hash: u64) -> NewLog {
        let Plan { params: Params { scale: period, capacity: count, .. }, owner, pool, .. } = *plan;
        let (key, settings) = (plan.slot_key(hash), self.store.pool(pool).settings);
        NewLog { key, period, count, owner, pool, settings }
    }

    /// Locks the count's shard, and gives the time of the call.
    #[inline(always)]
    pub(super) fn lock_log(&self, key: u64, at: Option<u64>) -> (MutexGuard<'_, LogShard>, u64) {
        // Read first, so that it needs no fence and overlaps the lock. It holds unless the shard
        // was used at a later time.
        let early = at.unwrap_or_else(|| self.clock.now_unfenced());
        let mut shard = self.store.logs().lock(key);
        let now = if at.is_some() || shard.used_at <= early { early } else { self.clock.now() };
        shard.used_at = shard.used_at.max(now);
        (shard, now)
    }

    /// Has `work` use the count's log, which is an empty one if it has none.
    pub(super) fn with_log<R>(
        &self,
        Count { plan, hash, account }: Count<'_>,
        work: impl FnOnce(&mut Log, u64) -> R,
    ) -> Result<R, Stop> {
        let key = plan.slot_key(hash);
        let ((mut shard, now), mut result) = (self.lock_log(key, None), None);
        match shard.find(key) {
            Some(found) if found.has_account && account.is_none() => return Err(Stop::HasAccount),
            Some(_) => shard.edit(key, &self.store.logs().budgets, |found| {
                result = Some(work(&mut found.log, now));
            }),
            None => result = Some(work(&mut Log::default(), now)),
        }
        result.ok_or(Stop::Outdated)
    }

    /// Sets or clears the account flag. The caller has the account's lock.
    pub(super) fn flag_log(&self, count: Count<'_>, has_account: bool) -> Result<(), Stop> {
        let (new, logs) = (self.new_log(count.plan, count.hash), self.store.logs());
        let (mut shard, now) = self.lock_log(new.key, None);
        if has_account && shard.find(new.key).is_none() {
            logs.make_room(&mut shard, &new, now).ok_or(Stop::Full)?;
        }
        shard.edit(new.key, &logs.budgets, |found| found.has_account = has_account);
        Ok(())
    }

    pub(super) fn decide_in_log(&self, count: Count<'_>, call: Call) -> Result<Decided, Stop> {
        let Logged { decision, cost, time, used_before: state, now } =
            self.log_call(count, call)?;
        let found = Reading { plan: *count.plan, state, now, is_stored: true };
        let after = time.map(|_| state.saturating_add(cost));
        Ok(Decided { decision, cost, time: time.unwrap_or(now), found, before: found, after })
    }

    #[inline(always)]
    pub(super) fn log_call(&self, count: Count<'_>, call: Call) -> Result<Logged, Stop> {
        let (Count { plan, hash, account }, logs) = (count, self.store.logs());
        let (params, key, empty) = (&plan.params, plan.slot_key(hash), Log::default());
        let (mut shard, now) = self.lock_log(key, call.at);
        let mut found = shard.find(key);
        if let Some(found) = &mut found {
            (account.is_some() || !found.has_account).then_some(()).ok_or(Stop::HasAccount)?;
            found.owner.evicts &= plan.owner.evicts;
        }
        let span = found.as_ref().map_or(&empty, |found| &found.log).span(params, now);
        let (grant, expired, used_before) = (grant(&span, call.request), span.expired, span.used);
        let logged = |span: &LogGauge<'_>, time| {
            let decision =
                Decision::new(grant.outcome, Figures::read(span, now, call.request, grant));
            Logged { decision, cost: grant.cost, time, used_before, now }
        };
        if grant.cost == 0 || !call.charges() {
            let answer = logged(&span, None);
            let has_place = grant.cost == 0
                || found.is_some()
                || logs.has_place(&mut shard, &self.new_log(plan, hash), now);
            return has_place.then_some(answer).ok_or(Stop::Full);
        }
        let found = match found.and_then(|found| found.is_ready(expired, now).then_some(found)) {
            None => logs.make_room(&mut shard, &self.new_log(plan, hash), now),
            ready => ready,
        };
        let KeyLog { log, owner, has_account, .. } = found.ok_or(Stop::Full)?;
        (*owner, *has_account) = (plan.owner, account.is_some());
        let time = log.record(now, grant.cost);
        let answer = logged(&log.unexpired(params), Some(time));
        logs.clean_after_call(&mut shard, now);
        Ok(answer)
    }
}
