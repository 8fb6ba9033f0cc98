//! The page that lists the inboxes, and the page with the items of one inbox.

use axum::extract::State;
use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use maud::{Html, html};
use runtree::{Code, InboxItem, ItemSelection, inspect::InboxInfo};

use super::{
    components::{
        Column, MAX_CELL_TEXT_BYTES, render_count_cell, render_message, render_option,
        render_relative_time, render_table,
    },
    error::PageResult,
    form::FormFields,
    format::{format_count, format_number, truncate_text},
    layout::{Section, redirect_to, render_page},
    urls::{build_inbox_url, build_url},
};
use crate::state::StateExtractor;

/// The maximum number of rows in each of the two tables: dead-lettered items and pending items.
const MAX_ROW_COUNT: usize = 25;
const MAX_TOOLTIP_BYTES: usize = 2_000;

/// The query parameter with the number of items that were moved.
const MOVED_COUNT_PARAMETER: &str = "moved";
/// The query parameter with the number of moved items that the destination's rules then routed to
/// another inbox or dead-lettered.
const REROUTED_COUNT_PARAMETER: &str = "astray";

pub(super) async fn show_inboxes(State(state): StateExtractor) -> PageResult {
    let inboxes = state.client.inspect().list_inboxes().await?;
    let content = html! {
        h1 { "Inboxes" }
        div #live {
            @if inboxes.is_empty() {
                p.empty-state {
                    "There are no inboxes. Declare one in " code { "runtree.toml" }
                    ", and run " code { "runtree apply" } "."
                }
            } @else {
                (render_inbox_table(&inboxes))
            }
        }
    };
    Ok(render_page(&state, Section::Inboxes, "Inboxes", content))
}

fn render_inbox_table(inboxes: &[InboxInfo]) -> Html {
    let columns = [
        Column::Text("Inbox"),
        Column::Number("Pending"),
        Column::Number("Dead-lettered"),
        Column::Text("Consumer"),
        Column::Text("Rules"),
    ];
    let rows = html! {
        @for inbox in inboxes {
            @let inbox_url = build_inbox_url(&inbox.name);
            tr {
                th scope="row" { a href=(inbox_url) { (inbox.name) } }
                (render_count_cell(inbox.pending_count, &inbox_url))
                (render_count_cell(inbox.dead_lettered_count, &inbox_url))
                td {
                    @match &inbox.consumer {
                        Some(consumer) => (consumer),
                        None => span.muted { "none" },
                    }
                }
                td.wrap {
                    @for rule in &inbox.rules {
                        div {
                            "to " a href=(build_inbox_url(&rule.move_to)) { (rule.move_to) }
                            " when " code { (rule.when) }
                        }
                    }
                }
            }
        }
    };
    render_table(&columns, rows)
}

pub(super) async fn show_items(State(state): StateExtractor, fields: FormFields) -> PageResult {
    let client = &state.client;
    let inbox_name = fields.get_or_empty("name");
    let list_oldest_items = |selection| {
        client.list_items(inbox_name, selection).take(MAX_ROW_COUNT).try_collect::<Vec<_>>()
    };
    let (dead_lettered_items, pending_items, inboxes) = tokio::try_join!(
        list_oldest_items(ItemSelection::DeadLettered),
        list_oldest_items(ItemSelection::Pending),
        client.inspect().list_inboxes()
    )?;
    let Some(inbox) = inboxes.iter().find(|inbox| inbox.name == inbox_name) else {
        let message = format!("the inbox `{inbox_name}` was removed during the request");
        return Err(Code::UnknownInbox.with_message(message).into());
    };
    let now = client.now();
    let content = html! {
        div.title {
            h1 { (inbox_name) }
            span.hint {
                @match &inbox.consumer {
                    Some(consumer) => { "consumed by " (consumer) },
                    None => "no consumer",
                }
            }
        }
        @if let Some(moved_count) = fields.parse::<u64>(MOVED_COUNT_PARAMETER)? {
            @let rerouted_count = fields.parse::<u64>(REROUTED_COUNT_PARAMETER)?.unwrap_or(0);
            p.notice role="status" {
                (format_count(moved_count, "item")) " moved."
                @if rerouted_count > 0 {
                    " The rules then rerouted or dead-lettered " (format_number(rerouted_count)) "."
                }
            }
        }
        @if dead_lettered_items.is_empty() && pending_items.is_empty() {
            p.empty-state { "This inbox is empty." }
        } @else {
            form method="post" action="/inbox" {
                input type="hidden" name="name" value=(inbox_name);
                (render_item_table("Dead-lettered", inbox.dead_lettered_count, &dead_lettered_items, now))
                (render_item_table("Pending", inbox.pending_count, &pending_items, now))
                (render_move_controls(&inboxes, inbox_name))
            }
        }
    };
    Ok(render_page(&state, Section::Inboxes, inbox_name, content))
}

/// Renders `items`, which are the oldest of `total_count` items, or nothing if there are none.
fn render_item_table(title: &str, total_count: u64, items: &[InboxItem], now: Timestamp) -> Html {
    if items.is_empty() {
        return html! {};
    }
    let reason_heading = if items.iter().any(|item| item.reason.is_some()) { "Reason" } else { "" };
    let columns = [Column::Text("Item"), Column::Text(reason_heading), Column::Text("Received")];
    let rows = html! {
        @for item in items {
            @let payload = item.item.as_str();
            tr {
                th.truncate scope="row" title=(truncate_text(payload, MAX_TOOLTIP_BYTES)) {
                    label.inline {
                        input type="checkbox" name="item" value=(item.id);
                        code { (truncate_text(payload, MAX_CELL_TEXT_BYTES)) }
                    }
                }
                td.wrap {
                    @if let Some(reason) = &item.reason { span.error { (render_message(reason)) } }
                }
                td { (render_relative_time(item.arrived_at, now)) }
            }
        }
    };
    html! {
        h2 {
            (title) " "
            small {
                (format_count(total_count, "item"))
                @if total_count > MAX_ROW_COUNT as u64 { ", oldest first" }
            }
        }
        (render_table(&columns, rows))
    }
}

fn render_move_controls(inboxes: &[InboxInfo], current_inbox_name: &str) -> Html {
    html! {
        div.filters {
            label {
                "Move the selected items to"
                select name="to" {
                    @for inbox in inboxes {
                        (render_option(&inbox.name, &inbox.name, current_inbox_name))
                    }
                }
            }
            label.inline { input type="checkbox" name="skip_rules"; "Skip its rules" }
            button.primary { "Move" }
        }
    }
}

pub(super) async fn move_items(State(state): StateExtractor, fields: FormFields) -> PageResult {
    let selected_values = fields.get_all("item").take(2 * MAX_ROW_COUNT);
    let item_ids = selected_values.map(str::parse).collect::<Result<_, _>>()?;
    let source = fields.get_or_empty("name");
    let destination = fields.get_or_empty("to");
    let skip_rules = fields.has_value("skip_rules");
    let moved_items = state
        .client
        .move_items(source, ItemSelection::Ids(item_ids), destination, skip_rules)
        .await?;
    let rerouted_count = moved_items
        .iter()
        .filter(|item| item.reason.is_some() || item.inbox.as_deref() != Some(destination))
        .count();
    let url = build_url(
        "/inbox",
        &[
            ("name", source),
            (MOVED_COUNT_PARAMETER, &moved_items.len().to_string()),
            (REROUTED_COUNT_PARAMETER, &rerouted_count.to_string()),
        ],
    );
    Ok(redirect_to(&url))
}
