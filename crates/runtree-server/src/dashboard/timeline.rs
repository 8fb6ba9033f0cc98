//! Renders a run tree as a Gantt chart, with one row per run and one bar per phase.

use jiff::Timestamp;
use maud::{Html, html};
use runtree::{
    ChildKind, Run, RunId, When,
    inspect::{Phase, Timeline, TimelineRow},
};

use super::{
    components::{render_run_link, render_status},
    format::{format_duration, format_interval, format_number, format_run_duration},
    urls::build_run_url,
};

/// The name of each phase, in the order of the legend. It is also the phase's CSS class.
const PHASE_NAMES: [(Phase, &str); 5] = [
    (Phase::Deferred, "deferred"),
    (Phase::Scheduled, "scheduled"),
    (Phase::Pending, "pending"),
    (Phase::Running, "running"),
    (Phase::Waiting, "waiting"),
];

/// Keeps a very short phase visible.
const MIN_BAR_WIDTH_PERCENT: f64 = 0.6;
/// Leaves space for a bar of the minimum width at the end of the axis.
const AXIS_WIDTH_PERCENT: f64 = 100.0 - MIN_BAR_WIDTH_PERCENT;
/// Prevents division by zero.
const MIN_AXIS_SECONDS: f64 = 0.001;

/// The time range from the creation of the first run to the end of the last.
struct TimeAxis {
    start: Timestamp,
    duration_seconds: f64,
}

impl TimeAxis {
    fn new(rows: &[TimelineRow], now: Timestamp) -> Self {
        let start = rows.iter().map(|row| row.run.created_at).min().unwrap_or(now);
        let end = rows.iter().map(|row| row.run.ended_at.unwrap_or(now)).max().unwrap_or(now);
        let duration_seconds = end.duration_since(start).as_secs_f64().max(MIN_AXIS_SECONDS);
        Self { start, duration_seconds }
    }

    /// Returns the horizontal position of `timestamp`, as a percentage of the chart's width.
    fn get_position_percent(&self, timestamp: Timestamp) -> f64 {
        let fraction = timestamp.duration_since(self.start).as_secs_f64() / self.duration_seconds;
        fraction.clamp(0.0, 1.0) * AXIS_WIDTH_PERCENT
    }
}

/// Renders `timeline` and highlights the run `current_id`. `page_index` is the zero-based page of
/// that run's children.
pub(super) fn render_timeline(
    timeline: &Timeline,
    current_id: RunId,
    page_index: u32,
    now: Timestamp,
) -> Html {
    let axis = TimeAxis::new(&timeline.rows, now);
    html! {
        div.table-container {
            table.timeline {
                thead {
                    tr {
                        th scope="col" { "Run" }
                        th scope="col" { "Status" }
                        th scope="col" {
                            span.axis {
                                span { "0" }
                                span { (format_duration(axis.duration_seconds / 2.0)) }
                                span { (format_duration(axis.duration_seconds)) }
                            }
                        }
                        th.number scope="col" { "Duration" }
                    }
                }
                tbody {
                    @for row in &timeline.rows {
                        tr aria-current=[(row.run.id == current_id).then_some("true")] {
                            th scope="row" { (render_tree_node(row)) }
                            td { (render_status(&row.run)) }
                            td.phase-bars { (render_phase_bars(row, &axis)) }
                            td.number { (format_run_duration(&row.run, now)) }
                        }
                    }
                }
            }
        }
        p.actions {
            span.legend {
                @for (_, phase_name) in PHASE_NAMES { span { i.(phase_name) {} (phase_name) } }
            }
            @if timeline.page_count > 1 { (render_pagination(current_id, page_index, timeline.page_count)) }
        }
    }
}

fn render_tree_node(row: &TimelineRow) -> Html {
    let run = &row.run;
    let (child_count, shown_child_count) = row.child_counts;
    html! {
        span.tree-node {
            // Each `i` element is one indentation guide.
            @for _ in 0..row.depth { i {} }
            (render_run_link(run.id, &run.activity))
            @if let Some(label) = get_child_kind_label(run) { small { (label) } }
            @if row.is_reused { small.reused { "reused" } }
            @if run.attempt > 1 { small { "attempt " (run.attempt) } }
            @if row.worker_loss_count > 0 { small.error { "worker lost" } }
            @if shown_child_count < child_count {
                small {
                    (format_number(shown_child_count)) " of "
                    (format_number(child_count)) " children"
                }
            }
        }
    }
}

/// Returns how `run` is related to its parent, or `None` if it has no parent.
fn get_child_kind_label(run: &Run) -> Option<&'static str> {
    let child_kind = run.link?;
    if run.retry_of.is_some() {
        return Some("retry");
    }
    Some(match (child_kind, run.when) {
        (ChildKind::Start, _) => "start",
        (ChildKind::Call, _) => "call",
        (_, Some(When::Failure)) => "on failure",
        (_, Some(When::Always)) => "always",
        _ => "on success",
    })
}

fn render_phase_bars(row: &TimelineRow, axis: &TimeAxis) -> Html {
    let descriptions: Vec<_> = row
        .intervals
        .iter()
        .map(|&(phase, start, end)| {
            format!("{} {}", get_phase_name(phase), format_interval(start, end))
        })
        .collect();
    html! {
        svg width="100%" height="14" role="img" aria-label=(descriptions.join(", ")) {
            @for (&(phase, start, end), description) in row.intervals.iter().zip(&descriptions) {
                @let start_percent = axis.get_position_percent(start);
                @let end_percent = axis.get_position_percent(end);
                @let width_percent = (end_percent - start_percent).max(MIN_BAR_WIDTH_PERCENT);
                rect.(get_phase_name(phase))
                    x=(format!("{start_percent:.2}%"))
                    width=(format!("{width_percent:.2}%"))
                    height="14" {
                    title { (description) }
                }
            }
        }
    }
}

fn get_phase_name(phase: Phase) -> &'static str {
    let entry = PHASE_NAMES.iter().find(|(candidate, _)| *candidate == phase);
    entry.map_or("", |(_, name)| name)
}

fn render_pagination(id: RunId, page_index: u32, page_count: u32) -> Html {
    let last_index = page_count - 1;
    let page_index = page_index.min(last_index);
    let build_page_url = |index: u32| format!("{}?page={}", build_run_url(id), index + 1);
    html! {
        span.hint {
            "Children, page " (format_number(page_index + 1)) " of " (format_number(page_count))
        }
        @if page_index > 0 { a href=(build_page_url(page_index - 1)) { "Previous" } }
        @if page_index < last_index {
            a href=(build_page_url(page_index + 1)) { "Next" }
            a href=(build_page_url(last_index)) { "Last" }
        }
    }
}
