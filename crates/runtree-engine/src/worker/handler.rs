//! The interface between a worker and the code of its activities.

use std::sync::{Arc, atomic::AtomicIsize};

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use runtree_core::{
    AdmissionState, Code, Definition, FailureKind, Json, Problem, Run,
    catalog::normalize_definition,
};

use super::attempt::Attempt;

/// The code of an activity, with its input and output as JSON.
pub trait Handler: Send + Sync {
    /// Executes one attempt. The future is dropped if the run is cancelled, the attempt times out
    /// or the worker stops.
    fn execute(
        &self,
        attempt: Arc<Attempt>,
        input: Json,
    ) -> BoxFuture<'static, Result<Json, AttemptError>>;
}

impl<F> Handler for F
where
    F: Fn(Arc<Attempt>, Json) -> BoxFuture<'static, Result<Json, AttemptError>> + Send + Sync,
{
    fn execute(
        &self,
        attempt: Arc<Attempt>,
        input: Json,
    ) -> BoxFuture<'static, Result<Json, AttemptError>> {
        self(attempt, input)
    }
}

/// The error with which an attempt or a step failed.
pub struct AttemptError {
    pub kind: FailureKind,
    pub message: String,
    /// Whether the run fails even if it has attempts left.
    pub is_permanent: bool,
}

impl AttemptError {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), is_permanent: false }
    }

    pub fn from_invalid_input(error: Problem) -> Self {
        Self {
            kind: FailureKind::InvalidInput,
            ..error.with_context("the input is invalid").into()
        }
    }
}

impl From<Problem> for AttemptError {
    fn from(error: Problem) -> Self {
        Self {
            kind: FailureKind::Error,
            message: error.to_string(),
            is_permanent: is_permanent_failure(&error),
        }
    }
}

/// Whether another attempt would make the same request and get the same error.
pub fn is_permanent_failure(error: &Problem) -> bool {
    matches!(
        error.code(),
        Code::CallFailed
            | Code::Deadlock
            | Code::InvalidInput
            | Code::KeyConflict
            | Code::OverLimit
    )
}

/// An activity that a worker can execute.
pub struct Registration {
    pub definition: Definition,
    /// `definition` with the catalog's limit and rate, if those differ from its own.
    catalog_definition: RwLock<Option<Definition>>,
    /// Whether a thread or a hook may outlive an attempt's future.
    pub may_outlive_attempt: bool,
    /// The number of its attempts that are waiting and cannot be suspended.
    pub(super) unsuspendable_count: AtomicIsize,
    pub handler: Box<dyn Handler>,
}

impl Registration {
    pub fn new(definition: Definition, handler: Box<dyn Handler>) -> Self {
        Self {
            definition: normalize_definition(definition),
            catalog_definition: RwLock::default(),
            may_outlive_attempt: false,
            unsuspendable_count: 0.into(),
            handler,
        }
    }

    /// Applies the limit and the rate of `catalog`. Those of `definition` apply where it has none.
    pub fn set_catalog_definition(&self, catalog: Option<&Definition>) {
        let merged = catalog.map(|catalog| {
            let mut merged = self.definition.clone();
            merged.limit = catalog.limit.clone().or(merged.limit);
            merged.rate = catalog.rate.or(merged.rate);
            merged
        });
        *self.catalog_definition.write() = merged.filter(|merged| *merged != self.definition);
    }

    /// Returns the admission state with which `run` must be queued again, if its submitter did not
    /// know the activity's limit or rate.
    pub fn find_bypassed_limiters(&self, run: &Run, input: &Json) -> Option<AdmissionState> {
        let catalog_definition = self.catalog_definition.read();
        let definition = catalog_definition.as_ref().unwrap_or(&self.definition);
        let required = definition.build_admission_state(input, || {
            AdmissionState::get_first_sequence_number(run.due_at)
        })?;
        AdmissionState::merge(run.metadata().admission, required)
    }
}
