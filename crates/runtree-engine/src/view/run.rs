//! Runs as users see them.

use jiff::Timestamp;
use runtree_core::{
    self as core, ChildKind, Failure, Json, Millis, Progress, Status, When, schema::Suspension,
};
use serde::{Deserialize, Serialize};

use super::RunId;
use crate::trace;

/// The reason why a pending run is not dispatched to workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[cfg_attr(feature = "openapi", schema(as = Awaits))]
pub enum PendingReason {
    /// The run is manual, and must be completed by a user or another service.
    Completion,
    /// The activity's concurrency limit is reached.
    Limit,
    /// The activity's rate limit is reached.
    Rate,
    /// The run requested a child with a changed input, and must be resumed. `error` has both inputs.
    ReplayMismatch,
}

/// The events that a waiting run is waiting for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct WaitingFor {
    /// Some of the runs that it waits for, at most 32.
    pub runs: Vec<RunId>,
    /// The names of the signals that it waits for.
    pub signals: Vec<String>,
    /// The end of its earliest sleep or timeout.
    pub until: Option<Timestamp>,
}

fn build_waiting_for(run: &core::Run) -> Option<WaitingFor> {
    const MAX_LISTED_RUNS: usize = 32;
    let idle = run.idle_intervals.as_ref().filter(|_| run.is_waiting)?;
    let (groups, signal_names, deadline) = match run.get_suspension() {
        Some(Suspension { conditions, .. }) => {
            (&conditions.run_groups[..], &conditions.signal_names, conditions.deadline)
        }
        None => (
            idle.waits.as_ref().map_or(&[][..], |waits| &waits.targets),
            &idle.signal_names,
            idle.deadline,
        ),
    };
    let first_run_id = idle.awaited_run_id.filter(|_| groups.is_empty() && !run.is_suspended());
    let run_ids = groups.iter().flatten().copied().chain(first_run_id);
    Some(WaitingFor {
        runs: run_ids.take(MAX_LISTED_RUNS).map(RunId::new).collect(),
        signals: signal_names.iter().map(ToString::to_string).collect(),
        until: deadline.map(to_timestamp),
    })
}

/// The state of a run. The command line prints its JSON form.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Run {
    /// The run's id.
    pub id: RunId,
    /// The activity's name when the run was created.
    pub activity: String,
    /// The run's current status.
    pub status: Status,
    /// The run's input.
    #[serde(deserialize_with = "Json::deserialize_envelope")]
    pub input: Json,
    /// The run's output, which is `null` until the run has succeeded.
    pub output: Json,
    /// The failure of the run, or of its latest attempt.
    pub error: Option<Failure>,
    /// The number of attempts that have started.
    pub attempt: u32,
    /// The run that created this run, or that this run was queued after.
    pub parent: Option<RunId>,
    /// The root of the run tree, which may be this run.
    pub root: RunId,
    /// The operation that created this run as a child.
    pub link: Option<ChildKind>,
    /// The condition on the parent's final status, for a queued child.
    pub when: Option<When>,
    /// The idempotency key that the run was submitted with.
    pub key: Option<String>,
    /// The scope in which the activity names of the run's children are resolved.
    pub scope: Option<String>,
    /// The run that this run is a retry of.
    pub retry_of: Option<RunId>,
    /// The retry of this run.
    pub retried_as: Option<RunId>,
    /// Whether an attempt of the parent created this run, so that a retry of the parent may create
    /// it again.
    #[serde(skip)]
    pub is_created_by_parent_attempt: bool,
    /// The name of the trigger that started the run.
    pub trigger: Option<String>,
    /// The scheduled time for which a trigger started the run.
    pub scheduled_at: Option<Timestamp>,
    /// The name of the worker that claimed the latest attempt.
    pub worker: Option<String>,
    /// Whether the run is running but in a wait, and so occupies no slot.
    pub waiting: bool,
    /// Whether the run is waiting without a worker. A new attempt starts when a wait can return.
    pub suspended: bool,
    /// What the run is waiting for, if it is waiting.
    pub waiting_for: Option<WaitingFor>,
    /// What a pending run is waiting for, if that is not a worker.
    pub awaits: Option<PendingReason>,
    /// The options of a flow's run.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<Object>))]
    pub options: Option<Json>,
    /// The progress that the run last reported.
    pub progress: Option<Progress>,
    /// The run's trace id, as 32 hexadecimal digits.
    pub trace_id: String,
    /// When the run was accepted.
    pub created_at: Timestamp,
    /// When a scheduled run is due.
    pub due_at: Option<Timestamp>,
    /// When the first attempt started.
    pub started_at: Option<Timestamp>,
    /// When the run reached its final status.
    pub ended_at: Option<Timestamp>,
}

pub fn build_run_view(run: &core::Run, input: Json, output: Json) -> Run {
    Run {
        id: RunId::new(run.id),
        activity: run.activity.to_string(),
        status: run.status,
        input,
        output,
        error: run.error.as_deref().cloned(),
        attempt: run.attempt,
        parent: run.parent.map(|parent_ref| RunId::new(parent_ref.id)),
        root: RunId::new(run.get_root_id()),
        link: run.parent.map(|parent_ref| parent_ref.child_kind),
        when: run.parent.and_then(|parent_ref| parent_ref.when),
        key: run.key.as_ref().map(|key| key.text.clone()),
        scope: Some(run.get_scope()).filter(|scope| !scope.is_empty()).map(Into::into),
        retry_of: run.retry_of.map(RunId::new),
        retried_as: run.metadata().retried_as.map(RunId::new),
        is_created_by_parent_attempt: run
            .parent
            .is_some_and(|parent_ref| parent_ref.attempt.is_some())
            && (run.root_id.is_some() || run.retry_of.or(run.get_streaming_flow_id()).is_none()),
        trigger: run
            .metadata()
            .trigger_origin
            .as_ref()
            .map(|trigger_origin| trigger_origin.trigger.to_string()),
        scheduled_at: get_scheduled_at(run),
        worker: run
            .owner
            .as_ref()
            .filter(|_| !run.metadata().is_manual && !run.is_suspended())
            .map(|owner| owner.worker_name.to_string()),
        awaits: run.is_dispatch_blocked().then(|| {
            match run.metadata().admission.map(|admission| admission.stage) {
                _ if run.is_blocked_by_mismatch() => PendingReason::ReplayMismatch,
                None => PendingReason::Completion,
                Some(core::AdmissionStage::ConcurrencyLimit) => PendingReason::Limit,
                Some(_) => PendingReason::Rate,
            }
        }),
        options: run.as_flow().map(|flow| flow.get_options().clone()),
        waiting: run.is_waiting,
        suspended: run.is_suspended(),
        waiting_for: build_waiting_for(run),
        progress: run.progress,
        trace_id: format!("{:032x}", trace::get_run_trace(run).trace_id),
        created_at: to_timestamp(run.created_at),
        due_at: (run.status == Status::Scheduled).then(|| to_timestamp(run.due_at)),
        started_at: run.started_at.map(to_timestamp),
        ended_at: run.ended_at.map(to_timestamp),
    }
}

pub fn to_timestamp(time_ms: Millis) -> Timestamp {
    Timestamp::from_millisecond(time_ms as i64).unwrap_or(Timestamp::MAX)
}

pub fn get_scheduled_at(run: &core::Run) -> Option<Timestamp> {
    run.metadata().trigger_origin.as_ref()?.scheduled_at.map(to_timestamp)
}
