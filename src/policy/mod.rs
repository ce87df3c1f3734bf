//! Validated rates and their text form.

#[cfg(feature = "calendar")]
pub(crate) mod calendar;
mod nginx;
mod quantity;
pub(crate) mod range;
#[cfg(feature = "serde")]
mod serde;
mod text;

use std::time::Duration;

use crate::error::{Error, ErrorKind};
pub(crate) use quantity::gcd;
#[cfg(all(feature = "serde", feature = "tiers"))]
pub(crate) use text::parse_duration;

/// How a [`Policy`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Starts full, refills continuously and admits up to the burst at once.
    TokenBucket,
    /// The generic cell rate algorithm. It decides exactly as the token bucket does.
    Gcra,
    /// A queue that lets work out evenly.
    LeakyBucket,
    /// A count per window, with windows at multiples of the period since the Unix epoch.
    FixedWindow,
    /// A count per window, with each window opened by a key's first call.
    FixedWindowFromFirst,
    /// This window's count plus a fading share of the previous window's.
    SlidingCounter,
    /// A record of every admitted call: strictly the count in any one period.
    SlidingLog,
    /// Admits everything and stores nothing.
    Unlimited,
    /// Admits nothing and stores nothing.
    Blocked,
    /// A count per day, week, month or year of a time zone's calendar, by the wall clock.
    CalendarWindow,
}

impl Algorithm {
    /// The inverse of `as u64`. A match, which the compiler turns into no work at all.
    #[inline]
    pub(crate) fn from_code(code: u64) -> Self {
        match code {
            0 => Self::TokenBucket,
            1 => Self::Gcra,
            2 => Self::LeakyBucket,
            3 => Self::FixedWindow,
            4 => Self::FixedWindowFromFirst,
            5 => Self::SlidingCounter,
            6 => Self::SlidingLog,
            7 => Self::Unlimited,
            8 => Self::Blocked,
            _ => Self::CalendarWindow,
        }
    }

    /// A constant `false` in a build that has no calendars.
    #[inline]
    pub(crate) fn is_calendar(self) -> bool {
        cfg!(feature = "calendar") && self == Self::CalendarWindow
    }

    /// GCRA decides as a token bucket does.
    #[inline]
    pub(crate) fn is_token_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::Gcra)
    }

    #[inline]
    pub(crate) fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::Gcra | Self::LeakyBucket)
    }

    #[inline]
    pub(crate) fn stores_nothing(self) -> bool {
        matches!(self, Self::Unlimited | Self::Blocked)
    }

    /// Whether a key's state is one atomic word.
    #[inline]
    pub(crate) fn fits_a_word(self) -> bool {
        !self.stores_nothing() && self != Self::SlidingLog
    }
}

/// A validated limit: an algorithm, a count per period and, for buckets, a burst.
///
/// ```
/// use dripgate::Policy;
/// use std::time::Duration;
///
/// let typed = Policy::token_bucket(10, Duration::from_secs(1))?.with_burst(50)?;
/// assert_eq!(typed, "token-bucket 10/s burst 50".parse()?);
/// assert_eq!(typed.to_string(), "token-bucket 10/s burst 50");
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// # Text form
///
/// | text | constructor |
/// |---|---|
/// | `N/W`, `token-bucket N/W burst B` | [`token_bucket`](Self::token_bucket) |
/// | `gcra N/W burst B` | [`gcra`](Self::gcra) |
/// | `leaky-bucket N/W queue B` | [`leaky_bucket`](Self::leaky_bucket) |
/// | `fixed-window N/W` | [`fixed_window`](Self::fixed_window) |
/// | `fixed-window N/W from-first` | [`fixed_window_from_first`](Self::fixed_window_from_first) |
/// | `N/month`, `N/month from 15` | `calendar_month`, `with_billing_day` |
/// | `N/day in Europe/Paris`, `N/week in UTC`, `N/year in UTC` | `calendar_day`, `calendar_week`, `calendar_year`, `with_time_zone` |
/// | `sliding-counter N/W` | [`sliding_counter`](Self::sliding_counter) |
/// | `sliding-log N/W` | [`sliding_log`](Self::sliding_log) |
/// | `unlimited`, `blocked` | [`unlimited`](Self::unlimited), [`blocked`](Self::blocked) |
///
/// | part | examples | rules |
/// |---|---|---|
/// | `N` | `10`, `1_000`, `10k`, `0.5`, `10r`, `10 req`, `10MB`, `1MiB` | `k`, `M`, `G` and `T` are powers of 1000, and `Ki`, `Mi`, `Gi` and `Ti` of 1024. A fraction stays exact: `0.5/s` is `1/2s`. |
/// | `/W` | `/s`, `/10s`, `/1.5s`, `/1m30s`, `per hour`, `rps`, `rpm` | The units are `ns`, `us`, `ms`, `s`, `min`, `h`, `d`, `w` and `y`, or their full names. |
/// | `B` | `burst 50`, `burst=50`, `burst 1MiB` | It defaults to `N`, rounded down and at least 1. |
///
/// Letter case is ignored. Text that could mean two things is an error that offers both: `1B`
/// (billions or bytes), `1Mb` (bits or bytes), `/M` (minutes or months), and `fixed-window 10/week`
/// or `/year` (the calendar's, or a fixed length).
///
/// Text with nginx's `rate=` or `nodelay` means what it means in nginx. `rate=2r/s` admits one call
/// at once, `rate=2r/s burst=5 nodelay` admits six, and `rate=2r/s burst=5` is
/// `leaky-bucket 2/s queue 6`.
///
/// With the `calendar` feature, a `day`, `week` (from Monday), `month` or `year` can be `in` an IANA
/// time zone or `in UTC`. A month is always the calendar's, in UTC by default, and `from 15` makes it
/// renew on the 15th. Any other window without a zone is a fixed length counted from 1970:
/// `fixed-window 10/7d` turns on Thursdays.
///
/// # Range
///
/// Constructors fail on a zero and outside these bounds. A period is at most 10 years. Buckets
/// run from 1 per year to 4 billion per second, with a burst of at most 70 years' refill and
/// 10<sup>18</sup>. The most that a window can count depends on its length, and the error names it;
/// a calendar window counts to 7 × 10<sup>13</sup>.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Policy {
    algorithm: Algorithm,
    /// A calendar window's calendar, by its id in the process's registry. Otherwise zero.
    calendar: u16,
    count: u64,
    period_ns: u64,
    burst: u64,
}

impl Policy {
    /// `count` per `period`, refilled continuously, with a burst of `count`.
    pub fn token_bucket(count: u64, period: Duration) -> Result<Self, Error> {
        Self::checked(Algorithm::TokenBucket, count, period.as_nanos(), count)
    }

    /// The token bucket under its other name.
    pub fn gcra(count: u64, period: Duration) -> Result<Self, Error> {
        Self::checked(Algorithm::Gcra, count, period.as_nanos(), count)
    }

    /// GCRA in its own terms: one call per `interval`, each up to `tolerance` early.
    ///
    /// The burst is `1 + tolerance / interval`, so `tolerance` must be a multiple of `interval`.
    pub fn gcra_with_tolerance(interval: Duration, tolerance: Duration) -> Result<Self, Error> {
        let paced = Self::gcra(1, interval)?;
        let early_calls = tolerance.as_nanos() / interval.as_nanos();
        if !tolerance.as_nanos().is_multiple_of(interval.as_nanos()) {
            return Err(invalid(format!(
                "the tolerance must be a whole number of intervals, such as {interval:?} or \
                 zero, but it is {tolerance:?}"
            )));
        }
        paced.with_burst(u64::try_from(early_calls + 1).unwrap_or(u64::MAX))
    }

    /// Lets out `count` per `period`, evenly, from a queue that holds `queue`.
    pub fn leaky_bucket(count: u64, period: Duration, queue: u64) -> Result<Self, Error> {
        Self::checked(Algorithm::LeakyBucket, count, period.as_nanos(), queue)
    }

    /// `count` in each window of length `period`, with windows counted from the Unix epoch.
    pub fn fixed_window(count: u64, period: Duration) -> Result<Self, Error> {
        Self::checked(Algorithm::FixedWindow, count, period.as_nanos(), count)
    }

    /// `count` in a window that opens at a key's first call, rounded down to the millisecond.
    pub fn fixed_window_from_first(count: u64, period: Duration) -> Result<Self, Error> {
        Self::checked(Algorithm::FixedWindowFromFirst, count, period.as_nanos(), count)
    }

    /// About `count` in any `period`, estimated from two fixed windows.
    pub fn sliding_counter(count: u64, period: Duration) -> Result<Self, Error> {
        Self::checked(Algorithm::SlidingCounter, count, period.as_nanos(), count)
    }

    /// Strictly `count` in any `period`. The one algorithm that locks and allocates.
    pub fn sliding_log(count: u64, period: Duration) -> Result<Self, Error> {
        Self::checked(Algorithm::SlidingLog, count, period.as_nanos(), count)
    }

    /// Admits everything.
    pub const fn unlimited() -> Self {
        Self {
            algorithm: Algorithm::Unlimited,
            count: u64::MAX,
            burst: u64::MAX,
            ..Self::blocked()
        }
    }

    /// Refuses every call that costs anything.
    pub const fn blocked() -> Self {
        Self { algorithm: Algorithm::Blocked, calendar: 0, count: 0, period_ns: 0, burst: 0 }
    }

    /// Sets a bucket's burst, or a leaky bucket's queue. Other algorithms have none and fail.
    pub fn with_burst(self, burst: u64) -> Result<Self, Error> {
        if !self.algorithm.is_bucket() {
            return Err(invalid(format!(
                "`{self}` has no burst; only buckets do, as in `token-bucket 10/s burst 50`"
            )));
        }
        Self::checked(self.algorithm, self.count, self.period_ns.into(), burst)
    }

    /// The algorithm.
    pub const fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The cost allowed per period: `u64::MAX` when unlimited and 0 when blocked.
    pub const fn count(&self) -> u64 {
        self.count
    }

    /// The period, which is zero when unlimited or blocked. For a calendar window it is nominal: 1,
    /// 7, 30 or 365 days.
    pub const fn period(&self) -> Duration {
        Duration::from_nanos(self.period_ns)
    }

    /// The largest cost that can fit: a bucket's burst or queue, otherwise the count.
    pub const fn burst(&self) -> u64 {
        self.burst
    }

    pub(crate) const fn period_ns(&self) -> u64 {
        self.period_ns
    }

    pub(crate) fn checked(
        algorithm: Algorithm,
        count: u64,
        period_ns: u128,
        burst: u64,
    ) -> Result<Self, Error> {
        Self { algorithm, ..Self::blocked() }.with_numbers(count, period_ns, burst)
    }

    /// The same algorithm, and the same calendar if it has one.
    pub(crate) fn with_numbers(
        self,
        count: u64,
        period_ns: u128,
        burst: u64,
    ) -> Result<Self, Error> {
        let period_ns = u64::try_from(period_ns).unwrap_or(u64::MAX);
        let policy = Self { count, period_ns, burst, ..self };
        range::check(&policy).map_err(invalid)?;
        Ok(policy)
    }

    pub(crate) fn shortest_period(&self) -> u64 {
        #[cfg(feature = "calendar")]
        if let Some(calendar) = calendar::Calendar::with_id(self.calendar) {
            return calendar.shortest_window();
        }
        self.period_ns
    }

    pub(crate) const fn calendar_id(&self) -> u16 {
        self.calendar
    }

    /// For buckets.
    pub(crate) fn is_faster_than(&self, other: &Self) -> bool {
        let times = |one: &Self, other: &Self| u128::from(one.count) * u128::from(other.period_ns);
        times(self, other) > times(other, self)
    }

    /// Whether what a key has used under `self` means the same under `next`.
    pub(crate) fn carries_over_to(&self, next: &Self) -> bool {
        let shape = |policy: &Self| (policy.algorithm, policy.period_ns, policy.calendar);
        self.algorithm.is_bucket() && next.algorithm.is_bucket() || shape(self) == shape(next)
    }

    /// Whether a change to `next` would start keys afresh by surprise. To or from `unlimited` or
    /// `blocked` it is none, and the counts stay for when their shape returns.
    pub(crate) fn loses_usage_to(&self, next: &Self) -> bool {
        !self.carries_over_to(next) && ![self, next].iter().any(|it| it.algorithm.stores_nothing())
    }

    /// Whether a bucket's `debt` goes on refilling at this rate after a change to `next`. One that
    /// is above the new burst does, so that a downgrade does not stretch it over years.
    pub(crate) fn keeps_rate_for(&self, debt: u64, next: &Self) -> bool {
        [self, next].iter().all(|it| it.algorithm.is_bucket())
            && self.is_faster_than(next)
            && debt > next.burst
    }

    pub(crate) fn to_words(self) -> [u64; 4] {
        [
            self.algorithm as u64 | u64::from(self.calendar) << 8,
            self.count,
            self.period_ns,
            self.burst,
        ]
    }

    #[inline]
    pub(crate) fn from_words([code, count, period_ns, burst]: [u64; 4]) -> Self {
        let (algorithm, calendar) = (Algorithm::from_code(code & 0xFF), (code >> 8) as u16);
        Self { algorithm, calendar, count, period_ns, burst }
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidPolicy, message)
}
