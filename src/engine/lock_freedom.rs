//! Lock-freedom as a test: one thread is frozen before each of its atomic steps in turn, while
//! another must finish its calls on the same key and buckets. Small hashes all share one home.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use super::{Choice, Engine, Key, Settings, Usage};
use crate::store::table::Size;
use crate::sync::pause::frozen_at;
use crate::{ManualClock, Outcome, Policy, WhenFull};

/// Only so that a failure is reported instead of hanging.
const PATIENCE: Duration = Duration::from_secs(60);
const LIMIT: u64 = 3;
const POLICIES: [&str; 3] = ["3/min", "fixed-window 3/min", "sliding-counter 3/min"];
const KEY: u64 = 1;
/// With this `max_keys`, one shard has exactly as many slots.
const SLOTS: u64 = 16;
const OTHERS: Range<u64> = 100..100 + SLOTS;
/// Long enough for any of these policies to recover.
const DAY: Duration = Duration::from_secs(86_400);

fn policy(text: &str) -> Policy {
    text.parse().unwrap()
}

/// A limiter as it is before the race.
#[derive(Clone)]
struct Scene {
    engine: Arc<Engine>,
    clock: ManualClock,
    /// The key that is raced for, as the thread that is not frozen names it.
    key: Key,
    /// The new keys that that thread also brings.
    newcomers: Range<u64>,
    /// Keys that have used 1, and must keep it.
    debtors: Range<u64>,
    /// The slots that must all come back into use.
    slots: u64,
}

impl Scene {
    fn new(text: &str, size: Size, when_full: WhenFull) -> Self {
        let clock = ManualClock::new();
        let settings =
            Settings { when_full, clock: Some(clock.clone().into()), ..Settings::new(size) };
        let engine = Arc::new(Engine::new(policy(text), settings).unwrap());
        let slots = size.max_keys.map_or(SLOTS, |keys| keys as u64);
        Self { engine, clock, key: Key::own(KEY), newcomers: 2..4, debtors: 0..0, slots }
    }

    fn fixed(text: &str) -> Self {
        Self::new(text, Size::new(Some(SLOTS as usize)), WhenFull::Refuse)
    }

    fn charged(self, keys: Range<u64>) -> Self {
        keys.for_each(|key| assert_eq!(self.check(Key::own(key)), 1));
        self
    }

    fn with_debtors(self, debtors: Range<u64>) -> Self {
        Self { debtors: debtors.clone(), ..self.charged(debtors) }
    }

    fn with_known_key(self) -> Self {
        assert_eq!(self.check(self.key), 1);
        self
    }

    fn a_day_later(self) -> Self {
        self.clock.advance(DAY);
        self
    }

    /// What one check charged.
    fn check(&self, key: Key) -> u64 {
        self.engine.check(key, 1).is_allowed().into()
    }

    /// A key under a policy that has been seen, since its first call takes a lock.
    fn under(&self, text: &str) -> Key {
        let key = Key::new(KEY, Choice::Policy(policy(text)));
        self.engine.plan(key);
        key
    }

    fn used(&self, key: Key) -> u64 {
        self.engine.peek_n(key, 0).used()
    }

    /// Brings the newcomers, and asks for more than the key has. Returns what the key got.
    fn call_meanwhile(&self) -> u64 {
        // Two, so that no newcomer can evict it.
        let first = self.check(self.key) + self.check(self.key);
        self.newcomers.clone().for_each(|key| assert_eq!(self.check(Key::own(key)), 1, "{key}"));
        first + (0..=LIMIT).map(|_| self.check(self.key)).sum::<u64>()
    }

    fn assert_nothing_is_lost(&self) {
        assert_eq!(self.used(self.key), LIMIT);
        assert_eq!(self.engine.check(self.key, 1).outcome(), Outcome::Limited);
        self.debtors.clone().for_each(|key| assert_eq!(self.used(Key::own(key)), 1, "{key}"));
    }

    /// A slot that a frozen insert holds is given up after some dozens of refusals.
    fn assert_no_slot_is_pinned(&self) {
        self.clock.advance(DAY);
        for key in (1_000..1_000 + self.slots).map(Key::own) {
            assert!((0..100).any(|_| self.check(key) == 1), "a slot is pinned");
        }
    }
}

/// Runs `work`, and has another thread run `meanwhile` before its atomic step number `step`. `None`
/// if it had fewer steps.
fn interrupted<R, M: Send + 'static>(
    step: usize,
    meanwhile: impl FnOnce() -> M + Send + 'static,
    work: impl FnOnce() -> R,
) -> Option<(R, M)> {
    let (sender, results) = mpsc::channel();
    let wait_for_it = move || {
        let (done, finished) = mpsc::channel();
        thread::spawn(move || done.send(meanwhile()).is_ok());
        let result = finished.recv_timeout(PATIENCE);
        sender.send(result.unwrap_or_else(|error| panic!("at step {step}: {error}"))).unwrap();
    };
    let (result, was_frozen) = frozen_at(step, wait_for_it, work);
    assert!(was_frozen || step > 5, "the steps are not being counted");
    was_frozen.then(|| (result, results.recv().unwrap()))
}

/// Freezes some work at each step in turn, once for a while and once for good. The work returns what
/// it charged to the key, which is at most 1.
fn at_every_step<W: FnOnce(&Scene) -> u64>(prepare: impl Fn() -> (Scene, W)) {
    for step in 0.. {
        let (scene, work) = prepare();
        let (before, other) = (scene.used(scene.key), scene.clone());
        let raced = interrupted(step, move || other.call_meanwhile(), || work(&scene));
        let Some((charged, charged_meanwhile)) = raced else { return };
        assert_eq!(before + charged + charged_meanwhile, LIMIT, "frozen at step {step}");
        scene.assert_nothing_is_lost();

        // All of this is judged while the thread is still frozen, as if it never resumed.
        let (scene, work) = prepare();
        let other = scene.clone();
        let go_on_alone = move || {
            let known = before + other.call_meanwhile();
            assert!((LIMIT - 1..=LIMIT).contains(&known), "{known} were admitted");
            other.assert_nothing_is_lost();
            other.assert_no_slot_is_pinned();
        };
        interrupted(step, go_on_alone, || work(&scene));
    }
}

fn check_own(scene: &Scene) -> u64 {
    scene.check(Key::own(KEY))
}

#[test]
fn a_thread_frozen_in_a_check_or_an_insert_stops_nobody() {
    let starts: [fn(&str) -> Scene; 6] = [
        Scene::fixed,
        // The home line fills while the frozen thread is reading it.
        |text| Scene { newcomers: 2..6, ..Scene::fixed(text) },
        |text| Scene::fixed(text).with_known_key(),
        |text| Scene::fixed(text).charged(OTHERS).a_day_later(),
        |text| Scene::fixed(text).with_debtors(100..110),
        |text| Scene::new(text, Size::new(Some(16)), WhenFull::EvictLeastUsed).charged(OTHERS),
    ];
    for (text, start) in POLICIES.into_iter().flat_map(|text| starts.map(|start| (text, start))) {
        at_every_step(|| (start(text), check_own));
    }
}

/// The first level has eight slots in a shard, so the ninth key starts a move.
#[test]
fn a_thread_frozen_in_a_move_stops_nobody() {
    // The other thread's keys are enough to start the next two moves.
    let growing = |size| Scene { newcomers: 2..30, ..Scene::new("3/min", size, WhenFull::Refuse) };
    for size in [Size::few_keys(), Size::new(None)] {
        at_every_step(|| (growing(size).with_debtors(100..108), check_own));
        at_every_step(|| {
            let scene = growing(size).with_known_key().with_debtors(100..107);
            (scene, |scene: &Scene| 1 - scene.check(Key::own(200)))
        });
    }
}

#[test]
fn a_thread_frozen_in_a_conversion_stops_nobody() {
    for rate in ["3/s", "3/h"] {
        at_every_step(|| {
            let scene = Scene::fixed("3/min").with_known_key();
            let key = scene.under(rate);
            (scene, move |scene: &Scene| scene.check(key))
        });
    }
}

#[test]
fn a_thread_frozen_in_a_change_of_policy_stops_nobody() {
    let change = |to| {
        move |scene: &Scene| {
            scene.engine.change_policy(policy(to), Usage::Carry).unwrap();
            0
        }
    };
    let start = |text| Scene::fixed(text).with_known_key().with_debtors(100..103);
    at_every_step(|| (start("3/min"), change("3/h")));
    at_every_step(|| {
        // Only a higher limit gives a window's count other bits, so the key brings the old one.
        let scene = start("fixed-window 3/min");
        (Scene { key: scene.under("fixed-window 3/min"), ..scene }, change("fixed-window 300/min"))
    });
}

/// Every slot of one line has recovered, and the frozen thread has picked the one that is then taken.
#[test]
fn a_newcomer_that_loses_its_slot_takes_the_next() {
    for step in 0.. {
        let scene = Scene::new("3/min", Size::new(Some(8)), WhenFull::Refuse);
        let scene = scene.charged(100..104).a_day_later().with_debtors(104..108);
        let other = scene.clone();
        // Unlike a check, this call makes no second attempt.
        let take = || scene.engine.take_up_to(scene.key, 1);
        let raced = interrupted(step, move || other.check(Key::own(2)), take);
        let Some(admitted) = raced else { return };
        assert_eq!(admitted, (1, 1), "frozen at step {step}");
    }
}

#[cfg(feature = "tiers")]
mod tiers {
    use super::*;
    use crate::limiter::hasher::Purpose;
    use crate::{TieredLimiter, Tiers};

    fn tiered() -> (Scene, TieredLimiter<u64>) {
        let (clock, mut tiers) = (ManualClock::new(), Tiers::new("free", policy("3/h")));
        tiers.set_tier("pro", policy("3/min"));
        let limiter = TieredLimiter::builder(tiers).clock(clock.clone()).build().unwrap();
        let (engine, key) = (limiter.state.engine.clone(), key_in(&limiter, None));
        (Scene { engine, clock, key, newcomers: 0..0, debtors: 0..0, slots: 0 }, limiter)
    }

    fn key_in(limiter: &TieredLimiter<u64>, tier: Option<&str>) -> Key {
        let named = tier.map(|name| limiter.state.hash_of_name(name));
        limiter.state.key(KEY, true, named, Purpose::Store)
    }

    #[test]
    fn a_thread_frozen_in_a_call_in_another_tier_stops_nobody() {
        let starts: [fn(Scene) -> Scene; 3] =
            [|scene| scene, Scene::with_known_key, |scene| scene.with_known_key().a_day_later()];
        for start in starts {
            at_every_step(|| {
                let (scene, limiter) = tiered();
                (start(scene), move |scene: &Scene| scene.check(key_in(&limiter, Some("pro"))))
            });
        }
    }

    #[test]
    fn a_thread_frozen_in_a_change_of_tiers_stops_nobody() {
        let edits: [fn(&mut Tiers<u64>); 3] = [
            |tiers| _ = tiers.assign(KEY, "pro"),
            |tiers| _ = tiers.assign_policy(KEY, policy("3/s")),
            |tiers| _ = tiers.set_tier_policy("pro", policy("3/s")).set_default("pro"),
        ];
        for edit in edits {
            at_every_step(|| {
                let (scene, limiter) = tiered();
                let update = move |_: &Scene| limiter.update_tiers(edit).map(|()| 0).unwrap();
                (scene.with_known_key(), update)
            });
        }
    }
}
