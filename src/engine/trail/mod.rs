//! Usage that follows a key from one tier's engine to another's.
//!
//! A key that has moved has a [`Trail`] for as long as what it left behind counts. No check reads
//! it. Nothing is woken under its lock, since a waker may drop a receipt.

mod stays;

use std::sync::{Arc, Mutex, OnceLock};

use hashbrown::HashMap;

use super::{ChargeRecord, Engine};
use crate::algorithm::standing::Merge;
use crate::store::Scope;
use crate::sync::unpoisoned;
use stays::Trail;

const SHARDS: usize = 32;
/// A shard is pruned when it has doubled, from this size on.
const FEWEST_PRUNED: usize = 16;

#[derive(Default)]
struct Shard {
    trails: HashMap<u64, Trail, ahash::RandomState>,
    pruned_to: usize,
}

impl Shard {
    fn prune(&mut self) {
        self.trails.retain(|hash, trail| trail.prune(*hash));
        self.trails.shrink_to_fit();
        self.pruned_to = self.trails.len();
    }
}

/// One for each tiered limiter. Trails hold engines, which hold this, so its owner must
/// [`clear`](Self::clear) it.
#[derive(Default)]
pub(crate) struct Trails {
    /// Allocated for the first move.
    shards: OnceLock<Box<[Mutex<Shard>]>>,
}

impl Trails {
    fn shards(&self) -> impl Iterator<Item = &Mutex<Shard>> {
        self.shards.get().into_iter().flatten()
    }

    fn with_trail<R>(&self, hash: u64, work: impl FnOnce(&mut Trail) -> R) -> R {
        let shards = self.shards.get_or_init(|| (0..SHARDS).map(|_| Mutex::default()).collect());
        work(unpoisoned(shards[hash as usize % SHARDS].lock()).trails.entry(hash).or_default())
    }

    fn if_trail<R>(&self, hash: u64, work: impl FnOnce(&mut Trail) -> R) -> Option<R> {
        let shard = &self.shards.get()?[hash as usize % SHARDS];
        unpoisoned(shard.lock()).trails.get_mut(&hash).map(work)
    }

    /// Brings what the key has used in the engines `from`, and wherever it was before, to `to`.
    /// Doing so again brings only what has been used there since.
    pub(crate) fn follow<'a>(
        &self,
        hash: u64,
        from: impl IntoIterator<Item = &'a Arc<Engine>>,
        to: &Arc<Engine>,
        tiers: impl IntoIterator<Item = &'a Arc<Engine>>,
    ) {
        let holder = self.with_trail(hash, |trail| {
            from.into_iter().for_each(|engine| trail.join(hash, engine));
            trail.catch_up(hash, |_| true);
            trail.holder().cloned()
        });
        copies(holder, to, tiers).for_each(|tier| self.copy(hash, None, tier));
        let how = (Merge::Sum, to.settings().store.when_full);
        if !self.bring(hash, to, |trail| trail.move_to(hash, to, how)) {
            to.count_table_full();
        }
    }

    /// Gives `tier` a copy of the key's usage, that in `from` included, in case its callers name that
    /// tier. It evicts nobody for this.
    pub(crate) fn copy(&self, hash: u64, from: Option<&Arc<Engine>>, tier: &Arc<Engine>) {
        self.with_trail(hash, |trail| {
            from.into_iter().for_each(|engine| trail.join(hash, engine));
            trail.catch_up(hash, |_| true);
        });
        self.bring(hash, tier, |trail| trail.copy_to(hash, tier, Merge::Sum));
    }

    /// Passes on what the key has used in engines that it has left.
    pub(crate) fn catch_up(&self, hash: u64) {
        self.if_trail(hash, |trail| trail.catch_up(hash, |_| true));
    }

    /// Lowers the copy that the key once left in `to`, for `raise` to make it exact.
    fn bring<R>(&self, hash: u64, to: &Arc<Engine>, raise: impl FnOnce(&mut Trail) -> R) -> R {
        let excess = self.with_trail(hash, |trail| trail.excess_in(hash, to));
        if excess > 0 {
            // One more covers a bucket's fraction, and the move then raises it to the exact debt.
            to.credit(hash, excess.saturating_add(1));
        }
        let raised = self.with_trail(hash, raise);
        to.serve_key(hash);
        raised
    }

    /// Whether the key has moved on from `engine`, and made no call there since.
    pub(crate) fn has_left(&self, hash: u64, engine: &Engine) -> bool {
        self.if_trail(hash, |trail| trail.has_left(hash, engine)) == Some(true)
    }

    /// The keys that are in `engine`, and have not just left their usage there.
    pub(crate) fn keys_in(&self, engine: &Arc<Engine>) -> Vec<u64> {
        let mut hashes = engine.hashes();
        hashes.retain(|hash| !self.has_left(*hash, engine));
        for shard in self.shards() {
            let shard = unpoisoned(shard.lock());
            let ending = shard.trails.iter().filter(|(_, trail)| trail.ends_at(engine));
            hashes.extend(ending.map(|(hash, _)| hash));
        }
        hashes
    }

    /// Forgets what no longer counts.
    pub(crate) fn prune(&self) {
        self.shards().for_each(|shard| unpoisoned(shard.lock()).prune());
    }

    /// The same for the key's shard, at a constant cost for each move.
    pub(crate) fn prune_near(&self, hash: u64) {
        let Some(shard) = self.shards().nth(hash as usize % SHARDS) else { return };
        let mut shard = unpoisoned(shard.lock());
        if shard.trails.len() > 2 * shard.pruned_to + FEWEST_PRUNED {
            shard.prune();
        }
    }

    /// Whether the key has usage to bring from `engine`, or from where it was before.
    pub(crate) fn has_usage(&self, hash: u64, engine: &Engine) -> bool {
        let held =
            || self.if_trail(hash, |trail| trail.holder().is_some_and(|it| it.used(hash) > 0));
        engine.used(hash) > 0 || held() == Some(true)
    }

    pub(crate) fn bytes(&self) -> usize {
        let bytes = |shard: &Mutex<Shard>| {
            let Shard { trails, .. } = &*unpoisoned(shard.lock());
            trails.allocation_size() + trails.values().map(Trail::bytes).sum::<usize>()
        };
        self.shards().map(bytes).sum()
    }

    pub(crate) fn clear(&self) {
        self.shards().for_each(|shard| *unpoisoned(shard.lock()) = Shard::default());
    }
}

#[cfg(feature = "save")]
impl Trails {
    /// Every trail that matters, brought up to date.
    pub(crate) fn stays(
        &self,
    ) -> HashMap<u64, Vec<(Arc<Engine>, super::Stay)>, ahash::RandomState> {
        let mut stays = HashMap::default();
        for shard in self.shards() {
            let mut shard = unpoisoned(shard.lock());
            shard.prune();
            for (hash, trail) in &mut shard.trails {
                trail.catch_up(*hash, |_| true);
                stays.insert(*hash, trail.places());
            }
        }
        stays
    }

    pub(crate) fn restore_stay(&self, hash: u64, engine: &Arc<Engine>) {
        self.with_trail(hash, |trail| trail.take_over(hash, engine));
    }

    pub(crate) fn restore_copy(
        &self,
        hash: u64,
        tier: &Arc<Engine>,
        copy: &crate::algorithm::standing::Standing,
    ) -> super::Merged {
        self.with_trail(hash, |trail| trail.restore_copy(hash, tier, copy))
    }

    /// [`follow`](Self::follow), but it adds nothing twice, lowers nothing and evicts no key. False
    /// if there is no room in `to`.
    pub(crate) fn restore_move<'a>(
        &self,
        hash: u64,
        to: &'a Arc<Engine>,
        tiers: impl Iterator<Item = &'a Arc<Engine>>,
    ) -> bool {
        self.with_trail(hash, |trail| {
            copies(trail.holder().cloned(), to, tiers)
                .for_each(|it| trail.copy_to(hash, it, Merge::Max));
            trail.move_to(hash, to, (Merge::Max, crate::WhenFull::Refuse))
        })
    }
}

/// A key that leaves a policy of its own may be called in any of the `tiers`, so each gets a copy.
fn copies<'a>(
    holder: Option<Arc<Engine>>,
    to: &Arc<Engine>,
    tiers: impl IntoIterator<Item = &'a Arc<Engine>>,
) -> impl Iterator<Item = &'a Arc<Engine>> {
    let is_own = |engine: &Engine| engine.settings().store.scope == Scope::OwnPolicy;
    let leaves_own = holder.is_some_and(|holder| is_own(&holder)) && !is_own(to);
    tiers.into_iter().filter(move |tier| leaves_own && tier.stores() && !Arc::ptr_eq(tier, to))
}

impl Engine {
    /// Whether its policy counts anything.
    pub(crate) fn stores(&self) -> bool {
        !self.policy().algorithm().stores_nothing()
    }

    fn if_trail<R>(&self, hash: u64, work: impl FnOnce(&mut Trail) -> R) -> Option<R> {
        self.environment.trails.as_ref()?.if_trail(hash, work)
    }

    /// Follows a correction of `record`: a further charge, or a refund of up to `tokens`. If the key
    /// has moved since its call, the difference goes after it.
    #[inline]
    pub(crate) fn correct_trail(&self, record: &ChargeRecord, tokens: u64) {
        let hash = record.hash;
        let credits = self.if_trail(hash, |trail| {
            trail.catch_up(hash, |engine| std::ptr::eq(engine, self));
            trail.share_refund(self, (record, tokens))
        });
        for (engine, time, cost) in credits.into_iter().flatten().filter(|it| it.2 > 0) {
            match time {
                Some(time) => engine.refund_from(hash, time, cost),
                None => engine.credit(hash, cost),
            }
            self.if_trail(hash, |trail| trail.note_share(hash, &engine, cost));
        }
    }

    /// Runs `lower`, a credit or a reset of the key, here and in each other engine that it has been in.
    pub(crate) fn lower_trail(&self, hash: u64, lower: impl Fn(&Self)) {
        let others = self.if_trail(hash, |trail| {
            trail.catch_up(hash, |_| true);
            trail.others(self)
        });
        lower(self);
        if let Some(others) = others {
            others.iter().for_each(|engine| lower(engine));
            self.if_trail(hash, |trail| {
                trail.catch_up(hash, |_| true);
                trail.forget_falls(hash);
            });
        }
    }
}
