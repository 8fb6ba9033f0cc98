//! Executes one attempt, from its claim to the command that records its outcome.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use runtree_core::{
    Failure, FailureKind, Payload, Run,
    lifecycle::{AttemptOutcome, FinishAttempt},
    limits,
    types::HumanDuration,
};
use tokio::{sync::OwnedSemaphorePermit, time::sleep};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;

use super::{
    attempt::Attempt,
    flow,
    handler::{AttemptError, Registration},
    operation::Interruption,
    permit::run_with_permit,
    session::Session,
};
use crate::{notification::watch::RunWatch, retry::retry_indefinitely, trace};

/// The delay before an attempt subscribes to stop requests. Most attempts end sooner, and avoid
/// that cost.
const STOP_WATCH_DELAY: Duration = Duration::from_millis(20);
/// How long a blocking activity's thread, or an instance's cleanup hook, may continue before the
/// attempt is fenced.
pub(super) const THREAD_STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// The permits with which an attempt starts.
pub(super) struct ExecutionPermits {
    pub slot: Option<OwnedSemaphorePermit>,
    /// Dropped when the attempt ends, which notifies a quarantined run's group.
    pub quarantine_token: Option<TaskTrackerToken>,
}

/// Returns the command that records the outcome, and the slot unless background work has taken it.
pub(super) async fn execute_attempt(
    session: Arc<Session>,
    run: Arc<Run>,
    permits: ExecutionPermits,
) -> (FinishAttempt, Option<OwnedSemaphorePermit>) {
    let attempt = &Arc::new(Attempt::new(session, run, permits.slot));
    let session = &attempt.session;
    let run = &attempt.run;
    if run.is_at_most_once() {
        session.worker.at_most_once_count.fetch_add(1, Relaxed);
    }
    if let Some(scope) = attempt.engine().scope.get() {
        scope.add_descendants_of(run);
    }
    let registration = &*session.worker.registrations[&run.get_routing_activity()];
    let (span, trace_context) = trace::start_attempt_span(run);
    if let Some(trace_context) = trace_context {
        let _ = attempt.span.set(Box::new(trace_context));
    }
    let result = if run.is_cancel_requested || session.stopped.is_cancelled() {
        None
    } else if let Some(error) = check_timeout_after_suspension(attempt) {
        Some(Err(error))
    } else {
        let execution = AssertUnwindSafe(invoke_handler(attempt, registration)).catch_unwind();
        let mut execution = pin!(OptionFuture::from(Some(execution.instrument(span.clone()))));
        let result = tokio::select! {
            biased;
            Some(result) = &mut execution => Some(result.unwrap_or_else(convert_panic)),
            error = async { Box::pin(wait_for_stop(attempt)).await } => error.map(Err),
        };
        // Dropping the future runs the activity's destructors, which may panic.
        let _ = catch_unwind(AssertUnwindSafe(|| execution.set(None.into())));
        result
    };

    if run.pending_replies.is_some() {
        Box::pin(attempt.engine().replier.wait_for_capacity()).await;
    }
    let (mut slot, background_work) = attempt.close();
    if let Some(completion) = background_work {
        let slot = slot.take();
        let release_task = tokio::spawn(completion.map(|_| drop(slot)));
        let release = tokio::time::timeout(THREAD_STOP_TIMEOUT, release_task);
        Box::pin(session.worker.shutdown_deadline.run_until_cancelled(release)).await;
        attempt.flush_updates(&mut attempt.state.lock());
    }
    drop(permits.quarantine_token);
    if run.is_at_most_once() {
        session.worker.at_most_once_count.fetch_sub(1, Relaxed);
    }
    let outcome = match result {
        None => get_interrupted_outcome(attempt).await,
        Some(Ok(outcome)) => outcome,
        Some(Err(error)) => AttemptOutcome::Failed {
            failure: Failure::new(error.kind, error.message),
            retries: if error.is_permanent {
                None
            } else {
                attempt.get_definition().map(|definition| definition.retries)
            },
            jitter: fastrand::u8(..),
        },
    };
    if let AttemptOutcome::Failed { failure, .. } = &outcome {
        // The failure message may contain user data, so it is stored in the run's record and not
        // logged.
        span.in_scope(|| tracing::info!(kind = %failure.kind, "an attempt failed"));
        trace::mark_attempt_failed(&span, failure.kind);
    }
    drop(span);
    let completed_call_count = attempt.children.lock().completed_call_ids.len() as u32;
    (FinishAttempt { run_id: run.id, attempt: run.attempt, outcome, completed_call_count }, slot)
}

async fn invoke_handler(
    attempt: &Arc<Attempt>,
    registration: &Registration,
) -> Result<AttemptOutcome, AttemptError> {
    let engine = attempt.engine();
    let input = match &attempt.run.input {
        Payload::Inline(input) => input.clone(),
        Payload::External => {
            Box::pin(retry_indefinitely(|| engine.reader.read_input(&attempt.run))).await?
        }
    };
    if attempt.run.is_built_in() {
        return Ok(Box::pin(flow::execute_flow_role(attempt, input)).await?);
    }
    registration.definition.validate_input(&input).map_err(AttemptError::from_invalid_input)?;
    if let Some(admission) = registration.find_bypassed_limiters(&attempt.run, &input) {
        return Ok(AttemptOutcome::NeedsAdmission(admission));
    }
    let start_activity = || {
        attempt.state.lock().has_started = true;
        registration.handler.execute(attempt.clone(), input)
    };
    let output = if attempt.has_limit() {
        Box::pin(run_with_permit(attempt, async { start_activity().await })).await?
    } else {
        start_activity().await?
    };
    limits::validate_payload_size(
        "the output",
        output.as_str().len(),
        engine.namespace.get_max_payload(),
    )?;
    Ok(AttemptOutcome::Succeeded(output))
}

/// Returns the outcome of an attempt whose code has not returned.
fn get_interrupted_outcome(attempt: &Attempt) -> BoxFuture<'_, AttemptOutcome> {
    Box::pin(async move {
        let (interruption, has_started) = {
            let mut state = attempt.state.lock();
            state.was_interrupted = state.interruption.is_some();
            (state.interruption.take(), state.has_started)
        };
        match interruption.map(|interruption| *interruption) {
            Some(Interruption::ReplayMismatch { failure, activity }) => {
                AttemptOutcome::ReplayMismatch { failure, activity }
            }
            // After an error, another attempt waits again.
            Some(Interruption::Suspension(plan)) => match attempt.prepare_suspension(plan).await {
                Ok(()) => AttemptOutcome::Suspended,
                Err(_) => AttemptOutcome::Stopped,
            },
            None if has_started => AttemptOutcome::Stopped,
            None => AttemptOutcome::NotStarted,
        }
    })
}

fn build_timeout_error(attempt: &Attempt) -> AttemptError {
    let timeout = HumanDuration(attempt.get_timeout().unwrap_or_default());
    AttemptError::new(
        FailureKind::Timeout,
        format!("the attempt exceeded its timeout of {timeout}"),
    )
}

/// Returns an error if the run's timeout has elapsed while it was suspended.
fn check_timeout_after_suspension(attempt: &Attempt) -> Option<AttemptError> {
    attempt.run.metadata().continuation?;
    let is_elapsed = attempt.get_timeout_deadline()? <= attempt.engine().clock.now();
    is_elapsed.then(|| build_timeout_error(attempt))
}

/// Returns when the attempt must stop: with an error if its timeout has elapsed, and with `None` if
/// it is interrupted, the session has stopped or a stop was requested.
async fn wait_for_stop(attempt: &Arc<Attempt>) -> Option<AttemptError> {
    let stop_request = async {
        sleep(STOP_WATCH_DELAY).await;
        RunWatch::wait_for_stop_request(
            &attempt.engine().notifications,
            attempt.run.id,
            attempt.run.attempt,
        )
        .await;
    };
    // Every waiting parent holds this future, so the timer, which few of them need, is boxed.
    let timer = OptionFuture::from(attempt.get_timeout_deadline().map(|deadline| {
        Box::pin(sleep(Duration::from_millis(
            deadline.saturating_sub(attempt.engine().clock.now()),
        )))
    }));
    tokio::select! {
        biased;
        () = attempt.session.stopped.cancelled() => {
            if attempt.get_suspend_after().is_some() {
                attempt.try_suspend(&mut attempt.state.lock());
            }
            None
        }
        () = stop_request => None,
        Some(()) = timer => Some(build_timeout_error(attempt)),
        () = attempt.wait_for_interruption() => None,
    }
}

fn convert_panic(panic: Box<dyn Any + Send>) -> Result<AttemptOutcome, AttemptError> {
    let message =
        panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    Err(AttemptError::new(FailureKind::Panic, message.unwrap_or("the activity panicked")))
}
