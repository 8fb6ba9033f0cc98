//! `runtree progress`.

use runtree_subprocess::protocol::{Operation, ProgressRequest};

use crate::{app::App, output::CommandResult};

pub(super) async fn report_progress(app: &mut App, done: u64, total: u64) -> CommandResult {
    let operation = Operation::Progress(ProgressRequest { done, total });
    Ok(app.execute_operation(operation).await?)
}
