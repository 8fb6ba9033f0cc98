//! `runtree inbox`.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream::TryReadyChunksError};
use runtree::{InboxItem, ItemSelection, PushResult, RunId};
use runtree_subprocess::protocol::{Operation, PushRequest};

use crate::{
    app::App,
    escape::escape_text,
    input,
    item_file::ItemFileArgs,
    output::{self, CommandResult},
    render::{format_table, format_timestamp},
};

/// The most items that are printed with one write to stdout.
const PAGE_SIZE: usize = 256;
/// The width, in columns, to which an item is truncated in text output.
const MAX_ITEM_WIDTH: usize = 100;

#[derive(clap::Subcommand)]
pub(crate) enum InboxSubcommand {
    /// Push an item to an inbox, and print its id, which is also the id of its run
    Push(PushArgs),
    /// List the inboxes, or the items in one, oldest first
    List {
        name: Option<String>,
        /// List only the dead-lettered items
        #[arg(long, requires = "name")]
        aside: bool,
        /// The maximum number of items to list
        #[arg(long, value_name = "N", requires = "name")]
        limit: Option<usize>,
    },
    /// Move items to the end of an inbox, which may be the same one, and print their ids
    Move {
        from: String,
        to: String,
        #[command(flatten)]
        selection: ItemSelectionArgs,
        /// Do not apply the rules of the destination inbox
        #[arg(long)]
        skip_rules: bool,
    },
    /// Delete items permanently
    Remove {
        name: String,
        #[command(flatten)]
        selection: ItemSelectionArgs,
    },
}

#[derive(clap::Args)]
pub(crate) struct PushArgs {
    name: String,
    /// The item: JSON, @FILE, or - for standard input [default: null]
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    input: Option<String>,
    /// Push each item of a JSON Lines, CSV or workbook file; - is standard input
    #[arg(id = "item_file", long = "each", value_name = "FILE", conflicts_with = "input")]
    items_path: Option<String>,
    /// The idempotency key: pushes with the same inbox and key create only one item
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    file_args: ItemFileArgs,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(crate) struct ItemSelectionArgs {
    /// The ids of the items
    ids: Vec<RunId>,
    /// Select all pending items
    #[arg(long)]
    held: bool,
    /// Select all dead-lettered items
    #[arg(long)]
    aside: bool,
}

impl From<ItemSelectionArgs> for ItemSelection {
    fn from(selection: ItemSelectionArgs) -> Self {
        if selection.held {
            Self::Pending
        } else if selection.aside {
            Self::DeadLettered
        } else {
            Self::Ids(selection.ids)
        }
    }
}

impl InboxSubcommand {
    pub(super) async fn execute(self, app: &mut App) -> CommandResult {
        match self {
            Self::Push(args) => push_items(app, args).await,
            Self::List { name: None, .. } => list_inboxes(app).await,
            Self::List { name: Some(name), aside, limit } => {
                list_items(app, &name, aside, limit).await
            }
            Self::Move { from, to, selection, skip_rules } => {
                let client = app.get_client().await?;
                let move_items = client.move_items(&from, selection.into(), &to, skip_rules);
                let moved_items = output::run_with_spinner("moving", move_items).await?;
                output::print_notice(format_args!("{} moved", moved_items.len()));
                print_push_results(app, &to, &moved_items)
            }
            Self::Remove { name, selection } => {
                let client = app.get_client().await?;
                let remove_items = client.remove_items(&name, selection.into());
                let removed_count = output::run_with_spinner("removing", remove_items).await?;
                output::print_notice(format_args!("{removed_count} removed"));
                Ok(())
            }
        }
    }
}

async fn push_items(app: &mut App, args: PushArgs) -> CommandResult {
    let mut request =
        PushRequest { inbox: args.name.clone(), input: None, inputs: None, key: args.key };
    let results = match args.items_path {
        Some(path) => {
            request.inputs = Some(args.file_args.read_items(&path)?);
            let push = app.execute_operation(Operation::Push(request));
            output::run_with_spinner("pushing", push).await?
        }
        None => {
            request.input = input::read_optional_json("--input", args.input.as_deref())?;
            vec![app.execute_operation(Operation::Push(request)).await?]
        }
    };
    print_push_results(app, &args.name, &results)
}

/// The items of one push or move that had the same outcome.
struct OutcomeGroup<'a> {
    item_count: usize,
    /// Why the group's first item was dead-lettered, if it was.
    first_reason: Option<&'a str>,
}

/// Prints the items' ids. On stderr, it counts those that did not become pending in `target_inbox`.
fn print_push_results(app: &App, target_inbox: &str, results: &[PushResult]) -> CommandResult {
    let mut groups = BTreeMap::new();
    for PushResult { inbox: final_inbox, reason, .. } in results {
        let outcome = match final_inbox {
            None => "already pushed with the same key".to_owned(),
            Some(inbox) if reason.is_some() => format!("dead-lettered in `{inbox}`"),
            Some(inbox) if inbox != target_inbox => format!("routed to `{inbox}` by the rules"),
            Some(_) => continue,
        };
        let empty_group = OutcomeGroup { item_count: 0, first_reason: reason.as_deref() };
        groups.entry(outcome).or_insert(empty_group).item_count += 1;
    }
    for (outcome, OutcomeGroup { item_count, first_reason }) in groups {
        let notice = match first_reason {
            None => format!("{item_count} {outcome}"),
            Some(reason) if item_count == 1 => format!("{item_count} {outcome}: {reason}"),
            Some(reason) => format!("{item_count} {outcome}; the first: {reason}"),
        };
        output::print_notice(escape_text(&notice));
    }
    if app.is_json_output() {
        output::print_json_lines(results)
    } else {
        output::print_lines(results.iter().map(|result| result.id))
    }
}

async fn list_inboxes(app: &mut App) -> CommandResult {
    let inboxes = app.get_client().await?.inspect().list_inboxes().await?;
    if app.is_json_output() {
        return output::print_json_lines(inboxes);
    }
    let rows = inboxes.into_iter().map(|inbox| {
        [
            inbox.name,
            inbox.pending_count.to_string(),
            inbox.dead_lettered_count.to_string(),
            inbox.rules.len().to_string(),
            inbox.consumer.unwrap_or_default(),
        ]
    });
    let header = ["NAME", "PENDING", "DEAD-LETTERED", "RULES", "CONSUMER"];
    output::print_lines(format_table(header, rows))
}

/// Lists the dead-lettered items, and then the pending ones unless `is_dead_lettered_only`.
async fn list_items(
    app: &mut App,
    inbox_name: &str,
    is_dead_lettered_only: bool,
    limit: Option<usize>,
) -> CommandResult {
    let client = app.get_client().await?;
    let pending_limit = if is_dead_lettered_only { 0 } else { usize::MAX };
    let pending_items = client.list_items(inbox_name, ItemSelection::Pending).take(pending_limit);
    let dead_lettered_items = client.list_items(inbox_name, ItemSelection::DeadLettered);
    let items = dead_lettered_items.chain(pending_items).take(limit.unwrap_or(usize::MAX));
    let mut pages = items.try_ready_chunks(PAGE_SIZE);
    while let Some(page) = pages.try_next().await.map_err(|TryReadyChunksError(_, error)| error)? {
        if app.is_json_output() {
            output::print_json_lines(page)?;
        } else {
            output::print_lines(page.iter().map(format_item))?;
        }
    }
    Ok(())
}

fn format_item(item: &InboxItem) -> String {
    let payload = console::truncate_str(item.item.as_str(), MAX_ITEM_WIDTH, "…");
    let mut line = format!("{}  {}  {payload}", item.id, format_timestamp(item.arrived_at));
    if let Some(reason) = &item.reason {
        line.push_str("  dead-lettered: ");
        line.push_str(reason);
    }
    escape_text(&line).into_owned()
}
