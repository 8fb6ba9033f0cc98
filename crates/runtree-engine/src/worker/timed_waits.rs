//! Durable sleeps, and waits for signals.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use runtree_core::{
    Code, Json, Millis,
    journal::{Operation, Recorded},
    limits,
    schema::{OperationKind, OperationResult},
    signal::{IfAbsent, TakeSignal, Validator, derive_signal_topic_id},
    to_millis,
};

use super::{
    attempt::Attempt,
    journal::UndeliveredOperation,
    operation::build_attempt_over_error,
    wait_state::{WaitKind, WakeOn},
};
use crate::Result;

/// How often a wait reads its mailbox, in case a notification was lost.
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_mins(1);

/// When a sleep ends.
#[derive(Clone, Copy)]
pub enum SleepEnd {
    After(Duration),
    At(Millis),
}

struct SignalWait<'a> {
    attempt: &'a Arc<Attempt>,
    operation: Operation,
    validate: Validator,
}

/// The deadline in `recorded`, if the operation is still waiting.
pub(super) fn get_recorded_deadline(recorded: &Recorded) -> Option<Millis> {
    match recorded {
        Recorded::Result(OperationResult::Waiting { deadline }) => Some(*deadline),
        _ => None,
    }
}

fn is_open(recorded: &Recorded) -> bool {
    *recorded == Recorded::Nothing || get_recorded_deadline(recorded).is_some()
}

impl SignalWait<'_> {
    /// Consumes a signal if there is one and the wait has no result yet. Returns what is recorded
    /// afterwards.
    async fn take_signal(&self, if_absent: IfAbsent) -> Result<Recorded> {
        let attempt = self.attempt.clone();

        let operation = self.operation.clone();
        let validate = self.validate;
        // A separate task, because a signal that leaves the mailbox must reach the journal's index.
        let task = self.attempt.session.worker.runtime.spawn(async move {
            let _lock = attempt.get_recorded_operations().signal_lock.lock().await;
            let journal = attempt.load_journal().await?;
            let (write, commit) = {
                let mut journal = journal.lock();
                let recorded = journal.get_recorded(&operation);
                if !is_open(&recorded) {
                    return Ok(recorded);
                }
                let placeholder = OperationResult::Value(Json::null());
                let write = journal.prepare_write(&operation, Some(placeholder));
                let (run_id, attempt_number) = (attempt.run.id, attempt.run.attempt);
                let command = TakeSignal {
                    run_id,
                    attempt: attempt_number,
                    write: write.clone(),
                    validate,
                    if_absent,
                };
                (write, attempt.engine().committer.commit_command(run_id.shard(), command))
            };
            let entry = commit.await?;
            let mut journal = journal.lock();
            match entry {
                Some(entry) => journal.insert_entry(write.position, entry),
                None => journal.cancel_write(&write),
            }
            Ok(journal.get_recorded(&operation))
        });
        task.await.unwrap_or_else(|_| Err(build_attempt_over_error()))
    }

    /// Returns the deadline of a wait whose entry may still have that of a dropped wait.
    async fn record_own_deadline(&self, timeout: Duration) -> Result<Millis> {
        let timeout_ms = to_millis(timeout);
        let name = format!("{} +{timeout_ms}", self.operation.name);
        let (operation, recorded) =
            self.attempt.begin_recorded(OperationKind::Wait, name.into()).await?;
        if let Some(deadline) = get_recorded_deadline(&recorded) {
            return Ok(deadline);
        }
        let deadline = self.attempt.engine().clock.now() + timeout_ms;
        self.attempt
            .record_results(vec![(operation, Some(OperationResult::Waiting { deadline }))])
            .await?;
        Ok(deadline)
    }

    async fn wait_for_result(
        &self,
        recorded: Recorded,
        timeout: Option<Duration>,
    ) -> Result<Recorded> {
        let attempt = self.attempt;
        let engine = attempt.engine();
        let mut subscription = engine
            .notifications
            .subscribe_to_topic(derive_signal_topic_id(attempt.run.id, &self.operation.name));
        let recorded_deadline = match timeout {
            Some(timeout) if self.operation.follows_abandoned => {
                Some(self.record_own_deadline(timeout).await?)
            }
            _ => get_recorded_deadline(&recorded),
        };
        let deadline = timeout
            .map(|timeout| recorded_deadline.unwrap_or(engine.clock.now() + to_millis(timeout)));
        let get_if_absent = |is_deadline_recorded: bool| match deadline {
            Some(deadline) if deadline <= engine.clock.now() => IfAbsent::Timeout,
            Some(deadline) if !is_deadline_recorded => IfAbsent::Deadline(deadline),
            _ => IfAbsent::Nothing,
        };
        let recorded = self.take_signal(get_if_absent(recorded_deadline.is_some())).await?;
        if !is_open(&recorded) {
            return Ok(recorded);
        }
        let wake_on = WakeOn {
            signal_name: Some(self.operation.name.clone()),
            deadline,
            ..WakeOn::default()
        };
        let (guard, _) = attempt.begin_wait(WaitKind::DeadlockFree, None, wake_on)?;
        let wait = async {
            loop {
                guard.allow_suspension();
                let poll_interval = engine.config.get_poll_interval(SIGNAL_POLL_INTERVAL);
                tokio::select! {
                    biased;
                    () = subscription.wait_for_notification(poll_interval) => {}
                    () = attempt.sleep_until_deadline(deadline) => {}
                }
                // A suspension must not overlook a signal that this commit consumes.
                guard.prevent_suspension().await?;
                let recorded = self.take_signal(get_if_absent(true)).await?;
                if !is_open(&recorded) {
                    return Ok(recorded);
                }
            }
        };
        guard.run_wait(pin!(wait)).await
    }
}

impl Attempt {
    /// Returns when the state store's clock has reached `deadline`, or never if there is none.
    async fn sleep_until_deadline(&self, deadline: Option<Millis>) {
        let Some(deadline) = deadline else { return pending().await };
        while let remaining_ms @ 1.. = deadline.saturating_sub(self.engine().clock.now()) {
            tokio::time::sleep(Duration::from_millis(remaining_ms)).await;
        }
    }

    /// Waits until the deadline that the first attempt to reach this sleep has recorded.
    pub fn sleep(self: Arc<Self>, end: SleepEnd) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let _guard = self.begin_operation("sleep").await?;
            let (name, deadline) = match end {
                SleepEnd::After(duration) => {
                    let duration_ms = to_millis(duration);
                    (format!("+{duration_ms}"), self.engine().clock.now() + duration_ms)
                }
                SleepEnd::At(deadline) => (deadline.to_string(), deadline),
            };
            let deadline = match self.begin_recorded(OperationKind::Sleep, name.into()).await? {
                (_, Recorded::Result(OperationResult::Value(deadline))) => deadline.decode()?,
                (operation, _) => {
                    self.record_value(operation, Json::encode(&deadline)?).await?;
                    deadline
                }
            };
            if deadline <= self.engine().clock.now() {
                return Ok(());
            }
            let wake_on = WakeOn { deadline: Some(deadline), ..WakeOn::default() };
            let (guard, _) = self.begin_wait(WaitKind::DeadlockFree, None, wake_on)?;
            guard.allow_suspension();
            let sleep = async {
                self.sleep_until_deadline(Some(deadline)).await;
                Ok(())
            };
            guard.run_wait(pin!(sleep)).await
        })
    }

    /// Consumes the oldest signal `name` that `validate` accepts. Returns `None` if there is none
    /// within `timeout`.
    pub fn wait_for_signal(
        self: Arc<Self>,
        name: Arc<str>,
        timeout: Option<Duration>,
        validate: Validator,
    ) -> BoxFuture<'static, Result<Option<Json>>> {
        Box::pin(async move {
            let _guard = self.begin_operation("wait_for_signal").await?;
            limits::validate_name(&name).map_err(|error| error.with_context("the signal"))?;
            let (operation, mut recorded) =
                self.begin_recorded(OperationKind::Signal, name).await?;
            // If the wait is dropped, the next one gets the signal that it may have consumed.
            let mut undelivered = UndeliveredOperation {
                attempt: &self,
                operation: operation.clone(),
                is_delivered: false,
            };
            let wait = SignalWait { attempt: &self, operation, validate };
            if is_open(&recorded) {
                recorded = wait.wait_for_result(recorded, timeout).await?;
            }
            undelivered.is_delivered = true;
            match recorded {
                Recorded::Result(OperationResult::Value(value)) => Ok(Some(value)),
                Recorded::Result(OperationResult::Failure { failure, .. }) => {
                    Err(Code::InvalidInput.with_message(failure.message))
                }
                _ if timeout.is_some() => Ok(None),
                _ => Err(Code::InvalidInput.with_message(format!(
                    "the wait for the signal `{}` timed out in an earlier attempt, but now has no timeout",
                    wait.operation.name
                ))),
            }
        })
    }
}
