//! Policies that come with the call.

use std::thread;
use std::time::Duration;

use dripgate::{DirectLimiter, InFlight, ManualClock, Outcome, Policy};

use crate::rig::{Expect, KEY, KINDS, Rig, of, policy};

#[test]
fn usage_follows_a_key_within_a_shape() {
    let calendars =
        ["N/month", "N/day in Asia/Tokyo"].into_iter().filter(|_| cfg!(feature = "calendar"));
    for kind in KINDS.into_iter().chain(calendars) {
        let limiter = Rig::new(&of(kind, 100_000).to_string()).limiter;
        limiter.check_n(KEY, 90_000).passes();
        limiter.under(of(kind, 105_000)).peek(KEY).passes().leaving(15_000);
        assert_eq!(limiter.under(of(kind, 3)).check(KEY).used(), 90_000, "{kind}");
        limiter.under(of(kind, 8_000_000)).check_n(KEY, 5_000_000).passes().leaving(2_910_000);
        assert_eq!(limiter.check(KEY).used(), 5_090_000, "{kind}");
        limiter.under(of(kind, 3)).credit(KEY, 5_089_999);
        limiter.under(of(kind, 3)).check(KEY).passes().leaving(1);
    }
}

#[test]
fn the_three_buckets_are_one_shape() {
    let limiter = Rig::new("leaky-bucket 10/min").limiter;
    limiter.check_n(KEY, 2).passes();
    limiter.under(policy("gcra 10/s")).check(KEY).passes().leaving(7);
    limiter.under(policy("token-bucket 20/h")).check(KEY).passes().leaving(16);
    limiter.check(KEY).gets_limited();
}

#[test]
fn another_shape_has_another_count_and_a_reset_reaches_them_all() {
    let others = ["fixed-window N/min", "sliding-log N/d", "sliding-counter N/s"];
    let plans: Vec<_> = KINDS.into_iter().chain(others).map(|kind| of(kind, 100)).collect();
    let limiter = Rig::new("100/h").limiter;
    let used = |key| plans.iter().map(|it| limiter.under(*it).peek(key).used()).collect::<Vec<_>>();
    for key in [KEY, "other"] {
        plans.iter().zip(1..).for_each(|(plan, cost)| _ = limiter.under(*plan).check_n(key, cost));
    }
    limiter.under(Policy::unlimited()).check_n(KEY, 1_000).passes();
    limiter.under(Policy::blocked()).check(KEY).is(Outcome::Blocked);
    assert_eq!(used(KEY), [1, 2, 3, 4, 5, 6, 7, 8]);
    limiter.under(Policy::blocked()).reset(KEY);
    assert_eq!((used(KEY), used("other")), (vec![0; 8], vec![1, 2, 3, 4, 5, 6, 7, 8]));
    limiter.replace_policy(policy("100/h")).unwrap();
    assert_eq!(used("other"), [0; 8]);
}

#[test]
fn a_refused_call_brings_a_debt_to_a_faster_rate_and_a_peek_does_not() {
    for rig in Rig::aged("1000/d") {
        let upgraded = rig.limiter.under(policy("100/s"));
        rig.check(0.0, 1_000).passes();
        upgraded.peek(KEY).gets_limited();
        rig.at(60.0);
        upgraded.check(KEY).must_wait(9.003_056);
        rig.at(69.01);
        upgraded.check(KEY).passes();
    }
}

#[test]
fn only_an_admitted_call_brings_a_debt_to_a_slower_rate() {
    for rig in Rig::aged("1M/d") {
        let downgraded = rig.limiter.under(policy("100/d"));
        rig.check(0.0, 1_000_000).passes();
        downgraded.check(KEY).must_wait(86_391.446_4);
        rig.at(86_391.446_4);
        downgraded.check(KEY).passes().leaving(0);
        downgraded.check(KEY).must_wait(864.0);
    }
}

#[test]
fn retry_after_is_true_whatever_rates_came_before() {
    let plans = ["5/s", "60/min burst 3", "7/h burst 20", "leaky-bucket 2/s", "1000/d"].map(policy);
    for seed in 0..50 {
        let (rig, mut random) = (Rig::new("10/min"), fastrand::Rng::with_seed(seed));
        for _ in 0..100 {
            let plan = plans[random.usize(..plans.len())];
            let (limits, cost) = (rig.limiter.under(plan), random.u64(1..=plan.burst()));
            let Some(wait) = limits.check_n(KEY, cost).retry_after() else { continue };
            if random.bool() {
                rig.clock.advance(wait - Duration::from_nanos(1));
                limits.check_n(KEY, cost).gets_limited();
                rig.clock.advance(Duration::from_nanos(1));
                limits.check_n(KEY, cost).passes();
            }
        }
    }
}

#[test]
fn a_receipt_settles_on_its_own_count_whatever_came_between() {
    for (first, second) in KINDS.into_iter().flat_map(|first| KINDS.map(|it| (first, it))) {
        let limiter = Rig::new("1/s").limiter;
        let [old, new] = [of(first, 100), of(second, 7_000)].map(|plan| limiter.under(plan));
        let [less, more] = [30, 20].map(|cost| old.acquire(KEY, cost).unwrap());
        new.check_n(KEY, 500).passes();
        less.settle(1);
        more.settle(22);
        let due = if first == second { [523, 523] } else { [23, 500] };
        assert_eq!([old.peek(KEY).used(), new.peek(KEY).used()], due, "{first}, {second}");
    }
}

#[test]
fn a_refund_counts_the_refill_at_each_rate() {
    let rig = Rig::new("60/min");
    let receipt = rig.limiter.acquire(KEY, 50).unwrap();
    rig.at(10.0).under(policy("120/min")).check_n(KEY, 30).passes();
    rig.at(20.0);
    receipt.refund();
    assert_eq!(rig.limiter.peek(KEY).used(), 10);
}

#[test]
fn twenty_thousand_rates_all_work() {
    let rig = Rig::tuned("1/s", |builder| builder.max_keys(20_000));
    let keys = || (1..=20_000u64).map(|count| (count.to_string(), count, of("N/h", count)));
    for (key, count, plan) in keys() {
        rig.limiter.under(plan).check_n(&key, count).passes().leaving(0);
    }
    let limiter = rig.at(1_800.0);
    for (key, count, plan) in keys() {
        limiter.under(plan).check_n(&key, count).must_wait(1_800.0).leaving(count / 2);
    }
    assert_eq!(limiter.stats().keys_in_debt, 20_000);
    limiter.under(of("N/h", 19_999)).credit("19999", u64::MAX);
    assert_eq!(limiter.stats().keys_in_debt, 19_999);

    let last = limiter.under(of("N/h", 20_000));
    let receipt = last.acquire("20000", 4_000).unwrap();
    limiter.under(of("N/h", 30_000)).check("20000").passes().leaving(15_999);
    receipt.refund();
    assert_eq!(limiter.peek("20000").used(), 10_001);
    last.reset("20000");
    assert_eq!(last.peek("20000").used(), 0);

    limiter.set_policy(policy("2/s")).unwrap();
    limiter.check_n(KEY, 2).passes().leaving(0);
    for kind in KINDS {
        limiter.under(of(kind, 9)).check_n(kind, 9).passes();
        limiter.under(of(kind, 10)).check_n(kind, 2).gets_limited().leaving(1);
    }
    assert_eq!(rig.at(9_000.0).stats().keys_in_debt, 0);
}

#[test]
fn threads_under_different_rates_and_counts_share_one_usage() {
    for kind in KINDS {
        let limiter = Rig::new(&of(kind, 1).to_string()).limiter;
        let call = |count: u64| {
            let limits = limiter.under(of(kind, count));
            let admit = |call: &u64| match call % 50 {
                0 => limits.acquire(KEY, 2).map(|receipt| receipt.settle(1)).is_ok(),
                _ => limits.check(KEY).is_allowed(),
            };
            (0..8_000).filter(admit).count() as u64
        };
        let admitted = thread::scope(|scope| {
            let callers =
                [700, 9_000, 19_997, 20_000, 20_000].map(|it| scope.spawn(move || call(it)));
            callers.map(|caller| caller.join().unwrap()).iter().sum::<u64>()
        });
        assert_eq!(limiter.peek(KEY).used(), admitted, "{kind}");
        assert_eq!(admitted + call(20_000), 20_000, "{kind}");
    }
}

#[test]
fn a_direct_limiter_takes_a_policy_and_an_in_flight_limit_a_number() {
    let direct = DirectLimiter::builder(policy("10/h")).clock(ManualClock::new()).build().unwrap();
    direct.check_n(10).passes();
    direct.under(policy("15/h")).check().passes().leaving(4);
    direct.under(policy("sliding-log 3/s")).check().passes().leaving(2);

    let seats = InFlight::<str>::new(1);
    let _held = [seats.try_enter(KEY).unwrap(), seats.under(3).try_enter_n(KEY, 2).unwrap()];
    assert_eq!(seats.under(3).try_enter(KEY).unwrap_err().outcome(), Outcome::Limited);
    assert_eq!(seats.under(4).try_enter(KEY).map(|_permit| seats.in_flight(KEY)), Ok(4));
}
