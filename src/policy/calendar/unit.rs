//! Days, weeks, months and years as runs of dates, numbered from just before 1970.

use jiff::SignedDuration;
use jiff::civil::{Date, date};

use crate::policy::quantity::{DAY, Period};

/// A Monday, and before 1970 in every zone.
const FIRST_DAY: Date = date(1969, 12, 29);
const LAST_BILLING_DAY: u8 = 31;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::policy) enum Unit {
    Day,
    Week,
    Year,
    /// It has the number of the month in which it starts.
    Month {
        billing_day: u8,
    },
}

impl Unit {
    pub(super) const MONTH: Self = Self::Month { billing_day: 1 };

    pub(in crate::policy) fn of(period: Period) -> Option<Self> {
        match period {
            Period::Month => Some(Self::MONTH),
            Period::Fixed { nanos, .. } => [Self::Day, Self::Week, Self::Year]
                .into_iter()
                .find(|unit| nanos == unit.nominal_length().into()),
        }
    }

    pub(super) fn month_from(billing_day: u8) -> Result<Self, String> {
        match billing_day {
            1..=LAST_BILLING_DAY => Ok(Self::Month { billing_day }),
            _ => Err(format!(
                "the billing day must be from 1 to 31, as in `1000/month from 15`, not {billing_day}"
            )),
        }
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let months = (1..=LAST_BILLING_DAY).map(|billing_day| Self::Month { billing_day });
        [Self::Day, Self::Week, Self::Year].into_iter().chain(months)
    }

    /// Where it comes in [`all`](Self::all).
    pub(super) fn position(self) -> usize {
        match self {
            Self::Day => 0,
            Self::Week => 1,
            Self::Year => 2,
            Self::Month { billing_day } => 2 + usize::from(billing_day),
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month { .. } => "month",
            Self::Year => "year",
        }
    }

    pub(super) fn nominal_length(self) -> u64 {
        DAY * match self {
            Self::Day => 1,
            Self::Week => 7,
            Self::Month { .. } => 30,
            Self::Year => 365,
        }
    }

    pub(super) fn number_of(self, day: Date) -> i64 {
        let days = day.duration_since(FIRST_DAY).as_hours() / 24;
        let years = i64::from(day.year() - FIRST_DAY.year());
        match self {
            Self::Day => days,
            Self::Week => days / 7,
            Self::Month { billing_day } => {
                let is_before_renewal = day.day() < renewal_day(day, billing_day);
                12 * years + i64::from(day.month()) - 1 - i64::from(is_before_renewal)
            }
            Self::Year => years,
        }
    }

    pub(super) fn first_day(self, number: u64) -> Option<Date> {
        let number = i64::from(u32::try_from(number).ok()?);
        let after = |days| FIRST_DAY.checked_add(SignedDuration::from_hours(24 * days)).ok();
        let first_of = |years: i64, month: i64| {
            let year = i16::try_from(years + i64::from(FIRST_DAY.year())).ok()?;
            Date::new(year, month as i8 + 1, 1).ok()
        };
        match self {
            Self::Day => after(number),
            Self::Week => after(7 * number),
            Self::Month { billing_day } => {
                let month = first_of(number / 12, number % 12)?;
                Date::new(month.year(), month.month(), renewal_day(month, billing_day)).ok()
            }
            Self::Year => first_of(number, 0),
        }
    }
}

/// The billing day, or the last day of `month` if that lacks it.
fn renewal_day(month: Date, billing_day: u8) -> i8 {
    month.days_in_month().min(billing_day as i8)
}
