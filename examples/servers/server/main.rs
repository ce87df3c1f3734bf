//! A gateway that looks up each request's plan, bills by the month and locks out guessers.
//!
//! ```sh
//! cargo run -p dripgate-servers --bin server -- [FILE [ADDRESS [ADMIN_ADDRESS [STATE_FILE]]]]
//! ```
//!
//! `docs/example-server.md` walks through it with `curl`.

mod app;
mod customers;
#[path = "../stop.rs"]
mod stop;

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use dripgate::{Clock, Saveable};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tracing_subscriber::{filter::Targets, prelude::*};

use stop::stop_signal;

const SAMPLE_CUSTOMERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/server/customers.toml");
/// A crash forgets at most this much.
const SAVE_EVERY: Duration = Duration::from_secs(5);

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = serve().await else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let [file, public, admin] = [SAMPLE_CUSTOMERS, "127.0.0.1:3000", "127.0.0.1:3001"]
        .map(|default| arguments.next().unwrap_or_else(|| default.to_owned()));
    let state = arguments.next();

    // `RUST_LOG=dripgate=debug` also shows each refusal.
    let filter = std::env::var("RUST_LOG").unwrap_or("info".into()).parse::<Targets>()?;
    let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(log).with(filter).init();

    let customers = customers::Customers::open(file.into())?;
    let app = app::app(customers, PrometheusBuilder::new().install_recorder()?, Clock::default())?;
    if let Some(restored) =
        state.as_ref().map(|it| app.limiters.restore_file(it)).transpose()?.flatten()
    {
        eprintln!("{restored}");
    }
    let save = || state.as_ref().map_or(Ok(()), |state| app.limiters.save_file(state));
    let (stopped, public, admin) = (stop_signal()?, listen(&public).await?, listen(&admin).await?);
    println!("serving on http://{}", public.local_addr()?);
    println!("/metrics and /reload on http://{}", admin.local_addr()?);

    // Spawned, since a save blocks this thread.
    let public =
        axum::serve(public, app.public.into_make_service_with_connect_info::<SocketAddr>());
    tokio::spawn(public.into_future());
    tokio::spawn(axum::serve(admin, app.admin).into_future());
    let mut stopped = std::pin::pin!(stopped);
    while tokio::time::timeout(SAVE_EVERY, &mut stopped).await.is_err() {
        save().unwrap_or_else(|error| eprintln!("{error}"));
    }
    Ok(save()?)
}

async fn listen(address: &str) -> Result<TcpListener, String> {
    TcpListener::bind(address).await.map_err(|error| format!("cannot listen on {address}: {error}"))
}
