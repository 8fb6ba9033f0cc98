//! Executes a [`Workflow`], and reports the result of each operation to the oracle.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use runtree::{Code, Context, Error, Problem, Result, RunId, When};
use tokio::time::{Instant, sleep};

use super::{
    flows::ITEM,
    start_attempt,
    workflow::{
        ACTIVITIES, Action, Operation, PEER_SIGNAL_NAME, RunBatch, SignalValue, WORKFLOW_INBOX,
        Workflow,
    },
};
use crate::{
    oracle::{Observation, OperationRef, Oracle},
    process::Process,
};

struct WorkflowAttempt {
    cx: Context,
    process: Arc<Process>,
    is_deployed: bool,
    started_ids: Mutex<Vec<RunId<u32>>>,
}

/// What an operation gave, and the error with which the workflow then fails, if any.
type OperationOutcome = (Observation, Option<Error>);

fn has_code(error: &Error, codes: &[Code]) -> bool {
    error.downcast_ref::<Problem>().is_some_and(|problem| codes.contains(&problem.code()))
}

pub async fn execute_workflow(
    cx: Context,
    workflow: Workflow,
    process: Arc<Process>,
) -> Result<u32> {
    start_attempt(&cx, &process).await;
    let is_deployed = Instant::now() >= process.simulation.deployed_at;
    let attempt = WorkflowAttempt { cx, process, is_deployed, started_ids: Mutex::default() };
    for (stage_index, stage) in workflow.stages.into_iter().enumerate() {
        let execute = |operation| attempt.execute_operation(stage_index, operation);
        join_all(stage.into_iter().map(execute)).await.into_iter().collect::<Result>()?;
    }
    Ok(attempt.cx.attempt())
}

impl WorkflowAttempt {
    fn lock_oracle(&self) -> MutexGuard<'_, Oracle> {
        self.process.simulation.oracle.lock()
    }

    async fn execute_operation(&self, stage_index: usize, operation: Operation) -> Result {
        let Operation { id, action } = operation;
        let (run_id, attempt) = (self.cx.id().to_raw(), self.cx.attempt());
        let operation = OperationRef { run_id, attempt, stage_index, id };
        let duration_ms = match action {
            Action::Sleep { duration_ms } => Some(duration_ms),
            Action::WaitForSignal { timeout_ms, .. } | Action::Wait { timeout_ms, .. } => {
                timeout_ms
            }
            _ => None,
        };
        self.lock_oracle().begin_operation(operation, duration_ms);
        match self.execute_action(operation, action).await {
            Ok((observation, error)) => {
                self.lock_oracle().end_operation(operation, observation);
                error.map_or(Ok(()), Err)
            }
            Err(error) => {
                self.lock_oracle().check_unexpected_error(operation, &error);
                Err(error)
            }
        }
    }

    /// Fails only with an error that the workflow does not expect.
    async fn execute_action(
        &self,
        operation: OperationRef,
        action: Action,
    ) -> Result<OperationOutcome> {
        let cx = &self.cx;
        let observation = match action {
            Action::Step { name, duration_ms, failure_count, is_failure_handled } => {
                let (observation, error) =
                    self.execute_step(operation, &name, duration_ms, failure_count).await?;
                return Ok((observation, error.filter(|_| !is_failure_handled)));
            }
            Action::Call { mut children, is_failure_handled, changes_input } => {
                if changes_input && self.is_deployed {
                    self.lock_oracle().record_input_change(operation.run_id);
                    for workflow in &mut children.workflows {
                        workflow.has_added_field = true;
                    }
                }
                let error = self.call_children(operation, children).await?;
                return Ok((Observation::ChildrenCreated, error.filter(|_| !is_failure_handled)));
            }
            Action::Fail { failure_count } => {
                let is_failure = self.lock_oracle().count_execution(operation) <= failure_count;
                return Ok((Observation::Nothing, is_failure.then(|| "injected failure".into())));
            }
            Action::Sleep { duration_ms } => {
                cx.sleep(Duration::from_millis(duration_ms)).await?;
                Observation::SleepEnded
            }
            Action::WaitForSignal { name, timeout_ms } => {
                self.wait_for_signal(name, timeout_ms.map(Duration::from_millis)).await?
            }
            Action::SendSignal => self.send_signal(operation).await?,
            Action::Start { children, is_detached } => {
                self.start_children(operation, children, is_detached).await?
            }
            Action::Wait { is_for_any, timeout_ms } => {
                self.wait_for_children(is_for_any, timeout_ms.map(Duration::from_millis)).await?
            }
            Action::WaitForOtherTree(id) => match cx.wait(id).await {
                Ok(outcome) => {
                    self.lock_oracle().check_wait_result(id.cast(), outcome.status());
                    Observation::OtherTreeEnded
                }
                Err(_) if self.lock_oracle().is_deleted(id.to_raw()) => Observation::Nothing,
                Err(error) => return Err(error),
            },
            Action::QueueAfterOtherTree(id) => {
                match cx.queue_after(ITEM, self.derive_item(operation), id).await {
                    Ok(_) => Observation::EffectPerformed,
                    Err(_) if self.lock_oracle().is_deleted(id.to_raw()) => Observation::Nothing,
                    Err(error) => return Err(error),
                }
            }
            Action::Push => {
                let item = self.derive_item(operation);
                cx.push(WORKFLOW_INBOX, item).await?;
                self.lock_oracle().pushed_items.push(item);
                Observation::EffectPerformed
            }
            Action::QueueCompensation(workflow) => {
                let child = cx.queue(ACTIVITIES[0], workflow).when(When::Failure).await?;
                self.lock_oracle().record_queued_child(child.id(), cx.attempt());
                Observation::ChildrenCreated
            }
        };
        Ok((observation, None))
    }

    /// Returns an item that is the same in every attempt, and in each retry that reuses results.
    fn derive_item(&self, operation: OperationRef) -> u32 {
        let lineage_id = self.lock_oracle().get_lineage_id(operation.run_id);
        BuildHasherDefault::<DefaultHasher>::new().hash_one((lineage_id, operation.id)) as u32
    }

    /// The step's value, or its error's message, is the number that the oracle gave its execution.
    async fn execute_step(
        &self,
        operation: OperationRef,
        name: &str,
        duration_ms: u64,
        failure_count: u32,
    ) -> Result<OperationOutcome> {
        let function = async || {
            let execution_number = self.lock_oracle().begin_step(operation);
            let is_failure = self.lock_oracle().count_execution(operation) <= failure_count;
            sleep(Duration::from_millis(duration_ms)).await;
            if is_failure { Err(execution_number.to_string().into()) } else { Ok(execution_number) }
        };
        match self.cx.step(name, function).await {
            Ok(execution_number) => Ok((Observation::StepSucceeded(execution_number), None)),
            Err(error) => match error.to_string().parse() {
                Ok(execution_number) => {
                    Ok((Observation::StepFailed(execution_number), Some(error)))
                }
                Err(_) => Err(error),
            },
        }
    }

    async fn wait_for_signal(
        &self,
        name: String,
        timeout: Option<Duration>,
    ) -> Result<Observation> {
        loop {
            let wait = self.cx.wait_for_signal::<SignalValue>(&name);
            let result = match timeout {
                Some(timeout) => wait.timeout(timeout).await,
                None => wait.await.map(Some),
            };
            match result {
                Ok(Some(value)) => return Ok(Observation::SignalReceived(name, value)),
                Ok(None) => return Ok(Observation::TimedOut),
                Err(error) if error.to_string().contains("wrong type") => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn send_signal(&self, operation: OperationRef) -> Result<Observation> {
        let last_child_id = self.started_ids.lock().last().map(|id| id.cast());
        let Some(target_id) = last_child_id.or(self.cx.parent_id()) else {
            return Ok(Observation::Nothing);
        };
        let lineage_id = self.lock_oracle().get_lineage_id(operation.run_id);
        let value = SignalValue { sender: format!("{lineage_id}/{}", operation.id), index: 0 };
        match self.cx.send_signal(target_id, PEER_SIGNAL_NAME, &value).await {
            Ok(_) => {
                self.lock_oracle().check_signal_stored(PEER_SIGNAL_NAME, &value);
                Ok(Observation::SignalSent)
            }
            Err(error) if has_code(&error, &[Code::WrongStatus, Code::UnknownRun]) => {
                Ok(Observation::Nothing)
            }
            Err(error) => Err(error),
        }
    }

    async fn start_children(
        &self,
        operation: OperationRef,
        children: RunBatch,
        is_detached: bool,
    ) -> Result<Observation> {
        let mut request = self.cx.start_all(children.get_activity(), children.workflows);
        if let Some(timeout_ms) = children.timeout_ms {
            request = request.timeout(Duration::from_millis(timeout_ms));
        }
        for id in if is_detached { request.detached() } else { request }.await? {
            self.lock_oracle().check_started_child(operation, id.to_raw());
            self.started_ids.lock().push(id);
        }
        Ok(Observation::ChildrenCreated)
    }

    /// Returns the error of a child that did not succeed.
    async fn call_children(
        &self,
        operation: OperationRef,
        children: RunBatch,
    ) -> Result<Option<Error>> {
        let workflow_ids = Vec::from_iter(children.workflows.iter().map(|workflow| workflow.id));
        let is_input_changed = children.workflows[0].has_added_field;
        let mut request = self.cx.call_all(children.get_activity(), children.workflows);
        if let Some(timeout_ms) = children.timeout_ms {
            request = request.timeout(Duration::from_millis(timeout_ms));
        }
        let result = match request.await {
            Err(error) if !has_code(&error, &[Code::CallFailed]) => return Err(error),
            result => result,
        };
        self.lock_oracle().check_call_result(
            operation,
            &workflow_ids,
            is_input_changed,
            result.as_deref().ok(),
        );
        Ok(result.err())
    }

    async fn wait_for_children(
        &self,
        is_for_any: bool,
        timeout: Option<Duration>,
    ) -> Result<Observation> {
        let (cx, ids) = (&self.cx, self.started_ids.lock().clone());
        if ids.is_empty() {
            return Ok(Observation::Nothing);
        }
        if is_for_any {
            let first = match timeout {
                Some(timeout) => cx.wait_any_timeout(ids.clone(), timeout).await?,
                None => Some(cx.wait_any(ids.clone()).await?),
            };
            let Some((first_id, outcome)) = first else { return Ok(Observation::TimedOut) };
            self.lock_oracle().check_wait_result(first_id.cast(), outcome.status());
            return Ok(Observation::FirstEnded(ids.iter().position(|id| *id == first_id).unwrap()));
        }
        let outcomes = match timeout {
            Some(timeout) => cx.wait_all_timeout(ids.clone(), timeout).await?,
            None => Some(cx.wait_all(ids.clone()).await?),
        };
        let Some(outcomes) = outcomes else { return Ok(Observation::TimedOut) };
        assert_eq!(outcomes.len(), ids.len());
        for (id, outcome) in ids.iter().zip(outcomes) {
            self.lock_oracle().check_wait_result(id.cast(), outcome.status());
        }
        Ok(if timeout.is_some() { Observation::AllEndedInTime } else { Observation::Nothing })
    }
}
