//! Protection against cross-site request forgery (CSRF), and the security headers of every page.

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header},
    middleware::Next,
};

use super::error::PageResult;
use crate::{auth, response::ApiError, state::StateExtractor};

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; \
    img-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; \
    base-uri 'none'";

const CROSS_ORIGIN_REQUEST: ApiError = ApiError::new(
    StatusCode::FORBIDDEN,
    "foreign_origin",
    "a request that changes state must come from the dashboard's own origin",
);

/// Middleware that rejects a state-changing request unless it is same-origin or has the bearer
/// token, and adds the security headers to other responses.
pub(super) async fn apply_browser_policy(
    State(state): StateExtractor,
    request: Request,
    next: Next,
) -> PageResult {
    let is_safe_method = matches!(*request.method(), Method::GET | Method::HEAD);
    let is_allowed = is_safe_method
        || is_same_origin(request.headers())
        || auth::has_valid_bearer_token(&state, request.headers());
    if !is_allowed {
        return Err(CROSS_ORIGIN_REQUEST.into());
    }
    let mut response = next.run(request).await;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Ok(response)
}

/// Checks `Sec-Fetch-Site`, or `Origin` if that is absent. A web page cannot forge either header,
/// and every browser sends at least one of them with a POST request.
fn is_same_origin(headers: &HeaderMap) -> bool {
    if let Some(fetch_site) = get_header_text(headers, "sec-fetch-site") {
        return fetch_site == "same-origin";
    }
    let Some(origin) = get_header_text(headers, "origin") else { return false };
    let Some((_scheme, origin_host)) = origin.split_once("://") else { return false };
    get_header_text(headers, "host") == Some(origin_host)
}

/// Returns the header `name`. A value that is not visible ASCII is present but empty.
pub(super) fn get_header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
