//! Receipts, turns and tiers of limiters that share a file.

#[allow(dead_code, reason = "these tests need only part of the format")]
#[path = "../shared/image.rs"]
pub mod image;

use std::path::PathBuf;
use std::time::Duration;

use dripgate::{Builder, Limiter, ManualClock, Outcome, Tier, TieredLimiter, Tiers, WhenFull};
use image::Image;
use tempfile::TempDir;

use crate::calendar::instant;
use crate::deadlines::assert_forecasts_hold;
use crate::rig::{Expect, KEY, KINDS, assert_wait, of, policy, seconds};
use crate::task::Task;
use crate::twins::{SHAPES, assert_alike};

pub struct File(pub TempDir, pub ManualClock);

impl File {
    pub fn new() -> Self {
        // In memory, no test waits for a disk.
        Self(TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap(), ManualClock::new())
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("table")
    }

    pub fn builder(&self, text: &str) -> Builder<Limiter<str>> {
        Limiter::builder(policy(text)).clock(self.1.clone()).shared(self.path())
    }

    /// Nobody may have it open.
    fn reboot(&self, edit: impl FnOnce(Image) -> Image) {
        edit(Image::read(&self.path())).rebooted().write(&self.path());
    }

    fn open_on(&self, text: &str, clock: &ManualClock) -> Limiter<str> {
        self.builder(text).max_keys(64).clock(clock.clone()).build().unwrap()
    }

    pub fn open(&self, text: &str) -> Limiter<str> {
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
    assert_forecasts_hold(&["token-bucket 10/10s", "leaky-bucket 10/10s"], true, |text, clock| {
        File::new().open_on(text, clock)
    });
}

#[test]
fn a_wait_behind_blocked_waiters_counts_their_turns_from_the_blocks_end() {
    let file = File::new();
    let limiter = file.open("1/s burst 4");
    limiter.block_for(KEY, seconds(20.0)).unwrap();
    let _ahead = [(); 3].map(|()| Task::queued(limiter.wait(KEY, 4)));
    let mut late = Task::new(limiter.wait(KEY, 4).within(seconds(31.0)));
    assert_wait(late.result().unwrap().unwrap_err().retry_after().unwrap(), 32.0);
    limiter.block_for(KEY, Duration::MAX).unwrap();
    Task::queued(limiter.wait(KEY, 4));
}

#[test]
fn a_refund_hands_out_no_turn_that_a_reservation_holds() {
    for (holder, time) in [(0, 0.0), (1, 0.0), (0, 5.0), (1, 5.0)] {
        let file = File::new();
        let limiters = [(); 2].map(|()| file.open("leaky-bucket 1/s queue 100"));
        let first = limiters[0].acquire(KEY, 4).unwrap();
        drop(limiters[holder].reserve(KEY, 4).unwrap());
        let _behind = limiters[0].reserve(KEY, 1).unwrap();
        file.pass(time);
        first.refund();
        assert_wait(limiters[0].reserve(KEY, 1).unwrap().delay(), 9.0 - time);
    }
}

#[test]
fn a_refund_in_front_of_a_reservation_returns_what_that_leaves_of_the_burst() {
    let file = File::new();
    let [ours, theirs] = [(); 2].map(|()| file.open("10/10s"));
    let receipts = [5, 5].map(|cost| ours.acquire(KEY, cost).unwrap());
    let _held = theirs.reserve(KEY, 2).unwrap();
    receipts.into_iter().for_each(|receipt| receipt.refund());
    assert_eq!(ours.peek(KEY).used(), 4);
}

#[test]
fn a_credit_does_not_hide_a_reservation_from_a_refund() {
    let file = File::new();
    let [ours, theirs] = [(); 2].map(|()| file.open("leaky-bucket 1/s queue 100"));
    let first = ours.acquire(KEY, 4).unwrap();
    let _held = theirs.reserve(KEY, 4).unwrap();
    ours.credit(KEY, 1);
    first.refund();
    assert_eq!(ours.peek(KEY).used(), 7);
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
        let limiter = builder.shared(file.path()).build().unwrap();
        let pro = limiter.in_tier("pro");
        (0..1_200).for_each(|key| _ = limiter.check(&key.to_string()));
        limiter.check(KEY).is(Outcome::TableFull);
        pro.check_n("0", 5).passes().leaving(5);

        let receipt = pro.acquire(KEY, 2).unwrap();
        limiter.update_tiers(|tiers| _ = tiers.remove_tier("pro")).unwrap();
        receipt.settle(6);
        limiter.credit(KEY, 1);
        let back = Tier::new(of(kind, 10)).max_keys(8);
        limiter.update_tiers(|tiers| _ = tiers.set_tier("pro", back)).unwrap();
        assert_eq!(pro.peek(KEY).used(), 5, "{kind}");
        assert!(limiter.stats().iter().any(|(tier, it)| tier == "pro" && it.keys_in_debt == 2));

        let mut waiter = Task::queued(limiter.wait("0", 10));
        limiter.update_tiers(|tiers| _ = tiers.assign_policy("0", of(kind, 10))).unwrap();
        assert!(waiter.result().unwrap().is_ok(), "{kind}");
    }
}

#[test]
fn a_cancelled_turn_goes_to_the_next_reservation_and_the_one_behind_it_to_nobody() {
    let file = File::new();
    let limiter = file.open("leaky-bucket 1/s queue 100");
    limiter.check(KEY).passes();
    let [cancelled, _kept] = [2, 1].map(|cost| limiter.reserve(KEY, cost).unwrap());
    cancelled.cancel();
    for (cost, delay) in [(2, 1.0), (1, 4.0)] {
        assert_wait(limiter.reserve(KEY, cost).unwrap().delay(), delay);
    }
}

#[test]
fn a_wait_for_more_than_the_burst_refunds_nothing_of_another_processs_calls() {
    let file = File::new();
    let [ours, theirs] = [(); 2].map(|()| file.open("10/10s"));
    let mut waiter = Task::queued(ours.wait(KEY, 15));
    file.pass(5.0);
    let receipt = waiter.result().unwrap().unwrap();
    file.pass(10.0);
    theirs.acquire(KEY, 6).unwrap().settle(5);
    receipt.refund();
    assert_eq!(ours.peek(KEY).used(), 5);
}

#[test]
fn a_process_that_evicts_takes_only_the_slots_of_those_that_do_too() {
    let file = File::new();
    let refusing = file.open("10/h");
    refusing.check(KEY).passes();
    for text in ["20/h", "30/h"] {
        let builder = file.builder(text).max_keys(64).when_full(WhenFull::EvictLeastUsed);
        let evicting = builder.build().unwrap();
        (0..4_000).for_each(|key| _ = evicting.check_n(&format!("{text} {key}"), 2).passes());
    }
    assert_eq!(refusing.peek(KEY).used(), 1);
}

#[test]
fn a_process_keeps_nothing_for_its_closed_receipts() {
    let file = File::new();
    let limiter = file.open("10/h");
    let refund = |key: u32| limiter.acquire(&key.to_string(), 1).unwrap().refund();
    refund(0);
    assert!(allocation_counter::measure(|| (1..1_000).for_each(refund)).bytes_current < 2_000);
}

#[test]
fn a_reboot_leaves_out_what_has_recovered_but_no_month_since_the_clock_may_be_wrong() {
    let (file, hourly) = (File::new(), policy("5/h"));
    file.1.set(instant("2027-01-31T00:00Z"));
    file.open("5/month").check_n(KEY, 5).passes();
    file.open("5/month").under(hourly).check(KEY).passes();
    file.reboot(|image| image);
    file.1.set(instant("2027-02-01T00:00Z"));
    let limiter = file.open("5/month");
    assert_eq!(limiter.stats().inserts, 1);
    file.1.set(instant("2027-01-31T00:00Z"));
    limiter.check(KEY).gets_limited();
}

#[test]
fn after_a_power_cut_a_later_level_overrules_an_earlier_one() {
    let file = File::new();
    let limiter = file.builder("10/h").build().unwrap();
    limiter.check_n(KEY, 9).passes();
    (0..1_000).for_each(|key| _ = limiter.check(&key.to_string()));
    limiter.credit(KEY, 7);
    drop(limiter);
    file.reboot(|it| it.with_word(image::flushed_level(1), 0));
    assert_eq!(file.builder("10/h").build().unwrap().peek(KEY).used(), 2);
}

#[test]
fn after_a_power_cut_a_key_that_is_in_two_tables_keeps_the_larger_debt() {
    for (stale, later) in [(3, 8), (8, 3)] {
        let file = File::new();
        let [one, other] = [8, 9].map(|it| file.builder("10/h").max_keys(it).build().unwrap());
        one.check_n(KEY, stale).passes();
        let before = Image::read(&file.path());
        one.reset(KEY);
        other.check_n(KEY, later).passes();
        drop((one, other));
        file.reboot(|mut image| {
            let lines = image.array(1, 2);
            image.0[lines.clone()].copy_from_slice(&before.0[lines]);
            image
        });
        assert_eq!(file.open("10/h").peek(KEY).used(), 8);
    }
}

#[test]
fn a_files_clock_is_the_monotonic_one_plus_its_offset() {
    use rustix::time::{ClockId, clock_gettime};

    let file = File::new();
    drop(file.open("1/s"));
    let monotonic = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
    let time =
        monotonic + Duration::from_nanos(Image::read(&file.path()).word(image::CLOCK_OFFSET));
    assert!(time.abs_diff(std::time::UNIX_EPOCH.elapsed().unwrap()) < seconds(60.0));
}
