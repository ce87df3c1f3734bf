//! The answer to a call.

use std::fmt;
use std::time::Duration;

use crate::algorithm::{Figures, Gauge, Outcome, Params, with_gauge};
use crate::policy::Algorithm;

/// Whether a call may go, and where its key stands afterwards.
///
/// ```
/// use dripgate::{DirectLimiter, ManualClock, Outcome};
/// use std::time::Duration;
///
/// let limiter = DirectLimiter::builder("1/s burst 5".parse()?).clock(ManualClock::new()).build()?;
/// assert_eq!(limiter.check_n(4).remaining(), 1);
///
/// let refused = limiter.check_n(2);
/// assert_eq!(refused.outcome(), Outcome::Limited);
/// assert_eq!(refused.retry_after(), Some(Duration::from_secs(1)));
/// assert_eq!(refused.reset_after(), Duration::from_secs(4));
/// # Ok::<(), dripgate::Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use = "a limit does nothing unless its decision is obeyed"]
pub struct Decision {
    outcome: Outcome,
    degraded: bool,
    /// The figures take divisions and most callers read none, so a check keeps their inputs, and
    /// its algorithm here. `None` if `words` are the figures themselves.
    deferred: Option<Algorithm>,
    calendar: u32,
    words: [u64; 7],
}

enum Detail {
    Deferred { params: Params, state: u64, now: u64, cost: u64 },
    Known(Figures),
}

impl Decision {
    /// The decision on a check of `cost` at `now` that left its key in `state`.
    #[inline]
    pub(crate) fn deferred(
        outcome: Outcome,
        params: Params,
        state: u64,
        now: u64,
        cost: u64,
    ) -> Self {
        let Params { algorithm, origin, scale, unit, capacity, quotient } = params;
        let words = [origin, scale, unit, capacity, state, now, cost];
        Self {
            outcome,
            degraded: false,
            deferred: Some(algorithm),
            calendar: quotient as u32,
            words,
        }
    }

    #[inline]
    pub(crate) const fn new(outcome: Outcome, figures: Figures) -> Self {
        let Figures { limit, used, remaining, retry_after, reset_after, refill_after, delay } =
            figures;
        let words = [limit, used, remaining, retry_after, reset_after, refill_after, delay];
        Self { outcome, degraded: false, deferred: None, calendar: 0, words }
    }

    #[inline]
    fn detail(&self) -> Detail {
        let Some(algorithm) = self.deferred else {
            let [limit, used, remaining, retry_after, reset_after, refill_after, delay] =
                self.words;
            let figures =
                Figures { limit, used, remaining, retry_after, reset_after, refill_after, delay };
            return Detail::Known(figures);
        };
        let [origin, scale, unit, capacity, state, now, cost] = self.words;
        let quotient = Params::quotient(algorithm, scale, self.calendar.into());
        Detail::Deferred {
            params: Params { algorithm, origin, scale, unit, capacity, quotient },
            state,
            now,
            cost,
        }
    }

    /// The time of a plain check.
    #[inline]
    pub(crate) fn time(&self) -> Option<u64> {
        let has_time = self.deferred.is_some_and(Algorithm::fits_a_word);
        if let (Detail::Deferred { now, .. }, true) = (self.detail(), has_time) {
            Some(now)
        } else {
            None
        }
    }

    /// A decision that has no figures.
    #[inline]
    pub(crate) fn bare(outcome: Outcome) -> Self {
        Self::new(outcome, Figures::default())
    }

    /// The refusal of a key that has no room under `limit`, and so has used nothing.
    #[inline]
    pub(crate) fn table_full(limit: u64) -> Self {
        Self::new(Outcome::TableFull, Figures { limit, ..Figures::default() })
    }

    /// The refusal of a waiter whose turn is `wait` nanoseconds off.
    pub(crate) fn limited_for(wait: u64) -> Self {
        let figures = Figures { retry_after: wait.max(1), reset_after: wait, ..Figures::default() };
        Self::new(Outcome::Limited, figures)
    }

    /// The same call's decision under a block that lasts `left` nanoseconds more.
    pub(crate) fn during_block(self, outcome: Outcome, left: u64) -> Self {
        let unblocked = self.figures();
        let (outcome, retry_after) = match self.outcome {
            Outcome::Impossible | Outcome::Blocked => (self.outcome, unblocked.retry_after),
            _ if outcome == Outcome::Allowed => (outcome, 0),
            _ => (outcome, unblocked.retry_after.max(left)),
        };
        let figures = Figures {
            limit: unblocked.limit,
            used: unblocked.used,
            retry_after,
            reset_after: unblocked.reset_after.max(left),
            refill_after: if unblocked.remaining > 0 {
                left
            } else {
                unblocked.refill_after.max(left)
            },
            ..Figures::default()
        };
        Self { degraded: self.degraded, ..Self::new(outcome, figures) }
    }

    /// Whether the call was admitted. From a check, `true` always means "go now"; from a
    /// reservation, "go after [`delay`](Self::delay)".
    #[inline]
    pub const fn is_allowed(&self) -> bool {
        matches!(self.outcome, Outcome::Allowed)
    }

    /// The decision as an error if it is a refusal, for use with `?`.
    ///
    /// ```
    /// use dripgate::{Decision, Limiter};
    ///
    /// fn greet(limiter: &Limiter<str>, name: &str) -> Result<String, Decision> {
    ///     limiter.check(name).into_result()?;
    ///     Ok(format!("Hello, {name}"))
    /// }
    ///
    /// let limiter = Limiter::new("1/min".parse()?);
    /// assert!(greet(&limiter, "alice").is_ok());
    /// assert!(greet(&limiter, "alice").is_err());
    /// # Ok::<(), dripgate::Error>(())
    /// ```
    #[inline]
    pub const fn into_result(self) -> Result<Self, Self> {
        if self.is_allowed() { Ok(self) } else { Err(self) }
    }

    /// Why the call was admitted or refused.
    #[inline]
    pub const fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The most that can fit: a bucket's burst or a window's count. `u64::MAX` when unlimited.
    #[inline]
    pub fn limit(&self) -> u64 {
        match &self.detail() {
            Detail::Known(figures) => figures.limit,
            Detail::Deferred { params, .. } => params.capacity,
        }
    }

    /// The cost that counts against the limit, this call's included if it was charged. After a
    /// [`charge`](crate::Limiter::charge) or a fall in the limit it can be more than the limit.
    /// Nothing is counted under `unlimited` or `blocked`.
    pub fn used(&self) -> u64 {
        match &self.detail() {
            Detail::Known(figures) => figures.used,
            Detail::Deferred { params, state, now, .. } => {
                with_gauge!(params, *state, *now, |gauge| gauge.used())
            }
        }
    }

    /// What is left of the [limit](Self::limit): `u64::MAX` when unlimited. A check of that cost
    /// fits now, except under a leaky bucket. There it is the room in the queue, which a reservation
    /// can take, while a check passes only if the queue is empty.
    #[inline]
    pub fn remaining(&self) -> u64 {
        match &self.detail() {
            Detail::Known(figures) => figures.remaining,
            Detail::Deferred { params, state, now, .. } => {
                with_gauge!(params, *state, *now, |gauge| gauge.remaining())
            }
        }
    }

    /// How long until the same call passes, if nothing else is charged meanwhile. `None` when the
    /// call was admitted or waiting cannot help.
    pub fn retry_after(&self) -> Option<Duration> {
        let nanos = match &self.detail() {
            Detail::Known(figures) => figures.retry_after,
            Detail::Deferred { params, state, now, cost } if self.outcome == Outcome::Limited => {
                with_gauge!(params, *state, *now, |gauge| Figures::retry_after(&gauge, *now, *cost))
            }
            Detail::Deferred { .. } => 0,
        };
        (nanos > 0).then(|| Duration::from_nanos(nanos))
    }

    /// How long until the key equals a new one.
    pub fn reset_after(&self) -> Duration {
        Duration::from_nanos(match &self.detail() {
            Detail::Known(figures) => figures.reset_after,
            Detail::Deferred { params, state, now, .. } => {
                with_gauge!(params, *state, *now, |gauge| Figures::reset_after(&gauge, *now))
            }
        })
    }

    /// How long until [`remaining`](Self::remaining) next rises; zero when it is at its highest.
    pub fn refill_after(&self) -> Duration {
        Duration::from_nanos(match &self.detail() {
            Detail::Known(figures) => figures.refill_after,
            Detail::Deferred { params, state, now, .. } => {
                with_gauge!(params, *state, *now, |gauge| Figures::refill_after(&gauge, *now))
            }
        })
    }

    /// How long a reservation must wait for its turn. Zero for every other call.
    #[inline]
    pub const fn delay(&self) -> Duration {
        let [.., delay] = self.words;
        Duration::from_nanos(if self.deferred.is_none() { delay } else { 0 })
    }

    /// Whether a shared limit's server was away, so that a fallback decided.
    #[inline]
    pub const fn is_degraded(&self) -> bool {
        self.degraded
    }

    pub(crate) fn figures(&self) -> Figures {
        // Each span was made from a `u64`.
        let nanos = |span: Duration| span.as_nanos() as u64;
        Figures {
            limit: self.limit(),
            used: self.used(),
            remaining: self.remaining(),
            retry_after: self.retry_after().map_or(0, nanos),
            reset_after: nanos(self.reset_after()),
            refill_after: nanos(self.refill_after()),
            delay: nanos(self.delay()),
        }
    }

    /// The same decision, marked as made by a fallback.
    #[cfg(feature = "redis")]
    pub(crate) const fn degraded(self) -> Self {
        Self { degraded: true, ..self }
    }
}

impl PartialEq for Decision {
    fn eq(&self, other: &Self) -> bool {
        (self.outcome, self.degraded) == (other.outcome, other.degraded)
            && self.figures() == other.figures()
    }
}

impl Eq for Decision {}

impl fmt::Debug for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision")
            .field("outcome", &self.outcome)
            .field("limit", &self.limit())
            .field("used", &self.used())
            .field("remaining", &self.remaining())
            .field("retry_after", &self.retry_after())
            .field("reset_after", &self.reset_after())
            .field("refill_after", &self.refill_after())
            .field("delay", &self.delay())
            .field("degraded", &self.degraded)
            .finish()
    }
}

/// A refusal is the `Err` of the calls that return a [`Receipt`](crate::Receipt), so `?` works on
/// them.
impl std::error::Error for Decision {}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.outcome {
            Outcome::Allowed => "allowed",
            // Neither calls in flight nor a wait that ran out have a time to retry at.
            Outcome::Limited if self.limit() == 0 && self.retry_after().is_none() => {
                "no turn came in time"
            }
            Outcome::Limited if self.retry_after().is_none() => "over the limit",
            Outcome::Limited => "over the rate limit",
            Outcome::Impossible => "the cost is more than the rate limit can ever hold",
            Outcome::Blocked => "blocked",
            Outcome::TableFull => "the rate limiter is full",
            Outcome::Unavailable => "the rate limiter's server is unavailable",
            Outcome::Unsupported => {
                "a shared file cannot keep a sliding log; use `sliding-counter`"
            }
        })?;
        self.retry_after().map_or(Ok(()), |wait| write!(f, "; retry after {wait:?}"))
    }
}
