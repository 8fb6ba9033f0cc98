//! Endpoints under `/v1/runs/{id}`.

use std::{collections::BTreeMap, time::Duration};

use axum::{
    body::Body,
    extract::{FromRequestParts, Path, Query, State, rejection::QueryRejection},
    http::{HeaderMap, StatusCode, request::Parts},
    response::IntoResponse,
};
use runtree::{Code, HumanDuration, Json, LogLine, MismatchDecision, RetryMode, Run, RunId, Tree};
use serde::{Deserialize, de::DeserializeOwned};
use utoipa::{IntoParams, ToSchema};

use super::{
    body::{create_invalid_body_error, read_body},
    headers::parse_content_type,
};
use crate::{
    response::{ApiError, ApiResult, JSON_CONTENT_TYPE, create_json_response, create_response},
    state::{ServerState, StateExtractor},
};

/// The maximum duration of a long poll.
pub(crate) const MAX_WAIT: Duration = Duration::from_mins(5);

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct RunPath {
    #[param(inline)]
    id: RunId,
}

impl<S: Send + Sync> FromRequestParts<S> for RunPath {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let Path(id) = Path::<String>::from_request_parts(parts, state).await?;
        Ok(Self { id: id.parse()? })
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct WaitQuery {
    /// Delays the response until the run has ended or this timeout has elapsed. Maximum: 5m.
    #[param(value_type = Option<String>, example = "1s")]
    wait: Option<HumanDuration>,
}

/// Get a run, or wait for it to end
///
/// A timeout of `wait` is not an error: the response has the current state of the run.
#[utoipa::path(
    get,
    path = "/v1/runs/{id}",
    operation_id = "show",
    params(RunPath, WaitQuery),
    responses((status = OK, description = "The run", body = Run)),
)]
pub(super) async fn get_run(
    State(state): StateExtractor,
    RunPath { id }: RunPath,
    query: Result<Query<WaitQuery>, QueryRejection>,
) -> ApiResult {
    if let Some(HumanDuration(timeout)) = query?.wait {
        if timeout > MAX_WAIT {
            let message = format!(
                "wait must be at most 5m, got {}s; repeat the request to wait longer",
                timeout.as_secs_f64()
            );
            return Err(Code::InvalidInput.with_message(message).into());
        }
        let wait_for_end = tokio::time::timeout(timeout, state.client.wait_for_run(id));
        // After a timeout or a shutdown, respond with the current state.
        if let Some(Ok(result)) = state.shutdown.run_until_cancelled(wait_for_end).await {
            return Ok(create_json_response(&result?));
        }
    }
    Ok(create_json_response(&state.client.show(id).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct TreeQuery {
    /// Replaces each input or output larger than 512 bytes with `null`.
    brief: Option<bool>,
}

/// Get a run with its descendants
#[utoipa::path(
    get,
    path = "/v1/runs/{id}/tree",
    operation_id = "tree",
    params(RunPath, TreeQuery),
    responses((status = OK, description = "The run tree", body = Tree)),
)]
pub(super) async fn get_run_tree(
    State(state): StateExtractor,
    RunPath { id }: RunPath,
    query: Result<Query<TreeQuery>, QueryRejection>,
) -> ApiResult {
    let omit_large_payloads = query?.brief.unwrap_or(false);
    let tree = if omit_large_payloads {
        state.client.inspect().get_tree_summary(id).await?
    } else {
        state.client.tree(id).await?
    };
    Ok(create_response(JSON_CONTENT_TYPE, tree.to_json()))
}

/// Get a run's log
#[utoipa::path(
    get,
    path = "/v1/runs/{id}/logs",
    operation_id = "logs",
    params(RunPath),
    responses((status = OK, description = "The log lines", body = Vec<LogLine>)),
)]
pub(super) async fn get_run_logs(
    State(state): StateExtractor,
    RunPath { id }: RunPath,
) -> ApiResult {
    Ok(create_json_response(&state.client.logs(id).await?))
}

/// Get a run's parameters
#[utoipa::path(
    get,
    path = "/v1/runs/{id}/params",
    operation_id = "params",
    params(RunPath),
    responses((status = OK, description = "The parameters, by name", body = BTreeMap<String, Json>)),
)]
pub(super) async fn get_run_params(
    State(state): StateExtractor,
    RunPath { id }: RunPath,
) -> ApiResult {
    let params: BTreeMap<_, _> = state.client.get_params(id).await?;
    Ok(create_json_response(&params))
}

/// Cancel a run, and its started and called descendants
#[utoipa::path(
    post,
    path = "/v1/runs/{id}/cancel",
    operation_id = "cancel",
    params(RunPath),
    responses((
        status = OK,
        description = "The run, which stays `running` until its worker has stopped it",
        body = Run,
    )),
)]
pub(super) async fn cancel_run(State(state): StateExtractor, RunPath { id }: RunPath) -> ApiResult {
    Ok(create_json_response(&state.client.cancel(id).await?))
}

/// Reads a body that is a JSON object, or returns `None` if it is empty. An error shows `example`.
async fn read_object<T: DeserializeOwned>(
    state: &ServerState,
    headers: &HeaderMap,
    body: Body,
    example: &str,
) -> Result<Option<T>, ApiError> {
    let body = read_body(state, body).await?;
    let text = parse_content_type(headers).decode_text(&body.bytes)?;
    let text = text.trim_ascii_start();
    if text.is_empty() {
        return Ok(None);
    }
    // serde would also accept an array, as the field values in order.
    if !text.starts_with('{') {
        return Err(create_example_error(example));
    }
    Ok(Some(text.parse::<Json>()?.decode().map_err(create_invalid_body_error)?))
}

fn create_example_error(example: &str) -> ApiError {
    create_invalid_body_error(format_args!("it must be JSON such as {example}")).into()
}

/// The options of a retry.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct RetryOptions {
    /// By default, results are reused, and the retry is refused if that may be unsafe.
    mode: Option<RetryMode>,
}

/// Retry an ended run of an `external` activity
///
/// The new run reuses everything that succeeded. A run has one retry, which a repeated request
/// returns. The error `retry_mode_required` means that the request needs a `mode`.
#[utoipa::path(
    post,
    path = "/v1/runs/{id}/retry",
    operation_id = "retry",
    params(RunPath),
    request_body = Option<RetryOptions>,
    responses((status = ACCEPTED, description = "The new run", body = Run)),
)]
pub(super) async fn retry_run(
    State(state): StateExtractor,
    RunPath { id }: RunPath,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    let example = r#"{"mode": "keep_results"} or {"mode": "from_start"}"#;
    let options = read_object::<RetryOptions>(&state, &headers, body, example).await?;
    let client = &state.client;
    let original_run = client.show(id).await?;
    // Fails unless the activity is external.
    client.find_external_activity(&original_run.activity).await?;
    let new_run_id = client.retry(id).mode(options.and_then(|options| options.mode)).await?;
    let new_run = client.show(new_run_id).await?;
    Ok((StatusCode::ACCEPTED, create_json_response(&new_run)).into_response())
}

/// The options of a resumption.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ResumeOptions {
    /// Without a decision, the same mismatch blocks the run again.
    decision: Option<MismatchDecision>,
}

/// Resume a run that a replay mismatch has blocked
#[utoipa::path(
    post,
    path = "/v1/runs/{id}/resume",
    operation_id = "resume",
    params(RunPath),
    request_body = Option<ResumeOptions>,
    responses((status = OK, description = "The run", body = Run)),
)]
pub(super) async fn resume_run(
    State(state): StateExtractor,
    RunPath { id }: RunPath,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    let example = r#"{"decision": "match_by_order"} or {"decision": "start_new"}"#;
    let options = read_object::<ResumeOptions>(&state, &headers, body, example).await?;
    let decision = options.and_then(|options| options.decision);
    Ok(create_json_response(&state.client.resume(id, decision).await?))
}

/// The result of a manual run. If neither field is set, the run succeeds with the output `null`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Completion {
    /// The output with which the run succeeds.
    #[schema(value_type = Json, required = false)]
    output: Option<Json>,
    /// The error message with which the run fails.
    error: Option<String>,
}

/// Complete a manual run
///
/// Repeating the request with the same result has no effect. A different result is rejected.
#[utoipa::path(
    post,
    path = "/v1/runs/{id}/complete",
    operation_id = "complete",
    params(RunPath),
    request_body = Completion,
    responses((status = OK, description = "The run", body = Run)),
)]
pub(super) async fn complete_run(
    State(state): StateExtractor,
    RunPath { id }: RunPath,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    let example = r#"{"output": true} or {"error": "message"}"#;
    let Some(completion) = read_object::<Completion>(&state, &headers, body, example).await? else {
        return Err(create_example_error(example));
    };
    let result = match (completion.output, completion.error) {
        (Some(_), Some(_)) => {
            return Err(create_invalid_body_error("set `output` or `error`, not both").into());
        }
        (None, Some(message)) => Err(message),
        (output, None) => Ok(output.unwrap_or_else(Json::null)),
    };
    Ok(create_json_response(&state.client.complete(id, result).await?))
}
