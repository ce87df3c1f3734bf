//! A server that answers as each request tells it to, and a client that notes what it sends.

use std::sync::{Arc, Mutex};
pub use std::time::Duration;

use axum::Router;
pub use dripgate::client::ThrottleLayer;
use dripgate::pace::Pacer;
pub use dripgate::{Decision, DirectLimiter, Limiter, ManualClock, Outcome};
use http::{HeaderMap, HeaderName, HeaderValue};
pub use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::TokioExecutor;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tower::util::BoxCloneService;
pub use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt};

pub type Call = Request<String>;
pub type Reply = Response<Incoming>;
pub type Sending = JoinHandle<Result<Reply, BoxError>>;

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub struct Api {
    pub clock: ManualClock,
    pub url: String,
    /// Each request's body, and the millisecond at which hyper got it.
    sent: Arc<Mutex<Vec<(String, u64)>>>,
    gate: Arc<Semaphore>,
}

impl Api {
    pub async fn start() -> Self {
        let gate = Arc::new(Semaphore::new(0));
        let app = Router::new().fallback({
            let gate = gate.clone();
            async move |headers: HeaderMap, _body: String| {
                if headers.contains_key("slow") {
                    gate.acquire().await.unwrap().forget();
                }
                answer(&headers)
            }
        });
        Self { gate, ..Self::serving(app, ManualClock::new()).await }
    }

    pub async fn serving(app: Router, clock: ManualClock) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(async { axum::serve(listener, app).await });
        Self { clock, url, sent: Arc::default(), gate: Arc::new(Semaphore::new(0)) }
    }

    pub fn limiter(&self, policy: &str) -> DirectLimiter {
        DirectLimiter::builder(policy.parse().unwrap()).clock(self.clock.clone()).build().unwrap()
    }

    pub fn keyed(&self, policy: &str) -> Limiter<str> {
        Limiter::builder(policy.parse().unwrap()).clock(self.clock.clone()).build().unwrap()
    }

    pub fn http(&self) -> BoxCloneService<Call, Reply, legacy::Error> {
        let (sent, clock) = (self.sent.clone(), self.clock.clone());
        let note = move |request: Call| {
            sent.lock().unwrap().push((request.body().clone(), clock.now().as_millis() as u64));
            request
        };
        Client::builder(TokioExecutor::new()).build_http().map_request(note).boxed_clone()
    }

    pub fn call(&self, name: &str) -> Call {
        Request::post(&self.url).body(name.into()).unwrap()
    }

    /// A request that the server answers with this status and these headers.
    pub fn answered(&self, name: &str, status: u16, headers: &[(&str, &str)]) -> Call {
        let mut request = self.call(name).with("status", &status.to_string());
        for (name, value) in headers {
            request = request.with(&format!("reply-{name}"), value);
        }
        request
    }

    pub fn refused(&self, name: &str, seconds: u64) -> Call {
        self.answered(name, 429, &[("retry-after", &seconds.to_string())])
    }

    /// Lets the server answer so many slow requests.
    pub fn release(&self, requests: usize) {
        self.gate.add_permits(requests);
    }

    /// Moves the clock in steps of 100 ms, and runs the tasks after each.
    pub async fn pass(&self, span: Duration) {
        run_tasks().await;
        for _ in 0..span.as_millis() / 100 {
            self.clock.advance(millis(100));
            run_tasks().await;
        }
    }

    pub fn log(&self) -> Vec<(String, u64)> {
        self.sent.lock().unwrap().clone()
    }

    /// As `name@millisecond`.
    pub fn sent(&self) -> String {
        let entries: Vec<_> = self.log().iter().map(|(name, at)| format!("{name}@{at}")).collect();
        entries.join(" ")
    }
}

fn answer(asked: &HeaderMap) -> (StatusCode, HeaderMap) {
    let status = asked.get("status").map(|it| StatusCode::from_bytes(it.as_bytes()).unwrap());
    let headers = asked.iter().filter_map(|(name, value)| {
        Some((name.as_str().strip_prefix("reply-")?.parse().unwrap(), value.clone()))
    });
    (status.unwrap_or_default(), headers.collect())
}

pub trait CallExt: Sized {
    fn with(self, name: &str, value: &str) -> Self;

    /// The server holds its answer until [`Api::release`].
    fn slow(self) -> Self {
        self.with("slow", "")
    }
}

impl CallExt for Call {
    fn with(mut self, name: &str, value: &str) -> Self {
        let value = HeaderValue::from_bytes(value.as_bytes()).unwrap();
        self.headers_mut().append(name.parse::<HeaderName>().unwrap(), value);
        self
    }
}

/// Keys a request by its name's first letter.
pub fn by_letter(limiter: Limiter<str>) -> impl Fn(&Call) -> Pacer {
    move |request| limiter.pacer(&request.body()[..1])
}

pub fn cost_of(request: &Call) -> u64 {
    request.headers()["cost"].to_str().unwrap().parse().unwrap()
}

pub async fn run_tasks() {
    for _ in 0..20 {
        tokio::task::yield_now().await;
    }
}

/// Starts a request in a task of its own, and runs it until it has to wait.
pub async fn send<S>(client: &S, request: Call) -> Sending
where
    S: Service<Call, Response = Reply, Error = BoxError, Future: Send> + Clone + Send + 'static,
{
    let sending = tokio::spawn(client.clone().oneshot(request));
    run_tasks().await;
    sending
}

pub async fn reply(sending: Sending) -> Result<Reply, BoxError> {
    tokio::time::timeout(secs(60), sending).await.expect("the request hangs").unwrap()
}

pub async fn status(sending: Sending) -> u16 {
    reply(sending).await.unwrap().status().as_u16()
}

pub async fn refusal(sending: Sending) -> Decision {
    *reply(sending).await.unwrap_err().downcast().unwrap()
}
