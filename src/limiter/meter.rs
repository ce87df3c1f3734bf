//! A limit whose state lives in the caller's own struct.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::algorithm::{Gauge, Outcome, Params, Request, WordGauge};
use crate::algorithm::{grant, per_algorithm, with_gauge};
use crate::clock::{Clock, SLACK};
use crate::decision::Decision;
use crate::error::{Error, ErrorKind};
use crate::policy::{Algorithm, Policy};
use crate::sync::until_done;

/// What one connection, session or other holder has used: 8 bytes, and no heap.
///
/// It means something only to the [`Meter`] that charged it, and to that one's clones. Under
/// another policy it could be refused for long, so [reset](Meter::reset) it or use a new one.
#[derive(Debug, Default)]
pub struct MeterState(AtomicU64);

impl MeterState {
    /// A state that has used nothing, under any meter.
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }
}

/// One policy for any number of [`MeterState`]s. It has no table, so nothing is hashed, evicted or
/// sized in advance.
///
/// ```
/// use dripgate::{Meter, MeterState};
///
/// struct Connection {
///     messages: MeterState,
/// }
///
/// let meter = Meter::new("2/min".parse()?)?;
/// let connection = Connection { messages: MeterState::new() };
/// assert!(meter.check_n(&connection.messages, 2).is_allowed());
/// assert!(!meter.check(&connection.messages).is_allowed());
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// It decides as a [`DirectLimiter`](crate::DirectLimiter) does, from any number of threads. It
/// cannot reach its states, so it has no receipts or waiters, and its policy is fixed.
#[derive(Clone)]
pub struct Meter {
    params: Params,
    clock: Clock,
    policy: Policy,
}

impl Meter {
    /// A meter on the system's clock. Fails on a sliding log, whose state is more than a word.
    pub fn new(policy: Policy) -> Result<Self, Error> {
        Self::with_clock(policy, Clock::default())
    }

    /// [`new`](Self::new), on another clock.
    pub fn with_clock(policy: Policy, clock: impl Into<Clock>) -> Result<Self, Error> {
        if policy.algorithm() == Algorithm::SlidingLog {
            let message = format!(
                "`{policy}` does not fit in a `MeterState`; use a `DirectLimiter`, or another \
                 algorithm such as `sliding-counter`"
            );
            return Err(Error::new(ErrorKind::InvalidPolicy, message));
        }
        let clock = clock.into();
        // On the system's clock, meters of one policy count from the same instant and so agree.
        let start = Some(clock.unix_offset())
            .filter(|unix_offset| *unix_offset != 0)
            .unwrap_or_else(|| clock.now());
        Ok(Self { params: Params::new(&policy, start, clock.unix_offset()), clock, policy })
    }

    /// The policy.
    pub fn policy(&self) -> Policy {
        self.policy
    }

    /// The time on this meter's clock, for [`check_at`](Self::check_at).
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.clock.now())
    }

    /// Decides a call of cost 1, and charges it if it is admitted.
    #[inline]
    pub fn check(&self, state: &MeterState) -> Decision {
        self.check_n(state, 1)
    }

    /// Decides a call of `cost`, and charges all of it or none. Cost 0 always passes.
    #[inline]
    pub fn check_n(&self, state: &MeterState, cost: u64) -> Decision {
        // The commonest algorithm is compiled into the caller, with nothing to dispatch.
        if matches!(self.params.algorithm, Algorithm::TokenBucket | Algorithm::Gcra)
            && let Some(decision) = self.check_once(Algorithm::TokenBucket, state, cost)
        {
            return decision;
        }
        self.check_out_of_line(state, cost)
    }

    #[inline(never)]
    fn check_out_of_line(&self, state: &MeterState, cost: u64) -> Decision {
        let (algorithm, request) = (self.params.algorithm, Request::check(cost));
        per_algorithm!(algorithm, |ALGORITHM| self.check_once(ALGORITHM, state, cost), None)
            .unwrap_or_else(|| self.decide(state, request, None).decision(&self.params, request))
    }

    /// `None` if it lost a race, or the refusal is too close to rest on an unfenced reading of the clock.
    #[inline(always)]
    fn check_once(&self, algorithm: Algorithm, state: &MeterState, cost: u64) -> Option<Decision> {
        let (params, request) = (&Params { algorithm, ..self.params }, Request::check(cost));
        let attempt = attempt(params, state, request, || self.clock.now_unfenced())?;
        let is_close = attempt.outcome == Outcome::Limited
            && with_gauge!(params, attempt.word, attempt.now + SLACK, |gauge| gauge.fits(cost));
        (!is_close).then(|| attempt.decision(params, request))
    }

    /// See [`Limiter::check_at`](crate::Limiter::check_at).
    pub fn check_at(&self, state: &MeterState, cost: u64, now: Duration) -> Decision {
        let request = Request::check(cost);
        self.decide(state, request, Some(self.clock.given(now))).decision(&self.params, request)
    }

    /// [`peek_n`](Self::peek_n) at cost 1.
    pub fn peek(&self, state: &MeterState) -> Decision {
        self.peek_n(state, 1)
    }

    /// Whether a call of `cost` would be admitted. Nothing is charged.
    pub fn peek_n(&self, state: &MeterState, cost: u64) -> Decision {
        // Acquire: as in `attempt`.
        let (word, now) = (state.0.load(Ordering::Acquire), self.clock.now());
        let request = Request::check(cost);
        let outcome = with_gauge!(&self.params, word, now, |gauge| grant(&gauge, request).outcome);
        Decision::deferred(outcome, self.params, word, now, cost)
    }

    /// Charges as much of `most` as fits now, and returns how much that was.
    #[must_use = "only the returned cost was admitted"]
    pub fn take_up_to(&self, state: &MeterState, most: u64) -> u64 {
        self.decide(state, Request::up_to(most), None).cost
    }

    /// See [`Limiter::charge`](crate::Limiter::charge).
    pub fn charge(&self, state: &MeterState, cost: u64) -> Decision {
        let request = Request::Charge(cost);
        self.decide(state, request, None).decision(&self.params, request)
    }

    /// See [`Limiter::credit`](crate::Limiter::credit).
    pub fn credit(&self, state: &MeterState, cost: u64) {
        // Release and Acquire: as in `attempt`.
        let _ = state.0.fetch_update(Ordering::Release, Ordering::Acquire, |word| {
            Some(with_gauge!(&self.params, word, self.clock.now(), |gauge| gauge.credited(cost)))
        });
    }

    /// Forgets what has been used.
    pub fn reset(&self, state: &MeterState) {
        // Relaxed: a new state holds at any time, so no clock reading has to follow it.
        state.0.store(0, Ordering::Relaxed);
    }

    #[inline(never)]
    fn decide(&self, state: &MeterState, request: Request, at: Option<u64>) -> Attempt {
        let now = || at.unwrap_or_else(|| self.clock.now());
        until_done(|| attempt(&self.params, state, request, now))
    }
}

struct Attempt {
    outcome: Outcome,
    cost: u64,
    /// The state afterwards.
    word: u64,
    now: u64,
}

impl Attempt {
    #[inline(always)]
    fn decision(&self, params: &Params, request: Request) -> Decision {
        Decision::deferred(self.outcome, *params, self.word, self.now, request.least())
    }
}

/// `None` if another thread changed the state first.
#[inline(always)]
fn attempt(
    params: &Params,
    state: &MeterState,
    request: Request,
    clock: impl FnOnce() -> u64,
) -> Option<Attempt> {
    // Acquire: puts our clock reading after that of whoever wrote the word.
    let (seen, now) = (state.0.load(Ordering::Acquire), clock());
    let (grant, word) = with_gauge!(params, seen, now, |gauge| {
        let grant = grant(&gauge, request);
        match request {
            _ if grant.cost == 0 => (grant, seen),
            Request::Take { .. } => (grant, gauge.admitted(grant.cost)),
            _ => (grant, gauge.charged(grant.cost)),
        }
    });
    // Release pairs with that load. A loser loads afresh, so its failure is Relaxed.
    let store = || state.0.compare_exchange(seen, word, Ordering::Release, Ordering::Relaxed);
    (grant.cost == 0 || store().is_ok()).then_some(Attempt {
        outcome: grant.outcome,
        cost: grant.cost,
        word,
        now,
    })
}

impl fmt::Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Meter").field("policy", &self.policy).finish_non_exhaustive()
    }
}
