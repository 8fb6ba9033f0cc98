//! Starts attempts.

use std::sync::Arc;

use bytes::Bytes;

use super::fail_run_if_corrupt;
use crate::{
    schema::{AttemptOwner, Index, RecordKind, Run, encode_claim_entry},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Code, Id, Problem, Status, Trace},
};

/// Starts an attempt of each of the runs that is claimable.
#[derive(Clone)]
pub struct ClaimRuns {
    pub run_ids: Vec<Id>,
    /// The activity whose queue the runs are in.
    pub activity: Arc<str>,
    pub worker_id: Id,
    pub owner: AttemptOwner,
    pub quarantine_mode: QuarantineMode,
    /// For each of `run_ids`, a trace to use if the run has none. Empty if the worker does not
    /// trace.
    pub traces: Vec<Option<Trace>>,
}

/// How a worker separates the attempts of a claim from others. See [`crate::recovery`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuarantineMode {
    /// An ordinary claim, which skips quarantined runs.
    None,
    /// They are the only quarantined attempts in the worker.
    Group,
    /// The worker starts no other run during the test window.
    Exclusive,
}

#[derive(Debug)]
pub struct ClaimedRuns {
    pub runs: Vec<Arc<Run>>,
    /// The `ClaimedAttempts` entry, which the worker removes when all of the attempts have ended.
    pub claim_entry: Option<Bytes>,
}

impl ClaimRuns {
    fn is_claimable(&self, run: &Run) -> bool {
        run.status == Status::Pending
            && !run.is_dispatch_blocked()
            && (self.quarantine_mode != QuarantineMode::None || !run.is_quarantined)
    }

    /// Whether this command has already claimed `run`, as when the response to its commit was lost.
    fn is_already_claimed(&self, run: &Run) -> bool {
        run.status == Status::Running && run.owner.as_ref() == Some(&self.owner)
    }

    /// `index` is the position of `run` in `run_ids`.
    fn start_attempt(&self, tx: &mut Transaction, run: &Run, index: usize) -> Arc<Run> {
        let now = tx.now();
        let mut run = run.clone();
        run.status = Status::Running;
        run.attempt += 1;
        run.owner = Some(self.owner.clone());
        run.started_at.get_or_insert(now);
        run.end_idle_interval(now);
        if let Some(metadata) = &mut run.metadata {
            metadata.log_tail_bytes = 0;
            if let Some(recovery) = &mut metadata.recovery {
                recovery.claimed_at = now;
                recovery.is_exclusive = self.quarantine_mode == QuarantineMode::Exclusive;
            }
        }
        if run.trace.is_none()
            && let Some(Some(trace)) = self.traces.get(index)
        {
            run.trace = Some(Box::new(trace.clone()));
        }
        tx.write_run(run)
    }
}

impl Command for ClaimRuns {
    type Output = ClaimedRuns;

    fn apply(&self, tx: &mut Transaction) -> Result<ClaimedRuns, Problem> {
        // The reaper revokes the permission before it reclaims a worker's attempts, so no claim can
        // be committed after it has listed them.
        let permission_id = self.worker_id.with_shard(tx.shard());
        if tx.read_record(RecordKind::ClaimPermission.to_key(permission_id)).is_none() {
            return Err(Code::Fenced.with_message("the worker's lease has ended"));
        }
        let mut runs = Vec::with_capacity(self.run_ids.len());
        for (index, run_id) in self.run_ids.iter().enumerate() {
            let Some(run) = tx.read_run(*run_id) else {
                fail_run_if_corrupt(tx, *run_id, &self.activity);
                continue;
            };
            if self.is_claimable(&run) {
                runs.push(self.start_attempt(tx, &run, index));
            } else if self.is_already_claimed(&run) {
                // A merged message may list a run twice: as first published, and as republished.
                let is_listed = runs.iter().any(|claimed| claimed.id == run.id);
                if !is_listed {
                    runs.push(run);
                }
            }
        }
        if runs.is_empty() {
            return Ok(ClaimedRuns { runs, claim_entry: None });
        }
        let attempts: Vec<_> = runs.iter().map(|run| (run.id, run.attempt)).collect();
        let claim_entry = encode_claim_entry(self.worker_id, &attempts);
        tx.add_entry(Index::ClaimedAttempts, claim_entry.clone());
        Ok(ClaimedRuns { runs, claim_entry: Some(claim_entry) })
    }

    fn estimate_size_bytes(&self) -> usize {
        self.run_ids.len() * RUN_OVERHEAD_BYTES
    }
}
