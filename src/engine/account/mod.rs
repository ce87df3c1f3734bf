//! The counts that have waiters or open receipts. Each has an [`Account`] for that long, behind a
//! short lock, and a flag that sends every call on it here (P4).

mod bucket;
mod calls;
mod only_receipt;
mod opener;
mod queue;
mod shards;
#[cfg(feature = "shared")]
mod shared;
mod waiter;
mod window;

use super::change::Usage;
use super::plan::NO_ID;
use super::wait_queue::Wakeups;
use super::word::{Count, Reading, Stop};
use super::{Engine, Plan};
use crate::algorithm::bucket::BucketGauge;
use crate::algorithm::ledger::{Layers, Ledger, Serial};
use crate::policy::Algorithm;
use crate::store::table::Change;
use opener::Opener;
use queue::Queue;
pub(super) use shards::Accounts;
pub(crate) use waiter::WaitStatus;

/// Nothing wakes a waiter when another process lifts a limit, the wall clock is set or the machine
/// wakes. Where those matter, the head looks each second.
const LONGEST_BLIND_SLEEP: u64 = 1_000_000_000;

pub(super) struct Account {
    hash: u64,
    /// The plan that the count is in, under the limit of the last call or of the first waiter.
    plan: Plan,
    is_flagged: bool,
    /// Whether its last receipt has cleared the flag, so that it has only to be removed.
    is_closed: bool,
    /// Whether a credit has lowered its window or log.
    is_credited: bool,
    /// The time to which the ledger has been played.
    time: u64,
    /// When the key's block ends, as the ledger last saw it. Zero if it had none.
    blocked_until: u64,
    /// A window or a log uses only its layers.
    ledger: Option<Ledger>,
    queue: Option<Box<Queue>>,
    opener: Opener,
    /// Until then it is kept for a cancelled turn, or for a plan that has no id.
    kept_until: u64,
    /// The time under which its shard lists it as expiring, or zero.
    listed_until: u64,
    #[cfg(feature = "shared")]
    shared: Option<Box<shared::SharedAccount>>,
}

impl Account {
    fn new(hash: u64, plan: Plan) -> Self {
        let (is_flagged, time, blocked_until, kept_until, listed_until) = Default::default();
        Self {
            hash,
            plan,
            is_flagged,
            is_closed: false,
            is_credited: false,
            time,
            blocked_until,
            ledger: None,
            queue: None,
            opener: Opener::default(),
            kept_until,
            listed_until,
            #[cfg(feature = "shared")]
            shared: None,
        }
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.waiters.waiting() > 0)
    }

    fn has_turns(&self) -> bool {
        self.ledger.as_ref().is_some_and(Ledger::has_turns)
    }

    pub(super) fn waiting_cost(&self) -> i128 {
        self.queue.as_ref().map_or(0, |queue| queue.total)
    }

    pub(super) fn layers(&mut self) -> &mut Layers {
        &mut self.ledger.get_or_insert_with(|| Ledger::new(0)).layers
    }

    /// Notes a charge that has gone into the layers.
    fn note_charge(&mut self, receipt: Option<Serial>, time: u64, before: &Reading) {
        if self.plan.params.algorithm == Algorithm::FixedWindowFromFirst {
            self.opener.charged(receipt, time, before.has_recovered());
        }
    }

    pub(super) fn plan(&self) -> &Plan {
        &self.plan
    }

    /// After a restore: puts `units` of the count out of the open receipts' reach.
    #[cfg(feature = "save")]
    pub(super) fn keep(&mut self, units: u64, is_stored: bool) {
        self.is_flagged |= is_stored && !self.plan.is_log();
        if is_stored {
            self.opener = Opener::default();
        }
        if let Some(ledger) = &mut self.ledger {
            ledger.layers.keep(units.into());
        }
    }

    fn has_callers(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.waiters.len() > 0)
            || self.ledger.as_ref().is_some_and(|ledger| ledger.open_receipts() > 0)
    }

    /// The count, for a call under `plan`.
    pub(super) fn count<'a>(&'a self, plan: &'a Plan) -> Count<'a> {
        Count { plan, hash: self.hash, account: Some(&self.plan) }
    }

    /// What it holds besides its own size.
    fn bytes(&self) -> usize {
        /// About what the trees of a queue or of reserved turns take at first, and for each item.
        const TREES: usize = 1_500;
        const PER_ITEM: usize = 150;
        let receipts = self.ledger.as_ref().map_or(0, Ledger::open_receipts).saturating_sub(1);
        let waiters = self.queue.as_ref().map_or(0, |queue| queue.waiters.len());
        let trees = usize::from(self.queue.is_some()) + usize::from(self.has_turns());
        trees * TREES + (receipts + waiters) * PER_ITEM
    }
}

impl Engine {
    /// Runs `work` on the account's count, under the plan that the account keeps. That plan's id is
    /// not freed while the account has it, so only records can be outdated.
    fn on_account_count<R>(
        &self,
        account: &Account,
        mut work: impl FnMut(Count<'_>) -> Result<R, Stop>,
    ) -> Option<R> {
        loop {
            match work(account.count(&Plan { version: self.version(), ..account.plan })) {
                Err(Stop::Outdated) => {}
                result => return result.ok(),
            }
        }
    }

    /// Brings the flag and the head's alarm up to date. False if the account is to be closed.
    fn sync_account(&self, account: &mut Account, wakeups: &mut Wakeups) -> bool {
        if account.is_closed {
            return false;
        }
        account.queue.take_if(|queue| queue.waiters.len() == 0);
        if let Some(queue) = &mut account.queue {
            // Whatever let the last head go, the next must know its turn.
            queue.alert_front(wakeups);
        }
        if account.plan.lacks_id() && account.is_flagged && !account.has_callers() {
            let word = self.on_account_count(account, |count| self.read_word(count));
            let recovers =
                word.filter(|word| word.plan.id == NO_ID).map_or(0, |word| word.recovers_at());
            account.kept_until = account.kept_until.max(recovers);
        }
        let is_kept = account.kept_until > 0 && account.kept_until > self.clock.now();
        let is_needed = account.has_callers() || is_kept;
        // Any word that was stored under the lock has the flag, so one that closes always clears it.
        let has_flag = !account.plan.params.algorithm.stores_nothing() && !self.is_shared();
        if has_flag && !(is_needed && account.is_flagged) {
            let flagged = self.on_account_count(account, |count| match count.plan.is_log() {
                true => self.flag_log(count, is_needed),
                false => self.flag_word(count, is_needed),
            });
            account.is_flagged = is_needed && flagged.is_some();
        }
        is_needed
    }

    /// Brings an account up to date: applies `edit`, lets go the waiters that are due, and wakes the
    /// next if its turn has moved up. This is the one gate through which waiters leave.
    fn serve_after(
        &self,
        account: &mut Account,
        wakeups: &mut Wakeups,
        edit: impl FnOnce(&mut Account, Option<&BucketGauge>, &mut Wakeups),
    ) {
        let mut edit = Some(edit);
        let mut edit_once = |account: &mut _, bucket: Option<&BucketGauge>, wakeups: &mut _| {
            if let Some(edit) = edit.take() {
                edit(account, bucket, wakeups);
            }
        };
        if account.plan.is_bucket() && !self.is_shared() {
            while !self.serve_bucket(account, wakeups, &mut edit_once) {}
        }
        edit_once(account, None, wakeups);
        #[cfg(feature = "shared")]
        if account.plan.is_bucket() && self.is_shared() {
            self.serve_shared_bucket(account, wakeups);
        }
        if !account.plan.is_bucket() {
            self.serve_window(account, wakeups);
        }
        if let Some(queue) = &mut account.queue {
            if self.is_shared()
                || account.plan.params.algorithm.is_calendar() && self.clock.is_real()
            {
                queue.head_alarm = queue.head_alarm.min(self.clock.now() + LONGEST_BLIND_SLEEP);
            }
            queue.head_alarm = queue.head_alarm.min(queue.next_forecast.unwrap_or(u64::MAX));
            queue.alert_front(wakeups);
        }
    }

    pub(super) fn serve(&self, account: &mut Account, wakeups: &mut Wakeups) {
        self.serve_after(account, wakeups, |_, _, _| {});
    }

    /// The same after the count has fallen, or changed in a way that no forecast knows of.
    pub(super) fn serve_anew(&self, account: &mut Account, wakeups: &mut Wakeups) {
        if let Some(queue) = &mut account.queue {
            queue.forecast_is_stale = true;
        }
        self.serve(account, wakeups);
    }

    /// Finds every waiter's turn anew, and ends the waits that are now late or belong elsewhere.
    fn reschedule(&self, account: &mut Account, wakeups: &mut Wakeups) {
        if let Some(queue) = &mut account.queue {
            queue.next_forecast = None;
        }
        self.serve_after(account, wakeups, |account, bucket, wakeups| match bucket {
            Some(bucket) => self.forecast_bucket_turns(account, bucket.now(), wakeups),
            // In a shared file, only the head of a bucket's queue has a turn.
            None if account.plan.is_bucket() => {}
            None => self.forecast_window_turns(account, wakeups),
        });
    }

    /// The same at once in a short queue, and otherwise as soon as that has been paid for.
    fn reschedule_soon(&self, account: &mut Account, wakeups: &mut Wakeups) {
        let Some(queue) = &mut account.queue else { return };
        if queue.may_visit_all(true) {
            return self.reschedule(account, wakeups);
        }
        queue.forecast_soon(self.clock.now());
        self.serve_anew(account, wakeups);
    }

    /// Lets go the key's waiters that are due.
    pub(super) fn serve_key(&self, hash: u64) {
        drop(self.each_account_of(hash, |account, wakeups| self.serve_anew(account, wakeups)));
    }

    /// Looks at the key's waiters after its block has changed.
    pub(super) fn follow_block(&self, hash: u64) {
        drop(self.each_account_of(hash, |account, wakeups| self.reschedule_soon(account, wakeups)));
    }

    /// For before a change, which must not reach back to turns that have come. Dropping the result
    /// wakes whoever is due.
    pub(super) fn serve_all(&self) -> Wakeups {
        self.each_account(|account, wakeups| self.serve(account, wakeups))
    }

    /// For after a change. Dropping the result wakes whoever is due.
    pub(crate) fn reschedule_all(&self) -> Wakeups {
        self.each_account(|account, wakeups| self.reschedule(account, wakeups))
    }

    /// Has `change` change one key's policy, with its waiters served before and rescheduled after.
    #[cfg(feature = "tiers")]
    pub(super) fn around_waiters(&self, hash: u64, change: impl FnOnce()) -> [Wakeups; 2] {
        let due = self.each_account_of(hash, |account, wakeups| self.serve(account, wakeups));
        change();
        [due, self.each_account_of(hash, |account, wakeups| self.reschedule(account, wakeups))]
    }

    /// Brings every account to the plans that have replaced theirs.
    pub(super) fn convert_accounts(&self, usage: Usage) -> Wakeups {
        self.each_account(|account, _| self.follow_change(account, usage))
    }

    /// The same for one. False if the count has no account.
    pub(super) fn convert_account(&self, hash: u64, salt: u64, usage: Usage) -> bool {
        self.with_open_account(hash, salt, |account, _| self.follow_change(account, usage))
            .is_some()
    }

    fn follow_change(&self, account: &mut Account, usage: Usage) {
        if !account.plan.params.algorithm.fits_a_word() || self.is_shared() {
            return;
        }
        let (mut converted, waiting) =
            (None, account.waiting_cost().clamp(0, u64::MAX.into()) as u64);
        self.on_account_count(account, |count| {
            self.update_word(count, (0, None), &mut |found| {
                let new = self.successor(&found.plan).filter(|new| new.salt == found.plan.salt);
                // The account outlives a count that is forgotten, and needs a plan that does too.
                let permanent =
                    || self.plan_of_owner(found.plan.policy, found.plan.owner, found.plan.pool);
                let fallback = || found.converted(&new.unwrap_or_else(permanent));
                let next = self.after_change(found, waiting, usage).unwrap_or_else(fallback);
                let next =
                    Reading { plan: next.plan.limited_as(&new.unwrap_or(found.plan)), ..next };
                converted = Some((*found, next));
                let is_changed = found.is_stored && !next.plan.reads_as(&found.plan);
                if is_changed { next.put(next.state) } else { Change::None }
            })
        });
        if let Some((found, next)) = converted {
            self.follow_conversion(account, found, &next.plan);
        }
    }

    /// Forgets what the count has used. False if it has no account.
    pub(super) fn clear_account(&self, hash: u64, salt: u64) -> bool {
        let clear = |account: &mut Account, _: &mut Wakeups| {
            self.on_account_count(account, |count| match count.plan.is_log() {
                true => self.with_log(count, |log, _| log.clear()),
                false => self.update_word(count, (0, None), &mut |found| match found.is_stored {
                    true => found.put(0),
                    false => Change::None,
                }),
            });
            if let Some(ledger) = &mut account.ledger {
                ledger.clear();
            }
            account.kept_until = 0;
        };
        self.with_open_account(hash, salt, clear).is_some()
    }

    /// The hash and the plan of each count whose word has no id, and whether it is in debt.
    pub(super) fn counts_without_id(&self) -> Vec<(u64, Plan, bool)> {
        let mut counts = Vec::new();
        self.each_account(|account, _| {
            if account.plan.lacks_id() {
                // A credit or a faster rate can end the debt before the account expires.
                let word = self.on_account_count(account, |count| self.read_word(count));
                let is_in_debt = word.is_some_and(|it| it.plan.id == NO_ID && !it.has_recovered());
                counts.push((account.hash, account.plan, is_in_debt));
            }
        });
        counts
    }
}
