//! Tokens taken in blocks, for one thread to spend alone.

use std::fmt;
use std::sync::Arc;

use super::Route;
use crate::algorithm::{Figures, Outcome, Request};
use crate::decision::Decision;
use crate::engine::{Call, Engine, Return, Stub};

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
/// refused. A change of policy or tier reaches a lease with its next block.
///
/// An admitted decision's `remaining` is the lease's own stock, and its times are zero.
pub struct Lease {
    route: Route,
    /// Where the last block came from.
    engine: Arc<Engine>,
    block: u64,
    stock: u64,
    /// The last block, which is where all of `stock` comes from.
    stub: Stub,
}

impl Lease {
    pub(crate) fn new(route: Route, block: u64) -> Self {
        Self { engine: route.engine(), route, block, stock: 0, stub: Stub::default() }
    }

    /// Decides a call of cost 1.
    #[inline]
    pub fn check(&mut self) -> Decision {
        self.check_n(1)
    }

    /// Decides a call of `cost`, from the stock if it suffices.
    #[inline]
    pub fn check_n(&mut self, cost: u64) -> Decision {
        match self.stock.checked_sub(cost) {
            Some(stock) => self.stock = stock,
            None => {
                if let Err(refusal) = self.restock(cost) {
                    return refusal;
                }
            }
        }
        Decision::new(Outcome::Allowed, Figures { remaining: self.stock, ..Figures::default() })
    }

    /// Takes a block, or as much of one as there is, and spends `cost`.
    #[cold]
    fn restock(&mut self, cost: u64) -> Result<(), Decision> {
        if let Some(engine) = self.route.moved_from(&self.engine) {
            self.return_stock();
            self.engine = engine;
        }
        // The stock must not make an impossible cost possible.
        let least = if cost > self.engine.policy().burst() { cost } else { cost - self.stock };
        let call = Call::new(self.route.hash, Request::Take { least, most: least.max(self.block) });
        let mut stub = Stub::default();
        let decision = self.engine.decide(call, Some(&mut stub));
        if !decision.is_allowed() {
            return Err(decision);
        }
        (self.stock, self.stub) = (stub.cost - least, stub);
        Ok(())
    }

    fn return_stock(&mut self) {
        self.engine.refund(&self.stub, Return::Tokens(std::mem::take(&mut self.stock)));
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
