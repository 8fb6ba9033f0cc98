//! `runtree complete`.

use runtree::{Run, RunId};
use runtree_subprocess::protocol::{CompleteRequest, FailureReport, Operation};

use super::run_output::print_runs;
use crate::{app::App, input, output::CommandResult};

#[derive(clap::Args)]
pub(crate) struct CompleteArgs {
    id: RunId,
    /// The run's output: JSON, @FILE, or - for standard input [default: null]
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    output: Option<String>,
    /// Fail the run with this error message
    #[arg(long, value_name = "TEXT", conflicts_with = "output")]
    error: Option<String>,
}

pub(super) async fn complete_run(app: &mut App, args: CompleteArgs) -> CommandResult {
    let output = input::read_optional_json("--output", args.output.as_deref())?;
    let error = args.error.map(|message| FailureReport { message, ..FailureReport::default() });
    let operation = Operation::Complete(CompleteRequest { ids: vec![args.id], output, error });
    let run: Run = app.execute_operation(operation).await?;
    print_runs(app, &[args.id], &[run.status]).await
}
