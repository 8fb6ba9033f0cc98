//! The results of `queue`, `wait` and `call`.

use runtree_core::{Failure, Json, Problem, Status};
use runtree_engine::{notification::watch::EndedRun, view::RunId};
use serde::de::DeserializeOwned;

/// A child that runs after its parent has ended. It is not a [`RunId`] because the parent cannot
/// wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuedChild(pub(crate) RunId);

impl QueuedChild {
    /// Returns the child's id, to display or to pass to another run.
    pub fn id(self) -> RunId {
        self.0
    }
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome<O = Json> {
    /// The run succeeded with this output.
    Succeeded(O),
    /// The run failed with this failure.
    Failed(Failure),
    /// The run was cancelled.
    Cancelled,
    /// The run never executed, because its parent's outcome did not match its condition.
    Skipped,
}

impl<O> Outcome<O> {
    /// Returns the run's final status.
    pub fn status(&self) -> Status {
        match self {
            Self::Succeeded(_) => Status::Succeeded,
            Self::Failed(_) => Status::Failed,
            Self::Cancelled => Status::Cancelled,
            Self::Skipped => Status::Skipped,
        }
    }
}

pub(crate) fn decode_outputs<O: DeserializeOwned>(runs: Vec<EndedRun>) -> Result<Vec<O>, Problem> {
    runs.iter().map(EndedRun::decode_output).collect()
}

pub(crate) fn decode_outcomes<O: DeserializeOwned>(
    runs: Vec<EndedRun>,
) -> Result<Vec<Outcome<O>>, Problem> {
    runs.iter().map(decode_outcome).collect()
}

pub(crate) fn decode_outcome<O: DeserializeOwned>(ended: &EndedRun) -> Result<Outcome<O>, Problem> {
    Ok(match (ended.run.status, &ended.run.error) {
        (Status::Succeeded, _) => Outcome::Succeeded(ended.decode_output()?),
        (Status::Failed, Some(failure)) => Outcome::Failed(*failure.clone()),
        (Status::Skipped, _) => Outcome::Skipped,
        _ => Outcome::Cancelled,
    })
}
