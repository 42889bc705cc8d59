//! The paths of the API, and the methods that each allows.

use hyper::http::request::Parts;
use hyper::{Method, StatusCode};

use super::problem::Problem;

/// Below what hyper itself refuses, so that HTTP/1.1 and HTTP/2 agree.
const MAX_URL_BYTES: usize = 60 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route<'a> {
    Healthz,
    Readyz,
    /// `/readyz/store`
    ReadyzStore,
    /// `/v1/inventory`
    Inventory,
    /// `/v1/inventory/{sku}`, with the SKU still percent-encoded.
    OneSku(&'a str),
    NotFound,
}

impl<'a> Route<'a> {
    pub fn of(path: &'a str) -> Self {
        match path {
            "/healthz" => Self::Healthz,
            "/readyz" => Self::Readyz,
            "/readyz/store" => Self::ReadyzStore,
            "/v1/inventory" | "/v1/inventory/" => Self::Inventory,
            _ => path
                .strip_prefix("/v1/inventory/")
                .map_or(Self::NotFound, Self::OneSku),
        }
    }

    /// Refuses a URL that is too long, an unknown path, and a method that the route does not allow.
    pub fn check(self, head: &Parts) -> Result<(), Problem> {
        let url = head.uri.path_and_query().map_or("", |url| url.as_str());
        if url.len() > MAX_URL_BYTES {
            let detail =
                "the URL is longer than 60 KiB; send the parameters as the form body of a POST";
            return Err(Problem::new(StatusCode::URI_TOO_LONG, detail));
        }
        match (self, &head.method) {
            (Self::NotFound, _) => Err(Problem::new(
                StatusCode::NOT_FOUND,
                "the routes are /v1/inventory?skus=A,B, /v1/inventory/{sku}, /healthz, /readyz and /readyz/store",
            )),
            (_, &Method::GET | &Method::HEAD) | (Self::Inventory, &Method::POST) => Ok(()),
            _ => Err(Problem::wrong_method(self.methods())),
        }
    }

    pub fn methods(self) -> &'static str {
        match self {
            Self::Inventory => "GET, HEAD, POST",
            _ => "GET, HEAD",
        }
    }

    pub fn is_health_check(self) -> bool {
        matches!(self, Self::Healthz | Self::Readyz | Self::ReadyzStore)
    }

    pub fn sku(self) -> Option<&'a str> {
        match self {
            Self::OneSku(sku) => Some(sku),
            _ => None,
        }
    }
}
