//! The protocol of the worker's socket, which docs/command-activities.md specifies.
//!
//! Each request is one line of JSON, and gets one line of JSON in response. Outside an activity,
//! the command line executes the same [`Operation`]s directly on a client.

mod failure;
mod operation;
mod request;
mod response;

pub use self::{
    failure::FailureReport,
    operation::{
        CompleteRequest, GetParamRequest, NextRequest, Operation, Priority, ProgressRequest,
        PushRequest, QueueCondition, ResultReport, ResumeRequest, RetryRequest, RunIds,
        SendSignalRequest, SetParamRequest, SignalWaitRequest, SleepRequest, StepRequest,
        SubmitRequest, WaitAllRequest, WaitRequest,
    },
    response::RunOutcome,
};
pub(crate) use self::{
    request::{SocketRequest, parse_request},
    response::{
        OperationResult, RunAssignment, SocketResponse, StepState, StepStatus, encode_value,
    },
};

/// The environment variable that holds the path of the worker's socket.
pub const SOCKET_PATH_VARIABLE: &str = "RUNTREE_CONTEXT";

/// The environment variable that names the step in which a process executes.
pub(crate) const STEP_NAME_VARIABLE: &str = "RUNTREE_STEP";

/// The maximum length of a request line.
pub(crate) const MAX_REQUEST_BYTES: usize = 64 << 20;
