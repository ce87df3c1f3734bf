//! What reaches a `tracing` subscriber, read back as a log.

use std::cell::RefCell;
use std::convert::Infallible;
use std::io;
use std::sync::Once;
use std::time::Duration;

use dripgate::client::ThrottleLayer;
use dripgate::http::{RateLimitLayer, Rule, WhenNoKey};
use dripgate::{
    Builder, DirectLimiter, InFlight, Limiter, ManualClock, Policy, Tier, TieredLimiter, Tiers,
    TokioClock, WhenFull, acquire_all, check_all,
};
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderName, Request, Response};
use tower::{Layer, ServiceExt, service_fn};

const SECRET: &str = "sk-live-0123456789abcdef-f00d";
const MINUTE: Duration = Duration::from_secs(60);

thread_local! {
    /// Each test has a thread of its own.
    static LOG: RefCell<String> = const { RefCell::new(String::new()) };
    /// A limiter that the subscriber itself uses.
    static LOG_LIMIT: RefCell<Option<Limiter<str>>> = const { RefCell::new(None) };
}

struct Log;

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = LOG_LIMIT.with_borrow(|limit| limit.as_ref().map(|it| it.check("log")));
        LOG.with_borrow_mut(|log| log.push_str(str::from_utf8(bytes).unwrap()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// This thread's lines since the last call. The first call starts the log.
fn logged() -> Vec<String> {
    static START: Once = Once::new();
    START.call_once(|| {
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        subscriber.with_ansi(false).without_time().with_writer(|| Log).init();
    });
    LOG.take().lines().map(|line| line.trim().to_owned()).collect()
}

#[track_caller]
fn assert_one(start: &str) -> String {
    let mut lines = logged();
    assert!(matches!(&lines[..], [line] if line.starts_with(start)), "{lines:#?}");
    lines.remove(0)
}

fn builder<K: ?Sized>(policy: &str) -> Builder<Limiter<K>> {
    logged();
    Limiter::builder(policy.parse().unwrap()).name("api").clock(ManualClock::new())
}

fn tiered(free: impl Into<Tier>) -> TieredLimiter<str> {
    logged();
    let limiter = TieredLimiter::builder(Tiers::new("free", free));
    limiter.name("api").clock(ManualClock::new()).build().unwrap()
}

fn policy(text: &str) -> Policy {
    text.parse().unwrap()
}

fn by_key(limiter: impl dripgate::http::KeyedLimiter<str>) -> Rule {
    Rule::by_header(limiter, HeaderName::from_static("key"))
}

async fn hello(_: Request<()>) -> Result<Response<String>, Infallible> {
    Ok(Response::default())
}

async fn send(layer: &RateLimitLayer, key: &str) -> u16 {
    let request = Request::get("/").header("key", key).body(()).unwrap();
    layer.layer(service_fn(hello)).oneshot(request).await.unwrap().status().as_u16()
}

#[test]
fn each_kind_of_call_reports_its_refusal_once() {
    let (limiter, other) = (builder("1/h").build().unwrap(), Limiter::new(policy("100/h")));
    assert!(limiter.check(SECRET).is_allowed() && !limiter.peek(SECRET).is_allowed());
    assert!(logged().is_empty());
    let both = || [other.limit(SECRET), limiter.limit(SECRET)];
    let calls: [&dyn Fn(); 9] = [
        &|| _ = limiter.check(SECRET),
        &|| _ = limiter.check_at(SECRET, 1, Duration::ZERO),
        &|| _ = limiter.under(policy("1/h")).check(SECRET),
        &|| _ = limiter.acquire(SECRET, 1),
        &|| _ = limiter.wait(SECRET, 1).within(MINUTE).blocking(),
        &|| _ = limiter.lease(SECRET, 5).check(),
        &|| limiter.check_batch([(SECRET, 1)], |_, _| {}),
        &|| _ = check_all(both(), 1),
        &|| _ = acquire_all(both(), 1),
    ];
    for call in calls {
        call();
        let line = r#"DEBUG dripgate: refused limiter="api" reason="limited" retry_after=3600s"#;
        assert_eq!(logged(), [line]);
    }

    let running = InFlight::<str>::builder(1).name("running").build().unwrap();
    let _permit = running.try_enter(SECRET).unwrap();
    assert!(running.try_enter(SECRET).is_err());
    assert!(running.wait(SECRET, 1).within(Duration::ZERO).blocking().is_err());
    assert_eq!(logged(), [r#"DEBUG dripgate: refused limiter="running" reason="limited""#; 2]);
}

#[tokio::test]
async fn a_layer_reports_a_refusal_once_with_the_key_shortened() {
    let alone = || RateLimitLayer::new(by_key(tiered(policy("1/h"))));
    for layer in [
        alone(),
        alone().with_admission(),
        alone().and(DirectLimiter::new(policy("100/h"))),
        alone().and(InFlight::<()>::new(5)),
    ] {
        assert_eq!([send(&layer, SECRET).await, send(&layer, SECRET).await], [200, 429]);
        let line = assert_one(
            r#"DEBUG dripgate: refused limiter="api" tier="free" reason="limited" key="...f00d"#,
        );
        assert!(line.ends_with("dry_run=false") && !line.contains("0123"), "{line}");
    }
}

#[tokio::test]
async fn a_dry_run_a_missing_key_and_a_cap_are_reported() {
    let trial = RateLimitLayer::new(by_key(builder("blocked").build().unwrap())).dry_run(true);
    assert_eq!(send(&trial, SECRET).await, 200);
    let line = assert_one(r#"DEBUG dripgate: refused limiter="api" reason="blocked""#);
    assert!(line.ends_with("dry_run=true"), "{line}");

    let strict = by_key(builder("1/h").build().unwrap()).when_no_key(WhenNoKey::Refuse);
    assert_eq!(send(&RateLimitLayer::new(strict), "").await, 400);
    assert_one(r#"DEBUG dripgate: refused limiter="api" reason="no_key""#);

    let running = InFlight::<()>::builder(1).name("running").build().unwrap();
    let _permit = running.try_enter(&()).unwrap();
    assert_eq!(send(&RateLimitLayer::new(running), SECRET).await, 429);
    assert_one(r#"DEBUG dripgate: refused limiter="running" reason="limited""#);
}

#[tokio::test]
async fn a_request_that_is_refused_while_it_waits_is_reported_once() {
    let limiter = builder("leaky-bucket 1/s queue 5").build().unwrap();
    let layer = RateLimitLayer::new(by_key(limiter.clone()));
    assert_eq!(send(&layer, SECRET).await, 200);
    let mut waiting = Box::pin(send(&layer, SECRET));
    assert!((&mut waiting).now_or_never().is_none());
    limiter.replace_policy(Policy::blocked()).unwrap();
    assert_eq!(waiting.await, 429);
    assert_one(r#"DEBUG dripgate: refused limiter="api" reason="blocked" key="#);
}

#[tokio::test(start_paused = true)]
async fn waiting_is_no_refusal_but_giving_up_is() {
    logged();
    let direct = |text| {
        DirectLimiter::builder(policy(text)).name("out").clock(TokioClock::new()).build().unwrap()
    };
    let pacer = direct("10/s").pacer();
    let streams = (0..100).map(|_| pacer.stream(stream::iter(0..5), |_| 1));
    assert_eq!(stream::select_all(streams.map(Box::pin)).count().await, 500);
    assert_eq!(logged(), [""; 0]);

    let layer = ThrottleLayer::new(direct("1/min")).max_wait(MINUTE * 3 / 2);
    let call = || {
        let inner = service_fn(async |_| Ok::<_, tower::BoxError>(Response::new(())));
        Box::pin(layer.layer(inner).oneshot(Request::new(())))
    };
    call().await.unwrap();
    let mut second = call();
    assert!((&mut second).now_or_never().is_none());
    assert!(call().await.is_err());
    assert!(second.await.is_ok());
    assert_one(r#"DEBUG dripgate: refused limiter="out" reason="limited""#);
}

#[test]
fn a_block_is_reported_as_it_starts() {
    let limiter = builder::<u32>("1/h").block_when_limited(MINUTE).max_blocks(1).build().unwrap();
    (0..3).for_each(|_| _ = limiter.check(&0));
    let lines = logged();
    let started = r#"blocked a key limiter="api" reason="block_when_limited" length=60s"#;
    assert!(lines.len() == 3 && lines[0].ends_with(started), "{lines:#?}");
    assert!(lines[1].contains(r#""limited""#) && lines[2].contains(r#""blocked""#), "{lines:#?}");

    let blocked = (1..).take_while(|key| limiter.block_for(key, MINUTE).is_ok()).count();
    let lines = logged();
    assert_eq!(lines.iter().filter(|it| it.contains(r#"reason="block_for""#)).count(), blocked);
    assert!(lines[blocked].starts_with(r#"WARN dripgate: no room to block a key limiter="api""#));
}

#[test]
fn a_full_table_reports_each_refusal_and_eviction() {
    for text in ["1/h", "sliding-log 1/h"] {
        for (when_full, start) in
            [(WhenFull::Refuse, "refused"), (WhenFull::EvictLeastUsed, "evicted a key")]
        {
            let limiter = builder::<u32>(text).max_keys(10).when_full(when_full).build().unwrap();
            (0..3_000).for_each(|key| _ = limiter.check(&key));
            let (lines, stats) = (logged(), limiter.stats());
            assert!(lines.len() > 1_000);
            assert_eq!(lines.len() as u64, stats.table_full_refusals + stats.early_evictions);
            let start = format!(r#"WARN dripgate: {start} limiter="api""#);
            assert!(lines.iter().all(|it| it.starts_with(&start) && it.contains("table_full")));
        }
    }
}

#[test]
fn each_growth_is_reported_once() {
    let (limiter, running) = (tiered(policy("1/h")), InFlight::<u32>::new(1));
    let assert_doubling = |whose: &str| {
        let start = format!(r#"INFO dripgate: a table grew {whose} reason="growth" slots="#);
        let slots = |line: &String| line.strip_prefix(&start).expect(line).parse().unwrap();
        let slots: Vec<usize> = logged().iter().map(slots).collect();
        assert!(slots.len() > 3 && slots.last() > Some(&20_000), "{slots:?}");
        assert!(slots.windows(2).all(|pair| pair[1] == 2 * pair[0]), "{slots:?}");
    };
    (0..20_000).for_each(|key| assert!(limiter.check(&key.to_string()).is_allowed()));
    assert_doubling(r#"limiter="api" tier="free" table="keys""#);
    let _permits: Vec<_> = (0..20_000).map(|key| running.try_enter(&key).unwrap()).collect();
    assert_doubling(r#"limiter="default" table="in_flight""#);
}

#[tokio::test]
async fn an_unknown_tier_is_reported_once_for_each_call() {
    let limiter = tiered(policy("leaky-bucket 100/s queue 100"));
    assert!(limiter.in_tier("free").check("a").is_allowed() && logged().is_empty());
    let line =
        r#"WARN dripgate: no tier has this name limiter="api" tier="pro\n" reason="unknown_tier""#;
    assert!(limiter.in_tier("pro\n").check("b").is_allowed());
    assert_eq!(logged(), [line]);

    let layer = RateLimitLayer::new(by_key(limiter).in_tier(|_| Some("pro\n")));
    for (key, layer) in [("c", layer.clone()), ("d", layer.with_admission())] {
        assert_eq!(send(&layer, key).await, 200);
        assert_eq!(logged(), [line]);
    }
}

#[test]
fn a_subscriber_may_use_a_limiter() {
    let limiter = builder::<str>("blocked").build().unwrap();
    LOG_LIMIT.set(Some(limiter.clone()));
    for _ in 0..2 {
        assert!(!limiter.check("alice").is_allowed());
        assert_one("DEBUG dripgate: refused");
    }
    LOG_LIMIT.set(None);
}
