//! A request's life: route, check limits, parse, fetch the first chunk, respond or refuse.

use std::rc::Rc;
use std::time::Instant;

use hyper::body::{Body as _, Incoming};
use hyper::header::{
    CACHE_CONTROL, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, VARY,
};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Version};
use service::Phase;

use super::accept_encoding::AcceptEncoding;
use super::api::{Api, Limits};
use super::body::Body;
use super::chunks::Chunks;
use super::exchange::Exchange;
use super::form;
use super::problem::Problem;
use super::route::Route;
use super::state::Connection;
use crate::query::Query;
use crate::store::{Answer, Chunk};

/// Returns once the first chunk is ready. hyper then pulls any others through [`Body`], and the
/// [`Exchange`] records the outcome when the last is written.
pub async fn respond(
    api: Rc<Api>,
    exchange: Rc<Exchange>,
    request: Request<Incoming>,
) -> Response<Body> {
    let (head, mut request_body) = request.into_parts();
    let route = Route::of(head.uri.path());

    let result = if api.visibility.borrow().is_preflight(route, &head) {
        preflight(&api, route, &head, &exchange)
    } else if let Err(problem) = route.check(&head) {
        Err(problem)
    } else if route.is_health_check() {
        health(&api, route, &exchange)
    } else {
        inventory(&api, route, &head, &mut request_body, &exchange).await
    };
    form::discard_unread(request_body, head.version, &exchange, &api.limits.get());
    let mut response = match result {
        Ok(response) => response,
        // Boxed, so that only a refused request has the memory for its timer.
        Err(problem) => Box::pin(refuse(&api, problem, &exchange)).await,
    };

    set_common_headers(&mut response, head.version, &exchange.connection);
    (api.visibility.borrow()).add_cors_headers(&head.headers, response.headers_mut());
    if head.method == Method::HEAD {
        omit_body(&mut response, &exchange);
    }
    exchange.record_status(response.status());
    response
}

async fn inventory(
    api: &Api,
    route: Route<'_>,
    head: &Parts,
    request_body: &mut Incoming,
    exchange: &Rc<Exchange>,
) -> Result<Response<Body>, Problem> {
    api.check_limits()?;
    tracing::debug!(request = exchange.id, "admitted");

    let url_params = head.uri.query().unwrap_or_default().as_bytes();
    let body_params = form::read(api, head, request_body, exchange).await?;
    let query = Query::parse(route.sku(), &[url_params, &body_params])?;
    drop(body_params);
    exchange.record_query(&query);
    api.visibility.borrow().check_view(query.view())?;

    let requester = &exchange.connection.requester;
    let mut answer = api.store.borrow().answer(query, exchange.id, requester);
    let first = exchange.next_chunk(&mut answer).await?;
    if route.sku().is_some() && first.is_empty_array() {
        return Err(Problem::new(StatusCode::NOT_FOUND, "no record matches"));
    }
    Ok(answer_response(
        first,
        answer,
        &api.limits.get(),
        head,
        exchange,
    ))
}

fn answer_response(
    first: Chunk,
    answer: Answer,
    limits: &Limits,
    head: &Parts,
    exchange: &Rc<Exchange>,
) -> Response<Body> {
    let accepted = limits
        .compress
        .then(|| AcceptEncoding::parse(&head.headers));
    let (first, rest) = Chunks::begin(
        first,
        answer,
        accepted.unwrap_or_default(),
        exchange.account(),
    );
    let coding = rest.coding();
    let mut response = json_response(Body::streaming(first, rest, exchange));
    let headers = response.headers_mut();
    if limits.compress {
        headers.append(VARY, HeaderValue::from_static("accept-encoding"));
    }
    if let Some(coding) = coding {
        headers.insert(CONTENT_ENCODING, HeaderValue::from_static(coding.name()));
    }
    response
}

fn preflight(
    api: &Api,
    route: Route,
    head: &Parts,
    exchange: &Exchange,
) -> Result<Response<Body>, Problem> {
    let mut response = Response::new(Body::default());
    *response.headers_mut() = api.visibility.borrow().preflight(route, &head.headers)?;
    *response.status_mut() = StatusCode::NO_CONTENT;
    exchange.omit_body();
    Ok(response)
}

fn health(api: &Api, route: Route, exchange: &Rc<Exchange>) -> Result<Response<Body>, Problem> {
    if route != Route::Healthz && service::phase() > Phase::Serving {
        return Err(Problem::unavailable("a drain has begun"));
    }
    if route != Route::Healthz && !api.store.borrow().has_answered() {
        return Err(Problem::unavailable("the store has not answered yet"));
    }
    if route == Route::ReadyzStore && !api.store.borrow().is_responding() {
        return Err(Problem::unavailable("the store has stopped answering"));
    }
    Ok(json_response(Body::whole(
        br#"{"status":"ok"}"#.into(),
        exchange,
    )))
}

fn json_response(body: Body) -> Response<Body> {
    const JSON: HeaderValue = HeaderValue::from_static("application/json");
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response
}

async fn refuse(api: &Api, problem: Problem, exchange: &Rc<Exchange>) -> Response<Body> {
    if !exchange.is_health_check {
        tracing::debug!(request = exchange.id, detail = problem.detail, "failed");
    }
    if let Some(limit) = problem.limit {
        exchange.record_shed(limit);
        let state = &exchange.connection.state;
        let now = Instant::now();
        let send_at = api.refusals.schedule(now, state.borrow().refused_at);
        state.borrow_mut().refused_at = Some(send_at);
        if send_at > now {
            _ = tokio::time::timeout_at(send_at.into(), exchange.account().evicted()).await;
        }
        state.borrow_mut().should_pause = true;
    }
    let mut response = Response::new(Body::whole(problem.body(), exchange));
    *response.status_mut() = problem.status;
    problem.set_headers(response.headers_mut());
    response
}

fn set_common_headers(response: &mut Response<Body>, version: Version, connection: &Connection) {
    const NO_STORE: HeaderValue = HeaderValue::from_static("no-store");
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, NO_STORE);
    let is_closing =
        connection.state.borrow().is_draining || connection.requester.account.is_evicted();
    if is_closing && version < Version::HTTP_2 {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
}

/// The response to `HEAD` keeps the length of its body, where that is known.
fn omit_body(response: &mut Response<Body>, exchange: &Exchange) {
    let body = std::mem::take(response.body_mut());
    if let Some(length) = body.size_hint().exact() {
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    exchange.omit_body();
}
