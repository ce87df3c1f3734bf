//! An in-flight limit, whose keys take turns in four slots.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use dripgate_loom::{InFlight, Outcome, Permit, PermitWait, racing, search};

use crate::race::spawn;
use crate::world::{KEY, OTHER, placed};

/// Runs `model` on a new limit in every execution.
fn explore(limit: u64, model: fn(InFlight<u64>)) {
    search((2, Some(2)), move || model(InFlight::builder(limit).max_keys(2).build().unwrap()));
}

/// Runs `other` on a second thread while this one runs `own`.
fn race<A: Send + 'static, B>(
    limit: &InFlight<u64>,
    other: impl FnOnce(InFlight<u64>) -> A + Send + 'static,
    own: impl FnOnce() -> B,
) -> (A, B) {
    let limit = limit.clone();
    racing(|| {
        let (thread, own) = (spawn(|| other(limit)), own());
        (thread.join().unwrap(), own)
    })
}

/// std's atomic, which loom does not see, so that it orders nothing.
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Waiter {
    wait: PermitWait,
    woken: Arc<Woken>,
    permit: Option<Permit>,
}

impl Waiter {
    fn start(limit: &InFlight<u64>) -> Self {
        let woken = Arc::new(Woken(true.into()));
        let mut waiter = Self { wait: limit.wait(&KEY, 1), woken, permit: None };
        waiter.has_entered();
        waiter
    }

    /// Polls it only if it has been woken.
    fn has_entered(&mut self) -> bool {
        if self.woken.0.swap(false, Ordering::Relaxed) {
            self.permit = self.wait.poll_once(&Waker::from(self.woken.clone())).map(Result::unwrap);
        }
        self.permit.is_some()
    }
}

#[test]
fn two_first_calls_share_one_permit() {
    explore(1, |limit| {
        let (one, other) = race(&limit, |limit| limit.try_enter(&KEY), || limit.try_enter(&KEY));
        assert_ne!(one.is_ok(), other.is_ok());
        drop((one, other));
        assert_eq!(limit.in_flight(&KEY), 0);
    });
}

#[test]
fn a_key_comes_back_as_its_slot_is_reused() {
    explore(1, |limit| {
        let _held = [101, 102, 103].map(|key| limit.try_enter(&key).unwrap());
        let permit = limit.try_enter(&KEY).unwrap();
        let come_back = || {
            drop(permit);
            limit.try_enter(&KEY)
        };
        let (other, key) = race(&limit, |limit| limit.try_enter(&OTHER), come_back);
        assert_ne!(key.is_ok(), other.is_ok());
        let counts = [KEY, OTHER].map(|key| limit.in_flight(&key));
        assert_eq!(counts, [key.is_ok(), other.is_ok()].map(u64::from));
    });
}

#[test]
fn a_permit_is_dropped_as_a_waiter_joins() {
    explore(1, |limit| {
        let permit = limit.try_enter(&KEY).unwrap();
        let ((), mut waiter) = race(&limit, |_| drop(permit), || Waiter::start(&limit));
        assert!(waiter.has_entered());
        drop(waiter);
        assert!(limit.try_enter(&KEY).is_ok());
    });
}

#[test]
fn a_newcomer_races_a_waiter_for_a_freed_permit() {
    explore(1, |limit| {
        let (permit, mut waiter) = (limit.try_enter(&KEY).unwrap(), Waiter::start(&limit));
        let ((), newcomer) = race(&limit, |_| drop(permit), || limit.try_enter(&KEY));
        assert!(newcomer.is_err() && waiter.has_entered());
    });
}

#[test]
fn a_waiter_gives_up_as_it_is_handed_a_permit() {
    explore(1, |limit| {
        let permit = limit.try_enter(&KEY).unwrap();
        let (first, mut second) = (Waiter::start(&limit), Waiter::start(&limit));
        race(&limit, |_| drop(permit), || drop(first));
        assert!(second.has_entered());
        assert_eq!(limit.in_flight(&KEY), 1);
    });
}

#[test]
fn the_limit_rises_as_a_waiter_joins() {
    explore(1, |limit| {
        let _permit = limit.try_enter(&KEY).unwrap();
        let ((), mut waiter) = race(&limit, |limit| limit.set_limit(2), || Waiter::start(&limit));
        assert!(waiter.has_entered());
    });
}

/// The key has 1 of 2, then 0 of 2, then 0 of 1: there is room throughout.
#[test]
fn the_limit_falls_after_a_call_has_left() {
    explore(2, |limit| {
        // Past its home bucket, the key gets no second attempt.
        let [_zero, _other, permit] =
            [0, OTHER, KEY].map(|it| limit.try_enter(&placed(it)).unwrap());
        let lower = |limit: InFlight<u64>| {
            drop(permit);
            limit.set_limit(1);
        };
        assert!(race(&limit, lower, || limit.try_enter(&placed(KEY))).1.is_ok());
    });
}

/// The key has 0 of 2, then 0 of 1, then 1 of 1: a second call must come before the first.
#[test]
fn the_limit_falls_before_a_call_enters() {
    explore(2, |limit| {
        drop(limit.try_enter(&KEY));
        let lower = |limit: InFlight<u64>| {
            limit.set_limit(1);
            limit.try_enter(&KEY)
        };
        let (one, other) = race(&limit, lower, || limit.try_enter(&KEY));
        let refusals = [one.err(), other.err()].into_iter().flatten();
        assert_eq!(refusals.map(|it| it.outcome()).collect::<Vec<_>>(), [Outcome::Limited]);
    });
}

#[test]
fn calls_enter_and_leave_during_a_move() {
    search((2, Some(1)), || {
        let limit = InFlight::builder(2).build().unwrap();
        let enter = |limit: &InFlight<u64>, key| limit.try_enter(&placed(key)).unwrap();
        let (permit, _other) = (enter(&limit, KEY), enter(&limit, 5));
        let come_and_go = || {
            let second = enter(&limit, KEY);
            drop(permit);
            second
        };
        let _permits = race(&limit, move |limit| enter(&limit, OTHER), come_and_go);
        assert_eq!([KEY, OTHER, 5].map(|key| limit.in_flight(&placed(key))), [1; 3]);
    });
}

/// If key 4's copy fell to zero before its bucket was marked, key 10 would take that slot, and the
/// bucket's next mover would bring the old count back for good.
#[test]
fn a_call_leaves_while_its_bucket_is_half_moved() {
    search((2, None), || {
        let limit = InFlight::builder(1).build().unwrap();
        let enter = |limit: &InFlight<u64>, key| limit.try_enter(&placed(key)).unwrap();
        let [_two, four, _three, _five] = [2, 4, 3, 5].map(|key| enter(&limit, key));
        let leave = || {
            drop(four);
            (enter(&limit, 10), limit.in_flight(&placed(4)))
        };
        let (_six, (_ten, left_behind)) = race(&limit, move |limit| enter(&limit, 6), leave);
        assert_eq!((left_behind, limit.in_flight(&placed(4))), (0, 0));
    });
}
