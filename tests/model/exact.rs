//! One key under one limit, in exact fractions, worked out from the list of its charges. It shares
//! no code with the engine: every time is found by bisection on the algorithm's definition.

use dripgate::{Algorithm, Policy};

/// Tokens, times the model's denominator.
pub type Amount = i128;

const MILLISECOND: u64 = 1_000_000;
const HOUR: u64 = 3_600_000 * MILLISECOND;
const DAY: u64 = 24 * HOUR;

#[derive(Clone)]
struct Charge {
    time: u64,
    cost: u64,
    /// When its fixed window opened.
    window: u64,
    /// The number of the charge that first opened that window, even if it has been refunded.
    opener: usize,
    is_refunded: bool,
    /// Under a bucket, whether it lowers the debt instead.
    is_credit: bool,
}

#[derive(Clone)]
pub struct Exact {
    /// A multiple of every period that the key will meet.
    denominator: i128,
    /// Each policy, and the time from which it held.
    policies: Vec<(u64, Policy)>,
    charges: Vec<Charge>,
}

fn period(policy: &Policy) -> u64 {
    policy.period().as_nanos() as u64
}

pub fn is_bucket(policy: &Policy) -> bool {
    matches!(policy.algorithm(), Algorithm::TokenBucket | Algorithm::Gcra | Algorithm::LeakyBucket)
}

/// The days from 1970 to the first of a month. January is 0.
fn first_of(year: u64, month: usize) -> u64 {
    const DAYS_BEFORE: [u64; 12] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334];
    let leap_days = |through: u64| through / 4 - through / 100 + through / 400;
    365 * (year - 1970) + DAYS_BEFORE[month] + leap_days(year - u64::from(month < 2))
        - leap_days(1969)
}

/// When the calendar window that holds `now` opened. The model knows days in Berlin, and weeks,
/// months and years in UTC.
pub fn calendar_window_at(policy: &Policy, now: u64) -> u64 {
    let today = now / DAY;
    let year = (1970 + today / 366..).find(|year| first_of(year + 1, 0) > today).unwrap();
    let monday_of = |day: u64| day - (day + 3) % 7;
    let berlin_midnight = |day: u64| {
        // From the day after the last Sunday of March to the last Sunday of October.
        let summer = monday_of(first_of(year, 3))..monday_of(first_of(year, 10));
        day * DAY - if summer.contains(&day) { 2 * HOUR } else { HOUR }
    };
    let started = |start: &u64| *start <= now;
    match period(policy) / DAY {
        1 => [today + 1, today].map(berlin_midnight).into_iter().find(started).unwrap(),
        7 => monday_of(today) * DAY,
        30 => (0..12).map(|month| first_of(year, month) * DAY).rfind(started).unwrap(),
        _ => first_of(year, 0) * DAY,
    }
}

impl Exact {
    pub fn new(policy: Policy, denominator: u64) -> Self {
        Self { denominator: denominator.into(), policies: vec![(0, policy)], charges: Vec::new() }
    }

    pub fn policy(&self) -> Policy {
        self.policies.last().unwrap().1
    }

    pub fn set_policy(&mut self, now: u64, policy: Policy) {
        self.policies.push((now, policy));
    }

    pub fn amount(&self, tokens: u64) -> Amount {
        i128::from(tokens) * self.denominator
    }

    /// Records a charge and returns its number.
    pub fn charge(&mut self, time: u64, cost: u64) -> usize {
        let (window, is_refunded) = (self.window_at(time), cost == 0);
        let opener = self.open_window(time).map_or(self.charges.len(), |charge| charge.opener);
        self.charges.push(Charge { time, cost, window, opener, is_refunded, is_credit: false });
        self.charges.len() - 1
    }

    /// Rewrites history, as if the charge had been lower from the start.
    pub fn lower(&mut self, charge: usize, mut by: u64) {
        // What a credit has taken from this charge, it would have taken from earlier ones.
        for charge in self.charges[..=charge].iter_mut().rev() {
            (charge.cost, by) = (charge.cost.saturating_sub(by), by.saturating_sub(charge.cost));
        }
    }

    /// Notes that all of a charge has been refunded. A from-first window that is still open then
    /// starts at the first call that has not been.
    pub fn reopen_without(&mut self, now: u64, charge: usize) {
        self.charges[charge].is_refunded = true;
        let opener = self.open_window(now).map(|charge| charge.opener);
        let mut calls: Vec<_> =
            self.charges.iter_mut().filter(|it| Some(it.opener) == opener).collect();
        if let Some(time) = calls.iter().find(|it| !it.is_refunded).map(|it| it.time) {
            calls.iter_mut().for_each(|it| it.window = time - time % MILLISECOND);
        }
    }

    /// Under a sliding counter, it must be no less than all that is used.
    #[allow(dead_code, reason = "only the simulation gives credits")]
    pub fn credit(&mut self, time: u64, cost: u64) {
        let is_credit = is_bucket(&self.policy());
        let last = self.charge(time, if is_credit { cost } else { 0 });
        self.charges[last].is_credit = is_credit;
        self.lower(last, if is_credit { 0 } else { cost });
    }

    pub fn reset(&mut self) {
        self.charges.iter_mut().for_each(|charge| charge.cost = 0);
    }

    /// What a bucket refills between two times.
    pub fn refill(&self, from: u64, to: u64) -> Amount {
        let ends = self.policies.iter().skip(1).map(|(start, _)| *start).chain([u64::MAX]);
        let parts = self.policies.iter().zip(ends).map(|((start, policy), end)| {
            let nanos = end.min(to).saturating_sub(from.max(*start));
            let per_nano =
                self.denominator / i128::from(period(policy)) * i128::from(policy.count());
            per_nano.saturating_mul(nanos.into())
        });
        parts.fold(0, i128::saturating_add)
    }

    fn window_at(&self, now: u64) -> u64 {
        let (policy, length) = (self.policy(), period(&self.policy()));
        if policy.algorithm() == Algorithm::CalendarWindow {
            return calendar_window_at(&policy, now);
        } else if policy.algorithm() != Algorithm::FixedWindowFromFirst {
            return now - now % length;
        }
        self.open_window(now).map_or(now - now % MILLISECOND, |charge| charge.window)
    }

    /// A charge in the from-first window that is open at `now`.
    fn open_window(&self, now: u64) -> Option<&Charge> {
        let policy =
            Some(self.policy()).filter(|it| it.algorithm() == Algorithm::FixedWindowFromFirst)?;
        self.charges.iter().find(|charge| charge.cost > 0 && now < charge.window + period(&policy))
    }

    /// What counts against the key at `now`.
    pub fn used(&self, now: u64) -> Amount {
        let length = period(&self.policy());
        let sum = |counts: &dyn Fn(&Charge) -> bool| {
            self.charges.iter().filter(|c| counts(c)).map(|c| self.amount(c.cost)).sum::<Amount>()
        };
        match self.policy().algorithm() {
            Algorithm::SlidingLog => sum(&|charge| charge.time + length > now),
            Algorithm::FixedWindow | Algorithm::FixedWindowFromFirst => {
                sum(&|charge| now < charge.window + length)
            }
            Algorithm::CalendarWindow => {
                let window = self.window_at(now);
                sum(&|charge| charge.window == window)
            }
            Algorithm::SlidingCounter => {
                let window = self.window_at(now);
                let previous = sum(&|charge| charge.window + length == window);
                let weight = i128::from(window + length - now);
                previous / i128::from(length) * weight + sum(&|charge| charge.window == window)
            }
            _ => {
                let (debt, since) = self.charges.iter().fold((0, 0), |(debt, since), charge| {
                    let left: Amount = debt - self.refill(since, charge.time).min(debt);
                    let cost = self.amount(charge.cost);
                    (if charge.is_credit { (left - cost).max(0) } else { left + cost }, charge.time)
                });
                debt - self.refill(since, now).min(debt)
            }
        }
    }

    /// The nanoseconds from `now` until no more than `level` counts against the key.
    pub fn wait_until_used(&self, now: u64, level: Amount) -> u64 {
        let used = self.used(now);
        let reached = |wait: u64| match is_bucket(&self.policy()) {
            true => used - self.refill(now, now + wait).min(used) <= level,
            false => self.used(now + wait) <= level,
        };
        let (mut low, mut high) = (0, 1);
        while !reached(high) {
            (low, high) = (high, high * 2);
        }
        while low < high {
            let middle = low.midpoint(high);
            if reached(middle) { high = middle } else { low = middle + 1 }
        }
        low
    }
}
