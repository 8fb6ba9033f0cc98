//! HTML fragments that several pages use. The templates escape all text.

use jiff::Timestamp;
use maud::{Html, html};
use runtree::{PendingReason, Problem, Progress, Run, RunId, Status};

use super::{
    format::{format_duration, format_number, format_run_duration, truncate_text},
    urls::build_run_url,
};

/// The maximum length of a payload, key or error message in a table cell.
pub(super) const MAX_CELL_TEXT_BYTES: usize = 160;
/// The length of a run id, which is a hyphenated UUID.
const RUN_ID_BYTES: usize = 36;

/// A table column, with its heading.
#[derive(Clone, Copy)]
pub(super) enum Column<'a> {
    Text(&'a str),
    /// Aligned to the right.
    Number(&'a str),
}

/// Renders a table that scrolls horizontally on a narrow screen.
pub(super) fn render_table(columns: &[Column], rows: Html) -> Html {
    html! {
        div.table-container {
            table {
                thead {
                    tr {
                        @for column in columns {
                            @match column {
                                Column::Text(heading) => th scope="col" { (heading) },
                                Column::Number(heading) => th.number scope="col" { (heading) },
                            }
                        }
                    }
                }
                tbody { (rows) }
            }
        }
    }
}

pub(super) fn render_run_table(runs: &[Run], now: Timestamp) -> Html {
    let columns = [
        Column::Text("Activity"),
        Column::Text("Status"),
        Column::Text("Details"),
        Column::Text("Created"),
        Column::Number("Duration"),
    ];
    let rows = html! {
        @for run in runs {
            tr {
                th scope="row" { (render_run_link(run.id, &run.activity)) }
                td { (render_status(run)) }
                td.truncate { (render_run_summary(run)) }
                td { (render_relative_time(run.created_at, now)) }
                td.number { (format_run_duration(run, now)) }
            }
        }
    };
    render_table(&columns, rows)
}

/// Renders the signals that `run` waits for, and the first of these that it has: error, progress,
/// key, input.
fn render_run_summary(run: &Run) -> Html {
    let signal_names = run.waiting_for.as_ref().map_or(&[][..], |waits| &waits.signals);
    html! {
        @if !signal_names.is_empty() {
            span.muted { "awaits " }
            code { (truncate_text(&signal_names.join(", "), MAX_CELL_TEXT_BYTES)) } " "
        }
        @if let Some(error) = &run.error {
            span.error { (truncate_text(&error.message, MAX_CELL_TEXT_BYTES)) }
        } @else if let Some(progress) = run.progress {
            (render_progress(progress))
        } @else if let Some(key) = &run.key {
            span.muted { "key " }
            (truncate_text(key, MAX_CELL_TEXT_BYTES))
        } @else if run.input.as_str() != "null" {
            code { (truncate_text(run.input.as_str(), MAX_CELL_TEXT_BYTES)) }
        }
    }
}

/// Renders the dash that stands for zero in a table.
pub(super) fn render_dash() -> Html {
    html! { span.muted { "–" } }
}

/// Renders a table cell in which `count` links to `url`, unless it is zero.
pub(super) fn render_count_cell(count: u64, url: &str) -> Html {
    html! {
        td.number {
            @if count == 0 {
                (render_dash())
            } @else {
                a href=(url) { (format_number(count)) }
            }
        }
    }
}

/// Renders how long before `now` the `timestamp` is, with the absolute time as a tooltip.
pub(super) fn render_relative_time(timestamp: Timestamp, now: Timestamp) -> Html {
    let age_seconds = now.duration_since(timestamp).as_secs();
    html! {
        time datetime=(timestamp) title=(timestamp.strftime("%F %T UTC")) {
            @match age_seconds {
                ..2 => "just now",
                2..10 => { (age_seconds) " s ago" },
                _ => { (format_duration(age_seconds as f64)) " ago" },
            }
        }
    }
}

pub(super) fn render_status(run: &Run) -> Html {
    let status_name = if run.suspended {
        "suspended".into()
    } else if run.awaits == Some(PendingReason::ReplayMismatch) {
        "blocked".into()
    } else if run.waiting && run.status == Status::Running {
        "waiting".into()
    } else {
        run.status.to_string()
    };
    html! { span.status.(status_name) { (status_name) } }
}

pub(super) fn render_progress(progress: Progress) -> Html {
    let failed_count = progress.failed.unwrap_or(0);
    let ended_count = progress.done.saturating_add(failed_count);
    html! {
        span.progress {
            progress value=(ended_count) max=(progress.total.max(1)) aria-hidden="true" {}
            span {
                (format_number(progress.done)) " of " (format_number(progress.total))
                @if failed_count > 0 {
                    ", " span.error { (format_number(failed_count)) " failed" }
                }
            }
        }
    }
}

pub(super) fn render_run_link(id: RunId, label: &str) -> Html {
    html! { a href=(build_run_url(id)) { (label) } }
}

/// Renders `text` with each run id in it as a link.
pub(super) fn render_with_run_links(text: &str) -> Html {
    let is_separator = |character: char| !character.is_ascii_hexdigit() && character != '-';
    html! {
        @for segment in text.split_inclusive(is_separator) {
            @if let Some((prefix, suffix)) = segment.split_at_checked(RUN_ID_BYTES)
                && let Ok(id) = prefix.parse()
            {
                (render_run_link(id, prefix)) (suffix)
            } @else {
                (segment)
            }
        }
    }
}

/// Renders a message from runtree, with run ids as links and text between backticks as code.
pub(super) fn render_message(message: &str) -> Html {
    let has_balanced_backticks = message.matches('`').count().is_multiple_of(2);
    if !has_balanced_backticks {
        return render_with_run_links(message);
    }
    html! {
        @for (index, segment) in message.split('`').enumerate() {
            @if index.is_multiple_of(2) {
                (render_with_run_links(segment))
            } @else {
                code { (segment) }
            }
        }
    }
}

/// Like [`render_message`], but capitalizes the first letter and ends with a period.
pub(super) fn render_sentence(message: &str) -> Html {
    let (first_character, remainder) = message.split_at(message.ceil_char_boundary(1));
    let first_character = first_character.to_uppercase();
    render_message(&format!("{first_character}{}.", remainder.trim_end_matches('.')))
}

/// Renders `error` as an alert, or nothing if it is `None`.
pub(super) fn render_error_alert(error: Option<&Problem>) -> Html {
    html! {
        @if let Some(error) = error {
            p.notice.danger role="alert" { (render_sentence(&error.to_string())) }
        }
    }
}

/// Renders an `option` of a `select`, which is selected if `value` equals `selected_value`.
pub(super) fn render_option(value: &str, label: &str, selected_value: &str) -> Html {
    html! { option value=(value) selected[value == selected_value] { (label) } }
}
