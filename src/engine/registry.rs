//! What each id in a slot stands for, and the ids of policies that come with a call.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use super::plan::{NO_ID, Plan, PlanCell, mix, salt_of_shape};
use super::shortcuts::Shortcuts;
use crate::algorithm::Params;
use crate::clock::Clock;
use crate::policy::{Algorithm, Policy};
use crate::store::table::{Entry, IDS, Id, Size, Table};
use crate::store::{NO_TIER, Owner};
use crate::sync::{Mutex, Segments, unpoisoned};

/// Models and fuzzers soon run out of ids, and reuse them at once.
const IS_SMALL: bool = cfg!(any(dripgate_loom, fuzzing));
/// Policies that come with a call keep their ids for good, so they leave the rest to live plans.
const PERMANENT_IDS_END: Id = if IS_SMALL { NO_ID + 5 } else { IDS.end - 512 };
/// A freed id waits behind this many others. A stalled call can mistake a slot's id only if it
/// sleeps through as many changes of policy, and then finds the very same 63 bits of state.
const QUARANTINED_IDS: usize = if IS_SMALL { 0 } else { 256 };
/// A plan without an id is made anew for each call, and its states must reach back this far.
const YEAR: u64 = 366 * 86_400 * 1_000_000_000;

/// What a plan's id is to stand for.
#[derive(Clone, Copy)]
pub(crate) struct PlanSettings {
    pub policy: Policy,
    pub owner: Owner,
    /// Mixed into the salt, if the owner's counts are separate.
    pub namespace: u64,
    pub pool: u32,
    pub block_when_limited: u64,
}

impl PlanSettings {
    /// A plan that counts from `start`, and has no id yet.
    pub(super) fn plan(self, start: u64, clock: &Clock) -> Plan {
        let Self { policy, owner, namespace, pool, block_when_limited } = self;
        let (params, salt) =
            (Params::new(&policy, start, clock.unix_offset()), salt_of_shape(&policy));
        let (id, salt) = (NO_ID, salt ^ namespace);
        Plan {
            policy,
            params,
            id,
            salt,
            owner,
            pool,
            block_when_limited,
            is_live: false,
            version: 0,
        }
    }
}

/// Equal for plans whose states mean the same: a burst is not in it, and a window's count only by
/// the bits that it needs.
#[inline(always)]
pub(super) fn layout_of(policy: &Policy, owner: Owner) -> [u64; 4] {
    let [code, count, period, _] = policy.to_words();
    let (code, rate) = match policy.algorithm() {
        algorithm if algorithm.is_bucket() => (0, count),
        Algorithm::CalendarWindow | Algorithm::SlidingLog => (code, 0),
        _ => (code, count.leading_zeros().into()),
    };
    let Owner { tier, is_separate, evicts } = owner;
    [code, rate, period, u64::from(tier) << 2 | u64::from(is_separate) << 1 | u64::from(evicts)]
}

#[inline]
fn index_key([code, rate, period, owner]: [u64; 4]) -> u64 {
    mix(mix(code << 40 ^ owner, rate), period)
}

struct Ids {
    next: Id,
    free: VecDeque<Id>,
}

pub(super) struct Registry {
    records: Segments<PlanCell>,
    /// From a layout's hash to its permanent id.
    index: OnceBox<Table>,
    pub shortcuts: Shortcuts,
    /// The first shape that has had a plan, and a table of the others. Each is a salt, and whether
    /// it is a log's.
    first_shape: (u64, bool),
    other_shapes: OnceBox<Table>,
    /// Taken for a policy that has not been seen, and at a change.
    ids: Mutex<Ids>,
    is_out_of_ids: AtomicBool,
    /// In a shared file, it has the ids and the records.
    #[cfg(feature = "shared")]
    pub shared: Option<super::shared::SharedPlans>,
}

fn small_table(table: &OnceBox<Table>) -> Option<&Table> {
    table.get_or_try_init(|| Table::new(Size::few_keys()).map(Box::new)).ok()
}

impl Registry {
    pub(super) fn new(first: &Plan) -> Self {
        let registry = Self {
            records: Segments::default(),
            index: OnceBox::new(),
            shortcuts: Shortcuts::new(Owner { tier: NO_TIER, ..first.owner }),
            first_shape: (first.salt, first.is_log()),
            other_shapes: OnceBox::new(),
            ids: Mutex::new(Ids { next: NO_ID + 1, free: VecDeque::new() }),
            is_out_of_ids: AtomicBool::new(false),
            #[cfg(feature = "shared")]
            shared: None,
        };
        if cfg!(dripgate_loom) {
            // loom does not see a `OnceBox`, so it would take these for data races later.
            (0..8).for_each(|index| _ = registry.records.get_or_allocate(index));
            _ = (small_table(&registry.index), small_table(&registry.other_shapes));
        }
        registry
    }

    /// To be believed only while the engine's version stays the same (P1).
    #[inline(always)]
    pub(super) fn record(&self, id: Id) -> Option<&PlanCell> {
        let record = self.records.get(u32::from(id.checked_sub(NO_ID + 1)?));
        #[cfg(feature = "shared")]
        let record = record.or_else(|| self.shared.as_ref()?.record(id));
        record
    }

    /// The record of a policy that has been seen under this owner. It never changes.
    #[inline(always)]
    pub(super) fn find(&self, policy: &Policy, owner: Owner) -> Option<&PlanCell> {
        let layout = layout_of(policy, owner);
        let id = self.index.get()?.permanent_number(index_key(layout))?;
        let record = self.record(id as Id)?;
        let found = layout_of(&record.policy(), record.owner());
        (0..4).all(|word| found[word] == layout[word]).then_some(record)
    }

    /// A plan whose id is never given up, or that has none if they have run out.
    pub(super) fn permanent(&self, settings: PlanSettings, clock: &Clock) -> Plan {
        let PlanSettings { policy, owner, pool, block_when_limited, .. } = settings;
        let found = || {
            let plan = self.find(&policy, owner)?.load(0);
            Some(Plan {
                policy,
                params: plan.params.limited_by(&policy),
                pool,
                block_when_limited,
                ..plan
            })
        };
        found().unwrap_or_else(|| {
            // Relaxed: a stale `false` only costs the lock.
            if self.is_out_of_ids.load(Relaxed) {
                return self.without_id(settings, clock);
            }
            let mut ids = unpoisoned(self.ids.lock());
            let plan = found().unwrap_or_else(|| self.add_permanent(&mut ids, settings, clock));
            self.find(&policy, owner).inspect(|record| self.shortcuts.offer(record));
            plan
        })
    }

    fn without_id(&self, settings: PlanSettings, clock: &Clock) -> Plan {
        self.register(settings.plan(clock.now().saturating_sub(YEAR), clock))
    }

    fn add_permanent(&self, ids: &mut Ids, settings: PlanSettings, clock: &Clock) -> Plan {
        let key = index_key(layout_of(&settings.policy, settings.owner));
        #[cfg(feature = "shared")]
        if let Some(shared) = &self.shared {
            let plan = shared.plan_or_refusal(settings, false, clock);
            if let Some(index) = small_table(&self.index).filter(|_| plan.id != NO_ID) {
                index.put_number(key, plan.id.into());
            }
            return plan;
        }
        let has_room = |index: &&Table| ids.next < PERMANENT_IDS_END && index.get(key).is_none();
        let Some(index) = small_table(&self.index).filter(has_room) else {
            // Relaxed: see `permanent`.
            self.is_out_of_ids.store(ids.next >= PERMANENT_IDS_END, Relaxed);
            return self.without_id(settings, clock);
        };
        let plan = self.register(Plan { id: ids.next, ..settings.plan(clock.now(), clock) });
        ids.next += 1;
        index.put_number(key, plan.id.into());
        plan
    }

    /// Gives a live plan an id, which it must [give back](Self::free).
    /// In a shared file it gets a permanent one, and its words are converted by their next calls.
    pub(super) fn add_live(&self, _settings: PlanSettings, plan: Plan, _clock: &Clock) -> Plan {
        #[cfg(feature = "shared")]
        if let Some(shared) = &self.shared {
            return shared.plan_or_refusal(_settings, true, _clock);
        }
        let mut ids = unpoisoned(self.ids.lock());
        let id = if !plan.params.algorithm.fits_a_word() {
            NO_ID
        } else if ids.free.len() > QUARANTINED_IDS || ids.next == IDS.end {
            ids.free.pop_front().unwrap_or(NO_ID)
        } else {
            ids.next += 1;
            ids.next - 1
        };
        self.register(Plan { id, is_live: true, ..plan })
    }

    /// For ids that no slot has, and that no call under way can write (P3).
    pub(super) fn free(&self, freed: impl Iterator<Item = Id>) {
        unpoisoned(self.ids.lock()).free.extend(freed);
    }

    fn register(&self, plan: Plan) -> Plan {
        let index = plan.id.checked_sub(NO_ID + 1);
        if let Some(record) = index.and_then(|index| self.records.get_or_allocate(index.into())) {
            record.store(&plan);
        }
        if plan.salt != self.first_shape.0
            && !plan.params.algorithm.stores_nothing()
            && let Some(shapes) = small_table(&self.other_shapes)
        {
            shapes.put_number(plan.salt, plan.is_log().into());
        }
        plan
    }

    /// The salt of every shape that can have counts, and whether they are logs.
    pub(super) fn shapes(&self) -> impl Iterator<Item = (u64, bool)> {
        let others = self.other_shapes.get().into_iter().flat_map(Table::entries);
        let shapes =
            others.map(|(salt, Entry { word, .. })| (salt, word == 1)).chain([self.first_shape]);
        #[cfg(feature = "shared")]
        let shapes = shapes
            .filter(|_| self.shared.is_none())
            .chain(self.shared.iter().flat_map(|it| it.shapes()).map(|salt| (salt, false)));
        shapes
    }

    pub(super) fn bytes(&self) -> usize {
        let tables = [&self.index, &self.other_shapes].into_iter().filter_map(OnceBox::get);
        self.records.bytes() + self.shortcuts.bytes() + tables.map(Table::bytes).sum::<usize>()
    }
}
