//! `runtree wait`.

use std::time::Duration;

use runtree::{RunId, Status};
use runtree_subprocess::protocol::{Operation, RunOutcome, WaitRequest};

use super::run_output::print_runs;
use crate::{
    app::App,
    output::{self, CommandResult},
};

#[derive(clap::Args)]
pub(crate) struct WaitArgs {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<RunId>,
    /// Wait only for the first run to end, and print its id and its status
    #[arg(long)]
    any: bool,
    /// Exit with status 3 if the runs have not ended within this duration
    #[arg(long, value_name = "DURATION", value_parser = runtree::parse_duration)]
    timeout: Option<Duration>,
}

pub(super) async fn wait_for_runs(app: &mut App, args: WaitArgs) -> CommandResult {
    let request = WaitRequest { ids: args.ids.clone(), timeout: args.timeout.map(Into::into) };
    if args.any {
        let wait = app.execute_operation(Operation::WaitAny(request));
        let RunOutcome { id, status, .. } = output::run_with_spinner("waiting", wait).await?;
        return print_runs(app, &[id], &[format!("{id} {status}")]).await;
    }
    let operation = Operation::Wait(request.into());
    let statuses: Vec<Status> =
        output::run_with_spinner("waiting", app.execute_operation(operation)).await?;
    print_runs(app, &args.ids, &statuses).await
}
