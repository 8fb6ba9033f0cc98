//! The parts of a run's state that users see. Struct fields are stored by position: add new ones
//! last.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{limits, string_enum};

string_enum! {
    /// The status of a run. The last four are final and never change.
    Status {
        /// Queued after another run, which has not ended yet.
        Deferred = "deferred",
        /// Waiting for a delay or a retry's back-off to elapse.
        Scheduled = "scheduled",
        /// Ready for a worker.
        Pending = "pending",
        /// Claimed by a worker. It may be waiting for other runs.
        Running = "running",
        /// Ended with an output.
        Succeeded = "succeeded",
        /// Ended with a [`Failure`].
        Failed = "failed",
        /// Ended by cancellation.
        Cancelled = "cancelled",
        /// Never ran, because its parent's final status did not match its condition.
        Skipped = "skipped",
    }
}

impl Status {
    /// Whether the run has ended.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled | Self::Skipped)
    }
}

string_enum! {
    /// The condition on a parent's final status that releases a queued child.
    #[derive(Default)]
    When {
        /// The parent succeeded.
        #[default]
        Success = "success",
        /// The parent failed or was cancelled.
        Failure = "failure",
        /// Any final status.
        Always = "always",
    }
}

impl When {
    /// Whether a parent that ended with `status` releases the child.
    pub fn matches(self, status: Status) -> bool {
        match self {
            Self::Success => status == Status::Succeeded,
            Self::Failure => matches!(status, Status::Failed | Status::Cancelled),
            Self::Always => status.is_final(),
        }
    }
}

string_enum! {
    /// The operation that created a child run.
    #[cfg_attr(feature = "openapi", schema(as = Link))]
    ChildKind {
        /// The child runs concurrently with its parent.
        Start = "start",
        /// The parent waits for the child's output.
        Call = "call",
        /// The child runs after its parent has ended.
        Queue = "queue",
    }
}

string_enum! {
    /// How a run failed.
    #[non_exhaustive]
    FailureKind {
        /// The activity returned an error.
        Error = "error",
        /// The activity panicked, or its program was killed by a signal.
        Panic = "panic",
        /// The attempt exceeded its timeout.
        Timeout = "timeout",
        /// The run was interrupted more often than `recoveries` allows.
        WorkerLost = "worker_lost",
        /// The input is not valid for the activity.
        InvalidInput = "invalid_input",
        /// A child was requested with another input than in an earlier attempt. The run has not
        /// failed: it is pending until it is resumed.
        ReplayMismatch = "replay_mismatch",
    }
}

/// Why a run, or its latest attempt, failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Failure {
    /// How the run failed.
    pub kind: FailureKind,
    /// The cause, truncated to 4 KiB.
    pub message: String,
}

impl Failure {
    /// Creates a failure, truncating `message` to 4 KiB.
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: limits::truncate_text(message.into()) }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.message)
    }
}

/// The progress that a run has reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Progress {
    /// The number of completed steps.
    pub done: u64,
    /// The total number of steps.
    pub total: u64,
    /// For a flow, the number of failed items. They are not included in `done`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed: Option<u64>,
}

impl Progress {
    /// Creates a progress value. Only a flow sets `failed`.
    pub fn new(done: u64, total: u64, failed: Option<u64>) -> Self {
        Self { done, total, failed }
    }
}
