//! The overview page: notices, each activity's statistics, and the workers.

use std::{collections::BTreeMap, time::Duration};

use axum::extract::State;
use jiff::Timestamp;
use maud::{Html, html};
use runtree::{
    WorkerInfo, WorkerState,
    inspect::{ActivityStats, InboxInfo, Stall, TriggerInfo},
};

use super::{
    chart::{render_backlog_chart, render_throughput_chart},
    components::{
        Column, render_count_cell, render_dash, render_message, render_relative_time, render_table,
    },
    error::PageResult,
    format::{format_count, format_duration, format_number, truncate_text},
    layout::{Section, render_page},
    urls::{build_activity_runs_url, build_inbox_url, build_status_runs_url},
};
use crate::{sampler::MetricsSampler, state::StateExtractor};

/// After this time the count of rejected messages is omitted. The page must still load quickly,
/// because it is needed most while the broker is unreachable.
const BROKER_TIMEOUT: Duration = Duration::from_millis(80);
const MAX_ACTIVITY_LIST_BYTES: usize = 100;
const MAX_ACTIVITY_TOOLTIP_BYTES: usize = 1_000;

pub(super) async fn show_overview(State(state): StateExtractor) -> PageResult {
    let client = &state.client;
    let (activity_stats, workers, inboxes, triggers, stalls) = tokio::try_join!(
        client.inspect().get_activity_stats(),
        client.workers(),
        client.inspect().list_inboxes(),
        client.inspect().list_triggers(),
        client.inspect().list_stalls()
    )?;
    let rejected_count =
        match tokio::time::timeout(BROKER_TIMEOUT, client.inspect().count_ingress_messages()).await
        {
            Ok(Ok(Some(message_counts))) => message_counts.rejected_count,
            _ => 0,
        };
    let content = html! {
        h1 { "Overview" }
        div #live {
            (render_stall_notices(&stalls))
            (render_manual_run_notices(&activity_stats))
            (render_trigger_notices(&triggers))
            (render_dead_letter_notices(&inboxes))
            @if rejected_count > 0 {
                p.notice {
                    "The broker has "
                    a href="/rejected" { (format_count(rejected_count, "rejected message")) }
                    " from other services."
                }
            }
            @if activity_stats.is_empty() {
                p.empty-state { "There are no activities yet. They appear when a worker starts." }
            } @else {
                (render_activity_table(&state.sampler, &activity_stats))
                p.hint {
                    "Charts cover up to five minutes. "
                    "Throughput is the average of the last minute. Failures are all-time totals."
                }
            }
            h2 { "Workers" }
            @if workers.is_empty() {
                p.empty-state { "No worker is running." }
            } @else {
                (render_worker_table(&workers, client.now()))
            }
        }
    };
    Ok(render_page(&state, Section::Overview, "Overview", content))
}

fn render_stall_notices(stalls: &[Stall]) -> Html {
    html! {
        @for Stall { cause, activity, detail, .. } in stalls {
            p.notice.danger[!cause.is_delay()] {
                (render_message(detail)) ". To fix it, " (render_message(cause.get_fix())) "."
                @if let Some(activity) = activity {
                    " "
                    a href=(build_status_runs_url(activity, "pending")) { "Show the pending runs" }
                }
            }
        }
    }
}

fn render_manual_run_notices(activity_stats: &BTreeMap<String, ActivityStats>) -> Html {
    html! {
        @for (activity, stats) in activity_stats {
            @if stats.open_count > 0 {
                p.notice {
                    code { (activity) } " has "
                    a href=(build_status_runs_url(activity, "pending")) {
                        (format_count(stats.open_count, "run"))
                    }
                    " awaiting manual completion."
                }
            }
        }
    }
}

fn render_trigger_notices(triggers: &[TriggerInfo]) -> Html {
    html! {
        @for trigger in triggers {
            @if let Some(error_message) = &trigger.error {
                p.notice.danger {
                    "The trigger " a href="/triggers" { (trigger.name) }
                    " cannot fire: " (render_message(error_message)) "."
                }
            }
        }
    }
}

fn render_dead_letter_notices(inboxes: &[InboxInfo]) -> Html {
    html! {
        @for inbox in inboxes {
            @if inbox.dead_lettered_count > 0 {
                p.notice {
                    "The inbox " code { (inbox.name) } " has "
                    a href=(build_inbox_url(&inbox.name)) {
                        (format_count(inbox.dead_lettered_count, "dead-lettered item"))
                    }
                    "."
                }
            }
        }
    }
}

fn render_activity_table(
    sampler: &MetricsSampler,
    activity_stats: &BTreeMap<String, ActivityStats>,
) -> Html {
    let chart_column = Column::Text("");
    let columns = [
        Column::Text("Activity"),
        Column::Number("Backlog"),
        chart_column,
        Column::Number("Backlog age"),
        Column::Number("Running"),
        Column::Number("Suspended"),
        Column::Number("Blocked"),
        Column::Number("Throughput"),
        chart_column,
        Column::Number("Failures"),
    ];
    let rows = html! {
        @for (activity, stats) in activity_stats { (render_activity_row(sampler, activity, stats)) }
    };
    render_table(&columns, rows)
}

fn render_activity_row(sampler: &MetricsSampler, activity: &str, stats: &ActivityStats) -> Html {
    let time_series = sampler.get_time_series(activity, stats);
    let pending_count = stats.pending_count + stats.limited_count + stats.open_count;
    let running_count = stats.running_count + stats.waiting_count;
    html! {
        tr {
            th scope="row" { a href=(build_activity_runs_url(activity)) { (activity) } }
            (render_count_cell(pending_count, &build_status_runs_url(activity, "pending")))
            td.chart-cell { (render_backlog_chart(&time_series)) }
            td.number {
                @if stats.pending_count > 0 {
                    (format_duration(stats.backlog_age_seconds))
                } @else {
                    (render_dash())
                }
            }
            (render_count_cell(running_count, &build_status_runs_url(activity, "running")))
            (render_count_cell(stats.suspended_count, &build_status_runs_url(activity, "running")))
            (render_count_cell(stats.blocked_count, &build_status_runs_url(activity, "pending")))
            td.number { (render_throughput(time_series.compute_throughput())) }
            td.chart-cell { (render_throughput_chart(&time_series)) }
            td.number {
                @if stats.failed_count > 0 {
                    a.error href=(build_status_runs_url(activity, "failed")) {
                        (format_number(stats.failed_count))
                    }
                } @else {
                    (render_dash())
                }
            }
        }
    }
}

fn render_throughput(runs_per_second: f64) -> Html {
    html! {
        @if runs_per_second == 0.0 {
            (render_dash())
        } @else if runs_per_second < 1.0 {
            (format!("{:.0}/min", (runs_per_second * 60.0).max(1.0)))
        } @else {
            (format_number(runs_per_second.round())) "/s"
        }
    }
}

fn render_worker_table(workers: &[WorkerInfo], now: Timestamp) -> Html {
    let columns = [
        Column::Text("Name"),
        Column::Text("State"),
        Column::Text("Slots in use"),
        Column::Number("Waiting runs"),
        Column::Text("Activities"),
        Column::Text("Started"),
    ];
    render_table(&columns, html! { @for worker in workers { (render_worker_row(worker, now)) } })
}

fn render_worker_row(worker: &WorkerInfo, now: Timestamp) -> Html {
    // The worker states reuse the colors of the run statuses.
    let (color_class, state_name) = match worker.state {
        WorkerState::Ready => ("succeeded", "ready"),
        WorkerState::Lost => ("failed", "lost"),
        WorkerState::Stopping => ("cancelled", "stopping"),
        _ => ("pending", "connecting"),
    };
    let activity_list = worker.activities.join(", ");
    html! {
        tr {
            th scope="row" { (worker.name) }
            td { span.status.(color_class) { (state_name) } }
            td {
                span.progress {
                    progress value=(worker.busy_count) max=(worker.slot_count) aria-hidden="true" {}
                    span { (worker.busy_count) " of " (worker.slot_count) }
                }
            }
            td.number { (format_number(worker.waiting_count)) }
            td.truncate title=(truncate_text(&activity_list, MAX_ACTIVITY_TOOLTIP_BYTES)) {
                (truncate_text(&activity_list, MAX_ACTIVITY_LIST_BYTES))
            }
            td { (render_relative_time(worker.started_at, now)) }
        }
    }
}
