//! `runtree cancel`.

use runtree::{Run, RunId, Status};
use runtree_subprocess::protocol::Operation;

use super::run_output::print_runs;
use crate::{
    app::App,
    output::{self, CommandResult},
};

pub(super) async fn cancel_run(app: &mut App, run_id: RunId) -> CommandResult {
    let operation = Operation::Cancel(run_id.into());
    let run: Run = app.execute_operation(operation).await?;
    let final_status = match run.status {
        // The attempt is still stopping, but the run can only end as cancelled.
        Status::Running => Status::Cancelled,
        status => status,
    };
    print_runs(app, &[run_id], &[final_status]).await?;
    if final_status != Status::Cancelled {
        output::print_notice(
            "the run had already ended; its unfinished started descendants are cancelled",
        );
    }
    Ok(())
}
