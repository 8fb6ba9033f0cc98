//! Resumes a run that a replay mismatch has blocked.

use std::sync::Arc;

use crate::{
    lifecycle::schedule_run,
    schema::{MismatchDecision, Run},
    transaction::{Command, Transaction},
    types::{Code, Id, Problem},
};

/// Starts another attempt. Without a `decision`, the same mismatch blocks the run again.
pub struct ResumeRun {
    pub run_id: Id,
    pub decision: Option<MismatchDecision>,
}

impl Command for ResumeRun {
    type Output = Arc<Run>;

    fn apply(&self, tx: &mut Transaction) -> Result<Arc<Run>, Problem> {
        let run = tx.read_existing_run(self.run_id)?;
        if !run.is_blocked_by_mismatch() {
            return Err(Code::WrongStatus.with_message(format!(
                "run {} is {} and has no replay mismatch, so there is nothing to resume",
                run.id, run.status
            )));
        }
        let mut run = Run::clone(&run);
        let mismatch = &mut run.metadata_mut().mismatch;
        match (mismatch.as_mut(), self.decision) {
            (Some(mismatch), Some(decision)) => mismatch.decision = Some(decision),
            _ => *mismatch = None,
        }
        run.error = None;
        schedule_run(tx, &mut run, 0);
        Ok(tx.write_run(run))
    }
}
