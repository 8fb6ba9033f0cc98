//! The stored form of a run's recorded operations. The rules are in [`crate::journal`].

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use super::Run;
use crate::types::{Failure, Json, Millis, string_enum};

string_enum! {
    /// The kind of a recorded operation.
    OperationKind {
        /// A step, named by its author.
        Step = "step",
        /// A sleep, named by its argument. The value is its deadline.
        Sleep = "sleep",
        /// A wait for a signal, named by that signal.
        Signal = "signal",
        /// A wait with a timeout, named by a digest of its runs.
        Wait = "wait",
        /// A wait for the first of several runs. The value is the index of that run.
        WaitAny = "wait_any",
        /// A signal, a push or a queued run that the run has sent, named by a digest.
        Effect = "effect",
        /// The outcome of a run in another run tree, named by its id.
        RunOutcome = "run_outcome",
        /// How a replay mismatch was resolved, named by the id of the requested child.
        ChildMatch = "child_match",
    }
}

impl OperationKind {
    /// Whether the operation counts against the limits on a run's recorded operations.
    pub fn is_limited(self) -> bool {
        matches!(self, Self::Step | Self::Sleep | Self::Signal)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OperationResult {
    #[serde(rename = "Value")]
    Value(Json),
    /// An ended run and its output.
    #[serde(rename = "Run")]
    Run(Arc<Run>, Json),
    #[serde(rename = "Failure")]
    Failure { failure: Failure, is_permanent: bool },
    /// The wait has begun, and times out at `deadline`.
    #[serde(rename = "Waiting")]
    Waiting { deadline: Millis },
}

/// Consecutive occurrences of one operation: `timeout_count` that timed out, and then one with
/// `result`, if that is set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalEntry {
    pub kind: OperationKind,
    pub name: Arc<str>,
    pub first_occurrence: u32,
    pub timeout_count: u32,
    pub result: Option<OperationResult>,
}

impl JournalEntry {
    /// Returns the occurrence that `result` belongs to.
    pub(crate) fn get_last_occurrence(&self) -> u32 {
        self.first_occurrence + self.timeout_count
    }

    pub(crate) fn is_success(&self) -> bool {
        matches!(self.result, Some(OperationResult::Value(_) | OperationResult::Run(..)))
    }

    pub fn estimate_size_bytes(&self) -> usize {
        const ENTRY_OVERHEAD_BYTES: usize = 96;
        const RUN_BYTES: usize = 256;
        let result_bytes = match &self.result {
            Some(OperationResult::Value(value)) => value.as_str().len(),
            Some(OperationResult::Run(_, output)) => RUN_BYTES + output.as_str().len(),
            Some(OperationResult::Failure { failure, .. }) => failure.message.len(),
            Some(OperationResult::Waiting { .. }) | None => 0,
        };
        ENTRY_OVERHEAD_BYTES + self.name.len() + result_bytes
    }
}

/// The record at one position of a journal. A position may have no record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JournalPage {
    #[serde(rename = "Entry")]
    Entry(JournalEntry),
    /// Voids the earlier entries from `from_position` onwards that are not successes.
    #[serde(rename = "Discard")]
    Discard { from_position: u32 },
}

/// The part of a journal that is in its run's record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalState {
    /// The position after the last page.
    pub end_position: u32,
    /// A successful operation began after the pages below this position, so they are final.
    pub confirmed_position: u32,
    /// The position after the last entry that is not a success.
    pub tentative_position: u32,
    pub has_success: bool,
}

impl Run {
    /// Returns the positions of the journal pages that are stored under the run's own id.
    pub fn get_own_journal_positions(&self) -> Range<u32> {
        let earlier_run = self.get_earlier_runs().last();
        let start = earlier_run.map_or(0, |earlier| earlier.journal_end_position);
        start..self.metadata().journal.map_or(0, |state| state.end_position)
    }
}
