//! Manual runs, which have no code and stay pending until a client completes them.

use std::sync::Arc;

use super::{end_run, finalize::CallState, payload::store_output};
use crate::{
    schema::{AttemptOwner, Run},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Code, Failure, FailureKind, Id, Json, Problem, Status},
};

/// Fails a manual `run` whose deadline has passed.
pub(super) fn time_out_manual_run(tx: &mut Transaction, mut run: Run) {
    let failure = Failure::new(FailureKind::Timeout, "it was not completed within its timeout");
    run.error = Some(Box::new(failure));
    end_run(tx, run, Status::Failed, CallState::Complete);
}

/// Ends a manual run. Repeating the command with the same `result` has no effect.
pub struct CompleteManualRun {
    pub run_id: Id,
    /// The output, or the error message.
    pub result: Result<Json, String>,
}

impl CompleteManualRun {
    /// A manual run has no worker, so its owner's claim token is a digest of the result, by which a
    /// repeated command is recognized.
    fn build_owner(&self, compute_digest: fn(&Json) -> Id) -> AttemptOwner {
        let digest = match &self.result {
            Ok(output) => compute_digest(output),
            Err(message) => Id::from_name_parts(&["", message]),
        };
        let claim_token = u128::from_be_bytes(*digest.as_bytes()) as u64;
        AttemptOwner { worker_name: "".into(), claim_token, recoveries: 0 }
    }
}

impl Command for CompleteManualRun {
    type Output = Arc<Run>;

    fn apply(&self, tx: &mut Transaction) -> Result<Arc<Run>, Problem> {
        let run = tx.read_existing_run(self.run_id)?;
        if !run.metadata().is_manual {
            return Err(Code::WrongStatus.with_message(format!(
                "run {} belongs to `{}`, which is not a manual activity",
                run.id, run.activity
            )));
        }
        let owner = self.build_owner(Json::compute_digest);
        let is_duplicate = run.owner.as_ref().is_some_and(|stored_owner| {
            *stored_owner == owner
                || *stored_owner == self.build_owner(Json::compute_format_1_digest)
        });
        if is_duplicate {
            return Ok(run);
        }
        if run.status != Status::Pending {
            return Err(Code::WrongStatus.with_message(format!(
                "run {} is {}; only a pending run can be completed",
                run.id, run.status
            )));
        }
        let mut run = Run::clone(&run);
        run.owner = Some(owner);
        run.started_at = Some(run.due_at);
        let status = match &self.result {
            Ok(output) => {
                store_output(tx, &mut run, output);
                Status::Succeeded
            }
            Err(message) => {
                run.error = Some(Box::new(Failure::new(FailureKind::Error, message)));
                Status::Failed
            }
        };
        Ok(end_run(tx, run, status, CallState::Complete))
    }

    fn estimate_size_bytes(&self) -> usize {
        RUN_OVERHEAD_BYTES + self.result.as_ref().map_or(0, |output| output.as_str().len())
    }
}
