//! `runtree run`.

use std::{pin::pin, time::Duration};

use console::Term;
use runtree::{Client, Code, Json, Outcome, Problem, RunId};
use runtree_subprocess::protocol::Operation;
use rustix::process::Signal;

use super::{live_tree::LiveTreeView, run_notices::RunNotices};
use crate::{
    app::App,
    args::SubmitArgs,
    output::{self, CommandResult},
    signals::ShutdownSignals,
};

/// How often to check whether a run is blocked by a limit that no worker will release.
const BLOCKED_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn execute_run_tree(app: &mut App, args: SubmitArgs) -> CommandResult {
    let operation = Operation::Start(args.into_request()?);
    let client = app.get_client().await?;
    let worker = app.build_worker_with_triggers().await?.only_own_runs().spawn().await?;
    let mut signals = ShutdownSignals::install()?;
    // The worker is stopped before any error is returned.
    let result = submit_and_wait(app, &client, operation, &mut signals).await;
    signals.wait_for_shutdown(worker.stop()).await?;

    let (run_id, outcome) = result?;
    let message = match outcome {
        Outcome::Succeeded(run_output) => return output::print_lines([run_output]),
        Outcome::Failed(failure) => format!("run {run_id} failed: {}", failure.message),
        _ => format!("run {run_id} was {}", outcome.status()),
    };
    Err(Code::CallFailed.with_message(message).into())
}

async fn submit_and_wait(
    app: &mut App,
    client: &Client,
    operation: Operation,
    signals: &mut ShutdownSignals,
) -> CommandResult<(RunId, Outcome<Json>)> {
    let run_id = app.execute_operation(operation).await?;
    wait_for_run_tree(client, run_id, signals).await?;
    Ok((run_id, client.wait(run_id).await?))
}

/// Waits for the run and its descendants to end. The first SIGINT cancels the run. SIGTERM or a
/// second SIGINT stops waiting, and leaves the run to another worker.
async fn wait_for_run_tree(
    client: &Client,
    run_id: RunId,
    signals: &mut ShutdownSignals,
) -> CommandResult {
    let mut live_view = Term::stderr().is_term().then(LiveTreeView::default);
    let mut notices = RunNotices::default();
    let mut tree_ended = pin!(client.wait_family(run_id));
    let mut run_blocked = pin!(wait_until_blocked(client));
    let mut is_cancelled = false;
    loop {
        let refresh_view = async {
            match &mut live_view {
                Some(view) => view.refresh_continuously(client, run_id).await,
                None => notices.print_continuously(client, run_id).await,
            }
        };
        tokio::select! {
            result = &mut tree_ended => break result?,
            () = refresh_view => {}
            error = &mut run_blocked => {
                // If it stayed pending, it would block the next `runtree run` in the same way.
                client.cancel(run_id).await?;
                return Err(error.into());
            }
            signal = signals.wait_for_signal() => {
                if signal != Signal::INT || is_cancelled {
                    let message = format!("stopped before the tree of run {run_id} had ended");
                    return Err(Code::Unreachable.with_message(message).into());
                }
                is_cancelled = true;
                client.cancel(run_id).await?;
            }
        }
    }
    if let Some(view) = &mut live_view {
        view.draw_tree(client, run_id).await?;
    }
    Ok(())
}

/// Polls until one of this process's runs can never start, and returns the reason. It ignores other
/// errors, such as an outage.
async fn wait_until_blocked(client: &Client) -> Problem {
    loop {
        tokio::time::sleep(BLOCKED_CHECK_INTERVAL).await;
        if let Err(error) = client.inspect().check_own_runs_can_start().await
            && error.code() == Code::WrongStatus
        {
            return error;
        }
    }
}
