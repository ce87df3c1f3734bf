//! Whom a request is charged to, and how much.

use axum::body::Body;
use dripgate::http::{RateLimitLayer, Rule, WhenNoKey};
use dripgate::{AddressKey, DirectLimiter, ManualClock, Policy, TieredLimiter, Tiers};
use http::{HeaderName, Request};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tower::{ServiceBuilder, service_fn};

use crate::support::*;

on_each_framework! {
    ipv6_is_grouped_and_mapped_addresses_are_unmapped,
    ipv4_clients_behind_a_translator_stay_apart,
    ipv4_can_be_grouped_and_a_group_listed,
    respelling_a_header_gains_nothing,
    a_key_that_is_listed_in_an_unusual_spelling_keeps_its_policy,
    a_header_is_the_key_that_the_application_knows,
    an_empty_header_is_no_key,
    a_malformed_key_header_is_refused_under_every_rule,
    a_request_without_a_key_follows_the_chosen_rule,
    a_key_that_spells_an_address_is_not_that_address,
    inventing_keys_gains_nothing,
    a_closure_makes_any_key,
    costs_and_exemptions,
    a_direct_limiter_needs_no_address,
    many_limits_are_charged_all_or_nothing,
}

const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

async fn statuses<const N: usize>(
    layer: &RateLimitLayer,
    requests: [Request<Body>; N],
) -> Vec<u16> {
    let mut statuses = Vec::new();
    for request in requests {
        statuses.push(through(layer, request).await.status);
    }
    statuses
}

fn keyed(key: &str) -> Request<Body> {
    from("192.0.2.1", &[("x-api-key", key.as_bytes())])
}

fn tiered() -> TieredLimiter<str> {
    let mut tiers = Tiers::new("free", "1/h".parse::<Policy>().unwrap());
    tiers.set_tier("paid", "3/h".parse::<Policy>().unwrap()).assign("alice", "paid");
    tiers.assign_policy("192.0.2.1", Policy::unlimited());
    TieredLimiter::builder(tiers).clock(ManualClock::new()).build().unwrap()
}

async fn ipv6_is_grouped_and_mapped_addresses_are_unmapped() {
    let peers = |peers: [&str; 3]| peers.map(|peer| from(peer, &[]));
    let layer = RateLimitLayer::new(frozen("1/h"));
    let ipv6 = ["2001:db8::1", "2001:db8::ffff:2", "2001:db8:0:1::1"];
    assert_eq!(statuses(&layer, peers(ipv6)).await, [200, 429, 200]);
    let mapped = ["::ffff:192.0.2.1", "192.0.2.1", "::ffff:192.0.2.2"];
    assert_eq!(statuses(&layer, peers(mapped)).await, [200, 429, 200]);
    let wide = RateLimitLayer::new(frozen("1/h")).ipv6_prefix(56);
    assert_eq!(statuses(&wide, peers(ipv6)).await, [200, 429, 429]);
}

async fn ipv4_clients_behind_a_translator_stay_apart() {
    let peers = |peers: [&str; 3]| peers.map(|peer| from(peer, &[]));
    for addresses in [
        ["64:ff9b::192.0.2.1", "192.0.2.1", "64:ff9b::198.51.100.7"],
        ["64:ff9b:1::192.0.2.1", "64:ff9b:1::192.0.2.1", "64:ff9b:1::198.51.100.7"],
        // Two clients of one Teredo server.
        ["2001:0:4136:e378:8000:63bf:3fff:fdd2", "192.0.2.45", "2001:0:4136:e378:0:1:3fff:fdd1"],
    ] {
        let layer = RateLimitLayer::new(frozen("1/h"));
        assert_eq!(statuses(&layer, peers(addresses)).await, [200, 429, 200], "{addresses:?}");
    }
    assert_eq!("64:ff9b::/64".parse::<AddressKey>().unwrap().to_string(), "64:ff9b::/64");
}

async fn ipv4_can_be_grouped_and_a_group_listed() {
    let mut tiers = Tiers::new("free", "1/h".parse::<Policy>().unwrap());
    tiers.assign_policy("203.0.113.0/24".parse::<AddressKey>().unwrap(), Policy::blocked());
    let limiter = TieredLimiter::<AddressKey>::new(tiers).unwrap();
    let layer = RateLimitLayer::new(limiter).ipv4_prefix(24);
    let peers = ["192.0.2.1", "::ffff:192.0.2.9", "64:ff9b::192.0.2.7", "192.0.3.1", "203.0.113.5"];
    assert_eq!(statuses(&layer, peers.map(|it| from(it, &[]))).await, [200, 429, 429, 200, 429]);

    for (prefix, text) in [(0, "0.0.0.0/0"), (23, "192.0.2.0/23"), (40, "192.0.3.1")] {
        let key = AddressKey::with_prefixes(ip("192.0.3.1"), prefix, 64);
        assert_eq!((key.to_string(), text.parse().unwrap()), (text.into(), key));
    }
    assert!("192.0.2.0/33".parse::<AddressKey>().is_err());
    // A network is not its first address.
    let limiter = frozen::<AddressKey>("1/h");
    for key in ["192.0.2.0/24", "192.0.2.0"] {
        assert!(limiter.check(&key.parse().unwrap()).is_allowed());
    }
}

async fn respelling_a_header_gains_nothing() {
    for (name, usual, respelled, other) in [
        ("authorization", "Bearer k", &["bearer k", "BEARER  k", "Bearer\tk "][..], "Bearer K"),
        ("authorization", "ApiKey k", &["apikey k", "Apikey k"], "Token k"),
        ("authorization", "secret", &[" secret"], "Secret"),
        ("proxy-authorization", "Basic aw==", &["bAsIc aw=="], "Basic Aw=="),
        ("origin", "https://a.example", &["https://A.example"], "https://b.example"),
        ("x-api-key", "a b", &["a b "], "A b"),
    ] {
        let limiter = frozen::<str>("1/h");
        let rule = Rule::by_header(limiter.clone(), HeaderName::from_static(name));
        let layer = RateLimitLayer::new(rule);
        let status = async |value: &str| {
            through(&layer, from("192.0.2.1", &[(name, value.as_bytes())])).await.status
        };
        assert!(limiter.check(usual).is_allowed());
        for value in respelled.iter().chain([&usual]) {
            assert_eq!(status(value).await, 429, "{value}");
        }
        assert_eq!(status(other).await, 200, "{other}");
    }
}

async fn a_key_that_is_listed_in_an_unusual_spelling_keeps_its_policy() {
    let mut tiers = Tiers::new("free", "9/h".parse::<Policy>().unwrap());
    tiers.assign_policy("token a", Policy::blocked()).assign_policy("Bearer b", Policy::blocked());
    let limiter = TieredLimiter::<str>::new(tiers).unwrap();
    let rule = Rule::by_header(limiter, http::header::AUTHORIZATION);
    let server = Server::behind(RateLimitLayer::new(rule)).await;
    for (value, status) in [("token a", 429), ("bearer  b", 429), ("token c", 200)] {
        let reply = server.send(request("/", &[("authorization", value.as_bytes())])).await;
        assert_eq!(reply.status, status, "{value}");
    }
}

async fn a_header_is_the_key_that_the_application_knows() {
    let limiter = frozen::<str>("1/h");
    let layer = RateLimitLayer::new(Rule::by_header(limiter.clone(), API_KEY));
    assert_eq!(statuses(&layer, ["a", "a", "é"].map(keyed)).await, [200, 429, 200]);
    limiter.reset("a");
    assert_eq!(statuses(&layer, ["a", "é"].map(keyed)).await, [200, 429]);
}

async fn an_empty_header_is_no_key() {
    let layer = RateLimitLayer::new(Rule::by_header(frozen("1/h"), API_KEY));
    assert_eq!(statuses(&layer, [anyone(), keyed("")]).await, [200, 429]);
}

/// The application may still accept such a header, so it must not slip out of its key's limit.
async fn a_malformed_key_header_is_refused_under_every_rule() {
    for when_no_key in [WhenNoKey::ByAddress, WhenNoKey::Share, WhenNoKey::Refuse, WhenNoKey::Skip]
    {
        let rule = Rule::by_header(frozen("9/h"), API_KEY).when_no_key(when_no_key);
        let alone = RateLimitLayer::new(rule);
        for layer in [alone.clone().with_admission(), alone] {
            assert_eq!(through(&layer, keyed(&"k".repeat(8 * 1024))).await.status, 200);
            for malformed in [
                keyed(&"k".repeat(8 * 1024 + 1)),
                from("192.0.2.1", &[("x-api-key", b"\xff")]),
                from("192.0.2.1", &[("x-api-key", b"a"), ("x-api-key", b"a")]),
                from("192.0.2.1", &[("x-api-key", b""), ("x-api-key", b"a")]),
            ] {
                let reply = through(&layer, malformed).await;
                assert_eq!(reply.status, 400, "{when_no_key:?}");
                assert!(reply.json()["detail"].as_str().unwrap().contains("repeated"));
            }
        }
    }
}

async fn a_request_without_a_key_follows_the_chosen_rule() {
    for (when_no_key, expected) in [
        (WhenNoKey::ByAddress, [200, 429, 200]),
        (WhenNoKey::Share, [200, 429, 429]),
        (WhenNoKey::Refuse, [400, 400, 400]),
        (WhenNoKey::Skip, [200, 200, 200]),
    ] {
        let rule = || Rule::by_header(frozen("1/h"), API_KEY).when_no_key(when_no_key);
        let among_others = RateLimitLayer::new(frozen("9/h")).and(rule());
        for layer in [RateLimitLayer::new(rule()), among_others] {
            let requests = ["192.0.2.1", "192.0.2.1", "192.0.2.2"].map(|peer| from(peer, &[]));
            assert_eq!(statuses(&layer, requests).await, expected, "{when_no_key:?}");
        }
    }
}

async fn a_key_that_spells_an_address_is_not_that_address() {
    let layer = RateLimitLayer::new(Rule::by_header(frozen("1/h"), API_KEY));
    assert_eq!(statuses(&layer, [keyed("192.0.2.1"), anyone()]).await, [200, 200]);
    // Nor does the address get that key's policy.
    let layer = RateLimitLayer::new(Rule::by_header(tiered(), API_KEY));
    assert_eq!(statuses(&layer, [anyone(), anyone()]).await, [200, 429]);
}

async fn inventing_keys_gains_nothing() {
    let rule = Rule::by_header(tiered(), API_KEY).listed_keys_only();
    // The short path and the general one charge the same budgets.
    let (alone, general) =
        (RateLimitLayer::new(rule.clone()), RateLimitLayer::new(rule).with_admission());
    assert_eq!(statuses(&alone, [keyed("x"), keyed("y"), anyone()]).await, [200, 429, 429]);
    assert_eq!(statuses(&general, [keyed("z")]).await, [429]);
    for (layer, standing) in [(alone, r#""paid";r=2;t=2400"#), (general, r#""paid";r=1;t=1200"#)] {
        assert_eq!(through(&layer, keyed("alice")).await.header("ratelimit").unwrap(), standing);
    }
}

#[tokio::test]
async fn the_application_may_choose_the_tier() {
    #[derive(Clone)]
    struct Plan(String);
    let rule = Rule::by_header(tiered(), API_KEY)
        .in_tier(|request| request.extensions().get::<Plan>().map(|plan| plan.0.as_str()));
    let mut request = keyed("bob");
    request.extensions_mut().insert(Plan("paid".into()));
    let reply = through(&RateLimitLayer::new(rule), request).await;
    assert_eq!(reply.header("ratelimit-policy").unwrap(), r#""paid";q=3;w=3600"#);
}

async fn a_closure_makes_any_key() {
    let limiter = frozen::<(AddressKey, usize)>("1/h");
    let rule = Rule::by_key(limiter, |it| Some((it.address_key()?, it.headers().len())));
    let requests = [anyone(), anyone(), keyed("a"), from("192.0.2.2", &[])];
    assert_eq!(statuses(&RateLimitLayer::new(rule), requests).await, [200, 429, 200, 200]);

    let by_path = Rule::by_key_ref(frozen::<str>("1/h"), |request| Some(request.uri().path()));
    let requests = ["/a", "/a?again", "/b"].map(|path| request(path, &[]));
    assert_eq!(statuses(&RateLimitLayer::new(by_path), requests).await, [200, 429, 200]);
}

async fn costs_and_exemptions() {
    let layer = RateLimitLayer::new(frozen("10/h"))
        .cost(|request| request.uri().path()[1..].parse().unwrap())
        .exempt(|request| request.uri().path() == "/health")
        .exempt(|request| request.uri().path() == "/ready");
    let server = Server::behind(layer).await;
    for (path, status) in [("/7", 200), ("/4", 429), ("/3", 200), ("/1", 429), ("/0", 200)] {
        assert_eq!(server.get(path).await.status, status, "{path}");
    }
    for path in ["/health", "/ready"] {
        let reply = server.get(path).await;
        assert_eq!((reply.status, reply.header("ratelimit")), (200, None));
    }
}

async fn a_direct_limiter_needs_no_address() {
    let global = DirectLimiter::builder("4/h".parse().unwrap()).clock(ManualClock::new());
    let layer = RateLimitLayer::new(Rule::from(global.build().unwrap()).fixed_cost(2));
    assert_eq!(statuses(&layer, [(); 3].map(|()| request("/", &[]))).await, [200, 200, 429]);
}

async fn many_limits_are_charged_all_or_nothing() {
    let limiters = ["9/h", "8/h", "7/h", "6/h", "5/h", "1/h"].map(frozen::<AddressKey>);
    let first = RateLimitLayer::new(limiters[0].clone());
    let layer = limiters[1..].iter().cloned().fold(first, RateLimitLayer::and);
    assert_eq!(statuses(&layer, [anyone(), anyone(), anyone()]).await, [200, 429, 429]);
    let remaining = limiters.map(|limiter| limiter.peek(&ip("192.0.2.1").into()).remaining());
    assert_eq!(remaining, [8, 7, 6, 5, 4, 0]);
}

#[tokio::test]
async fn plain_hyper_supplies_the_peer_in_its_own_way() {
    #[derive(Clone)]
    struct Peer(std::net::SocketAddr);
    let layer = RateLimitLayer::new(frozen("1/h"))
        .peer_address(|extensions| extensions.get::<Peer>().map(|peer| peer.0.ip()));
    let (listener, server) = listen().await;
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let stack =
                ServiceBuilder::new().layer(axum::Extension(Peer(peer))).layer(layer.clone());
            let service = TowerToHyperService::new(stack.service(service_fn(hello)));
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http.serve_connection(TokioIo::new(stream), service));
        }
    });
    assert_eq!([server.get("/").await.status, server.get("/").await.status], [200, 429]);
}
