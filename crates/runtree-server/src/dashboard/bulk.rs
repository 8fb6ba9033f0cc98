//! The pages that confirm and execute a cancellation or a retry, of one run or of all that match a
//! filter. The confirmation form carries the ids of the selected runs, so only those are affected.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use jiff::Timestamp;
use maud::{Html, html};
use runtree::bulk::{
    BulkAction, BulkOperation, BulkOutcome, BulkSelection, execute_bulk_operation,
    select_matching_runs, select_single_run,
};
use runtree::{ChildKind, RetryMode, Run, RunId, Status};

use super::{
    components::{render_run_table, render_sentence},
    error::PageResult,
    form::FormFields,
    format::{format_count, format_number, join_with_spaces},
    layout::{Section, redirect_to, render_page, set_form_status},
    run_list::parse_filter,
    urls::build_run_url,
};
use crate::{response::ApiError, state::StateExtractor};

/// The number of selected runs, or of errors, that a page lists.
const MAX_PREVIEW_ROW_COUNT: usize = 20;

/// The form field with the space-separated ids of the selected runs.
const RUN_IDS_FIELD: &str = "runs";
/// The form field with the mode of a retry. It is absent for the default.
const MODE_FIELD: &str = "mode";
/// The form field with the query string that selects the next page, including its leading `?`.
const NEXT_QUERY_FIELD: &str = "further";

fn parse_action(action_name: &str) -> Result<BulkAction, ApiError> {
    match action_name {
        "cancel" => Ok(BulkAction::Cancel),
        "retry" => Ok(BulkAction::Retry),
        _ => Err(ApiError::PATH_NOT_FOUND),
    }
}

fn get_action_path(action: BulkAction) -> &'static str {
    match action {
        BulkAction::Cancel => "/confirm/cancel",
        BulkAction::Retry => "/confirm/retry",
    }
}

/// The data of a confirmation page.
struct Confirmation {
    action: BulkAction,
    selection: BulkSelection,
    /// The query string that selects the next page of matching runs, if there may be one.
    next_query: Option<String>,
    back_url: String,
}

/// Selects the run in the query parameter `run`, or else the runs that match the list's filter.
pub(super) async fn show_confirmation(
    State(state): StateExtractor,
    Path(action_name): Path<String>,
    fields: FormFields,
) -> PageResult {
    let client = &state.client;
    let action = parse_action(&action_name)?;
    let run_id = fields.parse::<RunId>("run")?;
    let selection = match run_id {
        Some(id) => select_single_run(client, action, id).await?,
        None => select_matching_runs(client, action, &parse_filter(client, &fields)?).await?,
    };
    let back_url = match run_id {
        Some(id) => build_run_url(id),
        None => fields.without_field("cursor").to_url("/runs"),
    };
    let next_query = selection
        .next_cursor
        .map(|cursor| fields.with_field("cursor", &cursor.to_string()).to_url(""));
    let confirmation = Confirmation { action, selection, next_query, back_url };
    let content = if confirmation.selection.runs.is_empty() {
        confirmation.render_empty_selection()
    } else {
        confirmation.render_selection(client.now())
    };
    Ok(render_page(&state, Section::Runs, &confirmation.format_title(), content))
}

impl Confirmation {
    fn format_title(&self) -> String {
        let run_count = format_count(self.selection.runs.len(), "run");
        match self.action {
            BulkAction::Cancel => format!("Cancel {run_count}"),
            BulkAction::Retry => format!("Retry {run_count}"),
        }
    }

    fn render_empty_selection(&self) -> Html {
        let (heading, explanation) = match self.action {
            BulkAction::Cancel => {
                ("Nothing to cancel", "Only a run that has not ended can be cancelled.")
            }
            BulkAction::Retry => (
                "Nothing to retry",
                "Only a run that has ended can be retried, and a bulk retry retries it only once.",
            ),
        };
        html! {
            h1 { (heading) @if self.next_query.is_some() { " so far" } }
            p { (explanation) }
            p.actions {
                @if let Some(next_query) = &self.next_query {
                    a.button href={ (get_action_path(self.action)) (next_query) } data-auto-follow {
                        "Continue searching"
                    }
                }
                a href=(self.back_url) { "Back" }
            }
        }
    }

    fn render_selection(&self, now: Timestamp) -> Html {
        let runs = &self.selection.runs;
        let (listed_runs, unlisted_runs) = runs.split_at(runs.len().min(MAX_PREVIEW_ROW_COUNT));
        html! {
            h1 { (self.format_title()) "?" }
            (render_counts_by_activity(runs))
            @match self.action {
                BulkAction::Cancel => (render_cancel_effects(&self.selection)),
                BulkAction::Retry => (render_retry_effects(&self.selection)),
            }
            @if self.next_query.is_some() {
                p.notice { "Older runs may match too. You can continue with those afterwards." }
            }
            (self.render_form())
            (render_run_table(listed_runs, now))
            @if !unlisted_runs.is_empty() {
                p.hint { "And " (format_number(unlisted_runs.len())) " more." }
            }
        }
    }

    fn render_form(&self) -> Html {
        let runs = &self.selection.runs;
        let run_ids = join_with_spaces(runs.iter().map(|run| run.id));
        html! {
            form.actions method="post" action=(get_action_path(self.action)) {
                input type="hidden" name=(RUN_IDS_FIELD) value=(run_ids);
                @if let Some(next_query) = &self.next_query {
                    input type="hidden" name=(NEXT_QUERY_FIELD) value=(next_query);
                }
                button.primary { (self.format_title()) }
                @if self.action == BulkAction::Retry {
                    button name=(MODE_FIELD) value=(RetryMode::FromStart) { "Retry from the start" }
                }
                a href=(self.back_url) { "Back" }
            }
        }
    }
}

fn render_counts_by_activity(runs: &[Run]) -> Html {
    let mut counts_by_activity = BTreeMap::<&str, usize>::new();
    for run in runs {
        *counts_by_activity.entry(&run.activity).or_default() += 1;
    }
    html! {
        p {
            @for (index, (activity, count)) in counts_by_activity.into_iter().enumerate() {
                @if index > 0 { ", " }
                (format_number(count)) " of " code { (activity) }
            }
            "."
        }
    }
}

fn render_cancel_effects(selection: &BulkSelection) -> Html {
    let runs = &selection.runs;
    html! {
        ul {
            li { (get_subject(runs)) " is cancelled, with the children that it started or called." }
            li {
                "Its children that are queued on failure or always will then run. "
                "Those queued on success are skipped."
            }
            @if has_called_run(runs) {
                li { "A parent that called a cancelled run gets an error." }
            }
            @if selection.excluded_count > 0 {
                li {
                    "Excluded: " (format_count(selection.excluded_count, "queued run"))
                    ", to which these conditions apply."
                }
            }
        }
    }
}

fn render_retry_effects(selection: &BulkSelection) -> Html {
    let runs = &selection.runs;
    let succeeded_count = runs.iter().filter(|run| run.status == Status::Succeeded).count();
    html! {
        ul {
            li {
                (get_subject(runs)) " continues as a new run with the same input. "
                "Whatever succeeded is reused: children, steps and flow items."
            }
            li { "A retry from the start reuses nothing, so work that succeeded is repeated." }
            @if runs.iter().any(|run| run.retried_as.is_some()) {
                li { strong { "The run has already been retried." } " It gets no second retry." }
            }
            @if succeeded_count > 0 {
                li {
                    (format_count(succeeded_count, "run")) " succeeded. The code of such a run "
                    "executes again only in a retry from the start. Otherwise its failed items "
                    "and descendants are retried."
                }
            }
            @if has_called_run(runs) {
                li {
                    "A parent that called a retried run does not run again or get the new result."
                }
            }
            @if selection.excluded_count > 0 {
                li {
                    "Excluded: " (format_count(selection.excluded_count, "run"))
                    ", either already retried or covered by the retry of a matching ancestor."
                }
            }
        }
    }
}

/// Returns the subject of a sentence that describes each of `runs`.
fn get_subject(runs: &[Run]) -> &'static str {
    if runs.len() == 1 { "The run" } else { "Each run" }
}

fn has_called_run(runs: &[Run]) -> bool {
    runs.iter().any(|run| run.link == Some(ChildKind::Call))
}

/// Executes a submitted confirmation form. Submitting it twice retries no run twice.
pub(super) async fn execute_action(
    State(state): StateExtractor,
    Path(action_name): Path<String>,
    fields: FormFields,
) -> PageResult {
    let action = parse_action(&action_name)?;
    let run_id_list = fields.get_or_empty(RUN_IDS_FIELD);
    let run_ids: Vec<RunId> =
        run_id_list.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    let operation = match action {
        BulkAction::Cancel => BulkOperation::Cancel,
        BulkAction::Retry => BulkOperation::Retry(fields.parse(MODE_FIELD)?),
    };
    let outcome = execute_bulk_operation(&state.client, operation, run_ids).await?;
    let next_query = fields.get(NEXT_QUERY_FIELD);
    // The result for a single run needs no summary page.
    if next_query.is_none() {
        match (outcome.run_ids.as_slice(), outcome.errors.as_slice()) {
            ([id], []) => return Ok(redirect_to(&build_run_url(*id))),
            ([], [error]) if outcome.mode_required_ids.is_empty() => {
                return Err(error.clone().into());
            }
            _ => {}
        }
    }
    let run_count = format_count(outcome.run_ids.len(), "run");
    let title = match action {
        BulkAction::Cancel => format!("Cancelled {run_count}"),
        BulkAction::Retry => format!("Retried {run_count}"),
    };
    let content = html! {
        h1 { (title) }
        (render_errors(&outcome))
        @if !outcome.mode_required_ids.is_empty() {
            (render_mode_form(&outcome.mode_required_ids, next_query))
        }
        p.actions {
            // The `?` ensures that the submitted value cannot change the link's path.
            @if let Some(next_query) = next_query.filter(|query| query.starts_with('?')) {
                a.button.primary href={ (get_action_path(action)) (next_query) } {
                    "Continue with older runs"
                }
            }
            a href="/runs" { "Go to the run list" }
        }
    };
    let page = render_page(&state, Section::Runs, &title, content);
    Ok(set_form_status(page, outcome.errors.first().filter(|_| outcome.run_ids.is_empty())))
}

fn render_errors(outcome: &BulkOutcome) -> Html {
    let errors = &outcome.errors;
    let (listed_errors, unlisted_errors) = errors.split_at(errors.len().min(MAX_PREVIEW_ROW_COUNT));
    html! {
        @if !errors.is_empty() {
            div.notice.danger role="alert" {
                strong { "The operation failed for " (format_count(errors.len(), "run")) "." }
                ul {
                    @for error in listed_errors { li { (render_sentence(&error.to_string())) } }
                    @if !unlisted_errors.is_empty() {
                        li { "And " (format_number(unlisted_errors.len())) " more." }
                    }
                }
            }
        }
    }
}

/// Renders the form that retries `run_ids`, whose default retry was refused, with a mode.
fn render_mode_form(run_ids: &[RunId], next_query: Option<&str>) -> Html {
    html! {
        h2 { "Choose how to retry " (format_count(run_ids.len(), "run")) }
        form.choices method="post" action=(get_action_path(BulkAction::Retry)) {
            input type="hidden" name=(RUN_IDS_FIELD) value=(join_with_spaces(run_ids));
            @if let Some(next_query) = next_query {
                input type="hidden" name=(NEXT_QUERY_FIELD) value=(next_query);
            }
            button name=(MODE_FIELD) value=(RetryMode::KeepResults) { "Keep the results" }
            span { "Reuses whatever succeeded. Choose this if those effects are still in place." }
            button name=(MODE_FIELD) value=(RetryMode::FromStart) { "Retry from the start" }
            span { "Executes everything again. Choose this if those effects were undone." }
        }
    }
}
