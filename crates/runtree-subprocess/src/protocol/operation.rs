//! The operations of the protocol, and the fields of each.

use jiff::Timestamp;
use runtree::{HumanDuration, Json, MismatchDecision, RetryMode, RunId, When};
use serde::{Deserialize, Serialize};

use super::failure::FailureReport;

/// An operation with its arguments. In JSON it is one object, tagged by the field `verb`.
// It does not derive `Deserialize`; see `parse_request`.
#[derive(Serialize)]
#[serde(tag = "verb", rename_all = "snake_case")]
pub enum Operation {
    /// Submits a run and returns its id, or for `inputs` a list of ids.
    Start(SubmitRequest),
    /// Submits a run and returns its output, or for `inputs` a list of outputs.
    Call(SubmitRequest),
    /// Submits a run that is deferred until another has ended, and returns its id.
    Queue {
        /// The deferred run. It cannot have `inputs`.
        #[serde(flatten)]
        request: SubmitRequest,
        /// What releases it.
        #[serde(flatten)]
        condition: QueueCondition,
    },
    /// Waits for runs to end, and returns their statuses or outcomes.
    Wait(WaitAllRequest),
    /// Waits for the first of several runs to end, and returns its outcome.
    WaitAny(WaitRequest),
    /// Waits for a duration or until a time, which the first attempt records.
    Sleep(SleepRequest),
    /// Consumes a signal, and returns its value.
    WaitForSignal(SignalWaitRequest),
    /// Sends a signal, and returns its receipt.
    SendSignal(SendSignalRequest),
    /// Returns the recorded result of a step, or tells the program to execute the step.
    BeginStep(StepRequest),
    /// Records the result of the step that this connection has begun, and returns that result.
    EndStep(ResultReport),
    /// Retries a run, and returns the new run's id.
    Retry(RetryRequest),
    /// Resumes a run that a replay mismatch has blocked, and returns its record.
    Resume(ResumeRequest),
    /// Reports the progress of the current run.
    Progress(ProgressRequest),
    /// Returns the records of runs.
    Show(RunIds),
    /// Returns the log of the first run in `ids`.
    Logs(RunIds),
    /// Cancels the first run in `ids`, and returns its record.
    Cancel(RunIds),
    /// Ends a manual run, and returns its record.
    Complete(CompleteRequest),
    /// Returns one or all of a run's parameters.
    GetParam(GetParamRequest),
    /// Sets or removes a run's parameter.
    SetParam(SetParamRequest),
    /// Returns the record of the flow run that the current run belongs to.
    Flow,
    /// Pushes an item to an inbox and returns where it is, or for `inputs` a list of such results.
    Push(PushRequest),
    /// Ends the current run, and returns the next one, or `null` if the program must exit.
    Next(NextRequest),
}

impl Operation {
    /// The activity that this operation names, if it names one.
    pub fn activity(&self) -> Option<&str> {
        match self {
            Self::Start(request) | Self::Call(request) | Self::Queue { request, .. } => {
                Some(&request.activity)
            }
            Self::SendSignal(request) => request.activity.as_deref(),
            _ => None,
        }
    }

    /// The name by which an error refers to this operation, unless it is allowed inside a step.
    pub(crate) fn get_name_if_forbidden_in_step(&self) -> Option<&'static str> {
        Some(match self {
            Self::Progress(_) | Self::Show(_) | Self::Logs(_) | Self::GetParam(_) | Self::Flow => {
                return None;
            }
            Self::Start(_) => "start",
            Self::Call(_) => "call",
            Self::Queue { .. } => "queue",
            Self::Wait(_) => "wait",
            Self::WaitAny(_) => "wait_any",
            Self::Sleep(_) => "sleep",
            Self::WaitForSignal(_) => "wait_for_signal",
            Self::SendSignal(_) => "send_signal",
            Self::BeginStep(_) => "step",
            Self::EndStep(_) => "end_step",
            Self::Retry(_) => "retry",
            Self::Resume(_) => "resume",
            Self::Cancel(_) => "cancel",
            Self::Complete(_) => "complete",
            Self::SetParam(_) => "set_param",
            Self::Push(_) => "push",
            Self::Next(_) => "next",
        })
    }
}

/// The activity, input and options of new runs.
#[derive(Serialize, Deserialize)]
pub struct SubmitRequest {
    /// The activity's name or UUID.
    pub activity: String,
    /// The input of one run. The default is `null`.
    pub input: Option<Json>,
    /// One input for each of several runs. If it is present, `input` is ignored.
    pub inputs: Option<Vec<Json>>,
    /// The idempotency key.
    pub key: Option<String>,
    /// How long the run stays scheduled before it can start.
    pub delay: Option<HumanDuration>,
    /// The run's dispatch priority.
    #[serde(default)]
    pub priority: Priority,
    /// The timeout of each attempt. It overrides the activity's timeout.
    pub timeout: Option<HumanDuration>,
    /// Whether the run is the root of a new run tree, and not a child of the current run.
    #[serde(default)]
    pub detached: bool,
    /// The scope from which `activity` is resolved.
    pub scope: Option<String>,
    /// Whether the child reads and writes its parent's parameters.
    #[serde(default)]
    pub share_params: bool,
}

/// The dispatch priority of a new run.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    /// The default.
    #[default]
    Normal,
    /// The run is dispatched before other root runs.
    High,
}

/// The event that releases a queued run.
#[derive(Serialize, Deserialize)]
pub struct QueueCondition {
    /// The run that must end first. The default is the current run.
    pub after: Option<RunId>,
    /// The outcome that it must have.
    #[serde(default)]
    pub when: When,
}

/// The runs to which an operation applies.
#[derive(Serialize, Deserialize)]
pub struct RunIds {
    /// Their ids.
    #[serde(default)]
    pub ids: Vec<RunId>,
}

impl From<RunId> for RunIds {
    fn from(run_id: RunId) -> Self {
        Self { ids: vec![run_id] }
    }
}

/// The fields of [`Operation::Wait`].
#[derive(Serialize, Deserialize)]
pub struct WaitAllRequest {
    /// The runs and the timeout.
    #[serde(flatten)]
    pub wait: WaitRequest,
    /// Whether to return a [`RunOutcome`](super::RunOutcome) for each run, instead of its status.
    #[serde(default, rename = "outcomes")]
    pub returns_outcomes: bool,
}

impl From<WaitRequest> for WaitAllRequest {
    fn from(wait: WaitRequest) -> Self {
        Self { wait, returns_outcomes: false }
    }
}

/// The fields of a wait for runs.
#[derive(Serialize, Deserialize)]
pub struct WaitRequest {
    /// The runs to wait for.
    #[serde(default)]
    pub ids: Vec<RunId>,
    /// When it expires, the operation fails with the code `unreachable`.
    pub timeout: Option<HumanDuration>,
}

/// The fields of [`Operation::Sleep`], of which exactly one must be present.
#[derive(Serialize, Deserialize)]
pub struct SleepRequest {
    /// How long to sleep.
    pub duration: Option<HumanDuration>,
    /// When to stop sleeping.
    pub until: Option<Timestamp>,
}

/// The fields of [`Operation::WaitForSignal`].
#[derive(Serialize, Deserialize)]
pub struct SignalWaitRequest {
    /// The signal's name.
    pub name: String,
    /// When it expires, the operation fails with the code `unreachable`.
    pub timeout: Option<HumanDuration>,
}

/// The fields of [`Operation::SendSignal`].
#[derive(Serialize, Deserialize)]
pub struct SendSignalRequest {
    /// The recipient's id, unless `activity` and `run_key` are present.
    #[serde(default)]
    pub ids: Vec<RunId>,
    /// The activity of the recipient, which is a root.
    pub activity: Option<String>,
    /// The idempotency key of that root.
    pub run_key: Option<String>,
    /// The signal's name.
    pub name: String,
    /// The signal's value. The default is `null`.
    pub input: Option<Json>,
    /// The signal's idempotency key.
    pub key: Option<String>,
}

/// The fields of [`Operation::BeginStep`].
#[derive(Serialize, Deserialize)]
pub struct StepRequest {
    /// The step's name.
    pub name: String,
}

/// The fields of [`Operation::Retry`].
#[derive(Serialize, Deserialize)]
pub struct RetryRequest {
    /// The first id is that of the run.
    #[serde(default)]
    pub ids: Vec<RunId>,
    /// If it is absent, results are reused, and the operation fails if that may be unsafe.
    pub mode: Option<RetryMode>,
}

/// The fields of [`Operation::Resume`].
#[derive(Serialize, Deserialize)]
pub struct ResumeRequest {
    /// The first id is that of the run.
    #[serde(default)]
    pub ids: Vec<RunId>,
    /// If it is absent, the same mismatch blocks the run again.
    pub decision: Option<MismatchDecision>,
}

/// The fields of [`Operation::Progress`].
#[derive(Serialize, Deserialize)]
pub struct ProgressRequest {
    /// The number of completed units of work.
    pub done: u64,
    /// The total number of units of work.
    pub total: u64,
}

/// The fields of [`Operation::Complete`].
#[derive(Serialize, Deserialize)]
pub struct CompleteRequest {
    /// The first id is that of the manual run.
    #[serde(default)]
    pub ids: Vec<RunId>,
    /// The run's output. The default is `null`.
    pub output: Option<Json>,
    /// If it is present, the run fails and `output` is ignored.
    pub error: Option<FailureReport>,
}

/// The fields of [`Operation::GetParam`].
#[derive(Serialize, Deserialize)]
pub struct GetParamRequest {
    /// The first id is that of the run. If it is empty, the current run is used.
    #[serde(default)]
    pub ids: Vec<RunId>,
    /// The parameter's name. If it is absent, all parameters are returned.
    pub key: Option<String>,
}

/// The fields of [`Operation::SetParam`].
#[derive(Serialize, Deserialize)]
pub struct SetParamRequest {
    /// The first id is that of the run. If it is empty, the current run is used.
    #[serde(default)]
    pub ids: Vec<RunId>,
    /// The parameter's name.
    pub key: String,
    /// The new value. If it is absent or `null`, the parameter is removed.
    pub value: Option<Json>,
}

/// The fields of [`Operation::Push`].
#[derive(Serialize, Deserialize)]
pub struct PushRequest {
    /// The inbox's name.
    pub inbox: String,
    /// One item. The default is `null`.
    pub input: Option<Json>,
    /// Several items. If it is present, `input` is ignored.
    pub inputs: Option<Vec<Json>>,
    /// The idempotency key.
    pub key: Option<String>,
}

/// The fields of [`Operation::Next`].
#[derive(Serialize)]
pub struct NextRequest {
    /// The result of the current run.
    #[serde(flatten)]
    pub result: ResultReport,
    /// The process that is signalled to call its hooks before a suspended program is killed. It
    /// also applies to later runs.
    pub cleanup_pid: Option<u32>,
}

/// The result of a run or a step, as a program reports it.
#[derive(Serialize, Deserialize)]
pub struct ResultReport {
    /// The output. The default is `null`.
    pub output: Option<Json>,
    /// If it is present, the result is a failure and `output` is ignored.
    pub error: Option<FailureReport>,
}

impl ResultReport {
    pub(crate) fn from_result(result: runtree::Result<Json>) -> Self {
        match result {
            Ok(output) => Self { output: Some(output), error: None },
            Err(error) => Self { output: None, error: Some(FailureReport::from_error(&error)) },
        }
    }

    pub(crate) fn into_result(self) -> runtree::Result<Json> {
        match self.error {
            Some(failure) => Err(failure.into_error()),
            None => Ok(self.output.unwrap_or_else(Json::null)),
        }
    }
}
