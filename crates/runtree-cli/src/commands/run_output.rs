//! Reads and prints the records of runs, for the subcommands that create or change them.

use std::fmt::Display;

use runtree::{Run, RunId};
use runtree_subprocess::protocol::{Operation, RunIds};

use crate::{
    app::App,
    output::{self, CommandResult},
};

/// The number of runs that one `show` operation reads, which bounds the size of its response.
const SHOW_BATCH_SIZE: usize = 256;

/// Reads one run. It works inside an activity too.
pub(super) async fn get_run(app: &mut App, run_id: RunId) -> CommandResult<Run> {
    let operation = Operation::Show(run_id.into());
    let [run] = app.execute_operation(operation).await?;
    Ok(run)
}

/// Prints `run_ids`, or with `--json` the records of those runs.
pub(super) async fn print_run_ids(app: &mut App, run_ids: &[RunId]) -> CommandResult {
    print_runs(app, run_ids, run_ids).await
}

/// Prints `text_lines`, or with `--json` the records of `run_ids`.
pub(super) async fn print_runs(
    app: &mut App,
    run_ids: &[RunId],
    text_lines: &[impl Display],
) -> CommandResult {
    if !app.is_json_output() {
        return output::print_lines(text_lines);
    }
    for batch in run_ids.chunks(SHOW_BATCH_SIZE) {
        let operation = Operation::Show(RunIds { ids: batch.to_vec() });
        let runs: Vec<Run> = app.execute_operation(operation).await?;
        output::print_json_lines(runs)?;
    }
    Ok(())
}
