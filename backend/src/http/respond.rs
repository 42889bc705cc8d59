//! A request's life: route, admit, parse, fetch the first piece, respond.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{
    CACHE_CONTROL, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue,
};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Version};
use service::Phase;

use super::Api;
use super::body::Body;
use super::exchange::Exchange;
use super::problem::Problem;
use super::state::Activity;
use crate::budget;
use crate::metrics::METRICS;
use crate::query::Query;
use crate::store::Fault;

/// Below what hyper itself refuses, so that HTTP/1.1 and HTTP/2 agree.
const MAX_URL_BYTES: usize = 60 << 10;
/// Room for the most names at their longest, with every byte escaped.
const MAX_BODY_BYTES: usize = 9 << 20;
const FORM: &str = "application/x-www-form-urlencoded";

pub async fn respond(
    api: Rc<Api>,
    activity: Rc<Activity>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Infallible> {
    let is_probe = matches!(request.uri().path(), "/healthz" | "/readyz");
    let exchange = Exchange::begin(&request, &activity, !is_probe, api.limits.get().access_log);
    let (head, mut form) = request.into_parts();
    let outcome = if is_probe {
        probe(&api, &head, &exchange)
    } else {
        inventory(&api, &head, &mut form, &exchange).await
    };
    if head.version == Version::HTTP_2 && outcome.is_err() && !form.is_end_stream() {
        tokio::task::spawn_local(discard(form, api.limits.get().request_timeout));
    }
    let mut response = outcome.unwrap_or_else(|problem| {
        let mut response = Response::new(Body::whole(problem.body(), &exchange));
        *response.status_mut() = problem.status;
        problem.set_headers(response.headers_mut());
        response
    });
    exchange.status.set(response.status().as_u16());
    response.headers_mut().insert(
        CACHE_CONTROL,
        const { HeaderValue::from_static("no-store") },
    );
    if activity.is_closing() && head.version < Version::HTTP_2 {
        response
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if head.method == Method::HEAD {
        if let Some(length) = std::mem::take(response.body_mut()).size_hint().exact() {
            response.headers_mut().insert(CONTENT_LENGTH, length.into());
        }
        exchange.omit_body();
    }
    Ok(response)
}

async fn inventory(
    api: &Api,
    head: &Parts,
    form: &mut Incoming,
    exchange: &Rc<Exchange>,
) -> Result<Response<Body>, Problem> {
    let path_sku = route(head)?;
    admit(api)?;
    let form = match head.method {
        Method::POST => Box::pin(read_form(api, head, form, exchange)).await?,
        _ => Vec::new(),
    };
    // A body that was saved to a file ends in a line break, which is no part of the last name.
    let body = form.trim_ascii_end();
    if memchr::memchr2(b'\r', b'\n', body).is_some() {
        let detail = "the body has more than one line; join the names with commas alone, \
                      or write a line break within a name as %0A";
        return Err(Problem::new(StatusCode::BAD_REQUEST, detail));
    }
    let query = Query::parse(
        path_sku,
        &[head.uri.query().unwrap_or_default().as_bytes(), body],
    )?;
    drop(form);
    exchange.skus.set(query.sku_count());
    exchange.held.borrow_mut().set(query.weight());
    let mut answer = api.store.borrow().answer(query);
    let first = answer.next().await?;
    if path_sku.is_some() && first.bytes == b"[]" {
        return Err(Problem::new(StatusCode::NOT_FOUND, "no record matches"));
    }
    Ok(json(Body::streaming(first, answer, exchange)))
}

fn probe(api: &Api, head: &Parts, exchange: &Rc<Exchange>) -> Result<Response<Body>, Problem> {
    if !matches!(head.method, Method::GET | Method::HEAD) {
        return Err(Problem::wrong_method("GET, HEAD"));
    }
    if head.uri.path() == "/readyz" && service::phase() > Phase::Serving {
        return Err(Problem::unavailable("a drain has begun"));
    }
    if head.uri.path() == "/readyz" && !api.store.borrow().has_answered() {
        return Err(Problem::unavailable("the store has not answered yet"));
    }
    Ok(json(Body::whole(br#"{"status":"ok"}"#.into(), exchange)))
}

/// Checks the path and the method, and returns the SKU if the path names one.
fn route(head: &Parts) -> Result<Option<&str>, Problem> {
    if head
        .uri
        .path_and_query()
        .is_some_and(|url| url.as_str().len() > MAX_URL_BYTES)
    {
        let detail =
            "the URL is longer than 60 KiB; send the parameters as the form body of a POST";
        return Err(Problem::new(StatusCode::URI_TOO_LONG, detail));
    }
    let is_read = matches!(head.method, Method::GET | Method::HEAD);
    match head.uri.path().strip_prefix("/v1/inventory") {
        Some("" | "/") if is_read || head.method == Method::POST => Ok(None),
        Some("" | "/") => Err(Problem::wrong_method("GET, HEAD, POST")),
        Some(sku) if sku.starts_with('/') && is_read => Ok(Some(&sku[1..])),
        Some(sku) if sku.starts_with('/') => Err(Problem::wrong_method("GET, HEAD")),
        _ => Err(Problem::new(
            StatusCode::NOT_FOUND,
            "the routes are /v1/inventory?skus=A,B, /v1/inventory/{sku}, /healthz and /readyz",
        )),
    }
}

fn admit(api: &Api) -> Result<(), Problem> {
    if METRICS.in_flight.get() > i64::from(api.limits.get().max_requests) {
        return Err(Problem::unavailable(
            "the server has too many requests in flight",
        ));
    }
    if budget::is_spent() {
        return Err(Fault::NoRoom.into());
    }
    Ok(())
}

async fn read_form(
    api: &Api,
    head: &Parts,
    body: &mut Incoming,
    exchange: &Exchange,
) -> Result<Vec<u8>, Problem> {
    let media_type = head
        .headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().split(|&byte| byte == b';').next());
    if media_type.is_some_and(|name| !name.trim_ascii().eq_ignore_ascii_case(FORM.as_bytes()))
        || head
            .headers
            .get(CONTENT_ENCODING)
            .is_some_and(|encoding| encoding != "identity")
    {
        let detail = format!("the body must be uncompressed {FORM}, such as skus=A,B");
        return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail));
    }
    let reading = async {
        let mut form = Vec::new();
        loop {
            if (form.len() as u64).saturating_add(body.size_hint().lower()) > MAX_BODY_BYTES as u64
            {
                return Err(Problem::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "the body is longer than 9 MiB; split the request",
                ));
            }
            let Some(frame) = body.frame().await else {
                return Ok(form);
            };
            let frame = frame.map_err(|_| {
                Problem::new(
                    StatusCode::BAD_REQUEST,
                    "the body is cut short or malformed",
                )
            })?;
            form.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data));
            exchange.held.borrow_mut().set(form.capacity());
            admit(api)?;
        }
    };
    let limit = api.limits.get().request_timeout;
    let form = tokio::time::timeout(limit, reading).await;
    exchange.resume();
    form.map_err(|_| {
        Problem::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {limit:?}"),
        )
    })?
}

/// Dropping an unread body resets its stream, and curl then reports that instead of the status.
async fn discard(mut body: Incoming, limit: Duration) {
    let reading = async { while let Some(Ok(_)) = body.frame().await {} };
    _ = tokio::time::timeout(limit, reading).await;
}

fn json(body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(
        CONTENT_TYPE,
        const { HeaderValue::from_static("application/json") },
    );
    response
}
