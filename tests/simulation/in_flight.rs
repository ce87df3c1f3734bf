//! A script's clients under an in-flight limit, beside a plain count and queue for each key. The
//! limit is the policy's burst, and a cost is a weight.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};

use dripgate::{InFlight, ManualClock, Permit, PermitWait};

use super::script::{KEYS, Op, Script, Step};
use super::world::{Woken, ticks};

const MAX_WAITERS: usize = 6;
/// The ticks for which a client that has waited stays.
const STAY: u64 = 3;

struct Waiter {
    wait: PermitWait,
    woken: Arc<Woken>,
    weight: u64,
    /// The ticks at which it fails, and at which it is dropped.
    deadline: u64,
    until: u64,
}

impl Waiter {
    fn poll(&mut self) -> Poll<Option<Permit>> {
        let waker = Waker::from(self.woken.clone());
        Pin::new(&mut self.wait).poll(&mut Context::from_waker(&waker)).map(Result::ok)
    }
}

struct Holder {
    _permit: Permit,
    weight: u64,
    until: u64,
}

#[derive(Default)]
struct Key {
    holders: Vec<Holder>,
    /// In order of arrival.
    waiters: Vec<Waiter>,
}

impl Key {
    fn in_flight(&self) -> u64 {
        self.holders.iter().map(|holder| holder.weight).sum()
    }

    fn start(&mut self, limiter: &InFlight<u64>, Step { tick, key, cost: weight, op }: Step) {
        let fits = self.waiters.is_empty() && self.in_flight() + weight <= limiter.limit();
        let (permit, stay) = match op {
            Op::Wait { timeout, within, .. } => {
                let wait = limiter.wait(&key, weight);
                let mut waiter = Waiter {
                    wait: if let Some(span) = within { wait.within(ticks(span)) } else { wait },
                    woken: Arc::new(Woken(false.into())),
                    weight,
                    deadline: within.map_or(u64::MAX, |span| tick + span),
                    until: tick + timeout,
                };
                let has_room = self.waiters.len() < MAX_WAITERS;
                let queues = !fits && has_room && weight <= limiter.limit() && within != Some(0);
                let polled = waiter.poll();
                assert_eq!(polled.is_pending(), queues, "queue: {op:?} at tick {tick}");
                let Poll::Ready(permit) = polled else { return self.waiters.push(waiter) };
                (permit, STAY)
            }
            Op::Acquire { hold, .. } => (limiter.try_enter_n(&key, weight).ok(), hold),
            _ => (limiter.try_enter_n(&key, weight).ok(), 0),
        };
        assert_eq!(permit.is_some(), fits, "bound or waste: {op:?} at tick {tick}");
        self.holders.extend(permit.map(|_permit| Holder { _permit, weight, until: tick + stay }));
    }

    /// Polls each waiter that has been woken, which must be exactly those whose waits are over.
    fn serve(&mut self, limit: u64, tick: u64) {
        for mut waiter in std::mem::take(&mut self.waiters) {
            let weight = waiter.weight;
            let enters = self.waiters.is_empty() && self.in_flight() + weight <= limit;
            let ends = enters || weight > limit || waiter.deadline <= tick;
            assert_eq!(waiter.woken.0.swap(false, Ordering::Relaxed), ends, "wake: at tick {tick}");
            if !ends {
                self.waiters.push(waiter);
                continue;
            }
            let Poll::Ready(permit) = waiter.poll() else { panic!("work: a poll for nothing") };
            assert_eq!(permit.is_some(), enters, "order: at tick {tick}");
            let until = tick + STAY;
            self.holders.extend(permit.map(|_permit| Holder { _permit, weight, until }));
        }
    }

    /// Lets the clients whose time is up leave, one at a time.
    fn settle_down(&mut self, limit: u64, tick: u64) {
        loop {
            self.serve(limit, tick);
            if let Some(index) = self.holders.iter().position(|holder| holder.until <= tick) {
                self.holders.remove(index);
            } else if let Some(index) = self.waiters.iter().position(|it| it.until <= tick) {
                self.waiters.remove(index);
            } else {
                return;
            }
        }
    }
}

/// Panics at the first answer, count or wake-up that the plain count and queue would not give.
pub fn simulate(script: &Script) {
    let clock = ManualClock::new();
    let builder = InFlight::builder(script.policy.burst()).max_keys(4).max_waiters(MAX_WAITERS);
    let limiter = builder.clock(clock.clone()).build().unwrap();
    let mut keys: Vec<_> = (0..KEYS).map(|_| Key::default()).collect();
    let (mut steps, mut tick) = (script.steps.iter().peekable(), 0);
    while steps.peek().is_some() || limiter.stats().keys_in_debt > 0 {
        match steps.next_if(|step| step.tick == tick) {
            Some(Step { op: Op::SetPolicy(policy), .. }) => limiter.set_limit(policy.burst()),
            Some(step) => keys[step.key as usize].start(&limiter, *step),
            None => {
                tick += 1;
                clock.set(ticks(tick));
            }
        }
        for (id, key) in (0..).zip(&mut keys) {
            key.settle_down(limiter.limit(), tick);
            assert_eq!(limiter.in_flight(&id), key.in_flight(), "count: at tick {tick}");
        }
        assert!(tick < 10_000, "a key is never left idle");
    }
}
