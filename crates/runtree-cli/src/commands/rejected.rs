//! `runtree rejected`.

use runtree::{Client, RejectedMessage};

use crate::{
    app::App,
    escape::escape_text,
    output::{self, CommandResult, EXIT_REJECTED, EarlyExit},
    render::{format_table, format_timestamp},
};

const HEADER: [&str; 5] = ["REJECTED", "ACTIVITY", "KEY", "BODY", "REASON"];
/// The width, in columns, to which a message's body is truncated in text output.
const MAX_BODY_WIDTH: usize = 40;

#[derive(clap::Subcommand)]
pub(crate) enum RejectedSubcommand {
    /// List the rejected messages, oldest first, each with its reason
    List {
        /// The maximum number of messages to list
        #[arg(long, value_name = "N", default_value_t = 1_000)]
        limit: u16,
    },
    /// Submit the rejected messages again, and print each new run's id
    Retry {
        /// Retry only the messages with this routing key
        #[arg(long)]
        activity: Option<String>,
    },
    /// Delete rejected messages permanently
    #[group(required = true, multiple = false)]
    Remove {
        /// Delete the messages with this routing key
        #[arg(long)]
        activity: Option<String>,
        /// Delete all rejected messages
        #[arg(long)]
        all: bool,
    },
}

impl RejectedSubcommand {
    pub(super) async fn execute(self, app: &mut App) -> CommandResult {
        let client = app.get_client().await?;
        match self {
            Self::List { limit } => list_messages(app, &client, limit).await,
            Self::Retry { activity } => retry_messages(app, &client, activity.as_deref()).await,
            Self::Remove { activity, .. } => {
                let remove_messages = client.remove_rejected_messages(activity.as_deref());
                let removed_count = output::run_with_spinner("removing", remove_messages).await?;
                output::print_notice(format_args!("{removed_count} removed"));
                Ok(())
            }
        }
    }
}

async fn list_messages(app: &App, client: &Client, limit: u16) -> CommandResult {
    let messages = client.list_rejected_messages(limit).await?;
    if messages.len() == usize::from(limit) {
        output::print_notice(format_args!(
            "showing the oldest {limit} messages; use --limit to list more"
        ));
    }
    if app.is_json_output() {
        return output::print_json_lines(messages);
    }
    output::print_lines(format_table(HEADER, messages.into_iter().map(format_row)))
}

fn format_row(message: RejectedMessage) -> [String; HEADER.len()] {
    [
        message.rejected_at.map(format_timestamp).unwrap_or_default(),
        message.activity,
        message.key.unwrap_or_default(),
        console::truncate_str(&escape_text(&message.body), MAX_BODY_WIDTH, "…").into_owned(),
        message.reason,
    ]
}

async fn retry_messages(app: &App, client: &Client, routing_key: Option<&str>) -> CommandResult {
    app.define_configured_activities();
    let result =
        output::run_with_spinner("retrying", client.retry_rejected_messages(routing_key)).await?;
    for id in &result.run_ids {
        if !app.is_json_output() {
            output::print_lines([id])?;
            continue;
        }
        match client.show(*id).await {
            Ok(run) => output::print_json_lines([run])?,
            // The id is that of an inbox item, which has no run yet.
            Err(_) => output::print_json_lines([serde_json::json!({"id": id})])?,
        }
    }
    let accepted_count = result.run_ids.len();
    let rejected_count = result.rejected_count;
    output::print_notice(format_args!(
        "{accepted_count} accepted, {rejected_count} rejected again"
    ));
    if rejected_count > 0 { Err(EarlyExit::Silent(EXIT_REJECTED)) } else { Ok(()) }
}
