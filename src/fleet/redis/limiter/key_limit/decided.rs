//! A call's decision, and what it takes to give its charge back.

use crate::algorithm::{ConstantGauge, Figures, Outcome, grant};
use crate::decision::Decision;
use crate::fleet::redis::limiter::unsent_cost::UnsentCost;
use crate::fleet::redis::wire::{BlockNotice, Operation, RefundToken, Reply};
use crate::limiter::Receipt;

pub(crate) struct Decided {
    pub decision: Decision,
    pub charged: u64,
    pub refund_route: RefundRoute,
}

/// Where a refund goes.
pub(crate) enum RefundRoute {
    Nowhere,
    Server(RefundToken),
    /// `fetched` is the part that the server charged for this call alone, which goes back there.
    Stock {
        until: u64,
        fetched: Option<(RefundToken, u64)>,
    },
    /// To the local share, which counted the cost `weight` times, and out of what is unsent.
    Fallback {
        receipt: Box<Receipt>,
        weight: u64,
        unsent: Option<UnsentCost>,
    },
}

impl Decided {
    pub(crate) fn uncharged(decision: Decision) -> Self {
        Self { decision, charged: 0, refund_route: RefundRoute::Nowhere }
    }

    /// Admits whatever fits `capacity`, and counts nothing.
    pub(super) fn uncounted(capacity: u64, operation: Operation) -> Self {
        let (gauge, request) = (ConstantGauge(capacity), operation.request());
        let grant = grant(&gauge, request);
        let decision = Decision::new(grant.outcome, Figures::read(&gauge, 0, request, grant));
        Self { decision, charged: grant.cost, refund_route: RefundRoute::Nowhere }
    }

    /// The server's reply to `operation`.
    pub(crate) fn of(
        Reply { decision, block, charged, token, .. }: Reply,
        operation: Operation,
    ) -> Self {
        let refund_route = token.map_or(RefundRoute::Nowhere, RefundRoute::Server);
        match block {
            BlockNotice::Started(left) => {
                Self::uncharged(decision.during_block(Outcome::Limited, left))
            }
            _ => Self { decision, charged, refund_route }.during_block(operation, block.left()),
        }
    }

    /// What the policy's answer becomes if the key is blocked for `left` nanoseconds more.
    pub(super) fn during_block(self, operation: Operation, left: u64) -> Self {
        if left == 0 {
            self
        } else if operation.heeds_blocks() {
            Self::uncharged(self.decision.during_block(Outcome::Blocked, left))
        } else {
            Self { decision: self.decision.during_block(self.decision.outcome(), left), ..self }
        }
    }
}
