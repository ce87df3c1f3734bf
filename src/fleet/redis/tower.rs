//! The Redis limiters under the tower layer.

use std::hash::Hash;
use std::pin::Pin;

use tokio::runtime::Handle;

use super::names::Tag;
use super::script::Ask;
use super::target::Target;
use super::{RedisLimiter, RedisReceipt, RedisTieredLimiter};
use crate::address::AddressKey;
use crate::decision::Decision;
use crate::fleet::StableKey;
use crate::http::backend::{
    self, Answer, Backend, RemoteReceipt, Ruling, StandIn, Standing, Subject,
};
use crate::http::{KeyedLimiter, Rule};
use crate::limiter::Limit;
use crate::policy::Algorithm;

fn tag<K: StableKey + ?Sized>(subject: &Subject<'_, K>) -> Tag {
    match subject {
        Subject::Key(key) => Tag::of(*key),
        Subject::StandIn(StandIn::Address(address)) => Tag::of_stand_in(address),
        Subject::StandIn(StandIn::Shared) => Tag::of_stand_in(&()),
    }
}

/// Where an in-process limiter puts the subject.
fn locate<'a, K: ?Sized>(
    limiter: &'a impl Backend<K>,
    subject: &Subject<'_, K>,
    ask: backend::Ask<'_>,
) -> Limit<'a> {
    let subject = match subject {
        Subject::Key(key) => Subject::Key(*key),
        Subject::StandIn(stand_in) => Subject::StandIn(*stand_in),
    };
    match limiter.answer(subject, ask) {
        Answer::Now(limit) => limit,
        Answer::Later(_) => unreachable!("an in-process limiter answers at once"),
    }
}

type Reserving = Pin<Box<dyn Future<Output = Result<RedisReceipt, Decision>> + Send>>;

/// A reservation on its way. If the client leaves before the answer, the turn is given back.
struct InFlight(Option<Reserving>, Handle);

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some(reserving) = self.0.take() {
            self.1.spawn(async { reserving.await.map(RedisReceipt::cancel) });
        }
    }
}

async fn reserve(target: Target, cost: u64) -> Result<RedisReceipt, Decision> {
    let mut in_flight = InFlight(None, target.common.store.settings().runtime.clone());
    let reserving = Box::pin(RedisReceipt::request(target, Ask::Reserve(cost)));
    let answer = in_flight.0.insert(reserving).await;
    in_flight.0 = None;
    answer
}

fn rule_on(target: Target, cost: u64) -> Answer<'static> {
    Answer::Later(Box::pin(async move {
        let (name, policy) = (target.common.name.clone().into(), target.policy());
        let tier = target.tier().map(|tier| tier.to_owned().into());
        let answer = match policy.algorithm() {
            Algorithm::LeakyBucket => reserve(target, cost).await,
            _ => RedisReceipt::request(target, Ask::check(cost)).await,
        };
        let (decision, receipt) = match answer {
            Ok(receipt) => (receipt.decision(), Some(Box::new(receipt) as Box<dyn RemoteReceipt>)),
            Err(refusal) => (refusal, None),
        };
        Ruling { decision, standings: vec![Standing { name, tier, policy, decision }], receipt }
    }))
}

impl RemoteReceipt for RedisReceipt {
    fn settle(self: Box<Self>, actual: u64) {
        RedisReceipt::settle(*self, actual);
    }

    fn refund(self: Box<Self>) {
        RedisReceipt::refund(*self);
    }

    fn cancel(self: Box<Self>) {
        RedisReceipt::cancel(*self);
    }
}

impl<K: StableKey + Hash + ?Sized + 'static> KeyedLimiter<K> for RedisLimiter<K> {}

impl<K: StableKey + Hash + ?Sized + 'static> Backend<K> for RedisLimiter<K> {
    fn name(&self) -> &str {
        self.name()
    }

    fn answer(&self, subject: Subject<'_, K>, ask: backend::Ask<'_>) -> Answer<'_> {
        rule_on(self.target_at(&locate(&self.local, &subject, ask), tag(&subject)), ask.cost)
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.local.publish_metrics();
    }
}

impl<K> KeyedLimiter<K> for RedisTieredLimiter<K> where
    K: ToOwned<Owned: Hash + Eq + Clone + Send + Sync> + StableKey + Hash + Eq + ?Sized + 'static
{
}

impl<K> Backend<K> for RedisTieredLimiter<K>
where
    K: ToOwned<Owned: Hash + Eq + Clone + Send + Sync> + StableKey + Hash + Eq + ?Sized + 'static,
{
    fn name(&self) -> &str {
        self.name()
    }

    fn answer(&self, subject: Subject<'_, K>, ask: backend::Ask<'_>) -> Answer<'_> {
        let [whole, local] = [&self.whole, &self.local].map(|it| locate(it, &subject, ask));
        rule_on(Target::new(&self.common, &whole, &local, tag(&subject)), ask.cost)
    }

    fn lists(&self, key: &K) -> bool {
        self.is_assigned(key)
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self) {
        self.local.publish_metrics();
    }
}

impl From<RedisLimiter<AddressKey>> for Rule {
    fn from(limiter: RedisLimiter<AddressKey>) -> Self {
        Self::by_address(limiter)
    }
}

impl From<RedisTieredLimiter<AddressKey>> for Rule {
    fn from(limiter: RedisTieredLimiter<AddressKey>) -> Self {
        Self::by_address(limiter)
    }
}

/// One limit for all requests together.
impl From<RedisLimiter<()>> for Rule {
    fn from(limiter: RedisLimiter<()>) -> Self {
        Self::by_key(limiter, |_| Some(()))
    }
}
