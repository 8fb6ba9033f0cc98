//! The commands with which a coordinator acts on its evaluation of a limiter.

use super::{
    delegation::try_delegate_permit,
    wait_queue::{dequeue_run, enqueue_at_current_stage},
};
use crate::{
    schema::{AdmissionStage, Index, LimiterId, LimiterPermit, Run},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Millis, Problem},
};

/// Advances the runs that were granted `permits` past `stage`.
///
/// The output is false if one of the runs, or its delegator, has ended since the permit was
/// granted, so that the limiter must be evaluated again.
pub struct AdmitRuns {
    pub stage: AdmissionStage,
    pub permits: Vec<LimiterPermit>,
}

impl Command for AdmitRuns {
    type Output = bool;

    fn apply(&self, tx: &mut Transaction) -> Result<bool, Problem> {
        let mut are_all_unfinished = true;
        for permit in &self.permits {
            let Some(run) = tx.read_unfinished_run(permit.run_id) else {
                are_all_unfinished = false;
                continue;
            };
            let Some(mut admission) = run.metadata().admission else { continue };
            let is_waiting = run.is_dispatch_blocked()
                && run.dispatch_number == permit.dispatch_number
                && admission.stage == self.stage;
            if !is_waiting {
                continue;
            }
            if let Some(delegator_id) = permit.delegator_id {
                let Some(delegator) = tx.read_unfinished_run(delegator_id) else {
                    are_all_unfinished = false;
                    continue;
                };
                if !try_delegate_permit(tx, &delegator, permit.offer_number, run.id) {
                    continue;
                }
            }
            dequeue_run(tx, &run);
            admission.stage = match self.stage {
                AdmissionStage::ConcurrencyLimit if admission.has_rate_limit => {
                    AdmissionStage::RateLimit
                }
                _ => AdmissionStage::Admitted,
            };
            let mut run = Run::clone(&run);
            run.due_at = tx.now();
            run.metadata_mut().admission = Some(admission);
            enqueue_at_current_stage(tx, &run);
            tx.write_run(run);
        }
        Ok(are_all_unfinished)
    }

    fn estimate_size_bytes(&self) -> usize {
        self.permits.len() * RUN_OVERHEAD_BYTES
    }
}

/// Schedules an evaluation of a limiter at the given time.
pub struct ScheduleLimiterCheck(pub LimiterId, pub Millis);

impl Command for ScheduleLimiterCheck {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let Self(limiter, due_at) = self;
        // The nonce is fixed, so that requests for the same time are one entry.
        tx.add_entry(Index::LimiterChecks, limiter.encode_check_entry(*due_at, 0));
        Ok(())
    }
}
