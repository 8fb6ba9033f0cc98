//! `runtree worker` and `runtree dev`.

use runtree::{Code, Definition, Problem, RunningWorker, Worker, WorkerState};
use runtree_core::{flow::get_item_source_name, format_suggestion};
use runtree_server::{RouteSet, RunningServer};

use crate::{app::App, listen::ListenArgs, output::CommandResult, signals::ShutdownSignals};

#[derive(clap::Args)]
pub(crate) struct WorkerArgs {
    /// The maximum number of runs to execute concurrently [default: 256; with command activities,
    /// 4 per core and at least 8]
    #[arg(long, value_name = "N")]
    slots: Option<usize>,
    /// Execute only these activities
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    only: Vec<String>,
    /// Do not run the coordinator's background tasks in this process
    #[arg(long)]
    no_coordinator: bool,
    /// The worker's name, which is recorded in its runs [default: host name and process id]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    listen_args: ListenArgs,
}

/// Runs a worker, and an HTTP server with `routes`, until a signal arrives.
pub(super) async fn run_worker(app: &mut App, args: WorkerArgs, routes: RouteSet) -> CommandResult {
    let mut signals = ShutdownSignals::install()?;
    let Some(start_result) = signals.run_until_signal(start_worker(app, args, routes)).await else {
        return Ok(());
    };
    let (worker, server) = start_result?;

    signals.wait_for_signal().await;
    tracing::info!("stopping");
    let shutdown = async {
        worker.stop().await;
        // The server stops last, so that the probes respond while runs finish.
        if let Some(server) = server {
            server.stop().await;
        }
    };
    signals.wait_for_shutdown(shutdown).await?;
    // Stopping the worker has already published all that it could within the shutdown timeout.
    app.drop_client();
    Ok(())
}

async fn start_worker(
    app: &mut App,
    args: WorkerArgs,
    routes: RouteSet,
) -> Result<(RunningWorker, Option<RunningServer>), Problem> {
    let client = app.get_client_with_retry().await?;
    let server = args.listen_args.bind_server(routes, &client).await?;
    let mut worker = app.build_worker_with_triggers().await?;
    if !args.only.is_empty() {
        worker = retain_selected_activities(worker, &args.only)?;
    }
    let activity_count = worker.activities().count();
    if activity_count == 0 {
        return Err(Code::InvalidSetting.with_message(
            "this worker has no activities; add some to runtree.toml, which `runtree init` creates",
        ));
    }
    if let Some(slots) = args.slots {
        worker = worker.slots(slots);
    }
    if let Some(name) = args.name {
        worker = worker.name(name);
    }
    if args.no_coordinator {
        worker = worker.no_coordinator();
    }

    let worker = worker.spawn().await?;
    tracing::info!(activities = activity_count, "the worker has started");
    let get_state = worker.create_state_reader();
    let check_readiness = move || match get_state() {
        WorkerState::Ready => Ok(()),
        WorkerState::Stopping => Err("the worker is stopping"),
        _ => Err("the worker is connecting"),
    };
    Ok((worker, server.map(|server| server.spawn(check_readiness))))
}

/// Applies `--only`. Each of `selectors` must be the name or UUID of an activity of `worker`.
fn retain_selected_activities(worker: Worker, selectors: &[String]) -> Result<Worker, Problem> {
    for selector in selectors {
        if !worker.activities().any(|activity| matches_selector(activity, selector)) {
            let hint =
                format_suggestion(selector, worker.activities().map(|activity| &*activity.name));
            return Err(Code::UnknownActivity
                .with_message(format!("--only: this worker has no activity `{selector}`{hint}")));
        }
    }
    // The source activities of flows are always kept, so that any worker that has a flow's item
    // file can read it.
    let item_source_names: Vec<_> =
        worker.definitions().map(|definition| get_item_source_name(&definition.name)).collect();
    Ok(worker.retain(|activity| {
        item_source_names.contains(&activity.name)
            || selectors.iter().any(|selector| matches_selector(activity, selector))
    }))
}

fn matches_selector(activity: &Definition, selector: &str) -> bool {
    let selector = selector.trim();
    activity.name == selector || activity.id.is_some_and(|uuid| selector.parse() == Ok(uuid))
}
