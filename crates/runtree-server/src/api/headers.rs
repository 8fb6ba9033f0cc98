//! Parses the request headers that the API uses.

use std::fmt::Display;

use axum::http::{HeaderMap, header::CONTENT_TYPE};
use runtree::{Code, ContentType, Problem};
use runtree_core::limits;

/// The W3C Trace Context headers. An absent header is the empty string.
pub(super) struct TraceHeaders<'a> {
    pub traceparent: &'a str,
    pub tracestate: &'a str,
}

pub(super) fn get_trace_headers(headers: &HeaderMap) -> TraceHeaders<'_> {
    TraceHeaders {
        traceparent: get_header_text(headers, "traceparent"),
        tracestate: get_header_text(headers, "tracestate"),
    }
}

/// Parses `Content-Type`. The media type is not validated, so every body is read as JSON.
/// Cross-site requests are rejected by [`crate::auth`], not by their content type.
pub(super) fn parse_content_type(headers: &HeaderMap) -> ContentType {
    ContentType::parse(get_header_text(headers, CONTENT_TYPE.as_str()))
}

/// Returns the validated `Idempotency-Key` header, or `None` if it is absent or empty.
pub(super) fn parse_idempotency_key(headers: &HeaderMap) -> Result<Option<&str>, Problem> {
    let Some(value) = headers.get("idempotency-key").filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let create_error = |cause: &dyn Display| {
        Code::InvalidInput.with_message(format!("invalid Idempotency-Key header: {cause}"))
    };
    let key =
        str::from_utf8(value.as_bytes()).map_err(|_| create_error(&"the key is not UTF-8"))?;
    limits::validate_key(key).map_err(|error| create_error(&error))?;
    Ok(Some(key))
}

/// Returns the header `name`, or the empty string if it is absent or is not visible ASCII.
fn get_header_text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
