//! The page that lists the triggers with their next fire times, and pauses or resumes them.

use axum::extract::State;
use jiff::Timestamp;
use maud::{Html, html};
use runtree::inspect::{InboxInfo, TriggerInfo};

use super::{
    components::{Column, render_sentence, render_table},
    error::PageResult,
    form::FormFields,
    format::{format_interval, format_number},
    layout::{Section, redirect_to, render_page},
    urls::{build_activity_runs_url, build_inbox_url, build_url},
};
use crate::state::StateExtractor;

pub(super) async fn show_triggers(State(state): StateExtractor) -> PageResult {
    let client = &state.client;
    let now = client.now();
    let (triggers, inboxes) =
        tokio::try_join!(client.inspect().list_triggers(), client.inspect().list_inboxes())?;
    let columns = ["Trigger", "Inbox or schedule", "Activity", "Next fire time", "Time zone", ""]
        .map(Column::Text);
    let rows = html! { @for trigger in &triggers { (render_trigger_row(trigger, &inboxes, now)) } };
    let content = html! {
        div.title {
            h1 { "Triggers" }
            span.actions { a.button.primary href="/trigger" { "New trigger" } }
        }
        div #live {
            @if triggers.is_empty() {
                p.empty-state {
                    "There are no triggers. "
                    "A trigger starts a run for each item of an inbox, or on a schedule."
                }
            } @else {
                (render_table(&columns, rows))
            }
        }
    };
    Ok(render_page(&state, Section::Triggers, "Triggers", content))
}

fn render_trigger_row(trigger: &TriggerInfo, inboxes: &[InboxInfo], now: Timestamp) -> Html {
    let source_inbox = inboxes.iter().find(|inbox| Some(&inbox.name) == trigger.inbox.as_ref());
    let (button_name, button_label) =
        if trigger.paused { ("resume", "Resume") } else { ("pause", "Pause") };
    html! {
        tr {
            th scope="row" {
                a href=(build_url("/trigger", &[("name", &trigger.name)])) { (trigger.name) }
            }
            td {
                @if let Some(inbox) = source_inbox {
                    a href=(build_inbox_url(&inbox.name)) { (inbox.name) }
                    @if inbox.pending_count > 0 { " " small { (format_number(inbox.pending_count)) " pending" } }
                } @else {
                    code { (trigger.cron.as_deref().unwrap_or_default()) }
                }
            }
            td { a href=(build_activity_runs_url(&trigger.activity)) { (trigger.activity) } }
            td.wrap { (render_next_fire_time(trigger, now)) }
            td { (trigger.timezone) }
            td.number {
                form method="post" action="/triggers" {
                    @let aria_label = format!("{button_label} {}", trigger.name);
                    button name=(button_name) value=(trigger.name) aria-label=(aria_label) {
                        (button_label)
                    }
                }
            }
        }
    }
}

fn render_next_fire_time(trigger: &TriggerInfo, now: Timestamp) -> Html {
    html! {
        @if trigger.paused {
            span.status.cancelled { "paused" }
        } @else if let Some(error_message) = &trigger.error {
            span.error { (render_sentence(error_message)) }
        } @else if let Some(next_at) = trigger.next_at
            && next_at > now
            && let Ok(time_zone) = runtree_core::find_time_zone(&trigger.timezone)
        {
            @if trigger.inbox.is_some() { "Non-working day, until " }
            time datetime=(next_at) {
                (next_at.to_zoned_datetime(time_zone).strftime("%a %-d %b %Y, %H:%M"))
            }
            " " small { "in " (format_interval(now, next_at)) }
        } @else if trigger.cron.is_some() {
            "Never"
        } @else {
            span.status.succeeded { "as items arrive" }
        }
    }
}

/// Resumes the trigger named in the field `resume`, or pauses the one named in `pause`.
pub(super) async fn set_paused(State(state): StateExtractor, fields: FormFields) -> PageResult {
    match fields.get("resume") {
        Some(trigger_name) => state.client.resume_trigger(trigger_name).await?,
        None => state.client.pause_trigger(fields.get_or_empty("pause")).await?,
    }
    Ok(redirect_to("/triggers"))
}
