//! The page that lists runs. The filter and the cursor are both in its URL.

use std::collections::BTreeSet;

use axum::extract::State;
use jiff::{SignedDuration, civil::DateTime, tz::Offset};
use maud::{Html, html};
use runtree::{Client, Code, Filter, Problem, RunId, Status, inspect::Page};

use super::{
    components::{render_option, render_run_link, render_run_table},
    error::PageResult,
    form::FormFields,
    layout::{Section, redirect_to, render_page},
    urls::build_run_url,
};
use crate::state::StateExtractor;

const PAGE_SIZE: usize = 50;

/// The query parameter that selects one run tree by the id of its root.
const ROOT_ID_PARAMETER: &str = "family";
/// The query parameter with a run id or an idempotency key.
const SEARCH_PARAMETER: &str = "find";

/// The values and labels of the options for `since`, which is the maximum age of a run.
const MAX_AGE_OPTIONS: [(&str, &str); 5] = [
    ("", "Any time"),
    ("15m", "Last 15 minutes"),
    ("1h", "Last hour"),
    ("24h", "Last 24 hours"),
    ("7d", "Last 7 days"),
];

pub(super) fn parse_filter(client: &Client, fields: &FormFields) -> Result<Filter, Problem> {
    let mut filter = Filter::default();
    filter.omit_large_payloads = true;
    filter.status = fields.parse("status")?;
    filter.root = fields.parse(ROOT_ID_PARAMETER)?;
    filter.activity = fields.get("activity").map(str::to_owned);
    filter.key = fields.get(SEARCH_PARAMETER).map(str::to_owned);
    if let Some(max_age) = fields.get("since") {
        // An age that overflows the timestamp range sets no lower bound.
        let max_age = SignedDuration::try_from(runtree::parse_duration(max_age)?).ok();
        filter.since = max_age.and_then(|max_age| client.now().checked_sub(max_age).ok());
    }
    if let Some(until) = fields.parse::<DateTime>("until")? {
        let timestamp = Offset::UTC
            .to_timestamp(until)
            .map_err(|error| Code::InvalidInput.with_message(format!("until: {error}")))?;
        filter.until = Some(timestamp);
    }
    filter.cursor = fields.parse("cursor")?;
    Ok(filter)
}

pub(super) async fn show_runs(State(state): StateExtractor, fields: FormFields) -> PageResult {
    let client = &state.client;
    // A key can have the form of a run id, so redirect only if that run exists.
    if let Ok(Some(id)) = fields.parse::<RunId>(SEARCH_PARAMETER)
        && client.show(id).await.is_ok()
    {
        return Ok(redirect_to(&build_run_url(id)));
    }
    let filter = parse_filter(client, &fields)?;
    let (page, activity_stats) = tokio::try_join!(
        client.inspect().search_runs(filter.clone(), PAGE_SIZE),
        client.inspect().get_activity_stats()
    )?;
    let activity_names = activity_stats.keys().map(String::as_str).collect();
    // A search that stopped at its time limit is not refreshed automatically.
    let is_search_complete = page.next_cursor.is_none() || page.runs.len() == PAGE_SIZE;
    let content = html! {
        h1 {
            "Runs"
            @if let Some(root_id) = filter.root {
                " of " (render_run_link(root_id, "one run tree"))
            }
        }
        (render_filter_form(&fields, activity_names))
        div id=[is_search_complete.then_some("live")] {
            @if !page.runs.is_empty() {
                (render_run_table(&page.runs, client.now()))
            } @else if page.next_cursor.is_none() {
                p.empty-state { (get_empty_state_text(&filter)) }
            }
            p.actions {
                (render_next_page_link(&page, &fields))
                @if has_attribute_condition(&filter) && !page.runs.is_empty() {
                    (render_bulk_action_link(&filter, &fields))
                }
            }
        }
    };
    Ok(render_page(&state, Section::Runs, "Runs", content))
}

/// Returns whether `filter` selects runs by anything other than their creation time.
fn has_attribute_condition(filter: &Filter) -> bool {
    filter.status.is_some()
        || filter.activity.is_some()
        || filter.key.is_some()
        || filter.root.is_some()
}

fn get_empty_state_text(filter: &Filter) -> &'static str {
    let has_time_condition =
        filter.cursor.is_some() || filter.since.is_some() || filter.until.is_some();
    if has_attribute_condition(filter) || has_time_condition {
        "No retained run matches the filter."
    } else {
        "There are no runs yet."
    }
}

fn render_next_page_link(page: &Page, fields: &FormFields) -> Html {
    let Some(cursor) = page.next_cursor else { return html! {} };
    let url = fields.with_field("cursor", &cursor.to_string()).to_url("/runs");
    html! {
        @if page.runs.len() == PAGE_SIZE {
            a.button href=(url) { "Older runs" }
        } @else {
            span.hint { "Older runs have not been searched yet." }
            a.button href=(url) data-auto-follow[page.runs.is_empty()] { "Continue searching" }
        }
    }
}

fn render_bulk_action_link(filter: &Filter, fields: &FormFields) -> Html {
    let (path, label) = if filter.status.is_some_and(Status::is_final) {
        ("/confirm/retry", "Retry all that match…")
    } else {
        ("/confirm/cancel", "Cancel all that match…")
    };
    html! { a.button href=(fields.without_field("cursor").to_url(path)) { (label) } }
}

fn render_filter_form<'a>(fields: &'a FormFields, mut activity_names: BTreeSet<&'a str>) -> Html {
    // The URL can have an activity or an age that is not among the usual options.
    activity_names.extend(fields.get("activity"));
    let selected_age = fields.get_or_empty("since");
    let is_custom_age = MAX_AGE_OPTIONS.iter().all(|(value, _)| *value != selected_age);
    html! {
        form.filters action="/runs" {
            @if let Some(root_id) = fields.get(ROOT_ID_PARAMETER) {
                input type="hidden" name=(ROOT_ID_PARAMETER) value=(root_id);
            }
            label {
                "Status"
                select name="status" {
                    option value="" { "Any" }
                    @for status in Status::ALL.iter().map(ToString::to_string) {
                        (render_option(&status, &status, fields.get_or_empty("status")))
                    }
                }
            }
            label {
                "Activity"
                select name="activity" {
                    option value="" { "Any" }
                    @for name in activity_names {
                        (render_option(name, name, fields.get_or_empty("activity")))
                    }
                }
            }
            label {
                "Created"
                select name="since" {
                    @for (value, label) in MAX_AGE_OPTIONS {
                        (render_option(value, label, selected_age))
                    }
                    @if is_custom_age { (render_option(selected_age, selected_age, selected_age)) }
                }
            }
            label {
                "Before (UTC)"
                input type="datetime-local" name="until" value=(fields.get_or_empty("until"));
            }
            label {
                "Id or key"
                input name=(SEARCH_PARAMETER) value=(fields.get_or_empty(SEARCH_PARAMETER));
            }
            button.primary { "Filter" }
        }
    }
}
