//! Where accounts are kept, and how they are opened and closed.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;

use super::Account;
use crate::engine::wait_queue::Wakeups;
use crate::engine::word::Stop;
use crate::engine::{Engine, ONE_EXPIRING, Plan};
use crate::store::{shard_of, spread};
use crate::sync::{Mutex, Ordering, fence, unpoisoned};

const KEYS_PER_SHARD: usize = 256;
const MOST_SHARDS: usize = 64;
/// A shard keeps memory for this many, so that a few receipts at a time allocate nothing.
const FEWEST_ACCOUNTS: usize = 3;
/// The expired accounts that one call closes: some tens of microseconds' work.
const CLOSED_PER_CALL: usize = 128;

/// All accounts of one key are in one shard, and have one hash there.
#[derive(Default)]
struct Open {
    accounts: HashTable<Account>,
    /// The time, hash and salt of each account that only time will close.
    expiring: BTreeSet<(u64, u64, u64)>,
}

struct Shard {
    open: Mutex<Open>,
    /// The first time in `expiring`. Relaxed: it only says when to try the lock.
    next_expiry: AtomicU64,
}

pub(in crate::engine) struct Accounts(Box<[CachePadded<Shard>]>);

impl Accounts {
    fn of(&self, hash: u64) -> &Shard {
        &self.0[shard_of(hash, self.0.len())]
    }
}

impl Engine {
    /// The accounts, if there has ever been one. Call it after changing what waiters wait for.
    fn accounts_in_use(&self) -> Option<&Accounts> {
        // SeqCst: either this sees the first waiter's account, or that waiter sees the change.
        fence(Ordering::SeqCst);
        self.accounts.get()
    }

    /// Runs `work` on the count's account, which is opened and closed as needed.
    pub(in crate::engine) fn with_account<R>(
        &self,
        plan: &Plan,
        hash: u64,
        work: impl FnOnce(&mut Account, &mut Wakeups) -> Result<R, Stop>,
    ) -> Result<R, Stop> {
        let accounts = self.accounts.get().unwrap_or_else(|| self.allocate_accounts());
        let (shard, mut wakeups) = (accounts.of(hash), Wakeups::default());
        let mut open = unpoisoned(shard.open.lock());
        // Under the lock: a change that comes later will find the account.
        self.is_current(plan.version).then_some(()).ok_or(Stop::Outdated)?;
        let is_it = |it: &Account| (it.hash, it.plan.salt) == (hash, plan.salt);
        let entry = open.accounts.entry(spread(hash), is_it, |it| spread(it.hash));
        entry.or_insert_with(|| {
            #[cfg(feature = "shared")]
            self.count_account(hash, 1);
            Account::new(hash, *plan)
        });
        self.visit((shard, &mut open), (hash, plan.salt), &mut wakeups, work)
            .unwrap_or(Err(Stop::Outdated))
    }

    #[cold]
    fn allocate_accounts(&self) -> &Accounts {
        let size = self.settings.pool.size;
        let keys = if size.is_for_few_keys() { 0 } else { size.capacity() };
        let shard =
            |_| CachePadded::new(Shard { open: Mutex::default(), next_expiry: u64::MAX.into() });
        let shards = || (0..(keys / KEYS_PER_SHARD).clamp(1, MOST_SHARDS)).map(shard).collect();
        let accounts = self.accounts.get_or_init(|| Accounts(shards()).into());
        // SeqCst: see `accounts_in_use`.
        fence(Ordering::SeqCst);
        accounts
    }

    /// `None` if the count has no account.
    pub(in crate::engine) fn with_open_account<R>(
        &self,
        hash: u64,
        salt: u64,
        work: impl FnOnce(&mut Account, &mut Wakeups) -> R,
    ) -> Option<R> {
        let (shard, mut wakeups) = (self.accounts.get()?.of(hash), Wakeups::default());
        let mut open = unpoisoned(shard.open.lock());
        self.visit((shard, &mut open), (hash, salt), &mut wakeups, work)
    }

    /// Runs `work` on an open account, and closes that if nothing needs it any more.
    fn visit<R>(
        &self,
        (shard, open): (&Shard, &mut Open),
        (hash, salt): (u64, u64),
        wakeups: &mut Wakeups,
        work: impl FnOnce(&mut Account, &mut Wakeups) -> R,
    ) -> Option<R> {
        let is_it = |it: &Account| (it.hash, it.plan.salt) == (hash, salt);
        let mut entry = open.accounts.find_entry(spread(hash), is_it).ok()?;
        let account = entry.get_mut();
        let result = work(account, wakeups);
        let is_needed = self.sync_account(account, wakeups);
        let expires = if is_needed && !account.has_callers() { account.kept_until } else { 0 };
        let listed = std::mem::replace(&mut account.listed_until, expires);
        if !is_needed {
            entry.remove();
            #[cfg(feature = "shared")]
            self.count_account(hash, -1);
            let enough = 2 * open.accounts.len().max(FEWEST_ACCOUNTS);
            if open.accounts.capacity() > 4 * enough {
                open.accounts.shrink_to(enough, |account| spread(account.hash));
            }
        }
        if listed != expires {
            self.list_expiry((shard, open), (hash, salt), [listed, expires]);
        }
        Some(result)
    }

    #[cold]
    fn list_expiry(
        &self,
        (shard, open): (&Shard, &mut Open),
        (hash, salt): (u64, u64),
        [old, new]: [u64; 2],
    ) {
        let was_empty = open.expiring.is_empty();
        open.expiring.remove(&(old, hash, salt));
        open.expiring.extend((new > 0).then_some((new, hash, salt)));
        shard
            .next_expiry
            .store(open.expiring.first().map_or(u64::MAX, |it| it.0), Ordering::Relaxed);
        // Relaxed: it only asks checks to help.
        match (was_empty, open.expiring.is_empty()) {
            (true, false) => _ = self.slow_path_flags.fetch_add(ONE_EXPIRING, Ordering::Relaxed),
            (false, true) => _ = self.slow_path_flags.fetch_sub(ONE_EXPIRING, Ordering::Relaxed),
            _ => {}
        }
    }

    #[inline]
    pub(in crate::engine) fn help_close_accounts(&self) {
        if self.slow_path_flags() >= ONE_EXPIRING {
            self.close_expired_accounts();
        }
    }

    /// A call's share of closing the accounts that only time closes. It waits for no lock.
    #[inline(never)]
    pub(in crate::engine) fn close_expired_accounts(&self) {
        thread_local!(static NEXT_SHARD: Cell<usize> = const { Cell::new(0) });
        let Some(Accounts(shards)) = self.accounts.get() else { return };
        let next = NEXT_SHARD.try_with(|next| next.replace(next.get().wrapping_add(1)));
        let shard = &shards[next.unwrap_or(0) % shards.len()];
        let expiry = shard.next_expiry.load(Ordering::Relaxed);
        if expiry == u64::MAX {
            return;
        }
        let (now, mut wakeups) = (self.clock.now_unfenced(), Wakeups::default());
        let Some(mut open) = (expiry <= now).then(|| shard.open.try_lock().ok()).flatten() else {
            return;
        };
        for _ in 0..CLOSED_PER_CALL {
            let Some(&(_, hash, salt)) = open.expiring.first().filter(|it| it.0 <= now) else {
                break;
            };
            self.visit((shard, &mut open), (hash, salt), &mut wakeups, |_, _| {});
        }
    }

    /// Runs `work` on each account of the key. Dropping the result wakes whoever is due.
    pub(super) fn each_account_of(
        &self,
        hash: u64,
        work: impl FnMut(&mut Account, &mut Wakeups),
    ) -> Wakeups {
        let shard = self.accounts_in_use().map(|accounts| accounts.of(hash));
        self.each_account_in(shard.into_iter(), Some(hash), work)
    }

    /// Dropping the result wakes whoever is due.
    pub(super) fn each_account(&self, work: impl FnMut(&mut Account, &mut Wakeups)) -> Wakeups {
        let shards = self.accounts_in_use().into_iter().flat_map(|accounts| &accounts.0);
        self.each_account_in(shards.map(|padded| &**padded), None, work)
    }

    fn each_account_in<'a>(
        &self,
        shards: impl Iterator<Item = &'a Shard>,
        hash: Option<u64>,
        mut work: impl FnMut(&mut Account, &mut Wakeups),
    ) -> Wakeups {
        let (mut wakeups, name) = (Wakeups::default(), |it: &Account| (it.hash, it.plan.salt));
        for shard in shards {
            let mut open = unpoisoned(shard.open.lock());
            let names: Vec<_> = match hash {
                Some(hash) => open
                    .accounts
                    .iter_hash(spread(hash))
                    .map(name)
                    .filter(|it| it.0 == hash)
                    .collect(),
                None => open.accounts.iter().map(name).collect(),
            };
            for name in names {
                self.visit((shard, &mut open), name, &mut wakeups, &mut work);
            }
        }
        wakeups
    }

    /// It also closes those that have expired.
    pub(in crate::engine) fn account_bytes(&self) -> usize {
        self.each_account(|_, _| {});
        let bytes = |shard: &CachePadded<Shard>| {
            let open = unpoisoned(shard.open.lock());
            size_of_val(shard)
                + open.accounts.allocation_size()
                + open.accounts.iter().map(Account::bytes).sum::<usize>()
        };
        self.accounts.get().into_iter().flat_map(|accounts| &accounts.0).map(bytes).sum()
    }
}
