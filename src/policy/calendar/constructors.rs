//! The typed constructors of calendar policies.

use super::{Calendar, Unit, registry};
use crate::error::Error;
use crate::policy::{Algorithm, Policy, invalid};

impl Policy {
    /// `count` in each day from midnight UTC, like the text `N/day in UTC`.
    pub fn calendar_day(count: u64) -> Result<Self, Error> {
        Self::on_calendar(count, Unit::Day, "UTC")
    }

    /// `count` in each week from Monday in UTC, like the text `N/week in UTC`.
    pub fn calendar_week(count: u64) -> Result<Self, Error> {
        Self::on_calendar(count, Unit::Week, "UTC")
    }

    /// `count` in each month from the 1st in UTC, like the text `N/month`.
    ///
    /// ```
    /// use dripgate::Policy;
    ///
    /// let plan = Policy::calendar_month(1_000)?.with_billing_day(15)?.with_time_zone("Asia/Tokyo")?;
    /// assert_eq!(plan, "1000/month from 15 in Asia/Tokyo".parse()?);
    /// # Ok::<(), dripgate::Error>(())
    /// ```
    ///
    /// A calendar policy is cheap enough to build for each request. Only the first use of a time
    /// zone locks or allocates.
    pub fn calendar_month(count: u64) -> Result<Self, Error> {
        Self::on_calendar(count, Unit::MONTH, "UTC")
    }

    /// `count` in each year from 1 January in UTC, like the text `N/year in UTC`.
    pub fn calendar_year(count: u64) -> Result<Self, Error> {
        Self::on_calendar(count, Unit::Year, "UTC")
    }

    /// Makes a calendar month renew on `day`, from 1 to 31. A month that lacks the day renews on
    /// its last. Other policies have no billing day and fail.
    pub fn with_billing_day(self, day: u8) -> Result<Self, Error> {
        match Calendar::with_id(self.calendar) {
            Some(calendar @ Calendar { unit: Unit::Month { .. }, .. }) => {
                let unit = Unit::month_from(day).map_err(invalid)?;
                Self::on_calendar(self.count, unit, calendar.zone_name())
            }
            _ => Err(invalid(format!(
                "`{self}` has no billing day; only calendar months do, as in `1000/month from 15`"
            ))),
        }
    }

    /// Makes a calendar window renew at midnight in an IANA time zone, such as `Europe/Paris`.
    /// Other policies have no zone and fail.
    pub fn with_time_zone(self, zone: &str) -> Result<Self, Error> {
        match Calendar::with_id(self.calendar) {
            Some(calendar) => Self::on_calendar(self.count, calendar.unit, zone),
            None => Err(invalid(format!(
                "`{self}` has no time zone; only calendar windows do, so start from one such as \
                 `Policy::calendar_day`"
            ))),
        }
    }

    pub(in crate::policy) fn on_calendar(
        count: u64,
        unit: Unit,
        zone: &str,
    ) -> Result<Self, Error> {
        let calendar = registry::id_for(unit, zone).map_err(invalid)?;
        let policy = Self { algorithm: Algorithm::CalendarWindow, calendar, ..Self::blocked() };
        policy.with_numbers(count, unit.nominal_length().into(), count)
    }
}
