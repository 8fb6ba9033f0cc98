//! The wait queues in which pending runs wait for their limiters.

use bytes::Bytes;

use crate::{
    schema::{
        AdmissionStage, AdmissionState, Index, LimiterId, Run, RunBatchMessage, WaitQueueEntry,
    },
    transaction::Transaction,
    types::{Definition, Json, Millis, Status},
};

impl Definition {
    /// Builds the initial admission state of a run with `input`. Returns `None`, without calling
    /// `next_sequence_number`, if the activity has neither a concurrency limit nor a rate limit.
    pub fn build_admission_state(
        &self,
        input: &Json,
        next_sequence_number: impl FnOnce() -> u64,
    ) -> Option<AdmissionState> {
        if !self.is_limited() {
            return None;
        }
        let limit_key = self.limit.as_ref().map(|limit| limit.derive_limit_key(&self.name, input));
        Some(AdmissionState::new(limit_key, self.rate.is_some(), next_sequence_number()))
    }
}

/// Returns the limiter that `run` must pass next, and its `LimiterWaitQueues` entries: one for the
/// limiter and one for each run that may delegate its permit.
fn get_wait_queue_entries(run: &Run) -> Option<(LimiterId, Vec<Bytes>)> {
    let admission = run.metadata().admission?;
    let limiter = match admission.stage {
        AdmissionStage::ConcurrencyLimit => LimiterId::for_concurrency_limit(run)?,
        AdmissionStage::RateLimit => LimiterId::for_rate_limit(&run.activity),
        AdmissionStage::Admitted => return None,
    };
    let entry = WaitQueueEntry {
        ready_at: admission.ready_at,
        sequence_number: admission.sequence_number,
        run_id: run.id,
        dispatch_number: run.dispatch_number,
    };
    let mut entries = Vec::new();
    for (limiter_id, delegator_id) in &run.metadata().delegators {
        if *limiter_id == limiter.id {
            entries.push(entry.encode(*delegator_id));
        }
    }
    entries.push(entry.encode(limiter.id));
    Some((limiter, entries))
}

fn get_admission_mut(run: &mut Run) -> Option<&mut AdmissionState> {
    run.metadata.as_mut()?.admission.as_mut()
}

/// Sets the time by which a deferred or delayed `run` is ordered in wait queues. A run that has
/// already been pending keeps its position.
pub(crate) fn set_ready_time(run: &mut Run, ready_at: Millis) {
    if run.dispatch_number == 0
        && let Some(admission) = get_admission_mut(run)
    {
        admission.ready_at = ready_at;
    }
}

/// Adds a `run` that has become pending to its next wait queue, or dispatches it if it has none.
pub(crate) fn enqueue_run(tx: &mut Transaction, run: &mut Run) {
    // A rate limit applies to each attempt, while a concurrency permit lasts through all of them.
    if let Some(admission) = get_admission_mut(run)
        && admission.has_rate_limit
        && admission.stage == AdmissionStage::Admitted
    {
        admission.stage = AdmissionStage::RateLimit;
    }
    enqueue_at_current_stage(tx, run);
}

pub(super) fn enqueue_at_current_stage(tx: &mut Transaction, run: &Run) {
    let Some((limiter, entries)) = get_wait_queue_entries(run) else {
        tx.dispatch_run(run, RunBatchMessage::MAX_RUN_COUNT);
        return;
    };
    for entry in entries {
        tx.add_entry(Index::LimiterWaitQueues, entry);
    }
    tx.request_limiter_check(limiter);
}

pub(super) fn dequeue_run(tx: &mut Transaction, run: &Run) {
    let Some((_, entries)) = get_wait_queue_entries(run) else { return };
    for entry in entries {
        tx.remove_entry(Index::LimiterWaitQueues, entry);
    }
}

/// Removes a `run` that is about to end from its wait queues, and has its permit reassigned.
pub(crate) fn leave_limiters(tx: &mut Transaction, run: &Run) {
    if run.status == Status::Pending {
        dequeue_run(tx, run);
    }
    schedule_permit_check(tx, run);
}

/// Requests an evaluation of the concurrency limiter of `run`, whose permit may now serve another
/// run. A run that was never pending has no permit.
pub(crate) fn schedule_permit_check(tx: &mut Transaction, run: &Run) {
    if run.dispatch_number > 0
        && let Some(limiter) = LimiterId::for_concurrency_limit(run)
    {
        tx.request_limiter_check(limiter);
    }
}
