//! The outermost middleware, which applies to every request.

use std::time::Duration;

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
};

use crate::{
    api, auth,
    response::{ApiError, ApiResult},
    state::StateExtractor,
};

/// The timeout of a request. A long poll gets [`api::MAX_WAIT`] in addition.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

const REQUEST_TIMED_OUT: ApiError = ApiError::new(
    StatusCode::SERVICE_UNAVAILABLE,
    "timeout",
    "the request did not complete within the timeout of 60 s",
);

/// Validates `Host` and `Origin` on loopback, enforces the request timeout, and disables content
/// type sniffing.
pub(crate) async fn apply_request_policy(
    State(state): StateExtractor,
    request: Request,
    next: Next,
) -> ApiResult {
    if state.is_loopback {
        auth::check_host_and_origin(request.headers())?;
    }
    let is_long_poll = request.uri().query().is_some_and(|query| query.starts_with("wait="));
    let timeout = if is_long_poll { REQUEST_TIMEOUT + api::MAX_WAIT } else { REQUEST_TIMEOUT };
    let Ok(mut response) = tokio::time::timeout(timeout, next.run(request)).await else {
        return Err(REQUEST_TIMED_OUT);
    };
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}
