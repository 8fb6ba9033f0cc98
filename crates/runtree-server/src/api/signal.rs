//! Endpoints that send signals.

use axum::{
    body::Body,
    extract::{Path, State, rejection::PathRejection},
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
};
use runtree::{
    ActivityTarget, Code, Json, Problem, RunId, SignalReceipt, SignalRequest, SignalTarget,
};
use runtree_core::limits;

use super::{
    body::read_body,
    headers::{get_trace_headers, parse_content_type, parse_idempotency_key},
};
use crate::{
    response::{ApiResult, create_json_response},
    state::{ServerState, StateExtractor},
};

/// Send a signal to a run of an `external` activity
///
/// The body is the signal's value, and an empty body is `null`. The signal goes to the run's latest
/// retry, if it has one, and is kept until the run waits for it.
#[utoipa::path(
    post,
    path = "/v1/runs/{id}/signals/{name}",
    operation_id = "signal",
    request_body = Json,
    params(
        ("id" = inline(RunId), Path, description = "The id of the run"),
        ("name" = String, Path, description = "The name of the signal"),
        (
            "Idempotency-Key" = Option<String>, Header, max_length = 512,
            description = "A run receives one signal for each name and key",
        ),
        ("traceparent" = Option<String>, Header, description = "The W3C trace context to link to"),
        ("tracestate" = Option<String>, Header, description = "Propagated with `traceparent`"),
    ),
    responses((status = ACCEPTED, description = "The signal is durable", body = SignalReceipt)),
)]
pub(super) async fn send_signal(
    State(state): StateExtractor,
    path: Result<Path<(String, String)>, PathRejection>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    let Path((id, name)) = path?;
    accept_signal(&state, SignalTarget::Run(id.parse::<RunId>()?), name, &headers, body).await
}

/// Send a signal to the root run that has an idempotency key
///
/// The body is the signal's value, and an empty body is `null`. If the run does not exist yet, the
/// signal is kept for 24 hours.
#[utoipa::path(
    post,
    path = "/v1/activities/{name}/keys/{key}/signals/{signal}",
    operation_id = "signal_by_key",
    request_body = Json,
    params(
        ("name" = String, Path, description = "The name or UUID of an `external` activity"),
        ("key" = String, Path, description = "The idempotency key of the run"),
        ("signal" = String, Path, description = "The name of the signal"),
        (
            "Idempotency-Key" = Option<String>, Header, max_length = 512,
            description = "A run receives one signal for each name and key",
        ),
        ("traceparent" = Option<String>, Header, description = "The W3C trace context to link to"),
        ("tracestate" = Option<String>, Header, description = "Propagated with `traceparent`"),
    ),
    responses((status = ACCEPTED, description = "The signal is durable", body = SignalReceipt)),
)]
pub(super) async fn send_signal_by_key(
    State(state): StateExtractor,
    path: Result<Path<(String, String, String)>, PathRejection>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    let Path((activity, run_key, name)) = path?;
    limits::validate_name(&activity).map_err(|error| create_path_error("activity", &error))?;
    limits::validate_key(&run_key).map_err(|error| create_path_error("key", &error))?;
    let target = SignalTarget::Key { activity: ActivityTarget::Named(activity), run_key };
    accept_signal(&state, target, name, &headers, body).await
}

/// A path segment that is too long gets the status 400, since 413 would blame the body.
fn create_path_error(segment_name: &str, cause: &Problem) -> Problem {
    Code::InvalidInput.with_message(format!("invalid {segment_name} in the path: {cause}"))
}

async fn accept_signal(
    state: &ServerState,
    target: SignalTarget,
    name: String,
    headers: &HeaderMap,
    body: Body,
) -> ApiResult {
    let body = read_body(state, body).await?;
    limits::validate_name(&name).map_err(|error| create_path_error("signal name", &error))?;
    let text = parse_content_type(headers).decode_text(&body.bytes)?;
    let text = text.trim_ascii();
    let value = if text.is_empty() { Json::null() } else { text.parse()? };
    let mut request = SignalRequest::new(target, name, value);
    request.key = parse_idempotency_key(headers)?.map(Into::into);
    let trace_headers = get_trace_headers(headers);
    request.continue_trace(trace_headers.traceparent, trace_headers.tracestate);
    let receipt = state.client.accept_signal(request).await?;
    Ok((StatusCode::ACCEPTED, create_json_response(&receipt)).into_response())
}
