//! What reaches a `metrics` recorder, read back as Prometheus text.

use dripgate::{Limiter, ManualClock, TieredLimiter, WhenFull};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

fn scrape(recorder: &PrometheusRecorder, publish: impl FnOnce()) -> String {
    metrics::with_local_recorder(recorder, publish);
    recorder.handle().render()
}

#[track_caller]
fn value(text: &str, series: &str) -> u64 {
    let found = text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
    found.unwrap_or_else(|| panic!("no {series} in\n{text}"))
}

fn limiter<K: ?Sized>(name: &str, policy: &str) -> Limiter<K> {
    let builder = Limiter::builder(policy.parse().unwrap()).clock(ManualClock::new());
    builder.name(name).max_keys(100).when_full(WhenFull::EvictLeastUsed).build().unwrap()
}

#[test]
fn table_use_and_early_evictions() {
    let (limiter, recorder) =
        (limiter::<u32>("ip", "1/h"), PrometheusBuilder::new().build_recorder());
    (0..10).for_each(|key| assert!(limiter.check(&key).is_allowed()));
    let text = scrape(&recorder, || limiter.publish_metrics());
    assert_eq!(value(&text, r#"dripgate_table_keys{limiter="ip"}"#), 10);
    assert_eq!(value(&text, r#"dripgate_table_capacity{limiter="ip"}"#), 100);
    assert_eq!(value(&text, r#"dripgate_early_evictions_total{limiter="ip"}"#), 0);

    (10..5_000).for_each(|key| assert!(limiter.check(&key).is_allowed()));
    let flooded = scrape(&recorder, || (0..2).for_each(|_| limiter.publish_metrics()));
    let kept = value(&flooded, r#"dripgate_table_keys{limiter="ip"}"#);
    assert_eq!(value(&flooded, r#"dripgate_early_evictions_total{limiter="ip"}"#), 5_000 - kept);
    assert_eq!(flooded.lines().count(), text.lines().count(), "no series per key");
}

#[test]
fn limiters_without_a_name_keep_their_own_series() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let with_keys = |keys| {
        let limiter = limiter::<u32>("default", "1/h");
        (0..keys).for_each(|key| assert!(limiter.check(&key).is_allowed()));
        limiter
    };
    let keys = |limiters: [&Limiter<u32>; 2]| {
        let text = scrape(&recorder, || limiters.iter().for_each(|it| it.publish_metrics()));
        assert!(!text.contains("default-3"));
        ["default", "default-2"]
            .map(|label| value(&text, &format!(r#"dripgate_table_keys{{limiter="{label}"}}"#)))
    };
    let (first, second) = (with_keys(1), with_keys(2));
    assert_eq!(keys([&first, &second]), [1, 2]);
    assert_eq!(keys([&second.clone(), &first]), [1, 2]);
    // One that is rebuilt carries on where the old one was.
    let rebuilt = with_keys(3);
    drop(first);
    assert_eq!(keys([&second, &rebuilt]), [3, 2]);
}

#[test]
fn counters_go_on_when_a_limiter_is_built_again_under_its_name() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let (mut plain_total, mut tiered_total) = (0, 0);
    // Fewer than the last one's, and then more.
    for keys in [5_000, 1_000, 9_000] {
        let plain = limiter::<u32>("ip", "1/h");
        let tiers = toml::from_str(
            "default = 'free'\ntiers.free = { policy = '1/h', max_keys = 99, when_full = 'evict-least-used' }",
        );
        let tiered = TieredLimiter::<str>::builder(tiers.unwrap()).name("api").build().unwrap();
        for key in 0..keys {
            assert!(plain.check(&key).is_allowed() && tiered.check(&key.to_string()).is_allowed());
        }
        plain_total += plain.stats().early_evictions;
        tiered_total += tiered.stats()[0].1.early_evictions;
        for (plain, tiered) in [(plain.clone(), tiered.clone()), (plain, tiered)] {
            let text = scrape(&recorder, || {
                plain.publish_metrics();
                tiered.publish_metrics();
            });
            let evictions =
                |labels| value(&text, &format!("dripgate_early_evictions_total{labels}"));
            assert_eq!(evictions(r#"{limiter="ip"}"#), plain_total);
            assert_eq!(evictions(r#"{limiter="api",tier="free"}"#), tiered_total);
        }
    }
    assert!(plain_total.min(tiered_total) > 10_000);
}

mod layer {
    use std::convert::Infallible;
    use std::net::SocketAddr;

    use dripgate::http::{ProxyHeader, RateLimitLayer, Rule, TrustedProxies};
    use http::{Request, Response};
    use tower::{Layer, Service, service_fn};

    use super::*;

    /// A request is decided, and counted, when it is called.
    fn send(layer: &RateLimitLayer, peer: Option<SocketAddr>) {
        let mut request = Request::new(());
        if let Some(peer) = peer {
            request.extensions_mut().insert(peer);
        }
        let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(())));
        drop(layer.layer(inner).call(request));
    }

    fn peer() -> Option<SocketAddr> {
        Some(([192, 0, 2, 1], 1).into())
    }

    fn requests(text: &str, labels: &str) -> u64 {
        let fate = if labels.contains("reason") { "refused" } else { "admitted" };
        value(text, &format!("dripgate_requests_{fate}_total{{{labels}}}"))
    }

    #[test]
    fn every_request_counts_once_across_threads_and_scrapes() {
        let layer = RateLimitLayer::new(limiter("ip", "1000/h"));
        let recorder = PrometheusBuilder::new().build_recorder();
        for _ in 0..2 {
            std::thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| (0..500).for_each(|_| send(&layer, peer())));
                }
                scrape(&recorder, || layer.publish_metrics());
            });
        }
        send(&layer, None);
        let text = scrape(&recorder, || layer.publish_metrics());
        let labels = r#"limiter="ip",dry_run="false""#;
        assert_eq!(requests(&text, labels), 1_000);
        assert_eq!(requests(&text, &format!(r#"{labels},reason="limited""#)), 3_000);
        assert_eq!(requests(&text, &format!(r#"{labels},reason="no_peer_address""#)), 1);
    }

    #[tokio::test]
    async fn a_request_refused_while_waiting_counts_for_the_limit_that_refused() {
        let queue = limiter("queue", "leaky-bucket 1/h queue 5");
        let layer =
            RateLimitLayer::new(limiter("quota", "9/h")).and(Rule::by_address(queue.clone()));
        send(&layer, peer());
        let request = Request::builder().extension(peer().unwrap()).body(()).unwrap();
        let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(())));
        let waiting = layer.layer(inner).call(request);
        queue.replace_policy(dripgate::Policy::blocked()).unwrap();
        assert_eq!(waiting.await.unwrap().status(), 429);
        let text = scrape(&PrometheusBuilder::new().build_recorder(), || layer.publish_metrics());
        let blocked = ["quota", "queue"].map(|name| {
            requests(&text, &format!(r#"limiter="{name}",dry_run="false",reason="blocked""#))
        });
        assert_eq!(blocked, [0, 1]);
    }

    #[test]
    fn unnamed_limiters_of_any_kind_are_told_apart() {
        let tiers = dripgate::Tiers::new("free", "9/h".parse::<dripgate::Policy>().unwrap());
        let layers = [
            RateLimitLayer::new(limiter("default", "9/h")),
            RateLimitLayer::new(
                dripgate::TieredLimiter::<dripgate::AddressKey>::new(tiers).unwrap(),
            ),
            RateLimitLayer::new(dripgate::DirectLimiter::new("9/h".parse().unwrap())),
        ];
        layers.iter().zip(1..).for_each(|(layer, n)| (0..n).for_each(|_| send(layer, peer())));
        let recorder = PrometheusBuilder::new().build_recorder();
        let text = scrape(&recorder, || layers.iter().for_each(RateLimitLayer::publish_metrics));
        for (label, count) in [("default", 1), ("default-2", 2), ("default-3", 3)] {
            assert_eq!(requests(&text, &format!(r#"limiter="{label}",dry_run="false""#)), count);
        }
        assert_eq!(value(&text, r#"dripgate_table_keys{limiter="default-2",tier="free"}"#), 1);
    }

    #[test]
    fn a_forwarding_header_of_no_use_counts_once() {
        let proxies = TrustedProxies::new(ProxyHeader::XForwardedFor, ["10.0.0.0/8"]).unwrap();
        let layer = RateLimitLayer::new(limiter("ip", "9/h"))
            .and(Rule::by_address(limiter("other", "9/h")))
            .trusted_proxies(proxies)
            .exempt(|request| request.uri() == "/health");
        let endless = "10.0.0.2,".repeat(40);
        for (peer, path, header) in [
            ("10.0.0.1", "/", Some("junk, 192.0.2.1")),
            ("10.0.0.1", "/", Some("10.0.0.2")),
            ("10.0.0.1", "/health", None),
            ("192.0.2.1", "/", None),
            ("10.0.0.1", "/", None),
            ("10.0.0.1", "/", Some("192.0.2.1, junk, 10.0.0.2")),
            ("10.0.0.1", "/", Some(&endless)),
            ("10.0.0.1", "/", Some("192.0.2.1, unix:")),
            ("172.16.0.1", "/", Some("192.0.2.1")),
        ] {
            let mut request =
                Request::get(path).extension(SocketAddr::new(peer.parse().unwrap(), 1));
            if let Some(line) = header {
                request = request.header("x-forwarded-for", line);
            }
            let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(())));
            drop(layer.layer(inner).call(request.body(()).unwrap()));
        }
        let text = scrape(&PrometheusBuilder::new().build_recorder(), || layer.publish_metrics());
        let counts = ["missing", "malformed", "too_many_hops", "untrusted"].map(|reason| {
            let labels = format!(r#"limiter="ip",dry_run="false",reason="{reason}""#);
            value(&text, &format!("dripgate_forwarding_header_unusable_total{{{labels}}}"))
        });
        assert_eq!(counts, [1, 1, 1, 2]);
    }

    #[test]
    fn an_in_flight_rule_counts_its_own_refusals_and_keys() {
        let permits =
            dripgate::InFlight::<dripgate::AddressKey>::builder(1).max_keys(9).name("permits");
        let permits = permits.build().unwrap();
        let layer = RateLimitLayer::new(limiter("rate", "9/h")).and(permits.clone());
        send(&layer, peer());
        let _held = permits.try_enter(&peer().unwrap().into()).unwrap();
        send(&layer, peer());
        let text = scrape(&PrometheusBuilder::new().build_recorder(), || layer.publish_metrics());
        for (name, refused) in [("rate", 0), ("permits", 1)] {
            let labels = format!(r#"limiter="{name}",dry_run="false""#);
            assert_eq!(requests(&text, &labels), 1);
            assert_eq!(requests(&text, &format!(r#"{labels},reason="limited""#)), refused);
        }
        assert_eq!(value(&text, r#"dripgate_table_keys{limiter="permits"}"#), 1);
    }

    #[test]
    fn a_rule_in_a_dry_run_is_counted_as_one() {
        let layer = RateLimitLayer::new(Rule::by_address(limiter("tried", "1/h")).dry_run(true))
            .and(Rule::by_address(limiter("real", "3/h")));
        (0..5).for_each(|_| send(&layer, peer()));
        let text = scrape(&PrometheusBuilder::new().build_recorder(), || layer.publish_metrics());
        for (labels, admitted, refused) in [
            (r#"limiter="real",dry_run="false""#, 3, 2),
            (r#"limiter="tried",dry_run="true""#, 1, 2),
        ] {
            assert_eq!(requests(&text, labels), admitted);
            assert_eq!(requests(&text, &format!(r#"{labels},reason="limited""#)), refused);
        }
    }

    #[test]
    fn a_refusal_counts_for_the_limit_that_refused() {
        let tight = Rule::by_address(limiter("tight", "2/h"));
        let enforcing = RateLimitLayer::new(limiter("loose", "9/h")).and(tight.clone());
        let trial = RateLimitLayer::new(tight).dry_run(true);
        (0..5).for_each(|_| send(&enforcing, peer()));
        send(&trial, peer());
        let recorder = PrometheusBuilder::new().build_recorder();
        let text = scrape(&recorder, || {
            [trial, enforcing].iter().for_each(RateLimitLayer::publish_metrics)
        });
        for (labels, count) in [
            (r#"limiter="loose",dry_run="false""#, 2),
            (r#"limiter="loose",dry_run="false",reason="limited""#, 0),
            (r#"limiter="tight",dry_run="false""#, 2),
            (r#"limiter="tight",dry_run="false",reason="limited""#, 3),
            (r#"limiter="tight",dry_run="true",reason="limited""#, 1),
        ] {
            assert_eq!(requests(&text, labels), count, "{labels}");
        }
    }
}
