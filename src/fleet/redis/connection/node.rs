//! One server's queue. Calls that are waiting at the same moment go out as one script, which
//! spreads the script's fixed cost over them.

use std::cmp::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{join, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until};

use super::answer::{Caller, Undecided};
use super::backlog::Backlog;
use super::context::{Deployment, StoreContext};
use super::endpoint::Endpoint;
use super::link::Link;
use super::session::{Failure, LateReply};
use crate::fleet::redis::wire::ScriptCall;

/// Keeps one script under about a millisecond of the server's time.
const MOST_CALLS: usize = 128;
/// The most limits in one call. With `MOST_CALLS`, a script's keys can be counted in 15 bits.
pub(crate) const MOST_LIMITS: usize = 32;
/// With this many scripts under way the server has work enough, so calls gather for the next.
const AMPLE_FLIGHTS: usize = 2;
/// They gather no longer than this, which matters when the server is far away.
const LONGEST_GATHERING: Duration = Duration::from_millis(1);
/// Further calls wait in the queue, where an overload can still shed them. This many keep a server
/// busy from 30 ms away.
const MOST_CALLS_IN_FLIGHT: usize = 4_096;
const MOST_REDIRECTS: u8 = 4;

/// Dropping a job tells its caller that the server did not run it.
pub(super) struct Job {
    pub call: ScriptCall,
    /// When an overloaded node sheds it, if it has not been sent.
    pub deadline: Option<Instant>,
    pub caller: Caller,
    pub redirects: u8,
    /// Whether it follows a slot that is still on its way to this server.
    pub is_asking: bool,
    /// Whether it gets a script to itself, since its slot is moving.
    pub is_alone: bool,
}

impl Job {
    fn hash_tag(&self) -> Option<&str> {
        self.call.keys().next()?.split(['{', '}']).nth(1)
    }
}

/// Where a node sends the jobs that it cannot serve as they are.
pub(super) trait Router: Send + Sync {
    /// False if the owner of the job's slot is away or unknown.
    fn submit(&self, job: Job) -> bool;

    /// The node at `host:port`, to which the server `from` has sent a call in a slot.
    fn redirected(
        self: Arc<Self>,
        from: &Endpoint,
        target: (&str, u16),
        is_asking: bool,
    ) -> Option<Arc<Node>>;
}

pub(super) struct Node {
    pub link: Arc<Link>,
    jobs: mpsc::UnboundedSender<Job>,
    watcher: AbortHandle,
}

impl Node {
    pub(super) fn start(
        server: Endpoint,
        owned_slot: u16,
        context: &Arc<StoreContext>,
        router: Weak<dyn Router>,
    ) -> Self {
        let link = Arc::new(Link::new(server, context.clone(), owned_slot));
        // Its length is bounded by time: a backlog that keeps growing is shed.
        let (jobs, queue) = mpsc::unbounded_channel();
        context.runtime.spawn(drive(link.clone(), queue, router));
        let watch = join(link.clone().watch(), link.clone().relay_block_changes());
        let watcher = context.runtime.spawn(watch).abort_handle();
        Self { link, jobs, watcher }
    }

    /// False if the server is away.
    pub(super) fn submit(&self, job: Job) -> bool {
        self.link.is_up() && self.jobs.send(job).is_ok()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.watcher.abort();
    }
}

/// Sends jobs in the order given, until the node is dropped and the last one is answered.
async fn drive(link: Arc<Link>, mut queue: mpsc::UnboundedReceiver<Job>, router: Weak<dyn Router>) {
    let (link, router, context) = (&*link, &router, &*link.context);
    let (mut flights, mut calls_in_flight) = (FuturesUnordered::new(), 0);
    let (mut gather_until, mut backlog) = (Instant::now(), Backlog::Clear);
    loop {
        let gathers = flights.len() >= AMPLE_FLIGHTS
            && queue.len() < MOST_CALLS
            && Instant::now() < gather_until;
        let has_room = calls_in_flight < MOST_CALLS_IN_FLIGHT;
        let mut jobs = Vec::new();
        tokio::select! {
            biased;
            Some(calls) = flights.next() => calls_in_flight -= calls,
            () = sleep_until(gather_until), if gathers => {}
            received = queue.recv_many(&mut jobs, MOST_CALLS), if has_room && !gathers => {
                if received == 0 {
                    break;
                }
                let now = Instant::now();
                backlog.observe(queue.len(), now, context.patience());
                // Calls that have waited out their timeout make way for those that have not.
                let is_overdue = |job: &mut Job| job.deadline.is_some_and(|it| it < now);
                if backlog.is_overload() && link.is_up() && jobs.iter_mut().any(is_overdue) {
                    context.report(link.endpoint.address(), &"calls come faster than it answers");
                    for mut job in jobs.extract_if(.., is_overdue) {
                        job.caller.tell(Err(Undecided::Shed));
                    }
                }
                let calls = jobs.len();
                (gather_until, calls_in_flight) = (now + LONGEST_GATHERING, calls_in_flight + calls);
                let scripts = by_script(jobs, context.deployment.is_sharded());
                let flight = join_all(scripts.map(|jobs| send(link, jobs, router)));
                flights.push(flight.map(move |_| calls));
            }
        }
    }
    while flights.next().await.is_some() {}
}

/// Splits jobs into those that one script can serve, keeping each key's in order.
fn by_script(mut jobs: Vec<Job>, is_sharded: bool) -> impl Iterator<Item = Vec<Job>> {
    let order = move |job: &Job, other: &Job| {
        let place = |job: &Job| (job.call.slot, job.is_asking, job.is_alone);
        // Shards behind one endpoint may part the tags of one slot.
        let by_tag = || is_sharded.then(|| job.hash_tag().cmp(&other.hash_tag()));
        place(job).cmp(&place(other)).then_with(|| by_tag().unwrap_or(Ordering::Equal))
    };
    jobs.sort_by(order);
    std::iter::from_fn(move || {
        let last = jobs.last()?;
        let start = jobs.partition_point(|job| order(job, last).is_lt());
        Some(if jobs[start].is_alone { vec![jobs.remove(start)] } else { jobs.split_off(start) })
    })
}

async fn send(link: &Link, jobs: Vec<Job>, router: &Weak<dyn Router>) {
    let (Some(mut session), Some(first)) = (link.session(), jobs.first()) else { return };
    let calls = jobs.iter().map(call_of);
    let answer = link.run(&mut session, calls, first.is_asking, link.context.timeout).await;
    let Failure { error, late_reply, .. } = match answer {
        // The fallback has been deciding, and this answer knows nothing of what it admitted.
        Ok(answer) if session.has_failed() => {
            return leave_unanswered(jobs, Box::pin(async { Some(answer) })).await;
        }
        Ok(answer) => {
            let mut answer = answer.replies();
            for Job { call, mut caller, .. } in jobs {
                caller.tell(answer.of(&call).map_err(|key| {
                    let cause = format!("the key {key} or its block holds an unknown format");
                    link.context.report(link.endpoint.address(), &cause);
                    Undecided::Unreadable
                }));
            }
            return;
        }
        Err(failure) => failure,
    };
    match (error.redirect_node(), router.upgrade()) {
        // The script did not run, so it is safe to send it on.
        (Some(target), Some(router)) if link.context.deployment == Deployment::Cluster => {
            let is_asking = error.code() == Some("ASK");
            let Some(node) = router.redirected(&link.endpoint, target, is_asking) else { return };
            for job in jobs.into_iter().filter(|job| job.redirects < MOST_REDIRECTS) {
                node.submit(Job { redirects: job.redirects + 1, is_asking, ..job });
            }
        }
        // A slot on the move has some of these keys here and some there. The server is well.
        (_, router) if error.code() == Some("TRYAGAIN") => {
            for mut job in jobs {
                match &router {
                    _ if job.call.has_several_keys() => job.caller.tell(Err(Undecided::SlotMoving)),
                    Some(router) if !job.is_alone => {
                        router.submit(Job { is_alone: true, is_asking: false, ..job });
                    }
                    _ => drop(link.context.report(link.endpoint.address(), &error)),
                }
            }
        }
        _ => {
            link.fail(&session, first.call.slot, &error);
            if let Some(late_reply) = late_reply {
                link.context.runtime.spawn(leave_unanswered(jobs, late_reply));
            }
        }
    }
}

/// Tells the callers at once that their script may have run. The task tells them whether it did.
fn leave_unanswered(jobs: Vec<Job>, late_reply: LateReply) -> impl Future<Output = ()> {
    let leave = |Job { call, mut caller, .. }| {
        let (sender, receiver) = oneshot::channel();
        caller.tell(Err(Undecided::Unanswered(receiver)));
        (call, sender)
    };
    let calls: Vec<_> = jobs.into_iter().map(leave).collect();
    async move {
        let Some(answer) = late_reply.await else { return };
        let mut answer = answer.replies();
        for (call, sender) in calls {
            let _ = sender.send(answer.of(&call).unwrap_or_default());
        }
    }
}

fn call_of(job: &Job) -> &ScriptCall {
    &job.call
}
