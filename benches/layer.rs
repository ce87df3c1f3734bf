//! What the layer adds to a request, against tower_governor, in process on one thread.
//!
//! Each round sends the same requests to a bare service and to that service behind each layer, in
//! rotating order. A layer's cost is the median of its time less the bare service's. Each row
//! also shows how many headers the layers were seen to add.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::{Router, routing::get};
use dripgate::http::{Dialect, ProxyHeader, RateLimitLayer, TrustedProxies};
use dripgate::{Limiter, Policy};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::SmartIpKeyExtractor;

const BATCH: usize = 128;
const ROUNDS: usize = 3_001;
/// Under `cargo test --bench layer`, which only shows that every row runs.
const TEST_ROUNDS: usize = 11;

#[derive(Clone, Copy)]
struct Load {
    clients: u32,
    is_proxied: bool,
    /// One token comes back in this time.
    interval: Duration,
    burst: u32,
    status: StatusCode,
}

/// Every client is in debt throughout, and within its limit.
const ADMITTED: Load = Load {
    clients: 10_000,
    is_proxied: false,
    interval: Duration::from_secs(1),
    burst: 500,
    status: StatusCode::OK,
};
/// Every client has recovered between its requests, so that its slot may have been reused.
const RECOVERED: Load = Load { interval: Duration::from_nanos(10), ..ADMITTED };
const ONE_CLIENT: Load = Load { clients: 1, ..RECOVERED };
/// No two responses have the same headers, so none can be reused.
const DRAINING: Load = Load { clients: 1, burst: 1_000_000, ..ADMITTED };
const PROXIED: Load = Load { is_proxied: true, ..ADMITTED };
const REFUSED: Load = Load {
    interval: Duration::from_secs(3_600),
    burst: 1,
    status: StatusCode::TOO_MANY_REQUESTS,
    ..ADMITTED
};

impl Load {
    fn request(&self, client: u32) -> Request<Body> {
        let mut peer = Ipv4Addr::from_bits(0xC612_0000 + client);
        let mut request = Request::new(Body::empty());
        if self.is_proxied {
            request.headers_mut().insert("x-forwarded-for", peer.to_string().parse().unwrap());
            peer = Ipv4Addr::new(10, 0, 0, 1);
        }
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from((peer, 40_000))));
        request
    }

    fn dripgate(&self, dialect: Dialect) -> RateLimitLayer {
        let per_hour = (Duration::from_secs(3_600).as_nanos() / self.interval.as_nanos()) as u64;
        let rate = match per_hour / 3_600 {
            0 => format!("{per_hour}/h"),
            per_second => format!("{per_second}/s"),
        };
        let policy: Policy = format!("{rate} burst {}", self.burst).parse().unwrap();
        // tower_governor's map grows to fit the clients, so this table is sized for them too.
        let limiter = Limiter::builder(policy).max_keys(ADMITTED.clients as usize).build();
        let layer = RateLimitLayer::new(limiter.unwrap()).headers(dialect);
        if !self.is_proxied {
            return layer;
        }
        let proxies = TrustedProxies::new(ProxyHeader::XForwardedFor, ["10.0.0.0/8"]);
        layer.trusted_proxies(proxies.unwrap())
    }
}

/// tower_governor's layer for a load. A macro, because each setting changes its type.
macro_rules! governor {
    ($load:expr $(, $setting:ident($($value:expr)?))*) => {
        GovernorLayer::<_, _, Body>::new(
            GovernorConfigBuilder::default()
                .period($load.interval)
                .burst_size($load.burst)
                $(.$setting($($value)?))*
                .finish()
                .unwrap(),
        )
    };
}

fn hello(_: Request<Body>) -> Ready<Result<Response<Body>, Infallible>> {
    let mut response = Response::new(Body::empty());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    ready(Ok(response))
}

/// Answers a batch. Returns how many responses had the given status, and the last one's number
/// of headers.
type Contender = Box<dyn FnMut(&mut Vec<Request<Body>>, StatusCode) -> (usize, usize)>;

fn contender<S, B>(mut service: S) -> Contender
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + 'static,
{
    Box::new(move |batch, status| {
        let mut context = Context::from_waker(Waker::noop());
        let (mut matching, mut headers) = (0, 0);
        for request in batch.drain(..) {
            assert!(service.poll_ready(&mut context).is_ready());
            let response = pin!(service.call(black_box(request))).poll(&mut context);
            let Poll::Ready(Ok(response)) = black_box(&response) else {
                panic!("a request waited")
            };
            matching += usize::from(response.status() == status);
            headers = response.headers().len();
        }
        (matching, headers)
    })
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// `contenders` are the bare service, dripgate and tower_governor.
fn compare(title: &str, load: Load, mut contenders: [Contender; 3]) {
    // As with any bench, an argument picks the rows whose titles contain it.
    if std::env::args().skip(1).any(|word| !word.starts_with('-') && !title.contains(&word)) {
        return;
    }
    for contender in &mut contenders {
        contender(&mut (0..load.clients).map(|client| load.request(client)).collect(), load.status);
    }
    let mut random = fastrand::Rng::with_seed(1);
    let (mut batch, mut rounds) = (Vec::new(), Vec::new());
    let mut headers = [0; 3];
    let is_timed = std::env::args().any(|word| word == "--bench");
    for round in 0..if is_timed { ROUNDS } else { TEST_ROUNDS } {
        let clients = [(); BATCH].map(|()| random.u32(..load.clients));
        let mut nanos = [0.0; 3];
        for index in (0..3).map(|turn| (turn + round) % 3) {
            batch.extend(clients.iter().map(|&client| load.request(client)));
            let status = if index == 0 { StatusCode::OK } else { load.status };
            let start = Instant::now();
            let (matching, header_count) = contenders[index](&mut batch, status);
            nanos[index] = start.elapsed().as_nanos() as f64 / BATCH as f64;
            assert_eq!(matching, BATCH, "{title}: contender {index} did not answer {status}");
            headers[index] = header_count;
        }
        rounds.push(nanos);
    }
    let bare = median(rounds.iter().map(|nanos| nanos[0]).collect());
    let [ours, theirs] =
        [1, 2].map(|index| median(rounds.iter().map(|nanos| nanos[index] - nanos[0]).collect()));
    // A refusal has none of the bare service's headers.
    let inherited = if load.status.is_success() { headers[0] } else { 0 };
    let added = format!("{} and {}", headers[1] - inherited, headers[2] - inherited);
    println!("| {title} | {added} | {bare:.0} | {ours:.0} | {theirs:.0} | {:.2}x |", theirs / ours);
}

fn around_hello<G, B>(title: &str, load: Load, dialect: Dialect, governor: G)
where
    G: Layer<Hello, Service: Service<Request<Body>, Response = Response<B>, Error = Infallible>>,
    G::Service: 'static,
{
    let bare = service_fn(hello as _);
    let (ours, theirs) = (load.dripgate(dialect).layer(bare), governor.layer(bare));
    compare(title, load, [contender(bare), contender(ours), contender(theirs)]);
}

type Hello = tower::util::ServiceFn<fn(Request<Body>) -> Ready<Result<Response<Body>, Infallible>>>;

fn main() {
    println!("Nanoseconds per request, from 10,000 clients unless stated.\n");
    println!(
        "| requests | headers added | bare service | dripgate adds | tower_governor adds | ratio |"
    );
    println!("|---|---|---|---|---|---|");
    around_hello("no headers", ADMITTED, Dialect::None, governor!(ADMITTED));
    around_hello("no headers, one client", ONE_CLIENT, Dialect::None, governor!(ONE_CLIENT));
    let smart = governor!(PROXIED, key_extractor(SmartIpKeyExtractor));
    around_hello("no headers, behind a proxy", PROXIED, Dialect::None, smart);

    let with_headers = |load: Load| governor!(load, use_headers());
    around_hello("two headers each", ADMITTED, Dialect::Ietf, with_headers(ADMITTED));
    let draining = with_headers(DRAINING);
    around_hello(
        "two headers each, one client, no value repeats",
        DRAINING,
        Dialect::Ietf,
        draining,
    );
    let recovered = with_headers(RECOVERED);
    around_hello("two headers each, clients recovered", RECOVERED, Dialect::Ietf, recovered);
    let two = with_headers(ADMITTED);
    around_hello("`X-RateLimit-*`, three against two", ADMITTED, Dialect::XRateLimit, two);
    around_hello("refused, four headers each", REFUSED, Dialect::Ietf, with_headers(REFUSED));

    let router = || Router::new().route("/", get(async || "hello"));
    let ours = router().layer(ADMITTED.dripgate(Dialect::Ietf));
    let routers = [router(), ours, router().layer(with_headers(ADMITTED))];
    let contenders = routers.map(|router| contender(router.with_state::<()>(())));
    compare("two headers each, in an axum router", ADMITTED, contenders);
}
