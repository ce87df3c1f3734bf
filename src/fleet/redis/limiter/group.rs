//! Several Redis limits on one call, all or nothing.

use std::fmt;
use std::hash::Hash;

use hashbrown::HashMap;

use super::key_limit::{Decided, KeyLimit, Missed, Question, ask_together};
use super::receipt::{RedisReceipt, RemoteCharge};
use super::uncancellable::to_the_end;
use crate::algorithm::Request;
use crate::decision::Decision;
use crate::fleet::redis::connection::{MOST_LIMITS, Undecided};
use crate::fleet::redis::wire::Operation;
use crate::limiter::Verdict;
use crate::limiter::group_rules::{LimitCost, Listing};
use crate::policy::{Algorithm, Policy};

/// One key of one Redis limiter, as a member of [`check_all`] or [`acquire_all`].
pub struct RedisLimit<'a> {
    name: &'a str,
    key_limit: KeyLimit,
    listing: Listing,
    decision: Option<Decision>,
}

impl<'a> RedisLimit<'a> {
    pub(super) fn new(name: &'a str, key_limit: KeyLimit) -> Self {
        Self { name, key_limit, listing: Listing::default(), decision: None }
    }

    /// See [`Limit::fixed_cost`](crate::Limit::fixed_cost).
    #[must_use]
    pub fn fixed_cost(self, cost: u64) -> Self {
        Self { listing: Listing { fixed_cost: Some(cost), ..self.listing }, ..self }
    }

    /// See [`Limit::queued`](crate::Limit::queued).
    #[must_use]
    pub fn queued(self) -> Self {
        Self { listing: Listing { queues: true, ..self.listing }, ..self }
    }

    /// The limiter's name.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// The key's tier, if the limiter has tiers. A per-key policy's is `custom`.
    pub fn tier(&self) -> Option<&str> {
        self.key_limit.tier()
    }

    /// The policy in force for the key.
    pub fn policy(&self) -> Policy {
        self.key_limit.policy()
    }

    /// What this limit alone said to the last call that it was part of.
    pub fn decision(&self) -> Option<Decision> {
        self.decision
    }
}

impl fmt::Debug for RedisLimit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limit = f.debug_struct("RedisLimit");
        limit.field("name", &self.name).field("decision", &self.decision).finish_non_exhaustive()
    }
}

/// Charges `cost` to every Redis limit, or to none.
///
/// ```no_run
/// use dripgate::fleet::{RedisLimiter, RedisStore, check_all};
///
/// # async fn run(store: RedisStore) -> Result<(), dripgate::Error> {
/// let burst = RedisLimiter::<str>::new(&store, "burst", "10/s".parse()?)?;
/// let hourly = RedisLimiter::<str>::new(&store, "hourly", "1000/h".parse()?)?;
///
/// let verdict = check_all([burst.limit("alice"), hourly.limit("alice")], 1).await;
/// if let Some(name) = verdict.refused_by() {
///     println!("over the {name} limit");
/// }
/// # Ok(())
/// # }
/// ```
///
/// Up to 32 limits take one round trip and one atomic script, if they share a store and, on a
/// Cluster, a key. Any others, and leased ones, are asked in turn and rolled back on a refusal.
/// Until then their charges can refuse other calls, so list the narrowest limit first.
///
/// # Cancel safety
///
/// If the future is dropped, the call is finished in the background: it charges all or none.
pub async fn check_all<'a>(mut limits: impl AsMut<[RedisLimit<'a>]>, cost: u64) -> Verdict<'a> {
    charge_all(limits.as_mut(), cost).await.0
}

/// [`check_all`] with one [`RedisReceipt`] for all the limits. The error is the refusal.
pub async fn acquire_all<'a>(
    mut limits: impl AsMut<[RedisLimit<'a>]>,
    cost: u64,
) -> Result<RedisReceipt, Verdict<'a>> {
    match charge_all(limits.as_mut(), cost).await {
        (verdict, charges) if verdict.is_allowed() => {
            Ok(RedisReceipt::new(verdict.decision(), cost, charges))
        }
        (verdict, _) => Err(verdict),
    }
}

/// A limit once, however often it is listed.
struct Member {
    key_limit: KeyLimit,
    part: LimitCost,
}

impl Member {
    fn operation(&self, may_charge: bool) -> Operation {
        match self.part.request(|| self.key_limit.policy().algorithm() == Algorithm::LeakyBucket) {
            // A trial would ask for an empty queue, so a reservation is made and then rolled back.
            Request::Take { least, .. } if !may_charge => Operation::Trial(least),
            request => Operation::of(request),
        }
    }

    /// The store and hash tag of the script that can decide it together with others.
    fn script(&self) -> Option<impl Hash + Eq + use<>> {
        let key_limit = &self.key_limit;
        let is_central = key_limit.has_count() && key_limit.lease().is_none();
        let store = &key_limit.context.store;
        let tag = store.is_sharded().then_some(key_limit.tag);
        is_central.then(|| (std::ptr::from_ref(store.context()), tag))
    }
}

/// Gathers the members that one script can decide, in the order of each batch's first.
fn batches(members: impl Iterator<Item = Member>) -> Vec<Vec<Member>> {
    let mut batches = Vec::<Vec<Member>>::new();
    let mut open = HashMap::<_, usize, ahash::RandomState>::default();
    for member in members {
        let (script, next) = (member.script(), batches.len());
        match script.as_ref().and_then(|script| batches.get_mut(*open.get(script)?)) {
            Some(batch) if batch.len() < MOST_LIMITS => batch.push(member),
            _ => {
                open.extend(script.map(|script| (script, next)));
                batches.push(vec![member]);
            }
        }
    }
    batches
}

/// Each member's decision at its first place, and the charges if all fit.
async fn charge_batches(
    batches: Vec<Vec<Member>>,
    places: usize,
) -> (Vec<Option<Decision>>, Vec<RemoteCharge>) {
    let (mut decisions, mut charges, mut all_fit) = (vec![None; places], Vec::new(), true);
    for batch in batches {
        // While a slot is moving its limits are asked one by one, as are those of different slots.
        let mut answer = Err(Undecided::SlotMoving);
        if batch.len() > 1 {
            let questions = batch.iter().map(|member @ Member { key_limit, .. }| Question {
                key_limit,
                operation: member.operation(all_fit),
                wants_token: true,
            });
            answer = ask_together(&questions.collect::<Vec<_>>()).await;
        }
        let is_asked = !matches!(answer, Err(Undecided::SlotMoving));
        let mut answer = answer.map(Vec::into_iter).map_err(Missed::from);
        for (place, member) in batch.into_iter().enumerate() {
            let (operation, Member { key_limit, part }) = (member.operation(all_fit), member);
            let decided = match answer.as_mut().map(Iterator::next) {
                Ok(Some(reply)) => Decided::of(reply, operation),
                Err(missed) if is_asked => key_limit.fall_back(operation, missed.at(place)),
                _ => key_limit.decide(operation, true).await,
            };
            all_fit &= decisions[part.first].insert(decided.decision).is_allowed();
            charges.push(RemoteCharge { key_limit, decided, weight: part.weight });
        }
    }
    if !all_fit {
        charges.drain(..).rev().for_each(|charge| charge.refund(u64::MAX, false));
    }
    (decisions, charges)
}

/// The part of a call of `cost` that falls to the limit at each place.
fn share_out(limits: &[RedisLimit<'_>], cost: u64) -> Vec<LimitCost> {
    let identities: Vec<_> = limits.iter().map(|limit| limit.key_limit.identity()).collect();
    let mut places: Vec<_> = (0..limits.len()).map(|place| (place, LimitCost::default())).collect();
    LimitCost::share_out(
        &mut places,
        cost,
        |(place, _)| &identities[*place],
        |(place, _)| limits[*place].listing,
        |(_, own), part| *own = part,
    );
    places.into_iter().map(|(_, part)| part).collect()
}

async fn charge_all<'a>(
    limits: &mut [RedisLimit<'a>],
    cost: u64,
) -> (Verdict<'a>, Vec<RemoteCharge>) {
    let parts = share_out(limits, cost);
    let firsts =
        limits.iter().zip(&parts).enumerate().filter(|(place, (_, part))| part.first == *place);
    let members =
        firsts.map(|(_, (limit, &part))| Member { key_limit: limit.key_limit.clone(), part });
    let charging = charge_batches(batches(members), limits.len());
    let (decisions, charges) = match limits.first() {
        Some(first) => {
            let runtime = first.key_limit.context.store.context().runtime.clone();
            to_the_end(runtime, charging, drop).await
        }
        None => Default::default(),
    };
    for (limit, part) in limits.iter_mut().zip(parts) {
        limit.decision = decisions[part.first];
    }
    let verdict = Verdict::among(limits, |limit| (limit.name, limit.decision));
    if let Some(limit) = verdict.refused_at().and_then(|place| limits.get(place)) {
        _ = limit.key_limit.traced(verdict.decision());
    }
    let is_degraded = limits.iter().filter_map(|limit| limit.decision).any(|it| it.is_degraded());
    (if is_degraded { verdict.degraded() } else { verdict }, charges)
}
