//! The messages that the worker sends to a subprocess.

use runtree::{Code, Context, Failure, Json, Outcome, Problem, RunId, Status};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::failure::FailureReport;

/// The JSON value that an operation returns, or its error.
pub(crate) type OperationResult = Result<Box<RawValue>, Problem>;

/// The response to a request: `{"ok": VALUE}` or `{"error": {"code": …, "message": …}}`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SocketResponse {
    Ok(Box<RawValue>),
    Error(Problem),
}

/// Serializes the `ok` value of a response.
pub(crate) fn encode_value(value: impl Serialize) -> OperationResult {
    to_raw_value(&value).map_err(|error| Code::InvalidInput.with_message(error.to_string()))
}

/// The `ok` value of the response to `next`: the run that the program must execute.
#[derive(Serialize)]
pub(crate) struct RunAssignment {
    id: RunId,
    attempt: u32,
    #[serde(rename = "parent")]
    parent_id: Option<RunId>,
    scheduled_at: Option<jiff::Timestamp>,
    traceparent: String,
    tracestate: Option<String>,
    input: Json,
}

impl RunAssignment {
    pub fn new(context: &Context, input: Json) -> Self {
        Self {
            id: context.id(),
            attempt: context.attempt(),
            parent_id: context.parent_id(),
            scheduled_at: context.scheduled_at(),
            traceparent: context.traceparent(),
            tracestate: context.tracestate(),
            input,
        }
    }
}

/// How a run ended, as a wait returns it.
#[derive(Serialize, Deserialize)]
pub struct RunOutcome {
    /// The run's id.
    pub id: RunId,
    /// The run's final status.
    pub status: Status,
    /// The run's output, which is `null` unless it has succeeded.
    pub output: Json,
    /// The run's failure, if it has failed.
    pub error: Option<Failure>,
}

impl RunOutcome {
    pub(crate) fn new(id: RunId, outcome: Outcome) -> Self {
        let status = outcome.status();
        let (output, error) = match outcome {
            Outcome::Succeeded(output) => (output, None),
            Outcome::Failed(failure) => (Json::null(), Some(failure)),
            Outcome::Cancelled | Outcome::Skipped => (Json::null(), None),
        };
        Self { id, status, output, error }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StepStatus {
    /// The step has no recorded result, so the program must execute it and send `end_step`.
    Running,
    Succeeded,
    Failed,
}

/// The `ok` value of the responses to `begin_step` and `end_step`.
#[derive(Serialize, Deserialize)]
pub(crate) struct StepState {
    pub status: StepStatus,
    pub output: Json,
    pub error: Option<FailureReport>,
}

impl StepState {
    pub fn new(status: StepStatus) -> Self {
        Self { status, output: Json::null(), error: None }
    }
}
