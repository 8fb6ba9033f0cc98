//! What a worker's lease grants, and what happens when it ends.

use std::sync::Arc;

use bytes::Bytes;

use crate::{
    lifecycle::{CallState, append_log_line, end_run, schedule_run},
    recovery,
    schema::{Index, Record, RecordKind, Run, decode_claim_entry},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Id, Millis, Problem, Status},
};

/// Grants or revokes a worker's permission to claim runs in the transaction's shard.
pub struct SetClaimPermission {
    pub worker_id: Id,
    pub is_granted: bool,
}

impl Command for SetClaimPermission {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let key = RecordKind::ClaimPermission.to_key(self.worker_id.with_shard(tx.shard()));
        if self.is_granted {
            tx.write_record(key, Record::ClaimPermission(self.worker_id));
        } else {
            tx.delete_record(key);
        }
        Ok(())
    }
}

/// Reclaims the attempts in one `ClaimedAttempts` entry of a worker whose claim permission has been
/// revoked. Each run becomes pending again, or ends if it is cancelled or has no recovery left.
pub struct ReclaimAttempts {
    pub claim_entry: Bytes,
    /// The latest time at which the worker can have crashed. `None` if it released its lease
    /// itself.
    pub crashed_by: Option<Millis>,
}

impl ReclaimAttempts {
    fn reclaim_attempt(&self, tx: &mut Transaction, lost_run: &Arc<Run>) {
        let Some(owner) = &lost_run.owner else { return };
        let mut run = Run::clone(lost_run);
        let mut may_recover = !run.is_at_most_once();
        if let Some(crashed_by) = self.crashed_by {
            append_log_line(tx, &mut run, format!("its worker, {}, was lost", owner.worker_name));
            if let Some(trace) = &lost_run.trace
                && trace.is_sampled()
            {
                // The crashed worker did not record the attempt's span.
                tx.record_status_span(lost_run.clone(), trace, Status::Pending);
            }
            may_recover &= recovery::record_crash(&mut run, crashed_by);
        }
        if run.is_cancel_requested {
            end_run(tx, run, Status::Cancelled, CallState::Unknown);
        } else if may_recover {
            run.begin_retry_interval(tx.now());
            schedule_run(tx, &mut run, 0);
            tx.write_run(run);
        } else {
            recovery::set_interruption_error(&mut run, "was lost");
            end_run(tx, run, Status::Failed, CallState::Unknown);
        }
        // The worker may only be paused or partitioned.
        tx.request_attempt_stop(lost_run.id);
    }
}

impl Command for ReclaimAttempts {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        for (run_id, attempt) in decode_claim_entry(&self.claim_entry) {
            if let Some(run) = tx.read_run_at_attempt(run_id, attempt) {
                self.reclaim_attempt(tx, &run);
            }
        }
        tx.remove_entry(Index::ClaimedAttempts, self.claim_entry.clone());
        Ok(())
    }

    fn estimate_size_bytes(&self) -> usize {
        decode_claim_entry(&self.claim_entry).count() * RUN_OVERHEAD_BYTES
    }
}
