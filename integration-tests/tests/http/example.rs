//! The example server, as `docs/example-server.md` shows it.

#[path = "../../../examples/servers/server/app.rs"]
mod app;

use dripgate::Saveable;
use http::Method;
use metrics_exporter_prometheus::PrometheusBuilder;

use crate::support::*;

const LIMITS: &str = include_str!("../../../examples/servers/server/limits.toml");

async fn post(server: Server, path: &str, body: &'static str) -> Reply {
    let mut request = request(path, &[]).map(|_| body.into());
    *request.method_mut() = Method::POST;
    server.send(request).await
}

#[tokio::test]
async fn tiers_login_billing_reload_restart_and_metrics() {
    // The example runs on the system's clock, so no token may come back during the test.
    let limits = |free: &str| LIMITS.replace("5/min", free);
    let file = format!("{}/limits-{}.toml", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::write(&file, limits("2/y")).unwrap();
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let routers = app::app(file.clone().into(), recorder.handle()).unwrap();
    let (public, admin) = (Server::of(routers.public).await, Server::of(routers.admin).await);
    let get =
        async |path, key: &str| public.send(request(path, &[("x-api-key", key.as_bytes())])).await;

    for (key, status) in
        [("a", 200), ("b", 200), ("c", 429), ("demo-free", 200), ("demo-revoked", 429)]
    {
        assert_eq!(get("/", key).await.status, status, "{key}");
    }
    let paid = get("/", "demo-paid").await;
    assert_eq!(paid.header("ratelimit-policy").unwrap(), r#""api/paid";q=1000;w=1"#);

    for (password, status) in [
        ("open sesame", 200),
        ("a", 401),
        ("b", 401),
        ("open sesame", 200),
        ("c", 401),
        ("d", 401),
        ("e", 401),
        ("open sesame", 429),
    ] {
        assert_eq!(post(public, "/login", password).await.status, status);
    }

    assert_eq!(get("/generate/15000", "demo-paid").await.text.lines().count(), 15000);
    let in_debt = get("/generate/1", "demo-paid").await;
    assert_eq!(in_debt.json()["violated-policies"], serde_json::json!(["words"]));
    assert_eq!(get("/usage", "demo-paid").await.text, "15000 of 10000 words this month\n");

    for (bad, why) in [("3/fortnight", "fortnight"), ("0/y", "at least 1")] {
        std::fs::write(&file, limits(bad)).unwrap();
        let reply = post(admin, "/reload", "").await;
        assert!(reply.status == 422 && reply.text.contains(why), "{reply:?}");
        assert_eq!(get("/", "d").await.status, 429);
    }
    std::fs::write(&file, limits("3/y")).unwrap();
    assert_eq!(post(admin, "/reload", "").await.status, 200);
    assert_eq!([get("/", "e").await.status, get("/", "f").await.status], [200, 429]);
    assert_eq!(admin.get("/refused").await.text.lines().next(), Some("5 127.0.0.1"));
    assert!(!admin.get("/refused").await.text.contains("demo-"));

    let (mut saved, next) = (Vec::new(), app::app(file.clone().into(), recorder.handle()).unwrap());
    routers.limiters.save(&mut saved).unwrap();
    next.limiters.restore(&saved[..]).unwrap();
    let restarted = Server::of(next.public).await;
    assert_eq!(restarted.get("/").await.status, 429);
    assert_eq!(post(restarted, "/login", "open sesame").await.status, 429);
    assert_eq!(next.limiters.1.peek("demo-paid").used(), 15000);
    std::fs::remove_file(file).unwrap();

    let metrics = admin.get("/metrics").await.text;
    for line in [
        r#"dripgate_requests_admitted_total{limiter="api",dry_run="false"} 7"#,
        r#"dripgate_requests_refused_total{limiter="login",dry_run="false",reason="blocked"} 1"#,
        r#"dripgate_table_keys{limiter="api",tier="free"} 2"#,
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in\n{metrics}");
    }
}
