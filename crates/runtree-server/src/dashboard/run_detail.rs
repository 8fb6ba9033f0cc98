//! The page of one run: its block reason, waits, error, run tree, input, output, log and metadata.

use std::fmt::Display;

use axum::extract::{Path, State};
use jiff::Timestamp;
use maud::{Html, html};
use runtree::{
    Client, Code, Failure, Filter, Json, LogLine, PendingReason, Problem, Run, RunId, Status,
    inspect::Timeline,
};

use super::{
    components::{
        render_error_alert, render_message, render_progress, render_run_link, render_run_table,
        render_status, render_with_run_links,
    },
    error::PageResult,
    form::FormFields,
    format::{format_count, pretty_print_json},
    layout::{Section, redirect_to, render_page, set_form_status},
    mismatch::{DECISION_FIELD, render_mismatch},
    timeline::render_timeline,
    urls::{build_run_url, build_url},
    waits::{SENT_PARAMETER, read_awaited_runs, render_signal_form, render_waits, submit_signal},
};
use crate::{
    response::create_json_response,
    state::{ServerState, StateExtractor},
};

/// The number of log lines that are shown unless the query parameter `log` is set.
const MAX_LOG_LINE_COUNT: usize = 200;
/// An input or output is truncated to this size, and links to the full JSON.
const MAX_PAYLOAD_BYTES: usize = 20_000;
/// The number of recent failures that are read for a run tree that the timeline shows only in part.
const MAX_FAILURE_COUNT: usize = 5;

pub(super) async fn show_run(
    State(state): StateExtractor,
    Path(id): Path<String>,
    fields: FormFields,
) -> PageResult {
    render_run_page(&state, id.parse()?, &fields, None).await
}

pub(super) async fn get_run_json(
    State(state): StateExtractor,
    Path(id): Path<String>,
) -> PageResult {
    Ok(create_json_response(&state.client.show::<Json>(id.parse()?).await?))
}

pub(super) async fn complete_run(
    State(state): StateExtractor,
    Path(id): Path<String>,
    fields: FormFields,
) -> PageResult {
    let id: RunId = id.parse()?;
    match submit_completion(&state.client, id, &fields).await {
        Ok(_) => Ok(redirect_to(&build_run_url(id))),
        Err(error) => render_run_page(&state, id, &fields, Some(&error)).await,
    }
}

pub(super) async fn send_signal(
    State(state): StateExtractor,
    Path(id): Path<String>,
    fields: FormFields,
) -> PageResult {
    let id: RunId = id.parse()?;
    match submit_signal(&state.client, id, &fields).await {
        Ok(recipient_id) => {
            Ok(redirect_to(&build_url(&build_run_url(recipient_id), &[(SENT_PARAMETER, "yes")])))
        }
        Err(error) => render_run_page(&state, id, &fields, Some(&error)).await,
    }
}

pub(super) async fn resume_run(
    State(state): StateExtractor,
    Path(id): Path<String>,
    fields: FormFields,
) -> PageResult {
    let id: RunId = id.parse()?;
    match state.client.resume(id, fields.parse(DECISION_FIELD)?).await {
        Ok(_) => Ok(redirect_to(&build_run_url(id))),
        Err(error) => render_run_page(&state, id, &fields, Some(&error)).await,
    }
}

async fn submit_completion(
    client: &Client,
    id: RunId,
    fields: &FormFields,
) -> Result<Run, Problem> {
    let result = if fields.get("as") == Some("failed") {
        let Some(reason) = fields.get("reason") else {
            return Err(Code::InvalidInput.with_message("the failure reason is required"));
        };
        Err(reason.to_owned())
    } else {
        Ok(fields.parse_json("output")?)
    };
    client.complete(id, result).await
}

async fn render_run_page(
    state: &ServerState,
    id: RunId,
    fields: &FormFields,
    form_error: Option<&Problem>,
) -> PageResult {
    let client = &state.client;
    let page_index = fields.parse::<u32>("page")?.unwrap_or(1).saturating_sub(1);
    let (run, timeline, block_reason, log_lines) = tokio::try_join!(
        client.show(id),
        client.inspect().get_timeline(id, page_index),
        client.inspect().get_block_reason(id),
        client.logs(id)
    )?;
    let other_failures = find_other_failures(client, &run, &timeline).await?;
    let awaited_runs = read_awaited_runs(client, &run).await?;
    let has_tree_ended = timeline.rows.iter().all(|row| row.run.status.is_final());
    let now = client.now();
    let content = html! {
        div #live data-no-refresh[has_tree_ended] {
            (render_title(&run, client.settings().jaeger_url.as_deref()))
            @if let Some(block_reason) = &block_reason {
                p.block-reason {
                    (render_message(&block_reason.message))
                    @if let Some(blocking_run_id) = block_reason.related_run_id {
                        " " (render_run_link(blocking_run_id, "Go to that run"))
                    }
                }
            }
            (render_waits(&run, &awaited_runs, now))
            @if let Some(failure) = &run.error {
                @if run.awaits == Some(PendingReason::ReplayMismatch) {
                    (render_mismatch(id, &failure.message))
                } @else {
                    (render_failure(&run, failure, &timeline))
                }
            }
            @if let Some(progress) = run.progress { p { (render_progress(progress)) } }
            (render_timeline(&timeline, id, page_index, now))
            (render_other_failures(&other_failures, run.root, now))
        }
        (render_error_alert(form_error))
        @if fields.has_value(SENT_PARAMETER) { p.notice role="status" { "The signal was sent." } }
        div #live-form {
            @if run.awaits == Some(PendingReason::Completion) { (render_completion_forms(id, fields)) }
            (render_signal_form(&run, fields))
        }
        div #live-details {
            div.columns {
                section { h2 { "Input" } (render_payload(id, &run.input)) }
                @if run.status == Status::Succeeded {
                    section { h2 { "Output" } (render_payload(id, &run.output)) }
                }
            }
            @if !log_lines.is_empty() {
                @let max_line_count =
                    if fields.has_value("log") { usize::MAX } else { MAX_LOG_LINE_COUNT };
                h2 { "Log" }
                (render_log(id, &log_lines, max_line_count))
            }
            h2 { "Details" }
            (render_metadata(&run))
        }
    };
    Ok(set_form_status(render_page(state, Section::Runs, &run.activity, content), form_error))
}

fn render_title(run: &Run, jaeger_url: Option<&str>) -> Html {
    let (action_path, action_label) = if run.status.is_final() {
        ("/confirm/retry", "Retry…")
    } else {
        ("/confirm/cancel", "Cancel…")
    };
    let action_url = build_url(action_path, &[("run", &run.id.to_string())]);
    html! {
        div.title {
            h1 { (run.activity) }
            (render_status(run))
            span.actions {
                @if let Some(jaeger_url) = jaeger_url {
                    @let base_url = jaeger_url.trim_end_matches('/');
                    a.button href={ (base_url) "/trace/" (run.trace_id) } rel="noreferrer" {
                        "Trace in Jaeger"
                    }
                }
                a.button href=(action_url) { (action_label) }
            }
        }
    }
}

fn render_failure(run: &Run, failure: &Failure, timeline: &Timeline) -> Html {
    html! {
        div.notice.danger {
            strong {
                @if run.status != Status::Failed { "An earlier attempt failed: " }
                (failure.kind.to_string().replace('_', " "))
            }
            pre { (render_with_run_links(&failure.message)) }
            @if let Some(root_cause) = find_root_cause(run, failure, timeline) {
                @let label = format!("Go to the root cause, in {}", root_cause.activity);
                (render_run_link(root_cause.id, &label))
            }
        }
    }
}

/// Returns the deepest failed run on `timeline`, if `run` has failed and the message of its
/// `failure` contains the id of that other run.
fn find_root_cause<'a>(run: &Run, failure: &Failure, timeline: &'a Timeline) -> Option<&'a Run> {
    if run.status != Status::Failed {
        return None;
    }
    let failed_rows = timeline.rows.iter().filter(|row| row.run.status == Status::Failed);
    let candidate = &failed_rows.max_by_key(|row| row.depth)?.run;
    let is_root_cause =
        candidate.id != run.id && failure.message.contains(&candidate.id.to_string());
    is_root_cause.then_some(candidate)
}

/// Recent failed runs of a run tree that are not on its timeline.
#[derive(Default)]
struct OtherFailures {
    runs: Vec<Run>,
    /// Whether the run tree may have older failures too.
    has_more: bool,
}

async fn find_other_failures(
    client: &Client,
    run: &Run,
    timeline: &Timeline,
) -> Result<OtherFailures, Problem> {
    let starts_at_root = timeline.rows[0].run.id == run.root;
    let shows_all_children = timeline.rows.iter().all(|row| {
        let (child_count, shown_child_count) = row.child_counts;
        child_count == shown_child_count
    });
    if starts_at_root && shows_all_children {
        return Ok(OtherFailures::default());
    }
    let mut filter = Filter::default();
    filter.status = Some(Status::Failed);
    filter.root = Some(run.root);
    filter.omit_large_payloads = true;
    let mut page = client.inspect().search_runs(filter, MAX_FAILURE_COUNT).await?;
    page.runs.retain(|failed_run| timeline.rows.iter().all(|row| row.run.id != failed_run.id));
    Ok(OtherFailures { runs: page.runs, has_more: page.next_cursor.is_some() })
}

fn render_other_failures(failures: &OtherFailures, root_id: RunId, now: Timestamp) -> Html {
    html! {
        @if !failures.runs.is_empty() {
            h2 { "Other failures in this run tree" }
            (render_run_table(&failures.runs, now))
        }
        @if failures.has_more {
            @let url =
                build_url("/runs", &[("family", &root_id.to_string()), ("status", "failed")]);
            p { a href=(url) { "Search for all failures in this run tree" } }
        }
    }
}

fn render_payload(id: RunId, payload: &Json) -> Html {
    let text = pretty_print_json(payload, MAX_PAYLOAD_BYTES);
    let is_truncated = text.len() > MAX_PAYLOAD_BYTES;
    html! {
        pre.panel tabindex="0" { (text) }
        @if is_truncated { a href={ (build_run_url(id)) "/json" } { "Show the full JSON" } }
    }
}

/// Renders the last `max_line_count` of `log_lines`, grouped by attempt if there was a retry.
fn render_log(id: RunId, log_lines: &[LogLine], max_line_count: usize) -> Html {
    let hidden_count = log_lines.len().saturating_sub(max_line_count);
    let has_retries = log_lines.iter().any(|line| line.attempt > 1);
    let lines_by_attempt =
        log_lines[hidden_count..].chunk_by(|line, next_line| line.attempt == next_line.attempt);
    html! {
        @if hidden_count > 0 {
            p {
                a href={ (build_run_url(id)) "?log=all" } {
                    "Show " (format_count(hidden_count, "earlier line"))
                }
            }
        }
        pre.panel.log {
            @for attempt_lines in lines_by_attempt {
                @if has_retries { strong { "Attempt " (attempt_lines[0].attempt) } "\n" }
                @for line in attempt_lines {
                    time datetime=(line.recorded_at) { (line.recorded_at.strftime("%T%.3f")) }
                    " " (line.text) "\n"
                }
            }
        }
    }
}

/// Renders the two forms that end a manual run: one with an output, and one with a failure.
fn render_completion_forms(id: RunId, fields: &FormFields) -> Html {
    let action_url = format!("{}/complete", build_run_url(id));
    html! {
        div.columns {
            form.stack method="post" action=(action_url) {
                label {
                    "Output, as JSON"
                    input name="output" value=(fields.get_or_empty("output")) placeholder="null";
                }
                button.primary { "Complete the run" }
            }
            form.stack method="post" action=(action_url) {
                input type="hidden" name="as" value="failed";
                label {
                    "Failure reason"
                    input name="reason" value=(fields.get_or_empty("reason")) required;
                }
                button { "Fail the run" }
            }
        }
    }
}

fn render_metadata(run: &Run) -> Html {
    let render_text = |text: &str| html! { (text) };
    let render_code = |value: &dyn Display| html! { code { (value.to_string()) } };
    let render_time = |timestamp: Timestamp| html! { (timestamp.strftime("%F %T%.3f UTC")) };
    let render_id_link = |id: RunId| render_run_link(id, &id.to_string());
    let entries = [
        ("Id", Some(render_code(&run.id))),
        ("Key", run.key.as_deref().map(render_text)),
        ("Attempts", Some(html! { (run.attempt) })),
        ("Worker", run.worker.as_deref().map(render_text)),
        ("Scope", run.scope.as_deref().map(render_text)),
        ("Trigger", run.trigger.as_deref().map(render_text)),
        ("Scheduled for", run.scheduled_at.map(render_time)),
        ("Parent", run.parent.map(render_id_link)),
        ("Retry of", run.retry_of.map(render_id_link)),
        ("Retried as", run.retried_as.map(render_id_link)),
        ("Options", run.options.as_ref().map(|options| render_code(options))),
        ("Created", Some(render_time(run.created_at))),
        ("Started", run.started_at.map(render_time)),
        ("Ended", run.ended_at.map(render_time)),
        ("Trace", Some(render_code(&run.trace_id))),
    ];
    html! {
        dl {
            @for (label, value) in entries {
                @if let Some(value) = value { div { dt { (label) } dd { (value) } } }
            }
        }
    }
}
