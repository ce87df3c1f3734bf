//! For the loom models: loom's atomics, and two ways to keep a search of long calls within reach.
//!
//! A load that may return any older value multiplies the executions, so a race is first searched for
//! its interleavings alone, with stale values hidden. And only the atomics that some execution writes
//! during the race are steps at all: nothing can depend on when the others are read.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::{Arc, atomic as plain};

use loom::sync::atomic::{self, Ordering};

// std's, which all threads of one model share.
thread_local! {
    static IS_HIDING: Cell<bool> = const { Cell::new(false) };
    /// What each step touches while stale values are hidden. There is one only during a race.
    static TURN: RefCell<Option<Rc<atomic::AtomicU64>>> = const { RefCell::new(None) };
    /// The atomics that this execution has made.
    static MADE: Cell<usize> = const { Cell::new(0) };
    /// The numbers of those that some execution writes during the race.
    static SHARED: RefCell<BTreeSet<usize>> = const { RefCell::new(BTreeSet::new()) };
    /// Whether this execution has written another, so that the search must start again.
    static IS_VOID: Cell<bool> = const { Cell::new(false) };
    static PAIRS: RefCell<Vec<[u64; 2]>> = const { RefCell::new(Vec::new()) };
}

/// Runs `execution` in every way that loom allows: with stale values hidden, and then with them
/// shown if that has a bound on its preemptions. Its threads must run within [`racing`].
pub fn search(
    (hidden, shown): (usize, Option<usize>),
    execution: impl Fn() + Send + Sync + 'static,
) {
    let execution = Arc::new(execution);
    // For a deeper search.
    let deeper = std::env::var("LOOM_MAX_PREEMPTIONS").ok().and_then(|it| it.parse().ok());
    SHARED.take();
    // A shallow search finds most writes, and starts again at less cost.
    let searches = [(true, Some(1)), (true, deeper.or(Some(hidden))), (false, shown)];
    for (is_hiding, preemptions) in searches.into_iter().filter(|(_, bound)| bound.is_some()) {
        IS_HIDING.set(is_hiding);
        let mut model = loom::model::Builder::new();
        model.preemption_bound = if is_hiding { preemptions } else { deeper.or(preemptions) };
        model.max_branches = 20_000;
        while let Err(panic) = search_once(&model, execution.clone()) {
            if !IS_VOID.get() {
                panic::resume_unwind(panic);
            }
        }
    }
}

fn search_once(
    model: &loom::model::Builder,
    execution: Arc<impl Fn() + Send + Sync + 'static>,
) -> std::thread::Result<()> {
    let execute = move || {
        IS_VOID.set(false);
        TURN.take();
        MADE.set(0);
        PAIRS.set(vec![[0; 2]]);
        execution();
        if IS_VOID.get() {
            panic::resume_unwind(Box::new(()));
        }
    };
    panic::catch_unwind(AssertUnwindSafe(|| model.check(execute)))
}

/// Runs `race`, which starts threads and joins them.
pub fn racing<R>(race: impl FnOnce() -> R) -> R {
    TURN.set(Some(Rc::default()));
    let result = race();
    TURN.take();
    result
}

fn is_racing() -> bool {
    TURN.with_borrow(Option::is_some)
}

/// Lets another thread go first. All steps touch one atomic, so loom prunes none of the orders
/// within its bound.
fn step() {
    if let Some(turn) = TURN.with_borrow(Clone::clone) {
        turn.fetch_add(1, Ordering::SeqCst);
    }
}

#[derive(Debug)]
pub(crate) enum AtomicU64 {
    /// A shared one, while stale values are shown.
    Weak(atomic::AtomicU64),
    /// A shared one, while they are hidden.
    Shared(plain::AtomicU64),
    /// With its number.
    Unshared(plain::AtomicU64, usize),
}

impl Default for AtomicU64 {
    fn default() -> Self {
        Self::new(0)
    }
}

macro_rules! access {
    ($atomic:ident.$name:ident($($argument:expr),*), writes: $writes:literal) => {
        match $atomic {
            Self::Weak(weak) => weak.$name($($argument),*),
            Self::Shared(plain) => {
                step();
                plain.$name($($argument),*)
            }
            Self::Unshared(plain, number) => {
                if $writes && is_racing() {
                    SHARED.with_borrow_mut(|shared| shared.insert(*number));
                    IS_VOID.set(true);
                }
                plain.$name($($argument),*)
            }
        }
    };
}

macro_rules! read_modify_writes {
    ($($name:ident),*) => {$(
        pub(crate) fn $name(&self, value: u64, order: Ordering) -> u64 {
            access!(self.$name(value, order), writes: true)
        }
    )*};
}

impl AtomicU64 {
    pub(crate) fn new(value: u64) -> Self {
        let number = MADE.replace(MADE.get() + 1);
        if !is_racing() && !SHARED.with_borrow(|shared| shared.contains(&number)) {
            Self::Unshared(value.into(), number)
        } else if IS_HIDING.get() {
            Self::Shared(value.into())
        } else {
            Self::Weak(atomic::AtomicU64::new(value))
        }
    }

    pub(crate) fn load(&self, order: Ordering) -> u64 {
        access!(self.load(order), writes: false)
    }

    pub(crate) fn store(&self, value: u64, order: Ordering) {
        access!(self.store(value, order), writes: true);
    }

    pub(crate) fn compare_exchange(
        &self,
        current: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        access!(self.compare_exchange(current, new, success, failure), writes: true)
    }

    read_modify_writes!(fetch_add, fetch_sub, fetch_or, fetch_max);
}

pub(crate) struct AtomicPtr<T>(AtomicU64, PhantomData<plain::AtomicPtr<T>>);

impl<T> Default for AtomicPtr<T> {
    fn default() -> Self {
        Self(AtomicU64::new(0), PhantomData)
    }
}

impl<T> AtomicPtr<T> {
    pub(crate) fn load(&self, order: Ordering) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0.load(order) as usize)
    }

    pub(crate) fn store(&self, pointer: *mut T, order: Ordering) {
        self.0.store(pointer.expose_provenance() as u64, order);
    }
}

/// loom has no atomic of 16 bytes, so one word holds the pair's place in a list of those seen.
/// Equal pairs have one place, so a compare-and-swap succeeds exactly when the real one would.
#[derive(Default)]
pub(crate) struct AtomicPair(AtomicU64);

fn pair_at(place: u64) -> [u64; 2] {
    PAIRS.with_borrow(|pairs| pairs[place as usize])
}

fn place_of(pair: [u64; 2]) -> u64 {
    PAIRS.with_borrow_mut(|pairs| {
        pairs.iter().position(|known| *known == pair).unwrap_or_else(|| {
            pairs.push(pair);
            pairs.len() - 1
        })
    }) as u64
}

impl AtomicPair {
    pub(crate) fn load_half(&self, half: usize, order: Ordering) -> u64 {
        pair_at(self.0.load(order))[half]
    }

    pub(crate) fn load(&self) -> [u64; 2] {
        pair_at(self.0.load(Ordering::Acquire))
    }

    pub(crate) fn compare_exchange(&self, current: [u64; 2], new: [u64; 2]) -> bool {
        let (current, new) = (place_of(current), place_of(new));
        self.0.compare_exchange(current, new, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }

    pub(crate) fn set_bits(&self, bits: u64) {
        // A read-modify-write, so that it starts from the latest pair and seldom repeats.
        let latest = || pair_at(self.0.fetch_add(0, Ordering::SeqCst));
        let mut seen = latest();
        while !self.compare_exchange(seen, [seen[0] | bits, seen[1]]) {
            seen = latest();
        }
    }
}
