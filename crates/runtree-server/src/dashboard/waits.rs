//! What a waiting run waits for, and the form that sends it a signal.

use jiff::Timestamp;
use maud::{Html, html};
use runtree::{Client, PendingReason, Problem, Run, RunId};

use super::{
    components::{render_run_link, render_status},
    form::FormFields,
    format::format_interval,
    urls::build_run_url,
};

/// The query parameter that is present after a signal was sent.
pub(super) const SENT_PARAMETER: &str = "sent";

/// Returns the unfinished runs among those that `run` lists as awaited, oldest first.
pub(super) async fn read_awaited_runs(client: &Client, run: &Run) -> Result<Vec<Run>, Problem> {
    let Some(waiting_for) = run.waiting_for.as_ref().filter(|waits| !waits.runs.is_empty()) else {
        return Ok(Vec::new());
    };
    let mut runs = client.inspect().get_run_summaries(waiting_for.runs.iter().copied()).await?;
    runs.retain(|awaited| !awaited.status.is_final());
    runs.sort_by_key(|awaited| (awaited.created_at, awaited.id.to_raw()));
    Ok(runs)
}

pub(super) fn render_waits(run: &Run, awaited_runs: &[Run], now: Timestamp) -> Html {
    let Some(waiting_for) = &run.waiting_for else { return html! {} };
    let has_events = !awaited_runs.is_empty() || !waiting_for.signals.is_empty();
    html! {
        @if has_events || waiting_for.until.is_some() {
            section.waits aria-label="Waiting for" {
                h2 { "Waiting for" }
                ul {
                    @for name in &waiting_for.signals { li { "The signal " code { (name) } } }
                    @for awaited in awaited_runs {
                        li {
                            "The run " (render_run_link(awaited.id, &awaited.activity)) " "
                            small { (render_status(awaited)) }
                        }
                    }
                    @if let Some(until) = waiting_for.until {
                        li {
                            "The deadline "
                            time datetime=(until) { (until.strftime("%F %T UTC")) }
                            ", in " (format_interval(now, until))
                        }
                    }
                }
            }
        }
    }
}

/// Renders the form that sends a signal, unless `run` has ended, is manual or is a flow.
pub(super) fn render_signal_form(run: &Run, fields: &FormFields) -> Html {
    let has_code = run.options.is_none() && run.awaits != Some(PendingReason::Completion);
    if run.status.is_final() || !has_code {
        return html! {};
    }
    let awaited_names = run.waiting_for.as_ref().map_or(&[][..], |waits| &waits.signals);
    let name = fields.get("signal").or(awaited_names.first().map(String::as_str));
    html! {
        h2 { "Send a signal" }
        form.filters method="post" action={ (build_run_url(run.id)) "/signal" } {
            label {
                "Signal name"
                input name="signal" value=[name] list="awaited-signals" required;
            }
            label {
                "Value, as JSON"
                input name="value" value=(fields.get_or_empty("value")) placeholder="null";
            }
            button { "Send the signal" }
            datalist #awaited-signals { @for name in awaited_names { option value=(name) {} } }
        }
    }
}

/// Sends the signal of a submitted form, and returns its recipient, which may be a retry of `id`.
pub(super) async fn submit_signal(
    client: &Client,
    id: RunId,
    fields: &FormFields,
) -> Result<RunId, Problem> {
    let value = fields.parse_json("value")?;
    Ok(client.send_signal(id, fields.get_or_empty("signal"), value).await?.run)
}
