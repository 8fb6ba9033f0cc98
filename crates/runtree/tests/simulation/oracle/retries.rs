//! The invariants of retries: a run has at most one, succeeded code does not execute again, and an
//! unsafe reuse needs a decision.

use std::collections::{BTreeMap, BTreeSet};

use runtree::{Code, FailureKind, Problem, RetryMode, RunId, Status, When};
use runtree_core::{Id, Run};

use super::{Oracle, describe_run};
use crate::coverage::Event;

#[derive(Default)]
pub struct Retries {
    /// The retry of each run that has one.
    retry_ids: BTreeMap<Id, Id>,
    /// For each run, the runs that had ended without success when it was created as a retry.
    earlier_failures: BTreeMap<Id, BTreeSet<Id>>,
    from_start_requests: BTreeSet<Id>,
    /// The first roots for which, or for whose retries, `keep_results` was requested.
    keep_results_requests: BTreeSet<Id>,
    /// The number of unanswered requests for each run.
    open_request_counts: BTreeMap<Id, u32>,
}

/// Whether `run` must execute at most once, and was stopped after its code may have begun.
fn was_interrupted(run: &Run) -> bool {
    let error_kind = run.error.as_ref().map(|error| error.kind);
    let was_stopped = run.status == Status::Cancelled
        || matches!(error_kind, Some(FailureKind::WorkerLost | FailureKind::Timeout));
    run.activity.starts_with("at-most-once") && run.attempt > 0 && was_stopped
}

impl Oracle {
    /// Follows parents and originals up to the run that a client has submitted.
    fn find_first_root_id(&self, mut id: Id) -> Id {
        loop {
            let run = &self.runs[&id];
            match run.retry_of.or(run.parent.map(|parent_ref| parent_ref.id)) {
                Some(earlier_id) => id = earlier_id,
                None => return id,
            }
        }
    }

    pub(super) fn is_retry_from_start(&self, run: &Run) -> bool {
        run.get_earlier_runs().is_empty()
            && run.retry_of.is_some_and(|id| self.retries.from_start_requests.contains(&id))
    }

    /// Whether `child` had ended without success when the retry `parent_id` was created, so that it
    /// must execute again. An interrupted at-most-once run needs a decision instead.
    pub(super) fn is_earlier_failure(&self, child: &Run, parent_id: Id) -> bool {
        !was_interrupted(child)
            && self
                .retries
                .earlier_failures
                .get(&parent_id)
                .is_some_and(|ids| ids.contains(&child.id))
    }

    pub fn record_retry_request(&mut self, run: RunId, mode: Option<RetryMode>) {
        let id = run.to_raw();
        let first_root_id = self.find_first_root_id(id);
        match mode {
            Some(RetryMode::FromStart) => self.retries.from_start_requests.insert(id),
            Some(RetryMode::KeepResults) => {
                self.retries.keep_results_requests.insert(first_root_id)
            }
            None => false,
        };
        *self.retries.open_request_counts.entry(id).or_default() += 1;
    }

    pub fn check_retry_response(&mut self, run: RunId, result: &Result<RunId, Problem>) {
        let original = &self.runs[&run.to_raw()];
        *self.retries.open_request_counts.get_mut(&original.id).unwrap() -= 1;
        let retry_id = self.retries.retry_ids.get(&original.id).copied();
        let is_expected = match result.as_ref().map_err(Problem::code) {
            Ok(id) => Some(id.to_raw()) == retry_id,
            Err(Code::RetryModeRequired) => {
                self.coverage.count_event(Event::RetryRequiredDecision);
                true
            }
            Err(Code::WrongStatus | Code::UnknownRun) => {
                let first_root_id = self.find_first_root_id(original.id);
                original.has_complete_result()
                    || self
                        .deleted_ids
                        .iter()
                        .any(|id| self.find_first_root_id(*id) == first_root_id)
            }
            Err(_) => false,
        };
        check_invariant!(
            self,
            is_expected,
            "the retry of {} returned {result:?}, expected {retry_id:?}",
            describe_run(original)
        );
    }

    pub(super) fn check_retry_transition(&mut self, old: Option<&Run>, new: &Run) {
        match (old, new.retry_of) {
            (None, Some(original_id)) => self.check_new_retry(new, original_id),
            (Some(old), _) if old.metadata().reused_by != new.metadata().reused_by => {
                let is_ended = new.status.is_final();
                self.coverage.count_event_if(is_ended, Event::ChildReused);
                self.coverage.count_event_if(!is_ended, Event::RunningChildAttached);
            }
            _ => {}
        }
    }

    fn check_new_retry(&mut self, retry: &Run, original_id: Id) {
        let original = self.runs[&original_id].clone();
        let earlier_retry_id = self.retries.retry_ids.insert(original_id, retry.id);
        check_invariant!(
            self,
            earlier_retry_id.is_none() && original.status.is_final(),
            "{} was retried twice, or before its end",
            describe_run(&original)
        );
        let open_request_count = self.retries.open_request_counts.get(&original_id).copied();
        let events = [
            (self.is_retry_from_start(retry), Event::RetriedFromStart),
            (retry.root_id.is_some(), Event::ChildRetried),
            (retry.status == Status::Succeeded, Event::SucceededRunRetried),
            (retry.as_flow().is_some(), Event::FlowRetried),
            (open_request_count > Some(1), Event::RetriesCoincided),
            (!self.deleted_ids.is_empty(), Event::RetriedDuringRetention),
        ];
        for (has_occurred, event) in events {
            self.coverage.count_event_if(has_occurred, event);
        }
        if self.is_retry_from_start(retry) {
            return;
        }
        check_invariant!(
            self,
            original.status != Status::Succeeded
                || original.is_built_in()
                || retry.status == Status::Succeeded,
            "the succeeded run {} executes again as {}",
            describe_run(&original),
            retry.id
        );
        let is_unsuccessful = |run: &&Run| matches!(run.status, Status::Failed | Status::Cancelled);
        let failure_ids = self.runs.values().filter(is_unsuccessful).map(|run| run.id).collect();
        self.retries.earlier_failures.insert(retry.id, failure_ids);
        if !self.retries.keep_results_requests.contains(&self.find_first_root_id(original_id)) {
            self.check_safe_retry(&original, open_request_count.is_some());
        }
    }

    /// Checks a retry that no `keep_results` has permitted. `is_requested` means that a client
    /// named `original` itself.
    fn check_safe_retry(&mut self, original: &Run, is_requested: bool) {
        check_invariant!(
            self,
            !was_interrupted(original),
            "{} has an unknown effect, but was retried without a decision",
            describe_run(original)
        );
        let is_compensated = self.list_children(original.id).any(|child| {
            child.parent.unwrap().when == Some(When::Failure) && child.status != Status::Skipped
        });
        let lineage = self.lineages.find_by_run_id(original.id);
        let has_result = lineage.is_some_and(|lineage| lineage.operations.has_stored_step_value());
        check_invariant!(
            self,
            !(is_requested && is_compensated && has_result),
            "{} was compensated, but was retried without a decision",
            describe_run(original)
        );
    }
}
