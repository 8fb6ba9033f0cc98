//! The pages that list, resubmit and remove rejected AMQP messages.

use std::collections::BTreeSet;

use axum::{extract::State, response::Response};
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use maud::{Html, html};
use runtree::{Code, RejectedMessage};

use super::{
    components::{
        Column, MAX_CELL_TEXT_BYTES, render_message, render_option, render_relative_time,
        render_table,
    },
    error::PageResult,
    form::FormFields,
    format::{format_count, format_number, truncate_text},
    layout::{Section, redirect_to, render_page},
    urls::build_url,
};
use crate::state::StateExtractor;

const MAX_ROW_COUNT: u16 = 50;
const MAX_KEY_BYTES: usize = 40;

/// The form field that selects messages by routing key. If it is empty, all are selected.
const ROUTING_KEY_FIELD: &str = "activity";

pub(super) async fn show_messages(State(state): StateExtractor, fields: FormFields) -> PageResult {
    let messages = state.client.list_rejected_messages(MAX_ROW_COUNT).await?;
    // The redirect after a resubmission or a removal passes its result in these parameters.
    let accepted_count = fields.parse::<u64>("accepted")?;
    let rejected_count = fields.parse::<u64>("refused")?;
    let removed_count = fields.parse::<u64>("removed")?;
    let content = html! {
        h1 { "Rejected messages" }
        @if let (Some(accepted_count), Some(rejected_count)) = (accepted_count, rejected_count) {
            p.notice role="status" {
                (format_count(accepted_count, "message")) " accepted, and "
                (format_number(rejected_count)) " rejected again."
            }
        }
        @if let Some(removed_count) = removed_count {
            p.notice role="status" { (format_count(removed_count, "message")) " removed." }
        }
        @if messages.is_empty() {
            p.empty-state { "There are no rejected messages." }
        } @else {
            (render_action_form(&messages))
            (render_message_table(&messages, state.client.now()))
            @if messages.len() == usize::from(MAX_ROW_COUNT) {
                p.hint {
                    "These are the oldest messages. "
                    code { "runtree rejected list" } " shows more."
                }
            }
        }
    };
    Ok(render_page(&state, Section::Rejected, "Rejected messages", content))
}

fn render_action_form(messages: &[RejectedMessage]) -> Html {
    // Form values are trimmed, so a routing key with leading or trailing whitespace would select
    // other messages.
    let routing_keys: BTreeSet<&str> = messages
        .iter()
        .map(|message| message.activity.as_str())
        .filter(|routing_key| !routing_key.is_empty() && routing_key.trim() == *routing_key)
        .collect();
    html! {
        form.filters method="post" action="/rejected" {
            label {
                "Routing key"
                select name=(ROUTING_KEY_FIELD) {
                    option value="" { "All" }
                    @for routing_key in routing_keys {
                        (render_option(routing_key, routing_key, ""))
                    }
                }
            }
            button.primary { "Resubmit" }
            button formmethod="get" formaction="/rejected/remove" { "Remove…" }
        }
    }
}

fn render_message_table(messages: &[RejectedMessage], now: Timestamp) -> Html {
    let columns = ["Routing key", "Reason", "Body", "Key", "Rejected"].map(Column::Text);
    let rows = html! {
        @for message in messages {
            tr {
                th scope="row" {
                    (message.activity)
                    @if message.is_item { " " small { "inbox" } }
                    @if message.is_signal { " " small { "signal" } }
                }
                td.wrap { (render_message(&message.reason)) }
                td.truncate title=(message.body) {
                    code { (truncate_text(&message.body, MAX_CELL_TEXT_BYTES)) }
                }
                td { (truncate_text(message.key.as_deref().unwrap_or_default(), MAX_KEY_BYTES)) }
                td {
                    @if let Some(rejected_at) = message.rejected_at {
                        (render_relative_time(rejected_at, now))
                    }
                }
            }
        }
    };
    render_table(&columns, rows)
}

pub(super) async fn resubmit_messages(
    State(state): StateExtractor,
    fields: FormFields,
) -> PageResult {
    run_to_completion(Box::pin(async move {
        let result = state.client.retry_rejected_messages(fields.get(ROUTING_KEY_FIELD)).await?;
        let accepted_count = result.run_ids.len().to_string();
        let rejected_count = result.rejected_count.to_string();
        let parameters = [("accepted", accepted_count.as_str()), ("refused", &rejected_count)];
        Ok(redirect_to(&build_url("/rejected", &parameters)))
    }))
    .await
}

pub(super) async fn show_confirmation(
    State(state): StateExtractor,
    fields: FormFields,
) -> Response {
    let content = html! {
        h1 { "Remove rejected messages?" }
        p {
            "All rejected messages"
            @if let Some(routing_key) = fields.get(ROUTING_KEY_FIELD) {
                " with the routing key " code { (routing_key) }
            }
            " will be deleted permanently."
        }
        form.actions method="post" action="/rejected/remove" {
            input type="hidden" name=(ROUTING_KEY_FIELD)
                value=(fields.get_or_empty(ROUTING_KEY_FIELD));
            button.primary { "Remove" }
            a href="/rejected" { "Back" }
        }
    };
    render_page(&state, Section::Rejected, "Remove rejected messages", content)
}

pub(super) async fn remove_messages(
    State(state): StateExtractor,
    fields: FormFields,
) -> PageResult {
    run_to_completion(Box::pin(async move {
        let removed_count =
            state.client.remove_rejected_messages(fields.get(ROUTING_KEY_FIELD)).await?;
        Ok(redirect_to(&build_url("/rejected", &[("removed", &removed_count.to_string())])))
    }))
    .await
}

/// Runs `operation` in its own task, so that it finishes even if the request is cancelled. An
/// interrupted operation would cause messages to be delivered twice.
async fn run_to_completion(operation: BoxFuture<'static, PageResult>) -> PageResult {
    tokio::spawn(operation)
        .await
        .map_err(|_| Code::Unreachable.with_message("the server is stopping"))?
}
