//! The engines that one key has been in, and what it left in each.
//!
//! Policies that carry over to one another are of one *kind*. The latest engine of each kind is
//! *kept*, and holds the key's usage of that kind. The latest of all is the *holder*. Earlier ones
//! keep their copies only so that receipts from there can tell what is due.

use std::sync::{Arc, Weak};

use crate::algorithm::Request;
use crate::algorithm::standing::{Merge, Standing};
use crate::engine::standing::Merged;
use crate::engine::{Call, ChargeRecord, Engine};
use crate::policy::Algorithm;
use crate::store::table::WhenFull;

struct Stay {
    engine: Weak<Engine>,
    kept: Option<Arc<Engine>>,
    /// The usage there that the trail knows of. In the holder, what the key arrived with.
    seen: Standing,
    /// What has been passed on to the holder since, less what has been refunded from it.
    passed_on: i128,
    /// By how much the usage there has fallen since the key left, which refunds have yet to claim.
    fallen: u64,
}

impl Stay {
    fn new(engine: &Arc<Engine>, is_kept: bool, seen: Standing) -> Self {
        let kept = is_kept.then(|| engine.clone());
        Self { engine: Arc::downgrade(engine), kept, seen, passed_on: 0, fallen: 0 }
    }

    fn is_at(&self, engine: &Engine) -> bool {
        std::ptr::eq(self.engine.as_ptr(), engine)
    }

    /// The usage there now, and by how much that is above what was seen.
    fn surplus(&self, hash: u64, engine: &Engine) -> (Standing, i128) {
        let (standing, params) = (engine.standing(hash), engine.params());
        let used = |of: &Standing| i128::from(of.used(&params, standing.at));
        let surplus = used(&standing) - used(&self.seen);
        (standing, surplus)
    }

    /// In the holder, writes off up to `most` of how far the usage is below what the key brought,
    /// and returns that. Only a call from before the key arrived can take it there.
    fn write_off(&mut self, hash: u64, holder: &Engine, most: u64) -> u64 {
        let shortfall = (self.passed_on - self.surplus(hash, holder).1).clamp(0, most.into());
        self.passed_on -= shortfall;
        shortfall as u64
    }

    /// Elsewhere, takes up to `most` of what the usage has fallen by, and returns that.
    fn claim_fall(&mut self, most: u64) -> u64 {
        let claimed = self.fallen.min(most);
        self.fallen -= claimed;
        claimed
    }
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Trail(Vec<Stay>);

impl Trail {
    fn kept(&self) -> impl DoubleEndedIterator<Item = &Arc<Engine>> {
        self.0.iter().filter_map(|stay| stay.kept.as_ref())
    }

    fn kept_like(&self, engine: &Engine) -> Option<&Arc<Engine>> {
        self.kept().find(|kept| kept.is_like(engine))
    }

    pub(super) fn holder(&self) -> Option<&Arc<Engine>> {
        self.kept().next_back()
    }

    fn stay_at(&mut self, engine: &Engine) -> Option<&mut Stay> {
        self.0.iter_mut().find(|stay| stay.is_at(engine))
    }

    fn has_been_in(&self, engine: &Engine) -> bool {
        self.0.iter().any(|stay| stay.is_at(engine))
    }

    pub(super) fn ends_at(&self, engine: &Engine) -> bool {
        self.0.last().is_some_and(|stay| stay.is_at(engine))
    }

    /// Whether the key's usage has moved on from `engine`.
    fn is_past(&self, engine: &Engine) -> bool {
        self.has_been_in(engine) && self.holder().is_some_and(|it| !std::ptr::eq(&**it, engine))
    }

    pub(super) fn has_left(&mut self, hash: u64, engine: &Engine) -> bool {
        self.is_past(engine)
            && self.stay_at(engine).is_some_and(|it| it.surplus(hash, engine).1 <= 0)
    }

    pub(super) fn others(&self, engine: &Engine) -> Vec<Arc<Engine>> {
        let others = self.0.iter().filter(|stay| !stay.is_at(engine));
        others.filter_map(|stay| stay.engine.upgrade()).collect()
    }

    /// Makes `engine` the latest. An engine that stores nothing is listed only while it is.
    fn arrive(&mut self, hash: u64, engine: &Arc<Engine>) {
        let stays = |stay: &Stay| stay.engine.upgrade().is_some_and(|it| it.stores());
        self.0.retain(|stay| !stay.is_at(engine) && stays(stay));
        for stay in &mut self.0 {
            stay.kept.take_if(|kept| kept.is_like(engine));
        }
        self.0.reserve_exact(1);
        self.0.push(Stay::new(engine, engine.stores(), engine.standing(hash)));
    }

    /// [`arrive`](Self::arrive)s with nothing to bring, so that no usage of the holder's is news.
    pub(super) fn take_over(&mut self, hash: u64, engine: &Arc<Engine>) {
        if let Some(holder) = self.holder().cloned() {
            self.stay_at(&holder).into_iter().for_each(|stay| stay.seen = holder.standing(hash));
        }
        self.arrive(hash, engine);
    }

    /// Leaves a copy in `tier`, and the key where it is.
    pub(super) fn copy_to(&mut self, hash: u64, tier: &Arc<Engine>, merge: Merge) {
        let (holder, latest) =
            (self.holder().cloned(), self.0.last().and_then(|it| it.engine.upgrade()));
        let Some(holder) = holder.filter(|holder| !Arc::ptr_eq(holder, tier)) else { return };
        if self.move_to(hash, tier, (merge, WhenFull::Refuse)) {
            self.take_over(hash, &holder);
            latest.filter(|it| !it.stores()).into_iter().for_each(|it| self.arrive(hash, &it));
        }
    }

    /// Adds an engine that the key has been calling, all of whose usage may be news.
    pub(super) fn join(&mut self, hash: u64, engine: &Arc<Engine>) {
        if self.has_been_in(engine) || !engine.stores() {
        } else if self.kept().all(|kept| kept.used(hash) == 0) {
            self.arrive(hash, engine);
        } else {
            let is_kept = self.kept_like(engine).is_none();
            self.0.insert(0, Stay::new(engine, is_kept, Standing::default()));
        }
    }

    /// Charges the kept engines for what the key has used in `chosen` ones since it left them.
    pub(super) fn catch_up(&mut self, hash: u64, chosen: impl Fn(&Engine) -> bool) {
        let Some(holder) = self.holder().cloned() else { return };
        for index in 0..self.0.len() {
            let left = self.0[index].engine.upgrade();
            let Some(left) = left.filter(|it| chosen(it) && !Arc::ptr_eq(it, &holder)) else {
                continue;
            };
            let (seen, surplus) = self.0[index].surplus(hash, &left);
            let stay = &mut self.0[index];
            (stay.seen, stay.passed_on) = (seen, 0);
            stay.fallen = stay.fallen.saturating_add((-surplus).max(0) as u64);
            for stay in self.0.iter_mut().filter(|stay| surplus > 0 && !stay.is_at(&left)) {
                let Some(kept) = &stay.kept else { continue };
                kept.add_usage(hash, surplus as u64);
                match Arc::ptr_eq(kept, &holder) {
                    true => stay.passed_on += surplus,
                    false => stay.seen = kept.standing(hash),
                }
            }
        }
    }

    /// By how much the copy that the key once left in `to` is above its usage.
    pub(super) fn excess_in(&self, hash: u64, to: &Engine) -> u64 {
        let source = self.kept_like(to).filter(|_| self.has_been_in(to));
        source.map_or(0, |source| to.used(hash).saturating_sub(source.used(hash)))
    }

    /// Usage of the same kind arrives as it is, by `merge` if the key is new there. Usage of
    /// another kind counts as if it were all used now, up to the limit. False if there is no room.
    pub(super) fn move_to(
        &mut self,
        hash: u64,
        to: &Arc<Engine>,
        (merge, when_full): (Merge, WhenFull),
    ) -> bool {
        self.catch_up(hash, |engine| std::ptr::eq(engine, &**to));
        let holder = self.holder().cloned();
        if let Some(holder) = holder.filter(|holder| to.stores() && !Arc::ptr_eq(holder, to)) {
            let held = holder.standing(hash);
            let merge = if self.has_been_in(to) { Merge::Max } else { merge };
            let mut merged = match self.kept_like(to) {
                Some(kept) if Arc::ptr_eq(kept, &holder) => {
                    to.merge(hash, &held, (merge, when_full))
                }
                Some(kept) => to.merge(hash, &kept.standing(hash), (merge, when_full)),
                None => Merged::Recovered,
            };
            if !holder.is_like(to) && merged != Merged::NoRoom {
                let used = held.used(&holder.params(), held.at);
                merged = to.raise_usage(hash, used, when_full);
            }
            if merged == Merged::NoRoom {
                return false;
            }
            self.stay_at(&holder)
                .into_iter()
                .for_each(|it| (it.seen, it.passed_on) = (held.clone(), 0));
        } else if self.ends_at(to) {
            return true;
        }
        self.arrive(hash, to);
        true
    }

    /// What each kept engine is to give back, and from which time, now that `left` has been asked to
    /// refund `tokens` of `record`. It is no more than what is still there of the usage that the key
    /// brought.
    pub(super) fn share_refund(
        &mut self,
        left: &Engine,
        (record, tokens): (&ChargeRecord, u64),
    ) -> Vec<(Arc<Engine>, Option<u64>, u64)> {
        let (is_past, hash) = (self.is_past(left), record.hash);
        let refunded = self.stay_at(left).map_or(0, |stay| match is_past {
            true => stay.claim_fall(tokens),
            false => stay.write_off(hash, left, tokens),
        });
        if refunded == 0 {
            return Vec::new();
        }
        // A copy has missed the refunds of calls that were made elsewhere.
        let successor = self.kept_like(left).filter(|kept| !std::ptr::eq(&***kept, left));
        let most_due = successor.map_or(u64::MAX, |kept| kept.used(hash).saturating_sub(refunded));
        let share = |stay: &mut Stay| {
            let kept = stay.kept.clone().filter(|_| !stay.is_at(left))?;
            let (params, now) = (kept.params(), kept.clock().now());
            let is_like = kept.is_like(left);
            if is_like && params.algorithm == Algorithm::SlidingCounter {
                // A window that is fading has fallen by less than its count.
                return Some((kept, record.time(), tokens));
            }
            // Another kind may have counted only up to its limit.
            let still_due = if is_like { 0 } else { left.used(hash).min(most_due) };
            let brought = i128::from(stay.seen.used(&params, now)) + stay.passed_on;
            let credit = (brought - i128::from(still_due)).clamp(0, refunded.into());
            stay.passed_on -= credit;
            let time = if is_like { record.time() } else { stay.seen.counts.last().map(|it| it.0) };
            Some((kept, time, credit as u64))
        };
        self.0.iter_mut().filter_map(share).collect()
    }

    /// After `kept` has given back its `share` of a refund, which no other may claim.
    pub(super) fn note_share(&mut self, hash: u64, kept: &Engine, share: u64) {
        self.catch_up(hash, |engine| std::ptr::eq(engine, kept));
        self.stay_at(kept).into_iter().for_each(|stay| _ = stay.claim_fall(share));
    }

    /// After a credit or a reset, which no refund may claim.
    pub(super) fn forget_falls(&mut self, hash: u64) {
        self.0.iter_mut().for_each(|stay| stay.fallen = 0);
        if let Some(holder) = self.holder().cloned() {
            self.stay_at(&holder)
                .into_iter()
                .for_each(|it| _ = it.write_off(hash, &holder, u64::MAX));
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let seen = self.0.iter().map(|stay| size_of_val(&*stay.seen.counts));
        self.0.capacity() * size_of::<Stay>() + seen.sum::<usize>()
    }

    /// Puts back a saved copy, unless the key's usage has been brought to `tier` already.
    #[cfg(feature = "save")]
    pub(super) fn restore_copy(
        &mut self,
        hash: u64,
        tier: &Arc<Engine>,
        copy: &Standing,
    ) -> Merged {
        if self.has_been_in(tier) {
            return Merged::Stored;
        }
        let merged = tier.restore_key(hash, copy);
        self.0.insert(0, Stay::new(tier, self.kept_like(tier).is_none(), tier.standing(hash)));
        merged
    }

    /// The engines that hold some of its usage.
    #[cfg(feature = "save")]
    pub(super) fn places(&self) -> Vec<(Arc<Engine>, crate::engine::Stay)> {
        use crate::engine::Stay::{Copy, Kept, Latest};
        let place = |stay: &Stay| {
            let engine = stay.engine.upgrade().filter(|engine| engine.stores())?;
            let is_holder = self.holder().is_some_and(|holder| stay.is_at(holder));
            Some((
                engine,
                if is_holder { Latest } else { stay.kept.as_ref().map_or(Copy, |_| Kept) },
            ))
        };
        self.0.iter().filter_map(place).collect()
    }

    /// Forgets the stays that no longer matter. False if none does but the latest.
    pub(super) fn prune(&mut self, hash: u64) -> bool {
        let matters = |stay: &Stay| {
            let has_receipts = |engine: &Engine| engine.with_waiting_cost(hash, |it| it.is_some());
            // What was seen may have been refunded just now, by a thread that is on its way here.
            let counts = |engine: &Engine| {
                let (params, now) = (engine.params(), engine.clock().now());
                engine.used(hash) > 0 || stay.seen.used(&params, now) > 0
            };
            let is_owed = stay.fallen > 0 && self.holder().is_some_and(|it| it.used(hash) > 0);
            stay.engine.upgrade().is_some_and(|it| is_owed || counts(&it) || has_receipts(&it))
        };
        let (Some(latest), holder) = (self.0.len().checked_sub(1), self.holder().cloned()) else {
            return false;
        };
        let mut mattering: Vec<_> = self.0[..latest].iter().map(matters).collect();
        // A copy misses refunds, so it needs the engine that has its kind's true usage.
        for index in 0..latest {
            let copy = self.0[index].engine.upgrade().filter(|_| mattering[index]);
            if let Some(kept) = copy.and_then(|copy| self.kept_like(&copy)) {
                (0..latest).for_each(|other| mattering[other] |= self.0[other].is_at(kept));
            }
        }
        let mut each = mattering.iter();
        // The latest has no entry there.
        self.0.retain(|stay| {
            each.next() != Some(&false) || holder.as_ref().is_some_and(|it| stay.is_at(it))
        });
        mattering.contains(&true)
    }
}

impl Engine {
    fn is_like(&self, other: &Self) -> bool {
        self.policy().carries_over_to(&other.policy())
    }

    pub(crate) fn used(&self, hash: u64) -> u64 {
        let standing = self.standing(hash);
        standing.used(&self.params(), standing.at)
    }

    /// A charge that wakes nobody. A full table counts its refusal.
    fn add_usage(&self, hash: u64, cost: u64) {
        _ = self.decide_by_policy(Call::new(hash, Request::Charge(cost)), None);
    }

    /// Has the key used at least `cost`, or else all of its limit.
    fn raise_usage(&self, hash: u64, cost: u64, when_full: WhenFull) -> Merged {
        let (params, now) = (self.params(), self.clock().now());
        let lacking = cost.min(params.capacity).saturating_sub(self.used(hash));
        self.merge(hash, &Standing::of_call(&params, lacking, now), (Merge::Sum, when_full))
    }
}
