//! Saves that releases have written. Each must open whole in every later one.

use std::net::IpAddr;

use dripgate::{AddressKey, DirectLimiter, Limiter, ManualClock, Saveable, TieredLimiter, Tiers};

use super::tiers::{PLANS, build, tiers};
use super::{START, builder, clock_at};
use crate::rig::{KEY, TEN_A_MINUTE, policy, seconds};

/// `version-1.save` and `version-2.save` hold these limiters after `make_calls`.
struct Pinned {
    by_algorithm: Vec<Limiter<str>>,
    by_number: Limiter<(u64, u8, isize)>,
    by_address: Limiter<AddressKey>,
    direct: DirectLimiter,
    tiered: TieredLimiter<str>,
}

const NUMBER: (u64, u8, isize) = (1 << 40, 7, -3);

fn addresses() -> [AddressKey; 2] {
    ["192.0.2.1", "2001:db8::1"].map(|text| AddressKey::new(text.parse::<IpAddr>().unwrap()))
}

impl Pinned {
    fn new(clock: &ManualClock) -> Self {
        let texts = TEN_A_MINUTE.into_iter().chain(["fixed-window 10/day in Asia/Kolkata"]);
        let by_number =
            Limiter::builder(policy("3/s burst 9")).name("numbers").saveable(&(0, 0, 0));
        let by_address =
            Limiter::builder(policy("10/h")).name("addresses").saveable(&addresses()[0]);
        Self {
            by_algorithm: texts
                .map(|text| builder(text, clock).name(text).build().unwrap())
                .collect(),
            by_number: by_number.clock(clock.clone()).build().unwrap(),
            by_address: by_address.clock(clock.clone()).build().unwrap(),
            direct: DirectLimiter::builder(policy("10/h"))
                .name("direct")
                .clock(clock.clone())
                .build()
                .unwrap(),
            tiered: build(tiers(PLANS[2]), clock),
        }
    }

    fn all(&self) -> impl Saveable {
        (&self.by_algorithm, &self.by_number, &self.by_address, &self.direct, &self.tiered)
    }

    fn make_calls(&self, clock: &ManualClock) {
        for (cost, plan) in [(4, 0), (3, 1), (2, 3), (1, 2)] {
            clock.advance(seconds(20.0));
            for key in [KEY, "", &"long ".repeat(60)] {
                self.by_algorithm.iter().for_each(|it| _ = it.charge(key, 2 * cost));
            }
            addresses().iter().for_each(|key| _ = self.by_address.charge(key, cost));
            _ = (self.by_number.charge(&NUMBER, 9 * cost), self.direct.charge(cost));
            self.tiered.set_tiers(tiers(PLANS[plan])).unwrap();
            _ = (
                self.tiered.charge(KEY, 20 * cost),
                self.tiered.in_tier("pro").charge("named", cost),
            );
        }
        self.by_algorithm[0].block_for("blocked", seconds(90.0)).unwrap();
    }

    fn answers(&self) -> Vec<dripgate::Decision> {
        let mut answers = vec![self.by_number.peek(&NUMBER), self.direct.peek()];
        answers.extend(addresses().map(|key| self.by_address.peek(&key)));
        for key in [KEY, "", &"long ".repeat(60), "blocked"] {
            answers.extend(self.by_algorithm.iter().map(|it| it.peek(key)));
        }
        answers
    }

    fn used_in_tiers(&self) -> [u64; 4] {
        let calls = [("daily", KEY), ("free", KEY), ("pro", KEY), ("pro", "named")];
        calls.map(|(tier, key)| self.tiered.in_tier(tier).peek(key).used())
    }
}

fn file(name: &str) -> Vec<u8> {
    std::fs::read(format!("tests/engine/saves/{name}.save")).unwrap()
}

fn assert_opens_whole(name: &str, keys: u64, tiered: [u64; 4]) {
    let clock = clock_at(START);
    let live = Pinned::new(&clock);
    live.make_calls(&clock);
    clock.advance(seconds(1.0));
    let restored = Pinned::new(&clock);
    let report = restored.all().restore(&file(name)[..]).unwrap();
    assert_eq!((report.restored, report.blocks), (keys, 1), "{report}");
    assert_eq!(restored.answers(), live.answers());
    assert_eq!(restored.used_in_tiers(), tiered);
}

#[test]
fn a_save_of_format_version_1_opens_whole() {
    // Its writer had brought the month's usage along to the daily plan, up to that plan's limit.
    assert_opens_whole("version-1", 30, [70, 180, 180, 10]);
}

#[test]
fn a_save_of_format_version_2_opens_whole() {
    assert_opens_whole("version-2", 31, [20, 180, 180, 10]);
}

/// Restores one of two saves that the release before version 2 wrote after the same calls, and gives
/// each key's usage in its own plan and in the tiers `free`, `pro` and `bucket`.
///
/// `both` and `buckets` had called in two tiers of one shape. `moved` went from `free` to `pro` and
/// `reshaped` to `bucket`, and each then used 5 more. `banned` got the policy `blocked`.
fn used_in_version_1(name: &str, keep_usage: bool) -> Vec<(&'static str, [u64; 4])> {
    let mut tiers = Tiers::new("free", policy("100/month"));
    for (name, text) in [
        ("pro", "1000/month"),
        ("bucket", "600/h"),
        ("fast", "6000/h"),
        ("log", "sliding-log 50/h"),
    ] {
        tiers.set_tier_policy(name, policy(text));
    }
    tiers.assign("listed", "pro").assign("logged", "log").assign("buckets", "bucket");
    tiers.assign("moved", "pro").assign("reshaped", "bucket").set_keep_usage(keep_usage);
    tiers.assign_policy("own", policy("sliding-counter 70/d"));
    let limiter = build(tiers, &clock_at(START));
    let report = limiter.restore(&file(name)[..]).unwrap();
    assert_eq!((report.left_out, report.unmatched, report.blocks), (0, 0, 1), "{report}");
    assert_eq!(limiter.peek("mallory").retry_after(), Some(seconds(90.0)));
    let own = ["plain", "listed", "logged", "own"].map(|key| limiter.peek(key).used());
    assert_eq!((own, limiter.in_tier("pro").peek("named").used()), ([10, 200, 7, 33], 300));
    let used = |key| {
        let [free, pro, bucket] =
            ["free", "pro", "bucket"].map(|it| limiter.in_tier(it).peek(key).used());
        (key, [limiter.peek(key).used(), free, pro, bucket])
    };
    ["both", "buckets", "moved", "reshaped", "banned"].map(used).into()
}

#[test]
fn a_version_1_save_without_keep_usage_adds_up_the_tiers_that_now_share_a_count() {
    let due = [
        ("both", [50, 50, 50, 0]),
        ("buckets", [600, 0, 0, 600]),
        ("moved", [65, 65, 65, 0]),
        ("reshaped", [5, 40, 40, 5]),
        ("banned", [15, 15, 15, 0]),
    ];
    assert_eq!(used_in_version_1("version-1-separate-tiers", true), due);
}

#[test]
fn a_version_1_save_without_keep_usage_keeps_its_tiers_apart_if_asked() {
    let due = [
        ("both", [20, 20, 30, 0]),
        ("buckets", [100, 0, 0, 100]),
        ("moved", [5, 60, 5, 0]),
        ("reshaped", [5, 40, 0, 5]),
        ("banned", [15, 15, 0, 0]),
    ];
    assert_eq!(used_in_version_1("version-1-separate-tiers", false), due);
}

#[test]
fn a_version_1_save_with_keep_usage_counts_no_copy_twice() {
    let due = [
        ("both", [50, 50, 50, 0]),
        ("buckets", [600, 0, 0, 600]),
        ("moved", [65, 65, 65, 0]),
        ("reshaped", [45, 40, 40, 45]),
        ("banned", [15, 15, 15, 0]),
    ];
    assert_eq!(used_in_version_1("version-1-keep-usage", true), due);
}
