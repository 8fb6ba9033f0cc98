//! `runtree retry` and `runtree flow retry`.

use runtree::{RetryMode, RunId};
use runtree_subprocess::protocol::{Operation, RetryRequest};

use super::run_output::print_run_ids;
use crate::{
    app::App,
    output::{self, CommandResult},
};

#[derive(clap::Args)]
pub(crate) struct RetryArgs {
    id: RunId,
    /// Reuse results even if a compensation may have undone them, or a run with recoveries = 0 was
    /// interrupted
    #[arg(long, conflicts_with = "from_start")]
    keep_results: bool,
    /// Reuse nothing: execute the run and all of its children again
    #[arg(long)]
    from_start: bool,
}

pub(super) async fn retry_run(app: &mut App, args: RetryArgs) -> CommandResult {
    let mode = if args.from_start {
        Some(RetryMode::FromStart)
    } else {
        args.keep_results.then_some(RetryMode::KeepResults)
    };
    let retry = app.execute_operation(Operation::Retry(RetryRequest { ids: vec![args.id], mode }));
    let new_run_id = output::run_with_spinner("retrying", retry).await?;
    print_run_ids(app, &[new_run_id]).await
}
