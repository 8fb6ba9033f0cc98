//! Access control: bearer token authentication, and `Host` and `Origin` validation on loopback.

use std::net::IpAddr;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority},
    middleware::Next,
};
use subtle::ConstantTimeEq;

use crate::{
    probes,
    response::{ApiError, ApiResult},
    state::{ServerState, StateExtractor},
};

const FOREIGN_HOST: ApiError = ApiError::new(
    StatusCode::FORBIDDEN,
    "foreign_host",
    "the server listens on loopback, so the Host header must be localhost or a loopback address",
);
const FOREIGN_ORIGIN: ApiError = ApiError::new(
    StatusCode::FORBIDDEN,
    "foreign_origin",
    "cross-origin requests are not allowed; the Origin header must match the Host header",
);
const UNAUTHORIZED: ApiError = ApiError::new(
    StatusCode::UNAUTHORIZED,
    "unauthorized",
    "the token is missing or incorrect; send it as `Authorization: Bearer TOKEN`",
);

/// Middleware that requires the bearer token, if one is configured, for all paths but the probes.
pub(crate) async fn require_token(
    State(state): StateExtractor,
    request: Request,
    next: Next,
) -> ApiResult {
    let is_public = state.get_token().is_none() || probes::PATHS.contains(&request.uri().path());
    if is_public || has_valid_bearer_token(&state, request.headers()) {
        Ok(next.run(request).await)
    } else {
        Err(UNAUTHORIZED)
    }
}

/// Compares `candidate` with the configured token in constant time. Returns `false` if no token is
/// configured.
pub(crate) fn is_valid_token(state: &ServerState, candidate: &str) -> bool {
    state.get_token().is_some_and(|token| candidate.as_bytes().ct_eq(token.as_bytes()).into())
}

pub(crate) fn has_valid_bearer_token(state: &ServerState, headers: &HeaderMap) -> bool {
    get_bearer_token(headers).is_some_and(|candidate| is_valid_token(state, candidate))
}

fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let authorization = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Rejects requests that a web page sends to a loopback server, which may have no token.
///
/// The `Host` check prevents DNS rebinding, and the `Origin` check cross-site request forgery.
pub(crate) fn check_host_and_origin(headers: &HeaderMap) -> Result<(), ApiError> {
    let host = headers.get(header::HOST).map(HeaderValue::as_bytes).unwrap_or_default();
    if !Authority::try_from(host).is_ok_and(|authority| is_loopback_host(authority.host())) {
        return Err(FOREIGN_HOST);
    }
    for origin in headers.get_all(header::ORIGIN) {
        let expected_origin = [b"http://", host].concat();
        if !origin.as_bytes().eq_ignore_ascii_case(&expected_origin) {
            return Err(FOREIGN_ORIGIN);
        }
    }
    Ok(())
}

fn is_loopback_host(host: &str) -> bool {
    if host.eq_ignore_ascii_case("localhost") {
        return true;
    }
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    address.is_ok_and(|address| address.to_canonical().is_loopback())
}
