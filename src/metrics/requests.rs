//! Counts of requests, kept by each thread in a cache line of its own.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use metrics::{counter, describe_counter};
use thread_local::ThreadLocal;

use crate::Outcome;
use crate::sync::unpoisoned;

const ADMITTED: &str = "dripgate_requests_admitted_total";
const REFUSED: &str = "dripgate_requests_refused_total";
const UNUSABLE: &str = "dripgate_forwarding_header_unusable_total";

/// What became of a request.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    Admitted,
    Limited,
    Impossible,
    Blocked,
    TableFull,
    Unavailable,
    Unsupported,
    NoKey,
    NoPeerAddress,
    HeaderMissing,
    HeaderMalformed,
    TooManyHops,
    UntrustedHop,
}

/// Every event, with its metric and its `reason` label.
const EVENTS: [(Event, &str, Option<&str>); 13] = [
    (Event::Admitted, ADMITTED, None),
    (Event::Limited, REFUSED, Some("limited")),
    (Event::Impossible, REFUSED, Some("impossible")),
    (Event::Blocked, REFUSED, Some("blocked")),
    (Event::TableFull, REFUSED, Some("table_full")),
    (Event::Unavailable, REFUSED, Some("unavailable")),
    (Event::Unsupported, REFUSED, Some("unsupported")),
    (Event::NoKey, REFUSED, Some("no_key")),
    (Event::NoPeerAddress, REFUSED, Some("no_peer_address")),
    (Event::HeaderMissing, UNUSABLE, Some("missing")),
    (Event::HeaderMalformed, UNUSABLE, Some("malformed")),
    (Event::TooManyHops, UNUSABLE, Some("too_many_hops")),
    (Event::UntrustedHop, UNUSABLE, Some("untrusted")),
];

impl From<Outcome> for Event {
    #[inline]
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Allowed => Self::Admitted,
            Outcome::Limited => Self::Limited,
            Outcome::Impossible => Self::Impossible,
            Outcome::Blocked => Self::Blocked,
            Outcome::TableFull => Self::TableFull,
            Outcome::Unavailable => Self::Unavailable,
            Outcome::Unsupported => Self::Unsupported,
        }
    }
}

#[derive(Default)]
pub(crate) struct RequestCounters {
    /// A thread that ends leaves its counts here, for the next new thread to add to.
    threads: ThreadLocal<CachePadded<[AtomicU64; EVENTS.len()]>>,
    /// Only increments are published, so that rules on one limiter add up.
    published: Mutex<[u64; EVENTS.len()]>,
}

impl RequestCounters {
    #[inline]
    pub(crate) fn count(&self, event: Event) {
        let count = &self.threads.get_or_default()[event as usize];
        // Relaxed: only this thread writes it, and it publishes nothing else.
        count.store(count.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
    }

    pub(crate) fn publish(&self, limiter: &str, is_dry_run: bool, counts_headers: bool) {
        describe_counter!(ADMITTED, "Requests that the limiter admitted.");
        describe_counter!(
            REFUSED,
            "Requests that the limiter refused, or in a dry run would have."
        );
        describe_counter!(UNUSABLE, "Requests whose forwarding header did not name the client.");
        let dry_run = if is_dry_run { "true" } else { "false" };
        let mut published = unpoisoned(self.published.lock());
        for (event, metric, reason) in EVENTS {
            if metric == UNUSABLE && !counts_headers {
                continue;
            }
            // Relaxed: a count that is missed now is in the next total.
            let counts = self.threads.iter().map(|it| it[event as usize].load(Ordering::Relaxed));
            let total = counts.fold(0, u64::wrapping_add);
            let fresh =
                total.wrapping_sub(std::mem::replace(&mut published[event as usize], total));
            let mut labels = vec![("limiter", limiter.to_owned()), ("dry_run", dry_run.to_owned())];
            labels.extend(reason.map(|reason| ("reason", reason.to_owned())));
            counter!(metric, &labels).increment(fresh);
        }
    }
}
