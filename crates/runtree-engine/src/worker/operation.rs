//! Tracks an attempt's operations that are in progress, and the request to stop it early.

use std::sync::Arc;

use runtree_core::{Code, Failure, Id, Problem};

use super::{attempt::Attempt, suspend::SuspensionPlan};
use crate::Result;

tokio::task_local! {
    /// The run and the name of the step whose function is executing.
    static CURRENT_STEP: (Id, Arc<str>);
}

/// Why an attempt ends before its code has returned. The code gets no error, so it runs no error
/// handler.
pub(super) enum Interruption {
    Suspension(SuspensionPlan),
    ReplayMismatch { failure: Failure, activity: Arc<str> },
}

pub(super) fn build_attempt_over_error() -> Problem {
    Code::Fenced.with_message("this attempt is over")
}

/// Builds the error for `operation`, which the function of the step `step_name` has requested.
fn build_inside_step_error(operation: &str, step_name: &str) -> Problem {
    Code::InvalidInput.with_message(format!(
        "{operation} is not allowed inside the step `{step_name}`, because a replay skips the step's \
         function; move it outside the step"
    ))
}

/// An operation in progress. It prevents suspension, except while it is idle in a wait.
pub struct OperationGuard(Arc<Attempt>);

impl Drop for OperationGuard {
    fn drop(&mut self) {
        let waits = &mut self.0.state.lock().waits;
        waits.operation_count -= 1;
        self.0.update_registration(waits);
    }
}

impl Attempt {
    /// Begins an operation that only reads, and is therefore allowed inside a step.
    pub fn begin_read(self: &Arc<Self>) -> OperationGuard {
        let waits = &mut self.state.lock().waits;
        waits.operation_count += 1;
        self.update_registration(waits);
        OperationGuard(self.clone())
    }

    /// Begins `operation`, which is named in an error. It fails inside a step.
    pub async fn begin_operation(
        self: &Arc<Self>,
        operation: &'static str,
    ) -> Result<OperationGuard> {
        if let Ok((run_id, step_name)) = CURRENT_STEP.try_with(Clone::clone)
            && run_id == self.run.id
        {
            return Err(build_inside_step_error(operation, &step_name));
        }
        let guard = self.begin_read();
        if self.state.lock().is_ending() {
            return Err(Box::pin(self.wait_until_over()).await);
        }
        Ok(guard)
    }

    /// Returns the error for an operation of an interrupted attempt, once the attempt has ended. By
    /// then only a thread or a process can still receive it.
    pub(super) async fn wait_until_over(&self) -> Problem {
        let ended = self.ended.notified();
        if !self.is_over() {
            ended.await;
        }
        build_attempt_over_error()
    }

    /// Ends the attempt with a replay mismatch, as soon as no step is executing.
    pub(super) async fn interrupt_for_mismatch(
        &self,
        failure: Failure,
        activity: Arc<str>,
    ) -> Problem {
        let interruption = Box::new(Interruption::ReplayMismatch { failure, activity });
        self.state.lock().interruption.get_or_insert(interruption);
        self.changed.notify_waiters();
        self.wait_until_over().await
    }

    /// Returns once the attempt must end with its `interruption`.
    pub(super) async fn wait_for_interruption(self: &Arc<Self>) {
        self.wait_until(|state| {
            if std::mem::take(&mut state.waits.is_suspension_requested) {
                self.try_suspend(state);
            }
            state.interruption.is_some() && state.step_count == 0
        })
        .await;
    }
}

/// Polls `future` as the function of the step `name` of the run `run_id`.
pub(super) fn run_in_step<F: Future>(
    run_id: Id,
    name: Arc<str>,
    future: F,
) -> impl Future<Output = F::Output> {
    CURRENT_STEP.scope((run_id, name), future)
}

/// Like [`run_in_step`], for a blocking function.
pub(super) fn call_in_step<T>(run_id: Id, name: Arc<str>, function: impl FnOnce() -> T) -> T {
    CURRENT_STEP.sync_scope((run_id, name), function)
}
