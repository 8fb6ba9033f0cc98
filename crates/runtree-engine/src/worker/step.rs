//! Steps: functions that execute inside an attempt, and whose results later attempts reuse.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use opentelemetry::global::BoxedSpan;
use runtree_core::{
    Code, Failure, Json,
    journal::{Operation, Recorded},
    limits,
    schema::{OperationKind, OperationResult},
};

use super::{
    attempt::Attempt,
    handler::AttemptError,
    operation::{OperationGuard, call_in_step, run_in_step},
};
use crate::{Result, trace};

pub type StepResult = std::result::Result<Json, AttemptError>;

pub enum StepStart {
    /// An earlier attempt has executed the step.
    Recorded(StepResult),
    Execute(ExecutingStep),
}

/// A step that has no recorded result. If it is dropped, the next step of its name takes its place.
pub struct ExecutingStep {
    attempt: Arc<Attempt>,
    operation: Operation,
    is_finished: bool,
    _span: Option<Box<BoxedSpan>>,
    _guard: OperationGuard,
}

pub(super) fn to_step_result(result: OperationResult) -> Option<StepResult> {
    match result {
        OperationResult::Value(value) => Some(Ok(value)),
        OperationResult::Failure { failure: Failure { kind, message, .. }, is_permanent } => {
            Some(Err(AttemptError { kind, message, is_permanent }))
        }
        OperationResult::Run(..) | OperationResult::Waiting { .. } => None,
    }
}

impl Attempt {
    pub fn begin_step(self: Arc<Self>, name: Arc<str>) -> BoxFuture<'static, Result<StepStart>> {
        Box::pin(async move {
            let guard = self.begin_operation("step").await?;
            limits::validate_key(&name).map_err(|error| error.with_context("the step's name"))?;
            self.load_journal().await?;
            if !self.get_recorded_operations().executing_steps.lock().insert(name.clone()) {
                return Err(Code::InvalidInput.with_message(format!(
                    "a step named `{name}` is already executing; give concurrent steps different \
                     names, so that a replay can tell them apart"
                )));
            }
            let begun = self.begin_recorded(OperationKind::Step, name.clone()).await;
            let operation = match begun {
                Ok((operation, Recorded::Nothing)) => operation,
                begun => {
                    self.get_recorded_operations().executing_steps.lock().remove(&name);
                    let Recorded::Result(result) = begun?.1 else {
                        unreachable!("a step has no timeout")
                    };
                    return Ok(StepStart::Recorded(
                        to_step_result(result).expect("a step has a value or a failure"),
                    ));
                }
            };
            self.state.lock().step_count += 1;
            let span = trace::start_operation_span(self.get_trace(), || format!("step {name}"));
            let step = ExecutingStep {
                attempt: self.clone(),
                operation,
                is_finished: false,
                _span: span.map(Box::new),
                _guard: guard,
            };
            // The attempt may have ended while the journal was loaded.
            if self.state.lock().is_ending() {
                drop(step);
                return Err(self.wait_until_over().await);
            }
            Ok(StepStart::Execute(step))
        })
    }
}

impl ExecutingStep {
    /// Polls the step's `function`, in which other operations of the run fail.
    pub fn run_function<F: Future>(&self, function: F) -> impl Future<Output = F::Output> + use<F> {
        run_in_step(self.attempt.run.id, self.operation.name.clone(), function)
    }

    /// Like [`ExecutingStep::run_function`], for a blocking function.
    pub fn call_function<T>(&self, function: impl FnOnce() -> T) -> T {
        call_in_step(self.attempt.run.id, self.operation.name.clone(), function)
    }

    /// Records `result`. Once it is durable, returns it in the form that a replay gives.
    pub fn finish(mut self, result: StepResult) -> BoxFuture<'static, Result<StepResult>> {
        Box::pin(async move {
            let max_bytes = self.attempt.engine().namespace.get_max_payload();
            let result = result.and_then(|value| {
                let subject = format!("the result of the step `{}`", self.operation.name);
                limits::validate_payload_size(&subject, value.as_str().len(), max_bytes)?;
                Ok(value)
            });
            let result = match result {
                Ok(value) => OperationResult::Value(value),
                Err(AttemptError { kind, message, is_permanent }) => {
                    OperationResult::Failure { failure: Failure::new(kind, message), is_permanent }
                }
            };
            self.is_finished = true;
            self.attempt
                .record_results(vec![(self.operation.clone(), Some(result.clone()))])
                .await?;
            Ok(to_step_result(result).expect("a step has a value or a failure"))
        })
    }
}

impl Drop for ExecutingStep {
    fn drop(&mut self) {
        let attempt = &self.attempt;
        if let Some(journal) = attempt.get_loaded_journal().filter(|_| !self.is_finished) {
            journal.lock().abandon_operation(&self.operation);
        }
        attempt.get_recorded_operations().executing_steps.lock().remove(&self.operation.name);
        let mut state = attempt.state.lock();
        state.step_count -= 1;
        if state.interruption.is_some() {
            attempt.changed.notify_waiters();
        }
    }
}
