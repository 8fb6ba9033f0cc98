//! `runtree list`.

use std::io::IsTerminal;

use futures_util::StreamExt;
use runtree::{Client, Filter, Run, Status};

use crate::{
    app::App,
    escape::escape_text,
    output::{self, CommandResult},
    render::{format_block_reason, format_status, format_timestamp},
};

/// The default of `--limit` on a terminal: about one screen.
const DEFAULT_TERMINAL_LIMIT: usize = 50;
/// The most runs that are printed with one write to stdout.
const PAGE_SIZE: usize = 1_000;

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    /// List only runs with this status
    #[arg(long)]
    status: Option<Status>,
    /// List only runs of this activity
    #[arg(long)]
    activity: Option<String>,
    /// List only runs with this idempotency key
    #[arg(long)]
    key: Option<String>,
    /// The maximum number of runs to list [default: 50 on a terminal, otherwise unlimited]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

pub(super) async fn list_runs(app: &mut App, args: ListArgs) -> CommandResult {
    let client = app.get_client().await?;
    let mut filter = Filter::default();
    filter.status = args.status;
    filter.key = args.key;
    // Text output shows no payloads.
    filter.omit_large_payloads = !app.is_json_output();
    if let Some(activity) = args.activity {
        filter.activity = Some(resolve_activity_name(&client, activity).await);
    }

    let uses_terminal_limit = args.limit.is_none() && std::io::stdout().is_terminal();
    let default_limit = if uses_terminal_limit { DEFAULT_TERMINAL_LIMIT } else { usize::MAX };
    let limit = args.limit.unwrap_or(default_limit);
    let mut pages = client.list(filter).take(limit).ready_chunks(PAGE_SIZE);
    let mut run_count = 0;
    while let Some(page) = output::run_with_spinner("searching", pages.next()).await {
        let runs = page.into_iter().collect::<Result<Vec<_>, _>>()?;
        run_count += runs.len();
        if app.is_json_output() {
            output::print_json_lines(runs)?;
        } else {
            output::print_lines(runs.iter().map(format_run_line))?;
        }
    }
    if uses_terminal_limit && run_count == DEFAULT_TERMINAL_LIMIT {
        output::print_notice(format_args!(
            "showing the newest {DEFAULT_TERMINAL_LIMIT} runs; use --limit to list more"
        ));
    }
    Ok(())
}

/// Returns the full name of `activity`, or `activity` itself if the catalog lacks it, since its
/// runs may be waiting for the first worker that registers it.
async fn resolve_activity_name(client: &Client, activity: String) -> String {
    match client.find_activity(&activity).await {
        Ok(definition) => definition.name,
        Err(error) => {
            output::print_notice(format_args!("note: {}", escape_text(&error.to_string())));
            activity
        }
    }
}

fn format_run_line(run: &Run) -> String {
    let created_at = format_timestamp(run.created_at);
    let line = format!("{}  {}  {created_at}  {}", run.id, format_status(run), run.activity);
    match format_block_reason(run) {
        Some(reason) => format!("{line}  ({})", escape_text(&reason)),
        None => line,
    }
}
