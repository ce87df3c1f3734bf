//! Between the types of `http` 0.2, which actix-web 4 uses, and those of `http` 1.

use actix_web::HttpResponse;
use actix_web::dev::RequestHead;
use actix_web::http::header as actix;
use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};

use super::body::SizedBody;
use crate::http::response::headers::RATE_LIMIT_HEADERS;

const SAME_RANGE: &str = "both versions of `http` take the statuses from 100 to 999";

pub(super) fn request(head: &RequestHead) -> Result<Request<()>, http::Error> {
    let builder = Request::builder().method(head.method.as_str()).uri(head.uri.to_string());
    let mut request = builder.body(())?;
    *request.headers_mut() = headers(&head.headers);
    if let Some(peer) = head.peer_addr {
        request.extensions_mut().insert(peer);
    }
    Ok(request)
}

/// Leaves out a header that `http` 1 cannot hold. No rule can name such a header either.
pub(super) fn headers(from: &actix::HeaderMap) -> HeaderMap {
    let convert = |(name, value): (&actix::HeaderName, &actix::HeaderValue)| {
        let name = HeaderName::from_bytes(name.as_ref()).ok()?;
        Some((name, HeaderValue::from_bytes(value.as_bytes()).ok()?))
    };
    from.iter().filter_map(convert).collect()
}

pub(super) fn status(status: actix_web::http::StatusCode) -> StatusCode {
    StatusCode::from_u16(status.as_u16()).expect(SAME_RANGE)
}

pub(super) fn response(refusal: Response<Bytes>) -> HttpResponse {
    let (head, body) = refusal.into_parts();
    // The answer to `HEAD` has a length and no body, and actix-web takes lengths only from bodies.
    let stated = head.headers.get(CONTENT_LENGTH).filter(|_| body.is_empty());
    let body = match stated.and_then(|length| length.to_str().ok()?.parse().ok()) {
        Some(length) => SizedBody::omitted(length),
        None => SizedBody::holding(body, None),
    };
    let status = actix_web::http::StatusCode::from_u16(head.status.as_u16()).expect(SAME_RANGE);
    let mut response = HttpResponse::with_body(status, body);
    for (name, value) in &head.headers {
        append(response.headers_mut(), name, value);
    }
    response
}

pub(super) fn copy_rate_limit_headers(from: &HeaderMap, to: &mut actix::HeaderMap) {
    for name in &RATE_LIMIT_HEADERS {
        to.remove(name.as_str());
        for value in from.get_all(name) {
            append(to, name, value);
        }
    }
}

fn append(to: &mut actix::HeaderMap, name: &HeaderName, value: &HeaderValue) {
    if let Ok(name) = actix::HeaderName::from_bytes(name.as_ref())
        && let Ok(value) = actix::HeaderValue::from_bytes(value.as_bytes())
    {
        to.append(name, value);
    }
}
