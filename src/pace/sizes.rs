//! How large an adapter's calls and turns are under a policy.

use crate::clock::nanos;
use crate::decision::Decision;
use crate::policy::{Algorithm, Policy};

const MILLISECOND: u64 = 1_000_000;
/// A turn's worth of time: few wake-ups, yet smooth to a person.
const TURN: u64 = 10 * MILLISECOND;
/// Timers tick once a millisecond and fire a tick or two late, so shorter turns lose rate.
const SHORTEST_TURN: u64 = 4 * MILLISECOND;
/// Below this, a packet's headers and a system call cost more than smoothness is worth.
const FEWEST_BYTES: u64 = 1024;
/// Enough to share a window among many adapters.
const TURNS_PER_WINDOW: u64 = 64;
/// A sliding counter admits its whole count only as a window ends, so its turns leave this part.
const SPARE_PART: u64 = 200;
/// A window's last tokens are worth a short call if they are at least this part of it.
const SMALLEST_PART: u64 = 256;
/// While tokens are to spare a call may exceed a turn, up to this. More would save little.
const SPARE_BYTES: u64 = 64 * 1024;
/// How far a turn may slip before it is asked for anew.
const SLIP: u64 = 1_000 * MILLISECOND;
/// A bucket's may slip by no more turns than this, since all that slip can be spent together.
const SLIP_TURNS: u64 = 5;
/// A longer window is a quota, which its users expect to spend as fast as they can.
const LONGEST_SPREAD: u64 = 10_000 * MILLISECOND;
/// See [`Sizes::longest_gap`].
const GAP_ROUNDS: u64 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unit {
    /// A call can be cut to any length.
    Bytes,
    /// A call goes whole or not at all.
    #[cfg(feature = "futures")]
    Items,
}

pub(super) struct Sizes {
    pub policy: Policy,
    unit: Unit,
    /// What a throttled adapter gets each time that it reaches the head of the queue.
    pub turn: u64,
    /// The nanoseconds for which a turn's tokens may be kept.
    pub life: u64,
}

impl Sizes {
    pub(super) fn new(policy: Policy, unit: Unit) -> Self {
        let (count, period, burst) = (policy.count(), policy.period_ns(), policy.burst());
        let refill_in = |span| scaled(count, span, period);
        let fewest = if unit == Unit::Bytes { FEWEST_BYTES } else { 1 };
        let usual = refill_in(TURN).max(fewest);
        let turn = match policy.algorithm() {
            Algorithm::Unlimited => u64::MAX,
            Algorithm::Blocked => fewest,
            Algorithm::TokenBucket | Algorithm::Gcra | Algorithm::LeakyBucket => {
                usual.min(burst).max(refill_in(SHORTEST_TURN))
            }
            Algorithm::SlidingCounter => {
                let turns = (count / fewest).clamp(TURNS_PER_WINDOW / 4, TURNS_PER_WINDOW);
                (count - count.div_ceil(SPARE_PART)) / turns
            }
            Algorithm::FixedWindow
            | Algorithm::FixedWindowFromFirst
            | Algorithm::CalendarWindow
            | Algorithm::SlidingLog => {
                // A whole number of turns fills the window.
                count / (count / usual).clamp(1, TURNS_PER_WINDOW)
            }
        };
        let turn = turn.max(1);
        Self { policy, unit, turn, life: scaled(period, turn, count).max(TURN) }
    }

    /// As much of `wanted` as one call may move.
    pub(super) fn call(&self, wanted: u64) -> u64 {
        match self.policy.burst() {
            _ if self.unit != Unit::Bytes => wanted,
            0 => wanted.min(self.turn),
            burst => wanted.min(self.turn).min(burst),
        }
    }

    /// As much of `wanted` as one call may move without waiting, while `spare` tokens are free.
    pub(super) fn call_from_spare(&self, wanted: u64, spare: u64) -> u64 {
        let is_even = self.policy.algorithm() == Algorithm::LeakyBucket;
        if is_even { 0 } else { wanted.min(spare).min(self.policy.burst()).min(SPARE_BYTES) }
    }

    /// The most that may be asked for on behalf of later calls. Items under a strict window are
    /// each counted as they go, since such a limit is often someone else's quota.
    pub(super) fn most_ahead(&self, is_shared: bool) -> u64 {
        let most = match self.unit {
            // A long window's turn is too much to leave with an adapter that may fall silent.
            Unit::Bytes if is_shared => self.refill_in(TURN).max(SPARE_BYTES),
            unit if unit != Unit::Bytes && self.is_strict_window() => 0,
            // Alone, it needs only to sleep less often, and a slow limit's turn would delay it.
            _ => self.refill_in(TURN),
        };
        most.min(self.turn)
    }

    /// Whether others use the limit, by a peek at one token just after a grant of `cost`.
    pub(super) fn is_shared(&self, peeked: &Decision, cost: u64) -> bool {
        let owed = self.refill_in(peeked.retry_after().map_or(0, nanos));
        match self.policy.algorithm() {
            Algorithm::TokenBucket | Algorithm::Gcra => owed > 1,
            Algorithm::LeakyBucket => owed > cost,
            _ => peeked.remaining().saturating_add(cost) < self.policy.count(),
        }
    }

    /// Whether an adapter may queue for a turn while it still has part of the last.
    pub(super) fn allows_queueing_ahead(&self) -> bool {
        self.unit == Unit::Bytes && self.policy.algorithm().is_bucket()
    }

    /// How long an adapter may go without a call and keep its tokens, if a trip through the queue
    /// takes `round`. After a longer gap, one more trip costs it little.
    pub(super) fn longest_gap(&self, round: u64) -> u64 {
        round.saturating_mul(GAP_ROUNDS).min(SLIP).max(self.life)
    }

    /// How much later than expected a turn may come. A window's is expected to within two periods.
    pub(super) fn slip(&self) -> u64 {
        match self.policy.algorithm().is_bucket() {
            true => SLIP.min(self.life.saturating_mul(SLIP_TURNS)),
            false => SLIP + 2 * self.policy.period_ns(),
        }
    }

    /// Whether to settle for the `remaining` tokens of a window, which would otherwise go unused.
    pub(super) fn takes_remainder(&self, remaining: u64) -> bool {
        self.unit == Unit::Bytes
            && self.refills_in_steps()
            && remaining > self.policy.count() / SMALLEST_PART
    }

    /// Whether many turns come free at once, so that the first adapter to wake could take them all.
    pub(super) fn refills_in_steps(&self) -> bool {
        self.is_strict_window() && self.turn < self.policy.count()
    }

    /// Whether busy adapters spread a window over its length. A log has no start to count from, and
    /// with few turns the same adapter would get the odd one in every window.
    pub(super) fn spreads(&self) -> bool {
        self.unit == Unit::Bytes
            && self.is_strict_window()
            && self.policy.algorithm() != Algorithm::SlidingLog
            && self.policy.period_ns() <= LONGEST_SPREAD
            && self.policy.count() / self.turn >= TURNS_PER_WINDOW / 2
    }

    /// By how long the use of a window that still has room is ahead of an even rate.
    pub(super) fn lead_in_window(&self, peeked: &Decision) -> u64 {
        let lasts = scaled(self.policy.period_ns(), peeked.remaining(), self.policy.count());
        if peeked.is_allowed() { nanos(peeked.reset_after()).saturating_sub(lasts) } else { 0 }
    }

    /// Whether a window is in use at just over an even rate, as it is while adapters spread it.
    pub(super) fn is_being_spread(&self, peeked: &Decision) -> bool {
        (1..self.policy.period_ns() / 4).contains(&self.lead_in_window(peeked))
    }

    /// Whether the bucket is so small that it would overflow while a timer is late.
    pub(super) fn overflows(&self) -> bool {
        matches!(self.policy.algorithm(), Algorithm::TokenBucket | Algorithm::Gcra)
            && self.turn > self.policy.burst()
    }

    /// Whether giving back the rest of a turn would cost a sleep for which the bucket has no room.
    /// That matters if the turn, or the `short_call` that was made of it, lasts only a few ticks.
    pub(super) fn loses_refunds(&self, short_call: Option<u64>) -> bool {
        let (algorithm, late) = (self.policy.algorithm(), self.refill_in(SHORTEST_TURN));
        let room = if algorithm == Algorithm::LeakyBucket { 0 } else { self.policy.burst() };
        algorithm.is_bucket()
            && room < self.turn.saturating_add(late)
            && (self.life == TURN || short_call.is_some_and(|tokens| tokens < late))
    }

    fn is_strict_window(&self) -> bool {
        use Algorithm::{CalendarWindow, FixedWindow, FixedWindowFromFirst, SlidingLog};
        matches!(
            self.policy.algorithm(),
            CalendarWindow | FixedWindow | FixedWindowFromFirst | SlidingLog
        )
    }

    fn refill_in(&self, span: u64) -> u64 {
        scaled(self.policy.count(), span, self.policy.period_ns())
    }
}

fn scaled(value: u64, times: u64, over: u64) -> u64 {
    let exact = u128::from(value) * u128::from(times) / u128::from(over.max(1));
    exact.try_into().unwrap_or(u64::MAX)
}
