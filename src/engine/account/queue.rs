//! A count's waiters, and when each of them has to look again.

use std::task::Waker;

use crate::algorithm::ledger::{Head, Ticket};
use crate::algorithm::{Forecast, Outcome};
use crate::decision::Decision;
use crate::engine::wait_queue::{WaitQueue, Wakeups};
use crate::engine::{Admitted, Key};

/// Each arrival or block pays for this many visits to waiters. So finding all turns anew is done at
/// every chance in a short queue, and takes constant time on average in a long one.
const VISITS_PER_EVENT: usize = 32;
/// Where events have not paid, time does: this many nanoseconds for each visit.
const TIME_PER_VISIT: u64 = 10_000;

#[derive(Clone, Copy)]
pub(super) struct Waiter {
    /// Leads to its own policy.
    pub key: Key,
    pub cost: u64,
    pub deadline: u64,
    /// When it was last forecast to go.
    pub turn: u64,
    /// When it was first polled.
    since: Option<u64>,
    /// When it will look again by itself.
    alarm: u64,
}

impl Waiter {
    pub(super) fn new(key: Key, cost: u64, deadline: u64) -> Self {
        Self { key, cost, deadline, turn: 0, since: None, alarm: 0 }
    }
}

/// How a wait ends.
#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(super) enum Ended {
    Admitted(Admitted),
    Refused(Decision),
    /// Its policy now has another shape, and so another queue.
    Requeued,
}

#[derive(Default)]
pub(super) struct Queue {
    pub waiters: WaitQueue<Waiter, Ended>,
    /// The cost of all who wait.
    pub total: i128,
    /// When the head can next go.
    pub head_due: u64,
    /// When the head must be looked at again, which is no later.
    pub head_alarm: u64,
    /// Under a window only.
    pub forecast: Option<Forecast>,
    /// Whether waiters may go sooner than the forecast says.
    pub forecast_is_stale: bool,
    /// When all turns are to be found anew, because a deadline is in doubt.
    pub next_forecast: Option<u64>,
    visits_paid_for: usize,
}

impl Queue {
    pub(super) fn head(&self) -> Option<(Head, Key)> {
        let (ticket, waiter) = self.waiters.head()?;
        Some((Head { ticket, cost: waiter.cost }, waiter.key))
    }

    pub(super) fn join(&mut self, ticket: Ticket, waiter: Waiter) {
        self.total += i128::from(waiter.cost);
        self.waiters.join(ticket, waiter);
    }

    /// Counts an event. If it `wants` all turns found anew, says whether that has been paid for.
    pub(super) fn may_visit_all(&mut self, wants: bool) -> bool {
        self.visits_paid_for = self.visits_paid_for.saturating_add(VISITS_PER_EVENT);
        let left = self.visits_paid_for.checked_sub(self.waiters.len()).filter(|_| wants);
        left.map(|left| self.visits_paid_for = left).is_some()
    }

    /// Has all turns found anew as soon as time has paid for it.
    pub(super) fn forecast_soon(&mut self, now: u64) {
        let delay = TIME_PER_VISIT.saturating_mul(self.waiters.len() as u64);
        self.next_forecast.get_or_insert(now.saturating_add(delay));
    }

    pub(super) fn end(&mut self, ticket: Ticket, ended: Ended, wakeups: &mut Wakeups) {
        self.forecast_is_stale |= !matches!(ended, Ended::Admitted(_));
        let waiter = self.waiters.end(ticket, ended, wakeups);
        self.total -= waiter.map_or(0, |waiter| i128::from(waiter.cost));
    }

    /// Takes out a waiter that has given up, and returns its charge if its turn had come.
    pub(super) fn leave(&mut self, ticket: Ticket, wakeups: &mut Wakeups) -> Option<Admitted> {
        self.forecast_is_stale = true;
        self.total -=
            self.waiters.leave(ticket, wakeups).map_or(0, |waiter| i128::from(waiter.cost));
        if let Ended::Admitted(admitted) = self.waiters.collect(ticket)? {
            Some(admitted)
        } else {
            None
        }
    }

    /// Notes the time at which the head can next go, or fails it if that is too late. True if the
    /// head stays.
    pub(super) fn hold_head(&mut self, due: Option<u64>, now: u64, wakeups: &mut Wakeups) -> bool {
        let Some((ticket, head)) = self.waiters.head() else { return true };
        let turn = within_deadline(due, head.deadline, now);
        match turn {
            Ok(due) => (self.head_due, self.head_alarm) = (due, due),
            Err(refusal) => self.end(ticket, Ended::Refused(refusal), wakeups),
        }
        turn.is_ok()
    }

    /// Gives each waiter in order the turn that `forecast` finds for it, or its refusal. If it finds
    /// neither, the waiter belongs in another queue.
    pub(super) fn forecast_turns(
        &mut self,
        wakeups: &mut Wakeups,
        mut forecast: impl FnMut(&Waiter) -> Option<Result<u64, Decision>>,
    ) {
        let turns: Vec<_> =
            self.waiters.iter().map(|(ticket, it)| (ticket, forecast(it))).collect();
        for (ticket, turn) in turns {
            match (turn, self.waiters.get_mut(ticket)) {
                (Some(Ok(turn)), Some(waiter)) => waiter.turn = turn,
                (Some(Err(refusal)), _) => self.end(ticket, Ended::Refused(refusal), wakeups),
                (None, _) => self.end(ticket, Ended::Requeued, wakeups),
                (Some(Ok(_)), None) => {}
            }
        }
        (self.forecast_is_stale, self.next_forecast) = (false, None);
    }

    /// Puts a waiter to sleep, and returns when it must look again.
    ///
    /// Only the head needs a timer, and the second stands in for it if nobody polls it. The others
    /// keep one for their forecast turns, and back off if those pass.
    pub(super) fn sleep(
        &mut self,
        ticket: Ticket,
        now: u64,
        waker: &Waker,
        wakeups: &mut Wakeups,
    ) -> Option<u64> {
        let at_the_front = self.front_alarms().find(|(it, ..)| *it == ticket).map(|it| it.2);
        self.waiters.set_waker(ticket, Some(waker), wakeups);
        let waiter = self.waiters.get_mut(ticket)?;
        let waited = now.saturating_sub(*waiter.since.get_or_insert(now));
        let backstop = if waiter.turn > now { waiter.turn } else { now.saturating_add(waited) };
        waiter.alarm = at_the_front.unwrap_or(backstop.max(self.head_due).min(waiter.deadline));
        Some(waiter.alarm)
    }

    /// The first two waiters, each with when it will look again and when it has to.
    fn front_alarms(&self) -> impl Iterator<Item = (Ticket, u64, u64)> + use<> {
        let mut waiters = self.waiters.iter();
        let head = waiters.next().map(|(ticket, it)| (ticket, it.alarm, self.head_alarm));
        // A bucket lets a waiter go as of its own turn, however late it is served. A window does not.
        let is_on_course = !self.forecast_is_stale && self.forecast.is_none();
        let second = waiters.next().map(|(ticket, it)| {
            let own_turn = Some(it.turn).filter(|turn| is_on_course && *turn >= self.head_due);
            (ticket, it.alarm, own_turn.unwrap_or(self.head_alarm).min(it.deadline))
        });
        head.into_iter().chain(second)
    }

    /// Wakes each of the first two that would otherwise sleep too long.
    pub(super) fn alert_front(&mut self, wakeups: &mut Wakeups) {
        for (ticket, ..) in self.front_alarms().filter(|(_, alarm, needed)| alarm > needed) {
            self.waiters.wake(ticket, wakeups);
        }
    }
}

/// The turn, or the refusal of a waiter whose turn is past its deadline or never comes.
pub(super) fn within_deadline(turn: Option<u64>, deadline: u64, now: u64) -> Result<u64, Decision> {
    match turn {
        Some(turn) if turn <= deadline => Ok(turn),
        Some(turn) => Err(Decision::limited_for(turn.saturating_sub(now))),
        None => Err(Decision::bare(Outcome::Impossible)),
    }
}
