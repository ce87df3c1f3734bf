//! The layer as middleware for a real reqwest client.

use ::reqwest::{Body, Client};
use axum::Router;
use http::HeaderMap;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, RequestBuilder};
use tokio::task::JoinHandle;

use crate::support::*;

fn client(layer: ThrottleLayer<Body>) -> ClientWithMiddleware {
    ClientBuilder::new(Client::builder().no_proxy().build().unwrap()).with(layer).build()
}

async fn start(request: RequestBuilder) -> JoinHandle<u16> {
    let sending = tokio::spawn(async { request.send().await.unwrap().status().as_u16() });
    run_tasks().await;
    sending
}

#[tokio::test]
async fn requests_keep_the_pace_and_wait_out_a_429() {
    let api = Api::start().await;
    let limiter = api.limiter("1/s");
    let client = client(ThrottleLayer::new(limiter.clone()));
    let refused = client.get(&api.url).header("status", 429).header("reply-retry-after", 30);
    let refused = refused.send().await.unwrap();
    assert_eq!(refused.headers()["retry-after"], "30");
    assert_eq!(limiter.peek().retry_after(), Some(secs(30)));

    let (first, second) = (start(client.get(&api.url)).await, start(client.get(&api.url)).await);
    api.pass(millis(29_900)).await;
    assert!(!first.is_finished());
    api.pass(millis(100)).await;
    assert_eq!(first.await.unwrap(), 200);
    api.pass(millis(900)).await;
    assert!(!second.is_finished());
    api.pass(millis(100)).await;
    assert_eq!(second.await.unwrap(), 200);
}

#[tokio::test]
async fn closures_see_the_request_and_the_response() {
    #[derive(Clone)]
    struct Model(&'static str);
    let api = Api::start().await;
    let (hosts, models) = (api.keyed("10/h"), api.keyed("1000/h"));
    let (by_host, by_model) = (hosts.clone(), models.clone());
    let layer = ThrottleLayer::<Body>::by_key(move |it| by_host.pacer(it.uri().host().unwrap()))
        .and_by_key(move |it| by_model.pacer(it.extensions().get::<Model>().unwrap().0))
        .cost(|it| it.body().as_bytes().unwrap().len() as u64)
        .settle_by_response(|head| head.headers.get("billed")?.to_str().ok()?.parse().ok());
    let client = client(layer);
    let call = || client.post(&api.url).with_extension(Model("large")).body("12345");
    call().send().await.unwrap();
    assert_eq!(models.peek("large").remaining(), 995);
    call().header("reply-billed", 100).send().await.unwrap();
    assert_eq!(models.peek("large").remaining(), 895);
    assert_eq!(hosts.peek("127.0.0.1").remaining(), 8);
}

#[tokio::test]
async fn the_server_gets_what_it_would_without_the_layer() {
    let echo = async |headers: HeaderMap, body: String| format!("{headers:?} {body}");
    let api = Api::serving(Router::new().fallback(echo), ManualClock::new()).await;
    let plain = ClientBuilder::new(Client::builder().no_proxy().build().unwrap()).build();
    let mut seen = Vec::new();
    for client in [plain, client(ThrottleLayer::new(api.limiter("9/s")))] {
        let url = format!("{}path?query#fragment", api.url);
        for request in [client.post(&url), client.put(&url).bearer_auth("k").body("text")] {
            let response = request.send().await.unwrap();
            let facts = (response.url().clone(), response.remote_addr().unwrap());
            seen.push((facts, response.text().await.unwrap()));
        }
    }
    assert_eq!(seen[..2], seen[2..]);
}

#[tokio::test]
async fn a_request_that_is_late_or_dropped_costs_nothing() {
    let api = Api::start().await;
    let (requests, slow) = (api.limiter("10/h"), api.limiter("1/min"));
    let layer = ThrottleLayer::new(requests.clone()).and(slow);
    let (patient, hasty) = (client(layer.clone()), client(layer.max_wait(secs(5))));
    patient.get(&api.url).send().await.unwrap();

    let Err(Error::Middleware(late)) = hasty.get(&api.url).send().await else { panic!("sent") };
    assert_eq!(late.downcast_ref::<Decision>().unwrap().retry_after(), Some(secs(60)));
    let dropped = start(patient.get(&api.url)).await;
    dropped.abort();
    assert!(dropped.await.unwrap_err().is_cancelled());
    assert_eq!((requests.peek().remaining(), api.clock.waiters()), (9, 0));
}

#[tokio::test]
async fn a_slow_response_holds_up_no_other_request() {
    let api = Api::start().await;
    let client = client(ThrottleLayer::new(api.limiter("9/s")));
    let slow = start(client.get(&api.url).header("slow", "")).await;
    let quick = tokio::time::timeout(secs(60), client.get(&api.url).send());
    assert_eq!(quick.await.unwrap().unwrap().status(), 200);
    api.release(1);
    assert_eq!(slow.await.unwrap(), 200);
}

#[tokio::test]
async fn a_broken_connection_gives_reqwests_error_and_keeps_the_charge() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move { drop(listener.accept().await) });
    let limiter = Api::start().await.limiter("10/h");
    let result = client(ThrottleLayer::new(limiter.clone())).get(url).send().await;
    assert!(matches!(result, Err(Error::Reqwest(_))));
    assert_eq!(limiter.peek().remaining(), 9);
}
