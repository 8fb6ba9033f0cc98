//! `runtree flow`.

use std::time::Duration;

use futures_util::{TryStreamExt, stream::TryReadyChunksError};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use runtree::{Batch, Code, Json, Progress, Run, RunId, Status};
use runtree_subprocess::{
    protocol::{Operation, WaitRequest},
    submit_with_options,
};

use super::{
    retry::{RetryArgs, retry_run},
    run_output::{get_run, print_run_ids},
};
use crate::{
    app::App,
    args::RunOptionArgs,
    escape::escape_text,
    input,
    item_file::ItemFileArgs,
    output::{self, CommandResult},
};

/// The most failed items that are printed with one write to stdout.
const PAGE_SIZE: usize = 256;
const PROGRESS_REFRESH_INTERVAL: Duration = Duration::from_millis(150);
const PROGRESS_TEMPLATE: &str = "{wide_bar} {human_pos}/{human_len} {msg} {elapsed}";

#[derive(clap::Subcommand)]
pub(crate) enum FlowSubcommand {
    /// Start a flow, and print its run's id
    Run(Box<FlowRunArgs>),
    /// Print a flow run's numbers of done, failed and total items
    Progress {
        /// The flow run [default: inside an activity, the flow run that it belongs to]
        id: Option<RunId>,
        /// First wait for the run to end, with a progress bar on a terminal
        #[arg(long, requires = "id")]
        wait: bool,
    },
    /// List a flow run's failed items, each with its run id and error
    Failed { id: RunId },
    /// Continue a flow run with its failed and unprocessed items, and print the new run's id
    Retry(RetryArgs),
}

#[derive(clap::Args)]
pub(crate) struct FlowRunArgs {
    /// The flow's name or UUID
    name: String,
    /// The items, as JSON Lines, CSV or a workbook; - is standard input
    /// [default: the flow's source]
    #[arg(id = "item_file", long = "items", value_name = "FILE")]
    items_path: Option<String>,
    /// An object to merge into the flow's options: JSON, or @FILE
    #[arg(long, value_name = "JSON")]
    options: Option<String>,
    /// Process only this item, without the before and after hooks: JSON, or @FILE
    #[arg(long, value_name = "JSON", conflicts_with = "item_file", allow_negative_numbers = true)]
    single: Option<String>,
    /// Wait for the run to end, with a progress bar on a terminal; exit 1 unless it succeeds
    /// or is skipped
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    run_options: RunOptionArgs,
    #[command(flatten)]
    file_args: ItemFileArgs,
}

impl FlowSubcommand {
    pub(super) async fn execute(self, app: &mut App) -> CommandResult {
        match self {
            Self::Run(args) => run_flow(app, *args).await,
            Self::Progress { id, wait } => {
                let run = match id {
                    Some(run_id) if wait => wait_with_progress_bar(app, run_id).await?,
                    Some(run_id) => get_run(app, run_id).await?,
                    None => app.execute_operation(Operation::Flow).await?,
                };
                print_progress(app, &run)
            }
            Self::Failed { id } => list_failed_items(app, id).await,
            Self::Retry(args) => retry_run(app, args).await,
        }
    }
}

async fn run_flow(app: &mut App, args: FlowRunArgs) -> CommandResult {
    let should_wait = args.wait;
    let run_id = start_flow(app, args).await?;
    print_run_ids(app, &[run_id]).await?;
    if !should_wait {
        return Ok(());
    }
    let Run { status, error, .. } = wait_with_progress_bar(app, run_id).await?;
    if matches!(status, Status::Succeeded | Status::Skipped) {
        return Ok(());
    }
    let message = match error {
        Some(failure) => format!("run {run_id} ended as {status}: {}", failure.message),
        None => format!("run {run_id} ended as {status}"),
    };
    Err(Code::CallFailed.with_message(message).into())
}

async fn start_flow(app: &mut App, args: FlowRunArgs) -> CommandResult<RunId> {
    let FlowRunArgs { name, items_path, options, single, run_options, file_args, .. } = args;
    let flow_options =
        input::read_optional_json("--options", options.as_deref())?.unwrap_or_else(Json::empty);
    let mut request = run_options.into_request(name.clone());

    // A client streams the file into the state store. The socket takes all items in one request.
    if let Some(path) = &items_path
        && !app.is_inside_activity()
    {
        let client = app.get_client_for_activity(&name).await?;
        let items = file_args.open_items(path)?;
        let submit = submit_with_options(client.start_flow(&*name, flow_options, items), &request);
        return Ok(output::run_with_spinner("storing the items", submit).await?);
    }

    let batch = if let Some(path) = items_path {
        Batch::items(file_args.read_items(&path)?)
    } else if let Some(item) = single {
        Batch::single(input::read_json("--single", &item)?)
    } else {
        Batch::from_source()
    };
    if !app.is_inside_activity() {
        let client = app.get_client_for_activity(&name).await?;
        let scope = request.scope.as_deref().unwrap_or_default();
        let definition = client.find_activity_in_scope(scope, &name).await?;
        if definition.flow.is_none() {
            return Err(Code::InvalidInput.with_message(format!("`{name}` is not a flow")).into());
        }
    }
    request.input = Some(Json::encode(&batch.options(flow_options))?);
    Ok(app.execute_operation(Operation::Start(request)).await?)
}

fn print_progress(app: &App, run: &Run) -> CommandResult {
    // Only the progress of a flow run has a `failed` count.
    let Some(progress @ Progress { done, failed: Some(failed), total, .. }) = run.progress else {
        return Err(Code::InvalidInput
            .with_message(format!("run {} is not a flow run", run.id))
            .into());
    };
    if app.is_json_output() {
        output::print_json_lines([progress])
    } else {
        output::print_lines([format!("{done} {failed} {total}")])
    }
}

async fn list_failed_items(app: &mut App, flow_run_id: RunId) -> CommandResult {
    let client = app.get_client().await?;
    let mut pages = client.list_failed_items(flow_run_id).try_ready_chunks(PAGE_SIZE);
    while let Some(page) = pages.try_next().await.map_err(|TryReadyChunksError(_, error)| error)? {
        if app.is_json_output() {
            output::print_json_lines(page)?;
        } else {
            output::print_lines(page.iter().map(format_failed_item))?;
        }
    }
    Ok(())
}

fn format_failed_item(run: &Run) -> String {
    let reason = match &run.error {
        Some(failure) => failure.to_string(),
        None => run.status.to_string(),
    };
    escape_text(&format!("{}  {}  {reason}", run.id, run.input)).into_owned()
}

/// Waits for the run to end, and returns it. The progress bar is shown only on a terminal.
async fn wait_with_progress_bar(app: &mut App, run_id: RunId) -> CommandResult<Run> {
    let progress_bar = ProgressBar::no_length().with_finish(ProgressFinish::Abandon);
    if let Ok(style) = ProgressStyle::with_template(PROGRESS_TEMPLATE) {
        progress_bar.set_style(style);
    }
    loop {
        let timeout = (!progress_bar.is_hidden()).then(|| PROGRESS_REFRESH_INTERVAL.into());
        let operation = Operation::Wait(WaitRequest { ids: vec![run_id], timeout }.into());
        // An expired timeout is a transient error.
        if let Err(error) = app.execute_operation::<Vec<Status>>(operation).await
            && !error.is_transient()
        {
            return Err(error.into());
        }
        let run = get_run(app, run_id).await?;
        let progress = run.progress.unwrap_or_default();
        let failed_count = progress.failed.unwrap_or(0);
        progress_bar.set_length(progress.total);
        progress_bar.set_position(progress.done + failed_count);
        progress_bar.set_message(format!("{failed_count} failed, {}", run.status));
        if run.status.is_final() {
            return Ok(run);
        }
    }
}
