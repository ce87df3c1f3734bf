//! Calls under a sliding log, which has a locked shard in place of a word.

use super::terms::{Version, View};
use super::{Call, Engine, Stub};
use crate::algorithm::log::{Log, Span};
use crate::algorithm::{Figures, Outcome, grant};
use crate::decision::Decision;
use crate::log_store::{Keyed, Logged};
use crate::policy::Algorithm;

/// Due logs looked at per admitted call: more than one, so that cleaning outruns new keys.
const CLEANING_STEPS: usize = 2;
/// Nanoseconds by which that lags. Under a short period it would otherwise keep visiting busy keys.
const CLEANING_DELAY: u64 = 100_000_000;

impl Engine {
    /// A plain check under a `version` that has no words, compiled for this one request.
    #[inline(never)]
    pub(super) fn check_in_log(
        &self,
        hash: u64,
        cost: u64,
        at: Option<u64>,
        version: Version,
    ) -> Decision {
        let call = || Call::check(hash, cost, at);
        if let Some(view) = self.terms.steady(version)
            && view.terms.rule.algorithm == Algorithm::SlidingLog
            && let Some(decision) = self.decide_in_log(&view, call(), None)
        {
            return decision;
        }
        self.decide(call(), None)
    }

    /// `None` if the policy has moved on.
    #[inline(always)]
    pub(super) fn decide_in_log(
        &self,
        view: &View,
        call: Call,
        stub: Option<&mut Stub>,
    ) -> Option<Decision> {
        static NEW_KEY: Log = Log::new();
        let (store, rule) = (self.logs.get()?, &view.terms.rule);
        // Read first, so that it needs no fence and overlaps the lock. It holds unless the shard
        // was used at a later time.
        let early = call.at.unwrap_or_else(|| self.clock.glance(Algorithm::SlidingLog));
        let mut shard = store.lock(call.hash);
        let now = self.time_under(view, call.at.or((shard.used_at <= early).then_some(early)))?;
        shard.enter_era(view.terms.era, &store.budget);
        shard.used_at = shard.used_at.max(now);

        let keyed = shard.keyed_mut(call.hash);
        let span = keyed.as_deref().map_or(&NEW_KEY, Keyed::log).span(rule, now);
        let (grant, expired) = (grant(&span, call.request), span.expired);
        let figures_of = |span: &Span<'_>| Figures::read(span, now, call.request, grant);
        let full = Decision::new(Outcome::TableFull, Figures::default());
        if grant.cost == 0 || !call.charges {
            let answer = Decision::new(grant.outcome, figures_of(&span));
            let has_room = grant.cost == 0 || store.has_room(&shard, call.hash, rule, now);
            return Some(if has_room { answer } else { full });
        }
        let charge = (rule, now, grant.cost);
        let mut logged = keyed.and_then(|keyed| keyed.record(expired, charge, &store.budget));
        if logged.is_none() {
            logged = store.record_with_room_made(&mut shard, call.hash, charge);
        }
        let Some(Logged { id, time, log }) = logged else { return Some(full) };
        let figures = figures_of(&log.unexpired(rule));
        if let Some(stub) = stub {
            (stub.cost, stub.owner, stub.window) = (grant.cost, id, time);
        }
        shard.clean(rule, now.saturating_sub(CLEANING_DELAY), CLEANING_STEPS, &store.budget);
        Some(Decision::new(grant.outcome, figures))
    }
}
