//! The invariants of suspension, and the detection of its races.

use std::collections::BTreeMap;

use runtree::{FailureKind, Status};
use runtree_core::{
    Id, Millis, Run,
    schema::{Commit, RecordKind, Version, get_record_version},
};

use super::{Oracle, decode_puts, describe_run};
use crate::coverage::Event;

#[derive(Default)]
pub struct Suspensions {
    /// The runs that were suspended since their last failure or mismatch, each with the time by
    /// which its `timeout` elapses.
    timeout_deadlines: BTreeMap<Id, Option<Millis>>,
    /// The version of the commit that woke a run, by run id and dispatch number.
    wake_up_versions: BTreeMap<(Id, u32), Version>,
}

fn get_commit_version(commit: &Commit) -> Version {
    get_record_version(commit.puts.first().map(|(_, record)| &record[..]))
}

/// Whether the wake conditions of `run` are stored, and its worker has yet to release it.
fn is_being_suspended(run: &Run) -> bool {
    run.get_suspension().is_some() && !run.is_suspended()
}

impl Oracle {
    pub(super) fn has_been_suspended(&self, run_id: Id) -> bool {
        self.suspensions.timeout_deadlines.contains_key(&run_id)
    }

    /// Whether `commit` is the first step of a suspension that needs more.
    pub fn begins_suspension(&self, commit: &Commit) -> bool {
        let run_keys = commit.puts.iter().filter(|(key, _)| key.kind == RecordKind::Run);
        run_keys.map(|(key, _)| &self.runs[&key.id]).any(is_being_suspended)
    }

    pub(super) fn check_suspension_transition(&mut self, old: &Run, new: &Run, commit: &Commit) {
        if old.get_suspension().is_some() || new.get_suspension().is_some() {
            let get_counts = |run: &Run| (run.failure_count, run.worker_loss_count);
            check_invariant!(
                self,
                get_counts(old) == get_counts(new),
                "the suspension of {} consumed an attempt or a recovery",
                describe_run(new)
            );
        }
        self.count_races(old, new, commit);
        // The attempt after a failure or a resume has a new timeout.
        if new.failure_count > old.failure_count || new.is_blocked_by_mismatch() {
            self.suspensions.timeout_deadlines.remove(&new.id);
        }
        if old.get_suspension().is_none() && new.get_suspension().is_some() {
            self.check_new_suspension(new);
        }
        check_invariant!(
            self,
            !(new.is_suspended() && new.is_cancel_requested),
            "{} stays suspended although it was cancelled",
            describe_run(new)
        );
    }

    fn check_new_suspension(&mut self, run: &Run) {
        let suspension = run.get_suspension().unwrap();
        let deadline = suspension.conditions.deadline;
        check_invariant!(
            self,
            !run.activity.starts_with("at-most-once"),
            "{} was suspended although recoveries is 0",
            describe_run(run)
        );
        self.check_open_operations(run, deadline);
        // The timeout is measured from before the code begins, or before it would have begun.
        let attempt = self.started_attempts.get(&(run.id, run.attempt));
        let started_at = attempt.map_or(self.clock.now(), |attempt| attempt.started_at);
        let new_deadline = run.timeout_ms.map(|timeout_ms| started_at + timeout_ms);
        let timeout_deadline =
            *self.suspensions.timeout_deadlines.entry(run.id).or_insert(new_deadline);
        let tolerance_ms = self.clock.get_tolerance_ms();
        check_invariant!(
            self,
            timeout_deadline
                .is_none_or(|max| deadline.is_some_and(|time| time <= max + tolerance_ms)),
            "{} is suspended until {deadline:?}, beyond its timeout at {timeout_deadline:?}",
            describe_run(run)
        );
        let is_at_max_waiting = &*run.activity == "workflow";
        self.coverage.count_event_if(is_at_max_waiting, Event::SuspendedAtMaxWaiting);
        self.coverage.count_event_if(run.get_limit_key().is_some(), Event::SuspendedWithPermit);
    }

    /// Checks that an attempt's code does not begin after the timeout of a suspended attempt.
    pub(super) fn check_timeout_at_start(&mut self, run_id: Id, attempt: u32) {
        let Some(Some(deadline)) = self.suspensions.timeout_deadlines.get(&run_id) else { return };
        let run = &self.runs[&run_id];
        check_invariant!(
            self,
            !run.is_current_attempt(attempt)
                || self.clock.now() <= deadline + self.clock.get_tolerance_ms(),
            "{} executes beyond its timeout at {deadline}",
            describe_run(run)
        );
    }

    fn count_races(&mut self, old: &Run, new: &Run, commit: &Commit) {
        let attempt = self.started_attempts.get(&(old.id, old.attempt));
        let is_due = |run: &Run| run.get_suspension().is_some_and(|suspension| suspension.is_due);
        let is_worker_dead = attempt.is_some_and(|attempt| attempt.killed.is_cancelled());
        let is_timeout = new.failure_count > old.failure_count
            && new.error.as_ref().is_some_and(|error| error.kind == FailureKind::Timeout);
        let is_woken = old.is_suspended() && new.status == Status::Pending;
        let is_victim = new.metadata().continuation.is_some_and(|state| state.is_deadlock_victim);
        let events = [
            (
                is_being_suspended(old) && !is_due(old) && is_due(new),
                Event::WaitEndedDuringSuspension,
            ),
            (
                is_being_suspended(old) && new.get_suspension().is_none() && is_worker_dead,
                Event::WorkerDiedDuringSuspension,
            ),
            (
                is_timeout && attempt.is_none() && self.has_been_suspended(new.id),
                Event::TimeoutElapsedWhileSuspended,
            ),
            (old.is_suspended() && new.status == Status::Cancelled, Event::SuspendedRunCancelled),
            (is_woken && is_victim, Event::SuspendedDeadlockVictimWoken),
        ];
        for (has_occurred, event) in events {
            self.coverage.count_event_if(has_occurred, event);
        }
        if is_woken {
            let key = (new.id, new.dispatch_number);
            self.suspensions.wake_up_versions.insert(key, get_commit_version(commit));
        }
    }

    /// Counts the races that `commit`, which the state store has rejected, has lost.
    pub fn observe_conflict(&mut self, commit: &Commit) {
        let version = get_commit_version(commit);
        for (_, run) in decode_puts::<Run>(commit, RecordKind::Run) {
            let winner = self.suspensions.wake_up_versions.get(&(run.id, run.dispatch_number));
            let has_lost =
                run.status == Status::Pending && winner.is_some_and(|winner| *winner != version);
            self.coverage.count_event_if(has_lost, Event::WakeUpsCoincided);
        }
    }
}
