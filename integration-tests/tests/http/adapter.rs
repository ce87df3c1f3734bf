//! The calls for a framework that has no middleware of ours.

use dripgate::AddressKey;
use dripgate::http::{Admission, RateLimitLayer};
use http::{HeaderMap, StatusCode};

use crate::in_flight::{permits, someone};
use crate::support::*;

#[tokio::test]
async fn admit_gives_the_layers_headers_and_refusals() {
    let [layer, twin] = [(); 2].map(|()| RateLimitLayer::new(frozen("2/h")));
    for _ in 0..2 {
        let mut headers = HeaderMap::new();
        let mut admitted = layer.admit(&mut anyone()).await.unwrap();
        admitted.finish(StatusCode::OK, &mut headers);
        admitted.finish(StatusCode::OK, &mut headers);
        assert_eq!(headers, through(&twin, anyone()).await.headers);
    }
    // Spawned, since most frameworks need a future that is `Send`.
    let refusal = tokio::spawn(async move { layer.admit(&mut anyone()).await });
    let refusal = refusal.await.unwrap().unwrap_err().map(axum::body::Body::from);
    assert_eq!(Reply::read(refusal).await, through(&twin, anyone()).await);
}

#[tokio::test]
async fn a_request_is_in_flight_until_it_is_dropped() {
    let permits = permits::<AddressKey>(1);
    let layer = RateLimitLayer::new(permits.clone()).with_admission();
    let mut request = anyone();
    let mut admitted = layer.admit(&mut request).await.unwrap();
    assert!(request.extensions().get::<Admission>().is_some());
    admitted.finish(StatusCode::OK, &mut HeaderMap::new());
    assert_eq!(permits.in_flight(&someone()), 1);
    drop(admitted);
    assert_eq!(permits.in_flight(&someone()), 0);
}
