//! A worker process. Start several: they share one port, and one monthly quota for each customer.
//!
//! ```sh
//! cargo build -p dripgate-servers --bin worker
//! target/debug/worker quota.table 127.0.0.1:3000 &
//! target/debug/worker quota.table 127.0.0.1:3000 &
//! curl localhost:3000 -H 'X-Customer: alice'
//! dripgate peek quota.table alice
//! ```
//!
//! For a rolling restart, start a new worker and then send SIGTERM to an old one. It needs Linux.

mod stop;

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::process::{self, ExitCode};
use std::time::Duration;

use axum::http::HeaderName;
use axum::routing::get;
use axum::{Extension, Router};
use dripgate::Limiter;
use dripgate::http::{Admission, RateLimitLayer, Rule};
use tokio::net::{TcpListener, TcpSocket};

use stop::stop_signal;

const QUOTA: &str = "10000/month";
/// Whatever authenticates your clients must set it. Anyone who can send it has a quota for each name.
const CUSTOMER: HeaderName = HeaderName::from_static("x-customer");
/// A power cut forgets at most this much. A crash forgets nothing.
const FLUSH_EVERY: Duration = Duration::from_secs(5);
/// How long requests that are under way may take after SIGTERM.
const GRACE: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = serve().await else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let (Some(file), Some(Ok(address))) = (arguments.next(), arguments.next().map(|it| it.parse()))
    else {
        return Err("give a file and an address, as in `worker quota.table 127.0.0.1:3000`".into());
    };

    let quota = Limiter::<str>::builder(QUOTA.parse()?).name("quota").shared(file).build()?;
    let layer = RateLimitLayer::new(Rule::by_header(quota.clone(), CUSTOMER)).with_admission();
    let app = Router::new().route("/", get(hello)).layer(layer);

    let stopped = stop_signal()?;
    let listener = listen(address).map_err(|why| format!("cannot listen on {address}: {why}"))?;
    println!("serving on http://{}", listener.local_addr()?);
    let (drain, draining) = tokio::sync::oneshot::channel();
    let server = axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async { _ = draining.await });
    // Spawned, since a flush blocks this thread.
    let server = tokio::spawn(server.into_future());

    let mut stopped = std::pin::pin!(stopped);
    while tokio::time::timeout(FLUSH_EVERY, &mut stopped).await.is_err() {
        quota.flush().unwrap_or_else(|error| eprintln!("{error}"));
    }
    _ = drain.send(());
    if tokio::time::timeout(GRACE, server).await.is_err() {
        eprintln!("some requests did not end within {GRACE:?}");
    }
    Ok(quota.flush()?)
}

async fn hello(Extension(admission): Extension<Admission>) -> String {
    let quota = admission.decision();
    format!("{} of {} used, says worker {}\n", quota.used(), quota.limit(), process::id())
}

/// The kernel spreads connections over all who listen so. Those that a worker has not yet accepted
/// when it stops are reset, and never charged, unless `net.ipv4.tcp_migrate_req` passes them on.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    #[cfg(unix)]
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}
