//! Lowering a count: giving some of a charge back, and credits.

use super::account::Account;
use super::decide::Effect;
use super::record::ChargeLocation;
use super::wait_queue::Wakeups;
use super::word::{Count, Stop};
use super::{Call, ChargeRecord, Choice, Engine, Key, Plan};
use crate::algorithm::{Request, WordGauge, with_gauge};
use crate::store::table::Change;

/// What to take off a count.
#[derive(Clone, Copy)]
pub(super) enum Decrement<'a> {
    /// This much of the latest cost.
    Credit(u64),
    /// This much of a charge, as far as its time shows that it still counts.
    Refund(&'a ChargeRecord, u64),
}

impl Engine {
    /// Ends a charge's record, and gives back up to `tokens` of it. A waiter leaves its queue.
    #[inline]
    pub(crate) fn refund(&self, record: &ChargeRecord, tokens: u64) {
        match (record.location, tokens.min(record.cost)) {
            (ChargeLocation::Nowhere, _) | (ChargeLocation::Count { .. }, 0) => {}
            (ChargeLocation::Waiting(ticket), tokens) => {
                if let Some(charge) = self.leave_queue(record, ticket) {
                    self.refund(&charge, tokens);
                }
            }
            (ChargeLocation::Count { .. }, tokens) => {
                self.lower(
                    record.key.hash,
                    || self.plan_of_charge(record),
                    Decrement::Refund(record, tokens),
                );
            }
            (ChargeLocation::Layer { .. } | ChargeLocation::Reserved(_), tokens) => {
                self.close_receipt(record, tokens)
            }
        }
    }

    /// Charges `cost` more to the count that `record` was charged to. A full table counts its
    /// refusal; the call has happened either way.
    pub(crate) fn charge_more(&self, record: &ChargeRecord, cost: u64) {
        let call = Call::with(Effect::Settle, Request::Charge(cost));
        self.decide_by_policy(record.key, call, || self.plan_of_charge(record));
    }

    fn plan_of_charge(&self, record: &ChargeRecord) -> Plan {
        let plan = self.plan(record.key);
        let is_same = plan.salt == record.salt && !record.policy.algorithm().stores_nothing();
        if is_same { plan } else { self.plan_of_owner(record.policy, record.owner, plan.pool) }
    }

    /// Lowers what the key has used by `cost`, down to nothing.
    pub(crate) fn credit(&self, key: Key, cost: u64) {
        let is_open = match key.choice {
            Choice::Own => true,
            Choice::Policy(_) => false,
            #[cfg(feature = "tiers")]
            Choice::Tiered { named, .. } => named.is_none(),
        };
        if is_open && self.peek_n(key, 0).used() == 0 {
            // The key may be blocked for now, or its callers may name its plan.
            return self.plans_of_counts(key.hash).iter().for_each(|plan| {
                let plan = || Plan { version: self.version(), ..*plan };
                self.lower(key.hash, plan, Decrement::Credit(cost));
            });
        }
        self.lower(key.hash, || self.plan(key), Decrement::Credit(cost));
    }

    fn lower(&self, hash: u64, plan: impl Fn() -> Plan, decrement: Decrement<'_>) {
        let locked = |_: &Plan, account: &mut Account, wakeups: &mut Wakeups| {
            self.lower_in_account(account, decrement, wakeups);
            Ok(())
        };
        _ = self.on_count((hash, plan), |count| self.lower_stored(count, decrement), locked);
    }

    /// Lowers the count alone.
    pub(super) fn lower_stored(
        &self,
        count: Count<'_>,
        decrement: Decrement<'_>,
    ) -> Result<(), Stop> {
        let time = |record: &ChargeRecord| match record.location {
            ChargeLocation::Count { time } | ChargeLocation::Layer { time, .. } => time,
            _ => 0,
        };
        if count.plan.is_log() {
            return self.with_log(count, |log, now| match decrement {
                Decrement::Credit(cost) => log.refund(u64::MAX, cost),
                // Without an account, only the time says that the call has not expired.
                Decrement::Refund(
                    ChargeRecord { location: ChargeLocation::Count { time }, .. },
                    _,
                ) if time.saturating_add(count.plan.params.scale) <= now => {}
                Decrement::Refund(record, cost) => log.refund(time(record), cost),
            });
        } else if !count.plan.params.algorithm.fits_a_word() {
            return Ok(());
        }
        #[cfg(feature = "shared")]
        let _decrement = self.shared.as_ref().map(|shared| {
            let refund =
                if let Decrement::Refund(_, tokens) = decrement { Some(tokens) } else { None };
            shared.decrements.begin(count.plan.slot_key(count.hash), refund)
        });
        self.update_word(count, (0, None), &mut |found| {
            let (params, state, now) = (&found.plan.params, found.state, found.now);
            let lowered = match decrement {
                _ if !found.is_stored => return Change::None,
                Decrement::Credit(cost) => {
                    with_gauge!(params, state, now, |gauge| gauge.credited(cost))
                }
                Decrement::Refund(record, tokens) if found.plan.is_bucket() => {
                    let bucket = found.bucket();
                    bucket.full_at
                        - bucket.surely_owed((record.cost, time(record)), &record.policy, tokens)
                }
                Decrement::Refund(record, cost) => {
                    params.refund_window(state, now, time(record), cost)
                }
            };
            found.put(lowered)
        })
    }
}
