//! Errors as clients see them: RFC 9457 problem details.

use hyper::StatusCode;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};

use crate::query::QueryError;
use crate::store::StoreError;

#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub detail: String,
    /// The limit at which the request was shed, as the metric names it.
    pub limit: Option<&'static str>,
    allow: Option<&'static str>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl ToString) -> Self {
        Self {
            status,
            detail: detail.to_string(),
            limit: None,
            allow: None,
        }
    }

    pub fn unavailable(detail: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }

    pub fn at_limit(limit: &'static str, detail: impl ToString) -> Self {
        Self {
            limit: Some(limit),
            ..Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
        }
    }

    pub fn wrong_method(allow: &'static str) -> Self {
        Self {
            allow: Some(allow),
            ..Self::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("this route takes {allow}"),
            )
        }
    }

    pub fn set_headers(&self, headers: &mut HeaderMap) {
        headers.insert(
            CONTENT_TYPE,
            HeaderValue::from_static("application/problem+json"),
        );
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        if let Some(allow) = self.allow {
            headers.insert(ALLOW, HeaderValue::from_static(allow));
        }
    }

    pub fn body(&self) -> Vec<u8> {
        let status = self.status.as_u16();
        let title = self.status.canonical_reason();
        serde_json::json!({"type": "about:blank", "title": title, "status": status, "detail": self.detail}).to_string().into()
    }
}

impl From<QueryError> for Problem {
    fn from(error: QueryError) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        let status = match error {
            StoreError::Overloaded => return Self::at_limit("time", error),
            StoreError::BuffersFull => return Self::at_limit("memory", error),
            StoreError::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            StoreError::Timeout => StatusCode::GATEWAY_TIMEOUT,
            StoreError::BadData(_) | StoreError::Refused(_) => StatusCode::BAD_GATEWAY,
        };
        Self::new(status, error)
    }
}
