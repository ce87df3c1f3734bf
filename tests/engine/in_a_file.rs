//! Receipts, turns and tiers of limiters that share a file.

use std::time::Duration;

use dripgate::{Limiter, ManualClock, Outcome, Tier, TieredLimiter, Tiers};
use tempfile::TempDir;

use crate::calendar::instant;
use crate::deadlines::assert_forecasts_hold;
use crate::rig::{Expect, KEY, KINDS, assert_wait, of, policy, seconds};
use crate::task::Task;
use crate::twins::{SHAPES, assert_alike};

struct File(TempDir, ManualClock);

impl File {
    fn new() -> Self {
        // In memory, no test waits for a disk.
        Self(TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap(), ManualClock::new())
    }

    fn open_on(&self, text: &str, clock: &ManualClock) -> Limiter<str> {
        let builder = Limiter::builder(policy(text)).max_keys(64).clock(clock.clone());
        builder.shared(self.0.path().join("table")).build().unwrap()
    }

    fn open(&self, text: &str) -> Limiter<str> {
        self.open_on(text, &self.1)
    }

    fn pass(&self, time: f64) {
        self.1.advance(seconds(time));
    }
}

#[test]
fn a_process_that_is_alone_answers_like_a_limiter_in_memory() {
    let file = File::new();
    let twins = [
        &file.open("1/s"),
        &Limiter::builder(policy("1/s")).clock(file.1.clone()).build().unwrap(),
    ];
    for (texts, seed) in SHAPES.into_iter().flat_map(|it| (0..10).map(move |seed| (it, seed))) {
        assert_alike(twins, &file.1, texts, seed);
    }
}

#[test]
fn a_refused_wait_is_told_how_long_it_would_have_taken() {
    assert_forecasts_hold(&["token-bucket 10/10s"], false, |text, clock| {
        File::new().open_on(text, clock)
    });
}

#[test]
fn a_receipt_outlasts_another_processs_refund_but_not_its_credit() {
    for kind in ["N/h", "fixed-window N/h", "sliding-counter N/h"] {
        let file = File::new();
        let [ours, theirs] = [(); 2].map(|()| file.open(&of(kind, 100).to_string()));
        let [refunded, settled, credited] = [4, 8, 16].map(|cost| ours.acquire(KEY, cost).unwrap());
        theirs.acquire(KEY, 3).unwrap().refund();
        refunded.refund();
        settled.settle(1);
        assert_eq!(ours.peek(KEY).used(), 17, "{kind}");
        theirs.credit(KEY, 17);
        theirs.check_n(KEY, 50).passes();
        credited.refund();
        assert_eq!(ours.peek(KEY).used(), 50, "{kind}");
    }
}

#[test]
fn a_reservation_gives_back_what_it_did_not_use_before_or_after_its_turn() {
    for (time, actual, used) in [(0.0, 2, 12), (0.0, 0, 10), (7.0, 0, 3), (7.0, 2, 5)] {
        let file = File::new();
        let limiter = file.open("10/10s");
        limiter.check_n(KEY, 10).passes();
        let receipt = limiter.reserve(KEY, 6).unwrap();
        assert_wait(receipt.delay(), 6.0);
        file.pass(time);
        receipt.settle(actual);
        assert_eq!(limiter.peek(KEY).used(), used, "{actual} at {time}");
    }
}

#[test]
fn a_waiter_moves_up_as_far_as_a_refund_or_a_credit_allows() {
    let file = File::new();
    let limiter = file.open("10/10s");
    let receipt = limiter.acquire(KEY, 10).unwrap();
    let mut waiter = Task::queued(limiter.wait(KEY, 8));
    receipt.settle(7);
    limiter.credit(KEY, 2);
    file.pass(2.999);
    assert!(waiter.result().is_none());
    file.pass(0.001);
    assert!(waiter.result().unwrap().is_ok());
}

#[test]
fn a_month_that_one_process_has_forgotten_is_not_granted_again_by_another() {
    let file = File::new();
    file.1.set(instant("2027-01-31T00:00Z"));
    let [one, other] = [(); 2].map(|()| file.open("5/month"));
    one.check_n(KEY, 5).passes();
    file.1.set(instant("2027-02-01T00:00Z"));
    let others = || (0..2_000).map(|other| other.to_string());
    others().for_each(|key| _ = one.check(&key));
    others().for_each(|key| one.reset(&key));
    file.1.set(instant("2027-01-31T00:00Z"));
    other.check(KEY).passes().recovering_in(29.0 * 86_400.0);
}

#[test]
fn a_count_that_has_recovered_is_not_listed() {
    let file = File::new();
    let limiter = file.open("10/10s");
    limiter.check_n(KEY, 3).passes();
    assert_eq!(limiter.usage(KEY), [(policy("10/10s"), 3)]);
    file.1.advance(Duration::from_secs(3));
    assert_eq!(limiter.usage(KEY), []);
}

#[test]
fn tiers_of_one_size_have_their_own_room_and_without_keep_usage_their_own_counts() {
    for kind in &KINDS[..2] {
        let file = File::new();
        let mut tiers = Tiers::new("free", Tier::new(of(kind, 10)).max_keys(8));
        tiers.set_tier("pro", Tier::new(of(kind, 10)).max_keys(8)).set_keep_usage(false);
        let builder = TieredLimiter::<str>::builder(tiers).clock(file.1.clone());
        let limiter = builder.shared(file.0.path().join("table")).build().unwrap();
        let pro = limiter.in_tier("pro");
        (0..500).for_each(|key| _ = limiter.check(&key.to_string()));
        limiter.check(KEY).is(Outcome::TableFull);
        pro.check_n("0", 5).passes().leaving(5);

        let receipt = pro.acquire(KEY, 2).unwrap();
        limiter.update_tiers(|tiers| _ = tiers.remove_tier("pro")).unwrap();
        receipt.settle(6);
        limiter.credit(KEY, 1);
        let back = Tier::new(of(kind, 10)).max_keys(8);
        limiter.update_tiers(|tiers| _ = tiers.set_tier("pro", back)).unwrap();
        assert_eq!(pro.peek(KEY).used(), 5, "{kind}");
    }
}
