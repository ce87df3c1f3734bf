//! What all of one limiter's keys have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering};

use arc_swap::{ArcSwap, ArcSwapOption};
use tokio::sync::oneshot;

use super::known_blocks::KnownBlocks;
use super::lease::Leases;
use super::local::{Local, LocalCount};
use super::per_key::PerKey;
use super::plan::Plan;
use super::queue::Queue;
use super::unsent::Unsent;
use crate::decision::Decision;
use crate::error::Error;
use crate::fleet::redis::connection::{RedisStore, WhenOverloaded};
use crate::fleet::redis::wire::names::{Tag, limiter_name, limiter_slot};
use crate::fleet::redis::wire::{
    CallOptions, RateChange, Reply, ScriptAction, ScriptCall, ScriptPolicy,
};
use crate::fleet::{Share, StableKey};
use crate::policy::Policy;

/// A key that has had no call during more changes than this keeps its rate until its next call.
const MOST_RATE_CHANGES: usize = 8;

/// What decides a call while the server is away. Every such decision
/// [is degraded](crate::Decision::is_degraded).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WhenAway {
    /// This instance alone enforces its share of the limit, which is an equal part of what the
    /// server last said that the key had left.
    #[default]
    LocalShare,
    /// Every call that the policy could ever hold is admitted.
    Admit,
    /// Every call that costs anything is refused, with
    /// [`Outcome::Unavailable`](crate::Outcome::Unavailable).
    Refuse,
}

pub(super) struct LimiterContext {
    pub store: RedisStore,
    pub name: String,
    pub when_away: WhenAway,
    pub local: Local,
    pub leases: Option<Leases>,
    pub blocks: KnownBlocks,
    pub unsent: Unsent,
    pub queues: PerKey<Queue>,
    /// How far the server's clock is ahead, once that has been more than a calendar window.
    /// Relaxed: a stale one costs a round trip.
    pub server_lead: AtomicI64,
    /// The number that the user gave, or 0. Relaxed, as is the next: a call that races a change may
    /// use either number.
    pub given_instances: AtomicU32,
    pub learned_instances: AtomicU32,
    /// Each shape that the limiter's settings have named, with the tiers that had it. A count of
    /// any other shape is listed on the server, so that `reset` finds it.
    pub known_shapes: ArcSwap<BTreeMap<String, BTreeSet<Arc<str>>>>,
    /// The latest changes of the limiter's own rate, in order. The script applies them to each key
    /// that it meets.
    pub rate_changes: ArcSwapOption<Vec<RateChange>>,
}

impl LimiterContext {
    /// The caller keeps other changes out.
    pub(super) fn note_rate_change(&self, from: ScriptPolicy, to: ScriptPolicy) {
        let Some(change) = RateChange::new(from, to, self.now()) else { return };
        let earlier = self.rate_changes.load_full().unwrap_or_default();
        let kept = &earlier[earlier.len().saturating_sub(MOST_RATE_CHANGES - 1)..];
        self.rate_changes.store(Some([kept, &[change]].concat().into()));
    }

    fn now(&self) -> u64 {
        self.store.context().clock.now()
    }

    pub(super) fn server_time(&self) -> u64 {
        self.now().saturating_add_signed(self.server_lead.load(Ordering::Relaxed))
    }

    pub(super) fn set_server_time(&self, time: u64) {
        self.server_lead.store(time.wrapping_sub(self.now()) as i64, Ordering::Relaxed);
    }

    pub(super) fn slot_of(&self, tag: Tag) -> u16 {
        if self.store.is_sharded() { tag.slot() } else { 0 }
    }

    pub(super) fn instances(&self) -> u64 {
        match self.given_instances.load(Ordering::Relaxed) {
            0 => self.learned_instances.load(Ordering::Relaxed).into(),
            given => given.into(),
        }
    }

    pub(super) fn set_instances(&self, instances: u32) -> Result<(), Error> {
        Share::new(0, instances)?;
        self.given_instances.store(instances, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn learn_instances(&self, count: u64) {
        self.learned_instances.store(count.clamp(1, u32::MAX.into()) as u32, Ordering::Relaxed);
    }

    /// Notes the shapes of policies that are about to be in force, each with its tier if it has
    /// one.
    pub(super) fn add_shapes<'a>(&self, policies: impl Iterator<Item = (Option<&'a str>, Policy)>) {
        let mut known = BTreeMap::clone(&self.known_shapes.load());
        for (tier, policy) in policies {
            if let Ok(Some(script_policy)) = ScriptPolicy::of(policy) {
                known.entry(script_policy.shape()).or_default().extend(tier.map(Arc::from));
            }
        }
        self.known_shapes.store(known.into());
    }

    #[inline(always)]
    pub(super) fn traced(&self, tier: Option<&str>, decision: Decision) -> Decision {
        if !decision.is_allowed() {
            crate::trace::refused(&self.name, tier, &decision);
        }
        decision
    }

    /// The decision, if the key's lease can give it: no lock, allocation or reference count.
    #[inline(always)]
    pub(super) fn spend_lease<K: StableKey + Hash + ?Sized>(
        &self,
        key: &K,
        salt: u64,
        burst: u64,
        cost: u64,
    ) -> Option<Decision> {
        let leases = self.leases.as_ref()?;
        if cost == 0
            || cost > burst
            || self.blocks.any() && self.blocks.left(Tag::of(key)).is_some()
        {
            return None;
        }
        let (decision, _) =
            leases.lease(self.local.hasher.hash_one(key), salt).decide(burst, cost, true)?;
        // Only the server's own refusal starts a block.
        (self.local.block_when_limited == 0 || decision.is_allowed()).then_some(decision)
    }

    /// How many times the local share counts a cost.
    pub(super) fn weight(&self) -> u64 {
        if self.when_away == WhenAway::Admit { 1 } else { self.instances() }
    }

    /// The key's count in the local share, unless the fallback needs none.
    pub(super) fn local_count(&self, hash: u64, plan: &Plan) -> Option<LocalCount<'_>> {
        let count = (self.when_away != WhenAway::Refuse).then(|| self.local.count(hash, plan))?;
        let (policy, weight) = (count.policy, self.weight());
        if policy.burst() >= weight {
            return Some(count);
        }
        // Where the burst is too small to split, each instance gets 1: it has to decide somehow.
        let per_period = if policy.algorithm().is_bucket() { policy.count() } else { weight };
        let raised = policy.with_numbers(per_period, policy.period_ns().into(), weight);
        Some(raised.map_or(count, |raised| count.under(raised)))
    }

    /// Queues a call of one record. `learn` sees the reply in the order of the server's answers.
    pub(super) fn send<L: FnOnce(&Reply) + Send + Sync + 'static>(
        &self,
        call: ScriptCall,
        when_overloaded: WhenOverloaded,
        learn: L,
    ) -> impl Future<Output = Option<Reply>> + use<L> {
        let (caller, reply) = oneshot::channel();
        self.store.send(call, when_overloaded, |answer| {
            if let Some(reply) = answer.ok().and_then(|mut replies| replies.pop()) {
                learn(&reply);
                let _ = caller.send(reply);
            }
        });
        async { reply.await.ok() }
    }

    /// The name of a value that belongs to the whole limiter.
    pub(super) fn limiter_key(&self, end: &str) -> String {
        limiter_name(&self.store.context().prefix, &self.name, end)
    }

    pub(super) fn limiter_call(
        &self,
        end: &str,
        action: ScriptAction,
        options: CallOptions,
    ) -> ScriptCall {
        let slot = if self.store.is_sharded() { limiter_slot() } else { 0 };
        ScriptCall::bare(slot, self.limiter_key(end), action, options)
    }
}
