//! Decides, from an old run tree, whether and how a retry may reuse its results.

use std::{collections::BTreeSet, sync::Arc};

use super::{RetryMode, command::check_ended};
use crate::{
    flow::{FlowBatch, OnFailure},
    schema::{Run, RunKind},
    types::{ChildKind, Code, FailureKind, Id, Json, Problem, Status, When},
};

/// The maximum number of runs that a refusal names for each of its reasons.
const MAX_NAMED_RUNS: usize = 5;

/// What becomes of a run's parent in the retry, which decides what becomes of the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TreePosition {
    /// The parent's code executes again, and will request the run.
    UnderExecuted,
    /// The parent's result is reused, so nothing will request the run.
    UnderReused { is_parent_cancelled: bool },
}

/// The result of a [`RetryPlanner`].
pub struct RetryPlan {
    /// The original's code executes again. Otherwise the retry only has its output.
    pub executes_root: bool,
    /// Unsuccessful descendants of reused runs. Each needs a retry of its own.
    pub descendants: Vec<Arc<Run>>,
    pub source_root_ids: Vec<Id>,
}

/// Collects the facts about an old run tree, whose runs the caller adds from the top down.
pub struct RetryPlanner {
    root: Arc<Run>,
    descendants: Vec<Arc<Run>>,
    source_root_ids: BTreeSet<Id>,
    has_reusable_result: bool,
    is_finalized: bool,
    compensations: Vec<String>,
    interrupted_runs: Vec<String>,
    deleted_runs: Vec<String>,
}

fn describe_run(run: &Run) -> String {
    format!("`{}` (run {})", run.activity, run.id)
}

/// Whether `run` is a `failure` or an `always` child, whose result no retry reuses.
fn is_compensation(run: &Run) -> bool {
    run.parent.and_then(|parent| parent.when).is_some_and(|when| when != When::Success)
}

/// Whether `run` was stopped after its code began, although it must execute at most once.
pub(super) fn has_unknown_effect(run: &Run) -> bool {
    let error_kind = run.error.as_ref().map(|error| error.kind);
    let was_interrupted = run.status == Status::Cancelled
        || matches!(error_kind, Some(FailureKind::WorkerLost | FailureKind::Timeout));
    was_interrupted && run.is_at_most_once() && !run.metadata().is_manual
}

impl RetryPlanner {
    /// Returns the planner, and the position of the children of `root`.
    pub fn new(root: Arc<Run>) -> Result<(Self, TreePosition), Problem> {
        check_ended(&root)?;
        let mut planner = Self {
            root: root.clone(),
            descendants: Vec::new(),
            source_root_ids: BTreeSet::new(),
            has_reusable_result: false,
            is_finalized: true,
            compensations: Vec::new(),
            interrupted_runs: Vec::new(),
            deleted_runs: Vec::new(),
        };
        let position = planner.classify_run(&root);
        Ok((planner, position))
    }

    fn classify_run(&mut self, run: &Run) -> TreePosition {
        self.source_root_ids.insert(run.get_root_id());
        self.is_finalized &= run.is_finalized();
        if run.has_complete_result() {
            self.has_reusable_result = true;
            return TreePosition::UnderReused { is_parent_cancelled: run.is_cancel_requested };
        }
        self.has_reusable_result |= run.metadata().has_params
            || run.metadata().journal.is_some_and(|journal| journal.has_success);
        if has_unknown_effect(run) {
            self.interrupted_runs.push(describe_run(run));
        }
        TreePosition::UnderExecuted
    }

    /// Adds a child, as represented by its latest retry. Returns the position of its own children,
    /// unless those are irrelevant.
    pub fn add_run(&mut self, run: &Arc<Run>, position: TreePosition) -> Option<TreePosition> {
        if matches!(run.status, Status::Skipped | Status::Deferred) {
            return None;
        }
        if is_compensation(run) && position == TreePosition::UnderExecuted {
            if run.kind() != RunKind::AfterHook {
                self.compensations.push(describe_run(run));
            }
            return None;
        }
        if !run.status.is_final() {
            // It is attached, unless it is about to end as cancelled.
            self.source_root_ids.insert(run.get_root_id());
            self.is_finalized &= !run.is_cancel_requested;
            self.has_reusable_result = true;
            return None;
        }
        if let TreePosition::UnderReused { is_parent_cancelled } = position
            && !run.has_complete_result()
        {
            if !self.needs_own_retry(run, is_parent_cancelled) {
                return None;
            }
            self.descendants.push(run.clone());
        }
        Some(self.classify_run(run))
    }

    /// Whether the unsuccessful child `run` of a reused parent is retried.
    fn needs_own_retry(&self, run: &Run, is_parent_cancelled: bool) -> bool {
        let is_call = run.parent.is_some_and(|parent| parent.child_kind == ChildKind::Call);
        match run.status {
            // It is cancelled on purpose, unless the cancellation came from an ancestor.
            Status::Cancelled => is_parent_cancelled && !is_call,
            // Its caller has handled the failure, perhaps by doing the work in another way.
            Status::Failed if is_call => self.root.has_complete_result(),
            _ => true,
        }
    }

    /// Adds a run that has a retry. That retry may refer to its results.
    pub fn add_superseded_run(&mut self, run: &Run) {
        self.has_reusable_result |= run.metadata().has_params;
        self.source_root_ids.insert(run.get_root_id());
    }

    /// Notes that retention has deleted the run `id`, whose result is therefore unknown.
    pub fn add_deleted_run(&mut self, id: Id) {
        self.deleted_runs.push(format!("run {id}"));
    }

    /// Whether every run that was added has stopped, and has processed its children.
    pub fn is_finalized(&self) -> bool {
        self.is_finalized
    }

    fn list_risks(&self) -> Vec<String> {
        let compensations = if self.has_reusable_result { &self.compensations[..] } else { &[] };
        let risks = [
            (
                compensations,
                "was released after the failure, and may have undone a result that would be reused",
            ),
            (
                &self.interrupted_runs,
                "has recoveries = 0 and was interrupted, so its effect is unknown",
            ),
            (&self.deleted_runs, "was deleted by retention, so it may execute again"),
        ];
        let describe_risk = |(runs, reason): (&[String], &str)| {
            let mut names = runs[..runs.len().min(MAX_NAMED_RUNS)].join(", ");
            if runs.len() > MAX_NAMED_RUNS {
                names += &format!(" and {} more", runs.len() - MAX_NAMED_RUNS);
            }
            let subject = if runs.len() > 1 { "each of " } else { "" };
            format!("{subject}{names} {reason}")
        };
        risks.into_iter().filter(|(runs, _)| !runs.is_empty()).map(describe_risk).collect()
    }

    /// Whether a retry without a mode would be refused, or would have to wait.
    pub fn needs_decision(&self) -> bool {
        !self.is_finalized || !self.list_risks().is_empty()
    }

    /// Fails if there is nothing to retry, or if reuse is unsafe and `mode` does not request it.
    pub fn finish(self, mode: Option<RetryMode>) -> Result<RetryPlan, Problem> {
        let run_id = self.root.id;
        let executes_root = !self.root.has_complete_result();
        if !executes_root && self.descendants.is_empty() {
            return Err(Code::WrongStatus.with_message(format!(
                "run {run_id} has succeeded, and has no failed item or descendant; to execute it \
                 again, retry it with --from-start"
            )));
        }
        let risks = self.list_risks();
        if mode.is_none() && !risks.is_empty() {
            return Err(Code::RetryModeRequired.with_message(format!(
                "the retry of run {run_id} needs a decision: {}. Check the effects, then retry with \
                 --keep-results or --from-start",
                risks.join("; ")
            )));
        }
        let source_root_ids = self.source_root_ids.into_iter().collect();
        Ok(RetryPlan { executes_root, descendants: self.descendants, source_root_ids })
    }
}

/// Fails if `run` is a streaming flow's batch whose unsuccessful items are dead-lettered. They would
/// be processed both by the retry and when they are moved. `input` is that of `run`.
pub fn reject_dead_lettered_batch(run: &Run, input: &Json) -> Result<(), Problem> {
    if run.kind() != RunKind::StreamingBatch {
        return Ok(());
    }
    let FlowBatch { on_failure, inbox, .. } = input.decode()?;
    if on_failure == OnFailure::Ignore && run.status == Status::Succeeded {
        return Ok(());
    }
    let inbox = inbox.unwrap_or_default();
    Err(Code::WrongStatus.with_message(format!(
        "the unsuccessful items of run {} are dead-lettered; `runtree inbox list {inbox} --aside` \
         shows them, and `runtree inbox move` processes them again",
        run.id
    )))
}
