//! Tokens taken in blocks, for one thread to spend alone.

use std::fmt;

use super::{Charge, Route};
use crate::algorithm::{Figures, Outcome, Request};
use crate::decision::Decision;
use crate::engine::{Admitted, ChargeRecord};
use crate::policy::Algorithm;

/// A lease that has taken this many blocks is hot, and takes the rest as a check would: without the
/// lock that an exact refund needs.
const BLOCKS_WITH_RECEIPTS: u64 = 16;

/// One thread's stock of a very hot limit. It takes tokens a block at a time, spends them without
/// touching shared memory or the clock, and refunds the rest when dropped.
///
/// ```
/// use dripgate::DirectLimiter;
///
/// let limiter = DirectLimiter::new("1000/h".parse()?);
/// let mut lease = limiter.lease(100);
/// assert!(lease.check().is_allowed());
/// assert_eq!(limiter.peek().remaining(), 900);
/// drop(lease);
/// assert_eq!(limiter.peek().remaining(), 999);
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// Every token spent was first admitted by the limiter, so the long-run rate holds. But a token
/// can be spent long after it was taken: with `n` leases, any span of time can see up to
/// `n * (block - 1)` more than the policy alone allows, and as many can sit idle while others are
/// refused. A change of policy or tier reaches a lease when it next restocks, and
/// [`block_for`](crate::Limiter::block_for) at once. A leaky bucket lends
/// nothing ahead, since its calls must be spaced: there each call goes to the limiter.
///
/// An admitted decision counts the lease's own stock, out of one block, and its times are zero.
pub struct Lease {
    route: Route,
    block: u64,
    stock: u64,
    blocks_taken: u64,
    /// The last block, which is where all of `stock` comes from.
    last: Charge,
}

impl Lease {
    pub(crate) fn new(route: Route, block: u64) -> Self {
        let last = Charge {
            engine: route.engine.clone(),
            record: ChargeRecord::nothing(route.key),
            weight: 1,
        };
        Self { route, block, stock: 0, blocks_taken: 0, last }
    }

    /// Decides a call of cost 1.
    #[inline]
    pub fn check(&mut self) -> Decision {
        self.check_n(1)
    }

    /// Decides a call of `cost`, from the stock if it suffices.
    #[inline]
    pub fn check_n(&mut self, cost: u64) -> Decision {
        if self.last.engine.has_blocks()
            && let Some(refusal) = self.refusal_by_block(cost)
        {
            return crate::limiter::report::decided(&self.route.engine, self.route.key, refusal);
        }
        match self.stock.checked_sub(cost) {
            Some(stock) => self.stock = stock,
            None => {
                if let Err(refusal) = self.restock(cost) {
                    return crate::limiter::report::decided(
                        &self.route.engine,
                        self.route.key,
                        refusal,
                    );
                }
            }
        }
        let (limit, remaining) = (self.block, self.stock);
        let used = limit.saturating_sub(remaining);
        Decision::new(Outcome::Allowed, Figures { limit, used, remaining, ..Figures::default() })
    }

    #[cold]
    fn refusal_by_block(&mut self, cost: u64) -> Option<Decision> {
        (cost > 0 && self.route.is_blocked()).then(|| self.return_stock())?;
        Some(self.route.engine.peek_n(self.route.key, cost)).filter(|peeked| !peeked.is_allowed())
    }

    /// Takes a block, or as much of one as there is, and spends `cost`.
    #[cold]
    fn restock(&mut self, cost: u64) -> Result<(), Decision> {
        let policy = self.route.policy();
        if !self.last.record.policy.carries_over_to(&policy) {
            self.return_stock();
        }
        // The stock must not make an impossible cost possible.
        let least = if cost > policy.burst() { cost } else { cost - self.stock };
        let most = if policy.algorithm() == Algorithm::LeakyBucket { least } else { self.block };
        let request = Request::Take { least, most: most.max(least) };
        let Route { engine, key } = &self.route;
        let Admitted { record, .. } = match self.blocks_taken < BLOCKS_WITH_RECEIPTS {
            true => engine.admit(*key, request)?,
            false => engine.admit_without_account(*key, request)?,
        };
        self.blocks_taken += 1;
        self.last.refund(0);
        (self.stock, self.last.record) = (record.cost - least, record);
        Ok(())
    }

    fn return_stock(&mut self) {
        self.last.refund(std::mem::take(&mut self.stock));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.return_stock();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lease = f.debug_struct("Lease");
        lease.field("block", &self.block).field("stock", &self.stock).finish_non_exhaustive()
    }
}
