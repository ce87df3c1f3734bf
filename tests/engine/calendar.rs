//! Windows of a time zone's days, weeks, months and years.

use std::collections::HashSet;
use std::time::Duration;

#[cfg(feature = "save")]
use dripgate::Saveable;
use dripgate::{Clock, DirectLimiter, ErrorKind, Limiter, ManualClock, Meter, MeterState, Policy};
use jiff::Timestamp;

use crate::rig::{Expect, KEY, policy};

const NANOSECOND: Duration = Duration::from_nanos(1);

pub fn instant(text: &str) -> Duration {
    text.parse::<Timestamp>().unwrap().as_duration().unsigned_abs()
}

fn limiter_at(text: &str, time: &str, max_keys: usize) -> (Limiter<str>, ManualClock) {
    let clock = ManualClock::new();
    clock.set(instant(time));
    let builder = Limiter::builder(policy(text)).max_keys(max_keys).clock(clock.clone());
    (builder.build().unwrap(), clock)
}

#[test]
fn each_window_runs_from_one_local_midnight_to_another() {
    for (window, opens, closes) in [
        ("month", "2027-01-01T00:00Z", "2027-02-01T00:00Z"),
        ("month", "2027-02-01T00:00Z", "2027-03-01T00:00Z"),
        ("month", "2028-02-01T00:00Z", "2028-03-01T00:00Z"),
        ("month", "2100-02-01T00:00Z", "2100-03-01T00:00Z"),
        ("month in Asia/Kathmandu", "2026-12-01T00:00+05:45", "2027-01-01T00:00+05:45"),
        ("month from 15", "2026-12-15T00:00Z", "2027-01-15T00:00Z"),
        ("month from 31", "2027-01-31T00:00Z", "2027-02-28T00:00Z"),
        ("month from 31", "2027-02-28T00:00Z", "2027-03-31T00:00Z"),
        ("month from 30", "2028-02-29T00:00Z", "2028-03-30T00:00Z"),
        ("month from 15 in Europe/Paris", "2027-03-15T00:00+01", "2027-04-15T00:00+02"),
        ("month from 4 in America/Sao_Paulo", "2018-11-04T01:00-02", "2018-12-04T00:00-02"),
        ("month from 30 in Pacific/Apia", "2011-12-31T00:00+14", "2012-01-30T00:00+14"),
        ("year in UTC", "2028-01-01T00:00Z", "2029-01-01T00:00Z"),
        ("year in Pacific/Kiritimati", "2027-01-01T00:00+14", "2028-01-01T00:00+14"),
        ("week in UTC", "2026-12-28T00:00Z", "2027-01-04T00:00Z"),
        ("week in America/New_York", "2027-03-08T00:00-05", "2027-03-15T00:00-04"),
        // Days of 23 and 25 hours.
        ("day in Europe/Berlin", "2027-03-28T00:00+01", "2027-03-29T00:00+02"),
        ("day in Europe/Berlin", "2027-10-31T00:00+02", "2027-11-01T00:00+01"),
        // No midnight; two midnights; yesterday again after midnight; no 30 December.
        ("day in America/Sao_Paulo", "2018-11-04T01:00-02", "2018-11-05T00:00-02"),
        ("day in America/Havana", "2023-11-05T00:00-04", "2023-11-06T00:00-05"),
        ("day in America/St_Johns", "2010-11-07T00:00-02:30", "2010-11-08T00:00-03:30"),
        ("day in Pacific/Apia", "2011-12-29T00:00-10", "2011-12-31T00:00+14"),
        ("day in Pacific/Apia", "2011-12-31T00:00+14", "2012-01-01T00:00+14"),
        ("day in UTC", "2262-04-01T00:00Z", "2262-04-02T00:00Z"),
    ] {
        let (limiter, clock) = limiter_at(&format!("3/{window}"), "1970-01-01T00:00Z", 10);
        let (opens, closes) = (instant(opens), instant(closes));
        clock.set(opens - NANOSECOND);
        assert_eq!(limiter.check_n(KEY, 3).reset_after(), NANOSECOND, "{window}");
        clock.set(opens);
        limiter.check_n(KEY, 3).passes();
        for time in [opens, opens + Duration::from_secs(1_800), closes - NANOSECOND] {
            // Another window in between, so that this window has to be looked up afresh.
            let _ = limiter.check_at("other", 1, Duration::ZERO);
            clock.set(time);
            assert_eq!(limiter.check(KEY).retry_after(), Some(closes - time), "{window}");
        }
        clock.set(closes);
        limiter.check(KEY).passes().leaving(2);
    }
}

#[test]
fn the_first_window_of_1970_ends_on_time_west_of_greenwich() {
    let (limiter, _) = limiter_at("1/month in America/Chicago", "1970-01-01T00:00Z", 10);
    limiter.check(KEY).passes().recovering_in(6.0 * 3_600.0);
}

#[test]
fn calendar_text_prints_back_and_released_text_keeps_its_meaning() {
    for (text, printed) in [
        ("1000/month", "fixed-window 1000/month"),
        ("1k per Month in utc", "fixed-window 1000/month"),
        ("fixed-window 5/d in europe/paris", "fixed-window 5/day in Europe/Paris"),
        ("5/week in Etc/GMT+5", "fixed-window 5/week in Etc/GMT+5"),
        ("fixed-window 5/year in UTC", "fixed-window 5/year in UTC"),
        ("fixed-window 5/w", "fixed-window 5/7d"),
        ("1000/month from 15", "fixed-window 1000/month from 15"),
        ("1000/month from 1", "fixed-window 1000/month"),
        ("5/month from 31 in Asia/Tokyo", "fixed-window 5/month from 31 in Asia/Tokyo"),
        ("5/month in Asia/Tokyo From the 2nd", "fixed-window 5/month from 2 in Asia/Tokyo"),
    ] {
        assert_eq!(policy(text).to_string(), printed);
        assert_eq!(policy(printed), policy(text));
    }
    for (text, cause) in [
        ("5/day in Mars/Olympus", "unknown time zone \"Mars/Olympus\""),
        ("5/day in", "unknown time zone"),
        ("5/day in Etc/Unknown", "unknown time zone"),
        ("5/hour in UTC", "a day, a week, a month or a year"),
        ("5/month burst 9", "only a plain fixed window"),
        ("5/month from 0", "from 1 to 31"),
        ("5/month from 32", "from 1 to 31"),
        ("5/month from 300", "from 1 to 31"),
        ("5/month from", "from 1 to 31"),
        ("5/month from 2 from 3", "unexpected \"from\""),
        ("5/week from 2 in UTC", "only a month has a billing day"),
        ("5/30d from 2", "only a month has a billing day"),
        ("gcra 5/month from 2", "only a plain fixed window"),
        ("100T/month", "counts at most"),
    ] {
        let message = text.parse::<Policy>().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn every_billing_day_renews_once_in_each_month() {
    for billing_day in 1..=31 {
        let (limiter, clock) =
            limiter_at(&format!("1/month from {billing_day}"), "2026-12-31T12:00Z", 8);
        limiter.check(KEY).passes();
        let days_in_february = |year| if year == 2028 { 29 } else { 28 };
        for year in 2027..=2029 {
            for length in [31, days_in_february(year), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31] {
                let renews = |_: &u8| {
                    clock.advance(Duration::from_secs(86_400));
                    limiter.check(KEY).is_allowed()
                };
                let renewals: Vec<_> = (1..=length).filter(renews).collect();
                assert_eq!(renewals, [length.min(billing_day)], "{year}");
            }
        }
    }
}

#[test]
fn each_constructor_is_its_text() {
    let month = Policy::calendar_month(5).unwrap();
    let in_paris = |policy: Policy| policy.with_time_zone("europe/paris");
    for (typed, text) in [
        (Policy::calendar_day(5), "5/day in UTC"),
        (Policy::calendar_week(5).and_then(in_paris), "5/week in Europe/Paris"),
        (Policy::calendar_year(5), "5/year in UTC"),
        (Ok(month), "5/month"),
        (month.with_billing_day(15).and_then(in_paris), "5/month from 15 in Europe/Paris"),
        (in_paris(month).unwrap().with_billing_day(15), "5/month from 15 in Europe/Paris"),
    ] {
        assert_eq!(typed.unwrap(), policy(text));
    }
    for (typed, cause) in [
        (Policy::calendar_month(0), "at least 1"),
        (month.with_billing_day(32), "from 1 to 31"),
        (month.with_time_zone("Paris"), "unknown time zone"),
        (policy("5/day in UTC").with_billing_day(2), "has no billing day"),
        (in_paris(policy("5/day")), "has no time zone"),
    ] {
        let error = typed.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidPolicy);
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn every_billing_day_of_every_zone_is_in_use_at_once() {
    let zones: Vec<_> = jiff::tz::db().available().map(|name| name.to_string()).collect();
    let zones: Vec<_> = zones.iter().filter(|zone| zone.contains('/')).collect();
    assert!(zones.len() > 400);
    let plan =
        |zone: &str, day| Policy::calendar_month(5)?.with_billing_day(day)?.with_time_zone(zone);
    let all = || zones.iter().flat_map(|zone| (1..=31).map(|day| plan(zone, day).unwrap()));
    // The threads race to add each zone.
    let [first, second] = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| all().collect::<Vec<_>>())).map(|it| it.join().unwrap())
    });
    assert_eq!(first, second);
    assert_eq!(first.iter().collect::<HashSet<_>>().len(), 31 * zones.len());
    assert!(first.iter().all(|plan| policy(&plan.to_string()) == *plan));
    let again = allocation_counter::measure(|| assert!(all().eq(first.iter().copied())));
    assert_eq!(again.count_total, 0);
}

#[test]
fn usage_does_not_carry_over_to_another_billing_day() {
    let (limiter, _) = limiter_at("5/month from 15", "2027-01-20T00:00Z", 8);
    limiter.check_n(KEY, 5).passes();
    for other in ["5/month", "5/month from 16"] {
        let error = limiter.set_policy(policy(other)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::CannotCarryOver);
    }
    limiter.set_policy(policy("7/month from 15")).unwrap();
    limiter.check(KEY).passes().leaving(1);
}

#[test]
#[cfg(feature = "save")]
fn a_save_keeps_usage_until_the_billing_day() {
    let saveable = |text, time| {
        let clock = ManualClock::new();
        clock.set(instant(time));
        Limiter::<str>::builder(policy(text)).clock(clock).saveable("plans").build().unwrap()
    };
    let text = "5/month from 15 in Asia/Tokyo";
    let limiter = saveable(text, "2027-01-20T00:00Z");
    limiter.check_n(KEY, 5).passes();
    let mut save = Vec::new();
    limiter.save(&mut save).unwrap();
    for (time, used) in [("2027-02-14T23:59+09", 5), ("2027-02-15T00:00+09", 0)] {
        let restarted = saveable(text, time);
        restarted.restore(&save[..]).unwrap();
        assert_eq!(restarted.peek(KEY).used(), used, "{time}");
    }
    let other_day = saveable("5/month from 16 in Asia/Tokyo", "2027-01-21T00:00Z");
    assert_eq!(other_day.restore(&save[..]).unwrap_err().kind(), ErrorKind::CannotCarryOver);
}

#[test]
fn a_month_counts_a_trillion_and_keeps_it_through_a_change_of_count() {
    const TRILLION: u64 = 1_000_000_000_000;
    let (limiter, clock) = limiter_at("1T/month", "2027-01-15T00:00Z", 10);
    let receipt = limiter.acquire(KEY, TRILLION).unwrap();
    assert_eq!(limiter.charge(KEY, 15 * TRILLION).used(), 16 * TRILLION);
    limiter.set_policy(policy("5/month")).unwrap();
    limiter.set_policy(policy("20T/month")).unwrap();
    receipt.settle(1);
    assert_eq!(limiter.peek(KEY).used(), 15 * TRILLION + 1);
    let error = limiter.set_policy(policy("20T/month in Asia/Tokyo")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::CannotCarryOver);

    let late = limiter.acquire(KEY, 7).unwrap();
    clock.set(instant("2027-02-01T00:00Z"));
    limiter.check_n(KEY, 9).passes();
    late.refund();
    assert_eq!(limiter.peek(KEY).used(), 9);
}

#[test]
fn a_step_back_grants_no_window_twice_even_to_a_forgotten_key() {
    let (limiter, clock) = limiter_at("5/month", "2027-01-31T23:59Z", 8);
    limiter.check_n(KEY, 5).passes();
    clock.set(instant("2027-02-01T00:01Z"));
    (0..5_000).for_each(|other| _ = limiter.check(&other.to_string()));
    (0..5_000).for_each(|other| limiter.reset(&other.to_string()));
    limiter.set_policy(policy("6/month")).unwrap();
    let mut granted = 0;
    for time in ["2027-01-31T23:58Z", "2026-11-05T00:00Z", "2027-02-10T00:00Z"] {
        clock.set(instant(time));
        granted += limiter.take_up_to(KEY, 100);
    }
    assert_eq!(granted, 6, "only February's is due");
}

#[test]
fn a_clock_that_starts_far_off_is_followed_once_it_is_set() {
    for wrong in ["1970-01-01T00:00Z", "2099-06-01T00:00Z"] {
        let (limiter, clock) = limiter_at("5/month", wrong, 8);
        limiter.check_n(KEY, 5).passes();
        clock.set(instant("2027-01-31T00:00Z"));
        for key in [KEY, "other"] {
            limiter.check_n(key, 5).passes().recovering_in(86_400.0);
            limiter.check(key).must_wait(86_400.0);
        }
    }
}

#[test]
fn a_clock_that_loses_the_time_grants_nothing() {
    let (limiter, clock) = limiter_at("5/month", "2027-01-31T00:00Z", 8);
    limiter.check_n(KEY, 5).passes();
    for time in ["1970-01-01T00:00Z", "2001-01-01T00:00Z", "2027-01-31T00:01Z"] {
        clock.set(instant(time));
        limiter.check(KEY).gets_limited();
    }
}

#[test]
fn sleeping_waiters_notice_that_the_clock_has_been_set() {
    // Read through a function, so that moving it wakes nobody.
    let time = ManualClock::new();
    time.set(instant("2027-02-10T00:00Z"));
    let clock = Clock::from_fn({
        let time = time.clone();
        move || time.now()
    });
    let limiter = DirectLimiter::builder(policy("1/month")).clock(clock).build().unwrap();
    limiter.check().passes();
    let (sender, gone) = std::sync::mpsc::channel();
    for _ in 0..2 {
        let (bytes, wait, sender) = (limiter.stats().bytes, limiter.wait(1), sender.clone());
        std::thread::spawn(move || sender.send(wait.blocking().is_ok()));
        while limiter.stats().bytes == bytes {
            std::thread::yield_now();
        }
    }
    for month in ["2027-03-01T00:00Z", "2027-04-01T00:00Z"] {
        // Not needed to pass, but a waiter that is still awake would prove nothing.
        std::thread::sleep(Duration::from_millis(100));
        time.set(instant(month));
        assert_eq!(gone.recv_timeout(Duration::from_secs(120)), Ok(true), "{month}");
    }
}

#[test]
fn a_waiter_goes_on_the_first_of_the_month() {
    let (limiter, clock) = limiter_at("5/month", "2027-02-10T00:00Z", 8);
    limiter.check_n(KEY, 5).passes();
    let nineteen_days = Duration::from_secs(19 * 86_400);
    assert!(limiter.wait(KEY, 1).within(nineteen_days - NANOSECOND).blocking().is_err());
    let waiter = limiter.wait(KEY, 1).within(nineteen_days);
    let waiter = std::thread::spawn(move || waiter.blocking().is_ok());
    while clock.waiters() == 0 {
        std::thread::yield_now();
    }
    clock.advance(nineteen_days);
    assert!(waiter.join().unwrap());
}

#[test]
fn the_system_clock_ends_a_year_at_new_year() {
    let text = "1/year in UTC";
    let (direct, meter) = (DirectLimiter::new(policy(text)), Meter::new(policy(text)).unwrap());
    for decision in [direct.check(), meter.check(&MeterState::new())] {
        // Half a day on, so that the time between the two readings cannot change the date.
        let end = Timestamp::now() + decision.reset_after() + Duration::from_secs(43_200);
        assert_eq!(end.strftime("%m-%d %H").to_string(), "01-01 12");
    }
}
