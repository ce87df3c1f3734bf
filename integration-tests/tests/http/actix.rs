//! What is particular to actix-web: its extensions, errors and bodies. The tests that are marked
//! `on_each_framework` cover the rest.

use std::convert::Infallible;
use std::future::{pending, ready};
use std::sync::Arc;

use actix_web::dev::{Service, ServiceResponse};
use actix_web::error::ErrorUnauthorized;
use actix_web::http::StatusCode;
use actix_web::web::{self, Bytes, Path, ReqData};
use actix_web::{HttpMessage, HttpResponse};
use dripgate::http::{Admission, Dialect, RateLimitLayer, Rule, WhenNoKey};
use dripgate::{AddressKey, ManualClock};
use futures_util::{StreamExt, stream};
use http::Request;
use tokio::sync::Semaphore;

use crate::in_flight::{loopback, permits, read_until, start};
use crate::support::*;

#[tokio::test]
async fn a_rule_reads_what_authentication_attached() {
    #[derive(Clone)]
    struct User(String);
    let by_user = Rule::by_key_ref(frozen::<str>("1/h"), |request| {
        request.extensions().get::<User>().map(|user| user.0.as_str())
    });
    let layer = RateLimitLayer::new(by_user.when_no_key(WhenNoKey::Refuse));
    let layer = layer.actix_extension::<User>();
    let server = Server::actix(move |routes| {
        let scope = web::scope("").wrap(layer.clone()).wrap_fn(|request, inner| {
            request.extensions_mut().insert(User(request.path().into()));
            inner.call(request)
        });
        routes.service(scope.default_service(web::to(async || "hello")));
    });
    for (user, status) in [("/alice", 200), ("/alice", 429), ("/bob", 200)] {
        assert_eq!(server.get(user).await.status, status);
    }
}

#[tokio::test]
async fn a_handler_settles_stacked_layers_and_a_dry_run() {
    let limiters = [(); 3].map(|()| frozen::<AddressKey>("100/h"));
    let [trial, inner, outer] = limiters.clone().map(|it| RateLimitLayer::new(it).with_admission());
    let server = Server::actix(move |routes| {
        let settle = async |admission: ReqData<Admission>| {
            admission.take_receipt().unwrap().settle(20);
            admission.outer().unwrap().take_receipt().unwrap().settle(7);
            "done"
        };
        let resource = web::resource("/").to(settle).wrap(trial.clone().dry_run(true));
        routes.service(resource.wrap(inner.clone()).wrap(outer.clone()));
    });
    let reply = server.get("/").await;
    assert_eq!(limiters.map(|it| it.peek(&loopback()).remaining()), [80, 80, 93]);
    let both = r#""default";q=100;w=3600, "default-2";q=100;w=3600"#;
    assert_eq!(reply.header("ratelimit-policy").unwrap(), both);
}

#[tokio::test]
async fn a_response_settles_and_so_does_an_error_of_inner_middleware() {
    let tokens = frozen::<AddressKey>("100/h");
    let layer = RateLimitLayer::new(tokens.clone())
        .cost(|_| 40)
        .headers(Dialect::XRateLimit)
        .settle_by_response(|_, headers| headers.get("x-cost")?.to_str().ok()?.parse().ok());
    let server = Server::actix(move |routes| {
        let billed = async || HttpResponse::Ok().insert_header(("x-cost", 3)).finish();
        let denied = web::resource("/denied")
            .wrap_fn(|_, _| ready(Err::<ServiceResponse, _>(ErrorUnauthorized("who are you?"))));
        let scope = web::scope("").route("/billed", web::to(billed)).service(denied);
        routes.service(scope.wrap(layer.clone()));
    });
    for (path, status) in [("/billed", 200), ("/missing", 404), ("/denied", 401)] {
        let reply = server.get(path).await;
        assert_eq!(reply.status, status);
        assert_eq!(reply.header("x-ratelimit-remaining").unwrap(), "97", "{path}");
    }
    assert_eq!(server.get("/denied").await.text, "who are you?");
    assert_eq!(tokens.peek(&loopback()).remaining(), 97);
}

#[tokio::test]
async fn five_failed_logins_lock_and_the_backends_errors_do_not() {
    let layer = crate::blocks::lockout(&ManualClock::new());
    let server = Server::actix(move |routes| {
        let answer =
            async |code: Path<u16>| HttpResponse::new(StatusCode::from_u16(*code).unwrap());
        routes.service(web::resource("/{code}").to(answer).wrap(layer.clone()));
    });
    for status in [303, 503, 401] {
        for _ in 0..5 {
            assert_eq!(server.get(&format!("/{status}")).await.status, status);
        }
    }
    assert_eq!(server.get("/303").await.header("retry-after").unwrap(), "900");
}

#[tokio::test]
async fn a_permit_lasts_until_the_body_ends_or_the_client_leaves() {
    let (permits, ends) = (permits(1), Arc::new(Semaphore::new(0)));
    let (layer, shared) = (RateLimitLayer::new(permits.clone()), ends.clone());
    let server = Server::actix(move |routes| {
        let ends = shared.clone();
        let streaming = move || {
            let ends = ends.clone();
            let end = stream::once(async move {
                ends.acquire().await.unwrap().forget();
                "end"
            });
            let chunks = stream::iter(["start "]).chain(end).map(Bytes::from);
            ready(HttpResponse::Ok().streaming(chunks.map(Ok::<_, Infallible>)))
        };
        let scope = web::scope("")
            .route("/", web::to(async || "hello"))
            .route("/stream", web::to(streaming))
            .route("/stuck", web::to(pending::<String>));
        routes.service(scope.wrap(layer.clone()));
    });

    let mut reader = start(server, "/stream").await;
    read_until(&mut reader, "start ").await;
    assert_eq!(server.get("/").await.json()["detail"], "too many requests are in flight");
    ends.add_permits(1);
    read_until(&mut reader, "0\r\n\r\n").await;
    for _ in 0..20 {
        assert_eq!(server.get("/").await.header("content-length").unwrap(), "5");
    }
    for path in ["/stream", "/stuck"] {
        let leaver = start(server, path).await;
        until(|| permits.in_flight(&loopback()) == 1).await;
        assert_eq!(server.get("/").await.status, 429);
        drop(leaver);
        until(|| permits.in_flight(&loopback()) == 0).await;
    }
}

#[tokio::test]
async fn a_refused_head_has_a_length_and_no_body() {
    let server = Server::behind_actix(RateLimitLayer::new(frozen("blocked")));
    let length = server.get("/").await.text.len().to_string();
    let reply = server.send(Request::head("/").header("host", "a").body("".into()).unwrap()).await;
    assert_eq!((reply.status, reply.text.as_str()), (429, ""));
    assert_eq!(reply.header("content-length").unwrap(), length);
}
