//! The form that starts a run of an external activity or flow.

use axum::extract::State;
use maud::{Html, html};
use runtree::{AcceptedSubmission, Client, Definition, Problem, RunId, Submission};

use super::{
    components::{render_error_alert, render_option},
    error::PageResult,
    form::FormFields,
    layout::{Section, redirect_to, render_page, set_form_status},
    urls::build_run_url,
};
use crate::state::{ServerState, StateExtractor};

pub(super) async fn show_form(State(state): StateExtractor, fields: FormFields) -> PageResult {
    render_start_page(&state, &fields, None).await
}

pub(super) async fn start_run(State(state): StateExtractor, fields: FormFields) -> PageResult {
    match submit_run(&state.client, &fields).await {
        Ok(id) => Ok(redirect_to(&build_run_url(id))),
        Err(error) => render_start_page(&state, &fields, Some(&error)).await,
    }
}

async fn submit_run(client: &Client, fields: &FormFields) -> Result<RunId, Problem> {
    let input = fields.parse_json("input")?;
    let mut submission = Submission::new(fields.get_or_empty("activity"), input);
    submission.key = fields.get("key").map(str::to_owned);
    if let Some(delay) = fields.get("delay") {
        submission.delay = runtree::parse_duration(delay)?;
    }
    match client.accept_submissions(vec![submission]).await?.remove(0) {
        AcceptedSubmission::Run(run) => Ok(run.id),
        AcceptedSubmission::Removed { id, .. } => Ok(id),
    }
}

async fn render_start_page(
    state: &ServerState,
    fields: &FormFields,
    error: Option<&Problem>,
) -> PageResult {
    let mut definitions = state.client.activities().await?;
    definitions.retain(|definition| definition.external);
    let content = html! {
        h1 { "Start a run" }
        (render_error_alert(error))
        @if definitions.is_empty() {
            p.empty-state {
                "No activity is marked " code { "external" } ". Only those can be started here."
            }
        } @else {
            (render_form(&definitions, fields))
        }
    };
    Ok(set_form_status(render_page(state, Section::Start, "Start a run", content), error))
}

fn render_form(definitions: &[Definition], fields: &FormFields) -> Html {
    let selected_activity = fields.get_or_empty("activity");
    html! {
        form.stack method="post" action="/start" {
            label {
                "Activity"
                select name="activity" {
                    @for definition in definitions {
                        @let label = format_activity_label(definition);
                        (render_option(&definition.name, &label, selected_activity))
                    }
                }
            }
            label {
                "Input, as JSON"
                textarea name="input" rows="8" placeholder="null" spellcheck="false" {
                    (fields.get_or_empty("input"))
                }
            }
            div.columns {
                label {
                    "Idempotency key"
                    input name="key" value=(fields.get_or_empty("key")) placeholder="None";
                    span.hint { "The same key creates only one run." }
                }
                label {
                    "Delay"
                    input name="delay" value=(fields.get_or_empty("delay")) placeholder="None";
                    span.hint { "For example, 30s or 2h." }
                }
            }
            button.primary { "Start" }
        }
    }
}

fn format_activity_label(definition: &Definition) -> String {
    let name = &definition.name;
    if definition.flow.is_some() {
        format!("{name} (flow)")
    } else if definition.required.is_empty() {
        name.clone()
    } else {
        format!("{name} (requires {})", definition.required.join(", "))
    }
}
