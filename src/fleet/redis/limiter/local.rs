//! All that the Redis limiters use of the in-process engine and its table.

use std::sync::{Arc, Mutex};

use crate::algorithm::Request;
use crate::clock::{Clock, nanos};
use crate::decision::Decision;
use crate::engine::{Call, Engine};
use crate::error::Error;
pub(super) use crate::limiter::Receipt;
use crate::policy::{Algorithm, Policy};
pub(super) use crate::store::table::WhenFull;
use crate::store::table::{Table, Updated};

pub(super) struct LocalShare {
    engines: Mutex<Vec<Arc<Engine>>>,
    max_keys: usize,
    when_full: WhenFull,
    clock: Clock,
}
impl LocalShare {
    pub(super) fn new(
        _: &str,
        max_keys: Option<usize>,
        when_full: WhenFull,
        clock: Clock,
    ) -> Result<Self, Error> {
        Ok(Self {
            engines: Default::default(),
            max_keys: max_keys.unwrap_or(10_000),
            when_full,
            clock,
        })
    }
    pub(super) fn refuses_when_full(&self) -> bool {
        self.when_full != WhenFull::EvictLeastUsed
    }
    pub(super) fn reset(&self, hash: u64) {
        self.engines.lock().unwrap().iter().for_each(|it| it.reset(hash));
    }
    pub(super) fn count(&self, hash: u64, policy: Policy) -> LocalCount<'_> {
        let mut engines = self.engines.lock().unwrap();
        let engine =
            engines.iter().find(|it| it.policy().carries_over_to(&policy)).cloned().unwrap_or_else(
                || {
                    let l = crate::Limiter::<u64>::builder(policy)
                        .max_keys(self.max_keys)
                        .clock(self.clock.clone())
                        .build()
                        .unwrap();
                    engines.push(l.engine.clone());
                    l.engine.clone()
                },
            );
        if engine.policy() != policy {
            engine.change_policy(policy, crate::engine::Usage::Carry).unwrap();
        }
        LocalCount { engine, hash, life: Default::default() }
    }
    #[cfg(feature = "metrics")]
    pub(super) fn publish_metrics(&self) {}
}
pub(super) struct LocalCount<'a> {
    engine: Arc<Engine>,
    hash: u64,
    life: std::marker::PhantomData<&'a ()>,
}
impl LocalCount<'_> {
    pub(super) fn policy(&self) -> Policy {
        self.engine.policy()
    }
    pub(super) fn peek(&self, request: Request) -> Decision {
        self.engine.peek(self.hash, request)
    }
    pub(super) fn used(&self) -> u64 {
        self.peek(Request::check(0)).used()
    }
    pub(super) fn charge(&self, cost: u64) {
        _ = self.engine.charge(self.hash, cost);
    }
    pub(super) fn request(&self, request: Request) -> Result<Receipt, Decision> {
        Receipt::request(&self.engine, self.hash, request)
    }
    pub(super) fn copy_usage(&self, told: Decision) {
        let (engine, hash, share, used) = (&self.engine, self.hash, self.policy(), told.used());
        if matches!(share.algorithm(), Algorithm::FixedWindowFromFirst | Algorithm::SlidingLog) {
            let recovers = engine.clock().now().saturating_add(nanos(told.reset_after()));
            let at = Some(recovers.saturating_sub(share.period_ns()));
            engine.reset(hash);
            let _ = engine.decide(Call { at, ..Call::new(hash, Request::Charge(used)) }, None);
            return;
        }
        match self.used() {
            held if held < used => self.charge(used - held),
            held if held > used => engine.credit(hash, held - used),
            _ => {}
        }
    }
}
pub(super) struct WordTable(Table);
impl WordTable {
    pub(super) const LARGEST: u64 = crate::policy::range::MAX_STATE;
    pub(super) fn new(max_keys: Option<usize>) -> Result<Self, Error> {
        Table::new(max_keys.unwrap_or(10_000)).map(Self)
    }
    pub(super) fn get(&self, hash: u64) -> Option<u64> {
        self.0.find(hash).map(|it| it.payload())
    }
    pub(super) fn remove(&self, hash: u64) {
        self.0.remove(hash);
    }
    pub(super) fn set(
        &self,
        hash: u64,
        is_free: impl Fn(u64) -> bool,
        next: impl Fn(u64) -> u64,
    ) -> Option<u64> {
        match self.0.update(hash, &is_free, |word| Some(next(word))) {
            Updated::Full => None,
            _ => self.get(hash),
        }
    }
    pub(super) fn change(&self, hash: u64, next: impl Fn(u64) -> Option<u64>) -> u64 {
        while let Some(entry) = self.0.find(hash) {
            let word = entry.payload();
            if next(word).is_none_or(|new| entry.replace(new)) {
                return word;
            }
        }
        0
    }
}
#[path = "tmpq.rs"]
#[allow(dead_code)]
mod tmpq;
pub(super) use crate::algorithm::ledger::Ticket;
pub(super) use tmpq::{WaitQueue, Wakeups, new_ticket};
