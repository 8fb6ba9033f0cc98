//! The invariants of recorded operations: every attempt and every retry gets the same result,
//! unless that was a tentative failure or timeout which a failed attempt or a retry discarded.

use std::collections::{BTreeMap, BTreeSet};

use runtree::Error;
use runtree_core::{
    Id, Millis, Run,
    schema::{JournalPage, OperationKind, OperationResult, RecordKey},
};

use super::{Oracle, describe_run};
use crate::{coverage::Event, workload::SignalValue};

/// An operation of a workflow, in one attempt.
#[derive(Clone, Copy, Debug)]
pub struct OperationRef {
    pub run_id: Id,
    pub attempt: u32,
    pub stage_index: usize,
    pub id: u32,
}

/// What an operation returned to its workflow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation {
    /// Has the number of the execution.
    StepSucceeded(usize),
    StepFailed(usize),
    SleepEnded,
    SignalReceived(String, SignalValue),
    SignalSent,
    ChildrenCreated,
    /// A push, or a run that is queued after another run tree.
    EffectPerformed,
    /// Has the index of the run that `wait_any` returned.
    FirstEnded(usize),
    AllEndedInTime,
    OtherTreeEnded,
    TimedOut,
    /// A result that is not recorded.
    Nothing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Finality {
    Final,
    Tentative,
    /// It was tentative as far as the workflow saw when an attempt failed, so it may change.
    MayBeDiscarded,
}

#[derive(Default)]
struct OperationState {
    stage_index: usize,
    first_began_at: Millis,
    /// The duration of a sleep, or the timeout of a wait.
    duration_ms: Option<Millis>,
    execution_count: u32,
    result: Option<(Observation, Finality)>,
    has_stored_value: bool,
    /// The latest attempt that began the operation and has not got its result.
    open_in: Option<(Id, u32)>,
    is_executing_step: bool,
}

/// What is known about the operations of one lineage.
#[derive(Default)]
pub struct OperationLog {
    states: BTreeMap<u32, OperationState>,
    /// The operation of each execution of a step, by its number.
    step_executions: Vec<u32>,
    /// The executions whose failure is stored with no success and no new child after it.
    unconfirmed_failures: BTreeSet<usize>,
    discarded_failures: BTreeSet<usize>,
    /// The stored deadlines, by the kind, the name and the occurrence of their operation.
    deadlines: BTreeMap<(String, String, u32), Millis>,
    latest_deadline: Option<Millis>,
}

impl OperationLog {
    pub fn discard_tentative_results(&mut self) {
        for (_, finality) in self.states.values_mut().filter_map(|state| state.result.as_mut()) {
            if *finality == Finality::Tentative {
                *finality = Finality::MayBeDiscarded;
            }
        }
        self.discarded_failures.append(&mut self.unconfirmed_failures);
        self.deadlines.retain(|(kind, ..), _| *kind == OperationKind::Sleep.to_string());
    }

    /// Notes a commit that may have made the stored failures final.
    pub fn allow_confirmation(&mut self) {
        self.unconfirmed_failures.clear();
    }

    pub fn has_stored_step_value(&self) -> bool {
        self.states.values().any(|state| state.has_stored_value)
    }

    fn confirm_stages_before(&mut self, stage_index: usize) {
        let states = self.states.values_mut().filter(|state| state.stage_index < stage_index);
        for (_, finality) in states.filter_map(|state| state.result.as_mut()) {
            *finality = Finality::Final;
        }
    }
}

impl Oracle {
    fn get_log(&mut self, run_id: Id) -> &mut OperationLog {
        &mut self.lineages.get_by_run_id(run_id).operations
    }

    fn get_state(&mut self, operation: OperationRef) -> &mut OperationState {
        self.get_log(operation.run_id).states.get_mut(&operation.id).unwrap()
    }

    /// A stale attempt may observe outdated results, and can record none.
    fn is_stale(&self, operation: OperationRef) -> bool {
        !self.runs[&operation.run_id].is_current_attempt(operation.attempt)
    }

    pub(super) fn observe_journal_pages(&mut self, pages: &[(RecordKey, JournalPage)]) {
        let mut confirming_ids = Vec::new();
        for (key, page) in pages {
            let (JournalPage::Entry(entry), Some(lineage)) =
                (page, self.lineages.find_by_run_id(key.id))
            else {
                continue;
            };
            let log = &mut lineage.operations;
            if matches!(entry.result, Some(OperationResult::Value(_))) {
                confirming_ids.push(key.id);
            }
            let deadline = match (entry.kind, &entry.result) {
                (OperationKind::Step, Some(OperationResult::Value(value))) => {
                    let operation_id = log.step_executions[value.decode::<usize>().unwrap()];
                    log.states.get_mut(&operation_id).unwrap().has_stored_value = true;
                    continue;
                }
                (OperationKind::Step, Some(OperationResult::Failure { failure, .. })) => {
                    log.unconfirmed_failures.insert(failure.message.parse().unwrap());
                    continue;
                }
                (OperationKind::Sleep, Some(OperationResult::Value(value))) => {
                    value.decode().unwrap()
                }
                (_, Some(OperationResult::Waiting { deadline })) => *deadline,
                _ => continue,
            };
            let occurrence = entry.first_occurrence + entry.timeout_count;
            let name = (entry.kind.to_string(), entry.name.to_string(), occurrence);
            log.latest_deadline = log.latest_deadline.max(Some(deadline));
            let first_deadline = *log.deadlines.entry(name.clone()).or_insert(deadline);
            check_invariant!(
                self,
                deadline == first_deadline,
                "the deadline of {name:?} in run {} was restarted: {first_deadline} became \
                 {deadline}",
                key.id
            );
        }
        for run_id in confirming_ids {
            self.get_log(run_id).allow_confirmation();
        }
    }

    pub fn begin_operation(&mut self, operation: OperationRef, duration_ms: Option<Millis>) {
        let (first_began_at, is_stale) = (self.clock.now(), self.is_stale(operation));
        let OperationRef { run_id, attempt, stage_index, id } = operation;
        let new_state =
            OperationState { stage_index, first_began_at, duration_ms, ..Default::default() };
        let state = self.get_log(run_id).states.entry(id).or_insert(new_state);
        if !is_stale {
            state.open_in = Some((run_id, attempt));
            state.is_executing_step = false;
        }
    }

    /// Returns how often the operation has executed in its lineage, including this time.
    pub fn count_execution(&mut self, operation: OperationRef) -> u32 {
        let state = self.get_state(operation);
        state.execution_count += 1;
        state.execution_count
    }

    /// Checks that the function of a step may execute. Returns the number of this execution.
    pub fn begin_step(&mut self, operation: OperationRef) -> usize {
        if !self.is_stale(operation) {
            let state = self.get_state(operation);
            state.is_executing_step = true;
            let finality = state.result.as_ref().map(|(_, finality)| *finality);
            let may_execute = !state.has_stored_value
                && finality.is_none_or(|finality| finality == Finality::MayBeDiscarded);
            check_invariant!(self, may_execute, "the recorded step {operation:?} executed again");
            self.coverage.count_event_if(finality.is_some(), Event::StepFailureDiscarded);
        }
        let executions = &mut self.get_log(operation.run_id).step_executions;
        executions.push(operation.id);
        executions.len() - 1
    }

    pub fn end_operation(&mut self, operation: OperationRef, observation: Observation) {
        if self.is_stale(operation) {
            return;
        }
        self.check_observation(operation, &observation);
        let state = self.get_state(operation);
        state.open_in = None;
        let previous = state.result.take();
        let is_replay = previous.as_ref().is_some_and(|(result, _)| *result == observation);
        let finality = match (&observation, &previous) {
            (_, Some((_, Finality::Final))) => Finality::Final,
            (Observation::StepFailed(_) | Observation::TimedOut, _) => Finality::Tentative,
            _ => Finality::Final,
        };
        if observation != Observation::Nothing {
            state.result = Some((observation.clone(), finality));
        }
        check_invariant!(
            self,
            is_replay || previous.as_ref().is_none_or(|(_, old)| *old == Finality::MayBeDiscarded),
            "the result of {operation:?} changed from {:?} to {observation:?}",
            previous.map(|(result, _)| result)
        );
        let replay_event = match &observation {
            Observation::StepSucceeded(_) => Some(Event::StepReplayed),
            Observation::StepFailed(_) => Some(Event::StepFailureReplayed),
            Observation::TimedOut => Some(Event::TimeoutReplayed),
            Observation::FirstEnded(_) => Some(Event::WaitAnyReplayed),
            Observation::SignalSent => Some(Event::SignalFromRunReplayed),
            Observation::EffectPerformed => Some(Event::PushOrQueueReplayed),
            _ => None,
        };
        if let Some(event) = replay_event {
            self.coverage.count_event_if(is_replay, event);
        }
        match observation {
            Observation::StepFailed(_)
            | Observation::TimedOut
            | Observation::OtherTreeEnded
            | Observation::Nothing => return,
            Observation::SignalReceived(name, value) if !is_replay => {
                self.check_signal_order(operation.run_id, name, value);
            }
            _ => {}
        }
        self.get_log(operation.run_id).confirm_stages_before(operation.stage_index);
    }

    /// Checks the properties of `observation` that do not depend on earlier results.
    fn check_observation(&mut self, operation: OperationRef, observation: &Observation) {
        match *observation {
            Observation::StepSucceeded(number) | Observation::StepFailed(number) => {
                let log = self.get_log(operation.run_id);
                let is_own = log.step_executions.get(number) == Some(&operation.id);
                let is_discarded = log.discarded_failures.contains(&number);
                check_invariant!(self, is_own, "{operation:?} got the result of another step");
                check_invariant!(self, !is_discarded, "{operation:?} replayed a tentative failure");
            }
            Observation::SleepEnded | Observation::TimedOut => {
                let OperationState { first_began_at, duration_ms, .. } = *self.get_state(operation);
                let elapsed_ms = self.clock.now() - first_began_at;
                check_invariant!(
                    self,
                    Some(elapsed_ms + self.clock.get_tolerance_ms()) >= duration_ms,
                    "{operation:?} ended early, after {elapsed_ms} of {duration_ms:?} ms"
                );
            }
            _ => {}
        }
    }

    pub fn check_unexpected_error(&mut self, operation: OperationRef, error: &Error) {
        check_invariant!(
            self,
            self.is_stale(operation) || self.runs[&operation.run_id].is_cancel_requested,
            "{operation:?} failed unexpectedly: {error}"
        );
    }

    /// Checks the operations of the attempt that suspends `run`, to be woken by `deadline`.
    pub(super) fn check_open_operations(&mut self, run: &Run, deadline: Option<Millis>) {
        let Some(lineage) = self.lineages.find_by_run_id(run.id) else { return };
        let OperationLog { states, latest_deadline, .. } = &lineage.operations;
        for state in states.values().filter(|state| state.open_in == Some((run.id, run.attempt))) {
            check_invariant!(
                self,
                !state.is_executing_step,
                "{} was suspended during a step",
                describe_run(run)
            );
            // In a retry, a wait that had ended in time waits for the retried runs with no timeout.
            let is_timed = state.duration_ms.is_some() && run.retry_of.is_none();
            check_invariant!(
                self,
                !is_timed || (deadline.is_some() && deadline <= *latest_deadline),
                "{} is suspended until {deadline:?}, beyond its deadline {latest_deadline:?}",
                describe_run(run)
            );
        }
    }
}
