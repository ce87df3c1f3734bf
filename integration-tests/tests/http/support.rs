//! Servers, clients and limiters on a manual clock.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::{Router, routing::any};
use dripgate::http::RateLimitLayer;
use dripgate::{Limiter, ManualClock};
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::frameworks::{IS_ACTIX, through_actix};

pub fn limiter<K: ?Sized>(name: &str, policy: &str, clock: &ManualClock) -> Limiter<K> {
    let builder = Limiter::builder(policy.parse().unwrap()).max_keys(1_000);
    builder.name(name).clock(clock.clone()).build().unwrap()
}

/// A limiter whose clock never moves.
pub fn frozen<K: ?Sized>(policy: &str) -> Limiter<K> {
    limiter("default", policy, &ManualClock::new())
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub async fn read(
        response: Response<impl BodyExt<Data = Bytes, Error: std::fmt::Debug>>,
    ) -> Self {
        let (parts, body) = response.into_parts();
        let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        Self { status: parts.status.as_u16(), headers: parts.headers, text }
    }

    /// All the header's lines as one list.
    pub fn header(&self, name: &str) -> Option<String> {
        let lines: Vec<_> =
            self.headers.get_all(name).iter().map(|it| it.to_str().unwrap()).collect();
        (!lines.is_empty()).then(|| lines.join(", "))
    }

    pub fn json(&self) -> serde_json::Value {
        assert_eq!(self.header("content-type").unwrap(), "application/problem+json");
        serde_json::from_str(&self.text).unwrap()
    }
}

pub fn request(path: &str, headers: &[(&'static str, &[u8])]) -> Request<Body> {
    let mut request = Request::get(path).header("host", "localhost").body(Body::empty()).unwrap();
    for (name, value) in headers {
        request.headers_mut().append(*name, HeaderValue::from_bytes(value).unwrap());
    }
    request
}

/// A request as a server would hand it over from `peer`.
pub fn from(peer: &str, headers: &[(&'static str, &[u8])]) -> Request<Body> {
    let mut request = request("/", headers);
    request.extensions_mut().insert(SocketAddr::new(ip(peer), 40_000));
    request
}

pub fn anyone() -> Request<Body> {
    from("192.0.2.1", &[])
}

pub async fn hello<B>(_: Request<B>) -> Result<Response<Body>, Infallible> {
    Ok(Response::new("hello".into()))
}

/// Sends a request through the layer in process.
pub async fn through(layer: &RateLimitLayer, request: Request<Body>) -> Reply {
    match IS_ACTIX.get() {
        true => through_actix(layer, request).await,
        false => through_tower(layer, request).await,
    }
}

pub async fn through_tower(layer: &RateLimitLayer, request: Request<Body>) -> Reply {
    Reply::read(layer.layer(service_fn(hello)).oneshot(request).await.unwrap()).await
}

pub async fn listen() -> (TcpListener, Server) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, Server(address))
}

/// A server on a free loopback port. It ends with the test's runtime.
#[derive(Clone, Copy)]
pub struct Server(pub SocketAddr);

impl Server {
    pub async fn of(app: Router) -> Self {
        let (listener, server) = listen().await;
        let app = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, app).into_future());
        server
    }

    pub async fn behind(layer: RateLimitLayer) -> Self {
        if IS_ACTIX.get() {
            return Self::behind_actix(layer);
        }
        Self::of(Router::new().fallback(any(async || "hello")).layer(layer)).await
    }

    /// Plain hyper over HTTP/2, with none of a framework's repairs.
    pub async fn http2<S>(layer: RateLimitLayer, inner: S) -> Self
    where
        S: Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send>,
        S: Clone + Send + 'static,
    {
        let (listener, server) = listen().await;
        tokio::spawn(async move {
            while let Ok((stream, peer)) = listener.accept().await {
                let service = axum::Extension(peer).layer(layer.layer(inner.clone()));
                let http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                let service = TowerToHyperService::new(service);
                tokio::spawn(http.serve_connection(TokioIo::new(stream), service));
            }
        });
        server
    }

    pub async fn connect_http2(self) -> http2::SendRequest<Body> {
        let stream = TokioIo::new(TcpStream::connect(self.0).await.unwrap());
        let (client, connection) = http2::handshake(TokioExecutor::new(), stream).await.unwrap();
        tokio::spawn(connection);
        client
    }

    pub async fn send(self, request: Request<Body>) -> Reply {
        let stream = TokioIo::new(TcpStream::connect(self.0).await.unwrap());
        let (mut client, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        Reply::read(client.send_request(request).await.unwrap()).await
    }

    pub async fn get(self, path: &str) -> Reply {
        self.send(request(path, &[])).await
    }
}

/// Lets the server run until `holds`. The limit only keeps a failure from hanging.
pub async fn until(holds: impl Fn() -> bool) {
    for _ in 0..30_000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    panic!("the condition never held");
}
