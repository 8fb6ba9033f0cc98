//! The result of a transaction.

use std::sync::Arc;

use crate::{
    schema::{Commit, Queue, Run, RunBatchMessage, Version},
    types::{Millis, Status, Trace},
};

/// A commit that is ready to send, and its side effects.
#[derive(Debug)]
pub struct PreparedCommit {
    /// The version of every record that the commit writes.
    pub version: Version,
    pub commit: Commit,
    pub effects: Effects,
}

/// The side effects to perform once a commit has been applied.
#[derive(Debug, Default)]
pub struct Effects {
    /// The messages to publish.
    pub messages: Vec<(Queue, RunBatchMessage)>,
    /// `messages` is one message with one run, which the commit's notification also carries.
    pub is_single_run: bool,
    /// The runs that were written.
    pub changed_runs: Vec<Arc<Run>>,
    /// The earliest time that was added to `Timers`.
    pub earliest_timer_at: Option<Millis>,
    /// The earliest time that was added to `LimiterChecks`.
    pub earliest_limiter_check_at: Option<Millis>,
    /// The earliest time that was added to `DeferredExchanges`.
    pub earliest_exchange_task_at: Option<Millis>,
    /// The earliest time that was added to `DeadlockChecks`.
    pub earliest_deadlock_check_at: Option<Millis>,
    /// The ended runs whose replies must be sent.
    pub runs_to_reply: Vec<Arc<Run>>,
    pub status_spans: Vec<StatusSpan>,
}

/// A completed interval that a sampled run spent in one status, and for which no running attempt
/// records a span.
#[derive(Debug)]
pub struct StatusSpan {
    /// The run before the transition.
    pub run: Arc<Run>,
    pub trace: Trace,
    pub duration_ms: Millis,
    pub next_status: Status,
}
