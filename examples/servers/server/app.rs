//! The routes and their limits.

use std::convert::Infallible;
use std::error::Error;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::{map_request, map_request_with_state};
use axum::routing::{get, post};
use axum::{Extension, Router};
use dripgate::http::{Admission, Dialect, RateLimitLayer, RequestHead, RequestReceipt, Rule};
use dripgate::{AddressKey, Clock, InFlight, Limiter, Policy, WhenFull};
use heavykeeper::TopK;
use metrics_exporter_prometheus::PrometheusHandle;

use super::customers::{Customer, Customers};

/// Charged before a text is generated, and corrected once it has been sent.
const ESTIMATED_WORDS: u64 = 10;

pub struct App {
    pub public: Router,
    /// For a port that clients cannot reach.
    pub admin: Router,
    /// What is saved.
    pub limiters: (Limiter<u64>, Limiter<u64>, Limiter<AddressKey>),
}

pub fn app(
    customers: Customers,
    prometheus: PrometheusHandle,
    clock: Clock,
) -> Result<App, Box<dyn Error>> {
    // A limiter's own policy is for requests that bring none: here, those of strangers.
    let by_id = |name: &str, own: Policy| {
        Limiter::<u64>::builder(own).name(name).clock(clock.clone()).saveable(&0).build()
    };
    let (requests, words) = (by_id("api", "5/min".parse()?)?, by_id("words", Policy::blocked())?);
    let streams = InFlight::<u64>::builder(0).name("streams").build()?;
    let failures = Limiter::builder("sliding-log 5/15min".parse()?)
        .block_when_limited(Duration::from_secs(15 * 60))
        .name("login")
        .clock(clock.clone())
        .saveable(&AddressKey::new(Ipv4Addr::LOCALHOST.into()))
        .build()?;
    let addresses = Limiter::<AddressKey>::builder("2000/s".parse()?)
        .when_full(WhenFull::EvictLeastUsed)
        .name("address")
        .clock(clock)
        .build()?;
    let limiters = (requests.clone(), words.clone(), failures.clone());

    let id = |request: &RequestHead<'_>| Some(customer(request)?.id);
    let by_plan = Rule::by_key(requests, id).under(|request| Some(customer(request)?.requests));
    let billed = RateLimitLayer::new(by_plan.clone().fixed_cost(1))
        .and(Rule::by_key(words.clone(), id).under(|request| Some(customer(request)?.words)))
        .and(Rule::by_key(streams, id).under_limit(|request| Some(customer(request)?.streams)))
        .cost(|_| ESTIMATED_WORDS)
        .with_admission();
    let logins = RateLimitLayer::new(failures)
        .and(InFlight::<AddressKey>::builder(1).name("attempts").build()?)
        .count_only(|status| status.is_client_error());
    let floods = RateLimitLayer::new(addresses).headers(Dialect::None);

    // The ten most refused clients, in fixed memory.
    let refused = Arc::new(Mutex::new(TopK::<String>::new(10, 1024, 4, 0.9)));
    let layers = [RateLimitLayer::new(by_plan), logins, billed, floods].map(|layer| {
        let refused = refused.clone();
        layer.on_refusal(move |_, refusal| {
            if let Some(key) = refusal.key_text() {
                refused.lock().unwrap().add(&key, 1);
            }
        })
    });
    let [api, logins, billed, floods] = layers.clone();
    let customers = Arc::new(customers);
    // The last layer runs first. So a flood is stopped before it reaches the database.
    let public = Router::new()
        .route("/usage", get(usage).layer(api.clone()).with_state(words))
        .route("/generate/{words}", get(generate).layer(billed))
        .route_layer(map_request(require_customer))
        .route("/", get(async || "hello\n").layer(api))
        .route_layer(map_request_with_state(customers.clone(), authenticate))
        .route("/login", post(login).layer(logins))
        .layer(floods);

    let metrics = async move || {
        layers.iter().for_each(RateLimitLayer::publish_metrics);
        prometheus.render()
    };
    let most_refused = async move || -> String {
        refused
            .lock()
            .unwrap()
            .list()
            .iter()
            .map(|it| format!("{} {}\n", it.count, it.item))
            .collect()
    };
    let admin = Router::new()
        .route("/metrics", get(metrics))
        .route("/refused", get(most_refused))
        .route("/reload", post(async move || reload(&customers)));
    Ok(App { public, admin, limiters })
}

async fn authenticate(State(customers): State<Arc<Customers>>, mut request: Request) -> Request {
    if let Some(api_key) = request.headers().get("x-api-key").and_then(|it| it.to_str().ok())
        && let Some(customer) = customers.find(api_key).await
    {
        request.extensions_mut().insert(customer);
    }
    request
}

async fn require_customer(request: Request) -> Result<Request, StatusCode> {
    let is_known = request.extensions().get::<Customer>().is_some();
    is_known.then_some(request).ok_or(StatusCode::UNAUTHORIZED)
}

fn customer<'a>(request: &RequestHead<'a>) -> Option<&'a Customer> {
    request.extensions().get()
}

async fn usage(
    State(words): State<Limiter<u64>>,
    Extension(customer): Extension<Customer>,
) -> String {
    let quota = words.under(customer.words).peek(&customer.id);
    format!("{} of {} words; billing day {}\n", quota.used(), quota.limit(), customer.billing_day)
}

fn reload(customers: &Customers) -> (StatusCode, String) {
    match customers.reload() {
        Ok(()) => (StatusCode::OK, "reloaded\n".into()),
        Err(why) => {
            let message = format!("the old plans stay in force: {}\n", why.trim_end());
            (StatusCode::UNPROCESSABLE_ENTITY, message)
        }
    }
}

async fn login(password: String) -> (StatusCode, &'static str) {
    match password.as_str() {
        "open sesame" => (StatusCode::OK, "welcome\n"),
        _ => (StatusCode::UNAUTHORIZED, "wrong password\n"),
    }
}

async fn generate(Path(words): Path<u16>, Extension(admission): Extension<Admission>) -> Body {
    let mut bill = Bill { receipt: admission.take_receipt(), words: 0 };
    let text = (0..words).map(move |_| Ok::<_, Infallible>(bill.next_word()));
    Body::from_stream(futures_util::stream::iter(text))
}

/// Bills when the stream is dropped, so a client that leaves early pays for what was generated.
struct Bill {
    receipt: Option<RequestReceipt>,
    words: u64,
}

impl Bill {
    fn next_word(&mut self) -> &'static str {
        self.words += 1;
        "drip\n"
    }
}

impl Drop for Bill {
    fn drop(&mut self) {
        if let Some(receipt) = self.receipt.take() {
            receipt.settle(self.words);
        }
    }
}
