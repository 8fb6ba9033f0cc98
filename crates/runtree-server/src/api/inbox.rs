//! Endpoints for inboxes and triggers.

use axum::{
    body::Body,
    extract::{Path, State, rejection::PathRejection},
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
};
use runtree::{
    Code, Json, Problem, PushRequest, PushResult,
    inspect::{InboxInfo, TriggerInfo},
};
use runtree_core::limits;

use super::{
    body::{MAX_BATCH_SIZE, read_body},
    headers::{get_trace_headers, parse_content_type, parse_idempotency_key},
};
use crate::{
    response::{ApiResult, create_json_response},
    state::StateExtractor,
};

/// The result for one item, or a list of results for a JSON Lines body.
#[derive(utoipa::ToSchema)]
#[schema(as = Pushes)]
#[serde(untagged)]
#[expect(dead_code, reason = "used only in the OpenAPI document")]
enum PushResponse {
    Single(PushResult),
    List(Vec<PushResult>),
}

/// Push items to an inbox
///
/// The body is one item. With the content type `application/jsonl` it is up to 10,000 items, one
/// per line, which get the keys `KEY/1`, `KEY/2` and so on. The response is sent once the items are
/// durable.
#[utoipa::path(
    post,
    path = "/v1/inboxes/{name}/items",
    operation_id = "push",
    request_body = Json,
    params(
        ("name" = String, Path, description = "The name of a declared inbox"),
        (
            "Idempotency-Key" = Option<String>, Header, max_length = 512,
            description = "Requests with the same key and inbox create only one item",
        ),
        ("traceparent" = Option<String>, Header, description = "The W3C trace context to continue"),
        ("tracestate" = Option<String>, Header, description = "Propagated with `traceparent`"),
    ),
    responses((
        status = ACCEPTED,
        description = "The location of each item after the routing rules were applied",
        body = PushResponse,
    )),
)]
pub(super) async fn push_items(
    State(state): StateExtractor,
    name: Result<Path<String>, PathRejection>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    let Path(inbox_name) = name?;
    let body = read_body(&state, body).await?;
    let idempotency_key = parse_idempotency_key(&headers)?;
    let trace_headers = get_trace_headers(&headers);
    let content_type = parse_content_type(&headers);
    let is_list = content_type.is_json_lines();
    let text = content_type.decode_text(&body.bytes)?;
    let text = text.trim_ascii_start();
    let items = if is_list { parse_json_lines(text)? } else { vec![text.parse()?] };
    // No inbox can have an invalid name, so the status is 404. A name that is too long would
    // otherwise get 413, which tells the client to send a smaller batch.
    limits::validate_name(&inbox_name)
        .map_err(|error| Code::UnknownInbox.with_message(error.to_string()))?;

    let mut requests = Vec::with_capacity(items.len());
    for (index, item) in items.into_iter().enumerate() {
        let mut request = PushRequest::new(&inbox_name, item);
        request.key = idempotency_key.map(|key| limits::format_indexed_key(key, index, is_list));
        request.continue_trace(trace_headers.traceparent, trace_headers.tracestate);
        requests.push(request);
    }
    let results = state.client.accept_items(requests).await?;
    let response =
        if is_list { create_json_response(&results) } else { create_json_response(&results[0]) };
    Ok((StatusCode::ACCEPTED, response).into_response())
}

/// Parses one item from each line of `text` that is not blank.
fn parse_json_lines(text: &str) -> Result<Vec<Json>, Problem> {
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let item_count = lines.clone().count();
    if item_count > MAX_BATCH_SIZE {
        return Err(Code::OverLimit.with_message(format!(
            "the request body must have at most {MAX_BATCH_SIZE} items, got {item_count}"
        )));
    }
    let mut items = Vec::with_capacity(item_count);
    for (index, line) in lines {
        let item = line.parse::<Json>();
        items.push(item.map_err(|error| error.with_context(format_args!("line {}", index + 1)))?);
    }
    Ok(items)
}

/// List the inboxes
#[utoipa::path(
    get,
    path = "/v1/inboxes",
    operation_id = "inboxes",
    responses((status = OK, description = "The inboxes, sorted by name", body = [InboxInfo])),
)]
pub(super) async fn list_inboxes(State(state): StateExtractor) -> ApiResult {
    Ok(create_json_response(&state.client.inspect().list_inboxes().await?))
}

/// List the triggers and schedules
#[utoipa::path(
    get,
    path = "/v1/triggers",
    operation_id = "triggers",
    responses((status = OK, description = "The triggers, sorted by name", body = [TriggerInfo])),
)]
pub(super) async fn list_triggers(State(state): StateExtractor) -> ApiResult {
    Ok(create_json_response(&state.client.inspect().list_triggers().await?))
}
