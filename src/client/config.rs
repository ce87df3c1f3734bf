//! What a layer was told, and what follows from it for a request and a response.

use std::sync::Arc;
use std::time::Duration;

use http::response::Parts;
use http::{Request, StatusCode};

use super::PerLimit;
use super::backoff::{Backoff, SentAt};
use super::queue::{Queues, limit_key};
use super::reservation::Reservation;
use super::retry_after::requested_wait;
use super::waiter::Waiter;
use crate::limiter::Route;
use crate::pace::Pacer;
use crate::{DirectLimiter, Receipt};

type FromRequest<B, T> = Arc<dyn Fn(&Request<B>) -> T + Send + Sync>;
type FromResponse<T> = Arc<dyn Fn(&Parts) -> Option<T> + Send + Sync>;

/// One limiter, and what a request takes from it.
pub(super) struct Rule<B> {
    pacer: FromRequest<B, Pacer>,
    pub cost: FromRequest<B, u64>,
    pub settle: Option<FromResponse<u64>>,
    /// Whether it is one limit for all requests.
    is_shared: bool,
}

impl<B> Rule<B> {
    pub(super) fn by_key(pacer: impl Fn(&Request<B>) -> Pacer + Send + Sync + 'static) -> Self {
        Self { pacer: Arc::new(pacer), cost: Arc::new(|_| 1), settle: None, is_shared: false }
    }

    pub(super) fn shared(limiter: DirectLimiter) -> Self {
        Self { is_shared: true, ..Self::by_key(move |_| limiter.pacer()) }
    }

    fn reservation_for(&self, request: &Request<B>) -> Reservation {
        Reservation::new((self.pacer)(request).route, (self.cost)(request), self.is_shared)
    }
}

impl<B> Clone for Rule<B> {
    fn clone(&self) -> Self {
        let (pacer, cost, settle) = (self.pacer.clone(), self.cost.clone(), self.settle.clone());
        Self { pacer, cost, settle, ..*self }
    }
}

/// A request that is on its way. Dropping it keeps the charge.
pub(super) struct Sent {
    /// The limit and key that the response may block.
    route: Route,
    at: SentAt,
    receipts: PerLimit<Receipt>,
}

pub(super) struct Config<B> {
    /// Never empty. The first takes the server's blocks.
    pub rules: Vec<Rule<B>>,
    pub max_wait: Option<Duration>,
    pub max_block: Duration,
    pub default_block: Duration,
    pub read_block: Option<FromResponse<Duration>>,
    queues: Arc<Queues>,
    backoff: Backoff,
}

impl<B> Config<B> {
    pub(super) fn new(rule: Rule<B>) -> Self {
        Self {
            rules: vec![rule],
            max_wait: None,
            max_block: Duration::from_secs(3_600),
            default_block: Duration::from_secs(1),
            read_block: None,
            queues: Arc::default(),
            backoff: Backoff::default(),
        }
    }

    /// A copy to change. It has queues of its own, since all in a queue must have the same rules.
    pub(super) fn fork(&self) -> Self {
        let (rules, read_block) = (self.rules.clone(), self.read_block.clone());
        Self { rules, read_block, queues: Arc::default(), backoff: Backoff::default(), ..*self }
    }

    pub(super) fn waiter_for(&self, request: &Request<B>) -> Waiter {
        let reservations = self.rules.iter().map(|rule| rule.reservation_for(request));
        Waiter::new(reservations.collect(), self.queues.clone(), self.max_wait)
    }

    /// Notes that a waiter's request is sent now.
    pub(super) fn sent(&self, waiter: &Waiter, receipts: PerLimit<Receipt>) -> Sent {
        Sent { route: waiter.route().clone(), at: self.backoff.now(), receipts }
    }

    /// Blocks for as long as the response asks, and settles by it.
    pub(super) fn finish(&self, sent: Sent, response: &Parts) {
        // The block comes first, since a refund lets others go.
        let block = self.block_after(&sent, response).min(self.max_block);
        if !block.is_zero() {
            // The limiter counts a block that it has no room for. The response is good either way.
            let _ = sent.route.engine.block_for(sent.route.key.hash, block);
        }
        for (rule, receipt) in self.rules.iter().zip(sent.receipts) {
            if let Some(actual) = rule.settle.as_ref().and_then(|settle| settle(response)) {
                receipt.settle(actual);
            }
        }
    }

    fn block_after(&self, sent: &Sent, response: &Parts) -> Duration {
        let (key, status) = (limit_key(&sent.route), response.status);
        if !status.is_client_error() && !status.is_server_error() {
            self.backoff.succeeded(key, sent.at);
        }
        let own = self.read_block.as_ref().and_then(|read| read(response));
        match own.or_else(|| requested_wait(status, &response.headers)) {
            Some(named) => named,
            None if status == StatusCode::TOO_MANY_REQUESTS => {
                self.backoff.refused(key, sent.at, self.default_block)
            }
            None => Duration::ZERO,
        }
    }
}
