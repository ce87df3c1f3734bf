//! The routes and their limits.

use std::convert::Infallible;
use std::error::Error;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::routing::{get, post};
use axum::{Extension, Router, extract};
use dripgate::http::{Admission, RateLimitLayer, RequestHead, RequestReceipt, Rule};
use dripgate::{AddressKey, InFlight, Limiter, TieredLimiter, Tiers, WhenFull};
use heavykeeper::TopK;
use metrics_exporter_prometheus::PrometheusHandle;

const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
/// Charged before a text is generated, and corrected once it has been sent.
const ESTIMATED_WORDS: u64 = 10;

pub struct App {
    pub public: Router,
    /// For a port that clients cannot reach.
    pub admin: Router,
    /// What is saved.
    pub limiters: (TieredLimiter<str>, Limiter<str>, Limiter<AddressKey>),
}

pub fn app(file: PathBuf, prometheus: PrometheusHandle) -> Result<App, Box<dyn Error>> {
    let tiers =
        TieredLimiter::<str>::builder(read_tiers(&file)?).name("api").saveable("key").build()?;
    let words =
        Limiter::<str>::builder("10000/month".parse()?).name("words").saveable("key").build()?;
    let failures = Limiter::builder("sliding-log 5/15min".parse()?)
        .block_when_limited(Duration::from_secs(15 * 60))
        .when_full(WhenFull::Refuse)
        .name("login")
        .saveable(&AddressKey::new(Ipv4Addr::LOCALHOST.into()))
        .build()?;
    let limiters = (tiers.clone(), words.clone(), failures.clone());

    let by_api_key = Rule::by_header(tiers.clone(), API_KEY).listed_keys_only();
    let customer = |tiers: TieredLimiter<str>| {
        move |head: &RequestHead<'_>| listed_key(&tiers, head.headers()).map(String::from)
    };
    let running = InFlight::<str>::builder(2).name("running").build()?;
    let billed = RateLimitLayer::new(by_api_key.clone().fixed_cost(1))
        .and(Rule::by_key(words.clone(), customer(tiers.clone())))
        .and(Rule::by_key(running, customer(tiers.clone())))
        .cost(|_| ESTIMATED_WORDS)
        .with_admission();
    let logins = RateLimitLayer::new(failures)
        .and(InFlight::<AddressKey>::builder(1).name("attempts").build()?)
        .count_only(|status| status.is_client_error());

    // The ten most refused clients, in fixed memory.
    let refused = Arc::new(Mutex::new(TopK::<String>::new(10, 1024, 4, 0.9)));
    let layers = [RateLimitLayer::new(by_api_key), logins, billed].map(|layer| {
        let refused = refused.clone();
        layer.on_refusal(move |_, refusal| {
            // An API key comes shortened, so the list gives none away.
            if let Some(key) = refusal.key_text() {
                refused.lock().unwrap().add(&key, 1);
            }
        })
    });
    let [api, logins, billed] = layers.clone();
    let public = Router::new()
        .route("/", get(async || "hello\n").layer(api.clone()))
        .route("/usage", get(usage).layer(api).with_state((tiers.clone(), words)))
        .route("/login", post(login).layer(logins))
        .route("/generate/{words}", get(generate).layer(billed));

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
        .route("/reload", post(async move || reload(&tiers, &file)));
    Ok(App { public, admin, limiters })
}

/// Stands in for authentication: an invented key must not get a quota of its own.
fn listed_key<'a>(tiers: &TieredLimiter<str>, headers: &'a HeaderMap) -> Option<&'a str> {
    headers.get(API_KEY)?.to_str().ok().filter(|key| tiers.is_assigned(key))
}

async fn usage(
    extract::State((tiers, words)): extract::State<(TieredLimiter<str>, Limiter<str>)>,
    headers: HeaderMap,
) -> Result<String, StatusCode> {
    let quota = words.peek(listed_key(&tiers, &headers).ok_or(StatusCode::UNAUTHORIZED)?);
    Ok(format!("{} of {} words this month\n", quota.used(), quota.limit()))
}

fn read_tiers(file: &Path) -> Result<Tiers<String>, String> {
    let in_file = |error: &dyn Error| format!("{}: {error}", file.display());
    let text = std::fs::read_to_string(file).map_err(|error| in_file(&error))?;
    toml::from_str(&text).map_err(|error| in_file(&error))
}

fn reload(limiter: &TieredLimiter<str>, file: &Path) -> (StatusCode, String) {
    let apply = |tiers| limiter.set_tiers(tiers).map_err(|error| error.to_string());
    match read_tiers(file).and_then(apply) {
        Ok(()) => (StatusCode::OK, "reloaded\n".into()),
        Err(why) => {
            let message = format!("the old limits stay in force: {}\n", why.trim_end());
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

async fn generate(
    extract::Path(words): extract::Path<u16>,
    Extension(admission): Extension<Admission>,
) -> Body {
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
