//! The page that lists each flow with the progress of its most recent runs.

use axum::extract::State;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use maud::{Html, html};
use runtree::{Definition, Filter, FlowPlan, Run, inspect::Page};

use super::{
    components::{Column, render_progress, render_relative_time, render_status, render_table},
    error::PageResult,
    format::format_run_duration,
    layout::{Section, render_page},
    urls::{build_activity_runs_url, build_inbox_url, build_run_url, build_url},
};
use crate::state::StateExtractor;

const RECENT_RUN_COUNT: usize = 5;

pub(super) async fn show_flows(State(state): StateExtractor) -> PageResult {
    let client = &state.client;
    let now = client.now();
    let definitions = client.activities().await?;
    let flows: Vec<_> = definitions
        .iter()
        .filter_map(|definition| Some((definition, definition.flow.as_deref()?)))
        .collect();
    let queries = flows.iter().map(|(definition, _)| {
        let mut filter = Filter::default();
        filter.activity = Some(definition.name.clone());
        filter.omit_large_payloads = true;
        client.inspect().search_runs(filter, RECENT_RUN_COUNT)
    });
    let recent_runs_by_flow = try_join_all(queries).await?;
    let content = html! {
        h1 { "Flows" }
        div #live {
            @if flows.is_empty() {
                p.empty-state {
                    "There are no flows. A flow runs one activity for each of many items."
                }
            }
            @for ((definition, plan), recent_runs) in flows.iter().zip(&recent_runs_by_flow) {
                (render_flow(definition, plan, recent_runs, now))
            }
        }
    };
    Ok(render_page(&state, Section::Flows, "Flows", content))
}

fn render_flow(
    definition: &Definition,
    plan: &FlowPlan,
    recent_runs: &Page,
    now: Timestamp,
) -> Html {
    html! {
        div.title {
            h2 { (definition.name) }
            span.hint {
                "runs " code { (plan.each) } " for each item"
                @if let Some(inbox_name) = &plan.inbox {
                    " of the inbox " a href=(build_inbox_url(inbox_name)) { (inbox_name) }
                }
            }
            span.actions {
                @if recent_runs.next_cursor.is_some() {
                    a href=(build_activity_runs_url(&definition.name)) { "All runs" }
                }
                @if definition.external {
                    a.button href=(build_url("/start", &[("activity", &definition.name)])) {
                        "Start…"
                    }
                }
            }
        }
        @if recent_runs.runs.is_empty() {
            p.empty-state { "This flow has no runs." }
        } @else {
            (render_flow_runs(&recent_runs.runs, now))
        }
    }
}

fn render_flow_runs(runs: &[Run], now: Timestamp) -> Html {
    let columns = [
        Column::Text("Created"),
        Column::Text("Status"),
        Column::Text("Items"),
        Column::Number("Duration"),
    ];
    let rows = html! {
        @for run in runs {
            tr {
                th scope="row" {
                    a href=(build_run_url(run.id)) { (render_relative_time(run.created_at, now)) }
                }
                td { (render_status(run)) }
                td { (render_progress(run.progress.unwrap_or_default())) }
                td.number { (format_run_duration(run, now)) }
            }
        }
    };
    render_table(&columns, rows)
}
