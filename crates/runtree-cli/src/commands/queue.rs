//! `runtree queue`.

use runtree::{RunId, When};
use runtree_subprocess::protocol::{Operation, QueueCondition};

use super::run_output::print_run_ids;
use crate::{app::App, args::SubmitArgs, output::CommandResult};

#[derive(clap::Args)]
pub(crate) struct QueueArgs {
    #[command(flatten)]
    submit_args: SubmitArgs,
    /// The outcome of the other run that releases this one: success, failure (which includes
    /// cancellation) or always
    #[arg(long, default_value = "success")]
    when: When,
    /// The run that must end first [default: inside an activity, the current run]
    #[arg(long, value_name = "ID")]
    after: Option<RunId>,
}

pub(super) async fn queue_run(app: &mut App, args: QueueArgs) -> CommandResult {
    let operation = Operation::Queue {
        request: args.submit_args.into_request()?,
        condition: QueueCondition { after: args.after, when: args.when },
    };
    let run_id = app.execute_operation(operation).await?;
    print_run_ids(app, &[run_id]).await
}
