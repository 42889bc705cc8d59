//! What the API shows, and to which web pages: `--views`, and CORS.

use hyper::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS,
    ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE,
    ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, HeaderMap, HeaderValue, ORIGIN,
    VARY,
};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use inventory::format::View;
use url::Url;

use super::problem::Problem;
use super::route::Route;

const ANY_ORIGIN: &str = "*";
/// The longest that Chromium remembers a preflight.
const PREFLIGHT_SECONDS: u32 = 7200;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Access", about = None, long_about = None)]
pub struct Visibility {
    /// The views to serve: full (whole records) and availability (in stock or not). A request for
    /// any other gets status 403
    #[arg(long, value_name = "VIEW,…", value_delimiter = ',', default_value = "full,availability", value_parser = view)]
    views: Vec<View>,

    /// Let web pages from this origin read the API (CORS), such as https://shop.example, or * for
    /// any; repeatable [default: none]
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    allow_origin: Vec<String>,
}

impl Visibility {
    pub fn check_view(&self, view: View) -> Result<(), Problem> {
        if self.views.contains(&view) {
            return Ok(());
        }
        let served = Vec::from_iter(self.views.iter().map(|it| format!("view={}", it.name())));
        let detail = format!(
            "the view {:?} is not served here; ask for {}",
            view.name(),
            served.join(" or ")
        );
        Err(Problem::new(StatusCode::FORBIDDEN, detail))
    }

    pub fn is_preflight(&self, route: Route, head: &Parts) -> bool {
        head.method == Method::OPTIONS
            && route != Route::NotFound
            && !self.allow_origin.is_empty()
            && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
    }

    /// The headers that answer a preflight, beside those of [`Self::add_cors_headers`].
    pub fn preflight(&self, route: Route, request: &HeaderMap) -> Result<HeaderMap, Problem> {
        if self.allowed_origin(request).is_none() {
            let detail = "this origin may not read the API; the server lists those that may in --allow-origin";
            return Err(Problem::new(StatusCode::FORBIDDEN, detail));
        }
        let mut headers = HeaderMap::new();
        headers.insert(
            ACCESS_CONTROL_ALLOW_METHODS,
            HeaderValue::from_static(route.methods()),
        );
        headers.insert(ACCESS_CONTROL_MAX_AGE, PREFLIGHT_SECONDS.into());
        // No request header gives a page more than it has without.
        for names in request.get_all(ACCESS_CONTROL_REQUEST_HEADERS) {
            headers.append(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
        }
        Ok(headers)
    }

    /// Errors get them too, or a page could not tell a 503 from a network failure.
    pub fn add_cors_headers(&self, request: &HeaderMap, response: &mut HeaderMap) {
        if self.allow_origin.is_empty() {
            return;
        }
        response.append(VARY, HeaderValue::from_static("origin"));
        let Some(origin) = self.allowed_origin(request) else {
            return;
        };
        // A browser counts its client certificate as a credential, which only a named origin may use.
        if origin != ANY_ORIGIN {
            response.insert(
                ACCESS_CONTROL_ALLOW_CREDENTIALS,
                HeaderValue::from_static("true"),
            );
        }
        response.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.insert(
            ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("retry-after"),
        );
    }

    fn allowed_origin(&self, request: &HeaderMap) -> Option<HeaderValue> {
        let origin = request.get(ORIGIN)?;
        match self.allow_origin.iter().any(|it| it == origin) {
            true => Some(origin.clone()),
            false => (self.allow_origin.iter().any(|it| it == ANY_ORIGIN))
                .then_some(HeaderValue::from_static(ANY_ORIGIN)),
        }
    }
}

fn view(text: &str) -> Result<View, &'static str> {
    View::named(text.trim().as_bytes()).ok_or("the views are full and availability")
}

/// As a browser spells it: in lower case, with no default port and no final slash.
fn origin(text: &str) -> Result<String, &'static str> {
    const FORM: &str = "expected a scheme and a host with no path or wildcard, such as \
                        https://shop.example, or * alone";
    if text.trim() == ANY_ORIGIN {
        return Ok(ANY_ORIGIN.into());
    }
    let url = Url::parse(text.trim()).map_err(|_| FORM)?;
    let origin = &url[..url::Position::BeforePath];
    let is_bare = ["", "/"].contains(&&url[url::Position::BeforePath..]);
    match url.has_host() && is_bare && !origin.contains(['*', '@']) {
        true => Ok(origin.to_owned()),
        false => Err(FORM),
    }
}
