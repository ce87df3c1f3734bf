//! Two HTTP servers that share one limit through Redis or Valkey.
//!
//! ```text
//! redis-server --bind 127.0.0.1 --port 7379 --save "" &
//! cargo run -p dripgate-servers --bin fleet -- redis://127.0.0.1:7379
//! ```
//!
//! Each server has its own connection and limiter, as it would on a machine of its own. Stop Redis
//! while they run, and each falls back to half of the limit until it returns.

use std::error::Error;
use std::net::SocketAddr;

use axum::routing::get;
use axum::{Extension, Router};
use dripgate::AddressKey;
use dripgate::fleet::{RedisLimiter, RedisStore};
use dripgate::http::{Admission, RateLimitLayer};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

const INSTANCES: u32 = 2;
const POLICY: &str = "6/min";

async fn app(url: &str) -> Result<Router, dripgate::Error> {
    let store = RedisStore::connect(url).await?;
    let limiter = RedisLimiter::<AddressKey>::new(&store, "api", POLICY.parse()?)?;
    Ok(Router::new().route("/", get(hello)).layer(RateLimitLayer::new(limiter).with_admission()))
}

async fn hello(Extension(admission): Extension<Admission>) -> String {
    let decision = admission.decision();
    let scope = if decision.is_degraded() { "this server's share" } else { "the fleet's limit" };
    format!("{} left of {scope}\n", decision.remaining())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let usage = "give the server's URL, such as redis://127.0.0.1:7379";
    let url = std::env::args().nth(1).ok_or(usage)?;
    let (mut servers, mut urls) = (JoinSet::new(), Vec::new());
    for _ in 0..INSTANCES {
        let service = app(&url).await?.into_make_service_with_connect_info::<SocketAddr>();
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        urls.push(format!("http://{}", listener.local_addr()?));
        servers.spawn(axum::serve(listener, service).into_future());
    }
    println!("Two servers share {POLICY} for each client. Try:\n");
    println!("for i in 1 2 3 4; do curl {}; done", urls.join(" "));
    while let Some(ended) = servers.join_next().await {
        ended??;
    }
    Ok(())
}
