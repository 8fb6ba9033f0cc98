//! Cancels a run.

use std::sync::Arc;

use super::finalize::{request_cancellation, resume_finalization};
use crate::{
    schema::Run,
    transaction::{Command, Transaction},
    types::{Id, Problem},
};

/// Cancels a run and its started and called descendants. The output is the updated run.
///
/// A running run is only marked. It ends when its worker has stopped the attempt, or is lost.
pub struct CancelRun(pub Id);

impl Command for CancelRun {
    type Output = Arc<Run>;

    fn apply(&self, tx: &mut Transaction) -> Result<Arc<Run>, Problem> {
        let run = tx.read_existing_run(self.0)?;
        request_cancellation(tx, &run);
        Ok(resume_finalization(tx, run.id).unwrap_or(run))
    }
}
