//! The form body of a `POST`.

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, StatusCode, Version};
use tokio::time::timeout;

use super::api::{Api, Limits};
use super::exchange::Exchange;
use super::problem::Problem;
use crate::store::StoreError;

/// Enough for the most names at their longest, with every byte escaped.
const MAX_BODY_BYTES: u64 = 9 << 20;
const DISCARD_TASK_BYTES: usize = 1 << 10;
const MEDIA_TYPE: &str = "application/x-www-form-urlencoded";

/// The parameters in the body, still encoded. Methods other than `POST` have none.
pub async fn read(
    api: &Api,
    head: &Parts,
    body: &mut Incoming,
    exchange: &Exchange,
) -> Result<Vec<u8>, Problem> {
    if head.method != Method::POST {
        return Ok(Vec::new());
    }
    check_media_type(&head.headers)?;
    let limit = api.limits.get().request_timeout;
    let collecting = async {
        tokio::select! {
            biased;
            collected = timeout(limit, collect(body, exchange)) => collected,
            () = exchange.account().evicted() => Ok(Err(StoreError::BuffersFull.into())),
        }
    };
    let collected = Box::pin(collecting).await;
    // The wait for the client's body is not service time.
    exchange.start_service_timer();
    let Ok(collected) = collected else {
        let detail = format!("the body did not arrive within {limit:?}");
        return Err(Problem::new(StatusCode::REQUEST_TIMEOUT, detail));
    };
    let mut form = collected?;
    // A body that was saved to a file ends in a line break, which is no part of the last name.
    form.truncate(form.trim_ascii_end().len());
    if memchr::memchr2(b'\r', b'\n', &form).is_some() {
        let detail = "the body has more than one line; join the names with commas alone, \
                      or write a line break within a name as %0A";
        return Err(Problem::new(StatusCode::BAD_REQUEST, detail));
    }
    Ok(form)
}

/// On HTTP/2, dropping an unread body resets its stream, and curl then reports the reset instead of
/// the status. So the rest of the body is read in the background.
pub fn discard_unread(mut body: Incoming, version: Version, exchange: &Exchange, limits: &Limits) {
    if version == Version::HTTP_2 && !body.is_end_stream() {
        let connection = exchange.connection.clone();
        let task = exchange.account().reserve(DISCARD_TASK_BYTES);
        let reading = async move {
            while let Some(Ok(frame)) = body.frame().await {
                let bytes = frame.data_ref().map_or(0, |data| data.len());
                connection.input.borrow_mut().on_parsed(bytes);
            }
            drop(task);
        };
        tokio::task::spawn_local(timeout(limits.request_timeout, reading));
    }
}

fn check_media_type(headers: &HeaderMap) -> Result<(), Problem> {
    let is_form = headers.get(CONTENT_TYPE).is_none_or(|value| {
        let name = value.as_bytes().split(|&byte| byte == b';').next();
        name.is_some_and(|name| {
            name.trim_ascii()
                .eq_ignore_ascii_case(MEDIA_TYPE.as_bytes())
        })
    });
    let encoding = headers.get(CONTENT_ENCODING);
    if is_form && encoding.is_none_or(|encoding| encoding == "identity") {
        return Ok(());
    }
    let detail = format!("the body must be uncompressed {MEDIA_TYPE}, such as skus=A,B");
    Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail))
}

async fn collect(body: &mut Incoming, exchange: &Exchange) -> Result<Vec<u8>, Problem> {
    let mut form = Vec::new();
    loop {
        if (form.len() as u64).saturating_add(body.size_hint().lower()) > MAX_BODY_BYTES {
            let detail = "the body is longer than 9 MiB; split the request";
            return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail));
        }
        let Some(frame) = body.frame().await else {
            return Ok(form);
        };
        let Ok(frame) = frame else {
            let detail = "the body is cut short or malformed";
            return Err(Problem::new(StatusCode::BAD_REQUEST, detail));
        };
        let data = frame.data_ref().map_or(&[][..], |data| data);
        form.extend_from_slice(data);
        exchange.connection.input.borrow_mut().on_parsed(data.len());
        // Spare capacity is never touched, so it takes no memory.
        exchange.reserve(form.len());
    }
}
