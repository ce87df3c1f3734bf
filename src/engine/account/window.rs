//! Waiters under a window or a log. Those have no turns to reserve, so the head simply checks, and
//! other calls may take only what no waiter needs.

use super::Account;
use super::queue::{Ended, Queue, Waiter, within_deadline};
use crate::algorithm::{Figures, Forecast, Gauge, Outcome, Params, Request, WordGauge, with_gauge};
use crate::clock::nanos;
use crate::decision::Decision;
use crate::engine::decide::Decided;
use crate::engine::record::ChargeLocation;
use crate::engine::wait_queue::Wakeups;
use crate::engine::word::Stop;
use crate::engine::{Admitted, Call, ChargeRecord, Engine, Key, Plan};
use crate::policy::Algorithm;

fn ready_at(decision: &Decision, now: u64) -> Result<Option<u64>, Decision> {
    match decision.outcome() {
        Outcome::Allowed => Ok(Some(now)),
        Outcome::Blocked if decision.retry_after().is_none() => Err(*decision),
        Outcome::Limited | Outcome::Blocked => {
            Ok(decision.retry_after().map(|wait| now.saturating_add(nanos(wait))))
        }
        _ => Err(*decision),
    }
}

impl Engine {
    /// What the count and any block say to a peek.
    fn peek_with_block(&self, account: &Account, key: Key, cost: u64) -> Decision {
        let (left, peeked) =
            (self.block_left(key.hash, None), self.peek_locked(account, key, cost));
        left.map_or(peeked, |left| peeked.during_block(Outcome::Blocked, left))
    }

    /// A check with a receipt, which starts no block.
    pub(super) fn admit_waiter(
        &self,
        account: &mut Account,
        plan: &Plan,
        &Waiter { key, cost, .. }: &Waiter,
        wakeups: &mut Wakeups,
    ) -> Result<Result<Admitted, Decision>, Stop> {
        if self.is_blocked(key.hash) {
            let peeked = self.peek_with_block(account, key, cost);
            return (!peeked.is_allowed()).then_some(Err(peeked)).ok_or(Stop::Outdated);
        }
        let Decided { decision, time, before, after, .. } =
            self.decide_locked(account, plan, Call::new(Request::check(cost)), wakeups)?;
        let location = match after.filter(|_| decision.is_allowed()) {
            Some(_) => {
                let serial = account.layers().push(cost.into());
                account.note_charge(Some(serial), time, &before);
                ChargeLocation::Layer { serial, time }
            }
            None => ChargeLocation::Nowhere,
        };
        Ok(Admitted { decision, record: ChargeRecord::new(key, plan, cost, location) }.or_refusal())
    }

    pub(super) fn serve_window(&self, account: &mut Account, wakeups: &mut Wakeups) {
        while let Some((ticket, &head)) =
            account.queue.as_ref().and_then(|queue| queue.waiters.head())
        {
            // Read first: a later reading would count the time in between twice.
            let (now, plan) = (self.clock.now(), self.plan(head.key));
            let is_here = plan.salt == account.plan.salt && !(plan.lacks_id() && self.is_shared());
            let admitted = is_here.then(|| self.admit_waiter(account, &plan, &head, wakeups));
            let Some(queue) = &mut account.queue else { return };
            let ended = match admitted {
                None => Ended::Requeued,
                Some(Err(Stop::Full)) => Ended::Refused(Decision::table_full(plan.params.capacity)),
                Some(Err(_)) => continue,
                Some(Ok(Ok(admitted))) => Ended::Admitted(admitted),
                Some(Ok(Err(refusal))) => match ready_at(&refusal, now) {
                    Err(refusal) => Ended::Refused(refusal),
                    Ok(due) if queue.hold_head(due, now, wakeups) => return,
                    Ok(_) => continue,
                },
            };
            queue.end(ticket, ended, wakeups);
        }
        if let Some(queue) = &mut account.queue {
            queue.forecast = None;
        }
    }

    /// Holds `call` to what delays no waiter. Returns its refusal if it cannot go now.
    pub(super) fn yield_to_window_waiters(
        &self,
        account: &mut Account,
        (key, plan): (Key, &Plan),
        call: &mut Call,
        wakeups: &mut Wakeups,
    ) -> Option<Decision> {
        let (least, most) = match call.request {
            Request::Take { least, most } => (least, most),
            Request::Reserve { cost, .. } => (cost, cost),
            Request::Charge(_) => return None,
        };
        let (peeked, headroom) =
            (self.peek_locked(account, key, least), self.headroom(account, least));
        if least <= headroom && peeked.is_allowed()
            || !matches!(peeked.outcome(), Outcome::Allowed | Outcome::Limited)
        {
            call.request = Request::Take { least, most: most.min(headroom).max(least) };
            return None;
        }
        // It will pass in the first window that the waiters leave room in, or else behind them all.
        let (queue, now) = (self.refresh_forecast(account, true, wakeups), self.clock.now());
        let forecast = queue.forecast.as_ref().filter(|_| !queue.forecast_is_stale);
        let room =
            forecast.and_then(|it| it.first_room(plan.params.capacity.saturating_sub(least), now));
        let wait = room.map(|time| time - now).or_else(|| {
            let late = self.turn_by_forecast(account, plan, &Waiter::new(key, least, 0)).err();
            late?.retry_after().map(nanos)
        });
        let figures = peeked.figures();
        let retry_after = wait.unwrap_or(1).max(figures.retry_after);
        let figures =
            Figures { retry_after, remaining: figures.remaining.min(headroom), ..figures };
        Some(Decision::new(Outcome::Limited, figures))
    }

    /// The most that can be charged now and delay no waiter, or anything less than `least` if that
    /// cannot.
    fn headroom(&self, account: &Account, least: u64) -> u64 {
        let Some(queue) = account.queue.as_deref() else { return u64::MAX };
        let headroom = self.on_account_count(account, |count| match count.plan.params.algorithm {
            Algorithm::SlidingLog => self.with_log(count, |log, now| {
                let (mut headroom, mut ahead, mut earliest) = (u64::MAX, 0u64, now);
                for (_, waiter) in queue.waiters.iter() {
                    let params = count.plan.params.limited_by(&self.policy(waiter.key));
                    ahead = ahead.saturating_add(waiter.cost);
                    let turn = (ahead <= params.capacity).then(|| log.span(&params, now));
                    let turn = turn
                        .and_then(|it| if it.fits(ahead) { Some(now) } else { it.ready_at(ahead) });
                    // A charge of now has expired by the turn of this waiter and of all behind it.
                    let Some(turn) =
                        turn.filter(|turn| *turn < now + params.scale && headroom >= least)
                    else {
                        break;
                    };
                    // Under a higher limit it may fit sooner than those ahead of it go.
                    earliest = earliest.max(turn);
                    headroom =
                        headroom.min(log.span(&params, earliest).remaining().saturating_sub(ahead));
                }
                headroom
            }),
            // The head goes at the first instant that it fits, so whatever still counts then delays it.
            Algorithm::SlidingCounter => self.read_word(count).map(|word| {
                let charged =
                    with_gauge!(&word.plan.params, word.state, word.now, |it| it.charged(1));
                let fades_at =
                    with_gauge!(&word.plan.params, charged, word.now, |it| it.recovered_at());
                if fades_at.is_some_and(|it| it <= queue.head_due) { u64::MAX } else { 0 }
            }),
            // The head waits for the next window, in which nothing of this one counts.
            _ => Ok(u64::MAX),
        });
        headroom.unwrap_or(u64::MAX)
    }

    /// Forecasts the turn of a waiter behind `ahead` tokens, and adds it unless it would be late.
    fn extend_forecast(
        &self,
        account: &Account,
        (forecast, ahead): (&mut Forecast, i128),
        plan: &Plan,
        &Waiter { key, cost, deadline, .. }: &Waiter,
    ) -> Result<u64, Decision> {
        let (params, now) = (&forecast.layout().limited_by(&plan.policy), self.clock.now());
        // A log's forecast has only the waiters. The key's own entries must make room for them all.
        let with_others = (ahead + i128::from(cost)).min(params.capacity.into()) as u64;
        let asked = if plan.is_log() { with_others.max(cost) } else { cost };
        let earliest = ready_at(&self.peek_with_block(account, key, asked), now)?;
        let turn = earliest
            .filter(|_| cost <= params.capacity)
            // A block that ends past the horizon may yet be lifted.
            .and_then(|at| {
                forecast.turn(params, cost, at).or_else(|| self.is_blocked(key.hash).then_some(at))
            });
        within_deadline(turn, deadline, now).inspect(|turn| forecast.add(params, cost, *turn))
    }

    /// Makes the forecast anew, and ends the waits that it shows to be late.
    #[allow(
        clippy::result_large_err,
        reason = "the error is how a wait ends, and is boxed at once"
    )]
    pub(super) fn forecast_window_turns(&self, account: &mut Account, wakeups: &mut Wakeups) {
        let Some(mut queue) = account.queue.take() else { return };
        let has_word = account.plan.params.algorithm.fits_a_word();
        let word = has_word
            .then(|| self.on_account_count(account, |count| self.read_word(count)))
            .flatten();
        let (mut ahead, mut forecast) = match word {
            Some(word) => (0, Forecast::new(word.plan.params, word.state, word.now)),
            None => (0, Forecast::new(account.plan.params, 0, self.clock.now())),
        };
        queue.forecast_turns(wakeups, |waiter| {
            let plan = self.plan(waiter.key);
            (plan.salt == account.plan.salt).then_some(())?;
            let turn = self
                .extend_forecast(account, (&mut forecast, ahead), &plan, waiter)
                .inspect(|_| ahead += i128::from(waiter.cost));
            Some(turn)
        });
        queue.forecast = Some(forecast);
        account.queue = Some(queue);
    }

    /// Counts an arrival, and makes the forecast anew if it `wants` that and it has been paid for.
    fn refresh_forecast<'a>(
        &self,
        account: &'a mut Account,
        wants: bool,
        wakeups: &mut Wakeups,
    ) -> &'a mut Queue {
        let queue: &mut Queue = account.queue.get_or_insert_default();
        if queue.may_visit_all(wants) || queue.forecast.is_none() {
            self.forecast_window_turns(account, wakeups);
        }
        account.queue.get_or_insert_default()
    }

    /// The turn of one more waiter, which is added to the forecast unless it would be late.
    fn turn_by_forecast(
        &self,
        account: &mut Account,
        plan: &Plan,
        waiter: &Waiter,
    ) -> Result<u64, Decision> {
        let queue = account.queue.get_or_insert_default();
        let (Some(mut forecast), ahead) = (queue.forecast.take(), queue.total) else {
            return Ok(0);
        };
        let turn = self.extend_forecast(account, (&mut forecast, ahead), plan, waiter);
        account.queue.get_or_insert_default().forecast = Some(forecast);
        turn
    }

    /// The turn of a waiter that is about to join behind others, unless it is known to be late.
    pub(super) fn window_turn(
        &self,
        account: &mut Account,
        plan: &Plan,
        waiter: &Waiter,
        wakeups: &mut Wakeups,
    ) -> Result<u64, Decision> {
        let queue = self.refresh_forecast(account, waiter.deadline != u64::MAX, wakeups);
        if !queue.forecast_is_stale {
            return self.turn_by_forecast(account, plan, waiter);
        }
        // No period admits more than the count, and the first may be about to end.
        let Params { capacity, scale: period, .. } = plan.params;
        let periods = (queue.total + i128::from(waiter.cost) - 1) / i128::from(capacity.max(1)) - 1;
        let (now, least_wait) = (self.clock.now(), periods.max(0).saturating_mul(period.into()));
        let earliest = now.saturating_add(least_wait.try_into().unwrap_or(u64::MAX));
        within_deadline(Some(earliest.max(queue.head_due)), waiter.deadline, now)?;
        let patient = Waiter::new(waiter.key, waiter.cost, u64::MAX);
        let latest = self.turn_by_forecast(account, plan, &patient)?;
        if latest > waiter.deadline {
            account.queue.get_or_insert_default().forecast_soon(now);
        }
        Ok(latest)
    }
}
