//! Runs calls on several threads in every way that loom allows, and judges the answers.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dripgate_loom::{WhenFull, racing, search};
use loom::thread::JoinHandle;

use crate::world::{Answer, Call, Setup, World};

/// The answers of each thread in turn, and then those of the calls afterwards.
type Answers = Vec<Answer>;

#[derive(Clone)]
pub struct Race {
    setup: Setup,
    is_crowded: bool,
    before: Vec<Call>,
    threads: Vec<Vec<Call>>,
    after: Vec<Call>,
    /// The preemptions to search with stale values hidden, and with them shown.
    bounds: (usize, Option<usize>),
}

impl Race {
    pub fn under(policy: &'static str) -> Self {
        Self {
            setup: Setup { policy, max_keys: Some(2), ..Setup::default() },
            is_crowded: false,
            before: Vec::new(),
            threads: Vec::new(),
            after: Vec::new(),
            bounds: (2, Some(2)),
        }
    }

    /// The policy is that of the default tier, and these are the other tiers.
    pub fn with_tiers(self, tiers: &'static [(&'static str, &'static str)]) -> Self {
        Self { setup: Setup { tiers: Some(tiers), ..self.setup }, ..self }
    }

    /// Starts with a table of two slots, which can double twice, and charges each of `keys` 1.
    pub fn growing_from(self, keys: &[u64]) -> Self {
        let checks: Vec<_> = keys.iter().map(|key| Call::Check(*key, 1)).collect();
        Self { setup: Setup { max_keys: None, ..self.setup }, ..self }.before(&checks)
    }

    /// Fills all slots but one with long debts, so that keys must take turns in the last. A call
    /// may then find that one busy, and be refused for lack of room.
    pub fn with_one_slot(self, when_full: WhenFull) -> Self {
        let debtors = [16, 17, 20, 22].map(|key| Call::Charge(key, 1_000));
        Self { setup: Setup { when_full, ..self.setup }, is_crowded: true, ..self }
            .before(&debtors)
            .before(&[Call::Reset(17)])
    }

    pub fn blocking_when_limited(self, seconds: u64) -> Self {
        Self { setup: Setup { penalty: Duration::from_secs(seconds), ..self.setup }, ..self }
    }

    pub fn before(mut self, calls: &[Call]) -> Self {
        self.before.extend(calls);
        self
    }

    pub fn thread(mut self, calls: &[Call]) -> Self {
        self.threads.push(calls.into());
        self
    }

    pub fn after(mut self, calls: &[Call]) -> Self {
        self.after.extend(calls);
        self
    }

    /// Bounds the preemptions of the search with stale values, or leaves that search out.
    pub fn with_stale_values(self, preemptions: Option<usize>) -> Self {
        Self { bounds: (self.bounds.0, preemptions), ..self }
    }

    /// Bounds the preemptions of the search without stale values.
    pub fn preemptions(self, preemptions: usize) -> Self {
        Self { bounds: (preemptions, self.bounds.1), ..self }
    }

    /// The promise itself: whatever the threads do, some one-at-a-time order of their calls gives
    /// the same answers. It cannot show a fault that one thread has too.
    pub fn must_be_serializable(self) {
        let serial = self.serial_answers();
        self.holds(move |answers, _| {
            assert!(serial.contains(answers), "{answers:?} is none of {serial:?}");
        });
    }

    /// Gives `judge` the answers and the world of every execution.
    pub fn holds(self, judge: impl Fn(&[Answer], &World) + Send + Sync + 'static) {
        search(self.bounds, move || {
            let world = Arc::new(self.world());
            let run = |calls: &[Call], world: &World| -> Answers {
                calls.iter().map(|call| world.answer(*call)).collect()
            };
            let start = |calls: &Vec<Call>| {
                let (calls, world) = (calls.clone(), world.clone());
                spawn(move || run(&calls, &world))
            };
            let mut answers: Answers = racing(|| {
                let threads: Vec<_> = self.threads.iter().map(start).collect();
                threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
            });
            answers.extend(run(&self.after, &world));
            judge(&answers, &world);
        });
    }

    /// Every execution gives these answers.
    pub fn must_give(self, expected: &[Answer]) {
        let expected = expected.to_vec();
        self.holds(move |answers, _| assert_eq!(answers, expected));
    }

    fn world(&self) -> World {
        let world = World::new(self.setup);
        for call in &self.before {
            assert!(matches!(world.answer(*call), Answer::Done | Answer::Admitted), "{call:?}");
        }
        world
    }

    fn serial_answers(&self) -> HashSet<Answers> {
        let found = Arc::new(Mutex::new(HashSet::new()));
        let lengths: Vec<_> = self.threads.iter().map(Vec::len).collect();
        for order in interleavings(&lengths) {
            let ways_to_be_refused = if self.is_crowded { 1 << order.len() } else { 1 };
            for refused in 0..ways_to_be_refused {
                let (race, order, found) = (self.clone(), order.clone(), found.clone());
                search((0, None), move || {
                    let answers = race.one_at_a_time(&order, refused);
                    found.lock().unwrap().insert(answers);
                });
            }
        }
        std::mem::take(&mut found.lock().unwrap())
    }

    /// `order` names the thread of each step. A check whose bit is set in `refused` finds no room.
    fn one_at_a_time(&self, order: &[usize], refused: u32) -> Answers {
        let world = self.world();
        let mut answers = vec![Vec::new(); self.threads.len()];
        for (step, &thread) in order.iter().enumerate() {
            let answer = match self.threads[thread][answers[thread].len()] {
                Call::Check(..) if refused >> step & 1 == 1 => Answer::TableFull,
                call => world.answer(call),
            };
            answers[thread].push(answer);
        }
        let after = self.after.iter().map(|call| world.answer(*call));
        answers.concat().into_iter().chain(after).collect()
    }
}

/// Starts a thread of a model.
pub fn spawn<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> JoinHandle<R> {
    /// In words. A call under an account's lock needs more than loom gives.
    const STACK: usize = 0x4000;
    loom::thread::Builder::new().stack_size(STACK).spawn(work).unwrap()
}

/// Every order of the threads' steps that keeps each thread's own.
fn interleavings(steps_left: &[usize]) -> Vec<Vec<usize>> {
    let mut orders = Vec::new();
    for thread in (0..steps_left.len()).filter(|thread| steps_left[*thread] > 0) {
        let mut rest = steps_left.to_vec();
        rest[thread] -= 1;
        orders.extend(interleavings(&rest).into_iter().map(|tail| [vec![thread], tail].concat()));
    }
    if orders.is_empty() { vec![Vec::new()] } else { orders }
}
