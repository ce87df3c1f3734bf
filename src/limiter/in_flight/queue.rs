//! The waiters of the keys that have any, in locked shards. A permit is handed to a waiter, so that no
//! newcomer can take it first.

use std::collections::BTreeMap;
use std::task::Waker;

use crossbeam_utils::CachePadded;

use super::semaphores::{Permits, PermitsRequest, Semaphores, WAITING, entered, refusal};
use crate::algorithm::ledger::Ticket;
use crate::decision::Decision;
use crate::engine::new_ticket;
use crate::engine::wait_queue::{WaitQueue, Wakeups};
use crate::store::shard_of;
use crate::store::table::Updated;
use crate::sync::{Mutex, Ordering, fence, unpoisoned};

const KEYS_PER_SHARD: usize = 256;
const MOST_SHARDS: usize = 64;

/// A waiter in its queue.
#[derive(Clone, Copy)]
pub(super) struct Queued {
    pub request: PermitsRequest,
    pub ticket: Ticket,
}

pub(super) enum Joined {
    Admitted(Permits),
    Queued(Queued),
}

type Queue = WaitQueue<PermitsRequest, Result<(), Decision>>;

/// In each shard, the queues by their keys' hashes. None is empty.
pub(super) struct Queues(Box<[CachePadded<Shard>]>);

type Shard = Mutex<BTreeMap<u64, Queue>>;

impl Queues {
    pub(super) fn bytes(&self) -> usize {
        /// About what a queue's tree takes at first, and for each waiter.
        const TREE: usize = 800;
        const PER_WAITER: usize = 100;
        let held = |shard: &CachePadded<Mutex<BTreeMap<u64, Queue>>>| -> usize {
            unpoisoned(shard.lock()).values().map(|queue| TREE + queue.len() * PER_WAITER).sum()
        };
        size_of_val(&*self.0) + self.0.iter().map(held).sum::<usize>()
    }
}

impl Semaphores {
    pub(super) fn queues(&self) -> &Queues {
        self.queues.get().unwrap_or_else(|| {
            let shards = 0..(self.size.capacity() / KEYS_PER_SHARD).clamp(1, MOST_SHARDS);
            let queues = self
                .queues
                .get_or_init(|| Queues(shards.map(|_| Default::default()).collect()).into());
            // SeqCst: see `serve_all`.
            fence(Ordering::SeqCst);
            queues
        })
    }

    /// Runs `work` on the key's queue, under its lock.
    fn with_queue<R>(&self, hash: u64, work: impl FnOnce(&mut Queue, &mut Wakeups) -> R) -> R {
        let (Queues(shards), mut wakeups) = (self.queues(), Wakeups::default());
        let mut shard = unpoisoned(shards[shard_of(hash, shards.len())].lock());
        let queue = shard.entry(hash).or_default();
        let result = work(queue, &mut wakeups);
        if queue.len() == 0 {
            shard.remove(&hash);
        }
        result
    }

    /// Takes a permit now, or a place in a queue of fewer than `max_waiters`, which is at least 1.
    pub(super) fn join(
        &self,
        request: PermitsRequest,
        max_waiters: usize,
        waker: &Waker,
    ) -> Result<Joined, Decision> {
        let Permits { hash, weight } = request.permits;
        self.with_queue(hash, |queue, wakeups| {
            // A later limit has yet to visit this shard.
            let limit = self.limit_of(&request);
            let next = |word| {
                entered(0, weight, limit)?;
                entered(word, weight, limit).or(Some(word | WAITING))
            };
            match self.update(hash, next) {
                Updated::Stored(..WAITING) => Ok(Joined::Admitted(request.permits)),
                Updated::Stored(_) if queue.waiting() < max_waiters => {
                    let ticket = new_ticket();
                    queue.join(ticket, request);
                    queue.set_waker(ticket, Some(waker), wakeups);
                    Ok(Joined::Queued(Queued { request, ticket }))
                }
                Updated::Stored(word) | Updated::Kept(word) => Err(refusal(word, weight, limit)),
                Updated::Full => Err(Decision::table_full(limit)),
            }
        })
    }

    /// The waiter's result, if it has one. Otherwise `waker` is woken when it has.
    pub(super) fn poll(
        &self,
        Queued { request, ticket }: Queued,
        waker: &Waker,
    ) -> Option<Result<Permits, Decision>> {
        self.with_queue(request.permits.hash, |queue, wakeups| {
            queue.set_waker(ticket, Some(waker), wakeups);
            queue.collect(ticket).map(|result| result.map(|()| request.permits))
        })
    }

    /// Takes a waiter out of its queue, with its permit if it had been handed one.
    pub(super) fn give_up(&self, Queued { request, ticket }: Queued) -> Result<Permits, Decision> {
        let Permits { hash, weight } = request.permits;
        let result = self.with_queue(hash, |queue, wakeups| {
            if queue.leave(ticket, wakeups).is_some() {
                self.serve(hash, queue, wakeups);
            }
            queue.collect(ticket)
        });
        let late = || Err(refusal(self.word(hash), weight, self.limit_of(&request)));
        result.unwrap_or_else(late).map(|()| request.permits)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn serve_key(&self, hash: u64) {
        self.with_queue(hash, |queue, wakeups| self.serve(hash, queue, wakeups));
    }

    /// Brings every queue to a new limit.
    pub(super) fn serve_all(&self) {
        // SeqCst: either this sees the first waiter's queue, or that waiter sees the limit.
        fence(Ordering::SeqCst);
        for shard in self.queues.get().into_iter().flat_map(|queues| &queues.0) {
            let mut wakeups = Wakeups::default();
            for (&hash, queue) in unpoisoned(shard.lock()).iter_mut() {
                let never_fits = |(ticket, request): (Ticket, &PermitsRequest)| {
                    let (weight, limit) = (request.permits.weight, self.limit_of(request));
                    entered(0, weight, limit)
                        .is_none()
                        .then(|| (ticket, refusal(self.word(hash), weight, limit)))
                };
                for (ticket, refusal) in queue.iter().filter_map(never_fits).collect::<Vec<_>>() {
                    queue.end(ticket, Err(refusal), &mut wakeups);
                }
                self.serve(hash, queue, &mut wakeups);
            }
        }
    }

    /// Admits waiters from the front for as long as they fit, and closes the queue once it is empty.
    fn serve(&self, hash: u64, queue: &mut Queue, wakeups: &mut Wakeups) {
        while let Some((ticket, head)) = queue.head() {
            // The last waiter's CAS also lets newcomers in again.
            let flag = if queue.waiting() == 1 { 0 } else { WAITING };
            let next = |word| {
                Some(entered(word & !WAITING, head.permits.weight, self.limit_of(head))? | flag)
            };
            let Updated::Stored(_) = self.update(hash, next) else { return };
            queue.end(ticket, Ok(()), wakeups);
            if flag == 0 {
                return;
            }
        }
        self.update(hash, |word| (word >= WAITING).then_some(word & !WAITING));
    }
}
