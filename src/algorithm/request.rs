//! What a caller can ask of any algorithm, and the answer.

use super::gauge::{Gauge, MaxDelay, Turn};

/// Why a call was admitted or refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The call is within its limit.
    Allowed,
    /// The key is over its limit for now; [`retry_after`](crate::Decision::retry_after) says for
    /// how long, unless the limit is on calls in flight.
    Limited,
    /// The cost is more than the policy can ever hold, so waiting cannot help.
    Impossible,
    /// The policy is `blocked`, or the key is [blocked for a time](crate::Limiter::block_for).
    Blocked,
    /// There is no room to remember the call, under [`WhenFull::Refuse`](crate::WhenFull::Refuse).
    TableFull,
    /// The server that keeps a shared limit is away, and the limiter was told to refuse then, or
    /// the cost is more than this instance's share. Or that server has been overloaded for seconds.
    Unavailable,
    /// The call brought a sliding log to a limiter in a shared file, which cannot keep one.
    Unsupported,
}

#[derive(Clone, Copy)]
pub(crate) enum Request {
    /// As much as fits between two costs. A check has both equal.
    Take { least: u64, most: u64 },
    /// This cost, whether it fits or not.
    Charge(u64),
    /// This cost, now or at a later turn.
    Reserve { cost: u64, max_delay: MaxDelay },
}

impl Request {
    #[inline]
    pub(crate) const fn check(cost: u64) -> Self {
        Self::Take { least: cost, most: cost }
    }

    pub(crate) fn up_to(most: u64) -> Self {
        Self::Take { least: most.min(1), most }
    }

    /// A bare reservation.
    pub(crate) const fn reserve(cost: u64) -> Self {
        Self::Reserve { cost, max_delay: MaxDelay::QueueOrDebt }
    }

    /// The smallest cost that satisfies the request.
    #[inline]
    pub(crate) const fn least(self) -> u64 {
        match self {
            Self::Take { least: cost, .. } | Self::Charge(cost) | Self::Reserve { cost, .. } => {
                cost
            }
        }
    }
}

/// The answer to a [`Request`].
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub outcome: Outcome,
    /// What to charge; zero on a refusal.
    pub cost: u64,
    /// For a reservation, when it may go or be tried again. Otherwise the gauge knows.
    pub at: Option<u64>,
}

impl Grant {
    #[inline]
    const fn allowed(cost: u64) -> Self {
        Self { outcome: Outcome::Allowed, cost, at: None }
    }

    #[inline]
    pub(crate) const fn refused(outcome: Outcome) -> Self {
        Self { outcome, cost: 0, at: None }
    }
}

/// Decides `request` against a key's standing.
#[inline(always)]
pub(crate) fn grant(gauge: &impl Gauge, request: Request) -> Grant {
    let (least, most) = match request {
        Request::Take { least, most } => (least, most),
        Request::Charge(cost) if gauge.capacity() > 0 => return Grant::allowed(cost),
        Request::Charge(cost) | Request::Reserve { cost: cost @ 0, .. } => (cost, cost),
        Request::Reserve { cost, max_delay } => match (gauge.turn(cost, max_delay), max_delay) {
            (None, _) => (cost, cost),
            (Some(Turn::Never), _) => return Grant::refused(Outcome::Impossible),
            (Some(Turn::QueueFull(at)), _) => {
                return Grant { at, ..Grant::refused(Outcome::Limited) };
            }
            (Some(Turn::At(at)), MaxDelay::Until(deadline)) if at > deadline => {
                return Grant::refused(Outcome::Limited);
            }
            (Some(Turn::At(at)), _) => return Grant { at: Some(at), ..Grant::allowed(cost) },
        },
    };
    if least == 0 {
        Grant::allowed(0)
    } else if least > gauge.capacity() {
        Grant::refused(if gauge.capacity() == 0 { Outcome::Blocked } else { Outcome::Impossible })
    } else if !gauge.fits(least) {
        Grant::refused(Outcome::Limited)
    } else if least == most {
        Grant::allowed(least)
    } else {
        Grant::allowed(gauge.remaining().min(most))
    }
}

/// The numbers of a decision. Spans are nanoseconds from the time of the call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Figures {
    pub limit: u64,
    pub used: u64,
    pub remaining: u64,
    /// Zero where waiting is not needed or cannot help.
    pub retry_after: u64,
    pub reset_after: u64,
    pub refill_after: u64,
    pub delay: u64,
}

impl Figures {
    /// Reads every figure off the key's standing after `grant`.
    #[inline(always)]
    pub(crate) fn read(gauge: &impl Gauge, now: u64, request: Request, grant: Grant) -> Self {
        let reserved = grant.at.map(|at| at.saturating_sub(now));
        let (retry_after, delay) = match grant.outcome {
            Outcome::Allowed => (0, reserved.unwrap_or(0)),
            Outcome::Limited => {
                (reserved.unwrap_or_else(|| Self::retry_after(gauge, now, request.least())), 0)
            }
            _ => (0, 0),
        };
        Self {
            limit: gauge.capacity(),
            used: gauge.used(),
            remaining: gauge.remaining(),
            retry_after,
            reset_after: Self::reset_after(gauge, now),
            refill_after: Self::refill_after(gauge, now),
            delay,
        }
    }

    #[inline(always)]
    pub(crate) fn retry_after(gauge: &impl Gauge, now: u64, cost: u64) -> u64 {
        gauge.ready_at(cost).map_or(0, |at| at.saturating_sub(now))
    }

    #[inline(always)]
    pub(crate) fn reset_after(gauge: &impl Gauge, now: u64) -> u64 {
        gauge.recovered_at().map_or(u64::MAX, |at| at.saturating_sub(now))
    }

    #[inline(always)]
    pub(crate) fn refill_after(gauge: &impl Gauge, now: u64) -> u64 {
        let remaining = gauge.remaining();
        if remaining >= gauge.capacity() {
            return 0;
        }
        gauge.room_at(remaining + 1).map_or(u64::MAX, |at| at.saturating_sub(now))
    }
}
