//! Ends an attempt.

use std::sync::Arc;

use super::{append_log_line, end_run, finalize::CallState, payload::store_output, schedule_run};
use crate::{
    journal, limiter, recovery,
    schema::{AdmissionState, MismatchState, Run},
    suspension,
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Failure, Id, Json, Millis, Problem, Retries, Status},
};

/// How an attempt ended.
#[derive(Clone, Debug)]
pub enum AttemptOutcome {
    Succeeded(Json),
    Failed {
        failure: Failure,
        /// `None` if the failure is permanent.
        retries: Option<Retries>,
        /// A random number: the 1024ths of the back-off to add to it.
        jitter: u8,
    },
    /// It was stopped, by a shutdown or a cancellation, after its code may have started.
    Stopped,
    /// It was stopped before its code started.
    NotStarted,
    /// The `before` hook of its flow has skipped it.
    Skipped,
    /// It was not started, because its submitter did not know of these limits of its activity.
    NeedsAdmission(AdmissionState),
    /// It was stopped in a wait, after [`PrepareSuspension`](crate::suspension::PrepareSuspension).
    Suspended,
    /// It was stopped because it requested a child of `activity` with a changed input.
    ReplayMismatch {
        failure: Failure,
        activity: Arc<str>,
    },
}

/// Records the outcome of an attempt. It has no effect if `attempt` is stale.
pub struct FinishAttempt {
    pub run_id: Id,
    pub attempt: u32,
    pub outcome: AttemptOutcome,
    /// The number of distinct calls whose call trees the attempt saw complete. If that is all of
    /// them, finalization need not read any.
    pub completed_call_count: u32,
}

/// What follows an attempt.
enum NextStep {
    End(Status),
    RetryAfter(Millis),
    Suspend,
    AwaitResume,
}

impl FinishAttempt {
    /// Records the outcome in `run`, except for its status.
    fn record_outcome(&self, tx: &mut Transaction, run: &mut Run) -> NextStep {
        if run.is_cancel_requested {
            // The cancellation was acknowledged, so its requester may rely on the failure children.
            return NextStep::End(Status::Cancelled);
        }
        match &self.outcome {
            AttemptOutcome::Succeeded(output) => {
                store_output(tx, run, output);
                run.error = None;
                NextStep::End(Status::Succeeded)
            }
            AttemptOutcome::Failed { failure, retries, jitter } => {
                run.failure_count += 1;
                run.error = Some(Box::new(failure.clone()));
                let has_returned = true;
                recovery::end_quarantine(run, has_returned);
                if let Some(metadata) = &mut run.metadata {
                    metadata.continuation = None;
                }
                let backoff_ms = retries
                    .and_then(|retries| retries.compute_backoff_ms(run.failure_count, *jitter));
                let Some(backoff_ms) = backoff_ms else { return NextStep::End(Status::Failed) };
                journal::discard_tentative_entries(tx, run);
                append_log_line(tx, run, format!("{failure}; retrying in {backoff_ms} ms"));
                NextStep::RetryAfter(backoff_ms)
            }
            AttemptOutcome::Suspended => NextStep::Suspend,
            AttemptOutcome::ReplayMismatch { failure, activity } => {
                run.metadata_mut().continuation = None;
                run.metadata_mut().mismatch = Some(Box::new(MismatchState {
                    activity: activity.clone(),
                    blocked_at: tx.now(),
                    attempt: self.attempt,
                    decision: None,
                }));
                run.error = Some(Box::new(failure.clone()));
                let has_returned = true;
                recovery::end_quarantine(run, has_returned);
                append_log_line(tx, run, failure.to_string());
                NextStep::AwaitResume
            }
            AttemptOutcome::Skipped => NextStep::End(Status::Skipped),
            AttemptOutcome::NeedsAdmission(admission) => {
                if run.get_limit_key() != admission.limit_key {
                    limiter::schedule_permit_check(tx, run);
                }
                run.metadata_mut().admission = Some(*admission);
                NextStep::RetryAfter(0)
            }
            AttemptOutcome::Stopped if run.is_at_most_once() => {
                recovery::set_interruption_error(run, "stopped");
                NextStep::End(Status::Failed)
            }
            AttemptOutcome::Stopped | AttemptOutcome::NotStarted => NextStep::RetryAfter(0),
        }
    }
}

impl Command for FinishAttempt {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let Some(run) = tx.read_run(self.run_id) else { return Ok(()) };
        let mut run = Run::clone(&run);
        if run.status == Status::Pending && run.attempt < self.attempt && !run.is_dispatch_blocked()
        {
            // A failover has lost the claim, and the run's message has been consumed.
            schedule_run(tx, &mut run, 0);
            tx.write_run(run);
            return Ok(());
        }
        if !run.is_current_attempt(self.attempt) {
            return Ok(());
        }
        match self.record_outcome(tx, &mut run) {
            NextStep::End(status) => {
                let call_state = if self.completed_call_count == run.children.call_count {
                    CallState::Complete
                } else {
                    CallState::Unknown
                };
                end_run(tx, run, status, call_state);
            }
            NextStep::RetryAfter(delay_ms) => {
                schedule_run(tx, &mut run, delay_ms);
                run.begin_retry_interval(tx.now());
                tx.write_run(run);
            }
            NextStep::Suspend => {
                suspension::release_run(tx, &mut run);
                tx.write_run(run);
            }
            NextStep::AwaitResume => {
                run.make_pending(tx.now());
                run.begin_retry_interval(tx.now());

                tx.write_run(run);
            }
        }
        Ok(())
    }

    fn estimate_size_bytes(&self) -> usize {
        match &self.outcome {
            AttemptOutcome::Succeeded(output) => RUN_OVERHEAD_BYTES + output.as_str().len(),
            _ => RUN_OVERHEAD_BYTES,
        }
    }
}
