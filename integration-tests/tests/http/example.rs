//! The example server, as `docs/example-server.md` shows it.

#[path = "../../../examples/servers/server/app.rs"]
mod app;
#[path = "../../../examples/servers/server/customers.rs"]
mod customers;

use std::time::Duration;

use dripgate::{ManualClock, Saveable};
use http::Method;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tempfile::NamedTempFile;

use crate::support::*;

const CUSTOMERS: &str = include_str!("../../../examples/servers/server/customers.toml");
const DAY: Duration = Duration::from_secs(86_400);

struct Gateway {
    app: app::App,
    public: Server,
    admin: Server,
    file: NamedTempFile,
    recorder: PrometheusRecorder,
}

impl Gateway {
    async fn start(clock: &ManualClock) -> Self {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, CUSTOMERS).unwrap();
        let customers = customers::Customers::open(file.path().into()).unwrap();
        let recorder = PrometheusBuilder::new().build_recorder();
        let app = app::app(customers, recorder.handle(), clock.clone().into()).unwrap();
        let public = Server::of(app.public.clone()).await;
        Self { public, admin: Server::of(app.admin.clone()).await, app, file, recorder }
    }

    async fn get(&self, path: &str, key: &str) -> Reply {
        self.public.send(request(path, &[("x-api-key", key.as_bytes())])).await
    }

    async fn reload_with(&self, old: &str, new: &str) -> Reply {
        std::fs::write(&self.file, CUSTOMERS.replace(old, new)).unwrap();
        post(self.admin, "/reload", "").await
    }
}

async fn post(server: Server, path: &str, body: &'static str) -> Reply {
    let mut request = request(path, &[]).map(|_| body.into());
    *request.method_mut() = Method::POST;
    server.send(request).await
}

#[tokio::test]
async fn strangers_are_limited_by_address_and_customers_by_plan() {
    let gateway = Gateway::start(&ManualClock::new()).await;
    let _recording = metrics::set_default_local_recorder(&gateway.recorder);
    for (key, status) in [("a", 200), ("b", 200), ("c", 200), ("d", 200), ("e", 200), ("f", 429)] {
        assert_eq!(gateway.get("/", key).await.status, status, "{key}");
    }
    for (key, shown) in [("demo-free", "q=10;w=60"), ("demo-paid", "q=1000;w=1")] {
        let policy = gateway.get("/", key).await.header("ratelimit-policy").unwrap();
        assert_eq!(policy, format!(r#""api";{shown}"#));
    }
    assert_eq!(gateway.get("/", "demo-suspended").await.status, 429);
    assert_eq!(gateway.get("/generate/1", "g").await.status, 401);
    assert_eq!(gateway.get("/", "h").await.status, 429);
    assert_eq!(gateway.admin.get("/refused").await.text, "2 127.0.0.1\n1 3\n");
    let metrics = gateway.admin.get("/metrics").await.text;
    let admitted = r#"dripgate_requests_admitted_total{limiter="api",dry_run="false"} 7"#;
    assert!(metrics.lines().any(|line| line == admitted), "{metrics}");
}

#[tokio::test]
async fn each_quota_renews_on_its_customers_billing_day() {
    // It starts on the first of January.
    let clock = ManualClock::new();
    let gateway = Gateway::start(&clock).await;
    for key in ["demo-free", "demo-paid"] {
        assert_eq!(gateway.get("/generate/15000", key).await.text.lines().count(), 15_000);
    }
    let in_debt = gateway.get("/generate/1", "demo-paid-2").await;
    assert_eq!(in_debt.json()["violated-policies"], serde_json::json!(["words"]));
    assert_eq!(in_debt.header("retry-after").unwrap(), (14 * DAY).as_secs().to_string());
    let usage = gateway.get("/usage", "demo-paid").await.text;
    assert_eq!(usage, "15000 of 10000 words; billing day 15\n");

    clock.advance(14 * DAY);
    assert_eq!(gateway.get("/generate/1", "demo-paid").await.status, 200);
    assert_eq!(gateway.get("/generate/1", "demo-free").await.status, 429);
}

#[tokio::test]
async fn an_upgrade_keeps_what_was_used_and_a_bad_file_changes_nothing() {
    let gateway = Gateway::start(&ManualClock::new()).await;
    assert_eq!(gateway.get("/generate/1000", "demo-free").await.status, 200);
    for (old, new, why) in [
        ("10/min", "3/fortnight", "fortnight"),
        (r#"plan = "free""#, r#"plan = "gold""#, r#"customer 1: there is no plan "gold""#),
        ("billing_day = 15", "billing_day = 32", "customer 2: "),
        ("demo-paid-2", "demo-free", "share an API key"),
    ] {
        let reply = gateway.reload_with(old, new).await;
        assert!(reply.status == 422 && reply.text.contains(why), "{reply:?}");
        assert_eq!(gateway.get("/generate/1", "demo-free").await.status, 429);
    }
    assert_eq!(gateway.reload_with(r#"plan = "free""#, r#"plan = "paid""#).await.status, 200);
    assert_eq!(gateway.get("/generate/5", "demo-free").await.status, 200);
    assert_eq!(
        gateway.get("/usage", "demo-free").await.text,
        "1005 of 10000 words; billing day 1\n"
    );
}

#[tokio::test]
async fn a_lockout_and_a_bill_survive_a_restart() {
    let clock = ManualClock::new();
    let gateway = Gateway::start(&clock).await;
    let right = "open sesame";
    for password in [right, "a", "b", right, "c", "d", "e"] {
        let status = if password == right { 200 } else { 401 };
        assert_eq!(post(gateway.public, "/login", password).await.status, status);
    }
    assert_eq!(gateway.get("/generate/300", "demo-paid").await.status, 200);

    let (mut saved, restarted) = (Vec::new(), Gateway::start(&clock).await);
    gateway.app.limiters.save(&mut saved).unwrap();
    restarted.app.limiters.restore(&saved[..]).unwrap();
    assert_eq!(post(restarted.public, "/login", right).await.status, 429);
    let usage = restarted.get("/usage", "demo-paid").await.text;
    assert_eq!(usage, "300 of 10000 words; billing day 15\n");
}
