//! Checks the state store against the event log, and both against the submitted tasks.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    time::Instant,
};

use runtree::{Run, Status};
use runtree_core::schema::RecordKind;
use runtree_tests::{
    TEST_TIMEOUT, TestEnvironment,
    mixed_workload::{Event, Task},
    wait_until,
};

/// Number of task names that a report prints for each kind of violation.
const MAX_EXAMPLE_COUNT: usize = 3;

/// A way in which a run can break an invariant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    /// The state store has no run for the task.
    Lost,
    /// The run never reached a final status.
    Stuck,
    /// The state store has two runs for the task.
    DuplicateRun,
    /// The run belongs to no submitted task.
    UnexpectedRun,
    /// An attempt number started twice, or the state store has no claim for it.
    DuplicateOrUnclaimedAttempt,
    /// A wait returned another outcome than the stored one.
    ConflictingOutcome,
    WrongFinalStatus,
    /// A queued run started although its parent's status does not match its condition.
    StartedWithUnmetCondition,
    /// A queued run started before its parent's last attempt returned.
    StartedBeforeParentEnded,
    /// The stored outcome does not come from the run's last attempt.
    OutcomeNotFromLastAttempt,
}

#[derive(Default)]
pub struct AuditReport {
    pub run_count: usize,
    /// Total number of attempts after each run's first.
    pub extra_attempt_count: u32,
    /// The names of the affected tasks, for each kind of violation.
    pub violations: BTreeMap<Violation, Vec<String>>,
}

impl AuditReport {
    fn add_violation(&mut self, violation: Violation, task_name: &str) {
        self.violations.entry(violation).or_default().push(task_name.into());
    }

    #[track_caller]
    pub fn assert_no_violations(&self) {
        assert!(self.violations.is_empty(), "{self}");
    }
}

impl fmt::Display for AuditReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} runs, {} extra attempts", self.run_count, self.extra_attempt_count)?;
        for (violation, task_names) in &self.violations {
            let examples = task_names[..task_names.len().min(MAX_EXAMPLE_COUNT)].join(", ");
            write!(formatter, "; {} {violation:?}, such as {examples}", task_names.len())?;
        }
        Ok(())
    }
}

/// The stored run of each task, by task name.
type RunsByTask = HashMap<String, Run>;

/// The line index of each attempt's events in the event log.
#[derive(Default)]
struct EventIndexes {
    /// The starts of each task, by task name.
    starts: HashMap<String, Vec<AttemptStart>>,
    /// By task name and attempt number. The number is `None` for a cancellation.
    returns: HashMap<(String, Option<u32>), usize>,
}

struct AttemptStart {
    attempt: u32,
    event_index: usize,
}

struct ExpectedRun {
    task: Task,
    /// False for a queued task whose condition does not match its parent's status.
    should_execute: bool,
    /// For a queued task, the index of the event that must precede its start.
    parent_return_index: Option<usize>,
}

/// Checks every run of the namespace. `roots` are the submitted root tasks.
pub async fn audit_runs(env: &TestEnvironment, roots: &[Task]) -> AuditReport {
    let mut report = AuditReport::default();
    let runs = collect_runs(env, &mut report).await;
    let event_indexes = check_events(env, &runs, &mut report);
    check_run_trees(roots, runs, &event_indexes, &mut report);
    if report.violations.is_empty() {
        let store = env.connect_store().await;
        wait_until("every deferred exchange is deleted", async || {
            store.count_records(RecordKind::DeferredExchange).await == Ok(0)
        })
        .await;
    }
    report
}

/// Reads all runs once they have ended, or after a timeout, and reports stuck and duplicate runs.
async fn collect_runs(env: &TestEnvironment, report: &mut AuditReport) -> RunsByTask {
    // If a failover loses the root of a run tree, no submitter waits for the remaining runs.
    let mut stored_runs = env.list_runs().await;
    let started_at = Instant::now();
    while stored_runs.iter().any(|run| !run.status.is_final())
        && started_at.elapsed() < TEST_TIMEOUT / 3
    {
        stored_runs = env.list_runs().await;
    }

    let mut runs = RunsByTask::new();
    for run in stored_runs {
        let task_name = run.input.decode::<Task>().unwrap().name;
        report.run_count += 1;
        report.extra_attempt_count += run.attempt.saturating_sub(1);
        if !run.status.is_final() {
            let description = format!("{task_name} ({}, {})", run.id, run.status);
            report.add_violation(Violation::Stuck, &description);
        }
        if runs.insert(task_name.clone(), run).is_some() {
            report.add_violation(Violation::DuplicateRun, &task_name);
        }
    }
    runs
}

/// Checks each event against the stored run of its task.
fn check_events(
    env: &TestEnvironment,
    runs: &RunsByTask,
    report: &mut AuditReport,
) -> EventIndexes {
    let mut indexes = EventIndexes::default();
    for (event_index, line) in env.read_events().iter().enumerate() {
        match serde_json::from_str(line).unwrap() {
            Event::AttemptStarted { task_name, run_id, attempt } => {
                let starts = indexes.starts.entry(task_name.clone()).or_default();
                let is_new = starts.iter().all(|start| start.attempt != attempt);
                let is_claimed = runs
                    .get(&task_name)
                    .is_none_or(|run| run.id == run_id && attempt <= run.attempt);
                if !is_new || !is_claimed {
                    report.add_violation(Violation::DuplicateOrUnclaimedAttempt, &task_name);
                }
                starts.push(AttemptStart { attempt, event_index });
            }
            Event::AttemptReturned { task_name, attempt } => {
                indexes.returns.insert((task_name, attempt), event_index);
            }
            Event::OutcomeObserved { task_name, status, output } => {
                if let Some(run) = runs.get(&task_name)
                    && (run.status != status || run.output.decode() != Ok(output))
                {
                    report.add_violation(Violation::ConflictingOutcome, &task_name);
                }
            }
        }
    }
    indexes
}

/// Traverses the expected run trees depth-first, and checks each task's run and events.
fn check_run_trees(
    roots: &[Task],
    mut runs: RunsByTask,
    indexes: &EventIndexes,
    report: &mut AuditReport,
) {
    let mut stack = Vec::new();
    for root in roots {
        let task = root.clone();
        stack.push(ExpectedRun { task, should_execute: true, parent_return_index: None });
    }
    while let Some(ExpectedRun { task, should_execute, parent_return_index }) = stack.pop() {
        let name = &task.name;
        let Some(run) = runs.remove(name) else {
            report.add_violation(Violation::Lost, name);
            continue;
        };
        let expected_status =
            if should_execute { task.get_expected_status() } else { Status::Skipped };
        if run.status.is_final() && run.status != expected_status {
            report.add_violation(Violation::WrongFinalStatus, name);
        }

        let starts = indexes.starts.get(name).map(Vec::as_slice).unwrap_or_default();
        if !should_execute && !starts.is_empty() {
            report.add_violation(Violation::StartedWithUnmetCondition, name);
        }
        if let Some(parent_return_index) = parent_return_index
            && starts.iter().any(|start| start.event_index <= parent_return_index)
        {
            report.add_violation(Violation::StartedBeforeParentEnded, name);
        }

        let last_attempt = (expected_status != Status::Cancelled).then_some(run.attempt);
        let return_index = indexes.returns.get(&(name.clone(), last_attempt)).copied();
        if should_execute && run.status == expected_status {
            let has_stale_output =
                expected_status == Status::Succeeded && run.output.decode() != Ok(run.attempt);
            if return_index.is_none() || has_stale_output {
                report.add_violation(Violation::OutcomeNotFromLastAttempt, name);
            }
        }

        for (child, condition) in task.build_children() {
            stack.push(ExpectedRun {
                task: child,
                should_execute: condition.is_none_or(|when| when.matches(expected_status)),
                parent_return_index: if condition.is_some() { return_index } else { None },
            });
        }
    }
    for name in runs.keys() {
        report.add_violation(Violation::UnexpectedRun, name);
    }
}
