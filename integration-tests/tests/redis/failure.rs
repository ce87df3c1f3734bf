//! The server killed, frozen, restarted, out of memory and stripped of its scripts, under load.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use dripgate::fleet::{RedisLimiter, RedisStore, WhenAway, check_all};
use dripgate::{ErrorKind, Outcome};
use futures_util::FutureExt;
use tokio::task::JoinSet;

use crate::{Server, eventually, limiter, policy, store};

const TASKS: u64 = 8;
/// Nothing refills during a test, so the server's count is the number of charges.
const BURST: u64 = 100_000_000;
pub const AMPLE: &str = "fixed-window 100000000/10y";

#[derive(Default)]
struct Counts {
    stop: AtomicBool,
    central: AtomicU64,
    degraded: AtomicU64,
    unanswered: AtomicU64,
}

/// Who admitted a load's calls.
pub struct Tally {
    pub central: u64,
    pub degraded: u64,
    /// The degraded calls that first waited for the server, which may have charged them once.
    pub unanswered: u64,
}

/// Tasks that check one key until they are stopped.
pub struct Load {
    counts: Arc<Counts>,
    tasks: JoinSet<()>,
}

impl Load {
    pub fn start(limiter: &RedisLimiter<str>, key: &str) -> Self {
        let (counts, mut tasks) = (Arc::<Counts>::default(), JoinSet::new());
        for _ in 0..TASKS {
            let (limiter, counts, key) = (limiter.clone(), counts.clone(), key.to_owned());
            tasks.spawn(async move {
                while !counts.stop.load(Relaxed) {
                    let mut check = pin!(limiter.check(&key));
                    let (decision, has_waited) = match check.as_mut().now_or_never() {
                        Some(decision) => (decision, false),
                        None => (check.await, true),
                    };
                    assert!(decision.is_allowed());
                    let Counts { central, degraded, unanswered, .. } = &*counts;
                    unanswered.fetch_add((has_waited && decision.is_degraded()).into(), Relaxed);
                    if decision.is_degraded() { degraded } else { central }.fetch_add(1, Relaxed);
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            });
        }
        Self { counts, tasks }
    }

    async fn rises(what: &str, count: &AtomicU64) {
        let target = count.load(Relaxed) + 10 * TASKS;
        eventually(what, async || count.load(Relaxed) >= target).await;
    }

    pub async fn is_served(&self) {
        Self::rises("the server decides", &self.counts.central).await;
    }

    pub async fn is_degraded(&self) {
        Self::rises("the fallback decides", &self.counts.degraded).await;
    }

    pub async fn stop(self) -> Tally {
        self.counts.stop.store(true, Relaxed);
        self.tasks.join_all().await;
        let Counts { central, degraded, unanswered, .. } = &*self.counts;
        let [central, degraded, unanswered] =
            [central, degraded, unanswered].map(|count| count.load(Relaxed));
        Tally { central, degraded, unanswered }
    }
}

/// What the server has counted against the key under `AMPLE`.
pub async fn charged(limiter: &RedisLimiter<str>, key: &str) -> u64 {
    let mut decision = limiter.peek(key).await;
    eventually("the server answers", async || {
        decision = limiter.peek(key).await;
        !decision.is_degraded()
    })
    .await;
    BURST - decision.remaining()
}

/// On a busy machine any of its calls may time out, so its tests must allow for that.
pub fn hasty_store(server: &Server) -> RedisStore {
    RedisStore::builder(server.url()).timeout(Duration::from_millis(300)).connect_lazily().unwrap()
}

#[tokio::test]
async fn killed_and_restarted() {
    let mut server = Server::start();
    let store = store(&server).await;
    let limiter = limiter(&store, "api", AMPLE);
    let load = Load::start(&limiter, "key");
    for _ in 0..2 {
        load.is_served().await;
        server.kill();
        load.is_degraded().await;
        assert!(!store.is_available());
        assert!(store.last_error().unwrap().to_string().contains(&server.port.to_string()));
        assert_eq!(limiter.reset("key").await.unwrap_err().kind(), ErrorKind::Unavailable);
        server.restart();
    }
    load.is_served().await;
    assert!(store.is_available());
    load.stop().await;
}

#[tokio::test]
async fn frozen_costs_one_timeout_and_charges_no_call_twice() {
    let server = Server::start();
    let store = hasty_store(&server);
    let limiter = limiter(&store, "api", AMPLE);
    let load = Load::start(&limiter, "key");
    load.is_served().await;
    server.freeze();
    load.is_degraded().await;
    assert!(limiter.check("key").now_or_never().expect("it must not wait").is_degraded());
    server.thaw();
    load.is_served().await;
    let Tally { central, degraded, .. } = load.stop().await;
    // A call that had run when the server froze is not charged again, though its answer was late.
    let all = central + degraded + 1;
    eventually("all are charged", async || charged(&limiter, "key").await >= all).await;
    store.flush().await;
    assert_eq!(charged(&limiter, "key").await, all);
}

#[tokio::test]
async fn a_refused_call_that_timed_out_is_not_charged_when_the_server_thaws() {
    let (server, started) = (Server::start(), Instant::now());
    let builder = RedisLimiter::<str>::builder(&hasty_store(&server), "api", policy(AMPLE));
    let limiter = builder.when_away(WhenAway::Refuse).build().unwrap();
    assert_eq!(charged(&limiter, "key").await, 0);
    server.freeze();
    assert!(limiter.check("key").await.is_degraded());
    // The script's deadline is lenient by the last round trip, which was shorter than this.
    tokio::time::sleep(started.elapsed()).await;
    server.thaw();
    assert_eq!(charged(&limiter, "key").await, 0);
}

#[tokio::test]
async fn connections_cut_charge_no_call_twice() {
    let server = Server::start();
    let store = store(&server).await;
    let limiter = limiter(&store, "api", AMPLE);
    let load = Load::start(&limiter, "key");
    for _ in 0..4 {
        load.is_served().await;
        server.run("CLIENT KILL TYPE normal");
    }
    load.is_served().await;
    let Tally { central, degraded, unanswered } = load.stop().await;
    store.flush().await;
    let all = central + degraded;
    assert!((all - unanswered..=all).contains(&charged(&limiter, "key").await));
}

#[tokio::test]
async fn out_of_memory_falls_back_and_leaves_no_key_without_an_expiry() {
    let server = Server::start();
    let store = store(&server).await;
    let (window, log) = (limiter(&store, "w", AMPLE), limiter(&store, "l", "sliding-log 100000/h"));
    let loads = [Load::start(&window, "key"), Load::start(&log, "key")];
    loads[0].is_served().await;
    server.run("CONFIG SET maxmemory 1");
    for load in &loads {
        load.is_degraded().await;
    }
    assert!(store.last_error().unwrap().to_string().contains("OOM"));
    server.run("CONFIG SET maxmemory 0");
    loads[1].is_served().await;
    let [in_window, in_log] = match loads {
        [window, log] => [window.stop().await, log.stop().await].map(|it| it.central + it.degraded),
    };
    store.flush().await;
    assert_eq!(charged(&window, "key").await, in_window);
    assert_eq!(log.peek("key").await.remaining(), 100_000 - in_log);
    assert!(server.keys().iter().all(|key| server.command::<i64>(&["PTTL", key]) > 0));
}

#[tokio::test]
async fn flushed_scripts_go_unnoticed() {
    let server = Server::start();
    let limiter = limiter(&store(&server).await, "api", AMPLE);
    let load = Load::start(&limiter, "key");
    for _ in 0..10 {
        server.run("SCRIPT FLUSH");
        load.is_served().await;
    }
    let Tally { central, degraded, .. } = load.stop().await;
    assert_eq!((charged(&limiter, "key").await, degraded), (central, 0));
}

#[tokio::test]
async fn a_process_can_start_while_the_server_is_away() {
    let mut server = Server::start();
    server.kill();
    let error = RedisStore::connect(server.url()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("refused"));

    let store = RedisStore::builder(server.url()).timeout(crate::PATIENT).connect_lazily().unwrap();
    let limiter = limiter(&store, "api", AMPLE);
    assert!(limiter.check("key").await.is_degraded());
    server.restart();
    eventually("the call is charged", async || charged(&limiter, "key").await == 1).await;
}

#[tokio::test]
async fn dropping_the_store_closes_its_connection() {
    let server = Server::start();
    let clients = || server.command::<String>(&["CLIENT", "LIST"]).matches("cmd=eval").count();
    let limiter = limiter(&store(&server).await, "api", AMPLE);
    assert_eq!(clients(), 1);
    drop(limiter);
    eventually("it is closed", async || clients() == 0).await;
}

#[tokio::test]
async fn each_fallback_decides_as_chosen() {
    let mut server = Server::start();
    let store = store(&server).await;
    server.kill();
    let build = |text, when_away| {
        let builder = RedisLimiter::<str>::builder(&store, "api", policy(text));
        builder.when_away(when_away).instances(4).build().unwrap()
    };
    let admitted = async |limiter: &RedisLimiter<str>| {
        let mut admitted = 0;
        for _ in 0..50 {
            let decision = limiter.check("key").await;
            assert!(decision.is_degraded());
            admitted += u32::from(decision.is_allowed());
        }
        admitted
    };

    let share = build("42/d", WhenAway::default());
    share.acquire("key", 6).await.unwrap().refund();
    assert_eq!(admitted(&share).await, 10);
    share.set_instances(2).unwrap();
    assert_eq!(admitted(&share).await, 1);
    share.acquire("other", 1).await.unwrap().settle(21);
    assert!(!share.peek("other").await.is_allowed());
    assert_eq!(share.check_n("new", 42).await.outcome(), Outcome::Unavailable);
    assert_eq!(share.check_n("new", 43).await.outcome(), Outcome::Impossible);
    assert_eq!(admitted(&build("sliding-log 3/d", WhenAway::LocalShare)).await, 1);

    let admit = build("42/d", WhenAway::Admit);
    assert_eq!(admitted(&admit).await, 50);
    assert_eq!(admit.check_n("key", 43).await.outcome(), Outcome::Impossible);
    assert_eq!(build("blocked", WhenAway::Admit).check("key").await.outcome(), Outcome::Blocked);

    let refuse = build("42/d", WhenAway::Refuse);
    assert_eq!(admitted(&refuse).await, 0);
    assert!(refuse.check_n("key", 0).await.is_allowed());
    assert!(build("unlimited", WhenAway::Refuse).check("key").await.is_allowed());

    let both = check_all([share.limit("new"), refuse.limit("new")], 1).await.decision();
    assert_eq!((both.outcome(), both.is_degraded()), (Outcome::Unavailable, true));
    assert_eq!(share.peek("new").await.remaining(), 21);
}

#[tokio::test]
async fn a_log_that_cannot_be_given_an_expiry_is_not_kept() {
    let server = Server::start();
    let store = store(&server).await;
    server.run("ACL SETUSER default -pexpire");
    assert!(limiter(&store, "api", "sliding-log 5/h").check("key").await.is_degraded());
    assert_eq!(server.keys(), [""; 0]);
}
