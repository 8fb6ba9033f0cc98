//! `runtree resume`.

use runtree::{MismatchDecision, Run, RunId};
use runtree_subprocess::protocol::{Operation, ResumeRequest};

use crate::{
    app::App,
    output::{self, CommandResult},
};

#[derive(clap::Args)]
pub(crate) struct ResumeArgs {
    id: RunId,
    /// Give the changed request the child of the earlier attempt, which keeps its input
    #[arg(long, conflicts_with = "start_new")]
    match_by_order: bool,
    /// Create a new child for the changed request
    #[arg(long)]
    start_new: bool,
}

pub(super) async fn resume_run(app: &mut App, args: ResumeArgs) -> CommandResult {
    let decision = if args.start_new {
        Some(MismatchDecision::StartNew)
    } else {
        args.match_by_order.then_some(MismatchDecision::MatchByOrder)
    };
    let operation = Operation::Resume(ResumeRequest { ids: vec![args.id], decision });
    let run: Run = app.execute_operation(operation).await?;
    if app.is_json_output() {
        output::print_json_lines([run])
    } else {
        output::print_lines([run.status])
    }
}
