//! The invariants of workflows' children: none executes twice, even if its input changes.
//!
//! A *lineage* is a workflow's first run, whose id it has, and the retries that reuse its results.

use std::collections::BTreeMap;

use runtree::{ChildKind, MismatchDecision, Status};
use runtree_core::{Id, Payload, Run};

use super::{OperationRef, Oracle, decode_inline, describe_run, operations::OperationLog};
use crate::{coverage::Event, workload::Workflow};

#[derive(Default)]
pub struct Lineage {
    latest_run_id: Id,
    has_added_field: bool,
    /// The lineage of each child, by workflow id.
    children: BTreeMap<u32, Id>,
    /// Its code has requested a child with the added field.
    has_changed_input: bool,
    is_start_new_requested: bool,
    pub operations: OperationLog,
}

#[derive(Default)]
pub struct Lineages {
    by_id: BTreeMap<Id, Lineage>,
    ids_by_run_id: BTreeMap<Id, Id>,
}

impl Lineages {
    pub fn find_by_run_id(&mut self, run_id: Id) -> Option<&mut Lineage> {
        self.by_id.get_mut(self.ids_by_run_id.get(&run_id)?)
    }

    pub fn get_by_run_id(&mut self, run_id: Id) -> &mut Lineage {
        self.find_by_run_id(run_id).expect("the run is a workflow")
    }
}

impl Oracle {
    pub fn is_workflow(&self, run_id: Id) -> bool {
        self.lineages.ids_by_run_id.contains_key(&run_id)
    }

    pub fn get_lineage_id(&self, run_id: Id) -> Id {
        self.lineages.ids_by_run_id[&run_id]
    }

    pub(super) fn check_new_workflow(&mut self, run: &Run, input: &Payload) {
        let Some(workflow) = decode_inline::<Workflow>(input) else { return };
        if let Some(original_id) = run.retry_of.filter(|_| !self.is_retry_from_start(run)) {
            self.lineages.ids_by_run_id.insert(run.id, self.get_lineage_id(original_id));
            let lineage = self.lineages.get_by_run_id(run.id);
            lineage.latest_run_id = run.id;
            lineage.operations.discard_tentative_results();
        } else {
            let has_added_field = workflow.has_added_field;
            let lineage = Lineage { latest_run_id: run.id, has_added_field, ..Lineage::default() };
            self.lineages.by_id.insert(run.id, lineage);
            self.lineages.ids_by_run_id.insert(run.id, run.id);
        }
        let Some(parent_ref) = run.parent else { return };
        let parent = self.lineages.get_by_run_id(parent_ref.id);
        parent.operations.allow_confirmation();
        // A retry queues its own children.
        if run.retry_of.is_some() || parent_ref.child_kind == ChildKind::Queue {
            return;
        }
        let is_start_new_requested = parent.is_start_new_requested;
        let Some(earlier_id) = parent.children.insert(workflow.id, run.id) else { return };
        let earlier = &self.lineages.by_id[&earlier_id];
        let earlier_run = &self.runs[&earlier.latest_run_id];
        let has_failed = matches!(earlier_run.status, Status::Failed | Status::Cancelled);
        check_invariant!(
            self,
            earlier.has_added_field != workflow.has_added_field
                && (has_failed || is_start_new_requested),
            "{} repeats the child {}",
            describe_run(run),
            describe_run(earlier_run)
        );
        self.coverage.count_event_if(!has_failed, Event::MismatchStartedNewChild);
    }

    pub(super) fn check_workflow_transition(&mut self, old: &Run, new: &Run) {
        let Some(lineage) = self.lineages.find_by_run_id(new.id) else { return };
        if new.failure_count > old.failure_count {
            lineage.operations.discard_tentative_results();
        }
        if new.is_blocked_by_mismatch() && !old.is_blocked_by_mismatch() {
            check_invariant!(
                self,
                lineage.has_changed_input && new.failure_count == old.failure_count,
                "{} has a false replay mismatch, or one that counts as a failure: {:?}",
                describe_run(new),
                new.error
            );
        }
    }

    pub fn record_input_change(&mut self, run_id: Id) {
        self.lineages.get_by_run_id(run_id).has_changed_input = true;
    }

    pub fn find_blocked_run(&self) -> Option<Id> {
        self.runs.values().find(|run| run.is_blocked_by_mismatch()).map(|run| run.id)
    }

    pub fn record_resume_request(&mut self, run_id: Id, decision: Option<MismatchDecision>) {
        if let Some(lineage) = self.lineages.find_by_run_id(run_id) {
            lineage.is_start_new_requested |= decision == Some(MismatchDecision::StartNew);
        }
    }

    pub fn check_started_child(&mut self, operation: OperationRef, child_id: Id) {
        let child = &self.runs[&child_id];
        check_invariant!(
            self,
            !self.is_earlier_failure(child, operation.run_id),
            "the retry {} reused the unsuccessful child {}",
            operation.run_id,
            describe_run(child)
        );
    }

    /// `outputs` is `None` if the call of the workflows `workflow_ids` has failed.
    pub fn check_call_result(
        &mut self,
        operation: OperationRef,
        workflow_ids: &[u32],
        is_input_changed: bool,
        outputs: Option<&[u32]>,
    ) {
        let parent = &self.runs[&operation.run_id];
        if !parent.is_current_attempt(operation.attempt) {
            return;
        }
        let children = &self.lineages.by_id[&self.get_lineage_id(parent.id)].children;
        let get_latest_run = |id| &self.runs[&self.lineages.by_id[&children[id]].latest_run_id];
        let calls = Vec::from_iter(workflow_ids.iter().map(get_latest_run));
        let is_new_failure = |call: &&Run| {
            matches!(call.status, Status::Failed | Status::Cancelled)
                && !self.is_earlier_failure(call, parent.id)
        };
        let is_expected = match outputs {
            Some(outputs) => calls
                .iter()
                .map(|call| decode_inline(&call.output))
                .eq(outputs.iter().copied().map(Some)),
            None => calls.iter().any(is_new_failure),
        };
        check_invariant!(
            self,
            is_expected,
            "a call by {} returned {outputs:?} for {:?}",
            describe_run(parent),
            Vec::from_iter(calls.iter().map(|call| describe_run(call)))
        );
        let is_original = |id| !self.lineages.by_id[&children[id]].has_added_field;
        let is_matched = is_input_changed && workflow_ids.iter().any(is_original);
        self.coverage.count_event_if(is_matched, Event::MismatchMatchedByOrder);
    }
}
