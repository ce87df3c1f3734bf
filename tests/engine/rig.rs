//! A limiter on a manual clock, and short ways to say what its answers must be.

use std::time::Duration;

use dripgate::{Builder, Decision, Limiter, ManualClock, Outcome, Policy};

pub const KEY: &str = "key";
pub const DAY: u64 = 86_400;

/// One of each algorithm that stores something, each admitting 10 at once and recovering within
/// two minutes. The leaky bucket admits its 10 only as one call.
pub const TEN_A_MINUTE: [&str; 7] = [
    "token-bucket 10/min",
    "gcra 10/min",
    "fixed-window 10/min",
    "fixed-window 10/min from-first",
    "sliding-counter 10/min",
    "sliding-log 10/min",
    "leaky-bucket 10/min",
];

/// Each has room for `N` at once, and forgets within two hours.
pub const KINDS: [&str; 5] = [
    "N/h",
    "fixed-window N/h",
    "fixed-window N/h from-first",
    "sliding-counter N/h",
    "sliding-log N/h",
];

/// One of [`KINDS`], with this count.
pub fn of(kind: &str, count: u64) -> Policy {
    policy(&kind.replace('N', &count.to_string()))
}

/// Those of [`TEN_A_MINUTE`] that admit ten separate calls at once.
pub fn bursting() -> impl Iterator<Item = &'static str> {
    TEN_A_MINUTE.into_iter().filter(|text| !text.starts_with("leaky"))
}

pub fn policy(text: &str) -> Policy {
    text.parse().unwrap()
}

/// To the nearest microsecond.
pub fn seconds(seconds: f64) -> Duration {
    Duration::from_micros((seconds * 1e6).round() as u64)
}

pub struct Rig {
    pub clock: ManualClock,
    pub limiter: Limiter<str>,
    zero: Duration,
}

impl Rig {
    /// A limiter built at the Unix epoch.
    pub fn new(text: &str) -> Self {
        Self::tuned(text, |builder| builder)
    }

    pub fn tuned(
        text: &str,
        tune: impl Fn(Builder<Limiter<str>>) -> Builder<Limiter<str>>,
    ) -> Self {
        Self::built_at(Duration::ZERO, text, tune)
    }

    fn built_at(
        zero: Duration,
        text: &str,
        tune: impl Fn(Builder<Limiter<str>>) -> Builder<Limiter<str>>,
    ) -> Self {
        let clock = ManualClock::new();
        clock.set(zero);
        let builder = Limiter::builder(policy(text)).max_keys(1_000).clock(clock.clone());
        Self { limiter: tune(builder).build().unwrap(), clock, zero }
    }

    /// Limiters built in 1970 and in 2026, whose time zero is a midnight up to ten years later.
    pub fn aged(text: &str) -> Vec<Self> {
        Self::aged_and_tuned(text, |builder| builder)
    }

    pub fn aged_and_tuned(
        text: &str,
        tune: impl Fn(Builder<Limiter<str>>) -> Builder<Limiter<str>>,
    ) -> Vec<Self> {
        let ages = [(0, 0), (0, 1), (0, 3_653), (20_454, 1), (20_454, 400), (20_454, 3_653)];
        let rig = |(built, age): (u64, u64)| {
            let off_midnight = Duration::from_nanos(built * 1_234_567_891);
            let rig = Self::built_at(Duration::from_secs(built * DAY) + off_midnight, text, &tune);
            let rig = Self { zero: Duration::from_secs((built + age) * DAY), ..rig };
            rig.at(0.0);
            rig
        };
        ages.map(rig).into()
    }

    /// The same, once it has seen more rates than there are ids for.
    pub fn out_of_ids(self) -> Self {
        (1..3_700).for_each(|count| _ = self.limiter.under(of("N/d", count)).peek(""));
        self
    }

    /// Another limiter on the same clock.
    pub fn beside(&self, name: &str, text: &str) -> Limiter<str> {
        let builder = Limiter::builder(policy(text)).max_keys(1_000).name(name);
        builder.clock(self.clock.clone()).build().unwrap()
    }

    /// Sets the clock to `time` seconds after this rig's zero.
    pub fn at(&self, time: f64) -> &Limiter<str> {
        self.clock.set(self.zero + seconds(time));
        &self.limiter
    }

    pub fn check(&self, time: f64, cost: u64) -> Decision {
        self.at(time).check_n(KEY, cost)
    }

    /// One call each from `count` keys that no other `crowd` has.
    pub fn others_call(&self, crowd: u32, count: u32) -> usize {
        let admitted = |other: &u32| self.limiter.check(&format!("{crowd}/{other}")).is_allowed();
        (0..count).filter(admitted).count()
    }
}

/// Waits are right to within a microsecond, and never late.
#[track_caller]
pub fn assert_wait(actual: Duration, expected: f64) {
    let expected = seconds(expected);
    let earliest = expected.saturating_sub(Duration::from_micros(1));
    assert!((earliest..=expected).contains(&actual), "{actual:?} is not {expected:?}");
}

pub trait Expect: Sized {
    fn is(self, outcome: Outcome) -> Expected;

    #[track_caller]
    fn passes(self) -> Expected {
        self.is(Outcome::Allowed)
    }

    #[track_caller]
    fn gets_limited(self) -> Expected {
        self.is(Outcome::Limited)
    }

    #[track_caller]
    fn must_wait(self, time: f64) -> Expected {
        let expected = self.gets_limited();
        assert_wait(expected.0.retry_after().unwrap(), time);
        expected
    }
}

impl Expect for Decision {
    #[track_caller]
    fn is(self, outcome: Outcome) -> Expected {
        assert_eq!(self.outcome(), outcome, "{self:?}");
        assert_eq!(self.retry_after().is_some(), outcome == Outcome::Limited, "{self:?}");
        Expected(self)
    }
}

/// A decision whose outcome has been checked.
pub struct Expected(Decision);

impl Expected {
    #[track_caller]
    pub fn leaving(self, remaining: u64) -> Self {
        assert_eq!(self.0.remaining(), remaining, "{:?}", self.0);
        self
    }

    #[track_caller]
    pub fn recovering_in(self, time: f64) -> Self {
        assert_wait(self.0.reset_after(), time);
        self
    }
}
