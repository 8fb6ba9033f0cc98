//! Formats the fields of one run.

use std::time::Duration;

use console::{StyledObject, style};
use jiff::Timestamp;
use runtree::{ChildKind, PendingReason, Progress, Run, Status, WaitingFor};

use crate::escape::escape_text;

/// The status in color, padded to the width of the longest status.
pub(crate) fn format_status(run: &Run) -> StyledObject<String> {
    let label = style(format!("{:9}", run.status));
    match run.status {
        Status::Succeeded => label.green(),
        Status::Failed => label.red(),
        Status::Running => label.cyan(),
        Status::Cancelled => label.yellow(),
        _ => label.dim(),
    }
}

/// RFC 3339, with milliseconds.
pub(crate) fn format_timestamp(timestamp: Timestamp) -> String {
    format!("{timestamp:.3}")
}

/// The time from the run's start to its end, or to the present. `None` if it has not started.
pub(super) fn format_duration(run: &Run) -> Option<String> {
    let ended_at = run.ended_at.unwrap_or_else(Timestamp::now);
    let duration = Duration::try_from(ended_at.duration_since(run.started_at?)).unwrap_or_default();
    Some(match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{:.1}s", duration.as_secs_f32()),
        seconds => runtree::HumanDuration(Duration::from_secs(seconds)).to_string(),
    })
}

/// Why the run is not executing, such as "suspended, waiting for 2 runs". The text is not escaped.
pub(crate) fn format_block_reason(run: &Run) -> Option<String> {
    let reason = match run.awaits {
        Some(PendingReason::Completion) => "awaiting manual completion",
        Some(PendingReason::Rate) => "blocked by its rate limit",
        Some(PendingReason::ReplayMismatch) => "blocked by a replay mismatch",
        Some(_) => "blocked by its concurrency limit",
        None if run.suspended => "suspended, waiting",
        None if run.waiting => "waiting",
        None => return None,
    };
    let conditions = run.waiting_for.as_ref().map(format_wait_conditions).unwrap_or_default();
    Some(format!("{reason}{conditions}"))
}

/// The clauses that follow "waiting", each with a leading space.
fn format_wait_conditions(WaitingFor { runs, signals, until, .. }: &WaitingFor) -> String {
    let mut events = Vec::from_iter(signals.iter().map(|name| format!("the signal `{name}`")));
    // `runs` is a sample, so its length is not the number of runs.
    match &runs[..] {
        [] => {}
        [run_id] => events.push(format!("run {run_id}")),
        [run_id, ..] => events.push(format!("run {run_id} and others")),
    }
    let mut text = String::new();
    if !events.is_empty() {
        text = format!(" for {}", events.join(" or "));
    }
    if let Some(deadline) = until {
        text += &format!(" until {deadline:.0}");
    }
    text
}

pub(super) fn format_progress(Progress { done, total, failed, .. }: Progress) -> String {
    match failed {
        Some(failed @ 1..) => format!("{done}/{total}, {failed} failed"),
        _ => format!("{done}/{total}"),
    }
}

/// How the run's parent created it. `None` for a root run.
pub(super) fn format_child_kind(run: &Run) -> Option<String> {
    Some(match (run.link?, run.when) {
        (ChildKind::Queue, Some(condition)) => format!("queue on {condition}"),
        (child_kind, _) => child_kind.to_string(),
    })
}

/// One line for each field of `run` that has a value.
pub(crate) fn format_run_details(run: &Run) -> Vec<String> {
    let status = match format_block_reason(run) {
        Some(reason) => format!("{} ({reason})", run.status),
        None => run.status.to_string(),
    };
    let parent = match (run.parent, format_child_kind(run)) {
        (Some(parent_id), Some(child_kind)) => Some(format!("{parent_id} ({child_kind})")),
        _ => None,
    };
    let fields = [
        ("id", Some(run.id.to_string())),
        ("activity", Some(run.activity.to_string())),
        ("status", Some(status)),
        ("input", Some(run.input.to_string())),
        ("output", (run.status == Status::Succeeded).then(|| run.output.to_string())),
        ("error", run.error.as_ref().map(ToString::to_string)),
        ("attempt", Some(run.attempt.to_string())),
        ("progress", run.progress.map(format_progress)),
        ("parent", parent),
        ("root", (run.root != run.id).then(|| run.root.to_string())),
        ("key", run.key.clone()),
        ("scope", run.scope.clone()),
        ("options", run.options.as_ref().map(ToString::to_string)),
        ("retry of", run.retry_of.as_ref().map(ToString::to_string)),
        ("retried", run.retried_as.as_ref().map(ToString::to_string)),
        ("trigger", run.trigger.clone()),
        ("scheduled", run.scheduled_at.map(format_timestamp)),
        ("worker", run.worker.clone()),
        ("trace", Some(run.trace_id.to_string())),
        ("created", Some(format_timestamp(run.created_at))),
        ("due", run.due_at.map(format_timestamp)),
        ("started", run.started_at.map(format_timestamp)),
        ("ended", run.ended_at.map(format_timestamp)),
    ];
    let mut lines = Vec::new();
    for (label, value) in fields {
        if let Some(value) = value {
            lines.push(format!("{label:9} {}", escape_text(&value)));
        }
    }
    lines
}
