//! The invariants of a run's lifecycle: fencing, one outcome, and the release of queued children.

use runtree::{ChildKind, RunId, Status, When};
use runtree_core::{Id, Millis, Payload, Run};
use tokio_util::sync::CancellationToken;

use super::{Oracle, decode_inline, describe_run};
use crate::workload::Plan;

/// An attempt whose code has begun.
pub struct StartedAttempt {
    pub started_at: Millis,
    /// Cancelled when its process is killed.
    pub killed: CancellationToken,
    /// A replay mismatch has ended it, so only an operator starts the next attempt.
    has_mismatch: bool,
}

pub fn is_release(old: Option<&Run>, new: &Run) -> bool {
    old.is_none_or(|old| old.status == Status::Deferred) && new.status != Status::Deferred
}

impl Oracle {
    /// Whether `run` is a retry that a client created. It names the parent of its original, but is
    /// not that parent's child.
    fn is_standalone_retry(&self, run: &Run) -> bool {
        let get_parent_id = |run: &Run| run.parent.map(|parent_ref| parent_ref.id);
        run.retry_of.is_some_and(|id| get_parent_id(&self.runs[&id]) == get_parent_id(run))
    }

    pub(super) fn list_children(&self, parent_id: Id) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(move |run| {
            run.parent.is_some_and(|parent_ref| parent_ref.id == parent_id)
                && !self.is_standalone_retry(run)
        })
    }

    pub(super) fn check_new_run(&mut self, run: &Run, input: &Payload) {
        if let Some(parent_ref) = run.parent.filter(|_| !self.is_standalone_retry(run))
            && let Some(attempt) = parent_ref.attempt
        {
            let parent = &self.runs[&parent_ref.id];
            check_invariant!(
                self,
                parent.is_current_attempt(attempt),
                "stale attempt {attempt} of {} created a child",
                describe_run(parent)
            );
        }
        let input_id = decode_inline::<Plan>(input).map(|plan| plan.id).or(decode_inline(input));
        if let Some(earlier_id) = input_id.and_then(|id| self.runs_by_input_id.insert(id, run.id)) {
            check_invariant!(
                self,
                run.retry_of == Some(earlier_id),
                "{} duplicates run {earlier_id}",
                describe_run(run)
            );
        }
    }

    pub(super) fn check_transition(&mut self, old: &Run, new: &Run) {
        if let Some(attempt) = self.started_attempts.get_mut(&(new.id, new.attempt)) {
            attempt.has_mismatch |= new.is_blocked_by_mismatch();
        }
        let get_outcome = |run: &Run| (run.status, run.output.clone(), run.attempt, run.ended_at);
        check_invariant!(
            self,
            !old.status.is_final() || get_outcome(old) == get_outcome(new),
            "the final state {} changed to {}",
            describe_run(old),
            describe_run(new)
        );
        check_invariant!(
            self,
            new.attempt >= old.attempt,
            "the attempt number decreased from {} to {}",
            describe_run(old),
            describe_run(new)
        );
        check_invariant!(
            self,
            new.status != Status::Deferred || old.status == new.status,
            "{} returned to the deferred status",
            describe_run(old)
        );
        if let Some(attempt) = decode_inline::<u32>(&new.output).filter(|_| !old.status.is_final())
        {
            check_invariant!(
                self,
                old.is_current_attempt(attempt),
                "stale attempt {attempt} committed the output of {}",
                describe_run(old)
            );
        }
    }

    pub(super) fn check_release(&mut self, child: &Run) {
        let Some(parent_ref) =
            child.parent.filter(|parent_ref| parent_ref.child_kind == ChildKind::Queue)
        else {
            return;
        };
        let parent = &self.runs[&parent_ref.id];
        let is_awaited = |run: &Run| {
            run.parent.is_some_and(|parent_ref| parent_ref.child_kind == ChildKind::Call)
                || run.get_streaming_flow_id().is_some()
        };
        let is_call_tree_complete = parent.status.is_final()
            && self
                .list_children(parent.id)
                .all(|sibling| !is_awaited(sibling) || sibling.status.is_final());
        check_invariant!(
            self,
            is_call_tree_complete,
            "{} was released before the end of {}",
            describe_run(child),
            describe_run(parent)
        );
    }

    pub fn record_attempt_start(&mut self, run: RunId, attempt: u32, killed: CancellationToken) {
        let run_id = run.to_raw();
        let is_claimed = self.runs.get(&run_id).is_some_and(|run| run.attempt >= attempt);
        let started = StartedAttempt { started_at: self.clock.now(), killed, has_mismatch: false };
        check_invariant!(
            self,
            is_claimed && self.started_attempts.insert((run_id, attempt), started).is_none(),
            "attempt {attempt} of {run} started without a claim, or started twice"
        );
        self.check_timeout_at_start(run_id, attempt);
    }

    pub(super) fn check_at_most_once(&mut self, run: &Run) {
        let attempts = self.started_attempts.range((run.id, 0)..=(run.id, u32::MAX));
        let execution_count = attempts.filter(|(_, attempt)| !attempt.has_mismatch).count();
        check_invariant!(
            self,
            !run.activity.starts_with("at-most-once") || execution_count <= 1,
            "{} executed {execution_count} times",
            describe_run(run)
        );
    }

    pub fn check_accepted(&mut self, run: RunId) {
        check_invariant!(
            self,
            self.runs.contains_key(&run.to_raw()),
            "{run} was accepted, but is not in the state store"
        );
    }

    pub fn record_queued_child(&mut self, child: RunId, attempt: u32) {
        self.check_accepted(child);
        self.queue_requests.insert((child.to_raw(), attempt));
    }

    pub fn check_wait_result(&mut self, run: RunId, status: Status) {
        let run = &self.runs[&run.to_raw()];
        check_invariant!(
            self,
            run.status == status,
            "a wait returned {status} for {}",
            describe_run(run)
        );
    }

    pub fn check_call_output(&mut self, plan_id: u32, output: u32) {
        let run = &self.runs[&self.runs_by_input_id[&plan_id]];
        check_invariant!(
            self,
            decode_inline(&run.output) == Some(output),
            "a call returned {output} for {}",
            describe_run(run)
        );
    }

    pub(super) fn check_queue_condition(&mut self, child: &Run) {
        let Some((parent_ref, when)) =
            child.parent.and_then(|parent_ref| Some((parent_ref, parent_ref.when?)))
        else {
            return;
        };
        let parent = &self.runs[&parent_ref.id];
        let is_withdrawn = when == When::Success
            && parent_ref.attempt.is_some()
            && !self.queue_requests.contains(&(child.id, parent.attempt));
        let should_run = when.matches(parent.status) && !is_withdrawn;
        check_invariant!(
            self,
            should_run == (child.attempt > 0) && should_run != (child.status == Status::Skipped),
            "{} does not match its condition {when} and its parent {}",
            describe_run(child),
            describe_run(parent)
        );
    }
}
